"""The time and memory of `fit`, on the four data sets and on up to a million shifted digits.

FASTBDR_DATA=... OMP_NUM_THREADS=1 python -m benchmarks.knn.building
"""

import argparse
import time
from itertools import product

import numpy as np
from tabulate import tabulate

from benchmarks.knn.datasets import DATASET_NAMES, load_arrays
from fastbdr import ClusterTreeClassifier


def make_shifted_digits(x, y, count: int):
    """Return `count` images: the originals, then copies shifted by one pixel, then by two."""
    shifts = sorted(product(range(-2, 3), repeat=2), key=np.linalg.norm)[: -(-count // len(x))]
    images = x.astype(np.uint8).reshape(-1, 28, 28)
    shifted = np.concatenate([np.roll(images, shift, (1, 2)) for shift in shifts])
    return shifted[:count].reshape(count, -1), np.resize(y, count)


def measure_index(name: str, x, y, queries, query_labels) -> dict[str, str]:
    start = time.perf_counter()
    tree = ClusterTreeClassifier().fit(x, y)
    fit_end = time.perf_counter()
    accuracy = tree.score(queries, query_labels)
    query_seconds = (time.perf_counter() - fit_end) / len(queries)
    return {
        "data": name,
        "size": f"{len(x):,} × {x.shape[1]:,}",
        "fit": f"{fit_end - start:.2f} s",
        "index / float32 data": f"{tree.index_bytes_ / (4 * x.size):.0%}",
        "predict": f"{query_seconds * 1e6:.1f} µs",
        "accuracy": f"{accuracy:.2%}",
        "exact": f"{tree.set_params(effort='exact').score(queries, query_labels):.2%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", choices=DATASET_NAMES, default=DATASET_NAMES)
    rows = [measure_index(name, *load_arrays(name)) for name in parser.parse_args().datasets]
    x, y, *test = load_arrays("mnist")
    for count in (100_000, 1_000_000):
        rows.append(measure_index("shifted digits", *make_shifted_digits(x, y, count), *test))
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
