"""
Searching over combiners
========================

Six networks were trained by different people, on different labels. Three specialists each know six
of the ten digits. Two know only a coarse property, such as odd or even. One knows all digits, but
has seen 40 samples. A grid search finds the best way to combine them, and the choice matters.

``./run demo`` runs this script, and saves the picture.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline

from skens import ArithmeticCombiner, GeometricCombiner, NetClassifier, WassersteinCombiner
from skens.costs import from_mapping

parser = argparse.ArgumentParser(description="Search over combiners of members with other labels.")
parser.add_argument("--picture", help="where to save the picture")
picture = parser.parse_args().picture

X, y = load_digits(return_X_y=True)
X_train, X_rest, y_train, y_rest = train_test_split(
    X, y, train_size=800, stratify=y, random_state=0
)

specialists = {"0 to 5": range(6), "4 to 9": range(4, 10), "0 to 2, 7 to 9": [0, 1, 2, 7, 8, 9]}
coarse = {
    "parity": {"even": [0, 2, 4, 6, 8], "odd": [1, 3, 5, 7, 9]},
    "loops": {"one": [0, 6, 9], "two": [8], "none": [1, 2, 3, 4, 5, 7]},
}
few = np.concatenate([np.flatnonzero(y_train == digit)[:4] for digit in range(10)])
tasks = {"generalist": (X_train[few], y_train[few])}
for name, digits in specialists.items():
    tasks[name] = X_train[np.isin(y_train, digits)], y_train[np.isin(y_train, digits)]
for name, groups in coarse.items():
    label_of = {digit: label for label, digits in groups.items() for digit in digits}
    tasks[name] = X_train, [label_of[digit] for digit in y_train]

print(f"Training {len(tasks)} networks, each on labels of its own ...")
nets = {name: NetClassifier(random_state=0).fit(*task) for name, task in tasks.items()}
blocks = {
    n: pd.DataFrame(net.predict_proba(X_rest), columns=net.classes_) for n, net in nets.items()
}
table, table_test, y_table, y_test = train_test_split(
    pd.concat(blocks, axis=1), y_rest, train_size=300, stratify=y_rest, random_state=0
)

# %%
# A cost says which digits each coarse label covers. ``missing_labels`` says whether a specialist
# rules out the digits that it lacks, or merely doesn't know them.
cost = {name: from_mapping(groups) for name, groups in coarse.items()}
kinds = [ArithmeticCombiner, GeometricCombiner, WassersteinCombiner]
grid = {
    "combiner": [kind(cost=cost) for kind in kinds],
    "combiner__missing_labels": ["impossible", "unknown"],
    "combiner__tune": [False, True],
}
print(f"Searching over 12 combiners on {len(table)} labelled rows ...")
pipeline = Pipeline([("combiner", ArithmeticCombiner())])
search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3).fit(table, y_table)

results = pd.DataFrame(search.cv_results_)
losses = results.assign(
    combiner=[type(each).__name__.removesuffix("Combiner") for each in results.param_combiner],
    reading=results.param_combiner__missing_labels
    + np.where(results.param_combiner__tune, ", tuned", ""),
    loss=-results.mean_test_score,
).pivot(index="reading", columns="combiner", values="loss")
print(f"\nCross-validated log loss, by the reading of missing labels:\n{losses.round(3)}\n")

best = search.best_estimator_[-1]
print(f"Chosen: {type(best).__name__}, missing_labels={best.missing_labels!r}, tune={best.tune}.")
for name, proba in {
    "The generalist": table_test["generalist"].to_numpy(),
    "The plain mean": kinds[0](cost=cost, missing_labels="impossible").fit_transform(table_test),
    "The chosen combiner": best.predict_proba(table_test),
}.items():
    accuracy = np.mean(proba.argmax(axis=1) == y_test)
    print(f"{name:20} test accuracy {accuracy:.3f}, log loss {log_loss(y_test, proba):.3f}")

# %%
figure, ax = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
losses.plot.barh(ax=ax, width=0.8, color=["#0072B2", "#E69F00", "#009E73"])
for bars in ax.containers:
    ax.bar_label(bars, fmt="%.2f", padding=3, fontsize="small")
ax.set(xlabel="Cross-validated log loss (lower is better)", ylabel="Missing labels are")
ax.set_title("Six networks with different labels, combined in twelve ways")
ax.margins(x=0.1)
ax.invert_yaxis()
if picture:
    figure.savefig(picture, dpi=120)
    print(f"\nThe picture is in {picture}.")
plt.show()
