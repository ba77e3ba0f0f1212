"""The datasets of the benchmark, their splits, and the error of a prediction."""

import numpy as np
import pandas as pd

# Not used to choose any default: about a third of the datasets of each task.
HELD_OUT_DATASETS = (
    *("bank_marketing", "spambase", "beps_vote", "chem97"),
    *("ames", "sacramento", "gss_income", "college"),
)
TEST_FOLDS, VALIDATION_FOLDS = (0, 1, 2), (3, 4)
_MAX_TEST_ROWS = 10_000


def read_index(folder):
    """The task and size of each dataset, by name."""
    return pd.read_csv(folder / "tables" / "index.csv", index_col="name")


def split(folder, name, fold, max_rows=3000):
    """Return (X, y, X_test, classify) and y_test. Ordinal targets are treated as classes.

    Folds 5 to 9 are those of a second shuffle.
    """
    X = pd.read_csv(folder / "tables" / f"{name}.csv.gz")
    y = X.pop(X.columns[-1]).to_numpy()
    classify = read_index(folder).task[name] != "regression"
    y = np.unique(y, return_inverse=True)[1] if classify else y.astype(float)
    rows = np.random.default_rng(fold // 5).permutation(len(y))
    test = rows[fold % 5 :: 5]
    train = np.random.default_rng(fold).permutation(np.setdiff1d(rows, test))[:max_rows]
    test = test[:_MAX_TEST_ROWS]
    if classify:  # boosting's validation split needs two rows of each class
        classes = np.flatnonzero(np.bincount(y[train]) > 1)
        train, test = train[np.isin(y[train], classes)], test[np.isin(y[test], classes)]
        y = np.searchsorted(classes, y)
    return (X.iloc[train], y[train], X.iloc[test], classify), y[test]


def error(prediction, y):
    """The log loss of probabilities, or the root mean squared error of values."""
    if prediction.ndim == 1:
        return float(np.sqrt(np.mean((prediction - y) ** 2)))
    return float(-np.log(prediction[np.arange(len(y)), y].clip(1e-15)).mean())
