"""The state that the kernels keep for samples with many positions (tokens or pixels)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastbdr import _native
from fastbdr._torch_compat import is_tracing
from fastbdr.ops.row_stats import RowStats

_TABLE, _HISTOGRAM = _native.POSITION_TABLE_LAYOUT, _native.POSITION_HISTOGRAM_LAYOUT
_DIM_COUNT, _CONFIDENCE_BIN_COUNT = _TABLE["dim_count"], _HISTOGRAM["confidence_bin_count"]

ENTRY_SIZE = _TABLE["size"]
MARGIN_BIN_COUNT = _HISTOGRAM["confusion"] - _HISTOGRAM["margins"]
MARGIN_BIN_WIDTH = _native.MARGIN_BIN_WIDTH


class WorstPositions(NamedTuple):
    """Each sample's positions with the highest losses in its latest batch, the highest first.

    Attributes:
        shape: int32 [sample_count, 3]. The shape of the sample's target, padded on the left with 0.
        position: int32 [sample_count, 8]. Flat indices into that target, or −1 for no position.
        stats: The positions' statistics, of shape [sample_count, 8].
        target_count: int32 [sample_count]. All its positions with a target, or −1 if unrecorded.
        gap_sum: float32 [sample_count]. The sum of their `top2_gap`, each clipped at 8.
    """

    shape: Tensor
    position: Tensor
    stats: RowStats
    target_count: Tensor
    gap_sum: Tensor

    @staticmethod
    def unpack(entries: Tensor) -> WorstPositions:
        """Return views of an int32 [sample_count, ENTRY_SIZE] tensor."""
        shape, worst = entries[:, :_DIM_COUNT], entries[:, _DIM_COUNT:-2]
        fields = worst.unflatten(1, (_TABLE["worst_count"], -1)).movedim(2, 0)
        totals = entries[:, -2], entries[:, -1].view(torch.float32)
        return WorstPositions(shape, fields[0], RowStats.unpack(fields[1:]), *totals)


class PositionHistogram(NamedTuple):
    """Counts of positions, as float64. A sample contributes a subsample of at most 2,048.

    Attributes:
        label_counts: [predicted class, confidence bin, given label], the most confident bin first.
        runner_up_sums: [predicted class, confidence bin]. The sum of the second largest
            probabilities.
        margin_counts: [margin bin]. The positions with a positive margin, in bins of
            MARGIN_BIN_WIDTH from 0. The last bin is unbounded.
        masked_count: 0-d. The positions whose margin exceeded its threshold.
    """

    label_counts: Tensor
    runner_up_sums: Tensor
    margin_counts: Tensor
    masked_count: Tensor

    @staticmethod
    def unpack(counters: Tensor, class_count: int) -> PositionHistogram:
        """Return a CPU copy of the kernels' int64 counters."""
        counters = counters.cpu().double()
        shape = class_count, _CONFIDENCE_BIN_COUNT, class_count + 1
        confusion = counters[_HISTOGRAM["confusion"] :].view(shape)
        return PositionHistogram(
            label_counts=confusion[..., :-1],
            runner_up_sums=confusion[..., -1] / _native.PROBABILITY_SCALE,
            margin_counts=counters[_HISTOGRAM["margins"] : _HISTOGRAM["confusion"]],
            masked_count=counters[_HISTOGRAM["masked_count"]],
        )


def get_histogram_size(class_count: int) -> int:
    """Return the number of counters in a histogram."""
    return _HISTOGRAM["confusion"] + class_count * _CONFIDENCE_BIN_COUNT * (class_count + 1)


def allocate_entries(sample_count: int, device: torch.device) -> Tensor:
    """Return the memory of WorstPositions. All bits are set, which reads as −1 or NaN."""
    return torch.full((sample_count, ENTRY_SIZE), -1, dtype=torch.int32, device=device)


def exceeds_threshold(stats: RowStats, margin_thresholds: Tensor) -> Tensor:
    """Return where the margin exceeds `margin_thresholds[given_label, top_other_class]`."""
    return stats.margin > look_up_pairs(margin_thresholds, stats, torch.inf)


def look_up_pairs(values: Tensor, stats: RowStats, default: float) -> Tensor:
    """Return `values[given_label, top_other_class]`, or `default` for a pair outside `values`."""
    class_count = len(values)
    padded = torch.nn.functional.pad(values, (1, 1, 1, 1), value=default)
    row, column = (
        labels.clamp(-1, class_count) for labels in (stats.given_label, stats.top_other_class)
    )
    # A flat `index_select` is several times faster than indexing with two tensors.
    flat_index = column.add_(row, alpha=class_count + 2).add_(class_count + 3)
    return padded.flatten().index_select(0, flat_index.flatten()).view(flat_index.shape)


def record_positions(
    entries: Tensor,
    counters: Sequence[Tensor],
    index: Tensor,
    packed_stats: Tensor,
    segment_ids: Tensor | None,
) -> Tensor:
    """Store a batch's worst positions, count its positions, and return each sample's mean loss.

    Args:
        entries: The memory of WorstPositions. All other tensors are on its device.
        counters: The histogram's counters and the margin thresholds, or nothing to count none.
        index: The samples' indices, of shape [batch_size]. Those out of range are not stored.
        packed_stats: int32 [5, ...], the RowStats of the positions.
        segment_ids: Each position's entry of `index`. None if that is its first coordinate.
    """
    shape: Sequence[int] = packed_stats.shape[2:]
    segments = []
    if segment_ids is not None:
        segment_ids = segment_ids.flatten().long()
        shape, segments = (), [segment_ids, _find_segment_bounds(segment_ids, len(index))]
    if len(shape) > _DIM_COUNT:
        shape = math.prod(shape[: 1 - _DIM_COUNT]), *shape[1 - _DIM_COUNT :]
    padded_shape = [0] * (_DIM_COUNT - len(shape)) + list(shape)
    kernel = record_positions_operator if is_tracing() else _native.record_positions
    mean_losses: Tensor = kernel(entries, index, packed_stats, padded_shape, segments, [*counters])
    return mean_losses


def _find_segment_bounds(segment_ids: Tensor, segment_count: int) -> Tensor:
    """Return each segment's first and last row as [2, segment_count], or −1 if it has none."""
    rows = torch.arange(len(segment_ids), device=segment_ids.device)
    slots = segment_ids.clamp(-1, segment_count) + 1  # with one at each end for invalid ids
    bounds = [
        rows.new_full((segment_count + 2,), -1).scatter_reduce(
            0, slots, rows, reduction, include_self=False
        )
        for reduction in ("amin", "amax")
    ]
    return torch.stack(bounds)[:, 1:-1]


@torch.library.custom_op("fastbdr::record_positions", mutates_args=("entries", "counters"))
def record_positions_operator(
    entries: Tensor,
    index: Tensor,
    packed_stats: Tensor,
    shape: list[int],
    segments: list[Tensor],
    counters: list[Tensor],
) -> Tensor:
    """Run the kernels of csrc/common/positions.h."""
    return _native.record_positions(entries, index, packed_stats, shape, segments, counters)


@record_positions_operator.register_fake
def _fake_record_positions(entries: Tensor, index: Tensor, *_: object) -> Tensor:
    return entries.new_empty(index.shape, dtype=torch.float32)
