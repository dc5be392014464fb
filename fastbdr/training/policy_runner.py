"""A policy together with its state in one run."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastbdr.policies import Assessment, Decision, Policy, SampleStats, State
from fastbdr.policies.base import move_state


class PolicyRunner:
    """Owns the policy's state, and the schedule of its updates.

    Attributes:
        batch_count: The number of recorded batches, as far as the host knows it.
    """

    def __init__(self, policy: Policy, sample_count: int) -> None:
        self.policy, self.batch_interval = policy, policy.batch_interval or 0
        self.batch_count = self._batch_count_at_update = 0
        self._state = policy.create_state(sample_count)

    @property
    def is_update_due(self) -> bool:
        return self.batch_count - self._batch_count_at_update >= self.batch_interval

    @property
    def is_converged(self) -> bool:
        return self.policy.is_converged(self._state)

    def update_state(self, stats: SampleStats) -> None:
        """Fold the new rows into the state, unless the policy's batch interval is incomplete."""
        if self.is_update_due:
            self.policy.update_state(stats, self._get_state(stats))
            self._batch_count_at_update = self.batch_count

    def decide(self, stats: SampleStats) -> Decision:
        """Return only the decision, which unlike `assess` need not wait for the device."""
        state = self._get_state(stats)
        return self.policy.decide(stats, state, self.policy.estimate_noise(stats, state))

    def assess(self, stats: SampleStats) -> Assessment:
        """Estimate the noise and decide."""
        return self.policy.assess(stats, self._get_state(stats))

    def preview(self, stats: SampleStats) -> Assessment:
        """Return the assessment that a step would make now, without changing the state."""
        state = self._get_state(stats)
        if self.is_update_due and stats.recorded_this_step.any():
            state = {name: value.clone() for name, value in state.items()}
            self.policy.update_state(stats, state)
        return self.policy.assess(stats, state)

    def get_scores(self, stats: SampleStats) -> Tensor:
        return self.policy.get_scores(stats, self._get_state(stats))

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": type(self.policy).__name__,
            "state": self._state,
            "batch_count": self.batch_count,
            "batch_count_at_update": self._batch_count_at_update,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state, self.batch_count = dict(state["state"]), state["batch_count"]
        self._batch_count_at_update = state["batch_count_at_update"]

    def _get_state(self, stats: SampleStats) -> State:
        self._state = move_state(self._state, stats.keep_mask.device)
        return self._state
