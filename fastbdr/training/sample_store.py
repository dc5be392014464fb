"""The per-sample data of a run, on the device where the losses are computed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbdr._torch_compat import mark_constant_result
from fastbdr.ops.devices import has_kernels
from fastbdr.ops.dispatch import is_capturing
from fastbdr.ops.row_stats import RowStats
from fastbdr.ops.sample_table import TRAINED, SampleTable
from fastbdr.policies import SampleStats
from fastbdr.training.communicator import Communicator
from fastbdr.training.indexing import find_nonzero, to_tensor
from fastbdr.training.position_store import PositionStore
from fastbdr.training.progress import TrainedSamples

# The bits of a sample's flags beside TRAINED. The kernels set them, and checkpoints store them.
EVER_RECORDED = 1
RECORDED = 2  # in this step
UNSENT = 4  # to the other ranks

OBSERVING = EVER_RECORDED | RECORDED | UNSENT
TRAINING = OBSERVING | TRAINED
TRAINING_UNRECORDED = TRAINED | UNSENT


class SampleStore:
    """Owns the kernels' sample table and the keep mask.

    Both move to the device of the losses, unless the kernels do not support it.

    Attributes:
        table: Each sample's weight, latest statistics and flags.
        positions: The data of tokens or pixels.
        keep_mask: bool [sample_count], false for the removed samples.
        batch_device: The device of the latest batch.
        class_weight: The latest `weight` of a cross-entropy, or None.
        pos_weight: The latest `pos_weight` of a binary cross-entropy, or None.
    """

    def __init__(self, sample_count: int) -> None:
        self.table = SampleTable.allocate(sample_count)
        self.positions = PositionStore(sample_count)
        self.keep_mask = torch.ones(sample_count, dtype=torch.bool, device="cpu")
        self.device = self.batch_device = self.table.device
        self.class_weight: Tensor | None = None
        self.pos_weight: Tensor | None = None
        self._is_cpu = True  # `is_cpu` is cheaper than comparing devices.
        self._deferred_weights: Tensor | None = None
        self._lookup_count = self._lookup_row_count = self._observation_count = 0

    def prepare_index(self, index: Tensor, batch: Tensor) -> Tensor:
        """Move the table to the device of `batch`, and return `index` on the table's device."""
        if batch.is_cpu and self._is_cpu and type(index) is Tensor and index.is_cpu:
            return index
        self._move_to_device(batch.device)
        if not isinstance(index, Tensor):
            index = to_tensor(index)
        if index.device == self.device:
            return index
        if self._is_cpu or torch.compiler.is_compiling():
            return index.to(self.device)
        # The copy is asynchronous, and the caller may overwrite a pinned `index` before it runs.
        return index.clone().to(self.device, non_blocking=True)

    def look_up_weights(self, index: Any) -> Tensor:
        """Return the weights of `index`, for a loop that applies them itself."""
        is_on_device = isinstance(index, Tensor) and not index.is_cpu
        index = self.prepare_index(index, index if is_on_device else self.table.fields)
        if not torch.compiler.is_compiling():
            self.apply_deferred_weights()
            self._lookup_count += 1
            self._lookup_row_count += index.numel()
        return self.table.read_weights(index)

    def count_observation(self) -> None:
        """Count a batch that is recorded without a loss."""
        if not torch.compiler.is_compiling():
            self._observation_count += 1

    def get_stats(self, is_audit: bool = False) -> SampleStats:
        """Return the input of a policy. Its `latest` statistics are views of the table."""
        masks = self._get_mask(EVER_RECORDED), self._get_mask(RECORDED)
        return SampleStats(
            self.table.stats, *masks, self.keep_mask, is_audit, self._get_class_weight()
        )

    def _get_class_weight(self) -> Tensor | None:
        if self.pos_weight is None:
            return None if self.class_weight is None else self.class_weight.detach()
        positive = self.pos_weight.detach().flatten().float()  # label j has the classes 2j, 2j + 1
        return torch.stack([torch.ones_like(positive), positive], 1).flatten()

    def get_trained_row_count(self) -> int:
        """Return the number of rows that this rank has trained on in this step."""
        row_count = int(self.table.trained_row_count)
        # A loop that looks up the weights of every batch that it observes is training on them.
        if row_count == 0 and 0 < self._observation_count <= self._lookup_count:
            return self._lookup_row_count
        return row_count

    def get_trained_mask(self) -> Tensor:
        """Return the CPU mask of the samples that are known to be trained on in this step."""
        is_lookup_loop = self.get_trained_row_count() > int(self.table.trained_row_count)
        return self._get_mask(RECORDED if is_lookup_loop else TRAINED).cpu()

    def get_trained_samples(self) -> TrainedSamples:
        mask = self.get_trained_mask()
        unsent_mask = mask & self._get_mask(UNSENT).cpu()
        return TrainedSamples(mask, unsent_mask, self.get_trained_row_count())

    def get_batch_count(self) -> int:
        """Raise any range error that a GPU has stored, and return the recorded batches so far."""
        self.table.check_device_errors()
        return int(self.table.batch_count)

    def get_max_batch_size(self) -> int:
        return int(self.table.max_batch_size)

    def set_counters(self, batch_count: int, max_batch_size: int) -> None:
        self.table.batch_count.fill_(batch_count)
        self.table.max_batch_size.fill_(max_batch_size)

    def set_keep_mask(self, keep_mask: Tensor, defer: bool = False) -> None:
        """Set the mask, and with it the weights.

        `defer` keeps the old weights until the next batch, for activation checkpointing to
        recompute the current one with.
        """
        self.keep_mask = self._deferred_weights = keep_mask.to(self.device)
        if not defer:
            self.apply_deferred_weights()

    def apply_deferred_weights(self) -> None:
        # A CUDA graph would repeat the copy at each replay, and so undo all later decisions.
        if self._deferred_weights is not None and not is_capturing(self._deferred_weights):
            self.table.weight.copy_(self._deferred_weights.view(torch.uint8))
            self._deferred_weights = None

    def finish_step(self) -> None:
        """Clear all that describes the current step."""
        self.table.flags.bitwise_and_(EVER_RECORDED)
        self.positions.finish_step()
        self._reset_row_counts()

    def allow_padding(self) -> None:
        """Accept the negative indices with which `EpochSampler` pads the ranks' shards."""
        self.table.padding_limit.fill_(len(self.keep_mask))

    def get_unsent_indices(self) -> Tensor:
        """Return the samples whose rows the other ranks have not received."""
        return find_nonzero(self._get_mask(UNSENT))

    def exchange(self, communicator: Communicator, index: Tensor, counts: Sequence[int]) -> None:
        """Send the rows of the samples in `index`, and store those of all ranks."""
        flags, stats = self.table.flags, self.table.packed_stats
        flags.bitwise_and_(~UNSENT)
        for samples, values in communicator.all_gather_columns([flags, *stats], index, counts):
            flags.scatter_(0, samples, flags.index_select(0, samples).bitwise_or_(values[0]))
            for field, field_values in zip(stats, values[1:], strict=True):
                field.scatter_(0, samples, field_values)

    def state_dict(self) -> dict[str, Any]:
        return {
            "row_stats": self.table.stats._asdict(),
            "flags": (self.table.flags & ~TRAINED).to(torch.uint8),
            "keep_mask": self.keep_mask,
            "positions": self.positions.state_dict(),
            "batch_count": self.get_batch_count(),
            "max_batch_size": self.get_max_batch_size(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load all but the weights. In place, since a CUDA graph may hold the table's address."""
        for field, stored in zip(self.table.stats, RowStats(**state["row_stats"]), strict=True):
            field.copy_(stored)
        self.table.flags.copy_(state["flags"])
        self.keep_mask = state["keep_mask"].to(self.device)
        self.positions.load_state_dict(state["positions"], self.device)
        self.set_counters(state["batch_count"], state["max_batch_size"])
        self._reset_row_counts()

    def _get_mask(self, flag: int) -> Tensor:
        # Five times faster than `bool()`, which torch does not vectorize.
        return self.table.flags.to(torch.uint8).bitwise_and_(flag).clamp_(max=1).view(torch.bool)

    def _reset_row_counts(self) -> None:
        self.table.trained_row_count.zero_()
        self._lookup_count = self._lookup_row_count = self._observation_count = 0

    # torch.compile runs this while it traces. In the graph, the move would force a recompilation,
    # and could allocate the table in a CUDA graph's memory pool, which each replay overwrites.
    @mark_constant_result
    def _move_to_device(self, device: torch.device) -> bool:
        """Return whether the table has moved."""
        if device == self.device:
            return False
        self.batch_device = device
        if not has_kernels(torch.empty(0, device=device)):
            return False
        self.device, self.table = device, self.table.to(device)
        self._is_cpu = device.type == "cpu"
        self.positions.move_to(device)
        with torch.inference_mode(False):
            self.keep_mask = self.keep_mask.to(device)
        return True
