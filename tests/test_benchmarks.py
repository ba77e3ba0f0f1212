"""The performance page is merged from runs on several machines."""

import pytest

from benchmarks import report
from benchmarks.common import Table

pytest.importorskip("matplotlib")

PAGE = "<!-- begin summary -->\n<!-- end summary -->\n"
PAGE += "Intro.\n<!-- begin training -->\n<!-- end training -->\nProse.\n"
PAGE += "<!-- begin combiner -->\n<!-- end combiner -->\nEnd.\n"


def result(module, device, cell, ratios=None):
    table = Table("Title", "Note.", ["Seconds"], [[cell]], ratios or {f"{module}, against it": 2.0})
    origin = {"command": "run", "machine": f"the {device} machine"}
    return {"module": module, "device": device, **origin, "tables": [table._asdict()]}


def test_a_run_replaces_only_its_own_sections(tmp_path):
    page, carried = tmp_path / "page.md", tmp_path / "gpu.json"
    page.write_text(PAGE)
    report.save([result("training", "cuda", "gpu cell")], carried)
    report.publish(report.load(carried), page)
    report.publish([result("combiner", "cpu", "kept"), result("training", "cpu", "stale")], page)
    report.publish([result("training", "cpu", r"new \1")], page)
    text = page.read_text()
    parts = [
        "cpu machine",
        "Intro.",
        r"new \1",
        "cuda machine",
        "gpu cell",
        "Prose.",
        "kept",
        "End.",
    ]
    assert sorted(parts, key=text.index) == parts
    assert "stale" not in text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_shows_losses_and_leaves_out_results_of_earlier_versions(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    ratios = {"A, against the loop": 12.3, "A, against hand-tuned code": 0.8, "B, against C": 0.5}
    earlier = {**result("combiner", "cuda", "cell"), "caveat": "From an earlier version."}
    report.publish([result("training", "cpu", "cell", ratios), earlier], page)
    summary, details = (
        page.read_text("utf-8").replace("\N{MULTIPLICATION SIGN}", "x").split("Intro")
    )
    assert [line for line in summary.splitlines() if line.startswith("| ")][1:] == [
        "| A | the loop | 12x | **0.80x, slower** |",
        "| B | C | **0.50x, slower** |  |",
    ]
    assert "From an earlier version." in details


def test_a_page_without_a_place_is_left_as_it_is(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    with pytest.raises(ValueError, match="no place for scaling"):
        report.publish([result("training", "cpu", "a"), result("scaling", "cpu", "b")], page)
    assert page.read_text() == PAGE
    assert list(tmp_path.iterdir()) == [page]
