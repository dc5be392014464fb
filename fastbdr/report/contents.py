"""The inputs of a report, as plain arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastbdr.report.results import FloatArray, IntArray, SampleResults

SampleGetter = Callable[[int], object]  # returns the sample at an index


def get_no_sample(index: int) -> None:
    """The `SampleGetter` of a report that shows no samples."""


@dataclass(frozen=True)
class StepHistory:
    """Metrics with one entry for each call of `BDR.step`."""

    histograms: IntArray  # [steps, 3, bins], by status: easy, hard, removed
    bin_edges: FloatArray  # log-spaced
    variance: FloatArray
    normalized_variance: FloatArray
    accuracy: Mapping[str, FloatArray]  # by series name
    removed_counts: IntArray
    sample_counts: IntArray
    seconds: FloatArray

    def __len__(self) -> int:
        return len(self.histograms)


@dataclass(frozen=True)
class TrainingRun:
    """What a training run adds to the per-sample results."""

    policy: str
    history: StepHistory
    losses: FloatArray  # each sample's latest loss, or NaN
    overridden_count: int  # the policy's removals minus those left after the user's overrides


@dataclass(frozen=True)
class Evaluation:
    """One entry for each test sample."""

    index: IntArray
    labels: IntArray
    predicted: IntArray
    losses: FloatArray
    get_sample: SampleGetter = get_no_sample
    ids: Sequence[Any] | None = None

    def __len__(self) -> int:
        return len(self.index)


@dataclass(frozen=True)
class PositionIssues:
    """The most suspect tokens or pixels."""

    issues: Sequence[Any]  # the result of `BDR.get_token_issues`
    shapes: Mapping[int, Sequence[int]]  # of their samples' targets, by sample index
    is_generative: bool
    tokenizer: Any = None


@dataclass(frozen=True)
class ReportData:
    """Everything that a report shows about one data set."""

    issues: SampleResults
    get_sample: SampleGetter = get_no_sample
    training: TrainingRun | None = None
    test: Evaluation | None = None
    positions: PositionIssues | None = None


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, appended to a report."""

    title: str
    columns: list[str]
    rows: list[list[str]] = field(repr=False)
    note: str = ""
