"""The tokens or pixels with the highest scores, for review."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch

from fastbdr.ops.position_table import WorstPositions
from fastbdr.ops.row_stats import RowStats
from fastbdr.policies.positions import PositionState, score_positions


@dataclass(frozen=True)
class TokenIssue:
    """One token or pixel whose label may be wrong.

    Attributes:
        index: Its sample's index in the data set.
        position: Its index in that sample's target: an int for a sequence, else a tuple such as
            (row, column). In a packed row it counts from the start of the sample.
        label: The given class.
        predicted: The model's class in the sample's latest batch, or None without logits.
        score: Higher is more likely wrong.
    """

    index: int
    position: int | tuple[int, ...]
    label: int
    predicted: int | None
    score: float


def get_top_token_issues(
    count: int, worst: WorstPositions | None, state: PositionState
) -> list[TokenIssue]:
    """Return up to `count` of the stored positions, in descending order of score."""
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"count must be a non-negative integer, got {count!r}")
    if worst is None:
        return []
    scores = score_positions(state, worst)
    top = scores.nan_to_num(-torch.inf).flatten().topk(min(count, int((~scores.isnan()).sum())))
    samples, ranks = torch.unravel_index(top.indices, scores.shape)
    rows = RowStats(*(field[samples, ranks] for field in worst.stats))
    columns = (
        samples,
        worst.position[samples, ranks],
        worst.shape[samples],
        rows.given_label,
        rows.get_predicted_label(),
        top.values,
    )
    return [
        TokenIssue(index, _unravel(position, shape), label, None if other < 0 else other, score)
        for index, position, shape, label, other, score in zip(
            *(column.tolist() for column in columns), strict=True
        )
    ]


def _unravel(position: int, padded_shape: list[int]) -> int | tuple[int, ...]:
    shape = [size for size in padded_shape if size > 0]
    return tuple(map(int, np.unravel_index(position, shape))) if len(shape) > 1 else position
