"""The test that tells wrong labels from a model's own errors. docs/policies.md has the formulas.

Wrong labels on separable classes and a random outcome can give the same probabilities. They differ
in shape: noise leaves a plateau of disagreement up to the highest confidence, and few errors above
that plateau.
"""

import math
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from fastbdr.ops.row_stats import RowStats
from fastbdr.policies.confidence import TOP, DisagreementTable, compute_quantiles

# The excess test, which is repeated at every step, for all classes together and for each.
MIN_POOLED_RATE, MIN_POOLED_Z = 0.01, 3.5
MIN_CLASS_RATE, MIN_CLASS_Z = 0.05, 3.0
MIN_CLASS_CONTRAST = 3.0  # of one class's disagreement rate to that of the others
MAX_ERROR_RATE = 0.16  # a weaker model confuses some classes at any confidence
PLATEAU_RATIO = 0.4
CLEAREST_FRACTION = 1 / 6  # of the rows, by the gap between their two largest logits
MAX_FAR_FRACTION = 0.75  # of a model's own errors, whose label is below the runner-up
# Many balanced classes leave a model few such errors of its own, so a lower z-score suffices.
MANY_CLASSES_Z, MANY_CLASS_COUNT, BALANCED_COUNT_RATIO = 1.5, 20, 0.5
NEAR_CHANCE_UNIFORMITY = 0.955
# Above this kappa ratio a false alarm is rare, so a small data set may pass with a lower z-score.
SEPARATED_KAPPA_RATIO, SEPARATED_Z = 0.85, 1.0
# The separability test.
MIN_CHANCE_Z = 7.0
MIN_KAPPA_RATIO = 0.72
MAX_MARGINAL_DISTANCE = 0.08
DIFFUSE_RUNNER_UP_RATIO = 4.0
# Classes without errors: their fraction of the rows, and of the disagreement.
MIN_EXACT_FRACTION, MAX_EXACT_ERROR_RATIO = 0.1, 0.12
# The limits for a model that is too weak for removal.
WEAK_KAPPA_RATIO, WEAK_PLATEAU_RATIO, WEAK_RUNNER_UP_RATIO = 0.62, 0.55, 2.5


class NoiseStatus(IntEnum):
    """What is known about the noise. Checkpoints store the numbers."""

    UNTRAINED = 0
    NO_EXCESS = 1  # the model's own errors explain the anchors' disagreement
    OVERLAP = 2  # they don't, but overlapping classes or a random outcome may
    NOISY = 3
    NO_LOGITS = 4
    SUSPECTED = 5  # enough evidence to flag labels, but not to remove them
    GIVEN = 6  # the user has given the noise rate

    @property
    def shows_noise(self) -> bool:
        """Whether the test has found enough evidence to flag labels."""
        return self in (NoiseStatus.SUSPECTED, NoiseStatus.NOISY)


def detect_noise(table: DisagreementTable, is_uniform: bool = False) -> NoiseStatus:
    """Return NO_EXCESS, OVERLAP, SUSPECTED or NOISY, in the order of increasing evidence.

    `is_uniform` is the result of `has_uniform_noise`, which needs more than the table.
    """
    kappa_ratio = compute_kappa_ratio(table)
    if is_uniform and kappa_ratio > WEAK_KAPPA_RATIO:
        return NoiseStatus.NOISY
    if not (is_uniform or has_excess_disagreement(table, kappa_ratio)):
        return NoiseStatus.NO_EXCESS
    pooled = table.pool_classes()
    rates = pooled.disagreement_rates[0]
    # A class that is absorbed by its neighbours also gives a plateau. The predictions then have
    # another marginal distribution than the labels, and most errors fall on the runner-up. With
    # two classes, kappa shows that already.
    are_marginals_close = compute_marginal_distance(table) < MAX_MARGINAL_DISTANCE
    runner_up_rate = pooled.runner_up_sums[0, TOP] / pooled.row_counts[0, TOP]
    if kappa_ratio > MIN_KAPPA_RATIO:
        are_errors_diffuse = rates[TOP] > DIFFUSE_RUNNER_UP_RATIO * runner_up_rate
        is_learned = are_marginals_close or are_errors_diffuse or len(table.label_counts) == 2
        return NoiseStatus.NOISY if is_learned and rates[TOP] < 0.5 else NoiseStatus.OVERLAP
    is_suspected = (
        kappa_ratio > WEAK_KAPPA_RATIO
        and are_marginals_close
        and rates[TOP] > WEAK_RUNNER_UP_RATIO * runner_up_rate
        and rates[TOP] > WEAK_PLATEAU_RATIO * rates[TOP + 1 :].mean()
    )
    return NoiseStatus.SUSPECTED if is_suspected else NoiseStatus.OVERLAP


def has_excess_disagreement(table: DisagreementTable, kappa_ratio: float) -> bool:
    """Report whether the anchors of all classes, or of one, show more than the model's errors."""
    class_count, pooled = len(table.label_counts), table.pool_classes()
    anchor_rate = float(pooled.disagreement_rates[0, TOP])
    is_separated = kappa_ratio > SEPARATED_KAPPA_RATIO
    min_z = SEPARATED_Z if is_separated and anchor_rate > MIN_CLASS_RATE else MIN_POOLED_Z
    if anchor_rate > MIN_POOLED_RATE and compute_excess_z(pooled, class_count) > min_z:
        return True
    overall_rate = float(pooled.disagreement_counts.sum() / pooled.row_counts.sum())
    # Two classes that overlap would both show disagreement.
    rest_counts = (pooled.row_counts - table.row_counts)[:, TOP].clamp(min=1)
    rest_rates = (pooled.disagreement_counts - table.disagreement_counts)[:, TOP] / rest_counts
    is_large = table.disagreement_rates[:, TOP] > MIN_CLASS_RATE + MIN_CLASS_CONTRAST * rest_rates
    return compute_error_rate(overall_rate, anchor_rate) < MAX_ERROR_RATE and bool(
        (is_large & (compute_excess_z(table, class_count) > MIN_CLASS_Z)).any()
    )


def has_structural_zeros(table: DisagreementTable) -> bool:
    """Report whether some classes hold all of the disagreement, and the others almost none.

    That is the pattern of a random outcome which only a part of the population can have. If the
    cause is noise after all, the model has no errors that a removal could correct.
    """
    is_exact = table.disagreement_counts[:, TOP] == 0
    return bool(
        table.row_counts[is_exact].sum() > MIN_EXACT_FRACTION * table.row_counts.sum()
        and table.disagreement_counts[is_exact].sum()
        < MAX_EXACT_ERROR_RATIO * table.disagreement_counts.sum()
    )


def compute_error_rate(disagreement_rate: float, noise_rate: float) -> float:
    """Return the model's own error rate: its disagreement with the labels that are correct."""
    return max(disagreement_rate - noise_rate, 1e-6) / max(1 - noise_rate, 1e-6)


def has_uniform_noise(rows: RowStats) -> bool:
    """Report whether the clearest rows' contradicted labels are mostly not even the runner-up.

    A model's own errors are mostly its second choice, so this finds a low rate of uniform noise
    that the errors of a weak model would hide.
    """
    (min_gap,) = compute_quantiles(rows.top2_gap, 1 - CLEAREST_FRACTION)
    is_clear = rows.top2_gap >= min_gap
    clear_count = int(is_clear.count_nonzero())
    count = int((is_clear & (rows.margin > 0)).count_nonzero())
    far_count = int((is_clear & (rows.margin > rows.top2_gap)).count_nonzero())
    standard_error = math.sqrt(count * MAX_FAR_FRACTION * (1 - MAX_FAR_FRACTION))
    far_rate = far_count / clear_count
    # Uniform noise would give every class its part of the wrong labels, so none can be very rare.
    label_counts = np.bincount(rows.given_label.numpy())
    label_counts = label_counts[label_counts > 0]
    # The errors of a model near chance are almost uniform too, so there the limit is tighter.
    is_near_chance = 2 * count >= clear_count
    uniform_fraction = 1 - 1 / max(len(label_counts) - 1, 1)
    if is_near_chance and far_count <= NEAR_CHANCE_UNIFORMITY * uniform_fraction * count:
        return False
    rare_count_ratio = float(np.quantile(label_counts / label_counts.mean(), 0.1))
    has_many = len(label_counts) >= MANY_CLASS_COUNT and rare_count_ratio > BALANCED_COUNT_RATIO
    min_z = MANY_CLASSES_Z if has_many else MIN_CLASS_Z
    return (
        far_rate > MIN_POOLED_RATE
        and rare_count_ratio > far_rate / 2
        and far_count - MAX_FAR_FRACTION * count > min_z * standard_error
    )


def compute_excess_z(table: DisagreementTable, class_count: int) -> Tensor:
    """Return by how many standard errors each class's anchors exceed the model's own error rate.

    That rate has two bounds, and exceeding either counts. A calibrated model errs about as often as
    its lower choices' probabilities say: the runner-up's, times a factor for the other classes.
    Calibrated or not, it errs at under PLATEAU_RATIO times the rate of the other terciles.
    """
    anchor_counts, disagreements = table.row_counts[:, TOP], table.disagreement_counts[:, TOP]
    other_counts = table.row_counts.sum(1) - anchor_counts
    other_disagreements = table.disagreement_counts.sum(1) - disagreements
    tail_factor = 1 + math.log(max(class_count - 1, 1)) / 2
    plateau_factor = PLATEAU_RATIO * anchor_counts / other_counts.clamp(min=1)

    variance = _compute_binomial_variance(disagreements, anchor_counts) + 1
    other_variance = _compute_binomial_variance(other_disagreements, other_counts)
    calibration_excess = disagreements - tail_factor * table.runner_up_sums[:, TOP]
    plateau_excess = disagreements - plateau_factor * other_disagreements
    return torch.maximum(
        calibration_excess / variance.sqrt(),
        plateau_excess / (variance + plateau_factor**2 * other_variance).sqrt(),
    )


def compute_kappa_ratio(table: DisagreementTable) -> float:
    """Return Cohen's kappa of all rows over that of the anchors; 0 if those are near chance.

    Label noise scales kappa by one factor at every confidence, so the ratio stays near 1.
    Overlapping classes lower kappa mainly at low confidence.
    """
    row_count, anchor_count = float(table.row_counts.sum()), float(table.row_counts[:, TOP].sum())
    chance_rate = table.chance_rate
    anchor_lead = chance_rate - float(table.disagreement_counts[:, TOP].sum()) / anchor_count
    if anchor_lead <= MIN_CHANCE_Z * math.sqrt(chance_rate * (1 - chance_rate) / anchor_count):
        return 0.0
    return (chance_rate - float(table.disagreement_counts.sum()) / row_count) / anchor_lead


def compute_marginal_distance(table: DisagreementTable) -> float:
    """Return the total variation distance between the predicted and the given labels."""
    differences = table.row_counts.sum(1) - table.label_counts
    return float(differences.abs().sum() / table.label_counts.sum()) / 2


def _compute_binomial_variance(counts: Tensor, totals: Tensor) -> Tensor:
    return counts * (1 - counts / totals.clamp(min=1))
