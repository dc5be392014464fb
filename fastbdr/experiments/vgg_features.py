"""An SQLite cache of VGG16 feature maps, which training reads one batch at a time."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastbdr._extras import require
from fastbdr.audit.images import iter_readable_images, read_image
from fastbdr.errors import InputError

_IMAGE_SIZE = 64
_MAP_SHAPE = (2, 2, 512)
_POOLED_SIZE = 7
FEATURE_COUNT = _POOLED_SIZE**2 * _MAP_SHAPE[-1]

_MODEL_NAME = "timm/vgg16.tv_in1k"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH_SIZE = 32
_NORMALIZATION_SAMPLE_COUNT = 2048
# The table name carries the format version.
_TABLE_NAME = "vgg16_64px_v1"


class FeatureStore:
    """Caches each image's map until its file changes. Commits per batch, so a run can resume."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._database = sqlite3.connect(path, timeout=60)
            self._database.execute(
                f"CREATE TABLE IF NOT EXISTS {_TABLE_NAME} "
                "(path BLOB PRIMARY KEY, stamp TEXT, map BLOB)"
            )
        except sqlite3.Error as error:
            raise self._make_database_error(error) from error

    def close(self) -> None:
        """Close the database."""
        self._database.close()

    def update(self, paths: Sequence[Path], device: str = "cpu") -> list[Path]:
        """Extract the maps of new and modified images, and return the readable `paths`."""
        try:
            stored = dict(self._database.execute(f"SELECT path, stamp FROM {_TABLE_NAME}"))
            deleted_keys = [(key,) for key in stored if not Path(os.fsdecode(key)).exists()]
            with self._database:
                self._database.executemany(
                    f"DELETE FROM {_TABLE_NAME} WHERE path = ?", deleted_keys
                )
            stale = [path for path in paths if stored.get(_get_key(path)) != _get_fingerprint(path)]
            unreadable = set(stale).difference(self._extract_maps(stale, device))
        except sqlite3.Error as error:
            raise self._make_database_error(error) from error
        return [path for path in paths if path not in unreadable]

    def read(self, paths: Iterable[Path]) -> Tensor:
        """Return the cached maps, as float32 [len(paths), 2, 2, 512]."""
        query = f"SELECT map FROM {_TABLE_NAME} WHERE path = ?"
        maps = (self._database.execute(query, (_get_key(path),)).fetchone()[0] for path in paths)
        return torch.frombuffer(bytearray().join(maps), dtype=torch.float32).view(-1, *_MAP_SHAPE)

    @torch.no_grad()
    def _extract_maps(self, paths: Sequence[Path], device: str) -> Iterator[Path]:
        readable, network = iter_readable_images(paths, _read_with_fingerprint, "VGG16"), None
        for batch in batched(readable, _BATCH_SIZE, strict=False):
            network = network or _load_vgg16().to(device)
            batch_paths, contents = zip(*batch, strict=True)
            fingerprints, pixels = zip(*contents, strict=True)
            images = torch.from_numpy(np.stack(pixels)) / 255
            images = (images - torch.tensor(_IMAGENET_MEAN)) / torch.tensor(_IMAGENET_STD)
            maps = network(images.to(device).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).cpu().numpy()
            with self._database:
                self._database.executemany(
                    f"INSERT OR REPLACE INTO {_TABLE_NAME} VALUES (?, ?, ?)",
                    zip(
                        map(_get_key, batch_paths),
                        fingerprints,
                        (m.tobytes() for m in maps),
                        strict=True,
                    ),
                )
            yield from batch_paths

    def _make_database_error(self, error: sqlite3.Error) -> InputError:
        return InputError(
            f"--features must be a writable SQLite database, got {self._path} ({error})"
        )


class StoredFeatures(nn.Module):
    """Maps image indices [N] to features [N, 25088], standardized on `train_indices`.

    The features are VGG16's fixed pooling of a 2×2 map to 7×7, so only the map is stored.
    """

    mean: Tensor

    def __init__(self, store: FeatureStore, paths: Sequence[Path], train_indices: Tensor) -> None:
        super().__init__()
        self._store, self._paths = store, paths
        maps = self._read_maps(
            train_indices[torch.randperm(len(train_indices))[:_NORMALIZATION_SAMPLE_COUNT]]
        )
        self.register_buffer("mean", maps.mean(0))
        self._std = float((maps - self.mean).std()) or 1.0

    def forward(self, indices: Tensor) -> Tensor:
        maps = (self._read_maps(indices).to(self.mean.device) - self.mean) / self._std
        pooled = F.adaptive_avg_pool2d(maps.permute(0, 3, 1, 2), _POOLED_SIZE)
        return pooled.permute(0, 2, 3, 1).flatten(1)

    def _read_maps(self, indices: Tensor) -> Tensor:
        return self._store.read(self._paths[index] for index in indices.tolist())


def _get_key(path: Path) -> bytes:
    return os.fsencode(path.absolute())


def _get_fingerprint(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:  # reading the file reports the error
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_with_fingerprint(path: Path) -> tuple[str, NDArray[np.uint8]]:
    # The fingerprint is taken first, so that a concurrent write invalidates the cached map.
    return _get_fingerprint(path), read_image(path, _IMAGE_SIZE)


def _load_vgg16() -> nn.Module:
    hub, safetensors = require("huggingface_hub", "studies"), require("safetensors", "studies")
    vgg = require("torchvision.models.vgg", "studies")
    try:
        file = hub.hf_hub_download(_MODEL_NAME, "model.safetensors")
    except Exception as error:  # from the hub's client, or from any library under it
        raise InputError(
            f"cannot download {_MODEL_NAME} ({type(error).__name__}); check the connection and try "
            "again, or set HF_HOME to a Hugging Face cache that has it"
        ) from error
    network: nn.Module = vgg.make_layers(vgg.cfgs["D"])
    with safetensors.safe_open(file, "pt") as weights:
        network.load_state_dict(
            {name: weights.get_tensor(f"features.{name}") for name in network.state_dict()}
        )
    return network.to(memory_format=torch.channels_last)
