"""Plot the pairwise disagreement of the members."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from skens._compare._members import from_estimator
from skens._compare._source import take_apart
from skens._utils._docs import documented
from skens._utils._typing import InputLike
from skens.plot._common import PARTS, format_label, get_axes, matplotlib

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEASURES = {
    "multiclass": "Share of rows with different top labels",
    "multilabel": "Share of decisions that differ",
    "regression": "Root mean squared difference",
}
_MAX_ANNOTATED = 10  # up to this many members, each cell shows its value
_MAX_TICKS = 32
_TIE_TOLERANCE = 1e-3  # a coarse label's targets get nearly, but not exactly, equal mass


@documented(PARTS)
@dataclass(kw_only=True, eq=False, repr=False)
class DisagreementDisplay:
    """Show the pairwise disagreement of the members. Members that always agree add nothing.

    Create one with :meth:`from_estimator`.

    Parameters
    ----------
    disagreement : DataFrame of shape (n_members, n_members)
        Indexed by member name. NaN for two members that never predict the same row.
    measure : str
        The name of the measure, which labels the colour bar.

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

    disagreement: pd.DataFrame
    measure: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: InputLike,
        *,
        ax: Axes | None = None,
        colorbar: bool = True,
        **im_kw: Any,
    ) -> DisagreementDisplay:
        """Compare each pair of members on the rows where neither abstains.

        Two classifiers disagree on a row if they share no top target, so a member that says
        "animal" agrees with one that says "cat". Multi-label scores are thresholded at 0.5 and
        compared label by label. Regressors are compared by their root mean squared difference. A
        boosting member stands for the sum of the stages up to it.

        Parameters
        ----------
        estimator : fitted estimator
            An ensemble or a combiner, or a pipeline or search that contains one.
        X : array-like
            The samples, which need no labels. For a combiner, the members' predictions.
        ax : matplotlib Axes, optional
            The axes to draw on. By default a new figure is created.
        colorbar : bool, default=True
            Whether to add a colour bar.
        **im_kw
            Passed to ``Axes.imshow``, such as `cmap` or `vmax`.

        Returns
        -------
        DisagreementDisplay
        """
        matplotlib()
        predictions = from_estimator(take_apart(estimator), X)
        members = predictions.members.swapaxes(0, 1)
        present = ~np.isnan(members).all(axis=2)
        if predictions.task == "multiclass":
            members = members >= members.max(axis=2, keepdims=True) * (1 - _TIE_TOLERANCE)
        elif predictions.task == "multilabel":
            members = members > 0.5
        matrix = np.zeros((len(members), len(members)))
        for a, b in itertools.combinations(range(len(members)), 2):
            both = present[a] & present[b]
            one, other = members[a, both], members[b, both]
            if not both.any():
                matrix[a, b] = np.nan
            elif predictions.task == "multiclass":
                matrix[a, b] = np.mean(~(one & other).any(axis=1))
            elif predictions.task == "multilabel":
                matrix[a, b] = np.mean(one != other)
            else:
                matrix[a, b] = np.sqrt(np.mean((one - other) ** 2))
        frame = pd.DataFrame(matrix + matrix.T, predictions.names, predictions.names)
        display = cls(disagreement=frame, measure=_MEASURES[predictions.task])
        return display.plot(ax, colorbar=colorbar, **im_kw)

    def plot(
        self, ax: Axes | None = None, *, colorbar: bool = True, **im_kw: Any
    ) -> DisagreementDisplay:
        """Draw on `ax`, or in a new figure. `im_kw` is passed to ``Axes.imshow``."""
        values, count = self.disagreement.to_numpy(), len(self.disagreement)
        names = [format_label(name) for name in self.disagreement.index]
        side = np.clip(2.2 + 0.3 * count, 3.6, 5.4) + 0.07 * max(map(len, names))
        self.ax_ = ax = get_axes(ax, (side + 1.1, side), layout="compressed")
        self.figure_ = ax.figure
        limits = {} if "norm" in im_kw else {"vmin": 0, "vmax": np.nanmax(values) or 1}
        blank = np.ma.masked_array(values, np.eye(count, dtype=bool) | np.isnan(values))
        self.im_ = ax.imshow(blank, **{"cmap": "cividis", **limits, **im_kw})
        if count <= _MAX_ANNOTATED:
            for a, b in np.argwhere(~blank.mask):
                shade = np.dot(self.im_.to_rgba(values[a, b])[:3], [0.3, 0.59, 0.11])
                text = f"{values[a, b]:.3f}" if np.nanmax(values) <= 1 else f"{values[a, b]:.3g}"
                color, size = "black" if shade > 0.5 else "white", "x-small" if count > 6 else None
                ax.text(b, a, text, color=color, size=size, ha="center", va="center")
        shown = range(0, count, -(-count // _MAX_TICKS))
        labels, size = [names[i] for i in shown], "x-small" if count > 16 else None
        ax.set_xticks(shown, labels, size=size, rotation=90 if count > 16 else 40, ha="right")
        for label in ax.get_xticklabels():
            label.set(rotation_mode="anchor", va="center")
        ax.set_yticks(shown, labels, size=size)
        ax.tick_params(length=0, pad=6)
        ax.spines[:].set_visible(False)
        if colorbar:
            ax.figure.colorbar(self.im_, ax=ax, label=self.measure).outline.set_visible(False)
        return self
