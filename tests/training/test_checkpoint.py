"""Saving a run, and resuming it."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import fastbdr
from fastbdr.training.checkpoint import FORMAT, pack_state
from tests import helpers

SETTINGS = {
    "default": dict,
    "skip_learned": lambda: {"skip_learned": True},
    "classic": lambda: {"policy": fastbdr.Classic(every_batches=7, start=0.3)},
    "periodic": lambda: {"policy": fastbdr.Periodic(every_epochs=2)},
    "own sampler": lambda: {"sampler": WeightedRandomSampler([1] * 600, 500), "skip_learned": True},
}


def train_with_checkpoints(make_settings, seed, checkpoint=None):
    """Return the BDR, the model, and a checkpoint after every batch and every step."""
    bdr = fastbdr.BDR(helpers.make_blobs()[0], seed=seed, **make_settings())
    model, optimizer = helpers.make_model_and_optimizer()
    loader = DataLoader(bdr.dataset, 100, sampler=bdr.sampler)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5, 5 * len(loader))
    schedule = fastbdr.PacedSchedule(decay, loader)
    parts, checkpoints = (bdr, model, optimizer, schedule), []
    for part, state in zip(parts, checkpoint or (), strict=False):
        part.load_state_dict(state)

    def save_checkpoint():
        if checkpoint is None:
            checkpoints.append(helpers.round_trip_state([part.state_dict() for part in parts]))

    for _ in range(bdr.sampler.epoch, 5):
        for index, (x, y) in loader:
            helpers.run_optimizer_step(optimizer, bdr.cross_entropy(model(x), y, index))
            schedule.step()
            save_checkpoint()
        bdr.step()
        save_checkpoint()
    return bdr, model, checkpoints


def train_bdr(**settings):
    dataset, _ = helpers.make_blobs()
    bdr = fastbdr.BDR(dataset, **settings)
    helpers.train_model(bdr, helpers.SlicingLoader(bdr, dataset))
    assert not bdr.keep.all()
    return bdr


@pytest.mark.parametrize("name", SETTINGS)
def test_resumed_run_equals_uninterrupted_run(name):
    bdr, model, checkpoints = train_with_checkpoints(SETTINGS[name], 0)
    assert not bdr.keep.all()
    for checkpoint in checkpoints[1::2]:
        resumed, resumed_model, _ = train_with_checkpoints(SETTINGS[name], 99, checkpoint)
        assert torch.equal(resumed.keep, bdr.keep)
        assert torch.equal(resumed.scores, bdr.scores)
        assert torch.equal(resumed_model.weight, model.weight)
        assert resumed.history == bdr.history


def test_state_shares_no_memory_with_either_bdr(device):
    bdr, second, third = (fastbdr.BDR(4) for _ in range(3))
    bdr.exclude(1)
    bdr.record(torch.ones(4, device=device), torch.arange(4))
    state = bdr.state_dict()
    bdr.exclude(2)
    second.load_state_dict(state)
    second.exclude(3)
    second.step()
    third.load_state_dict(state)
    assert second.keep.tolist() == [True, False, True, False]
    assert third.keep.tolist() == [True, False, True, True]


def edit_contents(state, section, /, **entries):
    """Return a state with replaced entries and a valid checksum."""
    contents, _ = state["payload"]
    return pack_state(contents | {section: contents[section] | entries})


def flip_bit(state):
    state["payload"][0]["store"]["row_stats"]["loss"].view(torch.int32)[5] ^= 1
    return state


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda s: fastbdr.BDR(601).state_dict(), "600 samples, got 601"),
        (lambda s: fastbdr.BDR(600, ids=range(1, 601)).state_dict(), "ids differ"),
        (lambda s: fastbdr.BDR(600, policy=fastbdr.Classic()).state_dict(), "Auto, got Classic"),
        (lambda s: s | {"format": FORMAT + 1}, f"got {FORMAT + 1}: upgrade"),
        (lambda s: {"model": s}, "has no format"),
        (lambda s: {"format": FORMAT}, "damaged.*no 'payload'"),
        (flip_bit, "damaged.*checksum"),
        (lambda s: edit_contents(s, "policy", state={}), r"damaged.*policy\.state.*keys"),
        (lambda s: edit_contents(s, "store", keep_mask=torch.ones(600)), "damaged.*keep_mask"),
        (lambda s: edit_contents(s, "sampler", offset=-1), "damaged.*offset"),
        (lambda s: edit_contents(s, "sampler", completed=torch.tensor([600])), "damaged.*599"),
    ],
)
def test_invalid_state_raises_value_error_and_changes_nothing(corrupt, message):
    bdr = train_bdr(ids=torch.arange(600))
    expected = bdr.keep, bdr.scores, bdr.indices()
    with pytest.raises(ValueError, match=message):
        bdr.load_state_dict(corrupt(fastbdr.BDR(600).state_dict()))
    torch.testing.assert_close((bdr.keep, bdr.scores, bdr.indices()), expected, rtol=0, atol=0)
    assert len(bdr.history) == 6


def test_ids_match_across_container_types():
    bdr = fastbdr.BDR(3, ids=[7, 8, 9], seed=1)
    bdr.load_state_dict(fastbdr.BDR(3, ids=torch.tensor([7, 8, 9]), seed=2).state_dict())
    assert bdr.sampler.seed == 2


@pytest.mark.parametrize("sampler", [None, WeightedRandomSampler([1] * 20 + [0] * 80, 100)])
def test_two_losses_of_one_batch_count_once(sampler):
    bdr = fastbdr.BDR(100, seed=np.int64(3), sampler=sampler)
    completed, remaining = bdr.indices().split([10, 90])
    for _ in range(2):
        bdr.record(torch.ones(10), completed.clone())
    bdr.load_state_dict(bdr.state_dict())
    assert torch.equal(bdr.indices(), remaining)


def test_reused_index_buffer_counts_each_batch():
    bdr, buffer = fastbdr.BDR(100), torch.empty(25, dtype=torch.int64)
    *completed, remaining = bdr.indices().split(25)
    for index in completed:
        bdr.record(torch.ones(25), buffer.copy_(index))
    bdr.load_state_dict(bdr.state_dict())
    assert torch.equal(bdr.indices(), remaining)


def test_observing_and_inspecting_do_not_advance_the_epoch():
    bdr, logits, target = fastbdr.BDR(100), torch.randn(100, 3), torch.zeros(100).long()
    completed, remaining = bdr.indices().split([10, 90])
    bdr.cross_entropy(logits[:10], logits[:10].softmax(1), completed, record=False)
    bdr.observe(logits, target, torch.arange(100))
    bdr.weights(torch.arange(100))
    bdr.load_state_dict(bdr.state_dict())
    assert torch.equal(bdr.indices(), remaining)


def test_loop_that_applies_the_weights_itself_resumes():
    bdr = fastbdr.BDR(100)
    completed, remaining = bdr.indices().split([10, 90])
    bdr.observe(torch.randn(10, 3), torch.zeros(10).long(), completed)
    bdr.weights(completed)
    bdr.load_state_dict(bdr.state_dict())
    assert torch.equal(bdr.indices(), remaining)


def test_load_adds_stored_overrides_to_existing_ones():
    source, bdr = train_bdr(), fastbdr.BDR(600)
    removed, kept = (~source.keep).nonzero()[:3, 0], source.keep.nonzero()[:3, 0]
    source.exclude(kept[:2])
    bdr.protect([*removed.tolist(), int(kept[0])])
    bdr.exclude(kept[2])
    bdr.load_state_dict(source.state_dict())
    assert bdr.weights(removed).tolist() == [1, 1, 1]
    assert bdr.weights(kept).tolist() == [1, 0, 0]


@pytest.mark.parametrize("name", ["default", "periodic"])
@pytest.mark.parametrize(("limit", "count"), [({"remove": False}, 0), ({"max_removed": 0.02}, 12)])
def test_load_keeps_the_limit_on_removals(name, limit, count):
    bdr = fastbdr.BDR(600, **SETTINGS[name](), **limit)
    bdr.load_state_dict(train_bdr(**SETTINGS[name]()).state_dict())
    assert (~bdr.keep).sum() == count
    assert bdr.weights(bdr.indices()).sum() == 600 - count


def test_sample_protected_before_load_is_in_the_resumed_epoch():
    settings = {"skip_learned": True, "policy": fastbdr.Periodic(every_epochs=2)}
    source, bdr = train_bdr(**settings), fastbdr.BDR(600, **settings)
    index = int((~source.keep).nonzero()[0])
    bdr.protect(index)
    bdr.load_state_dict(source.state_dict())
    assert index in bdr.indices()


def test_load_without_skip_learned_restores_the_full_epoch():
    source, bdr = train_bdr(skip_learned=True), fastbdr.BDR(600)
    assert len(source.sampler) < 600
    bdr.load_state_dict(source.state_dict())
    assert sorted(bdr.sampler) == list(range(600))
    assert torch.equal(bdr.weights(torch.arange(600)), source.keep.float())
