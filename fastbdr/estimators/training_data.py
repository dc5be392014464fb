"""The arguments of a `fit` call, and subsets of their rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import clone
from sklearn.utils import _safe_indexing, column_or_1d
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object

from fastbdr.estimators.row_hashing import hash_rows

type Indices = NDArray[np.intp]


@dataclass(frozen=True)
class TrainingData:
    """Training rows with their metadata.

    Attributes:
        X: Anything that scikit-learn can index by row.
        y: The labels, of shape [n_samples].
        fit_params: Keyword arguments of the estimator's `fit`. Those of length n_samples are
            per-sample.
        groups: Group labels of shape [n_samples], or None.
        weight_names: The keys of `fit_params` that are sample weights.
    """

    X: Any
    y: NDArray[Any]
    fit_params: Mapping[str, Any] = field(default_factory=dict)
    groups: Any = None
    weight_names: tuple[str, ...] = ()

    @cached_property
    def classes(self) -> NDArray[Any]:
        return np.unique(self.y)

    @cached_property
    def labels(self) -> Indices:
        """Each row's index into `classes`."""
        return np.asarray(self.classes.searchsorted(self.y))

    @cached_property
    def row_hashes(self) -> NDArray[np.uint64]:
        """The hash of each row of `X`."""
        return hash_rows(self.X)

    @cached_property
    def has_weight(self) -> NDArray[np.bool_]:
        """False for the rows of weight 0, which are no evidence about any label."""
        mask = np.ones(len(self.y), bool)
        for weights in filter(self._is_per_sample, map(self.fit_params.get, self.weight_names)):
            mask &= column_or_1d(weights, input_name="sample_weight") != 0
        return mask

    def select_rows(self, rows: Indices) -> TrainingData:
        fit_params = {
            name: _safe_indexing(value, rows) if self._is_per_sample(value) else value
            for name, value in self.fit_params.items()
        }
        groups = None if self.groups is None else _safe_indexing(self.groups, rows)
        X = _safe_indexing(self.X, rows)
        return replace(self, X=X, y=self.y[rows], fit_params=fit_params, groups=groups)

    def fit_clone(self, estimator: Any) -> Any:
        return clone(estimator).fit(self.X, self.y, **self.fit_params)

    def order_canonically(self) -> tuple[Indices, Indices]:
        """Order the rows pseudo-randomly, in a way that depends only on their content.

        Returns:
            The row indices, with the rows of weight 0 last, and for each the position in that order
            of the first row with equal features, label and metadata.
        """
        metadata = filter(self._is_per_sample, [self.groups, *self.fit_params.values()])
        keys = np.stack([*map(hash_rows, metadata), self.labels.astype(np.uint64), self.row_hashes])
        rows = np.lexsort((*keys, ~self.has_weight))
        key_ids = np.r_[0, np.diff(keys[:, rows]).any(0).cumsum()]
        order = np.arange(len(rows))
        np.random.default_rng(0).shuffle(order[: self.has_weight.sum()])  # separates duplicates
        first_positions = np.unique(key_ids[order], return_index=True)[1]
        return rows[order], first_positions[key_ids[order]]

    def _is_per_sample(self, value: Any) -> bool:
        shape = (len(value),) if isinstance(value, list | tuple) else np.shape(value)
        return shape[:1] == self.y.shape


def find_weight_names(estimator: Any, fit_params: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys of `fit_params` that reach `estimator`, or a part of it, as sample_weight."""

    def find_aliases(routing: Any) -> Iterator[Any]:
        if isinstance(routing, MetadataRouter):
            for _, child in routing:
                yield from find_aliases(child.router)
        else:
            yield routing.fit.requests.get("sample_weight")

    names = {"sample_weight"}
    if get_config()["enable_metadata_routing"]:
        names.update(find_aliases(get_routing_for_object(estimator)))
    return tuple(name for name in fit_params if name.rpartition("__")[2] in names)
