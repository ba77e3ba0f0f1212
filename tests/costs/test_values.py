import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skens import WassersteinCombiner
from skens.costs import from_values

STARS, POINTS, WORDS = range(1, 6), range(1, 11), ["bad", "fair", "good"]


@pytest.mark.parametrize(
    ("arguments", "options", "positions", "targets"),
    [
        ([[3, 1, 10]], {}, [3, 1, 10], [3, 1, 10]),
        ([STARS, POINTS], {}, [1.5, 3.5, 5.5, 7.5, 9.5], POINTS),
        ([STARS, POINTS], {"rescale": False}, STARS, POINTS),
        ([WORDS, [5, 15, 25]], {}, [5, 15, 25], [5, 15, 25]),
        ([pd.CategoricalDtype(WORDS[::-1], True), range(3)], {}, [0, 1, 2], range(3)),
        ([{"low": 2, "high": 9}, POINTS], {}, [2, 9], POINTS),
        ([pd.interval_range(0, 10, 2), [0.5, 7.0]], {}, [2.5, 7.5], [0.5, 7]),
    ],
)
def test_the_cost_is_the_squared_distance(arguments, options, positions, targets):
    expected = np.subtract.outer(positions, targets) ** 2
    assert_allclose(from_values(*arguments, **options).to_numpy(), expected)


def test_members_on_three_scales_meet_between_their_votes():
    scales = {"stars": STARS, "points": POINTS, "words": WORDS}
    votes = {"stars": 2, "points": 10, "words": "fair"}  # at 3.5, 10 and 5.5 points
    table = pd.concat(
        {n: pd.DataFrame([{x: float(x == votes[n]) for x in scales[n]}]) for n in scales}, axis=1
    )
    costs = {name: from_values(scale, POINTS) for name, scale in scales.items()}
    assert WassersteinCombiner(cost=costs).fit(table).predict(table) == [6]


@pytest.mark.parametrize(
    "values", [[1, np.inf], ["bad", 2], {"bad", "good"}, {"a": "b"}, [], [1, 1]]
)
def test_bad_values_are_refused_by_name(values):
    with pytest.raises((TypeError, ValueError), match="target_values"):
        from_values(STARS, values)
