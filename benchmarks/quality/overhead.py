"""What `Auto` adds to a training's time, and how long a step takes on a large data set."""

import argparse
from collections.abc import Callable
from functools import partial
from time import perf_counter
from timeit import timeit

import torch
from torch import Tensor, nn

import fastbdr
from benchmarks.quality.cases import CASES, Case
from benchmarks.quality.methods import BDRHooks
from benchmarks.quality.training import Hooks, train

TIMED_CASES = ["Letters, 20%", "Underfitted, 20%", "ASL, 20%", "CIFAR-10N, worse", "MNIST, 20%"]
STEP_COUNT = 3


class TimedHooks(Hooks):
    """Times each epoch with its `end_epoch`, and calls `after_epoch` outside that time."""

    def __init__(self, hooks: Hooks, after_epoch: Callable[[], object] = lambda: None) -> None:
        self.hooks, self.after_epoch, self.compute_loss = hooks, after_epoch, hooks.compute_loss
        self.epoch_seconds: list[float] = []
        self.step_seconds: list[float] = []

    def select_indices(self, shuffled: Tensor) -> Tensor:
        self.start = perf_counter()
        return self.hooks.select_indices(shuffled)

    def end_epoch(self, model: nn.Module) -> None:
        self.step_seconds.append(timeit(partial(self.hooks.end_epoch, model), number=1))
        self.epoch_seconds.append(perf_counter() - self.start)
        self.after_epoch()


def measure_overhead(case: Case, epoch_count: int | None) -> tuple[float, float]:
    """Return `Auto`'s time and that of its steps, as fractions of plain training's time.

    A plain epoch follows each of `Auto`'s, so that a drift in the machine's speed cancels.
    """
    dataset, _ = case.load(0)
    run = partial(train, case.task, dataset.x, dataset.y, dataset.class_count, 0)
    run(epoch_count=1)  # warm-up
    plain = TimedHooks(Hooks())
    auto = TimedHooks(BDRHooks(fastbdr.BDR(len(dataset.y), seed=0)), partial(run, plain, 1))
    run(auto, epoch_count)
    plain_seconds = sum(plain.epoch_seconds)
    return sum(auto.epoch_seconds) / plain_seconds, sum(auto.step_seconds) / plain_seconds


def measure_step_seconds(size: int, class_count: int = 10, batch_size: int = 100_000) -> float:
    """Return the time of the slowest `step`, with a fifth of the labels wrong."""
    true_labels = torch.randint(class_count, (batch_size,))
    labels = true_labels.where(torch.rand(batch_size) > 0.2, true_labels.roll(1))
    logits = 6 * torch.eye(class_count)[true_labels] + torch.randn(batch_size, class_count)
    bdr, seconds = fastbdr.BDR(size), []
    for _ in range(STEP_COUNT):
        for index in torch.arange(size).split(batch_size):
            bdr.cross_entropy(logits, labels, index)
        seconds.append(timeit(bdr.step, number=1))
    assert not bdr.keep.all()
    return max(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=TIMED_CASES, metavar="CASE")
    parser.add_argument("--epochs", type=int, help="stop each case's schedule early")
    parser.add_argument("--sizes", nargs="*", type=int, default=[10_000_000, 100_000_000])
    options = parser.parse_args()
    for size in options.sizes:
        indices_seconds = timeit(fastbdr.BDR(size).indices, number=1)
        randperm_seconds = timeit(partial(torch.randperm, size), number=1)
        print(f"{size:,} samples: bdr.step() {measure_step_seconds(size):.2f} s")
        print(f"    bdr.indices() {indices_seconds:.2f} s, torch.randperm {randperm_seconds:.2f} s")
    for name in options.cases:
        ratio, step_fraction = measure_overhead(CASES[name], options.epochs)
        print(f"{name}: {ratio:.3f} times plain training's time, {step_fraction:.3f} in step()")


if __name__ == "__main__":
    main()
