import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import fastbdr
from benchmarks.tokens.linear import measure_peak_bytes
from fastbdr.ops.cross_entropy import compute_row_stats
from fastbdr.ops.linear_cross_entropy import compute_linear_cross_entropy
from fastbdr.ops.linear_operator import linear_cross_entropy_operator

SMALL_CHUNKS = SimpleNamespace(batch_chunk_size=7)


def make_problem(device="cpu", dtype=torch.float64, row_count=40, class_count=37, feature_count=8):
    """Return (input, linear_weight, linear_bias) and a target with every third row ignored."""
    operands = (
        torch.randn(row_count, feature_count),
        2 * torch.randn(class_count, feature_count) / feature_count**0.5,
        torch.randn(class_count),
    )
    target = torch.randint(class_count, (row_count,), device=device)
    target[::3] = -100
    return [operand.to(device, dtype).requires_grad_() for operand in operands], target


def compute_expected(operands, target, **options):
    return F.cross_entropy(F.linear(*operands), target, **options)


def compute_actual(operands, target, options=SMALL_CHUNKS, **keywords):
    return fastbdr.linear_cross_entropy(
        *operands[:2], target, linear_bias=operands[2], options=options, **keywords
    )


def differentiate(loss, operands):
    grad_output = torch.linspace(0.5, 2, loss.numel()).view(loss.shape).to(loss)
    return loss, *torch.autograd.grad(loss, operands, grad_output)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer torch")
def test_signature_matches_torch():
    actual, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (fastbdr.linear_cross_entropy, F.linear_cross_entropy)
    )
    assert actual == expected


@pytest.mark.parametrize("class_count", [1, 3, 8, 37, 300])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("has_options", [False, True])
def test_matches_torch(device, class_count, reduction, has_options):
    operands, target = make_problem(device, row_count=100, class_count=class_count)
    options = {"reduction": reduction}
    if has_options:
        options |= {"weight": torch.rand(class_count).to(operands[0]), "label_smoothing": 0.1}
    expected = differentiate(compute_expected(operands, target, **options), operands)
    for chunking in SMALL_CHUNKS, None:
        loss = compute_actual(operands, target, chunking, **options)
        torch.testing.assert_close(differentiate(loss, operands), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_error_is_comparable_to_torch(device, dtype):
    operands, target = make_problem(device, dtype, 512, 500, 32)
    exact = [operand.detach().double().requires_grad_() for operand in operands]
    expected = differentiate(compute_expected(exact, target), exact)
    baseline = differentiate(compute_expected(operands, target), operands)
    loss = compute_actual(operands, target, SimpleNamespace(batch_chunk_size=48))
    for actual, reference, value in zip(
        differentiate(loss, operands), baseline, expected, strict=True
    ):
        assert actual.dtype == dtype
        rounding_error = torch.finfo(dtype).eps / 2 * value.norm()
        assert (actual - value).norm() <= max(1.25 * (reference - value).norm(), rounding_error)


@pytest.mark.parametrize("distribution", ["uniform", "few_classes", "zipf", "calibrated"])
def test_bfloat16_weight_gradient_is_as_accurate_as_torch(device, distribution):
    class_count = 40 if distribution == "few_classes" else 1500
    input, weight = torch.randn(1024, 16), torch.randn(class_count, 16) / 4
    target = torch.randint(class_count, (1024,))
    if distribution == "zipf":
        target = (class_count ** torch.rand(1024)).long() - 1
    elif distribution == "calibrated":  # The targets' terms cancel against the others.
        input[:, 0], weight[:, 0] = 8, -torch.arange(1, class_count + 1).log() / 6
        target = (input @ weight.T).softmax(1).multinomial(1)[:, 0]
    target = target.to(device)
    operands = [x.to(device, torch.bfloat16).requires_grad_() for x in (input, weight)]
    exact = [operand.detach().double().requires_grad_() for operand in operands]
    (expected,) = torch.autograd.grad(compute_expected(exact, target), exact[1])
    (baseline,) = torch.autograd.grad(compute_expected(operands, target), operands[1])
    loss = compute_actual([*operands, None], target, SimpleNamespace(batch_chunk_size=96))
    (actual,) = torch.autograd.grad(loss, operands[1])
    assert (actual - expected).norm() <= 1.1 * (baseline - expected).norm()


@pytest.mark.parametrize("mode", ["plain", "smoothing", "bias", "class_weights", "no_grad"])
def test_metrics_match_logits(device, mode):
    (input, weight, bias), target = make_problem(device, class_count=5)
    input.data[1:10] = 0  # ties
    options = {
        "linear_bias": bias if mode == "bias" else None,
        "weight": bias.detach().abs() if mode == "class_weights" else None,
        "label_smoothing": 0.1 * (mode == "smoothing"),
        "row_weight": torch.arange(40, device=device) % 4,
        "options": SMALL_CHUNKS,
    }
    with torch.set_grad_enabled(mode != "no_grad"):
        compute_linear_cross_entropy(input, weight, target, metrics=(metrics := {}), **options)
    logits = F.linear(input, weight, options["linear_bias"])
    entropy = torch.distributions.Categorical(logits=logits).entropy().float() * (target >= 0)
    expected = {"entropy": entropy, "is_correct": logits.argmax(1) == target}
    torch.testing.assert_close(metrics, expected)


def test_small_batch_with_nothing_to_skip_matches_chunks(device):
    operands, target = make_problem(device)
    results = []
    for options in None, SMALL_CHUNKS:
        loss, stats = compute_linear_cross_entropy(
            *operands[:2], target % 37, options=options, metrics=(metrics := {})
        )
        results.append((differentiate(loss, operands[:2]), stats, metrics))
    torch.testing.assert_close(*results)


def test_float16_gradient_uses_loss_scale(device):
    operands, target = make_problem(device, torch.float16)
    weight = torch.full((37,), 1e-8, device=device)
    loss, _ = compute_linear_cross_entropy(*operands[:2], target, weight=weight, reduction="sum")
    (actual,) = torch.autograd.grad(loss * 1e8, operands[0])
    logits = F.linear(operands[0].float(), operands[1].float())
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, target, reduction="sum"), operands[0])
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


def test_autocast_matches_torch(device):
    operands, target = make_problem(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        losses = compute_actual(operands, target), compute_expected(operands, target)
    actual, expected = (differentiate(loss, operands) for loss in losses)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-2)


@pytest.mark.parametrize("row_count", [0, 5])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_batch_without_targets_matches_torch(device, row_count, reduction):
    operands, target = make_problem(device, row_count=row_count)
    target.fill_(-100)
    actual, expected = (
        differentiate(compute(operands, target, reduction=reduction), operands)
        for compute in (compute_actual, compute_expected)
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_other_shapes_match_torch():
    (input, weight, _), target = make_problem(class_count=36)
    logits, probabilities = input @ weight.T, torch.rand(40, 36).double().softmax(1)
    labels = torch.randint(12, (40, 3))
    for arguments, expected_arguments in [
        ((input[1], weight, target[1]), (logits[1], target[1])),
        ((input.view(4, 10, 8), weight, target.view(4, 10).int()), (logits, target)),
        ((input, weight, probabilities), (logits, probabilities)),
        ((input.view(4, 10, 8), weight, probabilities.view(4, 10, 36)), (logits, probabilities)),
        ((input, weight.view(12, 3, 8), labels), (logits.view(40, 12, 3), labels)),
    ]:
        expected = F.cross_entropy(*expected_arguments)
        torch.testing.assert_close(fastbdr.linear_cross_entropy(*arguments), expected)


def test_row_weights_and_stats(device):
    operands, target = make_problem(device)
    row_weight = torch.rand(40, device=device).double() * (torch.arange(40, device=device) % 4 > 0)
    losses = compute_expected(operands, target, reduction="none")
    expected = differentiate((losses * row_weight).sum() / (target >= 0).sum(), operands)
    loss, stats = compute_linear_cross_entropy(
        *operands[:2], target, linear_bias=operands[2], row_weight=row_weight, options=SMALL_CHUNKS
    )
    torch.testing.assert_close(differentiate(loss, operands), expected)
    expected_stats = compute_row_stats(F.linear(*operands), target)
    torch.testing.assert_close(stats, expected_stats, equal_nan=True)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_skipped_rows_take_no_products(is_frozen):
    (input, weight, _), target = make_problem(row_count=30)
    weight.requires_grad_(not is_frozen)
    row_weight = torch.arange(30) % 3 == 1  # 10 rows each are ignored, trained and of weight 0
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        compute_linear_cross_entropy(input, weight, target, row_weight=row_weight)[0].backward()
    operand_indices = {"aten::mm": 0, "aten::addmm_": 1}
    multiply_count = 0
    for event in profiler.events():
        if event.name in operand_indices:
            (m, k), (_, n) = event.input_shapes[operand_indices[event.name] :][:2]
            multiply_count += m * k * n
    assert multiply_count == (10 + 10 * (2 if is_frozen else 3)) * weight.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_metrics", [False, True])
def test_peak_memory_is_an_eighth_of_the_logits(device, dtype, has_metrics):
    (input, weight, _), target = make_problem(device, dtype, 2048, 8192, 16)
    target[1::2] %= 50
    options = {"metrics": {} if has_metrics else None, "row_weight": target % 5}

    def run_step():
        compute_linear_cross_entropy(input, weight, target, **options)[0].mul(2).backward()

    torch.mm(input.detach(), weight.detach().T)  # cuBLAS allocates its workspace on first use.
    extra_bytes = measure_peak_bytes(run_step, device) - input.nbytes - weight.nbytes
    assert 0 < extra_bytes <= 2048 * 8192 * dtype.itemsize / 8


def test_repeated_backward_and_checkpointing(device):
    operands, target = make_problem(device)
    expected = torch.autograd.grad(3 * compute_expected(operands, target), operands)
    loss = 3 * compute_actual(operands, target)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, operands, retain_graph=True), expected)
    loss = 3 * checkpoint(compute_actual, operands, target, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(loss, operands), expected)


def test_higher_derivatives_with_tied_weights():
    (input, weight, _), target = make_problem(row_count=5, class_count=5, feature_count=3)

    def compute_loss(weight):
        return fastbdr.linear_cross_entropy(input.detach() * weight, weight, target)

    assert torch.autograd.gradcheck(compute_loss, weight, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(compute_loss, weight)
    (expected,) = torch.autograd.grad(compute_loss(weight), weight)
    (actual,) = torch.autograd.grad(compute_loss(weight), weight, create_graph=True)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.func.grad(compute_loss)(weight), expected)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_opcheck(device, reduction):
    operands, target = make_problem(device, torch.float32)
    settings = -100, reduction, 0.1, 16, True, True, [reduction != "none"] * 3
    arguments = *operands, target, None, torch.rand(40, device=device), *settings
    torch.library.opcheck(linear_cross_entropy_operator, arguments)


def test_compiles_without_graph_breaks(device):
    compiled = torch.compile(compute_actual, fullgraph=True, dynamic=True)
    for row_count in 40, 23:
        operands, target = make_problem(device, torch.float32, row_count)
        expected = differentiate(compute_expected(operands, target), operands)
        actual = differentiate(compiled(operands, target, None), operands)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"input": torch.zeros(4, 2)}, r"got \(4, 2\) and \(5, 3\)"),
        ({"input": torch.zeros(4, 3).double()}, "one floating dtype"),
        ({"target": torch.zeros(3).long()}, r"class indices of shape \(4,\)"),
        ({"linear_bias": torch.zeros(4)}, r"linear_bias must have shape \(5,\)"),
        ({"weight": torch.zeros(4)}, r"weight must have shape \(5,\)"),
        ({"reduction": "max"}, "reduction"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"target": torch.zeros(4, 5), "ignore_index": 0}, "ignore_index"),
    ],
)
def test_invalid_argument_raises_error_type_of_torch(override, message):
    arguments = {"input": torch.zeros(4, 3), "linear_weight": torch.zeros(5, 3)}
    is_value_error = list(override) in (["target"], ["reduction"])
    with pytest.raises(ValueError if is_value_error else RuntimeError, match=message):
        fastbdr.linear_cross_entropy(**arguments | {"target": torch.arange(4)} | override)
