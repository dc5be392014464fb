"""How many labels are wrong, from a subsample's moving averages on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbdr.policies.confidence import MIDDLE, TERCILE_COUNT, TOP, compute_quantiles
from fastbdr.policies.detection import (
    CLEAREST_FRACTION,
    MAX_ERROR_RATE,
    MIN_CLASS_RATE,
    compute_error_rate,
)

NARROW_MARGIN = 1.2  # a margin closer to 0 might as well have had the other sign
MAX_TYPICAL_RATIO = 6.0  # of the noise rate of typical samples to that of the clearest
MIN_RELATIVE_RECALL = 0.2
NOISY_CLASS_RATIO = 2.0


class NoiseRates(NamedTuple):
    """Fractions of wrong labels.

    Attributes:
        overall: The estimate for all samples.
        lower_bound: What the clearest samples show beyond the model's own errors.
    """

    overall: float
    lower_bound: float


def find_learned_classes(margin: Tensor, given_label: Tensor, class_count: int = 0) -> Tensor:
    """Return a mask that is false for each class whose labels the model almost never predicts."""
    agreement_counts = given_label.bincount((margin <= 0).double(), class_count)
    min_recall = MIN_RELATIVE_RECALL * float(agreement_counts.sum()) / len(given_label)
    return agreement_counts > min_recall * given_label.bincount(minlength=class_count)


def estimate_noise_rates(
    margin: Tensor, top2_gap: Tensor, predicted_label: Tensor, tercile: Tensor
) -> NoiseRates:
    """Return the larger of two estimates: one pools the classes, the other sums the noisy ones."""
    low, high, highest = compute_quantiles(top2_gap, 1 / 3, 2 / 3, 1 - CLEAREST_FRACTION)
    clearest_rate, clearest_errors = _measure_disagreement(margin, top2_gap >= highest)
    typical_rate, typical_errors = _measure_disagreement(
        margin, (top2_gap >= low) & (top2_gap <= high)
    )
    # People err most on hard samples, so typical ones may show more noise than the clearest.
    pooled_rate = max(typical_rate - typical_errors, clearest_rate)
    pooled_rate = min(pooled_rate, MAX_TYPICAL_RATIO * clearest_rate)
    overall_rate, overall_errors = _measure_disagreement(margin, top2_gap >= 0)
    if not overall_errors:  # an exact model needs no subset, whose rate has a sampling error
        pooled_rate = max(pooled_rate, overall_rate)

    summed_rate = _sum_class_noise(margin, predicted_label, tercile, clearest_rate)
    return NoiseRates(max(pooled_rate, summed_rate), clearest_rate - clearest_errors)


def estimate_multilabel_rates(margin: Tensor) -> NoiseRates:
    """Return the rates for rows that are each sample's worst of several labels.

    That choice overrepresents wrong labels among the clearest rows, so all rows are counted.
    """
    rate, error_rate = _measure_disagreement(margin, torch.ones_like(margin, dtype=torch.bool))
    return NoiseRates(max(rate - error_rate, 0), 0)


def _sum_class_noise(
    margin: Tensor, predicted_label: Tensor, tercile: Tensor, clearest_rate: float
) -> float:
    """Return the noise of the classes whose anchors show much more than the clearest samples.

    Noise lowers the confidence in its class, which is then missing from the clearest samples.
    """
    cells = tercile.add(predicted_label, alpha=TERCILE_COUNT)
    cell_count = (int(predicted_label.max()) + 1) * TERCILE_COUNT
    sizes = cells.bincount(minlength=cell_count).view(-1, TERCILE_COUNT).double()
    counts = cells.bincount((margin > 0).double(), cell_count).view_as(sizes)
    anchor_rate = float(counts[:, TOP].sum() / sizes[:, TOP].sum())
    error_rate = compute_error_rate(float(counts.sum()) / len(margin), anchor_rate)
    if anchor_rate <= NOISY_CLASS_RATIO * clearest_rate or error_rate >= MAX_ERROR_RATE:
        return 0.0
    min_rate = max(MIN_CLASS_RATE, NOISY_CLASS_RATIO * max(clearest_rate, error_rate))
    rates = counts / sizes.clamp(min=1)
    noisy_sizes = sizes.sum(1) * (rates[:, TOP] > min_rate)
    return float(noisy_sizes @ torch.maximum(rates[:, TOP], rates[:, MIDDLE])) / len(margin)


def _measure_disagreement(margin: Tensor, is_member: Tensor) -> tuple[float, float]:
    """Return the members' disagreement rate, and the part of it that is the model's own errors.

    For each label that a model only just agrees with, it contradicts about one by mistake.
    """
    member_count = int(is_member.count_nonzero())
    disagreement_count, wide_count = (
        int((is_member & (margin > limit)).count_nonzero()) for limit in (0, -NARROW_MARGIN)
    )
    return disagreement_count / member_count, (wide_count - disagreement_count) / member_count
