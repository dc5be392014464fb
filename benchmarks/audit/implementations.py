"""fastbdr and cleanlab behind one signature. Each returns the mask of flagged samples."""

import contextlib
import io

import cleanlab
import numpy as np

import fastbdr

# cleanlab's default pool is slower, since its workers take seconds to start. BLAS stays parallel.
_NO_PROCESS_POOL = {"n_jobs": 1}


def run_fastbdr(labels: np.ndarray, **inputs: np.ndarray) -> np.ndarray:
    return fastbdr.find_label_issues(labels, **inputs).flagged


def run_cleanlab(labels: np.ndarray, pred_probs: np.ndarray) -> np.ndarray:
    return cleanlab.filter.find_label_issues(labels, pred_probs, **_NO_PROCESS_POOL)


def run_datalab(labels: np.ndarray, features: np.ndarray, labels_only: bool = False) -> np.ndarray:
    """Run only the checks that fastbdr also makes, which is less than Datalab's default."""
    checks = {"label": {"clean_learning_kwargs": {"find_label_issues_kwargs": _NO_PROCESS_POOL}}}
    if not labels_only:
        checks |= {"outlier": {}, "near_duplicate": {}}
    lab = cleanlab.Datalab({"label": labels}, label_name="label", verbosity=0)
    with contextlib.redirect_stdout(io.StringIO()):
        lab.find_issues(features=features, issue_types=checks)
    return lab.get_issues("label")["is_label_issue"].to_numpy()
