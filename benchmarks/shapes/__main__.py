"""Each call on unusual inputs and its torch or numpy baseline, on one thread."""

import argparse
import warnings
from time import perf_counter
from timeit import timeit

import pandas as pd
import torch

from benchmarks.shapes.cases import GROUPS

REPEAT_COUNT, SECONDS_PER_REPEAT = 3, 0.005


def measure_microseconds(*functions):
    """Return each function's minimum time over interleaved repeats."""
    counts = []
    for function in functions:
        function()
        start = perf_counter()
        function()
        counts.append(1 + int(SECONDS_PER_REPEAT / (perf_counter() - start)))
    repeats = [
        [
            timeit(function, number=count) / count
            for function, count in zip(functions, counts, strict=True)
        ]
        for _ in range(REPEAT_COUNT)
    ]
    return [1e6 * min(times) for times in zip(*repeats, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")  # numpy's, about an empty tail
    rows = [
        (call, case, *measure_microseconds(candidate, baseline))
        for group in parser.parse_args().only
        for call, case, candidate, baseline in GROUPS[group]()
    ]
    cases = pd.DataFrame(rows, columns=["Call", "Input", "µs", "Baseline µs"])
    cases = cases.assign(Ratio=cases["Baseline µs"] / cases["µs"]).sort_values("Ratio")
    print(cases[cases.Ratio < 2].to_markdown(index=False, floatfmt=",.2f"), end="\n\n")
    summary = cases.groupby("Call").agg(
        Inputs=("Ratio", "size"),
        Median=("Ratio", "median"),
        Below2=("Ratio", lambda ratios: (ratios < 2).sum()),
        Minimum=("Ratio", "first"),
        On=("Input", "first"),
    )
    print(summary.to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
