"""Plot a regressor's prediction intervals, and how often they cover."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator

from skens._data._data import Data, read_data
from skens._utils._checks import is_number
from skens._utils._docs import documented
from skens._utils._quantiles import check_levels
from skens._utils._typing import ArrayLike, InputLike
from skens.ensemble._wrapped import predict_quantiles
from skens.plot._common import COLORS, GREY, PARTS, format_label, get_axes, matplotlib
from skens.transport._arrays import to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COVERAGE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def _intervals(
    estimator: BaseEstimator, X: InputLike, confidence_levels: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted levels, the medians, and the bounds as (rows, targets, levels, 2)."""
    matplotlib()
    levels = np.unique(check_levels(confidence_levels, "confidence_levels"))
    ends = np.column_stack([1 - levels, 1 + levels]).ravel() / 2
    quantiles = to_numpy(predict_quantiles(estimator, X, np.r_[0.5, ends]))
    quantiles = quantiles.reshape(len(quantiles), -1, 1 + len(ends))
    return levels, quantiles[..., 0], quantiles[..., 1:].reshape(len(quantiles), -1, len(levels), 2)


def _read_targets(medians: np.ndarray, y: ArrayLike, sample_weight: ArrayLike | None) -> Data:
    rows = np.zeros((len(medians), 1))
    data = read_data(rows, y, sample_weight, classify=False, whom="from_estimator")
    if data.y.shape != medians.shape:
        raise ValueError(
            f"y has {data.n_outputs} targets, but the estimator predicts {medians.shape[1]}. Give "
            "y in the form that it was fitted on."
        )
    return data


@documented(PARTS)
@dataclass(kw_only=True, eq=False, repr=False)
class FanChartDisplay:
    """Show the predicted median inside bands for several intervals, with the observed values.

    Create one with :meth:`from_estimator`.

    Parameters
    ----------
    x : ndarray of shape (n_samples,)
        The sorted positions on the horizontal axis.
    median : ndarray of shape (n_samples,)
    bounds : ndarray of shape (n_samples, n_levels, 2)
    confidence_levels : ndarray of shape (n_levels,)
    y : ndarray of shape (n_samples,), optional
    xlabel : str, default=""

    Attributes
    ----------
    {axes}

    Examples
    --------
    >>> import numpy as np
    >>> from skens import RegressionCombiner
    >>> from skens.plot import FanChartDisplay
    >>> table = np.array([[[1, 2, 3], [3, 4, 7]], [[2, 4, 6], [2, 6, 10]]])
    >>> combiner = RegressionCombiner(levels=[0.1, 0.5, 0.9]).fit(table)
    >>> FanChartDisplay.from_estimator(combiner, table, x=[1, 2]).median
    array([3., 5.])
    """

    x: np.ndarray
    median: np.ndarray
    bounds: np.ndarray
    confidence_levels: np.ndarray
    y: np.ndarray | None = None
    xlabel: str = ""

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: InputLike,
        y: ArrayLike | None = None,
        *,
        x: ArrayLike | None = None,
        confidence_levels: ArrayLike = (0.5, 0.8, 0.95),
        target: int | None = None,
        ax: Axes | None = None,
        color: Any = COLORS[0],
    ) -> FanChartDisplay:
        """Plot the intervals for some samples.

        Parameters
        ----------
        estimator : fitted regressor
            Anything that :func:`~skens.predict_quantiles` takes.
        X : array-like
            The samples. For a combiner, the members' forecasts.
        y : array-like, optional
            The observed values, which are drawn as dots.
        x : array-like of shape (n_samples,), optional
            Each sample's position on the horizontal axis, such as its date. By default the samples
            are ordered by their predicted median.
        confidence_levels : array-like, default=(0.5, 0.8, 0.95)
            The level of each band.
        target : int, optional
            Which of several targets to plot.
        ax : matplotlib Axes, optional
            The axes to draw on. By default a new figure is created.
        color : matplotlib color, optional
            That of the line and the bands.

        Returns
        -------
        FanChartDisplay
        """
        levels, medians, bounds = _intervals(estimator, X, confidence_levels)
        count, n_targets = medians.shape
        target = 0 if target is None and n_targets == 1 else target
        if not (is_number(target, integer=True) and target in range(n_targets)):
            raise ValueError(
                f"{target=} is not valid. Set it to a number from 0 to {n_targets - 1}."
            )
        if x is not None and np.shape(x) != (count,):
            raise ValueError(
                f"x has shape {np.shape(x)}, but X has {count} rows. Give one per row."
            )
        order = np.argsort(medians[:, target] if x is None else np.asarray(x), kind="stable")
        name = "Samples, by predicted median" if x is None else getattr(x, "name", None) or ""
        return cls(
            x=np.arange(count) if x is None else np.asarray(x)[order],
            median=medians[order, target],
            bounds=bounds[order, target],
            confidence_levels=levels,
            y=None if y is None else _read_targets(medians, y, None).y[order, target],
            xlabel=str(name),
        ).plot(ax, color=color)

    def plot(self, ax: Axes | None = None, *, color: Any = COLORS[0]) -> FanChartDisplay:
        """Draw on `ax`, or in a new figure."""
        self.ax_ = ax = get_axes(ax, (7.0, 4.0))
        self.figure_, x = ax.figure, self.x
        if isinstance(x[0], str):  # such as dates that were read as text
            x = np.array(list(map(format_label, x)))
        ax.plot(x, self.median, color=color, linewidth=1.3, label="Median", zorder=3)
        for place, level in enumerate(self.confidence_levels):
            alpha = 0.4 - 0.27 * place / max(1, len(self.confidence_levels) - 1)
            style = {"color": color, "alpha": alpha, "linewidth": 0}
            ax.fill_between(
                x, *self.bounds[:, place].T, **style, label=f"{100 * level:g}% interval"
            )
        if self.y is not None:
            ax.plot(x, self.y, ".", color="black", markersize=3, label="Observed", zorder=4)
        if isinstance(x[0], str):
            ax.xaxis.set_major_locator(matplotlib("ticker").MaxNLocator(6, integer=True))
        ax.set_xlabel(self.xlabel and format_label(self.xlabel))
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize="small")
        return self


@documented(PARTS)
@dataclass(kw_only=True, eq=False, repr=False)
class CoverageDisplay:
    """Show how often the intervals cover, against their level. Below the diagonal they are narrow.

    Create one with :meth:`from_estimator`.

    Parameters
    ----------
    confidence_levels : ndarray of shape (n_levels,)
    coverage : ndarray of shape (n_levels,)
        The share of the observed values inside each interval.

    Attributes
    ----------
    {axes}
    line_ : matplotlib Line2D
        The curve.

    Examples
    --------
    >>> import numpy as np
    >>> from skens import RegressionCombiner
    >>> from skens.plot import CoverageDisplay
    >>> table, y = np.tile([1, 2, 3], (4, 1)), [0, 1.5, 2, 2.5]
    >>> combiner = RegressionCombiner(levels=[0.1, 0.5, 0.9]).fit(table)
    >>> CoverageDisplay.from_estimator(combiner, table, y, confidence_levels=[0.2, 0.8]).coverage
    array([0.25, 0.75])
    """

    confidence_levels: np.ndarray
    coverage: np.ndarray

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: InputLike,
        y: ArrayLike,
        *,
        confidence_levels: ArrayLike = _COVERAGE_LEVELS,
        sample_weight: ArrayLike | None = None,
        ax: Axes | None = None,
        **line_kw: Any,
    ) -> CoverageDisplay:
        """Measure the coverage on held-out samples. That of several targets is averaged.

        Parameters
        ----------
        estimator : fitted regressor
            Anything that :func:`~skens.predict_quantiles` takes.
        X, y : array-like
            Held-out samples and their targets. For a combiner, `X` holds the members' forecasts.
        confidence_levels : array-like, default=(0.1, 0.2, ..., 0.9, 0.95)
            The levels of the intervals.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight in the coverage.
        ax : matplotlib Axes, optional
            The axes to draw on. By default a new figure is created.
        **line_kw
            Passed to ``Axes.plot``, such as `label`.

        Returns
        -------
        CoverageDisplay
        """
        levels, medians, bounds = _intervals(estimator, X, confidence_levels)
        data = _read_targets(medians, y, sample_weight)
        inside = (bounds[..., 0] <= data.y[..., None]) & (data.y[..., None] <= bounds[..., 1])
        coverage = np.average(inside.mean(axis=1), axis=0, weights=data.weights)
        return cls(confidence_levels=levels, coverage=coverage).plot(ax, **line_kw)

    def plot(self, ax: Axes | None = None, **line_kw: Any) -> CoverageDisplay:
        """Draw on `ax`, or in a new figure. `line_kw` is passed to ``Axes.plot``."""
        self.ax_ = ax = get_axes(ax, (4.6, 4.4))
        self.figure_ = ax.figure
        if not (earlier := sum(line.get_gid() == "coverage" for line in ax.lines)):
            ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
        style: dict[str, Any] = {"color": COLORS[earlier % len(COLORS)], "marker": "o"}
        line_kw = matplotlib("cbook").normalize_kwargs(line_kw, matplotlib("lines").Line2D)
        style |= {"markersize": 4, "gid": "coverage", **line_kw}
        (self.line_,) = ax.plot(self.confidence_levels, self.coverage, **style)
        ax.set(xlabel="Confidence level", ylabel="Coverage", xlim=(0, 1), ylim=(0, 1), aspect=1)
        ax.spines[["top", "right"]].set_visible(False)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False, fontsize="small")
        return self
