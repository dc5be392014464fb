"""The script that test_distributed.py runs on two ranks. It saves each rank's results."""

import sys
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.fabric import Fabric
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import fastbdr
from tests import helpers

SAMPLE_COUNT = 101
AUTO = fastbdr.Auto(noise_rate=0.12)  # so few samples give the test for noise little power
POLICIES = {
    "default": {"policy": AUTO},
    "skip_learned": {"policy": AUTO, "skip_learned": True},
    "classic": {"policy": fastbdr.Classic(every_batches=6, start=0.3)},
    "periodic": {"policy": fastbdr.Periodic(every_epochs=3)},
}


def train(settings, checkpoint=None):
    """Log every batch. Each rank has its own seed, and only rank 1 excludes a sample."""
    data, _ = helpers.make_blobs(SAMPLE_COUNT)
    bdr = fastbdr.BDR(data, seed=dist.get_rank(), process_group=dist.group.WORLD, **settings)
    (model, optimizer), epochs, saved = helpers.make_model_and_optimizer(), [], None
    for part, state in zip((bdr, model, optimizer), checkpoint or (), strict=False):
        part.load_state_dict(state)
    network = DistributedDataParallel(model)
    for epoch in range(bdr.sampler.epoch, 8):
        epochs.append([])
        for number, (index, (x, y)) in enumerate(DataLoader(bdr.dataset, 5, sampler=bdr.sampler)):
            logits = network(x)
            epochs[-1].append((index, logits.detach(), y, bdr.weights(index)))
            helpers.run_optimizer_step(optimizer, bdr.cross_entropy(logits, y, index))
            if (epoch, number) == (4, 1) and checkpoint is None:
                bdr.synchronize()
                saved = [
                    [
                        helpers.round_trip_state(part.state_dict())
                        for part in (bdr, model, optimizer)
                    ]
                ]
                dist.broadcast_object_list(saved)
        if epoch == 1 and dist.get_rank() == 1:
            bdr.exclude(0)
        bdr.step()
    return {"epochs": epochs, "keep": bdr.keep, "weight": model.weight.detach(), "saved": saved}


def count_collectives():
    bdr = fastbdr.BDR(SAMPLE_COUNT, process_group=dist.group.WORLD)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        for index in bdr.indices().split(5):
            bdr.record(torch.rand(len(index)), index)
        during = gather.call_count
        bdr.step()
        return during, gather.call_count


def collect_warnings(output_directory):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        alone, shared = (
            fastbdr.BDR(SAMPLE_COUNT),
            fastbdr.BDR(SAMPLE_COUNT, process_group=dist.group.WORLD),
        )
        for bdr in alone, shared:
            bdr.record(torch.rand(5), bdr.indices()[:5])
        alone.step()
        alone.load_state_dict(shared.state_dict())
    shared.step()
    if dist.get_rank() == 0:
        shared.report(output_directory / "report.html")
    with warnings.catch_warnings(record=True, action="always") as sharded_twice:
        for index in torch.tensor(list(shared.sampler))[dist.get_rank() :: 2].split(5):
            shared.record(torch.ones(len(index)), index)
        shared.step()
    caught += sharded_twice
    try:
        len(Accelerator(cpu=True).prepare(DataLoader(range(SAMPLE_COUNT), sampler=alone.sampler)))
    except ValueError as error:
        caught.append(warnings.WarningMessage(error, Warning, "", 0))
    try:
        fastbdr.BDR(SAMPLE_COUNT + dist.get_rank(), process_group=dist.group.WORLD)
    except ValueError as error:
        caught.append(warnings.WarningMessage(error, Warning, "", 0))
    return " ".join(str(warning.message) for warning in caught)


def record_batches(bdr, loader, batch_count=None):
    batches = [index for index, _ in islice(loader, batch_count)]
    for index in batches:
        bdr.record(torch.ones(len(index)), index)
    return [index.tolist() for index in batches]


ACCELERATE_SETTINGS = {
    "default": {},
    "skip_first_batches": {},
    "drop_last": {},
    "split_batches": {"split_batches": True},
    "dispatch_batches": {"dispatch_batches": True},
    "stateful": {"use_stateful_dataloader": True},
}


def run_accelerate(name):
    """For each batch of the second epoch, return the batches before and after a resume there."""
    config = DataLoaderConfiguration(**ACCELERATE_SETTINGS[name])
    accelerator, (dataset, _) = (
        Accelerator(cpu=True, dataloader_config=config),
        helpers.make_blobs(SAMPLE_COUNT),
    )

    def prepare():
        bdr = fastbdr.BDR(dataset, seed=0, process_group=dist.group.WORLD)
        loader = DataLoader(bdr.dataset, 16, sampler=bdr.sampler, drop_last=name == "drop_last")
        return bdr, accelerator.prepare(loader)

    epochs = []
    for batch_count in range(len(prepare()[1]) + 1):
        (bdr, loader), (resumed, resumed_loader) = prepare(), prepare()
        assert len(record_batches(bdr, loader)) == len(loader)
        bdr.step()
        batches = record_batches(bdr, loader, batch_count)
        if batch_count % 2:
            bdr.synchronize()
        resumed.load_state_dict(bdr.state_dict())
        if name == "stateful":
            resumed_loader.load_state_dict(loader.state_dict())
        if name == "skip_first_batches":
            resumed_loader = accelerator.skip_first_batches(resumed_loader, batch_count)
        if name != "dispatch_batches" or batch_count < len(loader):  # It rejects an empty epoch.
            batches += record_batches(resumed, resumed_loader)
        epochs.append(batches)
    return epochs


def resume_through_library(library, directory):
    """Return the batches of a second epoch that is resumed from the library's own checkpoint."""
    dataset, _ = helpers.make_blobs(SAMPLE_COUNT)
    if library == "fabric":
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()

    def prepare():
        """Return a new BDR, its loader, and the functions that save and load it."""
        bdr = fastbdr.BDR(dataset, process_group=dist.group.WORLD)
        loader = DataLoader(bdr.dataset, 16, sampler=bdr.sampler)
        if library == "fabric":
            save, load = (partial(call, state={"bdr": bdr}) for call in (fabric.save, fabric.load))
            return bdr, fabric.setup_dataloaders(loader), save, load
        accelerator = Accelerator(cpu=True)
        accelerator.register_for_checkpointing(bdr)
        return bdr, accelerator.prepare(loader), accelerator.save_state, accelerator.load_state

    bdr, loader, save, _ = prepare()
    record_batches(bdr, loader)
    bdr.step()
    batches = record_batches(bdr, loader, 2)
    bdr.synchronize()
    save(directory / library)
    dist.barrier()
    bdr, loader, _, load = prepare()
    load(directory / library)
    return batches + record_batches(bdr, loader)


def save_fsdp_checkpoint(directory):
    """Save in mid-epoch without `synchronize`, and load on the same ranks."""
    dataset, _ = helpers.make_blobs(SAMPLE_COUNT)
    settings = {**POLICIES["skip_learned"], "process_group": dist.group.WORLD}
    bdr, resumed = (fastbdr.BDR(dataset, seed=seed, **settings) for seed in range(2))
    model = fully_shard(helpers.make_model_and_optimizer()[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(6):
        batches = bdr.indices().split(5)
        for index in batches[:2] if epoch == 5 else batches:
            x, y = dataset[index]
            helpers.run_optimizer_step(optimizer, bdr.cross_entropy(model(x), y, index))
        if epoch < 5:
            bdr.step()
    dcp.save({"model": get_model_state_dict(model), "bdr": bdr}, checkpoint_id=directory)
    with warnings.catch_warnings(action="ignore"):
        dcp.load({"model": get_model_state_dict(model), "bdr": resumed}, checkpoint_id=directory)
    return {"keep": bdr.keep, "remaining": torch.cat(batches[2:]), "resumed": resumed.indices()}


def main(output_directory):
    dist.init_process_group("gloo")
    samplers = {
        "weighted sampler": WeightedRandomSampler(
            [1] * SAMPLE_COUNT, SAMPLE_COUNT, replacement=False
        ),
        "distributed sampler": DistributedSampler(range(SAMPLE_COUNT)),
        "uneven shards": range(60) if dist.get_rank() else range(60, SAMPLE_COUNT),
    }
    results = {name: train(settings) for name, settings in POLICIES.items()}
    results |= {n: train({"sampler": s, **POLICIES["skip_learned"]}) for n, s in samplers.items()}
    results["resumed"] = {n: train(s, results[n]["saved"][0]) for n, s in POLICIES.items()}
    results |= {"collectives": count_collectives(), "warnings": collect_warnings(output_directory)}
    results["accelerate"] = {name: run_accelerate(name) for name in ACCELERATE_SETTINGS}
    results["fsdp"] = save_fsdp_checkpoint(output_directory / "dcp")
    results["checkpoints"] = {
        library: resume_through_library(library, output_directory)
        for library in ("accelerate", "fabric")
    }
    torch.save(results, output_directory / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
