"""Reference implementations in float64 numpy."""

from types import SimpleNamespace

import numpy as np


def analyze(losses, alpha=0.5, mask=None):
    losses = np.asarray(losses, np.float64)
    mask = np.ones(losses.shape, bool) if mask is None else np.asarray(mask)
    finite = np.isfinite(losses)
    values = losses[mask & finite]
    result = SimpleNamespace(values=values, nonfinite=int((mask & ~finite).sum()))
    result.mean = result.variance = result.normalized_variance = np.nan
    result.threshold, result.tail_mean, result.tail_std = np.inf, np.nan, np.nan
    if len(values):
        result.mean, result.variance = values.mean(), values.var()
        with np.errstate(all="ignore"):
            result.normalized_variance = np.expm1(-values).var()
    if len(np.unique(values)) > 1:
        tail = values[values > result.mean]
        all_equal = tail.min() == tail.max()
        result.tail_mean, result.tail_std = (tail[0], 0) if all_equal else (tail.mean(), tail.std())
        result.threshold = result.tail_mean + alpha * result.tail_std
    result.keep = ~mask | (finite & (losses < result.threshold))
    return result


def histogram(values, edges):
    bins = np.searchsorted(edges[1:-1], values, side="right")
    return np.bincount(bins, minlength=len(edges) - 1)


def cross_entropy(logits, target):
    """Each row's loss, its gradient, and its RowStats."""
    logits, rows = np.asarray(logits, np.float64), np.arange(len(target))
    shifted = logits - logits.max(1, keepdims=True)
    log_probs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    is_label = np.arange(logits.shape[1]) == np.asarray(target)[:, None]
    others, ranked = np.where(is_label, -np.inf, logits), np.sort(logits, axis=1)
    return SimpleNamespace(
        loss=-log_probs[rows, target],
        gradient=np.exp(log_probs) - is_label,
        margin=others.max(1) - logits[rows, target],
        top2_gap=ranked[:, -1] - ranked[:, -2],
        given_label=np.asarray(target),
        top_other_class=others.argmax(1),
    )
