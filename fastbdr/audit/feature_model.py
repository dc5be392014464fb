"""Predicts each label from features alone: a neighbor vote, stacked with a linear probe.

Both models are leave-one-out in closed form, so there are no folds and no iterations.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from fastbdr.audit.labels import ClassIndices
from fastbdr.audit.predictions import Chunk, collect_stats, run_kernel, split_rows
from fastbdr.estimators.neighbor_vote import NeighborGraph, NeighborVote, compute_neighbor_stats
from fastbdr.estimators.votes import compute_vote_logits
from fastbdr.ops.row_stats import RowStats

_MAX_PROBE_WIDTH = 5000  # features + classes, to which the probe's time per element is proportional
_RIDGE_PENALTY = 0.1  # relative to the mean eigenvalue of the scatter matrix
_CHUNK_SIZE = 1 << 21  # elements
_STACKING_SAMPLE_COUNT = 2000
_STACKING_PENALTY = 1e-4  # bounds the weights if the classes are separable
_MIN_VOTE_WEIGHT = 0.1  # so that a model without information still ranks by the vote


class LinearProbe:
    """Ridge regression on one-hot labels, with leave-one-out predictions by the PRESS formula."""

    def __init__(self, features: NDArray[Any], labels: ClassIndices, class_count: int) -> None:
        sample_count, feature_count = features.shape
        self._features, self._labels = features, torch.from_numpy(labels)
        self._mean = features.mean(0, dtype=np.float64)
        # In this unit, squares neither overflow nor underflow float32.
        self._unit = float(np.max(features.max(0) - features.min(0))) or 1.0
        scatter = torch.zeros(feature_count, feature_count, dtype=torch.float64, device="cpu")
        class_sums = scatter.new_zeros(class_count, feature_count)
        for rows in split_rows(sample_count, _CHUNK_SIZE // feature_count):
            centered = self._center(rows)
            scatter += centered.T @ centered
            class_sums.index_add_(0, self._labels[rows], centered.double())
        scatter.diagonal().add_(_RIDGE_PENALTY * float(scatter.diagonal().mean()) or 1.0)
        # With scatter = L Lᵀ, a row's leverage is the squared norm of its whitened form, x L⁻ᵀ.
        whitening = torch.linalg.inv(torch.linalg.cholesky(scatter)).T
        self._whitening, self._coefficients = whitening.float(), (class_sums @ whitening).T.float()
        self._intercepts = self._labels.bincount(minlength=class_count) / sample_count

    def predict_left_out(self, rows: slice | ClassIndices) -> Chunk:
        """Return the predictions [row_count, class_count] of fits that each omit their own row."""
        whitened = self._center(rows) @ self._whitening
        leverage = whitened.square().sum(1, keepdim=True).add_(1 / len(self._labels))
        leverage.clamp_(max=1 - 1e-4)
        fitted = (whitened @ self._coefficients).add_(self._intercepts)
        fitted.scatter_add_(1, self._labels[rows, None], -leverage)
        return np.asarray(fitted.div_(1 - leverage).numpy())

    def _center(self, rows: slice | ClassIndices) -> torch.Tensor:
        return torch.from_numpy(self._features[rows] - self._mean).div_(self._unit).float()


def compute_feature_stats(
    features: NDArray[Any], graph: NeighborGraph, labels: ClassIndices
) -> RowStats:
    """Return the row statistics of the stacked models, or of the vote if the probe is too wide."""
    class_count = int(labels.max()) + 1
    width = features.shape[1] + class_count
    if width > _MAX_PROBE_WIDTH:
        return compute_neighbor_stats(graph, labels)
    vote, probe = NeighborVote(graph, labels), LinearProbe(features, labels, class_count)

    def predict(rows: slice | ClassIndices) -> Chunk:
        """Return both models' logits, shape [2, row_count, class_count]."""
        votes = vote.count_votes(rows)[0].astype(np.float32).toarray()
        probe_logits = probe.predict_left_out(rows) * class_count**0.5  # to about the same scale
        return np.stack([compute_vote_logits(votes, class_count), probe_logits])

    sample = np.random.default_rng(0).permutation(len(labels))[:_STACKING_SAMPLE_COUNT]
    weights = _fit_stacking_weights(predict(sample), labels[sample])

    def compute_chunk_stats(rows: slice) -> RowStats:
        return run_kernel(np.einsum("m,mnc->nc", weights, predict(rows)), labels[rows])

    chunks = split_rows(len(labels), _CHUNK_SIZE // width)
    return collect_stats(compute_chunk_stats, chunks, len(labels))


def _fit_stacking_weights(logits: Chunk, labels: ClassIndices) -> NDArray[np.float32]:
    """Return the non-negative weights of the models' `logits` that minimize the log loss."""
    given = np.arange(len(labels)), labels

    def compute_loss_and_gradient(weights: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        log_probabilities = log_softmax(np.einsum("m,mnc->nc", weights, logits), axis=1)
        residuals = np.exp(log_probabilities)
        residuals[given] -= 1
        loss = _STACKING_PENALTY * weights @ weights - log_probabilities[given].mean()
        gradient = np.einsum("mnc,nc->m", logits, residuals) / len(labels)
        return loss, gradient + 2 * _STACKING_PENALTY * weights

    bounds = (_MIN_VOTE_WEIGHT, None), (0, None)
    result = minimize(compute_loss_and_gradient, [0.5, 0.5], jac=True, bounds=bounds, tol=1e-6)
    return np.asarray(result.x, np.float32)
