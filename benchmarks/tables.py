"""The default ensemble against other models on raw tables: error, and CPU time on one thread.

HistGradientBoosting is run right after each model, and results are relative to that run.
"""

import time
import warnings
from pathlib import Path

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import arguments, describe_machine, header, row
from benchmarks.table_data import HELD_OUT_DATASETS, TEST_FOLDS, error, read_index, split
from benchmarks.table_models import BASELINE, MODELS

OTHERS = [name for name in MODELS if name != BASELINE]
KEY = ["size", "model", "table", "split"]
METRICS = ["error", "seconds", "baseline_error", "baseline_seconds"]
_MAX_ROWS = {"small": 3000, "full": None}
_LARGE = 15_000  # datasets with at least this many rows are also run at full size


def measure(model, task, y_test, seed):
    """A model's error, and the CPU seconds that it takes to fit and predict."""
    start = time.process_time()
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore")
        prediction = MODELS[model](*task, seed)
    return error(prediction, y_test), time.process_time() - start


def run(options, results):
    """Run the measurements that are missing from `results`."""
    index = read_index(options.data)
    names = index.index if options.size == "small" else index.index[index.rows >= _LARGE]
    for model in options.models:  # trigger lazy imports
        measure(model, *split(options.data, index.rows.idxmin(), 0, 200), 0)
    for fold in TEST_FOLDS[: options.splits]:
        for name in names:
            task = split(options.data, name, fold, _MAX_ROWS[options.size])
            for model in options.models:
                key = [options.size, model, name, fold]
                if (results[KEY] == key).all(axis=1).any():
                    continue
                metrics = [*measure(model, *task, fold), *measure(BASELINE, *task, fold)]
                results.loc[len(results)] = [*key, *metrics]
                if options.results:
                    results.to_csv(options.results, index=False, float_format="%.5g")


def by_table(results):
    """Return the mean error over the splits relative to the baseline's, by dataset and model."""
    means = results.groupby(["table", "model"])[METRICS].mean()
    ratios = (means.error / means.baseline_error).unstack()
    return ratios[[name for name in OTHERS if name in ratios]]


def summary(results):
    ratios, totals = by_table(results), results.groupby("model")[METRICS].sum()
    unseen = ratios.index.isin(HELD_OUT_DATASETS)
    return pd.DataFrame(
        {
            "Datasets": ratios.count(),
            "Splits": results.groupby("model").split.nunique(),
            "Median error": ratios.median(),
            "Median, development datasets": ratios[~unseen].median(),
            "Median, other datasets": ratios[unseen].median(),
            "Datasets with error ≤ 1.05": (ratios <= 1.05).sum(),
            "CPU time": totals.seconds / totals.baseline_seconds,
        }
    ).loc[ratios.columns]


def report(results):
    for size, group in results.groupby("size", sort=False):
        mean_seconds = group.baseline_seconds.mean()
        print(f"\n## {size.capitalize()}: {BASELINE} takes {mean_seconds:.2f} s per dataset")
        table, ratios = summary(group), by_table(group)
        header("Model", *table)
        for name, *counts, median, seen, unseen, close, seconds in table.itertuples():
            row(
                name,
                *counts,
                *(f"{x:.3f}" for x in (median, seen, unseen)),
                close,
                f"{seconds:.1f}",
            )
        header("Dataset", *ratios)
        for name, *values in ratios.itertuples():
            cells = ("" if pd.isna(value) else f"{value:.3f}" for value in values)
            row(name + r" \*" * (name in HELD_OUT_DATASETS), *cells)


def plot(results, path):
    """Each model's median error against its CPU time, with the quartiles over the datasets."""
    from matplotlib.figure import Figure

    table, quartiles = summary(results), by_table(results).quantile([0.25, 0.75])
    axes = (figure := Figure(figsize=(6.5, 4), layout="constrained")).subplots()
    axes.axhline(1, color="0.85", zorder=0)
    points = {
        BASELINE: (1, 1),
        **{n: (x["CPU time"], x["Median error"]) for n, x in table.iterrows()},
    }
    for name, point in points.items():
        color = "C0" if name == "skens" else "0.35"
        if name in quartiles:
            axes.vlines(point[0], *quartiles[name], color=color, alpha=0.4)
        axes.plot(*point, "o", color=color)
        axes.annotate(name, point, (6, 4), textcoords="offset points", color=color)
    axes.set(xscale="log", xlabel=f"CPU time relative to {BASELINE}", ylim=(0.9, 1.15))
    axes.set(ylabel="Relative error: median and quartiles", title="Raw tables (lower is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    figure.savefig(path, dpi=110)


def main():
    options = arguments(
        __doc__,
        models={"nargs": "*", "default": OTHERS, "choices": OTHERS, "help": "empty: only report"},
        size={"default": "small", "choices": list(_MAX_ROWS), "help": "small is 3,000 rows"},
        splits={"type": int, "default": 3, "choices": [1, 2, 3]},
        results={"type": Path, "help": "a CSV file to resume from and add results to"},
        plot={"type": Path, "help": "where to save the plot of error against time"},
    )
    torch.set_num_threads(1)
    describe_machine()
    kept = options.results and options.results.exists()
    results = pd.read_csv(options.results) if kept else pd.DataFrame(columns=[*KEY, *METRICS])
    run(options, results)
    results = results.astype(dict.fromkeys(METRICS, float))
    report(results)
    if options.plot:
        plot(results[results["size"] == "small"], options.plot)


if __name__ == "__main__":
    main()
