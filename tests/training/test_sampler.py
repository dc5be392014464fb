"""The order of an epoch, and PacedSchedule."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import fastbdr
from fastbdr import _native
from tests import helpers


@given(st.integers(0, 5000), st.integers(0, 2**64 - 1), st.integers(0, 9), st.integers(1, 9))
def test_shard_is_a_slice_of_one_permutation(size, seed, first, stride):
    whole = _native.compute_permutation(size, seed, 3, 0, 1)
    assert sorted(whole) == list(range(size))
    assert (
        _native.compute_permutation(size, seed, 3, first, stride).tolist()
        == whole[first::stride].tolist()
    )


def test_permutation_of_a_stored_seed_is_stable():
    assert _native.compute_permutation(10, 1, 2, 0, 1).tolist() == [7, 5, 9, 0, 3, 8, 6, 2, 4, 1]
    assert _native.compute_permutation(2**32, 1, 2, 5, 2**30).tolist() == [
        747506887,
        887287753,
        3083690537,
        1944985126,
    ]


def test_permutations_are_uniform():
    counts = Counter(
        tuple(_native.compute_permutation(4, 0, epoch, 0, 1)) for epoch in range(24_000)
    )
    assert len(counts) == 24
    assert all(850 < count < 1150 for count in counts.values())


def test_gaps_between_consecutive_indices_are_uniform():
    orders = (_native.compute_permutation(5000, 0, epoch, 0, 1) for epoch in range(100))
    gaps = np.bincount(np.concatenate([np.diff(order) % 5000 for order in orders]))[1:]
    assert gaps.var() == pytest.approx(gaps.mean(), rel=0.1)  # as for Poisson counts


def test_order_depends_only_on_seed_and_epoch():
    bdr = fastbdr.BDR(50, seed=1)
    first = list(bdr.sampler)
    assert (
        first
        == list(bdr.sampler)
        == bdr.indices().tolist()
        == list(fastbdr.BDR(50, seed=1).sampler)
    )
    assert first != list(fastbdr.BDR(50, seed=2).sampler)
    bdr.record(torch.ones(50), bdr.indices())
    bdr.step()
    assert list(bdr.sampler) != first


def test_set_epoch_only_advances():
    sampler = fastbdr.BDR(50, seed=1).sampler
    first = list(sampler)
    sampler.set_epoch(3)
    later = list(sampler)
    sampler.set_epoch(0)
    assert (sampler.epoch, list(sampler)) == (3, later)
    assert later != first


@pytest.mark.parametrize(("policy", "shrinks"), [(None, False), (fastbdr.Periodic(0.5, 3), True)])
def test_epochs_shrink_only_under_permanent_removal(policy, shrinks):
    data, _ = helpers.make_blobs()
    bdr = fastbdr.BDR(data, policy=policy)
    helpers.train_model(bdr, helpers.SlicingLoader(bdr, data))
    assert not bdr.keep.all()
    assert bdr.epochs_shrink == shrinks
    expected = bdr.keep.nonzero()[:, 0] if shrinks else torch.arange(600)
    assert sorted(bdr.sampler) == expected.tolist()
    assert len(bdr.sampler) == len(expected)


@pytest.mark.parametrize(("accumulation", "drop_last"), [(1, False), (3, False), (2, True)])
def test_paced_schedule_completes_on_the_last_step(accumulation, drop_last):
    bdr, (model, optimizer) = (
        fastbdr.BDR(helpers.make_blobs(noise_rate=0)[0], skip_learned=True),
        helpers.make_model_and_optimizer(),
    )
    loader = DataLoader(bdr.dataset, 16, sampler=bdr.sampler, drop_last=drop_last)
    total = 6 * -(-len(loader) // accumulation)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=total)
    schedule, steps = fastbdr.PacedSchedule(cycle, loader, accumulation), 0
    for _ in range(6):
        for number, (index, (x, y)) in enumerate(loader, 1):
            bdr.cross_entropy(model(x), y, index).backward()
            if number % accumulation == 0 or number == len(loader):
                optimizer.step(), optimizer.zero_grad(), schedule.step()
                steps += 1
        bdr.step()
    assert steps < 0.9 * total
    assert cycle.last_epoch == total
    assert schedule.get_last_lr()[0] < 1e-3
