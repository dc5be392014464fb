"""Parquet files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fastbdr.audit.tables.base import Edits, ReadOptions, TableFile, convert_to_cells

_NESTED_PLACEHOLDER = "[nested]"
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# Arrow can't select rows of the view types.
_VIEW_SUBSTITUTES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class ParquetFile(TableFile):
    """A Parquet file. A copy has the same schema, metadata and compression."""

    column_names: list[str]

    def __init__(self, path: Path, options: ReadOptions) -> None:
        with pq.ParquetFile(path) as file:
            self._table, self._file_metadata = file.read(), file.metadata
        self.column_names = self._table.column_names
        # Hugging Face data sets store integer labels, and the class names in the metadata.
        metadata = json.loads((self._table.schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        columns = []
        for name, column in zip(self.column_names, self._table.columns, strict=True):
            if _is_opaque(column.type):
                columns.append(pd.Series(_NESTED_PLACEHOLDER, range(len(column))))
                continue
            values = column.to_pandas(integer_object_nulls=True)
            if class_names := features.get(name, {}).get("names"):
                values = values.map(dict(enumerate(class_names)))
            columns.append(values)
        self.cells = convert_to_cells(pd.concat(columns, axis="columns"))

    def write_copy(self, path: Path, edits: Edits) -> None:
        schema, column = self._table.schema, edits.label_column
        fields = [
            field.with_type(_VIEW_SUBSTITUTES.get(field.type, field.type)) for field in schema
        ]
        table = self._table.cast(pa.schema(fields))
        rows = range(1, len(table) + 1)
        source_indices = np.array([edits.source_rows.get(row, row) - 1 for row in rows])
        table = table.set_column(column, table.field(column), table[column].take(source_indices))
        row_group = self._file_metadata.row_group(0)
        pq.write_table(
            table.filter([row not in edits.dropped_rows for row in rows]).cast(schema),
            path,
            row_group_size=row_group.num_rows or None,
            compression=row_group.column(0).compression.replace("UNCOMPRESSED", "NONE"),
        )


def _is_opaque(data_type: pa.DataType) -> bool:
    """Report whether values of `data_type` have no form as text."""
    is_binary = data_type in _BINARY_TYPES or pa.types.is_fixed_size_binary(data_type)
    return bool(is_binary or pa.types.is_nested(data_type))
