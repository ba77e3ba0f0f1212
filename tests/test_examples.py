"""The examples show what their text says. Building the manual runs the rest of the gallery."""

import runpy
from pathlib import Path

import pytest

plt = pytest.importorskip("matplotlib.pyplot")

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "loser", "winner"),
    [
        ("coarse_and_fine", "The fine model", "WassersteinCombiner"),
        ("three_vendors", "With the groups", "All three"),
        ("attributes", "Mean, kernel", "Barycenter, likelihood"),
        ("multilabel", "Mean", "Barycenter, tuned"),
        ("search_combiners", "The generalist", "The chosen combiner"),
    ],
)
def test_example(name, loser, winner, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    plt.switch_backend("agg")
    plt.close("all")
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert plt.get_fignums()
    plt.close("all")
    lines = capsys.readouterr().out.splitlines()

    def score(start):
        line = next(line for line in lines if line.startswith(start))
        return float(line.split(" 0.")[1].split(",")[0])

    assert score(winner) > score(loser)
