"""The studies' networks. They output logits."""

from itertools import pairwise

import torch
from torch import nn


def make_dong_cnn() -> nn.Sequential:
    """Build Dong's CNN, from images [N, 1, 28, 28] to logits [N, 10]."""
    network = nn.Sequential(
        nn.Conv2d(1, 10, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(10, 20, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(320, 50),
        nn.ReLU(),
        nn.Linear(50, 10),
    )
    # On the CPU, pooling is several times faster in this layout.
    return network.to(memory_format=torch.channels_last)


def make_mlp(*widths: int) -> nn.Sequential:
    """Build a ReLU multilayer perceptron. `widths` runs from the input size to the output size."""
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
