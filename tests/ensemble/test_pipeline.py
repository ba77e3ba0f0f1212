"""Ensembles and combiners inside Pipeline and GridSearchCV."""

import copy
import os
import pickle
import subprocess
import sys

import joblib
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNet
from skorch.callbacks import LRScheduler
from skorch.exceptions import DeviceWarning
from torch import nn

from skens import (
    ArithmeticCombiner,
    GeometricCombiner,
    MajorityCombiner,
    VotingClassifier,
    WassersteinCombiner,
)
from tests.helpers import Net, classifier, needs_gpu


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 16, batch_first=True)
        self.out = nn.Linear(16, 3)

    def forward(self, x):
        return self.out(self.lstm(x.view(-1, 2, 3))[0][:, -1])


@pytest.mark.parametrize(
    "estimator",
    [
        classifier(max_epochs=1),
        classifier(Net(), max_epochs=1, criterion__weight=torch.ones(3)),
        classifier(Recurrent(), max_epochs=1),
        nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)),
    ],
)
def test_a_search_over_combiners_trains_each_fold_once(blobs, tmp_path, monkeypatch, estimator):
    trained = []
    monkeypatch.setattr(NeuralNet, "on_train_end", lambda self, net, **_: trained.append(net))
    ensemble = VotingClassifier(estimator, n_estimators=2, reinitialize=True, random_state=0)
    pipe = make_pipeline(StandardScaler(), ensemble, WassersteinCombiner(), memory=str(tmp_path))
    grid = [
        {"wassersteincombiner": [ArithmeticCombiner(), GeometricCombiner()]},
        {"wassersteincombiner__reg": [0.3, 1.0], "wassersteincombiner__max_iter": [1, 5]},
    ]
    search = GridSearchCV(pipe, grid, scoring="neg_log_loss", cv=2).fit(*blobs)
    assert len(search.cv_results_["params"]) == 6
    assert len(set(search.cv_results_["mean_test_score"])) > 3
    assert len(trained) == 2 * (2 + 1)  # the two folds, and the refit on all rows


def test_an_unfitted_ensemble_survives_being_pickled_by_value():
    module = Recurrent()
    module.out.weight.requires_grad_(False)
    module.same = module.out
    ensemble = VotingClassifier(classifier(module))
    for twin in (
        pickle.loads(pickle.dumps(ensemble)),
        copy.deepcopy(ensemble),
        copy.copy(ensemble),
    ):
        restored = twin.estimator.module
        assert restored.same is restored.out
        assert [w.requires_grad for w in restored.parameters()] == [True] * 4 + [False, True]
        assert torch.equal(restored(torch.ones(2, 6)), module(torch.ones(2, 6)))
    assert joblib.hash(clone(ensemble)) == joblib.hash(clone(ensemble))


@pytest.mark.parametrize(
    "combiner", [GeometricCombiner(), MajorityCombiner(), WassersteinCombiner()]
)
def test_a_combiner_after_the_ensemble_equals_one_inside(blobs, combiner):
    X, y = blobs
    ensemble = VotingClassifier(classifier(), 3, random_state=0)
    after = make_pipeline(ensemble, combiner).fit(X, y + 5)
    inside = clone(ensemble).set_params(combiner=combiner).fit(X, y + 5)
    assert_allclose(after.predict_proba(X), inside.predict_proba(X))
    assert after.score(X, y + 5) > 0.9


def test_weights_are_routed_through_a_pipeline(blobs):
    X, y = blobs
    weights = 1.0 + 5 * (y == 0)
    ensemble = VotingClassifier(classifier(), 2, random_state=0)
    expected = clone(ensemble).fit(X, y, sample_weight=weights).predict_proba(X)
    with sklearn.config_context(enable_metadata_routing=True):
        combiner = ArithmeticCombiner().set_fit_request(sample_weight=False)
        pipe = make_pipeline(ensemble.set_fit_request(sample_weight=True), combiner)
        assert_allclose(pipe.fit(X, y, sample_weight=weights).predict_proba(X), expected)


def test_a_class_that_cannot_be_pickled_by_name_goes_to_workers(blobs):
    class Local(Net):
        pass

    ensemble = VotingClassifier(classifier(Local), 4, n_jobs=2, random_state=0).fit(*blobs)
    assert ensemble.vectorized_
    assert isinstance(ensemble.estimators_[3].module_, Local)
    assert ensemble.score(*blobs) > 0.9


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_pickle_that_names_a_missing_device_predicts_on_the_cpu(blobs):
    X, y = blobs
    ensemble = VotingClassifier(classifier(max_epochs=1), 2).fit(X, y)
    expected = ensemble.predict_proba(X)
    for holder in (ensemble, *ensemble.estimators_):
        holder.device = "cuda"
    with pytest.warns(DeviceWarning):
        loaded = pickle.loads(pickle.dumps(ensemble))
    assert_allclose(loaded.predict_proba(X), expected)


@needs_gpu
def test_a_pickle_from_a_gpu_opens_without_one(blobs, tmp_path):
    X, y = blobs
    net = classifier(Net(), callbacks=[LRScheduler("StepLR", step_size=2)])
    ensemble = VotingClassifier(net, 2, reinitialize=True, device="cuda").fit(X, y)
    (tmp_path / "model").write_bytes(pickle.dumps((ensemble, X, ensemble.predict_proba(X))))
    script = (
        "import pickle, sys, numpy; model, X, proba = pickle.load(open(sys.argv[1], 'rb'));"
        "assert numpy.allclose(model.predict_proba(X), proba, atol=1e-4)"
    )
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], env=hidden, check=True)
