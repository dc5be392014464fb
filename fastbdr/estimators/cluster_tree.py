"""The cluster-tree k-NN as a scikit-learn estimator."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fastbdr._native import SearchParameters, knn_max_samples
from fastbdr.estimators.index import Index
from fastbdr.estimators.inputs import NATIVE_DTYPES, convert_tensor, try_convert_matrix
from fastbdr.estimators.serialization import deserialize_tree_state, serialize_tree_state

_MAX_CACHED_SEARCHES = 16
# The native method, its parameters, and the expected feature names.
type _PreparedSearch = tuple[Callable[..., Any], SearchParameters | None, NDArray[Any] | None]


class ClusterTreeClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A k-nearest-neighbor classifier on an inverted-file index of class-conditional clusters.

    If the clusters near a query have one class, that class is predicted. Otherwise the nearest
    samples vote, and a tie goes to the first class, as in `KNeighborsClassifier`.

    Args:
        n_neighbors: The number of samples that vote.
        metric: The distance. A change takes effect at the next `fit`.
        effort: The trade between speed and recall, which can be changed after `fit`. At 1,
            `kneighbors` misses about one neighbor in 500, and each doubling divides that by four;
            `predict` uses the cheapest search that loses at most 0.2 points of held-out accuracy.
            `"exact"` returns the neighbors of a brute-force search.

    Attributes:
        classes_: The sorted class labels, of shape [n_classes].
        n_features_in_: The number of features of the fitted `X`.
        feature_names_in_: The column names of the fitted `X`, if it had any.
        n_samples_fit_: The number of fitted samples.

    Example:
        >>> from fastbdr import ClusterTreeClassifier
        >>> X, y = [[0.0], [1.0], [8.0], [9.0]], ["low", "low", "high", "high"]
        >>> tree = ClusterTreeClassifier(n_neighbors=1).fit(X, y)
        >>> tree.predict([[2.0], [7.0]]).tolist()
        ['low', 'high']
        >>> tree.kneighbors([[2.0]], n_neighbors=2)
        (array([[1., 2.]]), array([[1, 0]]))
    """

    _index: Index
    _search_cache: dict[tuple[Any, ...], _PreparedSearch]

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        effort: float | Literal["exact"] = 1.0,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.effort = effort

    def fit(self, X: Any, y: Any) -> Self:
        """Build the index on a copy of `X`, and calibrate `effort`.

        Args:
            X: A dense array, DataFrame or CPU tensor of shape [n_samples, n_features].
            y: Class labels of any type, of shape [n_samples].

        Returns:
            This estimator.

        Raises:
            ValueError: If a parameter is invalid, or `X` has a non-finite value, a magnitude above
                1e30, more than 65,536 features or more than 2^30 samples.
        """
        if self.metric not in ("euclidean", "cosine"):
            raise ValueError(f"metric must be 'euclidean' or 'cosine', got {self.metric!r}")
        _check_search_arguments(self.n_neighbors, self.effort)
        if self.n_neighbors > knn_max_samples:
            raise ValueError(
                f"n_neighbors must be at most {knn_max_samples}, got {self.n_neighbors}"
            )
        self.__dict__.pop("_index", None)  # a failed fit leaves the estimator unfitted
        self._search_cache = {}
        X, y = validate_data(self, convert_tensor(X), convert_tensor(y), dtype=NATIVE_DTYPES)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.n_samples_fit_ = len(X)
        self._index = Index.build(X, labels, int(self.n_neighbors), self.metric)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class of each query.

        Args:
            X: Queries of shape [n_queries, n_features].

        Returns:
            Labels of shape [n_queries].
        """
        class_indices = self._run_search("predict", X, self.n_neighbors)
        labels: NDArray[Any] = self.classes_[class_indices]
        return labels

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Compute each class's fraction of the votes, which is 1 if the clusters have one class.

        Args:
            X: Queries of shape [n_queries, n_features].

        Returns:
            Probabilities of shape [n_queries, n_classes], in the order of `classes_`.
        """
        probabilities: NDArray[np.float64] = self._run_search("predict_proba", X, self.n_neighbors)
        return probabilities

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find the nearest fitted samples of each query.

        Args:
            X: Queries of shape [n_queries, n_features]. If None, the queries are the fitted
                samples, and no sample is its own neighbor.
            n_neighbors: The number of neighbors; by default the estimator's.
            return_distance: Whether to return the distances too.

        Returns:
            `(distances, indices)`, or only `indices`, of shape [n_queries, n_neighbors], nearest
            first. The distances are exact at any effort.
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if X is None:
            distances, indices = self._find_leave_one_out_neighbors(k)
        else:
            distances, indices = self._run_search("find_neighbors", X, k)
        return (distances, indices) if return_distance else indices

    def distance_computations(self, X: Any) -> NDArray[np.int64]:
        """Count the distances to centroids and samples that `predict` computes, with repeats.

        Args:
            X: Queries of shape [n_queries, n_features].

        Returns:
            Counts of shape [n_queries].
        """
        counts: NDArray[np.int64] = self._run_search("count_distances", X, self.n_neighbors)
        return counts

    @property
    def index_bytes_(self) -> int:
        """The size of the index, excluding the copy of `X` and `y`."""
        check_is_fitted(self)
        return self._index.nbytes

    def _run_search(self, method_name: str, X: Any, k: int) -> Any:
        # Validating the parameters takes longer than one query, so the result is cached.
        try:
            search, parameters, names = self._search_cache[method_name, k, type(k), self.effort]
        except AttributeError, KeyError, TypeError:
            search, parameters, names = self._prepare_search(method_name, k)
        # scikit-learn's input validation is slower still, so it is the last resort. The native
        # method returns None for input that it cannot read in place.
        result = search(X, k, parameters) if names is None and type(X) is np.ndarray else None
        if result is None:
            X = convert_tensor(X)
            result = search(try_convert_matrix(X, names), k, parameters)
        if result is None:
            X = validate_data(self, X, reset=False, dtype=NATIVE_DTYPES)
            result = search(try_convert_matrix(X, None), k, parameters)
        return result

    def _prepare_search(self, method_name: str, k: int) -> _PreparedSearch:
        check_is_fitted(self)
        effort, index = self.effort, self._index
        _check_search_arguments(k, effort)
        if k > self.n_samples_fit_:
            raise ValueError(
                f"n_neighbors must be at most the fitted n_samples = {self.n_samples_fit_}, got {k}"
            )
        parameters = None
        if effort != "exact":
            is_vote = method_name != "find_neighbors"
            parameters = index.make_search_parameters(effort, k, is_vote=is_vote)
        feature_names = getattr(self, "feature_names_in_", None)
        prepared = getattr(index.native, method_name), parameters, feature_names
        if len(self._search_cache) >= _MAX_CACHED_SEARCHES:
            self._search_cache.clear()
        self._search_cache[method_name, k, type(k), effort] = prepared
        return prepared

    def _find_leave_one_out_neighbors(
        self, k: int
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        search, parameters, _ = self._prepare_search("find_neighbors", k)
        count = self.n_samples_fit_
        if k == count:
            raise ValueError(f"n_neighbors must be at most {count - 1} when X is None, got {k}")
        distances, indices = search(self._index.samples, k + 1, parameters)
        is_other = indices != np.arange(count)[:, None]
        is_other[is_other.all(1), -1] = False  # duplicates can displace the sample itself
        return distances[is_other].reshape(count, k), indices[is_other].reshape(count, k)

    def __sklearn_is_fitted__(self) -> bool:
        return "_index" in self.__dict__

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(vars(self))
        attributes.pop("_search_cache", None)
        index = attributes.pop("_index", None)
        return serialize_tree_state(attributes, index)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, index = deserialize_tree_state(state)
        self.__dict__.update(attributes)
        if index:
            self._index, self._search_cache = index, {}


def _check_search_arguments(k: Any, effort: Any) -> None:
    if not (isinstance(k, (int, np.integer)) and k >= 1):
        raise ValueError(f"n_neighbors must be a positive integer, got {k!r}")
    if isinstance(effort, str):
        is_valid = effort == "exact"
    else:
        is_number = isinstance(effort, (float, int, np.floating, np.integer))
        is_valid = is_number and 0 < float(effort) < math.inf
    if not is_valid:
        raise ValueError(f"effort must be a positive number or 'exact', got {effort!r}")
