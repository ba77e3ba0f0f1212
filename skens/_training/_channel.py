"""How workers report their progress while they train, and learn of Ctrl-C."""

from __future__ import annotations

import json
import os
import signal
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from skens._training._interrupts import wrapping_sigint
from skens._training._progress import JobProgress

STOP = "stop"
_POLL_SECONDS = 0.1


class ProgressChannel(Protocol):
    """Small values by name, which the caller and its workers all reach. They may get lost."""

    def put(self, name: str, value: Any) -> None:
        """Set a value."""

    def get(self, name: str) -> Any:
        """A value, or None."""


class FolderChannel:
    """A channel in a temporary folder, for workers on this machine."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def put(self, name: str, value: Any) -> None:
        """Set a value."""
        draft = os.path.join(self._folder, uuid.uuid4().hex)
        with suppress(OSError):
            with open(draft, "w", encoding="utf-8") as file:
                json.dump(value, file)
            os.replace(draft, os.path.join(self._folder, name))

    def get(self, name: str) -> Any:
        """A value, or None."""
        with suppress(OSError), open(os.path.join(self._folder, name), encoding="utf-8") as file:
            return json.load(file)
        return None


@contextmanager
def listening(
    channel: ProgressChannel, poll: Callable[[], None]
) -> Iterator[list[KeyboardInterrupt]]:
    """Call `poll` now and then while workers train.

    The first Ctrl-C asks them to stop and return what they have, and goes into the list that this
    yields. A second one doesn't wait for them.
    """
    interrupts: list[KeyboardInterrupt] = []
    finished = threading.Event()

    def postpone_first(handle: Callable[[], object]) -> None:
        try:
            handle()
        except KeyboardInterrupt as interrupt:
            if interrupts:
                raise
            interrupts.append(interrupt)

    def listen() -> None:
        while not finished.wait(_POLL_SECONDS):
            if interrupts:
                channel.put(STOP, True)
            poll()

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    try:
        with wrapping_sigint(postpone_first):
            yield interrupts
    except Exception as error:
        if interrupts:  # a terminal's Ctrl-C also ends a worker that is not training yet
            raise interrupts[0] from error
        raise
    finally:
        finished.set()
        thread.join()


class WorkerReporter:
    """Sends a worker's progress to a channel, and checks there for Ctrl-C.

    `caller` is the id of the process that has sent the work.
    """

    def __init__(self, channel: ProgressChannel, name: str, *, caller: int, wanted: bool) -> None:
        self._parent = caller if os.getppid() == caller else None
        if self._parent and threading.current_thread() is threading.main_thread():
            # For good, since a terminal's Ctrl-C would end this worker once it is idle, and with
            # it the pool and the others' results. The caller ends its workers when it must.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._channel, self._name, self._wanted = channel, name, wanted
        self._progress: dict[str, JobProgress] = {}

    def __call__(self, progress: Mapping[str, JobProgress]) -> None:
        """Send the progress of some of the worker's jobs."""
        if self._wanted:
            self._progress.update(progress)
            self._channel.put(self._name, {name: list(p) for name, p in self._progress.items()})
        orphaned = self._parent not in (None, os.getppid())
        if orphaned or self._channel.get(STOP):
            raise KeyboardInterrupt
