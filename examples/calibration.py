"""
Calibration and conformal sets
==============================

Networks that overfit are overconfident, and so is their ensemble. Given held-out data,
scikit-learn's ``CalibratedClassifierCV`` corrects the probabilities, and `MAPIE
<https://mapie.readthedocs.io>`_ predicts sets of labels that contain the true label with the
probability that you choose.
"""

import matplotlib.pyplot as plt
import numpy as np
from mapie.classification import SplitConformalClassifier
from sklearn.calibration import CalibratedClassifierCV, CalibrationDisplay
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

from skens import NetClassifier, VotingClassifier

X, y = make_classification(10000, n_informative=8, n_classes=5, class_sep=1.5, random_state=0)
train, held_out, test = slice(1000), slice(1000, 2000), slice(2000, None)

# Turn off early stopping, weight decay and the regularised embedding, so that the nets overfit.
net = NetClassifier(max_epochs=120, batch_size=128, encode=False, optimizer__weight_decay=0)
ensemble = VotingClassifier(net, n_estimators=5, random_state=0).fit(X[train], y[train])
calibrated = CalibratedClassifierCV(FrozenEstimator(ensemble), method="isotonic")
calibrated.fit(X[held_out], y[held_out])

conformal = SplitConformalClassifier(ensemble, confidence_level=0.9, prefit=True)
sets = conformal.conformalize(X[held_out], y[held_out]).predict_set(X[test])[1][:, :, 0]
covered = sets[y[test, None] == ensemble.classes_]
print(f"The 90% sets contain the true label for {covered.mean():.1%} of the test samples.")

# %%
# Left: the accuracy of the top prediction against its probability. Right: the prediction sets are
# larger where the ensemble is uncertain.
_, (left, right) = plt.subplots(1, 2, figsize=(8, 3.6), layout="constrained")
for name, model in (("Ensemble", ensemble), ("Calibrated", calibrated)):
    proba = model.predict_proba(X[test])
    print(f"{name}: log loss {log_loss(y[test], proba):.3f}")
    correct = model.classes_[proba.argmax(axis=1)] == y[test]
    CalibrationDisplay.from_predictions(
        correct, proba.max(axis=1), n_bins=10, strategy="quantile", name=name, ax=left
    )
left.set(xlabel="Top probability", ylabel="Accuracy", xlim=(0.3, 1), ylim=(0.3, 1))

total, sizes = ensemble.predict_uncertainty(X[test]).total, sets.sum(axis=1)
for size in np.unique(sizes):
    right.hist(total[sizes == size], np.linspace(0, 1.5, 31), alpha=0.7, label=f"Set size {size}")
right.set(xlabel="Total uncertainty (nats)", ylabel="Samples", yscale="log")
right.legend()
plt.show()
