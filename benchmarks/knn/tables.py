"""BDRClassifier beside the same estimator fitted on every row, on real tables.

OMP_NUM_THREADS=1 python -m benchmarks.knn.tables
"""

import argparse
import warnings
from itertools import product

import pandas as pd
import torch
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, recall_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from benchmarks.quality.noise import flip_uniformly
from benchmarks.quality.summary import (
    MAX_ACCURACY_DECREASE,
    MAX_LOG_LOSS_INCREASE,
    MAX_RECALL_DECREASE,
)
from benchmarks.quality.tables import CLASSIFICATION_TABLES, RARE_CLASS_TABLES
from fastbdr import BDRClassifier, ClusterTreeClassifier

TABLES = CLASSIFICATION_TABLES | RARE_CLASS_TABLES
ESTIMATORS = {
    "logistic-regression": LogisticRegression(),
    "naive-bayes": GaussianNB(),
    "15-neighbors": KNeighborsClassifier(15),
    "cluster-tree": ClusterTreeClassifier(3),
    "decision-tree": DecisionTreeClassifier(random_state=0),
    "random-forest": RandomForestClassifier(20, random_state=0),
    "xgboost": XGBClassifier(n_estimators=20, n_jobs=1),
}


def evaluate_model(model, x, y):
    """Return the accuracy, the log loss and the recall of each class in `y`."""
    probabilities = model.predict_proba(x)
    predicted = model.classes_[probabilities.argmax(1)]
    loss = log_loss(y, probabilities, labels=model.classes_)
    return (predicted == y).mean(), loss, recall_score(y, predicted, labels=[*{*y}], average=None)


def compare_fits(table_name: str, estimator_name: str, noise_rate: float) -> dict:
    dataset, estimator = TABLES[table_name].load(), ESTIMATORS[estimator_name]
    y = flip_uniformly(noise_rate, dataset, torch.Generator().manual_seed(0)).numpy()
    x, test = dataset.x.numpy(), (dataset.test_x.numpy(), dataset.test_y.numpy())
    model = BDRClassifier(estimator).fit(x, y)
    plain_accuracy, plain_loss, plain_recalls = evaluate_model(clone(estimator).fit(x, y), *test)
    accuracy, loss, recalls = evaluate_model(model, *test)
    return {
        "table": table_name,
        "estimator": estimator_name,
        "flags": model.label_issues_.flagged.any(),
        "removes": not model.keep_.all(),
        "accuracy gain": 100 * (accuracy - plain_accuracy),
        "log loss ratio": loss / plain_loss,
        "min recall gain": 100 * (recalls - plain_recalls).min(),
        "regresses": accuracy < plain_accuracy - MAX_ACCURACY_DECREASE
        or loss > plain_loss * (1 + MAX_LOG_LOSS_INCREASE)
        or (recalls < plain_recalls - MAX_RECALL_DECREASE).any(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    parser.add_argument("--noise-rate", type=float, default=0, help="flips training labels")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)

    cases = product(options.tables, options.estimators, [options.noise_rate])
    results = pd.DataFrame([compare_fits(*case) for case in cases])
    removals = results[results["removes"]].drop(columns=["flags", "removes"])
    print(removals.to_markdown(index=False, floatfmt=".2f"), end="\n\n")
    counts = {"table": "count", "flags": "sum", "removes": "sum", "regresses": "sum"}
    summary = results.groupby("estimator", sort=False).agg(counts | {"accuracy gain": "mean"})
    print(summary.round(2).to_markdown())


if __name__ == "__main__":
    main()
