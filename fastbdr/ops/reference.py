"""The loss kernels' computations in torch operations.

They serve devices without kernels, tensor subclasses, torch.func and higher derivatives.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdr import _native
from fastbdr.ops.reduction import (
    compute_sample_means,
    mask_zero_weight,
    reduce_losses,
    upcast_to_float32,
)
from fastbdr.ops.row_stats import RowStats


def compute_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """Return the cross-entropy with class and sample weights, in at least float32."""
    logit_weight = sample_weight
    if sample_weight is not None and sample_weight.ndim > 1:  # one for each position
        logit_weight = sample_weight.unsqueeze(1)
    logits, target = mask_zero_weight(upcast_to_float32(logits), logit_weight), target.long()
    weight = None if weight is None else weight.to(logits.dtype)
    losses = F.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    is_valid = target != ignore_index
    label_weight = is_valid if weight is None else weight[target.where(is_valid, 0)] * is_valid
    return reduce_losses(losses, sample_weight, reduction, label_weight.sum(dtype=losses.dtype))


def compute_row_stats(logits: Tensor, target: Tensor, ignore_index: int) -> RowStats:
    """Return the RowStats of [batch, classes, ...] logits."""
    rows, target = upcast_to_float32(logits.detach()).movedim(1, -1), target.long()
    is_valid = target != ignore_index
    label = target.where(is_valid, 0).unsqueeze(-1)
    target_logit = rows.gather(-1, label).squeeze(-1)
    other_logits = rows.scatter(-1, label, -torch.inf)
    best, best_class = other_logits.max(-1)
    second = other_logits.scatter(-1, best_class.unsqueeze(-1), -torch.inf).amax(-1)

    margin = best - target_logit
    top2_gap = torch.where(margin < 0, -margin, best - target_logit.maximum(second))
    values = rows.logsumexp(-1) - target_logit, margin, top2_gap
    classes = target, best_class.where(best > -torch.inf, -1)
    return RowStats(
        *(field.where(is_valid, torch.nan).float() for field in values),
        *(field.where(is_valid, -1).int() for field in classes),
    )


def compute_cross_entropy_gradient(
    grad_output: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
) -> Tensor:
    """Return the gradient of csrc/common/cross_entropy.h, differentiably."""
    class_dim = min(1, logits.dim() - 1)
    rows = logits.movedim(class_dim, -1).to(saved.dtype)
    classes = torch.arange(rows.shape[-1], device=logits.device)
    weight = torch.ones_like(classes) if weight is None else weight
    coefficients, mean_scale = saved[:-1], saved[-1]
    _, _, target_scale, smoothing_scale = coefficients.view(
        _native.GRAD_COEFFICIENT_COUNT, *target.shape, 1
    )

    target_term = target_scale * (classes == target.unsqueeze(-1)) + smoothing_scale * weight
    has_gradient = (target_scale != 0) | (smoothing_scale != 0)
    softmax_term = target_term.sum(-1, keepdim=True) * rows.where(has_gradient, 0).softmax(-1)
    scale = mean_scale.where(has_gradient, 0) * grad_output.unsqueeze(-1)
    gradient: Tensor = (softmax_term - target_term) * scale
    return gradient.movedim(-1, class_dim).to(logits.dtype)


def compute_binary_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    sample_weight: Tensor | None,
    *,
    reduction: str,
) -> Tensor:
    """Return the binary cross-entropy with all its weights, in at least float32."""
    logits = mask_zero_weight(upcast_to_float32(logits), sample_weight)
    pos_weight = None if pos_weight is None else pos_weight.to(logits.dtype)
    losses = F.binary_cross_entropy_with_logits(
        logits, target.to(logits.dtype), reduction="none", pos_weight=pos_weight
    )
    if weight is not None:
        losses = losses * weight.to(logits.dtype).expand_as(losses)
    return reduce_losses(losses, sample_weight, reduction)


def compute_binary_row_stats(
    logits: Tensor, target: Tensor, mask: Tensor | None = None
) -> RowStats:
    """Return the RowStats of [batch, ...] binary logits, omitting labels where `mask` is false."""
    mask = torch.ones_like(target, dtype=torch.bool) if mask is None else mask.expand_as(target)
    logits, target, mask = (x.detach().unsqueeze(-1).flatten(1) for x in (logits, target, mask))
    is_positive = target > 0.5
    margins = logits.float().where(~is_positive, -logits.float())
    losses = F.softplus(margins).masked_fill(target.isnan(), torch.nan)
    margin, label = margins.where(mask, -torch.inf).max(1)
    given_class = 2 * label + is_positive.gather(1, label[:, None])[:, 0]

    has_label = mask.any(1)
    margin = margin.where(has_label, torch.nan)
    classes = (field.where(has_label, -1).int() for field in (given_class, given_class ^ 1))
    return RowStats(compute_sample_means(losses, mask), margin, margin.abs(), *classes)
