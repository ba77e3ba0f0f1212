"""Memory limits, threads, and the settings of torch that a caller may have changed."""

import gc
import json
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

from skens import ArithmeticCombiner, WassersteinCombiner
from skens.costs import from_graph
from skens.transport import SparseKernel, _solver, barycenter
from tests import processes

CAPPED = """
import json, resource, sys
import numpy as np
from scipy import sparse
from skens import ArithmeticCombiner, WassersteinCombiner, costs
from skens._utils._memory import _PROC, _read_counters
from skens.transport import DenseKernel, barycenter

def table(n_rows, n_labels):
    return np.broadcast_to(np.float32(1 / n_labels), (n_rows, 2 * n_labels))

def tuned(cost):
    return WassersteinCombiner(cost=cost, tune=True, member_sizes=2500).fit(table(2, 2500), [0, 1])

N = 100_000
huge, ids = np.broadcast_to(1.0, (N, N)), np.arange(N)
vectors = np.random.default_rng(0).normal(size=(N, 2))
large, medium = (costs.from_embeddings(vectors[:n], n_neighbors=None) for n in (6000, 2500))
CALLS = {
    "cost": lambda: WassersteinCombiner(cost=huge).fit(table(1, N)),
    "kernel": lambda: ArithmeticCombiner(kernel=huge).fit(table(1, N)),
    "kernel of a cost": lambda: WassersteinCombiner(cost=large).fit(table(1, 6000).astype(float)),
    "kernel of a mean": lambda: ArithmeticCombiner(cost=large).fit(table(1, 6000)),
    "product": lambda: large.to_kernel(1).apply(np.ones((6000, 1))),
    "barycenter": lambda: barycenter(np.ones((1, 2, N)), huge, reg=1),
    "DenseKernel": lambda: DenseKernel(huge),
    "to_numpy": lambda: costs.Cost(sparse.identity(N), fill=2).to_numpy(),
    "embeddings": lambda: costs.from_embeddings(vectors, n_neighbors=None),
    "neighbours": lambda: costs.from_embeddings(vectors, n_neighbors=5000),
    "confusion": lambda: costs.from_confusion(ids, ids),
    "cooccurrence": lambda: costs.from_cooccurrence(np.ones((1, N))),
    "graph": lambda: costs.from_graph([range(10_000)]),
    "attributes": lambda: costs.from_attributes(sparse.identity(N)),
    "learn_cost": lambda: WassersteinCombiner(learn_cost=True, classes=ids[:3000]).fit(
        table(2, 3000), [0, 1]
    ),
    "tune, rows": lambda: ArithmeticCombiner(tune=True).fit(table(N, 50), ids % 50),
    "tune, cost": lambda: tuned(medium),
    "result": lambda: ArithmeticCombiner().fit(table(1, 1000)).transform(table(N, 1000)),
    "fits": lambda: WassersteinCombiner(cost=medium).fit_transform(table(2, 2500).astype(float)),
    "sparse fits": lambda: WassersteinCombiner().fit_transform(table(2, N)),
}
CALLS["fits"]()  # the libraries take their buffers
found = {}
for kind, used in (("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")):
    before = resource.getrlimit(limit := getattr(resource, kind))
    size = _read_counters(_PROC / "self/status")[used]
    resource.setrlimit(limit, (size + 200 * 10**6, before[1]))
    for name, call in CALLS.items():
        try:
            call()
            found[f"{kind}: {name}"] = None
        except MemoryError as error:
            found[f"{kind}: {name}"] = str(error)
    resource.setrlimit(limit, before)
print(json.dumps(found))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the caps")
def test_allocations_above_a_memory_limit_are_refused_with_size_and_advice():
    found = json.loads(processes.run_script(CAPPED))
    for name, message in found.items():
        if name.endswith("fits"):
            assert message is None, name
        else:
            assert "needs about" in str(message), name
            assert "MB is available. " in message, name
    assert "100,000 x 100,000 entries needs about 80.0 GB" in found["RLIMIT_AS: cost"]
    assert "n_neighbors=64" in found["RLIMIT_AS: cost"]


def test_a_learned_cost_takes_memory_for_its_own_entries_only():
    X = np.random.default_rng(0).dirichlet(np.ones(5000), size=6)
    tracemalloc.start()
    ArithmeticCombiner(learn_cost=True).fit(X, [0, 1, 2] * 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 5000


@pytest.mark.parametrize("kind", ["dense", "sparse", "tuned mean"])
def test_ten_threads_get_the_right_results(kind, monkeypatch):
    monkeypatch.setattr(_solver, "_CACHE_BYTES", 2**14)  # so that many rows make several chunks
    rng, n = np.random.default_rng(0), 150 if kind == "sparse" else 6
    X, y = rng.dirichlet(np.full(n, 0.2), size=(700, 3)), rng.integers(n, size=700)
    cost = from_graph([(at, at + 1) for at in range(n - 1)], max_distance=5)
    inputs = [
        form(X[rows].astype(dtype))
        for rows in (slice(1), slice(1, 8), slice(8, None if n == 6 else 130))
        for form in (np.asarray, torch.tensor)
        for dtype in (np.float32, np.float64)
    ]
    Combiner = ArithmeticCombiner if kind == "tuned mean" else WassersteinCombiner
    alone, shared = (Combiner(cost=cost, tune=kind == "tuned mean").fit(X, y) for _ in range(2))
    expected = [(alone.predict_proba(each), alone.predict(each)) for each in inputs]
    start = threading.Barrier(10)

    def work(seed):
        start.wait()  # the kernels' caches are still empty
        for at in np.random.default_rng(seed).permutation(len(inputs)):
            assert_allclose(shared.predict_proba(inputs[at]), expected[at][0], atol=1e-6)
            assert (shared.predict(inputs[at]) == expected[at][1]).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with threadpool_limits(2, user_api="blas"):
            before = threadpool_info(), torch.get_num_threads()
            with ThreadPoolExecutor(10) as pool:
                list(pool.map(work, range(10)))
            assert (threadpool_info(), torch.get_num_threads()) == before
    finally:
        sys.setswitchinterval(interval)


def test_200_fits_do_not_grow_memory(monkeypatch):
    monkeypatch.setattr("skens.combine._tuning._MAX_PASSES", 2)
    rng = np.random.default_rng(0)
    X = rng.dirichlet(np.ones(12), size=(4, 2))
    shared = SparseKernel(sparse.identity(12), floor=0.1)
    combiner = WassersteinCombiner(classes=range(12), max_iter=2)

    def held_after(fits):
        for count in range(fits):
            cost, kernel = (None, shared) if count % 2 else (rng.random((12, 12)), None)
            combiner.set_params(cost=cost, kernel=kernel, tune=count % 49 == 0)
            combiner.fit(X, [0, 1, 2, 3])
            combiner.predict(torch.tensor(X) if count % 3 else X)
        gc.collect()
        # The interpreter keeps the names of some thousand attributes that were looked up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return tracemalloc.get_traced_memory()[0], tensors

    held_after(50)
    tracemalloc.start()
    try:
        before, after = held_after(2), held_after(200)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 100 * 12 * 12 * 8 / 2  # half of the costs that were given
    assert after[1] <= before[1]


def test_autocast_changes_nothing(Combiner, proba):
    kernel, X = np.random.default_rng(0).random((4, 5)), torch.tensor(proba, dtype=torch.float32)
    combiner = Combiner(kernel=kernel).fit(X)
    expected = combiner.transform(X), barycenter(X, kernel=kernel, tol=None, max_iter=5)
    with torch.autocast("cpu"):
        assert torch.equal(combiner.transform(X), expected[0])
        assert torch.equal(barycenter(X, kernel=kernel, tol=None, max_iter=5), expected[1])
