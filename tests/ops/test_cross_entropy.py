import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastbdr
from fastbdr.ops.cross_entropy import compute_row_stats, record_cross_entropy
from fastbdr.ops.sample_table import SampleTable
from tests import reference

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 1e-5, torch.float64: 1e-11}


def check_against_torch(logits, target, weight=None, **keywords):
    """Compare the loss, and its gradient for a random grad_output, with torch's in float64."""
    actual_logits, expected_logits = (
        logits.detach().requires_grad_(),
        logits.detach().double().requires_grad_(),
    )
    loss = fastbdr.cross_entropy(actual_logits, target, weight, **keywords)
    expected = F.cross_entropy(
        expected_logits, target, None if weight is None else weight.double(), **keywords
    )
    grad_output = torch.randn_like(loss)
    loss.backward(grad_output)
    expected.backward(grad_output.double())

    assert loss.dtype == logits.dtype
    tolerance = TOLERANCE[logits.dtype]
    torch.testing.assert_close(
        loss, expected.to(loss.dtype), rtol=tolerance, atol=tolerance, equal_nan=True
    )
    max_grad_output = float(grad_output.abs().max()) if grad_output.numel() else 0
    torch.testing.assert_close(
        actual_logits.grad.double(),
        expected_logits.grad,
        rtol=tolerance,
        atol=max_grad_output * tolerance / 10 + 1e-7 * (logits.dtype == torch.float16),
        equal_nan=True,
    )
    with torch.no_grad():
        no_grad_loss = fastbdr.cross_entropy(actual_logits, target, weight, **keywords)
    torch.testing.assert_close(no_grad_loss, loss, rtol=0, atol=0, equal_nan=True)


def make_random_batch(shape, device, dtype=torch.float32):
    logits = (3 * torch.randn(shape)).to(device, dtype)
    return logits, torch.randint(shape[1], shape[:1] + shape[2:]).to(device)


@pytest.mark.parametrize("dtype", TOLERANCE)
@given(
    row_count=st.sampled_from([1, 2, 7, 15, 16, 17, 33, 50]),
    class_count=st.sampled_from(
        [1, 2, 3, 8, 10, 15, 16, 17, 26, 32, 33, 63, 64, 65, 127, 128, 129, 143, 144, 257]
    ),
    extra=st.sampled_from([(), (), (), (1,), (5,), (3, 7)]),
    reduction=st.sampled_from(["none", "mean", "sum"]),
    ignore_index=st.sampled_from([-100, 0]),
    smoothing=st.sampled_from([0, 0.1, 1]),
    weighted=st.booleans(),
)
def test_matches_torch(
    device, dtype, row_count, class_count, extra, reduction, ignore_index, smoothing, weighted
):
    logits, target = make_random_batch((row_count, class_count, *extra), device, dtype)
    target[1::3] = ignore_index
    weight = (torch.rand(class_count) + 0.1).to(device, dtype) if weighted else None
    keywords = {"label_smoothing": smoothing}
    check_against_torch(
        logits, target, weight, reduction=reduction, ignore_index=ignore_index, **keywords
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "shape", [(9001, 10), (1300, 26), (300, 1000), (5, 50_257), (3, 300, 333), (2, 5, 9001)]
)
def test_matches_torch_multithreaded(device, dtype, shape):
    logits, target = make_random_batch(shape, device, dtype)
    check_against_torch(logits, target, reduction="none")
    check_against_torch(logits, target, label_smoothing=0.1)


def test_more_rows_than_grid_size(device):
    check_against_torch(*make_random_batch((66_000, 33), device), reduction="none")


@pytest.mark.parametrize("class_count", [10, 100, 200, 5000])
@pytest.mark.parametrize("scale", [1e-30, 1, 100, 1e30])
def test_matches_reference_at_any_scale(device, class_count, scale):
    logits, target = make_random_batch((20, class_count), device)
    logits = (logits * scale).requires_grad_()
    losses = fastbdr.cross_entropy(logits, target, reduction="none")
    losses.sum().backward()
    expected = reference.cross_entropy(logits.detach().cpu(), target.cpu().numpy())
    np.testing.assert_allclose(losses.detach().cpu(), expected.loss, rtol=2e-6, atol=1e-6)
    np.testing.assert_allclose(logits.grad.cpu(), expected.gradient, rtol=2e-5, atol=3e-7)


@pytest.mark.parametrize("class_count", [10, 100, 200, 5000])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_nonfinite_logits_match_torch(device, class_count, smoothing):
    logits, _ = make_random_batch((7, class_count), device)
    logits[0, :-2] = -torch.inf  # masked classes
    logits[1, -1] = -torch.inf  # a masked label
    logits[2] = -torch.inf
    logits[3, 1] = torch.inf
    logits[4, 1] = torch.nan
    logits[5, -2] = torch.nan
    target = torch.full((7,), class_count - 1, device=device)
    check_against_torch(logits, target, reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("class_count", [6, 70, 130])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),  # as from a language model
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
        lambda x: x[:, :, 0],
        lambda x: x[:, :, 0].t().contiguous().t(),
        lambda x: x[:, :, 0].contiguous()[1:],  # starts off a 16-byte boundary
        lambda x: x[:1].expand(4, -1, -1),
        lambda x: x[:0],
        lambda x: x.mT.contiguous()[:, :-1].mT,  # shifted tokens
        lambda x: x.mT.contiguous()[:, :, :-1].mT,  # a padded vocabulary
        lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),  # sequence first
        lambda x: x.mT.flatten(0, 1)[:, 1:],
        lambda x: x.mT.flatten(0, 1)[::2],
        lambda x: x[:, :, 1:].unflatten(2, (3, 6))[:, :, 1:, 1:],  # cropped images
        lambda x: x[:, :, 1:].unflatten(2, (2, 3, 3))[:, :, :, 1:, 1:],
        lambda x: x[:, :1].expand_as(x),
        lambda x: x[0, :, 0].contiguous().expand(40, -1),
    ],
)
def test_strided_logits(device, class_count, view):
    logits = view(torch.randn(5, class_count, 19).to(device))
    target = torch.randint(logits.shape[1], logits.shape[:1] + logits.shape[2:]).to(device)
    check_against_torch(logits, target, reduction="none")


def test_unbatched_input(device):
    check_against_torch(torch.randn(5).to(device), torch.tensor(3).to(device))


@pytest.mark.parametrize("class_count", [10, 100, 200])
def test_ignored_nan_row_has_zero_gradient(device, class_count):
    logits = torch.full((3, class_count), torch.nan, device=device, requires_grad=True)
    loss = fastbdr.cross_entropy(logits, torch.full((3,), -100, device=device))
    loss.backward()
    assert loss.isnan()  # 0 / 0, as in torch
    assert not logits.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_conversion_is_exact(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    values = values[values.isfinite() & ((values == 0) | (values.float().abs() > 1e-30))]
    target = torch.ones(len(values), dtype=torch.long, device=device)
    stats = compute_row_stats(torch.stack([values, torch.zeros_like(values)], 1), target)
    assert torch.equal(stats.margin, values.float())

    # The softmax is exactly (1, 0), so the gradient is exactly (grad_output, −grad_output).
    logits = torch.tensor([0, -200], dtype=dtype, device=device).repeat(len(values), 1)
    fastbdr.cross_entropy(logits.requires_grad_(), target, reduction="none").backward(values)
    assert torch.equal(logits.grad, torch.stack([values, -values], 1))


@pytest.mark.parametrize("target_dtype", [torch.uint8, torch.int32, torch.int64])
def test_nll_loss_converts_target_and_weight(device, target_dtype):
    log_probs, target = make_random_batch((9, 10, 3), device)
    weight = torch.rand(10).to(device)
    actual = fastbdr.nll_loss(log_probs, target.to(target_dtype), weight.double(), ignore_index=2)
    torch.testing.assert_close(actual, F.nll_loss(log_probs, target, weight, ignore_index=2))


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_autocast_returns_float32(device, name):
    logits, target = make_random_batch((9, 10), device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        loss = getattr(fastbdr, name)(logits, target)
    torch.testing.assert_close(loss, getattr(F, name)(logits.float(), target))


@pytest.mark.parametrize("bad", [10, -1, 2**32 + 1])
def test_target_out_of_range(device, raises_immediately, bad):
    loss = fastbdr.cross_entropy
    logits, target = make_random_batch((40, 10), device)
    target[33] = bad
    if raises_immediately:
        with pytest.raises(IndexError, match=f"target {bad} is out of range for 10 classes"):
            loss(logits, target)
    else:
        losses = loss(logits.requires_grad_(), target, reduction="none")
        losses.sum().backward()
        assert losses.isnan().nonzero().tolist() == [[33]]
        assert logits.grad.isnan().any(1).nonzero().tolist() == [[33]]
        assert loss(logits, target).isnan()


def record_with_table(input, target, weight=None, reduction="mean", label_smoothing=0.0):
    table_arguments = (*SampleTable.allocate(3), torch.arange(3), 0)
    return record_cross_entropy(
        input, target, weight, -100, reduction, label_smoothing, table_arguments
    )


@pytest.mark.parametrize("loss", [fastbdr.cross_entropy, record_with_table])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": torch.zeros(2).long()}, r"shape \(3, 4\) and target .* \(2,\)"),
        ({"target": torch.zeros(3, 1).long()}, r"target has shape \(3, 1\)"),
        ({"target": torch.zeros(3).bool()}, "target must hold integer class indices"),
        ({"input": torch.zeros(3, 4, 2), "target": torch.zeros(3, 5).long()}, r"\(3, 4, 2\)"),
        ({"input": torch.zeros(3, 0)}, "at least one class"),
        ({"weight": torch.ones(5)}, r"weight has shape \(5,\), but there are 4"),
        ({"reduction": "max"}, "reduction .* 'max'"),
        ({"label_smoothing": 1.5}, "label_smoothing .* 1.5"),
    ],
)
def test_invalid_argument_raises_same_type_as_torch(loss, arguments, message):
    arguments = {"input": torch.zeros(3, 4), "target": torch.zeros(3).long()} | arguments
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        F.cross_entropy(**arguments)
    with pytest.raises(expected.type, match=message):
        loss(**arguments)


@pytest.mark.parametrize("loss", [fastbdr.cross_entropy, fastbdr.nll_loss])
def test_non_tensor_argument_raises_type_error(loss):
    with pytest.raises(TypeError, match="target"):
        loss(torch.zeros(3, 4), [0, 1, 2])
    with pytest.raises(TypeError, match="weight"):
        loss(torch.zeros(1, 2), torch.tensor([0]), [1.0, 2.0])


def test_negative_label_smoothing_raises_value_error():
    with pytest.raises(ValueError, match=r"label_smoothing must be from 0 to 1, got -0\.1"):
        fastbdr.cross_entropy(torch.zeros(1, 2), torch.tensor([0]), label_smoothing=-0.1)


def test_unbatched_input_accepts_target_of_length_one():
    logits, target = torch.randn(5), torch.tensor([3])
    assert fastbdr.cross_entropy(logits, target) == F.cross_entropy(logits, target)


@pytest.mark.parametrize(("dtype", "label"), [(torch.uint8, 156), (torch.int8, 56)])
def test_ignore_index_does_not_wrap_to_target_dtype(device, dtype, label):
    logits = torch.randn(2, 200, 3).to(device)
    target = torch.full((2, 3), label, dtype=dtype, device=device)
    options = {"ignore_index": label - 256}
    expected = F.cross_entropy(logits, target.long())
    torch.testing.assert_close(fastbdr.cross_entropy(logits, target, **options), expected)
    torch.testing.assert_close(fastbdr.nll_loss(logits.log_softmax(1), target, **options), expected)
    torch.testing.assert_close(
        fastbdr.analyze_logits(logits, target, **options).mean.float(), expected
    )
    assert (compute_row_stats(logits, target, **options).given_label == label).all()


def test_flush_to_zero_mode_is_restored():
    fastbdr.cross_entropy(torch.randn(4, 3, requires_grad=True), torch.arange(4) % 3).backward()
    assert torch.tensor(torch.finfo().tiny) / 4 > 0
