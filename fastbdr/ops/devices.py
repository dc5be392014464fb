"""Which devices the native kernels support. Importing this module does not import torch."""

from functools import cache
from typing import Any

from fastbdr import _native
from fastbdr._warnings import warn_user


def has_kernels(array: Any) -> bool:
    """Return whether the kernels run on the device of `array`. A non-tensor is on the CPU."""
    return getattr(array, "is_cpu", True) or (
        array.is_cuda and is_cuda_supported(array.get_device())
    )


def get_cuda_unavailable_reason(device_index: int) -> str:
    """Return why the kernels cannot run on this GPU, or an empty string if they can."""
    import torch

    if torch.version.hip:
        return "it is not an NVIDIA GPU"
    with torch.cuda.device(device_index):
        return _native.get_cuda_unavailable_reason()


def is_cuda_supported(device_index: int) -> bool:
    """Return whether the kernels run on this GPU, and warn once if they do not."""
    # A plain function: torch.compile can treat it as a constant, but would trace through `cache`.
    return _probe_cuda(device_index)


@cache
def _probe_cuda(device_index: int) -> bool:
    reason = get_cuda_unavailable_reason(device_index)
    if reason:
        warn_user(
            f"fastbdr cannot use its kernels on cuda:{device_index} ({reason}), and falls back to "
            "slower torch and CPU code. To build them, put an nvcc that matches the driver on the "
            "PATH and run, in fastbdr's checkout: "
            "FASTBDR_CUDA=ON pip install --force-reinstall --no-deps --no-cache-dir ."
        )
    return not reason


def check_same_device(name: str, array: Any, reference_name: str, reference: Any) -> None:
    """Raise ValueError unless `array` is None or on the device of `reference`."""
    device = getattr(array, "device", "cpu")
    if array is not None and str(device) != str(reference.device):
        raise ValueError(f"{name} is on {device}, but {reference_name} is on {reference.device}")
