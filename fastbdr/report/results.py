"""The per-sample results that every report and export is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SampleResults:
    """The fields of `fastbdr.LabelIssues`, which documents them."""

    flagged: BoolArray
    scores: FloatArray
    classes: NDArray[Any]
    label_indices: IntArray
    predicted_indices: IntArray
    suggested_indices: IntArray
    noise_rate: float
    class_noise_rates: FloatArray
    reason: str
    removed: BoolArray | None = None
    duplicate_of: IntArray | None = None
    outlier_scores: FloatArray | None = None
    ids: Sequence[Any] | None = None
    class_names: Mapping[int, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.flagged)

    @property
    def labels(self) -> NDArray[Any]:
        """The given labels, shape [sample_count]."""
        return self._decode_labels(self.label_indices)

    @property
    def predicted_labels(self) -> NDArray[Any]:
        """The label that the model ranks first, shape [sample_count]."""
        return self._decode_labels(self.predicted_indices)

    @property
    def suggested_labels(self) -> NDArray[Any]:
        """The best other label if flagged, else the given label, shape [sample_count]."""
        return self._decode_labels(self.suggested_indices)

    @property
    def conflicting_duplicates(self) -> BoolArray | None:
        """Whether a sample has a near-duplicate with another label, shape [sample_count]."""
        if self.duplicate_of is None:
            return None
        groups = np.where(self.duplicate_of < 0, np.arange(len(self)), self.duplicate_of)
        return np.isin(groups, groups[self.label_indices != self.label_indices[groups]])

    @property
    def ranking(self) -> IntArray:
        """The sample indices, flagged first and then by descending score, shape [sample_count]."""
        return np.lexsort((-self.scores, ~self.flagged))

    def _decode_labels(self, indices: IntArray) -> NDArray[Any]:
        classes = self.classes
        if indices.min(initial=0) < 0:
            missing = np.array(-1, classes.dtype) if classes.dtype.kind == "i" else np.array(None)
            classes = np.append(classes, missing)
        return np.asarray(classes[indices])


def get_class_name(results: SampleResults, index: int) -> str:
    """Return the display name of class `index`, or "" if `index` is negative."""
    if index < 0:
        return ""
    label = results.classes[index] if index < len(results.classes) else index
    return str(results.class_names.get(index, label))
