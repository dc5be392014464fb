"""RowStats, and the sample table that the kernels write them to."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastbdr.ops import reference as torch_reference
from fastbdr.ops.cross_entropy import (
    compute_row_stats,
    cross_entropy_with_stats,
    record_cross_entropy,
)
from fastbdr.ops.row_stats import RowStats
from fastbdr.ops.sample_table import (
    TRAINED,
    SampleTable,
    mask_invalid_targets_operator,
    update_sample_table_operator,
)
from tests import reference

RECORDED = 2


def record_fused(table, index, logits, target):
    return record_cross_entropy(logits, target, None, -100, "mean", 0.1, (*table, index, RECORDED))


def record_unfused(table, index, logits, target):
    table.write(index, compute_row_stats(logits, target), RECORDED)


def record_with_torch(table, index, logits, target):
    table.write(index, torch_reference.compute_row_stats(logits, target, -100), RECORDED)


each_recorder = pytest.mark.parametrize("record", [record_fused, record_unfused, record_with_torch])


def make_table(sample_count, device):
    return SampleTable.allocate(sample_count).to(device)


@each_recorder
@pytest.mark.parametrize("shape", [(37, 2), (2100, 10), (37, 64), (37, 131), (5, 5003)])
def test_stats_are_stored_at_index(device, record, shape):
    row_count, class_count = shape
    logits, target = torch.randn(shape), torch.randint(class_count, (row_count,))
    target[0] = logits[0].argmax()
    index, table = torch.randperm(2 * row_count)[:row_count], make_table(2 * row_count, device)
    record(table, index.to(device), logits.to(device), target.to(device))

    table, expected = table.to("cpu"), reference.cross_entropy(logits, target.numpy())
    for name, actual in table.stats._asdict().items():
        np.testing.assert_allclose(actual[index], getattr(expected, name), rtol=1e-5, atol=1e-6)
    is_recorded = torch.isin(torch.arange(2 * row_count), index)
    assert torch.equal(table.stats.loss.isfinite(), is_recorded)
    assert torch.equal(table.flags, is_recorded.int() * RECORDED)
    assert table.batch_count == 1


@each_recorder
@pytest.mark.parametrize("class_count", [20, 200, 5000])
def test_tie_selects_lowest_other_class(device, record, class_count):
    logits, table = torch.zeros(1, class_count, device=device), make_table(1, device)
    logits[0, [3, 17, class_count - 1]] = 1
    record(table, torch.tensor([0], device=device), logits, torch.tensor([3], device=device))
    stats = table.stats
    assert (stats.top_other_class, stats.margin, stats.top2_gap) == (17, 0, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("class_count", [7, 35, 1027])
def test_stats_of_adjacent_top_classes(device, dtype, class_count):
    """The CUDA kernels compare whole chunks of classes first, at any alignment of the row."""
    logits = torch.randn(120, class_count)
    start = torch.randint(class_count, (120, 1))
    top_classes = (start + torch.rand(120, 6).argsort(1)[:, :3]) % class_count
    logits = logits.scatter(1, top_classes, 8 + torch.randint(3, (120, 3)).float()).to(dtype)
    target = top_classes[:, 0]
    stats = compute_row_stats(logits.to(device), target.to(device))
    expected = reference.cross_entropy(logits.float(), target.numpy())
    for name, actual in stats._asdict().items():
        np.testing.assert_allclose(actual.cpu(), getattr(expected, name), rtol=1e-5, atol=1e-6)


def test_predicted_label_prefers_given_label_in_tie():
    logits = torch.tensor([[0.0, 2, 1], [3, 2, 1], [2, 2, 1], [0, torch.nan, 1], [0, 2, 1]])
    stats = compute_row_stats(logits, torch.tensor([1, 1, 1, 1, -100]))
    assert stats.get_predicted_label().tolist() == [1, 0, 1, -1, -1]
    assert RowStats.from_losses(torch.ones(1), torch.tensor([2])).get_predicted_label() == -1


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(21, 5), (21, 200), (21, 5, 19), (21, 5, 3, 2)])
def test_cross_entropy_with_stats_applies_sample_weights(device, shape, reduction):
    logits = torch.randn(shape).to(device).requires_grad_()
    target = torch.randint(5, shape[:1] + shape[2:]).to(device)
    weight, sample_weight = torch.rand(shape[1]).to(device), torch.rand(21).to(device)
    target[2], sample_weight[4] = -100, 0
    loss, stats = cross_entropy_with_stats(
        logits, target, weight=weight, sample_weight=sample_weight, reduction=reduction
    )

    losses = F.cross_entropy(logits, target, weight, reduction="none")
    losses = (losses.movedim(0, -1) * sample_weight).movedim(-1, 0)
    total = losses.sum()
    expected = {"none": losses, "sum": total, "mean": total / weight[target[target >= 0]].sum()}
    torch.testing.assert_close(loss, expected[reduction])
    torch.testing.assert_close(
        torch.autograd.grad(loss.sum(), logits),
        torch.autograd.grad(expected[reduction].sum(), logits),
    )
    expected_stats = torch_reference.compute_row_stats(logits, target, -100)
    torch.testing.assert_close(stats, expected_stats, equal_nan=True)


def test_flags_accumulate_and_trained_rows_are_counted(device):
    table = make_table(5, device)
    table.padding_limit.fill_(5)
    table.weight[3] = 0.5
    weights = table.read_weights(torch.tensor([3, 0, -2], device=device), TRAINED)
    table.write(torch.tensor([0, 1], device=device), torch.ones(2, device=device), TRAINED | 1)
    table.write(torch.arange(4, device=device), torch.ones(4, device=device), RECORDED)
    table.read_weights(torch.tensor([4], device=device))
    assert weights.tolist() == [0.5, 1, 0]
    assert table.flags.tolist() == [11, 11, 2, 10, 0]
    assert (table.batch_count, table.trained_row_count, table.max_batch_size) == (2, 5, 3)


@each_recorder
@pytest.mark.parametrize("row_count", [255, 3000])
def test_last_row_of_repeated_index_is_stored(device, record, row_count):
    logits, target = torch.randn(row_count, 4).to(device), torch.randint(4, (row_count,)).to(device)
    table = make_table(3, device)
    record(table, torch.arange(row_count, device=device) % 3, logits, target)
    expected = F.cross_entropy(logits[-3:], target[-3:], reduction="none")
    torch.testing.assert_close(table.stats.loss, expected)
    assert (table.flags == RECORDED).all()


@each_recorder
def test_ignored_or_nonfinite_row_clears_stats(device, record):
    logits, target = torch.randn(4, 3).to(device), torch.zeros(4, dtype=torch.long, device=device)
    table, index = make_table(4, device), torch.arange(4, device=device)
    record(table, index, logits, target)
    logits[0, 1], logits[1, 0], target[2] = torch.nan, -torch.inf, -100
    record(table, index, logits, target)
    assert table.stats.loss.isnan().tolist() == [True, True, True, False]
    assert table.stats.margin[:3].isnan().all()
    assert (table.flags == RECORDED).all()


@pytest.mark.parametrize(
    ("record", "target", "index", "message"),
    [
        (record_fused, [0, 7], [0, 1], "target 7 is out of range for 3 classes"),
        (record_fused, [0, 1], [0, 5], "index 5 is out of range for 5 samples"),
        (record_fused, [0, 1], [0, -1], "index -1 is out of range"),
        (record_unfused, [0, 1], [0, 2**40], f"index {2**40} is out of range"),
    ],
)
def test_out_of_range_raises_index_error(
    device, raises_immediately, record, target, index, message
):
    logits, table = torch.randn(2, 3).to(device), make_table(5, device)
    index, target = torch.tensor(index, device=device), torch.tensor(target, device=device)
    if raises_immediately:
        with pytest.raises(IndexError, match=message):
            record(table, index, logits, target)
        assert not table.flags.any()
    else:
        loss = record(table, index, logits, target)
        assert loss is None or loss.isfinite()
        with pytest.raises(IndexError, match=message):
            table.check_device_errors()
        table.check_device_errors()
        assert table.batch_count == 1


def test_mask_operator_reports_invalid_target_and_passes_opcheck(device):
    table, target = make_table(1, device), torch.randint(-1, 3, (40, 20), dtype=torch.int32)
    expected = target.long()
    target[31, 5], expected[31, 5] = 3, -1
    arguments = table.status, target.to(device), 3, -1
    assert torch.equal(mask_invalid_targets_operator(*arguments).cpu(), expected)
    with pytest.raises(IndexError, match="target 3 is out of range for 3 classes"):
        table.check_device_errors()
    torch.library.opcheck(mask_invalid_targets_operator, arguments)


@pytest.mark.parametrize("field_count", [0, 1, 5])
def test_update_operator_passes_opcheck(device, field_count):
    stats = list(RowStats.from_losses(torch.rand(3).to(device)))[:field_count]
    arguments = (*make_table(5, device), torch.tensor([4, 0, 2], device=device), TRAINED, stats)
    assert set(torch.library.opcheck(update_sample_table_operator, arguments).values()) == {
        "SUCCESS"
    }
