"""`fit` and `predict` at the defaults beside KNeighborsClassifier, by input shape and format.

OMP_NUM_THREADS=1 python -m benchmarks.knn.shapes
"""

import time

import numpy as np
import pandas as pd
import torch
from sklearn.neighbors import KNeighborsClassifier
from tabulate import tabulate

from fastbdr import ClusterTreeClassifier

SAMPLE_COUNT = 10_000
CONVERTERS = {
    "float64": lambda x: x.astype(np.float64),
    "int64": lambda x: (x * 8).astype(np.int64),
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
    "column-major": np.asfortranarray,
    "tensor": torch.from_numpy,
    "DataFrame": lambda x: pd.DataFrame(x).add_prefix("feature"),
}


def make_blobs(count: int, dimensions: int, rank: int = 16):
    """Return ten overlapping classes of low rank, plus noise."""
    rng, rank = np.random.default_rng(0), min(rank, dimensions)
    y = rng.integers(10, size=count)
    latent = rng.normal(size=(10, rank))[y] + rng.normal(size=(count, rank))
    x = latent.astype(np.float32) @ rng.standard_normal((rank, dimensions), np.float32)
    return x + rng.standard_normal(x.shape, np.float32) / 4, y


def time_call(call, *arguments) -> float:
    """Return the minimum seconds per call, over the calls that start within 0.1 s."""
    durations, first_start = [], time.perf_counter()
    while (start := time.perf_counter()) < first_start + 0.1:
        call(*arguments)
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_input(name: str, x, y) -> dict[str, str]:
    """Fit the first SAMPLE_COUNT rows, and use the rest as queries."""
    train, one, batch = x[:SAMPLE_COUNT], x[SAMPLE_COUNT : SAMPLE_COUNT + 1], x[SAMPLE_COUNT:]
    tree, baseline = (
        {
            "fit": time_call(model.fit, train, y[:SAMPLE_COUNT]),
            "one query": time_call(model.predict, one),
            "batch, per query": time_call(model.predict, batch) / len(batch),
        }
        for model in (ClusterTreeClassifier(3), KNeighborsClassifier(3))
    )
    row = {"input": name, "fit": f"{tree['fit'] * 1e3:.0f} / {baseline['fit'] * 1e3:.0f} ms"}
    for key in ("one query", "batch, per query"):
        row[key] = f"{tree[key] * 1e6:.1f} µs, {baseline[key] / tree[key]:.1f}×"
    return row


def generate_inputs():
    for dimensions in (2, 3, 8, 33, 100, 500, 4096):
        yield f"{dimensions:,} dimensions", *make_blobs(SAMPLE_COUNT + 1000, dimensions)
    for dimensions in (100, 1000):
        x, y = make_blobs(SAMPLE_COUNT + 1000, dimensions)
        noise = np.random.default_rng(0).standard_normal(x.shape, np.float32)
        yield f"{dimensions:,} dimensions of pure noise", noise, y
    yield "4 dimensions, a million queries", *make_blobs(SAMPLE_COUNT + 1_000_000, 4)
    x, y = make_blobs(SAMPLE_COUNT + 1000, 33)
    for name, convert in CONVERTERS.items():
        yield f"33 dimensions, {name}", convert(x), y


def main() -> None:
    KNeighborsClassifier(1).fit([[0]], [0]).predict([[0]])  # the first call creates thread pools
    print(tabulate([measure_input(*case) for case in generate_inputs()], "keys", "github"))


if __name__ == "__main__":
    main()
