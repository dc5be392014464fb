"""How each type of model head is scored. A head only records; it never produces a gradient."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastbdr
from fastbdr.training import BDR

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Batch:
    """A training batch as the collator produced it.

    Attributes:
        index: the samples' indices, [batch_size].
        inputs: the keyword arguments of the model's `forward`.
        labels: the entry of `inputs` that holds the targets, if there is one.
        segment_ids: if rows hold several samples, each token's position in `index` or −1 for
            padding, [row_count, length].
    """

    index: Tensor
    inputs: Mapping[str, Any]
    labels: Any
    segment_ids: Tensor | None

    def align_segment_ids(self, length: int) -> Tensor | None:
        """Return `segment_ids` for `length` positions. A sample's first token has no label."""
        return None if self.segment_ids is None else align_positions(self.segment_ids, length, -1)


class Head(ABC):
    """An interpretation of a model's predictions and a batch's labels."""

    has_named_classes = False  # whether `config.id2label` names the recorded classes

    @abstractmethod
    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> Tensor | None:
        """Record each sample's loss in `bdr`; `predictions` is detached.

        Returns:
            Weights for the leading dimensions of `predictions`, or None for the samples' weights.
        """

    def measure_agreement(self, predictions: Tensor, batch: Batch, gradient: Tensor) -> Tensor:
        """Return a scalar that is largest for the candidate head that explains `gradient`.

        `gradient` is that of the training loss with respect to the first rows of `predictions`.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class ClassificationHead(Head):
    """Logits [batch_size, class_count] and one class for each sample."""

    has_named_classes = True

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> None:
        target = mask_invalid_labels(batch.labels.flatten(), predictions.shape[1])
        bdr.cross_entropy(predictions, target, batch.index)


@dataclass(frozen=True)
class SegmentationHead(Head):
    """Logits [batch_size, class_count, height, width] and a label map of any resolution."""

    has_named_classes = True

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> Tensor:
        if predictions.shape[1] == 1:  # the log-odds of class 1
            predictions = F.pad(predictions, (0, 0, 0, 0, 1, 0))
        size = predictions.shape[2:]
        labels = F.interpolate(batch.labels[:, None].float(), size, mode="nearest-exact")[:, 0]
        target = mask_invalid_labels(labels, predictions.shape[1])
        return bdr.weigh_positions(predictions, target, batch.index)[:, None]


@dataclass(frozen=True)
class TokenHead(Head):
    """Logits [batch_size, length, class_count]; position t predicts the label at t + `shift`."""

    shift: int
    is_generative: bool | None = None  # None leaves it to the number of classes
    has_named_classes = True

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> Tensor:
        return bdr.weigh_positions(
            predictions.movedim(2, 1),
            self.get_target(predictions, batch),
            batch.index,
            segment_ids=batch.align_segment_ids(predictions.shape[1]),
            generative=self.is_generative,
        )

    def measure_agreement(self, predictions: Tensor, batch: Batch, gradient: Tensor) -> Tensor:
        # Softmax minus one-hot has its largest magnitude at the label that the loss used.
        target = self.get_target(predictions, batch)[: len(gradient), :, None].to(gradient.device)
        magnitudes = gradient.gather(2, target.clamp(min=0)).abs()
        return magnitudes.where(target != IGNORE_INDEX, 0).sum(dtype=torch.float32)

    def get_target(self, logits: Tensor, batch: Batch) -> Tensor:
        labels = align_positions(batch.labels, logits.shape[1], IGNORE_INDEX, self.shift)
        return mask_invalid_labels(labels, logits.shape[2])


@dataclass(frozen=True)
class LogProbabilityHead(Head):
    """The labels' log-probabilities, [batch_size, length], from TRL's fused projection."""

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> Tensor:
        target = align_positions(batch.labels, predictions.shape[1], IGNORE_INDEX)
        segment_ids = batch.align_segment_ids(predictions.shape[1])
        return bdr.weigh_positions(-predictions, target, batch.index, segment_ids=segment_ids)


@dataclass(frozen=True)
class SpanHead(Head):
    """Start and end logits of extractive question answering, [batch_size, length, 2]."""

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> None:
        positions = [batch.inputs[name].flatten() for name in ("start_positions", "end_positions")]
        target = mask_invalid_labels(torch.stack(positions, 1), predictions.shape[1])
        losses = fastbdr.cross_entropy(predictions, target, reduction="none")
        # Positions are not classes, so the logits are no evidence for a noise estimate.
        bdr.record(losses, batch.index, target != IGNORE_INDEX)


@dataclass(frozen=True)
class CTCHead(Head):
    """Logits [batch_size, frame_count, class_count] and an unaligned transcript."""

    blank_index: int

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> None:
        # Subsampling leaves about the same fraction of the frames unpadded as of the input.
        mask = batch.inputs.get("attention_mask")
        fractions = torch.ones(len(predictions)) if mask is None else mask.float().mean(1)
        frame_counts = (fractions * predictions.shape[1]).ceil().long()
        label_counts = (batch.labels >= 0).sum(1)
        log_probs = predictions.log_softmax(2, dtype=torch.float32).transpose(0, 1)
        target = batch.labels[batch.labels >= 0]
        losses = F.ctc_loss(log_probs, target, frame_counts, label_counts, self.blank_index, "none")
        bdr.record(losses / label_counts.clamp(min=1), batch.index)


@dataclass(frozen=True)
class RegressionHead(Head):
    """One real target for each prediction, scored by the squared error."""

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> None:
        target = batch.labels.reshape(predictions.shape).float()
        bdr.record((predictions - target).square(), batch.index, target.isfinite())

    def measure_agreement(self, predictions: Tensor, batch: Batch, gradient: Tensor) -> Tensor:
        return correlate_residual_signs(predictions, batch.labels, gradient)


@dataclass(frozen=True)
class BinaryHead(Head):
    """One binary label for each logit, as in multi-label classification."""

    has_named_classes: bool = False

    def record(self, bdr: BDR, predictions: Tensor, batch: Batch) -> None:
        logits, target = predictions.float(), batch.labels.reshape(predictions.shape).float()
        mask = (target >= 0) & (target <= 1)
        target = target.where(mask, 0)
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        bdr.record(losses, batch.index, mask, logits=logits, target=target)

    def measure_agreement(self, predictions: Tensor, batch: Batch, gradient: Tensor) -> Tensor:
        return correlate_residual_signs(predictions.sigmoid(), batch.labels, gradient)


def get_candidate_heads(logits: Tensor, labels: Any, config: Any) -> tuple[Head, ...]:
    """Return the heads that fit the shapes and the model's `config`, the most likely first."""
    if not isinstance(labels, Tensor):
        raise ValueError(f'each batch must have a tensor "labels", got {type(labels).__name__}')
    if logits.dim() == 4 and labels.dim() == 3 and not labels.is_floating_point():
        return (SegmentationHead(),)
    if logits.numel() == labels.numel():
        match getattr(config, "problem_type", None):
            case "regression":
                return (RegressionHead(),)
            case "multi_label_classification":
                return (BinaryHead(has_named_classes=logits.shape[-1] > 1),)
            case _ if logits.numel() == len(logits):
                return RegressionHead(), BinaryHead()
            case _:
                return BinaryHead(), RegressionHead()
    if logits.dim() == 2 and labels.numel() == len(logits):
        return (ClassificationHead(),)
    if logits.dim() == 3 and labels.dim() == 2 and len(labels) == len(logits):
        if hasattr(config, "ctc_loss_reduction"):
            return (CTCHead(config.pad_token_id),)
        if logits.shape[2] == getattr(config, "num_labels", None):
            return (TokenHead(shift=0),)
        is_vocabulary = logits.shape[2] == getattr(config, "vocab_size", None)
        return TokenHead(0, is_vocabulary or None), TokenHead(1, is_generative=True)
    raise ValueError(
        "labels must hold a class for each row or position of the logits, or a value for each "
        f"logit; got labels {tuple(labels.shape)} and logits {tuple(logits.shape)}"
    )


def mask_invalid_labels(labels: Tensor, class_count: int) -> Tensor:
    """Ignore labels outside [0, `class_count`): the model's loss accepted them, so it did too."""
    labels = labels.long()
    return labels.where((labels >= 0) & (labels < class_count), IGNORE_INDEX)


def align_positions(values: Tensor, length: int, fill_value: int, shift: int = 0) -> Tensor:
    """Right-align `values` to `length` positions, and then shift them left by `shift`.

    Virtual tokens of prompt tuning, and image tokens, precede the labelled positions.
    """
    return F.pad(values, (length - values.shape[1] - shift, shift), value=fill_value)


def correlate_residual_signs(means: Tensor, labels: Tensor, gradient: Tensor) -> Tensor:
    """Count where `gradient` has the sign of the residual, minus where it has the opposite."""
    residuals = means.to(gradient.device) - labels.to(gradient.device).reshape(means.shape).float()
    return (residuals[: len(gradient)].sign() * gradient.sign()).nansum()
