"""The cluster tree beside faiss, ScaNN, hnswlib and scikit-learn, on one thread.

FASTBDR_DATA=... python -m benchmarks.knn.peers --scann-python build/scann/bin/python
"""

import argparse
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

from benchmarks.knn import datasets, report
from benchmarks.knn.implementations import IMPLEMENTATIONS

STAGES = ("prune", "time", "report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument(
        "--datasets", nargs="+", choices=datasets.DATASET_NAMES, default=datasets.DATASET_NAMES
    )
    parser.add_argument("--libraries", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    parser.add_argument("--results", type=Path, default=Path("results/knn"))
    parser.add_argument("--scann-python", help="a Python with scann, which is built up to 3.13")
    options = parser.parse_args()
    sweeps = [stage for stage in options.stages if stage != "report"]
    if sweeps and "ScaNN" in options.libraries and not options.scann_python:
        parser.error("ScaNN needs --scann-python")

    for name in options.datasets:
        datasets.load_dataset(name, options.results)
    # Each library bundles its own OpenMP runtime, so each runs in its own process.
    for stage, name, library in product(sweeps, options.datasets, options.libraries):
        job = stage, library, name
        print(*job, file=sys.stderr)
        python = options.scann_python if library == "ScaNN" else sys.executable
        command = [python, "-m", "benchmarks.knn.sweep", *job, options.results]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    if "report" in options.stages:
        print(report.format_speedups(options.datasets, options.libraries, options.results))
        figure = report.plot_pareto_fronts(options.datasets, options.libraries, options.results)
        figure.savefig(options.results / "knn.png", dpi=80)


if __name__ == "__main__":
    main()
