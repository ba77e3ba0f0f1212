"""Estimators of many kinds. The stored fixtures need `Tied` and `DATA` to stay as they are."""

import warnings

import numpy as np
import pandas as pd
import torch
from scipy import sparse, stats
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from skorch import NeuralNetClassifier, callbacks
from skorch.dataset import ValidSplit
from torch import nn

import skens
from skens import NetClassifier, NetRegressor, VotingClassifier, WassersteinCombiner
from skens.nets import SoftTree
from skens.transport import DenseKernel, SparseKernel
from tests.helpers import ENSEMBLES

LABELS = ["ant", "bee", "élan"]
_rows = np.arange(36)
X = np.sin(_rows[:, None] * [1.0, 2.1, 3.3] + [0, 1, 2]) + (_rows % 3)[:, None]
TEXT = np.array(LABELS)[_rows % 3]
VALUES = X[:, 0] - 2 * X[:, 1]
FRAME = pd.DataFrame(X, columns=list("abc")).assign(kind=pd.Categorical(["x", "y"] * 18))
_blocks = np.exp(np.stack([X, X[::-1] / 3], axis=1) + np.eye(3)[_rows % 3][:, None] / 4)
TABLE = (_blocks / _blocks.sum(-1, keepdims=True)).reshape(36, 6)
NAMED = pd.DataFrame(TABLE, columns=[f"{m}__{label}" for m in "pq" for label in LABELS])
DATA = {
    "classes": (X, TEXT),
    "numbers": (X.astype("float32"), _rows % 3),
    "values": (X, VALUES),
    "labels": (X, (X > 1).astype(int)),
    "frame": (FRAME, pd.Series(TEXT, dtype="category")),
    "table": (TABLE, _rows % 3),
    "named table": (NAMED, TEXT),
}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(3, 3) for _ in range(3))
        self.second.weight = self.first.weight
        self.third.weight = nn.Parameter(self.first.weight.detach().t())  # the same memory

    def forward(self, x):
        return self.third(self.second(self.first(x).tanh()).tanh())


def net(cls=NetClassifier, **options):
    sizes = {} if "module" in options else {"module__hidden_sizes": (3,)}
    return cls(**{"max_epochs": 2, "batch_size": 18, "random_state": 0, **sizes, **options})


def voting(member=None, **options):
    return VotingClassifier(net() if member is None else member, 2, random_state=0, **options)


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Linear(4, 3))


def _strategy(cls):
    classify = is_classifier(cls())
    member = net(NetClassifier if classify else NetRegressor)
    folds = {"cv": 2} if "Stacking" in cls.__name__ else {}
    return cls(member, 2, random_state=0, **folds), "classes" if classify else "values"


def _skorch_net():
    return NeuralNetClassifier(
        layers(nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.1)),
        criterion=nn.CrossEntropyLoss,
        optimizer__momentum=0.9,
        max_epochs=2,
        batch_size=9,
        verbose=0,
        train_split=ValidSplit(4, stratified=True),
        callbacks=[
            callbacks.LRScheduler(torch.optim.lr_scheduler.MultiStepLR, milestones=[1, 3]),
            callbacks.EarlyStopping(patience=20),
            callbacks.EpochScoring("f1_macro", lower_is_better=False),
            callbacks.GradientNormClipping(1.0),
            callbacks.Freezer("0.bias"),
        ],
    )


def without_sklearn():
    """Unfitted estimators of skens, torch and skorch, each with the name of its data."""
    cost = pd.DataFrame(1 - np.eye(3), index=LABELS, columns=LABELS).iloc[::-1]
    places = pd.DataFrame([[0.0, 1.0], [1.0, 1.0], [1.0, -2.0]], index=LABELS)
    near = sparse.csr_array(np.eye(3) + 0.2 * np.eye(3, k=1))
    normal = net(NetRegressor, distribution="normal")
    stacking = {"final_estimator": skens.GeometricCombiner(), "cv": 2, "random_state": 0}
    return {
        **{cls.__name__: _strategy(cls) for cls in ENSEMBLES if "Stacking" not in cls.__name__},
        "stacking": (skens.StackingClassifier(net(), 2, **stacking), "classes"),
        "net": (net(class_weight={"ant": 2.0}), "classes"),
        "soft tree": (net(NetRegressor, module=SoftTree, module__depth=2), "values"),
        "variances": (skens.VotingRegressor(normal, 2, random_state=0), "values"),
        "multi-label": (voting(), "labels"),
        "tied weights": (voting(net(module=Tied), vectorize=False), "classes"),
        "bfloat16": (net(module=layers().bfloat16()), "classes"),
        "skorch members": (voting(_skorch_net(), reinitialize=True), "classes"),
        "folds": (voting(combiner=WassersteinCombiner(cost=cost), cv=2, refit=False), "classes"),
        "arithmetic": (skens.ArithmeticCombiner(weights=[1, 3]), "table"),
        "geometric": (skens.GeometricCombiner(tune=True), "table"),
        "forecasts": (skens.RegressionCombiner(tune=True), "values"),
        "majority": (skens.MajorityCombiner(), "named table"),
        "frame cost": (WassersteinCombiner(cost={"p": cost, "q": 2 * cost}), "named table"),
        "built cost": (
            WassersteinCombiner(cost=skens.costs.from_embeddings(places)),
            "named table",
        ),
        "learned cost": (WassersteinCombiner(learn_cost=True), "table"),
        "sparse kernel": (WassersteinCombiner(kernel=near), "table"),
        "prepared kernels": (
            WassersteinCombiner(
                kernel=[SparseKernel(near, floor=0.1), DenseKernel.from_cost(1 - np.eye(3), 0.5)]
            ),
            "table",
        ),
    }


def with_sklearn():
    """Those that hold scikit-learn's own estimators, whose state changes with its versions."""
    columns = ColumnTransformer(
        [
            ("numbers", StandardScaler(), make_column_selector(dtype_include="number")),
            ("kinds", OneHotEncoder(sparse_output=False), ["kind"]),
            ("logs", FunctionTransformer(np.expm1, feature_names_out="one-to-one"), ["a"]),
        ]
    )
    members = [
        ("net", net()),
        ("forest", RandomForestClassifier(2, max_depth=2, random_state=0)),
        ("trees", HistGradientBoostingClassifier(max_iter=1, min_samples_leaf=8, max_bins=4)),
        ("neighbors", KNeighborsClassifier()),
        ("frozen", FrozenEstimator(GaussianNB().fit(X, TEXT))),
    ]
    grid = {"wassersteincombiner": [skens.ArithmeticCombiner(), WassersteinCombiner()]}
    draws = {"reg": stats.loguniform(0.1, 1)}
    rates, search = {"lr": [0.01, 0.1]}, {"cv": 2, "random_state": 0}
    pipe = make_pipeline(columns, voting(), WassersteinCombiner())
    return {
        **{cls.__name__: _strategy(cls) for cls in ENSEMBLES if "Stacking" in cls.__name__},
        "class search": (skens.HyperEnsembleClassifier(net(), rates, **search), "classes"),
        "value search": (
            skens.HyperEnsembleRegressor(net(NetRegressor), rates, **search),
            "values",
        ),
        "mixed members": (VotingClassifier(members, random_state=0), "classes"),
        "grid search": (
            GridSearchCV(
                pipe.set_output(transform="pandas"),
                grid,
                scoring="neg_log_loss",
                cv=StratifiedKFold(2),
            ),
            "frame",
        ),
        "random search": (
            RandomizedSearchCV(WassersteinCombiner(), draws, n_iter=2, cv=2, random_state=0),
            "table",
        ),
    }


def fitted(kinds):
    return {name: (estimator.fit(*DATA[data]), data) for name, (estimator, data) in kinds.items()}


def outputs(estimator, data):
    """Return the estimator's predictions for four rows, as lists by method name."""
    methods = [m for m in ("predict", "predict_proba", "transform") if hasattr(estimator, m)]
    rows = DATA[data][0][:4]
    results = {method: getattr(estimator, method)(rows) for method in methods}
    if data == "values" and hasattr(estimator, "predict_uncertainty"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that the spread leaves out the noise
            results["variance"] = estimator.predict_uncertainty(rows).total
    return {method: np.asarray(result).tolist() for method, result in results.items()}
