"""Input conversion: torch tensors, and a fast path around scikit-learn's validation."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

NATIVE_DTYPES = (np.float64, np.float32, np.uint8)  # any other is converted to the first


def convert_tensor(values: Any) -> Any:
    """Return a CPU tensor as an ndarray, and any other value unchanged."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    if not values.is_cpu:
        raise ValueError(f"X and y must be on the CPU, got a tensor on {values.device}")
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def try_convert_matrix(values: Any, feature_names: NDArray[Any] | None) -> NDArray[Any] | None:
    """Return `values` in a layout that the native index reads, or None if it needs validation.

    Accepts a numeric ndarray if `feature_names` is None, and else a DataFrame with those columns.
    """
    if feature_names is not None:
        pandas = sys.modules.get("pandas")
        is_data_frame = pandas and type(values) is pandas.DataFrame
        if not (is_data_frame and np.array_equal(values.columns, feature_names)):
            return None
        values = values.to_numpy()
    if type(values) is not np.ndarray or values.dtype.kind not in "biuf":
        return None
    dtype = values.dtype.type if values.dtype.type in NATIVE_DTYPES else NATIVE_DTYPES[0]
    matrix = np.ascontiguousarray(values, dtype)
    return matrix if matrix.flags.aligned else matrix.copy()
