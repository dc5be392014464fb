"""Loads torch's OpenMP runtime for the kernels, without importing torch.

A second runtime would have its own pool of spinning threads, which would compete with torch's.
"""

from importlib.util import find_spec
from pathlib import Path

from fastbdr import _native

_BUNDLED_PATTERNS = ("torch/lib/libgomp*.so*", "torch.libs/libgomp*.so*", "torch/lib/libomp.dylib")
_SYSTEM_LIBRARY = "libgomp.so.1"  # used by a torch from conda or a Linux distribution


def load_openmp_runtime() -> None:
    """Load the first runtime that is found. Without one, the kernels run on one thread."""
    spec = find_spec("torch")
    paths = []
    if spec and spec.origin:
        site_packages = Path(spec.origin).parents[1]
        paths = [str(path) for pattern in _BUNDLED_PATTERNS for path in site_packages.glob(pattern)]
    any(_native.load_openmp(path) for path in [*paths, _SYSTEM_LIBRARY])
