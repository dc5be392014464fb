"""`BDRCallback` with Lightning's other options: combined loaders, validation, tuners, averaging."""

import csv
import threading
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks, loops
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

import fastbdr
from fastbdr.integrations.lightning import BDRCallback
from tests import helpers
from tests.integrations.lightning_runs import NO_OUTPUT_OPTIONS, Classifier

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning:fastbdr"),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]

SAMPLE_COUNT, KEPT_COUNT = 160, 60


class LoadingClassifier(Classifier):
    """Builds its own loaders. Of a batch from combined loaders, it trains on "labelled"."""

    def __init__(self, bdr, dataset, combine=lambda loader: loader):
        super().__init__(bdr)
        self.dataset, self.combine, self.batch_size, self.lr = dataset, combine, 10, 0.4

    def train_dataloader(self):
        return self.combine(DataLoader(self.bdr.dataset, self.batch_size, sampler=self.bdr.sampler))

    def val_dataloader(self):
        return DataLoader(self.dataset, SAMPLE_COUNT)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch["labelled"] if isinstance(batch, dict) else batch, None)


def make_shrinking_model(**options):
    """Return a model whose first epoch has 16 batches, and whose later epochs have 6."""
    dataset, _ = helpers.make_blobs(SAMPLE_COUNT)
    bdr = fastbdr.BDR(dataset, policy=fastbdr.Periodic(every_epochs=100), seed=0)
    bdr.exclude(range(KEPT_COUNT, SAMPLE_COUNT))
    return LoadingClassifier(bdr, dataset, **options)


def make_trainer(output_directory, model, other_callbacks=(), **options):
    defaults = {"max_epochs": 3, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    return pl.Trainer(
        accelerator="cpu",
        default_root_dir=output_directory,
        callbacks=[BDRCallback(model.bdr), *other_callbacks],
        **NO_OUTPUT_OPTIONS | defaults | options,
    )


def count_batches(model):
    return [sum(epoch == number for epoch, _ in model.batches) for number in range(3)]


@pytest.mark.parametrize(
    ("mode", "batch_counts", "validations"),
    [
        ("max_size_cycle", [16, 12, 12], [0, 0, 0, 0, 1, 1, 1, 2, 2, 2]),
        ("min_size", [12, 6, 6], [0, 0, 0, 1, 2]),
    ],
)
def test_combined_loaders_keep_validation_interval(tmp_path, mode, batch_counts, validations):
    def combine(loader):
        return CombinedLoader({"labelled": loader, "unlabelled": DataLoader(range(12))}, mode)

    model = make_shrinking_model(combine=combine)
    trainer = make_trainer(tmp_path, model, val_check_interval=4)
    trainer.fit(model)
    assert (count_batches(model), model.validations) == (batch_counts, validations)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0
    assert trainer.val_check_interval == 4


def test_resume_into_epoch_shorter_than_validation_interval(tmp_path):
    model = make_shrinking_model()
    saving = callbacks.ModelCheckpoint(
        tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True
    )
    make_trainer(tmp_path, model, [saving], enable_checkpointing=True, val_check_interval=8).fit(
        model
    )
    resumed = make_shrinking_model()
    trainer = make_trainer(tmp_path, resumed, val_check_interval=8)
    trainer.fit(resumed, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert (model.validations, resumed.validations) == ([0, 0, 1, 2], [1, 2])
    assert torch.equal(resumed.linear.weight, model.linear.weight)


def test_time_based_validation_spans_reloaded_epochs(tmp_path, monkeypatch):
    """Each batch takes one minute, so no shrunken epoch reaches the interval by itself."""
    model = make_shrinking_model()
    clock = SimpleNamespace(monotonic=lambda: 60.0 * len(model.batches))
    for module in loops.fit_loop, loops.training_epoch_loop, loops.evaluation_loop:
        monkeypatch.setattr(module, "time", clock)
    make_trainer(tmp_path, model, val_check_interval=timedelta(minutes=9)).fit(model)
    assert (count_batches(model), model.validations) == ([16, 6, 6], [0, 1, 2])


@pytest.mark.parametrize(
    "run_tuner",
    [
        lambda tuner, model: tuner.lr_find(model, num_training=40, update_attr=False),
        lambda tuner, model: tuner.scale_batch_size(model, init_val=4, max_trials=2),
    ],
    ids=["lr_find", "scale_batch_size"],
)
@pytest.mark.filterwarnings("ignore:.*bdr.step")
def test_trial_steps_of_tuner_leave_no_trace(tmp_path, run_tuner):
    expected, model = make_shrinking_model(), make_shrinking_model()
    trainer = make_trainer(tmp_path, model)
    run_tuner(Tuner(trainer), model)
    assert model.batches
    assert torch.equal(model.bdr.scores, expected.bdr.scores)
    model.batches, expected.batch_size = [], model.batch_size
    trainer.fit(model)
    make_trainer(tmp_path, expected).fit(expected)
    assert model.batches == expected.batches
    assert torch.equal(model.linear.weight, expected.linear.weight)


@pytest.mark.parametrize(
    "make_callback",
    [callbacks.WeightAveraging, lambda: callbacks.StochasticWeightAveraging(0.1, 1)],
    ids=["WeightAveraging", "StochasticWeightAveraging"],
)
@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
def test_weight_averaging_does_not_copy_dataset(tmp_path, make_callback):
    dataset, _ = helpers.make_blobs(SAMPLE_COUNT)
    dataset.lock = threading.Lock()  # can't be copied
    bdr = fastbdr.BDR(dataset, skip_learned=True)
    model = Classifier(bdr)
    loader = DataLoader(bdr.dataset, 10, sampler=bdr.sampler)
    make_trainer(tmp_path, model, [make_callback()], limit_val_batches=0).fit(model, loader)
    trained_counts = [sum(len(i) for e, i in model.batches if e == epoch) for epoch in range(3)]
    assert [summary.recorded for summary in bdr.history] == trained_counts


def test_counts_reach_logger(tmp_path):
    model, logger = make_shrinking_model(), CSVLogger(tmp_path)
    make_trainer(tmp_path, model, logger=logger).fit(model)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = [
            (float(row["bdr/recorded"]), float(row["bdr/removed"])) for row in csv.DictReader(file)
        ]
    assert rows == [(160, 100), (60, 100), (60, 100)]


def test_bdr_as_hyperparameter_raises_value_error(tmp_path):
    model = make_shrinking_model()
    model.hparams["bdr"] = model.bdr
    with pytest.raises(ValueError, match="save_hyperparameters\\(ignore='bdr'\\)"):
        make_trainer(tmp_path, model).fit(model)
