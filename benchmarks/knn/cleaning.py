"""BDRClassifier beside the plain estimator and cleanlab's CleanLearning.

FASTBDR_DATA=... OMP_NUM_THREADS=1 python -m benchmarks.knn.cleaning
"""

import argparse
import time
from itertools import product

import numpy as np
import torch
from cleanlab.classification import CleanLearning
from sklearn.base import clone
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from tabulate import tabulate

from benchmarks.knn.datasets import load_arrays
from benchmarks.quality.datasets import Dataset
from benchmarks.quality.noise import flip_uniformly
from fastbdr import BDRClassifier, ClusterTreeClassifier

ESTIMATORS = {
    "decision-tree": DecisionTreeClassifier(random_state=0),
    "cluster-tree": ClusterTreeClassifier(3),
    "k-neighbors": KNeighborsClassifier(3),
}


def measure_model(model, x, y, queries, query_labels) -> str:
    """Return the test accuracy and the CPU time of `fit`."""
    start = time.process_time()
    model.fit(x, y)
    seconds = time.process_time() - start
    return f"{np.mean(model.predict(queries) == query_labels):.2%}, {seconds:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=["letters", "mnist"])
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    rows = []
    for name, estimator_name in product(options.datasets, options.estimators):
        x, y, *test = arrays = load_arrays(name)
        data = Dataset(*map(torch.from_numpy, arrays))
        noisy_y = flip_uniformly(0.2, data, torch.Generator().manual_seed(options.seed)).numpy()
        estimator = ESTIMATORS[estimator_name]
        # n_jobs=1, because process_time excludes worker processes.
        baseline = CleanLearning(clone(estimator), seed=0, find_label_issues_kwargs={"n_jobs": 1})
        runs = [
            (m, labels)
            for labels in (y, noisy_y)
            for m in (clone(estimator), BDRClassifier(estimator))
        ]
        cells = [
            measure_model(model, x, labels, *test) for model, labels in [*runs, (baseline, noisy_y)]
        ]
        rows.append([name, estimator_name, *cells])
    headers = ["data", "estimator", "clean: plain", "BDR", "noisy: plain", "BDR", "CleanLearning"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
