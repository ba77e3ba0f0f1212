"""How often the 95% intervals of `skens.compare` contain the true difference.

Each file of stored predictions serves as a population, which is sampled with replacement.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from skens import GeometricCombiner, compare

METRICS = ["accuracy", "log_loss", "brier_score", "calibration_error"]


def covered(table, y, size, draws, *, tune):
    """For each model and metric, the fraction of draws whose interval covers the truth."""
    options = {"combiners": {"it": GeometricCombiner(tune=tune)}, "classes": np.unique(y)}
    picks = np.random.default_rng(0).integers(len(y), size=(draws, size))
    reports = [compare(table[rows], y[rows], **options) for rows in picks]
    names = ["it"] if tune else reports[0].index.drop("arithmetic")
    # A tuned combiner's scores, and the calibration error, depend on the sample size.
    truth = sum(report.drop(columns="kind") for report in reports) / draws
    if not tune:
        truth.update(compare(table, y, **options)[[f"{name}_diff" for name in METRICS[:3]]])

    def covers(report, name):
        return truth[name].between(report[f"{name}_low"], report[f"{name}_high"])[names]

    return pd.DataFrame({m: sum(covers(r, f"{m}_diff") for r in reports) / draws for m in METRICS})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data / "predictions"
    files = [np.load(folder / f"{name}.npz") for name in ("cifar10", "mnist")]
    tables = [(file["probs"].swapaxes(0, 1), file["labels"]) for file in files]
    warnings.simplefilter("ignore", UserWarning)  # a member may make no error on so few rows
    for size, draws, tune in [(100, 200, 0), (300, 200, 0), (2000, 200, 0), (300, 40, 1)]:
        found = pd.concat([covered(*data, size, draws, tune=bool(tune)) for data in tables])
        cells = [f"{found[name].mean():.0%} ({found[name].min():.0%})" for name in METRICS]
        print(f"| {size:,}{', tuned' * tune} | {' | '.join(cells)} |", flush=True)
