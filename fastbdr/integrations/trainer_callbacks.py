"""The callbacks that `BDRTrainer` adds to the Hugging Face Trainer."""

import math
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fastbdr._extras import require
from fastbdr.integrations.trainer_loader import FullLengthLoader
from fastbdr.training import BDR
from fastbdr.training.schedule import count_scheduler_steps

if TYPE_CHECKING:
    import transformers
else:
    transformers = require("transformers", "transformers")


class BDRStepCallback(transformers.TrainerCallback):
    """Calls `bdr.step()` after each epoch, and counts the steps that a shorter epoch skips.

    The Trainer plans a whole run at its start. With the skipped steps in `global_step`, the
    learning-rate schedule, the progress bar, `max_steps` and the epoch to resume stay as planned.

    Attributes:
        initial_state: loaded into `bdr` whenever the training loop starts, unless it is None.
    """

    def __init__(self, bdr: BDR) -> None:
        self.initial_state: dict[str, Any] | None = None
        self._bdr = bdr
        self._loader: Sized = ()
        self._step_count = 0  # optimiser steps in this epoch
        self._skipped_step_count = 0  # planned steps that the latest optimiser step replaced

    def count_planned_steps(self, args: Any, state: Any) -> int:
        """Return how many steps of the plan the current optimiser step represents."""
        planned_count = count_scheduler_steps(self._step_count + 1, *self._count_epoch_steps(args))
        remaining_count: int = state.max_steps - state.global_step
        return max(min(planned_count, remaining_count), 1)

    def end_round(self) -> None:
        if self._step_count:
            self._bdr.step()
            self._step_count = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loader = kwargs["train_dataloader"]
        if self.initial_state is not None:
            self._bdr.load_state_dict(self.initial_state)
        step_count, full_step_count = self._count_epoch_steps(args)
        planned_count = state.global_step % full_step_count
        self._step_count = math.ceil(planned_count * step_count / full_step_count)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._skipped_step_count = self.count_planned_steps(args, state) - 1
        self._step_count += 1
        for _step in range(self._skipped_step_count):
            state.global_step += 1
            # Logging, an evaluation or a checkpoint may be scheduled for a skipped step.
            transformers.DefaultFlowCallback().on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scheduler = kwargs["lr_scheduler"]
        if not isinstance(scheduler, ReduceLROnPlateau | transformers.optimization.GreedyLR):
            for _ in range(self._skipped_step_count):
                scheduler.step()
        step_count, full_step_count = self._count_epoch_steps(args)
        if step_count < full_step_count:
            state.epoch = state.global_step / full_step_count
        if self._step_count >= step_count:  # before a checkpoint of this step is saved
            self.end_round()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_training_stop:  # a final checkpoint keeps its position in the epoch
            self.end_round()

    def _count_epoch_steps(self, args: Any) -> tuple[int, int]:
        """Return the number of optimiser steps in this epoch, and in an epoch of all samples."""
        batch_count = full_batch_count = len(self._loader)
        if isinstance(self._loader, FullLengthLoader):
            batch_count = self._loader.count_epoch_batches()
        step_count = math.ceil(batch_count / args.gradient_accumulation_steps)
        return step_count, max(math.ceil(full_batch_count / args.gradient_accumulation_steps), 1)


class CompileCallback(transformers.TrainerCallback):
    """Applies `torch.compile` to the model's submodules in place of the whole model.

    In one graph with the loss, the logits would have no gradient of their own to weight.
    """

    def __init__(self, compile_options: dict[str, Any]) -> None:
        self._compile_options = compile_options

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = transformers.modeling_utils.unwrap_model(kwargs["model"])
        self._compile_children(transformers.trainer_utils.unwrap_peft_model(model))

    def _compile_children(self, module: nn.Module) -> None:
        for child in module.children():
            if isinstance(child, nn.ModuleList | nn.ModuleDict):
                self._compile_children(child)
            elif list(child.children()):  # a single layer gains nothing, and may get hooks
                child.compile(**self._compile_options)
