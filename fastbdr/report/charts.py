"""SVG geometry of the charts. Coordinates are percentages of the plot, from its top left."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from fastbdr.report.contents import StepHistory
from fastbdr.report.results import FloatArray, IntArray

_MAX_POINTS = 500
_MAX_HISTOGRAMS = 12
_SUBSAMPLED_HISTOGRAMS = 8  # shown when there are more than _MAX_HISTOGRAMS steps

Ticks = list[tuple[float, str]]  # (coordinate, text)


@dataclass(frozen=True)
class LineChart:
    """One SVG path for each series, by name, over the step number."""

    title: str
    paths: dict[str, str]
    x_ticks: Ticks
    y_ticks: Ticks


@dataclass(frozen=True)
class LossHistogram:
    """The stacked loss histogram of one step, by status: easy, hard, removed."""

    step: int
    removed_count: int  # includes the removed samples that this step did not record
    status_counts: list[int]
    paths: list[str]  # one for each status, back to front
    x_ticks: Ticks


def build_line_charts(history: StepHistory) -> list[LineChart]:
    """Return a chart for each metric of `history` that has a finite value."""
    format_count = "{:,.9g}".format
    charts = (
        _build_line_chart("Accuracy", history.accuracy, lambda y: f"{100 * y:.4g}%", False),
        _build_line_chart("Loss variance", {"variance": history.variance}),
        _build_line_chart("Normalised variance", {"variance": history.normalized_variance}),
        _build_line_chart("Samples removed", {"removed": history.removed_counts}, format_count),
        _build_line_chart("Samples per step", {"samples": history.sample_counts}, format_count),
        _build_line_chart("Seconds per step", {"seconds": history.seconds}),
    )
    return [chart for chart in charts if chart]


def _build_line_chart(
    title: str,
    series: Mapping[str, FloatArray | IntArray],
    format_tick: Callable[[float], str] = "{:.4g}".format,
    include_zero: bool = True,
) -> LineChart | None:
    finite_steps = {name: np.flatnonzero(np.isfinite(values)) for name, values in series.items()}
    finite_steps = {name: steps for name, steps in finite_steps.items() if len(steps)}
    if not finite_steps:
        return None
    values = np.concatenate([series[name][steps] for name, steps in finite_steps.items()])
    low, high = float(values.min(initial=0) if include_zero else values.min()), float(values.max())
    # A range of at least 4 keeps the ticks of a count integral.
    y_values = _compute_nice_ticks(low, max(high, 4) if values.dtype.kind == "i" else high)
    last_step = max(2, *(len(series[name]) for name in finite_steps))
    x_values = {max(1, int(x)) for x in _compute_nice_ticks(0, last_step) if x <= last_step}

    def scale_x(step: float) -> float:
        return round(100 * (step - 1) / (last_step - 1), 2)

    def scale_y(value: float) -> float:
        return round(100 * (y_values[-1] - value) / (y_values[-1] - y_values[0]), 2)

    paths = {}
    for name, steps in finite_steps.items():
        indices = steps[_subsample_indices(len(steps), _MAX_POINTS)].tolist()
        points = "L".join(f"{scale_x(i + 1)} {scale_y(float(series[name][i]))}" for i in indices)
        paths[name] = f"M{points}h0"  # the zero-length segment renders a single point as a dot
    x_ticks = [(scale_x(step), f"{step:,}") for step in sorted(x_values)]
    return LineChart(title, paths, x_ticks, [(scale_y(y), format_tick(y)) for y in y_values])


def _compute_nice_ticks(low: float, high: float) -> list[float]:
    """Return the multiples of 1, 2 or 5 times a power of ten that cover [low, high]."""
    low = low if high > low else high - (abs(high) or 1)
    low, high = (0, 1) if high == 0 else (low, high)
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low)
    return [spacing * i for i in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]


def _subsample_indices(length: int, max_count: int) -> IntArray:
    """Return at most `max_count` evenly spaced indices, including 0 and `length - 1`."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(np.int64)


def build_loss_histograms(history: StepHistory) -> list[LossHistogram]:
    """Return histograms on a shared loss axis. Bar height is sqrt(count), to show small modes."""
    if not history.histograms.any():
        return []
    max_count = len(history) if len(history) <= _MAX_HISTOGRAMS else _SUBSAMPLED_HISTOGRAMS
    steps = _subsample_indices(len(history), max_count)
    counts = history.histograms[steps]
    nonempty_bins = np.flatnonzero(counts.any((0, 1)))
    if len(nonempty_bins) == 0:
        return []
    bins = slice(nonempty_bins[0], nonempty_bins[-1] + 1)
    heights = np.sqrt(counts[:, ::-1, bins].cumsum(1)[:, ::-1])
    # Bin 0 is the underflow bin. It does not set the scale, and may be clipped.
    max_heights = heights[:, :, int(bins.start == 0) :].max((1, 2), keepdims=True, initial=1)
    tops = 100 - 100 * np.minimum(heights / max_heights, 1)
    ticks = _compute_log_ticks(*np.log10(history.bin_edges[[bins.start, bins.stop]]))
    return [
        LossHistogram(
            step=index + 1,
            removed_count=int(history.removed_counts[index]),
            status_counts=step_counts.sum(1).tolist(),
            paths=[_format_bar_path(status_tops) for status_tops in step_tops],
            x_ticks=ticks,
        )
        for index, step_counts, step_tops in zip(steps.tolist(), counts, tops, strict=True)
    ]


def _format_bar_path(tops: FloatArray) -> str:
    rights = np.linspace(0, 100, len(tops) + 1)[1:]
    outline = "".join(f"V{top:.1f}H{right:.1f}" for top, right in zip(tops, rights, strict=True))
    return f"M0 100{outline}V100Z"


def _compute_log_ticks(log_low: float, log_high: float) -> Ticks:
    exponents = range(math.ceil(log_low), math.floor(log_high) + 1)
    stride = next(stride for stride in count(1) if len(exponents) <= 4 * stride)
    return [
        (
            round(100 * (exponent - log_low) / (log_high - log_low), 2),
            f"1e{exponent}" if exponent < -2 else f"{10**exponent:g}",
        )
        for exponent in exponents
        if exponent % stride == 0
    ]
