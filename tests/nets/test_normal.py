"""NetRegressor(distribution="normal")."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.exceptions import NotFittedError
from skorch.callbacks import EpochScoring
from skorch.dataset import ValidSplit
from torch import nn

from skens import NetRegressor, VotingRegressor
from skens.nets import MLP, SoftTree
from tests.helpers import Net, regressor


def normal(module=MLP, **options):
    sizes = {"module__n_outputs": 2} if module is Net else {}
    return NetRegressor(module, **{"distribution": "normal", "random_state": 0, **sizes, **options})


@pytest.mark.parametrize("module", [MLP, SoftTree])
def test_it_learns_each_targets_noise_in_its_units(module):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1500, 1))
    mean = np.hstack([1e9 + 1e3 * X, 1e-4 * X**2])
    std = np.hstack([1e3 * (0.5 + 0.3 * X), 1e-4 * (0.5 - 0.3 * X)])
    net = normal(module, max_epochs=25).fit(X, rng.normal(mean, std))
    found, spread = net.predict(X, return_std=True)
    assert_array_equal(found, net.predict(X))
    assert (np.abs((found - mean) / std).mean(axis=0) < 0.15).all()
    assert (np.abs(spread / std - 1).mean(axis=0) < 0.1).all()


def test_the_output_convention_and_the_recorded_loss(plane):
    X, y = plane
    module = nn.Linear(6, 2)
    net = normal(module, max_epochs=1, lr=0).fit(X, y)
    mean, raw = module(torch.tensor(X).float()).detach().numpy().T
    found, std = net.predict(X, return_std=True)
    assert_allclose(found, mean, atol=1e-5)
    assert_allclose(std, np.logaddexp(0, raw) + 1e-3, rtol=1e-5)
    loss = -norm.logpdf(y, found, std).mean() - np.log(2 * np.pi) / 2
    assert net.history[-1, "train_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("shape", [(120,), (120, 1)])
def test_both_results_take_the_shape_of_y(plane, shape):
    X, y = plane
    net = pickle.loads(pickle.dumps(normal(max_epochs=1).fit(X, y.reshape(shape))))
    assert [part.shape for part in net.predict(X[:1], return_std=True)] == [(1, *shape[1:])] * 2


def test_weights_reach_the_variance():
    X, y = np.zeros((200, 1)), np.tile([-1.0, 1.0, -3.0, 3.0], 50)
    sizes = {"module__in_features": 1, "module__out_features": 2}
    net = normal(nn.Linear, max_epochs=150, batch_size=-1, lr=0.1, **sizes)
    std = net.fit(X, y, sample_weight=np.tile([7, 7, 1, 1], 50)).predict(X[:1], return_std=True)[1]
    assert std**2 == pytest.approx((7 * 1 + 9) / 8, rel=0.05)


def test_the_variance_factor(plane):
    X, y = plane
    nets = [normal(max_epochs=2, variance_factor=each).fit(X, y) for each in (1, 4, "auto")]
    (mean, std), wider, automatic = (net.predict(X, return_std=True) for net in nets)
    assert_allclose(wider, [mean, 2 * std])
    factor = nets[2].variance_factor_
    assert 1.2 < factor <= 3
    assert_allclose(automatic, [mean, factor**0.5 * std])
    assert nets[2].partial_fit(X[:5], y[:5]).variance_factor_ == factor
    assert normal().partial_fit(X[:5], y[:5]).variance_factor_ == 1
    assert normal(max_epochs="auto").fit(X, y).variance_factor_ == 1
    more = normal(max_epochs=0).fit(np.tile(X, (100, 1)), np.tile(y, 100))
    assert 1 < more.variance_factor_ < 1 + (factor - 1) / 3


def test_only_the_automatic_decay_spares_the_biases(plane):
    net = normal(max_epochs=1).fit(*plane)
    names = {weights: name for name, weights in net.module_.named_parameters()}
    found = {
        (names[weights].endswith("bias"), group["weight_decay"])
        for group in net.optimizer_.param_groups
        for weights in group["params"]
    }
    assert found == {(True, 0), (False, net.weight_decay_)}
    assert net.weight_decay_ > 0
    net.set_params(optimizer__weight_decay=0.5).partial_fit(*plane)
    assert {group["weight_decay"] for group in net.optimizer_.param_groups} == {0.5}


def test_a_constant_target(plane):
    mean, std = normal().fit(plane[0], np.full(120, 5.0)).predict(plane[0], return_std=True)
    assert_allclose(mean, 5, atol=1e-3)
    assert ((std > 0) & (std < 5e-3)).all()


def test_scoring_callbacks_see_the_means(plane):
    net = normal(max_epochs=20, train_split=ValidSplit(4), callbacks=[EpochScoring("r2", False)])
    assert net.fit(*plane).history[-1, "r2"] > 0.8


class Laplace(nn.Module):
    def forward(self, mean, y, variance):
        scale = (variance / 2).sqrt()
        return ((y - mean).abs() / scale + scale.log()).mean()


def test_a_criterion_of_ones_own_and_a_tuple(plane):
    net = normal(Net, module__end=lambda x: (x, x.sum()), criterion=Laplace, max_epochs=30, lr=0.03)
    assert net.fit(*plane).score(*plane) > 0.8


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (normal(distribution="Normal"), "distribution='Normal'.*Did you mean 'normal'"),
        (normal(variance_factor=0), "variance_factor=0 is not valid"),
        (normal(distribution=None, variance_factor=2), "has no variance to act on"),
        (normal(criterion=nn.MSELoss), "MSELoss takes no variance"),
        (normal(distribution=None, criterion=nn.GaussianNLLLoss), "needs a variance"),
        (normal(nn.Linear(6, 1)), "has 1 outputs, but distribution='normal' needs 2"),
        (normal(nn.Linear(6, 3)), "has 3 outputs, but distribution='normal' needs 2"),
        (normal(nn.Linear(6, 2), distribution=None), "has 2 outputs, but y has 1 targets"),
        (VotingRegressor(regressor(module__n_outputs=2)), "has 2 outputs, but y has 1 targets"),
        (normal(predict_nonlinearity=torch.exp), "predict_nonlinearity would change"),
    ],
)
def test_parts_that_disagree_are_refused(plane, net, message):
    with pytest.raises(ValueError, match=message):
        net.fit(*plane)


def test_a_net_fitted_without_variances_gets_none_later(plane):
    net = NetRegressor(max_epochs=1)
    with pytest.raises(NotFittedError):
        net.predict(plane[0], return_std=True)
    net.fit(*plane).set_params(distribution="normal")
    with pytest.raises(ValueError, match="fitted without one"):
        net.predict(plane[0], return_std=True)
    with pytest.raises(ValueError, match="has changed since fit"):
        net.partial_fit(*plane)
    assert len(net.fit(*plane).partial_fit(*plane).predict(plane[0], return_std=True)) == 2
