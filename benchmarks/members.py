"""Train the members whose predictions the quality benchmarks combine."""

import csv
import warnings
from pathlib import Path

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skens import NetClassifier, VotingClassifier

ATTRIBUTES = Path(__file__).with_name("letter_attributes.csv")  # model-labelled
N_TRAIN = 14000  # of Letter; the next 2,000 rows are labelled for tuning, and the last 4,000 test


def letter(folder):
    with np.load(folder / "letter" / "letter.npz") as stored:
        X, y = stored["X"].astype(np.float32), stored["y"]
    return StandardScaler().fit(X[:N_TRAIN]).transform(X), y


def _net(seed):
    plain = {"encode": False, "optimizer__betas": (0.9, 0.999)}  # only combiners are compared
    return NetClassifier(max_epochs=30, batch_size=128, lr=0.005, random_state=seed, **plain)


def coarse_and_fine(folder, seed):
    """Four random groupings of the letters, and five members' predictions on the other rows."""
    X, y = letter(folder)
    letters, codes = np.unique(y, return_inverse=True)
    rng = np.random.default_rng(seed)
    groups = [rng.permutation(len(letters)) % 6 for _ in range(4)]
    nets = [_net(seed).fit(X[:N_TRAIN], group[codes[:N_TRAIN]]) for group in groups]
    few = rng.permutation(N_TRAIN)[: N_TRAIN // 20]
    nets.append(_net(seed).fit(X[few], y[few]))
    mappings = [{g: list(letters[group == g]) for g in range(6)} for group in groups]
    return mappings, [net.predict_proba(X[N_TRAIN:]) for net in nets], y[N_TRAIN:]


def attribute_scores(folder, seed):
    """Two networks' scores for the letters' shape attributes."""
    X, y = letter(folder)
    with open(ATTRIBUTES, newline="") as file:
        table = {name: values for name, *values in csv.reader(file)}
    targets = np.array([table[name] for name in y[:N_TRAIN]], dtype=int)
    nets = [
        _net(seed + 100 * index).set_params(module__hidden_sizes=sizes).fit(X[:N_TRAIN], targets)
        for index, sizes in enumerate([(128, 128), (256,)])
    ]
    return [net.predict_proba(X[N_TRAIN:]) for net in nets], y[N_TRAIN:]


def network_ensemble(folder, seed):
    """Predictions of five copies of one network, of shape (n_samples, n_members, n_labels)."""
    X, y = letter(folder)
    ensemble = VotingClassifier(_net(None), 5, random_state=seed).fit(X[:N_TRAIN], y[:N_TRAIN])
    return ensemble.predict_members(X[N_TRAIN:]), y[N_TRAIN:]


def _classifiers(seed):
    return [
        LogisticRegression(C=0.1, max_iter=300),
        RandomForestClassifier(60, random_state=seed),
        KNeighborsClassifier(10),
        GaussianNB(),
        MLPClassifier(max_iter=60, learning_rate_init=0.003, random_state=seed),
    ]


def _out_of_fold(model, X, y, seed, n_folds):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        folds = KFold(n_folds, shuffle=True, random_state=seed)
        return cross_val_predict(model, X, y, cv=folds, method="predict_proba")


def diverse_classifiers(X, y, seed):
    """Out-of-fold predictions of five classifiers, of shape (n_samples, n_members, n_labels)."""
    models = [make_pipeline(StandardScaler(), model) for model in _classifiers(seed)]
    return np.stack([_out_of_fold(model, X, y, seed, 2) for model in models], axis=1)


def multilabel_scores(folder, name, seed):
    """Scores of eight classifiers: out of fold on the training set, and on the test set."""
    with np.load(folder / "multilabel" / f"{name}.npz") as stored:
        X, Y, X_test, Y_test = (stored[k] for k in ("X_train", "Y_train", "X_test", "Y_test"))
        names = list(map(str, stored["label_names"]))
    more = [
        ExtraTreesClassifier(60, random_state=seed),
        HistGradientBoostingClassifier(max_iter=30, max_depth=3, max_bins=32, learning_rate=0.2),
        CalibratedClassifierCV(SVC(), cv=3, ensemble=False),
    ]
    train, test = [], []
    for model in [*_classifiers(seed), *more]:
        model = make_pipeline(StandardScaler(), OneVsRestClassifier(model))
        train.append(_out_of_fold(model, X, Y, seed, 4))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            test.append(model.fit(X, Y).predict_proba(X_test))
    return names, (np.stack(train, axis=1), Y), (np.stack(test, axis=1), Y_test)
