import pytest
import torch
import torch.nn.functional as F

import fastbdr


def make_batch(device="cpu"):
    hidden = torch.randn(3, 5, 8, device=device, requires_grad=True)
    weight = torch.randn(11, 8, device=device, requires_grad=True)
    target = torch.randint(11, (3, 5), device=device)
    target[0, 3:] = -100
    return hidden, weight, target, torch.tensor([4, 0, 2])


@pytest.mark.parametrize("is_packed", [False, True])
def test_linear_loss_omits_and_records_excluded_sample(device, is_packed):
    hidden, weight, target, index = make_batch(device)
    bdr = fastbdr.BDR(5, policy=fastbdr.Classic())
    bdr.exclude(0)
    if is_packed:
        segment_ids = torch.arange(3, device=device).repeat_interleave(5)
        arguments = hidden.flatten(0, 1), weight, target.flatten(), index
        loss = bdr.linear_cross_entropy(*arguments, segment_ids=segment_ids)
    else:
        loss = bdr.linear_cross_entropy(hidden, weight, target, index)
    losses = F.cross_entropy((hidden @ weight.T).mT, target, reduction="none")
    expected = losses[[0, 2]].sum() / 13
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(value, (hidden, weight)) for value in (loss, expected)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(bdr.scores[index], (losses.sum(1) / (target >= 0).sum(1)).cpu())


def test_linear_loss_records_one_row_per_sample_like_cross_entropy():
    hidden, weight, target, index = make_batch()
    fused, unfused = fastbdr.BDR(5), fastbdr.BDR(5)
    fused.linear_cross_entropy(hidden[:, 0], weight, target[:, 0], index)
    unfused.cross_entropy(hidden[:, 0] @ weight.T, target[:, 0], index)
    torch.testing.assert_close(fused.scores, unfused.scores)
    assert [s.predicted for s in fused.suspects()] == [s.predicted for s in unfused.suspects()]


def test_linear_loss_rejects_unassigned_positions():
    hidden, weight, target, index = make_batch()
    arguments = hidden.flatten(0, 1), weight, target.flatten(), index
    with pytest.raises(ValueError, match="pass segment_ids"):
        fastbdr.BDR(5).linear_cross_entropy(*arguments)
    with pytest.raises(TypeError, match="segment_ids must be a tensor, got list"):
        fastbdr.BDR(5).linear_cross_entropy(*arguments, segment_ids=[0] * 15)
    with pytest.raises(IndexError, match=r"from 0 to 2 .* got 5"):
        fastbdr.BDR(5).linear_cross_entropy(*arguments, segment_ids=torch.arange(15))


@pytest.mark.parametrize("is_packed", [False, True])
def test_linear_loss_compiles_without_graph_breaks(is_packed):
    hidden, weight, target, index = make_batch()
    segment_ids = torch.arange(3)[:, None].expand(3, 5) if is_packed else None
    results = []
    for is_compiled in False, True:
        bdr = fastbdr.BDR(5)
        bdr.exclude(0)
        options = {"backend": "aot_eager", "fullgraph": True, "disable": not is_compiled}
        compute_loss = torch.compile(bdr.linear_cross_entropy, **options)
        loss = compute_loss(hidden, weight, target, index, segment_ids=segment_ids)
        results.append((loss, torch.autograd.grad(loss, (hidden, weight)), bdr.scores[index]))
    torch.testing.assert_close(*results)


def test_validation_fills_metrics_and_records_nothing():
    hidden, weight, target, index = make_batch()
    bdr, metrics = fastbdr.BDR(5), {}
    with torch.no_grad():
        bdr.linear_cross_entropy(hidden, weight, target, index, metrics=metrics)
    assert torch.equal(metrics["is_correct"], (hidden @ weight.T).argmax(2) == target)
    assert bdr.get_token_issues() == []
