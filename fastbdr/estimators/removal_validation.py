"""Decides whether an estimator is better without the flagged rows.

It compares held-out predictions with and without them. The held-out labels are the given ones, and
wrong labels among them make a cleaned model's log loss look worse. So there are two tests:

- Non-inferiority, where label noise is evident: the cleaned model must be no worse on the held-out
  labels that are not flagged.
- Superiority, otherwise: it must be better on all held-out labels, and so harmless if they are all
  right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastbdr.estimators.cross_validation import CrossValidator, Split
from fastbdr.estimators.training_data import Indices, TrainingData
from fastbdr.ops.row_stats import RowStats

type Mask = NDArray[np.bool_]

_MAX_TEST_ROWS = 5000  # in one split; keeps a brute-force k-NN's validation linear in time
_MAX_ACCURACY_LOSS = 0.002
_MAX_RECALL_LOSS = 0.02
_MIN_RECALL_GAIN = 0.02  # for superiority; a margin for the sampling error of small classes
_MAX_LOG_LOSS_RATIO = 1.03
_STANDARD_ERRORS = 2
_CONFIDENT_FRACTION = 0.4
_MIN_NOISE_FLOOR_RATIO = 0.65  # of the disagreement rate
_MIN_KAPPA, _MIN_CORRECTED_KAPPA = 0.45, 0.82


class RemovalDecision(NamedTuple):
    should_remove: bool
    reason: str


@dataclass(frozen=True)
class Comparison:
    """Held-out predictions of the plain and of the cleaned models.

    Attributes:
        labels: The class index of each tested row.
        gains: 1 where only the cleaned model is correct, −1 where only the plain one is, else 0.
        log_losses: Shape [2, n_rows]: the plain model's, then the cleaned model's.
        is_unflagged: Whether the tested row is not flagged.
    """

    labels: Indices
    gains: NDArray[np.int8]
    log_losses: NDArray[np.float64]
    is_unflagged: Mask

    def test_non_inferiority(self) -> RemovalDecision:
        if self.gains.mean() < -_MAX_ACCURACY_LOSS:
            return RemovalDecision(False, self._describe_accuracy())
        recall_gains, errors = self._estimate_recall_gains(self.is_unflagged)
        if (recall_gains + _STANDARD_ERRORS * errors < -_MAX_RECALL_LOSS).any():
            return RemovalDecision(False, "without them, the held-out recall of a class falls")
        if not _is_log_loss_within_limit(self.log_losses[:, self.is_unflagged]):
            return RemovalDecision(False, "without them, the held-out log loss rises")
        return RemovalDecision(True, self._describe_accuracy())

    def test_superiority(self) -> RemovalDecision:
        if (
            self.gains.sum() > _STANDARD_ERRORS * np.sqrt(np.count_nonzero(self.gains))
            and self._estimate_recall_gains(slice(None))[0].min() >= _MIN_RECALL_GAIN
            and _is_log_loss_within_limit(self.log_losses)
        ):
            return RemovalDecision(True, self._describe_accuracy())
        return RemovalDecision(
            False,
            "the classes overlap, and held-out predictions are not clearly better without them",
        )

    def _describe_accuracy(self) -> str:
        return f"without them, held-out accuracy changes by {100 * self.gains.mean():+.1f} points"

    def _estimate_recall_gains(self, rows: Mask | slice) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each class's gain in recall, and its standard error as in McNemar's test."""
        _, classes, sizes = np.unique(self.labels[rows], return_inverse=True, return_counts=True)
        change_counts = np.bincount(classes, self.gains[rows] != 0)
        return np.bincount(classes, self.gains[rows]) / sizes, np.sqrt(change_counts) / sizes


def _is_log_loss_within_limit(log_losses: NDArray[np.float64]) -> bool:
    plain, cleaned = log_losses.sum(1)
    return bool(cleaned <= _MAX_LOG_LOSS_RATIO * plain)


def validate_removal(
    validator: CrossValidator,
    splits: list[Split],
    keep: Mask,
    compute_stats: Callable[[TrainingData], RowStats],
    *,
    is_noise_evident: bool,
) -> RemovalDecision:
    """Decide whether to remove the rows outside `keep`. `compute_stats` scores a subset of rows."""
    data = validator.data
    splits = [(train, test[:_MAX_TEST_ROWS]) for train, test in splits if len(train)]

    def compare(select_kept: Callable[[Indices], Mask]) -> Comparison:
        cleaned_splits = ((train[select_kept(train)], test) for train, test in splits)
        cleaned, counts = validator.predict(cleaned_splits)
        rows = np.flatnonzero((counts > 0) & (counts == plain_counts))
        if not len(rows):
            raise ValueError("a training split must have 2 classes, got 1")
        gains = cleaned.find_correct(data.labels).astype(np.int8) - plain.find_correct(data.labels)
        probabilities = np.stack([plain.given[rows], cleaned.given[rows]]) / counts[rows]
        log_losses = -np.log(np.maximum(probabilities, np.finfo(float).eps))
        return Comparison(data.labels[rows], gains[rows], log_losses, keep[rows])

    def reselect_kept(train: Indices) -> Mask:
        """Keep as many rows of each class as `keep` does, ranked by scores from `train` alone."""
        labels, margins = data.labels[train], compute_stats(data.select_rows(train)).margin.numpy()
        is_kept: Mask = _rank_within(labels, margins) < np.bincount(labels, keep[train])[labels]
        return is_kept

    try:
        plain, plain_counts = validator.predict(splits)
        comparison = compare(keep.take)
        if is_noise_evident:
            return comparison.test_non_inferiority()
        if not (decision := comparison.test_superiority()).should_remove:
            return decision
        # The held-out labels have influenced `keep`, which favors the cleaned model. A nested
        # cross-validation costs more, and confirms the gain without that leakage.
        return compare(reselect_kept).test_superiority()
    except ValueError as error:
        return RemovalDecision(False, f"the validation failed ({error})")


def _rank_within(groups: NDArray[Any], values: NDArray[Any]) -> Indices:
    """Return each value's rank in its group, from 0 for the smallest."""
    sizes = np.bincount(groups)
    ranks: Indices = np.lexsort((values, groups)).argsort() - (sizes.cumsum() - sizes)[groups]
    return ranks


def has_noise_floor(stats: RowStats) -> bool:
    """Test whether the disagreement with the labels is mostly independent of the confidence.

    The noise floor is the disagreement rate among the most confident rows of each predicted class.
    It must account for most of the disagreement, and Cohen's kappa must be high once it is
    subtracted. Kappa itself has a minimum too, since a weak model's disagreement is also constant.
    """
    is_scored = ~stats.margin.isnan()
    labels, predicted, confidence = (
        field[is_scored].numpy()
        for field in (stats.given_label, stats.get_predicted_label(), stats.top2_gap)
    )
    class_count = max(labels.max(), predicted.max()) + 1
    predicted_counts = np.bincount(predicted, minlength=class_count)
    ranks = _rank_within(predicted, -confidence)
    is_confident = ranks < _CONFIDENT_FRACTION * predicted_counts[predicted]

    disagrees = predicted != labels
    rate, floor = disagrees.mean(), disagrees[is_confident].mean()
    chance_rate = 1 - predicted_counts[labels].mean() / len(labels)
    return bool(
        floor >= _MIN_NOISE_FLOOR_RATIO * rate
        and chance_rate - rate > _MIN_KAPPA * chance_rate
        and chance_rate - rate > _MIN_CORRECTED_KAPPA * max(chance_rate - floor, 0)
    )
