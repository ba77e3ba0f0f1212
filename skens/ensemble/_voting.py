"""Voting: every member trains on all rows, by itself."""

from __future__ import annotations

from dataclasses import dataclass

from skens._docs import documented
from skens.ensemble._combining import CombiningClassifier
from skens.ensemble._docs import PARTS as _PARTS
from skens.ensemble._standalone import Standalone
from skens.ensemble._tasks import Regressor


class _Voting(Standalone):
    _takes_any_estimator = True
    _takes_lists = True


@documented(_PARTS)
@dataclass(eq=False, repr=False)
class VotingClassifier(_Voting, CombiningClassifier):
    """Members that each train on all rows, merged by a combiner: a deep ensemble.

    Parameters
    ----------
    {estimators}
    {combiner}
    {folds}
    {class_weight}
    {common}

    Attributes
    ----------
    {attributes}
    {classes}
    {combiner_}

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import VotingClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> ensemble = VotingClassifier(n_estimators=3, random_state=0)
    >>> ensemble.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """


@documented(_PARTS)
@dataclass(eq=False, repr=False)
class VotingRegressor(_Voting, Regressor):
    """The mean of members that each train on all rows: a deep ensemble.

    Parameters
    ----------
    {estimators}
    {folds}
    {common}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skens import VotingRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> ensemble = VotingRegressor(n_estimators=3, random_state=0)
    >>> ensemble.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.3
    True
    """
