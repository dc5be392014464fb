"""The facade through which a training loop uses the other modules of this package."""

import logging
from collections.abc import Callable, Iterable, Sequence, Sized
from copy import deepcopy
from numbers import Integral
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from fastbdr._warnings import warn_user
from fastbdr.policies import Assessment, Auto, Policy, SampleStats
from fastbdr.training.batch_mixin import BatchMixin
from fastbdr.training.checkpoint_mixin import CheckpointMixin
from fastbdr.training.communicator import Communicator
from fastbdr.training.diagnostics import NOTHING_RECORDED, Diagnostics
from fastbdr.training.history import (
    summarize_step,
)
from fastbdr.training.importance_sampling import ImportanceSampler
from fastbdr.training.indexing import IndexedCollator, IndexedDataset, Indices
from fastbdr.training.overrides import UserOverrides
from fastbdr.training.position_runner import PositionRunner
from fastbdr.training.results_mixin import ResultsMixin
from fastbdr.training.sample_ids import SampleIds
from fastbdr.training.sample_store import (
    SampleStore,
)
from fastbdr.training.sampler import EpochSampler
from fastbdr.training.sizing import check_length, check_memory, count_samples

logger = logging.getLogger("fastbdr")


class BDR(BatchMixin, ResultsMixin, CheckpointMixin):
    """Records each sample's loss during training, and stops training on mislabelled samples.

    Args:
        data: The training set, or its number of samples, at most 2³².
        policy: Decides what to flag and to remove. By default `Auto()`.
        seed: The seed of the shuffle. By default `torch.initial_seed()`.
        remove: False to score and flag the samples without removing any.
        max_removed: The largest fraction of the samples that may be removed at one time.
        ids: An identifier for each sample, shown in `suspects` and checked when a state is loaded.
        skip_learned: Whether to omit most of the well-learned samples from each epoch.
        sampler: A sampler with a length, whose order `self.sampler` then filters and shards.
        index_key: The key under which `dataset` adds the index to dict samples. By default it
            yields `(index, sample)`.
        process_group: The data-parallel ranks, each of which creates a BDR of the whole data set.

    Attributes:
        sampler: The sampler to pass to a `DataLoader`. Its `epoch` is the current epoch, from 0.
        history: A `StepSummary` for each step.
        class_names: The model's class names for reports, as a list or a dict by class index. While
            it is None, those of the data set are used.

    Raises:
        TypeError: `data` has no length, or `policy` is not a policy.
        ValueError: `max_removed` is out of range, or the samples are too many for the memory.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> import fastbdr
        >>> train_set = TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
        >>> model = torch.nn.Linear(8, 4)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> bdr = fastbdr.BDR(train_set, seed=0)
        >>> loader = DataLoader(bdr.dataset, batch_size=16, sampler=bdr.sampler)
        >>> for epoch in range(2):
        ...     for index, (x, y) in loader:
        ...         optimizer.zero_grad()
        ...         bdr.cross_entropy(model(x), y, index).backward()
        ...         optimizer.step()
        ...     bdr.step()
        >>> bdr.keep.shape
        torch.Size([64])
    """

    # An audit may run in inference mode, whose tensors would be read-only in later training.
    @torch.inference_mode(False)
    def __init__(
        self,
        data: Dataset[Any] | Sized | int,
        *,
        policy: Policy | None = None,
        seed: int | None = None,
        remove: bool = True,
        max_removed: float = 1.0,
        ids: Sequence[Any] | None = None,
        skip_learned: bool = False,
        sampler: Iterable[int] | None = None,
        index_key: str | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        sample_count = count_samples(data)
        self.policy = Auto() if policy is None else policy
        if not isinstance(self.policy, Policy):
            raise TypeError(f"policy must be a Policy such as fastbdr.Auto(), got {policy!r}")
        check_memory(sample_count, self.policy)
        self.ids = None if ids is None else SampleIds(ids, sample_count)
        seed = torch.initial_seed() if seed is None else seed
        self.sampler = EpochSampler(sample_count, seed, sampler)
        self.history = []
        self.class_names = None
        self._data = None if isinstance(data, Integral | IterableDataset) else data
        self._index_key = index_key
        self._store = SampleStore(sample_count)
        self._runner = PositionRunner(self.policy, sample_count, self._store.positions)
        self._overrides = UserOverrides(sample_count, remove, max_removed)
        self._importance_sampler = ImportanceSampler(sample_count) if skip_learned else None
        self._communicator = None
        self._diagnostics = Diagnostics(self.sampler)
        self._step_start_time = perf_counter()
        if process_group is not None:
            self.distribute(process_group)

    def __repr__(self) -> str:
        sample_count = self.sampler.sample_count
        removed_count = sample_count - int(self._store.keep_mask.count_nonzero())
        return (
            f"<BDR: {self.policy!r}, step {len(self.history):,}, {sample_count:,} samples, "
            f"{int(self.flagged.count_nonzero()):,} flagged, {removed_count:,} removed>"
        )

    # Loading data

    @property
    def dataset(self) -> IndexedDataset:
        """The training set, yielding `(index, sample)`."""
        if self._data is None:
            raise AttributeError(
                "data is a sample count or a stream, so this BDR has no dataset: pass each "
                "sample's own index to the loss"
            )
        self._check_length()
        return IndexedDataset(self._data, self._index_key)

    def collate(self, collate: Callable[[list[Any]], Any] = default_collate) -> IndexedCollator:
        """Adapt a collate function to `dataset`.

        Args:
            collate: Takes a list of the data set's own samples.

        Returns:
            A `collate_fn` that gives `(index, collate(samples))`.
        """
        return IndexedCollator(collate, self._index_key)

    def indices(self) -> Tensor:
        """Get the order that `sampler` yields in this epoch.

        Returns:
            The int64 sample indices on the CPU, of shape [epoch_length].
        """
        self._check_length()
        return self.sampler.indices()

    def locate(self, ids: Iterable[Any]) -> Tensor:
        """Convert identifiers, such as those of a stream, to sample indices.

        Args:
            ids: Entries of the constructor's `ids`.

        Returns:
            The int64 indices, of shape [len(ids)].

        Raises:
            KeyError: An identifier is unknown.
            ValueError: The constructor got no `ids`, or repeated ones.
        """
        if self.ids is None:
            raise ValueError("locate requires BDR(ids=...), got ids=None")
        return self.ids.get_indices(ids)

    @property
    def epochs_shrink(self) -> bool:
        """Whether an epoch may be shorter than the first."""
        return self._importance_sampler is not None or self.policy.permanent

    def _check_length(self) -> None:
        if self._data is not None:
            check_length(self._data, self.sampler.sample_count)

    # Each epoch

    @torch.inference_mode(False)
    def step(self) -> None:
        """Finish an epoch: let the policy decide, and reshuffle.

        With a process group, every rank must call it.
        """
        self._check_length()
        trained_row_count = self._exchange()
        stats = self._store.get_stats(self._is_audit(trained_row_count))
        keep_mask = stats.keep_mask
        if stats.recorded_this_step.count_nonzero():
            self._runner.update_state(stats)
            assessment = self._runner.assess(stats)
            keep_mask = self._apply_overrides(stats, assessment.decision, assessment.scores)
            self._log_step(stats, assessment, keep_mask)
            self._check_step(stats)
        else:
            warn_user(NOTHING_RECORDED)
        self.sampler.start_next_epoch(self._draw_epoch(stats, keep_mask))
        self._store.set_keep_mask(keep_mask)
        self._runner.update_mask(self._overrides)
        self._store.finish_step()
        self._diagnostics.reset_row_count()
        self._step_start_time = perf_counter()

    def _log_step(self, stats: SampleStats, assessment: Assessment, keep_mask: Tensor) -> None:
        number, seconds = len(self.history) + 1, perf_counter() - self._step_start_time
        self.history.append(summarize_step(number, stats, assessment, keep_mask, seconds))
        if self.sampler.rank == 0:
            logger.info("%s", self.history[-1])

    def _check_step(self, stats: SampleStats) -> None:
        if not stats.is_audit:
            self._diagnostics.check_step(stats, self.history, self._communicator is not None)
            mask, batch_size = self._store.get_trained_mask(), self._store.get_max_batch_size()
            self._diagnostics.check_coverage(mask, batch_size, self._data is not None)

    def _draw_epoch(self, stats: SampleStats, keep_mask: Tensor) -> Tensor | None:
        """Return the mask of the next epoch's samples, or None for all."""
        if self._importance_sampler is None:
            return keep_mask if self.policy.permanent else None
        epoch_mask = self._importance_sampler.draw_epoch(
            stats,
            keep_mask,
            is_permanent=self.policy.permanent,
            seed=(self.sampler.seed, len(self.history)),
            batch_size=max(self._store.get_max_batch_size(), 1) * self.sampler.num_replicas,
        )
        return self._communicator.broadcast_mask(epoch_mask) if self._communicator else epoch_mask

    # Overrides

    def protect(self, index: Indices) -> None:
        """Keep samples from now on, regardless of the policy.

        Args:
            index: One sample index, or a sequence or array of them, of shape [count].
        """
        self._set_override(index, is_kept=True)

    def exclude(self, index: Indices) -> None:
        """Remove samples from now on, regardless of the policy.

        Args:
            index: One sample index, or a sequence or array of them, of shape [count].
        """
        self._set_override(index, is_kept=False)

    @torch.inference_mode(False)
    def _set_override(self, index: Indices, is_kept: bool) -> None:
        self._overrides.set_override(index, is_kept)
        self._store.set_keep_mask(self._overrides.apply_overrides(self._store.keep_mask))
        self._runner.update_mask(self._overrides)

    # Several processes

    def distribute(self, process_group: "torch.distributed.ProcessGroup") -> None:
        """Join a process group that was created after this object. Every rank must call it.

        Args:
            process_group: As in the constructor.
        """
        communicator = Communicator(process_group)
        self.sampler.distribute(communicator)
        if self._store.keep_mask.is_shared():  # torch.multiprocessing gives all ranks one memory.
            parts = self._store, self._runner, self._overrides, self._importance_sampler
            self._store, self._runner, self._overrides, self._importance_sampler = deepcopy(parts)
        self._store.allow_padding()
        self._communicator = communicator

    def synchronize(self) -> None:
        """Exchange the losses since the last step, so that one rank can save in mid-epoch.

        With a process group, every rank must call it.
        """
        self._exchange()
