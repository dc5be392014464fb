"""Two real ranks under torchrun and gloo, with 101 samples so that one shard is padded."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fastbdr
from tests import helpers
from tests.multiprocess import ROOT, run_on_two_ranks
from tests.training import on_two_ranks
from tests.training.on_two_ranks import ACCELERATE_SETTINGS, POLICIES, SAMPLE_COUNT

RUNS = [*POLICIES, "weighted sampler", "distributed sampler", "uneven shards"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(output_directory):
    run_on_two_ranks(on_two_ranks.__file__, output_directory)
    assert (output_directory / "report.html").exists()
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(2)]


def get_orders(run):
    return [torch.cat([batch[0] for batch in epoch]).tolist() for epoch in run["epochs"]]


@pytest.mark.parametrize("name", RUNS)
def test_ranks_have_equal_lengths_and_masks(ranks, name):
    first, second = (rank[name] for rank in ranks)
    assert [len(order) for order in get_orders(first)] == [
        len(order) for order in get_orders(second)
    ]
    assert torch.equal(first["keep"], second["keep"])
    assert not first["keep"][0]
    assert (~first["keep"]).sum() > 5


@pytest.mark.parametrize("name", [*POLICIES, "weighted sampler"])
def test_shards_are_disjoint_and_reshuffled(ranks, name):
    first, second = (get_orders(rank[name]) for rank in ranks)
    assert sorted(i for i in first[0] + second[0] if i >= 0) == list(range(SAMPLE_COUNT))
    assert all(set(left).isdisjoint(right) for left, right in zip(first, second, strict=True))
    assert set(first[0]) != set(first[1])


def test_padding_is_a_real_sample_at_weight_0(ranks):
    index, _, labels, weights = ranks[1]["default"]["epochs"][0][-1]
    assert index[-1] < 0
    assert weights[-1] == 0
    assert labels[-1] == helpers.make_blobs(SAMPLE_COUNT)[0].tensors[1][index[-1]]


@pytest.mark.parametrize("name", POLICIES)
def test_mask_equals_single_process_mask(ranks, name):
    bdr = fastbdr.BDR(SAMPLE_COUNT, seed=0, **POLICIES[name])
    for epoch, shards in enumerate(zip(*(rank[name]["epochs"] for rank in ranks), strict=True)):
        expected = bdr.indices().tolist()
        for batches in zip(*shards, strict=True):
            index, logits, labels, _ = (torch.cat(parts) for parts in zip(*batches, strict=True))
            real = index >= 0
            bdr.cross_entropy(logits[real], labels[real], index[real])
            expected = [i for i in expected if i not in index.tolist()]
        assert expected == []
        if epoch == 1:
            bdr.exclude(0)
        bdr.step()
    assert torch.equal(bdr.keep, ranks[0][name]["keep"])


@pytest.mark.parametrize("name", POLICIES)
def test_both_ranks_resume_mid_epoch_from_the_state_of_one(ranks, name):
    for rank in ranks:
        assert torch.equal(rank["resumed"][name]["keep"], rank[name]["keep"])
        assert torch.equal(rank["resumed"][name]["weight"], rank[name]["weight"])


def test_state_loads_at_another_number_of_ranks(ranks):
    bdr = fastbdr.BDR(SAMPLE_COUNT)
    bdr.load_state_dict(ranks[0]["default"]["saved"][0][0])
    remaining = [i for rank in ranks for i in get_orders(rank["default"])[4][10:] if i >= 0]
    assert sorted(bdr.sampler) == sorted(remaining)


def test_ranks_communicate_only_in_step(ranks):
    assert ranks[0]["collectives"] == (0, 2)  # the counts, then the losses


@pytest.mark.parametrize(
    "text",
    [
        "no process_group",
        "bdr.synchronize()",
        "[101, 102] samples",
        "shards them again",
        "Accelerate shards",
    ],
)
def test_misconfiguration_is_reported(ranks, text):
    assert all(text in rank["warnings"] for rank in ranks)


@pytest.mark.parametrize("name", ACCELERATE_SETTINGS)
def test_accelerate_epoch_holds_each_sample_once_when_resumed_at_any_batch(ranks, name):
    epochs = list(zip(*(rank["accelerate"][name] for rank in ranks), strict=True))
    assert len(epochs) > 3
    for first, second in epochs:
        assert list(map(len, first)) == list(map(len, second))
        samples = [index for batch in first + second for index in batch if index >= 0]
        assert len(samples) == len(set(samples)) == (96 if name == "drop_last" else SAMPLE_COUNT)
        assert (first, second) == epochs[0]


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_epoch_resumed_from_library_checkpoint_holds_each_sample_once(ranks, library):
    indices = [index for rank in ranks for batch in rank["checkpoints"][library] for index in batch]
    assert sorted(index for index in indices if index >= 0) == list(range(SAMPLE_COUNT))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_of_fsdp2_loads_at_two_ranks_and_one(ranks, output_directory):
    results = [rank["fsdp"] for rank in ranks]
    assert all(torch.equal(result["resumed"], result["remaining"]) for result in results)
    bdr = fastbdr.BDR(SAMPLE_COUNT, skip_learned=True)
    with pytest.warns(UserWarning, match="synchronize"):
        dcp.load({"bdr": bdr}, checkpoint_id=output_directory / "dcp", no_dist=True)
    assert not bdr.keep.all()
    assert torch.equal(bdr.keep, results[0]["keep"])
    remaining = torch.cat([result["remaining"] for result in results])
    assert sorted(bdr.sampler) == sorted(remaining[remaining >= 0].tolist())


def test_accelerate_example_trains_on_all_samples_and_removes_noisy_labels(capfd):
    run_on_two_ranks(ROOT / "examples/with_accelerate.py")
    output = capfd.readouterr().out
    assert "the last epoch had 1001 samples" in output
    assert int(re.search(r"with (\d+) of the 100", output)[1]) > 85
