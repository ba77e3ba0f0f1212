"""Run chunks of NumPy work on as many threads as BLAS is allowed to use."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

_MAX_THREADS = 8  # with more, contention for the GIL cancels the gain
_blas_lock = threading.Lock()


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def run_in_threads(work: Callable[[int], None], items: Sequence[int]) -> None:
    """Call `work` on each item, in parallel where possible.

    BLAS parallelizes only matrix products, and small ones poorly. One thread per chunk, with
    single-threaded BLAS, also parallelizes the divisions and logarithms. The BLAS limit is global,
    so only one caller at a time may set it; concurrent callers run sequentially.
    """
    if len(items) > 1 and _blas_lock.acquire(blocking=False):
        try:
            allowed = min((pool["num_threads"] for pool in _blas().info()), default=1)
            if allowed > 1:
                with (
                    _blas().limit(limits=1),
                    ThreadPoolExecutor(min(allowed, _MAX_THREADS)) as pool,
                ):
                    list(pool.map(work, items))
                return
        finally:
            _blas_lock.release()
    for item in items:
        work(item)
