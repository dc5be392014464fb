import pytest
import torch
import torch.nn.functional as F

from fastbdr.ops import cross_entropy as cross_entropy_module
from fastbdr.ops.cross_entropy import masked_cross_entropy
from fastbdr.ops.position_table import (
    PositionHistogram,
    WorstPositions,
    allocate_entries,
    get_histogram_size,
    record_positions,
    record_positions_operator,
)
from fastbdr.ops.reference import compute_row_stats


def make_batch(device, shape, class_count=5):
    logits = 3 * torch.randn(shape[0], class_count, *shape[1:], device=device)
    target = torch.randint(class_count, shape, device=device)
    return logits, target.masked_fill(torch.rand(shape, device=device) < 0.2, -100)


def make_counters(device, class_count=5):
    histogram = torch.zeros(get_histogram_size(class_count), dtype=torch.int64, device=device)
    return [histogram, 4 * torch.rand(class_count, class_count, device=device)]


@pytest.mark.parametrize("class_count", [2, 5, 200])
@pytest.mark.parametrize("variant", ["strided", "contiguous", "per_row", "reference"])
def test_masked_loss_matches_torch(device, class_count, variant, monkeypatch):
    logits, target = make_batch(device, (3, 37), class_count)
    logits = (logits.mT.contiguous().mT if variant == "contiguous" else logits).requires_grad_()
    shape = (3, 37) if variant == "per_row" else (3,)
    weights = torch.rand(shape, device=device)
    is_maskable = torch.arange(weights.numel(), device=device).view(shape) % 3 != 1
    thresholds = make_counters(device, class_count)[1]
    if variant == "reference":
        monkeypatch.setattr(cross_entropy_module, "is_native", lambda *_: False)
    loss, _ = masked_cross_entropy(
        logits, target, None, weights, -100, "mean", 0.1, [thresholds, is_maskable]
    )

    stats = compute_row_stats(logits, target, -100)
    is_masked = stats.margin > thresholds[stats.given_label, stats.top_other_class]
    is_masked &= is_maskable.view(3, -1)
    assert 0 < is_masked.sum() < (target >= 0).sum()
    losses = F.cross_entropy(logits, target, reduction="none", label_smoothing=0.1)
    expected = (losses * weights.view(3, -1) * ~is_masked).sum() / (target >= 0).sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))


@pytest.mark.parametrize("shape", [(3, 5), (3, 300), (2, 130, 140), (2, 2, 3, 4, 5)])
def test_records_worst_positions_and_mean_loss(device, shape):
    stats = compute_row_stats(*make_batch(device, shape), -100)
    entries, index = allocate_entries(6, device), torch.tensor([4, 0, 2], device=device)[: shape[0]]
    mean_losses = record_positions(entries, [], index, stats.pack(), None)
    torch.testing.assert_close(mean_losses, stats.loss.flatten(1).nanmean(1))

    worst = WorstPositions.unpack(entries)
    assert (worst.position[1] == -1).all()
    gaps = stats.top2_gap.flatten(1)
    assert torch.equal(worst.target_count[index].long(), gaps.isfinite().sum(1))
    torch.testing.assert_close(worst.gap_sum[index], gaps.clamp(max=8).nansum(1))
    for row, sample in enumerate(index):
        losses = stats.loss[row].flatten()
        count = min(8, int(losses.isfinite().sum()))
        positions = losses.nan_to_num(-1).argsort(descending=True, stable=True)[:count]
        assert worst.position[sample].tolist() == positions.tolist() + [-1] * (8 - count)
        assert worst.shape[sample].clamp(min=1).prod() == len(losses)
        for stored, field in zip(worst.stats, stats, strict=True):
            assert torch.equal(stored[sample, :count], field[row].flatten()[positions])


def test_histogram_counts_positions(device):
    logits, target = make_batch(device, (4, 400))
    stats, counters = compute_row_stats(logits, target, -100), make_counters(device)
    index = torch.tensor([0, 1, 2, -1], device=device)  # The last sample is padding.
    record_positions(allocate_entries(3, device), counters, index, stats.pack(), None)
    histogram = PositionHistogram.unpack(counters[0], 5)

    is_counted = (target >= 0) & (index >= 0)[:, None]
    top2 = logits.softmax(1).mT[is_counted].cpu().double().topk(2)
    predicted, labels = top2.indices[:, 0], target[is_counted].cpu()
    confusion = (5 * predicted + labels).bincount(minlength=25).view(5, 5)
    assert torch.equal(histogram.label_counts.sum(1).long(), confusion)
    runner_up_sums = predicted.bincount(top2.values[:, 1])
    torch.testing.assert_close(histogram.runner_up_sums.sum(1), runner_up_sums, atol=1e-3, rtol=0)
    # Bin 26 starts at −log p = 2⁻¹⁴ · 2¹³.
    assert histogram.label_counts[:, :26].sum() == (-top2.values[:, 0].log() < 0.5).sum()
    assert histogram.margin_counts[8:].sum() == (stats.margin[is_counted] >= 2).sum().cpu()
    is_masked = stats.margin > counters[1][stats.given_label, stats.top_other_class]
    assert histogram.masked_count == is_masked[is_counted].sum().cpu()


def test_histogram_subsamples_large_image(device):
    stats = compute_row_stats(*make_batch(device, (1, 128, 128)), -100)
    counters, index = make_counters(device), torch.tensor([0], device=device)
    record_positions(allocate_entries(1, device), counters, index, stats.pack(), None)
    assert 1024 < PositionHistogram.unpack(counters[0], 5).label_counts.sum() <= 2048


def test_segments_match_padded_rows(device):
    logits, target = make_batch(device, (3, 20))
    is_present = torch.arange(20, device=device) < torch.tensor([[20], [0], [7]], device=device)
    packed = compute_row_stats(logits, target.where(is_present, -100), -100).pack()
    segment_ids = torch.arange(3, device=device)[:, None].where(is_present, -1)
    index, results = torch.tensor([2, 0, 1], device=device), []
    for stats, ids in (packed, None), (packed[:, is_present], segment_ids[is_present]):
        entries, counters = allocate_entries(3, device), make_counters(device)
        counters[1].fill_(1)
        mean_losses = record_positions(entries, counters, index, stats, ids)
        results.append((mean_losses, counters[0], WorstPositions.unpack(entries)[1:]))
    torch.testing.assert_close(*results, equal_nan=True)


def test_last_entry_of_repeated_sample_is_stored(device):
    stats = compute_row_stats(*make_batch(device, (300, 30)), -100)
    entries, index = allocate_entries(1, device), torch.zeros(300, device=device).long()
    record_positions(entries, [], index, stats.pack(), None)
    expected = stats.loss[-1].nan_to_num(-1).topk(8).values
    assert torch.equal(WorstPositions.unpack(entries).stats.loss[0], expected)


def test_opcheck(device):
    packed = compute_row_stats(*make_batch(device, (3, 20)), -100).pack()
    entries, index = allocate_entries(3, device), torch.arange(3, device=device)
    arguments = entries, index, packed, [0, 0, 20], [], make_counters(device)
    torch.library.opcheck(record_positions_operator, arguments)
