"""BDR under Lightning's Trainer."""

import math
import sys
import warnings
from typing import TYPE_CHECKING, Any

from fastbdr._extras import require
from fastbdr.integrations import get_metrics, join_process_group
from fastbdr.training import BDR
from fastbdr.training.schedule import count_scheduler_steps

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = require("lightning.pytorch", "lightning")


class BDRCallback(pl.Callback):
    """Calls `bdr.step()` after each epoch, logs its counts, and keeps its state in checkpoints.

    A training loader must use `bdr.sampler`, and `training_step` must compute its loss through
    `bdr`. When epochs shrink, validation and per-step learning-rate schedules are rescaled.

    Args:
        bdr: The `BDR` of the training set. It needs no `process_group`.
    """

    def __init__(self, bdr: BDR) -> None:
        self.bdr = bdr
        self._reloader = _LoaderReloader()
        self._planned_batch_count: float = math.inf  # the epoch length that schedules are built on
        self._is_setting_up = False
        self._pending_state: dict[str, Any] | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._is_setting_up = stage == "fit"
        if stage != "fit":
            return
        for name, value in pl_module.hparams.items():
            if isinstance(value, BDR):
                raise ValueError(
                    f"the hyperparameter {name!r} is a BDR, which would put the whole data set "
                    f"into each checkpoint; use save_hyperparameters(ignore={name!r})"
                )
        join_process_group(self.bdr, trainer.world_size)
        if self.bdr.epochs_shrink:  # Lightning reads a loader's length only when it reloads it
            trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._load_pending_state(trainer)  # Tuner exits before `on_fit_start`
        self._reloader.finish(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._planned_batch_count = math.inf
        # The property sets up the loader, unless the run has no planned end.
        if self.bdr.epochs_shrink and trainer.estimated_stepping_batches > 0:
            self._planned_batch_count = trainer.num_training_batches
        self._load_pending_state(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._reloader.finish(trainer)
        if self.bdr.epochs_shrink:  # a resumed run may reload again before its first batch
            self._reloader.prepare(trainer, force=False)
        loop = trainer.fit_loop.epoch_loop
        if loop.restarted_on_train_batch_end and trainer.is_last_batch:
            # After a checkpoint of an epoch's last batch, Lightning skips `on_train_epoch_end`. It
            # resets the batch count only if that has reached the length of the next epoch.
            self._end_epoch(trainer)
            loop.batch_progress.current.completed = sys.maxsize

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._reloader.finish(trainer)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if pl_module.automatic_optimization:
            for _ in range(self._count_skipped_steps(trainer, batch_idx)):
                for config in trainer.lr_scheduler_configs:
                    is_per_step = config.interval == "step" and config.frequency == 1
                    if is_per_step and not config.reduce_on_plateau:
                        pl_module.lr_scheduler_step(config.scheduler, None)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_epoch(trainer)
        metrics = {name: float(value) for name, value in get_metrics(self.bdr).items()}
        pl_module.log_dict(metrics, sync_dist=True)

    def state_dict(self) -> dict[str, Any]:
        if self._pending_state is not None:  # a tuner saves before `on_fit_start`
            return self._pending_state
        self.bdr.synchronize()  # every rank calls this, and one of them writes the file
        return self.bdr.state_dict()

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._pending_state = checkpoint.get("callbacks", {}).get(self.state_key)
        # `configure_optimizers` must first build its schedules on an epoch of all samples.
        if not self._is_setting_up:
            self._load_pending_state(trainer)

    def _load_pending_state(self, trainer: pl.Trainer) -> None:
        state, self._pending_state, self._is_setting_up = self._pending_state, None, False
        if state is None:
            return
        self.bdr.load_state_dict(state)
        if trainer.state.fn == "fit":
            self._reloader.prepare(trainer, force=True)  # workers may have prefetched epoch 0
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def _end_epoch(self, trainer: pl.Trainer) -> None:
        self.bdr.step()
        if self.bdr.epochs_shrink:
            self._reloader.prepare(trainer, force=False)

    def _count_skipped_steps(self, trainer: pl.Trainer, batch_index: int) -> int:
        """Return how many steps of a full epoch this batch's optimiser step replaces, less one."""
        accumulation_steps = trainer.accumulate_grad_batches
        has_stepped = (batch_index + 1) % accumulation_steps == 0 or trainer.is_last_batch
        if (
            not has_stepped
            or not trainer.num_training_batches < self._planned_batch_count < math.inf
        ):
            return 0
        planned_step_count = math.ceil(self._planned_batch_count / accumulation_steps)
        epoch_count = trainer.max_epochs or -1
        if epoch_count == -1 or 0 <= trainer.max_steps < planned_step_count * epoch_count:
            return 0  # `max_steps` ends the run, so no step is skipped
        step_count = math.ceil(trainer.num_training_batches / accumulation_steps)
        return (
            count_scheduler_steps(
                batch_index // accumulation_steps + 1, step_count, planned_step_count
            )
            - 1
        )


class _LoaderReloader:
    """Keeps the validation schedule intact while Lightning reloads the training loaders.

    A reload rejects an integer `val_check_interval` above the new epoch's length, which only
    Lightning can compute for combined loaders. It also restarts a time-based interval.
    """

    def __init__(self) -> None:
        self._saved_attributes: dict[str, Any] = {}

    def prepare(self, trainer: Any, *, force: bool) -> None:
        """Call before a reload; `force` causes one even within an epoch."""
        self.finish(trainer)
        # Lightning compares both with counts, which are never below -1.
        overrides = {"reload_dataloaders_every_n_epochs": -1} if force else {}
        interval = getattr(trainer, "val_check_interval", None)  # unset if it is time-based
        if isinstance(interval, int) and trainer.check_val_every_n_epoch is not None:
            overrides["val_check_interval"] = -1
        names = (*overrides, "_last_val_time")
        self._saved_attributes = {
            name: vars(trainer)[name] for name in names if name in vars(trainer)
        }
        vars(trainer).update(overrides)

    def finish(self, trainer: Any) -> None:
        """Call after the reload; an epoch shorter than the interval is validated at its end."""
        vars(trainer).update(self._saved_attributes)
        if "val_check_interval" in self._saved_attributes:
            trainer.val_check_batch = min(trainer.val_check_interval, trainer.num_training_batches)
        self._saved_attributes = {}
