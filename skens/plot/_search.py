"""Plot a hyper-ensemble's scores against time and against each parameter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from skens._compare._leaderboard import is_search, settings_table
from skens._compare._source import take_apart
from skens._utils._checks import is_number
from skens.plot._common import COLORS, GREY, check_choices, format_label, matplotlib

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_PARAMS, _COLUMNS = 8, 3
_LOG_RATIO = 20  # of the largest value to the smallest, from which an axis is logarithmic


@dataclass(kw_only=True, eq=False, repr=False)
class SearchDisplay:
    """Show the validation score of each setting against time, and against each parameter.

    Create one with :meth:`from_estimator`. The area of a chosen setting's dot grows with its
    weight. Settings without a score are left out.

    Parameters
    ----------
    settings : DataFrame
        A row for each setting, with the columns of the leaderboard from :func:`~skens.compare`.
    ensemble_score : float
        The validation score of the ensemble.
    score_name : str
        The name of the scorer.

    Attributes
    ----------
    ax_ : ndarray of matplotlib Axes
        The axes of the time, and then those of each parameter.
    figure_ : matplotlib Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import HyperEnsembleClassifier
    >>> from skens.plot import SearchDisplay
    >>> search = HyperEnsembleClassifier(param_distributions={"lr": [0.001, 0.01]}, cv=2)
    >>> display = SearchDisplay.from_estimator(search.fit(*load_wine(return_X_y=True)))
    >>> [ax.get_xlabel() for ax in display.ax_]
    ['Seconds since the start', 'lr']
    """

    settings: pd.DataFrame
    ensemble_score: float
    score_name: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        *,
        params: str | Sequence[str] | None = None,
        ax: Axes | Sequence[Axes] | None = None,
    ) -> SearchDisplay:
        """Plot the results of a search.

        Parameters
        ----------
        estimator : fitted estimator
            A hyper-ensemble, or a pipeline that contains one.
        params : str or list of str, optional
            The parameters to plot. By default, up to eight of those that take several values. An
            empty list plots the time alone.
        ax : matplotlib Axes or array of those, optional
            One for the time, and one for each parameter. By default a new figure is created.

        Returns
        -------
        SearchDisplay
        """
        matplotlib()
        if not is_search(search := take_apart(estimator).ensemble):
            raise TypeError(
                f"estimator is a {type(estimator).__name__}, which has run no search of skens. "
                "Give a fitted HyperEnsembleClassifier or HyperEnsembleRegressor."
            )
        score, name = search.validation_score_, search._scoring_name
        display = cls(settings=settings_table(search), ensemble_score=score, score_name=name)
        return display.plot(ax, params=params)

    def plot(
        self, ax: Axes | Sequence[Axes] | None = None, *, params: str | Sequence[str] | None = None
    ) -> SearchDisplay:
        """Draw on `ax`, or in a new figure."""
        table = self.settings[np.isfinite(self.settings["validation_score"])]
        known = [name.removeprefix("param_") for name in table if name.startswith("param_")]
        if params is None:
            varying = [
                name for name in known if table[f"param_{name}"].dropna().map(repr).nunique() > 1
            ]
            params = varying[:_MAX_PARAMS]
        names = check_choices("params", params, known, "the searched ones") if params else []
        self.ax_ = _axes(ax, 1 + len(names))
        self.figure_, first = self.ax_[0].figure, self.ax_[0]
        timed = table.sort_values(["elapsed_time", "validation_score"])
        best = timed["validation_score"].cummax()
        first.step(timed["elapsed_time"], best, where="post", color=GREY, label="Best so far")
        self._scatter(first, table, table["elapsed_time"])
        first.set(xlabel="Seconds since the start", xlim=(0, None))
        first.legend(fontsize="small", frameon=False)
        for each, name in zip(self.ax_[1:], names, strict=True):
            given = table[table[f"param_{name}"].notna()]
            self._scatter(each, given, _positions(each, given[f"param_{name}"]))
            each.set_xlabel(format_label(name))
        for each in self.ax_[::_COLUMNS] if ax is None else self.ax_:
            each.set_ylabel(f"Validation {format_label(self.score_name)}")
        return self

    def _scatter(self, ax: Axes, table: pd.DataFrame, x: pd.Series) -> None:
        chosen, pruned = table["weight"] > 0, table["status"] == "pruned"
        kinds = {
            "Chosen": (chosen, COLORS[0], "o"),
            "Not chosen": (~chosen & ~pruned, GREY, "."),
            "Pruned": (~chosen & pruned, COLORS[5], "x"),
        }
        for label, (rows, color, marker) in kinds.items():
            if rows.any():
                y, sizes = table["validation_score"][rows], 25 + 200 * table["weight"][rows]
                ax.scatter(x[rows], y, sizes, color, marker=marker, alpha=0.8, label=label)
        ax.axhline(self.ensemble_score, color=COLORS[2], linestyle="--", label="Ensemble")
        ax.spines[["top", "right"]].set_visible(False)


def _axes(ax: Axes | Sequence[Axes] | None, count: int) -> np.ndarray:
    if ax is None:
        shape = math.ceil(count / _COLUMNS), min(count, _COLUMNS)
        size = 3.4 * shape[1] + 1, 2.8 * shape[0] + 0.4
        options = {"figsize": size, "layout": "constrained", "sharey": True, "squeeze": False}
        axes = matplotlib("pyplot").subplots(*shape, **options)[1].ravel()
        for unused in axes[count:]:
            unused.remove()
        return axes[:count]
    axes = np.ravel(np.asarray(ax, dtype=object))
    if not all(isinstance(each, matplotlib("axes").Axes) for each in axes):
        raise TypeError(f"ax={ax!r:.60} is not valid. Give matplotlib Axes, or None.")
    if len(axes) != count:
        raise ValueError(
            f"ax has {len(axes)} axes, but the time and the parameters need {count}. Give that "
            "many, or choose others with params."
        )
    return axes


def _positions(ax: Axes, values: pd.Series) -> pd.Series:
    """Numbers as they are, and other values as categories. Sets the scale or the ticks."""
    if all(map(is_number, values)):
        if len(values) and values.max() > _LOG_RATIO * values.min() > 0:
            ax.set_xscale("log")
        return values.astype(float)
    codes, labels = pd.factorize(values.map(lambda value: str(getattr(value, "__name__", value))))
    ax.set_xticks(range(len(labels)), list(map(format_label, labels)), rotation=20, ha="right")
    ax.set_xlim(-0.5, len(labels) - 0.5)
    return pd.Series(codes, values.index)
