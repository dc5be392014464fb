"""Near-duplicates and outliers, from the k-nearest-neighbour graph of a feature matrix."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array

from fastbdr.audit.labels import ClassIndices
from fastbdr.estimators.neighbor_vote import NeighborGraph

_SCALING_SAMPLE_COUNT = 2000
_SCALING_NEIGHBOR_COUNT = 5
_MIN_SCALING_GAIN = 1.05  # in label agreement, for standardisation to replace the given scale
_MAX_DUPLICATE_RADIUS = 0.2  # relative to the median distance to the k-th neighbour
_FALSE_DUPLICATE_RATE = 1e-4


def prepare_features(features: Any, labels: ClassIndices) -> NDArray[Any]:
    """Validate `features`, and standardise the columns if neighbours then agree clearly more.

    The columns of a table have unrelated units, while the scales of an embedding or of pixels carry
    information. The label agreement of nearest neighbours in a subsample tells them apart.
    """
    if isinstance(features, torch.Tensor):
        features = (features.float() if features.itemsize == 2 else features).numpy(force=True)
    try:
        matrix = check_array(
            features, dtype=(np.float32, np.float64, np.uint8), allow_nd=True, input_name="features"
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            "features must be a dense matrix of finite numbers with shape [sample_count, "
            f"feature_count]: {str(error).splitlines()[0]}"
        ) from error
    if len(matrix) != len(labels):
        raise ValueError(
            f"features must have {len(labels):,} rows like labels, got {len(matrix):,}"
        )
    matrix = matrix.reshape(len(matrix), -1)
    rows = np.random.default_rng(0).permutation(len(matrix))[:_SCALING_SAMPLE_COUNT]
    if len(rows) > _SCALING_NEIGHBOR_COUNT:
        subsample = matrix[rows].astype(np.float64)
        given, standardized = (
            _compute_label_agreement(values, labels[rows])
            for values in (subsample, StandardScaler().fit_transform(subsample))
        )
        if standardized > _MIN_SCALING_GAIN * given:
            matrix = StandardScaler().fit_transform(matrix)
    return np.asarray(matrix)


def _compute_label_agreement(features: NDArray[Any], labels: ClassIndices) -> float:
    search = NearestNeighbors(n_neighbors=_SCALING_NEIGHBOR_COUNT, algorithm="brute").fit(features)
    return float(np.mean(labels[search.kneighbors(return_distance=False)] == labels[:, None]))


def find_duplicates(graph: NeighborGraph) -> NDArray[np.int64]:
    """Return the lowest index of each sample's group of near-duplicates, or −1 if that is itself.

    A group is a connected component of the pairs that are within the duplicate radius.
    """
    samples = np.arange(len(graph.indices))
    rows, ranks = np.nonzero(graph.distances <= _estimate_duplicate_radius(graph.distances))
    edges = np.r_[rows, samples], np.r_[graph.indices[rows, ranks], graph.first_duplicate]
    adjacency = coo_array((np.ones(len(edges[0]), bool), edges), (len(samples), len(samples)))
    components = connected_components(adjacency, directed=False)[1]
    first_rows = np.unique(components, return_index=True)[1][components]
    return np.asarray(np.where(first_rows == samples, -1, first_rows))


def _estimate_duplicate_radius(distances: NDArray[Any]) -> float:
    """Return a distance within which independent samples rarely fall.

    In intrinsic dimension d, a ball with t times the radius of the k-th neighbour holds k * t**d
    samples on average. The growth of the distance from rank k / 2 to rank k gives d.
    """
    k = distances.shape[1]
    distances = distances[distances[:, k // 2 - 1] > 0] if k > 1 else distances[:0]
    if len(distances) == 0:
        return 0.0
    inner, outer = distances[:, k // 2 - 1], distances[:, -1]
    inverse_dimension = np.median(np.log(outer / inner)) / np.log(k / (k // 2))
    factor = min(_MAX_DUPLICATE_RADIUS, (_FALSE_DUPLICATE_RATE / k) ** inverse_dimension)
    return float(factor * np.median(outer))


def compute_outlier_scores(graph: NeighborGraph) -> NDArray[np.float32]:
    """Return each sample's mean neighbour distance, divided by the median of the non-zero means."""
    means = graph.distances.mean(1)
    scale = np.median(means[means > 0]) if means.any() else 1
    return np.asarray(means / scale, np.float32)
