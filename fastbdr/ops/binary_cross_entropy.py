"""Binary cross-entropy with logits, for one label or several, with RowStats for each sample.

The RowStats of one logit z are those of the two-class logits [0, z]. With several labels, label j
has the classes 2j (negative) and 2j + 1 (positive); the loss is the mean over the labels, and the
other fields describe the label with the largest margin. A soft target counts as its nearer class.
"""

from typing import Any

import torch
from torch import Tensor

from fastbdr import _native
from fastbdr._torch_compat import is_tracing
from fastbdr.ops import reference
from fastbdr.ops.dispatch import supports_logits
from fastbdr.ops.reduction import cast_loss_dtype, check_reduction, is_eager_cpu
from fastbdr.ops.row_stats import FIELD_COUNT, RowStats
from fastbdr.ops.sample_table import SampleTable, TableArguments, check_batch_size

# (target, weight, pos_weight, sample_weight, reduction, table_arguments)
type _Arguments = tuple[
    Tensor, Tensor | None, Tensor | None, Tensor | None, str, TableArguments | None
]


def binary_cross_entropy_with_stats(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, RowStats]:
    """Compute the binary cross-entropy and each sample's statistics in one read of the logits.

    Args:
        logits: Shape [batch_size] or [batch_size, ...].
        target: Values from 0 to 1 of any real dtype, with the shape of `logits`.
        weight: Factors of the losses, broadcastable to the shape of `logits`.
        pos_weight: Factors of the positive term, broadcastable to the shape of `logits`.
        sample_weight: Shape [batch_size], without a gradient. A sample with weight 0 has a loss and
            a gradient of 0, even if its logits are NaN. The mean's denominator does not change.
        reduction: "none", "mean" or "sum".

    Returns:
        The differentiable loss in at least float32, and RowStats of shape [batch_size].

    Raises:
        ValueError: `logits` has no batch dimension, or `target` has another shape.
    """
    check_reduction(reduction)
    _check_shapes(logits, target)
    if not _is_native(logits, target, weight, pos_weight):
        loss = reference.compute_binary_cross_entropy(
            logits, target, weight, pos_weight, sample_weight, reduction=reduction
        )
        return loss, reference.compute_binary_row_stats(logits, target)
    rows = logits
    if logits.ndim > 2:
        rows, target = logits.flatten(1), target.flatten(1)
        weight, pos_weight = (
            None if factor is None else factor.expand_as(logits).flatten(1)
            for factor in (weight, pos_weight)
        )
    arguments = target, weight, pos_weight, sample_weight, reduction, None
    loss, packed = _run_kernel(rows, arguments, _native.RETURN_STATS)
    return loss.view_as(logits) if reduction == "none" else loss, RowStats.unpack(packed)


def compute_binary_row_stats(
    logits: Tensor, target: Tensor, mask: Tensor | None = None
) -> RowStats:
    """Return the [batch_size] RowStats of binary logits, omitting labels where `mask` is false."""
    # On the CPU, reading the mask needs no synchronization.
    if mask is not None and not (is_eager_cpu(mask) and mask.all()):
        _check_shapes(logits, target)
        return reference.compute_binary_row_stats(logits, target, mask)
    return binary_cross_entropy_with_stats(logits.detach(), target.detach())[1]


def record_binary_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: str,
    table_arguments: TableArguments,
) -> Tensor:
    """Return the loss with a SampleTable's weights, and store the batch's statistics there."""
    if _is_native(logits, target, weight, pos_weight) and logits.ndim <= 2 and not is_tracing():
        arguments = target, weight, pos_weight, None, reduction, table_arguments
        return cast_loss_dtype(_run_kernel(logits, arguments, _native.LOSS_ONLY), logits)

    fields, status, index, flags = table_arguments
    table = SampleTable(fields, status)
    _check_shapes(logits, target)
    check_batch_size(logits, index)
    loss, stats = binary_cross_entropy_with_stats(
        logits,
        target,
        weight=weight,
        pos_weight=pos_weight,
        sample_weight=table.read_weights(index).to(logits.device),
        reduction=reduction,
    )
    table.write(index, stats, flags)
    return cast_loss_dtype(loss, logits)


def _check_shapes(logits: Tensor, target: Tensor) -> None:
    if not isinstance(logits, Tensor) or not isinstance(target, Tensor):
        raise TypeError(
            f"input and target must be tensors, got {type(logits).__name__} and "
            f"{type(target).__name__}"
        )
    if logits.ndim == 0 or logits.shape != target.shape:
        raise ValueError(
            f"input and target must have one shape, [batch, ...], got {tuple(logits.shape)} and "
            f"{tuple(target.shape)}"
        )


def _is_native(
    logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None
) -> bool:
    return (
        supports_logits(logits)
        and type(target) is Tensor
        and not target.requires_grad
        and (weight is None or not weight.requires_grad)
        and (pos_weight is None or not pos_weight.requires_grad)
    )


def _run_kernel(logits: Tensor, arguments: _Arguments, outputs: int) -> Any:
    """Run the kernel differentiably, in the manner of `dispatch.run_cross_entropy`."""
    if arguments[-1] is None and is_tracing():
        loss, _, stats = binary_cross_entropy_operator(logits, *arguments[:-1])
    elif logits.requires_grad and torch.is_grad_enabled():
        return _BinaryCrossEntropy.apply(logits, arguments, outputs)
    else:
        loss, _, _, stats = _native.binary_cross_entropy(logits, *arguments, outputs)
    return (loss, stats) if outputs else loss


def _compute_gradient(ctx: Any, grad_output: Tensor) -> Tensor:
    gradient, logits, *operands = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return grad_output.mul(gradient)  # Autograd casts it to the dtype of the logits.
    # Second derivatives.
    loss = reference.compute_binary_cross_entropy(logits, *operands, reduction=ctx.reduction)
    grad_logits: Tensor = torch.autograd.grad(loss, logits, grad_output, create_graph=True)[0]
    return grad_logits


class _BinaryCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, arguments: _Arguments, outputs: int) -> Any:
        loss, gradient, sample_weight, stats = _native.binary_cross_entropy(
            logits, *arguments, outputs | _native.SAVE_FOR_BACKWARD
        )
        target, weight, pos_weight, _, ctx.reduction, _ = arguments
        ctx.save_for_backward(gradient, logits, target, weight, pos_weight, sample_weight)
        return loss if stats is None else (loss, stats)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: object) -> tuple[Tensor, None, None]:
        return _compute_gradient(ctx, grad_output), None, None


@torch.library.custom_op("fastbdr::binary_cross_entropy", mutates_args=())
def binary_cross_entropy_operator(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    sample_weight: Tensor | None,
    reduction: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, its gradient and the packed RowStats, for logits of 1 or 2 dimensions."""
    outputs = _native.SAVE_FOR_BACKWARD | _native.RETURN_STATS
    loss, gradient, _, stats = _native.binary_cross_entropy(
        logits, target, weight, pos_weight, sample_weight, reduction, None, outputs
    )
    return loss, gradient, stats


@binary_cross_entropy_operator.register_fake
def _fake_binary_cross_entropy(logits: Tensor, *arguments: object) -> tuple[Tensor, Tensor, Tensor]:
    dtype, reduction = torch.promote_types(logits.dtype, torch.float32), arguments[-1]
    return (
        logits.new_empty(logits.shape if reduction == "none" else (), dtype=dtype),
        logits.new_empty(logits.shape, dtype=dtype),
        logits.new_empty((FIELD_COUNT, logits.shape[0]), dtype=torch.int32),
    )


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *operands, ctx.reduction = inputs
    _, gradient, _ = output
    ctx.save_for_backward(gradient, *operands)
    ctx.mark_non_differentiable(gradient)


def _compute_operator_gradients(ctx: Any, grad_output: Tensor, *_: object) -> tuple[Any, ...]:
    return _compute_gradient(ctx, grad_output), *(None,) * (len(ctx.needs_input_grad) - 1)


binary_cross_entropy_operator.register_autograd(
    _compute_operator_gradients, setup_context=_save_for_backward
)
