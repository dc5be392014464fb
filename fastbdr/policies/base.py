"""The interface between a training run and the rule that selects its samples."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral, Real
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fastbdr.ops.row_stats import RowStats

# All that a policy remembers of a run. `Policy.create_state` fixes the keys, shapes and dtypes.
State = dict[str, Tensor]


@dataclass(frozen=True)
class SampleStats:
    """The input of a policy. All tensors have shape [sample_count] and are on one device.

    Attributes:
        latest: The statistics of each sample's latest row. They are NaN or −1 before its first
            row, and while that row is ignored or its loss is not finite.
        ever_recorded: bool. Whether the sample has had a row.
        recorded_this_step: bool. Whether it has had one since the last `BDR.step`.
        keep_mask: bool. The mask that was in force for those rows, with the user's overrides.
        is_audit: Whether the rows come from a finished model, which was not trained on them.
        class_weight: float [class_count]. The class weights of the training loss, or None.
    """

    latest: RowStats
    ever_recorded: Tensor
    recorded_this_step: Tensor
    keep_mask: Tensor
    is_audit: bool = False
    class_weight: Tensor | None = None

    @property
    def has_finite_loss(self) -> Tensor:
        """The bool mask of the samples whose latest loss is known."""
        return ~self.latest.loss.isnan()

    @property
    def has_logits(self) -> bool:
        """Whether any sample's latest row came with logits. This synchronizes with the device."""
        return bool(self.latest.top_other_class.max() >= 0)


@dataclass(frozen=True)
class NoiseEstimate:
    """Global statistics of the label noise. A policy may add fields in a subclass.

    Attributes:
        noise_rate: The estimated fraction of wrong labels, or NaN without an estimate.
        class_noise_rates: float [class_count]. The same for each given label, or None.
    """

    noise_rate: float = math.nan
    class_noise_rates: Tensor | None = None


class Decision(NamedTuple):
    """Two bool masks of shape [sample_count], before the user's overrides.

    Attributes:
        flagged_mask: True where the label is probably wrong.
        keep_mask: False where the sample should have weight 0.
    """

    flagged_mask: Tensor
    keep_mask: Tensor


class Assessment(NamedTuple):
    """All outputs of a policy for one state."""

    decision: Decision
    estimate: NoiseEstimate
    scores: Tensor
    reason: str


class Policy(ABC):
    """A rule for removing samples. It holds only settings, so one object can serve many runs.

    A step calls `update_state`, `estimate_noise` and `decide`, in that order. Only the first
    changes the state: the others are also called between steps, and must then repeat their result.
    """

    # Whether a removed sample never returns, so that epochs can omit it.
    permanent: ClassVar[bool] = False

    @property
    def batch_interval(self) -> int | None:
        """The number of batches between two updates, or None for one update at each step.

        With an interval, `update_state`, `estimate_noise`, `decide` and `get_scores` must not
        synchronize with the device.
        """
        return None

    @abstractmethod
    def create_state(self, sample_count: int) -> State:
        """Return the state before any update, on the CPU.

        Args:
            sample_count: The number of samples.

        Returns:
            Named tensors. Checkpoints store them, and are validated against these.
        """

    @abstractmethod
    def update_state(self, stats: SampleStats, state: State) -> None:
        """Fold the newly recorded rows into the state.

        Args:
            stats: The samples' statistics.
            state: On the device of `stats`. Its tensors are modified or replaced.
        """

    def estimate_noise(self, stats: SampleStats, state: State) -> NoiseEstimate:
        """Estimate how many labels are wrong.

        Args:
            stats: The samples' statistics.
            state: Up to date with `stats`.

        Returns:
            The estimate. By default its rates are unknown.
        """
        return NoiseEstimate()

    @abstractmethod
    def decide(self, stats: SampleStats, state: State, estimate: NoiseEstimate) -> Decision:
        """Select the samples to flag and to keep.

        Args:
            stats: The samples' statistics.
            state: Up to date with `stats`.
            estimate: The result of `estimate_noise`.

        Returns:
            The two masks.
        """

    def get_scores(self, stats: SampleStats, state: State) -> Tensor:
        """Rank the samples, by default by their latest loss.

        Args:
            stats: The samples' statistics.
            state: The policy's state.

        Returns:
            float32 [sample_count]. Higher is more likely wrong, and NaN is unknown.
        """
        return stats.latest.loss

    @abstractmethod
    def explain(self, state: State, estimate: NoiseEstimate) -> str:
        """Describe the decision for the log and the report.

        Args:
            state: The policy's state.
            estimate: The result of `estimate_noise`.

        Returns:
            One clause in lower case.
        """

    def is_converged(self, state: State) -> bool:
        """Report whether removal has ended.

        Args:
            state: The policy's state.

        Returns:
            True if the policy will remove no further sample.
        """
        return False

    def assess(self, stats: SampleStats, state: State) -> Assessment:
        """Compute all outputs, without changing the state.

        Args:
            stats: The samples' statistics.
            state: Up to date with `stats`.

        Returns:
            The decision, with its noise estimate, scores and reason.
        """
        estimate = self.estimate_noise(stats, state)
        decision = self.decide(stats, state, estimate)
        scores = self.get_scores(stats, state)
        return Assessment(decision, estimate, scores, self.explain(state, estimate))

    def audit(self, row_stats: RowStats) -> Assessment:
        """Assess a data set from one pass of a finished model.

        Args:
            row_stats: One row for each sample, with NaN as the loss of a sample to omit.

        Returns:
            The decision, with its noise estimate, scores and reason.
        """
        all_samples = torch.ones_like(row_stats.loss, dtype=torch.bool)
        stats = SampleStats(row_stats, all_samples, all_samples, all_samples, is_audit=True)
        state = move_state(self.create_state(len(all_samples)), all_samples.device)
        self.update_state(stats, state)
        return self.assess(stats, state)


def move_state(state: State, device: torch.device) -> State:
    """Return `state` on `device`, without waiting for a copy to a GPU."""
    is_cuda = device.type == "cuda"
    return {name: value.to(device, non_blocking=is_cuda) for name, value in state.items()}


def check_fraction(name: str, value: object) -> None:
    """Raise ValueError unless the argument `name` is a real number in [0, 1]."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")


def check_positive_integer(name: str, value: object) -> None:
    """Raise ValueError unless the argument `name` is an integer of at least 1."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
