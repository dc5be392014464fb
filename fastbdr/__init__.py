"""Find mislabelled samples while a PyTorch model trains, and stop training on them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastbdr._native import version as __version__
from fastbdr._openmp import load_openmp_runtime as _load_openmp_runtime
from fastbdr.ops.analysis import Analysis
from fastbdr.ops.info import build_info
from fastbdr.ops.threshold import analyze, analyze_logits, filter

if TYPE_CHECKING:
    from fastbdr.audit.find import find_label_issues
    from fastbdr.audit.label_issues import LabelIssues
    from fastbdr.estimators.bdr import BDRClassifier
    from fastbdr.estimators.cluster_tree import ClusterTreeClassifier
    from fastbdr.ops.cross_entropy import cross_entropy, nll_loss
    from fastbdr.ops.linear_cross_entropy import linear_cross_entropy
    from fastbdr.policies import Auto, Classic, Periodic
    from fastbdr.training import BDR, PacedSchedule, Plateau

# The names that need torch or scikit-learn, and the modules that are imported on their first use.
_LAZY = {
    "Auto": "fastbdr.policies",
    "BDR": "fastbdr.training",
    "BDRClassifier": "fastbdr.estimators.bdr",
    "Classic": "fastbdr.policies",
    "ClusterTreeClassifier": "fastbdr.estimators.cluster_tree",
    "LabelIssues": "fastbdr.audit.label_issues",
    "PacedSchedule": "fastbdr.training",
    "Periodic": "fastbdr.policies",
    "Plateau": "fastbdr.training",
    "cross_entropy": "fastbdr.ops.cross_entropy",
    "find_label_issues": "fastbdr.audit.find",
    "linear_cross_entropy": "fastbdr.ops.linear_cross_entropy",
    "nll_loss": "fastbdr.ops.cross_entropy",
}

__all__ = [
    "BDR",
    "Analysis",
    "Auto",
    "BDRClassifier",
    "Classic",
    "ClusterTreeClassifier",
    "LabelIssues",
    "PacedSchedule",
    "Periodic",
    "Plateau",
    "__version__",
    "analyze",
    "analyze_logits",
    "build_info",
    "cross_entropy",
    "filter",
    "find_label_issues",
    "linear_cross_entropy",
    "nll_loss",
]

_load_openmp_runtime()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'fastbdr' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
