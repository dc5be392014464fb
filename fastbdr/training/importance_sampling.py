"""Unweighted importance sampling of epochs, for `skip_learned`.

An epoch omits most of the learned samples: those with the smallest gradients, which together hold a
small fraction of the sum of the gradient norms. docs/skipping.md explains the constants.

The drawn samples are not reweighted. Inverse-probability weights would remove the small bias, but
they multiply the gradient of every forgotten sample, and SGD with momentum then diverges.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastbdr.policies import SampleStats

MIN_PROBABILITY = 0.05  # of drawing a learned sample; these draws measure forgetting
BACKOFF_SLOPE = 2  # the increase of that probability per unit of relative excess over a limit
MAX_GROWTH = 4  # of the learned samples' fraction of the gradient, between two epochs
MIN_LENGTH_RATIO = 0.5  # of an epoch to the previous one, so that the backoff can act in time


class GradientBudget(NamedTuple):
    """How much of the sum of the gradient norms an epoch may omit.

    Attributes:
        fraction: The fraction of the sum that the learned samples hold when they are selected.
        max_per_sample: The limit on their sum, divided by the number of all samples.
    """

    fraction: float
    max_per_sample: float


LOGITS_BUDGET = GradientBudget(fraction=0.05, max_per_sample=0.018)
LOSSES_BUDGET = GradientBudget(fraction=0.015, max_per_sample=math.inf)  # their scale is unknown


class ImportanceSampler:
    """Owns the set of learned samples, and draws each epoch's samples."""

    def __init__(self, sample_count: int) -> None:
        self._learned_mask = np.zeros(sample_count, np.bool_)

    def draw_epoch(
        self,
        stats: SampleStats,
        keep_mask: Tensor,
        *,
        is_permanent: bool,
        seed: Sequence[int],
        batch_size: int,
    ) -> Tensor:
        """Update the learned samples, and return the bool [sample_count] mask of the next epoch.

        Args:
            stats: The statistics of this step.
            keep_mask: bool [sample_count], the samples that are not removed.
            is_permanent: Whether to omit the removed samples, which are otherwise always drawn.
            seed: The seed of this draw.
            batch_size: The epoch's length is rounded up to a multiple of it, to avoid a tiny last
                batch.
        """
        has_logits = stats.has_logits
        budget = LOGITS_BUDGET if has_logits else LOSSES_BUDGET
        norms = estimate_gradient_norms(stats.latest.loss, has_logits)
        is_known = (keep_mask.to(norms.device) & norms.isfinite()).cpu().numpy()
        known_norms = norms.cpu().numpy()[is_known]
        is_recorded = stats.recorded_this_step.cpu().numpy()
        imbalance = compute_imbalance(known_norms, stats.latest.given_label.cpu().numpy()[is_known])
        probability = compute_inclusion_probability(
            known_norms, self._learned_mask[is_known], is_recorded[is_known], budget, imbalance
        )
        self._learned_mask = np.zeros_like(is_known)
        self._learned_mask[is_known] = select_smallest(known_norms, budget.fraction)

        epoch_mask = ~self._learned_mask
        if is_permanent:
            epoch_mask &= keep_mask.cpu().numpy()
        learned = np.flatnonzero(self._learned_mask)
        required_count = int(np.count_nonzero(epoch_mask))
        length = max(
            required_count + probability * len(learned),
            MIN_LENGTH_RATIO * int(np.count_nonzero(is_recorded)),
        )
        count = min(math.ceil(length / batch_size) * batch_size - required_count, len(learned))
        rng = np.random.default_rng(seed)
        epoch_mask[rng.choice(learned, count, replace=False, shuffle=False)] = True
        return torch.from_numpy(epoch_mask).to(keep_mask.device)

    def state_dict(self) -> dict[str, Any]:
        return {"learned_mask": torch.from_numpy(self._learned_mask)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._learned_mask = state["learned_mask"].numpy()


def estimate_gradient_norms(loss: Tensor, has_logits: bool) -> Tensor:
    """Return each sample's gradient norm at the model's output, up to a factor, or NaN.

    For cross-entropy it is 1 − p(label). Any other loss is taken to be quadratic near 0.
    """
    if has_logits:
        return -torch.expm1(-loss)
    if (loss < 0).any():  # Such a loss has no known minimum.
        return torch.full_like(loss, torch.nan)
    return loss.sqrt()


def select_smallest(norms: NDArray[np.float32], fraction: float) -> NDArray[np.bool_]:
    """Return the mask of the smallest `norms` that hold less than `fraction` of their sum."""
    if not len(norms):
        return np.zeros(0, np.bool_)
    sorted_norms = np.sort(norms)
    sums = sorted_norms.cumsum(dtype=np.float64)
    return norms < float(sorted_norms[sums.searchsorted(fraction * sums[-1])])


def compute_imbalance(norms: NDArray[np.float32], labels: NDArray[np.int32]) -> float:
    """Return the macro average of `norms` over their micro average, and at least 1.

    It is large where a rare class is hard. The unknown label −1 counts as one class.
    """
    if not norms.any():
        return 1
    sums, counts = np.bincount(labels + 1, norms), np.bincount(labels + 1)
    macro_average = np.mean(sums[counts > 0] / counts[counts > 0])
    return max(float(macro_average / norms.mean(dtype=np.float64)), 1)


def compute_inclusion_probability(
    norms: NDArray[np.float32],
    was_learned: NDArray[np.bool_],
    is_recorded: NDArray[np.bool_],
    budget: GradientBudget,
    imbalance: float,
) -> float:
    """Return the probability of drawing a learned sample, from how much they were forgotten.

    The recorded samples of `was_learned` are a uniform sample of it, so their new `norms` estimate
    the gradient that the whole set has now. A high learning rate makes it exceed the budget,
    whose limits are divided by `imbalance` to protect rare classes.
    """
    redrawn_norms = norms[was_learned & is_recorded]
    if not redrawn_norms.any():
        return MIN_PROBABILITY
    learned_sum = float(redrawn_norms.mean(dtype=np.float64)) * int(was_learned.sum())
    total = learned_sum + float(norms[~was_learned].sum(dtype=np.float64))
    limit = min(MAX_GROWTH * budget.fraction * total, budget.max_per_sample * len(norms))
    return min(max(BACKOFF_SLOPE * (imbalance * learned_sum / limit - 1), MIN_PROBABILITY), 1)
