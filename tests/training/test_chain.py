"""Chains of dense layers train without autograd, and a user's `forward` runs in every step."""

import functools
import random

import numpy as np
import pytest
import torch
from skorch.callbacks import GradientNormClipping
from skorch.dataset import ValidSplit
from torch import nn, optim
from torch.nn import functional as F

import skens
from skens._stack._chain import Chain
from skens._stack._program import NotStackableError
from skens.nets import MLP, SoftTree
from tests.helpers import Net64, classifier, flat, log_softmax, regressor, softmax, stack_of
from tests.training.test_equivalence import Centered, Frozen, Gated, Tied, both_paths


def layers(*makers):
    return lambda: nn.Sequential(*(make() for make in makers)).double()


def around(*middle):
    return layers(lambda: nn.Linear(6, 8), *middle, lambda: nn.Linear(8, 3))


def with_forward(forward):
    return type("Module", (Net64,), {"forward": forward})


def scaled_mlp():
    module = MLP(6, 3, hidden_sizes=(8, 8)).double()
    module.input_shift.normal_()
    module.input_scale.uniform_(1, 2)
    return module


class Functional(Net64):
    def forward(self, x):
        x = F.relu(x.view(x.size(0), 2, 3) / 2 - 0.1, inplace=True).flatten(1)
        x = F.linear(x, weight=self.hidden.weight).relu_().sigmoid() / 3
        return self.out(torch.softmax(x, dim=-1))


class FrozenAfter(Net64):
    def __init__(self):
        super().__init__(middle=lambda: nn.BatchNorm1d(16))
        self.middle.weight.requires_grad_(False)
        self.out.weight.requires_grad_(False)


class Recurring(Net64):
    def __init__(self):
        super().__init__(middle=lambda: nn.Linear(16, 16))

    def forward(self, x):
        return self.out(self.middle(self.middle(self.hidden(x)).tanh().relu()))


NORM = functools.partial(nn.BatchNorm1d, 8)
CHAINS = {
    "relu": around(lambda: nn.ReLU(inplace=True)),
    "other activations": around(
        lambda: nn.LeakyReLU(0.2, True),
        lambda: nn.ELU(0.7),
        nn.GELU,
        lambda: nn.GELU("tanh"),
        nn.SiLU,
    ),
    "batch norm": around(lambda: NORM(momentum=0.3, eps=0.01), nn.ReLU),
    "bare batch norm": around(lambda: NORM(affine=False, track_running_stats=False), nn.Tanh),
    "batch norm first": layers(lambda: nn.BatchNorm1d(6), lambda: nn.Linear(6, 3, bias=False)),
    "log-softmax": functools.partial(Net64, end=log_softmax),
    "our MLP": scaled_mlp,
    "functional": Functional,
    "frozen layers": FrozenAfter,
    "a layer used twice": Recurring,
    "the number of rows": with_forward(lambda self, x: self.out(self.hidden(x / len(x)))),
}
ROWS = torch.linspace(-2, 2, 42, dtype=torch.float64).view(7, 6)


@pytest.fixture
def chain_steps(monkeypatch):
    calls, forward = [], Chain.forward
    monkeypatch.setattr(Chain, "forward", lambda self, X: (calls.append(1), forward(self, X))[1])
    return calls


@pytest.mark.parametrize("smoothing", [0, 0.1], ids=["loss by hand", "loss by autograd"])
@pytest.mark.parametrize("module", [*CHAINS.values(), Frozen], ids=[*CHAINS, "frozen start"])
def test_a_chain_gives_skorchs_results(blobs, chain_steps, module, smoothing):
    net = classifier(
        module,
        criterion__label_smoothing=smoothing,
        optimizer=optim.SGD,
        lr=0.1,
        max_epochs=2,
        train_split=ValidSplit(4),
        callbacks=[GradientNormClipping(0.8)],
    )
    both_paths(net, *blobs, weights=np.linspace(0.5, 2, 120), n_estimators=2)
    assert len(chain_steps) == 2 * 4


def test_other_outputs(blobs, plane, chain_steps):
    both_paths(classifier(Net64, module__end=softmax, criterion=nn.NLLLoss, max_epochs=1), *blobs)
    both_paths(regressor(Net64, module__end=flat, max_epochs=1), *plane, skens.FusionRegressor)
    assert len(chain_steps) == 2 * 4


def test_dropout_masks_the_gradient_as_it_masked_the_output():
    module = nn.Sequential(nn.Linear(6, 500), nn.Dropout(0.25)).double()
    stack, X = stack_of(module), ROWS.expand(2, 7, 6)
    output = stack.record(X, training=True).chain(X)
    output.sum().backward()
    kept = (output != 0).double()
    assert float(kept.mean()) == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(*kept)
    torch.testing.assert_close(output, module[0](ROWS) * kept / 0.75)
    torch.testing.assert_close(stack.tensors[1].grad, kept.sum(1) / 0.75)
    torch.testing.assert_close(stack.record(X, training=False).chain(X)[1], module[0](ROWS))


def test_a_batch_norm_refuses_a_lone_row_as_it_does_in_skorch(blobs):
    net = classifier(CHAINS["batch norm"], batch_size=1)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        skens.VotingClassifier(net, 2, vectorize=True).fit(*blobs)


def without_gradient(self, x):
    with torch.no_grad():
        x = self.hidden(x)
    return self.out(x)


def with_hook(self, x):
    x = self.hidden(x)
    x.register_hook(torch.neg)
    return self.out(x)


def with_dead_end(self, x):
    x = self.hidden(x)
    x.relu()
    return self.out(x)


NO_CHAINS = {
    "mixes rows": Centered,
    "reads weights": Tied,
    "other weights": Gated,
    "no_grad": with_forward(without_gradient),
    "a dead end": with_forward(with_dead_end),
    "detach": with_forward(lambda self, x: self.out(self.hidden(x).detach())),
    "data": with_forward(lambda self, x: self.out(self.hidden(x).data)),
    "a skip": with_forward(lambda self, x: self.out((h := self.hidden(x)) - h.relu())),
    "softmax over rows": with_forward(lambda self, x: self.out(self.hidden(x).softmax(0))),
    "rounded division": with_forward(
        lambda self, x: self.out(self.hidden(x).div(2, rounding_mode="floor"))
    ),
    "another type": with_forward(lambda self, x: self.out(self.hidden(x).float().double())),
    "a trained shift": with_forward(lambda self, x: self.out(self.hidden(x) - self.hidden.bias)),
    "a sequence": layers(lambda: nn.Unflatten(1, (2, 3)), lambda: nn.Linear(3, 1), nn.Flatten),
}


@pytest.mark.parametrize("name", NO_CHAINS)
def test_what_is_no_chain(name):
    assert stack_of(NO_CHAINS[name]()).record(ROWS.expand(2, 7, 6), training=True).chain is None
    assert torch.is_grad_enabled()


def test_a_hook_on_a_tensor_is_not_skipped():
    with pytest.raises(NotStackableError, match=r"passes a .*function"):
        stack_of(with_forward(with_hook)()).record(ROWS.expand(2, 7, 6), training=True)


SIZES = []
GENERATOR = np.random.default_rng(0)


def note(x):
    SIZES.append(len(x))
    return x


class NotingInItsClass(Net64):
    sizes = []  # noqa: RUF012

    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        self.sizes.append(len(x))
        return super().forward(x)


class CountingInItsClass(Net64):
    calls = 0

    def forward(self, x):
        CountingInItsClass.calls += 1
        return super().forward(x)


class OwnGenerator(Net64):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (functools.partial(Net64, end=lambda x: x / (1 + GENERATOR.random())), "from step to step"),
        (OwnGenerator, "modules differ"),
    ],
)
def test_random_numbers_from_outside_torch_are_not_shared(blobs, module, cause):
    assert cause in skens.VotingClassifier(classifier(module), 2).fit(*blobs).fallback_reason_


@pytest.mark.parametrize(
    ("module", "count"),
    [
        (NotingInItsClass, lambda: len(NotingInItsClass.sizes)),
        (CountingInItsClass, lambda: CountingInItsClass.calls),
        (functools.partial(Net64, end=note), lambda: len(SIZES)),
    ],
)
def test_a_users_forward_runs_for_every_batch(module, count):
    stack, before = stack_of(module()), count()
    for _ in range(3):
        assert stack.record(ROWS.expand(2, 7, 6), training=True).chain is not None
    assert count() == before + 3


@pytest.mark.parametrize(
    "module", [MLP(6, 3), SoftTree(6, 3), nn.Sequential(nn.Linear(6, 3), nn.Softmax(1))]
)
def test_the_forward_of_torchs_layers_and_ours_is_recorded_once(module, monkeypatch):
    stack, X = stack_of(module), torch.ones(2, 7, 6)
    kernel = stack.record(X, training=True)
    monkeypatch.delattr(type(module), "forward")
    assert stack.record(X, training=True) is kernel


def test_a_forward_with_effects_runs_in_every_step(blobs):
    def calls(epochs):
        SIZES.clear()
        net = classifier(module__end=note, max_epochs=epochs)
        assert skens.VotingClassifier(net, 2).fit(*blobs).fallback_reason_ is None
        return len(SIZES)

    assert calls(2) - calls(1) == 4
