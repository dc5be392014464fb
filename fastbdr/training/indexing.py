"""Data set and collator wrappers that pass each sample's index to the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from fastbdr.training.sizing import check_length

Indices = Tensor | NDArray[np.integer] | Sequence[int] | int


class IndexedBatch(NamedTuple):
    """A batch that the data set has collated itself."""

    indices: Tensor
    batch: Any


class IndexedDataset(Dataset[Any]):
    """Yields `(index, sample)`, or with a `key` a copy of each dict sample that holds its index.

    A data set that returns a whole batch for a list of indices gives `(indices, batch)` likewise.
    Other attributes are forwarded to the wrapped data set, since loaders read its `classes` and
    set its `transform`.
    """

    _wrapped: Any
    _key: str | None
    _sample_count: int

    def __init__(self, dataset: Any, key: str | None = None) -> None:
        vars(self).update(_wrapped=dataset, _key=key, _sample_count=len(dataset))

    def __len__(self) -> int:
        check_length(self._wrapped, self._sample_count)
        return self._sample_count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) or np.ndim(index) == 0:
            return self._attach_index(index, self._wrapped[self._get_rows([index])[0]])
        indices = torch.as_tensor(index, device="cpu")
        return self._attach_batch_index(indices, self._wrapped[self._get_rows(indices.tolist())])

    def __getitems__(self, indices: list[int]) -> Any:
        rows = self._get_rows(indices)
        get_items = getattr(self._wrapped, "__getitems__", None)
        samples = get_items(rows) if get_items else [self._wrapped[row] for row in rows]
        if _is_collated(samples, len(rows)):
            return self._attach_batch_index(torch.tensor(indices, device="cpu"), samples)
        return [self._attach_index(*pair) for pair in zip(indices, samples, strict=True)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle and copy look these up before `_wrapped` exists.
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def _get_rows(self, indices: list[int]) -> list[int]:
        """Resolve the negative indices of padding entries, which not every data set accepts."""
        sample_count = len(self)
        return [index if index >= 0 else index + sample_count for index in indices]

    def _attach_batch_index(self, indices: Tensor, batch: Any) -> Any:
        return self._attach_index(indices, batch) if self._key else IndexedBatch(indices, batch)

    def _attach_index(self, index: Any, sample: Any) -> Any:
        if self._key is None:
            return index, sample
        if not isinstance(sample, Mapping):
            raise TypeError(f"index_key requires dict samples, got a {type(sample).__name__}")
        if self._key in sample:
            raise ValueError(f"index_key must not be a key of the samples, got {self._key!r}")
        return {**sample, self._key: index}


@dataclass(frozen=True)
class IndexedCollator:
    """Returns `(index, collate(samples))`. Unlike a closure, it can be pickled for workers."""

    collate: Callable[[Any], Any]
    key: str | None = None

    def __call__(self, items: Any) -> tuple[Tensor, Any]:
        if isinstance(items, IndexedBatch):
            return items.indices, self.collate(items.batch)
        if isinstance(items, dict):
            return items.pop(self.key), self.collate(items)
        pairs = items if self.key is None else [(item.pop(self.key), item) for item in items]
        index = torch.tensor([int(index) for index, _ in pairs], device="cpu")
        return index, self.collate([sample for _, sample in pairs])


def _is_collated(result: object, sample_count: int) -> bool:
    """Return whether a result of `__getitems__` is one batch, instead of a sequence of samples."""
    if not isinstance(result, list | tuple) or len(result) != sample_count:
        return True
    # As many fields as samples, such as (inputs, targets) for a batch of two.
    return isinstance(result, tuple) and all(
        getattr(field, "shape", ())[:1] == (sample_count,) for field in result
    )


def find_nonzero(values: Tensor) -> Tensor:
    """Return the int64 indices of the nonzero entries of a vector."""
    if values.is_cpu:  # numpy is ten times faster than torch on a dense mask.
        return torch.from_numpy(np.flatnonzero(values.numpy()))
    return values.nonzero()[:, 0]


def to_tensor(values: Any) -> Tensor:
    """Return a tensor unchanged, and copy an ndarray, which may be read-only or reversed."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def to_index_tensor(index: Indices, sample_count: int) -> Tensor:
    """Return `index` as a flat int64 tensor on the CPU, after checking its dtype and range."""
    indices = to_tensor(index).cpu().flatten()
    if len(indices) and (indices.is_floating_point() or indices.dtype == torch.bool):
        raise TypeError(
            f"index must have an integer dtype, got {indices.dtype}; for a mask, pass "
            "mask.nonzero()"
        )
    indices = indices.long()
    invalid = indices[(indices < 0) | (indices >= sample_count)]
    if len(invalid):
        raise IndexError(f"index {int(invalid[0])} is out of range for {sample_count:,} samples")
    return indices
