"""Modules and nets with habits that are common, and easy to get wrong."""

import numpy as np
import pytest
import torch
from skorch.callbacks import EarlyStopping
from skorch.dataset import ValidSplit
from torch import nn

import skens
from skens import NetClassifier, VotingClassifier
from tests.helpers import CLASSIFIERS, REGRESSORS, Net, classifier, regressor
from tests.training.test_fallback import TwoOutputs


@pytest.mark.parametrize("cls", [*CLASSIFIERS, *REGRESSORS])
def test_a_final_squeeze_and_a_batch_of_one_row(cls, blobs, plane):
    X, y = blobs if cls in CLASSIFIERS else plane
    net = (classifier if cls in CLASSIFIERS else regressor)(module__end=torch.squeeze)
    ensemble = cls(net, 2, vectorize=False, random_state=0).fit(X[:97], y[:97])
    assert ensemble.predict(X[:1]) == pytest.approx(ensemble.predict(X)[:1])
    assert ensemble.predict_members(X[:1]).shape[:2] == (1, 2)


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_the_first_of_several_outputs_is_the_prediction(cls, blobs):
    net = classifier(TwoOutputs, train_split=ValidSplit(5))
    assert cls(net, 2, random_state=0).fit(*blobs).score(*blobs) > 0.85


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))


def normalized():
    return nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 3)))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("cls", [VotingClassifier, skens.SnapshotEnsembleClassifier])
@pytest.mark.parametrize("make", [lazy, normalized])
def test_instances_that_torch_cannot_copy(cls, blobs, make):
    ensemble = cls(NetClassifier(make(), lr=0.1, max_epochs=8), 2, reinitialize=False)
    assert ensemble.fit(*blobs).score(*blobs) > 0.85


class OnBackbone(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.backbone(x))


def test_a_backbone_is_neither_shared_nor_silently_lost(blobs):
    net = classifier(OnBackbone, module__backbone=Net().requires_grad_(False), max_epochs=1)
    with pytest.warns(UserWarning, match="module__backbone is an instance"):
        VotingClassifier(net, 2).fit(*blobs)
    with pytest.warns(UserWarning, match="frozen and so stay random"):
        VotingClassifier(net, 2, reinitialize=True).fit(*blobs)
    for member in VotingClassifier(net, 2, reinitialize=["head"]).fit(*blobs).estimators_:
        assert torch.equal(member.module_.backbone.out.weight, net.module__backbone.out.weight)


@pytest.mark.parametrize("net", [classifier(), NetClassifier(max_epochs=6)])
def test_partial_fit_follows_the_nets_new_settings(blobs, net):
    X, y = blobs
    ensemble = VotingClassifier(net, 2).fit(X, y)
    before = ensemble.predict_proba(X)
    ensemble.set_params(estimator__lr=1e-9, estimator__max_epochs=2).partial_fit(X, y)
    assert len(ensemble.estimators_[1].history) == 8
    assert np.allclose(ensemble.predict_proba(X), before, atol=1e-5)
    with pytest.raises(ValueError, match=r"optimizer=.*has changed since fit"):
        ensemble.set_params(estimator__optimizer=torch.optim.SGD).partial_fit(X, y)


def test_early_stopping_without_held_out_rows_says_what_to_set(blobs):
    with pytest.raises(ValueError, match=r"monitor='valid_loss'.*train_split="):
        VotingClassifier(NetClassifier(callbacks=[EarlyStopping()])).fit(*blobs)


def test_a_feature_that_float32_cannot_resolve_warns(blobs):
    X, y = blobs
    with pytest.warns(UserWarning, match=r"Feature 2 .* StandardScaler"):
        NetClassifier(max_epochs=1).fit(X + np.eye(6)[2] * 1e7, y)
