"""Whole training runs on a GPU, with and without BDR: eager, compiled, and in a CUDA graph.

The data sets are read from `FASTBDR_DATA`. The runs of one mode alternate by epoch, and the first
epoch, which compiles or captures, is not timed.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn
from torch._dynamo.utils import counters
from torchvision.models import resnet18

import fastbdr
from benchmarks.quality import datasets
from benchmarks.quality.networks import RandomCropAndFlip
from benchmarks.quality.training import keep_rate, predict, warm_up_and_decay
from fastbdr.experiments.models import make_dong_cnn

MODES = ("eager", "reduce-overhead", "CUDA graph")


@dataclass(frozen=True)
class Workload:
    load: Callable[[], datasets.Dataset]
    build_network: Callable[[], nn.Module]
    sgd_options: dict[str, float]
    schedule: Callable[[float], float]
    epoch_count: int
    batch_size: int
    policies: list[fastbdr.policies.Policy]
    augment: nn.Module = field(default_factory=nn.Identity)
    uses_autocast: bool = False


def load_cifar10n():
    """Return all 50,000 images with CIFAR-10N's "worse" labels, of which 40% are wrong."""
    labels = datasets.load_array("cifar10n.npz", "worse_label").long()
    return replace(datasets.load_cifar_images(len(labels)), y=labels)


def build_resnet():
    """Return ResNet-18 with the usual stem for 32x32 images."""
    network = resnet18(num_classes=10)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network.to(memory_format=torch.channels_last)


WORKLOADS = {
    "dong": Workload(
        datasets.load_mnist,
        make_dong_cnn,
        {"lr": 0.01, "momentum": 0.5},
        keep_rate,
        epoch_count=10,
        batch_size=64,
        policies=[fastbdr.Auto(), fastbdr.Periodic(every_epochs=2)],
    ),
    "resnet": Workload(
        load_cifar10n,
        build_resnet,
        {"lr": 0.2, "momentum": 0.9, "weight_decay": 5e-4},
        warm_up_and_decay,
        epoch_count=20,
        batch_size=256,
        policies=[fastbdr.Auto()],
        augment=RandomCropAndFlip(),
        uses_autocast=True,
    ),
}


class CapturedStep:
    """Runs `step` eagerly for the first batches, then captures it and replays the graph."""

    def __init__(self, step, warmup_count=3):
        self.step, self.warmup_count = step, warmup_count
        self.graph, self.static_inputs = torch.cuda.CUDAGraph(), None

    def __call__(self, *inputs):
        if self.warmup_count:
            self.warmup_count -= 1
            self.step(*inputs)
            return
        if self.static_inputs is None:
            self.static_inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self.graph):
                self.step(*self.static_inputs)
        for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()


class Run:
    """One model in training. With a `policy` of None it uses torch's loss."""

    def __init__(self, workload, dataset, mode, policy):
        torch.manual_seed(0)
        self.workload, self.dataset = workload, dataset
        self.seconds, self.step_seconds = [], []  # of each epoch, and of its `bdr.step()`
        self.bdr = policy and fastbdr.BDR(len(dataset.y), policy=policy)
        self.model = workload.build_network().cuda()
        # A captured step reads the learning rate from the device.
        options = workload.sgd_options | {"lr": torch.tensor(workload.sgd_options["lr"]).cuda()}
        self.optimizer = torch.optim.SGD(self.model.parameters(), fused=True, **options)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda epoch: workload.schedule(epoch / workload.epoch_count)
        )
        compute_loss = self.compute_loss
        if mode == "reduce-overhead":
            compute_loss = torch.compile(compute_loss, mode=mode, fullgraph=True, dynamic=False)
        step = partial(self.run_step, compute_loss)
        self.step = CapturedStep(step) if mode == "CUDA graph" else step

    def compute_loss(self, images, labels, index):
        with torch.autocast("cuda", torch.bfloat16, self.workload.uses_autocast):
            logits = self.model(images)
            if self.bdr is None:
                return F.cross_entropy(logits, labels)
            return self.bdr.cross_entropy(logits, labels, index)

    def run_step(self, compute_loss, *batch):
        self.optimizer.zero_grad()
        compute_loss(*batch).backward()
        self.optimizer.step()

    def train_epoch(self):
        x, y, batch_size = self.dataset.x, self.dataset.y, self.workload.batch_size
        torch.cuda.synchronize()
        start = perf_counter()
        order = torch.randperm(len(y)) if self.bdr is None else self.bdr.indices()
        # A graph has one shape, so the incomplete last batch is dropped.
        for index in order[: len(order) // batch_size * batch_size].cuda().split(batch_size):
            self.step(self.workload.augment(x[index]), y[index], index)
        if self.bdr is not None:
            torch.cuda.synchronize()
            step_start = perf_counter()
            self.bdr.step()
            self.step_seconds.append(perf_counter() - step_start)
        self.scheduler.step()
        torch.cuda.synchronize()
        self.seconds.append(perf_counter() - start)

    def summarize(self, plain_run):
        predictions = predict(self.model.eval(), self.dataset.test_x).argmax(1)
        return {
            "policy": "none" if self.bdr is None else type(self.bdr.policy).__name__,
            "seconds": sum(self.seconds[1:]),
            "in step()": sum(self.step_seconds[1:]),
            "× plain": sum(self.seconds[1:]) / sum(plain_run.seconds[1:]),
            "accuracy %": 100 * float((predictions == self.dataset.test_y.cpu()).double().mean()),
            "removed %": 0 if self.bdr is None else 100 * float((~self.bdr.keep).double().mean()),
        }


def compare_runs(workload, mode):
    torch.compiler.reset()
    dataset = workload.load().to("cuda")
    runs = [Run(workload, dataset, mode, policy) for policy in (None, *workload.policies)]
    for _ in range(workload.epoch_count):
        for run in runs:
            run.train_epoch()
    assert not counters["inductor"]["cudagraph_skips"], "torch.compile disabled its CUDA graphs"
    return [run.summarize(runs[0]) for run in runs]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.training", description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--epochs", type=int, help="at least 2; by default, each workload's own")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    for name in options.workloads:
        workload = WORKLOADS[name]
        workload = replace(workload, epoch_count=options.epochs or workload.epoch_count)
        for mode in options.modes:
            rows = compare_runs(workload, mode)
            print(f"{name}, {mode}", tabulate(rows, "keys", floatfmt=".3f"), sep="\n", flush=True)


if __name__ == "__main__":
    main()
