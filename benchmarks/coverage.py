"""Coverage and quality of the 90% intervals and sets on raw tables, beside MAPIE's."""

import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from mapie.classification import SplitConformalClassifier
from mapie.regression import ConformalizedQuantileRegressor, CrossConformalRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import KFold, train_test_split
from sklearn.preprocessing import TargetEncoder
from threadpoolctl import threadpool_limits

from benchmarks.common import arguments, describe_machine, header, row
from benchmarks.table_data import read_index, split
from benchmarks.table_models import text_columns
from skens import NetRegressor, VotingClassifier, VotingRegressor

LEVEL, SMALL = 0.9, 2000  # datasets with fewer rows get ten splits


def default_net(X, y, X_test, seed):
    return VotingRegressor(random_state=seed).fit(X, y).predict_interval(X_test, LEVEL)


def quantile_net(X, y, X_test, seed):
    ensemble = VotingRegressor(NetRegressor(distribution="quantile"), random_state=seed)
    return ensemble.fit(X, y).predict_interval(X_test, LEVEL)


def as_numbers(X, y, *others):
    """The frames as matrices, with categories target-encoded from the first."""
    if not (names := text_columns(X)):
        return [frame.to_numpy(float) for frame in (X, *others)]
    encoder = TargetEncoder(target_type="continuous")
    codes = [encoder.fit_transform(X[names], y), *(encoder.transform(f[names]) for f in others)]
    return [np.hstack([f.drop(columns=names), c]) for f, c in zip((X, *others), codes, strict=True)]


def trees(seed, **options):
    return HistGradientBoostingRegressor(
        early_stopping=True, max_iter=500, learning_rate=0.05, random_state=seed, **options
    )


def quantile_boosting(X, y, X_test, seed):
    """Conformalised quantile regression (Romano et al., 2019), with a fifth of the rows."""
    X, X_held, y, y_held = train_test_split(X, y, test_size=0.2, random_state=seed)
    X, X_held, X_test = as_numbers(X, y, X_held, X_test)
    ends = [trees(seed, loss="quantile", quantile=q).fit(X, y) for q in (0.05, 0.95)]
    # MAPIE wants a median too, which the interval doesn't use.
    model = ConformalizedQuantileRegressor([*ends, ends[0]], LEVEL, prefit=True)
    return model.conformalize(X_held, y_held).predict_interval(X_test)[1][..., 0]


def cv_plus(X, y, X_test, seed):
    """CV+ (Barber et al., 2021) on five folds."""
    X, X_test = as_numbers(X, y, X_test)
    folds = KFold(5, shuffle=True, random_state=seed)
    model = CrossConformalRegressor(trees(seed), LEVEL, method="plus", cv=folds)
    return model.fit_conformalize(X, y).predict_interval(X_test)[1][..., 0]


def our_sets(X, y, X_test, seed):
    return VotingClassifier(random_state=seed).fit(X, y).predict_set(X_test, LEVEL)


def mapie_sets(X, y, X_test, seed):
    """The same ensemble on four fifths of the rows, conformalised on the others."""
    X, X_held, y, y_held = train_test_split(X, y, test_size=0.2, random_state=seed, stratify=y)
    model = FrozenEstimator(VotingClassifier(random_state=seed).fit(X, y))
    conformal = SplitConformalClassifier(model, LEVEL).conformalize(X_held, y_held)
    return conformal.predict_set(X_test)[1][..., 0]


BASELINES = {False: "Quantile boosting", True: "MAPIE"}
MODELS = {
    False: {
        "Default net": default_net,
        "Quantile net": quantile_net,
        "Quantile boosting": quantile_boosting,
        "CV+": cv_plus,
    },
    True: {"skens": our_sets, "MAPIE": mapie_sets},
}


def scores(found, y):
    """The coverage, and the interval score or the mean size of the sets."""
    if found.dtype == bool:
        return found[np.arange(len(y)), y].mean(), found.sum(axis=1).mean()
    low, high = np.sort(found, axis=1).T
    outside = np.maximum(low - y, 0) + np.maximum(y - high, 0)
    return np.mean(outside == 0), np.mean(high - low + 2 / (1 - LEVEL) * outside)


def run(options, index):
    """Add the measurements that the file lacks."""
    done = set(pd.read_csv(options.results).set_index(["model", "table", "split"]).index)
    for name, (task, n_rows) in index[["task", "rows"]].iterrows():
        n_splits = options.set_splits if task != "regression" else 10 if n_rows < SMALL else 5
        for fold in range(n_splits):
            (X, y, X_test, classify), y_test = split(options.data, name, fold)
            for model, function in MODELS[classify].items():
                if (model, name, fold) in done:
                    continue
                start = time.process_time()
                np.random.seed(fold)  # the target encoder's folds
                with warnings.catch_warnings(), threadpool_limits(1):
                    warnings.simplefilter("ignore")
                    found = function(X, y, X_test[:3000], fold)
                values = *scores(found, y_test[:3000]), time.process_time() - start
                with options.results.open("a") as file:
                    print(model, name, fold, *(f"{x:.5g}" for x in values), sep=",", file=file)


def report(results):
    for classify, baseline in BASELINES.items():
        names = list(MODELS[classify])
        means = results[results.model.isin(names)].groupby(["table", "model"]).mean().unstack()
        if means.empty:
            continue
        ratios = means.score.div(means.score[baseline], axis=0)
        header("Dataset", *names)
        for table in means.index:
            row(table, *(f"{means.coverage[n][table]:.1%}, {ratios[n][table]:.2f}" for n in names))
        row("Geometric mean", *(f"{np.exp(np.log(ratios[n]).mean()):.2f}" for n in names))
        row("CPU seconds", *(f"{means.seconds[n].mean():.1f}" for n in names))


def main():
    options = arguments(
        __doc__,
        results={"type": Path, "required": True, "help": "a CSV file to resume from and add to"},
        tables={"nargs": "*", "help": "by default all"},
        set_splits={"type": int, "default": 5, "help": "the number of splits for sets"},
    )
    torch.set_num_threads(1)
    describe_machine("mapie")
    if not options.results.exists():
        options.results.write_text("model,table,split,coverage,score,seconds\n")
    index = read_index(options.data)
    run(options, index.loc[options.tables or index.index])
    report(pd.read_csv(options.results))


if __name__ == "__main__":
    main()
