"""Label-noise removal around any scikit-learn classifier."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from fastbdr.audit.label_issues import LabelIssues, create_label_issues
from fastbdr.estimators.cross_validation import CrossValidator
from fastbdr.estimators.inputs import convert_tensor
from fastbdr.estimators.neighbor_vote import (
    build_neighbor_graph,
    compute_neighbor_stats,
    get_supported_metric,
)
from fastbdr.estimators.removal_validation import has_noise_floor, validate_removal
from fastbdr.estimators.serialization import (
    deserialize_classifier_state,
    serialize_classifier_state,
)
from fastbdr.estimators.training_data import TrainingData, find_weight_names
from fastbdr.ops.row_stats import RowStats
from fastbdr.policies import Assessment, Auto, Decision, NoiseEstimate, Policy

_MIN_SAMPLES = 20
_VALIDATION_SPLITS = 2


class BDRClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Fits a classifier without the samples whose labels are probably wrong.

    Each sample is scored out of sample: by models fitted without it, or for a k-NN by its nearest
    neighbors. Under `Auto`, the flagged samples are removed only if held-out predictions show that
    the estimator is no worse without them.

    Args:
        estimator: A classifier with `predict_proba`. It is cloned, and never fitted itself.
        policy: Flags samples once, from the out-of-sample probabilities; `Auto()` by default.
            `Classic` and `Periodic` remove what they flag, without validation.
        cv: An int, a splitter or an iterable of splits, as in `cross_val_predict`. A sample may be
            in any number of test sets. The default is repeated stratified 4-fold.
        n_jobs: The number of cross-validation models to fit in parallel.
        random_state: An int, a `RandomState` or None, which seeds the default splits.

    Attributes:
        estimator_: The classifier, fitted on the kept samples.
        keep_: A bool array of shape [n_samples], False for the removed samples. No class is removed
            entirely.
        scores_: A float array of shape [n_samples]. Higher is more likely mislabeled; NaN for a
            sample in no test set.
        label_issues_: A `LabelIssues` with the flags, suggested labels and exports.
        reason_: The reason for the decision.

    Example:
        >>> from sklearn.datasets import make_blobs
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from fastbdr import BDRClassifier
        >>> X, y = make_blobs(1000, random_state=1)
        >>> y[:100] = (y[:100] + 1) % 3
        >>> model = BDRClassifier(DecisionTreeClassifier(random_state=0)).fit(X, y)
        >>> print(model.keep_[:100].mean() < 0.2, model.keep_[100:].mean() > 0.95)
        True True
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        estimator: Any,
        *,
        policy: Policy | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.policy = policy
        self.cv = cv
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, groups: Any = None, **fit_params: Any) -> Self:
        """Score the samples, and fit a clone of the estimator on those that are kept.

        Args:
            X: Samples of shape [n_samples, n_features], or any input that the estimator accepts.
            y: Class labels of shape [n_samples].
            groups: Group labels of shape [n_samples]. The splits keep each group together, so
                that near-duplicates cannot confirm each other's labels.
            **fit_params: Arguments for every fit of the estimator. Rows with a `sample_weight` of 0
                are kept, are not scored, and do not affect the other rows.

        Returns:
            This estimator.
        """
        self._check_parameters()
        split_params = {} if groups is None else {"groups": groups}
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **split_params, **fit_params)
            fit_params, split_params = routed.estimator.fit, routed.splitter.split
        y = column_or_1d(convert_tensor(y), warn=True)
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        X, y, groups = indexable(convert_tensor(X), y, convert_tensor(groups))
        data = TrainingData(X, y, fit_params, groups, find_weight_names(self.estimator, fit_params))

        labels = data.labels[data.has_weight]
        if len(labels) < _MIN_SAMPLES or labels.min() == labels.max():
            stats, assessment = _skip_audit(data)
        else:
            stats, assessment = self._audit_rows(data, split_params)
        keep = assessment.decision.keep_mask.numpy()
        kept_data = data if keep.all() else data.select_rows(np.flatnonzero(keep))
        self.estimator_ = kept_data.fit_clone(self.estimator)
        self.keep_, self.scores_, self.reason_ = keep, assessment.scores.numpy(), assessment.reason
        issues = create_label_issues(stats, assessment, data.classes)
        self.label_issues_ = replace(issues, removed=~keep)
        return self

    def _check_parameters(self) -> None:
        if not hasattr(self.estimator, "predict_proba"):
            raise TypeError(f"estimator must have predict_proba, got {self.estimator!r}")
        if get_tags(self.estimator).input_tags.pairwise:
            raise ValueError(
                f"estimator must take features, not a precomputed matrix, got {self.estimator!r}"
            )
        if not isinstance(self.policy, Policy | None):
            raise TypeError(f"policy must be Auto(), Classic() or Periodic(), got {self.policy!r}")

    def _audit_rows(
        self, original: TrainingData, split_params: dict[str, Any]
    ) -> tuple[RowStats, Assessment]:
        """Score and select the rows in canonical order. Return the results in the input's order."""
        rows, representatives = original.order_canonically()
        data = original.select_rows(rows)
        random_state = check_random_state(self.random_state)
        validator = CrossValidator(self.estimator, data, self.n_jobs, random_state)
        get_splits = validator.resolve_cv(self.cv, original, rows, split_params)
        compute_default_stats = partial(self._compute_default_stats, random_state=random_state)
        stats = validator.compute_stats(get_splits) if get_splits else compute_default_stats(data)
        if not isinstance(self.cv, Integral | None):
            representatives = np.arange(len(rows))  # the user's splits can separate equal rows

        policy = self.policy or Auto()
        assessment = policy.audit(stats)
        flagged = assessment.decision.flagged_mask.numpy()[representatives]
        keep = ~flagged | (np.bincount(data.labels, ~flagged & data.has_weight)[data.labels] == 0)
        reason = assessment.reason
        if isinstance(policy, Auto) and not keep.all():
            splits = get_splits() if get_splits else validator.split_kfold(_VALIDATION_SPLITS)
            is_noise_evident = policy.noise_rate is not None or has_noise_floor(stats)
            removal = validate_removal(
                validator,
                list(splits),
                keep,
                compute_default_stats,
                is_noise_evident=is_noise_evident,
            )
            keep |= not removal.should_remove
            action = "removed" if removal.should_remove else "kept"
            reason += f"; the flagged rows are {action}: {removal.reason}"

        positions = rows.argsort()
        sources = torch.from_numpy(representatives[positions])
        decision = Decision(*(torch.from_numpy(mask[positions]) for mask in (flagged, keep)))
        return RowStats(*(field[sources] for field in stats)), assessment._replace(
            decision=decision, scores=assessment.scores[sources], reason=reason
        )

    def _compute_default_stats(
        self, data: TrainingData, random_state: np.random.RandomState
    ) -> RowStats:
        if data.groups is None and (metric := get_supported_metric(self.estimator, data.X)):
            return compute_neighbor_stats(build_neighbor_graph(data.X, metric), data.labels)
        return CrossValidator(self.estimator, data, self.n_jobs, random_state).compute_stats(None)

    def predict(self, X: Any) -> Any:
        """Predict classes with `estimator_`.

        Args:
            X: Queries of shape [n_queries, n_features], or any input that the estimator accepts.

        Returns:
            Labels of shape [n_queries].
        """
        return self._get_fitted_estimator().predict(convert_tensor(X))

    def predict_proba(self, X: Any) -> Any:
        """Predict class probabilities with `estimator_`.

        Args:
            X: Queries of shape [n_queries, n_features], or any input that the estimator accepts.

        Returns:
            Probabilities of shape [n_queries, n_classes].
        """
        return self._get_fitted_estimator().predict_proba(convert_tensor(X))

    @available_if(lambda self: hasattr(self.estimator, "predict_log_proba"))  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Any:
        """Predict log-probabilities with `estimator_`, if it has this method.

        Args:
            X: Queries of shape [n_queries, n_features], or any input that the estimator accepts.

        Returns:
            Log-probabilities of shape [n_queries, n_classes].
        """
        return self._get_fitted_estimator().predict_log_proba(convert_tensor(X))

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Any:
        """Compute decision values with `estimator_`, if it has this method.

        Args:
            X: Queries of shape [n_queries, n_features], or any input that the estimator accepts.

        Returns:
            Values of shape [n_queries, n_classes], or [n_queries] for two classes.
        """
        return self._get_fitted_estimator().decision_function(convert_tensor(X))

    @property
    def classes_(self) -> Any:
        """The class labels, of shape [n_classes]."""
        return self._get_fitted_estimator().classes_

    @property
    def n_features_in_(self) -> Any:
        """The number of features that `estimator_` was fitted on."""
        return self._get_fitted_estimator().n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        """The feature names that `estimator_` was fitted on."""
        return self._get_fitted_estimator().feature_names_in_

    def get_metadata_routing(self) -> Any:
        """Describe how `fit` routes metadata.

        Returns:
            A scikit-learn `MetadataRouter`.
        """
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            estimator=self.estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit")
        )
        return router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )

    def _get_fitted_estimator(self) -> Any:
        check_is_fitted(self)
        return self.estimator_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = deepcopy(get_tags(self.estimator).input_tags)
        return tags

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(vars(self))
        issues = attributes.pop("label_issues_", None)
        return serialize_classifier_state(attributes, None if issues is None else vars(issues))

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, issue_fields = deserialize_classifier_state(state)
        self.__dict__.update(attributes)
        if issue_fields:
            self.label_issues_ = LabelIssues(**issue_fields)


def _skip_audit(data: TrainingData) -> tuple[RowStats, Assessment]:
    unknown = torch.full((len(data.y),), torch.nan, dtype=torch.float32, device="cpu")
    keep = torch.ones_like(unknown, dtype=torch.bool)
    reason = f"scoring labels requires at least 2 classes and {_MIN_SAMPLES} samples"
    assessment = Assessment(Decision(~keep, keep), NoiseEstimate(), unknown, reason)
    return RowStats.from_losses(unknown, torch.from_numpy(data.labels)), assessment
