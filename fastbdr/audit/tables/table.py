"""A labeled table: its header, its data rows and its label column."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fastbdr.audit.tables.base import ReadOptions
from fastbdr.audit.tables.formats import open_table_file
from fastbdr.audit.tables.values import drop_missing, normalize_category, parse_numbers
from fastbdr.errors import InputError

_DEFAULT_LABEL_NAMES = ("label", "labels", "target")
_INSPECTED_ROW_COUNT = 2000
_MIN_REGULAR_FRACTION = 0.8


class Table:
    """The data rows of a table file, without its title, header and empty rows and columns.

    Attributes:
        file: The underlying file.
        cells: Stripped strings, indexed by row number from 1 and by column number from 0.
        names: The name of each named column, by column number.
        header_row: The row number of the header, or None if the file has no header row.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.options, self.file = options, open_table_file(path, options)
        cells = self.file.cells.apply(lambda column: column.str.strip().str.normalize("NFC"))
        filled = cells != ""
        cells = cells.loc[filled.any(axis="columns"), filled.any()]
        if cells.shape[1] < 2:
            raise InputError(f"the table must have at least 2 columns, got {cells.shape[1]}")
        self.header_row = None
        names = pd.Series(self.file.column_names or [], dtype="str")
        if self.file.column_names is None:
            self.header_row, first_row = _find_header(cells, options.label)
            names = cells.loc[self.header_row] if self.header_row else names
            cells = cells.loc[first_row:]
        self.names: dict[int, str] = {c: name for c, name in names.items() if name and c in cells}
        self._name_counts = Counter(self.names.values())
        self.cells = cells.loc[:, (cells != "").any() | cells.columns.isin(self.names)]
        if self.cells.empty:
            raise InputError("the table has no data rows")
        if self.header_row:
            self._check_rows_against_header(names[self.cells.columns])

    def get_name(self, column: int) -> str:
        """Return the column's name, or `column N` if it has no unique name."""
        name = self.names.get(column, "")
        return name if self._name_counts[name] == 1 else f"column {column + 1}"

    def find_column(self, name: str, option: str) -> int:
        """Find a column by its exact name, by its name in any letter case, or by its number."""
        matches = [column for column, other in self.names.items() if other == name.strip()] or [
            column for column, other in self.names.items() if _fold_name(other) == _fold_name(name)
        ]
        if len(matches) > 1:
            numbers = " or ".join(str(column + 1) for column in matches)
            raise InputError(f"several columns are named {name!r}; pass {option} {numbers}")
        if matches:
            return matches[0]
        number = name.removeprefix("column ")
        if number.isdecimal() and int(number) - 1 in self.cells:
            return int(number) - 1
        raise InputError(f"{option} must be {self._describe_choices()}, got {name!r}")

    def find_label_column(self, ignored: frozenset[int] = frozenset()) -> int:
        """Return `--label`, else the column named `label` or `target`, else the only category."""
        if self.options.label is not None:
            return self.find_column(self.options.label, "--label")
        candidates = [column for column in self.cells if column not in ignored]
        matches = [c for c in candidates if _fold_name(self.get_name(c)) in _DEFAULT_LABEL_NAMES]
        matches = matches or [c for c in candidates if _is_text_category(self.cells[c])]
        if len(matches) != 1:
            raise InputError(f"--label is required, and must be {self._describe_choices()}")
        return int(matches[0])

    def get_labels(self, column: int) -> pd.Series:
        """Return the non-empty cells of the label column, after checking that they are classes."""
        labels = self.cells[column][self.cells[column] != ""]
        counts = labels.value_counts()
        if not 2 <= len(counts) <= len(labels) // 2:
            raise InputError(
                f"--label must be a column of 2 or more repeated classes, got "
                f"{self.get_name(column)!r} with {len(counts):,} distinct values in "
                f"{len(labels):,} labeled rows"
            )
        if not self.names and counts[labels.iloc[0]] == 1:
            raise InputError(
                f"row {labels.index[0]} may be a header, since no other row has the label "
                f"{labels.iloc[0]!r}; pass that name as --label, or add a header"
            )
        _check_label_spellings(labels)
        return labels

    def compute_checksum(self) -> str:
        """Return a SHA-256 of the data cells, which is independent of the file's formatting."""
        digest = hashlib.sha256()
        for _, column in self.cells.items():
            digest.update("\0".join([*column.tolist(), ""]).encode())
        return digest.hexdigest()

    def _check_rows_against_header(self, header: pd.Series) -> None:
        if (is_header := (self.cells == header).all(axis="columns")).any():
            raise InputError(f"row {is_header.idxmax()} repeats the header; delete it")
        # An unquoted delimiter in a cell shifts the following cells past the last column.
        overflows = (self.cells.loc[:, max(self.names) + 1 :] != "").any(axis="columns")
        if 0 < overflows.sum() < len(overflows):
            raise InputError(
                f"row {overflows.idxmax()} has more cells than the header in row "
                f"{self.header_row}; correct the row, or name the extra column"
            )
        if overflows.all():
            raise InputError(
                f"the header in row {self.header_row} has fewer cells than the data rows; name "
                "every column"
            )

    def _describe_choices(self) -> str:
        numbers = (
            f"a column number from {self.cells.columns[0] + 1} to {self.cells.columns[-1] + 1}"
        )
        names = ", ".join(repr(name[:40]) for name in list(self.names.values())[:20])
        return f"{numbers} or one of {names}" if names else numbers


def format_row_ids(rows: pd.Index) -> list[str]:
    """Return `row N` for each row number, which is the one that a spreadsheet shows."""
    return [f"row {row}" for row in rows]


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Add `path` to the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _find_header(cells: pd.DataFrame, label: str | None) -> tuple[int | None, int]:
    """Return the header's row number or None, and a row number at which the data starts.

    A data cell is typically a number or a repeated value. The leading rows whose cells are neither
    are titles, except that the widest is the header.
    """
    cells = cells.head(_INSPECTED_ROW_COUNT)
    filled = cells != ""
    typical = cells.apply(
        lambda c: c.duplicated(keep=False) | c.str.fullmatch(r"\W*\d[\d\W]*|\S+e\W\d+")
    )
    regular = typical.mean() > _MIN_REGULAR_FRACTION
    atypical_counts = (filled & ~typical).loc[:, regular].sum(axis="columns")
    is_leading = (2 * atypical_counts >= filled.loc[:, regular].sum(axis="columns")).cummin()
    first_row = int(is_leading.idxmin())
    widths = filled.sum(axis="columns")
    is_wide = widths > widths.median() / 2

    label_names = [_fold_name(label)] if label else _DEFAULT_LABEL_NAMES
    candidates = cells.loc[:first_row][is_wide.loc[:first_row]]
    has_label_name = candidates.map(_fold_name).isin(label_names).any(axis="columns")
    if has_label_name.any() and not (label and label.isdecimal()):
        header_row = int(widths[has_label_name[has_label_name].index].idxmax())
    elif (is_leading & is_wide).any():
        header_row = int(widths[is_leading].idxmax())
    elif cells.loc[first_row].tolist() == [str(column) for column in cells]:  # pandas' default
        header_row = first_row
    else:
        return None, first_row
    return header_row, header_row + 1


def _fold_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _is_text_category(cells: pd.Series) -> bool:
    cells = drop_missing(cells)
    if not 2 <= cells.nunique() <= len(cells) // 2:
        return False
    cells = cells.head(_INSPECTED_ROW_COUNT)
    return all(parse_numbers(cells, decimal).isna().mean() > 0.5 for decimal in ".,")


def _check_label_spellings(labels: pd.Series) -> None:
    """Reject two spellings of one label, which would become two classes."""
    first_rows: dict[str, int] = {}
    for row, name in labels.drop_duplicates().items():
        other_row = first_rows.setdefault(normalize_category(name), row)
        if other_row != row:
            raise InputError(
                f"row {row} has the label {name!r}, and row {other_row} has "
                f"{labels[other_row]!r}; use one spelling, or rename one if they are two classes"
            )
