"""The script behind `./run demo FILE.csv TARGET`, on files as people save them."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

plt = pytest.importorskip("matplotlib.pyplot")
pytestmark = pytest.mark.filterwarnings("ignore:.*non-interactive")

EXAMPLES = Path(__file__).parents[2] / "examples"
FLATS = pd.read_csv(EXAMPLES / "flats.csv", nrows=120, usecols=["area", "heating", "lift", "rent"])


@pytest.fixture
def demo(monkeypatch, capsys):
    """Run it with some arguments, and return the errors that it prints for both models."""

    def run(*arguments):
        plt.switch_backend("agg")
        monkeypatch.setattr(sys, "argv", ["demo", *map(str, arguments)])
        state = np.random.get_state()
        try:
            runpy.run_path(str(EXAMPLES / "raw_table.py"), run_name="__main__")
        finally:
            np.random.set_state(state)
            plt.close("all")
        found = re.findall(r"^(?:skens|HistGradientBoosting) +(\S+)", capsys.readouterr().out, re.M)
        return [float(error) for error in found]

    return run


def test_a_spreadsheets_file_gives_the_same_scores(demo, tmp_path):
    table = FLATS.assign(area=FLATS.area + 0.5)
    table.to_csv(tmp_path / "clean.csv", index=False)
    table.to_csv(tmp_path / "other.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    ours, boosting = demo(tmp_path / "clean.csv", "rent")
    assert max(ours, boosting) < FLATS.rent.std()
    assert demo(tmp_path / "other.csv", "Rent") == [ours, boosting]


def test_labels_are_classified(demo, tmp_path):
    table = FLATS.assign(rent=np.where(FLATS.rent > FLATS.rent.median(), "high", "low"))
    table.to_csv(tmp_path / "labels.csv", index=False)
    assert demo(tmp_path / "labels.csv")[0] < np.log(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "Can't open absent.csv"),
        ([EXAMPLES / "flats.csv", "rant"], "Did you mean 'rent'"),
        ([EXAMPLES / "flats.csv", "listed"], "'listed' holds date"),
        ([EXAMPLES / "flats.csv", "heating", "--task", "regression"], "needs numbers"),
    ],
)
def test_a_mistake_is_explained(demo, arguments, message):
    with pytest.raises(SystemExit, match=message):
        demo(*arguments)
