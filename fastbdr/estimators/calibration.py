"""Maps `effort` to search parameters, using held-out samples as calibration queries.

A parameter vector has the fields of `CalibratedParameters` in csrc/knn/probe_search.h, in the order
of PARAMETER_NAMES. Row i of a calibration table holds the value of each parameter that is too low
for a fraction 2^-i of the neighbors. `kneighbors` reads its parameters from the table. A vote needs
far less recall, so its parameters at effort 1 are tuned on the held-out samples' accuracy.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbdr._native import IVFIndex, SearchParameters, make_search_parameters

type Floats = NDArray[np.float64]

PARAMETER_NAMES = (
    "coarse_probe_radius_factor",
    "probe_radius_factor",
    "rerank_ratio",
    "early_exit_ratio",
)
MAX_CALIBRATED_K = 64

_ROW_COUNT = 32
_MAX_HELD_OUT = 8192
_MIN_QUERIES, _MAX_QUERIES = 128, 4096  # for the table
_TAIL_SIZE = 12  # the largest values, to which an exponential tail is fitted
_MIN_VALUES = (0, -10, 1, 1)
# A few queries can all have low values by chance, so the tail's scale has a lower bound. These are
# the bounds for _MAX_QUERIES; they grow as the number of queries falls.
_MIN_TAIL_SCALES = (0.02, 0.02, 0.003, 0.05)
# For high recall: each parameter's row at effort 1, and the rows that a doubling of effort adds.
_BASE_ROWS = np.array([10, 10, 10, 13])
_ROWS_PER_DOUBLING = np.array([2, 2, 2, 1.5])

_MIN_TUNING_QUERIES = 1000
# Above this accuracy most queries exit early at any setting, and errors are too rare to tune on.
_MAX_TUNED_ACCURACY = 0.99
_MAX_ACCURACY_LOSS, _MAX_BALANCED_ACCURACY_LOSS = 0.002, 0.02
_STANDARD_ERRORS = 1.5  # of margin on those limits
_NEGLIGIBLE_CHANGE_RATE = 0.005  # below it, the accuracy limit needs no margin
_HIGH_RECALL_EFFORT = 4  # from here on, a vote uses the high-recall rows
_MIN_VOTE_PARAMETERS = np.array([0.0, 0.0, 1.0, 1.0])
_LOW_EFFORT_EXPONENT = 0.25


def select_held_out_ids(sample_count: int) -> NDArray[np.int32]:
    """Return the indices of the calibration queries, in random order; none for a small data set."""
    count = min(sample_count // 8, _MAX_HELD_OUT) if sample_count // 8 >= _MIN_QUERIES else 0
    return np.random.default_rng(1).choice(sample_count, count, replace=False).astype(np.int32)


def compute_table(index: IVFIndex, query_ids: NDArray[np.int32], k: int) -> Floats:
    """Return the calibration table, which is empty if too few queries are usable."""
    query_ids = query_ids[:_MAX_QUERIES]
    required = index.measure_required_parameters(query_ids, k) if len(query_ids) else []
    if len(required) < _MIN_QUERIES * k:
        return np.empty((0, len(PARAMETER_NAMES)))
    *per_neighbor, early_exit_ratios = np.clip(required, _MIN_VALUES, 1e6).T
    min_scales = np.multiply(_MIN_TAIL_SCALES, math.sqrt(_MAX_QUERIES * k / len(required)))
    columns = zip((*per_neighbor, early_exit_ratios[::k]), min_scales, strict=True)
    return np.stack([_estimate_upper_quantiles(*column) for column in columns], axis=1)


def _estimate_upper_quantiles(values: Floats, min_tail_scale: float) -> Floats:
    """Return empirical quantiles, extrapolated by peaks over threshold with an exponential tail."""
    descending = np.sort(values)[::-1]
    ranks = len(values) * 0.5 ** np.arange(_ROW_COUNT)
    empirical = np.interp(np.maximum(ranks, _TAIL_SIZE), np.arange(len(values)), descending)
    scale = max(descending[:_TAIL_SIZE].mean() - descending[_TAIL_SIZE], min_tail_scale)
    quantiles: Floats = empirical + scale * np.log(np.maximum(_TAIL_SIZE / ranks, 1))
    return quantiles


def get_high_recall_parameters(table: Floats, effort: float) -> Floats:
    """Return the parameters that miss about 1 / (500 × effort²) of the neighbors."""
    return _interpolate_rows(table, _BASE_ROWS + _ROWS_PER_DOUBLING * math.log2(effort))


def _interpolate_rows(table: Floats, rows: ArrayLike) -> Floats:
    """Return each column's value at its own fractional row; nothing for an empty table."""
    columns = zip(np.asarray(rows), table.T, strict=True) if len(table) else []
    return np.array([np.interp(row, np.arange(len(table)), column) for row, column in columns])


def tune_vote_parameters(
    index: IVFIndex, query_ids: NDArray[np.int32], k: int, table: Floats
) -> Floats:
    """Return the cheapest parameters whose leave-one-out accuracy matches a high-recall search's.

    Each candidate gets a paired non-inferiority test, on accuracy and on balanced accuracy. Fewer
    probes and no refinement often pass: centroids and the projection both average out noise.
    """
    reference = get_high_recall_parameters(table, 1)
    labels = index.get_labels()[query_ids]
    if not len(table) or len(labels) < _MIN_TUNING_QUERIES or labels.min() == labels.max():
        return reference

    def find_correct(parameters: Floats) -> NDArray[np.int8]:
        predicted = index.predict_leave_one_out(query_ids, k, create_parameters(parameters))
        is_correct: NDArray[np.bool_] = predicted == labels
        return is_correct.astype(np.int8)

    is_reference_correct = find_correct(reference)
    if is_reference_correct.mean() > _MAX_TUNED_ACCURACY:
        return reference
    class_weights = 1 / np.bincount(labels)[labels]
    for parameters in _generate_vote_candidates(table):
        losses = is_reference_correct - find_correct(parameters)
        is_negligible = np.mean(losses != 0) <= _NEGLIGIBLE_CHANGE_RATE
        loss = losses.mean() if is_negligible else _bound_mean(losses, np.ones(len(labels)))
        if (
            loss <= _MAX_ACCURACY_LOSS
            and _bound_mean(losses, class_weights) <= _MAX_BALANCED_ACCURACY_LOSS
        ):
            return parameters
    return reference


def _generate_vote_candidates(table: Floats) -> Iterator[Floats]:
    """Yield parameters in order of the number of probes, without and then with refinement."""
    for probe_row in (2, 2.5, 3, 4, 5, 6, 7, 8):
        # A missed coarse cluster or a wrong early exit changes more votes than a missed neighbor.
        for rerank_row in (0, max(probe_row + 1, 6)):
            rows = probe_row + 2, probe_row, rerank_row, max(probe_row + 3, 9)
            yield np.maximum(_interpolate_rows(table, rows), _MIN_VOTE_PARAMETERS)


def _bound_mean(losses: NDArray[np.int8], weights: Floats) -> float:
    """Return an upper confidence bound on the weighted mean of `losses`, which are −1, 0 or 1."""
    terms = losses * weights / weights.sum()
    variance = terms @ terms + 1 / len(losses) ** 2  # one pseudo-count keeps it positive
    return float(terms.sum() + _STANDARD_ERRORS * math.sqrt(variance))


def get_vote_parameters(table: Floats, tuned_parameters: Floats, effort: float) -> Floats:
    """Return parameters that grow continuously with `effort`, and are the tuned ones at 1."""
    start: Floats
    if effort < 1:
        start, end = _MIN_VOTE_PARAMETERS, np.maximum(tuned_parameters, _MIN_VOTE_PARAMETERS)
        fraction = effort**_LOW_EFFORT_EXPONENT
    else:
        start = tuned_parameters
        end = get_high_recall_parameters(table, max(effort, _HIGH_RECALL_EFFORT))
        fraction = min(math.log(effort, _HIGH_RECALL_EFFORT), 1)
    parameters: Floats = start + fraction * (end - start)
    return parameters


def check_shapes(table: Floats, tuned_parameters: Floats) -> None:
    """Raise ValueError unless stored arrays have the shapes that the calibration gives them."""
    shapes, width = (table.shape, tuned_parameters.shape), len(PARAMETER_NAMES)
    expected = ((_ROW_COUNT, width), (width,)) if len(table) else ((0, width), (0,))
    if shapes != expected:
        raise ValueError(f"the calibration arrays must have shapes {expected}, got {shapes}")


def create_parameters(
    values: Floats, *, radius_check_ratio: float = math.inf, exact_fallback: bool = False
) -> SearchParameters:
    """Return the native form of a parameter vector, with the given safeguards."""
    return make_search_parameters(
        **dict(zip(PARAMETER_NAMES, values.tolist(), strict=True)),
        radius_check_ratio=radius_check_ratio,
        exact_fallback=exact_fallback,
    )
