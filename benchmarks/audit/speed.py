"""Time and memory beside cleanlab, on synthetic inputs with a fifth of the labels flipped.

python -m benchmarks.audit.speed pred_probs 1000000x10 100000x1000
FASTBDR_DATA=... python -m benchmarks.audit.speed features 100000 [--only fastbdr]
"""

import argparse
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import psutil
import torch
from sklearn.metrics import f1_score

from benchmarks.audit.cases import load_banking77_embeddings
from benchmarks.audit.implementations import run_cleanlab, run_datalab, run_fastbdr

NOISE_RATE = 0.2
WARMUP_ROW_COUNT = 2000
MEMORY_POLL_SECONDS = 0.005


def generate_probabilities(sample_count: int, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the true labels and the float32 probabilities of a model with about 90% accuracy."""
    true_labels = torch.arange(sample_count) % class_count
    logits = torch.randn(sample_count, class_count)
    logits[torch.arange(sample_count), true_labels] += 1.6 + 0.65 * np.log(class_count) ** 0.8
    return true_labels.numpy(), logits.mul_(2).softmax(1).numpy()


def generate_embeddings(sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample unit vectors from a Gaussian fitted to each class of Banking77's embeddings."""
    source = load_banking77_embeddings()
    true_labels = torch.randint(source.class_count, (sample_count,))
    features = torch.empty(sample_count, source.x.shape[1])
    for label in range(source.class_count):
        members, rows = source.x[source.y == label], (true_labels == label).nonzero()[:, 0]
        weights = torch.randn(len(rows), len(members)) / len(members) ** 0.5
        samples = members.mean(0) + weights @ (members - members.mean(0))
        features[rows] = torch.nn.functional.normalize(samples)
    return true_labels.numpy(), features.numpy()


def raise_timeout(*_: object) -> None:
    raise KeyboardInterrupt  # Datalab catches every Exception


def measure_call(
    function: Callable[[], np.ndarray], timeout: int
) -> tuple[np.ndarray | None, float, float]:
    """Return the result or None after a timeout, the seconds, and the RSS's peak growth in MB."""
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def poll_memory() -> None:
        while not is_done.wait(MEMORY_POLL_SECONDS):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=poll_memory, daemon=True)
    thread.start()
    start = time.perf_counter()
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(timeout)
    try:
        result = function()
    except KeyboardInterrupt:
        if not timeout or signal.alarm(0):
            raise
        result = None
    signal.alarm(0)
    seconds = time.perf_counter() - start
    is_done.set()
    thread.join()
    return result, seconds, (max(sizes) - sizes[0]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", choices=["pred_probs", "features"])
    parser.add_argument("shapes", nargs="+", help="ROWSxCLASSES, or ROWS for features")
    parser.add_argument("--only", nargs="+", help="the implementations to run")
    parser.add_argument("--repeats", type=int, default=1, help="the best time is reported")
    parser.add_argument("--timeout", type=int, default=0, help="stop a call after so many seconds")
    options = parser.parse_args()

    for shape in options.shapes:
        run_benchmark(options, *map(int, shape.split("x")))


def run_benchmark(options: argparse.Namespace, *shape: int) -> None:
    torch.manual_seed(0)
    if options.input == "features":
        true_labels, values = generate_embeddings(*shape)
        implementations = {"fastbdr": run_fastbdr, "Datalab": run_datalab}
    else:
        true_labels, values = generate_probabilities(*shape)
        implementations = {"fastbdr": run_fastbdr, "cleanlab": run_cleanlab}
    rng, class_count = np.random.default_rng(0), true_labels.max() + 1
    is_wrong = rng.random(len(values)) < NOISE_RATE
    labels = (true_labels + is_wrong * rng.integers(1, class_count, len(values))) % class_count

    rows = {}
    for name in options.only or implementations:
        run = implementations[name]
        run(labels[:WARMUP_ROW_COUNT], **{options.input: values[:WARMUP_ROW_COUNT]})
        call = partial(run, labels, **{options.input: values})
        flags, seconds, sizes = zip(
            *(measure_call(call, options.timeout) for _ in range(options.repeats)), strict=True
        )
        is_stopped = flags[0] is None
        rows[f"{name} (stopped)" if is_stopped else name] = {
            "Seconds": min(seconds),
            "MB": max(sizes),
            "F1": np.nan if is_stopped else f1_score(is_wrong, flags[0]),
        }
    table = pd.DataFrame(rows).T
    table["Relative time"] = table["Seconds"] / table["Seconds"].iloc[0]
    print(f"\n{options.input} {values.shape}, {values.nbytes / 1e6:,.0f} MB\n")
    print(table.to_markdown(floatfmt=".3f"), flush=True)


if __name__ == "__main__":
    main()
