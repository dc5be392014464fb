"""The position in an epoch."""

from typing import NamedTuple

import torch
from torch import Tensor


class TrainedSamples(NamedTuple):
    """What the losses have been computed for, since the last step or the last loaded state.

    Attributes:
        mask: bool [sample_count] on the CPU, the samples that are known to be trained on.
        unsent_mask: The part of `mask` that the other ranks have not been sent.
        row_count: The rows of this rank's loss calls. A batch counts once for each of its losses.
    """

    mask: Tensor
    unsent_mask: Tensor
    row_count: int


class EpochProgress:
    """Owns the position in the epoch, as the multiset of the completed samples.

    Unlike an offset, that holds for batches that arrive out of order, for several losses of one
    batch, and for any number of ranks.

    Attributes:
        completed: int64 [n], the samples that were completed when a state was loaded.
        offset: The number of leading entries that were completed, for an order that differs
            between the ranks, which the samples cannot describe.
        is_resumed: Whether a state was loaded in this epoch.
    """

    def __init__(self, completed: Tensor | None = None, offset: int = 0) -> None:
        self.is_resumed, self.offset = completed is not None, offset
        empty = torch.empty(0, dtype=torch.int64, device="cpu")
        self.completed = empty if completed is None else completed

    @property
    def completed_count(self) -> int:
        """The number of completed entries, over all ranks."""
        return self.offset + len(self.completed)

    def get_remaining(self, order: Tensor, sample_count: int, has_repeats: bool) -> Tensor:
        """Return `order` without the first occurrences of the completed samples."""
        if not len(self.completed):
            return order
        if has_repeats:
            counts = self.completed.bincount(minlength=sample_count)
            return order[number_occurrences(order) >= counts[order]]
        is_remaining = torch.ones(sample_count, dtype=torch.bool, device="cpu")
        return order[is_remaining.index_fill_(0, self.completed, False)[order]]

    def get_completed(
        self, remaining: Tensor, trained: TrainedSamples, has_repeats: bool, rank: int, stride: int
    ) -> Tensor:
        """Return `completed` extended by the entries of `remaining` that have been trained on.

        Args:
            remaining: The result of `get_remaining`.
            trained: The samples trained on since then.
            has_repeats: Whether a sample may occur more than once.
            rank: The position of this rank's first entry.
            stride: The number of ranks that share `remaining`.
        """
        is_done = trained.mask[remaining]
        if stride > 1:
            # Ranks train in lockstep, so the others are as far into their shards as this one.
            is_unsent = trained.unsent_mask[remaining[rank::stride]]
            has_padding = len(is_unsent) * stride < len(remaining)
            if has_padding:
                is_padding_done = trained.row_count > len(is_unsent) and bool(is_unsent[-1:].all())
                is_unsent = torch.cat([is_unsent, is_unsent.new_full((1,), is_padding_done)])
            is_done |= is_unsent.repeat_interleave(stride)[: len(remaining)]
        if has_repeats:
            is_done = _resolve_repeats(remaining, is_done, trained.row_count * stride)
        return torch.cat([self.completed, remaining[is_done]])


def _resolve_repeats(order: Tensor, is_trained: Tensor, row_count: int) -> Tensor:
    """Return which entries are done, where `is_trained` also covers a sample's later entries."""
    is_done = is_trained & (number_occurrences(order) == 0)
    length = int(is_trained.cummin(0).values.count_nonzero())
    if length and row_count:
        # The row count is a multiple of the position, by the number of losses for each batch.
        position = row_count // -(-row_count // length)
        if not is_done[position:].any():
            length = position
    is_done[:length] = True
    return is_done


def number_occurrences(order: Tensor) -> Tensor:
    """Return, for each entry, the number of earlier entries with the same value."""
    values, positions = order.sort(stable=True)
    ranks = torch.arange(len(order), device="cpu") - torch.searchsorted(values, values)
    return torch.empty_like(ranks).index_copy_(0, positions, ranks)
