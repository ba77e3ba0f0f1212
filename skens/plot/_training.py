"""Each member's learning curve, above the schedule of its learning rate."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from skens._compare._source import take_apart
from skens._training._foreign import unfrozen
from skens._utils._checks import is_number, preview, suggestion
from skens._utils._docs import documented
from skens.ensemble._one_net import OneNet
from skens.plot._common import COLORS, GREY, PARTS, axes, matplotlib, short, tidy, whole_ticks

_STYLES = ("-", "--", ":", "-.")
_MARK = {"marker": "o", "markersize": 6, "markeredgecolor": "white", "linestyle": "", "zorder": 3}


@documented(PARTS)
class TrainingCurveDisplay:
    """Each member's loss over the epochs, above its learning rate at each step.

    Make one with :meth:`from_estimator`. Members that are copies of one net, as in a snapshot
    ensemble, share a curve, on which each is marked where it was kept.

    Parameters
    ----------
    curves : dict of DataFrame
        By member name: a column for each curve, indexed by epoch. With ``refit=False`` each fold's
        net has a key of the form ``(name, fold)``.
    rates : dict of Series
        By the same keys, the rate of each step, indexed by the fractional epoch at which it starts.
    kept_at : dict of float, optional
        By the same keys, for copies of one net, the fractional epoch at which each was kept.

    Attributes
    ----------
    {axes}
    rate_ax_ : matplotlib Axes or None
        The panel of the rates, whose room is taken from `ax`; None if no member recorded them.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import SnapshotEnsembleClassifier
    >>> from skens.plot import TrainingCurveDisplay
    >>> ensemble = SnapshotEnsembleClassifier(n_estimators=3).fit(*load_wine(return_X_y=True))
    >>> list(TrainingCurveDisplay.from_estimator(ensemble).curves)
    ['member0', 'member1', 'member2']
    """

    def __init__(
        self,
        *,
        curves: dict[Any, pd.DataFrame],
        rates: dict[Any, pd.Series],
        kept_at: dict[Any, float] | None = None,
    ) -> None:
        self.curves = curves
        self.rates = rates
        self.kept_at = kept_at

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, keys: Any = None, ax: Any = None, **line_kw: Any
    ) -> TrainingCurveDisplay:
        """Draw what the members' histories hold.

        Parameters
        ----------
        estimator : fitted estimator
            An ensemble, or a pipeline or search that holds one. Members that are no skorch nets
            are left out.
        keys : str or list of str, optional
            The columns of the histories to draw, such as "valid_acc". By default "train_loss",
            and "valid_loss" where there is one.
        ax : matplotlib Axes, optional
            Where to draw. By default in a new figure.
        **line_kw
            For the curves' ``Axes.plot``.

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
            if len(steps := _rates(history)):
                rates[name] = steps
        kept_at = _kept_at(curves, rates) if isinstance(ensemble, OneNet) else None
        return cls(curves=curves, rates=rates, kept_at=kept_at).plot(ax, **line_kw)

    def plot(self, ax: Any = None, **line_kw: Any) -> TrainingCurveDisplay:
        """Draw on `ax`, or in a new figure. `line_kw` is for the curves' ``Axes.plot``."""
        self.ax_ = ax = axes(ax, (6.4, 4.8))
        self.figure_, self.rate_ax_ = ax.figure, _panel_below(ax) if self.rates else None
        members = list(dict.fromkeys(map(_member, self.curves)))
        many = len(members) > len(COLORS)
        shades = matplotlib().colormaps["viridis"](np.linspace(0, 0.9, len(members)))
        colors = dict(zip(members, map(tuple, shades) if many else COLORS, strict=False))
        # Of the copies of one net, the last has the whole history.
        drawn = [n for n in self.curves if not self.kept_at or _member(n) == members[-1]]
        line_kw = matplotlib("cbook").normalize_kwargs(line_kw, matplotlib("lines").Line2D)
        for name in drawn:
            color = GREY if self.kept_at else colors[_member(name)]
            for at, (_, curve) in enumerate(self.curves[name].items()):
                style = {"color": color, "linestyle": _STYLES[at % len(_STYLES)]}
                style.update(linewidth=0.9 if many else 1.5, marker="o" * (len(curve) == 1))
                ax.plot(curve.dropna(), **{**style, **line_kw})
        if self.rate_ax_ is not None:
            self._draw_rates([name for name in drawn if name in self.rates], colors)
        for name, epoch in (self.kept_at or {}).items():
            curve, color = self.curves[name].iloc[:, 0], colors[_member(name)]
            ax.plot(epoch, np.interp(epoch, curve.index, curve), color=color, **_MARK)
            if self.rate_ax_ is not None:
                rates = self.rates[name]
                rate = rates[rates.index < epoch - 1e-9].iloc[-1]
                self.rate_ax_.plot(epoch, rate, color=color, clip_on=False, **_MARK)
        self._label(colors, many)
        return self

    def _draw_rates(self, names: list[Any], colors: dict[Any, Any]) -> None:
        ax: Any = self.rate_ax_
        longest = max((self.rates[name] for name in names), key=len)
        shared = all(self.rates[n].equals(longest.iloc[: len(self.rates[n])]) for n in names)
        for name in [max(names, key=lambda name: len(self.rates[name]))] if shared else names:
            rates = self.rates[name]
            color = GREY if shared or self.kept_at else colors[_member(name)]
            epochs = [*rates.index, len(self.curves[name])]
            ax.step(epochs, [*rates, rates.iloc[-1]], where="post", color=color, linewidth=1.2)
        ax.set(ylabel="Learning rate", ylim=(0, 1.1 * ax.dataLim.y1 or 1))
        tidy(ax)

    def _label(self, colors: dict[Any, Any], many: bool) -> None:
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
        whole_ticks(ax.xaxis)
        tidy(ax)
        mark = _MARK if self.kept_at else {}
        handles = [line([], [], color=c, label=short(name), **mark) for name, c in colors.items()]
        if many:
            handles = []
            _color_bar(ax, colors)
        for at, title in enumerate(titles if len(keys) > 1 else ()):
            handles.append(line([], [], color=GREY, ls=_STYLES[at % len(_STYLES)], label=title))
        if handles:
            ax.legend(handles=handles, frameon=False, fontsize="small", loc="best")


def _member(name: Any) -> Any:
    return name[0] if isinstance(name, tuple) else name


def _histories(ensemble: Any) -> dict[Any, Any]:
    nets = {}
    for name, own in ensemble.named_estimators_.items():
        folds = isinstance(own, list)
        nets.update({(name, at): net for at, net in enumerate(own)} if folds else {name: own})
    nets = {n: unfrozen(net) for n, net in nets.items()}
    return {name: net.history for name, net in nets.items() if getattr(net, "history", None)}


def _checked_keys(keys: Any, histories: dict[Any, Any]) -> list[str]:
    records = [record for history in histories.values() for record in history]
    known = sorted({key for record in records for key in record if is_number(record[key])})
    if keys is None:
        return ["train_loss", *["valid_loss"] * ("valid_loss" in known)]
    listed = list(keys) if isinstance(keys, list | tuple) else [keys]
    if unknown := [key for key in listed or [None] if key not in known]:
        raise ValueError(
            f"keys={keys!r} is not valid. Choose from the histories' columns, "
            f"{preview(known, 12)}.{suggestion(unknown[0], known)}"
        )
    return listed


def _rates(history: Any) -> pd.Series:
    epochs = [record.get("step_rates", ()) for record in history]
    starts = [at + step / len(own) for at, own in enumerate(epochs) for step in range(len(own))]
    rates = [rate for own in epochs for rate in own]
    return pd.Series(rates, pd.Index(starts, dtype=float, name="epoch"), dtype=float)


def _kept_at(
    curves: dict[Any, pd.DataFrame], rates: dict[Any, pd.Series]
) -> dict[Any, float] | None:
    """When each copy was kept: at the last troughs of the rate. None once they have parted."""
    kept: dict[Any, float] = {}
    for fold in {name[1:] if isinstance(name, tuple) else () for name in curves}:
        names = [name for name in curves if not fold or name[1:] == fold]
        whole, ends = curves[names[-1]], np.array([len(curves[name]) for name in names], float)
        if not all(n in rates and curves[n].equals(whole.iloc[: len(curves[n])]) for n in names):
            return None
        steps = rates[names[-1]]
        slopes = np.diff([-np.inf, *steps, np.inf])
        troughs = np.array([*steps.index[1:], len(whole)])[(slopes[:-1] < 0) & (slopes[1:] > 0)]
        troughs = troughs[-len(names) :]
        exact = np.array_equal(np.ceil(troughs), ends)
        kept.update(zip(names, (troughs if exact else ends).tolist(), strict=True))
    return {name: kept[name] for name in curves}


def _panel_below(ax: Any) -> Any:
    """Axes for the rates, in the lower part of the room that `ax` has."""
    if (room := ax.get_subplotspec()) is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position([left, bottom + 0.32 * height, width, 0.68 * height])
        below = ax.figure.add_axes([left, bottom, width, 0.27 * height], sharex=ax)
    else:
        grid = room.subgridspec(2, 1, height_ratios=[5, 2], hspace=0.08)
        ax.set_subplotspec(grid[0])
        below = ax.figure.add_subplot(grid[1], sharex=ax)
    ax.tick_params(labelbottom=False)
    return below


def _color_bar(ax: Any, colors: dict[Any, Any]) -> None:
    """A key for more members than there are distinct colours."""
    module, names = matplotlib("colors"), list(colors)
    scale = module.Normalize(-0.5, len(names) - 0.5), module.ListedColormap(list(colors.values()))
    shown = np.unique(np.linspace(0, len(names) - 1, 5).round().astype(int))
    cax = ax.inset_axes([1.02, 0, 0.025, 1])
    bar = ax.figure.colorbar(matplotlib("cm").ScalarMappable(*scale), cax=cax)
    bar.set_ticks(shown, labels=[short(names[at]) for at in shown], fontsize="small")
    bar.outline.set_visible(False)
