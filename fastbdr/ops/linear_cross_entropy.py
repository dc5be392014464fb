"""A linear layer fused with cross-entropy, which never holds the logits of the whole batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdr._torch_compat import is_tracing
from fastbdr.ops.chunked_loss import MIN_CHUNK_ELEMENTS, compute_entropy
from fastbdr.ops.cross_entropy import cross_entropy, cross_entropy_with_stats
from fastbdr.ops.devices import check_same_device
from fastbdr.ops.dispatch import is_native
from fastbdr.ops.linear_operator import linear_cross_entropy_operator
from fastbdr.ops.reduction import cast_loss_dtype, check_reduction
from fastbdr.ops.row_stats import FIELD_COUNT, RowStats


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """Compute `cross_entropy(linear(input, linear_weight, linear_bias), target)` in chunks of rows.

    It replaces `torch.nn.functional.linear_cross_entropy`, and holds at most an eighth of the
    logits. Ignored rows take no matrix product; on a GPU, counting them waits for the device.
    Probability targets and a `linear_weight` of more than two dimensions need the whole logits.

    Args:
        input: Features of shape [..., feature_count].
        linear_weight: Shape [class_count, feature_count], or for a K-dimensional loss
            [class_count, d1, ..., dK, feature_count].
        target: Class indices with the shape of `input` without its last dimension, followed by
            [d1, ..., dK] if any. Or probabilities with the shape of the logits.
        linear_bias: With the shape of `linear_weight` without its last dimension.
        weight: Class weights of shape [class_count].
        reduction: "none", "mean" or "sum". With "none", and in float16, the backward pass computes
            the logits again.
        ignore_index: The target value that contributes no loss and no gradient. None means −100.
        label_smoothing: The weight of the uniform distribution in the target, from 0 to 1.
        options: A `torch.nn.LinearCrossEntropyOptions`. Its `batch_chunk_size`, if set, is the
            number of rows in a chunk.

    Returns:
        A scalar, or for `reduction="none"` a loss for each class index.

    Raises:
        IndexError: A class is out of range. On a GPU the loss is NaN instead.
        RuntimeError: As in torch, the operands' shapes or dtypes, or an option, are invalid.
        ValueError: `target` has the wrong shape, `reduction` is unknown, or the devices differ.

    Example:
        >>> import torch, fastbdr
        >>> hidden = torch.zeros(6, 16, requires_grad=True)
        >>> head = torch.nn.Linear(16, 1000, bias=False)
        >>> target = torch.tensor([-100, -100, 17, 4, 980, 2])
        >>> loss = fastbdr.linear_cross_entropy(hidden, head.weight, target)
        >>> loss.backward()
        >>> round(loss.item(), 4)
        6.9078
    """
    _check_operands(input, linear_weight, linear_bias)
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError(f"ignore_index must be None for probability targets, got {ignore_index}")
    arguments: dict[str, Any] = {"reduction": reduction, "label_smoothing": label_smoothing}
    arguments["ignore_index"] = -100 if ignore_index is None else ignore_index
    if linear_weight.ndim > 2 or target.is_floating_point():
        logits = _compute_logits(input, linear_weight, linear_bias)
        is_per_class = target.is_floating_point() and input.ndim > 2
        target = target.movedim(-1, 1) if is_per_class else target
        return cross_entropy(logits, target, weight, **arguments)
    loss, _ = compute_linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        options=options,
        needs_stats=False,
        **arguments,
    )
    return cast_loss_dtype(loss, input)


def compute_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    row_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    options: Any = None,
    needs_stats: bool = True,
    metrics: dict[str, Tensor] | None = None,
) -> tuple[Tensor, RowStats | None]:
    """Return the loss in at least float32, and RowStats with the shape of `target`.

    `target` holds class indices. `row_weight` has its shape and multiplies the losses; a row with
    weight 0 takes only the product for its logits. `metrics` is as in `BDR.linear_cross_entropy`,
    and the other arguments are as above.
    """
    needs_metrics = metrics is not None
    check_reduction(reduction)
    _check_operands(input, linear_weight, linear_bias)
    _check_target(input, linear_weight, target, weight)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    shape, row_count = target.shape, target.numel()
    operands = _apply_autocast(
        input.reshape(row_count, input.shape[-1]), linear_weight, linear_bias
    )
    dtype, target = operands[0].dtype, target.reshape(row_count).long()
    loss_dtype = torch.promote_types(dtype, torch.float32)
    if row_weight is None:
        row_weight = torch.ones_like(target, dtype=loss_dtype)
    row_weight = row_weight.reshape(row_count).to(loss_dtype)

    chunk_size = None if options is None else options.batch_chunk_size
    has_kernels = all(is_native(x, target, weight) for x in operands if x is not None)
    if has_kernels and (
        chunk_size or _needs_chunks(len(linear_weight), target, row_weight, ignore_index)
    ):
        # The gradient of unreduced losses is not known yet, nor is the loss scale that keeps
        # float16 gradients from underflowing.
        can_precompute = torch.is_grad_enabled() and reduction != "none" and dtype != torch.float16
        needs_gradient = [can_precompute and x is not None and x.requires_grad for x in operands]
        settings = ignore_index, reduction, label_smoothing, chunk_size
        needs = needs_stats or needs_metrics, needs_metrics, needs_gradient
        loss, packed, entropy, *_ = linear_cross_entropy_operator(
            *operands, target, weight, row_weight, *settings, *needs
        )
        stats = RowStats.unpack(packed.view(FIELD_COUNT, *shape)) if needs[0] else None
    else:
        logits = F.linear(*operands)
        loss, stats = cross_entropy_with_stats(
            logits,
            target,
            weight=weight,
            sample_weight=row_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        stats = RowStats(*(field.view(shape) for field in stats))
        entropy = compute_entropy(logits.detach()) if needs_metrics else None
    if metrics is not None and stats is not None:
        metrics["entropy"] = entropy.view(shape).where(stats.given_label >= 0, 0)
        # As in argmax, the lowest class wins a tie.
        wins_tie = (stats.margin == 0) & (stats.given_label < stats.top_other_class)
        metrics["is_correct"] = (stats.margin < 0) | wins_tie
    return (loss.view(shape) if reduction == "none" else loss), stats


def _needs_chunks(class_count: int, target: Tensor, row_weight: Tensor, ignore_index: int) -> bool:
    """Return whether the operator saves memory or products, which its overhead needs to pay."""
    if is_tracing() or len(target) * class_count > MIN_CHUNK_ELEMENTS:
        return True
    return target.is_cpu and not ((target != ignore_index).all() and row_weight.all())


def _compute_logits(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> Tensor:
    """Return the logits in the layout of `cross_entropy`."""
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = F.linear(input, linear_weight.flatten(0, -2), bias)
    logits = logits.view(*input.shape[:-1], *linear_weight.shape[:-1])
    return logits.movedim(input.ndim - 1, 1) if input.ndim > 2 else logits


def _apply_autocast(*operands: Any) -> list[Any]:
    """Cast the operands as autocast does for `linear`, and check that their dtypes agree."""
    device_type = operands[0].device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        operands = tuple(
            x if x is None or x.dtype == torch.float64 else x.to(dtype) for x in operands
        )
    dtypes = [operand.dtype for operand in operands if operand is not None]
    if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
        raise RuntimeError(
            f"input, linear_weight and linear_bias must have one floating dtype, got {dtypes}"
        )
    return list(operands)


def _check_operands(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> None:
    input_shape, weight_shape = tuple(input.shape), tuple(linear_weight.shape)
    if len(weight_shape) < 2 or input_shape[-1:] != weight_shape[-1:] or weight_shape[0] == 0:
        raise RuntimeError(
            "input and linear_weight must have shapes [..., features] and [classes, features], "
            f"got {input_shape} and {weight_shape}"
        )
    if len(weight_shape) > 2 and len(input_shape) != 2:
        raise RuntimeError(
            f"input must have shape [batch, features] for a linear_weight of shape {weight_shape}, "
            f"got {input_shape}"
        )
    if linear_bias is not None and tuple(linear_bias.shape) != weight_shape[:-1]:
        raise RuntimeError(
            f"linear_bias must have shape {weight_shape[:-1]}, got {tuple(linear_bias.shape)}"
        )
    check_same_device("linear_weight", linear_weight, "input", input)
    check_same_device("linear_bias", linear_bias, "input", input)


def _check_target(
    input: Tensor, linear_weight: Tensor, target: Tensor, weight: Tensor | None
) -> None:
    if linear_weight.ndim != 2:
        raise RuntimeError(
            f"linear_weight must have shape [classes, features], got {tuple(linear_weight.shape)}"
        )
    if target.is_floating_point() or target.shape != input.shape[:-1]:
        raise ValueError(
            f"target must hold class indices of shape {tuple(input.shape[:-1])}, got "
            f"{target.dtype} of shape {tuple(target.shape)}"
        )
    if weight is not None and weight.shape != linear_weight.shape[:1]:
        raise RuntimeError(
            f"weight must have shape {tuple(linear_weight.shape[:1])}, got {tuple(weight.shape)}"
        )
    check_same_device("target", target, "input", input)
    check_same_device("weight", weight, "input", input)
