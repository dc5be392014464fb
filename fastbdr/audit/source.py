"""Ties a review to the data that was audited."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, urlencode

from fastbdr.audit.tables.base import ReadOptions
from fastbdr.errors import InputError

_CHECKSUM_LENGTH = 16


@dataclass(frozen=True)
class Source:
    """Identifies the audited data and how it was read: the `source` column of issues.csv."""

    checksum: str
    options: ReadOptions = field(default_factory=ReadOptions)

    def format(self) -> str:
        """Encode as a URL query, which no spreadsheet converts to a number, date or formula."""
        options = {name: value for name, value in asdict(self.options).items() if value}
        return urlencode({"sha256": self.checksum[:_CHECKSUM_LENGTH], **options})

    @classmethod
    def parse(cls, text: str) -> Self:
        """Decode the result of `format`."""
        values = dict(parse_qsl(text))
        checksum = values.pop("sha256", "")
        option_names = {option.name for option in fields(ReadOptions)}
        if len(checksum) != _CHECKSUM_LENGTH or not option_names.issuperset(values):
            raise InputError(f"source must be as `fastbdr audit` wrote it, got {text[:80]!r}")
        return cls(checksum, ReadOptions(**values))


def compute_images_checksum(directory: Path, paths: Sequence[Path]) -> str:
    """Return a SHA-256 of the images' relative paths and contents."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(bytes(path.relative_to(directory)) + b"\0")
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
