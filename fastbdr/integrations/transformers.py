"""BDR under the Hugging Face Trainer."""

import os
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from fastbdr._extras import require
from fastbdr._warnings import warn_user
from fastbdr.integrations import get_metrics, join_process_group
from fastbdr.integrations.fused_loss import can_fuse_loss, fuse_loss
from fastbdr.integrations.heads import Batch
from fastbdr.integrations.observer import OutputObserver
from fastbdr.integrations.trainer_callbacks import BDRStepCallback, CompileCallback
from fastbdr.integrations.trainer_loader import (
    INDEX_KEY,
    SEGMENT_IDS_KEY,
    FullLengthLoader,
    IndexedDictCollator,
    get_base_sampler,
    get_worker_options,
)
from fastbdr.training import BDR
from fastbdr.training.indexing import IndexedDataset

if TYPE_CHECKING:
    import accelerate
    import transformers
    from transformers import trainer_jit_checkpoint
else:
    accelerate = require("accelerate", "transformers")
    transformers = require("transformers", "transformers")
    trainer_jit_checkpoint = require("transformers.trainer_jit_checkpoint", "transformers")

STATE_FILE = "fastbdr.pt"


class BDRTrainer(transformers.Trainer):
    """A `transformers.Trainer` that scores each sample and stops training on mislabelled ones.

    The loss stays that of the model, of `compute_loss_func` or of a subclass's `compute_loss`.
    To extend another trainer, list this class first: `class T(BDRTrainer, Seq2SeqTrainer)`.

    Args:
        *args: The positional arguments of `transformers.Trainer`.
        bdr: A `BDR` of the training set, or a callable that builds one from
            `(train_dataset, seed=..., sampler=...)`, such as `partial(BDR, skip_learned=True)`.
            It needs no `process_group`. The instance is available as `self.bdr`.
        **kwargs: The keyword arguments of `transformers.Trainer`.

    Raises:
        ValueError: If `train_dataset` has no length or another one than `bdr`, or if the
            configuration uses model parallelism or a batch sampler.
    """

    model: Any
    train_dataset: Any

    def __init__(
        self, *args: Any, bdr: BDR | Callable[..., BDR] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._validate_configuration()
        self.bdr = self._build_bdr(BDR if bdr is None else bdr)
        join_process_group(self.bdr, self.args.world_size)
        self._untrained_state = None if self.model_init is None else self.bdr.state_dict()
        self._observer: OutputObserver | None = None
        self._is_loss_fused = False
        self._step_callback = BDRStepCallback(self.bdr)
        # First, so that the other callbacks see the corrected state and the completed round.
        self.callback_handler.callbacks.insert(0, self._step_callback)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, trainer_jit_checkpoint.JITCheckpointCallback):
                # At that event BDR has counted a batch that the optimiser has not applied yet, so
                # the checkpoint waits for `on_step_end`.
                vars(callback)["on_pre_optimizer_step"] = self._step_callback.on_pre_optimizer_step
        if self.args.use_liger_kernel:  # its fused loss returns no logits
            options = self.args.liger_kernel_config or {}
            self.args.liger_kernel_config = options | {"fused_linear_cross_entropy": False}

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._observer = None
        self._step_callback.initial_state = self._get_initial_state(resume_from_checkpoint)
        try:
            with self._compile_submodules():
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._step_callback.initial_state = None

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return a loader that Accelerate has not prepared, since `bdr.sampler` shards it."""
        self._validate_sample_count(self.bdr)
        template: Any = super().get_train_dataloader()
        batch_size = template.batch_sampler.batch_size
        if self.accelerator.split_batches:
            batch_size //= self.args.world_size
        return FullLengthLoader(
            IndexedDataset(template.dataset),
            batch_size,
            sampler=self.bdr.sampler,
            collate_fn=IndexedDictCollator(template.collate_fn),
            drop_last=self.args.dataloader_drop_last,
            **get_worker_options(template),
        )

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, FullLengthLoader):
            return dataloader  # `bdr.sampler` resumes from its own position
        return super().get_resumed_dataloader(dataloader, *args, **kwargs)

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = dict(inputs)
        batch = self._extract_batch(inputs)
        with self._attach_bdr(model, batch):
            loss = super().training_step(model, inputs, *args, **kwargs)
        # The Trainer logs the sum of these over the increase of `global_step`.
        return loss * self._step_callback.count_planned_steps(self.args, self.state)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs:  # the summary of a run, which may have stopped within an epoch
            self._step_callback.end_round()
        if "train_loss" in logs or "loss" in logs:
            logs.update(get_metrics(self.bdr))
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model, and into a checkpoint's directory the state of `bdr` as well."""
        super().save_model(output_dir, *args, **kwargs)
        prefix = transformers.trainer_utils.PREFIX_CHECKPOINT_DIR
        if output_dir is not None and Path(output_dir).name == f"{prefix}-{self.state.global_step}":
            self.bdr.synchronize()
            if self.args.should_save:
                Path(output_dir).mkdir(parents=True, exist_ok=True)
                torch.save(self.bdr.state_dict(), Path(output_dir, STATE_FILE))

    def _attach_bdr(self, model: nn.Module, batch: Batch) -> AbstractContextManager[None]:
        """Return a context in which a training step weights and records `batch`."""
        if self._observer is None:
            self._observer = OutputObserver(self.bdr, getattr(self.model, "config", None))
            self._is_loss_fused = self._uses_model_loss() and can_fuse_loss(self.model, batch)
        if self._is_loss_fused:
            return self._fuse_loss(batch)
        # DDP may clone the outputs, so the hook is inside it. DataParallel would replicate it.
        module = model if isinstance(model, nn.DataParallel) else self.model
        return self._observer.observe(module, batch, self.args.device)

    def _fuse_loss(self, batch: Batch) -> AbstractContextManager[None]:
        return fuse_loss(self.model, self.bdr, batch)

    def _has_default_loss(self) -> bool:
        return type(self).compute_loss is transformers.Trainer.compute_loss

    def _uses_model_loss(self) -> bool:
        """Return whether the trainer reads only the loss of one unsharded model."""
        return (
            self._has_default_loss()
            and self.compute_loss_func is None
            and self.label_smoother is None
            and not (self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1)
        )

    def _extract_batch(self, inputs: dict[str, Any]) -> Batch:
        """Remove BDR's entries from `inputs`, and return what scoring needs on the device."""
        if INDEX_KEY not in inputs:
            raise ValueError(
                "get_train_dataloader must return the loader of BDRTrainer, got batches without "
                f"{INDEX_KEY!r}; pass a custom order as BDR(sampler=...)"
            )
        index = inputs.pop(INDEX_KEY)
        inputs |= accelerate.utils.send_to_device(inputs, self.args.device)
        segment_ids: Tensor | None = inputs.pop(SEGMENT_IDS_KEY, None)
        names = ("shift_labels", "labels", *self.label_names)
        labels = next((inputs[name] for name in names if name in inputs), None)
        return Batch(index, dict(inputs), labels, segment_ids)

    def _get_initial_state(self, checkpoint: Any) -> dict[str, Any] | None:
        """Return the state that `bdr` starts `train` with, or None if it keeps its current one."""
        if checkpoint is True and Path(str(self.args.output_dir)).is_dir():
            checkpoint = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        if isinstance(checkpoint, str | os.PathLike):
            path = Path(checkpoint, STATE_FILE)
            if path.exists():
                state: dict[str, Any] = torch.load(path, weights_only=True)
                return state
            warn_user(f"{checkpoint} has no {STATE_FILE}, so the state of BDR is not restored")
        if self._untrained_state is None and self.args.auto_find_batch_size:
            return self.bdr.state_dict()  # each retry restarts the epoch
        return self._untrained_state

    @contextmanager
    def _compile_submodules(self) -> Iterator[None]:
        """Replace Accelerate's compilation of the whole model by `CompileCallback`."""
        plugin = self.accelerator.state.dynamo_plugin
        if plugin.disable or plugin.backend == accelerate.utils.DynamoBackend.NO:
            yield
            return
        self.add_callback(CompileCallback(plugin.to_kwargs()))
        plugin.disable = True
        try:
            yield
        finally:
            plugin.disable = False
            self.remove_callback(CompileCallback)

    def _build_bdr(self, bdr: BDR | Callable[..., BDR]) -> BDR:
        sampler = get_base_sampler(super().get_train_dataloader())
        if sampler is None:
            raise ValueError(
                "the training loader must draw single indices from a sampler, got a batch sampler "
                f"with train_sampling_strategy={self.args.train_sampling_strategy!r}"
            )
        is_shuffle = (
            isinstance(sampler, RandomSampler)
            and not sampler.replacement
            and len(sampler) == len(self.train_dataset)
        )
        if not isinstance(bdr, BDR):
            return bdr(
                self.train_dataset,
                seed=self._get_data_seed(),
                sampler=None if is_shuffle else sampler,
            )
        if not is_shuffle:
            raise ValueError(
                "train_sampling_strategy must be 'random' when bdr is an instance, got a "
                f"{type(sampler).__name__}; pass bdr=functools.partial(BDR, ...) instead"
            )
        self._validate_sample_count(bdr)
        return bdr

    def _get_data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _validate_configuration(self) -> None:
        dataset = self.train_dataset
        if not isinstance(dataset, Sized) or isinstance(dataset, IterableDataset):
            raise ValueError(
                f"train_dataset must be indexable and have a length, got {type(dataset).__name__}"
            )
        sizes = self.get_tp_size(), self.get_cp_size(), self.get_sp_size()
        if max(sizes) > 1:
            raise ValueError(
                f"the tensor, context and sequence parallel sizes must all be 1, got {sizes}"
            )

    def _validate_sample_count(self, bdr: BDR) -> None:
        if bdr.sampler.sample_count != len(self.train_dataset):
            raise ValueError(
                f"bdr has {bdr.sampler.sample_count:,} samples, but train_dataset has "
                f"{len(self.train_dataset):,}"
            )
