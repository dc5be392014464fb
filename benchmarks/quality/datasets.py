"""The image, text and feature data sets of the benchmark. Most are read from `FASTBDR_DATA`."""

import os
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Dataset:
    x: Tensor
    y: Tensor
    test_x: Tensor
    test_y: Tensor

    @classmethod
    def split(cls, x: Tensor, y: Tensor, train_count: int) -> "Dataset":
        return cls(x[:train_count], y[:train_count], x[train_count:], y[train_count:])

    @classmethod
    def split_randomly(cls, x: Tensor, y: Tensor, train_fraction: float) -> "Dataset":
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        return cls.split(x[order], y[order], int(len(y) * train_fraction))

    @property
    def is_regression(self) -> bool:
        return self.y.is_floating_point()

    @property
    def class_count(self) -> int:
        return int(max(self.y.max(), self.test_y.max())) + 1

    def standardize(self, per_feature: bool = True) -> "Dataset":
        """Subtract the training set's mean, and divide by its overall standard deviation."""
        x, test_x = self.x.float(), self.test_x.float()
        mean = x.mean(0) if per_feature else x.mean()
        scale = (x - mean).std()
        return replace(self, x=(x - mean) / scale, test_x=(test_x - mean) / scale)

    def to(self, device: str) -> "Dataset":
        return Dataset(*(tensor.to(device) for tensor in vars(self).values()))


def get_data_directory() -> Path:
    return Path(os.environ["FASTBDR_DATA"])


@cache
def load_array(file_name: str, array_name: str) -> Tensor:
    with np.load(get_data_directory() / file_name) as arrays:
        return torch.from_numpy(arrays[array_name])


@cache
def load_letters() -> Dataset:
    from fastbdr.experiments import datasets

    split = datasets.load_letters()
    return Dataset(split.train_inputs, split.train_labels, split.test_inputs, split.test_labels)


@cache
def load_digits() -> Dataset:
    from sklearn import datasets

    x, y = map(torch.from_numpy, datasets.load_digits(return_X_y=True))
    return Dataset.split_randomly(x, y, 0.75).standardize()


@cache
def load_mnist() -> Dataset:
    from torchvision.datasets import MNIST

    train, test = (MNIST(get_data_directory(), train=is_train) for is_train in (True, False))
    dataset = Dataset(train.data[:, None], train.targets, test.data[:, None], test.targets)
    return dataset.standardize(per_feature=False)


@cache
def load_pooled_mnist() -> Dataset:
    """Return 8,000 training images and the test set, pooled to 14x14 and flattened."""
    mnist = load_mnist()
    x, test_x = (F.avg_pool2d(images, 2).flatten(1) for images in (mnist.x[-8000:], mnist.test_x))
    return Dataset(x, mnist.y[-8000:].clone(), test_x, mnist.test_y)


@cache
def load_asl() -> Dataset:
    """Return the ASL Alphabet photos as VGG16's 512x2x2 feature maps, cached beside the photos."""
    from fastbdr.audit.images import list_images
    from fastbdr.experiments.datasets import make_image_dataset
    from fastbdr.experiments.vgg_features import FeatureStore

    directory = (get_data_directory() / "asl_alphabet").resolve()
    with closing(FeatureStore(directory.with_name("asl_vgg16.sqlite"))) as store:
        paths = store.update(list_images(directory))
        x = store.read(paths).permute(0, 3, 1, 2).flatten(1)
    return Dataset.split_randomly(x, make_image_dataset(directory, paths).labels, 0.8).standardize()


def _label_cifar(x: Tensor, test_x: Tensor) -> Dataset:
    y, test_y = (load_array("cifar10n.npz", name).long() for name in ("clean_label", "test_label"))
    return Dataset(x, y[: len(x)], test_x, test_y)


@cache
def load_cifar_features() -> Dataset:
    features = (load_array("cifar10n.npz", f"{part}_features") for part in ("train", "test"))
    return _label_cifar(*features).standardize()


@cache
def load_cifar_images(train_count: int = 20_000) -> Dataset:
    """Decode the mosaics, which are 100 images wide, to [N, 3, 32, 32]."""

    def decode_mosaic(part: str) -> Tensor:
        pixels = torch.from_numpy(
            np.array(Image.open(get_data_directory() / f"cifar10_{part}.jpg"))
        )
        return pixels.view(-1, 32, 100, 32, 3).permute(0, 2, 4, 1, 3).reshape(-1, 3, 32, 32)

    dataset = _label_cifar(decode_mosaic("train")[:train_count], decode_mosaic("test"))
    return dataset.standardize(per_feature=False)


@cache
def load_entity_tags() -> Dataset:
    """Return NoiseBench's words as samples; the first 3,700 sentences are the training set."""
    x, y = (load_array("noisebench.npz", name) for name in ("features", "clean_label"))
    train_count = int(load_array("noisebench.npz", "sentence_length")[:3700].sum())
    return Dataset.split(x, y.long(), train_count).standardize()


@cache
def load_banking77() -> Dataset:
    """Return the questions as token ids, padded with 0 to 48 tokens."""
    from transformers import AutoTokenizer

    directory = get_data_directory() / "banking77"
    train, test = (pd.read_csv(directory / f"{part}.csv") for part in ("train", "test"))
    table = pd.concat([train, test])
    tokens = AutoTokenizer.from_pretrained(TEXT_ENCODER)(
        list(table["text"]), padding=True, truncation=True, max_length=48, return_tensors="pt"
    )
    labels = torch.from_numpy(pd.factorize(table["category"], sort=True)[0])
    return Dataset.split(tokens["input_ids"], labels, len(train))
