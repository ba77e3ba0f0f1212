"""How far each two members disagree."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd

from skens._compare._members import from_estimator
from skens._compare._source import take_apart
from skens._utils._docs import documented
from skens.plot._common import PARTS, axes, matplotlib, short

_MEASURES = {
    "multiclass": "Share of rows with different top labels",
    "multilabel": "Share of decisions that differ",
    "regression": "Root mean squared difference",
}
_MOST_WRITTEN = 10  # members, up to which the cells hold their numbers
_MOST_NAMED = 32
_TIE = 1e-3  # a coarse label is shared among its targets, up to what its cost lets through


@documented(PARTS)
class DisagreementDisplay:
    """How far each two members disagree. An ensemble gains nothing from members that don't.

    Make one with :meth:`from_estimator`.

    Parameters
    ----------
    disagreement : DataFrame of shape (n_members, n_members)
        By member name. NaN for two members that never answer on the same row.
    measure : str
        What the numbers are.

    Attributes
    ----------
    {axes}
    im_ : matplotlib AxesImage
        The heat map.

    Examples
    --------
    >>> from skens import ArithmeticCombiner
    >>> from skens.plot import DisagreementDisplay
    >>> table = [[0.9, 0.1, 0.6, 0.4], [0.8, 0.2, 0.3, 0.7]]
    >>> combiner = ArithmeticCombiner().fit(table)
    >>> DisagreementDisplay.from_estimator(combiner, table).disagreement
             member0  member1
    member0      0.0      0.5
    member1      0.5      0.0
    """

    def __init__(self, *, disagreement: pd.DataFrame, measure: str) -> None:
        self.disagreement = disagreement
        self.measure = measure

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, *, ax: Any = None, colorbar: bool = True, **im_kw: Any
    ) -> DisagreementDisplay:
        """Predict with each member, and compare each two on the rows where both answer.

        Classifiers disagree on a row if no target is at the top for both, so a member that says
        "animal" agrees with one that says "cat". Multi-label scores are cut at one half, and
        compared label by label. For regressors it is the root mean squared difference. A boosted
        member stands for the sum up to it.

        Parameters
        ----------
        estimator : fitted estimator
            An ensemble or a combiner, or a pipeline or search that holds one.
        X : array-like
            Rows, which need no labels. For a combiner, the table.
        ax : matplotlib Axes, optional
            Where to draw. By default in a new figure.
        colorbar : bool, default=True
            Whether to add a colour bar.
        **im_kw
            For ``Axes.imshow``, such as `cmap` or `vmax`.

        Returns
        -------
        DisagreementDisplay
        """
        matplotlib()
        panel = from_estimator(take_apart(estimator), X)
        members = panel.members.swapaxes(0, 1)
        present = ~np.isnan(members).all(axis=2)
        if panel.task == "multiclass":
            members = members >= members.max(axis=2, keepdims=True) * (1 - _TIE)
        elif panel.task == "multilabel":
            members = members > 0.5
        found = np.zeros((len(members), len(members)))
        for a, b in itertools.combinations(range(len(members)), 2):
            both = present[a] & present[b]
            one, other = members[a, both], members[b, both]
            if not both.any():
                found[a, b] = np.nan
            elif panel.task == "multiclass":
                found[a, b] = np.mean(~(one & other).any(axis=1))
            elif panel.task == "multilabel":
                found[a, b] = np.mean(one != other)
            else:
                found[a, b] = np.sqrt(np.mean((one - other) ** 2))
        frame = pd.DataFrame(found + found.T, panel.names, panel.names)
        display = cls(disagreement=frame, measure=_MEASURES[panel.task])
        return display.plot(ax, colorbar=colorbar, **im_kw)

    def plot(self, ax: Any = None, *, colorbar: bool = True, **im_kw: Any) -> DisagreementDisplay:
        """Draw on `ax`, or in a new figure. `im_kw` is for ``Axes.imshow``."""
        values, count = self.disagreement.to_numpy(), len(self.disagreement)
        names = [short(name) for name in self.disagreement.index]
        side = np.clip(2.2 + 0.3 * count, 3.6, 5.4) + 0.07 * max(map(len, names))
        self.ax_ = ax = axes(ax, (side + 1.1, side), layout="compressed")
        self.figure_ = ax.figure
        limits = {} if "norm" in im_kw else {"vmin": 0, "vmax": np.nanmax(values) or 1}
        blank = np.ma.masked_array(values, np.eye(count, dtype=bool) | np.isnan(values))
        self.im_ = ax.imshow(blank, **{"cmap": "cividis", **limits, **im_kw})
        if count <= _MOST_WRITTEN:
            for a, b in np.argwhere(~blank.mask):
                shade = np.dot(self.im_.to_rgba(values[a, b])[:3], [0.3, 0.59, 0.11])
                text = f"{values[a, b]:.3f}" if np.nanmax(values) <= 1 else f"{values[a, b]:.3g}"
                style = {"color": "black" if shade > 0.5 else "white", "ha": "center"}
                ax.text(b, a, text, va="center", size="x-small" if count > 6 else None, **style)
        shown = range(0, count, -(-count // _MOST_NAMED))
        labels, size = [names[at] for at in shown], "x-small" if count > 16 else None
        ax.set_xticks(shown, labels, size=size, rotation=90 if count > 16 else 40, ha="right")
        for label in ax.get_xticklabels():
            label.set(rotation_mode="anchor", va="center")
        ax.set_yticks(shown, labels, size=size)
        ax.tick_params(length=0, pad=6)
        ax.spines[:].set_visible(False)
        if colorbar:
            ax.figure.colorbar(self.im_, ax=ax, label=self.measure).outline.set_visible(False)
        return self
