"""Measure `skip_learned` beside plain training. Runs in the results file are not repeated."""

import argparse
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from time import perf_counter

import pandas as pd
import torch
from torch import Tensor, nn

from benchmarks.quality.cases import CASES, Case
from benchmarks.quality.methods import Metrics, evaluate_model
from benchmarks.quality.results import load_results, store_result
from benchmarks.quality.summary import find_regressions
from benchmarks.quality.training import Hooks, configure_adam, configure_sgd, train
from benchmarks.skipping.methods import make_hooks

SPEED_CASE = "MNIST, clean"
SPEED_METHODS = ("Plain", "skip_learned", "InfoBatch")
OPTIMIZERS = {
    **{f"SGD {rate}": configure_sgd(rate, momentum=0.9) for rate in (0.01, 0.05, 0.15)},
    "Adam 0.002": configure_adam(0.002),
}
QUALITY_CASES = (
    "Pooled MNIST, clean",
    "Digits, clean",
    "Doctor visits, clean",
    "Mammography, clean",
)


class TimedHooks(Hooks):
    """Wraps a method's hooks, and counts the seconds and the samples of its epochs."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.compute_loss = hooks, hooks.compute_loss
        self.seconds, self.row_count = 0.0, 0

    def select_indices(self, shuffled: Tensor) -> Tensor:
        self.seconds -= perf_counter()
        indices = self.hooks.select_indices(shuffled)
        self.row_count += len(indices)
        return indices

    def end_epoch(self, model: nn.Module) -> None:
        self.hooks.end_epoch(model)
        self.seconds += perf_counter()


def measure_run(case: Case, method: str, seed: int) -> Metrics:
    task, (dataset, _) = case.task, case.load(seed)
    hooks = TimedHooks(make_hooks(method, len(dataset.y), task.epoch_count, seed))
    model = train(task, dataset.x, dataset.y, dataset.class_count, seed, hooks)
    sample_fraction = hooks.row_count / (len(dataset.y) * task.epoch_count)
    return evaluate_model(model, dataset) | {"seconds": hooks.seconds, "samples": sample_fraction}


def make_cases() -> dict[str, Case]:
    cases = {SPEED_CASE: CASES[SPEED_CASE]}
    for name, (optimizer_name, build_optimizer) in product(QUALITY_CASES, OPTIMIZERS.items()):
        task = replace(CASES[name].task, build_optimizer=build_optimizer)
        cases[f"{name}, {optimizer_name}"] = replace(CASES[name], task=task)
    return cases


def format_summary(results: pd.DataFrame) -> str:
    """Return a Markdown table of the means over the seeds, and of the shortest time."""
    rows = [
        {
            "case": case,
            "method": method,
            "samples %": 100 * runs["samples"].mean(),
            "seconds": runs["seconds"].min(),
            "accuracy %": 100 * runs["accuracy"].mean(),
            "log loss": runs["log_loss"].mean(),
            "regressions": ", ".join(find_regressions(results.loc[case].loc["Plain"], runs)),
        }
        for (case, method), runs in results.groupby(["case", "method"])
    ]
    return pd.DataFrame(rows).to_markdown(index=False, floatfmt=".4g")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.skipping", description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for the cases' names")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default="results/skipping.csv")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    stored_keys = load_results(options.results).index
    for name, case in make_cases().items():
        methods = SPEED_METHODS if name == SPEED_CASE else ("Plain", "skip_learned")
        for seed, method in product(options.seeds, methods):
            if re.search(options.cases, name) and (name, method, seed) not in stored_keys:
                store_result(options.results, (name, method, seed), measure_run(case, method, seed))
    print(format_summary(load_results(options.results)))


if __name__ == "__main__":
    main()
