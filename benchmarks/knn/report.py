"""The speedup table and the plot, from the stored measurements."""

from collections.abc import Iterable
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from tabulate import tabulate

from benchmarks.knn import datasets
from benchmarks.knn.sweep import CALLS, MODES, Measurement, get_quality_range, read_measurements

TITLES = {
    "mnist": "MNIST",
    "fashion": "Fashion-MNIST",
    "letters": "Letters",
    "asl": "ASL",
    "cifar": "CIFAR",
}


def load_measurements(libraries: Iterable[str], call: str, directory: Path) -> list[Measurement]:
    files = (directory / f"{library}.time.json" for library in libraries)
    return [
        measurement
        for file in files
        for measurement in read_measurements(file)
        if measurement.call == call
    ]


def get_min_time(measurements: list[Measurement], quality: float, mode: str) -> float:
    """Return the time of the fastest setting with at least this quality."""
    eligible = (
        measurement for measurement in measurements if measurement.quality >= quality - 1e-9
    )
    return min((getattr(measurement, mode) for measurement in eligible), default=np.inf)


def format_speedup(
    tree: list[Measurement], baselines: list[Measurement], qualities: Iterable[float], mode: str
) -> str:
    """Return the speedup and both times, at the quality where the speedup is lowest."""
    times = [(get_min_time(tree, q, mode), get_min_time(baselines, q, mode), q) for q in qualities]
    tree_time, baseline_time, quality = min(times, key=lambda entry: entry[1] / entry[0])
    speedup = baseline_time / tree_time
    return f"{speedup:.1f}× ({tree_time:.1f} / {baseline_time:.1f} µs at {quality:.2%})"


def format_speedups(names: list[str], libraries: list[str], results_directory: Path) -> str:
    rows = []
    for name, call in product(names, CALLS):
        directory, data = results_directory / name, datasets.load_dataset(name, results_directory)
        tree = load_measurements(["fastbdr"], call, directory)
        baselines = load_measurements(set(libraries) - {"fastbdr"}, call, directory)
        low, high = get_quality_range(call, data)
        # The speedup changes only at the quality of some setting.
        between = {
            measurement.quality
            for measurement in tree + baselines
            if low < measurement.quality < high
        }
        ranges = [[high, *between, low]] if call == "predict" else [[low], [high]]
        comparisons = [(call, tree, baselines, qualities) for qualities in ranges]
        exact, flat = (
            [
                measurement
                for measurement in load_measurements([library], call, directory)
                if measurement.exact
            ]
            for library in ("fastbdr", "faiss")
        )
        comparisons.append((f"exact {call}, against Flat", exact, flat, [flat[0].quality]))
        for title, *arguments in comparisons:
            speedups = {mode: format_speedup(*arguments, mode) for mode in MODES}
            rows.append({"data": TITLES[name], "call": title} | speedups)
    return tabulate(rows, "keys", "github")


def plot_pareto_fronts(names: list[str], libraries: list[str], results_directory: Path) -> Figure:
    """Plot each library's best quality against the time per query."""
    rows = [("predict", "batch"), ("predict", "single"), ("kneighbors", "batch")]
    figure = Figure(figsize=(3 * len(names), 7.5), layout="constrained")
    grid = figure.subplots(len(rows), len(names), squeeze=False)
    for name, column in zip(names, grid.T, strict=True):
        data = datasets.load_dataset(name, results_directory)
        column[0].set_title(TITLES[name])
        for (call, mode), axes in zip(rows, column, strict=True):
            for library in libraries:
                measurements = load_measurements([library], call, results_directory / name)
                steps = sorted([(1e6, 0), *((getattr(p, mode), p.quality) for p in measurements)])
                times, qualities = np.transpose(steps)
                best = 100 * np.maximum.accumulate([0, *qualities])
                axes.step([times[0], *times], best, where="post", label=library)
            low, high = get_quality_range(call, data)
            if call == "predict":
                axes.axhline(100 * high, color="grey", linestyle=":", label="brute force")
            axes.set(xscale="log", xlim=(0.3, 2000), ylim=(100 * low, min(100 * high + 1, 100.1)))
            axes.xaxis.set_major_formatter(LogFormatter())
            axes.set_xlabel(
                "µs per query, " + ("in a batch" if mode == "batch" else "one at a time")
            )
    for axes, label in zip(grid[:, 0], ["accuracy, %", "accuracy, %", "recall, %"], strict=True):
        axes.set_ylabel(label)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure
