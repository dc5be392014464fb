"""The distance computations that Zhang and Srihari's accuracies on MNIST take, beside faiss's.

FASTBDR_DATA=... OMP_NUM_THREADS=1 python -m benchmarks.knn.computations
"""

from collections.abc import Iterator

import faiss
import numpy as np
from tabulate import tabulate

from benchmarks.knn.datasets import PREDICT_K, Dataset
from benchmarks.knn.implementations import EF_SEARCH_VALUES, EFFORTS, NPROBE_VALUES
from benchmarks.quality.datasets import load_mnist
from fastbdr import ClusterTreeClassifier
from fastbdr.experiments.digit_features import compute_deskewed_pixels, compute_gradient_histograms

PUBLISHED = {0.9725: 1115, 0.9770: 1919, 0.9786: 2329, 0.9800: 3840}
LIST_COUNT, COMPONENT_COUNT = 256, 64

Sweep = Iterator[tuple[float, float]]  # accuracy and distances per query, in order of cost


def sweep_cluster_tree(data: Dataset) -> Sweep:
    tree = ClusterTreeClassifier(PREDICT_K).fit(data.x, data.y)
    for effort in EFFORTS:
        accuracy = data.compute_accuracy(tree.set_params(effort=effort).predict(data.queries))
        yield accuracy, tree.distance_computations(data.queries).mean()


def sweep_faiss(
    data: Dataset, factory_string: str, options: list[str], stats, centroid_count: int
) -> Sweep:
    index = faiss.index_factory(data.x.shape[1], f"PCA{COMPONENT_COUNT},{factory_string}")
    index.train(data.x)
    index.add(data.x)
    for option in options:
        faiss.ParameterSpace().set_index_parameters(index, option)
        stats.reset()
        indices = index.search(data.queries, PREDICT_K)[1]
        yield (
            data.compute_accuracy(data.compute_majority_vote(indices)),
            centroid_count + stats.ndis / len(indices),
        )


def sweep_faiss_ivf(data: Dataset) -> Sweep:
    options = [f"nprobe={probe_count}" for probe_count in NPROBE_VALUES]
    return sweep_faiss(
        data, f"IVF{LIST_COUNT},Flat", options, faiss.cvar.indexIVF_stats, LIST_COUNT
    )


def sweep_faiss_hnsw(data: Dataset) -> Sweep:
    options = [f"efSearch={ef_search}" for ef_search in EF_SEARCH_VALUES]
    return sweep_faiss(data, "HNSW16", options, faiss.cvar.hnsw_stats, 0)


def format_min_costs(sweep: Sweep) -> list[str]:
    """Return the cost of the first setting that reaches each published accuracy."""
    cells = []
    for accuracy, count in sweep:
        reached_count = sum(accuracy >= target for target in PUBLISHED)
        cells += [f"{count:.0f} ({accuracy:.2%})"] * (reached_count - len(cells))
        if len(cells) == len(PUBLISHED):
            break
    return cells


def main() -> None:
    mnist = load_mnist()
    sweeps = {
        "cluster tree": sweep_cluster_tree,
        "faiss IVF": sweep_faiss_ivf,
        "faiss HNSW": sweep_faiss_hnsw,
    }
    rows = [["", "as published", *map(str, PUBLISHED.values())]]
    for extract in (compute_gradient_histograms, compute_deskewed_pixels):
        x, queries = extract(mnist.x).numpy(), extract(mnist.test_x).numpy()
        data = Dataset(x, mnist.y.numpy(), queries, mnist.test_y.numpy(), np.empty(0))
        for name, sweep in sweeps.items():
            rows.append([extract.__name__, name, *format_min_costs(sweep(data))])
    headers = ["features", "search", *(f"{accuracy:.2%}" for accuracy in PUBLISHED)]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
