"""How workers tell of their progress while they train, and hear of Ctrl-C."""

from __future__ import annotations

import json
import os
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

STOP = "stop"
_POLL_SECONDS = 0.1


class Board(Protocol):
    """Small values by name, which the caller and its workers all reach. They may get lost."""

    def put(self, name: str, value: Any) -> None:
        """Set a value."""

    def get(self, name: str) -> Any:
        """A value, or None."""


class FolderBoard:
    """A board in a temporary folder, for workers on this machine."""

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
def attending(board: Board, poll: Callable[[], None]) -> Iterator[list[KeyboardInterrupt]]:
    """Call `poll` now and then while workers train.

    The first Ctrl-C asks them to stop and hand in what they have, and stands in the list that this
    gives. A second one doesn't wait for them.
    """
    interrupts: list[KeyboardInterrupt] = []
    over = threading.Event()

    def on_ctrl_c(*_: Any) -> None:
        if interrupts:
            raise KeyboardInterrupt
        interrupts.append(KeyboardInterrupt())

    def attend() -> None:
        while not over.wait(_POLL_SECONDS):
            if interrupts:
                board.put(STOP, True)
            poll()

    in_main = threading.current_thread() is threading.main_thread()
    handles = in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    thread = threading.Thread(target=attend, daemon=True)
    thread.start()
    try:
        if handles:
            signal.signal(signal.SIGINT, on_ctrl_c)
        yield interrupts
    except Exception as error:
        if interrupts:  # a terminal's Ctrl-C also ends a worker that is not training yet
            raise interrupts[0] from error
        raise
    finally:
        if handles:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        over.set()
        thread.join()
