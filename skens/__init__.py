"""Fast neural network ensembles and Wasserstein combiners for scikit-learn."""

import importlib
from typing import TYPE_CHECKING, Any

from skens import base, costs, nets, transport
from skens._export import to_torch
from skens._utils._version import __version__ as __version__
from skens.combine import (
    ArithmeticCombiner,
    GeometricCombiner,
    MajorityCombiner,
    RegressionCombiner,
    WassersteinCombiner,
)
from skens.ensemble import (
    AdversarialTrainingClassifier,
    AdversarialTrainingRegressor,
    BaggingClassifier,
    BaggingRegressor,
    FastGeometricClassifier,
    FastGeometricRegressor,
    FusionClassifier,
    FusionRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HyperEnsembleClassifier,
    HyperEnsembleRegressor,
    SnapshotEnsembleClassifier,
    SnapshotEnsembleRegressor,
    SoftGradientBoostingClassifier,
    SoftGradientBoostingRegressor,
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
)
from skens.ensemble._wrapped import predict_interval, predict_quantiles, predict_set
from skens.nets import NetClassifier, NetRegressor, TrainValidDataset

if TYPE_CHECKING:
    from skens import io as io  # not in __all__, where it would hide Python's own
    from skens import plot
    from skens._compare import compare
    from skens.io import load, save

__all__ = [
    "AdversarialTrainingClassifier",
    "AdversarialTrainingRegressor",
    "ArithmeticCombiner",
    "BaggingClassifier",
    "BaggingRegressor",
    "FastGeometricClassifier",
    "FastGeometricRegressor",
    "FusionClassifier",
    "FusionRegressor",
    "GeometricCombiner",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "HyperEnsembleClassifier",
    "HyperEnsembleRegressor",
    "MajorityCombiner",
    "NetClassifier",
    "NetRegressor",
    "RegressionCombiner",
    "SnapshotEnsembleClassifier",
    "SnapshotEnsembleRegressor",
    "SoftGradientBoostingClassifier",
    "SoftGradientBoostingRegressor",
    "StackingClassifier",
    "StackingRegressor",
    "TrainValidDataset",
    "VotingClassifier",
    "VotingRegressor",
    "WassersteinCombiner",
    "base",
    "compare",
    "costs",
    "load",
    "nets",
    "plot",
    "predict_interval",
    "predict_quantiles",
    "predict_set",
    "save",
    "to_torch",
    "transport",
]

# What `import skens` does not need is imported on first use.
_LAZY = {"compare": "skens._compare", "load": "skens.io", "save": "skens.io"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in ("io", "plot"):
        return importlib.import_module(f"skens.{name}")
    raise AttributeError(f"module 'skens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "io"]
