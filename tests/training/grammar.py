"""A grammar of training jobs: a module, a criterion, the net's settings and a strategy."""

import random
from typing import NamedTuple

import numpy as np
import torch
from skorch.callbacks import EarlyStopping, GradientNormClipping, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn, optim
from torch.nn import functional as F

import skens
from tests.helpers import classifier, regressor
from tests.training.layers import HABITS, LAYERS, LOGGED_RANDOM, UNLOGGED_RANDOM, WIDTH, Logged

N_ROWS, N_FEATURES, N_CLASSES = 39, 5, 3


class Network(nn.Module):
    """The named layers between two linear ones. Its `key` tells it from the other members.

    `logs` has, by key, the draws that its layers are to replay. With `keep`, all members but the
    one with that key start from other weights.
    """

    def __init__(
        self, layers, n_outputs, halves_input=False, returns_more=False, logs=None, keep=None
    ):
        super().__init__()
        self.register_buffer("key", torch.randint(2**62, ()))
        self.first, self.last = nn.Linear(N_FEATURES, WIDTH), nn.Linear(WIDTH, n_outputs)
        self.layers = nn.Sequential(*(LAYERS[name]() for name in layers))
        self.halves_input, self.returns_more = halves_input, returns_more
        self.double()
        if logs is not None:
            for layer, log in zip(self.logged(), logs[int(self.key)], strict=True):
                layer.log, layer.replays = log, True
        if keep not in (None, int(self.key)):
            self.first.weight.data *= -2

    def logged(self):
        return [layer for layer in self.layers if isinstance(layer, Logged)]

    def forward(self, x):
        if self.halves_input and not x.requires_grad:
            x /= 2
        hidden = self.layers(self.first(x).tanh())
        return (self.last(hidden), {"hidden": hidden}) if self.returns_more else self.last(hidden)


class WithPenalty(nn.Module):
    def forward(self, outputs, y):
        output, more = outputs
        loss = F.mse_loss if y.is_floating_point() else F.cross_entropy
        return loss(output, y) + 0.1 * more["hidden"].view(-1).square().mean()


class Dice(nn.Module):
    def forward(self, logits, y):
        proba, targets = logits.sigmoid().view(-1), F.one_hot(y, N_CLASSES).view(-1)
        return 1 - 2 * (proba * targets).sum() / (proba.sum() + targets.sum())


class SmoothedInTraining(nn.Module):
    def forward(self, logits, y):
        return F.cross_entropy(logits, y, label_smoothing=0.3 if self.training else 0)


class Tempered(nn.CrossEntropyLoss):
    def forward(self, logits, y):
        return super().forward(logits.mul_(0.5), y)


class Annealed(nn.CrossEntropyLoss):
    calls = 0

    def forward(self, logits, y):
        self.calls += self.training
        return super().forward(logits / (1 + 1 / (1 + self.calls)), y)


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.ones(N_CLASSES, dtype=torch.float64))

    def forward(self, logits, y):
        self.counts += torch.bincount(y, minlength=N_CLASSES)
        return F.cross_entropy(logits, y, weight=1 / self.counts)


class Correlation(nn.Module):
    def forward(self, output, y):
        output, y = output.view(-1), y.view(-1)
        return (output - y).square().mean() - ((output - output.mean()) * y).mean()


class Hardest(nn.Module):
    def forward(self, output, y):
        errors = (output - y).abs().view(-1)
        return errors[errors >= errors.median().item()].mean()


CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64)
# By task: the criteria that give a loss for each row, as sample weights need, and the others.
ROWWISE_CRITERIA = {
    "Classifier": [
        {"criterion": nn.CrossEntropyLoss},
        {"criterion": nn.CrossEntropyLoss, "criterion__label_smoothing": 0.1},
        {"criterion": nn.CrossEntropyLoss, "criterion__weight": CLASS_WEIGHTS},
        {"criterion": nn.CrossEntropyLoss, "criterion__reduction": "sum"},
        {"criterion": Tempered},
        {"criterion": Annealed},
    ],
    "Regressor": [{"criterion": each} for each in (nn.MSELoss, nn.L1Loss, nn.HuberLoss)],
}
OTHER_CRITERIA = {
    "Classifier": [{"criterion": each} for each in (Dice, SmoothedInTraining, Balanced)],
    "Regressor": [{"criterion": each} for each in (Correlation, Hardest)],
}
OPTIMIZERS = [
    {"optimizer": optim.SGD},
    {"optimizer": optim.SGD, "optimizer__momentum": 0.9, "optimizer__nesterov": True},
    *(
        {"optimizer": each, "optimizer__eps": 1e-4}
        for each in (optim.Adam, optim.AdamW, optim.RMSprop)
    ),
]
SCHEDULERS = [
    LRScheduler("StepLR", step_size=1, gamma=0.5),
    LRScheduler("ExponentialLR", gamma=0.9, step_every="batch"),
    LRScheduler("ReduceLROnPlateau", patience=0, threshold=0.03),
]
STRATEGIES = [*["Voting"] * 4, "Bagging", "AdversarialTraining", "Fusion", "SoftGradientBoosting"]


class Case(NamedTuple):
    """What the grammar gives for one seed."""

    seed: int
    strategy: str
    task: str
    layers: list[str]
    settings: dict  # of all nets
    members: list[dict]  # each member's own settings
    weighted: bool

    @property
    def is_repeatable(self):
        """Whether members that train one by one can be given the random draws of a stack."""
        return UNLOGGED_RANDOM.keys().isdisjoint(self.layers)

    def data(self):
        rng = np.random.default_rng(self.seed)
        X = rng.normal(size=(N_ROWS, N_FEATURES))
        ranks = (X[:, 0] + X[:, 1] * X[:, 2]).argsort().argsort() / N_ROWS
        y = (N_CLASSES * ranks).astype(int) if self.task == "Classifier" else 2 * ranks - 1
        return X, y, rng.uniform(0.2, 2, N_ROWS) if self.weighted else None

    def fit(self, vectorize, **module_arguments):
        make, n_outputs = (classifier, N_CLASSES) if self.task == "Classifier" else (regressor, 1)
        arguments = {"layers": self.layers, "n_outputs": n_outputs, **module_arguments}
        shared = {**self.settings, **{f"module__{name}": arguments[name] for name in arguments}}
        nets = [make(Network, **{**shared, **member}) for member in self.members]
        ensemble = getattr(skens, self.strategy + self.task)(
            vectorize=vectorize, random_state=self.seed
        )
        if any(self.members):
            ensemble.set_params(estimator=[(f"net{i}", net) for i, net in enumerate(nets)])
        else:
            ensemble.set_params(estimator=nets[0], n_estimators=len(nets))
        X, y, weights = self.data()
        return ensemble.fit(X, y, sample_weight=weights)


def generate(seed):
    """The case for a seed."""
    rng = random.Random(seed)
    strategy, task = rng.choice(STRATEGIES), rng.choice(["Classifier", "Classifier", "Regressor"])
    groups = [rng.choice(HABITS) for _ in range(rng.randint(1, 3))]
    groups += rng.choice([[], [], [LOGGED_RANDOM], [UNLOGGED_RANDOM]])
    rng.shuffle(groups)
    layers = [rng.choice(list(group)) for group in groups]

    weighted = rng.random() < 0.25
    criteria = ROWWISE_CRITERIA[task] + ([] if weighted else OTHER_CRITERIA[task])
    if returns_more := rng.random() < 0.1:
        criteria = ROWWISE_CRITERIA[task][:2] + [{"criterion": WithPenalty}] * 2 * (not weighted)
    callbacks = rng.choice([[], [], [rng.choice(SCHEDULERS)]])
    # A member that stops early would change the draws of the others.
    if UNLOGGED_RANDOM not in groups and rng.random() < 0.15:
        callbacks = [*callbacks, EarlyStopping("train_loss", patience=1, threshold=0.03)]

    if strategy == "AdversarialTraining":
        # Behind a batch norm, L1Loss can have no gradient, and the step would follow its rounding.
        criteria = [
            {"criterion": nn.SmoothL1Loss} if each["criterion"] is nn.L1Loss else each
            for each in criteria
        ]

    def own_settings():
        return {
            "lr": rng.choice([0.003, 0.01, 0.03]),
            "optimizer__weight_decay": rng.choice([0, 0, 0.1]),
            "callbacks": callbacks + rng.choice([[], [], [GradientNormClipping(rng.random())]]),
            **rng.choice(criteria),
        }

    settings = {
        "max_epochs": 3 if callbacks else 2,
        "batch_size": rng.choice([14, 16, 16]),
        "iterator_train__shuffle": rng.random() < 0.8,
        "train_split": rng.choice([None, ValidSplit(0.2, random_state=0)]),
        "module__halves_input": rng.random() < 0.1,
        "module__returns_more": returns_more,
        **rng.choice(OPTIMIZERS),
    }
    count = rng.choice([2, 2, 3])
    if strategy == "Voting" and rng.random() < 0.5:
        members = [own_settings() for _ in range(count)]
    else:
        members, settings = [{}] * count, {**settings, **own_settings()}
    return Case(seed, strategy, task, layers, settings, members, weighted)
