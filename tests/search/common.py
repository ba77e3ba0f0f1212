import numpy as np
import pandas as pd

from skens import HyperEnsembleClassifier
from tests.helpers import Net64, classifier

RATES = {"lr": [0.003, 0.01, 0.03]}


def search(settings=RATES, net=None, **options):
    """A small search over a plain skorch net."""
    net = classifier(Net64) if net is None else net
    return HyperEnsembleClassifier(net, settings, **{"cv": 3, "random_state": 0, **options})


def results_of(fitted, *index):
    frame = pd.DataFrame(fitted.cv_results_)
    return frame.set_index([f"param_{name}" for name in index]) if index else frame


def raw_table(n_rows=300, seed=0):
    """A frame with a missing number, a category and a date, and a target of two of them."""
    rng = np.random.default_rng(seed)
    size, town = rng.normal(size=n_rows), rng.choice(["Oslo", "Rome", "Bern"], n_rows)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.05, np.nan, size),
            "town": town,
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(900, size=n_rows), "D"),
        }
    )
    return X, size + 2 * (town == "Rome") + 0.1 * rng.normal(size=n_rows)
