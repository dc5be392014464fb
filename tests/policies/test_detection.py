"""The statistics behind Auto, against values computed by hand or by another library."""

import math

import pytest
import torch
from sklearn.metrics import cohen_kappa_score

from fastbdr.ops.cross_entropy import compute_row_stats
from fastbdr.policies import detection
from fastbdr.policies.confidence import (
    DisagreementTable,
    assign_terciles,
    compute_confidence,
    tabulate_disagreement,
)
from fastbdr.policies.detection import NoiseStatus
from fastbdr.policies.logit_adjustment import estimate_balancing_exponent, remove_class_bias
from fastbdr.policies.noise_rate import estimate_noise_rates, find_learned_classes
from fastbdr.policies.transitions import NoiseTransitionEstimate
from tests.policies.helpers import flip_labels, make_logits


def make_table(rates, runner_up_rates, cell_size=1000):
    """Return a table of balanced classes, each with its own three disagreement rates."""
    rates = torch.tensor(rates, dtype=torch.float64)
    row_counts = torch.full_like(rates, cell_size)
    runner_up_sums = row_counts * torch.tensor(runner_up_rates)
    return DisagreementTable(row_counts, row_counts * rates, runner_up_sums, row_counts.sum(1))


def test_confidence_is_top_log_probability():
    logits = 3 * torch.randn(200, 5)
    rows = compute_row_stats(logits, torch.randint(5, (200,)))
    expected = logits.log_softmax(1).amax(1)
    torch.testing.assert_close(compute_confidence(rows), expected, atol=1e-5, rtol=0)


def test_terciles_are_within_class_and_ties_go_to_the_top():
    confidence = -torch.tensor([6.0, 5, 4, 3, 2, 1, 9, 9, 9])
    terciles = assign_terciles(confidence, torch.tensor([0] * 6 + [2] * 3), class_count=4)
    assert terciles.tolist() == [2, 2, 1, 1, 0, 0, 0, 0, 0]


def test_table_sums_rows_by_predicted_class():
    logits, target = torch.randn(300, 4), torch.randint(4, (300,))
    table = tabulate_disagreement(compute_row_stats(logits, target), 4)
    predicted, runner_up = logits.argmax(1), logits.double().softmax(1).topk(2).values[:, 1]
    assert table.row_counts.sum(1).tolist() == predicted.bincount().tolist()
    assert table.disagreement_counts.sum() == (predicted != target).sum()
    torch.testing.assert_close(
        table.runner_up_sums.sum(1), predicted.bincount(runner_up), atol=1e-4, rtol=0
    )


def test_kappa_ratio_is_cohens_kappa_where_anchors_all_agree():
    target = torch.arange(3000) % 3
    logits = 4 * torch.eye(3)[target] + 1.2 * torch.randn(3000, 3)
    table = tabulate_disagreement(compute_row_stats(logits, target), 3)
    assert table.disagreement_counts[:, 0].sum() == 0
    expected = cohen_kappa_score(target, logits.argmax(1))
    assert detection.compute_kappa_ratio(table) == pytest.approx(expected)


def test_excess_z_of_two_classes_is_binomial():
    table = make_table([[0.1, 0.3, 0.5]], [0.04, 0.3, 0.5])
    expected = (100 - 40) / math.sqrt(100 * 0.9 + 1)
    assert float(detection.compute_excess_z(table, 2)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rates", "runner_up_rates", "expected"),
    [
        ([[0.0, 0.01, 0.1]] * 2, [0.001, 0.01, 0.1], NoiseStatus.NO_EXCESS),
        ([[0.06, 0.16, 0.35]] * 2, [0.06, 0.16, 0.35], NoiseStatus.NO_EXCESS),
        ([[0.28, 0.36, 0.46]] * 2, [0.28, 0.36, 0.46], NoiseStatus.OVERLAP),
        ([[0.2, 0.2, 0.25]] * 2, [0.12, 0.2, 0.33], NoiseStatus.NOISY),
        ([[0.3, 0.3, 0.4]] + [[0.0, 0.0, 0.1]] * 49, [0.001, 0.01, 0.1], NoiseStatus.NOISY),
        ([[0.2, 0.3, 0.4], [0.1, 0.25, 0.45], [0, 0, 0.1]], [0.2, 0.2, 0.3], NoiseStatus.NO_EXCESS),
        ([[0.54, 0.66, 0.77]] * 10, [0.18, 0.2, 0.2], NoiseStatus.SUSPECTED),
        ([[0.68, 0.71, 0.74]] * 7, [0.2, 0.2, 0.2], NoiseStatus.OVERLAP),
    ],
    ids=[
        "clean",
        "calibrated",
        "overlap",
        "plateau",
        "one class",
        "two of three overlap",
        "weak model",
        "near chance",
    ],
)
def test_detect_noise(rates, runner_up_rates, expected):
    assert detection.detect_noise(make_table(rates, runner_up_rates)) == expected


def test_uniform_noise_is_removed_under_a_weaker_model_than_other_noise():
    table = make_table([[0.4, 0.6, 0.75]] * 30, [0.1, 0.2, 0.2])
    assert 0.62 < detection.compute_kappa_ratio(table) < 0.72
    assert detection.detect_noise(table, is_uniform=True) == NoiseStatus.NOISY
    assert detection.detect_noise(table) == NoiseStatus.SUSPECTED


@pytest.mark.parametrize(("other_rates", "expected"), [([0, 0, 0.01], True), ([0, 0, 0.2], False)])
def test_structural_zeros_need_a_class_without_errors(other_rates, expected):
    table = make_table([[0.25, 0.25, 0.25], other_rates], [0.1, 0.1, 0.1])
    assert detection.has_structural_zeros(table) == expected


@pytest.mark.parametrize("exponent", [0, 0.5, 1])
def test_balancing_exponent_is_recovered_from_biased_logits(exponent):
    logits = 2 * torch.randn(20_000, 3) + torch.tensor([4.0, 1, 0])
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    counts = labels.bincount().float()
    rows = compute_row_stats(logits - exponent * counts.log(), labels)
    assert estimate_balancing_exponent(rows, counts) == exponent


@pytest.mark.parametrize(("runner_up_bonus", "expected"), [(0, True), (4, False)])
def test_uniform_noise_needs_labels_below_runner_up(runner_up_bonus, expected):
    true_labels = torch.arange(20_000) % 20
    labels, _ = flip_labels(true_labels, 0.1)
    logits = make_logits(true_labels, 20) + runner_up_bonus * torch.eye(20)[labels]
    logits[labels == true_labels] += torch.eye(20)[true_labels][labels == true_labels] * -4
    assert detection.has_uniform_noise(compute_row_stats(logits, labels)) == expected


@pytest.mark.parametrize("noise_rate", [0.05, 0.4])
def test_noise_rate_estimate_matches_flipped_fraction(noise_rate):
    true_labels = torch.arange(20_000) % 10
    labels, is_wrong = flip_labels(true_labels, noise_rate)
    rows = compute_row_stats(make_logits(true_labels, 10), labels)
    predicted = rows.get_predicted_label().long()
    tercile = assign_terciles(compute_confidence(rows), predicted, 10)
    rates = estimate_noise_rates(rows.margin, rows.top2_gap, predicted, tercile)
    assert rates.overall == pytest.approx(float(is_wrong.float().mean()), abs=0.02)


def test_class_without_agreement_is_not_learned():
    margin = torch.tensor([-1.0, -1, -1, 1, 1, 1])
    is_learned = find_learned_classes(margin, torch.tensor([0, 0, 1, 1, 2, 2]), 3)
    assert is_learned.tolist() == [True, True, False]


def test_lift_is_high_only_for_observed_transition():
    predicted = torch.arange(3000) % 5
    labels = predicted.masked_fill((predicted == 1) & (torch.rand(3000) < 0.4), 3)
    transitions = NoiseTransitionEstimate(predicted, labels, 5, torch.device("cpu"))
    forward, reverse = transitions.compute_log_lift(torch.tensor([1, 3]), torch.tensor([3, 1]))
    assert float(forward) == pytest.approx(math.log(5 * 4), abs=0.05)
    assert reverse < -3


def test_class_bias_removal_is_exact_for_two_classes():
    logits, target, weight = torch.randn(100, 2), torch.randint(2, (100,)), torch.tensor([1.0, 9])
    actual = remove_class_bias(compute_row_stats(logits + weight.log(), target), weight)
    torch.testing.assert_close(actual, compute_row_stats(logits, target), atol=1e-4, rtol=0)
