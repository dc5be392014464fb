"""Reads and writes text files, compressed according to their suffix."""

import io
from compression import bz2, gzip, lzma, zstd
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import chardet

from fastbdr.errors import InputError

_CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
COMPRESSION_SUFFIXES = (*_CODECS, ".zip")


def read_lines(path: Path, encoding: str | None) -> tuple[list[str], str]:
    """Return the lines, with their original line endings, and the given or detected encoding."""
    data = _read_bytes(path)
    encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise InputError("expected text, got binary data; check the file's suffix")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding, newline="").readlines(), encoding
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot decode the text ({error}); pass --encoding") from error


def write_text(path: Path, text: str, encoding: str) -> None:
    """Write `text` without translating its line endings."""
    data, suffix = text.encode(encoding), path.suffix.lower()
    if suffix == ".zip":
        with ZipFile(path, "w", ZIP_DEFLATED) as archive:
            archive.writestr(path.stem, data)
    else:
        path.write_bytes(_CODECS[suffix].compress(data) if suffix in _CODECS else data)


def _read_bytes(path: Path) -> bytes:
    if (suffix := path.suffix.lower()) != ".zip":
        data = path.read_bytes()
        return _CODECS[suffix].decompress(data) if suffix in _CODECS else data
    with ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.startswith("__MACOSX/") and n[-1] != "/"]
        if len(names) != 1:
            raise InputError(f"the archive must hold 1 file, got {len(names)}; extract it")
        return archive.read(names[0])
