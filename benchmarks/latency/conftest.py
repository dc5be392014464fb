"""Times each call and its baselines in one run, and prints the ratios."""

from collections import defaultdict

import pytest
import torch

from benchmarks.latency.table import format_ratio_table
from fastbdr.experiments.datasets import load_letters
from fastbdr.experiments.models import make_mlp
from fastbdr.experiments.training import train_epochs

MAX_THREAD_COUNT = torch.get_num_threads()
SECONDS = defaultdict(dict)  # (call, case) -> implementation -> median


@pytest.fixture(params=sorted({1, MAX_THREAD_COUNT}), ids="{}-threads".format)
def threads(request):
    torch.set_num_threads(request.param)
    return request.param


@pytest.fixture(autouse=True)
def reset_compiler():
    """Each shape gets code of its own, and stays below the recompilation limit."""
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def run_benchmark(benchmark):
    """Time `function` as `implementation` of `call` on `case`."""

    def run(call, case, implementation, function):
        for _ in range(3):
            function()
        benchmark.group = f"{call}, {case}"
        benchmark(function)
        if benchmark.stats:
            SECONDS[call, case][implementation] = benchmark.stats["median"]

    return run


@pytest.fixture(scope="session")
def real_batch():
    """A network's logits for the 16,000 letters, of which it was given a fifth mislabelled."""
    torch.manual_seed(0)
    data, model = load_letters().with_flipped_labels(0.2, 0), make_mlp(16, 256, 128, 26)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    list(train_epochs(model, optimizer, data, epoch_count=8, batch_size=128, seed=0, bdr=None))
    return model(data.train_inputs).detach(), data.train_labels


@pytest.fixture
def make_batch(real_batch):
    def make(shape, data):
        return (
            real_batch
            if data == "real"
            else (torch.randn(shape), torch.randint(shape[1], shape[:1]))
        )

    return make


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield  # After pytest-benchmark's own tables.
    if SECONDS:
        terminalreporter.section("median µs, and each baseline's time over fastbdr's")
        terminalreporter.write_line(format_ratio_table(SECONDS))
