"""Converts the tensors of a training run to the plain arrays of a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastbdr.audit.label_issues import LabelIssues, create_label_issues
from fastbdr.ops.row_stats import RowStats
from fastbdr.ops.threshold import analyze_logits
from fastbdr.policies import Assessment, SampleStats
from fastbdr.report import Evaluation, StepHistory, TrainingRun
from fastbdr.report.contents import PositionIssues
from fastbdr.report.datasets import SampleSource, create_sample_getter
from fastbdr.report.positions import MAX_POSITIONS
from fastbdr.training.history import StepSummary
from fastbdr.training.position_store import PositionStore
from fastbdr.training.token_issues import TokenIssue

_IGNORE_INDEX = -100


def build_label_issues(
    stats: SampleStats,
    assessment: Assessment,
    ids: Sequence[Any] | None,
    class_names: Mapping[int, Any],
) -> LabelIssues:
    """Return the results of a run, whose labels are the class indices."""
    rows = stats.latest
    if not stats.has_logits:
        rows = rows._replace(given_label=torch.full_like(rows.given_label, -1))
    class_count = int(torch.maximum(rows.given_label, rows.top_other_class).max()) + 1
    issues = create_label_issues(rows, assessment, np.arange(class_count))
    if _is_multi_label(rows, class_count) and len(class_names) < class_count:
        class_names = {
            index: f"{'' if index % 2 else 'not '}{class_names.get(index // 2, index // 2)}"
            for index in range(class_count)
        }
    removed = (~stats.keep_mask).cpu().numpy()
    return replace(issues, removed=removed, ids=ids, class_names=class_names)


def _is_multi_label(rows: RowStats, class_count: int) -> bool:
    """Whether every row compares the classes 2j and 2j + 1, as binary losses do for label j."""
    is_pair = (rows.top_other_class == rows.given_label ^ 1) | (rows.top_other_class < 0)
    return class_count > 2 and bool(is_pair.all())


def build_training_run(
    policy: object, history: Sequence[StepSummary], stats: SampleStats
) -> TrainingRun:
    """Return the metrics of each step, and a copy of the latest losses."""

    def get_column(name: str) -> Any:
        return np.array([getattr(summary, name) for summary in history])

    return TrainingRun(
        policy=type(policy).__name__,
        history=StepHistory(
            histograms=get_column("histogram_by_status"),
            bin_edges=history[0].bin_edges if history else np.empty(0),
            variance=get_column("variance"),
            normalized_variance=get_column("normalized_variance"),
            accuracy={"training": get_column("accuracy")},
            removed_counts=get_column("removed"),
            sample_counts=get_column("recorded"),
            seconds=get_column("seconds"),
        ),
        losses=stats.latest.loss.to("cpu", copy=True).numpy(),
        overridden_count=history[-1].removed_by_policy - history[-1].removed if history else 0,
    )


def build_position_issues(
    get_issues: Callable[[int], list[TokenIssue]], store: PositionStore, tokenizer: Any
) -> PositionIssues | None:
    """Return the worst tokens or pixels, or None if the run has had none."""
    if (worst := store.get_worst_positions()) is None:
        return None
    issues = get_issues(MAX_POSITIONS)
    shapes = {issue.index: worst.shape[issue.index].tolist() for issue in issues}
    return PositionIssues(issues, shapes, store.tags is None, tokenizer)


def build_evaluation(test: tuple[Any, Any], samples: SampleSource = None) -> Evaluation:
    """Evaluate `(logits, target)`, without the rows whose target is torch's `ignore_index`."""
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise TypeError(f"test must be the pair (logits, target), got {type(test).__name__}")
    logits, target = (torch.as_tensor(part).detach() for part in test)
    if logits.dim() != 2:
        raise ValueError(
            f"test logits must have shape [test_count, class_count], got {list(logits.shape)}"
        )
    losses = analyze_logits(logits, target.to(logits.device)).losses.float().cpu().numpy()
    labels, predicted = target.cpu().numpy(), logits.argmax(1).cpu().numpy()
    index = np.flatnonzero(labels != _IGNORE_INDEX)
    get_sample = create_sample_getter(samples)
    return Evaluation(index, labels[index], predicted[index], losses[index], get_sample)
