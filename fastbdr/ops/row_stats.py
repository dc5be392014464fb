"""What the loss kernels compute for each row of logits, in addition to the loss."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastbdr import _native

_PACKED_LAYOUT = [
    (name, index, getattr(torch, dtype)) for name, index, dtype in _native.ROW_STATS_LAYOUT
]
FIELD_COUNT = len(_PACKED_LAYOUT)


class RowStats(NamedTuple):
    """Statistics of each row of logits, as tensors of one shape and without gradients.

    An unknown value is NaN or −1. That is every field of an ignored row, and every field that needs
    logits where only losses were given.

    Attributes:
        loss: float32. The negative log-likelihood, without weights or label smoothing.
        margin: float32. The logit of `top_other_class` minus the logit of `given_label`.
        top2_gap: float32. The largest logit minus the second largest.
        given_label: int32. The target class.
        top_other_class: int32. The class with the largest logit other than `given_label`, and the
            lowest such class in a tie.
    """

    loss: Tensor
    margin: Tensor
    top2_gap: Tensor
    given_label: Tensor
    top_other_class: Tensor

    @staticmethod
    def unpack(packed: Tensor) -> RowStats:
        """Return views of an int32 [FIELD_COUNT, ...] tensor in the kernels' packed layout."""
        fields = packed.unbind()
        return RowStats(
            **{name: fields[index].view(dtype) for name, index, dtype in _PACKED_LAYOUT}
        )

    @staticmethod
    def from_losses(loss: Tensor, given_label: Tensor | None = None) -> RowStats:
        """Return the statistics of losses that come without logits."""
        loss = loss.detach().float()
        unknown_value = torch.full_like(loss, torch.nan)
        unknown_class = torch.full_like(loss, -1, dtype=torch.int32)
        label = unknown_class if given_label is None else given_label.int()
        return RowStats(loss, unknown_value, unknown_value, label, unknown_class)

    def pack(self) -> Tensor:
        """Return a copy in the kernels' packed layout, int32 [FIELD_COUNT, ...]."""
        return torch.stack([field.view(torch.int32) for field in self])

    def fill_unknown_(self) -> None:
        """Set every value to unknown, in place."""
        for field in self:
            field.fill_(torch.nan if field.is_floating_point() else -1)

    def get_predicted_label(self) -> Tensor:
        """Return the class with the largest logit, or −1 where the logits are unknown.

        The given label wins a tie, since a tie is no evidence against it.
        """
        # On the CPU, `where` is several times slower than arithmetic.
        label = (self.given_label + 1).mul_(self.margin <= 0)
        return label.add_((self.top_other_class + 1).mul_(self.margin > 0)).sub_(1)


def count_classes(rows: RowStats) -> int:
    """Return one more than the highest class in `rows`, and at least 2."""
    return max(int(rows.given_label.max()), int(rows.top_other_class.max()), 1) + 1


def has_multiple_labels(rows: RowStats, class_count: int) -> bool:
    """Report whether each row is a sample's worst of several binary labels.

    Such a row has the classes 2j and 2j + 1 of that label j.
    """
    return class_count > 2 and rows.top_other_class.equal(rows.given_label ^ 1)
