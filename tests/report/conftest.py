import pytest
import torch
from torch.utils.data import TensorDataset

import fastbdr


@pytest.fixture
def make_bdr():
    """Return a factory of BDRs with confident logits, whose first labels are flipped."""

    def create(size=200, classes=4, flipped_count=40, data=None, step_count=1, **options):
        true_labels = torch.arange(size) % classes
        labels = torch.where(
            torch.arange(size) < flipped_count, (true_labels + 1) % classes, true_labels
        )
        logits = torch.rand(size, classes).scatter(1, true_labels[:, None], 12.0)
        bdr = fastbdr.BDR(size if data is None else data, **options)
        for _ in range(step_count):
            bdr.observe(logits, labels, torch.arange(size))
            bdr.step()
        return bdr, logits, labels

    return create


@pytest.fixture
def images():
    return TensorDataset(torch.rand(200, 3, 16, 16), torch.zeros(200))
