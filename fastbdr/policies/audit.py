"""How `Auto` assesses one pass of a finished model. docs/label-issues.md has the formulas.

Such predictions are out of sample, and a flag removes nothing. So weaker evidence of noise suffices
than in training, and each label gets a posterior probability of being wrong.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdr.ops.row_stats import RowStats, count_classes, has_multiple_labels
from fastbdr.policies.base import Assessment, Decision, NoiseEstimate
from fastbdr.policies.confidence import (
    MIDDLE,
    TOP,
    DisagreementTable,
    assign_terciles,
    tabulate_disagreement,
)
from fastbdr.policies.detection import (
    MAX_MARGINAL_DISTANCE,
    NoiseStatus,
    compute_marginal_distance,
    detect_noise,
    has_uniform_noise,
)
from fastbdr.policies.noise_rate import find_learned_classes
from fastbdr.policies.posterior import SCORE_LIMIT, Posterior, match_noise_rate, move_to_valley
from fastbdr.policies.subsample import GOLDEN_RATIO, Subsample
from fastbdr.policies.transitions import MIN_LOG_LIFT, NoiseTransitionEstimate

CHUNK_SIZE = 1 << 16  # a chunk's temporaries stay in the cache
CONFIDENCE_DECIMALS, TIE_TOLERANCE = 3, 1e-3  # both for the rounding errors of a loss
# The plateau test. The ratios are relative to the disagreement rate of chance.
MIN_PLATEAU_RATE, MAX_PLATEAU_RATIO = 0.025, 0.65
MAX_ERROR_RATIO, MAX_LEVEL_ERROR_RATIO = 0.1, 0.2
MAX_WEAK_PLATEAU_RATIO = 0.5
MIN_CHANCE_Z, MAX_SLOPE_Z = 3.0, 1.5
# The score.
REVERSE_LIFT_WEIGHT = 0.5
# Widths on the scale of the scores, relative to the median absolute score.
MIRROR_WIDTH, POSTERIOR_WIDTH = 0.3, 0.25
POSTERIOR_WIDTH_RANGE = 1e-3, 1.0  # absolute, since zero probabilities give arbitrary scores


class Audit:
    """The assessment of one row for each sample. A row whose loss is NaN is omitted."""

    def __init__(self, rows: RowStats) -> None:
        self._rows, self._is_omitted = rows, rows.loss.isnan()
        self._subsample = Subsample(~self._is_omitted)
        self._sample = _break_ties(RowStats(*map(self._subsample.select, rows)))
        self._class_count = count_classes(rows)

    @property
    def has_class_logits(self) -> bool:
        """Whether the rows have logits of exclusive classes, which `assess` requires."""
        other_class = self._sample.top_other_class
        if not len(other_class) or other_class.min() < 0:
            return False
        return not has_multiple_labels(self._sample, self._class_count)

    def assess(self, noise_rate: float | None) -> Assessment:
        """Score and flag the samples. A `noise_rate` replaces the test for noise and the count."""
        rows, sample, class_count = self._rows, self._sample, self._class_count
        predicted_label = sample.get_predicted_label().long()
        tercile = assign_terciles(_compute_rounded_confidence(sample), predicted_label, class_count)
        table = tabulate_disagreement(sample, class_count, tercile)
        scores = rows.margin.clamp(-SCORE_LIMIT, SCORE_LIMIT).masked_fill_(
            self._is_omitted, torch.nan
        )
        keep_mask = torch.ones_like(rows.loss, dtype=torch.bool)
        is_learned = find_learned_classes(sample.margin, sample.given_label, class_count)
        if not (self._has_noise(table) if noise_rate is None else noise_rate):
            reason = _explain(table, noise_rate, 0)
            return Assessment(Decision(~keep_mask, keep_mask), NoiseEstimate(0.0), scores, reason)

        anchors = (tercile == TOP).nonzero()[:, 0]
        transitions = NoiseTransitionEstimate(
            predicted_label[anchors],
            sample.given_label[anchors],
            class_count,
            rows.loss.device,
        )
        _add_lifts(scores, rows, transitions)
        # The labels of a class that the model never predicts are ranked, but not flagged.
        candidate_scores = scores
        if is_learned.any() and not is_learned.all():
            is_candidate = is_learned.to(scores.device)[rows.given_label]
            candidate_scores = scores.where(is_candidate, torch.nan)
        posterior = self._fit_posterior(candidate_scores, tercile, noise_rate)
        if noise_rate is None:
            flagged_mask = candidate_scores > posterior.threshold
        else:
            flagged_mask = _select_top_fraction(candidate_scores, noise_rate)
        estimate = self._average_posterior(posterior, candidate_scores, class_count)
        reason = _explain(table, noise_rate, estimate.noise_rate)
        return Assessment(Decision(flagged_mask, keep_mask), estimate, scores, reason)

    def _has_noise(self, table: DisagreementTable) -> bool:
        if has_plateau(table):
            return True
        status = detect_noise(table, has_uniform_noise(self._sample))
        if status == NoiseStatus.SUSPECTED:
            return not _suggests_overlap(table)
        return status == NoiseStatus.NOISY

    def _fit_posterior(
        self, all_scores: Tensor, tercile: Tensor, noise_rate: float | None
    ) -> Posterior:
        scores, margin = self._subsample.select(all_scores), self._sample.margin
        if (is_unknown := scores.isnan()).any():
            scores, margin, tercile = (values[~is_unknown] for values in (scores, margin, tercile))
        scale = float(scores.abs().median())
        min_width, max_width = POSTERIOR_WIDTH_RANGE
        width = min(max(POSTERIOR_WIDTH * scale, min_width), max_width)
        if noise_rate is not None:
            return match_noise_rate(scores, noise_rate, width)
        noise_rate = _estimate_noise_rate(scores, margin, tercile, MIRROR_WIDTH * scale)
        return move_to_valley(match_noise_rate(scores, noise_rate, width), scores)

    def _average_posterior(
        self, posterior: Posterior, scores: Tensor, class_count: int
    ) -> NoiseEstimate:
        """Return the expected fraction of wrong labels, overall and for each given label."""
        sums = torch.zeros(2, class_count, dtype=torch.float64, device="cpu")
        columns = scores.cpu(), self._rows.given_label.cpu(), self._is_omitted.cpu()
        for chunk, label, is_omitted in _split_columns(*columns):
            if is_omitted.any():
                chunk, label = chunk[~is_omitted], label[~is_omitted]
            probabilities = posterior.compute_probabilities(chunk).nan_to_num_(0)
            sums[0] += label.bincount(minlength=class_count)
            sums[1] += label.bincount(probabilities.double(), class_count)
        counts, wrong_counts = sums
        return NoiseEstimate(float(wrong_counts.sum() / counts.sum()), wrong_counts / counts)


def has_plateau(table: DisagreementTable) -> bool:
    """Report whether the disagreement of the two upper terciles leaves few errors to the model.

    `detect_noise` needs a significant excess, which a few hundred rows can't show. This test only
    needs a model that is clearly above chance. It allows more errors if the terciles are level.
    """
    counts, disagreements = table.row_counts.sum(0), table.disagreement_counts.sum(0)
    row_count, confident_count = float(counts.sum()), float(counts[: MIDDLE + 1].sum())
    chance_rate, plateau_rate = table.chance_rate, _compute_plateau_rate(table)
    error_rate = float(disagreements.sum()) / row_count - plateau_rate
    lead, expected_count = chance_rate - plateau_rate, plateau_rate * float(counts[TOP])
    is_level = expected_count - float(disagreements[TOP]) < MAX_SLOPE_Z * math.sqrt(expected_count)
    allows_more_errors = is_level and not _suggests_overlap(table)
    return (
        MIN_PLATEAU_RATE < plateau_rate < MAX_PLATEAU_RATIO * chance_rate
        and lead > MIN_CHANCE_Z * math.sqrt(chance_rate * (1 - chance_rate) / confident_count)
        and error_rate < (MAX_LEVEL_ERROR_RATIO if allows_more_errors else MAX_ERROR_RATIO) * lead
    )


def _suggests_overlap(table: DisagreementTable) -> bool:
    """Report whether a weak model's plateau is more likely overlap than noise.

    A model that can't tell some classes apart confuses them at any confidence. Its plateau is then
    high, or one class absorbs the others, which shifts the marginal distribution.
    """
    if _compute_plateau_rate(table) > MAX_WEAK_PLATEAU_RATIO * table.chance_rate:
        return True
    return len(table.label_counts) > 2 and compute_marginal_distance(table) > MAX_MARGINAL_DISTANCE


def _compute_plateau_rate(table: DisagreementTable) -> float:
    upper = slice(MIDDLE + 1)
    return float(table.disagreement_counts[:, upper].sum() / table.row_counts[:, upper].sum())


def _break_ties(rows: RowStats) -> RowStats:
    """Let the label win a tie of k classes once in k times, or coarse votes would seem better.

    The rows don't give k, so it is taken as its upper bound: 1 / the label's probability.
    """
    tied = (rows.margin == 0).nonzero()[:, 0]
    if not len(tied):
        return rows
    tie_sizes = (rows.loss[tied] + TIE_TOLERANCE).exp().floor().clamp(min=2)
    contradicted = tied[(tied.double() * GOLDEN_RATIO).frac() < 1 - 1 / tie_sizes]
    return rows._replace(margin=rows.margin.index_fill(0, contradicted, torch.finfo().eps))


def _compute_rounded_confidence(rows: RowStats) -> Tensor:
    """Return the predicted class's log-probability, without rounding errors that reveal the label.

    Those would sort equal predictions by their agreement. The bound ranks the most confident rows.
    """
    confidence = (rows.margin.clamp(min=0) - rows.loss).round_(decimals=CONFIDENCE_DECIMALS)
    return torch.minimum(confidence, F.logsigmoid(rows.top2_gap))


def _add_lifts(scores: Tensor, rows: RowStats, transitions: NoiseTransitionEstimate) -> None:
    """Correct the margins in `scores` for how often each of two classes gets the other's label.

    Noise from the other class makes a wrong label likelier. Noise towards it has been learned by
    the model, and raises the margins of correct labels.
    """
    for chunk, label, other_class in _split_columns(scores, rows.given_label, rows.top_other_class):
        lift = transitions.compute_log_lift(other_class, label).clamp_(min=MIN_LOG_LIFT)
        reverse = transitions.compute_log_lift(label, other_class).clamp_(min=MIN_LOG_LIFT)
        chunk.add_(lift).sub_(reverse, alpha=REVERSE_LIFT_WEIGHT)


def _split_columns(*columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    chunk_size = CHUNK_SIZE if columns[0].is_cpu else len(columns[0])
    return zip(*(column.split(chunk_size) for column in columns), strict=True)


def _estimate_noise_rate(
    scores: Tensor, margin: Tensor, tercile: Tensor, mirror_width: float
) -> float:
    """Return the mean of two estimates of the fraction of wrong labels.

    The first is the disagreement among confident rows, which is exact for noise that depends only
    on the class. The second also finds noise on hard samples: it counts all positive scores, less
    the model's own errors, which are about as many as the scores just below 0.
    """

    def compute_fraction(mask: Tensor, members: Tensor) -> float:
        return int((mask & members).count_nonzero()) / max(int(members.count_nonzero()), 1)

    is_positive, disagrees = scores > 0, margin > 0
    confident_rate = compute_fraction(disagrees & is_positive, tercile <= MIDDLE)
    mirror_count = 2 * is_positive.count_nonzero() - (scores > -mirror_width).count_nonzero()
    mirror_rate = max(int(mirror_count) / len(scores), compute_fraction(disagrees, tercile == TOP))
    return (confident_rate + mirror_rate) / 2


def _select_top_fraction(scores: Tensor, fraction: float) -> Tensor:
    """Return the mask of the highest `fraction` of the scores that are not NaN."""
    count = round(fraction * int((~scores.isnan()).count_nonzero()))
    indices = scores.nan_to_num(-math.inf).topk(count, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, indices, True)


def _explain(table: DisagreementTable, given_rate: float | None, estimated_rate: float) -> str:
    if given_rate is not None:
        return f"noise_rate={given_rate:g} was given"
    rate = float(table.pool_classes().disagreement_rates[0, TOP])
    reason = f"the model contradicts {rate:.1%} of the labels where it is most confident"
    if estimated_rate:
        return f"{reason}, and about {estimated_rate:.1%} of all labels are probably wrong"
    return f"{reason}, which its own errors or overlapping classes can explain"
