"""Channels on which workers report their progress, and learn of Ctrl-C."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from skens._training._progress import JobProgress
from skens._utils._interrupt import wrapping_sigint

_STOP = "stop"
_POLL_SECONDS = 0.1


class FolderChannel:
    """Small named values in a temporary folder, for workers on this machine. They may get lost."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def put(self, name: str, value: object) -> None:
        """Set a value."""
        draft = os.path.join(self._folder, uuid.uuid4().hex)
        with suppress(OSError):
            with open(draft, "w", encoding="utf-8") as file:
                json.dump(value, file)
            os.replace(draft, os.path.join(self._folder, name))

    def get(self, name: str) -> Any:
        """Return a value, or None."""
        with suppress(OSError), open(os.path.join(self._folder, name), encoding="utf-8") as file:
            return json.load(file)
        return None


class SchedulerChannel:
    """Small named values in a Dask scheduler's metadata. A worker uses its own client."""

    def __init__(self, key: str, client: Any = None) -> None:
        self._key, self._client = key, client or sys.modules["distributed"].get_client()

    def __reduce__(self) -> tuple:
        return SchedulerChannel, (self._key,)

    def put(self, name: str, value: object) -> None:
        """Set a value."""
        self._client.set_metadata(["skens", self._key, name], value)

    def get(self, name: str) -> Any:
        """Return a value, or None."""
        return self._client.get_metadata(["skens", self._key, name], None)


ProgressChannel: TypeAlias = FolderChannel | SchedulerChannel


@contextmanager
def listening(
    channel: ProgressChannel, poll: Callable[[], None]
) -> Iterator[list[KeyboardInterrupt]]:
    """Call `poll` periodically while workers train.

    The first Ctrl-C asks them to stop and return what they have, and is added to the yielded
    list. A second one doesn't wait for them.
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
                channel.put(_STOP, True)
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
            # Never restored: a terminal's Ctrl-C would kill this worker once it is idle, and with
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
        if orphaned or self._channel.get(_STOP):
            raise KeyboardInterrupt
