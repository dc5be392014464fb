"""Measures one library on one data set, in its own process.

The `prune` stage measures all settings once and keeps the Pareto front; `time` retimes those.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.knn import datasets
from benchmarks.knn.datasets import KNEIGHBORS_K, PREDICT_K, RECALL_QUERY_COUNT, Dataset
from benchmarks.knn.implementations import IMPLEMENTATIONS, Searcher, Setting

CALLS = {"predict": PREDICT_K, "kneighbors": KNEIGHBORS_K}
MODES = ("batch", "single")
MIN_QUERY_COUNT = 400
PASS_COUNT = 7
BATCH_MICROSECONDS = 40_000  # the target duration of a timed batch
SLOW_MICROSECONDS = 200  # per query; a slower setting gets two passes
Clock = Callable[[], float]


@dataclass(frozen=True)
class Measurement:
    call: str
    setting: str
    exact: bool
    quality: float  # accuracy for predict, recall for kneighbors
    batch: float  # µs per query
    single: float


def read_measurements(path: Path) -> list[Measurement]:
    return [Measurement(**fields) for fields in json.loads(path.read_text())]


def get_quality_range(call: str, data: Dataset) -> tuple[float, float]:
    return (
        (data.brute_force_accuracy - 0.01, data.brute_force_accuracy)
        if call == "predict"
        else (0.95, 0.99)
    )


def time_single_queries(searcher: Searcher, queries: Any, seconds: float, clock: Clock) -> float:
    """Return the µs per call, over groups of 10 queries for about `seconds`."""
    rows = list(queries if searcher.takes_vector_query else queries[:, None])
    search, start, query_count = searcher.single, clock(), 0
    while query_count < len(rows) and clock() - start < seconds:
        group = rows[query_count : query_count + 10]
        for row in group:
            search(row)
        query_count += len(group)
    return (clock() - start) / query_count * 1e6


def time_batch(searcher: Searcher, queries: Any, clock: Clock) -> tuple[float, Any]:
    start = clock()
    result = searcher.batch(queries)
    return (clock() - start) / len(queries) * 1e6, result


def select_queries(call: str, setting: Setting, data: Dataset) -> Any:
    needs_all_queries = call == "predict" and not setting.exact
    return data.queries if needs_all_queries else data.queries[:RECALL_QUERY_COUNT]


def measure_setting(call: str, setting: Setting, data: Dataset, queries: Any) -> Measurement:
    searcher = setting.prepare()
    batch, result = time_batch(searcher, queries, time.process_time)
    indices = searcher.get_indices(result) if searcher.get_indices else None
    if call == "kneighbors":
        quality = data.compute_recall(indices)
    elif setting.exact:
        quality = data.brute_force_accuracy  # up to the order of tied neighbors
    else:
        quality = data.compute_accuracy(
            result if indices is None else data.compute_majority_vote(indices)
        )
    single = time_single_queries(searcher, queries[:200], 0.002, time.process_time)
    return Measurement(call, setting.name, setting.exact, quality, batch, single)


def is_dominated(
    measurement: Measurement,
    others: list[Measurement],
    quality: float,
    margins: tuple[float, float],
):
    """Whether, in each mode, a setting of at least `quality` is faster by that mode's margin."""
    candidates = [other for other in others if other.quality >= quality]
    return all(
        any(
            getattr(candidate, mode) * margin < getattr(measurement, mode)
            for candidate in candidates
        )
        for mode, margin in zip(MODES, margins, strict=True)
    )


def run_sweep(
    sweep: list[Setting], call: str, data: Dataset, measurements: list[Measurement]
) -> None:
    """Append the sweep's measurements, and stop once it cannot reach the Pareto front."""
    low, high = get_quality_range(call, data)
    recalls = [0.0, 0.0]
    for setting in sweep:
        measurement = measure_setting(call, setting, data, data.queries[:MIN_QUERY_COUNT])
        if len(sweep) > 1 and is_dominated(measurement, measurements, high, (1.4, 1.2)):
            return
        if call == "kneighbors" and len(sweep) > 1:
            if measurement.quality < recalls[-2] + max(0.001, (low - measurement.quality) / 5):
                return  # quantization error limits the recall
            recalls.append(measurement.quality)
            if measurement.quality < low - 0.01 or is_dominated(
                measurement, measurements, measurement.quality + 0.01, (1.4, 1.2)
            ):
                continue
        if not setting.exact:
            measurement = measure_setting(call, setting, data, select_queries(call, setting, data))
        measurements.append(measurement)
        if measurement.quality >= high or is_dominated(measurement, measurements, high, (1.2, 1.2)):
            return


def find_pareto_front(library: str, call: str, data: Dataset, directory: Path) -> list[Measurement]:
    """Return the undominated settings. The margins allow for timing noise."""
    low, high = get_quality_range(call, data)
    measurements: list[Measurement] = []
    for sweep in IMPLEMENTATIONS[library](data, CALLS[call], directory):
        run_sweep(sweep, call, data, measurements)
    return [
        measurement
        for measurement in measurements
        if measurement.exact
        or (
            measurement.quality >= low - 1e-9
            and not is_dominated(
                measurement, measurements, min(measurement.quality, high), (1.25, 1.15)
            )
        )
    ]


def retime_settings(
    library: str, call: str, data: Dataset, directory: Path, kept: list[Measurement]
) -> list[Measurement]:
    """Return each setting's minimum time, over interleaved passes that spread timing noise."""
    initial = {measurement.setting: measurement for measurement in kept if measurement.call == call}
    sweeps = IMPLEMENTATIONS[library](data, CALLS[call], directory)
    settings = [setting for sweep in sweeps for setting in sweep if setting.name in initial]
    best: dict[str, Measurement] = {}
    for pass_index in range(PASS_COUNT):
        for setting in settings:
            measurement = initial[setting.name]
            previous = best.get(setting.name, replace(measurement, batch=math.inf, single=math.inf))
            is_slower = is_dominated(previous, list(best.values()), measurement.quality, (1.1, 1.1))
            if pass_index >= 2 and (is_slower or previous.batch > SLOW_MICROSECONDS):
                continue
            searcher = setting.prepare()
            queries = data.queries[
                : max(MIN_QUERY_COUNT, int(BATCH_MICROSECONDS / measurement.batch))
            ]
            batch, _ = time_batch(searcher, queries, time.perf_counter)
            single = time_single_queries(searcher, queries, 0.01, time.perf_counter)
            best[setting.name] = replace(
                measurement, batch=min(previous.batch, batch), single=min(previous.single, single)
            )
    return list(best.values())


def main(stage: str, library: str, name: str, results_directory: Path) -> None:
    data, directory = datasets.load_dataset(name, results_directory), results_directory / name
    if stage == "prune":
        measurements = [
            measurement
            for call in CALLS
            for measurement in find_pareto_front(library, call, data, directory)
        ]
    else:
        kept = read_measurements(directory / f"{library}.prune.json")
        measurements = [
            measurement
            for call in CALLS
            for measurement in retime_settings(library, call, data, directory, kept)
        ]
    (directory / f"{library}.{stage}.json").write_text(
        json.dumps([asdict(p) for p in measurements])
    )


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
