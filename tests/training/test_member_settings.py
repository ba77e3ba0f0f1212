"""Nets that differ only in their settings train as one stack, each with its own."""

import numpy as np
import pytest
import torch
from skorch.callbacks import GradientNormClipping
from torch import nn, optim

from skens import NetClassifier, VotingClassifier
from skens.nets import MLP
from tests.helpers import Net64, classifier, weights_of
from tests.training.test_equivalence import assert_same_net


def listed(nets, **options):
    return VotingClassifier(
        [(f"net{i}", net) for i, net in enumerate(nets)], random_state=0, **options
    )


def class_weights(last):
    return torch.tensor([1.0, 1.0, last], dtype=torch.float64)


SETTINGS = {
    "lr": [0.001, 0.01, 0.1],
    "optimizer__weight_decay": [0, 0.01, 0.3],
    "callbacks": [[], [GradientNormClipping(0.1)], [GradientNormClipping(0.5)]],
    "criterion__weight": [None, class_weights(2), class_weights(5)],
    "criterion__label_smoothing": [0, 0.1, 0.2],
    "max_epochs": [1, 2, 3],
}


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam, optim.AdamW])
@pytest.mark.parametrize("name", SETTINGS)
def test_one_stack_gives_each_net_its_own_result(blobs, stack_sizes, name, optimizer):
    shared = {"optimizer": optimizer, "max_epochs": 2}
    nets = [classifier(Net64, **{**shared, name: value}) for value in SETTINGS[name]]
    stacked, looped = (listed(nets, vectorize=flag).fit(*blobs) for flag in (True, False))
    assert stack_sizes == [3]
    for one, other in zip(stacked.estimators_, looped.estimators_, strict=True):
        assert_same_net(one, other, atol=1e-9)


@pytest.mark.parametrize(
    ("optimizer", "name", "values"),
    [
        (optim.SGD, "momentum", [0, 0.9, 0.9, 0.5]),
        (optim.RMSprop, "centered", [True, True, False, True]),
        (optim.Adam, "eps", [1e-8, 1e-8, 1e-2, 1e-8]),
        (optim.Adam, "amsgrad", [False, True, True, True]),
        (optim.AdamW, "betas", [(0.9, 0.999), (0.5, 0.9), (0.5, 0.9), (0.9, 0.95)]),
    ],
)
def test_any_setting_of_the_optimizer_may_differ(blobs, stack_sizes, optimizer, name, values):
    shared = {"optimizer": optimizer, "optimizer__weight_decay": 0.1, "max_epochs": 2}
    nets = [
        classifier(Net64, lr=0.01 * i, **shared, **{f"optimizer__{name}": value})
        for i, value in enumerate(values, 1)
    ]
    stacked, looped = (listed(nets, vectorize=flag).fit(*blobs) for flag in (True, False))
    assert stack_sizes == [4]
    for ensemble in (stacked, looped):
        ensemble.partial_fit(*blobs)
    for one, other in zip(stacked.estimators_, looped.estimators_, strict=True):
        assert_same_net(one, other, atol=1e-9)


def test_class_weights_are_each_members_own_row_weights(blobs, stack_sizes):
    options = {"module": Net64, "max_epochs": 2}
    nets = [NetClassifier(**options, class_weight=each) for each in (None, {0: 5}, {1: 3})]
    stacked, looped = (listed(nets, vectorize=flag).fit(*blobs) for flag in (True, False))
    assert stack_sizes == [3]
    for one, other in zip(stacked.estimators_, looped.estimators_, strict=True):
        assert_same_net(one, other, atol=1e-9)


class Dropping(Net64):
    def __init__(self, p):
        super().__init__(middle=lambda: nn.Dropout(p))
        self.register_buffer("dropped", torch.zeros(2, dtype=torch.float64))

    def forward(self, x):
        hidden = self.middle(self.hidden(x))
        if self.training:
            self.dropped[0] += (hidden == 0).sum()
            self.dropped[1] += hidden.numel()
        return self.out(hidden.tanh())


def test_each_member_drops_at_its_own_rate(blobs, stack_sizes):
    rates = [0.0, 0.1, 0.6]
    ensemble = listed([classifier(Dropping, module__p=p) for p in rates]).fit(*blobs)
    counts = torch.stack([net.module_.dropped for net in ensemble.estimators_])
    assert stack_sizes == [3]
    np.testing.assert_allclose(counts[:, 0] / counts[:, 1], rates, atol=0.02)


def test_an_mlp_without_dropout_joins_those_with_it(blobs, stack_sizes):
    nets = [NetClassifier(MLP, module__dropout=p, max_epochs=2, lr=0.001) for p in (0.0, 0.5)]
    stacked, looped = (listed(nets, vectorize=flag).fit(*blobs) for flag in (True, False))
    assert stack_sizes == [2]
    first, second = (weights_of(each.estimators_[0]) for each in (stacked, looped))
    np.testing.assert_allclose(first, second, atol=1e-4)
