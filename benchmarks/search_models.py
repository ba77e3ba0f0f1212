"""The models that `benchmarks/search.py` compares, in the form of those in `table_models.py`."""

import tempfile
import time
from functools import partial

import numpy as np
from scipy.stats import loguniform, randint, uniform
from sklearn.model_selection import KFold, ParameterSampler

from benchmarks.table_models import (
    as_categories,
    catboost,
    predicted,
    realmlp,
    text_columns,
    with_skens,
)

_LIGHTGBM_SPACE = {
    "learning_rate": loguniform(0.02, 0.1),
    "num_leaves": [4, 8, 16, 31, 64, 128],
    "feature_fraction": uniform(0.4, 0.6),
    "bagging_fraction": uniform(0.7, 0.3),
    "min_data_in_leaf": [1, 2, 5, 10, 20, 40, 64],
    "lambda_l2": loguniform(1e-3, 10),
    "extra_trees": [False, True],
    "cat_smooth": loguniform(1, 100),
    "min_data_per_group": randint(2, 100),
}


def hyper_ensemble(X, y, X_test, classify, seed, **params):
    import skens

    cls = skens.HyperEnsembleClassifier if classify else skens.HyperEnsembleRegressor
    return predicted(cls(random_state=seed, **params).fit(X, y), X_test, classify)


def searched_lightgbm(X, y, X_test, classify, seed, seconds):
    """Random settings on five folds until the time is up, and the best one's five models.

    The first setting is that of the LightGBM in `table_models.py`.
    """
    import lightgbm

    end = time.process_time() + seconds
    X, X_test = (
        frame.set_axis(range(X.shape[1]), axis=1)
        for frame in as_categories(X, X_test, text_columns(X))
    )
    fixed = {"objective": "l2", "num_threads": 1, "verbose": -1, "seed": seed, "bagging_freq": 1}
    if classify and y.max() == 1:
        fixed["objective"] = "binary"
    elif classify:
        fixed |= {"objective": "multiclass", "num_class": int(y.max()) + 1}
    first = {"learning_rate": 0.05, "feature_fraction": 0.8}
    lowest, best = np.inf, None
    for setting in (first, *ParameterSampler(_LIGHTGBM_SPACE, 1000, random_state=seed)):
        result = lightgbm.cv(
            fixed | setting,
            lightgbm.Dataset(X, y),
            3000,
            folds=KFold(5, shuffle=True, random_state=seed),
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
            return_cvbooster=True,
        )
        loss = next(values[-1] for name, values in result.items() if name.endswith("-mean"))
        if loss < lowest:
            lowest, best = loss, result["cvbooster"]
        if time.process_time() > end:
            break
    mean = np.mean(best.predict(X_test, num_iteration=best.best_iteration), axis=0)
    return np.column_stack([1 - mean, mean]) if classify and mean.ndim == 1 else mean


def autogluon(X, y, X_test, classify, seed, seconds, n_folds=5):
    """AutoGluon's default models and weighted ensemble, bagged over folds in one process."""
    from autogluon.tabular import TabularPredictor

    kind = ("binary" if y.max() == 1 else "multiclass") if classify else "regression"
    with tempfile.TemporaryDirectory() as folder:
        predictor = TabularPredictor(
            "target__", kind, "log_loss" if classify else "rmse", path=folder, verbosity=0
        )
        predictor.fit(
            X.assign(target__=y),
            time_limit=seconds,
            num_cpus=1,
            num_gpus=0,
            num_bag_folds=n_folds,
            num_stack_levels=0,
            ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
        )
        if not classify:
            return predictor.predict(X_test).to_numpy()
        return predictor.predict_proba(X_test)[sorted(set(y))].to_numpy()


OURS, NETS_ALONE, BASELINE = "HyperEnsemble", "HyperEnsemble, nets alone", "CatBoost"
MODELS = {
    OURS: hyper_ensemble,
    NETS_ALONE: partial(hyper_ensemble, include_trees=False),
    "Voting": with_skens,
    BASELINE: catboost,
    "RealMLP": realmlp,
    "RealMLP, five folds": partial(realmlp, n_folds=5),
}
#: These are given the CPU time that `OURS` took on the same split.
TIMED_MODELS = {"AutoGluon": autogluon, "LightGBM, searched": searched_lightgbm}
