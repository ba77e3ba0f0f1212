"""Time WassersteinCombiner against POT and against its matrix products, and measure scaling."""

import tracemalloc
from functools import partial

import numpy as np
import ot
import torch

from benchmarks.common import Table, median_times, run_module
from skens import WassersteinCombiner
from skens.costs import from_embeddings, from_mapping

MEMBERS, REG, WORDS = 5, 0.1, 10_096
# Number of labels, dtype, Sinkhorn iterations, samples for skens on a CPU, samples for POT.
DENSE = [
    (10, np.float32, 50, 20_000, 200),
    (10, np.float64, 50, 20_000, 200),
    (80, np.float32, 50, 5_000, 200),
    (80, np.float64, 50, 5_000, 200),
    (1000, np.float32, 50, 200, 5),
    (WORDS, np.float32, 5, 100, 1),
]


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


def against_pot(settings):
    rows, ratios = [], {}
    for n_labels, dtype, n_iter, n_rows, n_pot in DENSE[:-1] if settings.quick else DENSE:
        n_rows, n_pot = (
            scaled(n_rows, settings),
            n_pot if settings.device == "cpu" else 1 + n_pot // 10,
        )
        cost = from_embeddings(points(n_labels), n_neighbors=None).to_numpy().astype(dtype)
        proba = distributions((n_rows, MEMBERS, n_labels), settings, dtype)
        combiner = WassersteinCombiner(cost=cost, reg=REG, max_iter=n_iter).fit(proba[:2])
        pot = partial(with_pot, proba[:n_pot], to_device(cost, settings), n_iter)
        check(combiner.transform(proba[:n_pot]), pot())
        columns = distributions((n_labels, n_rows * MEMBERS), settings, dtype)
        actions = {
            "skens": partial(combiner.transform, proba),
            "POT": pot,
            "products": matmuls_only(to_device(np.exp(-cost), settings), columns, n_iter),
        }
        n_runs = 1 if settings.quick else 3 if n_labels == WORDS else 7
        seconds = median_times(actions, n_runs, settings.device)
        ours, theirs = seconds["skens"] / n_rows, seconds["POT"] / n_pot
        matmul_fraction = seconds["products"] / seconds["skens"]
        rows.append(
            [
                *(f"{n_labels:,}", np.dtype(dtype).name, str(n_iter), f"{n_rows:,}"),
                *(f"{1e6 * ours:,.2f}", f"{1e6 * theirs:,.0f}", f"{theirs / ours:,.1f}"),
                f"{matmul_fraction:.0%}" if n_labels >= 1000 else "",
            ]
        )
        if dtype is np.float32:
            ratios[f"Barycenter, {n_labels:,} labels"] = theirs / ours
    note = (
        "`WassersteinCombiner.transform` against calling `ot.bregman.barycenter` for each sample, "
        f"with {MEMBERS} members and the same number of Sinkhorn iterations. Times are medians of "
        "several runs. On a GPU, the inputs of both are already on the device. The last column is "
        "the time of the matrix products alone, as a percentage of skens's time."
    )
    columns = ["Labels", "dtype", "Iterations", "Samples", "skens, µs/sample", "POT, µs/sample"]
    return Table("A dense cost", note, [*columns, "Speed-up", "Matrix products"], rows, ratios)


def sparse_cost(settings):
    n_labels, n_rows = 3000 if settings.quick else WORDS, scaled(100, settings)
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
    many = 10_000 if settings.quick else 100_000
    cases = [(n, members, 100, "default") for n, members in [(many, 5), (10 * many, 5), (many, 50)]]
    cases += [(50, 5, n, kind) for kind in ("default", "label map") for n in (many // 10, many)]
    rows = []
    for n_rows, n_members, n_labels, kind in cases:
        cost, sizes = None, [n_labels] * n_members
        if kind == "label map":
            mapping = from_mapping({g: range(10 * g, 10 * g + 10) for g in range(n_labels // 10)})
            cost, sizes = [mapping] * (n_members - 1) + [None], [n_labels // 10] * (n_members - 1)
            sizes.append(n_labels)
        blocks = [as_array(distributions((min(n_rows, 1000), size), settings)) for size in sizes]
        X = np.hstack([np.roll(block, index, axis=0) for index, block in enumerate(blocks)])
        X = to_device(np.tile(X, (n_rows // len(X), 1)), settings)
        action = partial(WassersteinCombiner(cost=cost).fit_transform, X)
        memory = extra_memory(action, settings)
        n_runs = 1 if n_rows * n_members > 10**6 else 3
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


def measure(settings):
    return [against_pot(settings), sparse_cost(settings), growth(settings)]


if __name__ == "__main__":
    run_module(measure, __doc__)
