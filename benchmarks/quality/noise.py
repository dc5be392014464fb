"""Label noise. Each function returns the training labels of a data set with some changed."""

import torch
from torch import Generator, Tensor

from benchmarks.quality.datasets import Dataset, load_array


def keep_labels(dataset: Dataset, _: Generator) -> Tensor:
    return dataset.y


def flip_uniformly(rate: float, dataset: Dataset, generator: Generator) -> Tensor:
    """Move each label, with probability `rate`, to a uniformly drawn other class."""
    is_flipped = torch.rand(len(dataset.y), generator=generator) < rate
    offsets = torch.randint(1, dataset.class_count, dataset.y.shape, generator=generator)
    return (dataset.y + is_flipped * offsets) % dataset.class_count


def flip_to_next_class(rate: float, dataset: Dataset, generator: Generator) -> Tensor:
    is_flipped = torch.rand(len(dataset.y), generator=generator) < rate
    return (dataset.y + is_flipped) % dataset.class_count


def flip_one_class(
    rate: float, source: int, destination: int, dataset: Dataset, generator: Generator
) -> Tensor:
    is_flipped = torch.rand(len(dataset.y), generator=generator) < rate
    return dataset.y.masked_fill(is_flipped & (dataset.y == source), destination)


def load_real_labels(file_name: str, array_name: str, dataset: Dataset, _: Generator) -> Tensor:
    """Return a published set of labels with the errors of people, rules or a model."""
    return load_array(file_name, array_name)[: len(dataset.y)].long()
