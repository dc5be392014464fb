"""The data sets as float32 arrays, cached so that a baseline's process needs no torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DATASET_NAMES = ("mnist", "fashion", "letters", "asl", "cifar")
PREDICT_K = 3
KNEIGHBORS_K = 10
RECALL_QUERY_COUNT = 2000


@dataclass(frozen=True)
class Dataset:
    x: NDArray[np.float32]
    y: NDArray[np.int64]
    queries: NDArray[np.float32]
    query_labels: NDArray[np.int64]
    neighbors: NDArray[np.int64]  # of each query, by brute force

    def compute_accuracy(self, predicted: NDArray[np.int64]) -> float:
        return float(np.mean(predicted == self.query_labels[: len(predicted)]))

    def compute_majority_vote(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the most frequent label of the first neighbors; ties go to the lowest."""
        one_hot = self.y[indices[:, :PREDICT_K], None] == np.arange(self.y.max() + 1)
        return (one_hot & (indices[:, :PREDICT_K, None] >= 0)).sum(1).argmax(1)

    @cached_property
    def brute_force_accuracy(self) -> float:
        return self.compute_accuracy(self.compute_majority_vote(self.neighbors))

    def compute_recall(self, indices: NDArray[np.int64]) -> float:
        """Return the fraction of `indices` within the k-th true distance, so that ties count."""
        rows, columns = np.nonzero(
            (indices[:, :, None] != self.neighbors[: len(indices), None]).all(2)
        )
        others, kth_neighbors = indices[rows, columns], self.neighbors[rows, -1]
        distance, kth_distance = (
            np.linalg.norm(self.x[i] - self.queries[rows], axis=1) for i in (others, kth_neighbors)
        )
        return (
            1 - float(np.sum((distance > kth_distance * (1 + 1e-6)) | (others < 0))) / indices.size
        )


def sort_neighbors(neighbors: NDArray[np.int64], x: NDArray, queries: NDArray) -> NDArray[np.int64]:
    """Sort by distance and then by index, since libraries break ties differently."""
    distances = [np.square(x[column].astype(float) - queries).sum(1) for column in neighbors.T]
    return np.take_along_axis(neighbors, np.lexsort((neighbors, np.transpose(distances))), 1)


def load_arrays(name: str) -> tuple[NDArray[np.generic], ...]:
    """Return x, y, the queries and their labels."""
    from torchvision.datasets import MNIST, FashionMNIST

    from benchmarks.quality import datasets

    if name in ("mnist", "fashion"):
        source = MNIST if name == "mnist" else FashionMNIST
        parts = [source(datasets.get_data_directory(), train=train) for train in (True, False)]
        tensors = [t for part in parts for t in (part.data.flatten(1).float(), part.targets)]
    else:
        loaders = {
            "letters": datasets.load_letters,
            "asl": datasets.load_asl,
            "cifar": datasets.load_cifar_features,
        }
        tensors = vars(loaders[name]()).values()
    return tuple(tensor.numpy() for tensor in tensors)


def load_dataset(name: str, results_directory: Path) -> Dataset:
    """Return a data set with its true neighbors, cached under `results_directory`."""
    path = results_directory / name / "data.npz"
    if not path.exists():
        from sklearn.neighbors import NearestNeighbors

        x, y, queries, query_labels = load_arrays(name)
        brute_force = NearestNeighbors(n_neighbors=KNEIGHBORS_K, algorithm="brute").fit(x)
        neighbors = brute_force.kneighbors(queries, return_distance=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, x, y, queries, query_labels, sort_neighbors(neighbors, x, queries))
    with np.load(path) as arrays:
        return Dataset(*arrays.values())
