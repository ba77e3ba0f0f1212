"""Handle Ctrl-C during `fit`: keep the partly fitted model, and still interrupt the caller."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from skens._utils._warnings import warn


class PartlyFitted(BaseException):
    """Raised from a KeyboardInterrupt once the estimator is usable. The text says what was kept."""


@contextmanager
def interruptible() -> Iterator[None]:
    """Turn `PartlyFitted` into a warning, and re-raise the KeyboardInterrupt that caused it."""
    try:
        yield
    except PartlyFitted as partly:
        try:
            warn(str(partly))
        finally:  # even if the warning raises, since a grid search would swallow that error
            raise partly.__cause__ or KeyboardInterrupt from None
