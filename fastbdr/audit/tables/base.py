"""The interface of a table file format."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

lazy import pandas as pd


@dataclass(frozen=True)
class ReadOptions:
    """The command-line options for reading a table. None means that the value is inferred."""

    label: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: str | None = None
    decimal: str | None = None
    date_order: str | None = None


@dataclass(frozen=True)
class Edits:
    """Corrections to a table file. Rows are row numbers, from 1.

    A new label is copied from a row that has it, which preserves its type and spelling.
    """

    label_column: int
    source_rows: Mapping[int, int]  # for each relabeled row, the row to copy the label from
    dropped_rows: Set[int]


class TableFile(Protocol):
    """An open table file.

    Attributes:
        cells: The cells as strings. The index is the row number from 1, and the columns are
            numbered from 0. Title and header rows are included.
        column_names: The names from the file's schema, or None for a format that has no schema.
        sheet_name: The sheet that was read, if the file has several.
    """

    cells: pd.DataFrame
    column_names: list[str] | None = None
    sheet_name: str | None = None

    def __init__(self, path: Path, options: ReadOptions) -> None: ...

    def write_copy(self, path: Path, edits: Edits) -> None:
        """Write the file to `path` with `edits` applied and all other cells unchanged."""


def convert_to_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert `frame` to the layout of `TableFile.cells`. Missing values become empty strings."""
    cells = frame.astype("str").fillna("")
    return cells.set_axis(range(1, len(cells) + 1)).set_axis(range(cells.shape[1]), axis="columns")
