"""The result of `analyze` and `analyze_logits`."""

from typing import Any

from fastbdr import _native


def _make_summary_property(index: int, docstring: str) -> Any:
    """Return a property for member `index` of SummaryStats in csrc/common/threshold.h."""
    return property(lambda analysis: analysis._summary_and_edges[index], doc=docstring)


class Analysis[Array]:
    """The threshold rule's mask and statistics, in the input's library and on its device.

    The statistics are scalars. They cover the finite losses that are not padding, and are NaN if
    there are none. On a GPU, only reading `indices` or converting a value to a Python number
    synchronizes.

    Args:
        losses: The analyzed losses, of any shape [...].
        keep: The boolean mask of the kept losses, of the same shape [...].
        buffers: The other outputs of the kernels.

    Attributes:
        losses: The analyzed losses.
        keep: The boolean mask of the kept losses.
    """

    __slots__ = ("_counts_and_histogram", "_indices", "_summary_and_edges", "keep", "losses")

    def __init__(self, losses: Array, keep: Array, *buffers: Any) -> None:
        self.losses = losses
        self.keep = keep
        self._indices, self._summary_and_edges, self._counts_and_histogram = buffers

    threshold = _make_summary_property(0, "The smallest loss that is removed; inf without a tail.")
    mean = _make_summary_property(1, "The mean loss.")
    variance = _make_summary_property(2, "The population variance of the losses.")
    normalized_variance = _make_summary_property(3, "The population variance of 1 − exp(−loss).")
    mean_error = _make_summary_property(4, "The mean of the error, 1 − exp(−loss).")
    tail_mean = _make_summary_property(5, "The mean of the tail, the losses above the mean.")
    tail_std = _make_summary_property(6, "The population standard deviation of the tail.")

    @property
    def nonfinite(self) -> Any:
        """The number of losses that are NaN or infinite."""
        return self._counts_and_histogram[1]

    @property
    def histogram(self) -> Any:
        """The [bins] counts. The first and the last bin include the values outside the edges."""
        return self._counts_and_histogram[_native.COUNTS_SIZE :]

    @property
    def bin_edges(self) -> Any:
        """The [bins + 1] edges: bin i counts `bin_edges[i] <= loss < bin_edges[i + 1]`."""
        return self._summary_and_edges[_native.SUMMARY_SIZE :]

    @property
    def indices(self) -> Any:
        """The ascending indices of the kept entries in the flattened input."""
        kept_count, _, *error = self._counts_and_histogram[: _native.COUNTS_SIZE].tolist()
        _native.raise_range_error(*error)
        return self._indices[:kept_count]

    def __repr__(self) -> str:
        return (
            f"Analysis(kept={len(self.indices)} of {len(self._indices)}, "
            f"threshold={float(self.threshold):.6g}, mean={float(self.mean):.6g}, "
            f"nonfinite={int(self.nonfinite)})"
        )
