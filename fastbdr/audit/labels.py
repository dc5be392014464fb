"""Encodes labels of any type as class indices."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

ClassIndices = NDArray[np.int64]

_MAX_LISTED_VALUES = 5


def convert_labels(labels: Any, name: str = "labels") -> NDArray[Any]:
    """Return `labels` as a non-empty 1-D ndarray in which each value keeps its type."""
    array: NDArray[Any]
    if isinstance(labels, torch.Tensor):
        labels = labels.float() if labels.dtype == torch.bfloat16 else labels
        array = labels.numpy(force=True)
    elif hasattr(labels, "__array__"):
        array = np.asarray(labels)
    elif isinstance(labels, str | bytes) or not hasattr(labels, "__getitem__"):
        raise TypeError(f"{name} must be a sequence or an array, got {type(labels).__name__}")
    else:
        values = list(labels)
        value_types = set(map(type, values))
        # NumPy would turn [1, "a"] into strings, and a tuple into a row.
        has_mixed_text = len(value_types) > 1 and any(issubclass(t, str) for t in value_types)
        keep_objects = has_mixed_text or tuple in value_types
        array = np.fromiter(values, object) if keep_objects else np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or len(array) == 0:
        raise ValueError(
            f"{name} must have shape [sample_count] with one class for each of at least one "
            f"sample, got shape {list(array.shape)}"
        )
    return array


def encode_labels(labels: NDArray[Any]) -> tuple[NDArray[Any], ClassIndices]:
    """Return the sorted distinct labels, and each sample's index into them."""
    if labels.dtype.kind != "O":
        classes, indices = np.unique(labels, return_inverse=True)
    else:
        distinct_labels = set(labels)
        try:
            classes = np.fromiter(sorted(distinct_labels), object)
        except TypeError:  # mixed types have no order
            classes = np.fromiter(sorted(distinct_labels, key=str), object)
        index_by_label = {label: index for index, label in enumerate(classes)}
        indices = np.fromiter(map(index_by_label.__getitem__, labels), np.int64, len(labels))
    if (is_missing := np.array([_is_missing(label) for label in classes])).any():
        missing_rows = np.flatnonzero(is_missing[indices])
        raise ValueError(
            f"labels must have no missing values, got {len(missing_rows):,}, the first at index "
            f"{missing_rows[0]}"
        )
    return classes, indices


def check_class_count(class_count: int, sample_count: int) -> None:
    """Raise ValueError unless neighbours can vote on the labels, as they can't on ids or prices."""
    if not 2 <= class_count <= max(2, sample_count // 2):
        raise ValueError(
            "labels must have at least 2 classes, with at least 2 samples per class on average, "
            f"got {class_count:,} distinct values in {sample_count:,} samples"
        )


def match_columns(
    labels: NDArray[Any], column_count: int, classes: Any, column_names: Any
) -> tuple[NDArray[Any], ClassIndices]:
    """Return the label of each column of the predictions, and each sample's column.

    Args:
        labels: The result of `convert_labels`.
        column_count: The number of columns.
        classes: The label of each column, or None.
        column_names: A DataFrame's column names, or None. They apply only if they are the labels.
    """
    if classes is not None:
        return _match_named_columns(labels, column_count, convert_labels(classes, "classes"))
    if column_names is not None:
        with suppress(ValueError):
            return _match_named_columns(labels, column_count, convert_labels(column_names))
    if _are_column_indices(labels, column_count):
        return np.arange(column_count).astype(labels.dtype), labels.astype(np.int64)
    classes, indices = encode_labels(labels)
    if len(classes) != column_count:
        raise ValueError(
            f"labels must be integers in [0, {column_count}) or have {column_count} distinct "
            f"values, one for each column of the predictions, got {len(classes):,} distinct values "
            f"({_format_values(classes)}); pass classes= to give each column's label"
        )
    return classes, indices


def _match_named_columns(
    labels: NDArray[Any], column_count: int, column_labels: NDArray[Any]
) -> tuple[NDArray[Any], ClassIndices]:
    column_by_label = {label: column for column, label in enumerate(column_labels)}
    if not len(column_by_label) == len(column_labels) == column_count:
        raise ValueError(
            f"classes must have {column_count} distinct values, one for each column of the "
            f"predictions, got {len(column_by_label)} distinct values among {len(column_labels)}"
        )
    classes, indices = encode_labels(labels)
    if unknown_labels := [label for label in classes if label not in column_by_label]:
        raise ValueError(
            f"classes must contain every label, but lacks {_format_values(unknown_labels)}"
        )
    columns = np.array([column_by_label[label] for label in classes], np.int64)
    if len(classes) == column_count:
        column_labels = classes[np.argsort(columns)]  # in the labels' own dtype
    return column_labels, columns[indices]


def _are_column_indices(labels: NDArray[Any], column_count: int) -> bool:
    kind = labels.dtype.kind
    if kind not in "iuf" or not 0 <= labels.min() <= labels.max() < column_count:
        return False
    return kind != "f" or bool((labels % 1 == 0).all())


def _is_missing(label: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return label is None or bool(pandas and label is pandas.NA) or bool(label != label)


def _format_values(values: Any) -> str:
    suffix = ", ..." if len(values) > _MAX_LISTED_VALUES else ""
    return ", ".join(map(str, values[:_MAX_LISTED_VALUES])) + suffix
