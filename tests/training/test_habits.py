"""Habits of real modules that a fast path could get silently wrong."""

import copy
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from skens import (
    AdversarialTrainingClassifier,
    FusionClassifier,
    VotingClassifier,
    VotingRegressor,
)
from tests.helpers import Net, Net64, batch_norm, classifier, regressor, weights_of

SCALE = 1.0


class Guarded(Net64):
    def __init__(self, least=2):
        super().__init__(middle=batch_norm)
        self.least = least

    def forward(self, x):
        x = self.hidden(x)
        return self.out((self.middle(x) if x.size(0) >= self.least else x).relu())


class Halving(Net64):
    def forward(self, x):
        x /= 2
        return super().forward(x)


class Tempered(Net):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


class Scaled(Net):
    def forward(self, x):
        return super().forward(x) / SCALE


def pair(cls, net, X, y):
    return [cls(net, 3, random_state=0, vectorize=flag).fit(X, y) for flag in (True, False)]


def assert_same_members(first, second):
    for one, other in zip(first.estimators_, second.estimators_, strict=True):
        assert_allclose(weights_of(one), weights_of(other), atol=1e-7)


@pytest.mark.parametrize("least", [2, 30, 64])
def test_a_guard_on_the_number_of_rows_is_obeyed(blobs, least):
    X, y = blobs
    net = classifier(Guarded, module__least=least, max_epochs=1, optimizer=torch.optim.SGD)
    stacked, plain = pair(VotingClassifier, net, X, y)
    assert_same_members(stacked, plain)
    for count in (1, 20):
        assert_allclose(stacked.transform(X[:count]), plain.transform(X[:count]), atol=1e-7)


def test_members_that_share_a_batch_may_change_it_in_place(blobs):
    X, y = blobs
    expected = FusionClassifier(classifier(Net64, max_epochs=1), 3, random_state=0).fit(X / 2, y)
    for ensemble in pair(FusionClassifier, classifier(Halving, max_epochs=1), X, y):
        assert_same_members(ensemble, expected)


@pytest.mark.parametrize("module", [Tempered, Scaled])
def test_predictions_follow_class_attributes_and_globals(blobs, module, monkeypatch):
    X, y = blobs
    ensemble = VotingClassifier(classifier(module, max_epochs=1), 3).fit(X, y)
    before = ensemble.transform(X)
    monkeypatch.setattr(Tempered, "temperature", 5.0)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    expected = copy.copy(ensemble).set_params(vectorize=False).transform(X)
    assert abs(expected - before).max() > 0.01
    assert_allclose(ensemble.transform(X), expected)


def test_a_member_trains_on_with_its_own_criterion(blobs):
    ensembles = pair(VotingClassifier, classifier(Net64, max_epochs=1), *blobs)
    for ensemble in ensembles:
        ensemble.estimators_[1].set_params(criterion__label_smoothing=0.5)
        ensemble.partial_fit(*blobs)
    assert_same_members(*ensembles)


def test_a_replaced_layer_is_named(blobs):
    ensemble = VotingClassifier(classifier(max_epochs=1), 2).fit(*blobs)
    for net in ensemble.estimators_:
        net.module_.out = nn.Linear(16, 3)
    assert "not the module's" in ensemble.partial_fit(*blobs).fallback_reason_


@pytest.mark.filterwarnings("ignore:Using a target size")  # from skorch's loop, and harmless
def test_squeeze_with_batches_of_one_row(plane):
    X, y = plane
    net = regressor(Net64, module__end=torch.squeeze, max_epochs=1, batch_size=1)
    assert_same_members(*pair(VotingRegressor, net, X[:9], y[:9]))


def test_workers_build_modules_in_the_callers_default_type(blobs):
    torch.set_default_dtype(torch.float64)
    try:
        net = classifier(max_epochs=1)
        ensembles = [VotingClassifier(net, 2, n_jobs=n, random_state=0).fit(*blobs) for n in (1, 2)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_members(*ensembles)


def test_a_misspelt_device_is_refused_when_predicting(blobs):
    ensemble = VotingClassifier(classifier(max_epochs=1), 2).fit(*blobs)
    with pytest.raises(ValueError, match="device='gpu'"):
        ensemble.set_params(device="gpu").predict(blobs[0])


class Counting(Net64):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x)


def test_each_member_keeps_its_own_counter(blobs):
    stacked = VotingClassifier(classifier(Counting), 3, vectorize=True).fit(*blobs)
    assert [net.module_.steps for net in stacked.estimators_] == [24] * 3


class Rationed(Net64):
    """From its fifth step on it reads a tensor's value, which no stack can do."""

    def __init__(self):
        super().__init__(middle=batch_norm)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        output = super().forward(x)
        return output / output.abs().max().item() if self.steps > 4 else output


def test_a_step_that_fails_in_the_stack_is_undone_and_taken_one_by_one(blobs, stack_sizes):
    net = classifier(Rationed, max_epochs=2, optimizer=torch.optim.SGD, optimizer__momentum=0.9)
    automatic, looped = (
        VotingClassifier(net, 3, random_state=0, vectorize=flag).fit(*blobs)
        for flag in ("auto", False)
    )
    assert stack_sizes == [3]
    assert not automatic.vectorized_
    assert "calls item" in automatic.fallback_reason_
    assert [net.module_.steps for net in automatic.estimators_] == [8] * 3
    assert_same_members(automatic, looped)
    with pytest.raises(ValueError, match=r"vectorize=True.*calls item"):
        VotingClassifier(net, 3, vectorize=True).fit(*blobs)


class Noisy(Net64):
    """Keeps the sum of its draws. Its branch goes the other way from step `turn` on."""

    def __init__(self, turn):
        super().__init__()
        self.turn = turn
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("drawn", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.drawn += torch.rand_like(self.drawn)
        return super().forward(x / 2 if self.steps >= self.turn else x)


def test_a_step_that_took_the_wrong_branch_draws_the_same_numbers_again(blobs):
    turning, straight = (
        VotingClassifier(classifier(Noisy, module__turn=turn), 2, random_state=0, vectorize=True)
        .fit(*blobs)
        .estimators_[0]
        for turn in (3, 1000)
    )
    assert turning.module_.drawn == straight.module_.drawn > 0


class FailsOnSecondPass(Rationed):
    def __init__(self):
        super().__init__()
        self.steps = 1


class CountingLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__()
        self.calls, self.rows = 0, torch.zeros(())
        self.register_buffer("labels", torch.zeros(()))

    def forward(self, logits, y):
        self.calls += 1
        self.rows += len(y)
        self.labels += y.sum()
        return super().forward(logits, y)


def test_a_step_that_fails_after_the_criterion_leaves_no_trace_in_it(blobs, stack_sizes):
    net = classifier(FailsOnSecondPass, criterion=CountingLoss, max_epochs=1)
    automatic, looped = (
        AdversarialTrainingClassifier(net, 2, random_state=0, vectorize=flag).fit(*blobs)
        for flag in ("auto", False)
    )
    assert stack_sizes == [2]
    assert not automatic.vectorized_
    for one, other in zip(automatic.estimators_, looped.estimators_, strict=True):
        for name in ("calls", "rows", "labels"):
            assert getattr(one.criterion_, name) == getattr(other.criterion_, name) > 0


@pytest.mark.parametrize("uniform", [random.random, np.random.default_rng(0).random])
def test_each_member_draws_its_own_branch(blobs, uniform):
    class Mixing(Net64):
        def __init__(self):
            super().__init__()
            self.register_buffer("taken", torch.zeros(()))

        def forward(self, x):
            if self.training and uniform() < 0.3:
                assert len(x) <= 32
                self.taken += 1
                x = (x + x.flip(0)) / 2
            return super().forward(x)

    ensemble = VotingClassifier(
        classifier(Mixing, max_epochs=15), 6, vectorize=True, random_state=0
    )
    taken = [int(net.module_.taken) for net in ensemble.fit(*blobs).estimators_]
    assert len(set(taken)) > 2
    assert np.mean(taken) == pytest.approx(0.3 * 60, abs=5)


def test_a_hook_on_all_modules_is_honoured_after_a_first_prediction(blobs):
    ensemble = VotingClassifier(classifier(max_epochs=1), 3).fit(*blobs)
    before = ensemble.transform(blobs[0])
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: 2 * output):
        found = ensemble.transform(blobs[0])
        assert_allclose(found, ensemble.set_params(vectorize=False).transform(blobs[0]))
    assert abs(found - before).max() > 0.01
