"""The summary of each step."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastbdr.ops.threshold import analyze
from fastbdr.policies import Assessment, SampleStats
from fastbdr.training.indexing import find_nonzero

# On a CPU, the page faults of larger temporaries would cost more than the arithmetic.
_CHUNK_SIZE = 1 << 18


@dataclass(frozen=True)
class StepSummary:
    """The sample counts after a step, and the statistics of the losses since the previous one.

    Attributes:
        number: The position in `BDR.history`, from 1.
        recorded: The number of samples with a new finite loss.
        kept: The number of samples in `BDR.keep`.
        removed: The number of the other samples.
        flagged: The number of samples whose labels are probably wrong.
        removed_by_policy: What `removed` would be without the user's limits and overrides.
        reason: The policy's explanation.
        mean: The mean loss.
        variance: The population variance of the losses.
        normalized_variance: The population variance of the errors, 1 − exp(−loss).
        accuracy: The training accuracy against the given labels, or NaN without logits.
        seconds: The wall time since the previous step.
        histogram: The counts of the losses, of shape [64].
        bin_edges: The edges of the histogram's bins, of shape [65].
        histogram_by_status: The histogram in rows for the kept samples with a loss up to the mean,
            the other kept samples, and the removed ones, of shape [3, 64].
    """

    number: int
    recorded: int
    kept: int
    removed: int
    flagged: int
    removed_by_policy: int
    reason: str
    mean: float
    variance: float
    normalized_variance: float
    accuracy: float = field(compare=False)
    seconds: float = field(compare=False)
    histogram: NDArray[np.int64] = field(repr=False, compare=False)
    bin_edges: NDArray[np.float64] = field(repr=False, compare=False)
    histogram_by_status: NDArray[np.int64] = field(repr=False, compare=False)

    def __str__(self) -> str:
        sample_count = self.kept + self.removed
        flagged = "" if self.flagged == self.removed else f", {self.flagged:,} flagged"
        return (
            f"step {self.number}: {self.removed:,} of {sample_count:,} removed "
            f"({self.removed / sample_count:.1%}){flagged}; {self.reason}"
        )


def summarize_step(
    number: int, stats: SampleStats, assessment: Assessment, keep_mask: Tensor, seconds: float
) -> StepSummary:
    """Summarize the rows recorded in this step, and the new `keep_mask`."""
    loss, is_recorded = stats.latest.loss, stats.recorded_this_step
    losses = _summarize_losses(loss, is_recorded)
    recorded_count, kept_count = int(losses.histogram.sum()), int(keep_mask.count_nonzero())
    is_correct = (stats.latest.margin <= 0).logical_and_(is_recorded)
    has_accuracy = recorded_count and stats.has_logits
    return StepSummary(
        number=number,
        recorded=recorded_count,
        kept=kept_count,
        removed=len(keep_mask) - kept_count,
        flagged=int(assessment.decision.flagged_mask.count_nonzero()),
        removed_by_policy=len(keep_mask) - int(assessment.decision.keep_mask.count_nonzero()),
        reason=assessment.reason,
        mean=losses.mean,
        variance=losses.variance,
        normalized_variance=losses.normalized_variance,
        accuracy=int(is_correct.count_nonzero()) / recorded_count if has_accuracy else math.nan,
        seconds=seconds,
        histogram=losses.histogram,
        bin_edges=losses.bin_edges,
        histogram_by_status=_split_histogram(losses, stats, keep_mask),
    )


def serialize_summary(summary: StepSummary) -> dict[str, Any]:
    """Return the fields, with tensors for ndarrays, which `weights_only=True` rejects."""
    return {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in asdict(summary).items()
    }


def deserialize_summary(fields: Mapping[str, Any]) -> StepSummary:
    """Invert `serialize_summary`."""
    arrays = {name: value.numpy() for name, value in fields.items() if isinstance(value, Tensor)}
    return StepSummary(**{**fields, **arrays})


class _LossSummary(NamedTuple):
    mean: float
    variance: float
    normalized_variance: float
    histogram: NDArray[np.int64]
    bin_edges: NDArray[np.float64]


def _iterate_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if tensors[0].is_cpu and len(tensors[0]) > _CHUNK_SIZE:
        yield from zip(*(tensor.split(_CHUNK_SIZE) for tensor in tensors), strict=True)
    else:
        yield tensors


def _summarize_losses(loss: Tensor, mask: Tensor) -> _LossSummary:
    chunk_histograms, chunk_moments = [], []
    for loss_chunk, mask_chunk in _iterate_chunks(loss, mask):
        chunk = analyze(loss_chunk, mask=mask_chunk)
        chunk_histograms.append(chunk.histogram.cpu().numpy())
        values = chunk.mean, chunk.mean_error, chunk.variance, chunk.normalized_variance
        chunk_moments.append([float(value) for value in values])
    histograms = np.array(chunk_histograms)
    histogram, bin_edges = histograms.sum(0), chunk.bin_edges.cpu().numpy()
    if not histogram.any():
        return _LossSummary(math.nan, math.nan, math.nan, histogram, bin_edges)
    # The law of total variance, for the losses and the errors. An empty chunk has NaN moments.
    counts = histograms.sum(1)
    weights, moments = counts[counts > 0] / counts.sum(), np.array(chunk_moments)[counts > 0]
    means, variances = moments[:, :2], moments[:, 2:]
    mean = weights @ means
    variance, normalized_variance = (weights @ (variances + (means - mean) ** 2)).tolist()
    return _LossSummary(float(mean[0]), variance, normalized_variance, histogram, bin_edges)


def _split_histogram(
    losses: _LossSummary, stats: SampleStats, keep_mask: Tensor
) -> NDArray[np.int64]:
    removed_histogram, low_count = np.zeros_like(losses.histogram), 0
    chunks = _iterate_chunks(stats.latest.loss, stats.recorded_this_step, keep_mask)
    for loss, is_recorded, is_kept in chunks:
        removed_index = find_nonzero(is_recorded & ~is_kept)
        if len(removed_index):
            removed_histogram += (
                analyze(loss.index_select(0, removed_index)).histogram.cpu().numpy()
            )
        is_low = (loss <= losses.mean).logical_and_(is_recorded).logical_and_(is_kept)
        low_count += int(is_low.count_nonzero())
    kept_histogram = losses.histogram - removed_histogram
    # The losses up to the mean fill the lowest bins, so their count replaces another histogram.
    low_counts = np.minimum(kept_histogram.cumsum(), low_count)
    low_histogram = np.diff(low_counts, prepend=0)
    return np.stack([low_histogram, kept_histogram - low_histogram, removed_histogram])
