"""The data of samples with many positions, which the first such batch allocates."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbdr._torch_compat import mark_constant_result, mark_static_address
from fastbdr.ops.position_table import (
    PositionHistogram,
    WorstPositions,
    allocate_entries,
    get_histogram_size,
    record_positions,
)
from fastbdr.training.communicator import Communicator

MAX_TAG_CLASS_COUNT = 255  # More classes are a vocabulary, as are the 256 values of a byte.


class TagTables(NamedTuple):
    """The histogram and the mask of tags or pixel classes, as opposed to generative text.

    Attributes:
        margin_thresholds: float32 [given label, top other class].
        is_maskable: bool [sample_count], false for the protected and the unfamiliar samples.
        shared_counters: The part of this step's histogram that all ranks have.
        local_counters: The rest of it, which the kernels add to.
    """

    margin_thresholds: Tensor
    is_maskable: Tensor
    shared_counters: Tensor
    local_counters: Tensor


class PositionStore:
    """Owns each sample's worst positions and the TagTables.

    Once allocated they are updated in place, since a CUDA graph may hold their addresses.

    Attributes:
        class_count: That of the first batch of tags, or 0. Other batches are only scored.
        tags: None while `class_count` is 0.
    """

    def __init__(self, sample_count: int) -> None:
        self._sample_count, self.class_count = sample_count, 0
        self._entries: Tensor | None = None
        self.tags: TagTables | None = None

    def prepare(self, device: torch.device, tag_class_count: int) -> TagTables | None:
        """Allocate or move the tensors for a batch, and return its TagTables if it has any.

        `tag_class_count` is 0 for generative text.
        """
        self._ensure_allocated(device, operator.index(tag_class_count))  # which may be symbolic
        return self.tags if tag_class_count == self.class_count else None

    def move_to(self, device: torch.device) -> None:
        """Move the tensors to `device`, if they are allocated."""
        if self._entries is not None:
            self._ensure_allocated(device, self.class_count)

    # torch.compile runs this while it traces, as it does `SampleStore._move_to_device`.
    @mark_constant_result
    def _ensure_allocated(self, device: torch.device, class_count: int) -> bool:
        """Return whether a tensor was allocated or moved."""
        needs_tags = class_count > 0 and self.tags is None
        if self._entries is not None and self._entries.device == device and not needs_tags:
            return False
        with torch.inference_mode(False):
            self._allocate(device, class_count)
        return True

    def _allocate(self, device: torch.device, class_count: int) -> None:
        if self._entries is None:
            self._entries = allocate_entries(self._sample_count, device)
        self._entries = self._entries.to(device)
        if self.tags is not None:
            self.tags = TagTables(*(tensor.to(device) for tensor in self.tags))
        elif class_count:
            self.class_count, size = class_count, get_histogram_size(class_count)
            self.tags = TagTables(
                torch.full((class_count,) * 2, torch.inf, dtype=torch.float32, device=device),
                torch.ones(self._sample_count, dtype=torch.bool, device=device),
                torch.zeros(size, dtype=torch.int64, device=device),
                torch.zeros(size, dtype=torch.int64, device=device),
            )
        for tensor in self._entries, *(self.tags or ()):
            mark_static_address(tensor)

    def record(
        self, index: Tensor, packed: Tensor, segment_ids: Tensor | None, tags: TagTables | None
    ) -> Tensor:
        """Store a prepared batch's packed RowStats, and return each sample's mean loss."""
        assert self._entries is not None
        counters = [] if tags is None else [tags.local_counters, tags.margin_thresholds]
        segment_ids = None if segment_ids is None else segment_ids.to(index.device)
        return record_positions(
            self._entries, counters, index, packed.to(index.device), segment_ids
        )

    def get_worst_positions(self) -> WorstPositions | None:
        return None if self._entries is None else WorstPositions.unpack(self._entries)

    def get_histogram(self) -> PositionHistogram | None:
        """Return the histogram of this step's tags."""
        if self.tags is None:
            return None
        counters = self.tags.shared_counters + self.tags.local_counters
        return PositionHistogram.unpack(counters, self.class_count)

    def finish_step(self) -> None:
        if self.tags is not None:
            self.tags.shared_counters.zero_()
            self.tags.local_counters.zero_()

    def get_allocated_class_count(self) -> int:
        """Return `class_count`, or −1 before the first batch with positions."""
        return -1 if self._entries is None else self.class_count

    def exchange(
        self,
        communicator: Communicator,
        index: Tensor,
        counts: Sequence[int],
        class_counts: Sequence[int],
    ) -> None:
        """Send the samples in `index` and the local counters, and store those of all ranks.

        `class_counts` has each rank's `get_allocated_class_count`.
        """
        if max(class_counts) < 0:
            return
        self.prepare(index.device, max(class_counts))
        assert self._entries is not None
        fields = self._entries.unbind(1)
        for samples, values in communicator.all_gather_columns(fields, index, counts):
            self._entries[samples] = values.T
        if self.tags is not None:
            # The ranks can differ if the "classes" are the positions of a padded sequence.
            if len(set(class_counts) - {-1, 0}) == 1:
                self.tags.shared_counters.add_(communicator.sum(self.tags.local_counters))
            self.tags.local_counters.zero_()

    def state_dict(self) -> dict[str, Any] | None:
        if self._entries is None:
            return None
        counters = self.tags and torch.stack([self.tags.shared_counters, self.tags.local_counters])
        return {"entries": self._entries, "class_count": self.class_count, "counters": counters}

    def load_state_dict(self, state: Mapping[str, Any] | None, device: torch.device) -> None:
        """Load all but the mask."""
        if state is None or state["class_count"] != self.class_count:
            self._entries, self.tags, self.class_count = None, None, 0
        if state is None:
            return
        self.prepare(device, state["class_count"])
        assert self._entries is not None
        self._entries.copy_(state["entries"])
        if self.tags is not None:
            self.tags.shared_counters.copy_(state["counters"][0])
            self.tags.local_counters.copy_(state["counters"][1])
