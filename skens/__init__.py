"""Fast neural network ensembles and Wasserstein combiners for scikit-learn."""

from skens.combine import (
    ArithmeticCombiner,
    GeometricCombiner,
    MajorityCombiner,
    WassersteinCombiner,
)

__version__ = "0.1.0.dev0"

__all__ = ["ArithmeticCombiner", "GeometricCombiner", "MajorityCombiner", "WassersteinCombiner"]
