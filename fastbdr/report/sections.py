"""Selects what each section of the page shows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastbdr.report import charts, summary
from fastbdr.report.class_stats import (
    build_confusion_matrix,
    compute_class_stats,
    get_top_confusions,
)
from fastbdr.report.columns import get_issue_columns, get_suspect_table
from fastbdr.report.contents import Evaluation, ReportData
from fastbdr.report.csv_export import encode_csv_url
from fastbdr.report.positions import build_position_views
from fastbdr.report.previews import Gallery, SampleView, build_gallery, preview_sample
from fastbdr.report.results import IntArray, SampleResults, get_class_name

_MAX_SUSPECTS = 40
_MAX_DUPLICATE_PAIRS = 10
_MAX_OUTLIERS = 10
_MAX_TEST_ERRORS = 20
_MAX_CONFUSIONS = 10
_MIN_EMBEDDED_ROWS = 1000


def build_context(data: ReportData) -> dict[str, Any]:
    """Return the variables of page.html. A section with nothing to show is None or empty."""
    issues, classes = data.issues, compute_class_stats(data.issues)
    history = data.training.history if data.training else None
    return {
        "headline": summary.format_headline(issues),
        "key_metrics": summary.format_key_metrics(data),
        "sentences": summary.build_sentences(data, classes),
        "name": lambda label: summary.shorten(get_class_name(issues, label)),
        "histograms": charts.build_loss_histograms(history) if history else [],
        "line_charts": charts.build_line_charts(history) if history else [],
        "suspects": _build_suspects(data),
        "positions": build_position_views(data),
        "classes": classes,
        "confusions": _build_label_confusions(issues),
        "duplicates": _build_duplicates(data),
        "outliers": _build_outliers(data),
        "test": _build_test(data.test) if data.test else None,
    }


def _build_suspects(data: ReportData) -> dict[str, Any] | None:
    issues, ranking = data.issues, data.issues.ranking
    ranking = ranking[(issues.flagged | ~np.isnan(issues.scores))[ranking]]
    if len(ranking) == 0:
        return None
    columns, order = (
        get_suspect_table(issues) if data.training else (get_issue_columns(issues), ranking)
    )
    is_issue = issues.flagged if issues.removed is None else issues.flagged | issues.removed
    row_count = max(int(is_issue.sum()), _MIN_EMBEDDED_ROWS)
    csv_url, csv_row_count = encode_csv_url(columns, order[:row_count])
    indices = ranking[:_MAX_SUSPECTS].tolist()
    gallery = _build_issue_gallery(data, indices, (_format_status(issues, i) for i in indices))
    return {"gallery": gallery, "csv_url": csv_url, "csv_row_count": csv_row_count}


def _format_status(issues: SampleResults, index: int) -> str:
    status = "flagged" if issues.flagged[index] else "not flagged"
    if issues.removed is not None and issues.removed[index]:
        status = "removed"
    score = issues.scores[index]
    return status if np.isnan(score) else f"score {score:.3g}, {status}"


def _build_label_confusions(issues: SampleResults) -> dict[str, Any] | None:
    """Compare the labels with the suggestions, or with the predictions if nothing is flagged."""
    is_suggested = bool(issues.flagged.any())
    alternatives = issues.suggested_indices if is_suggested else issues.predicted_indices
    is_known = (issues.label_indices >= 0) & (alternatives >= 0)
    if not is_known.any():
        return None
    confusions = _build_confusions(issues.label_indices[is_known], alternatives[is_known])
    return confusions | {"is_suggested": is_suggested}


def _build_confusions(given: IntArray, predicted: IntArray) -> dict[str, Any]:
    return {
        "matrix": build_confusion_matrix(given, predicted),
        "top": get_top_confusions(given, predicted, _MAX_CONFUSIONS),
    }


def _build_duplicates(data: ReportData) -> dict[str, Any] | None:
    issues, originals = data.issues, data.issues.duplicate_of
    if originals is None or len(copies := np.flatnonzero(originals >= 0)) == 0:
        return None
    has_same_label = issues.label_indices[copies] == issues.label_indices[originals[copies]]
    indices, captions = [], []
    for copy in copies[np.argsort(has_same_label, kind="stable")[:_MAX_DUPLICATE_PAIRS]].tolist():
        indices += [int(originals[copy]), copy]
        captions += ["first occurrence", "duplicate"]
    return {
        "count": len(copies),
        "conflict_count": np.count_nonzero(~has_same_label),
        "gallery": _build_issue_gallery(data, indices, captions, show_alternative=False),
    }


def _build_outliers(data: ReportData) -> Gallery | None:
    if (scores := data.issues.outlier_scores) is None:
        return None
    indices = np.argsort(-scores)[:_MAX_OUTLIERS]
    indices = indices[~np.isnan(scores[indices])].tolist()
    captions = (f"{scores[index]:.3g}× the median" for index in indices)
    return _build_issue_gallery(data, indices, captions, show_alternative=False)


def _build_issue_gallery(
    data: ReportData, indices: list[int], captions: Iterable[str], *, show_alternative: bool = True
) -> Gallery:
    issues, views = data.issues, []
    for index, caption in zip(indices, captions, strict=True):
        given, is_flagged = int(issues.label_indices[index]), bool(issues.flagged[index])
        alternatives = issues.suggested_indices if is_flagged else issues.predicted_indices
        alternative = int(alternatives[index]) if show_alternative else given
        name = index if issues.ids is None else issues.ids[index]
        views.append(
            SampleView(name, given, alternative, caption, *preview_sample(data.get_sample(index)))
        )
    return build_gallery(views)


def _build_test(test: Evaluation) -> dict[str, Any]:
    error_rows = np.flatnonzero(test.labels != test.predicted)
    top_rows = error_rows[np.argsort(-test.losses[error_rows])[:_MAX_TEST_ERRORS]]
    views = [
        SampleView(
            index if test.ids is None else test.ids[index],
            int(test.labels[row]),
            int(test.predicted[row]),
            f"loss {test.losses[row]:.3g}",
            *preview_sample(test.get_sample(index)),
        )
        for row, index in zip(top_rows, test.index[top_rows].tolist(), strict=True)
    ]
    return {
        "size": len(test),
        "error_count": len(error_rows),
        "confusions": _build_confusions(test.labels, test.predicted),
        "gallery": build_gallery(views),
    }
