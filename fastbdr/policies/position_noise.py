"""From a histogram of tags or pixels to a margin threshold for each pair of classes.

The anchors of a class are the positions in the top tercile of confidence among those for which it
is predicted. Their labels estimate that class's row of the noise transition matrix. Matrices here
are indexed [given label, predicted class], and docs/tokens.md explains the formula.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbdr.ops.position_table import PositionHistogram
from fastbdr.policies.confidence import MIDDLE, TERCILE_COUNT, TOP, DisagreementTable
from fastbdr.policies.detection import (
    MAX_MARGINAL_DISTANCE,
    MIN_KAPPA_RATIO,
    NoiseStatus,
    compute_kappa_ratio,
    detect_noise,
)

MAX_EFFECTIVE_POSITIONS = 64  # for each sample, since its positions are correlated
FULL_EVIDENCE_RATE = 0.03
SYMMETRY_WEIGHT = 2.0
OVERLAP_WEIGHT = 10.0
MIN_RECALL = 0.25
ABSORBED_RECALL = 0.5
MIN_BIAS_Z, MIN_BIAS_ODDS_RATIO = 3.0, 3.0


class TercileCounts(NamedTuple):
    """A histogram with its confidence bins merged into terciles, the top one first.

    Attributes:
        label_counts: [predicted class, tercile, given label].
        runner_up_sums: [predicted class, tercile].
    """

    label_counts: Tensor
    runner_up_sums: Tensor

    @staticmethod
    def from_histogram(histogram: PositionHistogram, sample_count: int) -> "TercileCounts":
        """Divide each bin among the terciles that it overlaps, and scale to the effective size."""
        bin_counts = histogram.label_counts.sum(2)[:, None]
        bin_ends = bin_counts.cumsum(2)
        edges = bin_ends[..., -1:] * torch.linspace(0, 1, TERCILE_COUNT + 1).to(bin_ends)[:, None]
        fractions_below = ((edges - bin_ends) / bin_counts.clamp(min=1) + 1).clamp(0, 1)
        scale = min(1, MAX_EFFECTIVE_POSITIONS * sample_count / float(bin_counts.sum()))
        weights = scale * fractions_below.diff(dim=1)  # [class, tercile, bin]
        runner_up_sums = (weights * histogram.runner_up_sums[:, None]).sum(2)
        return TercileCounts(weights @ histogram.label_counts, runner_up_sums)

    def tabulate_disagreement(self) -> DisagreementTable:
        """Return the input of the noise test."""
        row_counts = self.label_counts.sum(2)
        return DisagreementTable(
            row_counts=row_counts,
            disagreement_counts=row_counts - self.label_counts.diagonal(dim1=0, dim2=2).T,
            runner_up_sums=self.runner_up_sums,
            label_counts=self.label_counts.sum((0, 1)),
        )

    def detect_noise(self) -> NoiseStatus:
        """Run the noise test, but look for absorbed classes by recall instead of by the marginals.

        Omitted entities or objects also make the predictions' marginal differ from the labels'.
        """
        table = self.tabulate_disagreement()
        status = detect_noise(table)
        if status != NoiseStatus.NO_EXCESS and self.is_model_biased():
            return NoiseStatus.OVERLAP
        if status != NoiseStatus.OVERLAP or compute_kappa_ratio(table) <= MIN_KAPPA_RATIO:
            return status
        absorbed_count = table.label_counts[self.compute_recalls() < ABSORBED_RECALL].sum()
        is_absorbed = absorbed_count >= MAX_MARGINAL_DISTANCE * table.label_counts.sum()
        return status if is_absorbed else NoiseStatus.NOISY

    def is_model_biased(self) -> bool:
        """Report whether a class is predicted where another label is more frequent.

        Class weights do that near the decision boundary, and much less among the anchors. A model
        that fits its labels does it nowhere, whether they are noisy or not.
        """
        top, bottom = self.label_counts[:, TOP], self.label_counts[:, -1]
        own_top, own_bottom = top.diagonal()[:, None], bottom.diagonal()[:, None]
        is_outnumbered = bottom - own_bottom > MIN_BIAS_Z * (bottom + own_bottom).sqrt()
        is_steep = bottom * own_top > MIN_BIAS_ODDS_RATIO * top * own_bottom
        return bool((is_outnumbered & is_steep).any())

    def estimate_transition_rates(self) -> Tensor:
        """Return the fraction of each class's anchors with each label, less a standard error."""
        anchors = self.label_counts[:, TOP].T
        lower_bounds = (anchors - anchors.sqrt()).clamp(min=0).fill_diagonal_(0)
        return lower_bounds / anchors.sum(0).clamp(min=1)

    def estimate_overlap(self) -> Tensor:
        """Return each pair's errors in the opposite direction, relative to its anchors' errors.

        Only the excess of the middle tercile over the top one counts. Random noise has none, so
        the excess is confusion that depends on the input, and the model has learned it.
        """
        top, middle = self.label_counts[:, TOP], self.label_counts[:, MIDDLE]
        return (middle - top).clamp(min=0) / top.T.clamp(min=1)

    def compute_recalls(self) -> Tensor:
        """Return, for each given label, the fraction of its positions where the model agrees."""
        confusion = self.label_counts.sum(1)
        return confusion.diagonal() / confusion.sum(0).clamp(min=1)


def compute_margin_thresholds(transition_rates: Tensor, overlap: Tensor, recalls: Tensor) -> Tensor:
    """Return the margin above which a label is taken as wrong, or infinity.

    It is 0 for frequent noise in one direction, such as entities that were left untagged. Masking
    in both directions would only confirm the model's own decision boundary.
    """
    thresholds = (
        (FULL_EVIDENCE_RATE / transition_rates).log().clamp(min=0)
        + SYMMETRY_WEIGHT * (transition_rates.T / transition_rates).log1p()
        + OVERLAP_WEIGHT * overlap.log1p()
    )
    # A class that the model has not learned, such as a rare one, would lose all its positions.
    has_evidence = (transition_rates > 0) & (recalls >= MIN_RECALL)[:, None]
    return thresholds.where(has_evidence, torch.inf)
