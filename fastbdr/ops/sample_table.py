"""The per-sample table that the loss kernels read and write."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbdr import _native
from fastbdr._torch_compat import is_in_backward, is_tracing, mark_static_address
from fastbdr.ops.row_stats import FIELD_COUNT, RowStats

TRAINED = _native.TRAINED  # the one flag that the kernels interpret

# A SampleTable's fields and status, a batch's index, and the flags to set for its samples.
type TableArguments = tuple[Tensor, Tensor, Tensor, int]

_FIELDS, _STATUS = _native.SAMPLE_TABLE_LAYOUT, _native.SAMPLE_TABLE_STATUS_LAYOUT
_RANGE_ERROR = slice(_STATUS["error"], _STATUS["error"] + _native.RANGE_ERROR_SIZE)


class SampleTable(NamedTuple):
    """Each sample's weight, latest RowStats and flags. The properties are writable views.

    Update the tensors in place, since a captured CUDA graph holds their addresses.

    Attributes:
        fields: int32 [field count, sample count], with float32 fields stored as their bits.
        status: int64. The first range error on the device, and counters.
    """

    fields: Tensor
    status: Tensor

    @staticmethod
    def allocate(sample_count: int) -> SampleTable:
        """Return a table on the CPU with weights of 1 and no recorded sample."""
        # numpy requests huge pages, which save TLB misses under a shuffled index.
        fields = torch.from_numpy(np.empty((_FIELDS["size"], sample_count), np.int32))
        table = SampleTable(fields, torch.zeros(_STATUS["size"], dtype=torch.int64, device="cpu"))
        table.weight.fill_(1)
        table.flags.zero_()
        table.stats.fill_unknown_()
        return table

    def to(self, device: torch.device) -> SampleTable:
        """Return the table on `device`."""
        with torch.inference_mode(False):  # An inference tensor is read-only outside that mode.
            return SampleTable(*(mark_static_address(tensor.to(device)) for tensor in self))

    @property
    def device(self) -> torch.device:
        """The device of both tensors."""
        return self.fields.device

    @property
    def weight(self) -> Tensor:
        """The float32 [sample count] factors of the samples' losses."""
        return self.fields[_FIELDS["weight"]].view(torch.float32)

    @property
    def packed_stats(self) -> Tensor:
        """The int32 [5, sample count] memory of `stats`."""
        return self.fields.narrow(0, _FIELDS["stats"], FIELD_COUNT)

    @property
    def stats(self) -> RowStats:
        """Each sample's latest statistics. After a non-finite loss only the label is known."""
        return RowStats.unpack(self.packed_stats)

    @property
    def flags(self) -> Tensor:
        """The int32 [sample count] bit sets: the union of the flags of each sample's batches."""
        return self.fields[_FIELDS["flags"]]

    @property
    def batch_count(self) -> Tensor:
        """The 0-d number of writes that set any flag."""
        return self.status[_STATUS["batch_count"]]

    @property
    def trained_row_count(self) -> Tensor:
        """The 0-d total size of the batches with the flag TRAINED, padding included."""
        return self.status[_STATUS["trained_row_count"]]

    @property
    def max_batch_size(self) -> Tensor:
        """The 0-d size of the largest batch with the flag TRAINED."""
        return self.status[_STATUS["max_batch_size"]]

    @property
    def padding_limit(self) -> Tensor:
        """The 0-d limit L: an index from −L to −1 is padding, with weight 0 and no write."""
        return self.status[_STATUS["padding_limit"]]

    def read_weights(self, index: Tensor, flags: int = 0) -> Tensor:
        """Set `flags` for the samples in `index`, and return their float32 weights."""
        return self._update(index, [], flags)

    def write(self, index: Tensor, stats: RowStats | Tensor, flags: int) -> Tensor:
        """Store [batch] statistics or losses, set `flags`, and return the weights on their device.

        `index` is on the table's device. Of several rows for one sample, the last is stored.
        """
        fields = [stats] if isinstance(stats, Tensor) else list(stats)
        device = fields[0].device
        if device == self.fields.device:
            return self._update(index, fields, flags)
        return self._update(index, [field.to(self.device) for field in fields], flags).to(device)

    def mask_invalid_targets(self, target: Tensor, class_count: int, ignore_index: int) -> Tensor:
        """On a GPU, replace out-of-range classes by `ignore_index`, and store a range error.

        The CPU kernels raise immediately, so a CPU `target` is returned unchanged.
        """
        if not target.is_cuda:
            return target
        kernel = mask_invalid_targets_operator if is_tracing() else _native.mask_invalid_targets
        masked: Tensor = kernel(self.status, target.to(self.device), class_count, ignore_index)
        return masked.to(target.device)

    def check_device_errors(self) -> None:
        """Synchronize, then raise and clear the IndexError that a GPU kernel has stored, if any."""
        error = self.status[_RANGE_ERROR].tolist()
        self.status[_RANGE_ERROR] = 0
        _native.raise_range_error(*error)

    def _update(self, index: Tensor, stats: list[Tensor], flags: int) -> Tensor:
        if is_tracing():
            weights: Tensor = update_sample_table_operator(*self, index, flags, stats)
            return weights
        return _native.update_sample_table((*self, index, flags), stats)


def check_batch_size(batch: Tensor, index: Tensor) -> None:
    """Raise ValueError unless `batch` has one sample for each entry of `index`."""
    if index.numel() != len(batch):
        raise ValueError(
            f"index has {index.numel()} entries, but the batch has {len(batch)} samples"
        )


@torch.library.custom_op("fastbdr::update_sample_table", mutates_args=("fields", "status"))
def update_sample_table_operator(
    fields: Tensor, status: Tensor, index: Tensor, flags: int, stats: list[Tensor]
) -> Tensor:
    """Store `stats` (empty, the losses, or all fields of RowStats), and return the weights."""
    # In a backward pass this is a recomputation, which the traced caller could not detect.
    flags = 0 if is_in_backward() else flags
    return _native.update_sample_table((fields, status, index, flags), stats)


@update_sample_table_operator.register_fake
def _fake_update_sample_table(fields: Tensor, status: Tensor, index: Tensor, *_: object) -> Tensor:
    return fields.new_empty(index.shape, dtype=torch.float32)


@torch.library.custom_op("fastbdr::mask_invalid_targets", mutates_args=("status",))
def mask_invalid_targets_operator(
    status: Tensor, target: Tensor, class_count: int, ignore_index: int
) -> Tensor:
    """Return `target` as int64, with `ignore_index` for each class that is out of range."""
    return _native.mask_invalid_targets(status, target, class_count, ignore_index)


@mask_invalid_targets_operator.register_fake
def _fake_mask_invalid_targets(status: Tensor, target: Tensor, *_: object) -> Tensor:
    return status.new_empty(target.shape)
