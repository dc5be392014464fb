import pickle
import tracemalloc

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier

from fastbdr import Auto, BDRClassifier, ClusterTreeClassifier, Periodic
from fastbdr.estimators import fold_prediction
from fastbdr.experiments.datasets import load_letters

TREE = DecisionTreeClassifier(random_state=0)
ESTIMATORS = [TREE, ClusterTreeClassifier(), KNeighborsClassifier(3)]


@pytest.fixture
def noisy_data(make_blobs):
    """x, labels with 20% noise, and the mask of the wrong labels."""
    x, y, _, _ = make_blobs(1000, 10)
    is_wrong = np.arange(len(y)) % 5 == 0
    return (
        x,
        np.where(is_wrong, (y + np.random.default_rng(0).integers(1, 5, len(y))) % 5, y),
        is_wrong,
    )


@parametrize_with_checks([BDRClassifier(TREE), BDRClassifier(KNeighborsClassifier())])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_recovers_accuracy_on_noisy_letters(estimator):
    clean = load_letters()
    x, test = clean.train_inputs, (clean.test_inputs, clean.test_labels)
    labels = clean.with_flipped_labels(0.2, seed=0).train_labels
    model = BDRClassifier(estimator).fit(x, clean.train_labels)
    assert model.keep_.all()
    clean_accuracy, baseline_accuracy = (
        model.score(*test),
        model.estimator_.fit(x, labels).score(*test),
    )
    assert model.fit(x, labels).score(*test) > baseline_accuracy + 0.7 * (
        clean_accuracy - baseline_accuracy
    )
    is_wrong = (labels != clean.train_labels).numpy()
    assert is_wrong[~model.keep_].mean() > 0.85
    assert is_wrong[model.scores_.argsort()[-1000:]].mean() > 0.85


@pytest.mark.parametrize("load", [load_iris, load_breast_cancer, load_digits])
@pytest.mark.parametrize("estimator", [*ESTIMATORS[:2], LogisticRegression()], ids=repr)
def test_keeps_small_clean_datasets(estimator, load):
    x, y = load(return_X_y=True)
    assert BDRClassifier(estimator).fit(StandardScaler().fit_transform(x), y).keep_.mean() > 0.99


@pytest.mark.parametrize(
    ("estimator", "noise_rate"),
    [(TREE, 0.2), (KNeighborsClassifier(1), None), (ClusterTreeClassifier(1), None)],
)
def test_removes_noise_for_interpolating_estimator(noisy_data, estimator, noise_rate):
    x, y, is_wrong = noisy_data
    model = BDRClassifier(estimator, policy=Auto(noise_rate)).fit(x, y)
    assert model.keep_[is_wrong].mean() < 0.5
    assert model.keep_[~is_wrong].mean() > 0.8
    assert "the flagged rows are removed" in model.reason_


def test_equals_estimator_fitted_on_kept_rows(noisy_data):
    x, y, _ = noisy_data
    weights = np.linspace(1, 2, len(y))
    model = BDRClassifier(GaussianNB(), policy=Periodic()).fit(x, y, sample_weight=weights)
    keep = model.keep_
    assert not keep.all()
    expected = GaussianNB().fit(x[keep], y[keep], sample_weight=weights[keep])
    np.testing.assert_array_equal(model.predict_proba(x), expected.predict_proba(x))
    assert not hasattr(model.estimator, "classes_")


@pytest.mark.parametrize(
    "convert",
    [csr_array, torch.tensor, np.ndarray.tolist, lambda x: pd.DataFrame(x, index=-np.arange(1000))],
)
def test_input_formats_give_equal_results(noisy_data, convert):
    x, y, _ = noisy_data
    names = pd.Series(np.array(list("abcde"))[y], index=np.arange(1000)[::-1])
    expected = BDRClassifier(TREE).fit(x, y)
    np.testing.assert_array_equal(BDRClassifier(TREE).fit(convert(x), names).keep_, expected.keep_)


def test_wraps_text_pipeline():
    texts = ["warm sunny day", "cold dark night"] * 150
    labels = ["night"] * 20 + ["day", "night"] * 140
    model = BDRClassifier(make_pipeline(CountVectorizer(), MultinomialNB())).fit(texts, labels)
    assert model.scores_[:20:2].min() > model.scores_[20:].max()
    assert model.predict(["sunny"]).tolist() == ["day"]


def test_grid_search_over_pipeline(noisy_data):
    x, y, _ = noisy_data
    pipeline = make_pipeline(StandardScaler(), BDRClassifier(ClusterTreeClassifier()))
    grid = {"bdrclassifier__estimator__n_neighbors": [1, 7]}
    best = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(x, y).best_estimator_[-1]
    assert best.estimator_.n_neighbors == 7
    assert best.label_issues_.flagged.any()


def test_groups_prevent_leakage_between_duplicates(noisy_data):
    x, y, is_wrong = (values.repeat(6, 0) for values in noisy_data)
    model = BDRClassifier(KNeighborsClassifier(60, weights="distance"), cv=GroupKFold(3))
    assert not model.fit(x, y, groups=np.arange(len(y))).label_issues_.flagged.any()
    for cv in (GroupKFold(3), None):
        model.set_params(cv=cv).fit(x, y, groups=np.arange(len(y)) // 6)
        assert model.label_issues_.flagged[is_wrong].mean() > 0.4


def test_keeps_samples_in_no_test_set(noisy_data):
    x, y, _ = noisy_data
    cv = [(np.arange(500), np.arange(500, 1000))]
    model = BDRClassifier(GaussianNB(), policy=Auto(noise_rate=0.2), cv=cv).fit(x, y)
    assert model.keep_[:500].all()
    assert np.isnan(model.scores_[:500]).all()
    assert model.label_issues_.flagged[500:].any()


def test_periodic_runs_once_and_keeps_every_class(make_blobs):
    x, y, _, _ = make_blobs(500)
    y[0] = 99
    model = BDRClassifier(TREE, policy=Periodic(alpha=0)).fit(x, y)
    assert not model.keep_.all()
    assert model.scores_[0] == model.scores_.max()
    assert model.keep_[0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (BDRClassifier(LinearSVC()), "must have predict_proba"),
        (BDRClassifier(TREE, policy="auto"), "policy must be"),
        (BDRClassifier(KNeighborsClassifier(metric="precomputed")), "precomputed"),
    ],
)
def test_invalid_parameter_raises(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(np.eye(30), np.arange(30) % 2)


def test_saturated_probabilities_keep_clean_data():
    assert BDRClassifier(TREE, cv=5).fit(*load_digits(return_X_y=True)).keep_.mean() > 0.99


def test_cv_accepts_boolean_masks(noisy_data):
    x, y, _ = noisy_data
    is_even = np.arange(len(y)) % 2 == 0
    masks = [(is_even, ~is_even), (~is_even, is_even)]
    indices = [(np.flatnonzero(train), np.flatnonzero(test)) for train, test in masks]
    np.testing.assert_array_equal(
        *(BDRClassifier(TREE, cv=cv).fit(x, y).scores_ for cv in (masks, indices))
    )


@pytest.mark.parametrize(
    "estimator",
    [
        GaussianNB(priors=np.full(6, 1 / 6)),
        DecisionTreeClassifier(class_weight={5: 10}),
        KNeighborsClassifier(300, p=1),
    ],
    ids=["priors", "class_weight", "n_neighbors"],
)
def test_estimator_that_rejects_one_fold(noisy_data, estimator):
    x, y, is_wrong = noisy_data
    y[:2] = 5
    assert np.isfinite(BDRClassifier(estimator).fit(x, y).scores_[is_wrong]).all()


def test_metadata_is_routed_to_estimator(noisy_data):
    x, y, _ = noisy_data
    with config_context(enable_metadata_routing=True):
        model = BDRClassifier(GaussianNB().set_fit_request(sample_weight="row_weight"))
        model.set_score_request(sample_weight=False)
        params = {"row_weight": np.full(len(y), 2.0)}
        results = cross_validate(model, x, y, cv=2, params=params, return_estimator=True)
    model = results["estimator"][0]
    assert model.estimator_.class_count_.sum() == 2 * model.keep_.sum()
    np.testing.assert_array_equal(model.predict_log_proba(x), model.estimator_.predict_log_proba(x))


@pytest.mark.parametrize("cv", [None, GroupKFold(2)], ids=repr)
def test_groups_are_routed_to_splitter_and_estimator(noisy_data, cv):
    x, y, _ = noisy_data
    groups = np.arange(len(y)) % 20
    expected = BDRClassifier(GaussianNB(), cv=cv).fit(x, y, groups=groups).scores_
    search = GridSearchCV(GaussianNB(), {}, cv=GroupKFold(2), error_score="raise")
    with config_context(enable_metadata_routing=True):
        for estimator in (GaussianNB(), search):
            pipeline = make_pipeline(BDRClassifier(estimator, cv=cv)).fit(x, y, groups=groups)
            np.testing.assert_array_equal(pipeline[0].scores_, expected)


@pytest.mark.parametrize("name", ["sample_weight", "gaussiannb__sample_weight", "alias"])
def test_zero_weight_rows_are_ignored(noisy_data, name):
    x, y, _ = noisy_data
    extra_x, extra_y = np.r_[x[:400], x], np.r_[(y[:400] + 1) % 5, y]
    weights = np.repeat([0.0, 1.0], [400, len(y)])
    with config_context(enable_metadata_routing=name == "alias"):
        estimator = GaussianNB()
        if name == "alias":
            estimator.set_fit_request(sample_weight=name)
        model = BDRClassifier(estimator if name == "sample_weight" else make_pipeline(estimator))
        expected = clone(model).fit(x, y, **{name: weights[400:]})
        model.fit(extra_x, extra_y, **{name: weights})
    assert expected.label_issues_.flagged.any()
    np.testing.assert_array_equal(model.label_issues_.flagged[400:], expected.label_issues_.flagged)
    np.testing.assert_array_equal(model.keep_, np.r_[[True] * 400, expected.keep_])
    np.testing.assert_array_equal(model.scores_, np.r_[[np.nan] * 400, expected.scores_])


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize("estimator", ESTIMATORS[:2], ids=repr)
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_results_are_independent_of_row_order(make_blobs, estimator, cv, has_duplicates):
    x, y, _, _ = make_blobs(1500, 4 if has_duplicates else 12)
    x = (x / 2).round() if has_duplicates else x
    y[::5] = np.roll(y, 1)[::5]
    order = np.random.default_rng(0).permutation(len(y))
    expected = BDRClassifier(estimator, cv=cv).fit(x, y)
    actual = BDRClassifier(estimator, cv=cv).fit(x[order], y[order])
    np.testing.assert_array_equal(actual.scores_, expected.scores_[order])
    np.testing.assert_array_equal(actual.keep_, expected.keep_[order])


@pytest.mark.parametrize("rare_class_weight", [1, 0])
def test_estimator_that_requires_contiguous_labels(noisy_data, rare_class_weight):
    x, y, is_wrong = noisy_data
    y[y >= 1] += 1
    y[1] = 1
    model = BDRClassifier(XGBClassifier(n_estimators=5, n_jobs=1))
    model.fit(x, y, sample_weight=np.where(y == 1, rare_class_weight, 1))
    assert model.classes_.tolist() == list(range(6))
    assert np.median(model.scores_[is_wrong]) > np.nanquantile(model.scores_[~is_wrong], 0.8)


@pytest.mark.parametrize("backend", ["threading", "multiprocessing", "loky"])
def test_joblib_backends_give_equal_results(noisy_data, backend):
    x, y, _ = noisy_data
    expected = BDRClassifier(GaussianNB()).fit(x, y).scores_
    with joblib.parallel_config(backend):
        actual = BDRClassifier(GaussianNB(), n_jobs=2).fit(x, y).scores_
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "estimator", [ClusterTreeClassifier(1), DummyClassifier(strategy="uniform")], ids=repr
)
def test_memory_is_below_samples_times_classes(estimator, monkeypatch):
    monkeypatch.setattr(fold_prediction, "_MAX_PROBABILITIES_PER_CALL", 1 << 16)
    sample_count, class_count = 6000, 2000
    y = np.arange(sample_count) % class_count
    x = np.random.default_rng(0).normal(y, 0.01)[:, None]
    tracemalloc.start()
    try:
        BDRClassifier(estimator, cv=None if hasattr(estimator, "effort") else 2).fit(x, y)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sample_count * class_count  # a quarter of one float32 matrix


def test_label_issues_describe_the_fit(noisy_data):
    x, y, is_wrong = noisy_data
    names = np.array(list("abcde"))[y]
    model = pickle.loads(pickle.dumps(BDRClassifier(ClusterTreeClassifier()).fit(x, names)))
    issues = model.label_issues_
    np.testing.assert_array_equal(issues.labels, names)
    np.testing.assert_array_equal(issues.scores, model.scores_)
    np.testing.assert_array_equal(issues.removed, ~model.keep_)
    np.testing.assert_array_equal(issues.suggested_labels != names, issues.flagged)
    assert issues.flagged[is_wrong].mean() > 0.5
