import numba
import pytest
import torch
import torch.nn.functional as F

import fastbdr
from benchmarks.latency import baselines, numba_baselines
from benchmarks.latency.table import BenchmarkCase


@pytest.fixture(params=["random", "real"])
def data(request):
    return request.param


@pytest.fixture(scope="module")
def make_losses(real_batch):
    pool, cache = F.cross_entropy(*real_batch, reduction="none"), {}

    def make(size, data):
        if (size, data) not in cache:
            real = data == "real"
            cache[size, data] = (
                pool[torch.randint(len(pool), (size,))] if real else torch.rand(size)
            )
        return cache[size, data]

    return make


def make_filter_calls(tensor):
    array, compiled = tensor.numpy(), torch.compile(baselines.filter_by_masking, dynamic=False)
    serial, parallel = numba_baselines.sum_serial, numba_baselines.sum_parallel
    return {
        "ndarray": lambda: fastbdr.filter(array, 0.5),
        "tensor": lambda: fastbdr.filter(tensor, 0.5),
        "libraries/numpy": lambda: baselines.filter_numpy(array),
        "libraries/torch, selecting": lambda: baselines.filter_by_selection(tensor),
        "libraries/torch, masking": lambda: baselines.filter_by_masking(tensor),
        "libraries/torch.compile": lambda: compiled(tensor),
        "numba/serial": lambda: numba_baselines.filter_serial(array, 0.5),
        "numba/parallel": lambda: numba_baselines.filter_parallel(array, 0.5),
        "three sums/torch": lambda: (tensor.sum(), tensor.sum(), tensor.sum()),
        "three sums/numba": lambda: (serial(array), serial(array), serial(array)),
        "three sums/parallel": lambda: (parallel(array), parallel(array), parallel(array)),
    }


# The sizes at which each group of implementations is timed.
SIZES = 64, 4096, 60_000, 1_000_000, 10_000_000, 50_000_000
SIZES_BY_GROUP = {
    "tensor": SIZES[:4],
    "libraries": SIZES[:4],
    "numba": SIZES[2:],
    "three sums": SIZES[2:],
}
FILTER_RUNS = [
    (size, implementation)
    for size in SIZES
    for implementation in make_filter_calls(torch.ones(1))
    if size in SIZES_BY_GROUP.get(implementation.split("/")[0], SIZES)
]


@pytest.mark.parametrize(("size", "implementation"), FILTER_RUNS)
def test_filter(run_benchmark, make_losses, threads, data, size, implementation):
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # Starting numba's threads resets OpenMP's count.
    losses = make_losses(size, data)
    function = make_filter_calls(losses)[implementation]
    if not implementation.startswith("three sums"):
        # The baselines sum in float32, so a few losses are classified differently.
        assert (torch.as_tensor(function()) != fastbdr.filter(losses)).sum() <= size // 20
    run_benchmark("filter", BenchmarkCase((size,), data, threads), implementation, function)


ANALYZERS = pytest.mark.parametrize(
    "implementation", ["tensor", "libraries/torch", "libraries/torch.compile"]
)


def make_analysis_call(implementation, candidate, *inputs):
    def read_outputs():
        analysis = candidate(*inputs)
        statistics = (
            analysis.threshold,
            analysis.mean,
            analysis.variance,
            analysis.normalized_variance,
        )
        tail = analysis.tail_mean, analysis.tail_std, analysis.nonfinite
        return (
            analysis.losses,
            analysis.keep,
            analysis.indices,
            analysis.histogram,
            (*statistics, *tail),
        )

    if implementation == "tensor":
        return read_outputs
    baseline = baselines.make_analyzer(
        from_logits=len(inputs) == 2, compiled=implementation.endswith("compile")
    )
    torch.testing.assert_close(
        baseline(*inputs)[-1], read_outputs()[-1], rtol=1e-3, atol=0, check_dtype=False
    )
    return lambda: baseline(*inputs)


@ANALYZERS
@pytest.mark.parametrize("size", [64, 60_000, 1_000_000])
def test_analyze(run_benchmark, make_losses, threads, data, size, implementation):
    function = make_analysis_call(implementation, fastbdr.analyze, make_losses(size, data))
    run_benchmark("analyze", BenchmarkCase((size,), data, threads), implementation, function)


@ANALYZERS
@pytest.mark.parametrize(
    ("shape", "data"),
    [((60_000, 10), "random"), ((16_000, 26), "real"), ((4096, 1000), "random")],
    ids=str,
)
def test_analyze_logits(run_benchmark, make_batch, threads, shape, data, implementation):
    function = make_analysis_call(implementation, fastbdr.analyze_logits, *make_batch(shape, data))
    run_benchmark("analyze_logits", BenchmarkCase(shape, data, threads), implementation, function)
