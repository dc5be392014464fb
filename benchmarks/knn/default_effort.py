"""`predict` at the default effort beside the fastest faiss setting of equal accuracy.

FASTBDR_DATA=... OMP_NUM_THREADS=1 python -m benchmarks.knn.default_effort

Faiss must reach the tree's accuracy, or that of brute force if it is lower. Its candidates are
cached under --results, so a second run only times them.
"""

import argparse
import heapq
import json
import math
import re
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.knn.datasets import DATASET_NAMES, PREDICT_K, Dataset, load_dataset
from benchmarks.knn.implementations import Searcher, Setting, sweep_faiss
from benchmarks.knn.sweep import (
    MIN_QUERY_COUNT,
    PASS_COUNT,
    measure_setting,
    time_batch,
    time_single_queries,
)
from fastbdr import ClusterTreeClassifier

CANDIDATE_COUNT = 4
LOW_EFFORTS = 0.5, 0.25, 0.06, 0.01
TIMING_MARGIN = 1.3  # settings up to this much slower than the fastest are candidates


def find_candidates(sweeps: list[list[Setting]], data: Dataset, accuracy: float) -> list[str]:
    """Return the names of the fastest settings that reach `accuracy`."""
    times: dict[str, float] = {}

    def estimate_time(setting: Setting) -> float:
        queries, searcher = data.queries[:MIN_QUERY_COUNT], setting.prepare()
        return min(time_batch(searcher, queries, time.process_time)[0] for _ in range(2))

    # Best-first search: always advance the sweep whose next setting is the fastest.
    queue = sorted((estimate_time(sweep[0]), index, 0) for index, sweep in enumerate(sweeps))
    while queue and queue[0][0] <= TIMING_MARGIN * min(times.values(), default=math.inf):
        estimate, index, position = heapq.heappop(queue)
        setting, *remaining = sweeps[index][position:]
        if measure_setting("predict", setting, data, data.queries).quality >= accuracy - 1e-9:
            times[setting.name] = estimate
        elif remaining:
            heapq.heappush(queue, (estimate_time(remaining[0]), index, position + 1))
    return sorted(times, key=times.get)[:CANDIDATE_COUNT]


def compare_with_faiss(name: str, pattern: str, results_directory: Path) -> dict[str, str]:
    data, directory = load_dataset(name, results_directory), results_directory / name
    start = time.perf_counter()
    tree = ClusterTreeClassifier(PREDICT_K).fit(data.x, data.y)
    fit_seconds = time.perf_counter() - start
    accuracy = data.compute_accuracy(tree.predict(data.queries))
    target = min(accuracy, data.brute_force_accuracy)

    sweeps = [s for s in sweep_faiss(data, PREDICT_K, directory) if re.search(pattern, s[0].name)]
    path = directory / "default_effort.json"
    cache = json.loads(path.read_text()) if path.exists() else {}
    if (key := f"{pattern} {target}") not in cache:
        cache[key] = find_candidates(sweeps, data, target)
        path.write_text(json.dumps(cache))
    settings = [setting for sweep in sweeps for setting in sweep if setting.name in cache[key]]
    settings.append(Setting("tree", lambda: Searcher(tree.predict, tree.predict, None)))

    batch, single = ({setting.name: math.inf for setting in settings} for _ in range(2))
    for setting in settings * PASS_COUNT:
        searcher, clock = setting.prepare(), time.perf_counter
        batch[setting.name] = min(batch[setting.name], time_batch(searcher, data.queries, clock)[0])
        microseconds = time_single_queries(searcher, data.queries, 0.01, clock)
        single[setting.name] = min(single[setting.name], microseconds)
    row = {
        "data": name,
        "fit": f"{fit_seconds:.2f} s",
        "index / float32 data": f"{tree.index_bytes_ / data.x.nbytes:.0%}",
        "accuracy": f"{accuracy:.2%}",
        "brute force": f"{data.brute_force_accuracy:.2%}",
    }
    for mode, times in (("batch", batch), ("one query", single)):
        tree_time = times.pop("tree")
        speedup = f"{min(times.values()) / tree_time:.1f}×" if times else "faiss is less accurate"
        row[mode] = f"{tree_time:.2f} µs, {speedup}"
    for effort in LOW_EFFORTS:
        predicted = tree.set_params(effort=effort).predict(data.queries)
        row[f"effort {effort}"] = f"{data.compute_accuracy(predicted):.2%}"
    return row | {"fastest in a batch": min(batch, key=batch.get, default="")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--indexes", default="", help="a regular expression for faiss's indexes")
    parser.add_argument("--results", type=Path, default=Path("results/knn"))
    options = parser.parse_args()
    rows = [compare_with_faiss(n, options.indexes, options.results) for n in options.datasets]
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
