"""Selects a table's file format by its suffix."""

from pathlib import Path

from fastbdr.audit.tables.base import ReadOptions, TableFile
from fastbdr.audit.tables.delimited import DelimitedFile
from fastbdr.audit.tables.json_lines import JsonLinesFile
from fastbdr.audit.tables.parquet import ParquetFile
from fastbdr.audit.tables.text_files import COMPRESSION_SUFFIXES
from fastbdr.audit.tables.workbook import WorkbookFile
from fastbdr.errors import InputError

_FORMATS: dict[str, type[TableFile]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"], WorkbookFile),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], JsonLinesFile),
    **dict.fromkeys([".parquet", ".pq"], ParquetFile),
}


def get_format(path: Path) -> type[TableFile]:
    """Return the format of `path`. A file with an unknown suffix is delimited text."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower(), DelimitedFile)


def open_table_file(path: Path, options: ReadOptions) -> TableFile:
    """Read `path`, or raise InputError if it is missing or corrupt."""
    if not path.exists():
        raise InputError("there is no such file")
    if path.is_file() and path.stat().st_size == 0:
        raise InputError("the file is empty")
    try:
        return get_format(path)(path, options)
    except InputError, ImportError, MemoryError:
        raise
    except Exception as error:  # each parser and decompressor has its own exception types
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot read the file: {cause}") from error
