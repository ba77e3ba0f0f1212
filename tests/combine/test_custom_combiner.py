"""Combiners that are written outside the package, from public names alone."""

import inspect
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import skens
from skens.base import BaseCombiner
from tests.helpers import Net, classifier


@dataclass(eq=False, repr=False, kw_only=True)
class PowerMean(BaseCombiner):
    """The weighted power mean of the members' probabilities."""

    power: float = 2.0

    def pool(self, proba, weights):
        return (weights * proba**self.power).sum(1) ** (1 / self.power)


class PlainPowerMean(BaseCombiner):
    """The same, with a constructor that offers only some of the base's parameters."""

    def __init__(self, power=2.0, *, weights=None, tune=False):
        super().__init__(weights=weights, tune=tune)
        self.power = power

    def pool(self, proba, weights):
        return (weights * proba**self.power).sum(1) ** (1 / self.power)


@pytest.fixture(params=[PowerMean, PlainPowerMean])
def Custom(request):
    return request.param


@pytest.fixture
def y(proba):
    """Labels that only the first member knows anything about."""
    return np.array([np.random.default_rng(i).choice(4, p=p) for i, p in enumerate(proba[:, 0])])


def normalized(scores):
    return scores / scores.sum(axis=1, keepdims=True)


def test_it_is_short(Custom):
    assert len(inspect.getsourcelines(Custom)[0]) <= 30


def test_pool_gets_the_members_and_their_weights(Custom, proba):
    weights = np.array([0.5, 0.3, 0.2])
    combiner = Custom(power=3, weights=weights).fit(proba)
    assert_allclose(combiner.transform(proba), normalized((weights @ proba**3) ** (1 / 3)))
    proba[:, 1] = np.nan
    expected = normalized((weights[::2] @ proba[:, ::2] ** 3) ** (1 / 3))
    assert_allclose(combiner.transform(proba), expected)
    assert_allclose(combiner.transform(torch.tensor(proba)), expected)


@pytest.mark.parametrize(
    "settings", [{"kernel": np.tri(4, 5)}, {"multilabel": True}, {"classes": list("dbca")}]
)
def test_the_parameters_of_the_base_apply(proba, settings):
    expected = skens.ArithmeticCombiner(**settings).fit_transform(proba)
    assert_allclose(PowerMean(power=1, **settings).fit_transform(proba), expected)


@pytest.mark.filterwarnings("ignore:X is not a table of members")
def test_check_estimator(Custom):
    check_estimator(Custom(power=3), on_skip=None)


def test_tuning(Custom, proba, y):
    plain, tuned = Custom().fit(proba, y), Custom(tune=True).fit(proba, y)
    assert tuned.weights_.argmax() == 0
    assert log_loss(y, tuned.predict_proba(proba)) < log_loss(y, plain.predict_proba(proba))


def test_grid_search_and_compare(Custom, table, y):
    search = GridSearchCV(Custom(), {"power": [0.5, 4]}, cv=2, scoring="neg_log_loss").fit(table, y)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    report = skens.compare(table, y, combiners={"custom": Custom(power=1)})
    assert report.loc["custom", "log_loss_diff"] == 0


@pytest.mark.parametrize("tune", [False, True])
def test_in_an_ensemble_saved_and_exported(Custom, tune, blobs, tmp_path):
    X, y = blobs
    combiner = Custom(power=3, tune=tune)
    ensemble = skens.VotingClassifier(classifier(), n_estimators=2, combiner=combiner).fit(X, y)
    expected = ensemble.predict_proba(X)
    if not tune:
        members = ensemble.transform(X).reshape(len(X), 2, -1)
        assert_allclose(expected, normalized((members**3).mean(1) ** (1 / 3)), atol=1e-6)
    skens.save(ensemble, tmp_path / "model.skens")
    loaded = skens.load(tmp_path / "model.skens", trusted=[Custom, Net])
    assert_allclose(loaded.predict_proba(X), expected)
    module = pickle.loads(pickle.dumps(loaded.to_torch()))
    found = module(torch.tensor(X, dtype=torch.float32))
    assert_allclose(found.detach(), expected, atol=1e-5)


def test_the_exported_module_keeps_its_parameters(table):
    combiner = PowerMean(power=3).fit(table)
    module, expected = combiner.to_torch(), combiner.transform(table)
    combiner.set_params(power=1)
    assert_allclose(module(torch.tensor(table)), expected)


def test_a_subclass_of_a_public_combiner_can_extend_pool(Combiner, table):
    class Squared(Combiner):
        def pool(self, proba, weights):
            return super().pool(proba, weights) ** 2

    expected = normalized(Combiner().fit_transform(table) ** 2)
    combiner = Squared().fit(table)
    assert_allclose(combiner.transform(table), expected)
    assert_allclose(combiner.to_torch()(torch.tensor(table)), expected, atol=1e-8)


@pytest.mark.parametrize("Base", [skens.GeometricCombiner, skens.WassersteinCombiner])
def test_a_subclass_that_extends_the_private_combine_method_still_tunes(Base, table, y):
    calls = []

    class Extended(Base):
        def _combine(self, members, weights):
            calls.append(type(weights))
            return super()._combine(members, weights)

    expected = Base(tune=True).fit_transform(table, y)
    assert_allclose(Extended(tune=True).fit_transform(table, y), expected)
    assert set(calls) == {np.ndarray, torch.Tensor}


def test_mistakes_in_pool_are_named(table, y):
    class WrongAxis(BaseCombiner):
        def pool(self, proba, weights):
            return (weights * proba).sum(0)

    class NumpyOnly(BaseCombiner):
        def pool(self, proba, weights):
            return np.median(proba, axis=1)

    with pytest.raises(TypeError, match=r"abstract.*pool"):
        BaseCombiner()
    with pytest.raises(ValueError, match=r"WrongAxis\.pool returned the shape \(3, 4\).*axis 1"):
        WrongAxis().fit(table[:3])
    assert NumpyOnly().fit_transform(table).shape == (40, 4)
    with pytest.raises(TypeError, match=r"NumpyOnly\.pool fails on tensors"):
        NumpyOnly(tune=True).fit(table, y)
