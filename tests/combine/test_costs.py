"""Matching costs and kernels to members and targets."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skens import ArithmeticCombiner, WassersteinCombiner
from skens.transport import DenseKernel

FINE = ["cat", "dog", "truck", "van"]
COARSE_COST = pd.DataFrame([[0, 0, 1, 1], [1, 1, 0, 0]], index=["animal", "vehicle"], columns=FINE)
FINE_COST = pd.DataFrame(
    [[0, 1, 3, 4], [2, 0, 4, 3], [3, 5, 0, 1], [4, 3, 2, 0]], index=FINE, columns=FINE
)


@pytest.fixture
def mixed():
    """A coarse member and a fine one, with names."""
    rng = np.random.default_rng(1)
    frames = {
        "coarse": pd.DataFrame(rng.dirichlet([1, 1], 30), columns=COARSE_COST.index),
        "fine": pd.DataFrame(rng.dirichlet([1] * 4, 30), columns=FINE),
    }
    return pd.concat(frames, axis=1)


def test_lists_dicts_and_one_frame_for_all_agree(Combiner, mixed):
    arrays = [COARSE_COST.to_numpy(), FINE_COST.to_numpy()]
    combiner = Combiner(cost=arrays).fit(mixed.to_numpy())
    assert combiner.member_sizes_ == [2, 4]
    expected = combiner.transform(mixed.to_numpy())
    for cost in (
        [COARSE_COST.iloc[::-1, [2, 0, 3, 1]], FINE_COST.iloc[[1, 3, 0, 2], ::-1]],
        {"fine": FINE_COST, "coarse": COARSE_COST},
        pd.concat([FINE_COST, COARSE_COST]),
    ):
        combiner = Combiner(cost=cost).fit(mixed)
        assert_array_equal(combiner.classes_, FINE)
        assert_allclose(combiner.transform(mixed), expected, atol=1e-12)


def test_a_member_without_a_cost_gets_the_default(Combiner, mixed):
    expected = Combiner(cost=[COARSE_COST, 1 - np.eye(4)]).fit_transform(mixed)
    assert_allclose(
        Combiner(cost={"coarse": COARSE_COST}).fit_transform(mixed), expected, atol=1e-5
    )
    shuffled = [COARSE_COST.iloc[:, ::-1], None]
    assert_allclose(Combiner(cost=shuffled).fit_transform(mixed.to_numpy()), expected, atol=1e-5)


def test_an_unsorted_index_needs_names(table):
    with pytest.raises(ValueError, match=r"not sorted.*sort_index"):
        WassersteinCombiner(cost=FINE_COST.iloc[::-1]).fit(table)


def test_a_bare_matrix_is_refused_where_its_row_order_is_in_doubt(mixed):
    X = mixed[["fine"]].iloc[:, ::-1]
    with pytest.raises(ValueError, match="could follow either"):
        WassersteinCombiner(cost=FINE_COST.to_numpy(), classes=FINE).fit(X)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": FINE}, r"\['animal', 'vehicle'\] of member 0 \('coarse'\).*Give it a cost"),
        ({"cost": {"corse": COARSE_COST}}, "Did you mean 'coarse'"),
        ({"cost": [FINE_COST, COARSE_COST]}, r"no row for \['animal', 'vehicle'\]"),
        ({"cost": [COARSE_COST]}, "1 matrices, but X holds 2 members"),
        ({"cost": np.ones((4, 4))}, "cost has 4 rows, but member 0 .* predicts 2 labels"),
        ({"cost": [np.ones((2, 5)), None]}, "has 5 columns, but there are 4 targets"),
        ({"cost": [COARSE_COST.rename(index=str.title), None]}, "differ only in case"),
        ({"cost": [COARSE_COST.iloc[[0, 1, 1]], None]}, "stand twice"),
        ({"cost": [COARSE_COST * np.nan, None]}, "no NaN"),
        ({"cost": "euclidean"}, "not a matrix"),
        ({"cost": COARSE_COST, "kernel": COARSE_COST}, "Both cost and kernel"),
        ({"kernel": [-COARSE_COST, None]}, "not negative"),
        ({"weights": [1, 2, 3]}, "not valid for 2 members"),
        ({"weights": [1, -1]}, "not negative"),
    ],
)
def test_mistakes_are_named(Combiner, mixed, settings, message):
    with pytest.raises(ValueError, match=message):
        Combiner(**settings).fit(mixed)


def test_a_list_of_costs_in_the_wrong_order_is_refused(Combiner, mixed):
    with pytest.raises(ValueError, match="layout"):
        Combiner(cost=[FINE_COST, COARSE_COST]).fit(mixed.to_numpy())


def test_a_dict_of_costs_needs_names(table):
    with pytest.raises(ValueError, match="name no members"):
        WassersteinCombiner(cost={"a": FINE_COST}).fit(table)


@pytest.mark.parametrize("form", [sparse.csr_array, DenseKernel, np.ndarray.tolist])
def test_every_form_of_a_kernel_agrees(Combiner, table, form):
    kernel = np.exp(-FINE_COST.to_numpy()[:, :3])
    expected = Combiner(kernel=kernel).fit_transform(table)
    assert_allclose(Combiner(kernel=form(kernel)).fit_transform(table), expected, atol=1e-12)


def test_means_carry_by_the_kernel_as_given_and_by_the_normalised_cost(proba, table, mixed):
    kernel = np.exp(-FINE_COST.to_numpy())
    carried = proba.mean(1) @ kernel
    result = ArithmeticCombiner(kernel=kernel).fit_transform(table)
    assert_allclose(result, carried / carried.sum(1, keepdims=True))

    shared = np.repeat(mixed["coarse"].to_numpy(), 2, axis=1) / 2
    result = ArithmeticCombiner(cost=[COARSE_COST, None]).fit_transform(mixed)
    assert_allclose(result, (shared + mixed["fine"]) / 2, atol=1e-5)


def test_predictions_have_the_type_of_y(proba):
    cost = pd.DataFrame(1 - np.eye(4), index=[2, 9, 10, 11], columns=["10", "11", "2", "9"])
    combiner = WassersteinCombiner(cost=cost).fit(proba, np.tile([2, 9, 10, 11], 10))
    assert combiner.classes_.tolist() == [2, 9, 10, 11]
