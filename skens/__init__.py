"""Fast neural network ensembles and Wasserstein combiners for scikit-learn."""

from skens import costs, nets, transport
from skens.combine import (
    ArithmeticCombiner,
    GeometricCombiner,
    MajorityCombiner,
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
    SnapshotEnsembleClassifier,
    SnapshotEnsembleRegressor,
    SoftGradientBoostingClassifier,
    SoftGradientBoostingRegressor,
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
)
from skens.nets import NetClassifier, NetRegressor

__version__ = "0.1.0.dev0"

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
    "MajorityCombiner",
    "NetClassifier",
    "NetRegressor",
    "SnapshotEnsembleClassifier",
    "SnapshotEnsembleRegressor",
    "SoftGradientBoostingClassifier",
    "SoftGradientBoostingRegressor",
    "StackingClassifier",
    "StackingRegressor",
    "VotingClassifier",
    "VotingRegressor",
    "WassersteinCombiner",
    "costs",
    "nets",
    "transport",
]
