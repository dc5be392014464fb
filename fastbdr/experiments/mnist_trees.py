"""The last part of Dong's study: the CNN against the cluster tree, and trees with BDR."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastbdr
from fastbdr._extras import require
from fastbdr.experiments.comparison import (
    ACCURACY,
    INFERENCE_TIME,
    REMOVAL_METRICS,
    TRAINING_TIME,
    Comparison,
    Metric,
    Trial,
    compute_removal_metrics,
)
from fastbdr.experiments.datasets import Split
from fastbdr.experiments.digit_features import compute_gradient_histograms
from fastbdr.experiments.settings import Method
from fastbdr.experiments.study import Study
from fastbdr.report import Table

_DISTANCE_COUNT = Metric("distance computations", "distances", decimals=0)
_FEATURE_TIME = Metric("feature feature_time, ms per image", "feature_seconds_per_sample", 1e3, 4)
# Accuracy, distance count and milliseconds of Zhang and Srihari's four settings, as Dong quotes
# them. They are paired with four values of `effort`, in order of increasing search cost.
_PUBLISHED_BY_EFFORT = {
    0.25: ("97.25", "1,115", "0.506"),
    0.5: ("97.70", "1,919", "1.066"),
    1.0: ("97.86", "2,329", "1.484"),
    2.0: ("98.00", "3,840", "4.010"),
}
_PIXEL_SETUPS = "cluster tree", "decision tree"


def require_libraries() -> None:
    """Raise ModuleNotFoundError if scikit-learn is missing, before the CNN is trained."""
    require("sklearn.tree", "studies")


def run_trials(study: Study, methods: Sequence[Method], clean: Split, seed: int) -> None:
    """Fit and test the trees with each method, on gradient histograms and on pixels."""
    data = clean.with_flipped_labels(study.settings.noise_rate, seed)
    labels, test_labels = data.train_labels.numpy(), data.test_labels.numpy()
    flipped = labels != clean.train_labels.numpy()

    def fit_tree(
        estimator: Any, method: Method, inputs: NDArray[Any]
    ) -> tuple[Any, dict[str, float]]:
        start_time, keep = perf_counter(), np.ones_like(flipped)
        if method.policy is None:
            estimator.fit(inputs, labels)
        else:
            classifier = fastbdr.BDRClassifier(estimator, policy=method.policy, random_state=seed)
            estimator, keep = classifier.fit(inputs, labels).estimator_, classifier.keep_
        return estimator, {
            TRAINING_TIME.key: perf_counter() - start_time
        } | compute_removal_metrics(keep, flipped)

    def add_trial(setup: str, method: Method, metrics: dict[str, float]) -> None:
        study.add_trial(Trial(setup, method.name, seed, metrics))
        print(
            f"seed {seed}, {setup}, {method.name}: accuracy {metrics['accuracy']:.2%}", flush=True
        )

    features = compute_gradient_histograms(data.train_inputs).numpy()
    start_time = perf_counter()
    queries = compute_gradient_histograms(data.test_inputs).numpy()
    feature_time = {_FEATURE_TIME.key: (perf_counter() - start_time) / len(queries)}
    for method in methods:
        tree, metrics = fit_tree(fastbdr.ClusterTreeClassifier(), method, features)
        for effort in _PUBLISHED_BY_EFFORT:
            test_metrics = _evaluate_estimator(tree.set_params(effort=effort), queries, test_labels)
            test_metrics[_DISTANCE_COUNT.key] = float(tree.distance_computations(queries).mean())
            add_trial(_format_effort_name(effort), method, metrics | test_metrics | feature_time)

    pixels, queries = data.train_inputs.flatten(1).numpy(), data.test_inputs.flatten(1).numpy()
    decision_tree = require("sklearn.tree", "studies").DecisionTreeClassifier(random_state=seed)
    estimators = fastbdr.ClusterTreeClassifier(), decision_tree
    for setup, estimator in zip(_PIXEL_SETUPS, estimators, strict=True):
        for method in methods:
            fitted, metrics = fit_tree(estimator, method, pixels)
            add_trial(setup, method, metrics | _evaluate_estimator(fitted, queries, test_labels))


def _evaluate_estimator(
    estimator: Any, queries: NDArray[Any], test_labels: NDArray[Any]
) -> dict[str, float]:
    start_time = perf_counter()
    predictions = estimator.predict(queries)
    latency = (perf_counter() - start_time) / len(queries)
    return {INFERENCE_TIME.key: latency, ACCURACY.key: float(np.mean(predictions == test_labels))}


def _format_effort_name(effort: float) -> str:
    return f"tree at effort {effort:g}"


def make_tables(results: Comparison, cnn_setup: str) -> list[Table]:
    """Build the tables of the trees; there are none if that part was not run."""
    efforts, metrics = (
        [*map(_format_effort_name, _PUBLISHED_BY_EFFORT)],
        [ACCURACY, _DISTANCE_COUNT, INFERENCE_TIME],
    )
    if not results.get_trials(*efforts):
        return []
    published = {
        (setup, metric): value
        for setup, values in zip(efforts, _PUBLISHED_BY_EFFORT.values(), strict=True)
        for metric, value in zip(metrics, values, strict=True)
    }
    feature_time = _FEATURE_TIME.summarize(
        trial.metrics for trial in results.get_trials(efforts[0])
    )
    note = f"The tree searches gradient histograms, which take another {feature_time} ms per image."
    return [
        results.make_summary_table(
            "The CNN against the cluster tree", [cnn_setup, *efforts], metrics, published, note
        ),
        results.make_summary_table(
            "Trees on the pixels", _PIXEL_SETUPS, [ACCURACY, TRAINING_TIME, *REMOVAL_METRICS], {}
        ),
    ]
