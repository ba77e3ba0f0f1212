"""Resuming, saving and export, for ensembles that train on a GPU."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from skorch.history import History

import skens
from benchmarks.flats import flats
from tests.ensemble.test_resuming import Crash, noisy
from tests.helpers import ENSEMBLES, Net, needs_gpu, weights_of

pytestmark = needs_gpu


@pytest.fixture(params=ENSEMBLES)
def case(request, blobs, plane):
    """An ensemble with batch norm and dropout, its data, and the name of its main method."""
    classifies = is_classifier(request.param())
    net = (skens.NetClassifier if classifies else skens.NetRegressor)(
        Net, module__middle=noisy, module__n_outputs=3 if classifies else 1, max_epochs=4
    )
    ensemble = request.param(net, 2, device="cuda", random_state=0)
    return ensemble, *(blobs if classifies else plane), "predict" + "_proba" * classifies


def test_a_resumed_fit_ends_as_an_undisturbed_one(case, tmp_path, monkeypatch):
    ensemble, X, y, _ = case
    undisturbed, begun, new_epoch = clone(ensemble).fit(X, y), [], History.new_epoch

    def crash_in_the_third(history):
        begun.append(len(history))
        if len(history) == 2 and begun.count(2) == 1:
            raise Crash
        new_epoch(history)

    monkeypatch.setattr(History, "new_epoch", crash_in_the_third)
    with pytest.raises(Crash):
        ensemble.set_params(checkpoint_dir=tmp_path).fit(X, y)
    n_before = len(begun)
    ensemble.fit(X, y)
    assert begun[n_before] == 2
    for one, other in zip(undisturbed.estimators_, ensemble.estimators_, strict=True):
        assert_allclose(weights_of(one), weights_of(other), atol=1e-5)


def test_export(case):
    ensemble, X, y, method = case
    module = ensemble.fit(X, y).to_torch()
    rows, expected = torch.tensor(X, dtype=torch.float32), getattr(ensemble, method)(X)
    with torch.no_grad():
        assert_allclose(module(rows), expected, atol=1e-4)
        assert_allclose(module.to("cuda")(rows.to("cuda")).cpu(), expected, atol=1e-4)


@pytest.mark.parametrize("cls", [skens.VotingRegressor, skens.GradientBoostingRegressor])
def test_a_raw_table_with_early_stopping_is_saved_and_loaded(cls, tmp_path):
    X = flats(300)
    y = X.pop("rent")
    ensemble = cls(n_estimators=3, device="cuda", random_state=0).fit(X, y)
    assert ensemble.oof_score_ > 0.3
    skens.save(ensemble, tmp_path / "model.skens")
    loaded, expected = skens.load(tmp_path / "model.skens"), ensemble.predict(X)
    assert next(loaded.estimators_[0].module_.parameters()).is_cuda
    assert np.array_equal(loaded.predict(X), expected)
    assert_allclose(loaded.set_params(device="cpu").predict(X), expected, atol=1e-3 * y.std())
