"""`find_label_issues` on features: the neighbours' vote, near-duplicates and outliers."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score

from fastbdr import find_label_issues
from fastbdr.audit.feature_model import LinearProbe
from tests.audit.inputs import make_noisy_logits

TRUE_LABELS, LABELS, FEATURES = make_noisy_logits(2000, 8)


@pytest.mark.parametrize(
    "features",
    [
        FEATURES,
        torch.from_numpy(FEATURES).bfloat16(),
        pd.DataFrame(FEATURES),
        FEATURES.reshape(-1, 2, 4),
        np.c_[FEATURES, np.random.default_rng(1).normal(0, 1e4, len(LABELS))],
    ],
    ids=["ndarray", "bfloat16", "DataFrame", "images", "large irrelevant column"],
)
def test_neighbors_find_flipped_labels(features):
    issues = find_label_issues(LABELS, features=features)
    assert f1_score(LABELS != TRUE_LABELS, issues.flagged) > 0.95
    assert np.mean(issues.suggested_labels == TRUE_LABELS) > 0.98


def test_linear_probe_equals_ridge_without_each_row():
    features, labels = FEATURES[:40].astype(np.float64), LABELS[:40]
    penalty = 0.1 * len(features) * features.var(0).mean()
    predictions = LinearProbe(features, labels, 8).predict_left_out(slice(5))
    for row, prediction in enumerate(predictions):
        others = np.arange(40) != row
        model = Ridge(penalty).fit(features[others], np.eye(8)[labels[others]])
        np.testing.assert_allclose(prediction, model.predict(features[[row]])[0], atol=1e-5)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_linear_probe_finds_noise_that_irrelevant_features_hide_from_neighbors(scale):
    irrelevant = np.random.default_rng(1).normal(0, 4, (len(LABELS), 100))
    issues = find_label_issues(LABELS, features=scale * np.c_[FEATURES, irrelevant])
    assert f1_score(LABELS != TRUE_LABELS, issues.flagged) > 0.9


def test_clean_labels_are_not_flagged():
    assert not find_label_issues(TRUE_LABELS, features=FEATURES).flagged.any()


def test_predictions_decide_when_features_are_also_given():
    issues = find_label_issues(LABELS, logits=FEATURES, features=FEATURES[::-1])
    np.testing.assert_array_equal(issues.scores, find_label_issues(LABELS, logits=FEATURES).scores)
    assert issues.outlier_scores.shape == issues.duplicate_of.shape == LABELS.shape


@pytest.mark.parametrize("jitter", [0, 1e-3])
@pytest.mark.parametrize(
    "originals", [np.arange(10, 30), np.full(100, 7), np.arange(2000)], ids=["few", "many", "all"]
)
def test_duplicates_point_to_first_occurrence(originals, jitter):
    copies = FEATURES[originals] + np.random.default_rng(1).normal(0, jitter, (len(originals), 8))
    labels = np.r_[LABELS, LABELS[originals]]
    issues = find_label_issues(labels, features=np.r_[FEATURES, copies])
    expected = np.r_[np.full(2000, -1), originals]
    is_found = issues.duplicate_of >= 0
    np.testing.assert_array_equal(issues.duplicate_of[is_found], expected[is_found])
    assert is_found.sum() >= (0.995 if jitter else 1) * len(originals)  # the search is approximate
    assert not issues.conflicting_duplicates.any()


def test_conflict_marks_the_whole_duplicate_group():
    rows = np.r_[np.arange(2000), 3, 3, 5]
    labels = LABELS[rows]
    labels[2001] = (labels[2001] + 1) % 8
    issues = find_label_issues(labels, features=FEATURES[rows])
    assert np.flatnonzero(issues.conflicting_duplicates).tolist() == [3, 2000, 2001]


@pytest.mark.parametrize("feature_count", [1, 2, 3])
def test_dense_low_dimensional_data_has_few_duplicates(feature_count):
    features = np.random.default_rng(1).normal(size=(2000, feature_count))
    assert np.count_nonzero(find_label_issues(LABELS, features=features).duplicate_of >= 0) <= 2


def test_outliers_have_the_highest_scores():
    features = FEATURES.copy()
    features[[5, 500, 1500]] -= 15 * np.eye(8, dtype=np.float32)[:3]
    scores = find_label_issues(LABELS, features=features).outlier_scores
    assert sorted(np.argsort(-scores)[:3]) == [5, 500, 1500]
    assert np.median(scores) == pytest.approx(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sample_count", [2, 5, 200])
def test_identical_rows_give_no_evidence(sample_count):
    issues = find_label_issues(np.arange(sample_count) % 2, features=np.ones((sample_count, 3)))
    assert issues.duplicate_of.tolist() == [-1] + [0] * (sample_count - 1)
    assert not issues.flagged.any()
    assert not issues.outlier_scores.any()


@pytest.mark.parametrize(
    ("labels", "features", "message"),
    [
        (LABELS, FEATURES[1:], "features must have 2,000 rows like labels, got 1,999"),
        (LABELS, np.where(FEATURES > 8, np.nan, FEATURES), "finite numbers.*NaN"),
        (LABELS, pd.DataFrame(FEATURES).assign(city="Rome"), "finite numbers.*Rome"),
        (np.arange(2000) / 7, FEATURES, "got 2,000 distinct values in 2,000 samples"),
        (np.zeros(2000), FEATURES, "at least 2 classes"),
    ],
)
def test_invalid_input_raises_value_error(labels, features, message):
    with pytest.raises(ValueError, match=message):
        find_label_issues(labels, features=features)
