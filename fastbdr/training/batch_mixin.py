"""The methods of `BDR` that a training loop calls for each batch."""

from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling

from fastbdr._torch_compat import is_in_backward, is_in_reentrant_checkpoint
from fastbdr.ops.cross_entropy import cross_entropy
from fastbdr.ops.dispatch import is_capturing
from fastbdr.ops.linear_cross_entropy import compute_linear_cross_entropy
from fastbdr.ops.reduction import cast_loss_dtype
from fastbdr.training.base import BDRBase
from fastbdr.training.indexing import Indices, to_tensor
from fastbdr.training.losses import (
    IGNORE_INDEX,
    compute_binary_cross_entropy,
    compute_cross_entropy,
    compute_unrecorded_cross_entropy,
    record_logits,
    reduce_custom_loss,
)
from fastbdr.training.position_losses import compute_linear_loss, compute_position_weights
from fastbdr.training.sample_store import (
    OBSERVING,
    RECORDED,
    TRAINING,
    TRAINING_UNRECORDED,
)


class BatchMixin(BDRBase):
    """The losses, and the other calls that record a batch or read its weights."""

    def cross_entropy(
        self,
        input: Tensor,
        target: Tensor,
        index: Tensor,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        record: bool = True,
        segment_ids: Tensor | None = None,
        generative: bool | None = None,
    ) -> Tensor:
        """Compute torch's `cross_entropy` without the removed samples, and record the batch.

        Under `no_grad` it is the plain loss and records nothing, so validation can share the code.

        Args:
            input: Logits of shape [batch_size, class_count, ...].
            target: Class indices of shape [batch_size, ...]. With `record=False`, also
                probabilities with the shape of `input`.
            index: The samples' indices, of shape [batch_size].
            weight: Class weights of shape [class_count].
            ignore_index: The target value that contributes no loss.
            reduction: "none", "mean" or "sum". The mean has torch's denominator for the whole
                batch, including removed samples, so gradient accumulation is unaffected.
            label_smoothing: As in torch, from 0 to 1.
            record: False to apply the sample weights without recording, as for mixup.
            segment_ids: For flattened or packed rows, integers with the shape of `target`: the
                entry of `index` that each position belongs to, or −1 for padding.
            generative: Whether the positions are generative text, which is never masked. By
                default, whether there are more than 255 classes. In other samples with many
                positions, `Auto` gives a mislabelled position weight 0.

        Returns:
            The loss, with the shape of `target` for `reduction="none"`.

        Raises:
            IndexError: An index or a class is out of range. A GPU raises it at the next `step`.
            ValueError: The shapes do not match.
        """
        flags = self._start_batch(TRAINING if record else TRAINING_UNRECORDED)
        if flags is None:
            return cross_entropy(
                input, target, weight, None, ignore_index, None, reduction, label_smoothing
            )
        if weight is not None:
            self._store.class_weight = weight
        compute = compute_cross_entropy if record else compute_unrecorded_cross_entropy
        loss = compute(
            self._store,
            flags,
            input,
            target,
            index,
            weight,
            ignore_index,
            reduction,
            label_smoothing,
            segment_ids,
            generative,
        )
        self._finish_batch(flags, input if segment_ids is None else to_tensor(index))
        return loss

    def linear_cross_entropy(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        index: Tensor,
        *,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
        segment_ids: Tensor | None = None,
        dtype: torch.dtype | None = None,
        metrics: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """Compute `fastbdr.linear_cross_entropy` without the removed samples, and record the batch.

        Under `no_grad` it is the plain loss and records nothing.

        Args:
            input: Features of shape [batch_size, ..., feature_count].
            linear_weight: Shape [class_count, feature_count].
            target: Class indices of shape [batch_size, ...], already shifted for a causal model.
            index: The samples' indices, of shape [batch_size].
            linear_bias: Shape [class_count].
            weight: Class weights of shape [class_count].
            reduction: "none", "mean" or "sum", as in `cross_entropy`.
            ignore_index: The target value that contributes no loss. None means −100.
            label_smoothing: As in torch, from 0 to 1.
            options: As in `fastbdr.linear_cross_entropy`.
            segment_ids: For flattened or packed rows, integers with the shape of `target`: the
                entry of `index` that each position belongs to, or −1 for padding.
            dtype: The loss's dtype. By default torch's: that of `input`, or float32 under autocast.
            metrics: A dict that receives two tensors with the shape of `target`, both 0 where it is
                ignored: the predictions' "entropy", and "is_correct" for their argmax.

        Returns:
            The loss, with the shape of `target` for `reduction="none"`.

        Raises:
            IndexError: An index or a class is out of range. A GPU raises it at the next `step`.
            RuntimeError: The shapes or dtypes of the operands do not match.
            ValueError: `target`, `index` or `segment_ids` has the wrong shape.

        Example:
            >>> import torch, fastbdr
            >>> bdr, head = fastbdr.BDR(100), torch.nn.Linear(16, 1000, bias=False)
            >>> hidden, target = torch.randn(2, 12, 16), torch.randint(1000, (2, 12))
            >>> bdr.linear_cross_entropy(hidden, head.weight, target, torch.arange(2)).backward()
        """
        operands = input, linear_weight, target
        arguments: dict[str, Any] = {
            "linear_bias": linear_bias,
            "weight": weight,
            "reduction": reduction,
            "ignore_index": IGNORE_INDEX if ignore_index is None else ignore_index,
            "label_smoothing": label_smoothing,
            "options": options,
            "metrics": metrics,
        }
        flags = self._start_batch(TRAINING)
        if flags is None:
            loss, _ = compute_linear_cross_entropy(*operands, needs_stats=False, **arguments)
        else:
            index = self._store.prepare_index(index, input)
            loss = compute_linear_loss(
                self._store, flags, *operands, index, segment_ids, **arguments
            )
            self._finish_batch(flags, index)
        return cast_loss_dtype(loss, input) if dtype is None else loss.to(dtype)

    def weigh_positions(
        self,
        input: Tensor,
        target: Tensor,
        index: Tensor,
        *,
        ignore_index: int = -100,
        segment_ids: Tensor | None = None,
        generative: bool | None = None,
    ) -> Tensor:
        """Record a batch of tokens or pixels, and return their weights for a loss of your own.

        Under `no_grad` the weights are 1 and nothing is recorded.

        Args:
            input: Logits of shape [batch_size, class_count, ...], or for generative text the
                tokens' losses, with the shape of `target`.
            target: Class indices of shape [batch_size, ...].
            index: The samples' indices, of shape [batch_size].
            ignore_index: The target value of the positions that are not scored.
            segment_ids: As in `cross_entropy`, with the shape of `target`.
            generative: As in `cross_entropy`.

        Returns:
            float32 with the shape of `target`: 0 in a removed sample or at a masked position.

        Raises:
            IndexError: An index or a class is out of range. A GPU raises it at the next `step`.
            ValueError: The shapes do not match.
        """
        flags = self._start_batch(TRAINING)
        if flags is None:
            return torch.ones_like(target, dtype=torch.float32)
        index = self._store.prepare_index(index, input)
        options = ignore_index, segment_ids, generative
        weights = compute_position_weights(self._store, flags, input, target, index, *options)
        self._finish_batch(flags, index)
        return weights

    def binary_cross_entropy_with_logits(
        self,
        input: Tensor,
        target: Tensor,
        index: Tensor,
        weight: Tensor | None = None,
        *,
        pos_weight: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Compute torch's loss of this name without the removed samples, and record the batch.

        Under `no_grad` it is the plain loss and records nothing.

        Args:
            input: Logits of shape [batch_size] or [batch_size, label_count].
            target: Labels from 0 to 1, with the shape of `input`.
            index: The samples' indices, of shape [batch_size].
            weight: Factors of the losses, broadcastable to the shape of `input`.
            pos_weight: Factors of the positive terms, such as one of shape [label_count].
            reduction: "none", "mean" or "sum". The mean divides by the number of all entries.

        Returns:
            The loss, with the shape of `input` for `reduction="none"`.

        Raises:
            IndexError: An index is out of range. A GPU raises it at the next `step`.
            ValueError: The shapes do not match.
        """
        flags = self._start_batch(TRAINING)
        if flags is None:
            return F.binary_cross_entropy_with_logits(
                input, target, weight, reduction=reduction, pos_weight=pos_weight
            )
        if pos_weight is not None:
            self._store.pos_weight = pos_weight
        loss = compute_binary_cross_entropy(
            self._store, flags, input, target, index, weight, pos_weight, reduction
        )
        self._finish_batch(flags, input)
        return loss

    def record(
        self,
        losses: Tensor,
        index: Tensor,
        mask: Tensor | None = None,
        reduction: str = "mean",
        *,
        logits: Tensor | None = None,
        target: Tensor | None = None,
    ) -> Tensor:
        """Record any per-sample loss, and reduce it without the removed samples.

        A high loss alone does not distinguish a wrong label from a hard sample. For a classifier,
        pass `logits` and `target`: their statistics are then recorded instead of `losses`. Under
        `no_grad` nothing is weighted or recorded.

        Args:
            losses: Unreduced losses of shape [batch_size, ...]. A sample's loss is their mean.
            index: The samples' indices, of shape [batch_size].
            mask: False for the entries to omit, with the shape of `losses`.
            reduction: "none", "mean" or "sum".
            logits: Class logits of shape [batch_size, class_count, ...], or binary logits of shape
                [batch_size] or [batch_size, label_count].
            target: Class indices of shape [batch_size, ...], or 0 or 1 for each binary logit.

        Returns:
            The loss to back-propagate, with the shape of `losses` for `reduction="none"`.

        Raises:
            IndexError: An index or a class is out of range. A GPU raises it at the next `step`.
            ValueError: `losses` is a scalar, or the shapes do not match.
        """
        flags = self._start_batch(TRAINING)
        loss = reduce_custom_loss(
            self._store, flags, losses, index, mask, reduction, logits, target
        )
        if flags:
            self._finish_batch(flags, losses)
        return loss

    @torch.no_grad()
    def observe(
        self,
        logits: Tensor | NDArray[Any],
        target: Tensor | NDArray[Any],
        index: Indices,
        *,
        ignore_index: int = -100,
    ) -> None:
        """Record a batch that is not trained on, such as an unmixed pass beside mixup.

        A step with no other batches is an audit of a finished model, on which `Auto` acts at once.

        Args:
            logits: Class logits of shape [batch_size, class_count, ...], or binary logits of shape
                [batch_size] or [batch_size, label_count].
            target: Class indices of shape [batch_size, ...], or a bool for each binary logit.
            index: The samples' indices, of shape [batch_size].
            ignore_index: The target value that contributes no loss.

        Raises:
            IndexError: An index or a class is out of range. A GPU raises it at the next `step`.
            ValueError: `target` holds class probabilities, or the shapes do not match.
        """
        logits = to_tensor(logits)
        target, index = to_tensor(target).to(logits.device), to_tensor(index)
        if target.is_floating_point() and target.dim() > 1 and target.shape[1] > 1:
            raise ValueError(
                f"target must hold class indices, or bool labels, got {target.dtype} of shape "
                f"{tuple(target.shape)}, which may be mixed class probabilities"
            )
        record_logits(self._store, OBSERVING, logits, target, index, None, ignore_index)
        self._store.count_observation()

    def weights(self, index: Tensor, device: torch.device | str | None = None) -> Tensor:
        """Look up the samples' weights, to apply them in your own loss.

        Args:
            index: The samples' indices, of shape [batch_size].
            device: The result's device. By default that of the latest batch.

        Returns:
            The float32 weights of shape [batch_size], 0 for a removed sample.
        """
        return self._store.look_up_weights(index).to(device or self._store.batch_device)

    def _start_batch(self, flags: int) -> int | None:
        """Return `flags` for a training batch, 0 for its recomputation, and None for validation."""
        if is_compiling():
            return flags if torch.is_grad_enabled() else None
        if not (torch.is_grad_enabled() or is_in_reentrant_checkpoint()):
            return None
        if is_in_backward():
            return 0
        if self._runner.batch_interval:
            self._store.apply_deferred_weights()
        return flags

    def _finish_batch(self, flags: int, batch: Tensor) -> None:
        """Count a batch. A compiled or captured batch runs no Python, and waits for `step`."""
        if not flags or is_compiling():
            return
        self._diagnostics.count_rows(batch.shape[0])
        if self._runner.batch_interval and flags & RECORDED and not is_capturing(batch):
            self._runner.batch_count += 1
            if self._runner.is_update_due:
                self._decide_between_steps()

    def _decide_between_steps(self) -> None:
        if self._communicator:
            self._exchange()
        stats = self._store.get_stats()
        self._runner.update_state(stats)
        decision, scores = self._runner.decide(stats), self._runner.get_scores(stats)
        self._store.set_keep_mask(self._apply_overrides(stats, decision, scores), defer=True)
