"""Loaders that set the epoch, keep their own position, or reorder batches."""

import time
import warnings
from itertools import islice

import pytest
import torch
from accelerate import skip_first_batches
from accelerate.data_loader import prepare_data_loader
from lightning.fabric import Fabric
from torch.utils.data import BatchSampler, DataLoader, Dataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import fastbdr
from tests import helpers

SAMPLE_COUNT, BATCH_SIZE, BATCH_COUNT = 43, 10, 5
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def make_bdr(dataset=range(SAMPLE_COUNT), **settings):
    return fastbdr.BDR(dataset, seed=0, **settings)


def make_loader(bdr, loader_class=DataLoader, **options):
    return loader_class(bdr.dataset, BATCH_SIZE, sampler=bdr.sampler, **options)


def record_batches(bdr, loader, batch_count=None):
    """Record a constant loss for up to `batch_count` batches, and return their indices."""
    indices = []
    for index, _ in islice(loader, batch_count):
        bdr.record(torch.ones(len(index)), index)
        indices += index.tolist()
    return indices


def step_without_warning(bdr):
    with warnings.catch_warnings(action="error"):
        bdr.step()


LOADERS = {
    "accelerate": lambda bdr: prepare_data_loader(make_loader(bdr)),
    "accelerate stateful": lambda bdr: prepare_data_loader(
        make_loader(bdr), use_stateful_dataloader=True
    ),
    "fabric": lambda bdr: Fabric(accelerator="cpu").setup_dataloaders(make_loader(bdr)),
    "stateful": lambda bdr: make_loader(bdr, StatefulDataLoader),
    "stateful batch_sampler": lambda bdr: StatefulDataLoader(
        bdr.dataset, batch_sampler=BatchSampler(bdr.sampler, BATCH_SIZE, False)
    ),
    "stateful workers": lambda bdr: make_loader(bdr, StatefulDataLoader, **WORKERS),
    "stateful sparse snapshots": lambda bdr: make_loader(
        bdr, StatefulDataLoader, snapshot_every_n_steps=2, **WORKERS
    ),
}


@pytest.mark.parametrize("batch_count", range(1, BATCH_COUNT + 1))
@pytest.mark.parametrize("name", LOADERS)
def test_resumed_epoch_holds_each_sample_once(name, batch_count):
    bdr, resumed = make_bdr(), make_bdr()
    loader, resumed_loader = LOADERS[name](bdr), LOADERS[name](resumed)
    record_batches(bdr, loader)
    bdr.step()
    expected = bdr.indices().tolist()
    indices = record_batches(bdr, loader, batch_count)
    resumed.load_state_dict(helpers.round_trip_state(bdr.state_dict()))
    if "stateful" in name:
        resumed_loader.load_state_dict(loader.state_dict())
    assert indices + record_batches(resumed, resumed_loader) == expected
    step_without_warning(resumed)
    bdr.step()
    assert record_batches(resumed, resumed_loader) == bdr.indices().tolist()


@pytest.mark.parametrize("name", ["accelerate stateful", "stateful"])
def test_loader_state_of_a_finished_epoch_skips_nothing_in_the_next(name):
    bdr, resumed = make_bdr(), make_bdr()
    loader, resumed_loader = LOADERS[name](bdr), LOADERS[name](resumed)
    record_batches(bdr, loader)
    bdr.step()
    resumed.load_state_dict(bdr.state_dict())
    resumed_loader.load_state_dict(loader.state_dict())
    assert record_batches(resumed, resumed_loader) == bdr.indices().tolist()


def test_second_resume_in_one_epoch():
    bdr = make_bdr()
    loader = make_loader(bdr, StatefulDataLoader)
    expected, indices = bdr.indices().tolist(), []
    for _ in range(2):
        indices += record_batches(bdr, loader, 2)
        states, bdr = (bdr.state_dict(), loader.state_dict()), make_bdr()
        loader = make_loader(bdr, StatefulDataLoader)
        bdr.load_state_dict(states[0])
        loader.load_state_dict(states[1])
    assert indices + record_batches(bdr, loader) == expected


@pytest.mark.parametrize("prepare", [lambda loader: loader, prepare_data_loader])
def test_skip_first_batches_does_not_skip_twice(prepare):
    bdr, resumed = make_bdr(), make_bdr()
    indices = record_batches(bdr, prepare(make_loader(bdr)), 2)
    resumed.load_state_dict(bdr.state_dict())
    indices += record_batches(resumed, skip_first_batches(prepare(make_loader(resumed)), 2))
    assert indices == bdr.indices().tolist()


class SlowSampleDataset(Dataset):
    def __init__(self, slow_index):
        self.slow_index = slow_index

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        time.sleep(0.5 if index == self.slow_index else 0)
        return index


def test_resume_after_out_of_order_batches():
    bdr, resumed = make_bdr(SlowSampleDataset(int(make_bdr().indices()[0]))), make_bdr()
    indices = record_batches(bdr, make_loader(bdr, in_order=False, **WORKERS), 2)
    resumed.load_state_dict(bdr.state_dict())
    assert sorted(indices + record_batches(resumed, make_loader(resumed))) == [*range(SAMPLE_COUNT)]


@pytest.mark.parametrize("completed", [[1], [0, 2], [1, 3, 4], [4]])
def test_resume_after_any_subset_of_batches(completed):
    bdr, resumed = make_bdr(), make_bdr()
    batches = bdr.indices().split(BATCH_SIZE)
    for number in completed:
        bdr.record(torch.ones(len(batches[number])), batches[number])
    resumed.load_state_dict(bdr.state_dict())
    expected = [batch for number, batch in enumerate(batches) if number not in completed]
    assert torch.equal(resumed.indices(), torch.cat(expected))


def test_step_reports_dropped_batches():
    bdr = make_bdr()
    record_batches(bdr, islice(make_loader(bdr), 0, None, 2))
    with pytest.warns(UserWarning, match="20 of the 43 samples.*drops or filters batches"):
        bdr.step()


def test_step_reports_a_manual_fast_forward():
    bdr = make_bdr()
    record_batches(bdr, make_loader(bdr), 1)
    bdr.load_state_dict(bdr.state_dict())
    record_batches(bdr, islice(make_loader(bdr), 1, None))
    with pytest.warns(UserWarning, match="10 of the 33 samples.*also fast-forwarded"):
        bdr.step()


def test_step_reports_a_resumed_loader_that_ignores_the_sampler():
    bdr = make_bdr()
    record_batches(bdr, make_loader(bdr), 2)
    bdr.load_state_dict(bdr.state_dict())
    record_batches(bdr, DataLoader(bdr.dataset, BATCH_SIZE))
    with pytest.warns(UserWarning, match=r"20 samples.*does not use bdr\.sampler"):
        bdr.step()


@pytest.mark.parametrize("sampler", [None, WeightedRandomSampler([1] * SAMPLE_COUNT, 95)])
@pytest.mark.parametrize(
    ("options", "batch_count"), [({"drop_last": True}, None), ({}, 2), (WORKERS, 2)], ids=str
)
def test_step_accepts_an_epoch_that_ends_early(options, batch_count, sampler):
    bdr = make_bdr(sampler=sampler)
    record_batches(bdr, make_loader(bdr, **options), batch_count)
    step_without_warning(bdr)
