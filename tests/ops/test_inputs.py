"""The input types that the threshold rule accepts, and its argument checks."""

import numpy as np
import pytest
import torch

import fastbdr
from tests import reference

VALUES = np.random.default_rng(0).lognormal(size=(12, 10))


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)


@pytest.mark.parametrize(
    "losses",
    [
        VALUES,
        VALUES.T,
        VALUES[::-2, 1::3],
        VALUES.astype(np.float16),
        VALUES.astype(">f4"),
        VALUES.astype(np.longdouble),
        VALUES.astype(np.int32),
        VALUES.tolist(),
        np.broadcast_to(VALUES[0], (3, 10)),
        make_read_only(VALUES),
        make_unaligned(VALUES),
        np.rec.fromarrays([VALUES, VALUES > 1])["f0"],  # strides of 9 bytes
        np.empty((0, 3)),
        [],
    ],
)
def test_array_like_input_returns_ndarray(losses):
    before = np.array(losses)
    keep, analysis = fastbdr.filter(losses), fastbdr.analyze(losses)
    assert type(keep) is type(analysis.keep) is type(analysis.indices) is np.ndarray
    np.testing.assert_array_equal(keep, reference.analyze(losses).keep, strict=True)
    np.testing.assert_array_equal(analysis.indices, np.flatnonzero(keep))
    np.testing.assert_array_equal(losses, before)


@pytest.mark.parametrize(
    "view",
    [
        torch.t,
        torch.Tensor.long,
        torch.Tensor.requires_grad_,
        torch.nn.Parameter,
        lambda x: x[1:, ::2],
        lambda x: x[0].expand(4, 10),
        lambda x: x[:0],
    ],
)
def test_tensor_input_returns_tensor(device, view):
    losses = view(torch.tensor(VALUES, device=device))
    keep = fastbdr.filter(losses)
    np.testing.assert_array_equal(
        keep.cpu().numpy(), reference.analyze(losses.detach().cpu()).keep, strict=True
    )


def test_filter_accepts_integer_mask(device):
    losses = torch.tensor([1, 1, 1, 9, torch.nan, 99], device=device)
    mask = torch.tensor([1, 1, 1, 1, 0, 0], device=device)
    assert fastbdr.filter(losses, mask=mask).tolist() == [True, True, True, False, True, True]


def test_analyze_logits_accepts_ndarrays():
    target = np.arange(12, dtype=np.int32) % 10
    analysis = fastbdr.analyze_logits(VALUES, target)
    assert type(analysis.losses) is np.ndarray
    np.testing.assert_allclose(analysis.losses, reference.cross_entropy(VALUES, target).loss, 1e-12)
    assert f"kept={len(analysis.indices)} of 12" in repr(analysis)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"losses": torch.tensor(1.0)}, ValueError, 'reduction="none"'),
        ({"losses": 1.0}, ValueError, 'reduction="none"'),
        ({"losses": ["a"]}, TypeError, "losses must hold real numbers"),
        ({"losses": None}, TypeError, "losses must hold real numbers"),
        ({"losses": torch.ones(3, dtype=torch.complex64)}, TypeError, "complex64"),
        ({"alpha": 1.5}, ValueError, "alpha .* 1.5"),
        ({"alpha": -0.1}, ValueError, "alpha .* -0.1"),
        ({"alpha": np.nan}, ValueError, "alpha .* nan"),
        ({"alpha": "much"}, ValueError, "alpha .* 'much'"),
        ({"mask": [True]}, ValueError, r"mask has shape \(1,\), but losses has shape \(2,\)"),
        ({"bins": 0}, ValueError, "bins .* 0"),
        ({"bins": 2.5}, ValueError, "bins .* 2.5"),
        ({"bins": 10**30}, ValueError, "bins .* 16384"),
        ({"range": (1, 1)}, ValueError, r"range .* \(1, 1\)"),
        ({"range": (0, np.inf)}, ValueError, "range .* inf"),
        ({"range": 3}, ValueError, "range .* 3"),
    ],
)
def test_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        fastbdr.analyze(**{"losses": [1.0, 2.0]} | arguments)


def test_tensor_without_storage_raises():
    freed = torch.ones(100)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        fastbdr.filter(freed)
    with pytest.raises(TypeError, match="FakeTensor"):
        fastbdr.filter(torch._subclasses.FakeTensorMode().from_tensor(torch.ones(9))[2:])
