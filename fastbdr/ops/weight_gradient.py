"""Sums the gradient of a linear layer's weight over chunks of rows.

A 16-bit sum is rounded once for each chunk, which doubles its error, and a float32 copy of it can
be as large as the logits. But nearly all of its norm comes from the classes that are targets in
the batch, so only those need more precision.
"""

import torch
from torch import Tensor

# A target's term cancels against the other rows' terms for its class. For a frequent class each
# is much larger than their sum, so adding them separately would amplify the rounding errors.
MAX_RARE_COUNT = 8


class WeightGradient:
    """Accumulates `grad_logits.T @ features` in `output`, which may be uninitialized."""

    def __init__(self, output: Tensor) -> None:
        self._output, self._is_empty = output, True

    def count_temporary_elements(self) -> tuple[int, int]:
        """Return the temporary memory in elements of `output`: in all, and for each chunk row."""
        return 0, 0

    def add_chunk(self, grad_logits: Tensor, features: Tensor, labels: Tensor) -> None:
        """Add the next rows. `grad_logits` may be overwritten."""
        self._output.addmm_(grad_logits.T, features, beta=0 if self._is_empty else 1)
        self._is_empty = False

    def finish(self, input: Tensor, rows: Tensor, element_limit: int) -> None:
        """Complete the sum over `input[rows]`, with at most `element_limit` temporary elements."""
        if self._is_empty:
            self._output.zero_()


class CompensatedWeightGradient(WeightGradient):
    """Rounds the large terms of a 16-bit gradient only once.

    Frequent classes have a float32 accumulator. The targets' terms of the other classes are left
    out of the products, and added at the end.
    """

    def __init__(self, output: Tensor, labels: Tensor) -> None:
        super().__init__(output)
        is_frequent = labels.bincount(minlength=len(output)) > MAX_RARE_COUNT
        self._frequent_classes = is_frequent.nonzero()[:, 0]
        shape = len(self._frequent_classes), output.shape[1]
        self._frequent_sums = output.new_zeros(shape, dtype=torch.float32)
        self._rare_rows = (~is_frequent[labels]).nonzero()[:, 0]
        self._labels = labels
        self._target_gradients: list[Tensor] = []

    def count_temporary_elements(self) -> tuple[int, int]:
        class_count, feature_count = self._frequent_sums.shape
        if self._output.is_cuda:
            return 4 * class_count * feature_count, class_count
        return 2 * class_count * feature_count, 3 * class_count + feature_count

    def add_chunk(self, grad_logits: Tensor, features: Tensor, labels: Tensor) -> None:
        if len(self._frequent_classes):
            columns = grad_logits.index_select(1, self._frequent_classes)
            if columns.is_cuda:  # The CPU has no product of 16-bit operands with a float32 result.
                self._frequent_sums += torch.mm(columns.T, features, out_dtype=torch.float32)
            else:
                self._frequent_sums.addmm_(columns.float().T, features.float())
        # Flat indices, since `scatter_` makes a float32 copy on the CPU.
        targets = labels + torch.arange(
            0, grad_logits.numel(), len(self._output), device=labels.device
        )
        self._target_gradients.append(grad_logits.take(targets))
        grad_logits.view(-1).index_fill_(0, targets, 0)
        super().add_chunk(grad_logits, features, labels)

    def finish(self, input: Tensor, rows: Tensor, element_limit: int) -> None:
        output = self._output
        output[self._frequent_classes] = self._frequent_sums.to(output.dtype)
        target_gradients = torch.cat(self._target_gradients).float()[:, None]
        rare_rows = self._rare_rows[self._labels[self._rare_rows].argsort(stable=True)]
        for block in rare_rows.split(max(element_limit // (8 * input.shape[1] + 1), 1)):
            labels = self._labels[block]
            first_rows = torch.searchsorted(labels, labels)  # These hold each class's sum.
            sums = output.index_select(0, labels).float()
            terms = input.index_select(0, rows[block]).float().mul_(target_gradients[block])
            sums = sums.index_add_(0, first_rows, terms).to(output.dtype)
            output[labels] = sums.index_select(0, first_rows)
