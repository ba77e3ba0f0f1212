"""The gallery runs, and shows what its text says. `next_words` downloads, so it is left out."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "loser", "winner"),
    [
        ("coarse_and_fine", "The fine model", "WassersteinCombiner"),
        ("three_vendors", "With the groups", "All three"),
        ("attributes", "Mean, kernel", "Barycenter, likelihood"),
        ("multilabel", "Mean", "Barycenter, tuned"),
    ],
)
def test_example(name, loser, winner, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()

    def score(start):
        line = next(line for line in lines if line.startswith(start))
        return float(line.split(" 0.")[1].split(",")[0])

    assert score(winner) > score(loser)
