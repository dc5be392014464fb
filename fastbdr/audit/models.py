"""The classifiers that score the labels in `fastbdr audit`, always out of sample."""

import warnings

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import quantile_transform
from tqdm import tqdm

from fastbdr.audit.tables.encoding import Features

type FloatArray = NDArray[np.float32]

_FOLD_COUNT = 5
_L2_PENALTY = 0.3
_TREE_COUNT = 200
_TREES_PER_STEP = 40  # of the progress bar
_MIN_LEAF_SIZE = 3  # a leaf of one sample would repeat that sample's wrong label
_MAX_SAMPLES_PER_TREE = 25_000
_MAX_FOREST_BYTES = 2**30
_NODE_BYTES = 64
_PCA_COMPONENT_COUNT = 16
_MIN_PROBABILITY = 1e-4


def predict_out_of_sample(features: Features, labels: NDArray[np.intp]) -> tuple[FloatArray, str]:
    """Predict each sample's class with models that were not fitted on it.

    Args:
        features: The encoded samples.
        labels: Class indices, shape [sample_count]. At least two classes have two samples.

    Returns:
        The probabilities, shape [sample_count, class_count], and a description of the model.
    """
    if not features.embeddings.size:
        return _predict_out_of_bag(features.tabular, labels), "extra trees, out of bag"
    embeddings = _scale_to_unit_norm(features.embeddings)
    if not features.tabular.size:
        return _predict_out_of_fold(embeddings, labels), "logistic regression, cross-validated"
    all_features = np.hstack([_scale_to_unit_norm(features.tabular), embeddings])
    linear = _predict_out_of_fold(all_features, labels)
    pca = PCA(min(_PCA_COMPONENT_COUNT, *embeddings.shape), random_state=0)
    forest = _predict_out_of_bag(
        np.hstack([features.tabular, pca.fit_transform(embeddings)]), labels
    )
    description = "a blend of cross-validated logistic regression and out-of-bag extra trees"
    return _blend_predictions(linear, forest, labels), description


def _predict_out_of_bag(features: FloatArray, labels: NDArray[np.intp]) -> FloatArray:
    bytes_per_leaf = 2 * (_NODE_BYTES + 8 * (int(labels.max()) + 1))
    leaf_limit = _MAX_FOREST_BYTES // (_TREE_COUNT * bytes_per_leaf)
    samples_per_tree = min(len(labels), _MAX_SAMPLES_PER_TREE)
    forest = ExtraTreesClassifier(
        min_samples_leaf=max(_MIN_LEAF_SIZE, samples_per_tree // leaf_limit),
        max_features=0.5 if features.shape[1] <= 64 else "sqrt",
        bootstrap=True,
        max_samples=samples_per_tree,
        warm_start=True,
        n_jobs=-1,
        random_state=0,
    )
    # Extra trees draw thresholds uniformly, so skewed features are replaced by their quantiles.
    quantiles = quantile_transform(features, n_quantiles=min(1000, len(labels)), random_state=0)
    for tree_count in tqdm(
        range(_TREES_PER_STEP, _TREE_COUNT + 1, _TREES_PER_STEP), "Scoring", delay=1
    ):
        forest.set_params(n_estimators=tree_count, oob_score=tree_count == _TREE_COUNT)
        forest.fit(quantiles, labels)
    return np.asarray(forest.oob_decision_function_, np.float32)


def _predict_out_of_fold(features: FloatArray, labels: NDArray[np.intp]) -> FloatArray:
    class_sizes = np.bincount(labels)
    folds = StratifiedKFold(min(_FOLD_COUNT, class_sizes.max()), shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about small classes
        splits = list(folds.split(features, labels))
    probabilities = np.zeros((len(labels), len(class_sizes)), np.float32)
    for train, test in tqdm(splits, "Scoring", unit=" folds", delay=1):
        model = LogisticRegression(alpha=_L2_PENALTY, max_iter=1000)
        model.fit(features[train], labels[train])
        probabilities[np.ix_(test, model.classes_)] = model.predict_proba(features[test])
    return probabilities


def _blend_predictions(
    first: FloatArray, second: FloatArray, labels: NDArray[np.intp]
) -> FloatArray:
    """Return the convex combination with the lowest log loss."""
    weights = np.linspace(0, 1, 11, dtype=np.float32)[:, None]
    given = np.arange(len(labels)), labels
    likelihoods = weights * first[given] + (1 - weights) * second[given]
    weight = weights[np.log(likelihoods + _MIN_PROBABILITY).sum(1).argmax()]
    return np.asarray(weight * first + (1 - weight) * second)


def _scale_to_unit_norm(features: FloatArray) -> FloatArray:
    """Center the rows and scale their RMS norm to 1, so one regularization fits any encoder."""
    centered = features - features.mean(0)
    return np.asarray(centered / (np.sqrt(centered.var(0).sum()) or 1))
