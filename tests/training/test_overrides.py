"""The user's settings and overrides, and the results that a run exposes."""

import copy
import logging
import threading

import numpy as np
import pandas as pd
import pytest
import torch

import fastbdr
from tests import helpers

POLICIES = pytest.mark.parametrize("policy", [fastbdr.Auto(), fastbdr.Periodic(every_epochs=2)])


def train_bdr(prepare=lambda bdr: None, **options):
    data, is_flipped = helpers.make_blobs()
    bdr = fastbdr.BDR(data, seed=0, **options)
    prepare(bdr)
    helpers.train_model(bdr, helpers.SlicingLoader(bdr, data))
    return bdr, is_flipped


@POLICIES
def test_remove_false_only_scores_and_flags(policy):
    bdr, is_flipped = train_bdr(policy=policy, remove=False)
    assert bdr.keep.all()
    assert bdr.history[-1].flagged == bdr.flagged.sum() > 20
    assert is_flipped[bdr.flagged].float().mean() > 0.9
    assert is_flipped[[suspect.index for suspect in bdr.suspects(20)]].all()


@POLICIES
def test_max_removed_selects_highest_scores(policy):
    bdr, is_flipped = train_bdr(policy=policy, max_removed=0.05)
    assert (~bdr.keep).sum() == 30
    assert is_flipped[~bdr.keep].all()


@POLICIES
def test_overrides_take_precedence_over_policy(policy):
    is_flipped = helpers.make_blobs()[1]
    wrong, right = is_flipped.nonzero()[:5], (~is_flipped).nonzero()[:5]
    bdr, _ = train_bdr(lambda bdr: (bdr.protect(wrong), bdr.exclude(right)), policy=policy)
    assert bdr.keep[wrong].all()
    assert bdr.weights(right[:, 0]).tolist() == [0] * 5


@pytest.mark.parametrize(
    "container", [list, np.array, lambda ids: pd.Series(ids, range(600, 0, -1))]
)
def test_suspects_carry_ids_and_both_labels(container):
    bdr, _ = train_bdr(ids=container([f"file{i}" for i in range(600)]))
    suspect = bdr.suspects(1)[0]
    assert (suspect.id, suspect.predicted) == (
        f"file{suspect.index}",
        suspect.index % helpers.CLASS_COUNT,
    )
    assert suspect.label != suspect.predicted
    assert suspect.score == bdr.scores.max()


def test_each_step_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "fastbdr"):
        bdr, _ = train_bdr()
    assert caplog.messages == [str(entry) for entry in bdr.history]
    assert bdr.history[-1].reason in caplog.messages[-1]
    assert bdr.history[-1].removed == (~bdr.keep).sum()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fastbdr.BDR(0), ValueError, "from 1 to.*got 0"),
        (lambda: fastbdr.BDR(10**12), ValueError, "4,294,967,296 samples"),
        (lambda: fastbdr.BDR(iter([])), TypeError, "with a length"),
        (lambda: fastbdr.BDR(5, policy="auto"), TypeError, "policy must be"),
        (lambda: fastbdr.BDR(5, max_removed=20), ValueError, "max_removed"),
        (lambda: fastbdr.BDR(5, ids="ab"), ValueError, "ids must have 5 entries, got 2"),
        (lambda: fastbdr.BDR(5).dataset, AttributeError, "no dataset"),
        (lambda: fastbdr.BDR(5).exclude([5]), IndexError, "5 is out of range"),
        (lambda: fastbdr.BDR(2).protect([True, False]), TypeError, "nonzero"),
        (lambda: fastbdr.BDR(2, ids=["a", "b"]).locate(["c"]), KeyError, "'c' is not in ids"),
        (lambda: fastbdr.BDR(2, ids=["a", "a"]).locate(["a"]), ValueError, "must be unique"),
        (lambda: fastbdr.BDR(5, sampler=iter([])), TypeError, "must have a length"),
        (lambda: fastbdr.BDR(5, sampler=[[0, 1]]).indices(), TypeError, "got batches"),
        (lambda: fastbdr.BDR(5, sampler=[7]).indices(), IndexError, "7 is out of range"),
    ],
)
def test_invalid_argument_raises(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_dataset_is_not_modified():
    data, _ = helpers.make_blobs()
    bdr = fastbdr.BDR(data, skip_learned=True)
    helpers.train_model(bdr, torch.utils.data.DataLoader(bdr.dataset, 32, sampler=bdr.sampler))
    torch.testing.assert_close(data.tensors, helpers.make_blobs()[0].tensors, rtol=0, atol=0)


@POLICIES
def test_reading_results_changes_no_later_result(policy):
    dataset, _ = helpers.make_blobs()

    def train(read_results):
        bdr = fastbdr.BDR(dataset, policy=policy, skip_learned=True, seed=0)
        model, optimizer = helpers.make_model_and_optimizer()
        for _ in range(5):
            for index in torch.randperm(600).split(100):
                x, y = dataset[index]
                helpers.run_optimizer_step(optimizer, bdr.cross_entropy(model(x), y, index))
                read_results(bdr)
            bdr.step()
        return bdr.keep, model.weight

    def read_all(bdr):
        weights = bdr.weights(torch.arange(600))
        return bdr.indices(), list(bdr.sampler), bdr.flagged, bdr.scores, bdr.state_dict(), weights

    torch.testing.assert_close(train(read_all), train(lambda bdr: None), rtol=0, atol=0)


def test_flagged_includes_the_batches_since_the_last_step():
    dataset, is_flipped = helpers.make_blobs()
    x, y = dataset.tensors
    bdr = fastbdr.BDR(dataset)
    assert not bdr.flagged.any()
    bdr.observe(2 * x[:, : helpers.CLASS_COUNT], y, torch.arange(600))
    helpers.assert_noise_removed(~bdr.flagged, is_flipped)
    assert bdr.keep.all()


def test_deepcopy_shares_the_dataset_and_copies_the_state():
    dataset, _ = helpers.make_blobs()
    dataset.lock = threading.Lock()  # cannot be copied
    bdr = fastbdr.BDR(dataset, sampler=torch.utils.data.RandomSampler(dataset))
    duplicate = copy.deepcopy(bdr)
    duplicate.exclude(0)
    helpers.train_model(duplicate, helpers.SlicingLoader(duplicate, dataset), 1)
    assert duplicate.dataset.lock is dataset.lock
    assert (bdr.keep.all(), bdr.history, bdr.sampler.epoch) == (True, [], 0)


@pytest.mark.parametrize("length", [5, 20])
def test_changed_dataset_length_raises_value_error(length):
    samples = [torch.zeros(1)] * 10
    bdr = fastbdr.BDR(samples)
    loader = torch.utils.data.DataLoader(bdr.dataset, sampler=bdr.sampler)
    samples[:] = samples[:1] * length
    for call in bdr.indices, bdr.step, lambda: next(iter(loader)):
        with pytest.raises(ValueError, match=f"length must stay 10, got {length}"):
            call()


def test_sample_count_beyond_the_memory_raises_value_error(monkeypatch, tmp_path):
    limit_file = tmp_path / "memory.max"
    limit_file.write_text("100000000\n")
    monkeypatch.setattr("fastbdr.training.sizing._CGROUP_MEMORY_LIMIT", limit_file)
    assert len(fastbdr.BDR(100_000).sampler) == 100_000
    with pytest.raises(ValueError, match=r"fit in 0\.1 GB of memory.*got 10,000,000"):
        fastbdr.BDR(10_000_000)
