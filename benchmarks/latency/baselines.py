"""The rule as a careful user of each library would write it."""

import torch
import torch.nn.functional as F


def filter_numpy(losses, alpha=0.5):
    tail = losses.compress(losses > losses.mean())
    return losses < tail.mean() + alpha * tail.std()


def filter_by_selection(losses, alpha=0.5):
    std, mean = torch.std_mean(losses[losses > losses.mean()], correction=0)
    return losses < mean + alpha * std


def compute_tail_statistics(losses, mean):
    """With no shape that depends on the data, so that it fuses and never synchronizes."""
    in_tail = losses > mean
    count = in_tail.sum()
    tail_mean = losses.where(in_tail, 0).sum() / count
    return tail_mean, ((losses - tail_mean).where(in_tail, 0).square().sum() / count).sqrt()


def filter_by_masking(losses, alpha=0.5):
    tail_mean, tail_std = compute_tail_statistics(losses, losses.mean())
    return losses < tail_mean + alpha * tail_std


def _compute_statistics(losses, alpha=0.5, bins=64):
    variance, mean = torch.var_mean(losses, correction=0)
    tail_mean, tail_std = compute_tail_statistics(losses, mean)
    threshold = tail_mean + alpha * tail_std
    positions = ((losses.log2() + 20) * (bins / 32)).clamp(0, bins - 1).int()
    error_variance = losses.neg().expm1().var(correction=0)
    statistics = (
        threshold,
        mean,
        variance,
        error_variance,
        tail_mean,
        tail_std,
        (~losses.isfinite()).sum(),
    )
    return losses, losses < threshold, positions, statistics


def _compute_logits_statistics(logits, target):
    return _compute_statistics(F.cross_entropy(logits, target, reduction="none"))


def make_analyzer(from_logits, compiled):
    """A function with the outputs of `analyze`. What a compiler cannot fuse stays outside it."""
    compute = _compute_logits_statistics if from_logits else _compute_statistics
    compute = torch.compile(compute, dynamic=False) if compiled else compute

    def analyze(*inputs):
        losses, keep, positions, statistics = compute(*inputs)
        return losses, keep, keep.nonzero()[:, 0], positions.bincount(minlength=64), statistics

    return analyze


def make_backward_step(loss, logits, *arguments):
    """Return a function that runs the forward and the backward pass, and returns the gradient."""
    logits = logits.detach().requires_grad_()

    def step():
        logits.grad = None
        loss(logits, *arguments).backward()
        return logits.grad

    return step


def assert_same_gradient(step, baseline_step):
    """Compare relative to the largest entry, since the gradient of a mean is tiny."""
    actual, expected = step(), baseline_step()
    # torch rounds the log-probabilities to the logits' dtype before it exponentiates them.
    tolerance = max(1e-4, 8 * torch.finfo(expected.dtype).eps)
    atol = tolerance * float(expected.abs().max()) + torch.finfo(expected.dtype).tiny
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)
