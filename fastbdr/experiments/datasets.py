"""The studies' data sets, as in-memory tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastbdr import _native
from fastbdr._extras import require
from fastbdr.audit.images import get_class_names
from fastbdr.errors import InputError

# Installed beside the native module, which in an editable install is not beside this file.
LETTERS_PATH = Path(_native.__file__).parent / "data/letter-recognition/letter-recognition.data"

_HELD_OUT_FRACTION = 0.1  # of each class, for the validation set and again for the test set
_MIN_CLASS_SIZE = 3  # one sample for each of the three sets
_MIN_STEPS_PER_EPOCH = 32


def _make_empty_tensor() -> Tensor:
    return torch.empty(0, dtype=torch.int64)


@dataclass(frozen=True)
class Split:
    """Training, test and validation sets. Inputs are [N, ...], and labels are int64 [N]."""

    train_inputs: Tensor
    train_labels: Tensor
    test_inputs: Tensor
    test_labels: Tensor
    validation_inputs: Tensor = field(default_factory=_make_empty_tensor)
    validation_labels: Tensor = field(default_factory=_make_empty_tensor)
    test_indices: Tensor | None = None  # of the test samples, in the source `UserDataset`

    @property
    def class_count(self) -> int:
        """One more than the largest training or test label."""
        return int(torch.cat([self.train_labels, self.test_labels]).max()) + 1

    def to(self, device: str) -> Split:
        """Move every tensor to `device`."""
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return Split(**{name: tensor.to(device) for name, tensor in tensors.items()})

    def truncate(self, train_size: int, test_size: int) -> Split:
        """Keep the first `train_size` training samples and the first `test_size` test samples."""
        return Split(
            self.train_inputs[:train_size],
            self.train_labels[:train_size],
            self.test_inputs[:test_size],
            self.test_labels[:test_size],
        )

    def with_validation(self, size: int) -> Split:
        """Move the first `size` test samples to the validation set."""
        inputs, labels = self.test_inputs, self.test_labels
        train = self.train_inputs, self.train_labels
        return Split(*train, inputs[size:], labels[size:], inputs[:size], labels[:size])

    def standardize(self, *, per_feature: bool) -> Split:
        """Subtract the training mean, and divide by the overall training standard deviation."""
        train, test = self.train_inputs.float(), self.test_inputs.float()
        mean = train.mean(0) if per_feature else train.mean()
        std = (train - mean).std()
        return replace(self, train_inputs=(train - mean) / std, test_inputs=(test - mean) / std)

    def with_flipped_labels(self, fraction: float, seed: int) -> Split:
        """Add symmetric noise: give `fraction` of the training labels a random other class."""
        generator = torch.Generator().manual_seed(seed)
        labels = self.train_labels.clone()
        indices = torch.randperm(len(labels), generator=generator)[: round(fraction * len(labels))]
        shift = torch.randint(1, self.class_count, indices.shape, generator=generator)
        labels[indices] = (labels[indices] + shift) % self.class_count
        return replace(self, train_labels=labels)


@dataclass(frozen=True)
class UserDataset:
    """The samples of a `--data` table or directory, in input order and not yet split."""

    inputs: Tensor
    labels: Tensor
    class_names: list[str]
    ids: list[str]

    def __post_init__(self) -> None:
        if (size := int(self.labels.bincount().max())) < _MIN_CLASS_SIZE:
            raise InputError(
                f"the largest class must have at least {_MIN_CLASS_SIZE} samples, got {size}"
            )

    @property
    def batch_size(self) -> int:
        """128, reduced on a small data set so that an epoch has enough optimizer steps."""
        return min(128, max(8, len(self.labels) // _MIN_STEPS_PER_EPOCH))

    def as_training_set(self) -> Split:
        """Return a split that trains on every sample and has no test set."""
        return Split(self.inputs, self.labels, self.inputs[:0], self.labels[:0])

    def split(self, seed: int) -> Split:
        """Return a stratified 80/10/10 split. A class of under three samples is only trained on."""
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(seed))
        order = order[self.labels[order].argsort(stable=True)]
        class_splits = []
        for indices in order.split(self.labels.bincount().tolist()):
            size = len(indices)
            held_out = max(1, round(_HELD_OUT_FRACTION * size)) if size >= _MIN_CLASS_SIZE else 0
            class_splits.append(indices.split([size - 2 * held_out, held_out, held_out]))
        train, test, validation = (torch.cat(part) for part in zip(*class_splits, strict=True))
        x, y = self.inputs, self.labels
        return Split(x[train], y[train], x[test], y[test], x[validation], y[validation], test)


def make_image_dataset(directory: Path, paths: Sequence[Path]) -> UserDataset:
    """Label images by subdirectory. The inputs are indices into `paths`, for `StoredFeatures`."""
    names = get_class_names(directory, paths)
    class_indices = {name: index for index, name in enumerate(dict.fromkeys(names))}
    labels = torch.tensor([class_indices[name] for name in names])
    ids = [str(path.relative_to(directory)) for path in paths]
    return UserDataset(torch.arange(len(paths)), labels, list(class_indices), ids)


def load_letters(path: Path = LETTERS_PATH) -> Split:
    """Load Letter Recognition: the first 16,000 rows for training, the last 4,000 for testing."""
    rows = np.loadtxt(
        path, np.int64, delimiter=",", converters={0: lambda name: ord(name) - ord("A")}
    )
    train, test = torch.from_numpy(rows).split(16_000)
    split = Split(train[:, 1:], train[:, 0].clone(), test[:, 1:], test[:, 0].clone())
    return split.standardize(per_feature=True)


def load_mnist(directory: Path | None) -> Split:
    """Load MNIST as [N, 1, 28, 28] from `directory`, or download it to the user's cache."""
    datasets = require("torchvision.datasets", "studies")
    root = directory or require("platformdirs", "studies").user_cache_path("fastbdr")
    try:
        train, test = (
            datasets.MNIST(root, train=is_train, download=not directory)
            for is_train in (True, False)
        )
    except (RuntimeError, ValueError, AssertionError) as error:  # depends on the corruption
        if not directory:
            cause = "the MNIST download failed"
        elif (directory / "MNIST/raw").is_dir():
            cause = f"a file in {directory / 'MNIST/raw'} is missing, compressed or corrupt"
        else:
            cause = f"{directory} has no MNIST/raw directory"
        raise InputError(
            f"{cause}; --data must be a directory with the four uncompressed idx files in MNIST/raw"
        ) from error
    split = Split(train.data[:, None], train.targets, test.data[:, None], test.targets)
    return split.standardize(per_feature=False)
