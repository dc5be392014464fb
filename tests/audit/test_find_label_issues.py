"""`find_label_issues` on probabilities and logits."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import f1_score

import fastbdr
from fastbdr import find_label_issues
from fastbdr.audit.predictions import PredictionMatrix, compute_probability_stats
from fastbdr.ops.cross_entropy import compute_row_stats
from tests.audit.inputs import make_noisy_logits

TRUE_LABELS, LABELS, LOGITS = make_noisy_logits()
PROBABILITIES = softmax(LOGITS, 1)
NAMES = np.array(["ant", "bee", "cat", "dog"])


@pytest.fixture(scope="module")
def expected():
    return find_label_issues(LABELS, logits=LOGITS)


def test_flags_and_corrects_flipped_labels(expected):
    is_wrong = LABELS != TRUE_LABELS
    assert f1_score(is_wrong, expected.flagged) > 0.95
    assert np.mean(expected.suggested_labels == TRUE_LABELS) > 0.98
    assert expected.noise_rate == pytest.approx(is_wrong.mean(), abs=0.04)
    np.testing.assert_array_equal(expected.predicted_labels, LOGITS.argmax(1))
    np.testing.assert_array_equal(expected.suggested_labels != LABELS, expected.flagged)
    assert expected.duplicate_of is expected.outlier_scores is expected.removed is None


def test_clean_labels_are_not_flagged():
    issues = find_label_issues(TRUE_LABELS, PROBABILITIES)
    assert not issues.flagged.any()
    assert issues.class_noise_rates.tolist() == [0, 0, 0, 0]


def test_result_equals_observe_audit(expected):
    bdr = fastbdr.BDR(len(LABELS))
    bdr.observe(torch.from_numpy(LOGITS), torch.from_numpy(LABELS), torch.arange(len(LABELS)))
    bdr.step()
    issues = bdr.get_label_issues()
    np.testing.assert_array_equal(issues.flagged, expected.flagged)
    np.testing.assert_array_equal(issues.suggested_labels, expected.suggested_labels)
    np.testing.assert_allclose(issues.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda values: values.astype(np.float64), id="float64"),
        pytest.param(np.asfortranarray, id="column-major"),
        pytest.param(lambda values: values[::-1].copy()[::-1], id="negative stride"),
        pytest.param(lambda values: values.tolist(), id="list"),
        pytest.param(lambda values: torch.tensor(values, requires_grad=True), id="tensor"),
        pytest.param(lambda values: pd.DataFrame(values).add_prefix("p"), id="DataFrame"),
        pytest.param(lambda values: pd.DataFrame(values, dtype="Float64"), id="nullable"),
    ],
)
@pytest.mark.parametrize(("name", "values"), [("pred_probs", PROBABILITIES), ("logits", LOGITS)])
def test_containers_give_equal_results(expected, name, values, convert):
    original = values.copy()
    issues = find_label_issues(LABELS, **{name: convert(values)})
    np.testing.assert_array_equal(issues.flagged, expected.flagged)
    np.testing.assert_allclose(issues.scores, expected.scores, atol=1e-3)
    np.testing.assert_array_equal(values, original)


@pytest.mark.filterwarnings("error")
def test_read_only_memory_map_is_read_in_chunks(tmp_path):
    true_labels, labels, logits = make_noisy_logits(20_000, 500)
    np.save(tmp_path / "probabilities.npy", softmax(logits.astype(np.float64), 1))
    probabilities = np.load(tmp_path / "probabilities.npy", mmap_mode="r")
    tracemalloc.start()
    issues = find_label_issues(labels, probabilities)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < probabilities.nbytes / 8
    assert f1_score(labels != true_labels, issues.flagged) > 0.95


@pytest.mark.parametrize(
    "classes",
    [
        NAMES,
        NAMES.astype(object),
        np.array([1, 2, 3, 4], np.uint8),
        np.array([-7, 0, 10, 2**40]),
        np.array([0.0, 1.0, 2.0, 3.0]),
        np.array([0.5, 1.0, 1.5, 2.0], np.float32),
        np.arange("2020-01", "2020-05", dtype="datetime64[M]"),
        np.fromiter([1, 2, "a", "b"], object),
        np.fromiter([(0, 0), (0, 1), (1, 0), (1, 1)], object),
    ],
    ids=str,
)
def test_suggestions_have_the_label_type(expected, classes):
    suggested_labels = find_label_issues(classes[LABELS], PROBABILITIES).suggested_labels
    assert suggested_labels.dtype == classes.dtype
    np.testing.assert_array_equal(suggested_labels, classes[expected.suggested_labels])


@pytest.mark.parametrize(
    "labels",
    [
        NAMES[LABELS].tolist(),
        [[1, 2, "a", "b"][label] for label in LABELS],
        pd.Series(NAMES[LABELS], index=np.arange(len(LABELS))[::-1]),
        pd.Series(NAMES[LABELS], dtype="category"),
        pd.DataFrame({"label": LABELS}),
        torch.from_numpy(LABELS).int(),
    ],
    ids=["list", "mixed list", "Series", "categorical", "DataFrame", "tensor"],
)
def test_label_containers(expected, labels):
    issues = find_label_issues(labels, PROBABILITIES)
    np.testing.assert_array_equal(issues.flagged, expected.flagged)
    assert issues.labels.tolist() == np.asarray(labels, object).ravel().tolist()


def test_named_columns_may_have_any_order(expected):
    order = [2, 0, 3, 1]
    frame = pd.DataFrame(PROBABILITIES[:, order], columns=NAMES[order])
    for issues in (
        find_label_issues(NAMES[LABELS], frame),
        find_label_issues(NAMES[LABELS], frame.to_numpy(), classes=NAMES[order].tolist()),
    ):
        np.testing.assert_array_equal(issues.suggested_labels, NAMES[expected.suggested_labels])


def test_class_without_samples_keeps_its_column():
    rows = (LABELS != 1) & (TRUE_LABELS != 1)
    issues = find_label_issues(LABELS[rows], PROBABILITIES[rows])
    assert issues.classes.tolist() == [0, 1, 2, 3]
    assert np.mean(issues.suggested_labels == TRUE_LABELS[rows]) > 0.98


def test_single_column_is_the_second_class():
    _, labels, logits = make_noisy_logits(class_count=2)
    expected = find_label_issues(labels, logits=logits).suggested_labels.astype(bool)
    assert (expected != labels).any()
    for inputs in {"logits": np.diff(logits)}, {"pred_probs": softmax(logits, 1)[:, 1]}:
        issues = find_label_issues(labels.astype(bool), **inputs)
        np.testing.assert_array_equal(issues.suggested_labels, expected, strict=True)


def test_zero_probabilities_have_finite_scores():
    probabilities = PROBABILITIES.round(2)
    with np.errstate(divide="ignore"):
        log_probabilities = np.log(probabilities)
    for inputs in {"pred_probs": probabilities}, {"logits": log_probabilities}:
        issues = find_label_issues(LABELS, **inputs)
        assert np.isfinite(issues.scores).all()
        assert f1_score(LABELS != TRUE_LABELS, issues.flagged) > 0.95


@pytest.mark.parametrize("decimals", [3, 9])
def test_wide_probabilities_equal_their_logarithms(decimals):
    _, labels, logits = make_noisy_logits(6000, 200)
    probabilities = softmax(logits, 1).round(decimals)
    probabilities /= probabilities.sum(1, keepdims=True)
    logits = np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
    expected = compute_row_stats(torch.from_numpy(logits), torch.from_numpy(labels))
    actual = compute_probability_stats(PredictionMatrix(probabilities, "pred_probs"), labels)
    torch.testing.assert_close(actual, expected)


def test_noise_rate_sets_the_flagged_fraction():
    flagged = find_label_issues(LABELS, PROBABILITIES, noise_rate=0.05).flagged
    assert flagged.mean() == pytest.approx(0.05, abs=0.01)
    assert (LABELS != TRUE_LABELS)[flagged].all()


def test_class_noise_rates_identify_the_noisy_class():
    labels = np.where((TRUE_LABELS == 0) & (np.arange(len(LABELS)) % 3 == 0), 2, TRUE_LABELS)
    rates = find_label_issues(labels, PROBABILITIES).class_noise_rates
    np.testing.assert_allclose(rates, [0, 0, 0.25, 0], atol=0.05)


def replace_row(values, row, value):
    values = values.copy()
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pred_probs": LOGITS}, "pass logits or log-probabilities as logits="),
        ({"pred_probs": np.log(PROBABILITIES)}, "pass logits or log-probabilities as logits="),
        ({"pred_probs": 100 * PROBABILITIES}, "row 0 .* sum 100"),
        ({"logits": PROBABILITIES}, "pass probabilities as pred_probs="),
        ({"logits": PROBABILITIES.astype(np.float16)}, "pass probabilities as pred_probs="),
        ({"pred_probs": replace_row(PROBABILITIES, 7, np.nan)}, "row 7 has minimum nan"),
        ({"logits": replace_row(LOGITS, 7, np.nan)}, "row 7 has NaN"),
        ({"logits": replace_row(LOGITS, 7, -np.inf)}, "row 7 has NaN"),
        ({"logits": LOGITS[1:]}, "logits must have 2,000 rows like labels, got 1,999"),
        ({"logits": LOGITS[..., None]}, r"got \[2000, 4, 1\]"),
        ({"logits": LOGITS[:, :3]}, r"got 4 distinct values \(0, 1, 2, 3\)"),
        ({"logits": LOGITS, "pred_probs": PROBABILITIES}, "got both"),
        ({}, "got none"),
        ({"logits": LOGITS, "classes": [0, 1, 2, 4]}, "lacks 3"),
        ({"logits": LOGITS, "classes": [0, 1, 2]}, "classes must have 4 distinct values"),
        ({"logits": LOGITS, "noise_rate": 20}, "noise_rate"),
        ({"logits": LOGITS, "labels": np.eye(4)[LABELS]}, r"got shape \[2000, 4\]"),
        ({"logits": LOGITS, "labels": []}, r"got shape \[0\]"),
        ({"logits": LOGITS, "labels": replace_row(LABELS * 1.0, 7, np.nan)}, "at index 7"),
        ({"logits": LOGITS, "labels": ["a", None] * 1000}, "missing values, got 1,000"),
        ({"logits": LOGITS, "labels": ["a", np.nan] * 1000}, "missing values, got 1,000"),
        ({"logits": LOGITS, "labels": pd.array(["a", None] * 1000)}, "missing values, got 1,000"),
    ],
)
def test_invalid_input_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        find_label_issues(**{"labels": LABELS} | arguments)


def test_text_column_raises_type_error():
    with pytest.raises(TypeError, match="pred_probs must contain only numbers"):
        find_label_issues(LABELS, pd.DataFrame(PROBABILITIES).assign(id="a"))


@pytest.mark.parametrize("seed", range(5))
def test_noise_in_150_rows_is_flagged(seed):
    true_labels, labels, logits = (
        values[150 * seed : 150 * (seed + 1)] for values in make_noisy_logits(750, 3)
    )
    assert f1_score(labels != true_labels, find_label_issues(labels, logits=logits).flagged) > 0.85
    assert not find_label_issues(true_labels, logits=logits).flagged.any()


def test_tied_votes_find_flipped_labels():
    votes = np.round(5 * softmax(2 * LOGITS, 1))
    issues = find_label_issues(LABELS, votes / votes.sum(1, keepdims=True))
    assert f1_score(LABELS != TRUE_LABELS, issues.flagged) > 0.95


def test_tied_votes_on_overlapping_classes_are_not_flagged():
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.3, 0.7, 3000)
    labels = rng.random(3000) < probabilities
    assert not find_label_issues(labels, rng.binomial(4, probabilities) / 4).flagged.any()


@pytest.mark.parametrize("class_count", [2, 3, 4, 10, 200])
def test_uniform_predictions_flag_nothing(class_count):
    labels = np.random.default_rng(0).integers(class_count, size=2000)
    probabilities = np.full((2000, class_count), 1 / class_count)
    assert not find_label_issues(labels, probabilities).flagged.any()


def make_confused_predictions(tercile_rates, class_sizes):
    """Return labels and logits that disagree at `tercile_rates`, always on the next class."""
    labels, logits = [], []
    for predicted, size in enumerate(class_sizes):
        runner_up = (predicted + 1) % len(class_sizes)
        for gap, rate in zip((2.0, 1.5, 1.0), tercile_rates, strict=True):
            row = np.full(len(class_sizes), -4.0)
            row[[predicted, runner_up]] = gap, 0
            logits += [row] * (size // 3)
            labels += [runner_up if i < rate * size / 3 else predicted for i in range(size // 3)]
    return np.array(labels), np.array(logits)


@pytest.mark.parametrize(
    ("tercile_rates", "class_sizes", "has_noise"),
    [
        pytest.param((0.25, 0.27, 0.48), (60, 60, 60, 60), True, id="low plateau"),
        pytest.param((0.44, 0.47, 0.6), (60, 60, 60, 60), False, id="high plateau"),
        pytest.param((0.43, 0.52, 0.64), (300, 300, 300, 300), False, id="high slope"),
        pytest.param((0.25, 0.27, 0.45), (120, 15, 90, 15), False, id="absorbed classes"),
    ],
)
def test_weak_model_needs_low_plateau_and_equal_marginals(tercile_rates, class_sizes, has_noise):
    labels, logits = make_confused_predictions(tercile_rates, class_sizes)
    assert find_label_issues(labels, logits=logits).flagged.any() == has_noise


def test_noise_that_the_model_has_learned_is_flagged():
    rng = np.random.default_rng(0)
    labels = (TRUE_LABELS + (rng.random(len(LABELS)) < 0.3)) % 4
    noisy_logits = np.log(0.7 * PROBABILITIES + 0.3 * np.roll(PROBABILITIES, 1, axis=1))
    issues = find_label_issues(labels, logits=noisy_logits + rng.normal(0, 0.5, LOGITS.shape))
    is_wrong = labels != TRUE_LABELS
    assert f1_score(is_wrong, issues.predicted_labels != labels) < 0.85
    assert f1_score(is_wrong, issues.flagged) > 0.93


def test_noise_that_the_model_was_trained_on_is_flagged():
    _, labels, logits = make_noisy_logits(5000, 20)
    logits[np.arange(5000), labels] += 1.5  # so that wrong labels are rare among confident rows
    is_wrong = labels != np.arange(5000) % 20
    assert f1_score(is_wrong, find_label_issues(labels, logits=logits).flagged) > 0.97


def test_class_noise_rates_match_the_true_rates():
    rng = np.random.default_rng(0)
    issues = find_label_issues(LABELS, logits=LOGITS + rng.normal(0, 1.5, LOGITS.shape))
    class_sizes = np.bincount(LABELS)
    expected_rates = np.bincount(LABELS, LABELS != TRUE_LABELS) / class_sizes
    np.testing.assert_allclose(issues.class_noise_rates, expected_rates, atol=0.04)
    assert issues.noise_rate == pytest.approx(issues.class_noise_rates @ class_sizes / len(LABELS))


def test_observe_removes_nothing_on_the_evidence_of_an_audit_alone():
    true_labels, labels, logits = make_noisy_logits(45, 3)
    bdr = fastbdr.BDR(len(labels))
    bdr.observe(logits, labels, np.arange(len(labels)))
    bdr.step()
    assert f1_score(labels != true_labels, bdr.flagged) > 0.8
    assert bdr.keep.all()


@pytest.mark.parametrize("class_count", [2, 200])
def test_exact_predictions_flag_nothing(class_count):
    labels = np.arange(400) % class_count
    issues = find_label_issues(labels, np.eye(class_count)[labels])
    assert not issues.flagged.any()
    np.testing.assert_array_equal(issues.predicted_labels, labels)


@given(
    sample_count=st.integers(1, 60),
    class_count=st.integers(2, 5),
    strength=st.sampled_from([-9, 0, 3, 1e6]),
    noise_rate=st.sampled_from([None, 0, 0.3, 1]),
    seed=st.integers(0, 99),
)
def test_degenerate_inputs_give_valid_results(
    sample_count, class_count, strength, noise_rate, seed
):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=sample_count)
    logits = rng.integers(-2, 0, (sample_count, class_count)).astype(float)
    logits[np.arange(sample_count), labels] += strength * (rng.random(sample_count) < 0.8)
    issues = find_label_issues(labels, logits=logits, noise_rate=noise_rate)
    assert np.isfinite(issues.scores).all()
    assert 0 <= issues.noise_rate <= 1
    np.testing.assert_array_equal(issues.suggested_labels != labels, issues.flagged)
    if noise_rate is not None:
        assert issues.flagged.sum() <= round(noise_rate * sample_count)
