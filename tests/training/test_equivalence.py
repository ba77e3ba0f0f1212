"""The stacked path reaches the weights, history and optimizer state of skorch's own loop."""

import copy

import numpy as np
import pytest
import skorch
import torch
from numpy.testing import assert_allclose
from skorch import NeuralNetBinaryClassifier
from skorch.callbacks import EarlyStopping, EpochScoring, GradientNormClipping, LRScheduler
from skorch.dataset import Dataset, ValidSplit
from skorch.helper import predefined_split
from torch import nn, optim

import skens
from skens._training import _grouping, _memory
from skens._training._optimizer import ELEMENTWISE
from tests.helpers import (
    ENSEMBLES,
    Net,
    Net64,
    batch_norm,
    classifier,
    regressor,
    softmax,
    stack_of,
    weights_of,
)

SIDE_BY_SIDE = [cls for cls in ENSEMBLES if not cls.__name__.startswith("GradientBoosting")]


def both_paths(net, X, y, cls=skens.VotingClassifier, weights=None, atol=1e-9, **options):
    """Fit on both paths, compare, and return the stacked fit."""
    options = {"n_estimators": 3, "random_state": 0, **options}
    stacked, looped = (
        cls(net, vectorize=vectorize, **options).fit(X, y, sample_weight=weights)
        for vectorize in (True, False)
    )
    assert stacked.vectorized_
    assert not looped.vectorized_
    for one, other in zip(stacked.estimators_, looped.estimators_, strict=True):
        assert_same_net(one, other, atol)
    return stacked


def assert_same_net(one, other, atol):
    assert_allclose(weights_of(one), weights_of(other), atol=atol, rtol=0)
    states = [net.optimizer_.state_dict() for net in (one, other)]
    torch.testing.assert_close(states[0]["state"], states[1]["state"], atol=atol, rtol=1e-4)
    assert states[0]["param_groups"] == states[1]["param_groups"]
    assert len(one.history) == len(other.history)
    for rows in zip(one.history, other.history, strict=True):
        timeless = [{key: value for key, value in row.items() if key != "dur"} for row in rows]
        torch.testing.assert_close(*timeless, atol=atol, rtol=1e-6, check_dtype=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": optim.SGD, "optimizer__momentum": 0.9},
        {"optimizer": optim.Adam},
        {"optimizer": optim.AdamW, "optimizer__weight_decay": 0.1},
    ],
)
def test_float32_agrees_within_rounding(blobs, settings):
    ensemble = both_paths(classifier(**settings), *blobs, atol=2e-5)
    assert ensemble.score(*blobs) > 0.9


@pytest.mark.parametrize("optimizer", ELEMENTWISE)
def test_every_stacked_optimizer_with_rates_that_diverge(blobs, optimizer):
    plateau = LRScheduler("ReduceLROnPlateau", patience=0, threshold=0.12, factor=0.7)
    lr = {optim.Adadelta: 1.0, optim.SGD: 0.1, optim.RAdam: 0.1}.get(optimizer, 0.01)
    net = classifier(Net64, optimizer=optimizer, lr=lr, optimizer__weight_decay=0.01, max_epochs=12)
    ensemble = both_paths(net.set_params(callbacks=[plateau]), *blobs, n_estimators=5)
    assert len({tuple(net.history[:, "event_lr"]) for net in ensemble.estimators_}) > 1


def test_one_by_one_is_skorchs_own_fit(blobs):
    X, y = blobs
    module = Net64()
    net = classifier(module, iterator_train__shuffle=False, train_split=ValidSplit(5), verbose=0)
    ensemble = both_paths(net, X, y, reinitialize=False)
    member = ensemble.estimators_[1]
    assert [epoch.pop("step_rates") for epoch in member.history] == [[0.03] * 3] * 6
    assert_same_net(member, copy.deepcopy(net).fit(X, y), atol=1e-9)


class Focal(nn.Module):
    def forward(self, logits, y):
        losses = nn.functional.cross_entropy(logits, y, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()


CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)
SETTINGS = {
    "no shuffling": {"iterator_train__shuffle": False},
    "drop_last": {"iterator_train__drop_last": True},
    "one batch": {"batch_size": -1},
    "loader's batch size": {"iterator_train__batch_size": 50},
    "validation": {"train_split": ValidSplit(0.25, stratified=True)},
    "class weights": {"criterion__weight": CLASS_WEIGHTS, "criterion__label_smoothing": 0.1},
    "ignored class": {"criterion__ignore_index": 1},
    "summed loss": {"criterion__reduction": "sum"},
    "own criterion": {"criterion": Focal},
    "softmax": {"criterion": nn.NLLLoss, "module__end": softmax},
    "batch norm": {
        "module__middle": batch_norm,
        "train_split": ValidSplit(4),
        "optimizer": optim.SGD,
    },
    "layer norm": {"module__middle": lambda: nn.LayerNorm(16)},
    "other weights": {"module__middle": nn.PReLU},
    "groups": {"optimizer__param_groups": [("out.*", {"lr": 0.1, "weight_decay": 0.1})]},
    "amsgrad": {"optimizer__amsgrad": True},
    "clipping": {"callbacks": [GradientNormClipping(0.3)], "optimizer": optim.SGD},
    "clipping by max": {"callbacks": [GradientNormClipping(0.1, "inf")], "optimizer": optim.SGD},
    "steps": {"callbacks": [LRScheduler("StepLR", step_size=2)]},
    "cycle": {
        "callbacks": [
            LRScheduler(
                optim.lr_scheduler.OneCycleLR, step_every="batch", max_lr=0.1, total_steps=24
            ),
            EpochScoring("accuracy", on_train=True),
        ]
    },
    "plateau by batch": {
        "callbacks": [LRScheduler("ReduceLROnPlateau", step_every="batch", patience=1)]
    },
    "scores": {
        "train_split": ValidSplit(4),
        "callbacks": [
            EpochScoring("f1_macro", on_train=True),
            EpochScoring("neg_log_loss", use_caching=False),
        ],
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_nets_own_settings(blobs, name):
    both_paths(classifier(Net64, **SETTINGS[name]), *blobs)


def test_members_stop_early_one_by_one(blobs):
    stopping = EarlyStopping(patience=2, threshold=0.05, load_best=True)
    net = classifier(Net64, max_epochs=60, train_split=ValidSplit(0.3), callbacks=[stopping])
    ensemble = both_paths(net, *blobs, n_estimators=5)
    lengths = {len(member.history) for member in ensemble.estimators_}
    assert len(lengths) > 1
    assert min(lengths) < 60


def test_a_predefined_validation_set(blobs):
    X, y = blobs
    net = classifier(Net64, train_split=predefined_split(Dataset(X[90:], y[90:] + 5)))
    ensemble = both_paths(net, X[:90], y[:90] + 5)
    assert ensemble.estimators_[0].history[-1, "valid_acc"] > 0.8


def test_one_logit(blobs):
    X, y = blobs
    net = classifier(Net64, NeuralNetBinaryClassifier, criterion=nn.BCEWithLogitsLoss)
    both_paths(net.set_params(module__n_outputs=1, train_split=ValidSplit(4)), X, y == 1)


class Frozen(Net64):
    def __init__(self):
        super().__init__()
        self.hidden.requires_grad_(False)
        self.unused = nn.Linear(2, 2).double()


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        )
        self.deeper = nn.Conv2d(4, 4, 1, groups=2, bias=False)
        self.out = nn.Linear(8, 3)
        self.double()

    def forward(self, x):
        x = self.deeper(self.features(x.view(-1, 1, 2, 3)))
        return self.out(x.view(x.size(0), -1))


class Centered(Net64):
    """It mixes the rows of a batch, which must be one member's."""

    def forward(self, x):
        return super().forward(x - x.mean(0))


class Tied(Net64):
    def forward(self, x):
        return super().forward(self.hidden(x) @ self.hidden.weight)


class Gated(Net64):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.register_buffer("projection", torch.randn(6, 6, dtype=torch.float64))

    def forward(self, x):
        return super().forward(x @ self.projection) * self.gate


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(2, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.out = nn.Linear(24, 3)
        self.double()

    def forward(self, x):
        steps = self.embed(x.view(-1, 3, 2))
        mask = torch.tensor([False, False, True]).expand(len(x), 3)
        seen, _ = self.attention(steps, steps, steps, key_padding_mask=mask, need_weights=False)
        return self.out((steps + seen).flatten(1))


@pytest.mark.parametrize("module", [Frozen, Pictures, Centered, Tied, Gated, MaskedAttention])
def test_unmodified_modules(blobs, module):
    both_paths(classifier(module, optimizer=optim.SGD, optimizer__momentum=0.5), *blobs)


def kernel_for_pictures(device):
    first = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU()
    second = nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    module = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(64 * 36, 3)).to(device)
    return stack_of(module).record(torch.randn(2, 7, 3, 16, 16, device=device), training=True)


def test_a_convolutional_net_needs_no_vmap_on_a_cpu(monkeypatch):
    monkeypatch.delattr(torch, "vmap")
    assert kernel_for_pictures("cpu")(torch.randn(2, 7, 3, 16, 16)).shape == (2, 7, 3)


class Tokens(nn.Module):
    def __init__(self, gated=False):
        super().__init__()
        self.embedding = nn.Embedding(10, 4, padding_idx=0)
        self.out = nn.Linear(4, 3)
        self.gate = nn.Parameter(torch.ones(4)) if gated else 1
        self.double()

    def forward(self, x):
        return self.out(self.embedding(x).mean(1) * self.gate)


@pytest.mark.parametrize("gated", [False, True])
def test_embeddings(blobs, gated):
    tokens = np.random.default_rng(0).integers(10, size=(120, 5))
    net = classifier(Tokens, module__gated=gated)
    for member in both_paths(net, tokens, blobs[1]).estimators_:
        assert not member.module_.embedding.weight[0].any()
    tokens[1, 0] = 10  # one past the table, which is where the next member's begins
    with pytest.raises(IndexError):
        skens.VotingClassifier(net, 3).fit(tokens, blobs[1])


@pytest.mark.parametrize("cls", SIDE_BY_SIDE)
def test_every_strategy_with_weights_and_folds(blobs, plane, cls):
    classifies = cls.__name__.endswith("Classifier")
    X, y = blobs if classifies else plane
    net = (classifier if classifies else regressor)(Net64, max_epochs=3, train_split=ValidSplit(4))
    weights = np.random.default_rng(0).uniform(0.1, 3, len(y))
    folds = {"cv": 3, "refit": False} if hasattr(cls, "cv") else {}
    both_paths(net, X[:119], y[:119], cls, weights[:119], **folds)


@pytest.mark.parametrize("cls", [skens.VotingRegressor, skens.SoftGradientBoostingRegressor])
def test_our_net_and_further_training(plane, cls):
    X, y = plane
    net = skens.NetRegressor(Net64, module__n_outputs=1, max_epochs=3)
    fits = [
        cls(net, 3, vectorize=vectorize, random_state=0).fit(X, 1e4 * y).partial_fit(X, 1e4 * y)
        for vectorize in (True, False)
    ]
    for one, other in zip(fits[0].estimators_, fits[1].estimators_, strict=True):
        assert len(one.history) == 6
        assert_same_net(one, other, atol=1e-9)


def test_members_that_exceed_the_memory_go_in_several_stacks(blobs, monkeypatch, stack_sizes):
    monkeypatch.setattr(_memory, "_MAX_STACK_BYTES", 40_000)
    both_paths(classifier(Net64), *blobs, n_estimators=5)
    assert sum(stack_sizes) == 5
    assert 1 < len(stack_sizes) < 5


class FunctionalDropout(Net):
    def forward(self, x):
        return self.out(nn.functional.dropout(self.hidden(x), 0.5, self.training))


@pytest.mark.parametrize("module", [Net(middle=nn.Dropout), FunctionalDropout()])
def test_each_member_gets_its_own_dropout_mask(blobs, module):
    X, y = blobs
    net = classifier(module, iterator_train__shuffle=False)
    ensemble = skens.VotingClassifier(net, 2, reinitialize=False, vectorize=True).fit(X, y)
    assert not torch.allclose(*map(weights_of, ensemble.estimators_), atol=1e-3)
    assert_allclose(ensemble.predict_proba(X), ensemble.predict_proba(X), rtol=0, atol=0)


def test_stacked_dropout_keeps_the_rate_and_the_mean():
    X = torch.ones(2, 1000, 100)
    output = stack_of(nn.Dropout(0.3)).record(X, training=True)(X).detach()
    assert float((output == 0).float().mean()) == pytest.approx(0.3, abs=0.01)
    assert float(output.mean()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("module", "epochs", "stacked"),
    [(Net64, 2, True), (Pictures, 2, True), (Net64, 1, False), (Gated, 2, False)],
)
def test_a_lone_net_is_stacked_where_that_is_faster(
    blobs, monkeypatch, stack_sizes, module, epochs, stacked
):
    monkeypatch.setattr(_grouping, "_MIN_STEPS_ALONE", 8)
    net = classifier(module, optimizer=optim.SGD, max_epochs=epochs)
    automatic, looped = (
        skens.VotingClassifier(net, 1, vectorize=vectorize, random_state=0).fit(*blobs)
        for vectorize in ("auto", False)
    )
    assert "only one network" in automatic.fallback_reason_
    assert stack_sizes == [1] * stacked
    assert_same_net(automatic.estimators_[0], looped.estimators_[0], atol=1e-9)


def test_subnormal_momenta_become_zero(blobs):
    X, y = blobs
    ensemble = skens.VotingClassifier(classifier(max_epochs=1, batch_size=2), 2).fit(X, y)
    for net in ensemble.estimators_:
        net.optimizer_.state[net.module_.hidden.weight]["exp_avg"][:, 0] = 1e-40
    ensemble.partial_fit(np.tile(X * [0, 1, 1, 1, 1, 1], (5, 1)), np.tile(y, 5))
    momenta = net.optimizer_.state[net.module_.hidden.weight]["exp_avg"]
    assert not momenta[:, 0].any()
    assert momenta[:, 1:].all()


@pytest.mark.parametrize("module", [Net64, Pictures])
@pytest.mark.parametrize("name", ["GradientBoosting", "SnapshotEnsemble", "FastGeometric"])
def test_strategies_that_train_one_net_at_a_time(blobs, monkeypatch, name, module):
    X, y = blobs
    held_out = predefined_split(Dataset(X[90:], y[90:]))
    net = classifier(module, optimizer=optim.SGD, max_epochs=2, train_split=held_out)
    cls = getattr(skens, f"{name}Classifier")
    looped = cls(net, 2, vectorize=False, random_state=0).fit(X, y)
    monkeypatch.setattr(_grouping, "_MIN_STEPS_ALONE", 0)
    monkeypatch.delattr(skorch.NeuralNet, "run_single_epoch")
    stacked = cls(net, 2, random_state=0).fit(X, y)
    for one, other in zip(stacked.estimators_, looped.estimators_, strict=True):
        assert_same_net(one, other, atol=1e-9)
