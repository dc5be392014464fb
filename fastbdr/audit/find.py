"""`find_label_issues`: the audit of labels against predictions or features."""

from dataclasses import replace
from typing import Any

from fastbdr._extras import require
from fastbdr.audit.label_issues import LabelIssues, create_label_issues, match_class_names
from fastbdr.audit.labels import check_class_count, convert_labels, encode_labels, match_columns
from fastbdr.audit.predictions import (
    PredictionMatrix,
    compute_logit_stats,
    compute_probability_stats,
)
from fastbdr.policies import Auto


def find_label_issues(
    labels: Any,
    pred_probs: Any = None,
    logits: Any = None,
    features: Any = None,
    *,
    noise_rate: float | None = None,
    classes: Any = None,
) -> LabelIssues:
    """Find the labels that are probably wrong, with the policy that `BDR` uses in training.

    Give `pred_probs` or `logits` from a model that was not trained on these rows, or `features`,
    from which the nearest neighbours and a linear probe then predict each label. `features` also
    adds near-duplicates and outlier scores, and can be combined with either of the others. Each
    matrix can be an ndarray, a memory map, a tensor or a DataFrame.

    Args:
        labels: One label of any type for each sample, shape [sample_count].
        pred_probs: Out-of-sample class probabilities, shape [sample_count, class_count]. With
            shape [sample_count], the probability of the second of two classes.
        logits: Out-of-sample logits or log-probabilities, with a shape as for `pred_probs`.
        features: Embeddings or other numeric features, shape [sample_count, feature_count].
        noise_rate: The fraction of wrong labels, if it is known. It replaces the test for noise.
        classes: The label of each column of `pred_probs` or `logits`, shape [class_count]. The
            default is a DataFrame's column names if they are the labels; else integer labels in
            [0, class_count) are column indices; else the columns are the sorted distinct labels.

    Returns:
        The flags, scores and suggested labels, in the order of the input.

    Raises:
        ValueError: If the shapes disagree, a label is missing or has no column, a value is NaN,
            `pred_probs` holds logits, or `logits` holds probabilities.
        TypeError: If `labels` is not a sequence, or the predictions are not numbers.

    Example:
        >>> import numpy as np
        >>> import fastbdr
        >>> points = np.random.default_rng(0).normal(size=(400, 2))
        >>> points[200:] += 10
        >>> labels = np.repeat(["cat", "dog"], 200)
        >>> labels[::10] = labels[::10][::-1]
        >>> issues = fastbdr.find_label_issues(labels, features=points)
        >>> print(issues.flagged[:3], issues.labels[0], issues.suggested_labels[0])
        [ True False False] dog cat
    """
    if pred_probs is not None and logits is not None:
        raise ValueError("expected at most one of pred_probs and logits, got both")
    has_predictions = pred_probs is not None or logits is not None
    if not has_predictions and features is None:
        raise ValueError("expected at least one of pred_probs, logits and features, got none")
    if not has_predictions and classes is not None:
        raise ValueError("classes names the columns of pred_probs or logits, but got neither")
    policy = Auto(noise_rate=noise_rate)
    label_values = convert_labels(labels)

    if has_predictions:
        name, values = ("pred_probs", pred_probs) if logits is None else ("logits", logits)
        matrix = PredictionMatrix(values, name)
        if matrix.sample_count != len(label_values):
            raise ValueError(
                f"{name} must have {len(label_values):,} rows like labels, got "
                f"{matrix.sample_count:,}"
            )
        classes, label_indices = match_columns(
            label_values, matrix.class_count, classes, matrix.column_names
        )
        compute_stats = compute_probability_stats if logits is None else compute_logit_stats
        stats = compute_stats(matrix, label_indices)
    else:
        classes, label_indices = encode_labels(label_values)
        check_class_count(len(classes), len(label_indices))

    extra_fields: dict[str, Any] = {"class_names": match_class_names(classes, labels)}
    if features is not None:
        require("sklearn", "sklearn")
        from fastbdr.audit.feature_model import compute_feature_stats
        from fastbdr.audit.features import compute_outlier_scores, find_duplicates, prepare_features
        from fastbdr.estimators.neighbor_vote import build_neighbor_graph

        features = prepare_features(features, label_indices)
        graph = build_neighbor_graph(features)
        extra_fields["duplicate_of"] = find_duplicates(graph)
        extra_fields["outlier_scores"] = compute_outlier_scores(graph)
        if not has_predictions:
            stats = compute_feature_stats(features, graph, label_indices)
    return replace(create_label_issues(stats, policy.audit(stats), classes), **extra_fields)
