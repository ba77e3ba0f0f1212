"""Apple's GPUs have no float64, so nothing may be widened before it is on the host."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import is_classifier
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from torch import nn

from skens import (
    FusionRegressor,
    GradientBoostingRegressor,
    NetClassifier,
    NetRegressor,
    SoftGradientBoostingRegressor,
    VotingRegressor,
)
from skens._stack._kernels import Kernel
from skens._utils import _tensors
from tests.helpers import ENSEMBLES, Net, weights_of


class OnMPS(torch.Tensor):
    """A tensor from which nothing in float64 can be computed, until it is moved to the CPU."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if func is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(result, OnMPS) and result.dtype == torch.float64:
                pytest.fail(f"{func.__name__} gives float64 on the device")
        return result


def on_mps(x):
    return x.as_subclass(OnMPS)


class OwnType(Net):
    """The convolution keeps it from predicting in float64 on a CPU."""

    def __init__(self, **options):
        super().__init__(end=on_mps, **options)
        self.filter = nn.Conv1d(1, 1, 1)

    def forward(self, x):
        return super().forward(self.filter(x[:, None])[:, 0])


@pytest.mark.parametrize("cls", ENSEMBLES)
def test_every_strategy_fits_and_predicts(cls, blobs, monkeypatch):
    monkeypatch.setattr(_tensors, "_WITHOUT_FLOAT64", ["cpu"])
    X, y = blobs
    classifies = is_classifier(cls())
    y = y if classifies else 100 * X[:, :3] + 7
    # Boosting looks the earlier members' scores up for training rows, and computes them for these.
    net = (NetClassifier if classifies else NetRegressor)(
        OwnType, max_epochs=1, train_split=predefined_split(Dataset(X[:9], y[:9]))
    )
    ensemble = cls(net, 2, vectorize=False).fit(X, y)
    if cls.__name__.startswith("Fusion"):
        ensemble.set_params(warm_start=True, n_estimators=3).fit(X, y)
    assert ensemble.transform(X).dtype == np.float64
    assert np.isfinite(ensemble.score(X, y))


def test_a_stack_widens_on_the_host(plane, monkeypatch):
    X, y = plane
    net = NetRegressor(distribution="normal", max_epochs=1)
    ensemble = VotingRegressor(net, 2).fit(X, y)
    expected, forward, calls = ensemble.predict(X, return_std=True), Kernel.forward, []

    def forward_on_mps(kernel, X):
        calls.append(kernel)
        return on_mps(forward(kernel, X)[0]), None

    monkeypatch.setattr(Kernel, "forward", forward_on_mps)
    found = ensemble.set_params(predict_dtype="float32").predict(X, return_std=True)
    assert len(calls) == 1
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "cls", [GradientBoostingRegressor, SoftGradientBoostingRegressor, FusionRegressor]
)
@pytest.mark.parametrize("loader", [{}, {"iterator_train__num_workers": 0}])
def test_elsewhere_a_sum_keeps_the_digits_of_large_targets(blobs, cls, loader):
    def last_weights(y):
        net = NetRegressor(Net, max_epochs=2, iterator_train__shuffle=False, **loader)
        ensemble = cls(net, 2, warm_start=True, random_state=0).fit(X, y)
        return weights_of(ensemble.set_params(n_estimators=3).fit(X, y).estimators_[2])

    X = blobs[0]
    assert_allclose(last_weights(50 * X[:, :3] + 1e9), last_weights(X[:, :3]), atol=1e-5)


def test_forward_sends_an_encoded_table_in_the_modules_type(blobs):
    X, y = blobs
    net, seen = NetClassifier(max_epochs=1).fit(X, y), []
    net.module_.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    net.forward(X)
    assert set(seen) == {torch.float32}


@pytest.mark.parametrize("device", ["mps", "mps:0", torch.device("mps", 0)])
def test_float64_is_refused_there(blobs, device):
    with pytest.raises(ValueError, match=r"predict_dtype='float64'.*device='mps.*'auto'"):
        NetClassifier(device=device, predict_dtype="float64").fit(*blobs)
