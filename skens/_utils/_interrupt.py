"""Ctrl-C keeps what a fit has learned, and still stops whatever runs the fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from skens._utils._warnings import warn


class PartlyFitted(BaseException):
    """Raised from a KeyboardInterrupt once the estimator is usable. It says what was kept."""


@contextmanager
def interruptible() -> Iterator[None]:
    """Turn `PartlyFitted` into a warning, and the KeyboardInterrupt behind it."""
    try:
        yield
    except PartlyFitted as partly:
        try:
            warn(str(partly))
        finally:  # also if warnings are errors, which a search would catch before it goes on
            raise partly.__cause__ or KeyboardInterrupt from None
