"""Fuzzing of the bindings: no crash, and under the sanitizers no invalid memory access."""

import contextlib
import random

import numpy as np
import pytest
import torch

from fastbdr import _native
from fastbdr.ops.sample_table import SampleTable

NUMBERS = [-(2**63), -(2**31), -100, -1, 0, 1, 2, 3, 5, 17, 2**33, 2**63 - 1, 2**70]
INVALID_VALUES = [
    None,
    "mean",
    0.5,
    float("nan"),
    float("inf"),
    True,
    (),
    (1, 0),
    [[1], [2, 3]],
    object(),
]
SHAPES = [(), (0,), (1,), (3,), (5,), (13,), (3, 0), (0, 5), (3, 5), (5, 3), (7, 9), (3, 5, 2)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
DTYPES += [torch.bool, torch.uint8, torch.int32, torch.int64]


def make_random_array(rng):
    values = torch.randint(-2, 9, rng.choice(SHAPES)).to(rng.choice(DTYPES))
    views = [
        lambda t: t,
        lambda t: t.transpose(0, -1),
        lambda t: t.expand(3, *t.shape),
        lambda t: t.flatten()[1::2],
        lambda t: t.to("meta"),
        lambda t: t.float().to_sparse(),
        lambda t: t.real.float().numpy()[..., None][::-1],
        lambda t: t.real.double().numpy().astype(">f8"),
        lambda t: np.frombuffer(bytes(4 * t.numel() + 1), np.float32, offset=1),
    ]
    return rng.choice(views)(values)


def mutate_one_argument(arguments, rng):
    index = rng.randrange(len(arguments))
    return (*arguments[:index], mutate_argument(arguments[index], rng), *arguments[index + 1 :])


def mutate_argument(argument, rng):
    if isinstance(argument, tuple) and argument and rng.random() < 0.8:
        return mutate_one_argument(argument, rng)
    if isinstance(argument, list) and argument and rng.random() < 0.8:
        return list(mutate_one_argument(argument, rng))
    if isinstance(argument, torch.Tensor) and argument.dtype == torch.int64 and rng.random() < 0.4:
        return torch.full(argument.shape, rng.choice(NUMBERS[:-1]))
    return make_random_array(rng) if rng.random() < 0.7 else rng.choice(NUMBERS + INVALID_VALUES)


def make_valid_arguments():
    logits, target, weight = torch.randn(3, 5), torch.tensor([0, 4, 2]), torch.ones(5)
    table = (*SampleTable.allocate(9), torch.tensor([8, 0, 3]), 9)
    return {
        "filter": (logits, 0.5, logits > 0),
        "analyze": (logits, 0.5, 8, (0.0, 1.0), logits > 0),
        "analyze_logits": (logits, target, 0.5, 8, None, -100),
        "cross_entropy_forward": (
            logits,
            target,
            weight,
            torch.ones(3),
            -100,
            "mean",
            0.1,
            table,
            3,
        ),
        "cross_entropy_backward": (torch.ones(3), logits, target, weight, torch.ones(13)),
        "binary_cross_entropy": (
            logits,
            logits.sigmoid(),
            weight,
            weight,
            torch.ones(3),
            "mean",
            table,
            3,
        ),
        "update_sample_table": (table, [torch.zeros(3)] * 5),
        "mask_invalid_targets": (table[1], target, 4, -100),
        "compute_permutation": (17, 1, 2, 3, 5),
        "raise_range_error": (0, 0, 0),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", make_valid_arguments())
def test_invalid_call_does_not_crash(name):
    function, rng, accepted_count = getattr(_native, name), random.Random(0), 0
    function(*make_valid_arguments()[name])
    for _ in range(1500):
        arguments = make_valid_arguments()[name]
        for _ in range(rng.choice([1, 1, 2, 3])):
            arguments = mutate_one_argument(arguments, rng)
        with contextlib.suppress(BufferError, IndexError, RuntimeError, TypeError, ValueError):
            function(*arguments)
            accepted_count += 1
    assert 0 < accepted_count < 1500  # Both valid and invalid calls were made.
