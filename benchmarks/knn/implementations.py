"""Each library's indexes, and their parameter sweeps.

A sweep lists the settings of one index in order of cost. Indexes are cached in `directory`.
A baseline's time covers its search, and excludes the vote.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.knn.datasets import PREDICT_K, Dataset

NPROBE_VALUES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128)
EF_SEARCH_VALUES = (3, 4, 6, 8, 10, 13, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192)
RERANK_FACTORS = (10, 5, 3, 2)  # times k
EFFORTS = (0.0001, 0.001, 0.003, 0.01, 0.02, *np.geomspace(0.035, 1, 36).round(3).tolist(), 1.2, 2)


@dataclass(frozen=True)
class Searcher:
    batch: Callable[[Any], Any]  # takes a matrix of queries
    single: Callable[[Any], Any]  # takes one query
    get_indices: Callable[[Any], Any] | None  # from a result; None if the result is labels
    takes_vector_query: bool = False  # whether one query is a vector, not a matrix of one row


@dataclass(frozen=True)
class Setting:
    name: str
    prepare: Callable[[], Searcher]
    exact: bool = False


ParameterSweeps = Iterator[list[Setting]]


def get_first_as_int64(result: Any) -> Any:
    return np.asarray(result[0]).astype(np.int64)


def get_second(result: Any) -> Any:
    return result[1]


def search_projected(search: Callable[[Any], Any], components: Any, queries: Any) -> Any:
    return search(queries @ components)


def get_pca_widths(dimensions: int) -> list[int]:
    """Return the output dimensions to try; `dimensions` itself means no PCA."""
    if dimensions > 1024:
        return [128, 64, 32, 256]
    if dimensions > 128:
        return [48, 32, 64, 128]
    return [dimensions] + [width for width in (16, 32, 64) if width < dimensions]


def get_list_counts(sample_count: int) -> tuple[int, ...]:
    return (128, 64, 256) if sample_count < 20_000 else (256, 128, 512, 1024)


def sweep_fastbdr(data: Dataset, k: int, directory: Path) -> ParameterSweeps:
    from fastbdr import ClusterTreeClassifier

    tree = ClusterTreeClassifier(k).fit(data.x, data.y)
    search, get_indices = (tree.predict, None) if k == PREDICT_K else (tree.kneighbors, get_second)

    def prepare(effort: Any) -> Searcher:
        tree.set_params(effort=effort)
        return Searcher(search, search, get_indices)

    for effort in (*EFFORTS, "exact"):
        yield [Setting(f"effort={effort}", partial(prepare, effort), exact=effort == "exact")]


def sweep_faiss(data: Dataset, k: int, directory: Path) -> ParameterSweeps:
    import faiss

    sample_count, dimensions = data.x.shape

    @cache
    def fit_pca(width: int) -> tuple[Any, Any]:
        transform = faiss.PCAMatrix(dimensions, width)
        transform.train(data.x)
        return transform, transform.apply(data.x)

    @cache
    def load_index(width: int, factory_string: str) -> Any:
        path = directory / f"{width},{factory_string}.faiss"
        if not path.exists():
            transform, x = fit_pca(width) if width < dimensions else (None, data.x)
            index = faiss.index_factory(width, factory_string)
            index.train(x)
            index.add(x)
            if transform:
                index = faiss.IndexPreTransform(transform, index)
            faiss.write_index(index, str(path))
        return faiss.read_index(str(path))

    def prepare(
        width: int, factory_string: str, options: str, refiner: str, factor: int
    ) -> Searcher:
        index = load_index(width, factory_string)
        faiss.ParameterSpace().set_index_parameters(index, options)
        if refiner:
            index = faiss.IndexRefine(index, load_index(dimensions, refiner))
            index.k_factor = factor
        search = partial(index.search, k=k)
        return Searcher(search, search, get_second)

    factory_strings = []
    for width in get_pca_widths(dimensions):
        codes = [f"PQ{width}x4fs", f"PQ{width // 2}x4fs", "SQ8"] + ["Flat"] * (width <= 32)
        factory_strings += [
            (width, f"IVF{n},{code}") for n, code in product(get_list_counts(sample_count), codes)
        ]
    factory_strings += [
        (width, "HNSW16") for width in sorted({*get_pca_widths(dimensions), dimensions})
    ]
    for width, factory_string in factory_strings:
        search_options = [f"nprobe={n}" for n in NPROBE_VALUES]
        if "HNSW" in factory_string:
            search_options = [f"efSearch={ef_search}" for ef_search in EF_SEARCH_VALUES]
        for refiner, factor in [("", 1), *product(("Flat", "SQ8"), RERANK_FACTORS)]:
            name = f"PCA{width}," * (width < dimensions) + factory_string
            name += f",Refine({refiner})×{factor}" * bool(refiner)
            yield [
                Setting(
                    f"{name} {option}",
                    partial(prepare, width, factory_string, option, refiner, factor),
                )
                for option in search_options
            ]
    yield [Setting("Flat", partial(prepare, dimensions, "Flat", "", "", 1), exact=True)]


def sweep_scann(data: Dataset, k: int, directory: Path) -> ParameterSweeps:
    from scann import scann_ops_pybind as scann
    from sklearn.utils.extmath import randomized_svd

    sample_count, dimensions = data.x.shape

    # ScaNN 1.4's own PCA failed to build with this distance, so NumPy projects for it.
    @cache
    def fit_components(width: int) -> Any:
        rows = data.x[:: max(sample_count // 5000, 1)]
        return randomized_svd(rows - rows.mean(0), width, random_state=0)[2].T.copy()

    @cache
    def load_index(width: int, leaf_count: int) -> Any:
        path = directory / f"{width},{leaf_count}.scann"
        if not path.exists():
            x = data.x @ fit_components(width) if width < dimensions else data.x
            index = (
                scann.builder(x, k, "squared_l2")
                .tree(leaf_count, 1)
                .score_ah(2)
                .reorder(100)
                .build()
            )
            path.mkdir()
            index.serialize(str(path))
        return scann.load_searcher(str(path))

    def prepare(width: int, leaf_count: int, probe_count: int, factor: int) -> Searcher:
        index = load_index(width, leaf_count)
        options = {
            "final_num_neighbors": k,
            "pre_reorder_num_neighbors": k * factor,
            "leaves_to_search": probe_count,
        }
        calls = [partial(call, **options) for call in (index.search_batched, index.search)]
        if width < dimensions:
            calls = [partial(search_projected, call, fit_components(width)) for call in calls]
        return Searcher(*calls, get_first_as_int64, takes_vector_query=True)

    indexes = [(dimensions, get_list_counts(sample_count)[0])]
    indexes += [
        (64 if dimensions > 128 else dimensions, n) for n in get_list_counts(sample_count)[::2]
    ]
    for (width, leaf_count), factor in product(sorted(set(indexes)), (1, *RERANK_FACTORS)):
        yield [
            Setting(
                f"{width} dimensions, {probe_count} of {leaf_count} leaves, reorder×{factor}",
                partial(prepare, width, leaf_count, probe_count, factor),
            )
            for probe_count in NPROBE_VALUES
        ]


def sweep_hnswlib(data: Dataset, k: int, directory: Path) -> ParameterSweeps:
    import hnswlib

    @cache
    def load_index(link_count: int) -> Any:
        index, path = hnswlib.Index("l2", data.x.shape[1]), directory / f"{link_count}.hnswlib"
        if path.exists():
            index.load_index(str(path))
        else:
            index.init_index(len(data.x), M=link_count, ef_construction=100)
            index.add_items(data.x, num_threads=1)
            index.save_index(str(path))
        return index

    def prepare(link_count: int, ef_search: int) -> Searcher:
        load_index(link_count).set_ef(ef_search)
        search = partial(load_index(link_count).knn_query, k=k, num_threads=1)
        return Searcher(search, search, get_first_as_int64)

    for link_count in (8, 16):
        yield [
            Setting(f"M={link_count} ef={ef_search}", partial(prepare, link_count, ef_search))
            for ef_search in EF_SEARCH_VALUES
        ]


def sweep_sklearn(data: Dataset, k: int, directory: Path) -> ParameterSweeps:
    from sklearn.neighbors import NearestNeighbors

    def prepare(algorithm: str) -> Searcher:
        search = NearestNeighbors(n_neighbors=k, algorithm=algorithm).fit(data.x).kneighbors
        return Searcher(search, search, get_second)

    # Its trees are slower than brute force above a few dozen dimensions.
    for algorithm in ["brute"] + ["kd_tree", "ball_tree"] * (data.x.shape[1] <= 32):
        yield [Setting(algorithm, partial(prepare, algorithm), exact=True)]


IMPLEMENTATIONS = {
    "fastbdr": sweep_fastbdr,
    "faiss": sweep_faiss,
    "ScaNN": sweep_scann,
    "hnswlib": sweep_hnswlib,
    "scikit-learn": sweep_sklearn,
}
