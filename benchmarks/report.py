"""Store benchmark results from several machines in one file, and write the manual's page from it.

A result is one module's tables on one kind of device, with the machine and command used. One that
is kept from an earlier version has a `caveat`, and stays out of the summary.
"""

import json
import re
import textwrap
from typing import NamedTuple

from benchmarks.common import Table, markdown, markdown_rows

MODULES = ("training", "loading", "prediction", "combiner", "scaling")
_SUFFIXES = {"cpu": "", "cuda": ", on a GPU"}
_FASTER, _SLOWER = "tab:blue", "tab:red"


def load(path):
    return json.loads(path.read_text("utf-8"))


def save(results, path):
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")


def merged(old, new):
    """Merge results in page order. A new result replaces that of the same module and device."""
    results = {(each["module"], each["device"]): each for each in (*old, *new)}
    return [results[key] for key in sorted(results, key=lambda k: (MODULES.index(k[0]), k[1]))]


def _paragraph(text):
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def section(result, usual_machine=None):
    """Format one result as Markdown. Its machine is named, unless it is the usual one."""
    machine = "" if result["machine"] == usual_machine else f" on {result['machine']}"
    origin = f"{result.get('caveat', '')} From `{result['command']}`{machine}.".strip()
    tables = [Table(**table) for table in result["tables"]]
    tables = [table._replace(title=table.title + _SUFFIXES[result["device"]]) for table in tables]
    tables[0] = tables[0]._replace(note=f"{origin} {tables[0].note}")
    return "\n".join(map(markdown, tables))


class Comparison(NamedTuple):
    """A row of the summary. A ratio is the peer's time divided by skens's."""

    work: str
    peer: str
    ratio: float
    tuned: float | None  # against a further, hand-tuned peer


def comparisons(results):
    """One row for each work in the tables' `ratios`, whose labels are "WORK, against PEER"."""
    by_work = {}
    for result in (each for each in results if "caveat" not in each):
        for label, ratio in (pair for each in result["tables"] for pair in each["ratios"].items()):
            work, _, peer = label.partition(", against ")
            by_work.setdefault(work + _SUFFIXES[result["device"]], {})[peer] = ratio
    rows = []
    for work, ratios in by_work.items():
        tuned = [peer for peer in ratios if peer.startswith("hand-tuned")]
        plain = [peer for peer in ratios if peer not in tuned]
        best = min(map(ratios.get, tuned)) if tuned and plain else None
        rows += [Comparison(work, peer, ratios[peer], best) for peer in plain or tuned]
    return rows


def _times(ratio):
    digits = 0 if ratio >= 10 else 1 if ratio >= 1.5 else 2
    return f"{ratio:,.{digits}f}\N{MULTIPLICATION SIGN}"


def _cell(ratio):
    if ratio is None:
        return ""
    return f"**{_times(ratio)}, slower**" if round(ratio, 2) < 1 else _times(ratio)


def _summary(rows, machine):
    cells = [[row.work, row.peer, _cell(row.ratio), _cell(row.tuned)] for row in rows]
    table = markdown_rows(["Work", "Peer", "Speed-up", "Over hand-tuned code"], cells)
    return f"{table}\n{_paragraph(f'Unless a section below names another machine: {machine}.')}"


def publish(new, page):
    """Merge results into the page, its plot and its file of results. Other text stays as it is."""
    stored = page.with_suffix(".json")
    results = merged(load(stored) if stored.exists() else [], new)
    rows, machine = comparisons(results), results[0]["machine"]
    parts = {"summary": [_summary(rows, machine)]}
    for result in results:
        parts.setdefault(result["module"], []).append(section(result, machine))
    text = page.read_text("utf-8")
    for name, sections in parts.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        if not (marked := re.search(f"{begin}.*?{end}", text, re.DOTALL)):
            raise ValueError(f"{page} has no place for {name}. Add the lines {begin} and {end}.")
        body = "\n".join(sections)
        text = f"{text[: marked.start()]}{begin}\n\n{body}\n{end}{text[marked.end() :]}"
    if rows:
        _plot(rows, page.with_suffix(".png"))
    save(results, stored)
    page.write_text(text, "utf-8")


def _plot(rows, path):
    """Plot a bar from 1 to each speed-up, and a mark at that over hand-tuned code."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure((10, 1.1 + 0.3 * len(rows)), layout="constrained")
    axes, positions = figure.subplots(), range(len(rows))
    colours = [_SLOWER if round(row.ratio, 2) < 1 else _FASTER for row in rows]
    axes.barh(positions, [row.ratio - 1 for row in rows], 0.65, left=1, color=colours)
    tuned = [float("nan") if row.tuned is None else row.tuned for row in rows]
    (marks,) = axes.plot(tuned, positions, "D", color="white", markeredgecolor="black", ms=5)
    marks.set_label("Over hand-tuned code")
    for position, row in enumerate(rows):
        end = max(1, row.ratio, row.tuned or 0)
        axes.text(end * 1.08, position, f"{_times(row.ratio)} {row.peer}", va="center")
    ratios = [ratio for row in rows for ratio in (row.ratio, row.tuned) if ratio]
    low, high = min(1, *ratios) / 1.3, max(3, *ratios) * 5
    ticks = [step * 10.0**power for power in range(-3, 6) for step in (1, 3)]
    ticks = [tick for tick in ticks if low < tick < high]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:,g}\N{MULTIPLICATION SIGN}" for tick in ticks])
    axes.set_yticks(positions, [row.work.replace("`", "") for row in rows])
    axes.set_xlabel("The peer's time divided by that of skens (log scale)")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    bars = Patch(color=_FASTER, label="skens is faster"), Patch(color=_SLOWER, label="Slower")
    figure.legend(handles=[*bars, marks], loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
