"""`LabelIssues`, the result type of every audit."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastbdr._extras import require
from fastbdr.ops.row_stats import RowStats
from fastbdr.policies import Assessment
from fastbdr.report import ReportData, SampleResults, Table, write_page
from fastbdr.report.columns import get_issue_columns
from fastbdr.report.csv_export import write_csv
from fastbdr.report.datasets import Indexable, create_sample_getter, find_class_names
from fastbdr.report.page import render_table
from fastbdr.report.results import get_class_name
from fastbdr.report.summary import format_headline

if TYPE_CHECKING:
    from pandas import DataFrame

_NOTEBOOK_ROW_COUNT = 10
# The per-sample fields, each with its value for a sample that was not audited.
_FILL_VALUES = {
    "flagged": False,
    "scores": np.nan,
    "label_indices": -1,
    "predicted_indices": -1,
    "suggested_indices": -1,
    "removed": False,
    "duplicate_of": -1,
    "outlier_scores": np.nan,
}


class LabelIssues(SampleResults):
    """Which labels of a data set are probably wrong.

    It is the result of `find_label_issues`, `BDR.get_label_issues` and
    `BDRClassifier.label_issues_`. Per-sample arrays are in the order of the input. A sample
    without a known label has class index −1, and its label reads −1, or None if the labels are not
    signed integers.

    Attributes:
        flagged: Whether the label is probably wrong, shape [sample_count].
        scores: Higher is more suspect, shape [sample_count]. NaN for a sample without evidence.
        classes: The distinct label values, shape [class_count].
        label_indices: Indices into `classes` of `labels`, shape [sample_count].
        predicted_indices: Indices into `classes` of `predicted_labels`, shape [sample_count].
        suggested_indices: Indices into `classes` of `suggested_labels`, shape [sample_count].
        noise_rate: The estimated fraction of wrong labels; NaN if the policy estimates none.
        class_noise_rates: The same among the samples with each label, shape [class_count].
        reason: What the policy measured.
        removed: Whether the sample is left out of training, shape [sample_count]. None for
            `find_label_issues`, which trains nothing.
        duplicate_of: The first row of the sample's group of near-duplicates, or −1 for that row
            and for a unique sample, shape [sample_count]. None without features.
        outlier_scores: The mean distance to the nearest neighbours, divided by its median over
            all samples, shape [sample_count]. None without features.
        ids: The samples' ids, or None.
        class_names: Display names by class index.
    """

    def to_pandas(self) -> DataFrame:
        """Return the results as a table.

        Returns:
            One row for each sample, in the order of the input, with the columns of `to_csv`
            except `reviewed_label`.
        """
        pandas = require("pandas", "report")
        columns = get_issue_columns(self)
        if self.ids is not None:
            columns["id"] = list(self.ids)
        frame: DataFrame = pandas.DataFrame(columns).infer_objects()
        return frame

    def to_csv(
        self, path: str | os.PathLike[str], *, extra_columns: Mapping[str, Any] | None = None
    ) -> None:
        """Write one row for each sample in `ranking` order, with an empty `reviewed_label`.

        Args:
            path: The destination, which is replaced atomically.
            extra_columns: Further columns by name, each of length sample_count and in the order
                of the input.

        Raises:
            ValueError: If an extra column has another length, or the name of a standard column.
        """
        columns = get_issue_columns(self)
        names = list(columns)
        names.insert(names.index("suggested_label") + 1, "reviewed_label")
        columns = {name: columns.get(name, [None] * len(self)) for name in names}
        for name, values in (extra_columns or {}).items():
            if name in names:
                raise ValueError(f"extra_columns must not repeat a standard column, got {name!r}")
            self._check_length(f"extra_columns[{name!r}]", values)
            columns[name] = np.asarray(values) if hasattr(values, "__array__") else values
        write_csv(path, columns, self.ranking)

    def to_html(
        self,
        path: str | os.PathLike[str],
        samples: Indexable | None = None,
        *,
        title: str = "Label issues",
        notes: Sequence[str] = (),
    ) -> None:
        """Write a self-contained HTML report.

        Args:
            path: The destination, which is replaced atomically.
            samples: The samples in the order of the input: texts, images, image paths, a
                DataFrame or a data set. Only those on the page are read.
            title: The page's title.
            notes: Sentences to show under the summary.

        Raises:
            ValueError: If `samples` has another length than the results.
        """
        if hasattr(samples, "__len__"):
            self._check_length("samples", samples)
        issues = self
        if not self.class_names:
            issues = replace(self, class_names=match_class_names(self.classes, samples))
        write_page(path, ReportData(issues, create_sample_getter(samples)), title, notes)

    def expand(self, indices: ArrayLike, sample_count: int) -> LabelIssues:
        """Place the results of an audit of some rows into the table that they came from.

        Args:
            indices: The table's row of each audited sample, ascending, shape [len(self)].
            sample_count: The number of rows in the table.

        Returns:
            Results of length `sample_count`, without `ids`. The other rows have no label or score.

        Raises:
            ValueError: If `indices` has another length than the results.
        """
        rows = np.asarray(indices)
        self._check_length("indices", rows)
        fields: dict[str, Any] = {}
        for name, fill_value in _FILL_VALUES.items():
            if (values := getattr(self, name)) is not None:
                fields[name] = np.full(sample_count, fill_value, values.dtype)
                is_row_index = name == "duplicate_of"
                fields[name][rows] = np.append(rows, -1)[values] if is_row_index else values
        return replace(self, ids=None, **fields)

    def __repr__(self) -> str:
        parts = [format_headline(self), f"{len(self.classes):,} classes"]
        if self.noise_rate > 0:
            parts.append(f"estimated noise rate {self.noise_rate:.1%}")
        if self.duplicate_of is not None:
            parts.append(f"{np.count_nonzero(self.duplicate_of >= 0):,} near-duplicates")
        return f"<LabelIssues: {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        def format_row(index: int) -> list[str]:
            labels = self.label_indices[index], self.suggested_indices[index]
            return [
                str(index if self.ids is None else self.ids[index]),
                str(self.flagged[index]),
                f"{self.scores[index]:.3g}",
                *(get_class_name(self, int(label)) for label in labels),
            ]

        header = ["index" if self.ids is None else "id", "flagged", "score", "label"]
        rows = [format_row(index) for index in self.ranking[:_NOTEBOOK_ROW_COUNT].tolist()]
        note = f"{format_headline(self)}; {self.reason}."
        return render_table(Table("", [*header, "suggested_label"], rows, note))

    def _check_length(self, name: str, values: Any) -> None:
        if len(values) != len(self):
            raise ValueError(f"{name} must have length {len(self):,}, got {len(values):,}")


def create_label_issues(
    row_stats: RowStats, assessment: Assessment, classes: NDArray[Any]
) -> LabelIssues:
    """Copy a policy's assessment into a result that shares no memory with it.

    Args:
        row_stats: The statistics that were assessed, each of shape [sample_count].
        assessment: The policy's outputs.
        classes: The label of each class index, shape [class_count].
    """

    def copy_to_numpy(tensor: Tensor) -> NDArray[Any]:
        return tensor.to("cpu", copy=True).numpy()

    flagged = copy_to_numpy(assessment.decision.flagged_mask)
    given, top_other = map(copy_to_numpy, (row_stats.given_label, row_stats.top_other_class))
    noise_rate = float(assessment.estimate.noise_rate)
    class_noise_rates = np.full(len(classes), 0.0 if noise_rate == 0 else np.nan)
    if (rates := assessment.estimate.class_noise_rates) is not None:
        class_noise_rates[: len(rates)] = copy_to_numpy(rates[: len(classes)])
    return LabelIssues(
        flagged=flagged,
        scores=copy_to_numpy(assessment.scores),
        classes=classes,
        label_indices=given,
        predicted_indices=copy_to_numpy(row_stats.get_predicted_label()),
        suggested_indices=np.where(flagged & (top_other >= 0), top_other, given),
        noise_rate=noise_rate,
        class_noise_rates=class_noise_rates,
        reason=assessment.reason,
    )


def match_class_names(classes: NDArray[Any], dataset: object) -> dict[int, Any]:
    """Return the class names of `dataset` by index into `classes`, if those are integers."""
    names = find_class_names(dataset) if classes.dtype.kind in "iu" else {}
    return {index: names[label] for index, label in enumerate(classes.tolist()) if label in names}
