"""Markdown tables of the results: Auto beside plain training, and beside the other methods."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.quality.cases import CASES
from benchmarks.quality.methods import METHODS

MAX_ACCURACY_DECREASE = 0.005
MAX_LOG_LOSS_INCREASE = 0.03  # relative
MAX_RECALL_DECREASE = 0.02


def parse_recalls(runs: pd.DataFrame) -> np.ndarray:
    """Return [runs, classes]; a regression has no classes."""
    return np.array([recalls.split() for recalls in runs["recalls"].fillna("")], float)


def find_regressions(plain: pd.DataFrame, auto: pd.DataFrame) -> Iterator[str]:
    """Yield each mean metric that is worse by more than its limit and plain training's range."""
    log_loss_limit = MAX_LOG_LOSS_INCREASE * plain["log_loss"].mean()
    for name, expected, actual, limit in (
        ("accuracy", plain["accuracy"], auto["accuracy"], MAX_ACCURACY_DECREASE),
        ("log loss", -plain["log_loss"], -auto["log_loss"], log_loss_limit),
        ("recall", parse_recalls(plain), parse_recalls(auto), MAX_RECALL_DECREASE),
    ):
        expected, actual = np.asarray(expected), np.asarray(actual)
        decrease = np.atleast_1d(expected.mean(0) - actual.mean(0))
        is_regression = decrease > np.maximum(limit, np.ptp(expected, axis=0))
        if is_regression.any():
            yield f"{name} {decrease[is_regression].max():.3f}"


def compare_with_plain(results: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each case, of means over the seeds that both methods have."""
    rows = {}
    by_method = results.reorder_levels(["method", "case", "seed"])
    plain_runs, auto_runs = by_method.loc["Plain"].align(by_method.loc["Auto"], "inner", axis=0)
    for name in filter(plain_runs.index.unique("case").__contains__, CASES):
        plain, auto = plain_runs.loc[name], auto_runs.loc[name]
        row = rows[name] = {"group": CASES[name].group, "held out": CASES[name].is_held_out}
        for method, runs in (("plain", plain), ("Auto", auto)):
            row[f"{method} accuracy"] = 100 * runs["accuracy"].mean()
            row[f"{method} log loss"] = runs["log_loss"].mean()
            row[f"{method} worst recall"] = (
                100 * pd.DataFrame(parse_recalls(runs)).min(axis=1).mean()
            )
        row["flagged %"], row["removed %"] = 100 * auto[["flagged", "removed"]].mean()
        row["regressions"] = ", ".join(find_regressions(plain, auto))
    return pd.DataFrame.from_dict(rows, "index")


def compare_methods(results: pd.DataFrame, group: str) -> pd.DataFrame:
    """Return "accuracy, F1" for the group's noisy cases, over the seeds that all methods have."""
    names = [name for name, case in CASES.items() if case.group == group and case.is_noisy]
    runs = results[results.index.isin(names, level="case")][["accuracy", "f1"]].unstack("method")
    means = runs.dropna(subset=[c for c in runs if c[0] == "accuracy"]).groupby("case").mean()
    if means.empty or "Oracle" not in means["accuracy"]:
        return pd.DataFrame()
    methods = [method for method in METHODS if method in means["accuracy"]]
    names = [name for name in names if name in means.index]
    accuracy, f1 = (means[name].reindex(names)[methods] for name in ("accuracy", "f1"))
    detectors = methods[2:]  # after Plain and Oracle
    table = (100 * accuracy).map("{:.1f}".format)
    table[detectors] += ", " + f1[detectors].map("{:.2f}".format)
    gains = accuracy.sub(accuracy["Plain"], axis=0).sum()
    table.loc["Mean 1 − F1"] = (1 - f1[detectors]).mean().map("{:.3f}".format)
    table.loc["Gap closed"] = (gains[detectors] / gains["Oracle"]).map("{:.0%}".format)
    return table.fillna("").rename_axis(group)


def format_summary(results: pd.DataFrame) -> str:
    if not {"Plain", "Auto"} <= set(results.index.unique("method")):
        return results.to_markdown()
    tables = [compare_with_plain(results).to_markdown(floatfmt=".2f")]
    for group in dict.fromkeys(case.group for case in CASES.values() if case.is_noisy):
        tables.append(compare_methods(results, group).to_markdown(disable_numparse=True))
    return "\n\n".join(filter(None, tables))
