"""Row statistics of a matrix of probabilities or logits, computed one chunk of rows at a time."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastbdr.audit.labels import ClassIndices
from fastbdr.ops.cross_entropy import compute_row_stats
from fastbdr.ops.row_stats import FIELD_COUNT, RowStats

Chunk = NDArray[np.float32]

_CHUNK_SIZE = 3 << 19  # elements; a chunk stays in the cache
_DATAFRAME_CHUNK_SIZE = 1 << 22  # larger, since slicing costs time for each column
_MIN_WIDE_CLASS_COUNT = 128
_MIN_EXACT_DIFFERENCE = 0.01  # a smaller difference of probabilities is inexact, by cancellation
_SUM_TOLERANCE = 0.05  # allows for probabilities that were rounded to two decimals
_MIN_PROBABILITY = np.finfo(np.float32).tiny


class PredictionMatrix:
    """A [sample_count, class_count] ndarray, memory map, tensor or DataFrame, never copied whole.

    A single column is the probability or the logit of the second of two classes.

    Args:
        values: The matrix.
        name: The name of the argument, for error messages.
    """

    def __init__(self, values: Any, name: str) -> None:
        pandas = sys.modules.get("pandas")
        self._is_dataframe = bool(pandas and isinstance(values, pandas.DataFrame))
        if not self._is_dataframe and not isinstance(values, Tensor):
            values = np.asarray(values)
        if values.ndim not in (1, 2) or 0 in values.shape:
            raise ValueError(
                f"{name} must have shape [sample_count, class_count], got {list(values.shape)}"
            )
        self._values = values[:, None] if values.ndim == 1 else values
        self.name = name
        self.sample_count, self._column_count = self._values.shape
        self.class_count: int = max(self._column_count, 2)
        chunk_size = _DATAFRAME_CHUNK_SIZE if self._is_dataframe else _CHUNK_SIZE
        self.chunks = split_rows(self.sample_count, math.ceil(chunk_size / self.class_count))
        has_names = self._is_dataframe and self._column_count > 1
        self.column_names = values.columns if has_names else None

    def read_chunk(self, rows: slice) -> Chunk:
        """Return the float32 values of `rows`, which may share the input's memory."""
        chunk = self._values.iloc[rows] if self._is_dataframe else self._values[rows]
        if isinstance(chunk, Tensor):
            chunk = chunk.float().numpy(force=True)
        try:
            return np.require(chunk, np.float32, ["C", "A", "W", "E"])
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.name} must contain only numbers: {error}") from error


def compute_probability_stats(matrix: PredictionMatrix, labels: ClassIndices) -> RowStats:
    """Return the row statistics of the logarithms of `matrix`.

    Raises:
        ValueError: If a row is not a probability distribution.
    """

    def compute_chunk_stats(rows: slice) -> RowStats:
        chunk = matrix.read_chunk(rows)
        probabilities = _complete_probabilities(chunk)
        sums = _sum_rows(probabilities)
        if not _are_distributions(probabilities, sums):
            row = next(
                i for i in range(len(chunk)) if not _are_distributions(probabilities[i], sums[i])
            )
            raise ValueError(
                f"{matrix.name} must have non-negative rows that sum to 1, but row "
                f"{rows.start + row} has minimum {chunk[row].min():.3g} and sum "
                f"{chunk[row].sum():.3g}; pass logits or log-probabilities as logits="
            )
        if matrix.class_count >= _MIN_WIDE_CLASS_COUNT:
            return _compute_wide_stats(probabilities, sums, labels[rows])
        return run_kernel(_compute_logarithms(probabilities), labels[rows])

    return collect_stats(compute_chunk_stats, matrix.chunks, len(labels))


def _compute_wide_stats(probabilities: Chunk, sums: Chunk, labels: ClassIndices) -> RowStats:
    """Take three logarithms in each row: the kernel finds the leading classes without them."""
    stats = run_kernel(probabilities, labels)
    _, difference, gap, _, other_class = (field.numpy() for field in stats)
    given, other = probabilities[np.arange(len(labels)), [labels, other_class]]
    # One of the two largest is `other`. The second is the label's, unless the gap is smaller.
    second = np.where(difference <= gap, given, other - gap)
    if len(rows := np.flatnonzero((difference > 0) & (second < _MIN_EXACT_DIFFERENCE))):
        remaining = run_kernel(probabilities[rows], other_class[rows].astype(np.int64))
        second[rows] = probabilities[rows, remaining.top_other_class.numpy()]
    given, other, second = _compute_logarithms(np.stack([given, other, second]))
    loss, margin, top2_gap = map(
        torch.from_numpy, (np.log(sums) - given, other - given, abs(other - second))
    )
    return stats._replace(loss=loss, margin=margin, top2_gap=top2_gap)


def _compute_logarithms(probabilities: Chunk) -> Chunk:
    if probabilities.min() < _MIN_PROBABILITY:
        probabilities = np.maximum(probabilities, _MIN_PROBABILITY)
    return np.log(probabilities)  # faster than torch.log on the CPU


def compute_logit_stats(matrix: PredictionMatrix, labels: ClassIndices) -> RowStats:
    """Return the row statistics of `matrix`.

    Raises:
        ValueError: If every row is a probability distribution, or a row has no softmax.
    """
    chunks = (_complete_probabilities(matrix.read_chunk(rows)) for rows in matrix.chunks)
    if all(_are_distributions(chunk, _sum_rows(chunk)) for chunk in chunks):
        raise ValueError(
            f"{matrix.name} must be unnormalised scores or log-probabilities, but every row is a "
            "probability distribution; pass probabilities as pred_probs="
        )

    def compute_chunk_stats(rows: slice) -> RowStats:
        logits = matrix.read_chunk(rows)
        if logits.shape[1] == 1:
            logits = np.c_[np.zeros_like(logits), logits]
        if not np.isfinite(logits).all():  # −inf is valid: it is the logarithm of 0
            log_probabilities = torch.from_numpy(logits).log_softmax(1).numpy()
            logits = np.maximum(log_probabilities, np.log(_MIN_PROBABILITY))
            if len(invalid_rows := np.flatnonzero(np.isnan(logits).any(1))):
                raise ValueError(
                    f"{matrix.name} must be finite, or −inf for an impossible class, but row "
                    f"{rows.start + invalid_rows[0]} has NaN, +inf or only −inf"
                )
        return run_kernel(logits, labels[rows])

    return collect_stats(compute_chunk_stats, matrix.chunks, len(labels))


def run_kernel(logits: Chunk, labels: ClassIndices) -> RowStats:
    """Return the statistics that the loss kernel of training computes."""
    return compute_row_stats(torch.from_numpy(logits), torch.from_numpy(labels))


def split_rows(row_count: int, chunk_row_count: int) -> list[slice]:
    """Return consecutive slices that cover `row_count` rows."""
    return [slice(i, i + chunk_row_count) for i in range(0, row_count, chunk_row_count)]


def collect_stats(
    compute_chunk_stats: Callable[[slice], RowStats], chunks: list[slice], sample_count: int
) -> RowStats:
    """Return the concatenated row statistics of `chunks`."""
    # NumPy allocates huge pages, which take a fraction of the page faults.
    packed = np.empty((FIELD_COUNT, sample_count), np.int32)
    for rows in chunks:
        packed[:, rows] = compute_chunk_stats(rows).pack().numpy()
    return RowStats.unpack(torch.from_numpy(packed))


def _complete_probabilities(chunk: Chunk) -> Chunk:
    return np.hstack([1 - chunk, chunk]) if chunk.shape[1] == 1 else chunk


def _are_distributions(rows: Chunk, sums: Chunk) -> bool:
    """Every comparison is false for NaN."""
    return bool(torch.from_numpy(rows).amin() >= 0 and abs(sums - 1).max() <= _SUM_TOLERANCE)


def _sum_rows(rows: Chunk) -> Chunk:
    values = torch.from_numpy(rows)
    is_wide = rows.shape[1] >= _MIN_WIDE_CLASS_COUNT  # `sum` is slow for short rows
    return np.asarray(values.sum(1) if is_wide else values @ values.new_ones(rows.shape[1]))
