"""`fastbdr mnist`: Dong's timing comparison."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastbdr.audit.output import create_output_directory
from fastbdr.experiments import mnist_trees
from fastbdr.experiments.comparison import (
    ACCURACY,
    INFERENCE_TIME,
    REMOVAL_METRICS,
    TRAINING_TIME,
    Comparison,
    Metric,
)
from fastbdr.experiments.datasets import load_mnist
from fastbdr.experiments.models import make_dong_cnn
from fastbdr.experiments.settings import Settings
from fastbdr.experiments.study import DisplayMetadata, OptimizerFactory, Study, TrainConfig
from fastbdr.ops.threshold import analyze
from fastbdr.policies import Periodic
from fastbdr.report import Table

_LEARNING_RATE, _MOMENTUM = 0.01, 0.5
_SGD, _ADAM, _RMSPROP = "CNN, SGD", "CNN, Adam", "CNN, RMSprop"
_OPTIMIZERS: dict[str, OptimizerFactory] = {
    _SGD: partial(torch.optim.SGD, lr=_LEARNING_RATE, momentum=_MOMENTUM),
    _ADAM: partial(torch.optim.Adam, lr=_LEARNING_RATE, betas=(_MOMENTUM, 0.999), fused=True),
    _RMSPROP: partial(torch.optim.RMSprop, lr=_LEARNING_RATE, momentum=_MOMENTUM),
}
_QUICK_SIZES = 3000, 1000
_BARS = " ▁▂▃▄▅▆▇█"

_MEAN_ACCURACY = Metric("mean over the epochs %", "mean_accuracy", 100)
_EPOCH_METRICS = (
    Metric("Training time, s", "training_seconds"),
    Metric("Samples seen", "samples_seen", decimals=0),
    Metric("Inference time, ms per image", "inference_seconds_per_sample", 1e3, 4),
    Metric("Test accuracy %", "accuracy", 100),
)
_PUBLISHED = {
    (_SGD, ACCURACY): "94 rising to 98",
    (_SGD, _MEAN_ACCURACY): "96.9 plain, 97.0 with BDR",
    (_SGD, TRAINING_TIME): "607.7 plain, 423.4 with BDR",
    (_SGD, INFERENCE_TIME): "0.77 and 0.80",
}
_PUBLISHED_OPTIMIZERS = {
    (_SGD, _MEAN_ACCURACY): "97.2",
    (_ADAM, _MEAN_ACCURACY): "about 97",
    (_RMSPROP, _MEAN_ACCURACY): "10.5",
}


def run_mnist(settings: Settings) -> None:
    """Run the parts of the study that `settings.parts` selects."""
    create_output_directory(settings.output_directory)
    if "trees" in settings.parts:
        mnist_trees.require_libraries()
    data = load_mnist(settings.data_path)
    if settings.quick:
        data = data.truncate(*_QUICK_SIZES)
    methods = settings.get_methods([Periodic(every_epochs=2)])
    without_skipping = [method for method in methods if not method.skip_learned]
    sgd, *other_configs = (
        TrainConfig(
            name,
            lambda _: make_dong_cnn(),
            optimizer,
            settings.get_epoch_count(10, 2),
            batch_size=64,
        )
        for name, optimizer in _OPTIMIZERS.items()
    )
    metadata = DisplayMetadata(
        (), None, data.train_inputs.__getitem__, data.test_inputs.__getitem__
    )
    description = (
        f"{len(data.train_labels):,} digits to train on, and {len(data.test_labels):,} to test."
    )
    study = Study(
        "Dong's study of MNIST", settings, metadata, _make_tables, description, log_interval=1
    )
    with study.record_results():
        for seed in settings.seeds:
            if "sgd" in settings.parts:
                study.compare_methods(sgd, methods, data, seed)
            for config in other_configs if "optimizers" in settings.parts else ():
                study.compare_methods(config, without_skipping, data, seed)
            if "trees" in settings.parts:
                mnist_trees.run_trials(study, without_skipping, data, seed)


def _make_tables(results: Comparison) -> list[Table]:
    summary_metrics = [ACCURACY, _MEAN_ACCURACY, TRAINING_TIME, INFERENCE_TIME, *REMOVAL_METRICS]
    optimizers = list(_OPTIMIZERS) if results.get_trials(_ADAM) else []
    return [
        *(
            results.make_epoch_table(metric.title, _SGD, metric.summarize)
            for metric in _EPOCH_METRICS
        ),
        results.make_epoch_table(
            "Loss histogram",
            _SGD,
            _format_histogram,
            "From 1e-6 to 16 on a log scale, over all seeds. A * marks a second peak on a linear "
            "scale. Published: none right_max the first epoch.",
        ),
        results.make_summary_table("The CNN, with SGD", [_SGD], summary_metrics, _PUBLISHED),
        results.make_summary_table(
            "Optimizers at equal learning rate and momentum",
            optimizers,
            [ACCURACY, _MEAN_ACCURACY, *REMOVAL_METRICS],
            _PUBLISHED_OPTIMIZERS,
        ),
        *mnist_trees.make_tables(results, _SGD),
    ]


def _format_histogram(seed_metrics: list[dict[str, Any]]) -> str:
    if "histogram" not in seed_metrics[0]:
        return ""
    counts = np.sum([epoch["histogram"] for epoch in seed_metrics], axis=0)
    heights = np.sqrt(np.add.reduceat(counts, range(0, 48, 3)))
    bars = np.ceil(8 * heights / (heights.max() or 1)).astype(int)
    return "".join(_BARS[bar] for bar in bars) + ("*" if has_second_peak(counts) else " ")


def has_second_peak(counts: NDArray[np.integer]) -> bool:
    """Return whether the loss density falls and then rises, by three standard errors each."""
    widths = np.diff([0, *analyze([1.0]).bin_edges[1:]])
    density, error = np.divide(counts, widths), 3 * np.sqrt(np.add(counts, 1)) / widths
    lower, upper = density - error, density + error
    left_max, right_max = np.maximum.accumulate(lower), np.maximum.accumulate(lower[::-1])[::-1]
    return bool((upper < np.minimum(left_max, right_max)).any())
