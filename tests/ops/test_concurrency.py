"""Calls from several threads and from workers, and leak checks."""

import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fastbdr


def run_ops(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(70_000, 5, generator=generator, requires_grad=True)
    target = torch.randint(5, (70_000,), generator=generator)
    analysis = fastbdr.analyze_logits(logits, target)
    (gradient,) = torch.autograd.grad(fastbdr.cross_entropy(logits, target), logits)
    return analysis.indices, fastbdr.filter(analysis.losses), gradient


def test_concurrent_calls_match_serial_calls():
    seeds = range(16)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(run_ops, seeds))
    torch.testing.assert_close(actual, [run_ops(seed) for seed in seeds], rtol=0, atol=0)


def get_kept_indices(samples):
    return fastbdr.analyze(samples[0]).indices


def test_forked_workers_match_parent():
    rows = list(torch.rand(4, 300_000))
    expected = [get_kept_indices([row]) for row in rows]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    torch.testing.assert_close(
        list(DataLoader(rows, collate_fn=get_kept_indices, **options)), expected
    )


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_repeated_calls_do_not_leak():
    logits, index = torch.randn(8, 3, requires_grad=True), torch.arange(8)
    target, array, bdr = index % 3, logits.detach().numpy(), fastbdr.BDR(10**6)

    def call_ops(repeat_count):
        for _ in range(repeat_count):
            fastbdr.filter(array.T), fastbdr.analyze_logits(logits, target)
            torch.autograd.grad(bdr.cross_entropy(logits, target, index), logits)
            with pytest.raises(IndexError):
                fastbdr.cross_entropy(logits, index)

    def get_reference_counts():
        return [sys.getrefcount(value) for value in (logits, target, index, array)]

    call_ops(1000)
    references, resident = get_reference_counts(), get_resident_bytes()
    tracemalloc.start()
    call_ops(20_000)
    python_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert get_reference_counts() == references
    assert python_bytes < 200_000  # one object a call would be 1.6 MB
    assert get_resident_bytes() - resident < 1_000_000
