"""The default ensemble beside other models on raw tables: error, and CPU time on one thread.

Each measurement is followed at once by one of HistGradientBoosting, to which it is related.
"""

import time
import warnings
from pathlib import Path

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import arguments, describe_machine, header, row
from benchmarks.table_data import TEST_FOLDS, UNSEEN, error, read_index, split
from benchmarks.table_models import MODELS, PEER

OTHERS = [name for name in MODELS if name != PEER]
KEY = ["size", "model", "table", "split"]
FIGURES = ["error", "seconds", "peer_error", "peer_seconds"]
_MOST_ROWS = {"small": 3000, "full": None}
_LARGE = 15_000  # rows, from which a table is also run at full size


def measure(model, task, y_test, seed):
    """A model's error, and the CPU seconds that it takes to fit and predict."""
    start = time.process_time()
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore")
        prediction = MODELS[model](*task, seed)
    return error(prediction, y_test), time.process_time() - start


def run(options, results):
    """Measure what `results` lacks."""
    index = read_index(options.data)
    names = index.index if options.size == "small" else index.index[index.rows >= _LARGE]
    for model in options.models:  # once for what it imports
        measure(model, *split(options.data, index.rows.idxmin(), 0, 200), 0)
    for fold in TEST_FOLDS[: options.splits]:
        for name in names:
            task = split(options.data, name, fold, _MOST_ROWS[options.size])
            for model in options.models:
                key = [options.size, model, name, fold]
                if (results[KEY] == key).all(axis=1).any():
                    continue
                figures = [*measure(model, *task, fold), *measure(PEER, *task, fold)]
                results.loc[len(results)] = [*key, *figures]
                if options.results:
                    results.to_csv(options.results, index=False, float_format="%.5g")


def by_table(results):
    """The error over the peer's, by table and model, from their means over the splits."""
    means = results.groupby(["table", "model"])[FIGURES].mean()
    ratios = (means.error / means.peer_error).unstack()
    return ratios[[name for name in OTHERS if name in ratios]]


def summary(results):
    ratios, totals = by_table(results), results.groupby("model")[FIGURES].sum()
    unseen = ratios.index.isin(UNSEEN)
    return pd.DataFrame(
        {
            "Tables": ratios.count(),
            "Splits": results.groupby("model").split.nunique(),
            "Median error": ratios.median(),
            "Development tables": ratios[~unseen].median(),
            "Other tables": ratios[unseen].median(),
            "Within 5% or better": (ratios <= 1.05).sum(),
            "CPU time": totals.seconds / totals.peer_seconds,
        }
    ).loc[ratios.columns]


def report(results):
    for size, own in results.groupby("size", sort=False):
        print(f"\n## {size.capitalize()}: {PEER} takes {own.peer_seconds.mean():.2f} s a table")
        table, ratios = summary(own), by_table(own)
        header("Model", *table)
        for name, *counts, median, seen, unseen, close, seconds in table.itertuples():
            row(
                name,
                *counts,
                *(f"{x:.3f}" for x in (median, seen, unseen)),
                close,
                f"{seconds:.1f}",
            )
        header("Table", *ratios)
        for name, *values in ratios.itertuples():
            cells = ("" if pd.isna(value) else f"{value:.3f}" for value in values)
            row(name + r" \*" * (name in UNSEEN), *cells)


def plot(results, path):
    """Each model's median error against its CPU time, with the quartiles of the tables."""
    from matplotlib.figure import Figure

    table, quartiles = summary(results), by_table(results).quantile([0.25, 0.75])
    axes = (figure := Figure(figsize=(6.5, 4), layout="constrained")).subplots()
    axes.axhline(1, color="0.85", zorder=0)
    points = {PEER: (1, 1), **{n: (x["CPU time"], x["Median error"]) for n, x in table.iterrows()}}
    for name, point in points.items():
        color = "C0" if name == "skens" else "0.35"
        if name in quartiles:
            axes.vlines(point[0], *quartiles[name], color=color, alpha=0.4)
        axes.plot(*point, "o", color=color)
        axes.annotate(name, point, (6, 4), textcoords="offset points", color=color)
    axes.set(xscale="log", xlabel=f"CPU time relative to {PEER}", ylim=(0.9, 1.15))
    axes.set(ylabel="Relative error: median and quartiles", title="Raw tables (lower is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    figure.savefig(path, dpi=110)


def main():
    options = arguments(
        __doc__,
        models={"nargs": "*", "default": OTHERS, "choices": OTHERS, "help": "none only reports"},
        size={"default": "small", "choices": list(_MOST_ROWS), "help": "small is 3,000 rows"},
        splits={"type": int, "default": 3, "choices": [1, 2, 3]},
        results={"type": Path, "help": "a CSV file that keeps the results, and is continued"},
        plot={"type": Path, "help": "where to save the plot of error against time"},
    )
    torch.set_num_threads(1)
    describe_machine()
    kept = options.results and options.results.exists()
    results = pd.read_csv(options.results) if kept else pd.DataFrame(columns=[*KEY, *FIGURES])
    run(options, results)
    results = results.astype(dict.fromkeys(FIGURES, float))
    report(results)
    if options.plot:
        plot(results[results["size"] == "small"], options.plot)


if __name__ == "__main__":
    main()
