"""The sparse out-of-sample statistics against dense references."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csc_array
from scipy.spatial.distance import cdist
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB

from fastbdr.estimators.cross_validation import compute_cross_val_stats
from fastbdr.estimators.neighbor_vote import build_neighbor_graph, compute_neighbor_stats
from fastbdr.estimators.row_hashing import hash_rows
from fastbdr.ops.cross_entropy import compute_row_stats


def assert_stats_match_votes(stats, votes, labels):
    logits = np.log(votes + 0.5 / votes.shape[1])
    expected = compute_row_stats(torch.from_numpy(logits), torch.from_numpy(labels))
    np.testing.assert_allclose(stats[:4], expected[:4], atol=1e-4)
    rows = np.arange(len(labels))
    assert (stats.top_other_class != stats.given_label).all()
    np.testing.assert_allclose(
        logits[rows, stats.top_other_class], logits[rows, expected.top_other_class], atol=1e-4
    )


@pytest.mark.parametrize("class_count", [2, 5, 40])
def test_cross_val_stats_match_cross_val_predict(make_blobs, class_count):
    x, y, _, _ = make_blobs(800, 3, class_count)
    x = x.astype(np.float64)
    probabilities = cross_val_predict(GaussianNB(), x, y, cv=KFold(3), method="predict_proba")
    stats = compute_cross_val_stats(GaussianNB(), x, y, cv=KFold(3))
    assert_stats_match_votes(stats, probabilities, y)


@given(sample_count=st.integers(2, 80), unique_count=st.integers(1, 60), seed=st.integers(0, 99))
def test_neighbor_vote_with_duplicates_matches_brute_force(sample_count, unique_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(unique_count, 3))[rng.integers(unique_count, size=sample_count)]
    labels = np.r_[0, 3, rng.integers(4, size=sample_count - 2)]
    distances = cdist(x, x)
    graph = build_neighbor_graph(x)
    np.testing.assert_array_equal(graph.first_duplicate, distances.argmin(1))

    np.fill_diagonal(distances, np.inf)
    neighbors = distances.argsort(1, kind="stable")[:, : min(16, sample_count - 1)]
    np.testing.assert_array_equal(graph.indices, neighbors)
    np.testing.assert_allclose(graph.distances, np.take_along_axis(distances, neighbors, 1))
    adjacency = np.zeros_like(distances)
    for rank, neighbor_distances in enumerate(np.take_along_axis(distances, neighbors, 1).T):
        is_tied = distances == neighbor_distances[:, None]
        adjacency += 0.8**rank * is_tied / is_tied.sum(1, keepdims=True)
    transitions = (adjacency + adjacency.T) / (adjacency + adjacency.T).sum(1, keepdims=True)
    walks, one_hot = transitions + transitions @ transitions, np.eye(4)[labels]

    is_equal, is_copy = cdist(x, x) == 0, distances == 0
    fractions = is_equal @ one_hot / is_equal.sum(1, keepdims=True)
    copy_fractions = is_copy @ one_hot / np.maximum(is_copy.sum(1, keepdims=True), 1)
    votes = (walks * ~is_equal) @ np.where(fractions < 1 / 32, 0, fractions)
    votes += (walks * is_equal).sum(1, keepdims=True) * copy_fractions
    assert_stats_match_votes(compute_neighbor_stats(graph, labels), 5 * votes, labels)


def test_row_hashes_depend_only_on_values():
    x = np.array(list(np.ndindex(*[3] * 9)), np.float32) - 1
    expected = hash_rows(x)
    assert len(np.unique(expected)) == len(x)
    for converted in (x.astype(np.int8), -(0 - x), x.tolist(), csc_array(x), pd.DataFrame(x)):
        np.testing.assert_array_equal(hash_rows(converted), expected)


@pytest.mark.parametrize(
    "rows",
    [["a", "b", "a"], [{"a": 1}, {"a": 2}, {"a": 1}], pd.DataFrame({"a": list("aba"), "b": 1})],
    ids=["texts", "dicts", "DataFrame"],
)
def test_row_hashes_of_objects(rows):
    first, second, third = hash_rows(rows)
    assert first == third != second
