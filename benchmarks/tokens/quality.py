"""What masking and ranking positions gains on entity tags, segmentation masks and swapped answers.

python -m benchmarks.tokens.quality tags|pixels|answers [--seeds 1 2 3] [--methods plain fastbdr]

It prints the mean over the seeds. `FASTBDR_DATA` must hold noisebench.npz and banking77/.
"""

import argparse
from importlib import import_module
from statistics import fmean

from benchmarks.tokens.training import format_metrics


def main() -> None:
    methods = "plain", "fastbdr", "oracle", "cleanlab"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=["tags", "pixels", "answers"])
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods[:2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--cases", nargs="+", help="see the task's module; by default all")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        task = import_module(f"benchmarks.tokens.{name}")
        for case in arguments.cases or task.CASES:
            for method in (method for method in arguments.methods if method in task.METHODS):
                runs = [task.run_case(case, method, seed) for seed in arguments.seeds]
                means = {key: fmean(run[key] for run in runs) for key in runs[0]}
                print(f"{name} {case}, {method}: {format_metrics(means)}", flush=True)


if __name__ == "__main__":
    main()
