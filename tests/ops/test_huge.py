"""Sizes beyond 32 bits. Unwritten zero pages use no memory, so the peak is the 9 GB of output."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastbdr

MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
pytestmark = pytest.mark.skipif(MEMORY_BYTES < 20e9, reason="needs a machine with 20 GB of memory")


def test_filter_beyond_int32_size():
    losses = np.zeros(2**31 + 1000, np.float16)
    losses[[5, 2**31 - 1, 2**31 + 7, -1]] = 1, 1, 9, 9
    keep = fastbdr.filter(losses)
    assert len(keep) - np.count_nonzero(keep) == 2
    assert not keep[[2**31 + 7, -1]].any()


def test_cross_entropy_beyond_uint32_size():
    row_count, class_count = 2**16 + 3, 2**16
    logits = torch.from_numpy(np.zeros((row_count, class_count), np.float16))
    logits[-2:] = torch.randn(2, class_count)
    target, last = torch.randint(class_count, (row_count,)), logits[-3:].float().requires_grad_()
    losses = fastbdr.cross_entropy(logits.requires_grad_(), target, reduction="none")
    expected = F.cross_entropy(last, target[-3:], reduction="none")
    torch.testing.assert_close(losses[-3:], expected.half())
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    torch.testing.assert_close(gradient[-3:], torch.autograd.grad(expected.sum(), last)[0].half())
