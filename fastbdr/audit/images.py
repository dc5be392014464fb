"""Reads a directory of images that has one subdirectory per class."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbdr._extras import require
from fastbdr.audit.output import ARCHIVE_DIRECTORY_NAME
from fastbdr.errors import InputError
from fastbdr.report.thumbnails import convert_to_rgb

_SYSTEM_FILE_NAMES = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
_SPLIT_NAME = re.compile(
    r"(.*[-_ ])?(train(ing)?|test(ing)?|val|valid|validation)([-_ ]?set)?", re.IGNORECASE
)


def list_images(
    directory: Path, output_directory: Path | None = None, max_per_class: int | None = None
) -> list[Path]:
    """List the files of each class, at any depth, sorted by path.

    Args:
        directory: Has one subdirectory per class.
        output_directory: Excluded from the listing, as are hidden and system files.
        max_per_class: If given, the size of an evenly spaced subsample of each class.

    Returns:
        The paths, including any that are not readable images.

    Raises:
        InputError: `directory` has fewer than two classes, or holds train and test splits.
    """
    if not directory.is_dir():
        raise InputError(f"expected a directory with one subdirectory per class, got {directory}")
    excluded = []
    if output_directory:
        excluded = [output_directory.resolve(), output_directory.resolve() / ARCHIVE_DIRECTORY_NAME]
    subdirectories = (entry for entry in sorted(directory.iterdir()) if entry.is_dir())
    class_files = {
        entry: paths for entry in subdirectories if (paths := _list_files(entry, excluded))
    }
    splits = [entry for entry in class_files if _SPLIT_NAME.fullmatch(entry.name)]
    if len(splits) > 1 and any(map(_has_subdirectories, splits)):
        largest = max(splits, key=lambda entry: len(class_files[entry]))
        raise InputError(
            f"{directory} has the splits {' and '.join(entry.name for entry in splits)} instead "
            f"of classes; pass one split, such as {largest}"
        )
    if len(class_files) < 2:
        hint = "".join(
            f"; pass an inner directory, such as {entry}"
            for entry in class_files
            if _has_subdirectories(entry)
        )
        raise InputError(
            f"{directory} must have one subdirectory of images for each of at least 2 classes, "
            f"got {len(class_files)}{hint}"
        )
    return [
        path
        for paths in class_files.values()
        for path in (_subsample_images(paths, max_per_class) if max_per_class else paths)
    ]


def get_class_names(directory: Path, paths: Iterable[Path]) -> list[str]:
    """Return each readable image's label: the name of its top-level subdirectory."""
    names = [path.relative_to(directory).parts[0] for path in paths]
    if (class_count := len(set(names))) < 2:
        raise InputError(
            f"{directory} must have readable images in at least 2 classes, got {class_count}"
        )
    return names


def open_image(path: Path, min_size: int) -> Any:
    """Decode an image to a Pillow RGB image, with its EXIF orientation applied.

    A large JPEG is decoded at a reduced scale, of at least `min_size` pixels per side.
    """
    if not path.is_file():
        raise OSError("not a regular file")
    with require("PIL.Image", "audit").open(path) as image:
        image.draft(None, (min_size, min_size))
        return convert_to_rgb(require("PIL.ImageOps", "audit").exif_transpose(image))


def read_image(path: Path, size: int) -> NDArray[np.uint8]:
    """Decode an image and resize it to [size, size, 3], ignoring its aspect ratio."""
    return np.asarray(open_image(path, 4 * size).resize((size, size)))


def iter_readable_images[T](
    paths: Iterable[Path], read: Callable[[Path], T], description: str
) -> Iterator[tuple[Path, T]]:
    """Yield `(path, read(path))` with a progress bar. Unreadable files are reported and skipped."""
    tqdm = require("tqdm", "audit").tqdm
    for path in tqdm(paths, description, unit=" images", mininterval=1, delay=1):
        try:
            image = read(path)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # Pillow's decoders raise many exception types
            tqdm.write(f"Skipped the unreadable file {path}: {error}", sys.stderr)
        else:
            yield path, image


def _list_files(directory: Path, excluded: list[Path]) -> list[Path]:
    paths: list[Path] = []
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_error):
        if _is_hidden(Path(parent).name) or Path(parent) in excluded:
            subdirectories.clear()
            continue
        # A symlink to a directory is not followed. It is listed, to be reported as unreadable.
        symlinks = [name for name in subdirectories if Path(parent, name).is_symlink()]
        paths += [Path(parent, name) for name in names + symlinks if not _is_hidden(name)]
    return sorted(paths)


def _has_subdirectories(directory: Path) -> bool:
    return any(entry.is_dir() and not _is_hidden(entry.name) for entry in directory.iterdir())


def _subsample_images(paths: list[Path], count: int) -> list[Path]:
    """Select `count` evenly spaced paths, excluding sidecar files."""
    suffixes = require("PIL.Image", "audit").registered_extensions()
    images = [path for path in paths if path.suffix.lower() in suffixes] or paths
    return images[:: max(1, len(images) // count)][:count]


def _raise_error(error: OSError) -> None:
    raise error


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FILE_NAMES
