"""`RegressionCombiner` on FluSight and against NumPy, and the barycenter on ordinal data."""

import time
import tracemalloc
import warnings

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from benchmarks.common import header, row, run_parts
from benchmarks.table_data import read_index, split
from skens import (
    ArithmeticCombiner,
    GeometricCombiner,
    NetClassifier,
    RegressionCombiner,
    WassersteinCombiner,
)
from skens.costs import from_mapping, from_values

METHODS = ("mean", "median", "pool")
TASK = ["reference_date", "location", "horizon"]


def scores(combiner, table, y):
    """Each task's weighted interval score, and whether the 95% interval covers."""
    errors = y.to_numpy()[:, None] - combiner.transform(table)
    low, high = combiner.predict_interval(table, 0.95).T
    pinball = np.maximum(combiner.levels_ * errors, (combiner.levels_ - 1) * errors)
    return pd.DataFrame({"score": 2 * pinball.mean(axis=1), "covers": y.between(low, high)})


def flusight(options):
    long = pd.read_csv(options.data / "forecasts" / "flusight.csv.gz", dtype={"location": str})
    everyone = long.pivot(index=TASK, columns=["model_id", "output_type_id"], values="value")
    table = everyone.loc[:, ~everyone.columns.get_level_values(0).str.startswith("FluSight")]
    y = long.groupby(TASK)["observed"].first()[table.index]
    seasons = (pd.to_datetime(table.index.get_level_values(0)) - pd.DateOffset(months=7)).year
    later = seasons > seasons.min()
    header("Method", "All seasons", "95% interval covers", "Later seasons", "Later seasons, tuned")
    for method in METHODS:
        plain = scores(RegressionCombiner(method).fit(table), table, y)
        tuned = pd.concat(
            scores(
                RegressionCombiner(method, tune=True).fit(table[seasons < s], y[seasons < s]),
                table[seasons == s],
                y[seasons == s],
            )
            for s in seasons[later].unique()
        )
        cells = f"{plain.score.mean():.1f}", f"{plain.covers.mean():.1%}"
        row(method, *cells, f"{plain.score[later].mean():.1f}", f"{tuned.score.mean():.1f}")
    hub = everyone[["FluSight-ensemble"]]
    own = scores(RegressionCombiner().fit(hub), hub, y)
    cells = f"{own.score.mean():.1f}", f"{own.covers.mean():.1%}", f"{own.score[later].mean():.1f}"
    row("The hub's ensemble of all its models", *cells, "")


def speed(options):
    blocks = np.random.default_rng(0).random((10**6, 10, 23))
    np.cumsum(blocks, axis=2, out=blocks)
    header("A million tasks", "NumPy, seconds", "Time over NumPy's", "MB beside the result")
    for method, bare in {"mean": np.mean, "median": np.median}.items():
        combiner = RegressionCombiner(method, levels=np.linspace(0.01, 0.99, 23))
        calls = [lambda: bare(blocks, axis=1), lambda: combiner.fit_transform(blocks)]  # noqa: B023
        seconds = np.zeros((3, 2))
        for place in np.ndindex(seconds.shape):
            start = time.perf_counter()
            calls[place[1]]()
            seconds[place] = time.perf_counter() - start
        tracemalloc.start()
        result = calls[1]()
        peak = tracemalloc.get_traced_memory()[1] - result.nbytes
        tracemalloc.stop()
        theirs, ours = np.median(seconds, axis=0)
        row(method, f"{theirs:.2f}", f"{ours / theirs:.2f}", f"{peak / 1e6:.0f}")


def ranked_probability_score(proba, y):
    return np.mean(((proba.cumsum(axis=1) - (y[:, None] <= np.arange(proba.shape[1]))) ** 2).sum(1))


def ordinal(options):
    """Three nets on a third of the rows each: with all classes, half as many, and two."""
    index = read_index(options.data)
    names = ["Full-scale member", "Arithmetic", "Geometric", "Barycenter", "Barycenter, 50 steps"]
    header("Dataset", "Classes", *names, *(f"Tuned {name.lower()}" for name in names[1:]))
    for name in index.index[index.task == "ordinal"]:
        found = []
        for fold in range(3):
            (X, y, X_test, _), y_test = split(options.data, name, fold)
            classes = np.arange(y.max() + 1)
            sizes = [len(classes), max(2, -(-len(classes) // 2)), 2]
            bins = [np.array_split(classes, size) for size in sizes]
            blocks, costs, groups = {}, {}, {}
            for member, parts in enumerate(bins):
                coarse = np.repeat(np.arange(len(parts)), list(map(len, parts)))
                net = NetClassifier(classes=range(len(parts)), random_state=member)
                net.fit(X[member::3], coarse[y[member::3]])
                blocks[f"m{member}"] = pd.DataFrame(net.predict_proba(X_test))
                middles = {label: part.mean() for label, part in enumerate(parts)}
                costs[f"m{member}"] = from_values(middles, classes)
                groups[f"m{member}"] = from_mapping(dict(enumerate(map(list, parts))))
            table = pd.concat(blocks, axis=1)
            held, table, y_held, y_test = train_test_split(
                table, y_test, train_size=300, random_state=fold
            )
            predictions = [table["m0"].to_numpy()]
            for tune in (False, True):
                shared = {"classes": classes, "tune": tune}
                # The means get the exact bins, which suit them better than distances do.
                for combiner in (
                    ArithmeticCombiner(cost=groups, **shared),
                    GeometricCombiner(cost=groups, **shared),
                    WassersteinCombiner(cost=costs, **shared),
                    WassersteinCombiner(cost=costs, max_iter=50, **shared),
                ):
                    predictions.append(combiner.fit(held, y_held).predict_proba(table))
            found.append([ranked_probability_score(each, y_test) for each in predictions])
        row(name, len(classes), *(f"{score:.3f}" for score in np.mean(found, axis=0)))


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    run_parts(__doc__, flusight, speed, ordinal)
