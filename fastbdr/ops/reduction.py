"""Weighting, reduction and dtype rules for losses that are already computed."""

import math

import torch
from torch import Tensor

from fastbdr._torch_compat import is_tracing, is_transform_active

HALF_DTYPES = frozenset((torch.float16, torch.bfloat16))
FLOAT_DTYPES = frozenset((*HALF_DTYPES, torch.float32, torch.float64))


def check_reduction(reduction: str) -> None:
    """Raise ValueError unless `reduction` is one of torch's three."""
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def upcast_to_float32(values: Tensor) -> Tensor:
    """Convert float16 and bfloat16 to float32, and return other dtypes unchanged."""
    return values.float() if values.dtype in HALF_DTYPES else values


def cast_loss_dtype(loss: Tensor, logits: Tensor) -> Tensor:
    """Give `loss` the dtype of torch's loss: that of `logits`, or float32 under autocast."""
    if logits.dtype in HALF_DTYPES and not torch.is_autocast_enabled(logits.device.type):
        return loss.to(logits.dtype)
    return loss


def compute_sample_means(losses: Tensor, mask: Tensor | None) -> Tensor:
    """Average [batch, ...] losses over the positions where `mask` is true, giving [batch].

    Unlike a sum, a mean does not grow with the sequence length. It is NaN for an empty sample.
    """
    if losses.ndim > 2:
        losses, mask = losses.flatten(1), None if mask is None else mask.flatten(1)
    if losses.ndim == 1:
        return losses if mask is None else losses.where(mask, torch.nan)
    if mask is None:
        return losses.mean(1)
    return losses.where(mask, 0).sum(1) / mask.sum(1)


def is_eager_cpu(tensor: Tensor) -> bool:
    """Return whether Python can branch on the values of `tensor` at no cost."""
    return (
        type(tensor) is Tensor and tensor.is_cpu and not is_tracing() and not is_transform_active()
    )


def mask_zero_weight(values: Tensor, sample_weight: Tensor | None) -> Tensor:
    """Set the [batch, ...] values of the samples with weight 0 to 0, even where they are NaN."""
    if sample_weight is None:
        return values
    return values.masked_fill(expand_to_rows(sample_weight, values) == 0, 0)


def reduce_losses(
    losses: Tensor, sample_weight: Tensor | None, reduction: str, denominator: Tensor | None = None
) -> Tensor:
    """Multiply [batch, ...] losses by the [batch] `sample_weight`, and reduce them.

    A mean divides by `denominator`, or by the number of losses if that is None.
    """
    if sample_weight is not None:
        if reduction != "none" and is_eager_cpu(losses) and losses.dtype is sample_weight.dtype:
            # This needs fewer autograd nodes. If the result is finite, no loss needed masking.
            factor = sample_weight
            if reduction == "mean":
                factor = factor.div(losses.numel() if denominator is None else denominator)
            if losses.ndim == 1:
                loss = losses.dot(factor)
            else:
                loss = (losses * expand_to_rows(factor, losses)).sum()
            if losses.numel() and math.isfinite(loss.item()):
                return loss
        losses = mask_zero_weight(losses, sample_weight) * expand_to_rows(sample_weight, losses)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if denominator is None else losses.sum() / denominator


def expand_to_rows(sample_weight: Tensor, values: Tensor) -> Tensor:
    """Make weights of shape [batch], or of the shape of `values`, broadcast against `values`."""
    trailing_dims = (1,) * (values.ndim - sample_weight.ndim)
    return sample_weight.to(values.device).view(*sample_weight.shape, *trailing_dims)
