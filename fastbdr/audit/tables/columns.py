"""Infers the type of each feature column, and parses its cells."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby

import numpy as np
import pandas as pd

from fastbdr.audit.tables.table import Table
from fastbdr.audit.tables.values import (
    MIN_PARSED_FRACTION,
    drop_missing,
    infer_decimal_mark,
    normalize_category,
    parse_dates,
    parse_numbers,
)
from fastbdr.errors import InputError

_MAX_SMALL_CARDINALITY = 20
_MIN_MEAN_TEXT_LENGTH = 25
_INSPECTED_CELL_COUNT = 1000
_MAX_LISTED_COLUMNS = 12
_BOOLEAN_PAIRS = ({"true", "false"}, {"yes", "no"})
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|idx|index))|.*[a-z](Id|ID)")


class ColumnType(StrEnum):
    """The inferred type of a column. The value is its description in the output."""

    NUMBER = "numbers"
    DATE = "dates"
    BOOLEAN = "booleans"
    CATEGORY = "categories"
    TEXT = "text"
    ID = "excluded as ids or row counters"
    CONSTANT = "excluded as constant or empty"
    NESTED = "excluded as nested or binary"
    LABEL_COPY = "excluded as copies of the label"
    IGNORED = "excluded by --ignore"


@dataclass(frozen=True)
class Column:
    """A parsed column. `values` omits missing cells, and is None if the column is excluded."""

    name: str
    type: ColumnType
    values: pd.Series | None = None


@dataclass(frozen=True)
class ParsedTable:
    """A table's labels and feature columns, indexed by row number. Unlabeled rows are omitted."""

    table: Table
    label_column: int
    labels: pd.Series
    columns: list[Column]

    def describe(self) -> list[str]:
        """Return a few lines on how the table and each column were read."""
        table = self.table
        summary = f"{len(table.cells):,} rows"
        if table.file.sheet_name:
            summary += f" of the sheet {table.file.sheet_name!r}"
        if table.file.column_names is None:
            summary += f", header in row {table.header_row}" if table.header_row else ", no header"
        label_name = table.get_name(self.label_column)
        lines = [f"{summary}.", f"Label: {label_name} ({self.labels.nunique():,} classes)."]
        if unlabeled_count := len(table.cells) - len(self.labels):
            first_row = table.cells.index.difference(self.labels.index)[0]
            lines.append(f"Not scored: {unlabeled_count:,} unlabeled, from row {first_row}.")
        by_type = sorted(self.columns, key=lambda column: list(ColumnType).index(column.type))
        for column_type, columns in groupby(by_type, lambda column: column.type):
            names = _format_list([column.name for column in columns])
            lines.append(f"{column_type[0].upper()}{column_type[1:]}: {names}.")
        missing_counts = [
            f"{column.name} ({len(self.labels) - len(column.values):,})"
            for column in self.columns
            if column.values is not None and len(column.values) < len(self.labels)
        ]
        if missing_counts:
            lines.append(f"Missing cells, imputed: {_format_list(missing_counts)}.")
        return lines


def parse_table(table: Table, ignore: Sequence[str] = ()) -> ParsedTable:
    """Find the labels of `table`, and parse its other columns except those named in `ignore`.

    Raises:
        InputError: A cell is invalid or ambiguous, or the table has no feature column.
    """
    ignored = frozenset(table.find_column(name, "--ignore") for name in ignore)
    label_column = table.find_label_column(ignored)
    labels = table.get_labels(label_column)
    cells = table.cells.loc[labels.index].drop(columns=label_column)
    decimal = table.options.decimal or infer_decimal_mark(
        cells.drop(columns=ignored, errors="ignore")
    )
    columns = []
    for number, column_cells in cells.items():
        name = table.get_name(number)
        try:
            column = (
                Column(name, ColumnType.IGNORED)
                if number in ignored
                else _parse_column(name, column_cells, labels, decimal, table.options.date_order)
            )
        except InputError as error:
            raise InputError(f"{name}: {error}, or pass --ignore {number + 1}") from error
        columns.append(column)
    parsed = ParsedTable(table, label_column, labels, columns)
    if all(column.values is None for column in columns):
        raise InputError(f"the table has no feature column. {' '.join(parsed.describe())}")
    _check_footer(parsed)
    return parsed


def _parse_column(
    name: str, cells: pd.Series, labels: pd.Series, decimal: str, date_order: str | None
) -> Column:
    values = drop_missing(cells)
    cardinality = values.nunique()
    if len(values) and values.str.fullmatch(r"(?s)\[.*\]|\{.*\}").all():
        return Column(name, ColumnType.NESTED)
    if cardinality == 0 or cells.nunique() == 1:
        return Column(name, ColumnType.CONSTANT)
    if cardinality == labels.nunique() == len(set(zip(cells, labels, strict=True))):
        return Column(name, ColumnType.LABEL_COPY)
    is_mostly_unique = cardinality > max(
        len(values) / 2, min(_MAX_SMALL_CARDINALITY, len(cells) / 2)
    )
    if is_mostly_unique and _ID_NAME.fullmatch(name):
        return Column(name, ColumnType.ID)

    examples = values.iloc[:: len(values) // _INSPECTED_CELL_COUNT + 1]
    if _parse_any_numbers(examples, decimal).notna().mean() > 0.5:
        numbers = _parse_any_numbers(values, decimal)
        if _is_fully_parsed(values, numbers, "a number"):
            if _is_row_counter(numbers):
                return Column(name, ColumnType.ID)
            return Column(name, ColumnType.NUMBER, numbers)
    elif _is_fully_parsed(values, days := parse_dates(values, date_order), "a date"):
        return Column(name, ColumnType.DATE, days)

    if is_mostly_unique and examples.str.fullmatch(r"[!-~]*\d[!-~]*").mean() > 0.5:
        return Column(name, ColumnType.ID)
    is_long = examples.str.len().mean() >= _MIN_MEAN_TEXT_LENGTH
    if is_mostly_unique or (is_long and cardinality > _MAX_SMALL_CARDINALITY):
        return Column(name, ColumnType.TEXT, values)
    values = values.map({value: normalize_category(value) for value in values.unique()})
    is_boolean = set(values.unique()) in _BOOLEAN_PAIRS
    return Column(name, ColumnType.BOOLEAN if is_boolean else ColumnType.CATEGORY, values)


def _parse_any_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Parse numbers, accepting the other decimal mark where `decimal` gives no number."""
    numbers = parse_numbers(cells, decimal)
    if numbers.hasnans:
        numbers = numbers.fillna(parse_numbers(cells, "," if decimal == "." else "."))
    return numbers.where(np.isfinite(numbers))


def _is_fully_parsed(cells: pd.Series, parsed: pd.Series, expected: str) -> bool:
    """Return whether all cells parsed. Raise InputError if only a few, likely typos, did not."""
    invalid = cells[parsed.isna()]
    if invalid.empty:
        return True
    # Categories such as 1, 2 and "3+" have few distinct values, which all repeat.
    is_category = cells.nunique() <= _MAX_SMALL_CARDINALITY and invalid.duplicated(keep=False).all()
    if parsed.notna().mean() >= MIN_PARSED_FRACTION and not is_category:
        raise InputError(
            f"expected {expected} in row {invalid.index[0]}, got {invalid.iloc[0][:40]!r}; "
            "correct the cell"
        )
    return False


def _is_row_counter(numbers: pd.Series) -> bool:
    """Detect row numbers, with or without gaps. In a sorted table they leak the label."""
    steps = np.diff(numbers)
    return len(steps) > 0 and bool((steps >= 1).all() and (steps == 1).mean() > 0.5)


def _check_footer(parsed: ParsedTable) -> None:
    """Reject a last row that has a label of its own, and holds totals or nothing else."""
    row, labels = parsed.labels.index[-1], parsed.labels
    if (labels == labels[row]).sum() > 1:
        return
    if (parsed.table.cells.loc[row] != "").sum() == 1:
        raise InputError(f"row {row} holds only {labels[row][:40]!r}; delete it")
    numbers = [
        column.values
        for column in parsed.columns
        if column.type is ColumnType.NUMBER and column.values is not None and row in column.values
    ]
    is_total = [np.isclose(values.drop(row).sum(), values[row], rtol=1e-3) for values in numbers]
    if 2 * sum(is_total) > len(is_total):
        raise InputError(f"row {row} holds the totals of the other rows; delete it")


def _format_list(items: list[str]) -> str:
    text = ", ".join(textwrap.shorten(item, 60) for item in items[:_MAX_LISTED_COLUMNS])
    omitted_count = len(items) - _MAX_LISTED_COLUMNS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
