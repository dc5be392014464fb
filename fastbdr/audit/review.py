"""Reads the corrections in an issues.csv that a person has edited in a spreadsheet."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from fastbdr.audit.source import Source
from fastbdr.audit.tables.base import ReadOptions
from fastbdr.audit.tables.formats import open_table_file
from fastbdr.audit.tables.values import normalize_category, parse_numbers
from fastbdr.errors import InputError

type Corrections = dict[int, str | None]  # the new label by sample index; None drops the sample

_REQUIRED_COLUMNS = ("index", "flagged", "label", "suggested_label", "reviewed_label")
_DROP, _EXPLICIT_DROP, _EXPLICIT_CLASS_PREFIX = "drop", "drop sample", "class "


class Review:
    """The rows of an issues.csv, in any order.

    Attributes:
        source: The audited data, or None for a file from `LabelIssues.to_csv`.
    """

    def __init__(self, path: Path) -> None:
        cells = open_table_file(path, ReadOptions()).cells
        cells = cells.apply(lambda column: column.str.strip().str.normalize("NFC"))
        # A spreadsheet may have sorted the header among the rows.
        is_header = cells.apply(lambda c: c.str.lower() == "reviewed_label").any(axis="columns")
        header = cells.loc[is_header.idxmax()].str.lower() if len(cells) else pd.Series()
        rows = cells[~is_header].set_axis(header, axis="columns").loc[:, ~header.duplicated().array]
        if missing := [name for name in _REQUIRED_COLUMNS if name not in rows]:
            raise InputError(f"expected the columns of issues.csv, but {missing} are missing")
        # A row without these cells is empty, or is the reviewer's title or note.
        is_sample = (rows.filter(["label", "reviewed_label", "source"]) != "").any(axis="columns")
        self._rows = rows[is_sample | pd.to_numeric(rows["index"], errors="coerce").notna()]
        if self._rows.empty:
            raise InputError("the review has no rows")
        sources = self._rows["source"].drop_duplicates() if "source" in rows else pd.Series()
        if len(sources) > 1:
            raise InputError(
                f"every row must have the same source, but rows {sources.index[0]} and "
                f"{sources.index[1]} differ; delete the rows that are not from this audit"
            )
        self.source = Source.parse(sources.iloc[0]) if len(sources) else None

    def get_corrections(
        self, labels: Sequence[str], checksum: str, *, accept_suggestions: bool
    ) -> Corrections:
        """Return the changes to `labels`.

        Args:
            labels: The data's current labels. An unlabeled sample has an empty string.
            checksum: The checksum of the data.
            accept_suggestions: Whether flagged rows without a review take their suggested label.

        Raises:
            InputError: The review is of other data, or has an unknown or ambiguous label.
        """
        if self.source and not checksum.startswith(self.source.checksum):
            raise InputError("this review is of other data, or the data changed after the audit")
        if not self.source and len(self._rows) != len(labels):
            raise InputError(
                f"this review is of other data: expected {len(labels):,} rows, got "
                f"{len(self._rows):,}"
            )
        rows, indices = self._rows, self._parse_indices(len(labels))
        actual_labels = indices.map(labels.__getitem__)
        self._check_labels(actual_labels)
        resolver = _LabelResolver(labels, rows["label"], actual_labels)
        corrections: Corrections = {}
        if accept_suggestions:
            is_flagged = rows["flagged"].map(normalize_category).isin(["1", "true"])
            is_accepted = (
                is_flagged & (rows["suggested_label"] != "") & (rows["reviewed_label"] == "")
            )
            for row, text in rows["suggested_label"][is_accepted].items():
                corrections[int(indices[row])] = resolver.find_class(text, row)
        for row, text in rows["reviewed_label"][rows["reviewed_label"] != ""].items():
            corrections[int(indices[row])] = resolver.resolve_review(text, row)
        return {index: label for index, label in corrections.items() if label != labels[index]}

    def _parse_indices(self, sample_count: int) -> pd.Series:
        indices = pd.to_numeric(self._rows["index"], errors="coerce")
        is_valid = indices.between(0, sample_count - 1) & (indices % 1 == 0) & ~indices.duplicated()
        if not is_valid.all():
            row = is_valid.idxmin()
            raise InputError(
                f"index must be a unique integer from 0 to {sample_count - 1}, got "
                f"{self._rows['index'][row]!r} in row {row}"
            )
        return indices.astype(int)

    def _check_labels(self, actual_labels: pd.Series) -> None:
        """Detect other data, an edited label column, and a sort of only some columns."""
        spellings = self._rows["label"]
        actual_keys, keys = actual_labels.map(_get_label_key), spellings.map(_get_label_key)
        is_valid = keys == actual_keys
        is_valid |= parse_numbers(keys, ".") == parse_numbers(actual_keys, ".")
        if self.source:  # a spreadsheet converts all the cells of one class alike
            is_consistent = spellings.groupby(actual_labels).transform("nunique") == 1
            is_valid |= is_consistent & ~keys.isin(actual_keys)
        if not is_valid.all():
            row = is_valid.idxmin()
            raise InputError(
                f"row {row} has the label {spellings[row]!r}, but the data has "
                f"{actual_labels[row]!r}; review the same data, edit only reviewed_label, and sort "
                "whole rows"
            )


class _LabelResolver:
    """Maps the text of a cell to a class.

    A spreadsheet converts labels such as `007`, `true` and `1-2` when it opens the file, and
    converts the reviewer's entries alike. The review's `label` column therefore shows each class's
    converted spelling, in any locale.
    """

    def __init__(
        self, labels: Sequence[str], spellings: pd.Series, actual_labels: pd.Series
    ) -> None:
        self._classes = set(labels) - {""}
        self._by_spelling: defaultdict[str, set[str]] = defaultdict(set)
        self._by_key: defaultdict[str, set[str]] = defaultdict(set)
        pairs = {*zip(spellings, actual_labels, strict=True), *((c, c) for c in self._classes)}
        for spelling, name in pairs:
            if spelling and name:
                self._by_spelling[spelling].add(name)
                self._by_key[_get_label_key(spelling)].add(name)

    def resolve_review(self, text: str, row: int) -> str | None:
        """Return the class that `text` names, or None if it drops the sample."""
        key = _get_label_key(text)
        if key == _DROP and key in self._by_key:
            raise InputError(
                f"{text!r} in row {row} is also a class; write '{_EXPLICIT_DROP}' or "
                f"'{_EXPLICIT_CLASS_PREFIX}{min(self._by_key[key])}'"
            )
        if key in (_DROP, _EXPLICIT_DROP) and key not in self._by_key:
            return None
        name = text.removeprefix(_EXPLICIT_CLASS_PREFIX)
        if text not in self._classes and name in self._classes:
            return name
        return self.find_class(text, row)

    def find_class(self, text: str, row: int) -> str:
        """Return the class with the spelling `text`, ignoring letter case if there is none."""
        matches = sorted(
            self._by_spelling.get(text) or self._by_key.get(_get_label_key(text), set())
        )
        if len(matches) > 1:
            raise InputError(
                f"{text!r} in row {row} matches the classes {matches}; write one as "
                f"'{_EXPLICIT_CLASS_PREFIX}{matches[0]}' in reviewed_label"
            )
        if not matches:
            hint = "".join(
                f"; did you mean {c!r}?" for c in get_close_matches(text, self._classes, 1)
            )
            raise InputError(
                f"expected a class of the data or 'drop' in row {row}, got {text!r}{hint}"
            )
        return matches[0]


def _get_label_key(text: str) -> str:
    """Normalize a label, and remove the apostrophe that escapes a formula."""
    return normalize_category(text.removeprefix("'"))
