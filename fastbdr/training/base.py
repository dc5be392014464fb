"""The components of a `BDR`, which its mixins share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbdr.policies import Decision, Policy, SampleStats
from fastbdr.training.communicator import Communicator
from fastbdr.training.diagnostics import Diagnostics
from fastbdr.training.exchange import exchange_updates
from fastbdr.training.history import (
    StepSummary,
)
from fastbdr.training.importance_sampling import ImportanceSampler
from fastbdr.training.overrides import UserOverrides
from fastbdr.training.position_runner import PositionRunner
from fastbdr.training.sample_ids import SampleIds
from fastbdr.training.sample_store import (
    SampleStore,
)
from fastbdr.training.sampler import EpochSampler


class BDRBase:
    """Declares what `BDR.__init__` creates, and holds the stages that several mixins run."""

    policy: Policy
    ids: SampleIds | None
    sampler: EpochSampler
    history: list[StepSummary]
    class_names: Sequence[Any] | Mapping[int, Any] | None
    _data: Any
    _store: SampleStore
    _runner: PositionRunner
    _overrides: UserOverrides
    _importance_sampler: ImportanceSampler | None
    _communicator: Communicator | None
    _diagnostics: Diagnostics
    _step_start_time: float

    @torch.inference_mode(False)
    def _exchange(self) -> int:
        """Make all ranks' states equal, and return the most rows that one has trained on."""
        if self._communicator:
            row_count = exchange_updates(self._communicator, self._store, self._overrides)
            self._runner.update_mask(self._overrides)
        else:
            row_count = self._store.get_trained_row_count()
        self._runner.batch_count = self._store.get_batch_count()
        return row_count

    def _is_audit(self, trained_row_count: int) -> bool:
        return trained_row_count == 0 and self.sampler.progress.completed_count == 0

    def _apply_overrides(self, stats: SampleStats, decision: Decision, scores: Tensor) -> Tensor:
        permanently_removed = ~stats.keep_mask if self.policy.permanent else None
        keep_mask = self._overrides.apply_all(decision.keep_mask, scores, permanently_removed)
        # Ranks on different processors may round differently, and their masks must be equal.
        return self._communicator.broadcast_mask(keep_mask) if self._communicator else keep_mask
