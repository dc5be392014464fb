"""The text at the top of a report. It states measurements, and leaves conclusions to the policy."""

import math

import numpy as np

from fastbdr.report.class_stats import ClassStats, get_top_confusions
from fastbdr.report.contents import ReportData
from fastbdr.report.results import SampleResults, get_class_name

_MAX_NAME_LENGTH = 64


def shorten(name: object) -> str:
    """Elide the middle of a long name. Paths differ mostly at the end."""
    text, half = str(name), _MAX_NAME_LENGTH // 2
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[:half]}…{text[-half:]}"


def format_headline(issues: SampleResults) -> str:
    """Return the flagged count, and the removed count where samples can be removed."""
    headline = f"{np.count_nonzero(issues.flagged):,} of {len(issues):,} samples flagged"
    if issues.removed is None:
        return headline
    return f"{headline}, {np.count_nonzero(issues.removed):,} removed"


def format_key_metrics(data: ReportData) -> list[tuple[str, str]]:
    """Return (value, name) for each metric in the box beside the summary."""
    issues, test = data.issues, data.test
    fractions = {
        "flagged": issues.flagged.mean(),
        "removed": math.nan if issues.removed is None else issues.removed.mean(),
        "estimated noise rate": issues.noise_rate or math.nan,  # 0 means no evidence of noise
        "test accuracy": np.mean(test.labels == test.predicted) if test else math.nan,
    }
    return [(f"{value:.1%}", name) for name, value in fractions.items() if not math.isnan(value)]


def build_sentences(data: ReportData, classes: list[ClassStats]) -> list[str]:
    """Return the summary paragraph."""
    issues = data.issues
    if data.training is None:
        sentences = [f"{issues.reason[:1].upper()}{issues.reason[1:]}."]
    elif step_count := len(data.training.history):
        sentences = [f"After step {step_count:,}, {data.training.policy} reports: {issues.reason}."]
    else:
        sentences = [f"Before the first step, {data.training.policy} reports: {issues.reason}."]
    if issues.flagged.any():
        sentences += _describe_losses(data) + _describe_labels(issues, classes)
    elif not np.isnan(issues.scores).all():
        sentences.append("No label is flagged, but the highest scores may be worth a review.")
    return sentences + _describe_removal(data)


def _describe_removal(data: ReportData) -> list[str]:
    issues = data.issues
    if issues.removed is None:
        return []
    counts = {
        "Flagged but still trained on": np.count_nonzero(issues.flagged & ~issues.removed),
        "Removed without being flagged": np.count_nonzero(issues.removed & ~issues.flagged),
    }
    sentences = [f"{status}: {count:,}." for status, count in counts.items() if count]
    if data.training and (count := data.training.overridden_count):
        direction = "more" if count > 0 else "fewer"
        sentences.append(f"Without your overrides, {abs(count):,} {direction} would be removed.")
    return sentences


def _describe_losses(data: ReportData) -> list[str]:
    if data.training is None:
        return []
    losses, flagged = data.training.losses, data.issues.flagged
    is_finite = np.isfinite(losses)
    flagged_losses, other_losses = losses[is_finite & flagged], losses[is_finite & ~flagged]
    if len(flagged_losses) == 0 or len(other_losses) == 0:
        return []
    return [
        f"The flagged samples have a median loss of {np.median(flagged_losses):.3g}, against "
        f"{np.median(other_losses):.3g} for the rest."
    ]


def _describe_labels(issues: SampleResults, classes: list[ClassStats]) -> list[str]:
    def quote_name(label: int) -> str:
        return f"“{shorten(get_class_name(issues, label))}”"

    if not (confusions := get_top_confusions(issues.label_indices, issues.suggested_indices, 1)):
        return []
    ((given, suggested, count),) = confusions
    top_class = max(classes, key=lambda stats: stats.flagged_count / stats.sample_count)
    return [
        f"The most frequent suggestion is {quote_name(suggested)} instead of {quote_name(given)} "
        f"({count:,}).",
        f"Class {quote_name(top_class.label)} has the largest flagged fraction, "
        f"{top_class.flagged_count / top_class.sample_count:.1%}.",
    ]
