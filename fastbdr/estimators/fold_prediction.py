"""One fold of a cross-validation. Worker processes import this module, so it avoids torch.

Each prediction keeps only its leading classes, so memory does not grow with samples × classes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack
from sklearn.utils import _safe_indexing, gen_batches

from fastbdr.estimators.training_data import Indices, TrainingData

_MAX_CLASSES_PER_PREDICTION = 16
_MAX_PROBABILITIES_PER_CALL = 1 << 22


def fit_predict_fold(
    estimator: Any, data: TrainingData, train: Indices, test: Indices, test_keys: NDArray[np.uint64]
) -> Any:
    """Return sparse probabilities of shape [n_samples, n_classes], empty outside `test`.

    Test rows with equal `test_keys` share one prediction, since a k-NN's query time grows with the
    number of duplicates.
    """
    model = _fit_fold(estimator, data, train)
    class_count = len(data.classes)
    _, first, inverse = np.unique(test_keys, return_index=True, return_inverse=True)
    chunks = gen_batches(len(first), _MAX_PROBABILITIES_PER_CALL // class_count + 1)
    votes = vstack([_predict_top_classes(model, data, test[first[chunk]]) for chunk in chunks])
    shape = len(data.y), len(first)
    return csr_array((np.ones(len(test), np.float32), (test, inverse)), shape) @ votes


def _fit_fold(estimator: Any, data: TrainingData, train: Indices) -> Any:
    try:
        return data.select_rows(train).fit_clone(estimator)
    except ValueError:
        # XGBoost needs contiguous labels, and `class_weight` or `priors` need every class.
        first_rows = np.unique(data.labels, return_index=True)[1]
        added_rows = np.delete(first_rows, data.labels[train])
        if not len(added_rows):
            raise
    return data.select_rows(np.r_[train, added_rows]).fit_clone(estimator)


def _predict_top_classes(model: Any, data: TrainingData, rows: Indices) -> Any:
    """Return the probabilities of the given label and the leading classes, as a CSR matrix."""
    probabilities = np.asarray(model.predict_proba(_safe_indexing(data.X, rows)), np.float32)
    count = min(_MAX_CLASSES_PER_PREDICTION, probabilities.shape[1])
    model_classes = data.classes.searchsorted(model.classes_)
    priorities = np.where(model_classes == data.labels[rows, None], np.inf, probabilities)
    columns = np.argpartition(-priorities, count - 1)[:, :count]
    values = np.take_along_axis(probabilities, columns, 1).ravel()
    row_offsets = np.arange(0, len(values) + 1, count)
    return csr_array(
        (values, model_classes[columns].ravel(), row_offsets), (len(rows), len(data.classes))
    )
