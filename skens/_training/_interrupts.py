"""Tell Ctrl-C from a callback that stops the training. In skorch both are a KeyboardInterrupt."""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def wrapping_sigint(wrapper: Callable[[Callable[[], object]], None]) -> Iterator[None]:
    """On SIGINT call `wrapper`, with a function that does what would have been done."""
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
    """Catch a callback's KeyboardInterrupt into the list that this yields. Ctrl-C passes."""
    stops: list[KeyboardInterrupt] = []
    signalled = []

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
