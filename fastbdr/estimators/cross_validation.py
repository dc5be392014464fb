"""Out-of-sample statistics from any classifier, by cross-validation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from numbers import Integral
from typing import Any

import numpy as np
import torch
from joblib import effective_n_jobs
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state, indexable
from sklearn.utils.parallel import Parallel, delayed

from fastbdr.estimators.fold_prediction import fit_predict_fold
from fastbdr.estimators.training_data import Indices, TrainingData
from fastbdr.estimators.votes import VoteSummary, compute_vote_stats, summarize_votes
from fastbdr.ops.row_stats import RowStats

type Split = tuple[Indices, Indices]  # the training rows and the test rows
type SplitFactory = Callable[[], Iterable[Split]]

_N_SPLITS, _N_REPEATS = 4, 3
_MIN_CLASS_SIZE_FOR_ONE_FOLD = 24
_SATURATED_PROBABILITY = 0.99


def compute_cross_val_stats(
    estimator: Any,
    X: Any,
    labels: Indices,
    *,
    cv: Any = None,
    n_jobs: int | None = None,
    random_state: Any = 0,
) -> RowStats:
    """Return out-of-sample statistics of shape [n_samples]; see `BDRClassifier` for the arguments.

    `labels` holds class indices, contiguous from 0.
    """
    data = TrainingData(*indexable(X, np.asarray(labels)))
    rows, _ = data.order_canonically()
    validator = CrossValidator(
        estimator, data.select_rows(rows), n_jobs, check_random_state(random_state)
    )
    stats = validator.compute_stats(validator.resolve_cv(cv, data, rows, {}))
    return RowStats(*(field[torch.from_numpy(rows.argsort())] for field in stats))


@dataclass(frozen=True)
class CrossValidator:
    """Fits clones of an estimator on subsets of `data`, and predicts other rows.

    Rows of weight 0 are in no split.
    """

    estimator: Any
    data: TrainingData
    n_jobs: int | None
    random_state: np.random.RandomState

    def resolve_cv(
        self, cv: Any, original: TrainingData, rows: Indices, split_params: dict[str, Any]
    ) -> SplitFactory | None:
        """Return the splits of `cv`, or None for the default. `data` is `rows` of `original`."""
        if cv is None:
            return None
        splitter = check_cv(cv, original.y, classifier=True)
        if isinstance(cv, Integral):
            splits = list(self.split_kfold(int(cv)))
            return lambda: splits

        # A splitter may depend on the positions of the rows, so it gets the original order.
        positions = rows.argsort()
        has_weight = self.data.has_weight

        def generate_splits() -> Iterator[Split]:
            for split in splitter.split(original.X, original.y, **split_params):
                train, test = (np.sort(positions[part]) for part in split)
                yield train[has_weight[train]], test[has_weight[test]]

        return generate_splits

    def split_kfold(self, n_splits: int, rows: Indices | None = None) -> Iterator[Split]:
        """Yield shuffled k-fold splits of `rows`: by group if there are groups, else stratified."""
        rows = np.flatnonzero(self.data.has_weight) if rows is None else rows
        if self.data.groups is None:
            order = np.lexsort((self.random_state.random_sample(len(rows)), self.data.labels[rows]))
            fold_ids = order.argsort() % n_splits
        else:
            groups, group_ids = np.unique(np.asarray(self.data.groups)[rows], return_inverse=True)
            fold_ids = self.random_state.permutation(len(groups))[group_ids] % n_splits
        for fold in range(n_splits):
            yield rows[fold_ids != fold], rows[fold_ids == fold]

    def compute_stats(self, get_splits: SplitFactory | None) -> RowStats:
        """Return the statistics of each row's mean out-of-sample probabilities."""
        if get_splits is None:
            summary, totals = self._predict_bagged(self._split_repeated_kfold)
        else:
            summary, totals = self.predict(get_splits())
            is_saturated = np.maximum(summary.given, summary.top_other) > (
                _SATURATED_PROBABILITY * totals
            )
            # With saturated probabilities every error of the model looks like a wrong label.
            if is_saturated.sum() > np.count_nonzero(totals) / 2:
                summary, totals = self._predict_bagged(partial(self._nest_splits, get_splits))
        return compute_vote_stats(summary, totals, self.data.labels, len(self.data.classes))

    def predict(self, splits: Iterable[Split]) -> tuple[VoteSummary, NDArray[np.float64]]:
        """Sum each row's probabilities over the splits that test it, and count those splits."""
        labels = self.data.labels
        keys = self.data.row_hashes + labels.astype(np.uint64)
        votes = csr_array((len(labels), len(self.data.classes)), dtype=np.float32)
        totals = np.zeros(len(labels))
        # Many classifiers reject a single class.
        usable_splits = (
            (train, test)
            for train, test in splits
            if len(test) and (labels[train] != labels[train[:1]]).any()
        )
        # Batches bound the memory; `return_as="generator"` is not supported by every backend.
        with Parallel(self.n_jobs) as parallel:
            for batch in batched(usable_splits, 2 * effective_n_jobs(self.n_jobs), strict=False):
                tasks = (
                    delayed(fit_predict_fold)(self.estimator, self.data, train, test, keys[test])
                    for train, test in batch
                )
                for (_, test), fold_votes in zip(batch, parallel(tasks), strict=True):
                    votes += fold_votes
                    np.add.at(totals, test, 1)
        return summarize_votes(votes, labels), totals

    def _predict_bagged(
        self, get_splits: Callable[..., Iterable[Split]]
    ) -> tuple[VoteSummary, NDArray[np.float64]]:
        class_sizes = np.bincount(self.data.labels[self.data.has_weight])
        if np.median(class_sizes[class_sizes > 0]) >= _MIN_CLASS_SIZE_FOR_ONE_FOLD:
            # One fold may have too few rows, as for `n_neighbors`. Other errors recur below.
            with suppress(ValueError):
                return self.predict(get_splits(inverted=True))
        return self.predict(get_splits(inverted=False))

    def _split_repeated_kfold(
        self, rows: Indices | None = None, *, inverted: bool
    ) -> Iterator[Split]:
        """Yield repeated k-fold splits; `inverted` trains on one fold and tests on the others.

        One model's probabilities may be all 0 or 1, which carries no confidence. Inverted splits
        give each row nine predictions for the cost of three full fits.
        """
        for _ in range(_N_REPEATS):
            for train, test in self.split_kfold(_N_SPLITS, rows):
                yield (test, train) if inverted else (train, test)

    def _nest_splits(self, get_splits: SplitFactory, *, inverted: bool) -> Iterator[Split]:
        for train, test in get_splits():
            for subset, _ in self._split_repeated_kfold(train, inverted=inverted):
                yield subset, test
