"""Synthetic segmentation of coloured discs, some of which are labelled as background.

A case is the fraction of the omitted discs, optionally with a correctly labelled class that
masking must not harm: "+small" has a few pixels in each image, and "+faint" has a low contrast.
"""

import torch
from torch import Tensor, nn

import fastbdr
from benchmarks.tokens.training import (
    IGNORE_INDEX,
    Metrics,
    compute_f1,
    measure_foreground,
    measure_issue_precision,
    train,
)

CASES = "0", "0.2", "0.4", "0+small", "0.4+small", "0+faint", "0.4+faint"
METHODS = "plain", "fastbdr", "oracle"
SIZE, GROUP_CLASS = 24, 4
GROUP_DISCS = {"small": (1.2, 1.0), "faint": (4.0, 0.25)}  # the radius and the contrast


def draw_scenes(count: int, omission_rate: float, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return noisy images of coloured discs, their masks, and masks that omit some discs."""
    colors = torch.cat([torch.zeros(1, 3), torch.eye(3)])
    grid = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)).view(SIZE, SIZE, 2)

    def draw_distances() -> Tensor:
        return (grid - SIZE * torch.rand(count, 1, 1, 2)).norm(dim=3)

    masks = given_masks = torch.zeros(count, SIZE, SIZE, dtype=torch.int64)
    for _ in range(3):
        is_outside = draw_distances() > 3 + 3 * torch.rand(count, 1, 1)
        label = torch.randint(1, GROUP_CLASS, (count, 1, 1))
        given_label = label * (torch.rand(count, 1, 1) >= omission_rate)
        masks = masks.where(is_outside, label)
        given_masks = given_masks.where(is_outside, given_label)
    if group:
        radius, contrast = GROUP_DISCS[group]
        colors, is_outside = (
            torch.cat([colors, torch.full((1, 3), contrast)]),
            draw_distances() > radius,
        )
        masks, given_masks = (mask.where(is_outside, GROUP_CLASS) for mask in (masks, given_masks))
    return colors[masks].movedim(3, 1) + 0.6 * torch.randn(count, 3, SIZE, SIZE), masks, given_masks


def run_case(case: str, method: str, seed: int) -> Metrics:
    omission_rate, _, group = case.partition("+")
    torch.manual_seed(seed)
    images, masks, labels = draw_scenes(400, float(omission_rate), group)
    test_images, test_masks, _ = draw_scenes(200, 0, group)
    is_wrong = labels != masks
    if method == "oracle":
        labels = labels.masked_fill(is_wrong, IGNORE_INDEX)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, int(masks.max()) + 1, 3, padding=1)
    )
    bdr = fastbdr.BDR(len(images), seed=seed, remove=method == "fastbdr")

    def compute_loss(index: Tensor) -> Tensor:
        return bdr.cross_entropy(model(images[index]), labels[index], index)

    train(model, bdr, compute_loss, epoch_count=8, batch_size=8, learning_rate=1e-2)
    logits = model(test_images).detach()
    metrics = measure_foreground(logits, test_masks)
    if group:
        metrics["F1 of the group"] = compute_f1(logits, test_masks, GROUP_CLASS)
    return metrics | (measure_issue_precision(bdr, is_wrong) if method == "fastbdr" else {})
