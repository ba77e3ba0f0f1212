"""
From a CSV file to a model
==========================

The default ensemble is fitted on a data frame straight from ``read_csv``, and compared with
gradient boosting on a test set. ``./run demo FILE.csv TARGET`` runs this script on your own file.
The rents in ``flats.csv`` are simulated.
"""

import argparse
import csv
import difflib
import sys
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn import ensemble, metrics
from sklearn.compose import make_column_transformer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

from skens import VotingClassifier, VotingRegressor
from skens.nets import TableEncoder

parser = argparse.ArgumentParser("./run demo", description="Compare skens with gradient boosting.")
parser.add_argument("file", nargs="?", default="flats.csv", help="a CSV file with a header")
parser.add_argument("target", nargs="?", help="the column to predict; by default the last")
parser.add_argument("--task", choices=["classification", "regression"], help="guessed by default")
parser.add_argument("--sep", help="the separator; by default, guessed from the header")
parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16")
parser.add_argument("--skiprows", type=int, default=0, help="number of lines above the header")
options = parser.parse_args()
READ_HINT = "Check --sep, --encoding, and --skiprows if there are lines above the header."

try:
    settings = {name: getattr(options, name) for name in ("sep", "encoding", "skiprows")}
    table = pd.read_csv(options.file, engine="python", **settings)
except OSError as error:
    sys.exit(f"Can't open {options.file}: {error.strerror or error}.")
except (ValueError, LookupError, csv.Error) as error:
    sys.exit(f"Can't read {options.file}: {str(error).rstrip('.')}. {READ_HINT}")
table = table.rename(columns=str.strip).dropna(how="all").dropna(how="all", axis=1)

wanted = (options.target or "".join(table.columns[-1:])).strip()
names = {name.lower(): name for name in table.columns}
target = wanted if wanted in table else names.get(wanted.lower())
if target is None or table.shape[1] < 2:
    close = difflib.get_close_matches(wanted, table.columns, n=1) if target is None else None
    sys.exit(
        f"{options.file} needs the column {wanted!r} and at least one more, but has "
        f"{list(table.columns)}. " + (f"Did you mean {close[0]!r}?" if close else READ_HINT)
    )

# %%
# Parse the target with ``TableEncoder`` too, so that ``3,5`` is a number, and ``Yes`` and ``yes``
# are the same class.
table = table.dropna(subset=target)
reader = TableEncoder().fit(table[[target]])
if reader.kinds_[0] in ("date", "text"):
    sys.exit(f"The column {target!r} holds {reader.kinds_[0]}. Name a column of numbers or labels.")
y, is_number = reader.transform(table[[target]])[:, 0], reader.kinds_[0] == "number"
few_whole_numbers = len(set(y[~np.isnan(y)])) <= 20 and not np.nan_to_num(y % 1).any()
classify = options.task == "classification" if options.task else few_whole_numbers or not is_number
if not (classify or is_number):
    sys.exit(f"--task regression needs numbers, but the column {target!r} holds labels.")
usable = ~np.isnan(y) if is_number else y >= 0
if classify:  # stratified splits need a few samples of each class
    usable &= pd.Series(y).groupby(y).transform("size").to_numpy() >= 5
    y = np.unique(y, return_inverse=True)[1]
X, y = table.drop(columns=target)[usable], y[usable]
if len(y) < 40 or len(set(y)) < 2 or (classify and len(set(y)) > len(y) / 14):
    sys.exit(
        f"The column {target!r} has {len(y)} usable rows with {len(set(y))} distinct values. Give "
        "at least 40 rows; for classes, at least two, with 14 rows each on average."
    )
X_train, X_test, y_train, y_test = train_test_split(
    X, y, stratify=y if classify else None, random_state=0
)
what = f"{len(set(y))} classes" if classify else "a number"
print(
    f"Predicting {target!r} ({what}) from {X.shape[1]} columns: {len(y_train):,} rows to train on,"
)
print(
    f"{len(y_test):,} held out, and {np.sum(~usable):,} left out for a rare or unreadable target."
)

# %%
# The ensemble needs no preprocessing. Gradient boosting gets the same columns, converted to
# numbers. It uses its native support for categories, or target encoding for columns with too many.
start = time.perf_counter()
voting = (VotingClassifier if classify else VotingRegressor)(random_state=0).fit(X_train, y_train)
seconds = {"skens": time.perf_counter() - start}

start = time.perf_counter()
encoder = TableEncoder().set_output(transform="pandas").fit(X_train)
few = [name for name, levels in encoder.categories_.items() if len(levels) <= 255]
many = [name for name in encoder.categories_ if name not in few]
by_target = make_column_transformer(
    (TargetEncoder(target_type="auto" if classify else "continuous"), many),
    remainder="passthrough",
    verbose_feature_names_out=False,
).set_output(transform="pandas")
trees = (
    ensemble.HistGradientBoostingClassifier if classify else ensemble.HistGradientBoostingRegressor
)(early_stopping=True, max_iter=500, learning_rate=0.05, categorical_features=few or None)
np.random.seed(0)
boosting = make_pipeline(encoder, by_target, trees).fit(X_train, y_train)
seconds["HistGradientBoosting"] = time.perf_counter() - start

for kind in ("number", "category", "date", "text"):
    if found := X.columns[voting.encoder_.kinds_ == kind].tolist():
        print(f"  {kind}: {', '.join(found[:8])}" + ", ..." * (len(found) > 8))

error_name, score_name = ("log loss", "accuracy") if classify else ("RMSE", "R²")
print(f"\n{'On the held-out rows':22}{error_name:>12}{score_name:>10}{'fit (s)':>9}")
errors = {}
for name, model in zip(seconds, (voting, boosting), strict=True):
    if classify:
        errors[name] = metrics.log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
    else:
        errors[name] = metrics.root_mean_squared_error(y_test, model.predict(X_test))
    print(f"{name:22}{errors[name]:12.5g}{model.score(X_test, y_test):10.3f}{seconds[name]:9.1f}")

_, axes = plt.subplots(figsize=(6, 1.8), layout="constrained")
axes.bar_label(axes.barh(list(errors), list(errors.values())), fmt="%.4g", padding=3)
axes.set(title=f"{error_name} on the held-out rows (lower is better)")
axes.margins(x=0.15)
axes.invert_yaxis()
plt.show()
