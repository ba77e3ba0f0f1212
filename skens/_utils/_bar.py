"""Progress bars, for a terminal or a notebook."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace

from sklearn.base import BaseEstimator
from tqdm import tqdm

_LONG_SECONDS = 0.25
_NO_BAR = SimpleNamespace(update=lambda n_rows: None)  # far cheaper than a disabled tqdm


def make_bar(name: str, total: float, **options: object) -> tqdm:
    """Create a tqdm bar: a widget in a notebook that supports one, else a line on stderr."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm import auto
    return auto.tqdm(desc=name, total=total, dynamic_ncols=True, **options)


def rows_bar(estimator: BaseEstimator, n_rows: int) -> AbstractContextManager[tqdm]:
    """Create a bar for a prediction. It appears only with `verbose`, and after a short delay."""
    if not estimator.verbose:
        return nullcontext(_NO_BAR)
    return make_bar(type(estimator).__name__, n_rows, unit=" rows", delay=_LONG_SECONDS)
