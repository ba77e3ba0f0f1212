"""Ensembles: each trains members by one strategy."""

from skens._utils._public import publish as _publish
from skens.ensemble._adversarial import AdversarialTrainingClassifier, AdversarialTrainingRegressor
from skens.ensemble._bagging import BaggingClassifier, BaggingRegressor
from skens.ensemble._fast_geometric import FastGeometricClassifier, FastGeometricRegressor
from skens.ensemble._fusion import FusionClassifier, FusionRegressor
from skens.ensemble._gradient_boosting import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    SoftGradientBoostingClassifier,
    SoftGradientBoostingRegressor,
)
from skens.ensemble._hyper import HyperEnsembleClassifier, HyperEnsembleRegressor
from skens.ensemble._snapshot import SnapshotEnsembleClassifier, SnapshotEnsembleRegressor
from skens.ensemble._stacking import StackingClassifier, StackingRegressor
from skens.ensemble._trees import TableBoostingClassifier, TableBoostingRegressor
from skens.ensemble._voting import VotingClassifier, VotingRegressor

__all__ = [
    "AdversarialTrainingClassifier",
    "AdversarialTrainingRegressor",
    "BaggingClassifier",
    "BaggingRegressor",
    "FastGeometricClassifier",
    "FastGeometricRegressor",
    "FusionClassifier",
    "FusionRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "HyperEnsembleClassifier",
    "HyperEnsembleRegressor",
    "SnapshotEnsembleClassifier",
    "SnapshotEnsembleRegressor",
    "SoftGradientBoostingClassifier",
    "SoftGradientBoostingRegressor",
    "StackingClassifier",
    "StackingRegressor",
    "TableBoostingClassifier",
    "TableBoostingRegressor",
    "VotingClassifier",
    "VotingRegressor",
]

_publish(__name__)
