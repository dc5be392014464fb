"""`Auto` for samples with many positions: it masks tags, and only ranks generative text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastbdr.ops.position_table import (
    MARGIN_BIN_COUNT,
    MARGIN_BIN_WIDTH,
    PositionHistogram,
    WorstPositions,
    exceeds_threshold,
    look_up_pairs,
)
from fastbdr.policies.base import Assessment, Decision, NoiseEstimate, SampleStats
from fastbdr.policies.detection import NoiseStatus
from fastbdr.policies.position_noise import TercileCounts, compute_margin_thresholds

EMA_WEIGHT = 0.5
RATE_DECAY = 0.9  # Memorisation lowers the measured rates, so they fall by at most 10% a step.
LIFT_BASE_RATE = 0.01
TEXT_TOKEN_COUNT = 4  # the worst tokens whose mean is a text's score
ACTIVE_THRESHOLD = 2.0  # A lower threshold masks enough positions to bias the overlap.
MIN_GAP_RATIO = 0.7
GAP_PRIOR_COUNT = 4  # positions with the data set's mean gap, added to each sample

_EXPLANATIONS = {
    NoiseStatus.UNTRAINED: "the model is warming up, or class weights bias it",
    NoiseStatus.NO_EXCESS: "the confident predictions agree with the labels",
    NoiseStatus.SUSPECTED: "some positions look mislabelled, but the evidence is weak",
    NoiseStatus.OVERLAP: "overlapping classes or a biased model may explain the disagreement",
}


class PositionState(NamedTuple):
    """Real values are float32. Matrices are [given label, predicted class], and empty for text.

    Attributes:
        step_count: The number of updates.
        status: A NoiseStatus. NOISY is final, since masking changes the evidence.
        scores: [sample_count]. The exponential moving average of the samples' scores.
        is_unfamiliar: bool [sample_count]. See `find_unfamiliar_samples`. These are not masked.
        transition_rates: See `TercileCounts.estimate_transition_rates`.
        overlap: See `TercileCounts.estimate_overlap`.
        margin_thresholds: See `compute_margin_thresholds`.
        margin_tail: [margin bin]. The fraction of the positions in this bin or a higher one.
        class_noise_rates: [class_count]. The estimated fraction of wrong positions by given label.
        masked_fraction: The fraction of the positions that had weight 0 in the latest step.
    """

    step_count: int
    status: int
    scores: Tensor
    is_unfamiliar: Tensor
    transition_rates: Tensor
    overlap: Tensor
    margin_thresholds: Tensor
    margin_tail: Tensor
    class_noise_rates: Tensor
    masked_fraction: float

    @staticmethod
    def create(sample_count: int, class_count: int) -> PositionState:
        """Return the state before any update."""

        def fill(value: float, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.float32, device="cpu")

        return PositionState(
            step_count=0,
            status=int(NoiseStatus.UNTRAINED),
            scores=fill(torch.nan, sample_count),
            is_unfamiliar=fill(0, sample_count).bool(),
            transition_rates=fill(0, class_count, class_count),
            overlap=fill(0, class_count, class_count),
            margin_thresholds=fill(torch.inf, class_count, class_count),
            margin_tail=fill(0, MARGIN_BIN_COUNT),
            class_noise_rates=fill(0, class_count),
            masked_fraction=0.0,
        )

    def get_mask_thresholds(self, max_fraction: float = 1) -> Tensor:
        """Return the thresholds for masking, which needs more evidence than flagging."""
        return self.limit_thresholds(max_fraction if self.status == NoiseStatus.NOISY else 0)

    def limit_thresholds(self, max_fraction: float) -> Tensor:
        """Raise the thresholds until at most that fraction of the positions exceeds them."""
        bin_count = int((self.margin_tail > max_fraction).sum())
        is_blocked = max_fraction == 0 or bin_count == MARGIN_BIN_COUNT
        floor = torch.inf if is_blocked else bin_count * MARGIN_BIN_WIDTH
        return self.margin_thresholds.clamp(min=floor)


@dataclass(frozen=True)
class PositionPolicy:
    """Pure functions of a PositionState.

    Attributes:
        noise_rate: That of `Auto`: for tags a fraction of the positions, for text of the samples.
    """

    noise_rate: float | None

    def update_state(
        self,
        state: PositionState,
        stats: SampleStats,
        worst: WorstPositions,
        histogram: PositionHistogram | None,
    ) -> PositionState:
        """Return the state after this step's batches."""
        if histogram is not None and histogram.label_counts.any():
            state = self._update_thresholds(state, stats, histogram)
            state = state._replace(is_unfamiliar=find_unfamiliar_samples(worst))
        scores, previous = score_samples(state, worst), state.scores.to(worst.position.device)
        average = previous.lerp(scores, EMA_WEIGHT).where(~previous.isnan(), scores)
        is_new = stats.recorded_this_step & stats.has_finite_loss & ~scores.isnan()
        return state._replace(
            step_count=state.step_count + 1, scores=average.where(is_new, previous)
        )

    def _update_thresholds(
        self, state: PositionState, stats: SampleStats, histogram: PositionHistogram
    ) -> PositionState:
        sample_count = int(stats.recorded_this_step.count_nonzero())
        terciles = TercileCounts.from_histogram(histogram, sample_count)
        table, rates = (
            terciles.tabulate_disagreement(),
            terciles.estimate_transition_rates().float(),
        )
        status = state.status
        if status == NoiseStatus.NOISY:
            rates = rates.maximum(RATE_DECAY * state.transition_rates)
        elif state.step_count or stats.is_audit:  # In its first epoch the model changes too fast.
            is_given = self.noise_rate is not None
            status = int(NoiseStatus.NOISY if is_given else terciles.detect_noise())

        position_count = float(histogram.label_counts.sum())
        is_active = state.get_mask_thresholds() < ACTIVE_THRESHOLD
        wrong_counts = rates * table.row_counts.sum(1).float()
        state = state._replace(
            status=status,
            transition_rates=rates,
            overlap=state.overlap.where(is_active, terciles.estimate_overlap().float()),
            margin_tail=(
                histogram.margin_counts.flip(0).cumsum(0).flip(0) / position_count
            ).float(),
            masked_fraction=float(histogram.masked_count) / position_count,
        )
        if status not in (NoiseStatus.SUSPECTED, NoiseStatus.NOISY):
            return state._replace(
                margin_thresholds=torch.full_like(rates, torch.inf),
                class_noise_rates=torch.zeros_like(state.class_noise_rates),
            )
        state = state._replace(
            margin_thresholds=compute_margin_thresholds(
                rates, state.overlap, terciles.compute_recalls()
            ),
            class_noise_rates=(wrong_counts.sum(1) / table.label_counts.clamp(min=1))
            .clamp(max=1)
            .float(),
        )
        if self.noise_rate is None:
            return state
        return state._replace(margin_thresholds=state.limit_thresholds(self.noise_rate))

    def assess(self, state: PositionState, worst: WorstPositions) -> Assessment:
        """Flag the samples with a wrong tag. Flag and remove the `noise_rate` of the texts."""
        scores = state.scores.to(worst.position.device)
        scored_count = int((~scores.isnan()).sum())
        flagged_mask = torch.zeros_like(scores, dtype=torch.bool)
        keep_mask, class_noise_rates = ~flagged_mask, None
        if state.margin_thresholds.numel():
            thresholds = state.margin_thresholds.to(scores.device)
            flagged_mask = exceeds_threshold(worst.stats, thresholds).any(1)
            reason, class_noise_rates = _explain_tags(state), state.class_noise_rates
        elif self.noise_rate is None:
            reason = "generative text is only ranked, unless noise_rate is given"
        else:
            count = round(self.noise_rate * scored_count)
            flagged_mask[scores.nan_to_num(-torch.inf).topk(count).indices] = True
            keep_mask, reason = ~flagged_mask, f"noise_rate={self.noise_rate:g} of the texts"
        noise_rate = int(flagged_mask.sum()) / max(scored_count, 1)
        estimate = NoiseEstimate(noise_rate, class_noise_rates)
        return Assessment(Decision(flagged_mask, keep_mask), estimate, scores, reason)


def find_unfamiliar_samples(worst: WorstPositions) -> Tensor:
    """Return the samples on which the model is much less confident than on the data set.

    It has yet to learn them, as with a minority language, and a masked position never teaches it.
    The confidence is the mean top-2 gap, which depends on neither the labels nor the length.
    """
    counts, gap_sums = worst.target_count.clamp(min=0), worst.gap_sum
    mean_gap = gap_sums.nansum() / counts.sum()
    sample_gaps = (gap_sums + GAP_PRIOR_COUNT * mean_gap) / (counts + GAP_PRIOR_COUNT)
    return sample_gaps < MIN_GAP_RATIO * mean_gap


def score_positions(state: PositionState, worst: WorstPositions) -> Tensor:
    """Return the scores of the worst positions, with NaN for none.

    A tag's score is its margin plus the log-lift of its pair of classes. In text it is the loss.
    """
    stats = worst.stats
    if not state.transition_rates.numel():
        return stats.loss
    log_lifts = (state.transition_rates / LIFT_BASE_RATE).log1p().to(stats.loss.device)
    scores = stats.margin + look_up_pairs(log_lifts, stats, 0)
    return scores.where(~scores.isnan(), stats.loss)


def score_samples(state: PositionState, worst: WorstPositions) -> Tensor:
    """Return the score of each sample's worst tag, or the mean of a text's worst tokens."""
    scores = score_positions(state, worst)
    if not state.transition_rates.numel():
        return scores[:, :TEXT_TOKEN_COUNT].nanmean(1)
    has_positions = worst.position[:, 0] >= 0
    return scores.nan_to_num(-torch.inf).amax(1).where(has_positions, torch.nan)


def _explain_tags(state: PositionState) -> str:
    if state.status != NoiseStatus.NOISY:
        return _EXPLANATIONS[NoiseStatus(state.status)]
    return f"some positions are mislabelled; {state.masked_fraction:.1%} were masked in this step"
