"""The methods of `BDR` that copy, save and restore a run."""

from collections.abc import Mapping
from copy import deepcopy
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor

from fastbdr._warnings import warn_user
from fastbdr.training.base import BDRBase
from fastbdr.training.checkpoint import pack_state, unpack_state
from fastbdr.training.diagnostics import UNSYNCHRONIZED_STATE
from fastbdr.training.history import (
    deserialize_summary,
    serialize_summary,
)
from fastbdr.training.importance_sampling import ImportanceSampler


class CheckpointMixin(BDRBase):
    """Collects and distributes the components' states. checkpoint.py has their schema."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the state, and share the user's data set, ids and sampler."""
        for shared in self._data, self.ids, self.sampler.base_sampler:
            memo.setdefault(id(shared), shared)
        copy = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            vars(copy).update(deepcopy(vars(self), memo))
        return copy

    def state_dict(self) -> dict[str, Any]:
        """Export the run, with its position in the epoch.

        Returns:
            A copy made of plain values and CPU tensors, which `weights_only=True` can load.
        """
        importance_sampler = self._importance_sampler
        contents = {
            "sample_count": self.sampler.sample_count,
            "ids_digest": None if self.ids is None else self.ids.digest,
            "rank": self.sampler.rank,
            "world_size": self.sampler.num_replicas,
            "step_seconds": perf_counter() - self._step_start_time,
            "store": self._store.state_dict(),
            "overrides": self._overrides.state_dict(),
            "policy": self._runner.state_dict(),
            "importance_sampler": importance_sampler and importance_sampler.state_dict(),
            "sampler": self.sampler.export_state(self._store.get_trained_samples()),
            "history": [serialize_summary(summary) for summary in self.history],
        }
        return pack_state(contents)

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume a run. The sampler then yields the rest of the stored epoch.

        This object's settings stay in force, and the stored overrides are added to its own.

        Args:
            state: The result of `state_dict`, from this or an earlier release.

        Raises:
            ValueError: The state is damaged, or has other samples, another kind of policy or a
                newer format. Nothing is changed.
        """
        contents = unpack_state(state, self.sampler.sample_count, self.policy, self.ids)
        self.sampler.import_state(contents["sampler"])
        self._store.load_state_dict(contents["store"])
        self._runner.load_state_dict(contents["policy"])
        self.history[:] = map(deserialize_summary, contents["history"])
        stats = self._store.get_stats()
        scores = self._runner.get_scores(stats)
        keep_mask = self._overrides.merge_state_dict(contents["overrides"], stats.keep_mask, scores)
        self._restore_epoch_mask(contents, keep_mask)
        self._runner.update_mask(self._overrides)
        self._store.set_keep_mask(keep_mask)
        self._diagnostics.reset_row_count()
        self._step_start_time = perf_counter() - contents["step_seconds"]
        saved_by = contents["rank"], contents["world_size"]
        is_foreign = saved_by != (self.sampler.rank, self.sampler.num_replicas)
        if is_foreign and contents["world_size"] > 1 and len(self._store.get_unsent_indices()):
            warn_user(UNSYNCHRONIZED_STATE)

    def _restore_epoch_mask(self, contents: Mapping[str, Any], keep_mask: Tensor) -> None:
        """Redefine the stored epoch where this object's settings differ from the stored ones."""
        stored = contents["importance_sampler"]
        if self._importance_sampler is not None:
            self._importance_sampler = ImportanceSampler(self.sampler.sample_count)
            if stored is not None:
                self._importance_sampler.load_state_dict(stored)
        stops_skipping = stored is not None and self._importance_sampler is None
        if stops_skipping or (keep_mask.cpu() & ~contents["store"]["keep_mask"]).any():
            self.sampler.set_epoch_mask(keep_mask if self.policy.permanent else None)
