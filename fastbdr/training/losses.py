"""Losses that take their sample weights from a SampleStore, and record into it.

Each function sets `flags` on the batch's samples. A recomputation passes 0, and so is not counted.
"""

import torch
from torch import Tensor

from fastbdr.ops.binary_cross_entropy import compute_binary_row_stats, record_binary_cross_entropy
from fastbdr.ops.cross_entropy import (
    check_batch_shape,
    cross_entropy,
    cross_entropy_with_stats,
    record_cross_entropy,
)
from fastbdr.ops.reduction import (
    cast_loss_dtype,
    check_reduction,
    compute_sample_means,
    reduce_losses,
    upcast_to_float32,
)
from fastbdr.training.position_losses import compute_position_loss, compute_position_weights
from fastbdr.training.sample_store import SampleStore

IGNORE_INDEX = -100


def compute_cross_entropy(
    store: SampleStore,
    flags: int,
    logits: Tensor,
    target: Tensor,
    index: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    segment_ids: Tensor | None = None,
    generative: bool | None = None,
) -> Tensor:
    """Return the weighted cross-entropy, and record the batch."""
    if target.is_floating_point():
        raise ValueError(
            f"target must hold class indices to be recorded, got {target.dtype}; for mixup or "
            "CutMix, pass record=False to the loss and observe an unmixed batch"
        )
    if logits.ndim > 2 or segment_ids is not None:
        options = ignore_index, reduction, label_smoothing, segment_ids, generative
        return compute_position_loss(store, flags, logits, target, index, weight, *options)
    index = store.prepare_index(index, logits)  # This can replace `store.table`.
    table_arguments = store.table.fields, store.table.status, index, flags
    return record_cross_entropy(
        logits, target, weight, ignore_index, reduction, label_smoothing, table_arguments
    )


def compute_unrecorded_cross_entropy(
    store: SampleStore,
    flags: int,
    logits: Tensor,
    target: Tensor,
    index: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    segment_ids: Tensor | None,
    generative: bool | None,
) -> Tensor:
    """Return the weighted cross-entropy for class indices or probabilities, with no mask."""
    if segment_ids is not None:
        raise ValueError("segment_ids must be None with record=False, got a tensor")
    check_reduction(reduction)
    index = store.prepare_index(index, logits)
    check_batch_shape(logits, index)
    sample_weight = store.table.read_weights(index, flags).to(logits.device)
    if target.is_floating_point():
        losses = cross_entropy(
            logits, target, weight, reduction="none", label_smoothing=label_smoothing
        )
        loss = reduce_losses(upcast_to_float32(losses), sample_weight, reduction)
    else:
        loss, _ = cross_entropy_with_stats(
            logits,
            store.table.mask_invalid_targets(target, logits.shape[1], ignore_index),
            weight=weight,
            sample_weight=sample_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    return cast_loss_dtype(loss, logits)


def compute_binary_cross_entropy(
    store: SampleStore,
    flags: int,
    logits: Tensor,
    target: Tensor,
    index: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: str,
) -> Tensor:
    """Return the weighted binary cross-entropy, and record the batch."""
    index = store.prepare_index(index, logits)  # This can replace `store.table`.
    table_arguments = store.table.fields, store.table.status, index, flags
    return record_binary_cross_entropy(
        logits, target, weight, pos_weight, reduction, table_arguments
    )


def reduce_custom_loss(
    store: SampleStore,
    flags: int | None,
    losses: Tensor,
    index: Tensor,
    mask: Tensor | None,
    reduction: str,
    logits: Tensor | None,
    target: Tensor | None,
) -> Tensor:
    """Weight, record and reduce `losses`. With `flags` of None, only reduce them."""
    check_reduction(reduction)
    if not isinstance(losses, Tensor) or losses.dim() == 0:
        raise ValueError(
            "losses must be a tensor of shape [batch, ...], got a reduced loss; compute it with "
            'reduction="none"'
        )
    if mask is not None:
        if mask.shape != losses.shape:
            raise ValueError(f"mask must have shape {tuple(losses.shape)}, got {tuple(mask.shape)}")
        mask = mask.bool()
    if (logits is None) != (target is None):
        given = "logits" if target is None else "target"
        raise ValueError(f"logits and target must be given together, got only {given}")
    dtype, losses = losses.dtype, upcast_to_float32(losses)
    if losses.ndim > 1 and mask is None and logits is None and reduction == "mean":
        losses = compute_sample_means(losses, None)  # for both the record and the result
    weights = None
    if flags is not None:
        index = store.prepare_index(index, losses)
        if logits is None or target is None:
            weights = store.table.write(index, compute_sample_means(losses.detach(), mask), flags)
        else:
            if len(losses) != len(logits):
                raise ValueError(
                    f"losses must have {len(logits)} rows like logits, got {len(losses)}"
                )
            if logits.ndim > losses.ndim > 1 and losses.shape == target.shape:
                target = target if mask is None else target.long().where(mask, IGNORE_INDEX)
                weights = compute_position_weights(
                    store, flags, logits, target, index, IGNORE_INDEX
                )
            else:
                record_logits(store, flags, logits, target, index, mask)
                weights = store.table.read_weights(index)
    if mask is None:
        loss = reduce_losses(losses, weights, reduction)
    else:
        loss = reduce_losses(losses.where(mask, 0), weights, reduction, mask.sum())
    return loss if loss.dtype is dtype else loss.to(dtype)


def record_logits(
    store: SampleStore,
    flags: int,
    logits: Tensor,
    target: Tensor,
    index: Tensor,
    mask: Tensor | None = None,
    ignore_index: int = IGNORE_INDEX,
) -> None:
    """Record the statistics of class logits, or of binary logits with one target for each.

    `mask` has the shape of `target`, or else omits the samples for which it is all false.
    """
    logits, target = logits.detach(), target.detach()
    if logits.dim() == 2 and logits.shape[1] == 1 and target.dim() == 1:
        target = target[:, None]
    if mask is not None and mask.shape != target.shape:
        mask = mask.reshape(len(mask), -1).any(1).view(-1, *(1,) * (target.dim() - 1))
    if logits.shape == target.shape and logits.dim() > 0:
        is_valid = (
            target != ignore_index if target.dtype.is_signed else torch.ones_like(target).bool()
        )
        index = store.prepare_index(index, logits)
        stats = compute_binary_row_stats(
            logits, target, is_valid if mask is None else is_valid & mask
        )
        store.table.write(index, stats, flags)
        return
    if mask is not None and not target.is_floating_point():
        target = target.long().where(mask, ignore_index)
    compute_cross_entropy(store, flags, logits, target, index, None, ignore_index, "sum", 0.0)
