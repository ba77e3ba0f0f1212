"""Combiners: from a table of members' probabilities to one prediction per row."""

from skens._utils._public import publish as _publish
from skens.combine._means import ArithmeticCombiner, GeometricCombiner, MajorityCombiner
from skens.combine._wasserstein import WassersteinCombiner

__all__ = ["ArithmeticCombiner", "GeometricCombiner", "MajorityCombiner", "WassersteinCombiner"]

_publish(__name__)
