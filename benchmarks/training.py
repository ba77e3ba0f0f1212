"""Time the training of ensembles in skens, against a PyTorch loop, torchensemble and skorch.

With OMP_NUM_THREADS=1 the times are CPU times, which other programs on the machine disturb less.
"""

import contextlib
import functools
import gc
import io
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import networks, trainers
from benchmarks.common import (
    Settings,
    Table,
    letter_or_synthetic,
    load_fashion,
    machine,
    markdown,
    quality,
    settings_parser,
)

LOOP, TUNED, PRODUCTS = "the loop", "hand-tuned code", "bare products"
COPIES, ONE = "12 copies of one net in skens", "one member in skens"
PEERS = {
    LOOP: trainers.with_loop,
    "torchensemble": trainers.with_torchensemble,
    "skorch": trainers.with_skorch,
    COPIES: trainers.with_skens,
    ONE: trainers.with_one_member,
}
GPU_STEPS = 200  # a peer's time on a GPU is that of its kernel launches, whatever the net's size


class Workload(NamedTuple):
    """One row of the results. `steps` is per member."""

    name: str
    members: int
    module: type
    steps: int
    peer: str = LOOP
    batch_size: int = 128
    arguments: dict | None = None
    ours: Callable = trainers.with_skens

    def larger(self, width, steps, **changes):
        """The same kind of network with ten times the weights."""
        arguments = {**(self.arguments or {}), "width": width}
        return self._replace(arguments=arguments, steps=steps, peer=LOOP, **changes)

    @property
    def label(self):
        return f"{self.members} {self.name}"


_small = Workload("small dense nets", 16, networks.SmallNet, 375, "torchensemble")
WORKLOADS = {
    "small": _small,
    "skip": _small._replace(
        name="small nets with a skip connection", module=networks.SkipNet, steps=250
    ),
    "embedding": _small._replace(
        name="small nets with LayerNorm and an embedding", module=networks.EmbeddingNet, steps=250
    ),
    "callbacks": _small._replace(
        name="small nets with callbacks", steps=125, peer="skorch", arguments={"regularized": True}
    ),
    "wide": Workload("wide dense nets", 10, networks.WideNet, 100),
    "lenet": Workload("LeNets", 10, networks.LeNet, 20),
    "gru": Workload("GRUs", 10, networks.RowGRU, 60, batch_size=32),
    "lstm": Workload("LSTMs", 10, networks.RowLSTM, 100, batch_size=32),
    "transformer": Workload(
        "transformer encoders", 10, networks.RowTransformer, 20, LOOP, 32, {"dropout": 0.1}
    ),
    "unstackable": Workload("small nets that can't be stacked", 4, networks.UnstackableNet, 250),
    "rates": _small._replace(
        name="small nets with different learning rates",
        members=12,
        peer=COPIES,
        ours=trainers.with_different_rates,
    ),
    "hundred": _small._replace(members=100, steps=2500, peer=ONE),
}
WORKLOADS |= {
    "small-10x": _small.larger(244, 50),
    "skip-10x": WORKLOADS["skip"].larger(244, 50),
    "embedding-10x": WORKLOADS["embedding"].larger(248, 50),
    "wide-10x": WORKLOADS["wide"].larger(1296, 16, members=4),
    "lenet-10x": WORKLOADS["lenet"].larger(51, 10, members=4),
    "gru-10x": WORKLOADS["gru"].larger(128, 16),
    "lstm-10x": WORKLOADS["lstm"].larger(128, 20),
    "transformer-10x": WORKLOADS["transformer"].larger(108, 10, members=4),
}
# On a GPU the larger networks are left out, to keep the run within four minutes.
BY_DEFAULT = {
    "cpu": [name for name in WORKLOADS if name != "hundred"],
    "cuda": [name for name in WORKLOADS if not name.endswith("-10x")],
}


@functools.cache
def fashion_or_synthetic(folder, n_rows=6400):
    """Fashion-MNIST; without a folder, noisy patterns of blocks in its shape."""
    if folder is not None:
        (X, y), (X_test, y_test) = load_fashion(folder)
        return (X[:n_rows], y[:n_rows]), (X_test[:500], y_test[:500])
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=n_rows + 500)
    blocks = rng.normal(size=(10, 1, 4, 4))[y] + rng.normal(size=(len(y), 1, 4, 4))
    X = np.kron(blocks / 4, np.ones((7, 7))).astype(np.float32)
    return (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])


def data_for(module, settings):
    """The training and test pairs that a network takes."""
    if not issubclass(module, networks.SmallNet | networks.EmbeddingNet):
        return fashion_or_synthetic(settings.fashion)
    pairs = letter_or_synthetic(settings.data)
    for X, _ in pairs if module is networks.EmbeddingNet else ():
        X[:, 0] = np.digitize(X[:, 0], np.linspace(-2, 2, networks.N_CATEGORIES - 1))
    return pairs


def make_job(work, X, y, settings):
    """A job of about the workload's steps, in whole batches."""
    steps = work.steps if settings.device == "cpu" or work.peer in (COPIES, ONE) else GPU_STEPS
    steps = max(steps // 5, 4) if settings.quick else steps
    epochs = -(-steps * work.batch_size // len(X))
    n_rows = steps // epochs * work.batch_size
    parts = work.module, work.arguments or {}, work.members, X[:n_rows], y[:n_rows]
    return trainers.Job(*parts, epochs, work.batch_size, settings.device)


def trainers_for(work, job):
    """The trainers to time, by name. On a GPU the only peer outside skens is the hand-tuned one."""
    peer = {work.peer: PEERS[work.peer]}
    if work.peer in (COPIES, ONE):
        return {"skens": work.ours, **peer}
    tuned = partial(trainers.with_skorch if job.has_callbacks else trainers.with_loop, tuned=True)
    return {"skens": work.ours, **(peer if job.device == "cpu" else {}), TUNED: tuned}


def timed(action, device):
    """Return the result of `action` and its time in seconds. Its printed output is discarded."""
    alone = device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    gc.collect()  # so that garbage from the previous run is not collected during this one
    with contextlib.redirect_stdout(io.StringIO()):
        start = clock()
        result = action()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return result, clock() - start


def check_paths_agree(work, job, X):
    """Check that skens's fastest path matches skorch's training loop from the same seeds."""
    if job.has_callbacks:  # it has dropout, whose masks differ between the paths
        return
    if "dropout" in job.arguments:
        job = job._replace(arguments={**job.arguments, "dropout": 0.0})
    fast, plain = (work.ours(job, vectorize=option)(X) for option in ("auto", False))
    if not (gap := np.abs(fast - plain).mean()) < 1e-3:
        raise AssertionError(f"{work.label}: the paths' probabilities differ by {gap:.2g}.")


def check_losses_agree(work, losses):
    """Check that log losses roughly agree; initial weights and batch order differ by library."""
    if not all(abs(loss - losses["skens"]) < 0.05 + 0.2 * loss for loss in losses.values()):
        raise AssertionError(f"{work.label}: the test log losses differ: {losses}.")


class Result(NamedTuple):
    work: Workload
    steps: int
    stacked: bool
    seconds: dict[str, float]  # the medians, by trainer

    def ratio(self, name):
        return self.seconds[name] / self.seconds["skens"]

    @property
    def ratios(self):
        peers = [name for name in self.seconds if name not in ("skens", PRODUCTS)]
        return {name: self.ratio(name) for name in peers}

    def cells(self):
        found = self.seconds
        return {
            "Work": self.work.label,
            "Steps": str(self.steps),
            "Stacked": "yes" if self.stacked else "no",
            "Seconds": f"{found['skens']:.2f}",
            "Peer": self.work.peer if self.work.peer in found else "",
            "Speed-up": f"{self.ratio(self.work.peer):.2f}" if self.work.peer in found else "",
            "Over hand-tuned": f"{self.ratio(TUNED):.2f}" if TUNED in found else "",
            "In products": f"{self.ratio(PRODUCTS):.0%}" if PRODUCTS in found else "",
        }


def compare(work, settings):
    """Time a workload in each trainer, in alternating runs."""
    (X, y), (X_test, y_test) = data_for(work.module, settings)
    job = make_job(work, X, y, settings)
    fits, n_rows = trainers_for(work, job), 4 * job.batch_size
    warm_up = job._replace(X=X[:n_rows], y=y[:n_rows], epochs=1, members=2)
    check_paths_agree(work, warm_up, X_test[:100])
    for fit in fits.values():  # imports, and the start of workers, are not timed
        timed(partial(fit, warm_up), job.device)
    actions = {name: partial(fit, job) for name, fit in fits.items()}
    if work in (WORKLOADS["small"], WORKLOADS["wide"]):
        actions[PRODUCTS] = trainers.bare_products(job)
    seconds, losses = {name: [] for name in actions}, {}
    for _ in range(1 if settings.quick else 3):
        for name, action in actions.items():
            predict_proba, elapsed = timed(action, job.device)
            seconds[name].append(elapsed)
            if name == "skens":
                stacked = predict_proba.__self__.vectorized_
            if name not in (*losses, PRODUCTS, ONE):  # one member predicts worse than many
                losses[name] = quality(predict_proba(X_test), y_test)[1]
    check_losses_agree(work, losses)
    medians = {name: float(np.median(times)) for name, times in seconds.items()}
    return Result(work, job.epochs * len(job.X) // job.batch_size, stacked, medians)


def table(title, note, results, ratios):
    rows = [result.cells() for result in results]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(title, note, columns, [[row[name] for name in columns] for row in rows], ratios)


def measure(settings, names=()):
    usual, larger = [], []
    for name in names or BY_DEFAULT[torch.device(settings.device).type]:
        result = compare(WORKLOADS[name], settings)
        print(f"{name}: {result.seconds}", file=sys.stderr, flush=True)
        (larger if name.endswith("-10x") else usual).append(result)
    tables = []
    if usual:
        note = (
            f"The small nets train on {'Letter' if settings.data else 'synthetic rows'}, and the "
            f"others on {'Fashion-MNIST' if settings.fashion else 'synthetic images'}."
        )
        ratios = {
            f"Training {result.work.label}, against {peer}": ratio
            for result in usual
            for peer, ratio in result.ratios.items()
        }
        tables.append(table("Small and medium networks", note, usual, ratios))
    if larger:
        worst = min(larger, key=lambda result: next(iter(result.ratios.values())))
        label = f"At ten times the weights, the worst case: {worst.work.name}"
        ratios = {f"{label}, against {peer}": ratio for peer, ratio in worst.ratios.items()}
        note = "The same networks with wider layers."
        tables.append(table("Ten times the weights", note, larger, ratios))
    return tables


def main():
    parser = settings_parser(__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, help="run only these workloads")
    options = vars(parser.parse_args())
    names, settings = options.pop("work"), Settings(**options)
    print(machine(settings.device))
    for each in measure(settings, names):
        print("\n" + markdown(each), end="", flush=True)


if __name__ == "__main__":
    main()
