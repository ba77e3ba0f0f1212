"""Store benchmark results from several machines in one file, and write the manual's page from it.

A result is one module's tables on one kind of device, with the machine and command used.
"""

import json
import re
import textwrap

from benchmarks.common import Table, markdown

MODULES = ("training", "prediction", "combiner", "scaling")
_DEVICES = {"cpu": "On a CPU", "cuda": "On a GPU"}


def load(path):
    return json.loads(path.read_text("utf-8"))


def save(results, path):
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")


def merged(old, new):
    """Merge results in page order. A new result replaces that of the same module and device."""
    results = {(each["module"], each["device"]): each for each in (*old, *new)}
    return [results[key] for key in sorted(results, key=lambda k: (MODULES.index(k[0]), k[1]))]


def section(result):
    """Format one result as Markdown."""
    origin = f"`{result['command']}` on {result['machine']}."
    return "\n".join(
        [
            f"### {_DEVICES[result['device']]}\n",
            textwrap.fill(origin, 100, break_long_words=False, break_on_hyphens=False) + "\n",
            *(markdown(Table(**table), level=4) for table in result["tables"]),
        ]
    )


def publish(new, page):
    """Merge results into the page, its plot and its file of results. Other text stays as it is."""
    stored = page.with_suffix(".json")
    results = merged(load(stored) if stored.exists() else [], new)
    text = page.read_text("utf-8")
    for module in dict.fromkeys(result["module"] for result in new):
        sections = "\n".join(section(result) for result in results if result["module"] == module)
        begin, end = f"<!-- begin {module} -->", f"<!-- end {module} -->"
        if not (marked := re.search(f"{begin}.*?{end}", text, re.DOTALL)):
            raise ValueError(f"{page} has no place for {module}. Add the lines {begin} and {end}.")
        text = f"{text[: marked.start()]}{begin}\n\n{sections}\n{end}{text[marked.end() :]}"
    _plot(results, page.with_suffix(".png"))
    save(results, stored)
    page.write_text(text, "utf-8")


def _plot(results, path):
    """Plot a bar for each speed-up, with a panel for each device."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels, legend = {}, {}
    for result in results:
        colour = f"C{MODULES.index(result['module'])}"
        for table in result["tables"]:
            for label, ratio in table["ratios"].items():
                panels.setdefault(result["device"], []).append((label, ratio, colour))
                legend[colour] = Patch(color=colour, label=result["module"].capitalize())
    if not panels:
        return
    ratios = [ratio for bars in panels.values() for _, ratio, _ in bars]
    low, high = min(1, *ratios) / 1.3, max(3, *ratios) * 1.7
    ticks = [10.0**power for power in range(-2, 6) if low < 10.0**power < high]
    heights = [len(panels[device]) + 1 for device in sorted(panels)]
    figure = Figure((9, 0.9 + 0.3 * (sum(heights) + len(heights))), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, device in zip(column, sorted(panels), strict=True):
        labels, values, colours = zip(*panels[device], strict=True)
        positions = range(len(values))
        axes.barh(positions, [value - 1 for value in values], 0.65, left=1, color=colours)
        for position, value in zip(positions, values, strict=True):
            digits = 0 if value >= 10 else 1 if value >= 1.5 else 2
            axes.text(max(value, 1) * 1.05, position, _times(f"{value:,.{digits}f}"), va="center")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(low, high), ylim=(len(values) - 0.4, -0.6))
        axes.set_xticks(ticks, [_times(f"{tick:,g}") for tick in ticks])
        axes.set_yticks(positions, labels)
        axes.set_title(_DEVICES[device], loc="left", fontweight="bold")
        axes.minorticks_off()
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    column[-1].set_xlabel("Speed-up of skens (log scale)")
    figure.legend(handles=legend.values(), loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _times(number):
    return number + "\N{MULTIPLICATION SIGN}"
