"""Content hashes of rows, to find duplicates and to order rows by their content."""

import hashlib
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse
from sklearn.utils import gen_batches

_CHUNK_SIZE = 1 << 15  # values; keeps the temporaries in the cache


def hash_rows(X: Any) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each row of a matrix, a DataFrame or a sequence of objects.

    Equal numbers give equal hashes in every dtype and container, dense or sparse.
    """
    if issparse(X):
        X = csr_array(X)
        terms = _mix_bits(X.data) * _get_multipliers(X.shape[1])[X.indices]
        sums: NDArray[np.uint64] = np.cumulative_sum(terms, include_initial=True)[X.indptr]
        return sums[1:] - sums[:-1]
    if not (isinstance(X, np.ndarray) and X.dtype.kind in "biuf"):
        try:
            X = np.asarray(X, np.float64)
        except TypeError, ValueError:
            return _hash_objects(X if isinstance(X, list) else np.asarray(X, object).tolist())
    X = np.asarray(X).reshape(len(X), -1)
    multipliers = _get_multipliers(X.shape[1])
    chunks = gen_batches(len(X), _CHUNK_SIZE // (X.shape[1] + 1) + 1)
    return np.concatenate([_mix_bits(X[chunk]) @ multipliers for chunk in chunks])


def _mix_bits(values: NDArray[Any]) -> NDArray[np.uint64]:
    """Apply an xorshift-multiply mixer to the float64 bits. It maps 0 and −0 to 0."""
    bits: NDArray[np.uint64] = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
    bits ^= bits >> 32
    bits *= 0x9E3779B97F4A7C15
    bits ^= bits >> 32
    return bits


def _get_multipliers(column_count: int) -> NDArray[np.uint64]:
    return np.random.PCG64(0).random_raw(column_count) | np.uint64(1)


def _hash_objects(rows: list[Any]) -> NDArray[np.uint64]:
    digests = (hashlib.blake2b(pickle.dumps(row, 5), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), np.uint64)
