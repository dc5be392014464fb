"""The one training loop that every method shares."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.quality.datasets import Dataset

OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def configure_adam(learning_rate: float) -> OptimizerFactory:
    return partial(torch.optim.Adam, lr=learning_rate, fused=True)


def configure_sgd(learning_rate: float, momentum: float, **options: float) -> OptimizerFactory:
    return partial(torch.optim.SGD, lr=learning_rate, momentum=momentum, fused=True, **options)


# A schedule maps the progress at the start of an epoch, from 0 to 1, to a learning-rate factor.
def keep_rate(progress: float) -> float:
    return 1


def decay_in_second_half(progress: float) -> float:
    return min(1, 2 - 2 * progress)


def warm_up_and_decay(progress: float) -> float:
    return min(0.2 + 4 * progress, 1.25 * (1 - progress))


@dataclass(frozen=True)
class Task:
    load: Callable[[], Dataset]
    build_network: Callable[[int, int], nn.Module]
    build_optimizer: OptimizerFactory
    epoch_count: int
    batch_size: int = 128
    schedule: Callable[[float], float] = decay_in_second_half
    has_single_output: bool = False  # a regression, or two classes under binary cross-entropy


class Hooks:
    """Where a method enters the loop. These defaults are plain training."""

    def select_indices(self, shuffled: Tensor) -> Tensor:
        return shuffled

    def compute_loss(self, output: Tensor, target: Tensor, index: Tensor) -> Tensor:
        if output.shape[1] > 1:
            return F.cross_entropy(output, target)
        if target.is_floating_point():
            return F.mse_loss(output[:, 0], target)
        return F.binary_cross_entropy_with_logits(output[:, 0], target.float())

    def end_epoch(self, model: nn.Module) -> None:
        pass


def train(
    task: Task,
    x: Tensor,
    y: Tensor,
    class_count: int,
    seed: int,
    hooks: Hooks | None = None,
    epoch_count: int | None = None,
) -> nn.Module:
    """Return a trained network. A seed gives every method the same start and the same shuffles.

    `epoch_count` stops the task's schedule early.
    """
    hooks = hooks or Hooks()
    torch.set_flush_denormal(True)  # Adam's moments for an inactive unit decay to subnormals
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    output_count = 1 if task.has_single_output else class_count
    model = task.build_network(x.shape[-1], output_count).to(x.device)
    optimizer = task.build_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda epoch: task.schedule(epoch / task.epoch_count)
    )
    for _ in range(epoch_count or task.epoch_count):
        order = hooks.select_indices(torch.randperm(len(y), generator=generator))
        for index in order.to(x.device).split(task.batch_size):
            output = model(x.index_select(0, index))
            loss = hooks.compute_loss(output, y.index_select(0, index), index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        hooks.end_epoch(model)
        scheduler.step()
    return model.eval()


@torch.no_grad()
def predict(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model(rows) for rows in x.split(512)]).cpu()


def predict_logits(model: nn.Module, x: Tensor) -> Tensor:
    """Return [N, classes]; a single output is the log-odds of class 1."""
    output = predict(model, x)
    return F.pad(output, (1, 0)) if output.shape[1] == 1 else output
