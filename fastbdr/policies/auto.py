"""The default policy, which reads from the data whether to flag or remove anything."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastbdr.ops.row_stats import RowStats
from fastbdr.policies.audit import Audit
from fastbdr.policies.auto_update import AutoUpdate, create_auto_state
from fastbdr.policies.base import (
    Assessment,
    Decision,
    NoiseEstimate,
    Policy,
    SampleStats,
    State,
    check_fraction,
)
from fastbdr.policies.detection import NoiseStatus
from fastbdr.policies.noise_rate import find_learned_classes
from fastbdr.policies.subsample import Subsample

_DISAGREEMENT = "the model contradicts {rate:.1%} of the labels where it is most confident"
_REASONS = {
    NoiseStatus.UNTRAINED: "the model is not trained yet",
    NoiseStatus.NO_EXCESS: _DISAGREEMENT + ", which its own errors can explain",
    NoiseStatus.OVERLAP: _DISAGREEMENT + ", which overlapping classes or chance can explain",
    NoiseStatus.SUSPECTED: _DISAGREEMENT
    + ", so labels may be wrong, but nothing shows that it would gain from their removal",
    NoiseStatus.NOISY: _DISAGREEMENT + ", so about {noise_rate:.1%} are probably wrong",
    NoiseStatus.NO_LOGITS: "losses without logits can't tell hard samples from wrong ones",
    NoiseStatus.GIVEN: "noise_rate={noise_rate:g} was given",
}


@dataclass(frozen=True)
class ScoreThresholds(NoiseEstimate):
    """A noise estimate with the scores above which samples are flagged and removed.

    Attributes:
        is_class_learned: bool [class_count]. None if no class has to be spared.
    """

    flag_threshold: float = math.inf
    removal_threshold: float = math.inf
    is_class_learned: Tensor | None = None


@dataclass(frozen=True)
class Auto(Policy):
    """Flags the labels that are probably wrong, and removes them if the model gains from that.

    A model is rarely wrong where it is most confident, so the labels that it contradicts there
    show whether there is noise, and how much. A removed sample is still scored, and returns when
    the model comes to agree with it. Losses without logits are only scored, since they can't tell
    a hard sample from a wrong one.

    Args:
        noise_rate: The fraction of wrong labels, if it is known. It replaces the test for noise,
            and also applies to losses without logits.

    Raises:
        ValueError: If `noise_rate` is neither None nor a number from 0 to 1.

    Example:
        >>> import fastbdr
        >>> bdr = fastbdr.BDR(1000, policy=fastbdr.Auto(noise_rate=0.05))
    """

    noise_rate: float | None = None

    def __post_init__(self) -> None:
        if self.noise_rate is not None:
            check_fraction("noise_rate", self.noise_rate)

    def create_state(self, sample_count: int) -> State:
        return create_auto_state(sample_count)

    def update_state(self, stats: SampleStats, state: State) -> None:
        is_new = stats.recorded_this_step & stats.has_finite_loss
        if not is_new.any():
            return
        AutoUpdate(stats, state, is_new).run(self.noise_rate)
        state["was_audited"].fill_(False)
        if stats.is_audit and (audit := Audit(stats.latest)).has_class_logits:
            state["score_mean"] = audit.assess(self.noise_rate).scores
            state["was_audited"].fill_(True)

    def estimate_noise(self, stats: SampleStats, state: State) -> ScoreThresholds:
        noise_rate = float(state["noise_rate"])
        if not noise_rate:
            has_estimate = int(state["status"]) != NoiseStatus.NO_LOGITS
            return ScoreThresholds(0.0 if has_estimate else math.nan)
        subsample = Subsample(~state["score_mean"].isnan())
        scores, margin, label = (
            subsample.select(state[name]) for name in ("score_mean", "margin_ema", "given_label")
        )
        is_learned = None
        if has_logits := bool(label.min() >= 0):
            is_learned = find_learned_classes(margin, label, int(state["given_label"].max()) + 1)
            scores = scores.where(is_learned[label], torch.nan)
        rates = noise_rate, noise_rate * float(state["removal_fraction"])
        flag_threshold, removal_threshold = _find_thresholds(scores, rates)

        is_flagged = scores > flag_threshold
        if int(state["status"]) != NoiseStatus.GIVEN:
            is_flagged &= subsample.select(state["was_contradicted"])
        class_rates = label.bincount(is_flagged.double()) / label.bincount() if has_logits else None
        return ScoreThresholds(
            float(is_flagged.double().mean()),
            class_rates,
            flag_threshold,
            removal_threshold,
            None if is_learned is None or is_learned.all() else is_learned,
        )

    def decide(self, stats: SampleStats, state: State, estimate: NoiseEstimate) -> Decision:
        assert isinstance(estimate, ScoreThresholds)
        scores = state["score_mean"]
        flagged_mask = scores > estimate.flag_threshold
        if int(state["status"]) != NoiseStatus.GIVEN:
            flagged_mask &= state["was_contradicted"]
        if estimate.is_class_learned is not None:
            is_learned = estimate.is_class_learned.to(scores.device)
            flagged_mask &= is_learned.index_select(0, state["given_label"].clamp(min=0))
        if estimate.removal_threshold == math.inf:
            return Decision(flagged_mask, torch.ones_like(flagged_mask))

        is_removed = flagged_mask & (scores > estimate.removal_threshold) & state["is_removable"]
        return Decision(flagged_mask, ~is_removed)

    def assess(self, stats: SampleStats, state: State) -> Assessment:
        assessment = super().assess(stats, state)
        if not (state["was_audited"] and (audit := Audit(stats.latest)).has_class_logits):
            return assessment
        # An audit flags on weaker evidence, so a removal also needs the test of training.
        result = audit.assess(self.noise_rate)
        flagged_mask = result.decision.flagged_mask
        keep_mask = assessment.decision.keep_mask | ~flagged_mask
        return result._replace(decision=Decision(flagged_mask, keep_mask))

    def audit(self, row_stats: RowStats) -> Assessment:
        if (audit := Audit(row_stats)).has_class_logits:
            return audit.assess(self.noise_rate)  # removes nothing, so it needs no state
        return super().audit(row_stats)

    def get_scores(self, stats: SampleStats, state: State) -> Tensor:
        return state["score_mean"]

    def explain(self, state: State, estimate: NoiseEstimate) -> str:
        status = NoiseStatus(int(state["status"]))
        noise_rate = state["noise_rate"] if status == NoiseStatus.GIVEN else estimate.noise_rate
        reason = _REASONS[status].format(
            rate=float(state["anchor_disagreement_rate"]), noise_rate=float(noise_rate)
        )
        is_inactive = status in (NoiseStatus.NO_EXCESS, NoiseStatus.OVERLAP, NoiseStatus.NO_LOGITS)
        if is_inactive and (outlier_count := int(state["outlier_count"])):
            reason += f"; the top {outlier_count:,} scores stand out, and are worth a review"
        return reason


def _find_thresholds(scores: Tensor, rates: tuple[float, ...]) -> list[float]:
    """Return, for each rate, the threshold that this fraction of the known `scores` exceeds."""
    descending = np.append(np.sort(scores[~scores.isnan()].numpy())[::-1], np.float32("-inf"))
    counts = (round(rate * (len(descending) - 1)) for rate in rates)
    return [float(descending[count]) if count else math.inf for count in counts]
