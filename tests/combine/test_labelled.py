"""Costs from `skens.costs` in the combiners, transport plans, and the path for decoding."""

import tracemalloc

import numpy as np
import ot
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skens import ArithmeticCombiner, WassersteinCombiner
from skens.costs import Cost, from_confusion, from_embeddings, from_hierarchy, from_mapping

GROUPS = {"vehicle": ["van", "bus"], "animal": ["dog", "cat"]}
FRAME = pd.DataFrame(
    [[1, 0, 0, 1], [0, 1, 1, 0]], ["animal", "vehicle"], ["bus", "cat", "dog", "van"]
)


@pytest.fixture
def named(proba):
    coarse = pd.DataFrame({"vehicle": proba[:, 0, 0], "animal": 1 - proba[:, 0, 0]})
    return pd.concat({"a": coarse, "b": pd.DataFrame(proba[:, 1], columns=FRAME.columns)}, axis=1)


@pytest.mark.parametrize("parameter", ["cost", "kernel"])
def test_either_parameter_aligns_a_built_cost_by_name(Combiner, named, parameter):
    expected = Combiner(cost={"a": FRAME}).fit_transform(named)
    found = Combiner(**{parameter: {"a": from_mapping(GROUPS)}}).fit_transform(named)
    assert_allclose(found, expected)


def test_a_similarity_is_never_taken_for_a_cost(Combiner, named):
    kernel = from_confusion(["bus", "van", "cat", "dog"], ["vehicle"] * 2 + ["animal"] * 2)
    expected = Combiner(kernel={"a": kernel.to_frame()}).fit_transform(named)
    assert_allclose(Combiner(cost={"a": kernel}).fit_transform(named), expected)


def test_unnamed_columns_need_an_explicit_order(Combiner, named):
    X = named.to_numpy()
    with pytest.raises(ValueError, match=r"not sorted.*for_labels"):
        Combiner(cost=[from_mapping(GROUPS), None]).fit(X)
    with pytest.raises(ValueError, match=r"rows for 6 labels.*for_labels"):
        Combiner(cost=from_hierarchy(GROUPS), member_sizes=[2, 4]).fit(X)
    found = Combiner(cost=[from_mapping(GROUPS).for_labels(list(GROUPS)), None]).fit_transform(X)
    assert_allclose(found, Combiner(cost={"a": FRAME}).fit_transform(named))


def test_unnamed_columns_follow_classes_with_a_labelled_cost_too(Combiner, proba):
    vectors, labels = np.random.default_rng(0).normal(size=(4, 3)), list("dcba")
    expected = Combiner(cost=from_embeddings(vectors)).fit_transform(proba)[:, ::-1]
    cost = from_embeddings(vectors[::-1], labels[::-1])
    assert_allclose(Combiner(cost=cost, classes=labels).fit_transform(proba), expected)


@pytest.mark.parametrize("fill", [3.0, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sparse_equals_dense(Combiner, fill, dtype):
    rng = np.random.default_rng(0)
    stored = (
        sparse.random(30, 40, 0.2, random_state=0) + sparse.eye(30, 40) + sparse.eye(30, 40, 10)
    )
    cost = Cost(stored.minimum(2), fill=fill)
    X = rng.dirichlet(np.ones(30), size=(6, 3)).astype(dtype)
    expected = Combiner(cost=cost.to_numpy()).fit_transform(X)
    combiner = Combiner(cost=cost).fit(X)
    assert_allclose(combiner.transform(X), expected, atol=1e-5)
    assert_allclose(combiner.transform(torch.tensor(X[:1])).numpy(), expected[:1], atol=1e-5)


def test_a_label_map_over_100000_labels_stays_small():
    rng = np.random.default_rng(0)
    X = np.hstack([rng.dirichlet(np.ones(n), 2) for n in (1000, 100_000)]).astype(np.float32)
    cost = [from_mapping({g: range(100 * g, 100 * g + 100) for g in range(1000)}), None]
    tracemalloc.start()
    found = WassersteinCombiner(cost=cost).fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert np.corrcoef(found[0].reshape(1000, 100).sum(axis=1), X[0, :1000])[0, 1] > 0.9


def test_entropy_rises_with_reg_and_mass_moves_to_neighbours():
    cost = from_embeddings({"auto": [1, 0.1], "car": [1, 0], "cat": [0, 1]})
    X = [[0.01, 0.9, 0.09] * 2]
    found = [
        WassersteinCombiner(cost=cost, reg=r).fit_transform(X)[0] for r in (1e-4, 0.01, 0.1, 1)
    ]
    assert (np.diff([-(p * np.log(p)).sum() for p in found]) > 0).all()
    assert found[2][0] > 0.4 > 0.1 > found[2][2]


@pytest.mark.parametrize("reg", [0.5, 0.05])
def test_plans_are_the_optimal_ones_to_the_result(named, reg):
    combiner = WassersteinCombiner(cost={"a": FRAME}, reg=reg, max_iter=5000, tol=1e-10).fit(named)
    result, plans = combiner.transform(named[3:4])[0], combiner.transport_plans(named, 3)
    for name, cost in (("a", FRAME.loc[list(GROUPS)].to_numpy()), ("b", 1 - np.eye(4))):
        member = named[name].iloc[3]
        assert (list(plans[name].index), list(plans[name])) == (list(member.index), list(FRAME))
        expected = ot.sinkhorn(
            member.to_numpy(), result, cost * 1.0, reg, numItermax=10**5, warn=False
        )
        assert_allclose(plans[name], expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"reg": 1e-4}, {"classes": list("dcba")}])
def test_the_columns_of_every_plan_sum_to_the_result(table, options):
    table[0, :4] = np.nan
    combiner = WassersteinCombiner(**options).fit(table)
    plans = combiner.transport_plans(table)
    assert list(plans) == [1, 2]
    for plan in plans.values():
        assert_allclose(plan.sum(), combiner.transform(table)[0], atol=1e-8)


def test_the_plans_of_a_mean_add_up_to_it(named):
    combiner = ArithmeticCombiner(cost={"a": FRAME}).fit(named)
    plans = combiner.transport_plans(named, -1)
    assert_allclose((plans["a"].sum() + plans["b"].sum()) / 2, combiner.transform(named)[-1])


def test_a_large_plan_shows_its_largest_flows():
    X = np.random.default_rng(0).dirichlet(np.full(3000, 0.01), size=(1, 2))
    combiner = WassersteinCombiner().fit(X)
    with pytest.raises(ValueError, match="top=15"):
        combiner.transport_plans(X)
    plan = combiner.transport_plans(X, top=4)[0]
    assert plan.shape == (4, 4)
    assert plan.index[0] in np.argsort(-X[0, 0])[:10]
    with pytest.raises(ValueError, match="row=1"):
        combiner.transport_plans(X, 1)


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
def test_combine_takes_one_row_or_several(Combiner, named, library):
    combiner = Combiner(cost={"a": FRAME}).fit(named)
    members, expected = [library(named[n].to_numpy()) for n in "ab"], combiner.transform(named)
    assert_allclose(np.asarray(combiner.combine(members)), expected)
    one = combiner.combine([member[5] for member in members])
    assert type(one) is type(members[0])
    assert_array_equal(one.shape, [4])
    assert_allclose(np.asarray(one), expected[5])
    with pytest.raises(ValueError, match=r"members of \[2, 4\] labels"):
        combiner.combine(members[::-1])
    with pytest.raises(ValueError, match="softmax"):
        combiner.combine([members[0], members[1] - 1])


def test_combine_aligns_frames_and_series(named):
    combiner = WassersteinCombiner(cost={"a": FRAME}).fit(named)
    turned = [named[name].iloc[:, ::-1] for name in "ab"]
    assert_allclose(combiner.combine(turned), combiner.transform(named))
    assert_allclose(
        combiner.combine([member.iloc[2] for member in turned]), combiner.transform(named)[2]
    )
    with pytest.raises(ValueError, match="was fitted on"):
        combiner.combine([turned[0].rename(columns=str.upper), turned[1]])


def test_a_forgotten_cost_or_a_misspelt_label_is_refused(Combiner, named):
    with pytest.raises(ValueError, match=r"Only member 'a'.*Give it a cost"):
        Combiner().fit(named)
    misspelt = pd.concat({"a": named["b"], "b": named["b"].rename(columns={"cat": "Cat"})}, axis=1)
    with pytest.raises(ValueError, match="only in case"):
        Combiner().fit(misspelt)
    combiner = Combiner(classes=[*FRAME.index, *FRAME], missing_labels="impossible")
    assert len(combiner.fit(named).classes_) == 6


def test_token_ids_need_not_cover_the_kernel(proba):
    combiner = ArithmeticCombiner(kernel=np.ones((4, 9))).fit(proba, np.arange(40) % 3 * 2)
    assert_array_equal(combiner.classes_, range(9))
    with pytest.raises(ValueError, match="classes="):  # these may be three of 1 to 4
        ArithmeticCombiner(kernel=np.ones((4, 4))).fit(proba, np.arange(40) % 3 + 1)
