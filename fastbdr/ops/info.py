"""The build configuration and the run-time settings."""

from typing import TypedDict

from fastbdr import _native


class BuildInfo(TypedDict):
    """The result of `build_info`."""

    version: str
    isa: str
    available_isas: list[str]
    threads: int
    cuda_architectures: list[str] | None


def build_info() -> BuildInfo:
    """Describe this build and its run-time settings.

    Returns:
        A dictionary with the `version`, the active instruction set `isa`, the `available_isas`, the
        number of `threads`, and the `cuda_architectures`, which are None without CUDA kernels.
    """
    return {
        "version": _native.version,
        "isa": _native.isa,
        "available_isas": list(_native.available_isas),
        "threads": _native.get_thread_count(),
        "cuda_architectures": list(_native.cuda_architectures) or None,
    }
