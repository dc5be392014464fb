"""Adjusts A1-style references for deleted rows, as a spreadsheet does."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from fastbdr.errors import InputError

_LAST_ROW = 1 << 20  # a range that ends there means "to the end", and stays so
_CELL = r"\$?[A-Z]{1,3}\$?\d+"
_QUOTED_NAME = r"'(?:[^']|'')+'"
# The last three alternatives skip text that only looks like a reference.
_FORMULA_TOKEN = re.compile(
    rf"""(?<![\w.$])(?P<prefix>(?P<sheet>{_QUOTED_NAME}|[\w.:\[\]]+)!)?
    (?P<range>{_CELL}(?::{_CELL})?|\$?\d+:\$?\d+)(?![\w.(\[!])
    | "(?:[^"]|"")*" | {_QUOTED_NAME} | \[[^\]]*\]""",
    re.VERBOSE,
)
_ROW_NUMBER = re.compile(r"\d+")


class RowDeletion:
    """The deletion of `rows`, numbered from 1, from the sheet `sheet_name`."""

    def __init__(self, sheet_name: str, rows: Iterable[int]) -> None:
        self.sheet_name, self._rows = sheet_name, sorted(rows)

    def count_deleted(self, first_row: int, last_row: int) -> int:
        """Return the number of deleted rows in an inclusive range."""
        return bisect_right(self._rows, last_row) - bisect_left(self._rows, first_row)

    def shift_row(self, row: int) -> int:
        """Return the new number of `row`, or of the next remaining row if it is deleted."""
        return row - bisect_left(self._rows, row)

    def shift_range(self, reference: str) -> str | None:
        """Return the remaining part of a cell or range such as `$A$2:B9`, or None."""
        rows = [int(row) for row in _ROW_NUMBER.findall(reference)]
        if not rows:
            return reference
        first, last = self.shift_row(min(rows)), max(rows)
        last = last if last == _LAST_ROW else self.shift_row(last + 1) - 1
        if first > last:
            return None
        return _ROW_NUMBER.sub(lambda m: str(first if int(m[0]) == min(rows) else last), reference)

    def shift_formula(self, formula: str, sheet_name: str | None, owner: str | None) -> str:
        """Return `formula` with its references to the edited sheet adjusted.

        Args:
            formula: Without the leading `=`.
            sheet_name: The sheet that a reference without one refers to.
            owner: The cell or name that has the formula. If None, a reference to a deleted row
                moves to the next row, which suits the rule of a conditional format.

        Raises:
            InputError: The formula of `owner` refers to a deleted row, and would become #REF!.
        """

        def shift_token(token: re.Match[str]) -> str:
            name = (token["sheet"] or "").strip("'").replace("''", "'") or sheet_name or ""
            if not token["range"] or name.casefold() != self.sheet_name.casefold():
                return token[0]
            shifted = self.shift_range(token["range"])
            if shifted is None and owner:
                raise InputError(
                    f"the formula of {owner} refers to {token[0]} in a dropped row; change the "
                    "formula, or keep the row"
                )
            shifted = shifted or _ROW_NUMBER.sub(
                lambda row: str(self.shift_row(int(row[0]))), token["range"]
            )
            return (token["prefix"] or "") + shifted

        return _FORMULA_TOKEN.sub(shift_token, formula)
