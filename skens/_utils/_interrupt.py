"""Handle Ctrl-C during `fit`, and tell it from a callback that stops the training."""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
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


@contextmanager
def wrapping_sigint(wrapper: Callable[[Callable[[], object]], None]) -> Iterator[None]:
    """On SIGINT, call `wrapper` with a function that runs the previous handler."""
    previous = signal.getsignal(signal.SIGINT)
    if not (callable(previous) and threading.current_thread() is threading.main_thread()):
        yield  # no signal can raise an exception in this thread
        return
    signal.signal(signal.SIGINT, lambda *arguments: wrapper(lambda: previous(*arguments)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def stoppable_by_callbacks() -> Iterator[list[KeyboardInterrupt]]:
    """Catch the KeyboardInterrupt of a skorch callback into the yielded list, but not Ctrl-C."""
    stops: list[KeyboardInterrupt] = []
    signalled: list[bool] = []

    def note(handle: Callable[[], object]) -> None:
        signalled.append(True)
        handle()

    try:
        with wrapping_sigint(note):
            yield stops
    except KeyboardInterrupt as interrupt:
        frames = traceback.walk_tb(interrupt.__traceback__)
        if signalled or not any(frame.f_code.co_name == "notify" for frame, _ in frames):
            raise
        stops.append(interrupt)
