"""Save an estimator to one file, and load it without running code from the file."""

from skens._utils._public import publish as _publish
from skens.io._api import load, save
from skens.io._container import LoadError

__all__ = ["LoadError", "load", "save"]

_publish(__name__)
