"""Bagging: every member trains on its own draw of the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skens._data._inputs import Inputs
from skens._training._plan import Plan
from skens._utils._checks import check_option, is_number
from skens._utils._warnings import warn
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._context import FitContext
from skens.ensemble._docs import with_sections
from skens.ensemble._members import Members
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor

_PARAMETERS = """
bootstrap : bool, default=True
    Whether rows are drawn with replacement.
max_samples : float or int, default=1.0
    The fraction, or the number, of rows that a member draws, after its net's validation split.
resample : {"fit", "batch"}, default="fit"
    "fit" keeps one draw for the whole training. "batch" draws with replacement inside each batch
    instead, so that in time a member sees all its rows.
oob_score : bool, default=False
    Whether to score each row by the members that used it neither for training nor for early
    stopping.
"""
_ATTRIBUTES = """
estimators_samples_ : list of ndarray
    The rows that each member drew.
oob_score_ : float
    With `oob_score`: the accuracy or R² over the rows that some member did not draw.
"""
_OOB_PROBABILITIES = """
oob_decision_function_ : ndarray of shape (n_samples, n_classes)
    With `oob_score`: those rows' probabilities, and NaN for the others.
"""
_OOB_VALUES = """
oob_prediction_ : ndarray of the shape of y
    With `oob_score`: those rows' predictions, and NaN for the others.
"""


@dataclass
class _BaggingPlan(Plan):
    size: float
    replace: bool
    _resample_batches: bool

    @property
    def _min_rows(self) -> int:
        return int(self.size) if is_number(self.size, integer=True) and not self.replace else 1

    def rows(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = self.size if is_number(self.size, integer=True) else round(self.size * len(rows))
        if size > len(rows) and not self.replace:
            raise ValueError(
                f"max_samples={self.size}, but a member has only {len(rows)} rows to draw from "
                "without replacement. Lower it, or give a share such as 0.8."
            )
        return rng.choice(rows, max(1, int(size)), replace=self.replace)


@dataclass(eq=False, repr=False, kw_only=True)
class _Bagging(BaseEnsemble):
    bootstrap: bool = True
    max_samples: float = 1.0
    resample: str = "fit"
    oob_score: bool = False

    _takes_any_estimator = True

    def make_plan(self) -> Plan:
        check_option("bootstrap", self.bootstrap, [True, False])
        check_option("resample", self.resample, ["fit", "batch"])
        check_option("oob_score", self.oob_score, [True, False])
        size = self.max_samples
        if not (is_number(size) and size > 0 and (size <= 1 or is_number(size, integer=True))):
            raise ValueError(
                f"max_samples={size!r} is not valid. Set it to a share in (0, 1], or to a positive "
                "integer."
            )
        if self.resample == "batch" and not self.bootstrap:
            raise ValueError(
                "resample='batch' draws with replacement, but bootstrap=False. Change one of them."
            )
        replaces = self.bootstrap and self.resample == "fit"
        if self.oob_score and not replaces and isinstance(size, float) and size == 1:
            raise ValueError(
                "oob_score=True needs rows that a member never sees, but each sees all. Set "
                "bootstrap=True and resample='fit', or max_samples below 1.0."
            )
        return _BaggingPlan(size, replaces, self.resample == "batch")

    def _after_training(self, fit: FitContext) -> None:
        aggregation = self._aggregation()
        self.estimators_samples_ = list(aggregation.members.samples)
        if not self.oob_score:
            return
        if self._y_digest is None:
            for name in [
                name for name in vars(self) if name.startswith("oob_") and name[-1] == "_"
            ]:
                delattr(self, name)
            warn(
                "oob_score=True gives no oob_score_, since the members were trained on other rows "
                "before, or on these in another order. Call fit without warm_start for one."
            )
            return
        table = _out_of_bag_table(aggregation.members, fit.data.inputs)
        scored = ~np.isnan(table).all(axis=1)
        if not scored.any():
            raise ValueError("Every member drew every row, so oob_score has none. Give more rows.")
        if scored.mean() < 0.95:
            warn(
                f"{np.sum(~scored)} of {len(scored)} rows were drawn by every member, so "
                "oob_score_ leaves them out. Raise n_estimators."
            )
        values = np.full((len(table), self._n_outputs), np.nan)
        values[scored] = aggregation.combine(table[scored])
        self._store_scores("oob", values, fit.data)


def _out_of_bag_table(members: Members, inputs: Inputs) -> np.ndarray:
    """The members' predictions, with NaN where one drew the row or used it for early stopping."""
    unused = []
    for estimator, drawn in zip(members.estimators, members.samples, strict=True):
        used = np.concatenate([drawn, getattr(estimator, "held_out_rows_", [])])
        unused.append((estimator, np.setdiff1d(np.arange(len(inputs)), used)))
    by_member = ([unused[position] for position in member] for member in members.positions)
    return np.hstack([members.mean_on_rows(inputs, pairs) for pairs in by_member])


@with_sections(_PARAMETERS, _ATTRIBUTES, _OOB_PROBABILITIES)
@dataclass(eq=False, repr=False)
class BaggingClassifier(_Bagging, EnsembleClassifier):
    """Members that each train on a random draw of the rows, merged by a combiner."""


@with_sections(_PARAMETERS, _ATTRIBUTES, _OOB_VALUES)
@dataclass(eq=False, repr=False)
class BaggingRegressor(_Bagging, EnsembleRegressor):
    """The mean of members that each train on a random draw of the rows."""
