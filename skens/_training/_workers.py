"""Run a function on shares of some work, wherever joblib is set to run things."""

from __future__ import annotations

import functools
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import joblib
import torch
from sklearn.utils.parallel import Parallel, delayed

from skens._training._board import Board, FolderBoard
from skens._training._cluster import Cluster, current_worker, is_dask, on_the_workers_cores
from skens._utils._warnings import warn

# A member draws from the global generators, which all threads of a process share. So trainings
# take turns, also where joblib or Dask runs several of them in one process.
GENERATORS = threading.RLock()


class Workers:
    """The workers that `n_jobs` and joblib's settings give. Without either, `default` of them."""

    def __init__(self, n_jobs: int | None, default: int) -> None:
        backend, configured = joblib.parallel.get_active_backend()
        n_jobs = configured if n_jobs is None else n_jobs
        self._cluster = None
        if not is_dask(backend):
            self.count = joblib.effective_n_jobs(default if n_jobs is None else n_jobs)
        elif n_jobs == 1 or current_worker():  # a search has filled the cluster already
            self.count = 1
        else:
            self._cluster = Cluster(backend, -1 if n_jobs is None else n_jobs)
            self.count = len(self._cluster.workers)

    @property
    def elsewhere(self) -> bool:
        """Whether the work leaves this thread."""
        return self.count > 1 or self._cluster is not None

    @contextmanager
    def board(self) -> Iterator[Board]:
        """A board that these workers reach."""
        if self._cluster is not None:
            yield self._cluster.board()
            return
        with tempfile.TemporaryDirectory(prefix="skens-", ignore_cleanup_errors=True) as folder:
            yield FolderBoard(folder)

    def map(
        self, function: Callable[[Any, Any], Any], shares: Sequence[Any], data: Any
    ) -> list[Any]:
        """`function(share, data)` for each share. The workers' warnings are given here."""
        run = functools.partial(_in_worker, function, torch.get_default_dtype())
        if self._cluster is None:
            # joblib maps large arrays read-only, but partial_fit writes to a member's own.
            pool = Parallel(min(self.count, len(shares)), mmap_mode="c")
            results = pool(delayed(run)(share, data) for share in shares)
        else:
            results = self._cluster.map(run, shares, data)
        for category, message in dict.fromkeys(each for _, seen in results for each in seen):
            warn(message, category)
        return [result for result, _ in results]


def _in_worker(
    function: Callable[[Any, Any], Any], dtype: torch.dtype, share: Any, data: Any
) -> tuple[Any, list[tuple[type[Warning], str]]]:
    # Workers of a member's own would oversubscribe the cores, and might wait for our turn to end.
    with (
        GENERATORS,
        on_the_workers_cores(),
        joblib.parallel_config(backend="sequential"),
        warnings.catch_warnings(record=True) as seen,
    ):
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)  # modules are made here, and must be as the caller's would
        try:
            result = function(share, data)
        finally:
            torch.set_default_dtype(before)
    return result, [(warning.category, str(warning.message)) for warning in seen]
