"""Time WassersteinCombiner against OTT-JAX and POT, and measure how combining and tuning scale.

The comparison with OTT-JAX is left out unless it is installed: `pip install ott-jax`.
"""

import multiprocessing
import os
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import ot
import torch
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from benchmarks.common import Table, median_times, run_module
from skens import GeometricCombiner, WassersteinCombiner
from skens.costs import from_embeddings, from_mapping

MEMBERS, REG, WORDS = 5, 0.1, 10_096
ITERATIONS, DEFAULT_ITERATIONS = 50, WassersteinCombiner().max_iter
# Number of labels, dtype, samples for skens on a CPU, samples for POT.
DENSE = [
    (10, np.float32, 20_000, 100),
    (10, np.float64, 10_000, 100),
    (80, np.float32, 2_000, 100),
    (80, np.float64, 1_000, 100),
    (1000, np.float32, 100, 5),
]
OTT_SAMPLES = {10: 8192, 80: 2048}  # by number of labels
OTT_BATCH = 256  # samples; with 80 labels that beats one vmap over all


def to_device(array, settings):
    return array if settings.device == "cpu" else torch.from_numpy(array).to(settings.device)


def as_array(values):
    return values.cpu().numpy() if torch.is_tensor(values) else values


def distributions(shape, settings, dtype=np.float32):
    values = np.random.default_rng(0).standard_exponential(shape, dtype=dtype)
    values += 1e-6
    values /= values.sum(axis=-1, keepdims=True)
    return to_device(values, settings)


def scaled(n_rows, settings):
    factor = (0.2 if settings.quick else 1) * (1 if settings.device == "cpu" else 20)
    return max(2, int(n_rows * factor))


def points(n_labels):
    return np.random.default_rng(0).normal(size=(n_labels, 8)).astype(np.float32)


def dense_cost(n_labels, dtype=np.float32):
    return from_embeddings(points(n_labels), n_neighbors=None).to_numpy().astype(dtype)


def label_map(n_labels, group_size):
    """Return costs under which all members but the last predict groups of labels."""
    groups = np.arange(n_labels).reshape(-1, group_size)
    return [from_mapping(dict(enumerate(groups.tolist())))] * (MEMBERS - 1) + [None]


def with_ott(proba, cost, n_iter):
    """Return compiled functions that solve all samples at once, and in batches."""
    import jax
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.barycenter_problem import FixedBarycenterProblem
    from ott.solvers.linear.discrete_barycenter import FixedBarycenter

    # Its fastest settings: products instead of the log domain, and a fixed number of iterations,
    # which spares it the stopping test. It starts from v = 1, as skens does.
    geometry = Geometry(kernel_matrix=jax.numpy.exp(-cost / REG), epsilon=REG)
    solver = FixedBarycenter(
        lse_mode=False, min_iterations=n_iter, max_iterations=n_iter, inner_iterations=n_iter
    )

    def solve(members):
        problem = FixedBarycenterProblem(geometry, members)
        return solver(problem, jax.numpy.zeros_like(members)).histogram

    def compiled(function):
        function, samples = jax.jit(function), jax.numpy.asarray(proba)
        return lambda: function(samples).block_until_ready()

    in_batches = partial(jax.lax.map, solve, batch_size=OTT_BATCH)
    return {"at once": compiled(jax.vmap(solve)), "in batches": compiled(in_batches)}


def with_pot(proba, cost, n_iter):
    # POT's fastest method. With stopThr=0 it runs numItermax iterations, plus one before its loop.
    options = {"numItermax": n_iter - 1, "stopThr": 0, "warn": False}
    return [ot.bregman.barycenter(members.T, cost, REG, **options) for members in proba]


def matmuls_only(kernel, columns, n_iter):
    """Return a function that runs only the two matrix products of each Sinkhorn iteration."""
    matmul = torch.matmul if torch.is_tensor(kernel) else np.matmul
    out = kernel @ columns
    return lambda: [matmul(K, columns, out=out) for _ in range(n_iter) for K in (kernel, kernel.T)]


def check(found, expected):
    found, expected = as_array(found), np.stack([as_array(row) for row in expected])
    difference = np.abs(found / (expected / expected.sum(axis=1, keepdims=True)) - 1).max()
    if not difference < 1e-3:
        raise SystemExit(f"The results differ, with a relative error of {difference:.1e}.")


def time_ott(settings):
    """Return the seconds per sample of skens and OTT-JAX, by number of labels and iterations."""
    # XLA has no setting for its number of threads, so this process keeps to one core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["JAX_PLATFORMS"] = "cpu"
    threadpool_limits(1)
    times = {}
    for n_iter in (ITERATIONS, DEFAULT_ITERATIONS):
        for n_labels, n_rows in OTT_SAMPLES.items():
            n_rows //= 4 if settings.quick else 1
            cost, proba = dense_cost(n_labels), distributions((n_rows, MEMBERS, n_labels), settings)
            combiner = WassersteinCombiner(cost=cost, reg=REG, max_iter=n_iter).fit(proba[:2])
            peers, ours = with_ott(proba, cost, n_iter), partial(combiner.transform, proba)
            for peer in peers.values():
                check(ours(), np.asarray(peer()))
            seconds = median_times({"skens": ours, **peers}, 1 if settings.quick else 5)
            times[n_labels, n_iter] = seconds.pop("skens") / n_rows, min(seconds.values()) / n_rows
    return times


def against_ott(settings):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        times = process.submit(time_ott, settings).result()
    rows, ratios = [], {}
    for (n_labels, n_iter), (ours, theirs) in times.items():
        cells = (f"{1e6 * ours:,.1f}", f"{1e6 * theirs:,.1f}", f"{theirs / ours:.1f}")
        rows.append([str(n_labels), str(n_iter), *cells])
        if n_iter == ITERATIONS:
            ratios[f"A barycenter over {n_labels} labels, against OTT-JAX"] = theirs / ours
    note = (
        "`WassersteinCombiner.transform` against `FixedBarycenter` under `jit(vmap)` (OTT-JAX "
        f"{version('ott-jax')}, JAX {version('jax')}), both on one core, with {MEMBERS} members, "
        "float32 and the same number of Sinkhorn iterations. The results agree. OTT-JAX runs with "
        f"`lse_mode=False` and no stopping test, on all samples at once or {OTT_BATCH} at a time, "
        "whichever is faster, and its compilation is not counted. skens's time includes checking "
        "the input, and the result for underflow."
    )
    columns = ["Labels", "Iterations", "skens, µs/sample", "OTT-JAX, µs/sample", "Speed-up"]
    return Table("Against OTT-JAX", note, columns, rows, ratios)


def against_products(settings):
    on_cpu, rows = settings.device == "cpu", []
    for n_labels, dtype, n_rows, n_pot in DENSE:
        n_rows, cost = scaled(n_rows, settings), dense_cost(n_labels, dtype)
        proba = distributions((n_rows, MEMBERS, n_labels), settings, dtype)
        combiner = WassersteinCombiner(cost=cost, reg=REG, max_iter=ITERATIONS).fit(proba[:2])
        pot = partial(with_pot, as_array(proba[:n_pot]), cost, ITERATIONS)
        check(combiner.transform(proba[:n_pot]), pot())
        columns = distributions((n_labels, n_rows * MEMBERS), settings, dtype)
        actions = {
            "skens": partial(combiner.transform, proba),
            "products": matmuls_only(to_device(np.exp(-cost), settings), columns, ITERATIONS),
        }
        if on_cpu:  # on a GPU, a loop over samples would time nothing but kernel launches
            actions["POT"] = pot
        seconds = median_times(actions, 1 if settings.quick else 3, settings.device)
        row = [f"{n_labels:,}", np.dtype(dtype).name, f"{n_rows:,}"]
        row.append(f"{1e6 * seconds['skens'] / n_rows:,.2f}")
        row.append(f"{seconds['products'] / seconds['skens']:.0%}" if n_labels >= 1000 else "")
        rows.append([*row, f"{1e6 * seconds['POT'] / n_pot:,.0f}"] if on_cpu else row)
    note = (
        f"`WassersteinCombiner.transform` with {MEMBERS} members and {ITERATIONS} Sinkhorn "
        "iterations. The time of the matrix products alone is given as a percentage of skens's."
    )
    columns = ["Labels", "dtype", "Samples", "skens, µs/sample", "Matrix products"]
    if on_cpu:
        note += " POT's `ot.bregman.barycenter` solves one sample per call."
        columns.append("POT, µs/sample")
    else:
        note += " The input is already on the device."
    return Table("A dense cost", note, columns, rows, {})


def sparse_cost(settings):
    n_labels, n_rows = 3000 if settings.quick else WORDS, scaled(32, settings)
    cost = from_embeddings(points(n_labels), n_neighbors=64)
    proba = distributions((n_rows, MEMBERS, n_labels), settings)
    dense = cost.to_numpy().astype(np.float32)
    combiners = {
        name: WassersteinCombiner(cost=matrix, reg=REG).fit(proba[:2])
        for name, matrix in (("dense", dense), ("sparse", cost))
    }
    check(*(combiner.transform(proba[:2]) for combiner in combiners.values()))
    rows, ratios = [], {}
    for size in (n_rows, 1):
        actions = {
            name: partial(model.transform, proba[:size]) for name, model in combiners.items()
        }
        seconds = median_times(actions, 3, settings.device)
        ratios[size] = seconds["dense"] / seconds["sparse"]
        cells = (f"{1e3 * each / size:.3g}" for each in seconds.values())
        rows.append([f"{size:,}", *cells, f"{ratios[size]:.1f}"])
    note = (
        f"{n_labels:,} labels with 64 neighbours each, {MEMBERS} members, 5 Sinkhorn iterations, "
        "float32. The baseline is skens with the same cost as a dense matrix."
    )
    columns = ["Samples per call", "Dense, ms/sample", "Sparse, ms/sample", "Speed-up"]
    return Table("A sparse cost", note, columns, rows, {})


def extra_memory(action, settings):
    """Return the peak bytes that an action allocates, not counting its result."""
    if settings.device != "cpu":
        torch.cuda.reset_peak_memory_stats(settings.device)
        before = torch.cuda.memory_allocated(settings.device)
        result = action()
        return torch.cuda.max_memory_allocated(settings.device) - before - result.nbytes
    tracemalloc.start()
    result = action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - result.nbytes


def growth(settings):
    few, many = scaled(5_000, settings), 10_000 if settings.quick else 100_000
    cases = [(n, members, 100, "default") for n, members in [(few, 5), (10 * few, 5), (few, 50)]]
    cases += [(50, 5, n, kind) for kind in ("default", "label map") for n in (many // 10, many)]
    rows = []
    for n_rows, n_members, n_labels, kind in cases:
        cost, sizes = None, [n_labels] * n_members
        if kind == "label map":
            cost, sizes = label_map(n_labels, 10), [n_labels // 10] * (n_members - 1) + [n_labels]
        blocks = [as_array(distributions((min(n_rows, 1000), size), settings)) for size in sizes]
        X = np.hstack([np.roll(block, index, axis=0) for index, block in enumerate(blocks)])
        X = to_device(np.tile(X, (n_rows // len(X), 1)), settings)
        action = partial(WassersteinCombiner(cost=cost).fit_transform, X)
        memory = extra_memory(action, settings)
        n_runs = 1 if settings.quick else 3
        seconds = median_times({"": action}, n_runs, settings.device)[""]
        sizes = (f"{count:,}" for count in (n_rows, n_members, n_labels))
        rows.append(
            [kind, *sizes, f"{seconds:.3g}", f"{X.nbytes / 1e6:,.0f}", f"{memory / 1e6:,.0f}"]
        )
    memory = "NumPy's allocations" if settings.device == "cpu" else "the GPU's allocations"
    note = (
        "`WassersteinCombiner().fit_transform` in float32. With the label map, all members but one "
        f"predict a tenth as many labels. Extra memory is the peak of {memory}, not counting the "
        "input and output."
    )
    columns = ["Cost", "Samples", "Members", "Labels", "Seconds", "Input, MB", "Extra memory, MB"]
    return Table("Time and memory by problem size", note, columns, rows, {})


def predictions(n_rows, n_labels, group_size):
    """Return a table and its labels. The members share errors, and differ in skill and confidence.

    All but the last predict groups of `group_size` labels.
    """
    rng = np.random.default_rng(0)
    y, shared = rng.integers(n_labels, size=n_rows), rng.normal(size=(n_rows, n_labels))
    members = []
    for index in range(MEMBERS):
        logits = 0.8 * shared + 0.6 * rng.normal(size=shared.shape)
        logits[np.arange(n_rows), y] += np.sqrt(2 * np.log(n_labels)) * (1 - 0.08 * index)
        members.append(softmax(logits * (1.5 + 0.5 * index), axis=1))
    groups = [proba.reshape(n_rows, -1, group_size).sum(axis=2) for proba in members[:-1]]
    return np.hstack([*groups, members[-1]]), y


def tuning(settings):
    n_rows, sizes = 60 if settings.quick else 300, (10, 100, 1000)
    barycenter = partial(WassersteinCombiner, device=settings.device)
    cases = {"barycenter, default cost": (barycenter, 1), "barycenter, label map": (barycenter, 5)}
    if settings.device == "cpu":
        cases["geometric mean"] = (GeometricCombiner, 1)
    rows = []
    for name, (make, group_size) in cases.items():
        actions = {}
        for n_labels in sizes:
            cost = label_map(n_labels, group_size) if group_size > 1 else None
            combiner = make(cost=cost, classes=range(n_labels), tune=True)
            actions[n_labels] = partial(combiner.fit, *predictions(n_rows, n_labels, group_size))
        actions[sizes[0]]()  # the first backward pass of a process is slow
        times = np.array([*median_times(actions, 1, settings.device).values()])
        factor = max(times[1:] / times[:-1])
        rows.append([name, *(f"{seconds:.2f}" for seconds in times), f"{factor:.1f}"])
    note = (
        f"Seconds for one `fit` with `tune=True`, on {n_rows} samples of {MEMBERS} members. With "
        "the label map, all members but one predict a fifth as many labels. The last column is "
        "the largest factor by which ten times the labels multiply the time."
    )
    columns = ["Combiner", *(f"{n_labels:,} labels" for n_labels in sizes), "Growth"]
    return Table("Tuning by number of labels", note, columns, rows, {})


def measure(settings):
    benchmarks = [against_products, sparse_cost, growth, tuning]
    if settings.device == "cpu":
        if find_spec("ott") and hasattr(os, "sched_setaffinity"):
            benchmarks.insert(0, against_ott)
        else:
            print("Skipping OTT-JAX, which needs Linux and `pip install ott-jax`.", file=sys.stderr)
    return [benchmark(settings) for benchmark in benchmarks]


if __name__ == "__main__":
    run_module(measure, __doc__)
