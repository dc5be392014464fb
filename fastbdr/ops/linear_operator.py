"""The custom operator behind `linear_cross_entropy`, and its derivatives.

The forward pass computes the gradients, and the backward pass only scales them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdr._torch_compat import has_storage, is_tracing
from fastbdr.ops import reference
from fastbdr.ops.chunked_loss import ChunkedLoss, ChunkedOutputs
from fastbdr.ops.reduction import is_eager_cpu, reduce_losses


@torch.library.custom_op("fastbdr::linear_cross_entropy", mutates_args=())
def linear_cross_entropy_operator(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    row_weight: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    chunk_size: int | None,
    needs_stats: bool,
    needs_entropy: bool,
    needs_gradient: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the loss of [rows, features] input, followed by the fields of ChunkedOutputs.

    `row_weight` has the dtype of the loss. `needs_gradient` selects the gradients to precompute,
    and requires a reduced loss.
    """
    is_valid = target != ignore_index
    label_weight = is_valid if weight is None else weight[target.clamp(0, len(weight) - 1)]
    denominator = (label_weight * is_valid).sum(dtype=row_weight.dtype)
    grad_losses = row_weight / denominator if reduction == "mean" else row_weight
    tensors = input, linear_weight, linear_bias, target, weight, grad_losses
    needs = needs_stats, needs_entropy, needs_gradient
    losses, outputs = ChunkedLoss(*tensors, ignore_index, label_smoothing, *needs).run(chunk_size)
    return reduce_losses(losses, row_weight, reduction, denominator), *outputs


@linear_cross_entropy_operator.register_fake
def _fake_linear_cross_entropy(*arguments: Any) -> tuple[Tensor, ...]:
    operands, (row_weight, _, reduction, _, _, *needs) = arguments[:3], arguments[5:]
    loss = row_weight.new_empty(row_weight.shape if reduction == "none" else ())
    return loss, *ChunkedOutputs.allocate(operands, *needs)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ignore_index, reduction, label_smoothing, chunk_size, _, _, needs_gradient = inputs
    ctx.save_for_backward(*tensors)
    ctx.options = ignore_index, reduction, label_smoothing, chunk_size
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.gradients = output[-3:] if any(needs_gradient) else None


def _compute_gradients(ctx: Any, grad_output: Tensor | None, *_: object) -> tuple[Any, ...]:
    gradients: Sequence[Tensor | None] = ()
    # They are scaled in place and become `.grad` without a copy, so they serve only one pass.
    precomputed, ctx.gradients = ctx.gradients, None
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    if torch.is_grad_enabled() or not has_storage(grad_output):
        gradients = _differentiate_reference(ctx, grad_output)
    elif precomputed is None:
        gradients = _recompute_gradients(ctx, grad_output)
    elif is_eager_cpu(grad_output) and grad_output == 1:
        gradients = precomputed
    else:
        scale = Tensor.mul if is_tracing() else Tensor.mul_
        gradients = [scale(gradient, grad_output) for gradient in precomputed]
    return tuple(
        gradients[i] if is_needed else None for i, is_needed in enumerate(ctx.needs_input_grad)
    )


def _recompute_gradients(ctx: Any, grad_output: Tensor) -> Sequence[Tensor]:
    """Run the operator again, with `grad_output` as a factor of the row weights."""
    *operands, target, weight, row_weight = ctx.saved_tensors
    ignore_index, reduction, label_smoothing, chunk_size = ctx.options
    row_weight = row_weight * grad_output
    if reduction == "none":
        target, reduction = target.masked_fill(row_weight == 0, ignore_index), "sum"
    options = ignore_index, reduction, label_smoothing, chunk_size
    needs = False, False, list(ctx.needs_input_grad[:3])
    outputs: Sequence[Tensor] = linear_cross_entropy_operator(
        *operands, target, weight, row_weight, *options, *needs
    )
    return outputs[-3:]


def _differentiate_reference(ctx: Any, grad_output: Tensor) -> Sequence[Tensor | None]:
    """Differentiate through the whole logits, for second derivatives and batched gradients."""
    *operands, target, weight, row_weight = ctx.saved_tensors
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, so that autograd stops here even if `input` depends on `linear_weight`.
        operands = [None if operand is None else operand.view_as(operand) for operand in operands]
        logits = F.linear(*operands)
        loss = reference.compute_cross_entropy(logits, target, weight, row_weight, *ctx.options[:3])
    needed = {i: operand for i, operand in enumerate(operands) if ctx.needs_input_grad[i]}
    gradients = torch.autograd.grad(loss, list(needed.values()), grad_output, None, create_graph)
    gradient_by_index = dict(zip(needed, gradients, strict=True))
    return [gradient_by_index.get(i) for i in range(len(operands))]


linear_cross_entropy_operator.register_autograd(
    _compute_gradients, setup_context=_save_for_backward
)
