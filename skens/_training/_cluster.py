"""The Dask cluster behind `joblib.parallel_config(backend="dask")`.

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
from typing import Any

import joblib
import sklearn
import torch
from threadpoolctl import threadpool_limits

from skens._training._pickling import dumps


class Cluster:
    """`n_jobs` worker processes of a cluster, counted as joblib counts cores."""

    def __init__(self, backend: Any, n_jobs: int) -> None:
        self._client, self._options = backend.client, backend.submit_kwargs
        backend.effective_n_jobs(n_jobs)  # which waits for a first worker, or says that none came
        threads = self._client.nthreads()
        count = n_jobs if n_jobs > 0 else max(1, len(threads) + 1 + n_jobs)
        running = self._client.processing()
        self.workers = sorted(threads, key=lambda w: (len(running.get(w, ())), -threads[w]))[:count]

    def map(
        self, function: Callable[[Any, Any], Any], tasks: Sequence[Any], data: Any
    ) -> list[Any]:
        """`function(task, data)` for each task, each on a worker of its own while that lives.

        The data is the result of a task. So it travels to the scheduler once, each worker fetches
        it once, and the scheduler can hand it out again after any worker has died. As bytes,
        nothing is taken apart by Dask on the way, and the scheduler unpickles no tensors.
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
            return [pickle.loads(result) for result in self._client.gather(futures)]
        finally:
            self._client.cancel([shared, *futures])

    def channel(self) -> SchedulerChannel:
        """A new channel."""
        return SchedulerChannel(uuid.uuid4().hex, self._client)

    def _submit(self, key: str, worker: str, *call: Any) -> Any:
        # Left to itself, the scheduler would put every task beside the data, on one worker.
        placed = self._options.keys() & {"workers", "resources"}
        place = {} if placed else {"workers": [worker], "allow_other_workers": True}
        return self._client.submit(*call, key=key, **{**place, **self._options})


class SchedulerChannel:
    """A channel among the scheduler's metadata."""

    def __init__(self, key: str, client: Any = None) -> None:
        self._key, self._own_client = key, client

    def __reduce__(self) -> Any:
        return SchedulerChannel, (self._key,)

    @property
    def _client(self) -> Any:
        return self._own_client or sys.modules["distributed"].get_client()

    def put(self, name: str, value: Any) -> None:
        """Set a value."""
        self._client.set_metadata(["skens", self._key, name], value)

    def get(self, name: str) -> Any:
        """A value, or None."""
        return self._client.get_metadata(["skens", self._key, name], None)


def is_dask(backend: Any) -> bool:
    """Whether a joblib backend is Dask's."""
    distributed = sys.modules.get("distributed")
    client = getattr(backend, "client", None)
    return distributed is not None and isinstance(client, distributed.Client)


def current_worker() -> Any:
    """The Dask worker whose task this thread runs, or None."""
    if (distributed := sys.modules.get("distributed")) is not None:
        with suppress(ValueError):
            return distributed.get_worker()
    return None


@contextmanager
def on_the_workers_cores() -> Iterator[None]:
    """On a Dask worker, compute in as many threads as it has, whatever its environment says."""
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
