"""Base classes for strategies and combiners of your own."""

from skens._training._plan import Plan
from skens._training._step import Step
from skens._utils._public import publish as _publish
from skens.combine._base import BaseCombiner
from skens.ensemble._base import BaseEnsemble

__all__ = ["BaseCombiner", "BaseEnsemble", "Plan", "Step"]

_publish(__name__)
