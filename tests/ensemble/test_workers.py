"""Members that train in other processes, on several devices, or in mixed precision."""

import os
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from skorch import NeuralNetClassifier
from torch import nn

import skens
from skens import SnapshotEnsembleClassifier, VotingClassifier
from skens.nets._predict import prediction_device
from tests.helpers import CLASSIFIERS, Net, Net64, Placed, classifier, places_of

ONE_DEVICE = ("Fusion", "GradientBoosting", "SoftGradientBoosting", "Snapshot", "FastGeometric")


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_a_list_of_devices_gives_the_same_members_or_is_refused(cls, blobs):
    X, y = blobs
    spread = cls(classifier(Net64, max_epochs=2), 4, device=["cpu", "cpu"], random_state=0)
    alone = clone(spread).set_params(device=["cpu"]).fit(X, y)
    if cls.__name__.startswith(ONE_DEVICE):
        with pytest.raises(ValueError, match=r"device=\['cpu', 'cpu'\] would.*Set device='cpu'"):
            spread.fit(X, y)
        return
    assert_allclose(spread.fit(X, y).transform(X), alone.transform(X), atol=1e-9)
    assert spread.vectorized_
    spread.partial_fit(X, y), alone.partial_fit(X, y)
    assert_allclose(spread.predict_proba(X), alone.predict_proba(X), atol=1e-6)


def test_each_device_gets_a_group_of_members_in_a_worker(blobs):
    ensemble = VotingClassifier(classifier(cls=Placed), 5, device=["cpu", "cpu:0"]).fit(*blobs)
    assert [net.device for net in ensemble.estimators_] == ["cpu"] * 3 + ["cpu:0"] * 2
    assert os.getpid() not in {place["process"] for place in places_of(ensemble)}
    assert ensemble.score(*blobs) > 0.9
    ensemble.set_params(n_jobs=1, device=["cpu:0", "cpu"]).partial_fit(*blobs)
    assert [net.device for net in ensemble.estimators_] == ["cpu:0"] * 3 + ["cpu"] * 2
    assert {place["process"] for place in places_of(ensemble)} == {os.getpid()}


def test_the_folds_of_one_net_are_spread_over_devices(blobs):
    spread = SnapshotEnsembleClassifier(classifier(Net64), 2, cv=2, refit=False, random_state=0)
    expected = clone(spread).fit_transform(*blobs)
    assert_allclose(spread.set_params(device=["cpu", "cpu"]).fit_transform(*blobs), expected)


def test_a_member_predicts_on_its_own_device_if_that_is_listed():
    devices = ["cuda:0", "cuda:1"]
    assert prediction_device(classifier(device="cuda:1"), devices) == torch.device("cuda:1")
    assert prediction_device(classifier(device="cpu"), devices) == torch.device("cuda:0")
    assert prediction_device(classifier(device="cuda:1"), "cpu") == torch.device("cpu")


@pytest.mark.parametrize("device", [[], ["cpu", None], ["cpu", "gpu"], [["cpu"]]])
def test_bad_lists_of_devices(blobs, device):
    with pytest.raises(ValueError, match="device="):
        VotingClassifier(device=device).fit(*blobs)


def test_threads_do_not_disturb_each_others_seeds(blobs):
    X, y = blobs
    ensemble = VotingClassifier(classifier(module__middle=nn.Dropout), 4, vectorize=False)
    expected = ensemble.set_params(random_state=0).fit(X, y).transform(X)
    generator = torch.get_rng_state()
    with joblib.parallel_config(backend="threading", n_jobs=4):
        assert_array_equal(clone(ensemble).fit(X, y).transform(X), expected)
    with ThreadPoolExecutor(3) as pool:
        for twin in pool.map(lambda _: clone(ensemble).fit(X, y), range(3)):
            assert_array_equal(twin.transform(X), expected)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_member_that_has_workers_of_its_own_trains_in_a_worker(blobs):
    inner = VotingClassifier(classifier(max_epochs=2), 2, n_jobs=2)
    with joblib.parallel_config(backend="threading"):
        assert VotingClassifier(inner, 2, n_jobs=2).fit(*blobs).score(*blobs) > 0.7


def test_a_workers_warning_reaches_the_caller(blobs):
    module = Net()
    module.hidden.requires_grad_(False)
    with pytest.warns(UserWarning, match="which are frozen") as seen:
        VotingClassifier(classifier(module), 4, reinitialize=True, n_jobs=2).fit(*blobs)
    assert len(seen) == 1


TYPES = []


def note_type(x):
    TYPES.append(x.dtype)
    return x


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_mixed_precision_reaches_the_training_and_not_the_prediction(cls, blobs):
    ensemble = cls(classifier(module__end=note_type, max_epochs=3), 2, random_state=0)
    for mixed in (False, True):
        TYPES.clear()
        ensemble.set_params(mixed_precision=mixed).fit(*blobs)
        assert (torch.bfloat16 in TYPES) == mixed
    TYPES.clear()
    assert np.mean(ensemble.predict(blobs[0]) == blobs[1]) > 0.8
    assert set(TYPES) == {torch.float64}


class OwnFit(NeuralNetClassifier):
    def fit(self, X, y):
        return super().fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "value", "message"),
    [
        (LogisticRegression(), True, "no member is a net"),
        (classifier(cls=OwnFit), True, "the net overrides fit"),
        (None, "half", "is not valid"),
    ],
)
def test_mixed_precision_is_refused_where_it_would_do_nothing(blobs, estimator, value, message):
    with pytest.raises(ValueError, match=f"mixed_precision={value!r}.*{message}"):
        skens.BaggingClassifier(estimator, 2, mixed_precision=value).fit(*blobs)
