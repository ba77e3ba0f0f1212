"""The default ensemble on raw tables: time and memory as the rows grow, and the time of one row."""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.common import describe_machine, header, median_times, row
from skens import NetClassifier, VotingClassifier


def mixed_table(n_rows, n_numbers=38, levels=(3, 3, 5, 5, 8, 12, 20, 30, 200, 5000)):
    """Return X (numbers with NaN, categories, a date as text, an id) and a binary y."""
    rng = np.random.default_rng(0)
    columns = {f"n{i}": rng.standard_normal(n_rows, np.float32) for i in range(n_numbers)}
    score = np.sin(2 * columns["n0"]) + columns["n1"] * columns["n2"]
    columns["n3"][rng.random(n_rows) < 0.1] = np.nan
    for index, count in enumerate(levels):
        codes = rng.integers(count, size=n_rows)
        score += rng.normal(0, 0.3, count)[codes]
        columns[f"c{index}"] = pd.Series([f"level {i}" for i in range(count)]).array.take(codes)
    days = pd.date_range("2020", periods=1500).strftime("%Y-%m-%d")
    columns["date"] = days.array.take(rng.integers(1500, size=n_rows))
    columns["id"] = "x" + pd.Series(np.arange(n_rows)).astype(str)
    return pd.DataFrame(columns), score + rng.logistic(size=n_rows) / 2 > 0


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def growth(sizes):
    torch.set_num_threads(1)
    header("Rows", "CPU seconds", "Seconds per 1,000 rows", "Out-of-fold accuracy")
    for n_rows in sizes:
        X, y = mixed_table(n_rows)
        start = time.process_time()
        score = VotingClassifier(random_state=0).fit(X, y).oof_score_
        seconds = time.process_time() - start
        row(f"{n_rows:,}", f"{seconds:.0f}", f"{1000 * seconds / n_rows:.2f}", f"{score:.3f}")


def memory_of_fit(n_rows):
    """Return the resident MB before a one-epoch fit, and at its peak. Linux only."""
    torch.set_num_threads(1)
    VotingClassifier(n_estimators=2).fit(*mixed_table(200))  # trigger lazy imports
    X, y = mixed_table(n_rows)
    Path("/proc/self/clear_refs").write_text("5")  # reset the peak
    before = megabytes("VmRSS")
    with mock.patch("skens.nets._defaults.epochs", return_value=1):
        VotingClassifier(random_state=0).fit(X, y)
    return before, megabytes("VmHWM")


def memory(n_rows):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        sizes = fresh.submit(memory_of_fit, n_rows).result()
    header("Rows", "MB before the fit, with the table", "MB at the peak")
    row(f"{n_rows:,}", *(f"{size:,.0f}" for size in sizes))


def one_row():
    torch.set_num_threads(1)
    X, y = mixed_table(3000, n_numbers=6, levels=(2, 5, 6, 7, 9, 15, 16, 42))
    X = X.drop(columns=["id", "date"])
    texts = [name for name in X if name.startswith("c")]
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), texts),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    pipeline = make_pipeline(columns, VotingClassifier(NetClassifier(encode=False))).fit(X, y)
    raw, frame, record = VotingClassifier().fit(X, y), X[:1], X.iloc[0].to_dict()
    actions = {
        "A `ColumnTransformer` before nets with `encode=False`": lambda: pipeline.predict(frame),
        "The raw row, as a data frame": lambda: raw.predict(frame),
        "The raw row, as a dict": lambda: raw.predict(record),
    }
    seconds = median_times(actions, 200)
    header(f"One row of {X.shape[1]} columns", "Milliseconds", "Relative")
    for name, elapsed in seconds.items():
        row(name, f"{1000 * elapsed:.1f}", f"{elapsed / next(iter(seconds.values())):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[10**4, 10**5, 10**6])
    sizes = parser.parse_args().rows
    describe_machine()
    one_row()
    memory(max(sizes))
    growth(sizes)
