"""Run tasks on the Dask cluster of `joblib.parallel_config(backend="dask")`.

The tasks go to the backend's client, and not through `joblib.Parallel`, which can't outlive a
worker: it scatters large arguments, and the scheduler can't make those again once they are lost.
It also waits forever for a task that the scheduler has given up, and can't place a task.
"""

from __future__ import annotations

import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import joblib
import sklearn
import torch
from threadpoolctl import threadpool_limits

from skens._training._pickling import dumps

T = TypeVar("T")


class Cluster:
    """`n_jobs` worker processes of a cluster, counted as joblib counts cores."""

    def __init__(self, backend: Any, n_jobs: int) -> None:
        self.client, self._options = backend.client, backend.submit_kwargs
        backend.effective_n_jobs(n_jobs)  # which waits for a first worker, or says that none came
        threads = self.client.nthreads()
        count = n_jobs if n_jobs > 0 else max(1, len(threads) + 1 + n_jobs)
        running = self.client.processing()
        self.workers = sorted(threads, key=lambda w: (len(running.get(w, ())), -threads[w]))[:count]

    def map(self, function: Callable[..., T], tasks: Sequence[object], data: object) -> list[T]:
        """Call ``function(task, data)`` for each task, preferably each on its own worker.

        The data is the result of a task. So it is sent to the scheduler once, each worker fetches
        it once, and the scheduler can provide it again after a worker has died. It is sent as
        bytes, which Dask doesn't traverse and the scheduler doesn't unpickle.
        """
        import dask

        name, config = uuid.uuid4().hex, sklearn.get_config()
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
            shared = self._submit(f"skens_data-{name}", self.workers[0], bytes, dumps(data))
            futures = [
                self._submit(
                    f"skens_train-{name}-{index}",
                    self.workers[index % len(self.workers)],
                    *(_run, dumps((function, task, config)), shared),
                )
                for index, task in enumerate(tasks)
            ]
        try:
            return [pickle.loads(result) for result in self.client.gather(futures)]
        finally:
            self.client.cancel([shared, *futures])

    def _submit(self, key: str, worker: str, *call: object) -> Any:
        # By default the scheduler would run every task on the worker that holds the data.
        placed = self._options.keys() & {"workers", "resources"}
        place = {} if placed else {"workers": [worker], "allow_other_workers": True}
        return self.client.submit(*call, key=key, **{**place, **self._options})


def is_dask(backend: object) -> bool:
    """Return whether a joblib backend is Dask's."""
    distributed = sys.modules.get("distributed")
    client = getattr(backend, "client", None)
    return distributed is not None and isinstance(client, distributed.Client)


def current_worker() -> Any:
    """Return the Dask worker whose task this thread runs, or None."""
    if (distributed := sys.modules.get("distributed")) is not None:
        with suppress(ValueError):
            return distributed.get_worker()
    return None


@contextmanager
def worker_thread_limits() -> Iterator[None]:
    """On a Dask worker, use as many threads as it has, whatever its environment variables say."""
    if (worker := current_worker()) is None:
        yield
        return
    count, before = min(worker.state.nthreads, joblib.cpu_count()), torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(before)


def _run(call: bytes, data: bytes) -> bytes:
    function, task, config = pickle.loads(call)
    with sklearn.config_context(**config):
        return dumps(function(task, pickle.loads(data)))
