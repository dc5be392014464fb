"""The training data loader of `BDRTrainer`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fastbdr.training.indexing import IndexedCollator
from fastbdr.training.sampler import EpochSampler

INDEX_KEY = "fastbdr_index"
SEGMENT_IDS_KEY = "fastbdr_segment_ids"
WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
)


class FullLengthLoader(DataLoader[Any]):
    """Reports the length of an epoch of all samples; the Trainer accepts one that ends earlier."""

    sampler: EpochSampler

    def __len__(self) -> int:
        return self._count_batches(self.sampler.full_length)

    def count_epoch_batches(self) -> int:
        """Return the length of the current epoch."""
        return self._count_batches(len(self.sampler))

    def _count_batches(self, sample_count: int) -> int:
        assert self.batch_size is not None
        if self.drop_last:
            return sample_count // self.batch_size
        return math.ceil(sample_count / self.batch_size)


@dataclass(frozen=True)
class IndexedDictCollator:
    """Adds the indices to a batch after `collate` has dropped the columns that it doesn't know."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, indexed_samples: list[Any]) -> dict[str, Any]:
        index, batch = IndexedCollator(self.collate)(indexed_samples)
        batch = {**batch, INDEX_KEY: index}
        if len(batch.get("input_ids", ())) == 1 < len(index):  # a padding-free collator
            lengths = [[len(sample["input_ids"])] for _, sample in indexed_samples]
            batch[SEGMENT_IDS_KEY] = compute_segment_ids(lengths, batch["input_ids"])
        return batch


def compute_segment_ids(lengths: list[list[int]], input_ids: Tensor) -> Tensor:
    """Number the samples of a batch, and return each token's number, or −1 for padding.

    Args:
        lengths: For each row of the data set, the token counts of the samples in it.
        input_ids: The batch, with those rows padded on the right or concatenated into one.
    """
    counts = torch.tensor([length for row in lengths for length in row])
    row_lengths = [sum(row) for row in lengths] if len(input_ids) > 1 else [int(counts.sum())]
    if len(row_lengths) != len(input_ids) or max(row_lengths) > input_ids.shape[1]:
        raise ValueError(
            f"data_collator must keep all tokens, in rows of {row_lengths}; got input_ids of shape "
            f"{tuple(input_ids.shape)}"
        )
    is_token = torch.arange(input_ids.shape[1]) < torch.tensor(row_lengths)[:, None]
    return torch.full(is_token.shape, -1).masked_scatter_(is_token, torch.repeat_interleave(counts))


def get_worker_options(template: Any) -> dict[str, Any]:
    """Return the `DataLoader` arguments that set up the workers of the loader `template`."""
    return {name: getattr(template, name) for name in WORKER_OPTIONS}


def get_base_sampler(template: Any) -> Any:
    """Return the sampler of a loader that Accelerate has prepared, or None for a batch sampler."""
    unsharded = getattr(template.batch_sampler, "batch_sampler", template.batch_sampler)
    return getattr(unsharded, "sampler", None)
