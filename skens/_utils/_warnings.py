"""Warnings that point at the caller's line."""

from __future__ import annotations

import inspect
import warnings

_INTERNAL_PACKAGES = ("skens", "sklearn", "skorch", "joblib", "torch", "contextlib")


def warn(message: str | Warning, category: type[Warning] = UserWarning) -> None:
    """Issue a warning for the first frame outside skens and the libraries that wrap its calls."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _INTERNAL_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
