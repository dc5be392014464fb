"""A PolicyRunner that also serves samples with many positions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastbdr.ops.position_table import WorstPositions
from fastbdr.policies import Assessment, Auto, Policy, SampleStats
from fastbdr.policies.positions import PositionPolicy, PositionState
from fastbdr.training.overrides import UserOverrides
from fastbdr.training.policy_runner import PolicyRunner
from fastbdr.training.position_store import PositionStore


class PositionRunner(PolicyRunner):
    """Under `Auto`, assesses samples by their positions, unless they have a class of their own.

    The other policies rank and remove whole samples by their mean loss, and mask nothing.
    """

    def __init__(self, policy: Policy, sample_count: int, store: PositionStore) -> None:
        super().__init__(policy, sample_count)
        self._store, self._sample_count = store, sample_count
        self._position_policy = PositionPolicy(getattr(policy, "noise_rate", None))
        self._position_state: PositionState | None = None

    def update_state(self, stats: SampleStats) -> None:
        if isinstance(self.policy, Auto) and self._store.get_worst_positions() is not None:
            self._position_state = self.preview_positions(stats)
        if self._get_deciding_positions(stats) is None:
            super().update_state(stats)

    def assess(self, stats: SampleStats) -> Assessment:
        if (worst := self._get_deciding_positions(stats)) is None:
            return super().assess(stats)
        return self._position_policy.assess(self._get_position_state(), worst)

    def preview(self, stats: SampleStats) -> Assessment:
        if (worst := self._get_deciding_positions(stats)) is None:
            return super().preview(stats)
        return self._position_policy.assess(self.preview_positions(stats), worst)

    def get_scores(self, stats: SampleStats) -> Tensor:
        if self._get_deciding_positions(stats) is None:
            return super().get_scores(stats)
        return self.preview_positions(stats).scores.to(stats.keep_mask.device)

    def preview_positions(self, stats: SampleStats) -> PositionState:
        """Return the state after all batches so far, without storing it."""
        state, worst = self._get_position_state(), self._store.get_worst_positions()
        if worst is None or not stats.recorded_this_step.any():
            return state
        return self._position_policy.update_state(state, stats, worst, self._store.get_histogram())

    def update_mask(self, overrides: UserOverrides) -> None:
        """Give the kernels the policy's thresholds, under the user's limit and overrides."""
        if (tags := self._store.tags) is not None:
            state = self._get_position_state()
            tags.margin_thresholds.copy_(state.get_mask_thresholds(overrides.max_removed_fraction))
            is_protected = overrides.apply_overrides(torch.zeros_like(tags.is_maskable))
            tags.is_maskable.copy_(~(is_protected | state.is_unfamiliar.to(is_protected.device)))

    def state_dict(self) -> dict[str, Any]:
        has_state = self._store.get_worst_positions() is not None
        positions = self._get_position_state()._asdict() if has_state else None
        return super().state_dict() | {"positions": positions}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._position_state = state["positions"] and PositionState(**state["positions"])

    def _get_position_state(self) -> PositionState:
        state, class_count = self._position_state, self._store.class_count
        if state is None or len(state.margin_thresholds) != class_count:
            return PositionState.create(self._sample_count, class_count)
        return state

    def _get_deciding_positions(self, stats: SampleStats) -> WorstPositions | None:
        worst = self._store.get_worst_positions()
        is_deciding = worst is not None and isinstance(self.policy, Auto) and not stats.has_logits
        return worst if is_deciding else None
