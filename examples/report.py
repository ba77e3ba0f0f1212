"""
A report on an ensemble
=======================

``compare`` scores each member, and each way of combining them, in one call. Three plots then show
how the members trained, how many are needed, and how much they disagree.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skens import NetClassifier, SnapshotEnsembleClassifier, compare
from skens.plot import DisagreementDisplay, EnsembleSizeDisplay, TrainingCurveDisplay

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, random_state=0)
ensemble = SnapshotEnsembleClassifier(NetClassifier(max_epochs=20), n_estimators=5, random_state=0)
ensemble.fit(X_train, y_train)

report = compare(ensemble, X_test, y_test)
print(report[["accuracy", "log_loss", "brier_score", "calibration_error"]].round(3))

# %%
# If an interval includes zero, that model's log loss is not significantly different from the
# arithmetic mean's.
rows = report.drop(index=["majority", "ensemble"])[::-1]
_, ax = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
ax.hlines(rows.index, rows["log_loss_diff_low"], rows["log_loss_diff_high"])
ax.plot(rows["log_loss_diff"], rows.index, "o")
ax.axvline(0, color="grey", linewidth=0.8)
ax.set_xlabel("Log loss minus that of the arithmetic mean, with 95% interval")

# %%
# The members are snapshots of one net, each taken when the learning rate reaches zero.
TrainingCurveDisplay.from_estimator(ensemble)

# %%
# Left: the log loss against the number of members. Right: how often each pair of members predicts
# different labels.
_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
EnsembleSizeDisplay.from_estimator(ensemble, X_test, y_test, metric="log_loss", ax=left)
DisagreementDisplay.from_estimator(ensemble, X_test, ax=right)
plt.show()
