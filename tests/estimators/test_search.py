"""The native search against brute force. Also run per instruction set and under ASan."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from fastbdr import ClusterTreeClassifier
from fastbdr.estimators.calibration import create_parameters, select_held_out_ids


def search_brute_force(x, queries, k, metric="euclidean"):
    distances = cdist(queries, x, metric)
    expected = distances.argsort(1, kind="stable")[:, :k]
    return np.take_along_axis(distances, expected, 1), expected


def compute_vote_fractions(y, expected):
    return (y[expected][:, :, None] == np.unique(y)).mean(1)


def compute_recall(actual, expected):
    return (actual[:, :, None] == expected[:, None]).any(2).mean()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dimensions", [2, 16, 37, 64, 300])
def test_exact_effort_equals_brute_force(make_blobs, dimensions, metric):
    x, y, queries, _ = make_blobs(1500, dimensions, query_count=100)
    tree = ClusterTreeClassifier(5, metric=metric, effort="exact").fit(x, y)
    distances, expected = search_brute_force(x, queries, 5, metric)
    actual = tree.kneighbors(queries)
    np.testing.assert_array_equal(actual[1], expected)
    np.testing.assert_allclose(actual[0], distances, rtol=1e-9, atol=1e-14)
    np.testing.assert_array_equal(tree.predict_proba(queries), compute_vote_fractions(y, expected))
    np.testing.assert_array_equal(
        tree.predict(queries), compute_vote_fractions(y, expected).argmax(1)
    )


@given(
    sample_count=st.integers(1, 400),
    dimensions=st.integers(1, 70),
    class_count=st.integers(1, 30),
    k=st.integers(1, 40),
    value_count=st.sampled_from([1, 2, 5, 256]),
    dtype=st.sampled_from([np.uint8, np.float32, np.float64]),
    query_dtype=st.sampled_from([np.uint8, np.float32, np.float64]),
)
def test_distance_ties_go_to_lower_index(
    sample_count, dimensions, class_count, k, value_count, dtype, query_dtype
):
    rng = np.random.default_rng(sample_count)
    x = rng.integers(value_count, size=(sample_count, dimensions)).astype(dtype)
    queries = rng.integers(value_count, size=(9, dimensions)).astype(query_dtype)
    k, y = (
        min(k, sample_count),
        rng.integers(class_count, size=sample_count) % max(sample_count // 3, 1),
    )
    actual = ClusterTreeClassifier(k, effort="exact").fit(x, y).kneighbors(queries)
    np.testing.assert_array_equal(actual, search_brute_force(x, queries, k))


SCALINGS = {
    "tiny": lambda x: x * 1e-25,
    "huge": lambda x: x * 1e25,
    "timestamps": lambda x: x + 1.7e15,
    "large binary feature": lambda x: np.c_[np.arange(len(x)) % 2 * 1e9, x[:, 1:]],
    "large offset": lambda x: x + 1e7,
    "one large feature": lambda x: x * np.r_[1e5, np.ones(x.shape[1] - 1)],
    "constant features": lambda x: x * (np.arange(x.shape[1]) % 2),
    "one outlier": lambda x: np.r_[x[:1] * 1e9, x[1:]],
    "two distant clusters": lambda x: np.c_[np.arange(len(x)) % 2 * 1e5, x[:, 1:]],
    "distant queries": lambda x: np.r_[x[:-50], x[-50:] * 1e6],
}


@pytest.mark.parametrize("effort", [1, "exact"])
@pytest.mark.parametrize("dimensions", [12, 250])
@pytest.mark.parametrize("transform", SCALINGS.values(), ids=SCALINGS)
def test_recall_on_badly_scaled_data(make_blobs, transform, dimensions, effort):
    x, y, _, _ = make_blobs(1300, dimensions)
    x, queries = np.split(transform(x.astype(np.float64)), [1200])
    tree = ClusterTreeClassifier(effort=effort).fit(x, y[:1200])
    actual_recall = compute_recall(
        tree.kneighbors(queries)[1], search_brute_force(x, queries, 3)[1]
    )
    assert actual_recall >= (1 if effort == "exact" else 0.98)


@pytest.mark.parametrize("noise_rate", [0, 0.4])
@pytest.mark.parametrize(("dimensions", "class_count"), [(3, 2), (20, 26), (250, 5), (20, 600)])
def test_default_effort_agrees_with_brute_force(make_blobs, dimensions, class_count, noise_rate):
    x, y, queries, _ = make_blobs(3000, dimensions, class_count, query_count=1000)
    y = np.where(np.random.default_rng(0).random(len(y)) < noise_rate, np.roll(y, 1), y)
    tree = ClusterTreeClassifier().fit(x, y)
    _, expected = search_brute_force(x, queries, 3)
    distances, actual = tree.kneighbors(queries)
    assert compute_recall(actual, expected) > 0.99
    true_distances = np.linalg.norm(x[actual].astype(float) - queries[:, None], axis=2)
    np.testing.assert_allclose(distances, true_distances)
    predicted = tree.predict(queries)
    assert (
        np.mean(predicted == tree.classes_[compute_vote_fractions(y, expected).argmax(1)]) > 0.995
    )
    np.testing.assert_array_equal(predicted, tree.classes_[tree.predict_proba(queries).argmax(1)])


def test_index_with_coarse_clusters(make_blobs):
    x, y, queries, _ = make_blobs(120_000, 4, query_count=100)
    tree = ClusterTreeClassifier().fit(x, y)
    _, expected = search_brute_force(x, queries, 3)
    assert compute_recall(tree.kneighbors(queries)[1], expected) > 0.98
    assert tree.distance_computations(queries).mean() < len(x) / 20
    np.testing.assert_array_equal(tree.set_params(effort="exact").kneighbors(queries)[1], expected)


def test_effort_increases_distance_count_and_recall(make_blobs):
    x, y, queries, _ = make_blobs()
    tree, (_, expected) = ClusterTreeClassifier().fit(x, y), search_brute_force(x, queries, 3)
    counts, recalls = [], []
    for effort in (1e-9, 0.1, 4, 1e9):
        counts.append(tree.set_params(effort=effort).distance_computations(queries).mean())
        recalls.append(compute_recall(tree.kneighbors(queries)[1], expected))
    assert counts[0] < counts[1] < counts[2] < counts[3]
    assert recalls[0] < recalls[1] < recalls[2] <= recalls[3] == 1


def test_results_are_independent_of_batching(make_blobs):
    x, y, queries, _ = make_blobs(1500, 250, query_count=70)
    tree = ClusterTreeClassifier(effort=0.1).fit(x, y)
    for search in (tree.predict_proba, tree.distance_computations, lambda q: tree.kneighbors(q)[1]):
        np.testing.assert_array_equal(search(queries), [search(row[None])[0] for row in queries])


@pytest.mark.parametrize("k", [200, 1499, 1500])
def test_k_above_class_size(make_blobs, k):
    x, y, queries, _ = make_blobs(1500, class_count=15, query_count=10)
    tree = ClusterTreeClassifier(k).fit(x, y)
    assert compute_recall(tree.kneighbors(queries)[1], search_brute_force(x, queries, k)[1]) > 0.99


def test_duplicates_with_conflicting_labels_vote(make_blobs):
    x, y, _, _ = make_blobs(600)
    tree = ClusterTreeClassifier().fit(np.r_[x, x, x], np.r_[y + 1, y, y])
    np.testing.assert_array_equal(tree.predict(x), y)
    np.testing.assert_allclose(tree.predict_proba(x).max(1), 2 / 3)


def test_identical_samples_vote_in_index_order():
    labels = ["rare", "common", "rare"] + ["common"] * 1997
    tree = ClusterTreeClassifier().fit(np.full((2000, 50), 0.5), labels)
    query = np.ones((1, 50))
    assert tree.kneighbors(query)[1].tolist() == [[0, 1, 2]]
    assert tree.predict(query).tolist() == ["rare"]
    np.testing.assert_allclose(tree.predict_proba(query), [[1 / 3, 2 / 3]])


def test_zero_vector_has_cosine_distance_1():
    tree = ClusterTreeClassifier(metric="cosine").fit([[-1, 0], [0, 0], [2, 0]], [0, 1, 2])
    distances, expected = tree.kneighbors([[5, 0], [0, 0]])
    assert distances.tolist() == [[0, 1, 2], [1, 1, 1]]
    assert expected.tolist() == [[2, 1, 0], [0, 1, 2]]


def test_kneighbors_without_queries_excludes_self(make_blobs):
    x, y, _, _ = make_blobs(500)
    x[:10] = x[0]
    distances, expected = ClusterTreeClassifier().fit(x, y).kneighbors()
    assert (expected != np.arange(500)[:, None]).all()
    np.testing.assert_allclose(distances, search_brute_force(x, x, 4)[0][:, 1:])


@pytest.mark.parametrize("dimensions", [3, 20])
@pytest.mark.parametrize("transform", ["one outlier", "two distant clusters"])
def test_distant_samples_do_not_cause_full_scan(make_blobs, transform, dimensions):
    x, y, _, _ = make_blobs(4100, dimensions)
    x, queries = np.split(SCALINGS[transform](x.astype(np.float64)), [4000])
    tree = ClusterTreeClassifier().fit(x, y[:4000])
    assert tree.distance_computations(queries).mean() < 2500


@pytest.mark.parametrize("transform", ["one outlier", "timestamps", "two distant clusters"])
def test_large_values_do_not_cause_full_scan_in_high_dimensions(make_blobs, transform):
    x, y, _, _ = make_blobs(4100, 250)
    x, queries = np.split(SCALINGS[transform](x.astype(np.float64)), [4000])
    tree = ClusterTreeClassifier().fit(x, y[:4000])
    assert tree.distance_computations(queries).mean() < 2500


def test_predict_on_heavy_tailed_data(make_blobs):
    x, y, queries, _ = make_blobs(3000, 300)
    x, queries = np.exp(x, dtype=float), np.exp(queries, dtype=float)
    tree = ClusterTreeClassifier().fit(x, y)
    expected = compute_vote_fractions(y, search_brute_force(x, queries, 3)[1]).argmax(1)
    assert np.mean(tree.predict(queries) == expected) > 0.99


def test_high_rank_counts_are_not_projected():
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.dirichlet(np.ones(600)) * rng.lognormal(2.5, 0.7, (4100, 1)))
    tree = ClusterTreeClassifier().fit(x[:4000], np.arange(4000) % 2)
    assert not len(tree._index.get_arrays()["components"])
    np.testing.assert_allclose(
        tree.kneighbors(x[4000:])[0], search_brute_force(x[:4000], x[4000:], 3)[0]
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dimensions", "effort"), [(3, 1), (20, 4), (250, 1)])
def test_small_clusters_inside_another_class(make_blobs, dimensions, effort, seed):
    x, y, _, _ = make_blobs(8000, dimensions, class_count=2, seed=seed)
    x += 10 * y[:, None]
    outliers = np.setdiff1d(np.flatnonzero(y == 0), select_held_out_ids(8000))[
        :18
    ]  # not calibration queries
    x[outliers], y[outliers] = x[outliers[:6]].repeat(3, 0) + x[outliers] / 100, 1
    assert ClusterTreeClassifier(effort=effort).fit(x, y).predict(x[outliers] * 1.001).all()


@pytest.mark.parametrize("dimensions", [3, 250])
def test_recall_on_out_of_distribution_queries(make_blobs, dimensions):
    x, y, queries, _ = make_blobs(8000, dimensions)
    actual = ClusterTreeClassifier().fit(x, y).kneighbors(10 * queries)[1]
    assert compute_recall(actual, search_brute_force(x, 10 * queries, 3)[1]) > 0.995


def test_recall_on_subpopulation_outside_principal_subspace(make_blobs):
    x, y, queries, _ = make_blobs(8000, 300)
    rng, members = np.random.default_rng(0), np.setdiff1d(np.arange(150), select_held_out_ids(8000))
    x[members], queries = (20 + rng.normal(size=a.shape) for a in (x[members], queries))
    actual = ClusterTreeClassifier().fit(x, y).kneighbors(queries)[1]
    assert compute_recall(actual, search_brute_force(x, queries, 3)[1]) > 0.99


def test_default_vote_probes_little_where_accuracy_allows():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=14_000)
    x = rng.normal(size=(4, 24))[y] / 2 + rng.normal(size=(len(y), 24))
    x, queries, y, expected = x[:12_000], x[12_000:], y[:12_000], y[12_000:]
    tree = ClusterTreeClassifier().fit(x, y)
    accuracy, distance_count = tree.score(queries, expected), tree.distance_computations(queries)
    assert distance_count.mean() < len(x) / 5
    assert accuracy > tree.set_params(effort="exact").score(queries, expected) - 0.002


def test_leave_one_out_vote_excludes_the_query(make_blobs):
    x, y, _, _ = make_blobs(1500, 4)
    x[1], y[1] = x[0], y[0]
    index, sample_ids = ClusterTreeClassifier(1).fit(x, y)._index.native, np.arange(300, dtype="i4")
    assert index.select_unique_samples(sample_ids).tolist() == list(range(2, 300))
    exhaustive = create_parameters(np.array([100, 100, 2, np.inf]))
    expected = y[search_brute_force(x, x[:300], 2)[1][:, 1]]
    np.testing.assert_array_equal(index.predict_leave_one_out(sample_ids, 1, exhaustive), expected)
