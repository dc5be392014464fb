"""The loss of a causal language model through `bdr.linear_cross_entropy`, without its logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fastbdr._extras import require
from fastbdr.integrations.heads import IGNORE_INDEX, Batch, align_positions
from fastbdr.training import BDR

if TYPE_CHECKING:
    import transformers
    from transformers.loss import loss_utils
else:
    transformers = require("transformers", "transformers")
    loss_utils = require("transformers.loss.loss_utils", "transformers")


def can_fuse_loss(model: nn.Module, batch: Batch) -> bool:
    """Return whether the logits of a linear head go to the stock causal loss and nowhere else."""
    language_model = transformers.trainer_utils.unwrap_peft_model(model)
    if not type(language_model).forward.__module__.startswith("transformers."):
        return False
    is_generative = isinstance(language_model, transformers.GenerationMixin)
    if not is_generative or language_model.loss_function is not loss_utils.ForCausalLMLoss:
        return False
    head = language_model.get_output_embeddings()
    # Accelerate replaces `forward` on a module that it offloads or places by `device_map`.
    if (
        type(head) is not nn.Linear
        or "forward" in vars(head)
        or type(head.weight) is not nn.Parameter
    ):
        return False
    return _has_exclusive_logits(model, language_model, batch)


def _has_exclusive_logits(model: nn.Module, language_model: Any, batch: Batch) -> bool:
    """Run `model` with sentinel logits, whose NaN reaches the loss through any other use."""
    head = language_model.get_output_embeddings()
    sentinel = head.weight.new_ones(1, 1, head.out_features)
    sentinel[..., 0] = torch.nan
    is_unchanged = []

    def check_logits(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        is_unchanged.append(logits is sentinel and bool((logits[..., 1:] == 1).all()))
        return logits.new_zeros((), dtype=torch.float32)

    model.eval()  # the training step restores the mode
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),  # layer drop draws a number in either mode
        _replace_loss(language_model, check_logits),
        head.register_forward_hook(lambda *_: sentinel, prepend=True),
    ):
        try:
            loss = model(**batch.inputs)["loss"]
        except RuntimeError, ValueError, IndexError, KeyError, TypeError:
            return False  # another use of the logits; an unrelated error recurs in the real step
    return is_unchanged == [True] and bool(loss.isfinite())


@contextmanager
def fuse_loss(
    model: nn.Module, bdr: BDR, batch: Batch, metrics: dict[str, Tensor] | None = None
) -> Iterator[None]:
    """Within the block, `model` computes its loss through `bdr` and returns empty logits.

    `metrics` receives those of `bdr.linear_cross_entropy`, the "mean_loss" and the "label_mask".
    """
    language_model = transformers.trainer_utils.unwrap_peft_model(model)
    head = language_model.get_output_embeddings()

    def compute_loss(  # the signature of ForCausalLMLoss
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORE_INDEX,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        hidden_states = head_inputs.pop()
        length = hidden_states.shape[1]
        if shift_labels is None:
            shift_labels = align_positions(labels, length, ignore_index, shift=1)
        loss = bdr.linear_cross_entropy(
            hidden_states,
            head.weight,
            shift_labels,
            batch.index,
            linear_bias=head.bias,
            ignore_index=ignore_index,
            segment_ids=batch.align_segment_ids(length),
            dtype=torch.float32,
            metrics=metrics,
        )
        label_mask = shift_labels != ignore_index
        if metrics is not None:  # The model may add an auxiliary loss in place.
            metrics.update(mean_loss=loss.clone(), label_mask=label_mask)
        if num_items_in_batch is None:
            return loss
        # Without accumulation this factor is 1, so 16-bit gradients are not rounded a second time.
        factor = label_mask.sum() / num_items_in_batch
        return loss.where(label_mask.any(), 0) * factor

    with _replace_loss(language_model, compute_loss) as head_inputs:
        yield


@contextmanager
def _replace_loss(
    language_model: Any, loss_function: Callable[..., Tensor]
) -> Iterator[list[Tensor]]:
    """Give the head no position to project, and yield the list that collects its real inputs."""
    head_inputs: list[Tensor] = []

    def intercept_input(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        head_inputs.append(args[0])
        return args[0][:, :0]

    original, language_model.loss_function = language_model.loss_function, loss_function
    try:
        with language_model.get_output_embeddings().register_forward_pre_hook(intercept_input):
            yield head_inputs
    finally:
        language_model.loss_function = original
