"""The samples with the highest scores, for review."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fastbdr.ops.row_stats import RowStats
from fastbdr.policies import SampleStats


@dataclass(frozen=True)
class Suspect:
    """One sample whose label may be wrong.

    Attributes:
        index: Its index in the data set.
        id: Its entry of `BDR(ids=...)`, or else its index.
        score: Its entry of `BDR.scores`.
        label: The given class, or None if its loss came without logits.
        predicted: The model's class for its latest row, or None without logits.
    """

    index: int
    id: Any
    score: float
    label: int | None
    predicted: int | None


def get_top_suspects(
    count: int, scores: Tensor, stats: SampleStats, ids: Sequence[Any] | None
) -> list[Suspect]:
    """Return up to `count` samples in descending order of `scores`, omitting those with NaN."""
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"count must be a non-negative integer, got {count!r}")
    is_unknown = scores.isnan()
    top = scores.masked_fill(is_unknown, -torch.inf).topk(min(count, int((~is_unknown).sum())))
    rows = RowStats(*(field[top.indices] for field in stats.latest))
    labels = rows.given_label if stats.has_logits else torch.full_like(rows.given_label, -1)
    columns = top.indices, top.values, labels, rows.get_predicted_label()
    return [
        Suspect(index, index if ids is None else ids[index], score, *map(_to_class, classes))
        for index, score, *classes in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _to_class(label: int) -> int | None:
    return None if label < 0 else label
