"""Fits the PCA projection that maps samples to the points that the index stores."""

import os
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import euclidean_distances
from sklearn.utils.extmath import randomized_svd, row_norms
from threadpoolctl import ThreadpoolController

from fastbdr._native import knn_component_multiple

_MAX_ABS_VALUE = 1e30
_MAX_TRAINING_ROWS = 4096
_MAX_COMPONENTS = 256
_QUERY_COUNT = 256  # the first training rows serve as queries
# The fraction of the squared nearest-neighbor distance that the components must retain. From
# _WIDE_COMPONENT_COUNT on, more components cost more than the candidates that they would prune.
_MIN_RETAINED_FRACTION = 0.58
_WIDE_COMPONENT_COUNT, _WIDE_MIN_RETAINED_FRACTION = 128, 0.45
_OUTLIER_FACTOR = 4  # times the third quartile of the distances from the median
_NEIGHBORHOOD_SIZE = 32  # the size of a small cluster
_INT16_RESOLUTION = 3e-3  # the smallest distance, relative to a row's norm, that int16 resolves
_MAX_RERANK_FRACTION = 0.05  # refining more of the samples costs more than the projection saves

# BLAS rounds differently at each thread count, so the components are computed on one thread. That
# limit is process-wide, so concurrent fits set and restore it under a lock.
_BLAS = ThreadpoolController().select(user_api="blas")
_BLAS_LOCK = threading.Lock()
os.register_at_fork(
    before=_BLAS_LOCK.acquire, after_in_parent=_BLAS_LOCK.release, after_in_child=_BLAS_LOCK.release
)


class Projection(NamedTuple):
    mean: NDArray[np.float64]
    scale: float  # maps the centered values to [-1, 1]
    components: NDArray[np.float32]  # [n_components, n_features]; empty for no reduction


def fit_projection(samples: NDArray[Any], *, normalize: bool) -> Projection:
    """Fit on a subsample of the rows, which `normalize` first scales to unit norm."""
    low, high = samples.min(0).astype(np.float64), samples.max(0).astype(np.float64)
    if (abs_max := max(-low.min(), high.max())) > _MAX_ABS_VALUE:
        raise ValueError(f"X must be within ±{_MAX_ABS_VALUE:g}, got a magnitude of {abs_max:g}")

    row_count = min(len(samples), _MAX_TRAINING_ROWS)
    indices = np.random.default_rng(0).choice(len(samples), row_count, replace=False)
    rows = samples[indices].astype(np.float64)
    if normalize:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-160)
        low, high = np.full_like(low, -1), np.ones_like(high)
    mean, centered = _center_rows(rows)
    scale = float(np.float32(1 / np.max([high - mean, mean - low], initial=1 / _MAX_ABS_VALUE)))
    with _BLAS_LOCK, _BLAS.limit(limits=1):
        components = _select_components(centered)
    return Projection(mean, scale, components)


def _center_rows(rows: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Return a winsorized mean, and the centered rows scaled to about unit norm.

    Quantization error grows with the distance from the mean, so outliers must not shift it.
    """
    median = np.median(rows[:_QUERY_COUNT], axis=0)
    rows -= median
    norms = row_norms(rows)
    clip_norm = _OUTLIER_FACTOR * np.quantile(norms[norms > 0], 0.75) if norms.any() else 1
    rows /= np.maximum(norms, clip_norm)[:, None]
    offset = rows.mean(0)
    rows -= offset
    mean = median + clip_norm * offset
    float32_mean = mean.astype(np.float32).astype(np.float64)  # is faster to subtract
    is_float32_accurate = np.linalg.norm(float32_mean - mean) < clip_norm / 100
    return float32_mean if is_float32_accurate else mean, rows.astype(np.float32)


def _select_components(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the fewest principal components that retain the distances between nearest neighbors.

    Explained variance is the wrong criterion: one direction can hold nearly all of it without
    determining which sample is the nearest.
    """
    max_count = min(_MAX_COMPONENTS, rows.shape[1] * 3 // 4, len(rows) // 8)
    no_components = np.empty((0, rows.shape[1]), np.float32)
    if max_count < knn_component_multiple:
        return no_components

    distances = _compute_query_distances(rows)
    nearest = distances.argmin(1)
    differences = rows[:_QUERY_COUNT] - rows[nearest]
    norms = np.linalg.norm(differences, axis=1)
    neighborhood_radii = np.partition(distances, _NEIGHBORHOOD_SIZE)[:, _NEIGHBORHOOD_SIZE]
    is_unresolved = neighborhood_radii < _INT16_RESOLUTION * row_norms(rows[:_QUERY_COUNT])
    if not norms.any() or np.mean(is_unresolved & (norms > 0)) > 0.25:
        return no_components

    components = randomized_svd(rows, max_count, n_iter=2, random_state=0)[2]
    directions = differences[norms > 0] / norms[norms > 0, None]
    retained_fractions = np.square(directions @ components.T).mean(0).cumsum()
    for count in range(knn_component_multiple, max_count + 1, knn_component_multiple):
        is_wide = count >= _WIDE_COMPONENT_COUNT
        min_fraction = _WIDE_MIN_RETAINED_FRACTION if is_wide else _MIN_RETAINED_FRACTION
        if retained_fractions[count - 1] >= min_fraction:
            selected = np.ascontiguousarray(components[:count], np.float32)
            rerank_fraction = _estimate_rerank_fraction(rows @ selected.T, nearest)
            return selected if rerank_fraction <= _MAX_RERANK_FRACTION else no_components
    return no_components


def _compute_query_distances(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the distances from the first `_QUERY_COUNT` rows to all other rows."""
    distances: NDArray[np.float32] = euclidean_distances(rows[:_QUERY_COUNT], rows)
    np.fill_diagonal(distances, np.inf)
    return distances


def _estimate_rerank_fraction(points: NDArray[np.float32], nearest: NDArray[np.intp]) -> float:
    """Return the fraction of `points` to refine so that 99% of the queries find `nearest`."""
    distances = _compute_query_distances(points)
    ratios = distances / np.maximum(distances.min(1, keepdims=True), 1e-6)
    rerank_ratio = np.quantile(ratios[np.arange(len(nearest)), nearest], 0.99)
    return float(np.mean(ratios < rerank_ratio))
