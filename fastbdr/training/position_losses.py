"""Losses over samples with many positions (tokens or pixels), which record into a SampleStore.

As in losses.py, a recomputation passes 0 as `flags`, and is then not recorded.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbdr.ops.cross_entropy import masked_cross_entropy
from fastbdr.ops.linear_cross_entropy import compute_linear_cross_entropy
from fastbdr.ops.position_table import exceeds_threshold
from fastbdr.ops.reduction import cast_loss_dtype, expand_to_rows, is_eager_cpu
from fastbdr.ops.row_stats import RowStats
from fastbdr.training.position_store import MAX_TAG_CLASS_COUNT, TagTables
from fastbdr.training.sample_store import SampleStore


class PositionBatch(NamedTuple):
    """A validated batch, for which the store's tensors are allocated.

    Attributes:
        target: int64, with `ignore_index` for each class that a GPU found out of range.
        weights: The samples' weights: [batch_size], or with `segment_ids` the shape of `target`.
        position_mask: The margin thresholds, and like `weights` whether they apply. Or empty.
    """

    store: SampleStore
    sample_index: Tensor
    segment_ids: Tensor | None
    tags: TagTables | None
    target: Tensor
    weights: Tensor
    position_mask: list[Tensor]

    def record(self, packed_stats: Tensor, flags: int) -> None:
        """Store the worst positions, the histogram, and each sample's mean loss."""
        if flags:
            index, positions = self.sample_index, self.store.positions
            mean_losses = positions.record(index, packed_stats, self.segment_ids, self.tags)
            self.store.table.write(index, mean_losses, flags)


def prepare_batch(
    store: SampleStore,
    input: Tensor,
    target: Tensor,
    index: Tensor,
    segment_ids: Tensor | None,
    ignore_index: int,
    class_count: int | None,
    generative: bool | None,
) -> PositionBatch:
    """Validate a batch, and look up its weights. `class_count` is None if it has only losses."""
    index = store.prepare_index(index, input)
    _check_samples(target, index, segment_ids, ignore_index)
    target = target.long()
    has_tags = class_count is not None and class_count <= MAX_TAG_CLASS_COUNT and not generative
    if generative is False and not has_tags:
        raise ValueError(
            f"generative=False requires logits of at most {MAX_TAG_CLASS_COUNT} classes, got "
            f"{'only losses' if class_count is None else class_count}"
        )
    if class_count is not None:
        target = store.table.mask_invalid_targets(target, class_count, ignore_index)

    row_segments = None
    if segment_ids is not None:
        row_segments = segment_ids.to(input.device).long().clamp(0, len(index) - 1)

    def assign_to_rows(values: Tensor) -> Tensor:
        values = values.to(input.device)
        if row_segments is None:
            return values
        return values.index_select(0, row_segments.flatten()).view(row_segments.shape)

    weights, position_mask = assign_to_rows(store.table.read_weights(index)), []
    tags = store.positions.prepare(store.device, (class_count or 0) if has_tags else 0)
    if tags is not None:
        valid_index = index.long().clamp(0, tags.is_maskable.shape[0] - 1)
        is_maskable = tags.is_maskable.index_select(0, valid_index)
        position_mask = [tags.margin_thresholds.to(input.device), assign_to_rows(is_maskable)]
    return PositionBatch(store, index, segment_ids, tags, target, weights, position_mask)


def compute_position_loss(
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
    """Return the cross-entropy without removed samples and masked positions; record the batch."""
    class_count = _count_classes(logits, target)
    batch = prepare_batch(
        store, logits, target, index, segment_ids, ignore_index, class_count, generative
    )
    options = ignore_index, reduction, label_smoothing
    loss, packed_stats = masked_cross_entropy(
        logits, batch.target, weight, batch.weights, *options, batch.position_mask
    )
    if weight is not None:  # Class weights bias the logits in the same way as omitted labels.
        batch = batch._replace(tags=None)
    batch.record(packed_stats, flags)
    return cast_loss_dtype(loss, logits)


def compute_position_weights(
    store: SampleStore,
    flags: int,
    input: Tensor,
    target: Tensor,
    index: Tensor,
    ignore_index: int,
    segment_ids: Tensor | None = None,
    generative: bool | None = None,
) -> Tensor:
    """Record logits, or losses with the shape of `target`, and return each position's weight."""
    class_count = None if input.shape == target.shape else _count_classes(input, target)
    batch = prepare_batch(
        store, input, target, index, segment_ids, ignore_index, class_count, generative
    )
    if class_count is None:
        packed_stats = RowStats.from_losses(input, target.where(target != ignore_index, -1)).pack()
    else:
        _, packed_stats = masked_cross_entropy(
            input.detach(), batch.target, None, batch.weights, ignore_index, "sum", 0.0, []
        )
    batch.record(packed_stats, flags)
    weights = expand_to_rows(batch.weights, target).expand(target.shape)
    if batch.position_mask:
        thresholds, is_maskable = batch.position_mask
        if not (is_eager_cpu(thresholds) and thresholds.min().item() == torch.inf):
            is_masked = exceeds_threshold(RowStats.unpack(packed_stats), thresholds)
            return weights * ~(is_masked & expand_to_rows(is_maskable, target))
    return weights.contiguous()


def compute_linear_loss(
    store: SampleStore,
    flags: int,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    index: Tensor,
    segment_ids: Tensor | None,
    ignore_index: int,
    **options: Any,
) -> Tensor:
    """Return the weighted `linear_cross_entropy`, and record the batch as generative text."""
    batch, class_count = None, len(linear_weight)
    if target.ndim == 1 and segment_ids is None:  # one class for each sample
        _check_samples(target, index, None, ignore_index)
        target = store.table.mask_invalid_targets(target, class_count, ignore_index)
        weights = store.table.read_weights(index).to(input.device)
    else:
        batch = prepare_batch(
            store, input, target, index, segment_ids, ignore_index, class_count, generative=True
        )
        target, weights = batch.target, expand_to_rows(batch.weights, target).expand(target.shape)
    loss, stats = compute_linear_cross_entropy(
        input, linear_weight, target, row_weight=weights, ignore_index=ignore_index, **options
    )
    assert stats is not None
    if batch is None:
        store.table.write(index, stats, flags)
    else:
        batch.record(stats.pack(), flags)
    return loss


def _count_classes(logits: Tensor, target: Tensor) -> int:
    if logits.ndim < 2 or target.shape != logits.shape[:1] + logits.shape[2:]:
        raise ValueError(
            "input and target must have shapes [batch, classes, ...] and [batch, ...], got "
            f"{tuple(logits.shape)} and {tuple(target.shape)}"
        )
    return logits.shape[1]


def _check_samples(
    target: Tensor, index: Tensor, segment_ids: Tensor | None, ignore_index: int
) -> None:
    """Raise unless each position of `target` belongs to one entry of `index`."""
    if target.is_floating_point():
        raise ValueError(f"target must hold class indices, got {target.dtype}")
    if segment_ids is None:
        if target.shape[:1] != (index.numel(),):
            raise ValueError(
                f"index has {index.numel()} entries, but target has shape {tuple(target.shape)}; "
                "for flattened or packed rows, pass segment_ids"
            )
        return
    if not isinstance(segment_ids, Tensor):
        raise TypeError(f"segment_ids must be a tensor, got {type(segment_ids).__name__}")
    if segment_ids.shape != target.shape or segment_ids.is_floating_point():
        raise ValueError(
            f"segment_ids must hold integers of shape {tuple(target.shape)}, got "
            f"{segment_ids.dtype} of shape {tuple(segment_ids.shape)}"
        )
    # On a GPU this check would synchronize.
    if segment_ids.is_cpu and target.is_cpu and not torch.compiler.is_compiling():
        is_invalid = (target != ignore_index) & ((segment_ids < 0) | (segment_ids >= len(index)))
        if is_invalid.any():
            raise IndexError(
                f"segment_ids must be from 0 to {len(index) - 1} where the target is not ignored, "
                f"got {int(segment_ids[is_invalid][0])}"
            )
