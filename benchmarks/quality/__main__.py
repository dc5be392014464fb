"""Run what the results file lacks, then print its summary."""

import argparse
import re
from pathlib import Path

from tqdm import tqdm

from benchmarks.quality.cases import CASES
from benchmarks.quality.methods import METHODS, get_methods, measure_run
from benchmarks.quality.results import RESULTS_PATH, load_results, store_result
from benchmarks.quality.summary import format_summary


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for 'GROUP: CASE'")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rerun", action="store_true", help="replace the stored rows")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--results", type=Path, default=RESULTS_PATH)
    options = parser.parse_args()

    stored_keys = () if options.rerun else load_results(options.results).index
    keys = [
        (name, method, seed)
        for seed in options.seeds
        for name, case in CASES.items()
        if re.search(options.cases, f"{case.group}: {name}")
        for method in get_methods(case)
        if method in options.methods and (name, method, seed) not in stored_keys
    ]
    for name, method, seed in tqdm(keys, unit="run", disable=None):
        metrics = measure_run(CASES[name], method, seed, options.device)
        store_result(options.results, (name, method, seed), metrics)
    print(format_summary(load_results(options.results)))


if __name__ == "__main__":
    main()
