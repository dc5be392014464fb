"""`skip_learned`."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import fastbdr
from fastbdr.training.importance_sampling import (
    LOGITS_BUDGET,
    LOSSES_BUDGET,
    MIN_PROBABILITY,
    compute_inclusion_probability,
    select_smallest,
)
from tests import helpers

SAMPLE_COUNT = 20_000
ALL_INDICES = torch.arange(SAMPLE_COUNT)
# The log-odds of the label, for a model that classifies nearly every sample correctly.
LOG_ODDS = torch.randn(SAMPLE_COUNT, generator=torch.Generator().manual_seed(0)) * 2 + 6


def record_batch(bdr, index, log_odds=LOG_ODDS):
    logits = F.pad(log_odds[index, None], (0, 1)).requires_grad_()
    bdr.cross_entropy(logits, torch.zeros_like(index), index)


def run_epochs(bdr, epoch_count, log_odds=LOG_ODDS, batch_size=100):
    for _ in range(epoch_count):
        for index in bdr.indices().split(batch_size):
            record_batch(bdr, index, log_odds)
        bdr.step()
    return bdr


def make_bdr(**options):
    return fastbdr.BDR(SAMPLE_COUNT, **{"skip_learned": True, "remove": False, "seed": 0} | options)


def test_epoch_omits_most_samples_and_little_gradient():
    indices = run_epochs(make_bdr(), 3).indices()
    norms = torch.sigmoid(-LOG_ODDS)
    assert len(indices.unique()) == len(indices) < 0.45 * SAMPLE_COUNT
    expected = LOGITS_BUDGET.fraction * (1 - MIN_PROBABILITY)
    assert float(1 - norms[indices].sum() / norms.sum()) == pytest.approx(expected, abs=0.003)


def test_epoch_is_at_least_half_as_long_as_previous():
    assert len(run_epochs(make_bdr(), 1).sampler) == SAMPLE_COUNT // 2


def test_weights_stay_one():
    bdr = run_epochs(make_bdr(), 2)
    assert bdr.weights(ALL_INDICES).tolist() == [1] * SAMPLE_COUNT


@pytest.mark.parametrize("batch_size", [100, 128, 7001, SAMPLE_COUNT])
def test_epoch_fills_last_batch(batch_size):
    assert len(run_epochs(make_bdr(), 2, batch_size=batch_size).sampler) % batch_size == 0


def test_each_epoch_draws_other_learned_samples():
    bdr = run_epochs(make_bdr(), 2)
    first, second = (set(run_epochs(bdr, 1).indices().tolist()) for _ in range(2))
    assert len(first) == len(second)
    assert len(first - second) > 0.8 * MIN_PROBABILITY * (SAMPLE_COUNT - len(first))


def test_forgetting_suspends_skipping_until_it_ends():
    bdr = run_epochs(make_bdr(), 1)
    forgotten = LOG_ODDS.where((ALL_INDICES % 10 > 0) | (LOG_ODDS < 6), -1)
    assert len(run_epochs(bdr, 1, forgotten).sampler) == SAMPLE_COUNT
    assert len(run_epochs(bdr, 2).sampler) < 0.45 * SAMPLE_COUNT


def test_underfitted_model_skips_nothing():
    assert len(run_epochs(make_bdr(), 2, LOG_ODDS - 6.5).sampler) == SAMPLE_COUNT


def test_hard_rare_class_suspends_skipping():
    target = (ALL_INDICES % 50 == 0).long()
    logits = F.pad(LOG_ODDS.where(target == 0, 0)[:, None], (0, 1)).requires_grad_()
    bdr = make_bdr()
    for _ in range(2):
        for index in bdr.indices().split(100):
            bdr.cross_entropy(logits[index], target[index], index)
        bdr.step()
    assert len(bdr.sampler) == SAMPLE_COUNT


def test_unrecorded_samples_are_drawn():
    bdr = make_bdr()
    for index in ALL_INDICES[:5000].split(100):
        record_batch(bdr, index)
    bdr.step()
    assert len(bdr.sampler) < 18_000
    assert torch.isin(ALL_INDICES[5000:], bdr.indices()).all()


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_squared_errors_keep_their_gradient_at_any_scale(scale):
    residuals, bdr = torch.randn(SAMPLE_COUNT).abs() ** 2, make_bdr()
    for _ in range(2):
        for index in bdr.indices().split(100):
            bdr.record(scale * residuals[index] ** 2, index)
        bdr.step()
    assert len(bdr.sampler) < 0.8 * SAMPLE_COUNT
    assert residuals[bdr.indices()].sum() > (1 - LOSSES_BUDGET.fraction) * residuals.sum()


@pytest.mark.parametrize(
    "losses",
    [0 * LOG_ODDS.abs(), 0 * LOG_ODDS + 1, LOG_ODDS - 6, LOG_ODDS * torch.nan],
    ids=["zero", "equal", "negative", "nan"],
)
def test_uninformative_losses_skip_nothing(losses):
    bdr = make_bdr()
    for index in ALL_INDICES.split(100):
        bdr.record(losses[index], index)
    bdr.step()
    assert len(bdr.sampler) == SAMPLE_COUNT


def test_select_smallest_does_not_split_ties():
    norms = np.array([4, 0.5, 1, 1, 1, 2.5], np.float32)
    assert select_smallest(norms, 0.3).tolist() == [False, True, False, False, False, False]
    assert select_smallest(norms, 0.4).tolist() == [False, True, True, True, True, False]


@pytest.mark.parametrize(("excess", "expected"), [(0, MIN_PROBABILITY), (0.25, 0.5), (0.5, 1)])
def test_inclusion_probability_follows_excess(excess, expected):
    # Of two learned samples, the recorded one stands for both.
    learned_norm = 2 * LOGITS_BUDGET.max_per_sample * (1 + excess)
    norms = np.array([learned_norm, 0, 1, 1], np.float32)
    was_learned, is_recorded = np.array([[1, 1, 0, 0], [1, 0, 1, 1]], bool)
    actual = compute_inclusion_probability(norms, was_learned, is_recorded, LOGITS_BUDGET, 1)
    assert actual == pytest.approx(expected, abs=1e-5)


def test_removal_works_with_skipping():
    data, is_flipped = helpers.make_blobs()
    bdr = fastbdr.BDR(data, skip_learned=True)
    helpers.train_model(bdr, helpers.SlicingLoader(bdr, data), 10)
    helpers.assert_noise_removed(bdr.keep, is_flipped)
    assert len(bdr.sampler) < 0.9 * len(data)
    assert not bdr.weights(torch.arange(600))[~bdr.keep].any()


@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(torch.optim.SGD, lr=0.03, momentum=0.9),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        partial(torch.optim.Adam, lr=0.003),
    ],
    ids=["sgd-0.03", "sgd-0.1", "adam"],
)
def test_skipping_preserves_quality_on_digits(make_optimizer):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, is_test = ((x - x.mean()) / x.std()).float(), torch.arange(len(y)) % 3 == 0
    train_x, train_y = x[~is_test], y[~is_test]

    def compute_metrics(skip_learned, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        optimizer = make_optimizer(model.parameters(), fused=True)
        bdr = fastbdr.BDR(len(train_y), seed=seed, remove=False, skip_learned=skip_learned)
        for _ in range(15):
            for index in bdr.indices().split(40):
                loss = bdr.cross_entropy(model(train_x[index]), train_y[index], index)
                helpers.run_optimizer_step(optimizer, loss)
            bdr.step()
        logits = model(x[is_test]).detach()
        accuracy = (logits.argmax(1) == y[is_test]).float().mean()
        return accuracy, F.cross_entropy(logits, y[is_test]), len(bdr.sampler) / len(train_y)

    plain, skipped = (
        torch.tensor([compute_metrics(skip_learned, seed) for seed in range(3)])
        for skip_learned in (False, True)
    )
    accuracy, log_loss, epoch_fraction = skipped.mean(0)
    spread = plain.amax(0) - plain.amin(0)
    assert accuracy >= plain[:, 0].mean() - max(0.005, spread[0])
    assert log_loss <= plain[:, 1].mean() + max(0.03 * plain[:, 1].mean(), spread[1])
    assert epoch_fraction < 0.9
