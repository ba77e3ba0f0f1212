"""Combiners: from a table of members' predictions to one prediction per row."""

from skens._utils._public import publish as _publish
from skens.combine._means import ArithmeticCombiner, GeometricCombiner, MajorityCombiner
from skens.combine._regression import RegressionCombiner
from skens.combine._wasserstein import WassersteinCombiner

__all__ = [
    "ArithmeticCombiner",
    "GeometricCombiner",
    "MajorityCombiner",
    "RegressionCombiner",
    "WassersteinCombiner",
]

_publish(__name__)
