"""Atomic file replacement."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def open_atomic(path: str | os.PathLike[str], encoding: str = "utf-8") -> Iterator[TextIO]:
    """Open a temporary text file that replaces `path` if the block ends without an exception.

    The new file keeps the permissions of the old one. A pipe or a device is written directly.

    Args:
        path: The destination. Missing parent directories are created.
        encoding: The text encoding.

    Yields:
        The open file, without newline translation.
    """

    def open_text(file_path: Path) -> TextIO:
        # The text may contain a file name with surrogate escapes.
        return file_path.open("w", encoding=encoding, errors="backslashreplace", newline="")

    # Path.expanduser raises RuntimeError for a name such as "~report.html".
    path = Path(os.path.expanduser(path))  # noqa: PTH111
    if path.exists() and not path.is_file():
        with open_text(path) as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open_text(temp_path) as file:
            if path.exists():
                shutil.copymode(path, temp_path)
            yield file
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
