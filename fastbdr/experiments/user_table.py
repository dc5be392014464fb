"""Loads the table of `fastbdr letters --data`."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch

from fastbdr.audit.tables.base import ReadOptions
from fastbdr.audit.tables.columns import parse_table
from fastbdr.audit.tables.encoding import encode_table
from fastbdr.audit.tables.table import Table, format_row_ids, prefix_errors
from fastbdr.experiments.datasets import UserDataset


def load_table_dataset(
    path: Path, options: ReadOptions, ignore: Sequence[str], device: str
) -> tuple[UserDataset, str]:
    """Return the encoded, labeled rows of the table at `path`, and a description of its columns."""
    with prefix_errors(path):
        parsed = parse_table(Table(path, options), ignore)
    features = encode_table(parsed, None, device).concatenate()
    class_names = parsed.labels.drop_duplicates().sort_values()
    class_names = class_names.sort_values(key=_parse_sort_keys, kind="stable")
    labels = torch.tensor(pd.Index(class_names).get_indexer(parsed.labels))
    ids = format_row_ids(parsed.labels.index)
    dataset = UserDataset(torch.from_numpy(features), labels, class_names.tolist(), ids)
    return dataset, " ".join(parsed.describe())


def _parse_sort_keys(class_names: pd.Series) -> pd.Series:
    """Order numeric class names by value, so that 9 precedes 10."""
    return pd.to_numeric(class_names, errors="coerce")
