"""The fitted cluster tree: the arrays that define it, and the native IVF index built from them."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fastbdr import _native
from fastbdr.estimators import calibration
from fastbdr.estimators.projection import fit_projection

type Metric = Literal["euclidean", "cosine"]

_ROW_CHUNK_SIZE = 4096
_MIN_EXACT_FALLBACK_EFFORT = 1
_MAX_LOW_DIMENSIONS = 8
_RADIUS_CHECK_RATIO = 4  # at effort 1
_MAX_UNPROJECTED_RERANK_RATIO = 1.5
_RERANK_RATIO_INDEX = calibration.PARAMETER_NAMES.index("rerank_ratio")
_EARLY_EXIT_RATIO_INDEX = calibration.PARAMETER_NAMES.index("early_exit_ratio")
_NATIVE_KEYS = ("labels", "cluster_ids", "coarse_cluster_ids")  # arrays that the native index holds


class Index:
    """An inverted-file index with its calibration.

    The codes are rebuilt from `arrays`, so their layout is not part of the stored format.

    Args:
        arrays: The index's arrays, with the keys that `serialization.INDEX_KEYS` lists.
    """

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.native = _native.build_ivf_index(
            **_get_build_inputs(arrays),
            cluster_ids=arrays["cluster_ids"],
            coarse_cluster_ids=arrays["coarse_cluster_ids"],
        )
        self.samples: NDArray[Any] = arrays["samples"]
        self.samples.flags.writeable = False  # the native index reads this memory
        self._arrays = {key: arrays[key] for key in arrays.keys() - {"samples", *_NATIVE_KEYS}}

    @classmethod
    def build(cls, x: NDArray[Any], labels: NDArray[Any], k: int, metric: Metric) -> Self:
        """Train an index on a copy of `x`, and calibrate it for `k` neighbors."""
        if x.shape[1] > _native.knn_max_dimensions:
            raise ValueError(
                f"X must have at most {_native.knn_max_dimensions} features, got {x.shape[1]}"
            )
        samples = _copy_to_narrowest_dtype(x)
        k = min(k, calibration.MAX_CALIBRATED_K)
        held_out_ids = calibration.select_held_out_ids(len(samples))
        arrays: dict[str, Any] = {
            "samples": samples,
            "labels": labels.astype(np.int32),
            "metric": metric,
            **fit_projection(samples, normalize=metric == "cosine")._asdict(),
            "held_out_ids": held_out_ids,
            "calibrated_k": k,
        }
        index = cls(arrays | _native.train_ivf_clusters(**_get_build_inputs(arrays)))
        query_ids = index.native.select_unique_samples(held_out_ids)
        table = calibration.compute_table(index.native, query_ids, k)
        vote_parameters = calibration.tune_vote_parameters(index.native, query_ids, k, table)
        index._arrays |= {"calibration_table": table, "vote_parameters": vote_parameters}
        return index

    def get_arrays(self) -> dict[str, Any]:
        """Return the arrays from which the constructor builds an identical index."""
        labeled_samples = {"samples": self.samples, "labels": self.native.get_labels()}
        return labeled_samples | self.native.get_assignments() | self._arrays

    @property
    def nbytes(self) -> int:
        """The memory in addition to the samples and their labels."""
        return self.native.nbytes + sum(np.asarray(a).nbytes for a in self._arrays.values())

    def make_search_parameters(
        self, effort: float, k: int, *, is_vote: bool
    ) -> _native.SearchParameters | None:
        """Return the parameters for `effort`, or None if the search must be exact."""
        if not len(table := self._arrays["calibration_table"]):
            return None
        if is_vote and k == self._arrays["calibrated_k"]:
            values = calibration.get_vote_parameters(table, self._arrays["vote_parameters"], effort)
        elif is_vote:
            untuned_values = calibration.get_high_recall_parameters(table, 1)
            values = calibration.get_vote_parameters(table, untuned_values, effort)
            values[_EARLY_EXIT_RATIO_INDEX] = math.inf  # valid only for the calibrated k
        else:
            values = calibration.get_high_recall_parameters(table, effort)
        exact_fallback = bool(effort >= _MIN_EXACT_FALLBACK_EFFORT)
        # Without a projection, only imprecise codes require a high ratio. The exact search bounds
        # each list's error separately, and is then faster.
        if (
            exact_fallback
            and values[_RERANK_RATIO_INDEX] > _MAX_UNPROJECTED_RERANK_RATIO
            and not len(self._arrays["components"])
        ):
            return None
        return calibration.create_parameters(
            values,
            radius_check_ratio=self._get_radius_check_ratio(effort),
            exact_fallback=exact_fallback,
        )

    def _get_radius_check_ratio(self, effort: float) -> float:
        # In high dimensions most bounding balls overlap: the check adds 20% and seldom helps.
        min_effort = 1 if self.samples.shape[1] <= _MAX_LOW_DIMENSIONS else 2
        return _RADIUS_CHECK_RATIO / float(effort) if effort >= min_effort else math.inf


def _get_build_inputs(arrays: Mapping[str, Any]) -> dict[str, Any]:
    projection = _native.make_projection(
        **{key: arrays[key] for key in ("mean", "scale", "components", "metric")}
    )
    inputs = {key: arrays[key] for key in ("samples", "labels", "held_out_ids")}
    return inputs | {"projection": projection}


def _copy_to_narrowest_dtype(x: NDArray[Any]) -> NDArray[Any]:
    """Return a copy in the smallest dtype that holds every value exactly."""
    chunks = [x[start : start + _ROW_CHUNK_SIZE] for start in range(0, len(x), _ROW_CHUNK_SIZE)]
    with np.errstate(invalid="ignore", over="ignore", under="ignore"):
        dtype = next(
            dtype
            for dtype in (np.uint8, np.float32, np.float64)
            if x.dtype == dtype or all(np.array_equal(c.astype(dtype), c) for c in chunks)
        )
    return np.array(x, dtype, order="C")
