"""Unusual inputs for the binary, token, pixel and linear losses, each beside torch's plain loss."""

from functools import partial

import torch
import torch.nn.functional as F

import fastbdr
from benchmarks.latency.baselines import assert_same_gradient, make_backward_step

SAMPLE_COUNT = 50_000


def format_shape(shape):
    return "×".join(f"{length:,}" for length in shape)


def make_bdr(batch_size):
    """Return a new BDR, and a batch's index."""
    return fastbdr.BDR(SAMPLE_COUNT), torch.randperm(SAMPLE_COUNT)[:batch_size]


def make_case(call, name, input, candidate, baseline, *arguments):
    """Return a case with the backward pass, after checking that the gradients agree."""
    steps = [make_backward_step(loss, input, *arguments) for loss in (candidate, baseline)]
    assert_same_gradient(*steps)
    return f"{call} with backward", name, *steps


def generate_binary_cases():
    for shape in [(7,), (20_011,), (1, 5003), (63, 3), (4099, 7), (509, 1001), (5, 3, 61, 67)]:
        logits, target = torch.randn(shape), torch.randint(2, shape).float()
        variants = {
            "": (logits, {}),
            " bfloat16": (logits.bfloat16(), {}),
            " transposed": (logits.movedim(0, -1).contiguous().movedim(-1, 0), {}),
            " pos_weight": (logits, {"pos_weight": torch.rand(shape[-1])}),
        }
        for variant, (input, options) in variants.items():
            bdr, index = make_bdr(shape[0])
            yield make_case(
                "bdr.binary_cross_entropy_with_logits",
                format_shape(shape) + variant,
                input,
                partial(bdr.binary_cross_entropy_with_logits, index=index, **options),
                partial(F.binary_cross_entropy_with_logits, **options),
                target.to(input.dtype),
            )


def record_own_loss(bdr, index, logits, target):
    losses = F.cross_entropy(logits, target, reduction="none")
    return bdr.record(losses, index, logits=logits, target=target)


def weigh_own_loss(bdr, index, logits, target):
    weights = bdr.weigh_positions(logits, target, index)
    return (F.cross_entropy(logits, target, reduction="none") * weights).mean()


def generate_position_cases():
    """The calls that take a loss of the user's include torch's loss, so they stay below 1."""
    batches = {
        "tokens": [(3, 17, 5), (61, 203, 11), (5, 509, 251), (3, 61, 30_011)],
        "pixels": [(1, 2, 301, 307), (3, 19, 97, 101), (509, 3, 7, 7), (1, 4, 31, 37, 41)],
    }
    for kind, shapes in batches.items():
        for shape in shapes:
            logits = torch.randn(shape).mT if kind == "tokens" else torch.randn(shape)
            name, target_shape = f"{format_shape(logits.shape)} {kind}", logits[:, 0].shape
            target = torch.randint(logits.shape[1], target_shape)
            bdr, index = make_bdr(shape[0])
            losses = {
                "bdr.cross_entropy": partial(bdr.cross_entropy, index=index),
                "bdr.record of logits": partial(record_own_loss, bdr, index),
                "bdr.weigh_positions": partial(weigh_own_loss, bdr, index),
            }
            for call, loss in losses.items():
                yield make_case(call, name, logits, loss, F.cross_entropy, target)
            if kind == "tokens":
                segment_ids = torch.arange(shape[0]).repeat_interleave(shape[1])
                loss = partial(bdr.cross_entropy, index=index, segment_ids=segment_ids)
                rows, name = logits.mT.flatten(0, 1), f"{name}, packed"
                yield make_case(
                    "bdr.cross_entropy", name, rows, loss, F.cross_entropy, target.ravel()
                )


def compute_linear_loss(features, weight, target):
    return F.cross_entropy(F.linear(features, weight), target)


def generate_linear_cases():
    for shape in [(7, 13, 3), (61, 127, 1001), (4099, 31, 11), (257, 127, 20_011)]:
        row_count, feature_count, class_count = shape
        features, target = torch.randn(shape[:2]), torch.randint(class_count, (row_count,))
        weight = torch.nn.Linear(feature_count, class_count).weight
        bdr, index = make_bdr(row_count)
        losses = {
            "linear_cross_entropy": fastbdr.linear_cross_entropy,
            "bdr.linear_cross_entropy": partial(bdr.linear_cross_entropy, index=index),
        }
        for call, loss in losses.items():
            name = format_shape(shape)
            yield make_case(call, name, features, loss, compute_linear_loss, weight, target)
