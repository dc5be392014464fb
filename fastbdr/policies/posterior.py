"""The probability that a label is wrong, as a logistic function of its score."""

from typing import NamedTuple

import torch
from torch import Tensor

SCORE_LIMIT, BISECTION_STEP_COUNT = 1e3, 22
# The search for a valley, in units of the posterior's width.
SEARCH_RADIUS, DENSITY_RADIUS, BIN_WIDTH, BANDWIDTH = 3, 16, 0.25, 0.6
MIN_VALLEY_Z = 3.0


class Posterior(NamedTuple):
    """A probability of 0.5 at `threshold`, whose odds grow by a factor of e with each `width`."""

    threshold: float
    width: float

    def compute_probabilities(self, scores: Tensor) -> Tensor:
        """Return the probability for each of `scores`."""
        return (scores - self.threshold).div_(self.width).sigmoid_()


def match_noise_rate(scores: Tensor, noise_rate: float, width: float) -> Posterior:
    """Return the posterior whose mean over `scores` is `noise_rate`, by bisection."""
    low, high = -SCORE_LIMIT, SCORE_LIMIT
    for _ in range(BISECTION_STEP_COUNT):
        posterior = Posterior((low + high) / 2, width)
        if posterior.compute_probabilities(scores).mean() > noise_rate:
            low = posterior.threshold
        else:
            high = posterior.threshold
    return posterior


def move_to_valley(posterior: Posterior, scores: Tensor) -> Posterior:
    """Move the threshold to a nearby significant minimum between two modes of `scores`, if any.

    A valley is better evidence than a count, which is too low for a model trained on these rows.
    """
    bin_count = round(2 * DENSITY_RADIUS / BIN_WIDTH)
    offsets = (scores - posterior.threshold) / posterior.width
    counts = offsets.histc(bin_count, -DENSITY_RADIUS, DENSITY_RADIUS)
    centers = (torch.arange(bin_count, device="cpu") + 0.5).float() * BIN_WIDTH - DENSITY_RADIUS
    # A Gaussian kernel density estimate, scaled as a count so that it is about its own variance.
    density = (-0.5 * ((centers[:, None] - centers) / BANDWIDTH) ** 2).exp() @ counts
    lower_mode = torch.minimum(density.cummax(0).values, density.flip(0).cummax(0).values.flip(0))
    is_valley = (lower_mode - density > MIN_VALLEY_Z * lower_mode.sqrt()) & (
        centers.abs() < SEARCH_RADIUS
    )
    if not is_valley.any():
        return posterior
    offset = float(centers[is_valley][density[is_valley].argmin()])
    return posterior._replace(threshold=posterior.threshold + offset * posterior.width)
