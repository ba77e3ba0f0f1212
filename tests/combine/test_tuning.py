import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.metrics import log_loss

from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner
from skens.costs import from_graph, from_mapping

TUNABLE = [ArithmeticCombiner, GeometricCombiner, WassersteinCombiner]
GIVEN, NEW = slice(400), slice(400, None)


def member(y, n_labels, skill, seed):
    """Calibrated probabilities, from noisy evidence for each label."""
    noise = np.random.default_rng(seed).normal(size=(len(y), n_labels))
    return softmax(skill * (skill * np.eye(n_labels)[y] + noise), axis=1)


@pytest.fixture
def y():
    return np.random.default_rng(0).integers(4, size=2000)


def loss(combiner, X, y):
    return log_loss(y[NEW], combiner.fit(X[GIVEN], y[GIVEN]).predict_proba(X[NEW]))


@pytest.mark.parametrize("Combiner", TUNABLE)
def test_tuning_corrects_overconfidence_zeros_and_a_useless_member(Combiner, y):
    a, b = member(y, 4, 1.5, 1), member(y, 4, 1.2, 2)
    harsh = softmax(4 * np.log(b), axis=1).round(2)
    X = np.hstack([a, harsh, member(y[::-1], 4, 2, 3)])
    best = log_loss(y[NEW], softmax(np.log(a * b), axis=1)[NEW])
    assert loss(Combiner(), X, y) > 1.3 * best
    assert loss(Combiner(tune=True), X, y) < 1.13 * best


@pytest.mark.parametrize("Combiner", TUNABLE)
def test_few_labels_change_little(Combiner, y):
    X = np.hstack([member(y, 4, 1.5, 1), member(y, 4, 1.5, 2), member(y[::-1], 4, 1.5, 3)])
    few, many = (Combiner(tune=True, classes=range(4)).fit(X[:n], y[:n]) for n in (2, 400))
    assert few.weights_.min() > 0.15 > many.weights_[2] / many.calibration_.temperatures[2]
    assert log_loss(y, few.transform(X)) < 1.15 * log_loss(y, Combiner().fit_transform(X))


def test_tuning_learns_a_systematic_confusion(y):
    X = np.hstack([member(np.array([1, 0, 2, 3])[y], 4, 3, 1), member(y, 4, 0.5, 2)])
    combiner = GeometricCombiner(tune=True).fit(X[GIVEN], y[GIVEN])
    assert combiner.score(X[NEW], y[NEW]) > 0.9


def test_a_confusion_is_learned_from_fewer_rows_than_columns(y):
    swapped = member(np.array([1, 0, 2, 3])[y], 40, 4, 1)
    X = np.hstack([swapped, member(y, 40, 0.5, 2)])
    combiner = GeometricCombiner(tune=True, classes=range(40)).fit(X[:60], y[:60])
    assert combiner.score(X[NEW], y[NEW]) > 0.9


@pytest.mark.parametrize("Combiner", TUNABLE)
@pytest.mark.parametrize("n_labels", [5, 300])
def test_the_passes_do_not_grow_with_the_labels(Combiner, n_labels):
    rows_seen = []

    class Counting(Combiner):
        def pool(self, proba, weights):
            rows_seen.append(len(proba) * getattr(proba, "requires_grad", False))
            return super().pool(proba, weights)

    y = np.random.default_rng(0).integers(n_labels, size=100)
    X = np.hstack([softmax(2 * np.log(member(y, n_labels, 1.7, seed)), 1) for seed in range(3)])
    tuned = Counting(tune=True, classes=range(n_labels)).fit(X, y)
    assert sum(rows_seen) / len(y) < 20
    losses = [
        log_loss(y, each.transform(X), labels=range(n_labels))
        for each in (tuned, Combiner().fit(X))
    ]
    assert losses[0] < losses[1]


@pytest.mark.parametrize("weight", [1e-12, 1e12])
def test_tuning_takes_sample_weights_of_any_size(weight, y):
    X = np.hstack([member(y, 4, 1.5, 1), member(y[::-1], 4, 1.5, 2)])
    combiner = GeometricCombiner(tune=True).fit(X[GIVEN], y[GIVEN], np.full(400, weight))
    effect = combiner.weights_ / combiner.calibration_.temperatures
    assert effect[1] / effect[0] == pytest.approx(1 if weight < 1 else 0, abs=0.2)


def test_tuning_fits_reg_alike_for_sparse_and_dense_costs():
    rng = np.random.default_rng(0)
    y = rng.integers(140, size=120)
    X = np.hstack([member((y + rng.integers(-1, 2, 120)) % 140, 140, 4, seed) for seed in (1, 2)])
    cost = from_graph([(at, (at + 1) % 140) for at in range(140)], max_distance=2)
    sparse, dense = (
        WassersteinCombiner(cost=c, reg=0.3, max_iter=1, classes=range(140), tune=True).fit(X, y)
        for c in (cost, cost.to_numpy())
    )
    assert cost.is_sparse
    assert sparse.reg_ > 0.5
    assert sparse.reg_ == pytest.approx(dense.reg_, rel=0.02)


@pytest.mark.parametrize("Combiner", TUNABLE)
def test_a_member_without_weight_changes_nothing(Combiner, y):
    X = np.hstack([member(y, 4, 1.5, seed) for seed in (1, 2, 3)])[:100]
    expected = Combiner(tune=True).fit_transform(X[:, :8], y[:100])
    found = Combiner(tune=True, weights=[1, 1, 0]).fit_transform(X, y[:100])
    assert_allclose(found, expected, atol=0.01)
    X[:, 8:] = np.nan
    assert_allclose(Combiner(tune=True).fit_transform(X, y[:100]), expected, atol=0.01)


@pytest.mark.parametrize("option", ["tune", "learn_cost"])
def test_rows_of_weight_zero_are_ignored(option, y):
    X = np.hstack([member(y, 4, 1.5, seed) for seed in (1, 2)])[:200]
    weights = np.arange(200) < 100
    found = [
        GeometricCombiner(**{option: True}).fit(X, labels, sample_weight=weights).transform(X)
        for labels, weights in [
            (y[:200], weights),
            (np.where(weights, y[:200], 0), weights),
            (np.where(weights, y[:200], 0), None),
        ]
    ]
    assert_allclose(found[0], found[1], atol=0.02)
    assert np.abs(found[0] - found[2]).max() > 0.2


def test_a_tuned_combiner_follows_names_types_and_pickles(y):
    labels = np.array(list("dcba"))
    X = np.hstack([member(y, 4, 1.5, seed) for seed in (1, 2)])[:200]
    plain = WassersteinCombiner(tune=True).fit_transform(X, y[:200])
    with torch.inference_mode():
        combiner = WassersteinCombiner(tune=True, classes=labels).fit(X, labels[y[:200]])
    combiner = pickle.loads(pickle.dumps(combiner))
    assert_allclose(combiner.transform(X), plain[:, ::-1], atol=0.01)
    tensor = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    found = combiner.transform(tensor)
    found[:, 0].sum().backward()
    assert tensor.grad.isfinite().all()
    assert_allclose(found.detach().numpy(), combiner.transform(X), atol=1e-5)


@pytest.mark.parametrize("tune", [False, True])
def test_an_unknown_taxonomy_is_learned(tune, y):
    codes = pd.DataFrame(member(np.array([1, 0, 0, 1])[y], 2, 3, 1), columns=["x", "y"])
    X = pd.concat({"codes": codes, "fine": pd.DataFrame(member(y, 4, 1, 2))}, axis=1)
    known = WassersteinCombiner(cost={"codes": from_mapping({"x": [1, 2], "y": [0, 3]})}, tune=tune)
    learned = WassersteinCombiner(learn_cost=True, tune=tune)
    assert loss(learned, X, y) < 1.1 * loss(known, X, y)
    frame = learned.costs_[0].to_frame()
    assert_allclose(frame.loc[["x", "y"]], [[0, 0.5, 0.5, 0], [0.5, 0, 0, 0.5]], atol=0.07)


def test_a_calibrated_member_is_not_blurred_by_its_learned_cost(Combiner, y):
    X = member(y, 4, 1.5, 1)
    assert Combiner(learn_cost=True).fit(X, y).costs_[0].to_numpy().diagonal().min() > 0.85


def test_the_given_cost_is_the_prior_until_the_rows_outweigh_it(y):
    X, wrong = member(y // 2, 2, 3, 1), from_mapping({0: [2, 3], 1: [0, 1]})
    few, many = (
        ArithmeticCombiner(cost=wrong, learn_cost=True).fit(X[:n], y[:n]).costs_[0].to_numpy()
        for n in (4, 2000)
    )
    assert few[0, 2:].sum() > 0.6
    assert many[0, :2].sum() > 0.9


@pytest.mark.parametrize(
    ("skills", "message"), [((9, 9), "members are right on all"), ((1, 9, 1), "member 1 is right")]
)
def test_training_rows_are_noticed(skills, message, y):
    X = np.hstack([member(y[:80], 4, skill, seed) for seed, skill in enumerate(skills)])
    with pytest.warns(UserWarning, match=f"{message}.*training rows.*cv="):
        combiner = GeometricCombiner(tune=True).fit(X, y[:80])
    assert combiner.predict_proba(X).min() > 1e-9


def test_a_coarse_member_that_is_always_right_is_no_sign_of_training_rows(y):
    X = np.hstack([member(y[:80] // 2, 2, 9, 1), member(y[:80], 4, 1, 2)])
    cost = [from_mapping({0: [0, 1], 1: [2, 3]}), None]
    assert_array_equal(GeometricCombiner(cost=cost, tune=True).fit(X, y[:80]).member_sizes_, [2, 4])


def test_what_cannot_be_learned_is_refused(table):
    for option in ("tune", "learn_cost"):
        with pytest.raises(ValueError, match=f"{option}=True.*requires y"):
            GeometricCombiner(**{option: True}).fit(table)
    with pytest.raises(ValueError, match="tune=False"):
        MajorityCombiner(tune=True).fit(table, np.arange(40) % 4)
    with pytest.raises(ValueError, match="tune='yes'"):
        GeometricCombiner(tune="yes").fit(table)
    with pytest.raises(ValueError, match="sample_weight has shape"):
        GeometricCombiner(tune=True).fit(table, np.arange(40) % 4, sample_weight=[1])
    with pytest.raises(ValueError, match="6,000 x 6,000"):
        GeometricCombiner(learn_cost=True, classes=range(6000)).fit(np.eye(2, 6000), [0, 1])
