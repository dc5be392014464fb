"""The samples of an epoch, their order, and their distribution over the ranks."""

import operator
from collections.abc import Iterator, Mapping, Sized
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from fastbdr import _native
from fastbdr.training.communicator import Communicator
from fastbdr.training.indexing import to_index_tensor
from fastbdr.training.loader_wrappers import (
    BatchSharding,
    count_skipped_entries,
    find_batch_sharding,
)
from fastbdr.training.progress import EpochProgress, TrainedSamples

_ITERATION_CHUNK_SIZE = 1 << 16  # A Python int in a list takes 40 bytes.
_FINGERPRINT_LENGTH = 1024


class EpochSampler(DistributedSampler[int]):
    """Yields an order that depends only on the seed, the epoch and the epoch's mask.

    Every iteration within an epoch gives the same order. The ranks' shards have equal length: a
    padding entry is a sample's index minus `sample_count`, which selects the same row of a tensor
    and has weight 0. The base class tells trainers that the sampler is already sharded.

    Attributes:
        sample_count: The size of the data set.
        base_sampler: The user's sampler, which replaces the shuffle, or None.
        epoch: The number of the current epoch, from 0.
        progress: The position from which this epoch resumes.
        was_read: Whether an order was ever requested. Only warnings depend on it.
    """

    def __init__(self, sample_count: int, seed: int, base_sampler: Any = None) -> None:
        if base_sampler is not None and not isinstance(base_sampler, Sized):
            raise TypeError(
                f"sampler must have a length, got a {type(base_sampler).__name__}; pass it "
                "directly to the DataLoader instead"
            )
        self.seed, self.epoch = operator.index(seed) % 2**64, 0
        self.rank, self.num_replicas = 0, 1
        self.sample_count = sample_count
        self.progress = EpochProgress()
        self.was_read = False
        self._exhausted_epoch: int | None = None
        self.base_sampler: Any = base_sampler
        self._base_indices: Tensor | None = None  # the base sampler's order in this epoch
        self._max_base_length: int | None = None  # over all ranks, if the base sampler shards
        self._epoch_mask: Tensor | None = None  # None for all samples
        self._epoch_sample_count = sample_count

    @property
    def full_length(self) -> int:
        """This rank's length of an epoch that omits no sample."""
        length = self.sample_count if self.base_sampler is None else len(self.base_sampler)
        return self._max_base_length or -(-length // self.num_replicas)

    @property
    def remaining_length(self) -> int:
        """This rank's length of the epoch, less what a loaded state had completed."""
        remaining_count = self._get_global_length() - self.progress.completed_count
        return max(-(-remaining_count // self.num_replicas), 0)

    @property
    def is_exhausted(self) -> bool:
        """Whether an iterator has yielded all of this epoch."""
        return self._exhausted_epoch == self.epoch

    @property
    def has_repeats(self) -> bool:
        """Whether a sample may occur more than once in an epoch."""
        return self.base_sampler is not None

    def __len__(self) -> int:
        """Return this rank's length of the whole epoch, even if it resumes from the middle."""
        length = -(-self._get_global_length() // self.num_replicas)
        sharding = self._find_outer_sharding()
        return length if sharding is None else _round_length(length, sharding) * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        sharding = self._find_outer_sharding()
        order = self.indices() if sharding is None else self._interleave_shards(sharding)
        if self.progress.is_resumed:
            # The order already omits what a loader is about to skip, so give it padding to skip.
            yield from repeat(-self.sample_count, count_skipped_entries())
        epoch = self.epoch
        for chunk in order[:-1].split(_ITERATION_CHUNK_SIZE):
            yield from chunk.tolist()
        self._exhausted_epoch = epoch  # A loader that knows the length stops at the last entry.
        yield from order[-1:].tolist()

    def indices(self) -> Tensor:
        """Return this rank's remaining order in the epoch, as int64 [remaining_length]."""
        self.was_read = True
        return self._get_shard()

    def set_epoch(self, epoch: int) -> None:
        """Advance to a later epoch.

        Other calls are ignored, as are all during a resumed epoch: loader wrappers pass their own
        iteration count, which restarts at 0 in a new process.
        """
        if epoch > self.epoch and not self.progress.is_resumed:
            self.epoch, self._base_indices = operator.index(epoch), None

    def start_next_epoch(self, epoch_mask: Tensor | None) -> None:
        """Reshuffle, with only the samples in the bool [sample_count] `epoch_mask`, if given."""
        self.progress = EpochProgress()
        self.set_epoch(self.epoch + 1)
        self.set_epoch_mask(epoch_mask)

    def set_epoch_mask(self, epoch_mask: Tensor | None) -> None:
        """Restrict the current epoch to `epoch_mask`, or with None to no subset."""
        if epoch_mask is None:
            self._epoch_mask, self._epoch_sample_count = None, self.sample_count
        else:
            self._epoch_mask = epoch_mask.to("cpu", copy=True)
            self._epoch_sample_count = int(self._epoch_mask.count_nonzero())

    def distribute(self, communicator: Communicator) -> None:
        """Adopt rank 0's seed, and detect whether the base sampler shards by itself."""
        high, low, counts = communicator.all_gather_ints(
            *divmod(self.seed, 2**32), self.sample_count
        )
        if len(set(counts)) > 1:
            raise ValueError(
                f"data must be the whole training set on every rank, got {list(counts)} samples"
            )
        self.rank, self.num_replicas = communicator.rank, communicator.world_size
        self.seed = high[0] * 2**32 + low[0]
        if self.base_sampler is not None:
            self._base_indices = None
            order = self._get_base_indices()
            fingerprint = hash(tuple(order[:_FINGERPRINT_LENGTH].tolist()))
            lengths, fingerprints = communicator.all_gather_ints(len(order), fingerprint)
            if len(set(lengths)) > 1 or len(set(fingerprints)) > 1:
                self._max_base_length = max(lengths)

    def export_state(self, trained: TrainedSamples) -> dict[str, Any]:
        """Return the state, in which the `trained` samples are completed.

        Not named `state_dict`, which loaders would call without the argument.
        """
        completed, offset = self.progress.completed, self.progress.offset
        if trained.row_count and self._max_base_length is None:
            completed = self.progress.get_completed(
                self.get_remaining(), trained, self.has_repeats, self.rank, self.num_replicas
            )
        elif trained.row_count:
            shard = self._get_shard()
            real = shard[shard >= 0]
            count = len(EpochProgress().get_completed(real, trained, self.has_repeats, 0, 1))
            if count == len(real):
                count = min(max(count, trained.row_count), len(shard))
            offset += count * self.num_replicas
        return {
            "seed": self.seed,
            "epoch": self.epoch,
            "epoch_mask": self._epoch_mask,
            "base_indices": self._base_indices if self._max_base_length is None else None,
            "completed": completed,
            "offset": offset,
        }

    def import_state(self, state: Mapping[str, Any]) -> None:
        """Resume from the result of `export_state`."""
        self.seed, self.epoch = state["seed"], state["epoch"]
        self._exhausted_epoch = None
        self.set_epoch_mask(state["epoch_mask"])
        completed, offset = state["completed"], state["offset"]
        if self._max_base_length is not None:
            self._base_indices = None
            self.progress = EpochProgress(completed[:0], offset + len(completed))
        else:
            self._base_indices = state["base_indices"]
            if offset:
                completed = torch.cat([self._get_order()[:offset], completed])
            self.progress = EpochProgress(completed)

    def get_remaining(self) -> Tensor:
        """Return the remaining order of all ranks, or of this one if the base sampler shards."""
        order = self._get_order()[self.progress.offset // self.num_replicas :]
        return self.progress.get_remaining(order, self.sample_count, self.has_repeats)

    def _find_outer_sharding(self) -> BatchSharding | None:
        sharding = find_batch_sharding()
        if sharding is not None and sharding.world_size != self.num_replicas:
            raise ValueError(
                f"Accelerate shards this loader over {sharding.world_size} ranks, so process_group "
                f"must have as many, got {self.num_replicas}: pass "
                "BDR(..., process_group=torch.distributed.group.WORLD)"
            )
        if sharding is not None and self._max_base_length is not None:
            raise ValueError(
                "Accelerate shards this loader, so sampler must give every rank the same order, "
                f"got a {type(self.base_sampler).__name__} that does not"
            )
        return sharding

    def _interleave_shards(self, sharding: BatchSharding) -> Tensor:
        """Return all ranks' shards, arranged so that `sharding` gives each rank its own.

        The padding fills the last batches, which Accelerate would fill with repeated samples.
        """
        self.was_read = True
        length = _round_length(self.remaining_length, sharding) * self.num_replicas
        order = self._pad(self.get_remaining(), length, 0, 1)
        return order.view(-1, sharding.batch_size, self.num_replicas).transpose(1, 2).flatten()

    def _get_global_length(self) -> int:
        if self.base_sampler is None:
            return self._epoch_sample_count
        if self._max_base_length is not None:
            # No rank knows the others' orders, so all use the expected length.
            length = -(-self._max_base_length * self._epoch_sample_count // self.sample_count)
            return length * self.num_replicas
        return len(self.base_sampler if self._epoch_mask is None else self._get_order())

    def _get_shard(self) -> Tensor:
        start, step = (self.rank, self.num_replicas) if self._max_base_length is None else (0, 1)
        if self.progress.completed_count:
            shard = self.get_remaining()[start::step].contiguous()
        else:
            shard = self._get_order(start, step)
        return self._pad(shard, self.remaining_length, start, step)

    def _pad(self, shard: Tensor, length: int, start: int, step: int) -> Tensor:
        """Truncate or pad the remainder `shard` of the order's slice [start::step]."""
        padding_count = length - len(shard)
        if padding_count <= 0:
            return shard[:length]
        # From the whole shard, so that a resumed epoch has the same padding.
        repeats = self._get_order(start, step) if self.progress.completed_count else shard
        if len(repeats) == 0:
            repeats = shard.new_zeros(1)
        padding = repeats[torch.arange(padding_count, device="cpu") % len(repeats)]
        return torch.cat([shard, padding - self.sample_count])

    def _get_order(self, start: int = 0, step: int = 1) -> Tensor:
        """Return the slice [start::step] of the epoch's whole order, in new memory."""
        if self.base_sampler is not None:
            order = self._get_base_indices()
            order = order if self._epoch_mask is None else order[self._epoch_mask[order]]
            return order[start::step].clone()
        count, epoch = self._epoch_sample_count, self.epoch % 2**64
        permutation = _native.compute_permutation(count, self.seed, epoch, start, step)
        if self._epoch_mask is not None:
            permutation = np.flatnonzero(self._epoch_mask.numpy())[permutation]
        return torch.from_numpy(permutation)

    def _get_base_indices(self) -> Tensor:
        if self._base_indices is None:
            if hasattr(self.base_sampler, "set_epoch"):
                self.base_sampler.set_epoch(self.epoch)
            # A sampler that uses torch's global generator then gives all ranks the same order.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(hash((self.seed, self.epoch)))
                try:
                    order = np.fromiter(self.base_sampler, np.int64)
                except (TypeError, ValueError) as error:
                    raise TypeError("sampler must yield single indices, got batches") from error
            self._base_indices = to_index_tensor(order, self.sample_count)
        return self._base_indices


def _round_length(length: int, sharding: BatchSharding) -> int:
    """Round one rank's length to whole batches."""
    round_up = 0 if sharding.drop_last else sharding.batch_size - 1
    return (length + round_up) // sharding.batch_size * sharding.batch_size
