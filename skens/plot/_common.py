"""What the displays share: axes, colours, labels and parts of their docstrings."""

from __future__ import annotations

from typing import Any

from skens._utils._extras import require

# Okabe and Ito's palette for colour-blind readers, less its yellow, which is faint on white.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
GREY = "#666666"
_LONGEST_LABEL = 28

PARTS = {
    "axes": """
ax_ : matplotlib Axes
    What was drawn on.
figure_ : matplotlib Figure
    The figure that holds it.
""",
}


def matplotlib(module: str = "") -> Any:
    """A module of matplotlib, or an error that says how to install it."""
    return require(f"matplotlib.{module}".rstrip("."), "plot", "skens.plot")


def axes(ax: Any, size: tuple[float, float], **options: Any) -> Any:
    """`ax`, or else the axes of a new figure of this size in inches."""
    if ax is None:
        options = {"layout": "constrained", **options}
        return matplotlib("pyplot").subplots(figsize=size, **options)[1]
    if not isinstance(ax, matplotlib("axes").Axes):
        raise TypeError(f"ax={ax!r:.60} is not valid. Give one matplotlib Axes, or None.")
    return ax


def short(label: Any) -> str:
    """A label as one line of bounded length, which matplotlib won't read as a formula."""
    text = str(label)
    if text != text.strip() or not text.isprintable() or not text:  # a token
        text = repr(text)
    if len(text) > _LONGEST_LABEL:  # long names often differ only at their ends
        text = f"{text[: _LONGEST_LABEL - 10].rstrip()}…{text[-9:].lstrip()}"
    return text.replace("$", r"\$")


def tidy(ax: Any) -> None:
    """Take the frame off a line plot, and give it a faint grid."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="#E6E6E6", linewidth=0.8)
    ax.set_axisbelow(True)


def whole_ticks(axis: Any) -> None:
    """Mark an axis at whole numbers only."""
    locator = matplotlib("ticker").MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True)
    locator.set_params(min_n_ticks=1)
    axis.set_major_locator(locator)
