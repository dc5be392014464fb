"""Latencies on a GPU: the public Python call between CUDA events, with the L2 cache flushed.

From an idle GPU, the host's time counts too. Behind a busy one, as in most training loops, the host
runs ahead and only the kernels count.
"""

import argparse
import re
from functools import partial
from statistics import median
from time import perf_counter

import torch
import torch.nn.functional as F
from tabulate import tabulate

import fastbdr
from benchmarks.latency import baselines

ROUND_COUNT, CALLS_PER_ROUND = 10, 10
BUSY_CYCLE_COUNT = 4_000_000  # about 2 ms, in which the host queues the whole call


def measure_microseconds(functions, is_busy):
    """Return each function's median time. The calls alternate, so that drift affects all alike."""
    cache_size = torch.cuda.get_device_properties(0).L2_cache_size
    l2_flush_buffer = torch.empty(4 * cache_size, dtype=torch.uint8, device="cuda")
    times, stream = {name: [] for name in functions}, torch.cuda.current_stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            for _ in range(CALLS_PER_ROUND):
                l2_flush_buffer.zero_()
                if is_busy:
                    torch.cuda._sleep(BUSY_CYCLE_COUNT)
                else:
                    torch.cuda.synchronize()
                start.record(stream)
                function()
                end.record(stream)
                end.synchronize()
                times[name].append(start.elapsed_time(end) * 1000)
    return {name: median(values) for name, values in times.items()}


def compare_latency(states=("idle", "busy"), **functions):
    """Yield the time of `fastbdr`, and each other function's time as a multiple of it."""
    for state in states:
        times = measure_microseconds(functions, is_busy=state == "busy")
        microseconds = times.pop("fastbdr")
        ratios = {name: time / microseconds for name, time in times.items()}
        yield {"GPU": state, "µs": microseconds, **ratios}


def make_random_batch(shape, dtype=torch.float32, class_dim=1):
    logits = torch.randn(shape, dtype=dtype, device="cuda")
    target_shape = logits.select(class_dim, 0).shape
    return logits, torch.randint(shape[class_dim], target_shape, device="cuda")


def compare_filter(shape):
    losses = torch.randn(shape, device="cuda").exp()
    disagreements = fastbdr.filter(losses) != baselines.filter_by_masking(losses)
    assert disagreements.sum() <= len(losses) // 10_000
    results = compare_latency(
        fastbdr=partial(fastbdr.filter, losses),
        masking=partial(baselines.filter_by_masking, losses),
        selecting=partial(baselines.filter_by_selection, losses),
    )
    for result in results:
        result["eager"] = min(result.pop("masking"), result.pop("selecting"))
        yield result


def compare_analyze_logits(shape, reads_indices):
    batch = make_random_batch(shape)

    def analyze():
        analysis = fastbdr.analyze_logits(*batch)
        return analysis.indices if reads_indices else analysis

    if not reads_indices:  # The baselines always compute the indices, and synchronize for them.
        return compare_latency(fastbdr=analyze)
    return compare_latency(
        states=["idle"],
        fastbdr=analyze,
        eager=partial(baselines.make_analyzer(from_logits=True, compiled=False), *batch),
        compiled=partial(baselines.make_analyzer(from_logits=True, compiled=True), *batch),
    )


def compare_loss(shape, dtype=torch.float32, is_recorded=True):
    """Time the forward and backward passes. A 3-d `shape` is [batch, tokens, classes]."""
    has_tokens = len(shape) == 3
    logits, target = make_random_batch(shape, dtype, class_dim=2 if has_tokens else 1)
    bdr = fastbdr.BDR(100_000)
    index = torch.randperm(100_000, device="cuda")[: len(target)]

    def compute_loss(logits, target):
        logits = logits.transpose(1, 2) if has_tokens else logits
        if is_recorded:
            return bdr.cross_entropy(logits, target, index)
        return fastbdr.cross_entropy(logits, target)

    def compute_torch_loss(logits, target):
        if has_tokens:  # torch is several times slower on transposed logits.
            return F.cross_entropy(logits.flatten(0, 1), target.flatten())
        return F.cross_entropy(logits, target)

    torch.compiler.reset()
    step, eager_step, compiled_step = (
        baselines.make_backward_step(loss, logits, target)
        for loss in (compute_loss, compute_torch_loss, torch.compile(compute_torch_loss))
    )
    baselines.assert_same_gradient(step, eager_step)
    baselines.assert_same_gradient(compiled_step, eager_step)
    copy = partial(torch.empty_like(logits).copy_, logits)
    for result in compare_latency(
        fastbdr=step, eager=eager_step, compiled=compiled_step, copy=copy
    ):
        # A copy moves the logits twice, and the loss three times.
        result["% of copy bandwidth"] = 100 * result.pop("copy") * 3 / 2
        yield result


def measure_step(shape, epoch_count=6):
    """Time `bdr.step()` on the logits of a confident model, with a fifth of the labels wrong."""
    logits, true_labels = make_random_batch((*shape, 10))
    logits.scatter_add_(1, true_labels[:, None], logits.new_full((*shape, 1), 6))
    index = torch.arange(len(logits), device="cuda")
    labels = (true_labels + (index % 5 == 0) * (1 + index // 5 % 9)) % 10
    bdr, seconds = fastbdr.BDR(len(index)), []
    for _ in range(epoch_count):
        bdr.cross_entropy(logits, labels, index)
        torch.cuda.synchronize()
        start = perf_counter()
        bdr.step()
        torch.cuda.synchronize()
        seconds.append(perf_counter() - start)
    assert bdr.flagged[::5].float().mean() > 0.9
    yield {"GPU": "idle", "µs": 1e6 * median(seconds[1:])}


BENCHMARKS = {
    "filter": (compare_filter, [(64,), (4096,), (60_000,), (1_000_000,), (50_000_000,)]),
    "analyze_logits": (
        partial(compare_analyze_logits, reads_indices=False),
        [(60_000, 10), (16_000, 26)],
    ),
    "analyze_logits(...).indices": (
        partial(compare_analyze_logits, reads_indices=True),
        [(60_000, 10)],
    ),
    "bdr.cross_entropy, float32": (
        compare_loss,
        [(128, 10), (256, 1000), (65_536, 1000), (8, 19, 512, 512), (8, 150, 256, 256)],
    ),
    "bdr.cross_entropy, bfloat16": (
        partial(compare_loss, dtype=torch.bfloat16),
        [(4, 2048, 128_256)],
    ),
    "cross_entropy, bfloat16": (
        partial(compare_loss, dtype=torch.bfloat16, is_recorded=False),
        [(8192, 50_257)],
    ),
    "bdr.step": (measure_step, [(1_000_000,), (50_000_000,)]),
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.latency", description=__doc__)
    parser.add_argument("--calls", default="", help="a regular expression for the calls to time")
    pattern = parser.parse_args().calls
    rows = [
        {"call": call, "shape": "×".join(f"{size:,}" for size in shape), **result}
        for call, (benchmark, shapes) in BENCHMARKS.items()
        if re.search(pattern, call)
        for shape in shapes
        for result in benchmark(shape)
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
