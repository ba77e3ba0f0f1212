"""Prediction, lists of devices and mixed precision, on a GPU."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier

from skens import (
    AdversarialTrainingClassifier,
    NetRegressor,
    SnapshotEnsembleClassifier,
    VotingClassifier,
)
from tests.helpers import CLASSIFIERS, ENSEMBLES, Net, Net64, batch_norm, classifier, needs_gpu

pytestmark = needs_gpu

SEEN = []


def note(x):
    SEEN.append((x.device.type, x.dtype))
    return x


def devices_of(ensemble):
    return [str(next(net.module_.parameters()).device) for net in ensemble.estimators_]


@pytest.mark.parametrize("cls", ENSEMBLES)
def test_one_stacked_pass_on_the_gpu_agrees_with_the_loop_on_the_cpu(cls, blobs):
    X, y = blobs
    classifies = is_classifier(cls())
    net = classifier() if classifies else NetRegressor(Net)
    net.set_params(module__middle=batch_norm, module__end=note, max_epochs=2, batch_size=40)
    ensemble = cls(net, 3, device="cuda", random_state=0).fit(X, y if classifies else X[:, :3])
    looped = copy.copy(ensemble).set_params(vectorize=False, device="cpu")
    for method in ("transform", "predict_proba" if classifies else "predict"):
        assert_allclose(getattr(ensemble, method)(X), getattr(looped, method)(X), atol=1e-4)
    SEEN.clear()
    ensemble.predict(X[:1])
    assert [("cuda", torch.float32)] == SEEN


@pytest.mark.parametrize("kept_on", ["cuda", "cpu"])
def test_an_edit_or_another_device_is_seen(blobs, kept_on):
    X, y = blobs
    net = classifier(module__end=note, max_epochs=1)
    ensemble = VotingClassifier(net, 3, device=kept_on).fit(X, y).set_params(device="cuda")
    before = ensemble.predict_members(X)
    ensemble.estimators_[1].module_.out.bias.data[0] += 1
    after = ensemble.predict_members(X)
    assert SEEN[-1] == ("cuda", torch.float32)
    assert (after[:, 1, 0] > before[:, 1, 0]).all()
    assert_allclose(ensemble.set_params(device="cpu").predict_members(X), after, atol=1e-5)
    assert SEEN[-1] == ("cpu", torch.float64)


@pytest.mark.parametrize(
    ("cls", "devices", "n_jobs"),
    [
        (VotingClassifier, ["cuda:0", "cuda:0"], None),
        (VotingClassifier, ["cuda:0", "cpu"], None),
        (AdversarialTrainingClassifier, ["cuda:0", "cpu"], 1),
    ],
)
def test_a_list_of_devices(blobs, cls, devices, n_jobs):
    X, y = blobs
    alone = cls(classifier(Net64, max_epochs=2), 4, random_state=0)
    spread = clone(alone).set_params(device=devices, n_jobs=n_jobs)
    for step in ("fit", "partial_fit"):
        getattr(alone, step)(X, y), getattr(spread, step)(X, y)
        assert spread.vectorized_
        assert devices_of(spread) == np.repeat(devices, 2).tolist()
        assert_allclose(spread.transform(X), alone.transform(X), atol=1e-4)
    assert_allclose(pickle.loads(pickle.dumps(spread)).transform(X), spread.transform(X), atol=1e-9)


def test_snapshots_from_a_list_of_devices_rest_on_the_cpu_and_predict_on_the_gpu(blobs):
    net = classifier(module__end=note)
    options = {"cv": 2, "refit": False, "device": ["cuda:0", "cuda:0"], "random_state": 0}
    ensemble = SnapshotEnsembleClassifier(net, 2, **options).fit(*blobs)
    assert devices_of(ensemble) == ["cpu"] * 4
    assert ensemble.score(*blobs) > 0.8
    assert SEEN[-1] == ("cuda", torch.float32)


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_mixed_precision(cls, blobs):
    ensemble = cls(classifier(module__end=note), 3, device="cuda", mixed_precision=True)
    SEEN.clear()
    ensemble.set_params(random_state=0).fit(*blobs)
    assert ("cuda", torch.bfloat16) in SEEN
    assert ensemble.score(*blobs) > 0.8
    assert SEEN[-1] == ("cuda", torch.float32)
