import numpy as np
import ot
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import GridSearchCV

from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner
from skens.costs import from_attributes, from_cooccurrence

NAMES = ["sea", "hill", "town"]
HAS = pd.DataFrame(
    [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 1]],
    index=["zebra", "tiger", "boar"],
    columns=["stripes", "hooves", "hunts", "tusks"],
)


def scores(Y, skill, seed):
    noise = np.random.default_rng(seed).normal(size=Y.shape)
    return expit(skill * (skill * (Y - 0.5) + noise))


@pytest.fixture
def Y():
    return (np.random.default_rng(0).random((300, 3)) < [0.5, 0.3, 0.2]).astype(int)


@pytest.fixture
def X(Y):
    return np.stack([scores(Y, skill, seed) for seed, skill in enumerate([2, 1.5, 1], 1)], axis=1)


def test_the_means_and_the_vote_stay_unnormalised(X, Y):
    flat = X.reshape(300, -1)
    assert_allclose(ArithmeticCombiner().fit_transform(flat, Y), X.mean(1))
    assert_allclose(GeometricCombiner(multilabel=True).fit_transform(X), X.prod(1) ** (1 / 3))
    assert_allclose(MajorityCombiner().fit_transform(flat, Y), (X > 0.5).mean(1))


@pytest.mark.parametrize("reg_m", [None, 0.7])
def test_the_barycenter_is_pots_unbalanced_one(X, Y, reg_m):
    cost, weights = from_cooccurrence(Y), np.array([0.2, 0.3, 0.5])
    combiner = WassersteinCombiner(
        cost=cost, reg=0.3, reg_m=reg_m, weights=weights, max_iter=2000, tol=1e-10
    )
    found = combiner.fit(X, Y).transform(X[:3])
    for row, result in zip(X[:3], found, strict=True):
        expected = ot.unbalanced.barycenter_unbalanced(
            row.T, cost.to_numpy(), 0.3, reg_m or 2.0, weights=weights, stopThr=1e-13
        )
        assert_allclose(result, expected, atol=1e-7)


def test_predict_proba_clips_at_one_and_transform_does_not():
    combiner = WassersteinCombiner(multilabel=True, kernel=np.full((2, 1), 3.0))
    X = [[1.0, 1.0]]
    combiner.fit(X)
    assert combiner.transform(X)[0, 0] > 1 == combiner.predict_proba(X)[0, 0]


@pytest.mark.parametrize("threshold", [0.3, [0.2, 0.5, 0.9], {0: 0.2, 2: 0.9}])
def test_threshold(Combiner, X, Y, threshold):
    combiner = Combiner(threshold=threshold).fit(X, Y)
    expected = combiner.transform(X) > (threshold if np.isscalar(threshold) else [0.2, 0.5, 0.9])
    assert_array_equal(combiner.predict(X), expected)
    assert_array_equal(combiner.predict(torch.tensor(X)).numpy(), expected)


def test_outputs_line_up_with_the_columns_of_y(Combiner, X, Y):
    expected = Combiner(cost=from_cooccurrence(Y)).fit_transform(X, Y)
    cost, frame = from_cooccurrence(Y, NAMES), pd.DataFrame(Y, columns=NAMES)
    named = pd.concat({at: pd.DataFrame(X[:, at], columns=NAMES) for at in range(3)}, axis=1)
    backwards = from_cooccurrence(frame.iloc[:, ::-1])
    for table, y, given in [
        (X, Y, cost),
        (X, frame, backwards),
        (named.iloc[:, ::-1], frame, cost),
    ]:
        combiner = Combiner(cost=given).fit(table, y)
        assert list(combiner.classes_) == NAMES
        assert_allclose(combiner.transform(table), expected)
    with pytest.raises(ValueError, match="columns of y could be"):
        Combiner(cost=backwards).fit(named, Y)


def test_score_aligns_the_columns_of_y(X, Y):
    combiner = ArithmeticCombiner(multilabel=True, classes=NAMES).fit(X)
    expected = ArithmeticCombiner().fit(X, Y).score(X, Y)
    assert combiner.score(X, pd.DataFrame(Y, columns=NAMES)) == expected


def test_a_label_that_a_member_lacks_is_no_vote_against_it(Combiner):
    a = pd.DataFrame([[0.9, 0.8], [0.9, 0.8]], columns=["hill", "sea"])
    b = pd.DataFrame([[0.8, 0.7], [np.nan, np.nan]], columns=["sea", "town"])
    table = pd.concat({"a": a, "b": b}, axis=1)
    assert_array_equal(Combiner(multilabel=True).fit(table).predict(table), [[1, 1, 1], [1, 1, 0]])


def test_scores_that_are_all_zero(Combiner):
    X = np.array([[0.0, 0.0, 0.0, 0.0], [0.0, 0.0, 1.0, 0.0]])
    found = Combiner(multilabel=True, member_sizes=2).fit_transform(X)
    assert np.isfinite(found).all()
    assert found[0].max() < 1e-30


@pytest.mark.parametrize("options", [{"tune": True}, {"tune": True, "learn_cost": True}])
@pytest.mark.parametrize("Combiner", [ArithmeticCombiner, WassersteinCombiner])
def test_tuning_finds_the_useless_member(Combiner, options, X, Y):
    X[:, 2] = scores(Y[::-1], 4, 9)
    plain, tuned = (Combiner(**o).fit(X[:150], Y[:150]).transform(X[150:]) for o in ({}, options))
    assert average_precision_score(Y[150:], tuned) > average_precision_score(Y[150:], plain) + 0.05
    assert log_loss(Y[150:].ravel(), tuned.ravel()) < 0.8 * log_loss(Y[150:].ravel(), plain.ravel())


def test_a_grid_search_scores_multilabel_combiners(X, Y):
    grid = {"weights": [[1, 1, 1], [0, 0, 1]]}
    search = GridSearchCV(WassersteinCombiner(), grid, scoring="average_precision", cv=2).fit(X, Y)
    assert search.best_params_ == {"weights": [1, 1, 1]}


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"multilabel": True}, 1, "Set member_sizes"),
        ({"multilabel": True, "classes": ["a", "b"]}, 1, "members of 2 labels don't fill"),
        ({"multilabel": True, "member_sizes": 3}, 100, "row 0 of member 0.*percentages"),
        ({"multilabel": True, "member_sizes": 3, "threshold": [0.1]}, 1, "each of the 3 labels"),
        ({"multilabel": True, "member_sizes": 3, "threshold": {"a": 1}}, 1, "the keys"),
        ({"member_sizes": 3}, 1, "multilabel=True"),
    ],
)
def test_bad_input(Combiner, X, options, change, message):
    with pytest.raises(ValueError, match=message):
        Combiner(**options).fit(change * X.reshape(300, -1))


def test_a_threshold_for_exclusive_labels_is_refused(table):
    with pytest.raises(ValueError, match=r"threshold=0\.3 is for multi-label"):
        ArithmeticCombiner(threshold=0.3).fit(table)


@pytest.fixture
def animals():
    y = np.random.default_rng(0).choice(HAS.index, 300)
    return [scores(HAS.loc[y].to_numpy(), 1.2, seed) for seed in (1, 2)], y


def test_attributes_reach_classes_through_the_kernel(animals):
    (a, b), _ = animals
    X, kernel = np.hstack([a, b]), (HAS.T / HAS.sum(axis=1)).sort_index(axis=1).to_numpy()
    carried = (a + b) @ kernel
    combiner = ArithmeticCombiner(kernel=from_attributes(HAS)).fit(X)
    assert_allclose(combiner.transform(X), carried / carried.sum(axis=1, keepdims=True))
    assert_array_equal(combiner.predict(X), np.sort(HAS.index)[carried.argmax(axis=1)])
    raw = WassersteinCombiner(kernel=kernel, multilabel=True, reg=0.3, reg_m=2).fit_transform(X)
    found = WassersteinCombiner(cost=from_attributes(HAS)).fit_transform(X)
    assert_allclose(found, raw / raw.sum(axis=1, keepdims=True))


def test_the_likelihood_is_bernoullis_and_joins_other_members(animals):
    (a, _), _ = animals
    has = HAS.sort_index().to_numpy()
    posterior = softmax(np.log(a) @ has.T + np.log1p(-a) @ (1 - has.T), axis=1)
    fine = np.random.default_rng(0).dirichlet(np.ones(3), 300)
    combiner = WassersteinCombiner(cost=[from_attributes(HAS, likelihood=True), None])
    expected = WassersteinCombiner().fit_transform(np.hstack([posterior, fine]))
    assert_allclose(combiner.fit_transform(np.hstack([a, fine])), expected, atol=1e-6)


def test_a_table_of_attributes_is_learned(animals):
    members, y = animals
    X = np.hstack(members)
    combiner = GeometricCombiner(multilabel=True, member_sizes=4, learn_cost=True).fit(X, y)
    assert_array_equal(combiner.costs_[0].to_frame()[HAS.index].T > 0.5, HAS == 1)
    assert combiner.score(X, y) > 0.8
