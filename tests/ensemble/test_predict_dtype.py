"""The type in which nets and ensembles predict."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression
from torch import nn

from skens import (
    GradientBoostingClassifier,
    NetClassifier,
    NetRegressor,
    VotingClassifier,
    VotingRegressor,
    WassersteinCombiner,
)
from tests.helpers import ENSEMBLES, Net, Net64, classifier, weights_of

SEEN = []


def note(x):
    SEEN.append(x.dtype)
    return x


def types_in(action, X):
    """The type of each forward pass that `action` takes, and its result."""
    SEEN.clear()
    result = action(X)
    return list(SEEN), result


class Convolves(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.filter = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        return super().forward(self.filter(x[:, None])[:, 0])


@pytest.mark.parametrize("cls", ENSEMBLES)
def test_every_strategy_predicts_in_float32_in_one_pass(cls, blobs):
    X, y = blobs
    classifies = is_classifier(cls())
    net = (NetClassifier if classifies else NetRegressor)(Net, module__end=note, max_epochs=1)
    ensemble = cls(net, 2, random_state=0).fit(X, y if classifies else X[:, :3] + 1e9)
    for method in ("transform", "predict_proba" if classifies else "predict"):
        seen, expected = types_in(getattr(ensemble, method), X)
        assert (seen, expected.dtype) == ([torch.float64], np.float64)
        for vectorize, n_passes in (("auto", 1), (False, 2)):
            narrow = copy.copy(ensemble).set_params(predict_dtype="float32", vectorize=vectorize)
            seen, found = types_in(getattr(narrow, method), X)
            assert seen == [torch.float32] * n_passes
            assert found.dtype == (np.float32 if classifies else np.float64)
            assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("module", "by_default"),
    [(Net, torch.float64), (Net64, torch.float64), (Convolves, torch.float32)],
)
def test_a_net_predicts_in_the_type_that_is_set(blobs, module, by_default):
    X, y = blobs
    net = NetClassifier(module, module__end=note, max_epochs=1).fit(X, y)
    own, expected = net.module_.out.weight.dtype, net.predict_proba(X)
    for name, dtype in ("float32", torch.float32), ("float64", torch.float64), ("auto", by_default):
        seen, proba = types_in(net.set_params(predict_dtype=name).predict_proba, X)
        assert (set(seen), proba.dtype) == ({dtype}, "float64" if name == "auto" else name)
        assert_allclose(proba, expected, atol=1e-6)
        assert net.module_.out.weight.dtype == own


def test_an_ensemble_leaves_the_type_to_its_nets_unless_it_sets_one(blobs):
    X, y = blobs
    net = NetClassifier(Net, module__end=note, max_epochs=1, predict_dtype="float32")
    ensemble = VotingClassifier(net, 3).fit(X, y)
    seen, proba = types_in(ensemble.predict_proba, X)
    assert (seen, proba.dtype) == ([torch.float32], np.float32)
    ensemble.estimators_[2].set_params(predict_dtype="auto")
    assert types_in(ensemble.predict, X)[0] == [torch.float32, torch.float64]
    assert types_in(ensemble.set_params(predict_dtype="float64").predict, X)[0] == [torch.float64]
    ensemble.set_params(predict_dtype="auto", estimator__predict_dtype="auto").partial_fit(X, y)
    assert types_in(ensemble.predict, X)[0] == [torch.float64]


@pytest.mark.parametrize("combiner", [None, WassersteinCombiner()])
def test_float32_with_plain_nets_other_members_and_several_batches(blobs, combiner):
    X, y = blobs
    net, many = classifier(max_epochs=1), np.tile(X, (10, 1))
    members = [("a", net), ("b", net), ("linear", LogisticRegression())]
    for estimator in (members[:2], members):
        ensemble = VotingClassifier(estimator, combiner=combiner).fit(X, y)
        expected = ensemble.predict_proba(many)
        found = ensemble.set_params(predict_dtype="float32").predict_proba(many)
        assert found.dtype == ensemble.predict_members(X).dtype == np.float32
        assert_allclose(found, expected, atol=1e-4)


def test_float32_reaches_variances_and_stages(blobs):
    X, y = blobs
    net = NetRegressor(Net, module__n_outputs=2, module__end=note, distribution="normal")
    vote = VotingRegressor(net.set_params(max_epochs=1), 2).fit(X, X[:, 0])
    boost = GradientBoostingClassifier(classifier(module__end=note, max_epochs=1), 2).fit(X, y)
    for model, action in (
        (vote, lambda X: vote.predict(X, return_std=True)),
        (vote.estimators_[0], lambda X: vote.estimators_[0].predict(X, return_std=True)),
        (boost, lambda X: list(boost.staged_predict_proba(X))),
    ):
        expected = action(X)
        model.set_params(predict_dtype="float32")
        seen, found = types_in(action, X)
        assert set(seen) == {torch.float32}
        assert_allclose(found, expected, atol=1e-5)


def test_training_does_not_depend_on_it(blobs, tmp_path):
    def weights(name, **options):
        net = NetClassifier(Net64, max_epochs=1, predict_dtype=name)
        boost = GradientBoostingClassifier(net, 2, predict_dtype=name, random_state=0, **options)
        return weights_of(boost.fit(*blobs).estimators_[1])

    expected = weights("auto", checkpoint_dir=tmp_path)
    assert_array_equal(weights("float32"), expected)
    assert_array_equal(weights("float32", checkpoint_dir=tmp_path), expected)  # which resumes


class Insists(Net):
    def forward(self, x):
        return super().forward(x.float())


class OwnInfer(NetClassifier):
    def infer(self, x, **options):
        return super().infer(x, **options)


@pytest.mark.parametrize(
    ("net", "cause"), [(NetClassifier(Insists), "module fails"), (OwnInfer(Net), "overrides infer")]
)
def test_a_type_that_cannot_be_applied_is_refused(blobs, net, cause):
    X, y = blobs
    ensemble = VotingClassifier(net.set_params(max_epochs=1), 2).fit(X, y)
    for model in (ensemble.estimators_[0], ensemble):
        expected = model.predict_proba(X)
        with pytest.raises(ValueError, match=f"predict_dtype='float64'.*{cause}.*'auto'"):
            model.set_params(predict_dtype="float64").predict(X)
        with pytest.raises(ValueError, match=r"predict_dtype='float23'.*Did you mean 'float32'"):
            model.set_params(predict_dtype="float23").predict(X)
        found = model.set_params(predict_dtype="float32").predict_proba(X)
        assert_allclose(found, expected, atol=1e-6)


def test_a_pickle_without_the_parameter_takes_it(blobs):
    X, y = blobs
    ensemble = VotingClassifier(NetClassifier(Net, max_epochs=1), 2).fit(X, y)
    for model in (ensemble.estimators_[0], ensemble):
        del model.predict_dtype
        loaded = pickle.loads(pickle.dumps(model))
        assert loaded.predict_proba(X).dtype == np.float64
        assert loaded.set_params(predict_dtype="float32").predict_proba(X).dtype == np.float32
