"""Excel workbooks."""

from pathlib import Path

import pandas as pd

from fastbdr.audit.tables.base import Edits, ReadOptions, TableFile, convert_to_cells
from fastbdr.audit.tables.xlsx.editor import write_edited_workbook
from fastbdr.errors import InputError

_WRITABLE_SUFFIXES = (".xlsx", ".xlsm")


class WorkbookFile(TableFile):
    """One sheet of a workbook: `options.sheet`, or else the largest."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
        self._path = path
        self._sheet_name = options.sheet or max(sheets, key=lambda name: sheets[name].size)
        if self._sheet_name not in sheets:
            raise InputError(f"--sheet must be one of {list(sheets)}, got {options.sheet!r}")
        self.sheet_name = self._sheet_name if len(sheets) > 1 else None
        self.cells = convert_to_cells(sheets[self._sheet_name])

    def write_copy(self, path: Path, edits: Edits) -> None:
        suffix = self._path.suffix.lower()
        if suffix not in _WRITABLE_SUFFIXES or path.suffix.lower() != suffix:
            raise InputError(
                f"the workbook and --out must both be .xlsx or both be .xlsm, got {suffix} and "
                f"{path.suffix}; save the workbook in one of these formats"
            )
        write_edited_workbook(self._path, path, self._sheet_name, edits)
