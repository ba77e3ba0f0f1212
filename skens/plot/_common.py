"""Axes, colours, labels and docstring parts that the displays share."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from skens._utils._checks import preview, suggestion
from skens._utils._extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind safe palette, without its yellow, which is faint on white.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
GREY = "#666666"
_MAX_LABEL_LENGTH = 28

PARTS = {
    "axes": """
ax_ : matplotlib Axes
    The axes with the plot.
figure_ : matplotlib Figure
    The figure that contains the axes.
"""
}


def matplotlib(module: str = "") -> ModuleType:
    """Import a module of matplotlib, or raise an error that says how to install it."""
    return require(f"matplotlib.{module}".rstrip("."), "plot", "skens.plot")


def get_axes(ax: Axes | None, size: tuple[float, float], **options: object) -> Axes:
    """Return `ax`, or else the axes of a new figure of `size` inches."""
    if ax is None:
        options = {"layout": "constrained", **options}
        return matplotlib("pyplot").subplots(figsize=size, **options)[1]
    if not isinstance(ax, matplotlib("axes").Axes):
        raise TypeError(f"ax={ax!r:.60} is not valid. Give one matplotlib Axes, or None.")
    return ax


def check_choices(name: str, given: object, known: list[str], what: str) -> list[str]:
    """Return one name or several as a list, after checking that all are among the `known`."""
    listed = list(map(str, given if isinstance(given, list | tuple) else [given]))
    if unknown := [each for each in listed or [""] if each not in known]:
        raise ValueError(
            f"{name}={given!r} is not valid. Choose from {what}, "
            f"{preview(known, 12)}.{suggestion(unknown[0], known)}"
        )
    return listed


def format_label(label: object) -> str:
    """Format a label as one short line that matplotlib won't parse as a formula."""
    text = str(label)
    # Such as a token of a language model.
    if text != text.strip() or not text.isprintable() or not text:
        text = repr(text)
    if len(text) > _MAX_LABEL_LENGTH:  # long names often differ only at their ends
        text = f"{text[: _MAX_LABEL_LENGTH - 10].rstrip()}…{text[-9:].lstrip()}"
    return text.replace("$", r"\$")


def style_axes(ax: Axes) -> None:
    """Style a line plot: integer ticks on the x axis, a faint grid, and only two spines."""
    locator = matplotlib("ticker").MaxNLocator
    ax.xaxis.set_major_locator(locator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="#E6E6E6", linewidth=0.8)
    ax.set_axisbelow(True)
