import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastbdr
from tests import reference

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
STATISTIC_NAMES = ["threshold", "mean", "variance", "tail_mean", "tail_std"]


def check_against_reference(losses, alpha=0.5, mask=None, **binning):
    expected = reference.analyze(losses.double().cpu(), alpha, None if mask is None else mask.cpu())
    keep = fastbdr.filter(losses, alpha, mask)
    analysis = fastbdr.analyze(losses, alpha, mask=mask, **binning)

    assert (keep.dtype, keep.device) == (torch.bool, losses.device)
    np.testing.assert_array_equal(keep.cpu(), expected.keep)
    np.testing.assert_array_equal(analysis.keep.cpu(), expected.keep)
    np.testing.assert_array_equal(analysis.indices.cpu(), np.flatnonzero(expected.keep))
    assert analysis.nonfinite == expected.nonfinite
    for name in STATISTIC_NAMES:
        np.testing.assert_allclose(
            float(getattr(analysis, name)),
            getattr(expected, name),
            rtol=1e-9,
            atol=1e-300,
            err_msg=name,
        )
    edges = analysis.bin_edges.cpu().numpy()
    np.testing.assert_array_equal(
        analysis.histogram.cpu(), reference.histogram(expected.values, edges)
    )
    return analysis, expected


@st.composite
def loss_arrays(draw):
    size = draw(st.sampled_from([4, 8, 16, 32, 64, 256, 4096])) + draw(st.integers(-3, 3))
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    tied = draw(st.booleans())
    values = generator.integers(0, 5, size) if tied else generator.lognormal(0, 2, size)
    values = values * draw(st.sampled_from([1.0, 2.0**-100, 2.0**100]))
    for special in draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=3)):
        values[generator.integers(size)] = special
    mask = torch.from_numpy(generator.random(size) < 0.8) if draw(st.booleans()) else None
    return torch.from_numpy(values), mask


@pytest.mark.parametrize("dtype", DTYPES)
@given(case=loss_arrays(), alpha=st.sampled_from([0, 0.3, 0.5, 0.9]))
def test_matches_reference(device, dtype, case, alpha):
    losses, mask = case
    check_against_reference(
        losses.to(device, dtype), alpha, None if mask is None else mask.to(device)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [8193, 150_001])
def test_matches_reference_multithreaded(device, dtype, size):
    losses = torch.randn(size).exp().to(device, dtype)
    check_against_reference(losses)
    losses[::1001] = torch.nan
    check_against_reference(losses, mask=torch.rand(size).to(device) < 0.9)


# On the CPU these sizes take float32 sums, in three passes and in one.
LARGE_SIZES = pytest.mark.parametrize("size", [60_003, 1_000_031])
DISTRIBUTIONS = {
    "uniform": lambda size: torch.rand(size),
    "bimodal": lambda size: torch.rand(size) ** 4 + 5 * (torch.rand(size) < 0.2),
    "heavy tail": lambda size: (2 * torch.randn(size)).exp(),
    "zero mean": lambda size: torch.randn(size),
    "negative": lambda size: torch.randn(size) - 7,
    "large offset": lambda size: 1000 + torch.rand(size),
    "sorted": lambda size: torch.linspace(0, 1, size) ** 3,
    "tiny": lambda size: torch.rand(size) * 2.0**-100,
    "huge": lambda size: torch.rand(size) * 2.0**120,
}


@LARGE_SIZES
@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_large_filter_differs_from_reference_only_at_threshold(distribution, alpha, size):
    losses = DISTRIBUTIONS[distribution](size)
    expected = reference.analyze(losses, alpha)
    differing = losses.double().numpy()[fastbdr.filter(losses.numpy(), alpha) != expected.keep]
    assert len(differing) <= 2
    np.testing.assert_allclose(differing, expected.threshold, rtol=1e-5)


@LARGE_SIZES
@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize(
    "values",
    [[0.7], [0.1, 0.7], [0.1, 0.2, 0.3], [0, 0, 0, 0, 0.7, 0.9], [0] * 6 + [0.7, 0.8, 0.9]],
    ids=str,
)
def test_large_filter_decides_ties_like_analyze(values, alpha, size):
    losses = torch.tensor(values).repeat(size // len(values))
    assert torch.equal(fastbdr.filter(losses, alpha), fastbdr.analyze(losses, alpha).keep)


@LARGE_SIZES
@pytest.mark.parametrize("index", [12_345, -1])
@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 1e4, 1e12, -1e12])
def test_large_filter_handles_unsampled_outlier(outlier, index, size):
    losses = torch.rand(size)
    losses[index] = outlier
    assert torch.equal(fastbdr.filter(losses), fastbdr.analyze(losses).keep)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.float64, 1e-11)])
@pytest.mark.parametrize("scale", [1e-12, 1, 30])
def test_error_moments_match_reference(device, dtype, rtol, scale):
    analysis, expected = check_against_reference((torch.rand(9000, dtype=dtype) * scale).to(device))
    assert float(analysis.normalized_variance) == pytest.approx(
        expected.normalized_variance, rtol, 0
    )
    assert float(analysis.mean_error) == pytest.approx(-np.expm1(-expected.values).mean(), rtol, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [0, 1, 3, 7, 1000, 20_001])
@pytest.mark.parametrize("value", [0.1, 0.7, -3.3])
def test_equal_losses_are_kept(device, dtype, size, value):
    losses = torch.full((size,), value, dtype=dtype, device=device)
    assert fastbdr.filter(losses, 0).tolist() == [True] * size
    assert fastbdr.analyze(losses).threshold == torch.inf


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 3, 7, 1000])
@pytest.mark.parametrize("alpha", [0, 1])
def test_constant_tail_is_removed(device, dtype, size, alpha):
    losses = torch.tensor([0.01] * 50 + [0.7] * size, dtype=dtype, device=device)
    assert fastbdr.filter(losses, alpha).tolist() == [True] * 50 + [False] * size


def test_tail_excludes_mean_and_threshold_is_removed(device):
    analysis = fastbdr.analyze(torch.tensor([0.0, 0, 0, 3, 5, 7, 6], device=device), alpha=0)
    assert (analysis.mean, analysis.tail_mean, analysis.threshold) == (3, 6, 6)
    assert analysis.indices.tolist() == [0, 1, 2, 3, 4]


def test_threshold_above_max_keeps_all(device):
    assert fastbdr.filter(torch.tensor([0.0] * 50 + [1, 10, 10, 10], device=device), 1).all()


@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**600, 2.0**1020])
def test_mask_is_scale_invariant_in_float64(device, scale):
    losses = torch.rand(1024, dtype=torch.float64, device=device)
    assert torch.equal(fastbdr.filter(losses * scale), fastbdr.filter(losses))


def test_negative_losses(device):
    check_against_reference(torch.randn(1000).to(device) - 5)


@pytest.mark.parametrize("bins", [1, 2, 7, 64, 16_384])
@pytest.mark.parametrize("limits", [None, (-1.0, 3.3), (1000.0, 1000.001)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bin_includes_lower_edge(device, bins, limits, dtype):
    edges = fastbdr.analyze(torch.ones(1, device=device), bins=bins, range=limits).bin_edges.cpu()
    expected = np.linspace(*limits, bins + 1) if limits else np.geomspace(2**-20, 2**12, bins + 1)
    np.testing.assert_allclose(edges, expected, rtol=1e-12, atol=1e-15)

    edges = edges.to(dtype)
    out_of_range = torch.tensor([-5, 0, 1e-40, 1e5], dtype=dtype)
    losses = torch.cat(
        [edges, edges.nextafter(edges - 1), edges.nextafter(edges + 1), out_of_range]
    )
    check_against_reference(losses.to(device), bins=bins, range=limits)


@pytest.mark.parametrize("shape", [(37, 10), (9001, 26), (300, 700), (5, 5003), (6, 4, 21)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_analyze_logits_matches_analyze(device, shape, dtype):
    logits = torch.randn(shape).to(device, dtype).requires_grad_()
    target = torch.randint(-1, shape[1], shape[:1] + shape[2:]).to(device)
    analysis = fastbdr.analyze_logits(logits, target, 0.3, 32, ignore_index=-1)

    losses = torch.nn.functional.cross_entropy(
        logits.double(), target, ignore_index=-1, reduction="none"
    )
    torch.testing.assert_close(analysis.losses.double(), losses, rtol=1e-5, atol=1e-6)
    expected, _ = check_against_reference(analysis.losses, 0.3, target != -1, bins=32)
    for name in [
        *STATISTIC_NAMES,
        "normalized_variance",
        "keep",
        "indices",
        "histogram",
        "bin_edges",
    ]:
        torch.testing.assert_close(getattr(analysis, name), getattr(expected, name))


def test_analyze_logits_raises_index_error(device):
    logits, target = torch.randn(3, 4, device=device), torch.tensor([0, 4, 1], device=device)
    with pytest.raises(IndexError, match="target 4 is out of range for 4 classes"):
        _ = fastbdr.analyze_logits(logits, target).indices
