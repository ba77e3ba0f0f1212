"""How time and memory grow with the rows and the members, and the time of `import skens`."""

import multiprocessing
import resource
import subprocess
import sys
from functools import partial

import numpy as np
import torch

import skens
from benchmarks.common import Table, letter_or_synthetic, median_times, run_module
from benchmarks.networks import SmallNet

MEMBERS, EPOCHS = 8, 2
DEPENDENCIES = "joblib, numpy, ot, scipy, sklearn, skorch, threadpoolctl, torch"
IMPORTS = f"""
import time
start = time.perf_counter()
import {DEPENDENCIES}
middle = time.perf_counter()
import skens
print(middle - start, time.perf_counter() - middle)
"""


def fit(X, y, n_members, device):
    net = skens.NetClassifier(SmallNet, max_epochs=EPOCHS, batch_size=128, device=device)
    return skens.VotingClassifier(net, n_members, random_state=0).fit(X, y)


def warm_up(X, y, device):
    """Trigger lazy imports and caches, so that they are not measured."""
    fit(X, y, 2, device).predict(X)


def prepare(method, n_rows, n_members, settings):
    """Return the action to measure, and the size of its input and output in bytes."""
    (X, y), _ = letter_or_synthetic(settings.data)
    ensemble = fit(X[:1000], y[:1000], n_members, settings.device)
    picks = np.arange(n_rows) % len(X)
    X, y = X[picks], y[picks]
    if method == "predict_proba":
        output = n_rows * ensemble.predict_proba(X[:1]).nbytes
        return partial(ensemble.predict_proba, X), X.nbytes + output
    weights = sum(w.nbytes for net in ensemble.estimators_ for w in net.module_.parameters())
    output = 3 * weights  # with Adam's two moments
    return partial(fit, X, y, n_members, settings.device), X.nbytes + y.nbytes + output


def growth_of_process(action, X, y):
    """Return the action's increase in peak resident memory, in bytes. Needs a new process."""
    warm_up(X, y, "cpu")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    action()
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (after - before) * (1 if sys.platform == "darwin" else 1024)


def growth_on_gpu(action, device):
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    action()
    return torch.cuda.max_memory_allocated(device) - before


def growth(settings):
    n_rows, device = 4000 if settings.quick else 16000, settings.device
    sizes = [(n_rows, MEMBERS), (10 * n_rows, MEMBERS), (n_rows, 10 * MEMBERS)]
    cases = [(method, *size, settings) for method in ("fit", "predict_proba") for size in sizes]
    actions, io_bytes = zip(*(prepare(*case) for case in cases), strict=True)
    seconds = median_times(dict(enumerate(actions)), 1 if settings.quick else 3, device)
    if device == "cpu":
        few = [part[:300] for part in letter_or_synthetic(settings.data)[0]]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.scaling"])
        with context.Pool(1, maxtasksperchild=1) as pool:
            peaks = pool.starmap(growth_of_process, [(each, *few) for each in actions], 1)
    else:
        peaks = [growth_on_gpu(action, device) for action in actions]
    rows = [
        [
            *(f"`{method}`", f"{rows:,}", str(members), f"{seconds[index]:.2f}"),
            f"{seconds[index] / seconds[index - index % len(sizes)]:.1f}",
            *(f"{count / 1e6:.1f}" for count in (io_bytes[index], peaks[index])),
        ]
        for index, (method, rows, members, _) in enumerate(cases)
    ]
    memory = "a new process's peak resident memory" if device == "cpu" else "the GPU's peak memory"
    note = (
        f"A `VotingClassifier` of MLPs (16 → 64 → 64 → 26), trained for {EPOCHS} epochs with a "
        f"batch size of 128. Memory is the increase in {memory} during the call, including the "
        "output. The output of `fit` is the members' weights and optimizer states."
    )
    columns = ["", "Rows", "Members", "Seconds", "Relative time"]
    columns += ["Input and output, MB", "Memory, MB"]
    return Table("Ten times the rows, ten times the members", note, columns, rows, {})


def import_time(settings):
    command = [sys.executable, "-c", IMPORTS]
    runs = [subprocess.check_output(command).split() for _ in range(1 if settings.quick else 3)]
    theirs, ours = np.median(np.array(runs, dtype=float), axis=0)
    note = (
        f"A new interpreter runs `import {DEPENDENCIES}`, and then `import skens`. The time for "
        "skens includes any further submodules of those packages that it loads."
    )
    rows = [[f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.1%}"]]
    return Table("Import", note, ["Dependencies, seconds", "skens, seconds", "Added"], rows, {})


def measure(settings):
    tables = [growth(settings)]
    return [*tables, import_time(settings)] if settings.device == "cpu" else tables


if __name__ == "__main__":
    run_module(measure, __doc__)
