"""`fastbdr asl`: Rakshit's second study, on the ASL Alphabet or on the user's images."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_uppercase

import torch
from torch import nn

from fastbdr.audit.images import list_images, read_image
from fastbdr.audit.output import create_output_directory
from fastbdr.errors import InputError
from fastbdr.experiments.comparison import (
    ACCURACY,
    EPOCH_COUNT,
    REMOVAL_METRICS,
    Comparison,
    Metric,
)
from fastbdr.experiments.datasets import Split, UserDataset, make_image_dataset
from fastbdr.experiments.settings import Settings
from fastbdr.experiments.study import DisplayMetadata, OptimizerFactory, Study, TrainConfig
from fastbdr.experiments.vgg_features import FEATURE_COUNT, FeatureStore, StoredFeatures
from fastbdr.policies import Periodic
from fastbdr.report import Table

_ASL_CLASS_NAMES = {*ascii_uppercase, "del", "nothing", "space"}
_HIDDEN_SIZE = 64
_QUICK_IMAGES_PER_CLASS = 10
_THUMBNAIL_SIZE = 112
_OPTIMIZERS: dict[str, tuple[str, OptimizerFactory]] = {
    "adam": ("Adam", partial(torch.optim.Adam, lr=1e-4, fused=True)),
    "sgd": ("SGD", partial(torch.optim.SGD, lr=1e-3, momentum=0.9, fused=True)),
}
_ACCURACY_ON_KEPT = Metric("training accuracy on kept samples %", "accuracy_on_kept", 100)
_ACCURACY_ON_ALL = Metric("training accuracy on all samples %", "accuracy_on_all", 100)
_PUBLISHED = {
    ("Adam", ACCURACY): "68.20 / 65.26 / 59.13",
    ("Adam", _ACCURACY_ON_KEPT): "87.26 plain, 99.06 with BDR",
}


def run_asl(settings: Settings, features_path: Path | None) -> None:
    """Run the study. `features_path` overrides the location of the feature cache."""
    if settings.data_path is None:
        raise InputError(
            "--data is required: a directory with one subdirectory of images per class, such as "
            "the ASL Alphabet's training set from Kaggle"
        )
    directory = settings.data_path / "asl_alphabet"
    directory = (directory if directory.is_dir() else settings.data_path).resolve()
    max_per_class = _QUICK_IMAGES_PER_CLASS if settings.quick else None
    all_paths = list_images(directory, settings.output_directory, max_per_class)
    create_output_directory(settings.output_directory)
    features_path = features_path or settings.output_directory / "features.sqlite"
    with closing(FeatureStore(features_path)) as store:
        paths = store.update(all_paths, settings.device)
        data = make_image_dataset(directory, paths)
        metadata = DisplayMetadata(data.class_names, data.ids, lambda i: _read_thumbnail(paths[i]))
        is_asl = set(data.class_names) == _ASL_CLASS_NAMES
        title = "Rakshit's study of the ASL Alphabet" if is_asl else directory.name
        description = f"{len(paths):,} images in {len(data.class_names):,} classes"
        if unreadable_count := len(all_paths) - len(paths):
            description += f", and {unreadable_count:,} unreadable"
        study = Study(title, settings, metadata, partial(_make_tables, is_asl), f"{description}.")
        _run_trials(study, data, partial(_make_classifier, store, paths))


def _run_trials(study: Study, data: UserDataset, make_model: Callable[[Split], nn.Module]) -> None:
    settings = study.settings
    intervals = (4, 2) if settings.quick else (40, 20)
    methods = settings.get_methods([Periodic(every_epochs=interval) for interval in intervals])
    configs = {
        part: TrainConfig(
            name,
            make_model,
            make_optimizer,
            settings.get_epoch_count(100, 5),
            data.batch_size,
            early_stopping=True,
            measure_train_accuracy=True,
        )
        for part, (name, make_optimizer) in _OPTIMIZERS.items()
    }
    scoring_config = replace(configs["adam"], epoch_count=settings.get_epoch_count(25, 5))
    with study.record_results():
        study.score_all_samples(scoring_config, methods, data)
        for seed in settings.seeds:
            for part in settings.parts:
                study.compare_methods(configs[part], methods, data.split(seed), seed)


def _read_thumbnail(path: Path) -> object:
    try:
        return read_image(path, _THUMBNAIL_SIZE)
    except OSError:  # moved or deleted during the study
        return None


def _make_classifier(store: FeatureStore, paths: list[Path], data: Split) -> nn.Module:
    return nn.Sequential(
        StoredFeatures(store, paths, train_indices=data.train_inputs),
        nn.Linear(FEATURE_COUNT, _HIDDEN_SIZE),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(_HIDDEN_SIZE, data.class_count),
    )


def _make_tables(is_asl: bool, results: Comparison) -> list[Table]:
    note = "Published, on 7,830 images: BDR never, every 40 and every 20 epochs." if is_asl else ""
    setups = [name for name, _ in _OPTIMIZERS.values()]
    metrics = [ACCURACY, _ACCURACY_ON_KEPT, _ACCURACY_ON_ALL, EPOCH_COUNT, *REMOVAL_METRICS]
    published = _PUBLISHED if is_asl else {}
    return [results.make_summary_table("With early stopping", setups, metrics, published, note)]
