"""The course of a training: who follows it, and who may stop it."""

from __future__ import annotations

import dis
from collections.abc import Callable
from typing import Any


class Overseer:
    """Follows the nets that train together. This one does nothing."""

    def begin(self) -> None:
        """Training is about to begin, with the global generators seeded."""

    def step(self) -> None:
        """A batch is done."""

    def epoch(self, store: Callable[[], None] | None = None) -> None:
        """An epoch has ended. `store` brings the nets up to date, if they aren't."""


def unless_stopped(action: Callable[[], Any]) -> bool:
    """Run `action`, and say whether callbacks let training go on.

    They stop it by raising KeyboardInterrupt, which is why skorch swallows Ctrl-C. Here a real one
    ends the whole fit.
    """
    try:
        action()
    except KeyboardInterrupt as interrupt:
        if not _raised_by_callback(interrupt):
            raise
        return False
    return True


def _raised_by_callback(interrupt: KeyboardInterrupt) -> bool:
    """Whether a `raise` statement under a callback's hook made this, and not a signal."""
    trace: Any = interrupt.__traceback__
    in_hook = False
    while trace.tb_next is not None:
        trace = trace.tb_next
        in_hook |= trace.tb_frame.f_code.co_name == "notify"
    return in_hook and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
