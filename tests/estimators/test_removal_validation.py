"""BDRClassifier removes flagged rows only if held-out predictions support it."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from fastbdr import Auto, BDRClassifier
from fastbdr.estimators.removal_validation import Comparison, has_noise_floor
from fastbdr.ops.cross_entropy import compute_row_stats
from fastbdr.policies import Decision


class FlagEveryError(Auto):
    """A policy that mistakes each of the model's errors for a wrong label."""

    def audit(self, row_stats):
        flagged = row_stats.margin > 0
        return super().audit(row_stats)._replace(decision=Decision(flagged, ~flagged))


@pytest.mark.parametrize(
    "estimator", [LogisticRegression(), GaussianNB(), KNeighborsClassifier(15)], ids=repr
)
def test_random_outcomes_are_flagged_but_kept(estimator):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 4))
    y = rng.logistic(size=len(x)) < 2 * x[:, 0] - 1
    model = BDRClassifier(estimator, policy=FlagEveryError()).fit(x, y)
    assert model.label_issues_.flagged.mean() > 0.1
    assert not model.label_issues_.removed.any()
    assert "the flagged rows are kept" in model.reason_
    expected = clone(estimator).fit(x, y).predict_proba(x)
    np.testing.assert_array_equal(model.predict_proba(x), expected)


def test_noise_is_removed_although_held_out_log_loss_rises():
    rng = np.random.default_rng(0)
    true_y = rng.random(6000) < 0.08
    x = rng.normal(size=(len(true_y), 3)) + 5 * true_y[:, None]
    is_wrong = rng.random(len(x)) < 0.06
    model = BDRClassifier(LogisticRegression()).fit(x, true_y ^ is_wrong)
    assert model.keep_[is_wrong].mean() < 0.2
    assert model.keep_[~is_wrong].mean() > 0.99


@pytest.mark.parametrize(
    ("slope", "noise_rate", "expected"), [(50, 0.2, True), (2, 0, False), (0.1, 0.2, False)]
)
def test_noise_floor_requires_separable_classes(slope, noise_rate, expected):
    rng = np.random.default_rng(0)
    logit = slope * rng.normal(size=4000)
    labels = (rng.logistic(size=4000) < logit) ^ (rng.random(4000) < noise_rate)
    stats = compute_row_stats(torch.tensor(np.c_[0 * logit, logit]), torch.tensor(labels).long())
    assert has_noise_floor(stats) == expected


@pytest.mark.parametrize(
    ("class_gains", "log_loss_ratio", "is_noise_evident", "expected"),
    [
        ((50, 50), 1.0, False, True),
        ((50, 50), 1.1, False, False),
        ((100, 0), 1.0, False, False),
        ((0, 0), 1.0, True, True),
        ((0, 0), 1.1, True, False),
        ((-5, -5), 1.0, True, False),
        ((100, -50), 1.0, True, False),
    ],
)
def test_decision_rule(class_gains, log_loss_ratio, is_noise_evident, expected):
    gains = np.concatenate([np.sign(gain) * (np.arange(1000) < abs(gain)) for gain in class_gains])
    log_losses = np.ones(2000) * [[1], [log_loss_ratio]]
    comparison = Comparison(np.repeat([0, 1], 1000), gains, log_losses, np.ones(2000, bool))
    test = comparison.test_non_inferiority if is_noise_evident else comparison.test_superiority
    assert test().should_remove == expected


def test_gain_from_leakage_is_rejected():
    """On random labels, the flags of a row's neighbors reveal its label to a cleaned 1-NN."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3000, 5)), rng.integers(3, size=3000)
    model = BDRClassifier(KNeighborsClassifier(1), policy=FlagEveryError()).fit(x, y)
    assert model.label_issues_.flagged.mean() > 0.5
    assert model.keep_.all()
