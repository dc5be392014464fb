"""Per-class statistics, in memory that is not quadratic in the class count."""

from dataclasses import dataclass

import numpy as np

from fastbdr.report.results import BoolArray, IntArray, SampleResults

_MAX_LISTED_CLASSES = 1000
_MAX_UNSORTED_CLASSES = 60
_MAX_TABLE_SIZE = 32
_MAX_HEATMAP_SIZE = 200
_OPACITY_LEVELS = 8


@dataclass(frozen=True)
class ClassStats:
    """Statistics of the samples that have one label."""

    label: int
    sample_count: int
    flagged_count: int
    removed_count: int
    noise_rate: float  # NaN if the policy estimates none


@dataclass(frozen=True)
class ConfusionMatrixChart:
    """A table of counts, or an SVG heatmap. Rows are given classes, columns predicted ones."""

    classes: list[int]
    counts: list[list[int]] | None = None
    opacities: list[list[float]] | None = None
    size: int = 0
    layers: list[tuple[bool, float, str]] | None = None  # (is diagonal, opacity, SVG path)


def compute_class_stats(issues: SampleResults) -> list[ClassStats]:
    """Return the non-empty classes in order, or for many classes by descending flagged fraction."""

    def count_by_class(mask: BoolArray | bool) -> IntArray:
        labels = issues.label_indices[mask & (issues.label_indices >= 0)]
        return np.bincount(labels, minlength=len(issues.classes))

    totals, flagged = count_by_class(True), count_by_class(issues.flagged)
    removed = count_by_class(False if issues.removed is None else issues.removed)
    order = np.flatnonzero(totals)
    if len(order) > _MAX_UNSORTED_CLASSES:
        fractions = flagged[order] / totals[order]
        order = order[np.argsort(-fractions, kind="stable")[:_MAX_LISTED_CLASSES]]
    noise_rates = issues.class_noise_rates
    if not (noise_rates > 0).any():  # there is no evidence of noise, so 0 is not a measurement
        noise_rates = np.full(len(totals), np.nan)
    columns = totals, flagged, removed, noise_rates
    return [ClassStats(i, *(column[i].item() for column in columns)) for i in order.tolist()]


def get_top_confusions(
    given: IntArray, predicted: IntArray, max_count: int
) -> list[tuple[int, ...]]:
    """Return (given, predicted, count) for the most frequent disagreements."""
    disagrees = (given != predicted) & (given >= 0)
    pairs, counts = np.unique(
        given[disagrees].astype(np.int64) << 32 | predicted[disagrees], return_counts=True
    )
    top = np.argsort(-counts, kind="stable")[:max_count]
    return [(*divmod(int(pairs[i]), 1 << 32), int(counts[i])) for i in top]


def build_confusion_matrix(given: IntArray, predicted: IntArray) -> ConfusionMatrixChart:
    """Return the confusion matrix of two non-empty arrays of class indices."""
    classes, inverse = np.unique(np.r_[given, predicted], return_inverse=True)
    size = min(len(classes), _MAX_HEATMAP_SIZE)  # adjacent classes then share a cell
    rows, columns = np.split(inverse * size // len(classes), 2)
    counts = np.bincount(rows * size + columns, minlength=size * size).reshape(size, size)
    diagonal = np.eye(size, dtype=bool)
    # The diagonal and the off-diagonal cells are normalised separately.
    max_counts = np.where(diagonal, counts[diagonal].max(), counts[~diagonal].max(initial=0))
    opacities = np.sqrt(counts / np.maximum(max_counts, 1))
    if size <= _MAX_TABLE_SIZE:
        return ConfusionMatrixChart(classes.tolist(), counts.tolist(), opacities.round(2).tolist())
    levels = np.ceil(opacities * _OPACITY_LEVELS)
    layers = [
        (is_diagonal, level / _OPACITY_LEVELS, "".join(f"M{x} {y}h1" for y, x in cells.tolist()))
        for is_diagonal in (False, True)
        for level in range(1, _OPACITY_LEVELS + 1)
        if len(cells := np.argwhere((diagonal == is_diagonal) & (levels == level)))
    ]
    return ConfusionMatrixChart(classes.tolist(), size=size, layers=layers)
