"""HyperEnsemble against other models on raw tables: error, and CPU time on one thread."""

import time
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import arguments, describe_machine, header, row
from benchmarks.search_models import BASELINE, MODELS, NETS_ALONE, OURS, TIMED_MODELS
from benchmarks.table_data import HELD_OUT_DATASETS, TEST_FOLDS, error, read_index, split

NAMES = [*MODELS, *TIMED_MODELS]
KEY = ["model", "table", "split"]


def measure(model, task, y_test, seed):
    """A model's error, and the CPU seconds that it takes to fit and predict."""
    start = time.process_time()
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore")
        prediction = model(*task, seed)
    return error(prediction, y_test), time.process_time() - start


def read(path):
    return pd.read_csv(path).set_index(KEY).sort_index()


def run(options):
    """Add the measurements that the file lacks. Several processes may each add other models."""
    index = read_index(options.data)
    for name in options.models:  # trigger lazy imports
        model = MODELS.get(name) or partial(TIMED_MODELS[name], seconds=10)
        measure(model, *split(options.data, index.rows.idxmin(), 0, 100), 0)
    for fold in TEST_FOLDS[: options.splits]:
        for table in options.tables or index.index:
            task = split(options.data, table, fold)
            for name in options.models:
                results = read(options.results)
                if (name, table, fold) in results.index:
                    continue
                model = MODELS.get(name) or partial(
                    TIMED_MODELS[name], seconds=results.seconds[OURS, table, fold]
                )
                loss, seconds = measure(model, *task, fold)
                with options.results.open("a") as file:
                    file.write(f'"{name}",{table},{fold},{loss:.5g},{seconds:.3g}\n')


def against(results, model, other):
    """Each dataset's ratio of mean errors, and the ratio of total times, on the common splits."""
    both = results.loc[model].join(results.loc[other].add_suffix("_other"), how="inner")
    means = both.groupby("table").mean()
    return means.error / means.error_other, both.seconds.sum() / both.seconds_other.sum()


def report(results):
    names = [name for name in NAMES if name in results.index]
    print(f"\nMean CPU seconds: {results.seconds.groupby('model').mean().round(1).to_dict()}")
    for ours in (name for name in (OURS, NETS_ALONE) if name in names):
        header(f"{ours} against", "Datasets", "Splits", "Median error", "Held out", "Won", "Time")
        for other in (name for name in names if name != ours):
            ratios, seconds = against(results, ours, other)
            common = results.loc[ours].index.intersection(results.loc[other].index)
            held_out = ratios[ratios.index.isin(HELD_OUT_DATASETS)]
            medians = f"{ratios.median():.3f}", f"{held_out.median():.3f}"
            n_splits = common.get_level_values("split").nunique()
            row(other, len(ratios), n_splits, *medians, (ratios < 1).sum(), f"{seconds:.2f}")
    table = pd.DataFrame({n: against(results, OURS, n)[0] for n in names if n != OURS})
    header("Dataset", *table)
    for name, *values in table.itertuples():
        cells = ("" if pd.isna(value) else f"{value:.3f}" for value in values)
        row(name + r" \*" * (name in HELD_OUT_DATASETS), *cells)


def plot(results, path):
    """Each model's median error against its CPU time, with the quartiles over the datasets."""
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4.2), layout="constrained")).subplots()
    axes.axhline(1, color="0.85", zorder=0)
    for number, name in enumerate(name for name in NAMES if name in results.index):
        ratios, seconds = against(results, name, BASELINE)
        quartiles = ratios.quantile([0.25, 0.75])
        marker = "o" if name in (OURS, NETS_ALONE, "Voting") else "s"
        label = name + f" ({len(ratios)} datasets)" * (len(ratios) < len(results.index.levels[1]))
        axes.vlines(seconds, *quartiles, color=f"C{number}", alpha=0.4)
        axes.plot(seconds, ratios.median(), marker, color=f"C{number}", label=label)
    axes.set(xscale="log", xlabel=f"CPU time relative to {BASELINE}")
    axes.set(ylabel="Relative error: median and quartiles", title="Raw tables (lower is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main():
    options = arguments(
        __doc__,
        models={"nargs": "*", "default": NAMES, "choices": NAMES, "help": "empty: only report"},
        tables={"nargs": "*", "help": "by default all"},
        splits={"type": int, "default": 3, "choices": [1, 2, 3]},
        results={"type": Path, "required": True, "help": "a CSV file to resume from and add to"},
        plot={"type": Path, "help": "where to save the plot of error against time"},
    )
    torch.set_num_threads(1)
    describe_machine()
    if not options.results.exists():
        options.results.write_text(",".join([*KEY, "error", "seconds"]) + "\n")
    run(options)
    results = read(options.results)
    if OURS in results.index:
        report(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
