"""Run a function on several tasks, in the workers that joblib is configured to use."""

from __future__ import annotations

import functools
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import joblib
import torch
from sklearn.utils.parallel import Parallel, delayed

from skens._training._channel import FolderChannel, ProgressChannel, SchedulerChannel
from skens._training._cluster import Cluster, current_worker, is_dask, worker_thread_limits
from skens._utils._warnings import warn

T = TypeVar("T")

# A member draws from the global generators, which all threads of a process share. So trainings
# hold this lock, since joblib or Dask may run several of them in one process.
GENERATORS = threading.RLock()


class Workers:
    """The workers that `n_jobs` and joblib's configuration ask for, or else `default` workers."""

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
        """Whether tasks run outside this thread."""
        return self.count > 1 or self._cluster is not None

    @contextmanager
    def channel(self) -> Iterator[ProgressChannel]:
        """Open a progress channel that these workers can reach."""
        if self._cluster is not None:
            yield SchedulerChannel(uuid.uuid4().hex, self._cluster.client)
            return
        with tempfile.TemporaryDirectory(prefix="skens-", ignore_cleanup_errors=True) as folder:
            yield FolderChannel(folder)

    def map(self, function: Callable[..., T], tasks: Sequence[object], data: object) -> list[T]:
        """Call ``function(task, data)`` for each task, and reissue the workers' warnings here."""
        run = functools.partial(_in_worker, function, torch.get_default_dtype())
        if self._cluster is None:
            # joblib would map large arrays read-only, which torch can't share.
            pool = Parallel(min(self.count, len(tasks)), mmap_mode="c")
            results = pool(delayed(run)(task, data) for task in tasks)
        else:
            results = self._cluster.map(run, tasks, data)
        for category, message in dict.fromkeys(each for _, seen in results for each in seen):
            warn(message, category)
        return [result for result, _ in results]


def _in_worker(
    function: Callable[..., T], dtype: torch.dtype, task: object, data: object
) -> tuple[T, list[tuple[type[Warning], str]]]:
    # A member's nested workers would oversubscribe the cores, and might deadlock on GENERATORS.
    with (
        GENERATORS,
        worker_thread_limits(),
        joblib.parallel_config(backend="sequential"),
        warnings.catch_warnings(record=True) as seen,
    ):
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)  # the caller's, since modules are built here
        try:
            result = function(task, data)
        finally:
            torch.set_default_dtype(before)
    return result, [(warning.category, str(warning.message)) for warning in seen]
