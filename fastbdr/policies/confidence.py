"""How often a model contradicts the labels, by predicted class and by tercile of confidence."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbdr.ops.row_stats import RowStats

TERCILE_COUNT = 3
TOP, MIDDLE = 0, 1  # the members of a predicted class's top tercile are its anchors


class DisagreementTable(NamedTuple):
    """The sufficient statistics of the noise test, as float64 tensors on the CPU.

    Attributes:
        row_counts: [class_count, 3]. The rows of each predicted class and tercile, top first.
        disagreement_counts: [class_count, 3]. Those whose label is not the predicted class.
        runner_up_sums: [class_count, 3]. The sum of their second largest probabilities.
        label_counts: [class_count]. The rows with each given label.
    """

    row_counts: Tensor
    disagreement_counts: Tensor
    runner_up_sums: Tensor
    label_counts: Tensor

    @property
    def disagreement_rates(self) -> Tensor:
        """[class_count, 3], with 0 for an empty cell."""
        return self.disagreement_counts / self.row_counts.clamp(min=1)

    @property
    def chance_rate(self) -> float:
        """The disagreement rate of predictions that are independent of the labels."""
        row_count = float(self.row_counts.sum())
        return 1 - float(self.row_counts.sum(1) @ self.label_counts) / row_count**2

    def pool_classes(self) -> "DisagreementTable":
        """Return the sums over the classes, as a table of one class."""
        return DisagreementTable(*(counts.sum(0, keepdim=True) for counts in self))


def compute_confidence(rows: RowStats) -> Tensor:
    """Return the log-probability of each row's predicted class."""
    # The bound is exact for two classes, and covers a loss that is a mean over several labels.
    bound = rows.top2_gap.neg().exp_().log1p_().neg_()  # logsigmoid, which is four times slower
    return torch.minimum(rows.margin.clamp(min=0).sub_(rows.loss), bound)


def compute_quantiles(values: Tensor, *fractions: float) -> list[float]:
    """Return lower quantiles. NumPy's vectorized sort is several times faster than `quantile`."""
    sorted_values = np.sort(values.numpy())
    return [float(sorted_values[int(fraction * (len(values) - 1))]) for fraction in fractions]


def assign_terciles(confidence: Tensor, predicted_label: Tensor, class_count: int) -> Tensor:
    """Return each row's tercile of confidence within its predicted class, with 0 for the top.

    A tie across a boundary goes to the higher tercile, so the order of the rows doesn't matter.
    """
    # One int64 sort key: the class above the bits of −confidence, whose order is that of floats.
    bits = confidence.abs().view(torch.int32).long()
    keys = bits.add_(predicted_label, alpha=1 << 32)
    sorted_keys = torch.from_numpy(np.sort(keys.numpy()))
    counts = predicted_label.bincount(minlength=class_count)
    starts = counts.cumsum(0) - counts
    terciles = torch.zeros_like(keys)
    for boundary in range(1, TERCILE_COUNT):
        last_ranks = starts + (counts - 1) * boundary // TERCILE_COUNT
        terciles += keys > sorted_keys[last_ranks.clamp_(min=0)].index_select(0, predicted_label)
    return terciles


def tabulate_disagreement(
    rows: RowStats, class_count: int, tercile: Tensor | None = None
) -> DisagreementTable:
    """Return the table of `rows`, which are on the CPU and all have logits."""
    predicted_label, confidence = rows.get_predicted_label().long(), compute_confidence(rows)
    if tercile is None:
        tercile = assign_terciles(confidence, predicted_label, class_count)
    cells = tercile.add(predicted_label, alpha=TERCILE_COUNT)

    def sum_by_cell(values: Tensor) -> Tensor:
        return cells.bincount(values.double(), class_count * TERCILE_COUNT).view(class_count, -1)

    return DisagreementTable(
        row_counts=sum_by_cell(torch.ones_like(confidence)),
        disagreement_counts=sum_by_cell(rows.margin > 0),
        runner_up_sums=sum_by_cell((confidence - rows.top2_gap).exp_()),
        label_counts=rows.given_label.bincount(minlength=class_count).double(),
    )
