"""Plots of fitted ensembles, as scikit-learn displays. They need the extra ``plot``."""

from skens._utils._public import publish as _publish
from skens.plot._barycenter import BarycenterDisplay
from skens.plot._disagreement import DisagreementDisplay
from skens.plot._intervals import CoverageDisplay, FanChartDisplay
from skens.plot._search import SearchDisplay
from skens.plot._size import EnsembleSizeDisplay
from skens.plot._training import TrainingCurveDisplay

__all__ = [
    "BarycenterDisplay",
    "CoverageDisplay",
    "DisagreementDisplay",
    "EnsembleSizeDisplay",
    "FanChartDisplay",
    "SearchDisplay",
    "TrainingCurveDisplay",
]

_publish(__name__)
