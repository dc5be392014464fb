import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastbdr.ops import reference
from fastbdr.ops.binary_cross_entropy import (
    binary_cross_entropy_operator,
    binary_cross_entropy_with_stats,
    compute_binary_row_stats,
    record_binary_cross_entropy,
)
from fastbdr.ops.cross_entropy import compute_row_stats
from fastbdr.ops.sample_table import TRAINED, SampleTable

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 1e-5, torch.float64: 1e-11}


def make_batch(shape, device, dtype=torch.float32):
    logits = (4 * torch.randn(shape)).to(device, dtype).requires_grad_()
    return logits, torch.randint(2, shape).to(device, dtype)


def check_against_torch(logits, target, reduction, weight=None, pos_weight=None):
    """Compare the loss, the gradient and the statistics with torch's results in float64."""
    sample_weight = torch.randint(3, logits.shape[:1]).to(logits.device) / 2
    options = {"weight": weight, "pos_weight": pos_weight, "sample_weight": sample_weight}
    loss, stats = binary_cross_entropy_with_stats(logits, target, reduction=reduction, **options)

    doubles = logits.detach().double().requires_grad_()
    factor = sample_weight.double().view(-1, *(1,) * (logits.ndim - 1))
    expected = F.binary_cross_entropy_with_logits(
        doubles,
        target.double(),
        factor if weight is None else factor * weight,
        reduction=reduction,
        pos_weight=None if pos_weight is None else pos_weight.double(),
    )
    grad_output = torch.rand_like(loss) * (logits.numel() if reduction == "mean" else 1)
    (gradient,) = torch.autograd.grad(loss, logits, grad_output)
    (expected_gradient,) = torch.autograd.grad(expected, doubles, grad_output.double())

    tolerance = {"rtol": TOLERANCE[logits.dtype], "atol": TOLERANCE[logits.dtype]}
    assert gradient.dtype == logits.dtype
    torch.testing.assert_close(loss.double(), expected, **tolerance)
    torch.testing.assert_close(gradient.double(), expected_gradient, **tolerance)
    torch.testing.assert_close(stats, reference.compute_binary_row_stats(logits, target))


@pytest.mark.parametrize("dtype", TOLERANCE)
@given(
    batch_size=st.sampled_from([1, 2, 15, 16, 17, 50]),
    label_shape=st.sampled_from([(), (1,), (2,), (3,), (7,), (8,), (16,), (17,), (70,), (3, 5)]),
    reduction=st.sampled_from(["none", "mean", "sum"]),
    weight_ndim=st.sampled_from([None, 0, 1, 3]),
    has_pos_weight=st.booleans(),
    is_soft=st.booleans(),
)
def test_matches_torch(
    device, dtype, batch_size, label_shape, reduction, weight_ndim, has_pos_weight, is_soft
):
    logits, target = make_batch((batch_size, *label_shape), device, dtype)
    weight_shape = logits.shape[-weight_ndim:] if weight_ndim else ()
    weight = None if weight_ndim is None else torch.rand(weight_shape).to(device)
    pos_weight = 3 * torch.rand(label_shape).to(device) if has_pos_weight else None
    target = torch.rand_like(target) if is_soft else target
    check_against_torch(logits, target, reduction, weight, pos_weight)


@pytest.mark.parametrize("shape", [(20_001,), (3001, 5), (301, 100), (3, 9001)])
def test_matches_torch_multithreaded(device, shape):
    check_against_torch(*make_batch(shape, device), "mean")


@pytest.mark.parametrize("label_count", [3, 40])
@pytest.mark.parametrize(
    "view", [torch.t, lambda x: x[::2, 1:], lambda x: x[:, 1], lambda x: x[:1].expand(20, -1)]
)
def test_strided_operands(device, view, label_count):
    logits, target = make_batch((37, label_count), device)
    check_against_torch(view(logits), view(target.bool()), "none", weight=view(target + 1))


def test_extreme_logits_keep_relative_precision(device):
    logits = torch.tensor([-1e30, -80, -20, -1e-30, 0, 20, 80, 1e30], device=device)
    loss, _ = binary_cross_entropy_with_stats(
        logits.requires_grad_(), torch.zeros_like(logits), reduction="none"
    )
    (gradient,) = torch.autograd.grad(loss.sum(), logits)
    torch.testing.assert_close(loss, F.softplus(logits), rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient, logits.sigmoid(), rtol=1e-5, atol=0)


def test_single_label_stats_equal_two_class_stats(device):
    logits, target = make_batch((50,), device)
    expected = compute_row_stats(F.pad(logits[:, None], (1, 0)), target.long())
    torch.testing.assert_close(compute_binary_row_stats(logits, target), expected)
    torch.testing.assert_close(compute_binary_row_stats(logits, 0.3 + 0.4 * target), expected)


@pytest.mark.parametrize("padding", [0, 30, 5000])
def test_multi_label_stats_describe_first_label_with_largest_margin(device, padding):
    logits = F.pad(torch.tensor([[1.0, -3, 3], [-1, -2, 5]]), (0, padding), value=-99).to(device)
    target = F.pad(torch.tensor([[0.0, 1, 0], [0, 0, 1]]), (0, padding)).to(device)
    stats = compute_binary_row_stats(logits, target)
    losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    torch.testing.assert_close(stats.loss, losses.mean(1))
    assert [field.tolist() for field in stats[1:]] == [[3, -1], [3, 1], [3, 0], [2, 1]]
    assert stats.get_predicted_label().tolist() == [2, 0]


def test_mask_omits_labels_from_stats(device):
    logits = torch.tensor([[9.0, 1], [9, 1]], device=device)
    mask = torch.tensor([[False, True], [False, False]], device=device)
    stats = compute_binary_row_stats(logits, torch.zeros_like(logits), mask)
    torch.testing.assert_close(stats.loss[0], F.softplus(logits[0, 1]))
    assert stats.loss[1].isnan()
    assert stats.given_label.tolist() == [2, -1]


@pytest.mark.parametrize("shape", [(4,), (4, 3), (4, 40), (4, 3, 2)])
def test_record_applies_table_weights_and_stores_stats(device, shape):
    logits, target = make_batch(shape, device)
    with torch.no_grad():
        logits[1] = torch.nan
    table, index = SampleTable.allocate(9).to(device), torch.tensor([8, 2, 0, 5], device=device)
    table.weight[2] = 0
    loss = record_binary_cross_entropy(logits, target, None, None, "mean", (*table, index, TRAINED))

    kept = [0, 2, 3]
    expected = F.binary_cross_entropy_with_logits(logits[kept], target[kept]) * 3 / 4
    torch.testing.assert_close(loss, expected)
    expected_gradient = torch.autograd.grad(expected, logits)
    for create_graph in (False, True):
        gradient = torch.autograd.grad(loss, logits, retain_graph=True, create_graph=create_graph)
        torch.testing.assert_close(gradient, expected_gradient)
    expected_stats = reference.compute_binary_row_stats(logits[kept], target[kept])
    torch.testing.assert_close([field[index[kept]] for field in table.stats], list(expected_stats))
    assert table.stats.margin[2].isnan()
    assert 0 <= table.stats.given_label[2] < 2 * logits[0].numel()
    assert table.flags.nonzero()[:, 0].tolist() == [0, 2, 5, 8]
    assert (table.batch_count, table.trained_row_count) == (1, 4)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_first_and_second_derivatives(device, reduction):
    logits, target = make_batch((3, 2), device, torch.float64)
    weight, pos_weight = torch.rand(2, 2).to(logits).detach()
    options = {"weight": weight, "pos_weight": pos_weight, "sample_weight": target[:, 0] + 1}

    def compute_loss(x, y=target):
        return binary_cross_entropy_with_stats(x, y, reduction=reduction, **options)[0]

    assert torch.autograd.gradcheck(compute_loss, logits, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(compute_loss, logits)
    assert torch.autograd.gradcheck(compute_loss, (logits, target.clone().requires_grad_()))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_operator_passes_opcheck(device, reduction):
    logits, target = make_batch((3, 2), device)
    arguments = logits, target, target + 1, target[0] + 1, target[:, 0] + 1, reduction
    results = torch.library.opcheck(binary_cross_entropy_operator, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_compiled_record_matches_eager(device):
    logits, target = make_batch((5, 3), device, torch.bfloat16)
    index = torch.arange(5, device=device)

    def run(record):
        table = SampleTable.allocate(5).to(device)
        table.weight[1] = 0
        loss = record(logits, target, None, None, "mean", (*table, index, TRAINED))
        return loss, *torch.autograd.grad(loss, logits), *table

    compiled = torch.compile(record_binary_cross_entropy, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled), run(record_binary_cross_entropy))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": torch.zeros(3, 1)}, ValueError, r"one shape.*\(3,\) and \(3, 1\)"),
        ({"target": [0, 1, 0]}, TypeError, "must be tensors"),
        ({"weight": torch.ones(2)}, RuntimeError, r"weight must broadcast .* got shape \(2,\)"),
        ({"pos_weight": torch.ones(3, 3)}, RuntimeError, "pos_weight must broadcast"),
        ({"sample_weight": torch.ones(2)}, ValueError, "the batch has 3 samples"),
        ({"reduction": "max"}, ValueError, "reduction .* 'max'"),
    ],
)
def test_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        binary_cross_entropy_with_stats(torch.zeros(3), **{"target": torch.zeros(3)} | arguments)
