"""Reads samples and class names from a user's data set."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Protocol

import numpy as np
import torch

from fastbdr._warnings import warn_user
from fastbdr.report.contents import SampleGetter, get_no_sample


class Indexable(Protocol):
    """Anything that returns a sample for an integer index."""

    def __getitem__(self, index: Any, /) -> Any: ...


SampleSource = Indexable | Literal[False] | None


def create_sample_getter(source: SampleSource, *, strict: bool = True) -> SampleGetter:
    """Return a function that reads one sample by position, and preserves the RNG state.

    Args:
        source: The samples, or None or False for none.
        strict: Whether an exception from `source` propagates. Otherwise it becomes a warning,
            since a data set needs only a length to be given to `BDR`.
    """
    if source is None or source is False:
        return get_no_sample

    def get_sample(index: int) -> object:
        try:
            with _preserve_rng_state():
                return _read_sample(source, index)
        except Exception as error:
            if strict:
                raise
            warn_user(
                f"the report shows no samples, since the data set raised {type(error).__name__}; "
                "pass images=False, or images that can be indexed"
            )
            return None

    return get_sample


def _read_sample(source: Any, index: int) -> object:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(source, pandas.DataFrame):
        # A one-row frame keeps each column's dtype, where a Series would upcast integers.
        return source.iloc[[index]].to_dict("records")[0]
    return getattr(source, "iloc", source)[index]


@contextmanager
def _preserve_rng_state() -> Iterator[None]:
    """A data set may augment at random, and a report must not change the training after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def index_class_names(names: Any) -> dict[int, Any]:
    """Return a sequence or a mapping of names as a dict by class index."""
    return dict(names.items() if isinstance(names, Mapping) else enumerate(names))


def find_class_names(dataset: Any, id2label: Any = None) -> dict[int, Any]:
    """Return the class names by index, or an empty dict if no source has any.

    Args:
        dataset: A data set with torchvision's `classes` or a Hugging Face `ClassLabel` feature,
            possibly inside a `Subset`; or one column of a Hugging Face data set.
        id2label: The model's names. They take precedence, unless they are the placeholders
            LABEL_0, LABEL_1, ... of a Hugging Face config.
    """
    model_names = index_class_names(() if id2label is None else id2label)
    if any(name != f"LABEL_{index}" for index, name in model_names.items()):
        return model_names
    while isinstance(dataset, torch.utils.data.Dataset) and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    feature = getattr(dataset, "features", None)
    if isinstance(feature, Mapping):
        feature = feature.get("label", feature.get("labels"))
    for names in getattr(dataset, "classes", None), getattr(feature, "names", None):
        if isinstance(names, list | tuple | np.ndarray):
            return index_class_names(names)
    return {}
