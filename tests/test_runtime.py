"""Instruction sets, threads, memory and imports."""

import multiprocessing
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fastbdr
from fastbdr import _native
from fastbdr._torch_compat import get_cuda_runtime

INFO = fastbdr.build_info()
KERNEL_TESTS = [
    Path(__file__).parent / f"ops/test_{name}.py"
    for name in ("threshold", "cross_entropy", "binary_cross_entropy", "sample_table")
]


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("isa", [isa for isa in INFO["available_isas"] if isa != INFO["isa"]])
def test_kernels_pass_on_other_instruction_sets(isa):
    assert (
        run_python(
            "-c", "import fastbdr; print(fastbdr.build_info()['isa'])", FASTBDR_ISA=isa
        ).stdout
        == f"{isa}\n"
    )
    result = run_python("-m", "pytest", "-q", "-m", "not cuda", *KERNEL_TESTS, FASTBDR_ISA=isa)
    assert result.returncode == 0, result.stdout


def test_unknown_instruction_set_raises():
    assert "FASTBDR_ISA is 'mmx'" in run_python("-c", "import fastbdr", FASTBDR_ISA="mmx").stderr


def test_ndarray_calls_do_not_import_torch_or_sklearn():
    script = """
import sys, fastbdr
fastbdr.filter([1, 2]), fastbdr.analyze_logits([[1, 2]], [0]), fastbdr.build_info()
print({"torch", "sklearn"} & set(sys.modules))
"""
    assert run_python("-c", script).stdout == "set()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "order", ["fastbdr, faiss, sklearn, torch", "faiss, torch, fastbdr", "sklearn, fastbdr, torch"]
)
def test_shares_torch_thread_pool_in_any_import_order(order):
    script = f"""
import os, {order}
torch.set_num_threads(3)
losses = torch.rand(1_000_000).exp()
before = len(os.listdir("/proc/self/task"))
fastbdr.filter(losses)
print(fastbdr.build_info()["threads"], len(os.listdir("/proc/self/task")) - before)
"""
    assert run_python("-c", script).stdout == "3 0\n"


def test_single_thread_without_openmp():
    script = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
loaded = native.load_openmp("none.so")
print(loaded, native.get_thread_count(), native.filter(range(10**6), 0, None).sum())
"""
    assert run_python("-c", script, _native.__file__).stdout == "False 1 750000\n"


@pytest.fixture
def set_thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_results_do_not_depend_on_thread_count(set_thread_count):
    logits = torch.randn(200_000, 7, dtype=torch.float64, requires_grad=True)
    target = torch.randint(7, (200_000,))

    def run_ops(threads):
        set_thread_count(threads)
        analysis, loss = (
            fastbdr.analyze_logits(logits, target),
            fastbdr.cross_entropy(logits, target),
        )
        statistics = [
            analysis.threshold,
            analysis.variance,
            analysis.normalized_variance,
            analysis.indices,
        ]
        return [*statistics, loss, *torch.autograd.grad(loss, logits)]

    for threads in (2, 5):
        torch.testing.assert_close(run_ops(threads), run_ops(1), rtol=0, atol=0)


def test_new_thread_follows_torch_thread_count(set_thread_count):
    for thread_count in (1, 5):
        set_thread_count(thread_count)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(fastbdr.build_info).result()["threads"] == thread_count


def test_gradient_buffer_is_reused_only_after_it_is_freed():
    logits, target = torch.randn(1001, 777, requires_grad=True), torch.randint(777, (1001,))

    def compute_gradient(scale):
        return torch.autograd.grad(scale * fastbdr.cross_entropy(logits, target), logits)[0]

    first_row, second = compute_gradient(1)[0], compute_gradient(2)
    third = compute_gradient(4)
    assert torch.equal(4 * first_row, third[0])
    assert torch.equal(2 * second, third)
    address = third.data_ptr()
    del third
    assert compute_gradient(1).data_ptr() == address


def test_forked_child_does_not_deadlock(set_thread_count):
    set_thread_count(2)
    losses = np.random.default_rng(0).random(1_000_000)
    expected = fastbdr.filter(losses)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(fastbdr.filter, [losses]).get(timeout=60), expected)


def test_filter_allocates_only_mask():
    losses = np.ones(1_000_000, np.float16)
    tracemalloc.start()
    fastbdr.filter(losses)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert losses.size <= peak < losses.size + 1000


def test_cross_entropy_saves_no_copy_of_logits():
    logits = torch.randn(4, 16, 1000, requires_grad=True).transpose(1, 2)
    loss = fastbdr.cross_entropy(logits, torch.zeros(4, 16, dtype=torch.long))
    large = [
        saved for saved in loss.grad_fn.saved_tensors if saved is not None and saved.numel() > 1000
    ]
    assert [saved.data_ptr() for saved in large] == [logits.data_ptr()]


@pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA")
def test_torch_has_private_cuda_functions():
    assert all(map(callable, get_cuda_runtime()))
