"""How `Auto` folds a step's rows into its state."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fastbdr.ops.row_stats import RowStats, count_classes, has_multiple_labels
from fastbdr.policies.base import SampleStats, State
from fastbdr.policies.confidence import (
    TOP,
    assign_terciles,
    compute_confidence,
    tabulate_disagreement,
)
from fastbdr.policies.detection import (
    NoiseStatus,
    compute_error_rate,
    detect_noise,
    has_structural_zeros,
    has_uniform_noise,
)
from fastbdr.policies.logit_adjustment import estimate_balancing_exponent, remove_class_bias
from fastbdr.policies.noise_rate import (
    estimate_multilabel_rates,
    estimate_noise_rates,
    find_learned_classes,
)
from fastbdr.policies.subsample import Subsample
from fastbdr.policies.transitions import MIN_LOG_LIFT, NoiseTransitionEstimate

CHUNK_SIZE = 1 << 16  # a chunk's temporaries stay in the cache
EMA_WEIGHT = 0.5
CLIP_VALUE = 1e3  # so that a diverged step is soon forgotten
WARMUP_EPOCHS = 1.4  # until then, most rows are those of an untrained model
LIFT_WEIGHT = 0.75  # under 1, since the model has itself learned some of the transitions
HELD_OUT_BIAS = 1.0  # how much a margin grows when its sample is not trained on
RECENCY_EPOCHS = 40  # so long, later epochs count for more; then memorization may have begun
SLACK_FACTOR = 1.6
RAMP_EPOCHS = 5
PLAUSIBLE_LOGIT_GAP = 2.5  # between the runner-up and a label that class overlap could explain

# What a sample's label determines, with the value that it restarts from when the label changes.
_LABEL_FIELDS = {
    "margin_ema": math.nan,
    "score_ema": math.nan,
    "score_mean": math.nan,
    "reference_loss": math.nan,  # the first loss while removed, plus the slack of its class pair
    "was_contradicted": False,  # whether one of the EMAs has been positive since noise was found
}
_SAMPLE_FIELDS = _LABEL_FIELDS | {
    "top2_gap_ema": math.nan,
    "confidence": math.nan,
    "given_label": -1,
    "is_removable": False,  # whether its latest row allows a flagged sample's removal
}
_SCALAR_FIELDS = (
    "status",
    "row_count",
    "removal_fraction",  # of the flagged samples
    "noise_rate",
    "min_noise_rate",  # the running maximum of its lower bound, which memorization can't lower
    "loss_slack",
    "balancing_exponent",  # of the class weights that are inferred from the logits
    "passed_last_test",
    "had_structural_zeros",
    "anchor_disagreement_rate",
    "outlier_count",
    "was_audited",  # whether the scores are those of `Audit`
)


def create_auto_state(sample_count: int) -> State:
    """Return `Auto`'s state before any update: 30 bytes for each sample, and a few scalars."""
    dtypes = {float: torch.float32, int: torch.int32, bool: torch.bool}
    return {
        name: torch.full((sample_count,), value, dtype=dtypes[type(value)], device="cpu")
        for name, value in _SAMPLE_FIELDS.items()
    } | {name: torch.zeros((), dtype=torch.float64, device="cpu") for name in _SCALAR_FIELDS}


class AutoUpdate:
    """One update, in place. `is_new` marks the samples with a new, finite row; there is one."""

    def __init__(self, stats: SampleStats, state: State, is_new: Tensor) -> None:
        self._stats, self._state, self._is_new = stats, state, is_new
        new_count = int(is_new.count_nonzero())
        self._are_all_new = new_count == len(is_new)
        self._row_count = float(state["row_count"]) + new_count
        recorded_count = int(stats.ever_recorded.count_nonzero())
        self._epoch_count = self._row_count / recorded_count
        self._was_trained = float(state["row_count"]) / recorded_count >= WARMUP_EPOCHS
        self._is_trained = stats.is_audit or self._epoch_count >= WARMUP_EPOCHS
        self._subsample = Subsample(is_new if self._are_all_new else stats.has_finite_loss)
        self._rows = RowStats(*map(self._subsample.select, stats.latest))

    def run(self, noise_rate: float | None) -> None:
        """Update the state. A `noise_rate` replaces the test for noise and the estimate."""
        if self._rows.margin.isnan().any():
            self._update_from_losses()
        else:
            self._update_from_logits(noise_rate)
        if noise_rate is not None:
            self._set_scalars(status=NoiseStatus.GIVEN, noise_rate=noise_rate, loss_slack=math.inf)
        # The ramp gives hard samples time to be learned.
        ramp = 1 if self._stats.is_audit else 1 - 0.5 ** (self._epoch_count - 1)
        can_remove = self._get_status() in (NoiseStatus.NOISY, NoiseStatus.GIVEN)
        self._set_scalars(
            row_count=self._row_count, removal_fraction=ramp * (can_remove and self._is_trained)
        )
        if can_remove:
            for chunk in self._split_samples():
                self._mark_removable(chunk)

    def _update_from_losses(self) -> None:
        """Score by log(1 + loss / unit), which doesn't depend on the loss's scale or offset."""
        lowest = min(float(self._rows.loss.min()), 0)  # a log-likelihood may be negative
        unit = max((float(self._rows.loss.double().mean()) - lowest) / 4, torch.finfo().tiny)
        for chunk in self._split_samples():
            losses = (self._stats.latest.loss[chunk] - lowest).clamp_(min=0)
            self._update_scores(chunk, losses.div_(unit).log1p_())
        scores = self._subsample.select(self._state["score_mean"])
        first_quartile, third_quartile = scores.nanquantile(scores.new_tensor([0.25, 0.75]))
        is_outlier = scores > third_quartile + 1.5 * (third_quartile - first_quartile)  # Tukey
        self._set_scalars(
            status=NoiseStatus.NO_LOGITS,
            noise_rate=0,
            outlier_count=self._extrapolate_count(int(is_outlier.count_nonzero())),
        )

    def _update_from_logits(self, noise_rate: float | None) -> None:
        latest, rows = self._stats.latest, self._rows
        class_count = count_classes(latest)
        is_multilabel = has_multiple_labels(rows, class_count)
        self._reset_relabelled_samples(is_multilabel)

        # Memorization and removal both crowd the wrong labels out of the anchors. So once noise is
        # found, the confidences are frozen, and once samples are removed, so is the test.
        was_found = self._get_status().shows_noise or self._get_status() == NoiseStatus.GIVEN
        is_frozen = was_found and self._was_trained and not self._stats.is_audit
        self._remove_class_bias(class_count, can_infer=not is_multilabel, is_frozen=is_frozen)
        for chunk in self._split_samples():
            self._update_logit_averages(chunk, is_frozen)
        if noise_rate is None and not (is_frozen and self._get_status() == NoiseStatus.NOISY):
            self._detect_noise(rows, class_count, is_multilabel)

        transitions = None
        if noise_rate is not None or self._get_status().shows_noise:
            rows = self._rows._replace(
                margin=self._subsample.select(self._state["margin_ema"]),
                top2_gap=self._subsample.select(self._state["top2_gap_ema"]),
            )
            predicted_label = rows.get_predicted_label().clamp_(min=0).long()
            confidence = self._subsample.select(self._state["confidence"])
            tercile = assign_terciles(confidence, predicted_label, class_count)
            if noise_rate is None:
                self._estimate_noise_rate(rows, predicted_label, tercile, is_multilabel)
            if self._is_trained:  # an untrained model's confusions would pass for transitions
                anchors = (tercile == TOP).nonzero()[:, 0]
                labels = predicted_label[anchors], rows.given_label[anchors]
                transitions = NoiseTransitionEstimate(*labels, class_count, latest.loss.device)
        for chunk in self._split_samples():
            self._score_margins(chunk, transitions)

    def _remove_class_bias(self, class_count: int, *, can_infer: bool, is_frozen: bool) -> None:
        """Adjust the rows for the loss's class weights, or for those that the logits imply."""
        class_weight = self._stats.class_weight
        if class_weight is None and can_infer and not self._stats.is_audit:
            counts = self._rows.given_label.bincount(minlength=class_count).float()
            if not is_frozen:
                exponent = estimate_balancing_exponent(self._rows, counts)
                self._set_scalars(balancing_exponent=exponent)
            if exponent := float(self._state["balancing_exponent"]):
                class_weight = counts**-exponent
        if class_weight is not None:
            latest = remove_class_bias(self._stats.latest, class_weight)
            self._stats = replace(self._stats, latest=latest)
            self._rows = RowStats(*map(self._subsample.select, latest))

    def _update_logit_averages(self, chunk: slice, is_frozen: bool) -> None:
        rows = self._get_latest_rows(chunk)
        self._update_ema("margin_ema", chunk, rows.margin, EMA_WEIGHT)
        if not is_frozen or self._state["confidence"][chunk].sum().isnan():
            gap_weight, confidence_weight = (0, 0) if is_frozen else (EMA_WEIGHT, 1)
            self._update_ema("top2_gap_ema", chunk, rows.top2_gap, gap_weight)
            self._update_ema("confidence", chunk, compute_confidence(rows), confidence_weight)

    def _reset_relabelled_samples(self, is_multilabel: bool) -> None:
        state, label = self._state, self._stats.latest.given_label
        previous = state["given_label"]
        if label.equal(previous):
            return
        is_changed = label == previous ^ 1 if is_multilabel else label != previous
        is_changed &= self._is_new & (previous >= 0)
        if is_changed.any():
            corrected_count = int((is_changed & state["was_contradicted"]).count_nonzero())
            min_noise_rate = float(state["min_noise_rate"]) - corrected_count / len(label)
            self._set_scalars(min_noise_rate=max(min_noise_rate, 0))
            for name, value in _LABEL_FIELDS.items():
                state[name].masked_fill_(is_changed, value)
        previous.copy_(label if self._are_all_new else label.where(self._is_new, previous))

    def _detect_noise(self, biased_rows: RowStats, class_count: int, is_multilabel: bool) -> None:
        rows = self._rows
        if is_multilabel:
            label = rows.given_label & 1
            rows, class_count = rows._replace(given_label=label, top_other_class=1 - label), 2
        table, is_uniform = tabulate_disagreement(rows, class_count), has_uniform_noise(rows)
        status = detect_noise(table, is_uniform)
        if status.shows_noise and not is_uniform:
            # With over two classes the logit adjustment is approximate: the raw rows must agree.
            is_approximate = class_count > 2 and rows is not biased_rows
            if (
                is_approximate
                and not detect_noise(tabulate_disagreement(biased_rows, class_count)).shows_noise
            ):
                status = NoiseStatus.OVERLAP
            elif self._state["had_structural_zeros"] or has_structural_zeros(table):
                self._set_scalars(had_structural_zeros=self._is_trained)
                status = NoiseStatus.SUSPECTED
        disagreement_count = int(table.disagreement_counts[:, TOP].sum())
        self._set_scalars(
            status=self._apply_hysteresis(status),
            passed_last_test=status.shows_noise,
            anchor_disagreement_rate=disagreement_count / float(table.row_counts[:, TOP].sum()),
            outlier_count=self._extrapolate_count(disagreement_count),
            noise_rate=0,
            min_noise_rate=0,
            loss_slack=0,
        )

    def _apply_hysteresis(self, status: NoiseStatus) -> NoiseStatus:
        """Return the run's status for one test's result, so that the flags don't alternate."""
        if not self._is_trained:
            return NoiseStatus.SUSPECTED if status.shows_noise else NoiseStatus.UNTRAINED
        # A test that is repeated for long passes once by chance.
        is_late = self._epoch_count > RAMP_EPOCHS and not self._stats.is_audit
        if status.shows_noise and is_late and not self._state["passed_last_test"]:
            status = NoiseStatus.OVERLAP
        if status == NoiseStatus.OVERLAP and self._get_status() == NoiseStatus.SUSPECTED:
            return NoiseStatus.SUSPECTED
        return status

    def _estimate_noise_rate(
        self, rows: RowStats, predicted_label: Tensor, tercile: Tensor, is_multilabel: bool
    ) -> None:
        columns = [rows.margin, rows.top2_gap, predicted_label, tercile]
        is_learned = find_learned_classes(rows.margin, rows.given_label)
        if is_learned.any() and not is_learned.all():
            members = is_learned[rows.given_label].nonzero()[:, 0]
            columns = [column[members] for column in columns]
        rates = (
            estimate_multilabel_rates(columns[0])
            if is_multilabel
            else estimate_noise_rates(*columns)
        )
        min_noise_rate = max(rates.lower_bound, float(self._state["min_noise_rate"]))
        noise_rate = max(rates.overall, min_noise_rate)
        self._set_scalars(noise_rate=noise_rate, min_noise_rate=min_noise_rate)
        if self._get_status() == NoiseStatus.NOISY:
            self._update_loss_slack(noise_rate)

    def _update_loss_slack(self, noise_rate: float) -> None:
        """A sharper model gains on the wrong labels, and loses on its own errors.

        The error rate is measured only during the ramp, since memorization lowers it later.
        """
        slack = float(self._state["loss_slack"])
        if slack and self._epoch_count > RAMP_EPOCHS:
            return
        disagreement_rate = float((self._rows.margin > 0).double().mean())
        error_rate = compute_error_rate(disagreement_rate, noise_rate)
        new_slack = SLACK_FACTOR * math.log1p(noise_rate / error_rate)
        self._set_scalars(loss_slack=max(slack, new_slack))

    def _score_margins(self, chunk: slice, transitions: NoiseTransitionEstimate | None) -> None:
        rows, state = self._get_latest_rows(chunk), self._state
        scores = rows.margin
        if transitions is not None:
            lift = transitions.compute_log_lift(rows.top_other_class, rows.given_label)
            scores = scores.add(lift.clamp(min=MIN_LOG_LIFT), alpha=LIFT_WEIGHT)
        if transitions is not None and not self._stats.is_audit:
            is_removed = ~self._stats.keep_mask[chunk]
            scores.add_(is_removed, alpha=-HELD_OUT_BIAS)
            reference = state["reference_loss"][chunk]
            index = (is_removed & reference.isnan() & self._is_new[chunk]).nonzero()[:, 0]
            # Overlap confuses two classes both ways, so a one-way transition gets more slack.
            reverse = transitions.compute_log_lift(
                rows.given_label[index], rows.top_other_class[index]
            )
            reference[index] = rows.loss[index] + (lift[index] - reverse).clamp_(min=0)
        self._update_scores(chunk, scores)
        is_contradicted = torch.maximum(state["score_ema"][chunk], state["margin_ema"][chunk]) > 0
        if state["removal_fraction"] > 0:
            is_contradicted |= state["was_contradicted"][chunk]
        state["was_contradicted"][chunk] = is_contradicted

    def _mark_removable(self, chunk: slice) -> None:
        rows, state = self._get_latest_rows(chunk), self._state
        # The loss floor: a sample with a plausible label trains again while its loss is too far
        # above that at its removal, so that the model doesn't grow overconfident.
        is_needed = rows.loss > state["reference_loss"][chunk] + state["loss_slack"]
        is_needed &= rows.margin <= rows.top2_gap + PLAUSIBLE_LOGIT_GAP
        # A stale row can't start a removal.
        is_removable = self._is_new[chunk] | ~self._stats.keep_mask[chunk]
        state["is_removable"][chunk] = is_removable & (state["score_ema"][chunk] > 0) & ~is_needed

    def _update_scores(self, chunk: slice, scores: Tensor) -> None:
        """The weighted mean ranks the samples. The EMA lets a sample return."""
        recency = 2 if self._epoch_count <= RECENCY_EPOCHS else 1
        mean_weight = EMA_WEIGHT if self._stats.is_audit else recency / (self._epoch_count + 1)
        self._update_ema("score_ema", chunk, scores, EMA_WEIGHT)
        self._update_ema("score_mean", chunk, scores, mean_weight)

    def _update_ema(self, name: str, chunk: slice, values: Tensor, weight: float) -> None:
        """Move a field towards the new samples' `values`; a NaN entry takes its value."""
        average = self._state[name][chunk]
        values = values.clamp(-CLIP_VALUE, CLIP_VALUE)
        if self._are_all_new and not self._state["row_count"]:
            average.copy_(values)
            return
        result = average.lerp(values, weight)
        # `where` is several times slower than arithmetic, and most updates need neither.
        if average.sum().isnan():
            result = values.where(average.isnan(), result)
        average.copy_(result if self._are_all_new else result.where(self._is_new[chunk], average))

    def _get_latest_rows(self, chunk: slice) -> RowStats:
        return RowStats(*(field[chunk] for field in self._stats.latest))

    def _split_samples(self) -> Iterator[slice]:
        chunk_size = CHUNK_SIZE if self._is_new.is_cpu else len(self._is_new)
        return (slice(i, i + chunk_size) for i in range(0, len(self._is_new), chunk_size))

    def _extrapolate_count(self, count: int) -> int:
        return count * int(self._stats.has_finite_loss.count_nonzero()) // len(self._subsample)

    def _get_status(self) -> NoiseStatus:
        return NoiseStatus(int(self._state["status"]))

    def _set_scalars(self, **values: float) -> None:
        for name, value in values.items():
            self._state[name] = torch.tensor(float(value), dtype=torch.float64, device="cpu")
