"""Class votes as sparse [n_samples, n_classes] matrices, and their reduction to `RowStats`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastbdr.estimators.training_data import Indices
from fastbdr.ops.row_stats import RowStats

_PRIOR_VOTES = 0.5  # additive smoothing, spread over all classes


class VoteSummary(NamedTuple):
    """For each row, the votes for its given label and for the two leading other classes."""

    given: NDArray[np.float64]
    top_other: NDArray[np.float64]
    second_other: NDArray[np.float64]
    top_other_class: Indices  # the lowest class in a tie

    def find_correct(self, labels: Indices) -> NDArray[np.bool_]:
        """Return where the argmax is the given label. A tie goes to the lowest class."""
        wins_tie = (self.given == self.top_other) & (labels < self.top_other_class)
        is_correct: NDArray[np.bool_] = (self.given > self.top_other) | wins_tie
        return is_correct


def summarize_votes(votes: Any, labels: Indices) -> VoteSummary:
    """Reduce a CSR matrix of votes, in time linear in its number of entries."""
    entry_counts = np.diff(votes.indptr)
    rows = np.repeat(np.arange(len(labels)), entry_counts)
    has_entries = entry_counts > 0

    def reduce_rows(ufunc: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        result = np.zeros(len(labels), values.dtype)
        result[has_entries] = ufunc.reduceat(values, votes.indptr[:-1][has_entries])
        return result

    values = votes.data.astype(np.float64)
    is_given = votes.indices == labels[rows]
    given = reduce_rows(np.add, values * is_given)
    values[is_given] = 0
    top_other = reduce_rows(np.maximum, values)
    top_classes = np.where(values == top_other[rows], votes.indices, votes.shape[1])
    top_other_class = np.where(top_other > 0, reduce_rows(np.minimum, top_classes), labels == 0)
    values[votes.indices == top_other_class[rows]] = 0
    return VoteSummary(given, top_other, reduce_rows(np.maximum, values), top_other_class)


def compute_vote_logits(votes: NDArray[Any], class_count: int) -> NDArray[Any]:
    """Return the logarithms of the smoothed votes."""
    return np.asarray(np.log(votes + _PRIOR_VOTES / class_count))


def compute_vote_stats(
    summary: VoteSummary, totals: NDArray[Any], labels: Indices, class_count: int
) -> RowStats:
    """Return the statistics of the smoothed vote fractions; unknown where `totals` is 0."""
    given, top_other, second_other = (
        compute_vote_logits(votes, class_count) for votes in summary[:3]
    )
    loss = np.log(totals + _PRIOR_VOTES) - given
    margin = top_other - given
    top2_gap = np.abs(top_other - np.maximum(given, second_other))
    has_votes = (totals > 0) & (class_count > 1)
    floats = (np.where(has_votes, x, np.nan).astype(np.float32) for x in (loss, margin, top2_gap))
    top_other_class = np.where(has_votes, summary.top_other_class, -1)
    classes = (x.astype(np.int32) for x in (labels, top_other_class))
    return RowStats(*map(torch.from_numpy, (*floats, *classes)))
