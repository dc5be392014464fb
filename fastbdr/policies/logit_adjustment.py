"""Logit adjustment, which undoes the bias that class weights give a model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbdr.ops.row_stats import RowStats

BALANCING_EXPONENTS = (0.0, 0.5, 0.75, 1.0)
MIN_LOG_LIKELIHOOD_RATIO = 4.5  # three standard errors
MIN_IMBALANCE = 1.5  # of the most frequent label to the rarest; below it no bias can matter


def estimate_balancing_exponent(rows: RowStats, label_counts: Tensor) -> float:
    """Return the t for which the model behaves as if its class weights were `label_counts` ** −t.

    That finds a balancing sampler, and weights inside the user's own loss. It maximizes the
    likelihood of the labels that are one of the top two classes, given that they are.
    """
    if label_counts.max() < MIN_IMBALANCE * label_counts[label_counts > 0].min():
        return 0.0
    log_counts = label_counts.clamp(min=1).log()
    bias = log_counts[rows.top_other_class] - log_counts[rows.given_label]
    bias *= rows.margin <= rows.top2_gap
    losses = {
        exponent: float(F.softplus(rows.margin.add(bias, alpha=exponent)).sum())
        for exponent in BALANCING_EXPONENTS
    }
    losses[0] -= MIN_LOG_LIKELIHOOD_RATIO
    return min(losses, key=losses.__getitem__)


def remove_class_bias(rows: RowStats, class_weight: Tensor) -> RowStats:
    """Return the statistics of the logits minus log(`class_weight`), which has shape [classes].

    A model that is trained with class weights predicts the heavy classes too often, and the labels
    of the light ones then look wrong. The result is exact for two classes. With more, the classes
    that a row doesn't name are given the mean log-weight.
    """
    log_weight = class_weight.to(rows.loss).log()
    log_weight = (
        log_weight - log_weight.nan_to_num(torch.nan, torch.nan, torch.nan).nanmean()
    ).nan_to_num(0, 0, 0)
    label_bias, other_bias = (
        log_weight[classes.clamp(0, len(log_weight) - 1)]
        for classes in (rows.given_label, rows.top_other_class)
    )
    margin = rows.margin - other_bias + label_bias

    log_label, log_other = -rows.loss, rows.margin - rows.loss
    log_rest = (1 - log_label.exp() - log_other.exp()).clamp_(min=0).log_()
    log_label, log_other = log_label - label_bias, log_other - other_bias
    loss = torch.logaddexp(torch.logaddexp(log_label, log_other), log_rest) - log_label

    # Where the label is below the runner-up, the gap is between two other classes.
    far_gap = torch.minimum((rows.top2_gap - other_bias).abs(), margin.abs())
    top2_gap = far_gap.where((rows.margin > rows.top2_gap) & (margin > 0), margin.abs())
    return rows._replace(loss=rows.loss.where(loss.isnan(), loss), margin=margin, top2_gap=top2_gap)
