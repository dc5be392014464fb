"""A small classification problem with label noise, and a training loop for it."""

import io

import torch
from torch import nn
from torch.utils.data import TensorDataset

CLASS_COUNT, FEATURE_COUNT = 4, 8


def make_blobs(sample_count=600, noise_rate=0.2, seed=0):
    """Return a data set of separable Gaussian classes, and the mask of its flipped labels."""
    generator = torch.Generator().manual_seed(seed)
    true_labels = torch.arange(sample_count) % CLASS_COUNT
    centers = 5 * torch.eye(CLASS_COUNT, FEATURE_COUNT)
    x = torch.randn(sample_count, FEATURE_COUNT, generator=generator) + centers[true_labels]
    is_flipped = torch.rand(sample_count, generator=generator) < noise_rate
    offsets = torch.randint(1, CLASS_COUNT, (sample_count,), generator=generator)
    return TensorDataset(x, (true_labels + is_flipped * offsets) % CLASS_COUNT), is_flipped


def make_model_and_optimizer(learning_rate=0.1):
    torch.manual_seed(0)
    model = nn.Linear(FEATURE_COUNT, CLASS_COUNT)
    return model, torch.optim.SGD(model.parameters(), lr=learning_rate, momentum=0.5)


def run_optimizer_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_model(bdr, loader, epoch_count=6):
    """Train a linear model; each iteration over `loader` yields an epoch of `(index, (x, y))`."""
    model, optimizer = make_model_and_optimizer()
    for _ in range(epoch_count):
        for index, (x, y) in loader:
            run_optimizer_step(optimizer, bdr.cross_entropy(model(x), y, index))
        bdr.step()
    return model


class SlicingLoader:
    """Batches a `TensorDataset` by indexing it with `bdr.indices()`, without a `DataLoader`."""

    def __init__(self, bdr, dataset, batch_size=32):
        self.bdr, self.dataset, self.batch_size = bdr, dataset, batch_size

    def __iter__(self):
        batches = self.bdr.indices().split(self.batch_size)
        return ((index, self.dataset[index]) for index in batches if len(index))


def assert_noise_removed(keep, is_flipped, min_f1=0.9):
    is_removed = ~keep
    assert 2 * (is_removed & is_flipped).sum() / (is_removed.sum() + is_flipped.sum()) > min_f1


def round_trip_state(state):
    """Return `state` after `torch.save` and `torch.load(weights_only=True)`."""
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
