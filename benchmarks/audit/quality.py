"""F1 on noisy labels and false flags on clean ones, beside cleanlab on the same inputs.

FASTBDR_DATA=... python -m benchmarks.audit.quality [--input features] [--match Banking77]
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, precision_recall_curve

import fastbdr
from benchmarks.audit.cases import CASES, SMALL_TABLE_CASES, Case
from benchmarks.audit.implementations import run_cleanlab, run_datalab

MAX_FEATURE_ROWS = 10_003  # all of Banking77; Datalab's time is quadratic in the row count


def evaluate_case(case: Case, input_name: str) -> dict[str, float]:
    """Return each implementation's F1, or on clean labels its flagged fraction."""
    arrays = case.load()
    rows = slice(MAX_FEATURE_ROWS if input_name == "features" else None)
    labels, values = arrays["labels"][rows], arrays[input_name][rows]
    is_wrong = labels != arrays["true_labels"][rows]
    issues = fastbdr.find_label_issues(labels, **{input_name: values})
    if input_name == "features":
        try:
            flags = {"fastbdr": issues.flagged, "cleanlab": run_datalab(labels, values, True)}
        except ValueError:
            print(f"{case.name} is left out: Datalab's label check gave no result")
            return {}
    else:
        flags = {"fastbdr": issues.flagged, "cleanlab": run_cleanlab(labels, values)}
    if not is_wrong.any():
        return {name: flagged.mean() for name, flagged in flags.items()}
    precision, recall, _ = precision_recall_curve(is_wrong, issues.scores)
    best_f1 = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    f1_scores = {name: f1_score(is_wrong, flagged) for name, flagged in flags.items()}
    return f1_scores | {"fastbdr at its best threshold": best_f1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", choices=["pred_probs", "features"], default="pred_probs")
    parser.add_argument("--match", default="", help="run the cases whose name contains this")
    parser.add_argument("--small-tables", action="store_true", help="run those cases instead")
    options = parser.parse_args()

    all_cases = SMALL_TABLE_CASES if options.small_tables else CASES
    cases = [case for case in all_cases if options.match in case.name]
    for title, is_clean in ("F1 on noisy labels", False), ("Flagged on clean labels", True):
        selected = (case for case in cases if (case.noise_name == "clean") == is_clean)
        table = pd.DataFrame({case.name: evaluate_case(case, options.input) for case in selected}).T
        table = table.dropna()
        if len(table):
            table.loc["Mean"] = table.mean()
            errors = table.loc["Mean"] if is_clean else 1 - table.loc["Mean"]
            print(f"\n{title}\n\n{table.to_markdown(floatfmt='.3f')}")
            print(f"\nError relative to cleanlab: {errors['fastbdr'] / errors['cleanlab']:.2f}")


if __name__ == "__main__":
    main()
