"""NetClassifier and NetRegressor by themselves."""

import pickle

import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from skorch.callbacks import EarlyStopping, EpochScoring, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn
from torch.utils.data import DataLoader

from skens import NetClassifier, NetRegressor
from skens.nets import MLP
from tests.helpers import Net, Recorder, recorder_of, weights_of


def test_defaults_learn_raw_features_quietly(capsys):
    X, y = load_breast_cancer(return_X_y=True)  # features from 0.001 to 4,000
    net = NetClassifier(random_state=0).fit(X[::2], y[::2])
    assert net.score(X[1::2], y[1::2]) > 0.94
    assert capsys.readouterr() == ("", "")


def test_features_near_unit_scale_are_left_alone(blobs):
    X, y = blobs
    net = NetClassifier(max_epochs=1, encode=False)
    assert (net.fit(X * [1, 1, 1, 1, 1, 0.01], y).module_.input_scale == 1).all()
    assert_allclose(net.fit(X * 50 + 7, y).module_.input_scale, 50, rtol=1e-5)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-9), (1e10, 1.0), (-5, 1e9)])
def test_the_scale_of_the_target_changes_nothing(plane, shift, scale):
    X, y = plane
    expected = NetRegressor(max_epochs=5, random_state=0).fit(X, y).predict(X)
    found = NetRegressor(max_epochs=5, random_state=0).fit(X, shift + scale * y).predict(X)
    assert_allclose((found - shift) / scale, expected, atol=1e-3)


def test_a_constant_target(plane):
    X, _ = plane
    assert_allclose(NetRegressor(max_epochs=5).fit(X, np.full(120, 7.0)).predict(X), 7, atol=0.01)


def test_a_pretrained_regressor_keeps_its_units_and_stays_untouched(plane):
    X, y = plane
    module = Net(n_outputs=1)
    expected = module(torch.tensor(X).float()).detach()[:, 0]
    assert_allclose(NetRegressor(module, lr=0).fit(X, 100 + y).predict(X), expected, atol=1e-6)
    NetRegressor(module, max_epochs=2).fit(X, y)
    assert torch.equal(module(torch.tensor(X).float())[:, 0], expected)


def test_the_rate_falls_along_a_cosine_unless_something_else_sets_it(blobs):
    def rates(*callbacks, **options):
        net = NetClassifier(lr=0.1, max_epochs=2, batch_size=60, **options)
        net.set_params(callbacks=[Recorder(), *callbacks]).fit(*blobs)
        return np.ravel(recorder_of(net).rates_)

    assert_allclose(rates(), 0.05 * (1 + np.cos(np.pi * np.arange(4) / 4)))
    assert_allclose(rates(lr_schedule="constant"), 0.1)
    assert_allclose(rates(LRScheduler("StepLR", step_size=1)), [0.1, 0.1, 0.01, 0.01])
    with pytest.raises(ValueError, match="both set the learning rate"):
        rates(LRScheduler("StepLR", step_size=1), lr_schedule="cosine")


@pytest.mark.parametrize("use_caching", [True, False])
def test_scoring_callbacks_work_with_any_labels_and_scale(blobs, plane, use_caching):
    X, y = blobs
    words = np.array(["x", "b", "k"])[y]
    scoring = EpochScoring("accuracy", use_caching=use_caching)
    net = NetClassifier(max_epochs=5, train_split=ValidSplit(4), callbacks=[scoring]).fit(X, words)
    assert (
        net.history[-1, "accuracy"] == net.history[-1, "valid_acc"] == net.score(X[:30], words[:30])
    )

    X, y = plane
    scoring = EpochScoring("r2", use_caching=use_caching)
    net = NetRegressor(max_epochs=5, train_split=ValidSplit(4), callbacks=[scoring]).fit(X, 1e3 * y)
    assert net.history[-1, "r2"] == pytest.approx(net.score(X[:30], 1e3 * y[:30]), abs=1e-5)


def test_early_stopping(blobs):
    net = NetClassifier(max_epochs=500, train_split=ValidSplit(4), callbacks=[EarlyStopping()])
    assert len(net.fit(*blobs).history) < 500


def test_balanced_classes():
    X, y = np.zeros((100, 1)), np.arange(100) < 10
    for class_weight, share in ((None, 0.1), ("balanced", 0.5), ({True: 3}, 0.25)):
        net = NetClassifier(class_weight=class_weight, batch_size=-1, max_epochs=150, lr=0.01)
        assert net.fit(X, y).predict_proba(X)[0, 1] == pytest.approx(share, abs=0.02)


def test_partial_fit_and_warm_start(blobs):
    X, y = blobs
    net = NetClassifier(random_state=0).partial_fit(X[y < 2], y[y < 2], classes=[0, 1, 2])
    for _ in range(20):
        net.partial_fit(X, y)
    assert len(net.history) == 21
    assert net.score(X, y) > 0.9
    with pytest.raises(ValueError, match=r"labels \[3\], which are not among"):
        net.partial_fit(X, y + 1)
    assert len(net.set_params(warm_start=True, max_epochs=2).fit(X, y).history) == 23
    assert len(net.set_params(warm_start=False).fit(X[:, :3], y % 2).history) == 2


def test_parameters_of_parts_reach_them(blobs):
    grid = {"module__hidden_sizes": [(5,)], "optimizer__weight_decay": [0.5], "max_epochs": [1]}
    net = GridSearchCV(NetClassifier(), grid, cv=2).fit(*blobs).best_estimator_
    assert net.module_.layers[0].out_features == 5
    net.set_params(optimizer__weight_decay=0.25, iterator_train__shuffle=False).fit(*blobs)
    assert net.optimizer_.param_groups[0]["weight_decay"] == 0.25
    with pytest.raises(ValueError, match="Did you mean 'max_epochs'"):
        net.set_params(max_epoch=3)


def test_metadata_routing(blobs):
    X, y = blobs
    with sklearn.config_context(enable_metadata_routing=True):
        net = NetClassifier(max_epochs=20).set_fit_request(sample_weight=True)
        pipe = make_pipeline(net).fit(X, y, sample_weight=1.0 * (y == 0))
    assert np.mean(pipe.predict(X) == 0) > 0.9


def test_a_refused_fit_keeps_the_earlier_one(blobs):
    X, y = blobs
    net = NetClassifier(Net, max_epochs=2).fit(X, y)
    before = net.predict_proba(X)
    with pytest.raises(ValueError, match="3 outputs, but y has 2 classes"):
        net.fit(X, y % 2)
    assert_array_equal(pickle.loads(pickle.dumps(net)).predict_proba(X), before)
    assert len(net.history) == 2


def test_saved_parameters_load_into_a_new_net(blobs, tmp_path):
    X, y = blobs
    net = NetClassifier(max_epochs=2).fit(100 * X, y)
    net.save_params(f_params=tmp_path / "weights")
    other = NetClassifier(max_epochs=0).fit(X, y)
    other.load_params(f_params=tmp_path / "weights")
    assert torch.equal(weights_of(other), weights_of(net))
    assert_array_equal(other.predict_proba(100 * X), net.predict_proba(100 * X))


class InsistsOnFloat32(Net):
    def forward(self, x):
        return super().forward(x.float())


def test_a_module_that_insists_on_its_type(blobs):
    assert NetClassifier(InsistsOnFloat32, max_epochs=50).fit(*blobs).score(*blobs) > 0.85


class Loader(DataLoader):
    pass


def test_the_default_module_trains_from_a_custom_loader(blobs):
    net = NetClassifier(iterator_train=Loader, max_epochs=5, random_state=0)
    assert net.fit(*blobs).score(*blobs) > 0.85


def test_the_default_module_joins_a_dict(blobs):
    X, y = blobs
    parts = {"b": X[:, 2:].reshape(-1, 2, 2), "a": X[:, :2]}
    expected = NetClassifier(max_epochs=2, encode=False, random_state=0).fit(X, y).predict_proba(X)
    assert_allclose(
        NetClassifier(max_epochs=2, random_state=0).fit(parts, y).predict_proba(parts), expected
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": -1},
        {"max_epochs": "many"},
        {"batch_size": 0},
        {"lr_schedule": "cos"},
        {"criterion": "hinge"},
        {"module__hidden_sizes": (4, 0)},
        {"module__dropout": 1},
        {"module__activation": "relu"},
    ],
)
def test_bad_settings_are_named(blobs, setting):
    ((name, value),) = setting.items()
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        NetClassifier(**setting).fit(*blobs)
    assert f"{name.removeprefix('module__')}={value!r}" in str(caught.value)


def test_mlp_layers():
    layers = MLP(3, 2, hidden_sizes=(5, 4), activation=nn.Tanh, dropout=0.2).layers
    assert [type(layer) for layer in layers] == [nn.Linear, nn.Tanh, nn.Dropout] * 2 + [nn.Linear]
    assert [tuple(layer.weight.shape) for layer in layers[::3]] == [(5, 3), (4, 5), (2, 4)]


def test_repr_shows_what_was_set():
    assert repr(NetRegressor(Net, lr=0.5, module__end=None)) == (
        "NetRegressor(lr=0.5, module=<class 'tests.helpers.Net'>, module__end=None)"
    )
