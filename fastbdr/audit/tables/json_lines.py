"""JSON Lines files: one object per line."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from fastbdr.audit.tables.base import Edits, ReadOptions, TableFile, convert_to_cells
from fastbdr.audit.tables.text_files import read_lines, write_text
from fastbdr.errors import InputError

_MEMBER_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')


class JsonLinesFile(TableFile):
    """A JSON Lines file. A copy is byte-identical except for the edited values and lines."""

    column_names: list[str]

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._lines, self._encoding = read_lines(path, options.encoding)
        records = [_parse_record(line, row) for row, line in enumerate(self._lines, 1)]
        frame = pd.DataFrame(records, dtype=object)
        self.cells, self.column_names = convert_to_cells(frame), list(frame.columns)

    def write_copy(self, path: Path, edits: Edits) -> None:
        key = self.column_names[edits.label_column]
        lines = dict(enumerate(self._lines, 1))
        for row, source_row in edits.source_rows.items():
            prefix, _, suffix = _partition_record(self._lines[row - 1], key)
            _, label, _ = _partition_record(self._lines[source_row - 1], key)
            lines[row] = prefix + label + suffix
        text = "".join(line for row, line in lines.items() if row not in edits.dropped_rows)
        write_text(path, text, self._encoding)


def _parse_record(line: str, row: int) -> dict[str, Any]:
    try:
        record = json.loads(line) if line.strip() else {}
    except json.JSONDecodeError as error:
        raise InputError(f"line {row} must be one JSON object ({error.msg})") from error
    if not isinstance(record, dict):
        raise InputError(f"line {row} must be one JSON object, got {type(record).__name__}")
    return record


def _partition_record(line: str, key: str) -> tuple[str, str, str]:
    """Split a non-empty object's source text into the parts before, in and after `key`'s value."""
    end = 0
    while member := _MEMBER_KEY.match(line, end):
        start = member.end()
        _, end = json.JSONDecoder().raw_decode(line, start)
        if json.loads(member[1]) == key:
            return line[:start], line[start:end], line[end:]
    return f"{line[:end]}, {json.dumps(key)}: ", "", line[end:]
