"""Converts columns of strings to numbers and dates, and rejects ambiguous ones."""

import warnings
from unicodedata import normalize

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fastbdr.errors import InputError

MIN_PARSED_FRACTION = 0.9  # of a numeric or date column; its other cells are errors

_MISSING_VALUE = r"(?i)|n/?a|nan|nat|null|none|\?|[-–—.]|[-+]?inf(inity)?|#n/a|#[a-z/0]+[!?]"
_DIGIT_GROUPS = r"[-+]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+(?:[{decimal}]\d*)?"
_NUMBER_WITH_COMMA = r"\D{0,2}\d[\d.]*,[\d.,]*\d\D{0,8}"
_INSPECTED_ROW_COUNT = 1000
_SHORT_YEAR_FORMATS = ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y")  # pandas doesn't guess these
_GUESSED_DATE_COUNT = 20


def drop_missing(cells: pd.Series) -> pd.Series:
    """Remove empty cells, markers such as `n/a`, infinities and spreadsheet errors."""
    return cells[~cells.str.fullmatch(_MISSING_VALUE)]


def normalize_category(name: str) -> str:
    """Return a key that is equal for `Cat`, `cat.` and `cat`, and for `1` and `1.0`.

    Single letters keep their case, since `a` and `A` are different classes in character data.
    """
    name = normalize("NFKC", name)
    if len(name) > 1:
        name = name.casefold().rstrip(".")
    whole, _, fraction = name.partition(".")
    return whole if whole.removeprefix("-").isdecimal() and not fraction.strip("0") else name


def parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Parse `cells` with the decimal mark `decimal`. Other cells become NaN."""
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    formatted = numbers.isna() & (cells != "")
    if decimal == ",":
        formatted |= cells.str.contains(".", regex=False)
    if not formatted.any():
        return numbers
    text = _remove_unit(cells.str.normalize("NFKC"))[formatted].str.replace("−", "-")
    text = text.str.replace(r"^\((.+)\)$|^(.+)-$", r"-\1\2", regex=True)  # accounting negatives
    separators = (",' " if decimal == "." else ".' ") + "\N{RIGHT SINGLE QUOTATION MARK}"
    grouped = text.str.fullmatch(_DIGIT_GROUPS.format(separators=separators, decimal=decimal))
    text = text.mask(grouped, text.str.replace(f"[{separators}]", "", regex=True))
    if decimal == ",":
        text = text.str.translate(str.maketrans(",.", ".,"))
    return numbers.mask(formatted, pd.to_numeric(text, errors="coerce"))


def _remove_unit(cells: pd.Series) -> pd.Series:
    """Remove a currency symbol or a unit, if nearly all cells have the same one."""
    if cells.str.fullmatch(r"[-+\d.,]+").mean() > 0.5:
        return cells
    unit = r"([$€£¥₹]) ?|(?<=\d) ?([^\d\s.,()'-][^\d()]{0,7})$"
    units = cells.str.extract(unit).stack().dropna()
    if units.nunique() != 1 or len(units) < MIN_PARSED_FRACTION * (cells != "").sum():
        return cells
    return cells.str.replace(unit, "", regex=True)


def infer_decimal_mark(cells: pd.DataFrame) -> str:
    """Return the decimal mark of a table: the one with which more of its cells parse.

    Raises:
        InputError: The table has numbers such as `1,200`, and no other number with a comma.
    """
    has_comma = cells.apply(lambda column: column.str.fullmatch(_NUMBER_WITH_COMMA))
    rows = cells.index[has_comma.any(axis="columns")][:_INSPECTED_ROW_COUNT]
    if rows.empty:
        return "."
    rows = rows.union(cells.index[:_INSPECTED_ROW_COUNT])
    cells, has_comma = cells.loc[rows], has_comma.loc[rows]
    by_point, by_comma = (cells.apply(parse_numbers, decimal=mark).notna() for mark in ".,")
    is_numeric = (by_point | by_comma).sum() > (cells != "").sum() / 2
    if by_comma.sum()[is_numeric].sum() > by_point.sum()[is_numeric].sum():
        return ","
    has_thousands_comma = (has_comma & by_point).loc[:, is_numeric]
    is_ambiguous = has_thousands_comma & by_comma.loc[:, is_numeric]
    if is_ambiguous.any(axis=None) and is_ambiguous.equals(has_thousands_comma):
        row, column = is_ambiguous.stack().idxmax()
        cell = cells.loc[row, column]
        raise InputError(
            f"the comma of {cell!r} in row {row} is a decimal mark or a thousands separator; "
            "pass the table's decimal mark as --decimal , or --decimal ."
        )
    return "."


def parse_dates(cells: pd.Series, date_order: str | None) -> pd.Series:
    """Parse `cells` to days since 1970 with the format that fits most. Other cells become NaN.

    Raises:
        InputError: The day and the month can be swapped, and `date_order` is None.
    """
    examples = cells.iloc[:: len(cells) // _GUESSED_DATE_COUNT + 1]
    examples = examples[examples.str.fullmatch(r".{0,30}\d.{0,30}")]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about `dayfirst`
        guesses = {guess_datetime_format(e, first) for e in examples for first in (False, True)}
    formats = [f for f in guesses if f and _is_plausible_format(f)]
    readings = {
        format_: pd.to_datetime(cells, format=format_, errors="coerce", utc=True)
        for format_ in ["ISO8601", *sorted(formats), *_SHORT_YEAR_FORMATS]
        if pd.to_datetime(examples, format=format_, errors="coerce", utc=True).notna().any()
    }
    if not readings:
        return pd.Series(np.nan, cells.index)
    max_count = max(dates.count() for dates in readings.values())
    best = sorted(
        (format_ for format_, dates in readings.items() if dates.count() == max_count),
        key=lambda format_: format_.startswith("%d") != (date_order == "day-first"),
    )
    dates = readings[best[0]]
    differs = dates.notna() & (dates != readings[best[-1]])
    if date_order is None and max_count > len(cells) / 2 and differs.any():
        row = differs.idxmax()
        raise InputError(
            f"the date {cells[row]!r} in row {row} is ambiguous; pass --date-order day-first or "
            "--date-order month-first"
        )
    return (dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)


def _is_plausible_format(format_: str) -> bool:
    """Require a year, and exclude year-day-month and month.day.year, which no locale uses."""
    return "%Y" in format_ and not format_.startswith(("%Y-%d", "%Y/%d", "%Y.%d", "%Y%d", "%m.%d"))
