"""The loop behind `linear_cross_entropy`: matrix products and loss kernels on chunks of rows.

For each chunk, one product writes the logits into a reused buffer, the kernels replace them by
their gradient in place, and two more products give the gradients of the input and the weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastbdr import _native
from fastbdr.ops.dispatch import is_capturing
from fastbdr.ops.reduction import HALF_DTYPES, upcast_to_float32
from fastbdr.ops.row_stats import FIELD_COUNT, RowStats
from fastbdr.ops.weight_gradient import CompensatedWeightGradient, WeightGradient

MAX_MEMORY_FRACTION = 0.12  # of the whole logits, for the temporaries
MIN_CHUNK_ELEMENTS = 2**20  # Smaller products are inefficient, and save nothing that matters.
BOOKKEEPING_BYTES = 100  # for each row: its loss, statistics, weights and indices
ENTROPY_BLOCK_COUNT = 16  # in a chunk, since `compute_entropy` makes float32 copies


class ChunkedOutputs(NamedTuple):
    """The results beside the loss. Each is empty unless it is needed."""

    packed_stats: Tensor
    entropy: Tensor
    grad_input: Tensor
    grad_weight: Tensor
    grad_bias: Tensor

    @staticmethod
    def allocate(
        operands: Sequence[Tensor | None],
        needs_stats: bool,
        needs_entropy: bool,
        needs_gradient: Sequence[bool],
    ) -> "ChunkedOutputs":
        """Return uninitialized tensors for the input, the weight and the bias in `operands`."""
        input = operands[0]
        assert input is not None
        return ChunkedOutputs(
            input.new_empty((FIELD_COUNT, len(input) if needs_stats else 0), dtype=torch.int32),
            input.new_empty(len(input) if needs_entropy else 0, dtype=torch.float32),
            *(
                input.new_empty(operand.shape if operand is not None and is_needed else 0)
                for operand, is_needed in zip(operands, needs_gradient, strict=True)
            ),
        )


@dataclass
class ChunkedLoss:
    """One call on [rows, features] input. The arguments are those of `linear_cross_entropy`.

    Attributes:
        grad_losses: [rows], the gradient of the reduced loss with respect to each row's loss.
        needs_gradient: For the input, the weight and the bias.
    """

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    grad_losses: Tensor
    ignore_index: int
    label_smoothing: float
    needs_stats: bool
    needs_entropy: bool
    needs_gradient: Sequence[bool]

    def __post_init__(self) -> None:
        operands = self.input, self.linear_weight, self.linear_bias
        needs = self.needs_stats, self.needs_entropy, self.needs_gradient
        self._outputs = ChunkedOutputs.allocate(operands, *needs)
        RowStats.unpack(self._outputs.packed_stats).fill_unknown_()
        self._outputs.entropy.zero_()
        self._outputs.grad_input.zero_()
        self._losses = torch.zeros_like(self.grad_losses)
        self._bias_sum = torch.zeros_like(self._outputs.grad_bias, dtype=self._losses.dtype)
        self._weight_gradient = WeightGradient(self._outputs.grad_weight)

    def run(self, chunk_size: int | None) -> tuple[Tensor, ChunkedOutputs]:
        """Return each row's loss, and the other outputs."""
        class_count = len(self.linear_weight)
        valid_rows, gradient_count = self._order_rows()
        gradient_rows, labels = valid_rows[:gradient_count], self.target[valid_rows]
        is_chunked = gradient_count > (chunk_size or self._choose_chunk_size())
        is_half = self.needs_gradient[1] and self.input.dtype in HALF_DTYPES
        # A GPU does not raise an error for a class that is out of range.
        safe_labels = labels[:gradient_count].clamp(0, class_count - 1)
        if is_chunked and is_half and not is_capturing(self.input):
            self._weight_gradient = CompensatedWeightGradient(
                self._outputs.grad_weight, safe_labels
            )
        chunk_size = chunk_size or self._choose_chunk_size()

        buffer = self.input.new_empty((min(chunk_size, len(valid_rows)), class_count))
        for begin in range(0, len(valid_rows), chunk_size):
            chunk = slice(begin, begin + chunk_size)
            self._process_chunk(buffer, valid_rows[chunk], labels[chunk], safe_labels[chunk])
        del buffer
        element_limit = max(chunk_size * class_count, MIN_CHUNK_ELEMENTS // 2)
        self._weight_gradient.finish(self.input, gradient_rows, element_limit)
        self._outputs.grad_bias.copy_(self._bias_sum)
        return self._losses, self._outputs

    def _order_rows(self) -> tuple[Tensor, int]:
        """Return the rows that are not ignored, and how many leading ones have a gradient."""
        is_valid = self.target != self.ignore_index
        if is_capturing(is_valid):  # Counts need a host synchronization.
            rows = torch.arange(len(is_valid), device=is_valid.device)
            return rows, len(rows) * any(self.needs_gradient)
        has_gradient = is_valid & (self.grad_losses != 0)
        rows = (has_gradient.byte() + is_valid.byte()).argsort(descending=True, stable=True)
        gradient_count, valid_count = torch.stack([has_gradient, is_valid]).sum(1).tolist()
        return rows[:valid_count], gradient_count * any(self.needs_gradient)

    def _choose_chunk_size(self) -> int:
        """Return the most rows whose logits, input and input gradient fit the memory limit."""
        (row_count, feature_count), class_count = self.input.shape, len(self.linear_weight)
        limit = max(MAX_MEMORY_FRACTION * row_count * class_count, MIN_CHUNK_ELEMENTS)
        fixed_count, count_per_row = self._weight_gradient.count_temporary_elements()
        fixed_count += BOOKKEEPING_BYTES * row_count // self.input.itemsize
        count_per_row += class_count + 2 * feature_count + 1
        if self.input.is_cpu:  # oneDNN's packing buffers
            count_per_row += class_count // 32
        if self.needs_entropy:
            count_per_row += 6 * class_count // ENTROPY_BLOCK_COUNT
        chunk_size = max(int(max(limit - fixed_count, limit / 4) / count_per_row), 1)
        # Matrix products work on tiles of rows, and a partial tile costs as much as a whole one.
        tile_size = next(size for size in (128, 16, 1) if chunk_size >= 4 * size or size == 1)
        return chunk_size // tile_size * tile_size

    def _process_chunk(
        self, buffer: Tensor, rows: Tensor, labels: Tensor, gradient_labels: Tensor
    ) -> None:
        """Process `rows`. The leading ones have a gradient, and are labelled `gradient_labels`."""
        features, logits = self.input.index_select(0, rows), buffer[: len(rows)]
        if self.linear_bias is None:
            torch.mm(features, self.linear_weight.T, out=logits)
        else:
            torch.addmm(self.linear_bias, features, self.linear_weight.T, out=logits)
        flags = _native.SAVE_FOR_BACKWARD | (_native.RETURN_STATS if self.needs_stats else 0)
        options = None, self.ignore_index, "none", self.label_smoothing, None, flags
        self._losses[rows], saved, stats = _native.cross_entropy_forward(
            logits, labels, self.weight, *options
        )
        if self.needs_stats:
            self._outputs.packed_stats[:, rows] = stats
        count = len(gradient_labels)
        if self.needs_entropy:
            begin = count if self._can_derive_entropy() else 0
            block_size = max(len(buffer) // ENTROPY_BLOCK_COUNT, 1)
            blocks = logits[begin:].split(block_size)
            self._outputs.entropy[rows[begin:]] = torch.cat([*map(compute_entropy, blocks)])
        if count:
            grad_losses = self.grad_losses[rows]
            _native.cross_entropy_backward_in_place(grad_losses, logits, labels, self.weight, saved)
            self._add_gradients(logits[:count], features[:count], rows[:count], gradient_labels)

    def _add_gradients(
        self, grad_logits: Tensor, features: Tensor, rows: Tensor, labels: Tensor
    ) -> None:
        needs_grad_input, needs_grad_weight, needs_grad_bias = self.needs_gradient
        if needs_grad_bias:
            self._bias_sum += grad_logits.sum(0)
        if needs_grad_input:
            self._store_input_gradient(grad_logits, features, rows)
        if needs_grad_weight:
            self._weight_gradient.add_chunk(grad_logits, features, labels)

    def _store_input_gradient(self, grad_logits: Tensor, features: Tensor, rows: Tensor) -> None:
        gradient = torch.mm(grad_logits, self.linear_weight, out=torch.empty_like(features))
        self._outputs.grad_input[rows] = gradient
        if self._can_derive_entropy():
            # The entropy is loss − ⟨∂loss/∂logits, logits⟩, and without a bias that product equals
            # ⟨∂loss/∂features, features⟩. This takes no pass over the logits.
            products = gradient.mul_(features).sum(1, dtype=self._losses.dtype)
            entropy = self._losses[rows] - products / self.grad_losses[rows]
            self._outputs.entropy[rows] = entropy.float()

    def _can_derive_entropy(self) -> bool:
        is_plain = self.linear_bias is None and self.weight is None
        # Under capture, rows where `grad_losses` is 0 are not skipped, and would divide by it.
        is_captured = is_capturing(self.input)
        return self.needs_entropy and self.needs_gradient[0] and is_plain and not is_captured


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the float32 entropy of the softmax of each row."""
    log_probabilities = upcast_to_float32(logits).log_softmax(-1)
    return -log_probabilities.exp().mul_(log_probabilities).nansum(-1).float()
