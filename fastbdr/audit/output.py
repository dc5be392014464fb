"""The output directory of a command."""

import tempfile
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from fastbdr.errors import InputError

ARCHIVE_DIRECTORY_NAME = "earlier"


def create_output_directory(directory: Path) -> None:
    """Create `directory` and check that it is writable, before any long computation."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"--out must be a writable directory, got {directory} ({error.strerror})"
        ) from error


def archive_results(directory: Path, file_names: Iterable[str]) -> None:
    """Move the files of a previous run to `directory/earlier/N`, so that none is overwritten."""
    paths = [directory / name for name in file_names if (directory / name).exists()]
    if not paths:
        return
    candidates = (directory / ARCHIVE_DIRECTORY_NAME / str(number) for number in count(1))
    archive = next(path for path in candidates if not path.exists())
    archive.mkdir(parents=True)
    for path in paths:
        path.rename(archive / path.name)
    print(f"Moved the previous results to {archive}.")
