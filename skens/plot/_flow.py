"""A flow diagram: members on the left, results on the right, and ribbons of mass between them.

All lengths are in ems, and y points down. Each label has its own line, so no text overlaps.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from skens.plot._common import COLORS, GREY, format_label, get_axes, matplotlib

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 10.0  # font size, if the axes are large enough
_LINE = 1.55
_MAX_TARGET_LINE = 3.4
_BAR = 4.6  # length of the bar for a probability of 1
_COLUMN = _BAR + 3.0  # a bar and its number
_RIBBONS = 11.0
_GAP = 0.6
_HEADER = 2.6
_MIN_MASS = 0.004  # smaller values would print as 0.00
_TITLES = {"barycenter": "Barycenter", "arithmetic": "Arithmetic", "geometric": "Geometric"}


class _Canvas:
    def __init__(self, ax: Axes | None, width: float, height: float) -> None:
        size = width * _POINTS / 72, height * _POINTS / 72
        self.ax = get_axes(ax, size, layout="none")
        if ax is None:
            self.ax.set_position((0, 0, 1, 1))
        self.ax.set(xlim=(0, width), ylim=(height, 0))
        self.ax.set_axis_off()
        available = np.array(self.ax.get_window_extent().size) / self.ax.figure.dpi
        self.points = _POINTS * min(1.2, *(available / size))

    def text(self, x: float, y: float, text: str, **style: Any) -> None:
        self.ax.text(x, y, text, size=self.points, va="center_baseline", **style)

    def bar(self, x: float, y: float, value: float, color: str, *, bold: bool = False) -> None:
        rectangle = matplotlib("patches").Rectangle
        for length, shade in ((1.0, "#EEEEEE"), (min(value, 1.0), color)):
            self.ax.add_patch(rectangle((x, y - 0.5), _BAR * length, 1.0, color=shade, lw=0))
        style = {"weight": "bold"} if bold else {"color": GREY}
        self.text(x + _BAR + 0.3, y, f"{value:.2f}".removeprefix("0"), **style)

    def ribbon(self, x: float, start: np.ndarray, end: np.ndarray, color: str) -> None:
        """Draw a ribbon from the y interval `start` at `x` to the y interval `end` on the right."""
        along = np.linspace(0, 1, 40)
        edges = start[:, None] + (end - start)[:, None] * along**2 * (3 - 2 * along)
        self.ax.fill_between(x + _RIBBONS * along, *edges, color=color, alpha=0.55, lw=0)


def draw(
    ax: Axes | None,
    members: dict[str, pd.Series],
    results: pd.DataFrame,
    plans: dict[str, pd.DataFrame],
    weights: pd.Series,
    top: int,
) -> Axes:
    """Draw the diagram on `ax`, or in a new figure, and return the axes."""
    targets = _order_targets(results, top)
    shown = {name: _order_sources(members[name], plans[name], targets, top) for name in members}
    rests = {name: _more_text(len(members[name]) - len(flows)) for name, flows in shown.items()}
    rest = _more_text(len(results) - len(targets))
    labels = [format_label(label) for flows in shown.values() for label in flows.index]
    x_bars = 2 * _GAP + _text_width([*labels, *rests.values()])
    x_bars = max(x_bars, _text_width(list(map(format_label, shown)), "bold") - _COLUMN + _GAP)
    x_flow = x_bars + _COLUMN
    label_width = _text_width([*map(format_label, targets), rest], "bold")
    x_results = x_flow + _RIBBONS + 2 * _GAP + label_width
    lines = sum(len(shown[name]) + bool(rests[name]) + 1.35 for name in shown) - 0.35
    target_lines = len(targets) + bool(rest)
    body = _LINE * max(lines, target_lines)
    canvas = _Canvas(ax, x_results + _COLUMN * results.shape[1], _HEADER + body + _GAP)

    is_subset = len(shown) < len(weights)
    canvas.text(_GAP, 1.2, f"{len(shown)} of {len(weights)} members" if is_subset else "Members")
    canvas.text(x_flow + _RIBBONS / 2, 1.2, "Flow of mass", ha="center")
    step = min(_MAX_TARGET_LINE, body / target_lines)
    y_targets = _HEADER + (body - step * target_lines) / 2 + step * (np.arange(target_lines) + 0.5)
    for i, (name, result) in enumerate(results.items()):
        x = x_results + _COLUMN * i
        canvas.text(x, 1.2, _TITLES.get(name, format_label(name)), weight="normal" if i else "bold")
        for y, value in zip(y_targets, result.loc[targets], strict=False):
            canvas.bar(x, y, value, "#999999" if i else "#222222", bold=value == result.max())
    for y, label in zip(y_targets, targets, strict=False):
        canvas.text(x_flow + _RIBBONS + _GAP, y, format_label(label))
    canvas.text(x_flow + _RIBBONS + _GAP, y_targets[-1], rest, color=GREY, style="italic")
    canvas.ax.plot(
        [_GAP, x_results + _COLUMN * results.shape[1] - _GAP], [2.1, 2.1], c=GREY, lw=0.6
    )

    # The drawn members divide each target's width in proportion to their weights.
    scales = weights[list(shown)] / weights[list(shown)].sum() * 0.9 * step
    arriving = sum(flows.sum().to_numpy() * scales[name] for name, flows in shown.items())
    ends = y_targets[: len(targets)] - arriving / 2
    y = _HEADER + (body - _LINE * lines) / 2 + _LINE / 2
    for i, (name, flows) in enumerate(shown.items()):
        color = COLORS[i % (len(COLORS) - 1)]
        canvas.text(_GAP, y, format_label(name), weight="bold")
        for label, masses in zip(flows.index, flows.to_numpy(), strict=True):
            y += _LINE
            canvas.text(x_bars - _GAP, y, format_label(label), ha="right")
            canvas.bar(x_bars, y, members[name].loc[label], color)
            start = y - 0.45 * _LINE * masses.sum()
            for target, mass in enumerate(masses):
                widths = np.array([[0, 0.9 * _LINE], [0, scales[name]]]) * mass
                if mass > _MIN_MASS:
                    canvas.ribbon(x_flow, start + widths[0], ends[target] + widths[1], color)
                start, ends[target] = start + widths[0, 1], ends[target] + widths[1, 1]
        if rests[name]:
            y += _LINE
            canvas.text(x_bars - _GAP, y, rests[name], ha="right", color=GREY, style="italic")
        y += 1.35 * _LINE
    return canvas.ax


def _top_labels(values: pd.Series, top: int) -> pd.Index:
    """Return all labels if there are at most `top`, else the largest that are visible."""
    if len(values) <= top:
        return values.index
    largest = values.nlargest(top)
    return largest.index[: max(1, (largest > _MIN_MASS).sum())]


def _order_targets(results: pd.DataFrame, top: int) -> pd.Index:
    """Return the targets to draw: all in their order, or else the largest first."""
    wanted = {label for _, result in results.items() for label in _top_labels(result, top)}
    if len(wanted) == len(results):
        return results.index
    first = results.iloc[:, 0][results.index.isin(wanted)]
    return first.sort_values(ascending=False, kind="stable").index


def _order_sources(
    probabilities: pd.Series, plan: pd.DataFrame, targets: pd.Index, top: int
) -> pd.DataFrame:
    """Return the flows from a member's top labels, ordered so that few ribbons cross."""
    flows = plan.reindex(index=_top_labels(probabilities, top), columns=targets, fill_value=0.0)
    totals = flows.sum(axis=1).to_numpy()
    middles = flows.to_numpy() @ np.arange(len(targets)) / np.where(totals > 0, totals, np.nan)
    same_label = targets.get_indexer(flows.index)
    middles = same_label if (same_label >= 0).all() else middles
    return flows.iloc[np.argsort(middles, kind="stable")]


def _more_text(count: int) -> str:
    return f"{count:,} more" if count else ""


def _text_width(texts: list[str], weight: str = "normal") -> float:
    font = matplotlib("font_manager").FontProperties(size=100, weight=weight)
    measure = matplotlib("textpath").text_to_path.get_text_width_height_descent
    return 1.04 * max(measure(text, font, ismath=False)[0] for text in texts) / 100
