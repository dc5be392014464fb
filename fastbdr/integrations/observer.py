"""Scores samples from a model's outputs, and applies their weights to the outputs' gradient.

The model or the trainer computes the loss. While every weight is 1, training is therefore
bit-identical to training without BDR, whatever that loss is.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from fastbdr.integrations.heads import (
    Batch,
    Head,
    LogProbabilityHead,
    SpanHead,
    get_candidate_heads,
)
from fastbdr.training import BDR

# Mixed precision returns a float32 copy of the logits, and DataParallel a concatenation of its
# replicas' logits. The model's loss is computed from the originals.
COPY_NODES = ("ToCopyBackward0", "GatherBackward")


@dataclass
class _Step:
    """The state of one forward and backward pass."""

    batch: Batch
    weights: Tensor  # [batch_size]
    candidates: tuple[Head, ...] = ()
    shape: tuple[int, ...] = ()  # of the recorded predictions
    position_weights: Tensor | None = None
    deferred_predictions: Tensor | None = None  # on the CPU, until a candidate is selected
    agreements: list[Tensor] = field(default_factory=list)


class OutputObserver:
    """Connects `bdr` to the training steps of a model that returns its logits.

    Shapes don't always determine the head: labels may be shifted or not, and a real-valued target
    may belong to a regression or to a sigmoid. The gradient of the training loss settles that.
    """

    def __init__(self, bdr: BDR, config: Any) -> None:
        self._bdr, self._config = bdr, config
        self._selected_heads: dict[tuple[Head, ...], Head] = {}
        self._has_gradient = False

    @contextmanager
    def observe(self, model: nn.Module, batch: Batch, device: torch.device) -> Iterator[None]:
        """Weight and record `batch`; the block runs the forward and the backward pass."""
        step = _Step(batch, self._bdr.weights(batch.index, device))
        with model.register_forward_hook(partial(self._on_forward, step)):
            yield
        if not self._has_gradient:
            raise ValueError(
                "the training loss must be computed from the logits that the model returns, but "
                "no gradient reached them; do not detach or transform them afterwards, and "
                "compile with torch_compile=True instead of passing a compiled model"
            )
        if step.deferred_predictions is not None:
            head = self._select_head(step)
            self._record(head, step.deferred_predictions.to(device), batch)

    def _on_forward(self, step: _Step, model: nn.Module, args: Any, outputs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        tensors, head = select_outputs(outputs)
        predictions = tensors[0].detach() if len(tensors) == 1 else torch.stack(tensors, 2).detach()
        weights = expand_weights(step.weights, predictions, step.batch)
        if not step.candidates:  # a further forward pass, as in R-Drop, is only weighted
            self._score(step, predictions, head)
        if step.position_weights is not None and step.shape == predictions.shape:
            weights = step.position_weights
        for tensor in tensors:
            sources = find_sources(tensor.grad_fn, tensor.output_nr)
            for source, chunk in zip(sources, weights.chunk(len(sources) or 1), strict=False):
                register_gradient_hook(*source, partial(self._scale_gradient, step, chunk))

    def _score(self, step: _Step, predictions: Tensor, head: Head | None) -> None:
        """Record `predictions`, or defer that until their gradient has selected the head."""
        labels, step.shape = step.batch.labels, predictions.shape
        candidates = (head,) if head else get_candidate_heads(predictions, labels, self._config)
        step.candidates = candidates
        if head := candidates[0] if len(candidates) == 1 else self._selected_heads.get(candidates):
            step.position_weights = self._record(head, predictions, step.batch)
        else:
            # On the device, the logits would add to the peak memory of the backward pass.
            step.deferred_predictions = predictions.to("cpu", copy=True)

    def _scale_gradient(self, step: _Step, weights: Tensor, gradient: Tensor) -> Tensor:
        self._has_gradient = True
        predictions = step.deferred_predictions
        if predictions is not None and not step.agreements:
            step.agreements = [
                head.measure_agreement(predictions, step.batch, gradient)
                for head in step.candidates
            ]
        weights = weights.to(gradient).view(*weights.shape, *[1] * (gradient.dim() - weights.dim()))
        # The product alone would keep a removed sample's NaN.
        return (gradient * weights).masked_fill_(weights == 0, 0)

    def _select_head(self, step: _Step) -> Head:
        """Return the candidate that agrees best; after a tie or an overflow, test again."""
        if not step.agreements:
            return step.candidates[0]
        agreements = torch.stack(step.agreements).nan_to_num(0, 0)
        head = step.candidates[int(agreements.argmax())]
        if (agreements == agreements.max()).sum() == 1:
            self._selected_heads[step.candidates] = head
        return head

    def _record(self, head: Head, predictions: Tensor, batch: Batch) -> Tensor | None:
        if isinstance(batch.labels, Tensor):  # `device_map` may put the head on another device
            batch = replace(batch, labels=batch.labels.to(predictions.device))
        if head.has_named_classes and self._bdr.class_names is None:
            self._bdr.class_names = getattr(self._config, "id2label", None)
        return head.record(self._bdr, predictions, batch)


def select_outputs(outputs: Any) -> tuple[list[Tensor], Head | None]:
    """Return the outputs that the loss is computed from, and their head if their names tell it."""
    match outputs:
        case {"logits": Tensor() as logits} | (Tensor() as logits):
            return [logits], None
        case {"start_logits": Tensor() as start_logits, "end_logits": Tensor() as end_logits}:
            return [start_logits, end_logits], SpanHead()
        case {"log_probs": Tensor() as log_probs}:
            return [log_probs], LogProbabilityHead()
        case [Tensor(ndim=0) | None, Tensor() as logits, *_] | [Tensor() as logits, *_]:
            return [logits], None
    actual = list(outputs) if isinstance(outputs, Mapping) else type(outputs).__name__
    raise ValueError(f'the model must return "logits", or a tuple (loss, logits); got {actual}')


def expand_weights(weights: Tensor, predictions: Tensor, batch: Batch) -> Tensor:
    """Return a weight for each row of `predictions`, or for each position if rows are packed."""
    row_count = len(weights if batch.segment_ids is None else batch.segment_ids)
    if predictions.shape[:1] != (row_count,):
        raise ValueError(
            f"the logits must have one row for each of the batch's {row_count} rows, got "
            f"shape {tuple(predictions.shape)}"
        )
    if batch.segment_ids is None:
        return weights
    return weights[batch.align_segment_ids(predictions.shape[1])]


def find_sources(node: Node | None, output_index: int) -> list[tuple[Node, int]]:
    """Return the autograd edges of the tensors that an output was copied from, in row order."""
    if node is None:
        return []
    if node.name() not in COPY_NODES:
        return [(node, output_index)]
    return [source for edge in node.next_functions for source in find_sources(*edge)]


def register_gradient_hook(node: Node, output_index: int, hook: Callable[[Tensor], Tensor]) -> None:
    """Like `Tensor.register_hook`, for a tensor that is known only by its autograd edge."""

    def replace_gradient(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(
            hook(gradient) if index == output_index and gradient is not None else gradient
            for index, gradient in enumerate(gradients)
        )

    node.register_prehook(replace_gradient)
