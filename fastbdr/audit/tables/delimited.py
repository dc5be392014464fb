"""CSV and TSV files."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import pandas as pd

from fastbdr.audit.tables.base import Edits, ReadOptions, TableFile, convert_to_cells
from fastbdr.audit.tables.text_files import read_lines, write_text
from fastbdr.errors import InputError

_DELIMITERS = "\t;|,"  # on a tie, commas are decimal commas or part of the text
_SNIFFED_LINE_COUNT = 200
_MAX_FIELD_SIZE = 2**31 - 1
_QUOTED_FIELD = r' *"(?:[^"]|"")*+"'


class DelimitedFile(TableFile):
    """A delimited text file. A copy is byte-identical except for the edited cells and rows."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._lines, self._encoding = read_lines(path, options.encoding)
        self._delimiter = options.delimiter or _sniff_delimiter(self._lines)
        self._quoting: Final = csv.QUOTE_NONE if options.quoting == "none" else csv.QUOTE_MINIMAL
        # Title rows are shorter than the data rows, so pandas needs the width in advance.
        width = max((field_count for _, field_count in self._iter_records()), default=1)
        frame = pd.read_csv(
            io.BytesIO("".join(self._lines).encode()),
            sep=self._delimiter,
            quoting=self._quoting,
            names=range(width),
            dtype="str",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
        self.cells = convert_to_cells(frame)

    def write_copy(self, path: Path, edits: Edits) -> None:
        records = dict(enumerate((record for record, _ in self._iter_records()), 1))
        edited = records.copy()
        for row, source_row in edits.source_rows.items():
            prefix, _, suffix = self._partition_record(records[row], edits.label_column)
            _, label, _ = self._partition_record(records[source_row], edits.label_column)
            edited[row] = prefix + label + suffix
        text = "".join(record for row, record in edited.items() if row not in edits.dropped_rows)
        write_text(path, text, self._encoding)

    def _iter_records(self) -> Iterator[tuple[str, int]]:
        """Yield the source text and the field count of each row."""
        csv.field_size_limit(_MAX_FIELD_SIZE)
        reader = csv.reader(
            self._lines,
            delimiter=self._delimiter,
            quoting=self._quoting,
            skipinitialspace=True,
            strict=True,  # otherwise an unclosed quote merges the following rows into one cell
        )
        start = 0
        try:
            for fields in reader:
                yield "".join(self._lines[start : reader.line_num]), len(fields)
                start = reader.line_num
        except csv.Error as error:
            raise InputError(
                f"line {start + 1} has invalid quoting ({error}); correct it, or pass "
                "--quoting none if quotes are ordinary characters in this file"
            ) from error

    def _partition_record(self, record: str, column: int) -> tuple[str, str, str]:
        """Split a row's source text into the parts before, in and after the field `column`."""
        delimiter = re.escape(self._delimiter)
        field = rf"[^{delimiter}\r\n]*"
        if self._quoting != csv.QUOTE_NONE:
            field = f"{_QUOTED_FIELD}|{field}"
        fields = list(re.finditer(f"(?:^|{delimiter})({field})", record))
        if column < len(fields):
            start, end = fields[column].span(1)
            return record[:start], record[start:end], record[end:]
        end = fields[-1].end()  # the row omits its trailing empty fields
        return record[:end] + self._delimiter * (column + 1 - len(fields)), "", record[end:]


def _sniff_delimiter(lines: list[str]) -> str:
    # Without quotes, csv.Sniffer compares delimiter counts by line, which is its reliable method.
    sample = "".join(lines[:_SNIFFED_LINE_COUNT])
    sample = re.sub(rf"(?<![^{_DELIMITERS}\r\n]){_QUOTED_FIELD}|[\"']", "", sample)
    sample = "\n".join(line for line in sample.splitlines() if set(line) & set(_DELIMITERS))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        return sniffer.sniff(sample, _DELIMITERS).delimiter
    except csv.Error as error:
        raise InputError(
            "expected rows with an equal number of cells, separated by commas, semicolons or "
            "tabs; correct the rows, or pass --delimiter"
        ) from error
