"""The columns of the exported tables, each in the samples' order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbdr.report.results import IntArray, SampleResults, get_class_name

Columns = dict[str, Sequence[Any] | NDArray[Any]]


def get_issue_columns(issues: SampleResults) -> Columns:
    """Return the columns of `LabelIssues.to_pandas`. A missing label is None."""
    # Object arrays share one string per class, where a string dtype would copy it per sample.
    labels = np.fromiter([*issues.classes.tolist(), None], object)
    names = _get_class_names(issues) if issues.class_names else None
    columns = {
        "index": np.arange(len(issues)),
        "id": issues.ids,
        "flagged": issues.flagged,
        "removed": issues.removed,
        "score": issues.scores,
        "label": labels[issues.label_indices],
        "suggested_label": labels[issues.suggested_indices],
        "predicted_label": labels[issues.predicted_indices],
        "label_name": None if names is None else names[issues.label_indices],
        "suggested_label_name": None if names is None else names[issues.suggested_indices],
        "duplicate_of": issues.duplicate_of,
        "conflicting_duplicate": issues.conflicting_duplicates,
        "outlier_score": issues.outlier_scores,
    }
    return {name: column for name, column in columns.items() if column is not None}


def get_suspect_table(issues: SampleResults) -> tuple[Columns, IntArray]:
    """Return the columns of `BDR.export_suspects`, and its row order: removed first, by score."""
    index, names = np.arange(len(issues)), _get_class_names(issues)
    removed = np.zeros(len(issues), bool) if issues.removed is None else issues.removed
    columns: Columns = {
        "index": index,
        "id": index if issues.ids is None else issues.ids,
        "score": issues.scores,
        "removed": removed,
        "label": names[issues.label_indices],
        "preferred": names[issues.predicted_indices],
    }
    return columns, np.lexsort((-issues.scores, ~removed))


def _get_class_names(issues: SampleResults) -> NDArray[np.object_]:
    """Return each class's name, followed by "" for index −1."""
    indices = [*range(len(issues.classes)), -1]
    return np.array([get_class_name(issues, index) for index in indices], object)
