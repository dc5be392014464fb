"""The threshold rule of Bimodal Distribution Removal. With ndarrays it does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from fastbdr import _native
from fastbdr.ops.analysis import Analysis
from fastbdr.ops.devices import check_same_device, has_kernels

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray
    from torch import Tensor


@overload
def filter(losses: Tensor, alpha: float = 0.5, mask: Tensor | None = None) -> Tensor: ...
@overload
def filter(
    losses: ArrayLike, alpha: float = 0.5, mask: ArrayLike | None = None
) -> NDArray[np.bool_]: ...
def filter(losses: Any, alpha: float = 0.5, mask: Any = None) -> Any:
    """Apply the published threshold rule once, and return the mask of the kept losses.

    The tail is the losses above the mean. Those at or above the tail's mean plus `alpha` times its
    standard deviation are removed. The rule finds a tail in any losses, including those of clean
    data, and one application removes only part of a high mode. To find wrong labels during
    training, use `fastbdr.BDR`.

    Args:
        losses: A tensor, an ndarray or a list of any shape [...]. NaN and ±inf are not kept, and
            are excluded from the statistics.
        alpha: From 0, which removes the most, to 1.
        mask: Booleans of the same shape [...], false for padding. Padding is kept, and is excluded
            from the statistics.

    Returns:
        Booleans with the shape, library and device of `losses`.

    Raises:
        ValueError: `losses` is a scalar, `alpha` is out of range, or `mask` does not match.

    Example:
        >>> import fastbdr
        >>> fastbdr.filter([0.1, 0.2, 0.1, 0.3, 4.0]).tolist()
        [True, True, True, True, False]
    """
    if has_kernels(losses):
        return _native.filter(losses, alpha, mask)
    cpu_losses, cpu_mask = _copy_to_cpu(losses, mask)
    return _native.filter(cpu_losses, alpha, cpu_mask).to(losses.device)


def analyze(
    losses: Tensor | ArrayLike,
    alpha: float = 0.5,
    bins: int = 64,
    mask: Tensor | ArrayLike | None = None,
    *,
    range: tuple[float, float] | None = None,
) -> Analysis[Any]:
    """Apply the rule of `filter`, and return its statistics and a histogram too.

    Args:
        losses: As in `filter`, of any shape [...].
        alpha: From 0, which removes the most, to 1.
        bins: The number of histogram bins, at most 16,384.
        mask: Booleans of the same shape [...], false for padding.
        range: (low, high) for linear bins. By default they are log-spaced from 2⁻²⁰ to 2¹².

    Returns:
        The mask and the statistics, in the library and on the device of `losses`.

    Raises:
        ValueError: `losses` is a scalar, an option is out of range, or `mask` does not match.
    """
    if has_kernels(losses):
        return Analysis(*_native.analyze(losses, alpha, bins, range, mask))
    return _analyze_on_cpu(losses, alpha, bins, range, mask)


def analyze_logits(
    logits: Tensor | ArrayLike,
    target: Tensor | ArrayLike,
    alpha: float = 0.5,
    bins: int = 64,
    ignore_index: int = -100,
    *,
    range: tuple[float, float] | None = None,
) -> Analysis[Any]:
    """Apply `analyze` to each row's cross-entropy, in one read of the logits.

    Args:
        logits: Shape [batch_size, class_count, ...].
        target: Class indices of shape [batch_size, ...].
        alpha: From 0, which removes the most, to 1.
        bins: The number of histogram bins, at most 16,384.
        ignore_index: The target value that marks a row as padding, with a loss of 0.
        range: (low, high) for linear bins. By default they are log-spaced from 2⁻²⁰ to 2¹².

    Returns:
        The losses, which have no gradient, with their mask and statistics.

    Raises:
        IndexError: A class is out of range. On a GPU, reading the result's `indices` raises it.
        ValueError: The shapes do not match, or an option is out of range.
    """
    if has_kernels(logits):
        return Analysis(*_native.analyze_logits(logits, target, alpha, bins, range, ignore_index))
    losses, is_valid = _compute_losses_with_torch(logits, target, ignore_index)
    return _analyze_on_cpu(losses, alpha, bins, range, is_valid)


def _copy_to_cpu(losses: Any, mask: Any) -> tuple[Tensor, Tensor | None]:
    check_same_device("mask", mask, "losses", losses)
    return losses.detach().cpu(), None if mask is None else mask.cpu()


def _analyze_on_cpu(
    losses: Any, alpha: float, bins: int, range: tuple[float, float] | None, mask: Any
) -> Analysis[Any]:
    cpu_losses, cpu_mask = _copy_to_cpu(losses, mask)
    _, keep, indices, summary, counts = _native.analyze(cpu_losses, alpha, bins, range, cpu_mask)
    if losses.is_mps:  # which has no float64
        summary = summary.float()
    return Analysis(losses, *(x.to(losses.device) for x in (keep, indices, summary, counts)))


def _compute_losses_with_torch(
    logits: Any, target: Any, ignore_index: int
) -> tuple[Tensor, Tensor]:
    from fastbdr.ops.cross_entropy import cross_entropy
    from fastbdr.ops.reduction import upcast_to_float32

    logits = upcast_to_float32(logits.detach())
    losses = cross_entropy(logits, target.long(), ignore_index=ignore_index, reduction="none")
    return losses, target.long() != ignore_index
