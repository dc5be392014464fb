"""The stored metrics, one row for each case, method and seed."""

from pathlib import Path

import pandas as pd

RESULTS_PATH = Path(__file__).with_name("results.csv")
KEY_COLUMNS = ["case", "method", "seed"]


def load_results(path: Path) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=KEY_COLUMNS).set_index(KEY_COLUMNS)
    return pd.read_csv(path, index_col=KEY_COLUMNS)


def store_result(path: Path, key: tuple[str, str, int], metrics: dict[str, float | str]) -> None:
    row = pd.DataFrame([metrics], pd.MultiIndex.from_tuples([key], names=KEY_COLUMNS))
    results = pd.concat([load_results(path).drop(row.index, errors="ignore"), row])
    results.sort_index().to_csv(path, float_format="%.5f")
