"""The two published schedules for the threshold rule of Bimodal Distribution Removal."""

from dataclasses import dataclass, replace

import torch

from fastbdr.ops import threshold
from fastbdr.ops.row_stats import RowStats
from fastbdr.policies.base import (
    Assessment,
    Decision,
    NoiseEstimate,
    Policy,
    SampleStats,
    State,
    check_fraction,
    check_positive_integer,
)

# An untrained network has errors near 1 on all samples, and so also a low variance.
MAX_MEAN_ERROR = 0.5


class _PermanentRemoval(Policy):
    """Removes every sample that the threshold rule has ever flagged."""

    permanent = True

    def create_state(self, sample_count: int) -> State:
        return {"flagged_mask": torch.zeros(sample_count, dtype=torch.bool, device="cpu")}

    def decide(self, stats: SampleStats, state: State, estimate: NoiseEstimate) -> Decision:
        return Decision(state["flagged_mask"], stats.keep_mask & ~state["flagged_mask"])


@dataclass(frozen=True)
class Classic(_PermanentRemoval):
    """Dong's schedule: apply the threshold rule at an interval of batches, and remove permanently.

    The study does not define its normalised variance. Here it is the variance of the error
    1 − exp(−loss) over each kept sample's latest loss. It is evaluated once every sample has been
    recorded and the mean error is below 0.5.

    Args:
        alpha: The rule's parameter, from 0, which removes the most, to 1.
        every_batches: The number of batches between two applications of the rule.
        start: Removal starts when the normalised variance falls below this.
        stop: Removal ends when the normalised variance falls below this.

    Raises:
        ValueError: A parameter is out of range, or `stop` exceeds `start`.
    """

    alpha: float = 0.5
    every_batches: int = 64
    start: float = 0.1
    stop: float = 0.01

    def __post_init__(self) -> None:
        check_fraction("alpha", self.alpha)
        check_positive_integer("every_batches", self.every_batches)
        check_fraction("start", self.start)
        check_fraction("stop", self.stop)
        if self.stop > self.start:
            raise ValueError(f"stop must be at most start={self.start}, got {self.stop}")

    @property
    def batch_interval(self) -> int:
        return self.every_batches

    def create_state(self, sample_count: int) -> State:
        names = "all_recorded", "started", "converged"
        flags = {name: torch.tensor(False, device="cpu") for name in names}
        return super().create_state(sample_count) | flags

    def update_state(self, stats: SampleStats, state: State) -> None:
        mask = stats.keep_mask & stats.has_finite_loss
        analysis = threshold.analyze(stats.latest.loss, self.alpha, mask=mask)
        state["all_recorded"] = stats.ever_recorded.all()
        is_trained = state["all_recorded"] & (analysis.mean_error < MAX_MEAN_ERROR)
        state["started"] |= is_trained & (analysis.normalized_variance < self.start)
        state["converged"] |= is_trained & (analysis.normalized_variance < self.stop)
        state["flagged_mask"] |= ~analysis.keep & state["started"] & ~state["converged"]

    def is_converged(self, state: State) -> bool:
        return bool(state["converged"])

    def explain(self, state: State, estimate: NoiseEstimate) -> str:
        if state["converged"]:
            return f"the normalised variance has fallen below {self.stop}, so removal has ended"
        if state["started"]:
            return f"the rule runs every {self.every_batches} batches"
        if not state["all_recorded"]:
            return "waiting for every sample to be recorded; give BDR only the training samples"
        return f"waiting for a trained model's normalised variance to fall below {self.start}"


@dataclass(frozen=True)
class Periodic(_PermanentRemoval):
    """Rakshit's schedule: apply the threshold rule at an interval of steps, and remove permanently.

    Args:
        alpha: The rule's parameter, from 0, which removes the most, to 1.
        every_epochs: The number of `BDR.step` calls between two applications of the rule.
        adaptive: Whether to divide `alpha` by the number of the epoch.

    Raises:
        ValueError: A parameter is out of range.
    """

    alpha: float = 0.5
    every_epochs: int = 20
    adaptive: bool = False

    def __post_init__(self) -> None:
        check_fraction("alpha", self.alpha)
        check_positive_integer("every_epochs", self.every_epochs)

    def create_state(self, sample_count: int) -> State:
        return super().create_state(sample_count) | {"epoch": torch.tensor(0, device="cpu")}

    def update_state(self, stats: SampleStats, state: State) -> None:
        state["epoch"] += 1
        epoch = int(state["epoch"])
        if epoch % self.every_epochs == 0:
            alpha = self.alpha / epoch if self.adaptive else self.alpha
            mask = stats.keep_mask & stats.has_finite_loss
            state["flagged_mask"] |= ~threshold.filter(stats.latest.loss, alpha, mask=mask)

    def explain(self, state: State, estimate: NoiseEstimate) -> str:
        remaining_count = -int(state["epoch"]) % self.every_epochs
        return (
            f"steps until the rule runs: {remaining_count}" if remaining_count else "the rule ran"
        )

    def audit(self, row_stats: RowStats) -> Assessment:
        # An audit has no epochs to wait for.
        return Policy.audit(replace(self, every_epochs=1), row_stats)
