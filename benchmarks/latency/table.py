"""The table of speedups."""

from itertools import groupby, product
from operator import itemgetter
from typing import NamedTuple


class BenchmarkCase(NamedTuple):
    shape: tuple[int, ...]
    data: str
    threads: int

    def __str__(self):
        return f"{_format_shape(self.shape)}, {self.data}, threads: {self.threads}"


def format_ratio_table(seconds):
    """Markdown: a table for each call, with a row for each input, candidate and baseline group.

    A baseline is named "group/variant", and a group counts with its fastest variant. Any other
    name is a candidate.
    """
    threads = sorted({case.threads for _, case in seconds})
    heading = "".join(f" Threads: {count} | Fastest baseline | Ratio |" for count in threads)
    lines = []
    for call, inputs in groupby(
        sorted({(call, *case[:2]) for call, case in seconds}), itemgetter(0)
    ):
        lines += [f"\n### `{call}`\n", f"| Input |{heading}", "|---|" + "--:|" * 3 * len(threads)]
        for _, shape, data in inputs:
            runs = [seconds.get((call, BenchmarkCase(shape, data, count)), {}) for count in threads]
            names = {name for times in runs for name in times}
            candidates = sorted(name for name in names if "/" not in name)
            groups = sorted({name.split("/")[0] for name in names if "/" in name})
            for candidate, group in product(candidates, groups):
                cells = " | ".join(_format_comparison(times, candidate, group) for times in runs)
                lines.append(f"| {_format_shape(shape)} {data}, {candidate} | {cells} |")
    return "\n".join(lines)


def _format_comparison(times, candidate, group):
    baselines = {name: time for name, time in times.items() if name.startswith(f"{group}/")}
    if candidate not in times or not baselines:
        return " | | "
    best = min(baselines, key=baselines.get)
    ratio, name = baselines[best] / times[candidate], best.removeprefix("libraries/")
    return f"{times[candidate] * 1e6:,.1f} | {name} {baselines[best] * 1e6:,.1f} | {ratio:.2f}"


def _format_shape(shape):
    return "×".join(f"{length:,}" for length in shape)
