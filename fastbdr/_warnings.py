"""Warnings that point at the user's code."""

import os
import warnings
from pathlib import Path

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"


def warn_user(message: str) -> None:
    """Issue a UserWarning, attributed to the first stack frame outside fastbdr."""
    warnings.warn(message, skip_file_prefixes=(_PACKAGE_PREFIX,))
