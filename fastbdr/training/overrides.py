"""The user's limits and per-sample overrides, which take precedence over any policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbdr.policies.base import check_fraction
from fastbdr.training.communicator import Communicator
from fastbdr.training.indexing import Indices, find_nonzero, to_index_tensor

# An override is positive to protect and negative to exclude. It has this magnitude until it has
# been sent to the other ranks, and then 1.
_UNSENT = 2


class UserOverrides:
    """Owns the effects of `protect`, `exclude`, `remove` and `max_removed`."""

    def __init__(self, sample_count: int, remove: bool, max_removed: float) -> None:
        check_fraction("max_removed", max_removed)
        # Rounded first, since 0.29 * 100 is slightly below 29.
        self._max_removed_count = int(round(max_removed * sample_count, 6)) if remove else 0
        self.max_removed_fraction = max_removed if remove else 0
        self._values = torch.zeros(sample_count, dtype=torch.int8, device="cpu")

    def set_override(self, index: Indices, is_kept: bool) -> None:
        """Protect or exclude samples, replacing any earlier override."""
        self._values[to_index_tensor(index, len(self._values))] = _UNSENT if is_kept else -_UNSENT

    def apply_overrides(self, keep_mask: Tensor) -> Tensor:
        """Return `keep_mask` with the protected samples and without the excluded ones."""
        if self._values.is_cpu and not self._values.count_nonzero():
            return keep_mask
        self._values = self._values.to(keep_mask.device, non_blocking=keep_mask.is_cuda)
        return (keep_mask | (self._values > 0)) & (self._values >= 0)

    def apply_all(
        self, keep_mask: Tensor, scores: Tensor, permanently_removed: Tensor | None = None
    ) -> Tensor:
        """Apply the overrides and the limit on removals, without waiting for the device.

        The limit is filled with the excluded and the `permanently_removed` samples first, and then
        in descending order of `scores`. Exclusions apply even beyond it.
        """
        keep_mask = self.apply_overrides(keep_mask)
        if self._max_removed_count == len(keep_mask):
            return keep_mask
        self._values = self._values.to(keep_mask.device, non_blocking=keep_mask.is_cuda)
        is_excluded = self._values < 0
        is_fixed = is_excluded if permanently_removed is None else is_excluded | permanently_removed
        priority = scores.nan_to_num().masked_fill_(is_fixed, torch.inf)
        priority.masked_fill_(keep_mask, -torch.inf)
        return (keep_mask | ~_compute_topk_mask(priority, self._max_removed_count)) & ~is_excluded

    def get_unsent_indices(self) -> Tensor:
        """Return the samples whose overrides the other ranks have not received."""
        return find_nonzero(self._values.abs().bitwise_and_(_UNSENT))

    def exchange(self, communicator: Communicator, index: Tensor, counts: Sequence[int]) -> None:
        """Send the overrides of the samples in `index`, and store those of all ranks."""
        fields = [self._values.int()]
        for received_index, (values,) in communicator.all_gather_columns(fields, index, counts):
            self._values[received_index] = values.sign().to(torch.int8)

    def state_dict(self) -> dict[str, Any]:
        return {"values": self._values, "max_removed_count": self._max_removed_count}

    def merge_state_dict(
        self, state: Mapping[str, Any], keep_mask: Tensor, scores: Tensor
    ) -> Tensor:
        """Add the stored overrides to the existing ones, which win a conflict.

        Returns:
            The stored `keep_mask` under the merged overrides and this object's limit.
        """
        self._values = self._values.where(
            self._values != 0, state["values"].to(self._values.device)
        )
        if self._max_removed_count < state["max_removed_count"]:
            return self.apply_all(keep_mask, scores)
        return self.apply_overrides(keep_mask)


def _compute_topk_mask(values: Tensor, count: int) -> Tensor:
    """Return a mask of exactly `count` largest values, by selection instead of a sort."""
    if count == 0:
        return torch.zeros_like(values, dtype=torch.bool)
    threshold = values.kthvalue(len(values) - count + 1).values
    is_above, is_tied = values > threshold, values == threshold
    return is_above | (is_tied & (is_tied.cumsum(0) <= count - is_above.count_nonzero()))
