"""Choose the hyper-ensembles' portfolio, on validation folds of the development datasets.

Each candidate setting is trained once on each dataset, and its predictions are stored in `--cache`.
Settings are then added one by one, each time the one that lowers the selected ensemble's error most
for its CPU time. Copy the printed list to `skens/ensemble/_portfolio.py`.
"""

import itertools
import time
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import skens
from benchmarks.common import arguments
from benchmarks.table_data import HELD_OUT_DATASETS, VALIDATION_FOLDS, error, read_index, split
from benchmarks.table_models import predicted
from skens._data._data import read_data
from skens.ensemble._portfolio import Portfolio, random_entries

DEFAULT_NET = ("net", {"length": 1, "bins": 1, "penalty": 1})
N_CANDIDATES = 44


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
    return {key: np.stack([each[key] for each in results]) for key in results[0]}, task[1], y_test


def main():
    options = arguments(
        __doc__,
        cache={"type": Path, "required": True, "help": "a folder for the predictions"},
        tables={"nargs": "*", "help": "by default all development datasets"},
    )
    torch.set_num_threads(1)
    options.cache.mkdir(exist_ok=True)
    names = options.tables or read_index(options.data).index.difference(HELD_OUT_DATASETS)
    libraries = [library(options, name, VALIDATION_FOLDS[0]) for name in names]


if __name__ == "__main__":
    main()
