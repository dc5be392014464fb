"""Lightning runs for test_lightning.py. As a script, it is one of two ranks."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import fastbdr
from fastbdr.integrations.lightning import BDRCallback
from tests import helpers

EPOCH_COUNT = 6
NO_OUTPUT_OPTIONS = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Classifier(pl.LightningModule):
    def __init__(self, bdr):
        super().__init__()
        self.bdr, (self.linear, _) = bdr, helpers.make_model_and_optimizer()
        self.batches, self.validations = [], []

    def training_step(self, batch, _):
        index, (x, y) = batch
        self.batches.append((self.current_epoch, index.tolist()))
        return self.bdr.cross_entropy(self.linear(x), y, index)

    def validation_step(self, batch, _):
        self.validations.append(self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.4)
        total = self.trainer.estimated_stepping_batches
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def run_fit(
    output_directory, bdr_options, resume=None, checkpoint_options=None, worker_count=0, **options
):
    data, _ = helpers.make_blobs(301, noise_rate=0.1)
    bdr = fastbdr.BDR(data, seed=0, **bdr_options)
    checkpoint_callback = ModelCheckpoint(
        output_directory, "{step:03}", save_top_k=-1, **(checkpoint_options or {})
    )
    callbacks = [BDRCallback(bdr), checkpoint_callback]
    trainer = pl.Trainer(
        max_epochs=EPOCH_COUNT,
        callbacks=callbacks,
        accelerator="cpu",
        **NO_OUTPUT_OPTIONS,
        **options,
    )
    model = Classifier(bdr)
    workers = (
        {"num_workers": worker_count, "multiprocessing_context": "fork"} if worker_count else {}
    )
    loader = DataLoader(bdr.dataset, 20, sampler=bdr.sampler, **workers)
    trainer.fit(model, loader, DataLoader(data, 400), ckpt_path=resume)
    return {
        "batches": model.batches,
        "validations": model.validations,
        "keep": bdr.keep,
        "removed_counts": [entry.removed for entry in bdr.history],
        "weight": model.linear.weight.detach(),
        "learning_rate": trainer.optimizers[0].param_groups[0]["lr"]
        if trainer.optimizers
        else None,
    }


if __name__ == "__main__":
    output_directory, options = Path(sys.argv[1]), {"devices": 2, "strategy": "ddp"}
    bdr_options = {"skip_learned": True}
    uninterrupted = run_fit(
        output_directory, bdr_options, checkpoint_options={"every_n_train_steps": 11}, **options
    )
    resumed = run_fit(
        output_directory / "resumed", bdr_options, output_directory / "step=022.ckpt", **options
    )
    torch.save((uninterrupted, resumed), output_directory / f"{torch.distributed.get_rank()}.pt")
