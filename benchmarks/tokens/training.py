"""The training loop and the metrics that the tasks with many positions share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastbdr

IGNORE_INDEX = -100
ISSUE_COUNT = 200

type Metrics = dict[str, float]


def train(
    model: nn.Module,
    bdr: fastbdr.BDR,
    compute_loss: Callable[[Tensor], Tensor],
    epoch_count: int,
    batch_size: int,
    learning_rate: float,
) -> None:
    """Train on batches of sample indices. A plain run is one whose `bdr` removes nothing."""
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    for _ in range(epoch_count):
        for index in bdr.indices().split(batch_size):
            optimizer.zero_grad()
            compute_loss(index).backward()
            optimizer.step()
        bdr.step()


def compute_f1(logits: Tensor, labels: Tensor, only_class: int | None = None) -> float:
    """Return the F1 in percent of one class, or micro-averaged over all classes but 0."""
    predicted = logits.argmax(1)
    is_predicted, is_labelled = (
        classes > 0 if only_class is None else classes == only_class
        for classes in (predicted, labels)
    )
    true_positive_count = ((predicted == labels) & is_labelled).sum()
    return float(200 * true_positive_count / (is_predicted.sum() + is_labelled.sum()))


def measure_foreground(logits: Tensor, labels: Tensor) -> Metrics:
    return {"F1": compute_f1(logits, labels), "log loss": float(F.cross_entropy(logits, labels))}


def measure_issue_precision(bdr: fastbdr.BDR, is_wrong: Sequence[Tensor] | Tensor) -> Metrics:
    """Return the percentage of the worst positions for which `is_wrong[index][position]` holds."""
    issues = bdr.get_token_issues(ISSUE_COUNT)
    wrong_count = sum(bool(is_wrong[issue.index][issue.position]) for issue in issues)
    return {f"wrong of top {ISSUE_COUNT}": 100 * wrong_count / len(issues)}


def format_metrics(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
