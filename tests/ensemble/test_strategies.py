"""Each strategy's defining rule, against values worked out by hand or with plain torch."""

import copy
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from skorch.callbacks import Callback, EarlyStopping, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import skens
from tests.helpers import (
    Net64,
    Recorder,
    batch_norm,
    classifier,
    recorder_of,
    regressor,
    weights_of,
)

LR = 0.1
ONE_STEP = {"optimizer": torch.optim.SGD, "lr": LR, "max_epochs": 1, "batch_size": -1}
both_paths = pytest.mark.parametrize("vectorize", [True, False])


def before_and_after(cls, net, X, y, **options):
    """The members' modules at the start, and the ensemble after its training."""
    options = {"n_estimators": 3, "random_state": 0, **options}
    start = cls(copy.deepcopy(net).set_params(max_epochs=0), **options).fit(X, y)
    return [member.module_ for member in start.estimators_], cls(net, **options).fit(X, y)


def assert_one_sgd_step(module, loss, member):
    gradients = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)
    pairs = zip(module.parameters(), gradients, strict=True)
    expected = torch.cat([(weights - LR * gradient).flatten() for weights, gradient in pairs])
    assert_allclose(weights_of(member), expected.detach(), atol=1e-12)


def outputs(member, X):
    return member.forward(X).numpy()


@both_paths
def test_weights_make_a_weighted_mean_of_the_losses(blobs, vectorize):
    X, y = blobs
    weights = np.random.default_rng(0).integers(4, size=120)
    net = classifier(Net64(), **ONE_STEP)
    ensemble = skens.VotingClassifier(net, 2, reinitialize=False, vectorize=vectorize)
    repeated = [torch.tensor(values.repeat(weights, axis=0)) for values in (X, y)]
    loss = cross_entropy(net.module(repeated[0]), repeated[1])
    assert_one_sgd_step(net.module, loss, ensemble.fit(X, y, weights).estimators_[1])


@both_paths
def test_fusion_follows_the_gradient_of_the_mean_output(blobs, vectorize):
    X, y = blobs
    net = classifier(Net64, **ONE_STEP)
    modules, fitted = before_and_after(skens.FusionClassifier, net, X, y, vectorize=vectorize)
    loss = cross_entropy(sum(module(torch.tensor(X)) for module in modules) / 3, torch.tensor(y))
    for module, member in zip(modules, fitted.estimators_, strict=True):
        assert_one_sgd_step(module, loss, member)
        assert member.history[-1, "train_loss"] == pytest.approx(loss.item())
    mean = np.mean([outputs(member, X) for member in fitted.estimators_], axis=0)
    assert_allclose(fitted.predict_proba(X), softmax(mean, axis=1))


@both_paths
@pytest.mark.parametrize("clip", [False, True, (-1.0, 1.5)])
@pytest.mark.filterwarnings("ignore:clip=.* but X runs from")
def test_adversarial_input_and_loss(blobs, vectorize, clip):
    X, y = blobs
    X = X * [1, 2, 3, 0.1, 1, 0] + 0.5  # unequal ranges, and a constant feature
    options = {"epsilon": 0.05, "clip": clip, "vectorize": vectorize}
    net = classifier(Net64, **ONE_STEP)
    modules, fitted = before_and_after(skens.AdversarialTrainingClassifier, net, X, y, **options)
    for module, member in zip(modules, fitted.estimators_, strict=True):
        x = torch.tensor(X, requires_grad=True)
        clean = cross_entropy(module(x), torch.tensor(y))
        (slope,) = torch.autograd.grad(clean, x, retain_graph=True)
        moved = X + 0.05 * np.ptp(X, axis=0) * np.sign(slope.numpy())
        if clip:
            moved = moved.clip(*((X.min(0), X.max(0)) if clip is True else clip))
        loss = clean + cross_entropy(module(torch.tensor(moved)), torch.tensor(y))
        assert_one_sgd_step(module, loss, member)
        assert member.history[-1, "train_loss"] == pytest.approx(loss.item())


BOOSTED = {
    "cross-entropy": (classifier, {}, lambda y, F: torch.eye(3)[y] - F.softmax(1)),
    "squared": (regressor, {}, lambda y, F: y[:, None] - F),
    "absolute": (regressor, {"criterion": nn.L1Loss}, lambda y, F: (y[:, None] - F).sign()),
    "summed": (regressor, {"criterion__reduction": "sum"}, lambda y, F: y[:, None] - F),
}


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("name", BOOSTED)
def test_boostings_targets_and_sum(blobs, plane, name, soft):
    make, settings, descent = BOOSTED[name]
    classifies = make is classifier
    X, y = (values[:119] for values in (blobs if classifies else plane))
    cls = getattr(
        skens, f"{'Soft' * soft}GradientBoosting{'Classifier' if classifies else 'Regressor'}"
    )
    modules, fitted = before_and_after(
        cls, make(Net64, **ONE_STEP, **settings), X, y, shrinkage_rate=0.5
    )
    start = (
        np.log(np.bincount(y) / 119)
        if classifies
        else np.median(y)
        if name == "absolute"
        else y.mean()
    )
    assert_allclose(fitted.init_, start)

    total = np.zeros((119, 1)) + start
    seen, losses = torch.tensor(total), []
    staged = (fitted.staged_predict_proba if classifies else fitted.staged_predict)(X)
    for module, member, stage in zip(modules, fitted.estimators_, staged, strict=True):
        output = module(torch.tensor(X))
        losses.append(mse_loss(output, descent(torch.tensor(y), seen)))
        total = total + 0.5 * outputs(member, X)
        # In soft boosting a member sees the others as they are at that step.
        seen = seen + 0.5 * output if soft else torch.tensor(total)
        assert_allclose(stage, softmax(total, axis=1) if classifies else total[:, 0])
    assert_allclose((fitted.predict_proba if classifies else fitted.predict)(X), stage)
    for module, loss, member in zip(modules, losses, fitted.estimators_, strict=True):
        assert_one_sgd_step(module, sum(losses) if soft else loss, member)


def test_boosted_members_of_our_net_add_up_in_the_units_of_y(plane):
    X, y = plane
    ensemble = skens.GradientBoostingRegressor(
        skens.NetRegressor(max_epochs=3), 3, shrinkage_rate=0.7
    )
    ensemble.fit(X, 50 + 9 * y)
    total = ensemble.init_ + 0.7 * sum(member.predict(X) for member in ensemble.estimators_)
    assert_allclose(ensemble.predict(X), total)


@pytest.mark.parametrize("loader", [{}, {"iterator_train__num_workers": 0}])
def test_fixed_members_are_run_in_evaluation_mode(plane, loader):
    X, y = plane
    layers = {"module__middle": lambda: nn.Sequential(batch_norm(), nn.Dropout(0.5))}
    net = regressor(
        Net64, **layers, **loader, train_split=ValidSplit(4), iterator_valid__num_workers=0
    )
    first, second = skens.GradientBoostingRegressor(net, 2, random_state=0).fit(X, y).estimators_
    residual = y[:30, None] - y.mean() - outputs(first, X[:30])
    expected = np.mean((outputs(second, X[:30]) - residual) ** 2)
    assert second.history[-1, "valid_loss"] == pytest.approx(expected)
    assert first.module_.middle[0].num_batches_tracked == 6 * 3


@pytest.mark.parametrize("batch_size", [16, 120])
def test_a_rate_that_suits_voting_suits_boosting(blobs, batch_size):
    net = classifier(optimizer=torch.optim.SGD, lr=0.2, max_epochs=20, batch_size=batch_size)
    for name in ("Voting", "GradientBoosting", "SoftGradientBoosting"):
        ensemble = getattr(skens, f"{name}Classifier")(net, 3, random_state=0)
        assert ensemble.fit(*blobs).score(*blobs) > 0.9


def test_boostings_loss_does_not_grow_with_the_batch(blobs):
    def first_loss(batch_size):
        net = classifier(lr=1e-9, batch_size=batch_size, max_epochs=1)
        ensemble = skens.GradientBoostingClassifier(net, 1, random_state=0).fit(*blobs)
        return ensemble.estimators_[0].history[-1, "train_loss"]

    assert first_loss(120) == pytest.approx(first_loss(8), rel=1e-4)


@pytest.mark.parametrize(
    "cls", [skens.GradientBoostingRegressor, skens.SoftGradientBoostingRegressor]
)
def test_boosting_stops_early_and_keeps_the_best(plane, cls):
    X, y = plane
    y = y + np.random.default_rng(0).normal(size=120)
    net = regressor(max_epochs=20, callbacks=[Recorder()])
    options = {"n_iter_no_change": 2, "validation_fraction": 0.25, "random_state": 0}
    ensemble = cls(net, 12, **options).fit(X, y)
    best = np.argmin(ensemble.validation_loss_) + 1
    assert len(ensemble.validation_loss_) == best + 2 < 12
    assert (
        ensemble.n_estimators_
        == len(ensemble.estimators_)
        == ensemble.transform(X).shape[1]
        == best
    )
    seen = torch.cat([x for x, _ in recorder_of(ensemble.estimators_[0]).batches_])
    held_out = ~np.isin(np.float32(X[:, 0]), seen[:, 0])
    assert held_out.sum() == 30
    error = np.mean((ensemble.predict(X) - y)[held_out] ** 2)
    assert error == pytest.approx(min(ensemble.validation_loss_))


class Weights(Callback):
    """Notes the weights after every step."""

    def initialize(self):
        self.weights_ = []
        return self

    def on_batch_end(self, net, training=None, **kwargs):
        self.weights_.append(weights_of(net))


def assert_kept_after(ensemble, steps):
    noted = dict(ensemble.estimators_[-1].callbacks_)["Weights"].weights_
    for member, step in zip(ensemble.estimators_, steps, strict=True):
        assert torch.equal(weights_of(member), noted[step - 1])
    assert len(noted) == steps[-1]


TWO_GROUPS = {"optimizer__param_groups": [("out.*", {"lr": 0.3})], "lr": 0.03}


def test_snapshots_rate_at_every_step(blobs):
    net = classifier(max_epochs=10, callbacks=[Recorder(), Weights()], **TWO_GROUPS)
    ensemble = skens.SnapshotEnsembleClassifier(net, 3).fit(*blobs)
    length = math.ceil(10 * 4 / 3)
    shares = [(math.cos(math.pi * ((t - 1) % length) / length) + 1) / 2 for t in range(1, 43)]
    assert_allclose(recorder_of(ensemble.estimators_[-1]).rates_, np.outer(shares, [0.3, 0.03]))
    assert_kept_after(ensemble, [14, 28, 42])
    recorded = np.concatenate(ensemble.estimators_[-1].history[:, "step_rates"])
    assert_allclose(recorded, np.multiply(shares, 0.3))


def test_more_snapshots_than_steps(blobs):
    ensemble = skens.SnapshotEnsembleClassifier(classifier(**ONE_STEP), 4).fit(*blobs)
    assert [len(member.history) for member in ensemble.estimators_] == [1, 2, 3, 4]


@pytest.mark.parametrize("callback", [LRScheduler("StepLR", step_size=1), EarlyStopping()])
def test_snapshots_refuse_a_scheduler_or_early_stopping(blobs, callback):
    with pytest.raises(ValueError, match=f"the callback {type(callback).__name__}"):
        skens.SnapshotEnsembleClassifier(classifier(callbacks=[callback]), 2).fit(*blobs)


@pytest.mark.parametrize("cycle", [1, 3])
def test_fast_geometric_rate_at_every_step(blobs, cycle):
    callbacks = [Recorder(), Weights(), LRScheduler("StepLR", step_size=1, gamma=0.5)]
    net = classifier(max_epochs=2, callbacks=callbacks, **TWO_GROUPS)
    ensemble = skens.FastGeometricClassifier(net, 3, cycle=cycle, lr_max=0.02, lr_min=0.001)
    ensemble.fit(*blobs)
    length = 4 * cycle
    cyclic = [
        0.001 + 0.019 * abs(1 - 2 * (t % length + 1) / length) for t in range(length * 5 // 2)
    ]
    expected = np.outer([0.03] * 4 + [0.015] * 4 + cyclic, [10, 1])
    assert_allclose(recorder_of(ensemble.estimators_[-1]).rates_, expected)
    assert_allclose(
        np.concatenate(ensemble.estimators_[-1].history[:, "step_rates"]), expected[:, 0]
    )
    assert_kept_after(ensemble, [8 + length * halves // 2 for halves in (1, 3, 5)])


def test_fast_geometric_ends_with_one_step_a_cycle(blobs):
    ensemble = skens.FastGeometricClassifier(classifier(**ONE_STEP), 3, cycle=1).fit(*blobs)
    assert [len(member.history) for member in ensemble.estimators_] == [2, 3, 4]


def bag(**options):
    """Bagging on 100 rows that hold their own number, with the numbers that each member saw."""
    X, y = np.tile(np.arange(100.0)[:, None], 6), np.arange(100) % 3
    net = classifier(max_epochs=2, callbacks=[Recorder()], **options.pop("net", {}))
    ensemble = skens.BaggingClassifier(net, 6, random_state=0, **options).fit(X, y)
    recorders = [recorder_of(member) for member in ensemble.estimators_]
    numbers = [
        [[x[:, 0].long().numpy() for x, _ in batches] for batches in (each.batches_, each.valid_)]
        for each in recorders
    ]
    return ensemble, numbers


@pytest.mark.parametrize("loader", [{}, {"iterator_train__num_workers": 0}])
def test_a_bagged_member_keeps_its_draw(loader):
    ensemble, numbers = bag(net=loader)
    for samples, (batches, _) in zip(ensemble.estimators_samples_, numbers, strict=True):
        for epoch in np.concatenate(batches).reshape(2, 100):
            assert_array_equal(np.sort(epoch), np.sort(samples))
    distinct = [len(set(samples)) for samples in ensemble.estimators_samples_]
    assert np.mean(distinct) == pytest.approx(63.4, abs=4)
    assert len({tuple(samples) for samples in ensemble.estimators_samples_}) == 6


def test_no_bagged_row_is_on_both_sides_of_the_split():
    ensemble, numbers = bag(net={"train_split": ValidSplit(0.2)})
    for samples, (trained, held_out) in zip(ensemble.estimators_samples_, numbers, strict=True):
        assert (len(samples), len(set(np.concatenate(held_out)))) == (80, 20)
        assert not set(np.concatenate(trained)) & set(np.concatenate(held_out))


@pytest.mark.parametrize("size", [0.3, 30])
def test_draws_without_replacement(size):
    for samples in bag(bootstrap=False, max_samples=size)[0].estimators_samples_:
        assert len(samples) == len(set(samples)) == 30


@pytest.mark.parametrize("loader", [{}, {"iterator_train__num_workers": 0}])
def test_resampling_inside_each_batch(loader):
    for batches, _ in bag(resample="batch", net=loader)[1]:
        epochs = [[set(batch) for batch in epoch] for epoch in (batches[:4], batches[4:])]
        assert len(epochs[0][0]) < 32
        assert sum(map(len, epochs[0])) == len(set.union(*epochs[0]))
        assert set.union(*epochs[0]) != set.union(*epochs[1])


@pytest.mark.parametrize("cls", [skens.BaggingClassifier, skens.BaggingRegressor])
def test_out_of_bag(blobs, plane, cls):
    classifies = cls is skens.BaggingClassifier
    X, y = blobs if classifies else plane
    with pytest.warns(UserWarning, match="rows were drawn by every member"):
        ensemble = cls(
            classifier() if classifies else regressor(), 3, oob_score=True, random_state=0
        ).fit(X, y)
    unseen = np.stack([~np.isin(np.arange(120), s) for s in ensemble.estimators_samples_], axis=1)
    scored = unseen.any(axis=1)
    members = ensemble.predict_members(X)[scored]
    expected = (members * unseen[scored, :, None]).sum(1) / unseen[scored].sum(1, keepdims=True)
    found = ensemble.oob_decision_function_ if classifies else ensemble.oob_prediction_[:, None]
    assert_allclose(found[scored], expected)
    assert np.isnan(found[~scored]).all()
    if classifies:
        assert ensemble.oob_score_ == np.mean(expected.argmax(1) == y[scored])
    else:
        error = np.mean((expected[:, 0] - y[scored]) ** 2)
        assert ensemble.oob_score_ == pytest.approx(1 - error / y[scored].var())


class Witness(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.table_ = X
        return self

    def predict(self, X):
        return X.mean(axis=1)


class Memorizer(nn.Module):
    """It predicts 0 for a row number that it was never trained on."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(60, 1, _weight=torch.zeros(60, 1))

    def forward(self, x):
        return self.table(x[:, 0])


@pytest.mark.parametrize("refit", [True, False])
def test_stacking_never_sees_a_members_own_training_row(refit):
    X, y = np.arange(60)[:, None], np.ones(60)
    ensemble = skens.StackingRegressor(
        regressor(Memorizer), 2, final_estimator=Witness(), refit=refit
    )
    ensemble.fit(X, y)
    assert ensemble.vectorized_
    assert_array_equal(ensemble.final_estimator_.table_, np.zeros((60, 2)))
    assert (ensemble.transform(X) > 0.1).all()


def test_stacking_keeps_groups_together_and_favours_the_better_member():
    rng = np.random.default_rng(0)
    groups = np.tile(np.arange(40), 5)
    X = rng.normal(size=(40, 1))[groups]
    y = X[:, 0] + rng.normal(size=40)[groups]
    members = [("memory", KNeighborsRegressor(1)), ("line", LinearRegression())]
    leaky = skens.StackingRegressor(members).fit(X, y).final_estimator_.coef_
    honest = skens.StackingRegressor(members).fit(X, y, groups=groups).final_estimator_.coef_
    assert leaky[0] > 0.95
    assert honest[0] < honest[1]


@pytest.mark.parametrize(
    ("cls", "setting"),
    [
        (skens.BaggingClassifier, {"max_samples": 1.5}),
        (skens.BaggingClassifier, {"resample": "epoch"}),
        (skens.BaggingClassifier, {"max_samples": 500, "bootstrap": False}),
        (skens.BaggingClassifier, {"oob_score": True, "bootstrap": False}),
        (skens.BaggingClassifier, {"resample": "batch", "bootstrap": False}),
        (skens.GradientBoostingClassifier, {"shrinkage_rate": 0}),
        (skens.SoftGradientBoostingClassifier, {"shrinkage_rate": 1.1}),
        (skens.GradientBoostingClassifier, {"validation_fraction": 1}),
        (skens.GradientBoostingClassifier, {"n_iter_no_change": 0}),
        (skens.AdversarialTrainingClassifier, {"epsilon": -0.1}),
        (skens.AdversarialTrainingClassifier, {"clip": (1, 0)}),
        (skens.FastGeometricClassifier, {"cycle": 0}),
        (skens.FastGeometricClassifier, {"lr_min": 0.5}),
        (skens.VotingClassifier, {"refit": False}),
        (skens.VotingClassifier, {"cv": 1}),
        (skens.VotingClassifier, {"class_weight": "even"}),
    ],
)
def test_bad_settings_are_named(blobs, cls, setting):
    name, value = next(iter(setting.items()))
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        cls(classifier(), 2, **setting).fit(*blobs)
    assert f"{name}={value!r}" in str(caught.value)
