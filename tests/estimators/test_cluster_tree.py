"""ClusterTreeClassifier as a scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastbdr import ClusterTreeClassifier
from fastbdr.experiments.datasets import load_letters


@parametrize_with_checks([ClusterTreeClassifier(), ClusterTreeClassifier(metric="cosine")])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_pipeline_routes_sample_weight_to_score():
    x, y = np.float32([[0], [1], [8], [9]]), [0, 0, 1, 1]
    with config_context(enable_metadata_routing=True):
        tree = ClusterTreeClassifier(n_neighbors=1).set_score_request(sample_weight=True)
        pipeline = make_pipeline(tree).fit(x, y)
        assert pipeline.score(x, [0, 0, 1, 0], sample_weight=[1, 1, 1, 7]) == pytest.approx(0.3)


def misalign(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


CONVERTERS = {
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "uint8": lambda x: x.astype(np.uint8),
    "int64": lambda x: x.astype(np.int64),
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": misalign,
    "column-major": np.asfortranarray,
    "strided": lambda x: x.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "list": np.ndarray.tolist,
    "DataFrame": lambda x: pd.DataFrame(x).add_prefix("feature"),
    "tensor": lambda x: torch.tensor(x, requires_grad=True),
    "bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_input_formats_give_equal_results(convert):
    x = np.random.default_rng(0).integers(256, size=(1200, 7)).astype(np.float32)
    y = np.arange(1100) % 3
    expected = ClusterTreeClassifier().fit(x[:1100], y).kneighbors(x[1100:])
    actual = ClusterTreeClassifier().fit(convert(x[:1100]), y).kneighbors(convert(x[1100:]))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "labels",
    [["b", "a"], [True, False], [-7, 2**40], torch.tensor([5, 3]), pd.Categorical(["x", "y"])],
)
def test_labels_of_any_type(labels):
    predicted = ClusterTreeClassifier(1).fit([[0], [1]], labels).predict([[0], [1]])
    assert predicted.tolist() == list(labels)


def test_reordered_columns_raise_value_error():
    frame = pd.DataFrame({"a": [0.0, 1.0], "b": [1.0, 0.0]})
    with pytest.raises(ValueError, match="feature names"):
        ClusterTreeClassifier(1).fit(frame, [0, 1]).predict(frame[["b", "a"]])


def test_fit_copies_its_input(make_blobs):
    x, y, queries, _ = make_blobs(200)
    tree = ClusterTreeClassifier().fit(x, y)
    expected = tree.predict(queries)
    x[:], y[:] = 0, 0
    np.testing.assert_array_equal(tree.predict(queries), expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dimensions", [5, 100])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_raises_value_error(make_blobs, value, dimensions, metric):
    x, y, queries, _ = make_blobs(1200, dimensions)
    tree = ClusterTreeClassifier(metric=metric).fit(x, y)
    x[-1, -1] = queries[-1, -1] = value
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        tree.predict(queries)
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        tree.fit(x, y)
    with pytest.raises(NotFittedError):
        tree.predict(queries)


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_neighbors", value) for value in (0, 2.5, "3", None)]
    + [("effort", value) for value in (0, -1, np.nan, np.inf, "high", None)]
    + [("metric", "manhattan")],
)
def test_invalid_parameter_raises_value_error(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        ClusterTreeClassifier(**{name: value}).fit([[0], [1], [2]], [0, 1, 0])


def test_n_neighbors_above_sample_count_raises_value_error():
    tree = ClusterTreeClassifier().fit([[0], [1], [2]], [0, 1, 0])
    with pytest.raises(ValueError, match="n_samples = 3"):
        tree.kneighbors([[0]], 10**30)
    with pytest.raises(ValueError, match="at most 2 when X is None"):
        tree.kneighbors()


def test_default_effort_matches_brute_force_accuracy_on_letters():
    letters = load_letters()
    train, test = (
        (letters.train_inputs, letters.train_labels),
        (letters.test_inputs, letters.test_labels),
    )
    brute_force_accuracy = KNeighborsClassifier(3, algorithm="brute").fit(*train).score(*test)
    assert ClusterTreeClassifier().fit(*train).score(*test) > brute_force_accuracy - 0.002


def test_n_neighbors_limit_is_checked_before_input():
    with pytest.raises(ValueError, match="at most 1073741824"):
        ClusterTreeClassifier(10**12).fit(None, None)


def test_predict_accepts_masked_array_and_memmap(tmp_path):
    tree = ClusterTreeClassifier(1).fit([[0.0], [1.0]], [0, 1])
    np.save(tmp_path / "x.npy", [[0.9], [0.1]])
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert tree.predict(mapped).tolist() == tree.predict(np.ma.array(mapped)).tolist() == [1, 0]


def test_search_cache_distinguishes_float_from_int():
    tree = ClusterTreeClassifier().fit([[0], [1], [2]], [0, 1, 0])
    tree.kneighbors([[0]], 2)
    with pytest.raises(ValueError, match="n_neighbors must be"):
        tree.kneighbors([[0]], 2.0)


def test_accuracy_falls_gradually_with_effort():
    letters = load_letters()
    tree = ClusterTreeClassifier().fit(letters.train_inputs, letters.train_labels)
    accuracies = [
        tree.set_params(effort=0.5**exponent).score(letters.test_inputs, letters.test_labels)
        for exponent in range(6)
    ]
    assert accuracies[-1] < accuracies[0]
    assert np.diff(accuracies).min() > -0.02
