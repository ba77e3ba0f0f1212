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
    def outcome(y):
        result = call(y)
        return (
            result.transform(TABLE)
            if hasattr(result, "fit")
            else getattr(result, "log_loss", result)
        )

    assert_allclose(outcome(Y[::-1]), outcome(Y))
    with pytest.warns(UserWarning, match="matched by position"):
        call(Y.rename(lambda row: f"row {row}"))
    with pytest.raises(ValueError, match="the same ids"):
        call(Y[1:])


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


def one_column_each(name):
    return pd.concat({"a": A[["cat"]], "b": B[["cat"]]}, axis=1).rename(columns={"cat": name})


@pytest.mark.parametrize("name", ["churn", "prob_churn", "Churn proba"])
@pytest.mark.parametrize("other", ["stay", "no churn"])
def test_a_binary_column_that_is_named_after_the_first_class(name, other):
    y, table = Y.eq("cat").map({True: "churn", False: other}), one_column_each(name)
    with pytest.raises(ValueError, match=rf"Set classes=\['{other}', 'churn'\]"):
        ArithmeticCombiner().fit(table, y)
    assert ArithmeticCombiner(classes=[other, "churn"]).fit(table, y).score(table, y) > 0.8
    table = 1 - one_column_each(other)
    assert ArithmeticCombiner().fit(table, y).score(table, y) > 0.8


def test_regressors_files_with_one_column_each():
    table = one_column_each("prediction")
    combiner = skens.RegressionCombiner().fit(table)
    assert combiner.member_names_ == ["a", "b"]
    assert_allclose(combiner.predict(table), table.mean(axis=1))


@pytest.mark.parametrize("combiner", [skens.RegressionCombiner(), ArithmeticCombiner()])
@pytest.mark.parametrize("name", ["id", "Unnamed: 0", "fold"])
def test_an_id_among_members_with_one_column_each(combiner, name):
    table = one_column_each("prediction")
    for each in (table, table.droplevel(1, axis=1)):
        with pytest.raises(ValueError, match=f"{name}.*look like an id"):
            combiner.fit(
                each.rename_axis(name).reset_index().set_axis(IDS), Y.eq("cat").astype(int)
            )


def test_the_chosen_members_in_another_order():
    table = pd.concat({"a": A, "dropped": A, "b": B}, axis=1)
    combiner = ArithmeticCombiner(weights=[1, 0, 3]).fit(table)
    assert_allclose(combiner.transform(table[["b", "a"]]), combiner.transform(table))


def test_ratings_that_a_files_header_spells_as_text():
    found, expected = (
        skens.costs.from_values(stars, range(1, 11)).to_frame()
        for stars in (list("54321"), [5, 4, 3, 2, 1])
    )
    assert_allclose(found, expected)
