"""Encodes a parsed table as numeric features."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fastbdr.audit.tables.columns import Column, ColumnType, ParsedTable
lazy from fastbdr.audit.encoders import TextEncoder

_MAX_CATEGORY_COUNT = 64  # per column; the rarest categories share one indicator


@dataclass(frozen=True)
class Features:
    """The features of each sample. One of the two matrices may have no columns.

    Attributes:
        tabular: Standardized numbers and one-hot categories, shape [sample_count, width].
        embeddings: Concatenated unit-length embeddings, shape [sample_count, width].
        model_name: The model that computed `embeddings`.
    """

    tabular: NDArray[np.float32]
    embeddings: NDArray[np.float32]
    model_name: str | None = None

    def concatenate(self) -> NDArray[np.float32]:
        """Return all features in one matrix."""
        return np.hstack([self.tabular, self.embeddings])


def encode_table(parsed: ParsedTable, model_name: str | None, device: str) -> Features:
    """Encode the labeled rows. The text encoder is loaded only if a column holds text."""
    rows = parsed.labels.index
    # Sorting makes the result independent of the order of the columns.
    columns = sorted(parsed.columns, key=lambda column: column.name.casefold())
    tabular = _select_values([c for c in columns if c.type is not ColumnType.TEXT], rows)
    texts = _select_values([c for c in columns if c.type is ColumnType.TEXT], rows)
    empty = np.empty((len(rows), 0), np.float32)
    tabular_features = empty if tabular.empty else _encode_tabular(tabular)
    if texts.empty:
        return Features(tabular_features, empty)
    encoder = TextEncoder(model_name, device)
    indices, unique_texts = pd.factorize(texts.fillna("").to_numpy().ravel())
    embeddings = encoder.embed(unique_texts)[indices].reshape(len(rows), -1)
    return Features(tabular_features, embeddings, encoder.model_name)


def _select_values(columns: list[Column], rows: pd.Index) -> pd.DataFrame:
    values = [column.values for column in columns if column.values is not None]
    return pd.DataFrame(dict(enumerate(values)), index=rows).add_prefix("x")


def _encode_tabular(values: pd.DataFrame) -> NDArray[np.float32]:
    transformer = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(
            max_categories=_MAX_CATEGORY_COUNT, sparse_output=False, dtype=np.float32
        ),
    )
    return np.ascontiguousarray(transformer.fit_transform(values), np.float32)
