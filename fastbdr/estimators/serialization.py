"""The pickle schemas of the estimators, and their migrations.

A `ClusterTreeClassifier` is stored as bytes, so nothing is interpreted before the checksum passes:

- "format": FORMAT_VERSION
- "attributes": a pickle of the parameters and the public fitted attributes, by name
- "index": an .npy file for each of INDEX_KEYS; empty if the estimator is not fitted
- "sha256": the digest of "attributes" and "index"

A `BDRClassifier` is stored as:

- "format": FORMAT_VERSION
- "attributes": the parameters and the public fitted attributes, by name
- "label_issues": the fields LABEL_ISSUE_KEYS of `label_issues_`; empty if it is not fitted

In both, "attributes" also has any that scikit-learn or a subclass set. In format 1 the index had
other keys and no tuned vote, and a `BDRClassifier` was its attribute dict alone.
"""

import dataclasses
import hashlib
import pickle
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np

from fastbdr.estimators.calibration import check_shapes, get_high_recall_parameters
from fastbdr.estimators.index import Index

FORMAT_VERSION = 2
INDEX_KEYS = (
    "samples",  # uint8, float32 or float64 [n_samples, n_features]
    "labels",  # int32 [n_samples]: indices into classes_
    "metric",  # "euclidean" or "cosine"
    "mean",  # float64 [n_features]
    "scale",  # float64 scalar
    "components",  # float32 [n_components, n_features]
    "cluster_ids",  # int32 [n_samples]
    "coarse_cluster_ids",  # int32 [n_clusters]
    "held_out_ids",  # int32 [n_held_out]
    "calibration_table",  # float64; see the calibration module
    "vote_parameters",  # float64 [4]; empty if the table is
    "calibrated_k",  # integer scalar
)
LABEL_ISSUE_KEYS = (
    "flagged",
    "removed",
    "scores",
    "classes",
    "label_indices",
    "predicted_indices",
    "suggested_indices",
    "noise_rate",
    "class_noise_rates",
    "reason",
)
_RENAMED_FORMAT_1_KEYS = {
    "axes": "components",
    "hypernode_of_sample": "cluster_ids",
    "group_of_hypernode": "coarse_cluster_ids",
    "held_out": "held_out_ids",
    "calibration": "calibration_table",
}
_CORRUPT_MESSAGE = "the pickle of this ClusterTreeClassifier was truncated or altered"


def serialize_tree_state(attributes: Mapping[str, Any], index: Index | None) -> dict[str, Any]:
    """Return the stored form of a `ClusterTreeClassifier`."""
    pickled = pickle.dumps(dict(attributes), protocol=4)
    files = {}
    if index:
        arrays = index.get_arrays()
        files = {key: _encode_array(arrays[key]) for key in INDEX_KEYS}
    digest = compute_checksum(pickled, files)
    return {"format": FORMAT_VERSION, "attributes": pickled, "index": files, "sha256": digest}


def deserialize_tree_state(state: Any) -> tuple[dict[str, Any], Index | None]:
    """Return the attributes and the index of a stored `ClusterTreeClassifier` of any format."""
    index = None
    try:
        _check_format("ClusterTreeClassifier", state["format"])
        if state["sha256"] != compute_checksum(state["attributes"], state["index"]):
            raise pickle.UnpicklingError(_CORRUPT_MESSAGE)
        if arrays := {key: _decode_array(file) for key, file in state["index"].items()}:
            if state["format"] == 1:
                arrays = _migrate_index_from_format_1(arrays)
            check_shapes(arrays["calibration_table"], arrays["vote_parameters"])
            index = Index({key: arrays[key] for key in INDEX_KEYS})
    except (AttributeError, EOFError, LookupError, TypeError, ValueError) as error:
        raise pickle.UnpicklingError(_CORRUPT_MESSAGE) from error
    return pickle.loads(state["attributes"]), index


def serialize_classifier_state(
    attributes: Mapping[str, Any], issue_fields: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the stored form of a `BDRClassifier`."""
    issues = {key: issue_fields[key] for key in LABEL_ISSUE_KEYS} if issue_fields else {}
    return {"format": FORMAT_VERSION, "attributes": dict(attributes), "label_issues": issues}


def deserialize_classifier_state(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the attributes and the `LabelIssues` fields of a stored `BDRClassifier`."""
    if "format" not in state:
        state = _migrate_classifier_from_format_1(state)
    _check_format("BDRClassifier", state["format"])
    return dict(state["attributes"]), dict(state["label_issues"])


def compute_checksum(attributes: bytes, files: Mapping[str, bytes]) -> str:
    """Return the SHA-256 digest of a stored `ClusterTreeClassifier`."""
    digest = hashlib.sha256(attributes)
    for key, file in sorted(files.items()):
        digest.update(key.encode())
        digest.update(file)
    return digest.hexdigest()


def _check_format(class_name: str, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise pickle.UnpicklingError(
            f"a {class_name} must be stored in format 1 to {FORMAT_VERSION}, got format "
            f"{version!r}; upgrade fastbdr"
        )


def _migrate_index_from_format_1(arrays: Mapping[str, Any]) -> dict[str, Any]:
    migrated = {_RENAMED_FORMAT_1_KEYS.get(key, key): array for key, array in arrays.items()}
    migrated["metric"] = "cosine" if migrated.pop("cosine") else "euclidean"
    migrated["vote_parameters"] = get_high_recall_parameters(migrated["calibration_table"], 1)
    return migrated


def _migrate_classifier_from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    attributes = dict(state)
    policy: Any = state["policy"]
    if dataclasses.is_dataclass(type(policy)):
        # Unpickling bypasses the constructor, which gives fields added since then their defaults.
        attributes["policy"] = dataclasses.replace(policy)
    if "estimator_" not in state:
        return serialize_classifier_state(attributes, None)
    # Format 1 stored neither the labels nor a noise estimate.
    is_removed, classes = ~state["keep_"], state["estimator_"].classes_
    unknown_indices = np.full(len(is_removed), -1, np.int32)
    issue_fields = {
        "flagged": is_removed,
        "removed": is_removed.copy(),
        "scores": state["scores_"].copy(),
        "classes": classes,
        "label_indices": unknown_indices,
        "predicted_indices": unknown_indices.copy(),
        "suggested_indices": unknown_indices.copy(),
        "noise_rate": np.nan,
        "class_noise_rates": np.full(len(classes), np.nan),
        "reason": state["reason_"],
    }
    return serialize_classifier_state(attributes, issue_fields)


def _encode_array(array: Any) -> bytes:
    np.save(file := BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _decode_array(file: bytes) -> Any:
    array = np.load(BytesIO(file), allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)[()]
