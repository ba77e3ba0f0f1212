"""
Multi-label classification
==========================

Four different models score each of six labels independently. A 2-D ``y`` tells the combiner that
the task is multi-label. Tuning needs predictions on data that the members were not trained on, so
the ensemble gives its combiner out-of-fold predictions.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.calibration import CalibrationDisplay
from sklearn.datasets import make_multilabel_classification
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from skens import ArithmeticCombiner, VotingClassifier, WassersteinCombiner
from skens.costs import from_cooccurrence

X, Y = make_multilabel_classification(1500, n_features=30, n_classes=6, random_state=0)
X_train, X_test, Y_train, Y_test = train_test_split(X, Y, test_size=0.5, random_state=0)
members = [
    ("linear", OneVsRestClassifier(LogisticRegression(C=0.1))),
    ("bayes", OneVsRestClassifier(GaussianNB())),
    ("neighbours", KNeighborsClassifier(5)),
    ("trees", ExtraTreesClassifier(30, random_state=0)),
]
cost = from_cooccurrence(Y_train)
combiners = {
    "Mean": ArithmeticCombiner(),
    "Barycenter": WassersteinCombiner(cost=cost),
    "Barycenter, tuned": WassersteinCombiner(cost=cost, tune=True),
    "Tuned, threshold 0.4": WassersteinCombiner(cost=cost, tune=True, threshold=0.4),
}
scores = {}
for name, combiner in combiners.items():
    ensemble = VotingClassifier(members, combiner=combiner, random_state=0).fit(X_train, Y_train)
    scores[name] = ensemble.predict_proba(X_test)
    precision = average_precision_score(Y_test, scores[name])
    f1 = f1_score(Y_test, ensemble.predict(X_test), average="macro")
    print(f"{name:24} mean average precision {precision:.3f}, F1 {f1:.3f}")

# %%
# Untuned scores are underconfident: low scores are too high, and high scores too low. Tuning
# calibrates them. For every combiner, the F1 score gains more from a lower threshold.
_, (left, right) = plt.subplots(1, 2, figsize=(8, 3.8), layout="constrained")
thresholds = np.linspace(0.1, 0.8, 15)
for name in list(scores)[:3]:
    CalibrationDisplay.from_predictions(
        Y_test.ravel(), scores[name].ravel(), n_bins=8, name=name, ax=left
    )
    f1 = [f1_score(Y_test, scores[name] > each, average="macro") for each in thresholds]
    right.plot(thresholds, f1)
left.set(xlabel="Score", ylabel="Fraction of positives", title="Calibration")
left.legend(loc="upper left")
right.set(xlabel="Threshold", ylabel="Macro-averaged F1", title="Choosing a threshold")
plt.show()
