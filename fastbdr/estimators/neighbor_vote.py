"""Out-of-sample statistics from the labels of each sample's nearest neighbors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, issparse
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from sklearn.utils import check_array, gen_batches

from fastbdr.estimators.cluster_tree import ClusterTreeClassifier
from fastbdr.estimators.index import Metric
from fastbdr.estimators.inputs import NATIVE_DTYPES, convert_tensor
from fastbdr.estimators.row_hashing import hash_rows
from fastbdr.estimators.training_data import Indices
from fastbdr.estimators.votes import compute_vote_stats, summarize_votes
from fastbdr.ops.row_stats import RowStats

_NEIGHBOR_COUNT = 16
_EFFORT = 0.15  # a vote of 16 is insensitive to a missed neighbor
_RANK_DECAY = 0.8  # the weight of a neighbor's vote, relative to the previous neighbor's
_VOTES_PER_STEP = 5.0  # the effective number of voters, 1 / (1 - _RANK_DECAY)
_MIN_LABEL_FRACTION = 1 / 32  # rarer labels among duplicates do not propagate, which bounds memory
_MAX_VOTE_ENTRIES = 1 << 22  # in one chunk of rows


class NeighborGraph(NamedTuple):
    """The nearest other rows of each row, nearest first.

    Attributes:
        distances: Shape [n_samples, k].
        indices: Shape [n_samples, k].
        first_duplicate: The lowest index of an equal row, which may be the row itself, of shape
            [n_samples]. Under the cosine metric, rows are compared after normalization.
    """

    distances: NDArray[np.float64]
    indices: Indices
    first_duplicate: Indices


def get_supported_metric(estimator: Any, X: Any) -> Any:
    """Return the metric of a k-NN whose neighbors the cluster tree can find, or else None."""
    if type(estimator) is ClusterTreeClassifier:
        return estimator.metric
    if type(estimator) is not KNeighborsClassifier or issparse(X) or estimator.metric_params:
        return None
    if estimator.metric == "minkowski" and estimator.p == 2:
        return "euclidean"
    return estimator.metric if estimator.metric in ("euclidean", "cosine") else None


def build_neighbor_graph(X: Any, metric: Metric = "euclidean") -> NeighborGraph:
    """Find up to 16 approximate nearest neighbors of each row of `X`, which has at least 2.

    Only distinct rows are indexed, so duplicates do not make the search quadratic. They are indexed
    in the order of their hashes, so the result does not depend on the order of `X`.
    """
    X = check_array(convert_tensor(X), dtype=NATIVE_DTYPES, ensure_min_samples=2, input_name="X")
    if metric == "cosine":
        X = normalize(X)
    _, first_rows, unique_ids = np.unique(hash_rows(X), return_index=True, return_inverse=True)
    distances, neighbor_ids = np.zeros((1, 0)), np.zeros((1, 0), np.intp)
    if unique_k := min(_NEIGHBOR_COUNT, len(first_rows) - 1):
        # An index built without the labels cannot bias a search toward the sample's own class.
        tree = ClusterTreeClassifier(unique_k, metric=metric, effort=_EFFORT)
        distances, neighbor_ids = tree.fit(X[first_rows], np.zeros_like(first_rows)).kneighbors()
    if len(first_rows) == len(X):
        distances, indices = distances[unique_ids], first_rows[neighbor_ids[unique_ids]]
    else:
        distances, indices = _expand_duplicates(distances, neighbor_ids, unique_ids)
    return NeighborGraph(distances, indices, first_rows[unique_ids])


def _expand_duplicates(
    distances: NDArray[np.float64], neighbor_ids: Indices, unique_ids: Indices
) -> tuple[NDArray[np.float64], Indices]:
    """Turn neighbors among the distinct rows into neighbors among all rows."""
    sample_count, k = len(unique_ids), min(_NEIGHBOR_COUNT, len(unique_ids) - 1)
    sizes = np.bincount(unique_ids)
    starts, members = sizes.cumsum() - sizes, unique_ids.argsort(kind="stable")
    member_ranks = np.empty_like(members)
    member_ranks[members] = np.arange(sample_count) - starts[unique_ids[members]]

    # A row's own duplicates fill its first slots, then each neighbor's duplicates until k are full.
    source_ids = np.c_[np.arange(len(sizes)), neighbor_ids]
    ends = np.minimum(sizes[source_ids].cumsum(1) - 1, k)
    slot_counts = np.diff(ends, prepend=0)

    def repeat_by_slot(values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values.ravel().repeat(slot_counts.ravel()).reshape(-1, k)[unique_ids])

    slot_ids = repeat_by_slot(source_ids)
    offsets = np.arange(k) - repeat_by_slot(ends - slot_counts)
    offsets += (slot_ids == unique_ids[:, None]) & (offsets >= member_ranks[:, None])  # skip itself
    slot_distances = repeat_by_slot(np.c_[np.zeros(len(sizes)), distances])
    return slot_distances, members[starts[slot_ids] + offsets]


class NeighborVote:
    """The leave-one-out vote of each sample's neighbors, for class indices `labels`.

    The vote is two steps of label propagation: (P + P²) Y, for the random walk P on the symmetrized
    graph and one-hot labels Y. Duplicates are tied, so they form one node with their label
    distribution. A walk that returns to a sample counts only the labels of its duplicates.
    """

    def __init__(self, graph: NeighborGraph, labels: Indices) -> None:
        first_rows, nodes, sizes = np.unique(
            graph.first_duplicate, return_inverse=True, return_counts=True
        )
        self._labels, self._nodes, self.class_count = labels, nodes, int(labels.max()) + 1
        transitions = _build_transition_matrix(nodes[graph.indices[first_rows]], sizes)
        return_weights = transitions.diagonal() + transitions.multiply(transitions.T).sum(1)
        self._transitions, self._return_weights = transitions, return_weights
        self._own_weights = np.where(sizes > 1, return_weights, 0) / np.maximum(sizes - 1, 1)
        self._totals = 2 - np.where(sizes > 1, 0, return_weights)

        shape = len(sizes), self.class_count
        self._label_counts = csr_array((np.ones(len(labels)), (nodes, labels)), shape)
        fractions = self._label_counts.copy()
        fractions.data /= sizes.repeat(np.diff(fractions.indptr))
        fractions.data[fractions.data < _MIN_LABEL_FRACTION] = 0
        fractions.eliminate_zeros()
        self._fractions, self._propagated = fractions, fractions + transitions @ fractions

    def count_votes(self, rows: slice | Indices) -> tuple[Any, NDArray[np.float64]]:
        """Return the votes of `rows` as a CSR matrix [n_rows, n_classes], and each row's total."""
        nodes, labels = self._nodes[rows], self._labels[rows]
        own_labels = csr_array(
            (np.ones(len(nodes)), labels, np.arange(len(nodes) + 1)), (len(nodes), self.class_count)
        )
        votes = self._transitions[nodes] @ self._propagated
        votes -= diags_array(self._return_weights[nodes]) @ self._fractions[nodes]
        votes += diags_array(self._own_weights[nodes]) @ (self._label_counts[nodes] - own_labels)
        return votes.maximum(0) * _VOTES_PER_STEP, self._totals[nodes] * _VOTES_PER_STEP


def compute_neighbor_stats(graph: NeighborGraph, labels: Indices) -> RowStats:
    """Return the statistics of the `NeighborVote`, in time independent of the class count."""
    vote = NeighborVote(graph, labels)

    def compute_chunk_stats(rows: slice) -> RowStats:
        votes, totals = vote.count_votes(rows)
        summary = summarize_votes(votes, labels[rows])
        return compute_vote_stats(summary, totals, labels[rows], vote.class_count)

    max_row_entries = max(2 * _NEIGHBOR_COUNT, vote.class_count)
    chunks = gen_batches(len(labels), _MAX_VOTE_ENTRIES // max_row_entries + 1)
    return RowStats(*map(torch.cat, zip(*map(compute_chunk_stats, chunks), strict=True)))


def _build_transition_matrix(neighbors: Indices, sizes: Indices) -> Any:
    """Return the row-stochastic CSR matrix of the undirected graph, whose nodes have `sizes`."""
    node_count, k = neighbors.shape
    weights = np.outer(sizes, _RANK_DECAY ** np.arange(k))
    row_offsets = np.arange(0, weights.size + 1, k)
    adjacency = csr_array((weights.ravel(), neighbors.ravel(), row_offsets), (node_count,) * 2)
    adjacency.sum_duplicates()
    adjacency = adjacency + adjacency.T
    adjacency.data /= adjacency.sum(1).repeat(np.diff(adjacency.indptr))
    return adjacency
