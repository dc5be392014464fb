"""The identifiers that a user gives the samples."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DIGEST_CHUNK_SIZE = 1 << 16  # Checkpoints store the digest, which depends on this.


class SampleIds(Sequence[Any]):
    """Python values by sample index, from a list, an ndarray, a tensor or a pandas Series."""

    def __init__(self, ids: Any, sample_count: int) -> None:
        if len(ids) != sample_count:
            raise ValueError(f"ids must have {sample_count:,} entries, got {len(ids):,}")
        if hasattr(ids, "__array__"):
            ids = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
        self._ids: Any = ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return _to_python(self._ids[index])

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the ids as strings, in order."""
        digest = hashlib.sha256()
        for start in range(0, len(self), _DIGEST_CHUNK_SIZE):
            chunk = self[start : start + _DIGEST_CHUNK_SIZE]
            digest.update(ascii([str(sample_id) for sample_id in chunk]).encode())
        return digest.hexdigest()

    def get_indices(self, ids: Iterable[Any]) -> Tensor:
        """Return the int64 indices of `ids`."""
        try:
            indices = [self._index_by_id[_to_python(sample_id)] for sample_id in _to_python(ids)]
        except KeyError as error:
            raise KeyError(f"{error} is not in ids") from None
        return torch.tensor(indices, dtype=torch.int64)

    @cached_property
    def _index_by_id(self) -> dict[Any, int]:
        index_by_id = {sample_id: index for index, sample_id in enumerate(self[:])}
        if len(index_by_id) < len(self):
            raise ValueError(
                f"ids must be unique to locate samples, got {len(index_by_id):,} distinct values "
                f"for {len(self):,} samples"
            )
        return index_by_id


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
