"""`fastbdr letters`: Rakshit's first study, on Letter Recognition or on the user's table."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_uppercase

import torch
from torch import nn

from fastbdr._extras import require
from fastbdr.audit.output import create_output_directory
from fastbdr.audit.tables.base import ReadOptions
from fastbdr.errors import InputError
from fastbdr.experiments.comparison import (
    ACCURACY,
    ACCURACY_GAIN,
    EPOCH_COUNT,
    REMOVAL_METRICS,
    Comparison,
)
from fastbdr.experiments.datasets import LETTERS_PATH, Split, load_letters
from fastbdr.experiments.models import make_mlp
from fastbdr.experiments.settings import Settings
from fastbdr.experiments.study import DisplayMetadata, Study, TrainConfig
from fastbdr.policies import Periodic
from fastbdr.report import Table

_MODELS = {  # hidden size and input dropout
    "50 units, dropout": (50, 0.3),
    "200 units, dropout": (200, 0.3),
    "200 units": (200, 0),
}
_VALIDATION_SIZE = 2000
_PUBLISHED = {ACCURACY: "78.59 with BDR", ACCURACY_GAIN: "about 1; Dong, 1.5"}

type Parts = dict[str, tuple[list[TrainConfig], Periodic]]  # keyed by the values of --only


def run_letters(settings: Settings, options: ReadOptions, ignore: Sequence[str]) -> None:
    """Run the study. `options` and `ignore` apply to a `--data` table."""
    create_output_directory(settings.output_directory)
    data_path = settings.data_path
    if data_path and not data_path.is_dir():
        _run_on_table(settings, data_path, options, ignore)
        return
    if options != ReadOptions() or ignore:
        raise InputError("--label and the other table options require a table file as --data")
    path = data_path / LETTERS_PATH.name if data_path else LETTERS_PATH
    if data_path and not path.exists():
        raise InputError(f"--data must be a table file, got the directory {data_path}")
    letters = load_letters(path).with_validation(_VALIDATION_SIZE)
    parts = _make_parts(settings, batch_size=128)
    study = Study(
        "Rakshit's study of Letter Recognition",
        settings,
        DisplayMetadata(ascii_uppercase),
        partial(_make_tables, parts, include_published=True),
        "16,000/2,000/2,000 rows, in order.",
    )
    with study.record_results():
        _run_trials(study, parts, lambda seed: letters)


def _run_on_table(
    settings: Settings, path: Path, options: ReadOptions, ignore: Sequence[str]
) -> None:
    user_table = require("fastbdr.experiments.user_table", "studies")
    data, description = user_table.load_table_dataset(path, options, ignore, settings.device)
    parts = _make_parts(settings, data.batch_size)
    make_tables = partial(_make_tables, parts, include_published=False)
    metadata = DisplayMetadata(data.class_names, data.ids)
    study = Study(path.name, settings, metadata, make_tables, description)
    with study.record_results():
        configs, policy = parts["fixed"]
        study.score_all_samples(configs[-1], settings.get_methods([policy]), data)
        _run_trials(study, parts, data.split)


def _run_trials(study: Study, parts: Parts, make_split: Callable[[int], Split]) -> None:
    settings = study.settings
    for seed in settings.seeds:
        for configs, policy in (parts[name] for name in settings.parts):
            methods = settings.get_methods([policy])
            for config in configs:
                study.compare_methods(config, methods, make_split(seed), seed)


def _make_parts(settings: Settings, batch_size: int) -> Parts:
    adam = partial(torch.optim.Adam, lr=1e-3, fused=True)
    epoch_count, max_epoch_count = settings.get_epoch_count(50, 5), settings.get_epoch_count(200, 8)
    fixed = [
        TrainConfig(name, partial(_make_model, *hyperparameters), adam, epoch_count, batch_size)
        for name, hyperparameters in _MODELS.items()
    ]
    halted = [
        replace(c, name=f"{c.name}, halted", epoch_count=max_epoch_count, early_stopping=True)
        for c in fixed
    ]
    return {
        "fixed": (fixed, Periodic(every_epochs=2 if settings.quick else 10)),
        "halted": (halted, Periodic(every_epochs=4 if settings.quick else 50, adaptive=True)),
    }


def _make_model(hidden_size: int, dropout: float, data: Split) -> nn.Module:
    mlp = make_mlp(data.train_inputs.shape[1], hidden_size, data.class_count)
    return nn.Sequential(nn.Dropout(dropout), mlp)


def _make_tables(parts: Parts, results: Comparison, *, include_published: bool) -> list[Table]:
    tables = []
    for configs, _ in parts.values():
        first = configs[0]
        title, metrics = f"{first.epoch_count} epochs", [ACCURACY, ACCURACY_GAIN]
        if first.early_stopping:
            title, metrics = f"Up to {title}", [*metrics, EPOCH_COUNT]
        published = {(first.name, metric): value for metric, value in _PUBLISHED.items()}
        tables.append(
            results.make_summary_table(
                title,
                [config.name for config in configs],
                [*metrics, *REMOVAL_METRICS],
                published if include_published else {},
            )
        )
    return tables
