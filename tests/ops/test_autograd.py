"""Cross-entropy under each of torch's differentiation and tracing modes."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fastbdr
from fastbdr import _native
from fastbdr.ops.dispatch import cross_entropy_backward_operator, cross_entropy_operator


@pytest.fixture
def batch(device):
    logits = torch.randn(4, 5, 2, dtype=torch.float64).to(device).requires_grad_()
    return logits, torch.tensor([[0, 4], [2, -100], [1, 1], [3, 0]], device=device)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    ("loss", "keywords"),
    [(fastbdr.cross_entropy, {"label_smoothing": 0.2}), (fastbdr.nll_loss, {})],
)
def test_first_and_second_derivatives(batch, loss, keywords, reduction):
    logits, target = batch
    weight = torch.rand(5).to(logits).detach()

    def function(x):
        return loss(x, target, weight, reduction=reduction, **keywords)

    assert torch.autograd.gradcheck(
        function, logits, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(function, logits)
    kernel_gradient = torch.autograd.grad(function(logits).sum(), logits)
    reference_gradient = torch.autograd.grad(function(logits).sum(), logits, create_graph=True)
    torch.testing.assert_close(reference_gradient, kernel_gradient)


def test_soft_targets_and_deprecated_keywords_use_torch(batch):
    logits, target = batch
    soft = torch.rand_like(logits).softmax(1)
    assert fastbdr.cross_entropy(logits, soft) == F.cross_entropy(logits, soft)
    with pytest.warns(UserWarning, match="deprecated"):
        summed = fastbdr.cross_entropy(logits, target, size_average=False)
    assert summed == F.cross_entropy(logits, target, reduction="sum")


def test_per_sample_gradients_with_vmap(batch):
    def compute_per_sample_gradients(loss):
        return torch.vmap(torch.func.grad(lambda x, y: loss(x[None], y[None])))(*batch)

    torch.testing.assert_close(
        compute_per_sample_gradients(fastbdr.cross_entropy),
        compute_per_sample_gradients(F.cross_entropy),
    )


def test_modified_logits_raise_in_backward(batch):
    logits = batch[0].clone()
    loss = fastbdr.cross_entropy(logits, batch[1])
    logits += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("reduction", "outputs"), [("none", _native.RETURN_STATS), ("mean", _native.LOSS_ONLY)]
)
def test_operators_pass_opcheck(batch, reduction, outputs):
    logits, target = batch[0], batch[1].clamp(min=0)
    sample_weight = torch.rand(4).to(logits.device)
    arguments = (logits, target, None, sample_weight, -100, reduction, 0.1, outputs)
    assert set(torch.library.opcheck(cross_entropy_operator, arguments).values()) == {"SUCCESS"}
    loss, saved, _ = cross_entropy_operator(*arguments)
    channels_last = logits.detach().mT.contiguous().mT
    without_unit_stride = torch.stack([channels_last.mT] * 2, -1)[..., 0].mT
    for view in (logits.detach(), channels_last, without_unit_stride):
        arguments = (torch.ones_like(loss), view, target, None, saved)
        results = torch.library.opcheck(cross_entropy_backward_operator, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function, _: torch.compile(function, fullgraph=True),
        lambda function, example: make_fx(function)(*example),
        torch.jit._trace.trace,  # public up to torch 2.15
    ],
    ids=["compile", "make_fx", "jit"],
)
def test_traced_loss_on_new_input(batch, trace):
    logits, target = batch
    traced = trace(lambda x, y: fastbdr.cross_entropy(x, y), (torch.zeros_like(logits), target))
    loss, expected = traced(logits, target), F.cross_entropy(logits, target)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits)
    )
