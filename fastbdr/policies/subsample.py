"""The bounded subsample from which a policy takes its statistics."""

import torch
from torch import Tensor

MAX_SUBSAMPLE_SIZE = 1 << 17
GOLDEN_RATIO = 0.6180339887498949


class Subsample:
    """All samples of a mask, or a stratified part of them that no period in the data aliases."""

    def __init__(self, mask: Tensor) -> None:
        count = int(mask.count_nonzero())
        self._is_complete = count == len(mask) <= MAX_SUBSAMPLE_SIZE
        if count <= MAX_SUBSAMPLE_SIZE:
            self._indices = mask.nonzero()[:, 0]
            return
        strata = torch.arange(MAX_SUBSAMPLE_SIZE, dtype=torch.float64, device="cpu")
        ranks = (strata + (strata * GOLDEN_RATIO).frac()) * (count / MAX_SUBSAMPLE_SIZE)
        ranks = ranks.long().to(mask.device)
        self._indices = ranks if count == len(mask) else mask.nonzero()[ranks, 0]

    def __len__(self) -> int:
        return len(self._indices)

    def select(self, values: Tensor) -> Tensor:
        """Return the subsample's values, read-only and on the CPU, whose sums are deterministic."""
        return (values if self._is_complete else values.index_select(0, self._indices)).cpu()
