"""Tables of each method's mean and standard deviation over seeds, beside the published values."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from fastbdr.experiments.settings import PLAIN
from fastbdr.report import Table


@dataclass
class Trial:
    """One training run. `metrics` is empty until the run finishes."""

    setup: str
    method: str
    seed: int
    metrics: dict[str, float] = field(default_factory=dict)
    epochs: list[dict[str, Any]] = field(default_factory=list)

    def get_epoch_values(self, key: str) -> list[float]:
        """Return the metric `key` of every epoch."""
        return [epoch[key] for epoch in self.epochs]

    def finish(self, extra_metrics: Mapping[str, float]) -> None:
        """Set `metrics` to the aggregates over the epochs and `extra_metrics`."""
        get_values = self.get_epoch_values
        self.metrics = {
            "epochs": len(self.epochs),
            "accuracy": get_values("accuracy")[-1],
            "mean_accuracy": fmean(get_values("accuracy")),
            "training_seconds": sum(get_values("training_seconds")),
            "inference_seconds_per_sample": fmean(get_values("inference_seconds_per_sample")),
            **extra_metrics,
        }


def compute_removal_metrics(
    keep: NDArray[np.bool_], flipped: NDArray[np.bool_]
) -> dict[str, float]:
    """Return the removed fraction, and the recall and precision of `~keep` against `flipped`."""
    true_positives = int((flipped & ~keep).sum())
    removed_count, flipped_count = int((~keep).sum()), int(flipped.sum())
    return {
        "removed": removed_count / len(keep),
        "recall": true_positives / flipped_count if flipped_count else math.nan,
        "precision": (
            true_positives / removed_count if flipped_count and removed_count else math.nan
        ),
    }


@dataclass(frozen=True)
class Metric:
    """The title and number format of the entry `key` in a trial's metrics."""

    title: str
    key: str
    scale: float = 1
    decimals: int = 2

    def summarize(self, metrics: Iterable[Mapping[str, float]]) -> str:
        """Format the mean, with the sample standard deviation if there are several values."""
        values = [entry.get(self.key, math.nan) * self.scale for entry in metrics]
        values = [value for value in values if not math.isnan(value)]
        if not values:
            return ""
        mean = f"{fmean(values):,.{self.decimals}f}"
        return mean if len(values) == 1 else f"{mean} ± {stdev(values):,.{self.decimals}f}"


ACCURACY = Metric("test accuracy %", "accuracy", 100)
ACCURACY_GAIN = Metric("points above plain", "gain", 100)
EPOCH_COUNT = Metric("epochs", "epochs", decimals=0)
TRAINING_TIME = Metric("training time, s", "training_seconds", decimals=1)
INFERENCE_TIME = Metric("inference, ms per image", "inference_seconds_per_sample", 1e3, 4)
REMOVAL_METRICS = (
    Metric("removed %", "removed", 100, 1),
    Metric("removal recall %", "recall", 100, 1),
    Metric("removal precision %", "precision", 100, 1),
)

type PublishedValues = Mapping[tuple[str, Metric], str]  # keyed by setup and metric


class Comparison:
    """Builds tables from the finished trials of a study."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._trials = [trial for trial in trials if trial.metrics]

    def get_trials(self, *setups: str) -> list[Trial]:
        """Return the trials of any of `setups`."""
        return [trial for trial in self._trials if trial.setup in setups]

    def make_summary_table(
        self,
        title: str,
        setups: Sequence[str],
        metrics: Sequence[Metric],
        published: PublishedValues,
        note: str = "",
    ) -> Table:
        """Build a table with one row per setup and metric, and one column per method."""
        trials = self.get_trials(*setups)
        methods = list(dict.fromkeys(trial.method for trial in trials))
        rows = []
        for setup in setups:
            for metric in metrics:
                cells = [metric.summarize(self._get_metrics(setup, method)) for method in methods]
                name = f"{setup}: {metric.title}" if len(setups) > 1 else metric.title
                published_cells = [published.get((setup, metric), "")] if published else []
                if any(cells):
                    rows.append([name, *published_cells, *cells])
        columns = ["", *(["published"] if published else []), *methods]
        return Table(title, columns, rows, f"{_describe_seeds(trials)} {note}".strip())

    def make_epoch_table(
        self,
        title: str,
        setup: str,
        format_cell: Callable[[list[dict[str, Any]]], str],
        note: str = "",
    ) -> Table:
        """Build a table with one row per epoch. `format_cell` gets the epoch's metrics by seed."""
        trials = self.get_trials(setup)
        columns: dict[str, list[str]] = {}
        for method in dict.fromkeys(trial.method for trial in trials):
            runs = [trial.epochs for trial in trials if trial.method == method]
            cells = [format_cell(list(by_seed)) for by_seed in zip(*runs, strict=True)]
            if any(cells):
                columns[method] = cells
        rows = [[str(i), *row] for i, row in enumerate(zip(*columns.values(), strict=True), 1)]
        return Table(title, ["epoch", *columns], rows, note)

    def _get_metrics(self, setup: str, method: str) -> list[dict[str, float]]:
        trials = self.get_trials(setup)
        plain = {t.seed: t.metrics["accuracy"] for t in trials if t.method == PLAIN.name}
        baseline = {} if method == PLAIN.name else plain
        return [
            trial.metrics | {"gain": trial.metrics["accuracy"] - baseline.get(trial.seed, math.nan)}
            for trial in trials
            if trial.method == method
        ]


def _describe_seeds(trials: Sequence[Trial]) -> str:
    count = len({trial.seed for trial in trials})
    return "One seed." if count == 1 else f"Mean ± standard deviation over {count} seeds."


def format_table(table: Table) -> str:
    """Format `table` for a terminal."""
    body = tabulate(
        table.rows,
        table.columns,
        "plain",
        disable_numparse=True,
        preserve_whitespace=True,
        colglobalalign="right",
        colalign=["left"],
    )
    return "\n".join([table.title, body, *textwrap.wrap(table.note, 100)])
