"""The tables of the benchmark, their splits, and the error of a prediction."""

import numpy as np
import pandas as pd

# No setting was chosen on these: about a third of the tables of each task.
UNSEEN = (
    *("bank_marketing", "spambase", "beps_vote", "chem97"),
    *("ames", "sacramento", "gss_income", "college"),
)
TEST_FOLDS, VALIDATION_FOLDS = (0, 1, 2), (3, 4)
_MOST_SCORED_ROWS = 10_000


def read_index(folder):
    """The task and size of each table, by name."""
    return pd.read_csv(folder / "tables" / "index.csv", index_col="name")


def split(folder, name, fold, most_rows=3000):
    """(X, y, X_test, classify) and the scored rows' targets. Ordinal targets count as classes."""
    X = pd.read_csv(folder / "tables" / f"{name}.csv.gz")
    y = X.pop(X.columns[-1]).to_numpy()
    classify = read_index(folder).task[name] != "regression"
    y = np.unique(y, return_inverse=True)[1] if classify else y.astype(float)
    rows = np.random.default_rng(0).permutation(len(y))
    scored = rows[fold::5][:_MOST_SCORED_ROWS]
    train = np.random.default_rng(fold).permutation(np.setdiff1d(rows, rows[fold::5]))[:most_rows]
    if classify:  # boosting's hold-out needs two rows of each class
        classes = np.flatnonzero(np.bincount(y[train]) > 1)
        train, scored = train[np.isin(y[train], classes)], scored[np.isin(y[scored], classes)]
        y = np.searchsorted(classes, y)
    return (X.iloc[train], y[train], X.iloc[scored], classify), y[scored]


def error(prediction, y):
    """The log loss of probabilities, or the root mean squared error of values."""
    if prediction.ndim == 1:
        return float(np.sqrt(np.mean((prediction - y) ** 2)))
    return float(-np.log(prediction[np.arange(len(y)), y].clip(1e-15)).mean())
