"""The benchmark's cases. Each is a task, trained on labels with one kind of noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.quality import datasets, networks, noise, tables
from benchmarks.quality.datasets import Dataset
from benchmarks.quality.training import (
    Task,
    configure_adam,
    configure_sgd,
    keep_rate,
    warm_up_and_decay,
)

NoiseFunction = Callable[[Dataset, torch.Generator], Tensor]


@dataclass(frozen=True)
class Case:
    group: str
    task: Task
    add_noise: NoiseFunction
    is_held_out: bool = False  # to be left out while tuning, and run at the end

    @property
    def is_noisy(self) -> bool:
        return self.add_noise is not noise.keep_labels

    def load(self, seed: int) -> tuple[Dataset, Tensor]:
        """Return the data set with this case's labels, and a mask of the wrong ones."""
        clean = self.task.load()
        labels = self.add_noise(clean, torch.Generator().manual_seed(1000 + seed))
        return replace(clean, y=labels), labels != clean.y


def make_mlp_task(load: Callable[[], Dataset], has_single_output: bool = False) -> Task:
    return Task(
        load, networks.build_mlp, configure_adam(2e-3), 20, 64, keep_rate, has_single_output
    )


def map_classes(load: Callable[[], Dataset], function: Callable[[Tensor], Tensor]) -> Dataset:
    dataset = load()
    return replace(dataset, y=function(dataset.y).long(), test_y=function(dataset.test_y).long())


def make_binary_task(load: Callable[[], Dataset], is_positive: Callable[[Tensor], Tensor]) -> Task:
    return make_mlp_task(partial(map_classes, load, is_positive))


def configure_mlp(*widths: int, dropout: float = 0.0) -> Callable[[int, int], torch.nn.Module]:
    return partial(networks.build_mlp, widths=widths, dropout=dropout)


TASKS = {
    "Letters": Task(datasets.load_letters, configure_mlp(256, 128), configure_adam(3e-3), 40),
    "Underfitted": Task(
        datasets.load_letters, configure_mlp(50, dropout=0.3), configure_adam(3e-3), 40
    ),
    "ASL": Task(datasets.load_asl, configure_mlp(128, dropout=0.5), configure_adam(1e-3), 25),
    "CIFAR-10N": Task(datasets.load_cifar_features, configure_mlp(256), configure_adam(1e-3), 20),
    "MNIST": Task(
        datasets.load_mnist, networks.build_mnist_cnn, configure_sgd(0.01, 0.5), 10, 64, keep_rate
    ),
    "Pooled MNIST": make_mlp_task(datasets.load_pooled_mnist),
    "MNIST parity": make_binary_task(datasets.load_pooled_mnist, lambda y: y % 2),
    "MNIST 3 or not": make_binary_task(datasets.load_pooled_mnist, lambda y: y == 3),
    "Digits": make_mlp_task(datasets.load_digits),
    "Digits under 5": make_binary_task(datasets.load_digits, lambda y: y < 5),
    "Letters A to C": make_binary_task(datasets.load_letters, lambda y: y < 3),
    "Entities": Task(datasets.load_entity_tags, configure_mlp(256), configure_adam(2e-3), 10),
    "CIFAR CNN": Task(
        datasets.load_cifar_images,
        networks.build_cifar_cnn,
        configure_sgd(0.1, 0.9, weight_decay=5e-4),
        20,
        schedule=warm_up_and_decay,
    ),
    "Banking77": Task(
        datasets.load_banking77, networks.TextClassifier, configure_adam(1e-4), 3, 32
    ),
    **{name: make_mlp_task(table.load) for name, table in tables.CLASSIFICATION_TABLES.items()},
    **{
        name: make_mlp_task(table.load, has_single_output=True)
        for name, table in (tables.RARE_CLASS_TABLES | tables.REGRESSION_TABLES).items()
    },
    "Mammography": make_mlp_task(partial(tables.load_stored_table, "mammography"), True),
    "SMS": make_mlp_task(partial(tables.load_stored_table, "sms"), True),
}
NOISES: dict[str, NoiseFunction] = {
    "clean": noise.keep_labels,
    **{f"{rate}%": partial(noise.flip_uniformly, rate / 100) for rate in (5, 10, 20, 40, 80)},
    "pair": partial(noise.flip_to_next_class, 0.3),
    "one class": partial(noise.flip_one_class, 0.4, 3, 8),
    "one-sided": partial(noise.flip_one_class, 0.3, 1, 0),
    "aggre": partial(noise.load_real_labels, "cifar10n.npz", "aggre_label"),
    "random 1": partial(noise.load_real_labels, "cifar10n.npz", "random_label1"),
    "worse": partial(noise.load_real_labels, "cifar10n.npz", "worse_label"),
    **{
        source: partial(noise.load_real_labels, "noisebench.npz", f"{source}_label")
        for source in ("crowd", "llm", "distant")
    },
}

_SYNTHETIC_NOISES = ("clean", "5%", "20%", "40%", "pair")
# Each group's tasks, and each task's noises.
_GROUPS: dict[str, dict[str, tuple[str, ...]]] = {
    "Grid": {
        "Letters": _SYNTHETIC_NOISES,
        "Underfitted": _SYNTHETIC_NOISES,
        "ASL": _SYNTHETIC_NOISES,
        "CIFAR-10N": ("aggre", "random 1", "worse"),
        "MNIST": ("clean", "20%", "pair"),
    },
    "Noise kinds": {
        "Pooled MNIST": ("one class", "80%", "clean"),
        "MNIST parity": ("one-sided", "clean", "20%"),
        "MNIST 3 or not": ("10%", "clean", "one-sided"),
        "Digits": ("20%", "clean", "one class"),
        "Digits under 5": ("one-sided",),
        "Letters A to C": ("clean", "10%"),
        "Entities": ("clean", "crowd", "llm", "distant"),
        "Letters": ("one class", "80%"),
    },
    "Deep networks": {"CIFAR CNN": ("clean", "worse", "random 1"), "Banking77": ("20%", "clean")},
    "Tables": dict.fromkeys(tables.CLASSIFICATION_TABLES, ("clean",)),
    "Rare classes": dict.fromkeys([*tables.RARE_CLASS_TABLES, "Mammography", "SMS"], ("clean",)),
    "Regression": dict.fromkeys(tables.REGRESSION_TABLES, ("clean",)),
    "Noisy tables": dict.fromkeys(
        ["BEPS", "Diamond cut", "Cells", "HPC", "Biopsy", "Olive", "Spam7", "College", "OJ"],
        ("20%",),
    ),
}


def _generate_cases() -> Iterator[tuple[str, Case]]:
    """Outside the grid, every third case of a group is held out."""
    for group, noises_by_task in _GROUPS.items():
        pairs = [(task, name) for task, names in noises_by_task.items() for name in names]
        for number, (task, name) in enumerate(pairs, 1):
            is_held_out = group != "Grid" and number % 3 == 0
            yield f"{task}, {name}", Case(group, TASKS[task], NOISES[name], is_held_out)


CASES = dict(_generate_cases())
