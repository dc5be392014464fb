"""The fallback to torch and the CPU, for devices that the kernels do not support."""

import warnings

import pytest
import torch

import fastbdr
from fastbdr.ops import devices, dispatch, threshold
from fastbdr.ops.cross_entropy import cross_entropy_with_stats


@pytest.fixture
def disable_kernels(monkeypatch):
    def disable():
        for module in (threshold, dispatch):
            monkeypatch.setattr(module, "has_kernels", lambda _: False)

    return disable


def run_ops(logits, target):
    analysis = fastbdr.analyze_logits(logits, target, range=(0, 9))
    second_analysis = fastbdr.analyze(analysis.losses)
    keep = fastbdr.filter(analysis.losses, 0.2, target > 2)
    mean = fastbdr.cross_entropy(logits, target, label_smoothing=0.1)
    return [
        analysis.keep,
        analysis.indices,
        analysis.histogram,
        analysis.mean.float(),
        second_analysis.keep,
        keep,
        mean,
    ]


def test_fallback_matches_kernels(device, disable_kernels):
    logits, target = torch.randn(99, 7).to(device), torch.randint(7, (99,)).to(device)
    target[5] = -100
    expected = run_ops(logits, target)
    disable_kernels()
    torch.testing.assert_close(run_ops(logits, target), expected)


def test_fallback_does_not_ignore_uint8_class_156(disable_kernels):
    logits, target = torch.randn(4, 200), torch.full((4,), 156, dtype=torch.uint8)
    expected = (
        fastbdr.analyze_logits(logits, target).mean,
        *cross_entropy_with_stats(logits, target),
    )
    disable_kernels()
    actual = fastbdr.analyze_logits(logits, target).mean, *cross_entropy_with_stats(logits, target)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_unsupported_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(devices, "get_cuda_unavailable_reason", lambda _: "the driver is too old")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not devices.is_cuda_supported(99)
        assert not devices.is_cuda_supported(99)
    assert len(caught) == 1
    assert "the driver is too old" in str(caught[0].message)
    assert "FASTBDR_CUDA=ON" in str(caught[0].message)
