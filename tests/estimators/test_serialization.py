import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest

from fastbdr import Auto, BDRClassifier, Classic, ClusterTreeClassifier, Periodic, build_info

# ClusterTreeClassifier().fit(*make_calibrated_tree_data()), pickled by 0.1.0. Never regenerate it.
CALIBRATED_TREE_PATH = Path(__file__).with_name("cluster_tree_format_1.pickle")
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_1"


def make_calibrated_tree_data():
    x = np.arange(1100)[:, None] * [7, 11, 13] % [251, 241, 239]
    return x, np.where(x[:, 0] > 125, "high", "low")


def test_load_format_1_calibrated_tree():
    tree, (x, y) = pickle.loads(CALIBRATED_TREE_PATH.read_bytes()), make_calibrated_tree_data()
    queries = x[:200] + 0.25
    assert tree.kneighbors(queries)[1][:, 0].tolist() == list(range(200))
    exact = ClusterTreeClassifier(effort="exact").fit(x, y)
    assert tree.score(queries, exact.predict(queries)) > 0.99
    assert tree.distance_computations(queries).mean() < exact.distance_computations(queries).mean()
    tree.set_params(effort="exact")
    np.testing.assert_array_equal(tree.kneighbors(queries), exact.kneighbors(queries))


def load_fixture(name):
    return pickle.loads((FIXTURE_DIRECTORY / f"{name}.pickle").read_bytes())


def test_load_format_1_tree():
    fixture = load_fixture("cluster_tree")
    for tree in (fixture["estimator"], copy.deepcopy(fixture["estimator"])):
        assert tree.get_params() == ClusterTreeClassifier(5).get_params()
        for method_name in ("predict", "predict_proba", "kneighbors"):
            actual = getattr(tree, method_name)(fixture["queries"])
            if method_name == "kneighbors":  # summation order depends on the instruction set
                np.testing.assert_allclose(actual, fixture[method_name], rtol=1e-12)
            else:
                np.testing.assert_array_equal(actual, fixture[method_name])


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("default", None),
        ("auto", Auto()),
        ("classic", Classic(start=0.2)),
        ("periodic", Periodic(alpha=0.25)),
    ],
)
def test_load_format_1_bdr_classifier(name, policy):
    fixture = load_fixture(f"bdr_classifier_{name}")
    for model in (fixture["estimator"], copy.deepcopy(fixture["estimator"])):
        assert model.policy == policy
        assert policy is None or vars(model.policy) == vars(policy)
        assert model.reason_ == fixture["reason"]
        np.testing.assert_array_equal(model.keep_, fixture["keep"])
        np.testing.assert_array_equal(model.label_issues_.removed, ~fixture["keep"])
        np.testing.assert_array_equal(model.label_issues_.to_pandas()["score"], fixture["scores"])
        np.testing.assert_array_equal(model.scores_, fixture["scores"])
        np.testing.assert_array_equal(model.predict(fixture["queries"]), fixture["predict"])
    expected = BDRClassifier(ClusterTreeClassifier(5), policy=policy).fit(
        fixture["x"], fixture["y"]
    )
    np.testing.assert_array_equal(model.fit(fixture["x"], fixture["y"]).keep_, expected.keep_)


@pytest.mark.parametrize("dimensions", [5, 200])
def test_round_trip_preserves_results(make_blobs, dimensions, tmp_path):
    x, y, queries, _ = make_blobs(1500, dimensions)
    x, queries = (pd.DataFrame(rows).add_prefix("feature") for rows in (x, queries))
    tree = ClusterTreeClassifier(4, metric="cosine", effort=0.2).fit(x, y)
    joblib.dump(tree, tmp_path / "tree")
    mapped = joblib.load(tmp_path / "tree", mmap_mode="r")
    for restored in (pickle.loads(pickle.dumps(tree)), copy.deepcopy(tree), mapped):
        assert restored.get_params() == tree.get_params()
        for method_name in ("predict_proba", "kneighbors", "distance_computations"):
            np.testing.assert_array_equal(
                getattr(restored, method_name)(queries), getattr(tree, method_name)(queries)
            )


@pytest.mark.parametrize("estimator", [ClusterTreeClassifier(), BDRClassifier(None)], ids=repr)
def test_newer_format_raises_unpickling_error(estimator):
    state = estimator.__getstate__()
    assert state["format"] == 2
    with pytest.raises(pickle.UnpicklingError, match="format 1 to 2, got format 3"):
        estimator.__setstate__(state | {"format": 3})


def test_load_on_baseline_isa_without_importing_torch(make_blobs):
    x, y, queries, _ = make_blobs(1500, 200)
    tree = ClusterTreeClassifier().fit(x, y)
    script = """
import pickle, sys
tree, queries = pickle.load(sys.stdin.buffer)
pickle.dump((tree.kneighbors(queries), "torch" in sys.modules), sys.stdout.buffer)
"""
    child = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps((tree, queries)),
        env=os.environ | {"FASTBDR_ISA": build_info()["available_isas"][0]},
        stdout=subprocess.PIPE,
        check=True,
    )
    actual, imported_torch = pickle.loads(child.stdout)
    np.testing.assert_allclose(actual, tree.kneighbors(queries), rtol=1e-12)
    assert not imported_torch
