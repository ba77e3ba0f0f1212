"""Choose the hyper-ensembles' portfolio, on validation folds of the development datasets.

Each candidate setting is trained once on each dataset, and its predictions are stored in `--cache`.
Settings are then added one by one, each time the one that lowers the selected ensemble's error most
for its CPU time. The printed list goes into `skens/ensemble/_portfolio.py`, with the first trees
in second place so that a short search has both kinds.
"""

import itertools
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import skens
from benchmarks.common import arguments
from benchmarks.table_data import HELD_OUT_DATASETS, VALIDATION_FOLDS, read_index, split
from benchmarks.table_models import predicted
from skens._data._data import read_data
from skens.combine._selection import select
from skens.ensemble._portfolio import Portfolio, random_entries

DEFAULT_NET = ("net", {"length": 1, "bins": 1, "penalty": 1})
N_CANDIDATES, MIN_TREES = 44, 2


def candidates():
    return [DEFAULT_NET, *itertools.islice(random_entries(np.random.default_rng(0)), N_CANDIDATES)]


def train(entry, X, y, X_test, classify):
    """One setting's out-of-fold and test predictions, and its CPU seconds."""
    data = read_data(X, y, classify=classify, whom="portfolio")
    template, values = Portfolio(data, 1, include_trees=True).setting(entry)
    cls = skens.HyperEnsembleClassifier if classify else skens.HyperEnsembleRegressor
    start = time.process_time()
    with threadpool_limits(1):
        search = cls([("it", template.estimator.set_params(**values))], random_state=0).fit(X, y)
        test = predicted(search, X_test, classify)
    oof = search.oof_decision_function_ if classify else search.oof_prediction_
    return {"oof": oof, "test": test, "seconds": time.process_time() - start}


def library(options, name, fold):
    """All candidates' results on one split, from the cache where it has them."""
    task, y_test = split(options.data, name, fold)
    results = []
    for number, entry in enumerate(candidates()):
        file = options.cache / f"{name}-{fold}-{number}.npz"
        if not file.exists():
            np.savez(file, **train(entry, *task))
        results.append(dict(np.load(file)))
    oof, test, seconds = (np.stack([r[key] for r in results]) for key in ("oof", "test", "seconds"))
    return Library(*(errors(*pair) for pair in ((oof, task[1]), (test, y_test))), seconds, task[3])


def errors(predictions, y):
    """For each candidate and row, the probability of the true class, or the signed error."""
    return predictions - y if predictions.ndim == 2 else predictions[:, np.arange(len(y)), y]


class Library(NamedTuple):
    oof: np.ndarray
    test: np.ndarray
    seconds: np.ndarray
    classify: bool

    def error(self, values):
        return -np.log(values.clip(1e-15)).mean() if self.classify else np.sqrt(np.mean(values**2))

    def log_error(self, numbers):
        """That of the ensemble selected from these candidates, on both kinds of rows."""
        oof = self.oof[numbers]
        weights = select(lambda w: -self.error(w @ oof), *oof.shape, None)
        return np.log([self.error(weights @ oof), self.error(weights @ self.test[numbers])]).mean()


def choose(libraries, budget):
    """Yield candidates until they take over `budget` seconds on average, and then trees."""
    entries, seconds = candidates(), np.mean([each.seconds for each in libraries], axis=0)
    default, best = (
        np.array([each.log_error(numbers) for each in libraries])
        for numbers in ([0], list(range(len(entries))))
    )

    def loss(numbers):
        """The error with and without trees. A dataset with much to gain doesn't outweigh others."""
        nets = [number for number in numbers if entries[number][0] == "net"]
        found = [[each.log_error(some) for each in libraries] for some in (numbers, nets) if some]
        return np.mean((found - default) / np.sqrt((default - best).clip(0.01)))

    chosen = [0]
    yield 0, seconds[0], 1.0
    while True:
        left = [number for number in range(len(entries)) if number not in chosen]
        if seconds[chosen].sum() > budget:  # other data may suit trees better than these do
            if sum(entries[number][0] == "trees" for number in chosen) >= MIN_TREES:
                return
            left = [number for number in left if entries[number][0] == "trees"]
        now = loss(chosen)
        chosen.append(max(left, key=lambda n: (now - loss([*chosen, n])) / seconds[n]))
        ratios = np.exp([each.log_error(chosen) for each in libraries] - default)
        yield chosen[-1], seconds[chosen].sum(), np.median(ratios)


def main():
    options = arguments(
        __doc__,
        cache={"type": Path, "required": True, "help": "a folder for the predictions"},
        tables={"nargs": "*", "help": "by default all development datasets"},
        budget={"type": float, "default": 22, "help": "CPU seconds on an average dataset"},
    )
    torch.set_num_threads(1)
    options.cache.mkdir(exist_ok=True)
    names = options.tables or read_index(options.data).index.difference(HELD_OUT_DATASETS)
    libraries = [library(options, name, VALIDATION_FOLDS[0]) for name in names]
    for number, seconds, ratio in choose(libraries, options.budget):
        print(f"{candidates()[number]},  # {seconds:.0f} s, median error {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
