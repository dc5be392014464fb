"""Selects how the cross-entropy kernels are called: directly, under autograd, or as an operator.

The custom operator would also work in eager mode, but a call through torch's dispatcher takes
longer than the whole loss of a small batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastbdr import _native
from fastbdr._torch_compat import (
    has_storage,
    is_tracing,
    is_transform_active,
    mark_constant_result,
)
from fastbdr.ops import reference
from fastbdr.ops.devices import has_kernels, is_cuda_supported
from fastbdr.ops.reduction import FLOAT_DTYPES, check_reduction
from fastbdr.ops.row_stats import FIELD_COUNT
from fastbdr.ops.sample_table import TableArguments

mark_constant_result(is_cuda_supported)

_PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

# (target, weight, sample_weight, ignore_index, reduction, label_smoothing, table_arguments). They
# are one tuple because autograd inspects each argument of a Function.
type _Arguments = tuple[
    Tensor, Tensor | None, Tensor | None, int, str, float, TableArguments | None
]


def supports_logits(logits: Tensor) -> bool:
    """Return whether the loss kernels can read `logits` in the current autograd mode."""
    return (
        type(logits) in _PLAIN_TENSOR_TYPES
        and logits.dtype in FLOAT_DTYPES
        and (logits.is_cpu or has_kernels(logits))
        and not is_transform_active()
    )


def is_native(logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Return whether the cross-entropy kernels support this call."""
    return (
        type(target) is Tensor
        and target.dtype not in FLOAT_DTYPES
        and (weight is None or (isinstance(weight, Tensor) and not weight.requires_grad))
        and supports_logits(logits)
    )


def run_cross_entropy(
    logits: Tensor,
    arguments: _Arguments,
    outputs: int = _native.LOSS_ONLY,
    position_mask: Sequence[Tensor] | None = None,
) -> Any:
    """Run the forward kernel, differentiably.

    Args:
        logits: Shape [batch, classes, ...].
        arguments: The other arguments. `table_arguments` must be None while tracing.
        outputs: `_native.LOSS_ONLY` or `_native.RETURN_STATS`.
        position_mask: As in `masked_cross_entropy`.

    Returns:
        The loss in at least float32, or a tuple of that and the packed RowStats.
    """
    if arguments[-1] is None and is_tracing():
        loss, _, stats = cross_entropy_operator(
            logits, *arguments[:-1], outputs, *position_mask or ()
        )
    elif logits.requires_grad and torch.is_grad_enabled():
        outputs |= _native.SAVE_FOR_BACKWARD
        return _CrossEntropy.apply(logits, (*arguments, outputs, position_mask))
    else:
        loss, _, stats = _native.cross_entropy_forward(logits, *arguments, outputs, position_mask)
    return (loss, stats) if outputs else loss


def _compute_gradient(ctx: Any, grad_output: Tensor) -> Tensor:
    kernel: Any = _native.cross_entropy_backward
    # Second derivatives, or a batch of gradients under vmap.
    if torch.is_grad_enabled() or not has_storage(grad_output):
        kernel = reference.compute_cross_entropy_gradient
    elif is_tracing():
        kernel = cross_entropy_backward_operator
    gradient: Tensor = kernel(grad_output, *ctx.saved_tensors)
    return gradient


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, arguments: tuple[Any, ...]) -> Any:
        loss, saved, stats = _native.cross_entropy_forward(logits, *arguments)
        ctx.save_for_backward(logits, arguments[0], arguments[1], saved)
        if stats is None:
            return loss
        ctx.set_materialize_grads(False)  # or autograd would allocate zeros for `stats`
        return loss, stats

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        return None if grad_output is None else _compute_gradient(ctx, grad_output), None


@torch.library.custom_op("fastbdr::cross_entropy", mutates_args=())
def cross_entropy_operator(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    outputs: int,
    margin_thresholds: Tensor | None = None,
    is_maskable: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the gradient coefficients, and the packed RowStats or an empty tensor."""
    options = ignore_index, reduction, label_smoothing, None, outputs | _native.SAVE_FOR_BACKWARD
    position_mask = None if margin_thresholds is None else (margin_thresholds, is_maskable)
    loss, saved, stats = _native.cross_entropy_forward(
        logits, target, weight, sample_weight, *options, position_mask
    )
    if stats is None:
        stats = logits.new_empty((FIELD_COUNT, 0), dtype=torch.int32)
    return loss, saved, stats


@cross_entropy_operator.register_fake
def _fake_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    outputs: int,
    margin_thresholds: Tensor | None = None,
    is_maskable: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    check_reduction(reduction)
    dtype, row_count = torch.promote_types(logits.dtype, torch.float32), target.numel()
    return (
        logits.new_empty(target.shape if reduction == "none" else (), dtype=dtype),
        logits.new_empty(_native.GRAD_COEFFICIENT_COUNT * row_count + 1, dtype=dtype),
        logits.new_empty((FIELD_COUNT, row_count if outputs else 0), dtype=torch.int32),
    )


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, weight, *_ = inputs
    _, saved, _ = output
    ctx.save_for_backward(logits, target, weight, saved)
    ctx.mark_non_differentiable(saved)


def _compute_operator_gradients(ctx: Any, grad_output: Tensor, *_: object) -> tuple[Any, ...]:
    return _compute_gradient(ctx, grad_output), *(None,) * (len(ctx.needs_input_grad) - 1)


cross_entropy_operator.register_autograd(
    _compute_operator_gradients, setup_context=_save_for_backward
)


@torch.library.custom_op("fastbdr::cross_entropy_backward", mutates_args=())
def cross_entropy_backward_operator(
    grad_output: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, saved: Tensor
) -> Tensor:
    """Return the gradient, with the strides of `torch.empty_like(logits)`."""
    gradient = _native.cross_entropy_backward(grad_output, logits, target, weight, saved)
    if gradient.stride() in (logits.stride(), torch.empty_like(logits, device="meta").stride()):
        return gradient
    return torch.empty_like(logits).copy_(gradient)  # The kernel ran on a contiguous copy.


@cross_entropy_backward_operator.register_fake
def _fake_cross_entropy_backward(grad_output: Tensor, logits: Tensor, *_: object) -> Tensor:
    return torch.empty_like(logits)


def is_capturing(tensor: Tensor) -> bool:
    """Return whether operations on `tensor` are being captured in a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
