"""CSV output that a spreadsheet opens correctly, without evaluating any cell."""

import csv
import io
import os
import re
from base64 import b64encode
from collections.abc import Iterator
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from fastbdr.report.columns import Columns, get_suspect_table
from fastbdr.report.files import open_atomic
from fastbdr.report.results import IntArray, SampleResults

_ENCODING = "utf-8-sig"  # without the BOM, Excel assumes a legacy code page
_FORMULA = re.compile(r"[\t\r]|\s*(?![-+]\d+([.,]\d+)?\Z)[-+=@]")
# In locales whose list separator is a semicolon, Excel also starts a cell inside the quotes.
_INNER_FORMULA = re.compile(r'(?<=[;\r\n])(?=[ \t"]*[-+=@])')
_ROW_CHUNK_SIZE = 4096
_MAX_EMBEDDED_CHARACTERS = 400_000


def write_csv(path: str | os.PathLike[str], columns: Columns, order: IntArray) -> None:
    """Write a header, and the rows of `columns` at the indices in `order`."""
    with open_atomic(path, _ENCODING) as file:
        _create_writer(file, columns).writerows(_generate_rows(columns, order))


def write_suspects_csv(path: str | os.PathLike[str], issues: SampleResults) -> None:
    """Write the table of `BDR.export_suspects`."""
    write_csv(path, *get_suspect_table(issues))


def encode_csv_url(columns: Columns, order: IntArray) -> tuple[str, int]:
    """Return a data URL with the rows in `order` up to a size limit, and its row count."""
    text = io.StringIO()
    writer, row_count = _create_writer(text, columns), 0
    for row in _generate_rows(columns, order):
        if text.tell() > _MAX_EMBEDDED_CHARACTERS:
            break
        writer.writerow(row)
        row_count += 1
    encoded = b64encode(text.getvalue().encode(_ENCODING, "backslashreplace")).decode()
    return f"data:text/csv;base64,{encoded}", row_count


def escape_cell(value: object) -> Real | str:
    """Return `value` as a CSV cell. An apostrophe before a formula prevents CSV injection."""
    if value is None:
        return ""
    if isinstance(value, str) or not isinstance(value, Real):
        return _escape_text(str(value))
    return value


@lru_cache(_ROW_CHUNK_SIZE)
def _escape_text(text: str) -> str:
    text = _INNER_FORMULA.sub("'", text)
    return f"'{text}" if _FORMULA.match(text) else text


def _create_writer(file: Any, columns: Columns) -> Any:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(escape_cell, columns))
    return writer


def _generate_rows(columns: Columns, order: IntArray) -> Iterator[tuple[object, ...]]:
    for start in range(0, len(order), _ROW_CHUNK_SIZE):
        indices = order[start : start + _ROW_CHUNK_SIZE]
        yield from zip(*(_format_cells(c, indices) for c in columns.values()), strict=True)


def _format_cells(column: Any, indices: IntArray) -> list[Any]:
    if not isinstance(column, np.ndarray):
        return [escape_cell(column[index]) for index in indices.tolist()]
    values = column[indices]
    if values.dtype == np.float32:
        return [float(f"{value:.6g}") if value == value else "" for value in values.tolist()]
    if values.dtype.kind in "bi":
        cells: list[Any] = values.astype(np.int64).tolist()
        return cells
    return [escape_cell(value) for value in values.tolist()]
