"""Plot each member's learning curve above its learning rate schedule."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from skorch.history import History

from skens._compare._source import take_apart
from skens._training._foreign import unfrozen
from skens._utils._checks import is_number
from skens._utils._docs import documented
from skens.ensemble._one_net import OneNet
from skens.plot._common import (
    COLORS,
    GREY,
    PARTS,
    check_choices,
    format_label,
    get_axes,
    matplotlib,
    style_axes,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STYLES = ("-", "--", ":", "-.")
_MARK: dict[str, Any] = {"marker": "o", "ms": 6, "mec": "white", "linestyle": "", "zorder": 3}
_Colors = dict[Hashable, Sequence[Any]]  # by member name, a colour's name or RGBA values


@documented(PARTS)
@dataclass(kw_only=True, eq=False, repr=False)
class TrainingCurveDisplay:
    """Show each member's loss by epoch, above its learning rate by step.

    Create one with :meth:`from_estimator`. Members that are snapshots of one net share a curve,
    with a marker where each was taken.

    Parameters
    ----------
    curves : dict of DataFrame
        By member name: a column for each curve, indexed by epoch. With ``refit=False`` each fold's
        net has a key of the form ``(name, fold)``.
    rates : dict of Series
        With the same keys: each step's learning rate, indexed by the fractional epoch of its start.
    kept_at : dict of float, optional
        With the same keys: the fractional epoch at which each snapshot was taken.

    Attributes
    ----------
    {axes}
    rate_ax_ : matplotlib Axes or None
        The learning rate axes, which take their space from `ax`. None if no rates were recorded.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import SnapshotEnsembleClassifier
    >>> from skens.plot import TrainingCurveDisplay
    >>> ensemble = SnapshotEnsembleClassifier(n_estimators=3).fit(*load_wine(return_X_y=True))
    >>> list(TrainingCurveDisplay.from_estimator(ensemble).curves)
    ['member0', 'member1', 'member2']
    """

    curves: dict[Hashable, pd.DataFrame]
    rates: dict[Hashable, pd.Series]
    kept_at: dict[Hashable, float] | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        *,
        keys: str | Sequence[str] | None = None,
        ax: Axes | None = None,
        **line_kw: Any,
    ) -> TrainingCurveDisplay:
        """Plot the members' training histories.

        Parameters
        ----------
        estimator : fitted estimator
            An ensemble, or a pipeline or search that contains one. Members that are not skorch
            nets are left out.
        keys : str or list of str, optional
            The columns of the histories to draw, such as "valid_acc". By default "train_loss",
            and "valid_loss" where there is one.
        ax : matplotlib Axes, optional
            The axes to draw on. By default a new figure is created.
        **line_kw
            Passed to ``Axes.plot`` for the curves.

        Returns
        -------
        TrainingCurveDisplay
        """
        matplotlib()
        ensemble = take_apart(estimator).ensemble
        histories = {} if ensemble is None else _histories(ensemble)
        if not histories:
            raise ValueError(
                "No member of estimator has a training history. Give an ensemble of skorch nets."
            )
        keys = _checked_keys(keys, histories)
        curves, rates = {}, {}
        for name, history in histories.items():
            epochs = pd.RangeIndex(1, len(history) + 1, name="epoch")
            values = [[record.get(key, np.nan) for key in keys] for record in history]
            curves[name] = pd.DataFrame(values, epochs, keys, dtype=float)
            if len(steps := _step_rates(history)):
                rates[name] = steps
        kept_at = _kept_at(curves, rates) if isinstance(ensemble, OneNet) else None
        return cls(curves=curves, rates=rates, kept_at=kept_at).plot(ax, **line_kw)

    def plot(self, ax: Axes | None = None, **line_kw: Any) -> TrainingCurveDisplay:
        """Draw on `ax`, or in a new figure. `line_kw` is passed to ``Axes.plot``."""
        self.ax_ = ax = get_axes(ax, (6.4, 4.8))
        self.figure_, self.rate_ax_ = ax.figure, _add_axes_below(ax) if self.rates else None
        members = list(dict.fromkeys(map(_member_name, self.curves)))
        many = len(members) > len(COLORS)
        shades = matplotlib().colormaps["viridis"](np.linspace(0, 0.9, len(members)))
        colors = dict(zip(members, map(tuple, shades) if many else COLORS, strict=False))
        # The last snapshot has the whole history.
        drawn = [n for n in self.curves if not self.kept_at or _member_name(n) == members[-1]]
        line_kw = matplotlib("cbook").normalize_kwargs(line_kw, matplotlib("lines").Line2D)
        for name in drawn:
            color = GREY if self.kept_at else colors[_member_name(name)]
            for i, (_, curve) in enumerate(self.curves[name].items()):
                style: dict[str, Any] = {"color": color, "linestyle": _STYLES[i % len(_STYLES)]}
                style.update(linewidth=0.9 if many else 1.5, marker="o" * (len(curve) == 1))
                ax.plot(curve.dropna(), **{**style, **line_kw})
        if self.rate_ax_ is not None:
            self._draw_rates(self.rate_ax_, [name for name in drawn if name in self.rates], colors)
        for name, epoch in (self.kept_at or {}).items():
            curve, color = self.curves[name].iloc[:, 0], colors[_member_name(name)]
            ax.plot(epoch, np.interp(epoch, curve.index, curve), color=color, **_MARK)
            if self.rate_ax_ is not None:
                rates = self.rates[name]
                rate = rates[rates.index < epoch - 1e-9].iloc[-1]
                self.rate_ax_.plot(epoch, rate, color=color, clip_on=False, **_MARK)
        self._add_labels(colors, many)
        return self

    def _draw_rates(self, ax: Axes, names: list[Hashable], colors: _Colors) -> None:
        longest = max((self.rates[name] for name in names), key=len)
        shared = all(self.rates[n].equals(longest.iloc[: len(self.rates[n])]) for n in names)
        for name in [max(names, key=lambda name: len(self.rates[name]))] if shared else names:
            rates = self.rates[name]
            color = GREY if shared or self.kept_at else colors[_member_name(name)]
            epochs = [*rates.index, len(self.curves[name])]
            ax.step(epochs, [*rates, rates.iloc[-1]], where="post", color=color, linewidth=1.2)
        ax.set(ylabel="Learning rate", ylim=(0, 1.1 * ax.dataLim.y1 or 1))
        style_axes(ax)

    def _add_labels(self, colors: _Colors, many: bool) -> None:
        ax, line = self.ax_, matplotlib("lines").Line2D
        values = pd.concat(self.curves.values())
        keys = list(values.columns)
        losses = all(str(key).endswith("loss") for key in keys)
        titles = [{"train_loss": "Training", "valid_loss": "Validation"}.get(k, k) for k in keys]
        if len(keys) == 1:
            ax.set_ylabel(f"{titles[0]} loss" if titles != keys else keys[0])
        else:
            ax.set_ylabel("Loss" if losses else "Value")
        if losses and 0 < 30 * values.min().min() < values.max().max():
            ax.set_yscale("log")
        (ax if self.rate_ax_ is None else self.rate_ax_).set_xlabel("Epoch")
        style_axes(ax)
        mark = _MARK if self.kept_at else {}
        handles = [
            line([], [], color=c, label=format_label(name), **mark) for name, c in colors.items()
        ]
        if many:
            handles = []
            _add_color_bar(ax, colors)
        for i, title in enumerate(titles if len(keys) > 1 else ()):
            handles.append(line([], [], color=GREY, ls=_STYLES[i % len(_STYLES)], label=title))
        if handles:
            ax.legend(handles=handles, frameon=False, fontsize="small", loc="best")


def _member_name(name: Hashable) -> Hashable:
    return name[0] if isinstance(name, tuple) else name


def _histories(ensemble: BaseEstimator) -> dict[Hashable, History]:
    nets = {}
    for name, member in ensemble.named_estimators_.items():
        folds = isinstance(member, list)
        nets.update({(name, i): net for i, net in enumerate(member)} if folds else {name: member})
    nets = {n: unfrozen(net) for n, net in nets.items()}
    return {name: net.history for name, net in nets.items() if getattr(net, "history", None)}


def _checked_keys(
    keys: str | Sequence[str] | None, histories: dict[Hashable, History]
) -> list[str]:
    records = [record for history in histories.values() for record in history]
    known = sorted({key for record in records for key in record if is_number(record[key])})
    if keys is None:
        return ["train_loss", *["valid_loss"] * ("valid_loss" in known)]
    return check_choices("keys", keys, known, "the histories' columns")


def _step_rates(history: History) -> pd.Series:
    epochs = [record.get("step_rates", ()) for record in history]
    starts = [i + step / len(epoch) for i, epoch in enumerate(epochs) for step in range(len(epoch))]
    rates = [rate for epoch in epochs for rate in epoch]
    return pd.Series(rates, pd.Index(starts, dtype=float, name="epoch"), dtype=float)


def _kept_at(
    curves: dict[Hashable, pd.DataFrame], rates: dict[Hashable, pd.Series]
) -> dict[Hashable, float] | None:
    """Locate each snapshot at a minimum of the learning rate. None if the histories differ."""
    kept: dict[Hashable, float] = {}
    folds = {name: name[1:] if isinstance(name, tuple) else () for name in curves}
    for fold in set(folds.values()):
        names = [name for name in curves if not fold or folds[name] == fold]
        last, ends = curves[names[-1]], np.array([len(curves[name]) for name in names], float)
        if not all(n in rates and curves[n].equals(last.iloc[: len(curves[n])]) for n in names):
            return None
        steps = rates[names[-1]]
        slopes = np.diff([-np.inf, *steps, np.inf])
        troughs = np.array([*steps.index[1:], len(last)])[(slopes[:-1] < 0) & (slopes[1:] > 0)]
        troughs = troughs[-len(names) :]
        exact = np.array_equal(np.ceil(troughs), ends)
        kept.update(zip(names, (troughs if exact else ends).tolist(), strict=True))
    return {name: kept[name] for name in curves}


def _add_axes_below(ax: Axes) -> Axes:
    """Add axes for the learning rates in the lower part of the space of `ax`."""
    if (spec := ax.get_subplotspec()) is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position((left, bottom + 0.32 * height, width, 0.68 * height))
        below = ax.figure.add_axes((left, bottom, width, 0.27 * height), sharex=ax)
    else:
        grid = spec.subgridspec(2, 1, height_ratios=[5, 2], hspace=0.08)
        ax.set_subplotspec(grid[0])
        below = ax.figure.add_subplot(grid[1], sharex=ax)
    ax.tick_params(labelbottom=False)
    return below


def _add_color_bar(ax: Axes, colors: _Colors) -> None:
    """Add a colour bar as the legend, for more members than there are distinct colours."""
    module, names = matplotlib("colors"), list(colors)
    scale = module.Normalize(-0.5, len(names) - 0.5), module.ListedColormap(list(colors.values()))
    shown = np.unique(np.linspace(0, len(names) - 1, 5).round().astype(int)).tolist()
    cax = ax.inset_axes((1.02, 0, 0.025, 1))
    bar = ax.figure.colorbar(matplotlib("cm").ScalarMappable(*scale), cax=cax)
    bar.set_ticks(shown, labels=[format_label(names[i]) for i in shown], fontsize="small")
    bar.outline.set_visible(False)
