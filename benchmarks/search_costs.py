"""HyperEnsemble's time against GridSearchCV, its time limit, its memory, and noise as labels."""

import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from scipy.stats import loguniform
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetClassifier
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.common import arguments, describe_machine, header, load_letter, row
from benchmarks.table_data import split
from benchmarks.table_scaling import megabytes, mixed_table
from skens import HyperEnsembleClassifier, NetClassifier

GRID = {
    "lr": [0.001, 0.003, 0.01, 0.03],
    "optimizer__weight_decay": [0.0, 0.1],
    "module__dropout": [0.0, 0.2],
}


class Module(nn.Sequential):
    def __init__(self, dropout=0.0):
        hidden = [nn.Linear(16, 64), nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, 64), nn.ReLU()]
        super().__init__(*hidden, nn.Linear(64, 26))


def against_grid_search(options):
    (X, y), (X_test, y_test) = load_letter(options.data)
    X, y = X[:6000], y[:6000]
    header("Search", "CPU seconds", "Test log loss")
    for name, split_options in {"": {}, ", train_split=None": {"train_split": None}}.items():
        net = NeuralNetClassifier(
            Module,
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.AdamW,
            max_epochs=20,
            iterator_train__shuffle=True,
            verbose=0,
            **split_options,
        )
        searches = {
            "GridSearchCV": GridSearchCV(net, GRID, cv=3, scoring="neg_log_loss"),
            "HyperEnsembleClassifier": HyperEnsembleClassifier(net, GRID, cv=3, random_state=0),
        }
        for kind, search in searches.items():
            torch.manual_seed(0)
            start = time.process_time()
            search.fit(X, y)
            seconds, proba = time.process_time() - start, search.predict_proba(X_test)
            row(kind + name, f"{seconds:.1f}", f"{log_loss(y_test, proba.astype(float)):.3f}")


def time_limits(options):
    header("Rows", "`time_limit`", "Seconds", "Settings with a score", "Test log loss")
    for n_rows, limits in {1000: (1, 4), 30_000: (3, 30), 500_000: (10, 60)}.items():
        X, y = mixed_table(n_rows + 10_000)
        for limit in limits:
            search, start = HyperEnsembleClassifier(time_limit=limit, random_state=0), time.time()
            search.fit(X[:n_rows], y[:n_rows])
            seconds = time.time() - start
            loss = log_loss(y[n_rows:], search.predict_proba(X[n_rows:]))
            count = np.isfinite(search.cv_results_["mean_test_score"]).sum()
            row(f"{n_rows:,}", limit, f"{seconds:.1f}", count, f"{loss:.3f}")


def peak_of_search(n_iter):
    """The MB that a search adds to the process at its peak. Linux only."""
    torch.set_num_threads(1)
    X, y = mixed_table(1000)
    net = NetClassifier(max_epochs=1)
    HyperEnsembleClassifier(net, n_iter=2).fit(X, y)  # trigger lazy imports
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    HyperEnsembleClassifier(net, {"lr": loguniform(1e-3, 0.1)}, n_iter=n_iter, cv=3).fit(X, y)
    return megabytes("VmHWM") - before


def memory(options):
    header("`n_iter`", "Peak MB added")
    for n_iter in (64, 128, 512):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            row(n_iter, f"{fresh.submit(peak_of_search, n_iter).result():.0f}")


def noise(options):
    header("Labels shuffled in", "Rows", "Test log loss over the class shares'", "Validation")
    for name in ("adult", "insteval"):
        for n_rows in (200, 1000, 3000):
            (X, y, X_test, _), y_test = split(options.data, name, 0, n_rows)
            rng = np.random.default_rng(0)
            y, y_test = rng.permutation(y), rng.permutation(y_test)
            search = HyperEnsembleClassifier(random_state=0).fit(X, y)
            shares = -np.log(np.bincount(y) / len(y))
            test = log_loss(y_test, search.predict_proba(X_test)) / shares[y_test].mean()
            row(name, n_rows, f"{test:.3f}", f"{-search.validation_score_ / shares[y].mean():.3f}")


def main():
    parts = {part.__name__: part for part in (against_grid_search, time_limits, memory, noise)}
    options = arguments(__doc__, only={"nargs": "*", "default": parts, "choices": parts})
    torch.set_num_threads(1)
    describe_machine()
    warnings.filterwarnings("ignore", "time_limit")
    HyperEnsembleClassifier(n_iter=2).fit(*mixed_table(200))  # trigger lazy imports
    with threadpool_limits(1):
        for name in options.only:
            parts[name](options)


if __name__ == "__main__":
    main()
