"""Tables as users put them together from several files."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import skens
from skens import ArithmeticCombiner, WassersteinCombiner
from skens.costs import from_confusion, from_mapping

LABELS = ["cat", "dog", "truck", "van"]
ODD = ["van", "cat", "truck", "dog"]
rng = np.random.default_rng(0)
CODES, IDS = rng.integers(4, size=60), 100 + np.arange(60)
Y = pd.Series(np.array(LABELS)[CODES], IDS)
A, B = (
    pd.DataFrame([rng.dirichlet(1 + 3 * np.eye(4)[code]) for code in CODES], IDS, LABELS)
    for _ in range(2)
)
TABLE = pd.concat({"a": A, "b": B}, axis=1)


@pytest.mark.parametrize(
    "table",
    [
        A[ODD].merge(B[ODD], left_index=True, right_index=True),
        A.join(B[ODD].add_suffix(" (new)")),
        A[ODD].add_prefix("p(").add_suffix(")_a").join(B.add_prefix("p(").add_suffix(")_b")),
    ],
)
def test_labels_with_a_prefix_or_suffix_per_member(table):
    assert_allclose(ArithmeticCombiner().fit_transform(table, Y), (A + B) / 2)


def test_affixed_names_in_two_orders_need_no_y():
    table = A.add_prefix("a_").join(B[ODD].add_prefix("b_"))
    combiner = ArithmeticCombiner().fit(table)
    assert combiner.score(table, Y) == ArithmeticCombiner().fit(TABLE).score(TABLE, Y)


@pytest.mark.parametrize(
    "call",
    [
        lambda y: ArithmeticCombiner(learn_cost=True).fit(TABLE, y),
        lambda y: ArithmeticCombiner().fit(TABLE).score(TABLE, y),
        lambda y: skens.compare(TABLE, y, combiners=[ArithmeticCombiner()]),
        lambda y: skens.compare({"a": A, "b": B}, y, combiners=[ArithmeticCombiner()]),
    ],
)
def test_y_with_the_same_ids_in_another_order(call):
    call(Y)
    with pytest.warns(UserWarning, match=r"another order.*y\.loc"):
        call(Y[::-1])


def test_members_on_the_first_axis():
    with pytest.warns(UserWarning, match="2 rows of 60 members"):
        ArithmeticCombiner().fit(np.stack([A, B]))


def test_a_similaritys_frame_as_a_cost():
    coarse = pd.DataFrame({"animal": A.cat + A.dog, "vehicle": A.truck + A.van})
    frame = from_confusion(Y, coarse.idxmax(axis=1)).to_frame()
    with pytest.warns(UserWarning, match="Pass it as kernel="):
        WassersteinCombiner(cost=frame).fit(coarse)


def test_a_target_that_differs_only_in_case():
    cost = pd.DataFrame(1 - np.eye(4), LABELS, LABELS).rename(columns={"van": "Van"})
    with pytest.warns(UserWarning, match="'van' and 'Van' differ only in case"):
        WassersteinCombiner(cost=cost).fit(TABLE)


def test_a_cost_that_is_for_another_member():
    cost = from_mapping({"animal": ["cat", "dog"], "vehicle": ["truck", "van"]})
    with pytest.raises(ValueError, match="as a dict by member name"):
        WassersteinCombiner(cost=cost).fit(TABLE)
