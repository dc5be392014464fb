"""BDR with data loaders, collators, samplers and streams."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import FastCollateMixup, Mixup, create_loader
from timm.data.loader import fast_collate
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    WeightedRandomSampler,
)
from torchvision.transforms import v2

import fastbdr
from tests import helpers


@pytest.mark.parametrize(
    "options",
    [
        {"drop_last": True},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=str,
)
def test_dataloader_matches_slicing(options):
    data, is_flipped = helpers.make_blobs()
    bdr, sliced = (fastbdr.BDR(data, seed=0, skip_learned=True) for _ in range(2))
    loader = DataLoader(bdr.dataset, 32, sampler=bdr.sampler, collate_fn=bdr.collate(), **options)
    helpers.train_model(bdr, loader)
    helpers.assert_noise_removed(bdr.keep, is_flipped)
    if "drop_last" not in options:
        helpers.train_model(sliced, helpers.SlicingLoader(sliced, data))
        assert torch.equal(bdr.scores, sliced.scores)


def test_weighted_sampler_is_filtered_and_keeps_its_weights():
    data, is_flipped = helpers.make_blobs()
    sampler = WeightedRandomSampler([3.0] * 300 + [1.0] * 300, 1200)
    bdr = fastbdr.BDR(data, sampler=sampler, policy=fastbdr.Periodic(alpha=0, every_epochs=3))
    helpers.train_model(bdr, DataLoader(bdr.dataset, 32, sampler=bdr.sampler))
    order = bdr.indices()
    assert order.tolist() == list(bdr.sampler)
    assert len(order) == len(bdr.sampler) < 1200
    assert bdr.keep[order].all()
    assert (order < 300).float().mean() == pytest.approx(0.75, abs=0.05)
    assert is_flipped[~bdr.keep].float().mean() > 0.8


class GreyImages(Dataset):
    """Each class is a shade of grey."""

    classes = ("black", "white")
    transform = None

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (8, 8), (255 * (index % 2),) * 3)), index % 2


def test_dataset_forwards_attributes_and_pickles():
    images = GreyImages()
    dataset = fastbdr.BDR(images).dataset
    dataset.transform = v2.PILToTensor()
    assert isinstance(images.transform, v2.PILToTensor)
    assert pickle.loads(pickle.dumps(dataset)).classes == ("black", "white")


def assert_mixed_batch_is_weighted(bdr, index, target):
    logits = torch.randn(len(index), 2, requires_grad=True)
    bdr.exclude(index[0])
    bdr.cross_entropy(logits, target, index, record=False).backward()
    assert logits.grad.any(1).tolist() == [False] + [True] * (len(index) - 1)
    assert bdr.suspects() == []


def test_timm_loader_with_mixup():
    bdr = fastbdr.BDR(GreyImages())
    options = {"is_training": True, "use_prefetcher": False, "num_workers": 1}
    loader = create_loader(bdr.dataset, 8, 8, collate_fn=bdr.collate(), **options)
    index, (x, y) = next(iter(loader))
    assert torch.equal(y, index % 2)
    assert_mixed_batch_is_weighted(bdr, index, Mixup(num_classes=2)(x, y)[1])


@pytest.mark.parametrize("collator", [fast_collate, FastCollateMixup(num_classes=2)])
def test_timm_fast_collators(collator):
    bdr = fastbdr.BDR(GreyImages())
    options = {"is_training": True, "num_workers": 1, "device": torch.device("cpu")}
    prefetcher = create_loader(bdr.dataset, 8, 8, collate_fn=bdr.collate(collator), **options)
    index, (x, y) = next(iter(prefetcher.loader))
    assert (x.dtype, x.shape) == (torch.uint8, (8, 3, 8, 8))
    assert_mixed_batch_is_weighted(bdr, index, y)


def test_cutmix_with_observed_pass_removes_noisy_labels():
    data, is_flipped = helpers.make_blobs()
    bdr, (model, optimizer), cutmix = (
        fastbdr.BDR(data),
        helpers.make_model_and_optimizer(),
        v2.CutMix(num_classes=4),
    )
    for _ in range(8):
        for index, (x, y) in DataLoader(bdr.dataset, 32, sampler=bdr.sampler):
            mixed, soft = cutmix(x.view(-1, 1, 2, 4), y)
            helpers.run_optimizer_step(
                optimizer, bdr.cross_entropy(model(mixed.flatten(1)), soft, index, record=False)
            )
            bdr.observe(model(x), y, index)
        bdr.step()
    helpers.assert_noise_removed(bdr.keep, is_flipped)


SENTENCES = [{"tokens": torch.ones(n + 1)} for n in range(6)]


def pad_tokens(samples):
    return pad_sequence([sample["tokens"] for sample in samples], batch_first=True)


@pytest.mark.parametrize("key", [None, "index"])
def test_collator_receives_samples_without_index(key):
    bdr = fastbdr.BDR(SENTENCES, index_key=key)
    index, tokens = next(
        iter(DataLoader(bdr.dataset, 4, sampler=bdr.sampler, collate_fn=bdr.collate(pad_tokens)))
    )
    assert torch.equal(tokens.sum(1).long(), index + 1)


def test_index_key_puts_the_index_into_a_copy_of_each_sample():
    assert fastbdr.BDR(SENTENCES, index_key="index").dataset[3]["index"] == 3
    assert "index" not in SENTENCES[3]
    with pytest.raises(ValueError, match=r"must not be a key.*'tokens'"):
        fastbdr.BDR(SENTENCES, index_key="tokens").dataset[0]
    with pytest.raises(TypeError, match="requires dict samples"):
        fastbdr.BDR([(1, 2)], index_key="index").dataset[0]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return ((f"row{i}", self.data[i]) for i in torch.randperm(len(self.data)).tolist())


def test_stream_with_stable_ids():
    data, is_flipped = helpers.make_blobs()
    bdr, (model, optimizer) = (
        fastbdr.BDR(600, ids=[f"row{i}" for i in range(600)]),
        helpers.make_model_and_optimizer(),
    )
    for _ in range(6):
        for ids, (x, y) in DataLoader(Stream(data), 32):
            helpers.run_optimizer_step(optimizer, bdr.cross_entropy(model(x), y, bdr.locate(ids)))
        bdr.step()
    helpers.assert_noise_removed(bdr.keep, is_flipped)


@pytest.mark.parametrize("skip_learned", [False, True])
def test_random_draws_without_epochs(skip_learned):
    data, is_flipped = helpers.make_blobs()
    bdr, (model, optimizer) = (
        fastbdr.BDR(600, skip_learned=skip_learned),
        helpers.make_model_and_optimizer(),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(1, 241):
            index = torch.randint(600, (32,))
            x, y = data[index]
            losses = F.cross_entropy(model(x), y, reduction="none")
            bdr.observe(model(x), y, index)
            helpers.run_optimizer_step(optimizer, (losses * bdr.weights(index)).mean())
            if step % 10 == 0:
                bdr.step()
    helpers.assert_noise_removed(bdr.keep, is_flipped)


def test_single_pass_warns_once():
    bdr = fastbdr.BDR(1000)
    with pytest.warns(UserWarning, match="nothing can be removed") as caught:
        [
            (bdr.record(torch.rand(100), index), bdr.step())
            for index in torch.arange(1000).split(100)
        ]
    assert len(caught) == 1


class BatchedDataset(Dataset):
    """Returns a whole batch for a list of indices, in which sample i has the value 10 i."""

    def __init__(self, make_batch):
        self.make_batch = make_batch

    def __len__(self):
        return 7

    def __getitem__(self, indices):
        return self.make_batch(10 * torch.tensor(indices))

    __getitems__ = __getitem__


BATCH_FORMATS = {
    "tensor": (lambda values: values, lambda batch: batch),
    "tuple": (lambda values: (values, -values), lambda batch: batch[0]),
    "dict": (lambda values: {"x": values, "y": -values}, lambda batch: batch["x"]),
}


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("method", ["identity collate_fn", "bdr.collate", "BatchSampler"])
@pytest.mark.parametrize(("make_batch", "get_values"), BATCH_FORMATS.values(), ids=BATCH_FORMATS)
def test_dataset_that_returns_whole_batches(make_batch, get_values, method, batch_size):
    bdr = fastbdr.BDR(BatchedDataset(make_batch))
    if method == "BatchSampler":
        loader = DataLoader(bdr.dataset, None, sampler=BatchSampler(bdr.sampler, batch_size, False))
    else:
        collate = bdr.collate(lambda b: b) if method == "bdr.collate" else lambda b: b
        loader = DataLoader(bdr.dataset, batch_size, sampler=bdr.sampler, collate_fn=collate)
    indices, batches = zip(*loader, strict=True)
    assert torch.equal(torch.cat(indices), bdr.indices())
    assert torch.equal(torch.cat([get_values(batch) for batch in batches]), 10 * bdr.indices())
