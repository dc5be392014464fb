"""The inputs of the quality benchmark: features, noisy labels and out-of-sample probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neural_network import MLPClassifier

from benchmarks.quality import datasets
from benchmarks.quality.cases import NOISES
from benchmarks.quality.datasets import Dataset
from benchmarks.quality.tables import CLASSIFICATION_TABLES, Table

FOLD_COUNT = 5


@dataclass(frozen=True)
class Case:
    data_name: str
    noise_name: str
    load_dataset: Callable[[], Dataset]
    estimator: BaseEstimator

    @property
    def name(self) -> str:
        return f"{self.data_name}, {self.noise_name}"

    def load(self) -> dict[str, np.ndarray]:
        """Return features, labels, true_labels and pred_probs. The probabilities are cached."""
        dataset = self.load_dataset()
        labels = NOISES[self.noise_name](dataset, torch.Generator().manual_seed(0)).numpy()
        features = dataset.x.numpy()
        path = datasets.get_data_directory() / "audit_cache" / f"{self.name}.npz"
        if not path.exists():
            folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
            pred_probs = cross_val_predict(
                self.estimator, features, labels, cv=folds, method="predict_proba"
            )
            path.parent.mkdir(exist_ok=True)
            np.savez(path, labels=labels, true_labels=dataset.y.numpy(), pred_probs=pred_probs)
        with np.load(path) as arrays:
            return {"features": features, **arrays}


def load_banking77_embeddings() -> Dataset:
    """Return the questions as embeddings of the default text encoder, cached beside the texts."""
    directory, file_name = datasets.get_data_directory(), "banking77_minilm.npz"
    if not (directory / file_name).exists():
        from fastbdr.audit.encoders import TextEncoder

        encoder, arrays = TextEncoder(None, "cpu"), {}
        for part in "train", "test":
            table = pd.read_csv(directory / "banking77" / f"{part}.csv")
            arrays[f"{part}_x"] = encoder.embed(table["text"].tolist())
            arrays[f"{part}_y"] = pd.factorize(table["category"], sort=True)[0]
        np.savez(directory / file_name, **arrays)
    names = "train_x", "train_y", "test_x", "test_y"
    return Dataset(*(datasets.load_array(file_name, name) for name in names))


_SYNTHETIC_NOISES = ("clean", "5%", "20%", "40%", "pair")
_TABLE_NAMES = ("BEPS", "Diamond cut", "Cells", "HPC", "Spam7", "Biopsy")
_DATA_SETS = {
    "Banking77": (load_banking77_embeddings, LogisticRegression(C=10), _SYNTHETIC_NOISES),
    "CIFAR-10N": (
        datasets.load_cifar_features,
        LogisticRegression(),
        ("clean", "aggre", "random 1", "worse"),
    ),
    "Letters": (
        datasets.load_letters,
        RandomForestClassifier(50, random_state=0),
        _SYNTHETIC_NOISES,
    ),
    "MNIST": (
        datasets.load_pooled_mnist,
        MLPClassifier(early_stopping=True, n_iter_no_change=3, random_state=0),
        ("clean", "20%", "pair", "one class"),
    ),
    "Entities": (datasets.load_entity_tags, LogisticRegression(), ("clean", "crowd", "llm")),
    **{
        name: (
            CLASSIFICATION_TABLES[name].load,
            HistGradientBoostingClassifier(early_stopping=True, random_state=0),
            ("clean",),
        )
        for name in _TABLE_NAMES
    },
}
CASES = [
    Case(name, noise_name, load_dataset, estimator)
    for name, (load_dataset, estimator, noise_names) in _DATA_SETS.items()
    for noise_name in noise_names
]

# Tables of 150 to 1,300 rows. The classes of about half of them overlap.
_SMALL_TABLES = {
    "AIS": Table("DAAG", "ais", "sex", ("sport",)),
    "Alzheimer": Table("modeldata", "ad_data", "Class"),
    "Body": Table("openintro", "bdims", "sex"),
    "Crabs": Table("MASS", "crabs", "sex", ("index",)),
    "Drive": Table("ggplot2", "mpg", "drv", ("model", "manufacturer")),
    "Gapminder": Table("gapminder", "gapminder", "continent", ("country",)),
    "Heights": Table("dslabs", "heights", "sex"),
    "Parabolic": Table("modeldata", "parabolic", "class"),
    "Pima": Table("MASS", "Pima.te", "type"),
    "Two classes": Table("modeldata", "two_class_dat", "Class"),
}
SMALL_TABLE_CASES = [
    Case(name, noise_name, table.load, RandomForestClassifier(min_samples_leaf=3, random_state=0))
    for name, table in _SMALL_TABLES.items()
    for noise_name in ("clean", "10%", "20%")
]
