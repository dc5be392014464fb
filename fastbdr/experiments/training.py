"""The training loop that the studies share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fastbdr.experiments.datasets import Split
from fastbdr.training import BDR, Plateau
from fastbdr.training.sampler import EpochSampler

_INFERENCE_BATCH_SIZE = 500


@dataclass(frozen=True)
class EpochMetrics:
    """The metrics of one epoch. Those of an empty test or validation set are NaN."""

    epoch: int
    training_seconds: float
    samples_seen: int
    inference_seconds_per_sample: float
    accuracy: float
    validation_accuracy: float


def train_epochs(
    model: nn.Module,
    optimizer: Optimizer,
    data: Split,
    *,
    epoch_count: int,
    batch_size: int,
    seed: int,
    bdr: BDR | None,
    scheduler: LRScheduler | None = None,
    early_stopping: Plateau | None = None,
) -> Iterator[EpochMetrics]:
    """Train with `bdr`, or with torch's loss if it is None, and yield each epoch's metrics."""
    sampler = EpochSampler(len(data.train_labels), seed)
    for epoch in range(epoch_count):
        start_time = perf_counter()
        model.train()
        sampler.set_epoch(epoch)
        indices = (bdr or sampler).indices().to(data.train_labels.device)
        for index in indices.split(batch_size):
            logits, labels = model(data.train_inputs[index]), data.train_labels[index]
            loss = (
                bdr.cross_entropy(logits, labels, index) if bdr else F.cross_entropy(logits, labels)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if bdr:
            bdr.step()
        if scheduler:
            scheduler.step()
        loss.item()  # synchronizes with the GPU before the timer is read
        end_time = perf_counter()
        accuracy = _measure_accuracy(model, data.test_inputs, data.test_labels)
        latency = (perf_counter() - end_time) / (len(data.test_labels) or math.nan)
        validation = _measure_accuracy(model, data.validation_inputs, data.validation_labels)
        yield EpochMetrics(
            epoch + 1, end_time - start_time, len(indices), latency, accuracy, validation
        )
        if early_stopping and early_stopping.update(validation):
            return


@torch.no_grad()
def predict_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    """Return the logits [N, class_count] of `inputs`, computed in evaluation mode."""
    model.eval()
    return torch.cat([model(batch) for batch in inputs.split(_INFERENCE_BATCH_SIZE)])


def _measure_accuracy(model: nn.Module, inputs: Tensor, labels: Tensor) -> float:
    if len(labels) == 0:
        return math.nan
    return int((predict_logits(model, inputs).argmax(1) == labels).sum()) / len(labels)
