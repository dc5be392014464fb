"""Cross-entropy: the drop-in replacements for torch's, and the forms that compute RowStats."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdr import _native
from fastbdr._torch_compat import REDUCTION_CODES, is_tracing, nll_loss_nd
from fastbdr.ops import reference
from fastbdr.ops.dispatch import is_native, run_cross_entropy
from fastbdr.ops.position_table import exceeds_threshold
from fastbdr.ops.reduction import cast_loss_dtype, check_reduction, expand_to_rows
from fastbdr.ops.row_stats import FIELD_COUNT, RowStats
from fastbdr.ops.sample_table import SampleTable, TableArguments, check_batch_size

_OTHER_INTEGER_DTYPES = frozenset(
    (torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)
)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute `torch.nn.functional.cross_entropy` without a temporary of the logits' size.

    The backward pass reads `input` again, so autograd raises an error if `input` has been modified
    in place. Calls that have no kernel, such as those with soft targets, go to torch.

    Args:
        input: Logits of shape [class_count] or [batch_size, class_count, ...].
        target: Class indices of any integer dtype, of shape [] or [batch_size, ...], or
            probabilities with the shape of `input`.
        weight: Class weights of shape [class_count].
        size_average: Deprecated in torch; use `reduction`.
        ignore_index: The target value that contributes no loss and no gradient.
        reduce: Deprecated in torch; use `reduction`.
        reduction: "none", "mean" or "sum".
        label_smoothing: The weight of the uniform distribution in the target, from 0 to 1.

    Returns:
        A scalar, or for `reduction="none"` the losses, of shape [batch_size, ...].

    Raises:
        IndexError: A class is out of range. On a GPU the loss is NaN instead.
        ValueError: The batch sizes differ, or `reduction` is unknown.
        RuntimeError: Another argument is invalid. The types of error are torch's.

    Example:
        >>> import torch, fastbdr
        >>> logits = torch.zeros(4, 2, requires_grad=True)
        >>> loss = fastbdr.cross_entropy(logits, torch.tensor([0, 1, 1, 0]))
        >>> loss.backward()
        >>> round(loss.item(), 4)
        0.6931
    """
    if size_average is None and reduce is None and is_native(input, target, weight):
        arguments = target, weight, None, ignore_index, reduction, label_smoothing, None
        try:
            return cast_loss_dtype(run_cross_entropy(input, arguments), input)
        except (TypeError, ValueError) as error:
            options = ignore_index, reduction, label_smoothing
            loss = _retry_with_torch(error, input, target, weight, *options)
            if not label_smoothing >= 0:  # torch would silently ignore it
                raise
            return loss
    return F.cross_entropy(
        input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Call `torch.nn.functional.nll_loss`, accepting any integer target and any floating weight.

    The loss reads one value from each row, so a fused kernel would have nothing to save.

    Args:
        input: Log-probabilities of shape [class_count] or [batch_size, class_count, ...].
        target: Class indices of shape [] or [batch_size, ...].
        weight: Class weights of shape [class_count].
        size_average: Deprecated in torch; use `reduction`.
        ignore_index: The target value that contributes no loss and no gradient.
        reduce: Deprecated in torch; use `reduction`.
        reduction: "none", "mean" or "sum".

    Returns:
        A scalar, or for `reduction="none"` the losses, with the shape of `target`.
    """
    if getattr(target, "dtype", None) in _OTHER_INTEGER_DTYPES:
        target = target.long()
    if (
        weight is not None
        and isinstance(weight, Tensor)
        and not torch.is_autocast_enabled(input.device.type)
    ):
        weight = weight.to(input.dtype)
    if size_average is None and reduce is None and reduction in REDUCTION_CODES:
        # Skipping torch's Python wrapper makes up for the time of this one.
        return nll_loss_nd(input, target, weight, REDUCTION_CODES[reduction], ignore_index)
    return F.nll_loss(input, target, weight, size_average, ignore_index, reduce, reduction)


def cross_entropy_with_stats(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Tensor, RowStats]:
    """Compute the cross-entropy and each row's statistics in one read of the logits.

    Args:
        logits: Shape [batch_size, class_count, ...].
        target: Class indices of shape [batch_size, ...].
        weight: Class weights of shape [class_count].
        sample_weight: Shape [batch_size], without a gradient. A sample with weight 0 has a loss and
            a gradient of 0, even if its logits are NaN. The mean's denominator does not change.
        ignore_index: The target value that contributes no loss and no gradient.
        reduction: "none", "mean" or "sum".
        label_smoothing: As in `cross_entropy`.

    Returns:
        The differentiable loss in at least float32, and RowStats with the shape of `target`.
    """
    arguments = target, weight, sample_weight, ignore_index, reduction, label_smoothing
    if is_native(logits, target, weight):
        loss, packed = run_cross_entropy(logits, (*arguments, None), _native.RETURN_STATS)
        return loss, RowStats.unpack(packed.view(FIELD_COUNT, *target.shape))
    check_reduction(reduction)
    loss = reference.compute_cross_entropy(logits, *arguments)
    return loss, reference.compute_row_stats(logits, target, ignore_index)


def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    position_mask: list[Tensor],
) -> tuple[Tensor, Tensor]:
    """Return the loss and the packed RowStats, with weight 0 for the rows whose margin is too high.

    `sample_weight` has shape [batch_size] or that of `target`. `position_mask` is empty, or holds
    the margin thresholds by [given label, top other class] and a bool like `sample_weight` that
    enables them.
    """
    options = ignore_index, reduction, label_smoothing
    if is_native(logits, target, weight):
        arguments = target, weight, sample_weight, *options, None
        loss, packed = run_cross_entropy(
            logits, arguments, _native.RETURN_STATS, position_mask or None
        )
        return loss, packed.view(FIELD_COUNT, *target.shape)
    check_reduction(reduction)
    stats = reference.compute_row_stats(logits, target, ignore_index)
    if position_mask:
        thresholds, is_maskable = position_mask
        is_masked = exceeds_threshold(stats, thresholds) & expand_to_rows(is_maskable, target)
        sample_weight = expand_to_rows(sample_weight, target).where(~is_masked, 0)
    loss = reference.compute_cross_entropy(logits, target, weight, sample_weight, *options)
    return loss, stats.pack()


def compute_row_stats(logits: Tensor, target: Tensor, *, ignore_index: int = -100) -> RowStats:
    """Return the RowStats of [batch_size, class_count, ...] logits, with the shape of `target`."""
    return cross_entropy_with_stats(logits.detach(), target, ignore_index=ignore_index)[1]


def record_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    table_arguments: TableArguments,
) -> Tensor:
    """Return the cross-entropy with a SampleTable's weights, and store the batch's statistics.

    `logits` has one row for each sample. In eager mode this takes a single fused kernel.
    """
    arguments = target, weight, None, ignore_index, reduction, label_smoothing, table_arguments
    try:
        if is_native(logits, target, weight) and logits.ndim == 2 and not is_tracing():
            return cast_loss_dtype(run_cross_entropy(logits, arguments), logits)
        return _record_unfused(logits, target, weight, *arguments[3:])
    except (TypeError, ValueError) as error:
        _retry_with_torch(error, logits, target, weight, *arguments[3:6])
        raise


def _record_unfused(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    table_arguments: TableArguments,
) -> Tensor:
    fields, status, index, flags = table_arguments
    table = SampleTable(fields, status)
    check_batch_shape(logits, index)
    loss, stats = cross_entropy_with_stats(
        logits,
        table.mask_invalid_targets(target, logits.shape[1], ignore_index),
        weight=weight,
        sample_weight=table.read_weights(index).to(logits.device),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    table.write(index, stats, flags)
    return cast_loss_dtype(loss, logits)


def check_batch_shape(logits: Tensor, index: Tensor) -> None:
    """Raise ValueError unless `logits` has a class dimension, and one sample for each index."""
    if logits.ndim < 2:
        raise ValueError(f"input must have shape [batch, classes, ...], got {tuple(logits.shape)}")
    check_batch_size(logits, index)


def _retry_with_torch(
    kernel_error: Exception,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """Run torch's loss on arguments that the kernels rejected, so that torch chooses the error."""
    try:
        return F.cross_entropy(
            logits, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
    except Exception as error:
        error.add_note(str(kernel_error))
        raise error from None
