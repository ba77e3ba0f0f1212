"""Spread chunks of NumPy work over the cores that BLAS is allowed to use."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

_MOST_THREADS = 8  # beyond these, waiting for the interpreter's lock eats the gain
_limit_held = threading.Lock()


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def run_in_threads(work: Callable[[int], None], items: Sequence[int]) -> None:
    """Call `work` on each item.

    BLAS threads only the products, and small ones badly. Whole chunks on single-threaded BLAS keep
    every core busy in the divisions and logarithms too. The limit on BLAS is global, so only one
    caller at a time may set it; the others work in their own thread.
    """
    if len(items) > 1 and _limit_held.acquire(blocking=False):
        try:
            allowed = min((pool["num_threads"] for pool in _blas().info()), default=1)
            if allowed > 1:
                with (
                    _blas().limit(limits=1),
                    ThreadPoolExecutor(min(allowed, _MOST_THREADS)) as pool,
                ):
                    list(pool.map(work, items))
                return
        finally:
            _limit_held.release()
    for item in items:
        work(item)
