"""Voting: every member trains on all rows, by itself."""

from __future__ import annotations

from dataclasses import dataclass

from skens.ensemble._docs import with_sections
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor


@with_sections()
@dataclass(eq=False, repr=False)
class VotingClassifier(EnsembleClassifier):
    """Members that each train on all rows, merged by a combiner: a deep ensemble."""

    _takes_any_estimator = _takes_lists = True


@with_sections()
@dataclass(eq=False, repr=False)
class VotingRegressor(EnsembleRegressor):
    """The mean of members that each train on all rows: a deep ensemble."""

    _takes_any_estimator = _takes_lists = True
