"""On a GPU the stacked path gives skorch's results, replays graphs, and never waits in a pass."""

import gc
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from scipy import sparse
from skorch.callbacks import EarlyStopping, EpochScoring, GradientNormClipping, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn, optim

import skens
from skens._data import _inputs
from skens._training import _lockstep, _memory
from skens._training._optimizer import ELEMENTWISE
from tests.helpers import Net, Net64, batch_norm, classifier, needs_gpu, regressor, weights_of
from tests.training.layers import PLAIN, SEQUENCES
from tests.training.test_chain import CHAINS
from tests.training.test_equivalence import (
    SETTINGS,
    SIDE_BY_SIDE,
    Centered,
    Frozen,
    Gated,
    Pictures,
    Tied,
    Tokens,
    assert_same_net,
    both_paths,
    kernel_for_pictures,
)
from tests.training.test_graphs import around
from tests.training.test_member_settings import SETTINGS as MEMBER_SETTINGS
from tests.training.test_member_settings import listed

pytestmark = needs_gpu


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(id(g)), replay(g)))
    return seen


@pytest.fixture
def no_waiting(monkeypatch):
    """Make it an error for the host to wait, from a pass's second batch until its last is done."""

    def set_mode(mode):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode(mode)

    def watched(self, training):
        for batch in batches(self, training):
            yield batch
            set_mode("error")
        set_mode("default")

    batches = _lockstep.LockstepEngine._batches
    monkeypatch.setattr(_lockstep.LockstepEngine, "_batches", watched)
    yield
    set_mode("default")


@pytest.mark.parametrize("name", SETTINGS)
def test_the_nets_own_settings(blobs, replays, name):
    both_paths(classifier(Net64, **SETTINGS[name]), *blobs, device="cuda")
    assert bool(replays) == (name != "own criterion")


@pytest.mark.parametrize("module", [Frozen, Pictures, Centered, Tied, Gated, *CHAINS.values()])
def test_modules(blobs, replays, module):
    net = classifier(
        module, optimizer=optim.SGD, optimizer__momentum=0.5, train_split=ValidSplit(4)
    )
    both_paths(net, *blobs, device="cuda")
    assert len(set(replays)) == 3  # a full batch, the last one, and the validation batch
    assert len(replays) == 6 * 4 - 3


@pytest.mark.parametrize("name", [*PLAIN, *SEQUENCES, "own slope", "an assertion"])
def test_layers(blobs, replays, name):
    both_paths(around(name), *blobs, device="cuda", atol=1e-7)
    if name in ("skip", "layer norm", "GRU", "LSTM", "encoder", "own slope", "an assertion"):
        assert bool(replays) == (name != "an assertion")


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", ["GRU", "LSTM with dropout", "encoder with dropout"])
def test_sequences_in_float32_and_bfloat16(blobs, name, mixed):
    """These types run other kernels than float64 does, such as those of fused attention."""
    net = classifier(lambda: around(name).module().float(), max_epochs=10)
    options = {"vectorize": True, "mixed_precision": mixed, "device": "cuda", "random_state": 0}
    assert skens.VotingClassifier(net, 3, **options).fit(*blobs).score(*blobs) > 0.8


@pytest.mark.parametrize("name", ["lr", "optimizer__weight_decay", "callbacks"])
def test_settings_per_member(blobs, no_waiting, replays, name):
    nets = [classifier(Net64, **{name: value}) for value in MEMBER_SETTINGS[name]]
    stacked, looped = (
        listed(nets, vectorize=flag, device="cuda").fit(*blobs) for flag in (True, False)
    )
    assert replays
    for one, other in zip(stacked.estimators_, looped.estimators_, strict=True):
        assert_same_net(one, other, atol=1e-7)


@pytest.mark.parametrize("optimizer", ELEMENTWISE)
def test_rates_that_part_ways(blobs, no_waiting, optimizer):
    plateau = LRScheduler("ReduceLROnPlateau", patience=0, threshold=0.12, factor=0.7)
    lr = {optim.Adadelta: 1.0, optim.SGD: 0.1, optim.RAdam: 0.1}.get(optimizer, 0.01)
    net = classifier(Net64, optimizer=optimizer, lr=lr, max_epochs=12, callbacks=[plateau])
    ensemble = both_paths(net, *blobs, n_estimators=5, device="cuda", atol=1e-6)
    assert len({tuple(net.history[:, "event_lr"]) for net in ensemble.estimators_}) > 1


def test_members_stop_early_one_by_one(blobs, replays):
    stopping = EarlyStopping(patience=2, threshold=0.05, load_best=True)
    net = classifier(Net64, max_epochs=60, train_split=ValidSplit(0.3), callbacks=[stopping])
    ensemble = both_paths(net, *blobs, n_estimators=5, device="cuda")
    assert len({len(member.history) for member in ensemble.estimators_}) > 1
    assert replays


@pytest.mark.parametrize("cls", SIDE_BY_SIDE)
def test_every_strategy_with_weights_and_folds(blobs, plane, cls):
    classifies = cls.__name__.endswith("Classifier")
    X, y = blobs if classifies else plane
    net = (classifier if classifies else regressor)(Net64, max_epochs=3, train_split=ValidSplit(4))
    weights = np.random.default_rng(0).uniform(0.1, 3, len(y))
    folds = {"cv": 3, "refit": False} if hasattr(cls, "cv") else {}
    both_paths(net, X[:119], y[:119], cls, weights[:119], device="cuda", **folds)


def real_net():
    callbacks = [EarlyStopping(load_best=True), GradientNormClipping(1.0)]
    layers = lambda: nn.Sequential(batch_norm(), nn.Dropout(0.1))  # noqa: E731
    return classifier(module__middle=layers, train_split=ValidSplit(5), callbacks=callbacks)


QUIET = {
    "layers and callbacks": lambda: skens.BaggingClassifier(real_net()),
    "a schedule by batch": lambda: skens.VotingClassifier(classifier(**SETTINGS["cycle"])),
    "the default classifier": skens.VotingClassifier,
    "the default regressor": skens.VotingRegressor,
    "soft trees": lambda: skens.VotingClassifier(skens.nets.SoftTree),
    "fusion": skens.FusionClassifier,
    "soft boosting": skens.SoftGradientBoostingClassifier,
    "adversarial": skens.AdversarialTrainingClassifier,
}


@pytest.mark.parametrize("name", QUIET)
def test_the_host_never_waits_inside_a_pass(blobs, no_waiting, replays, name):
    X, y = blobs
    ensemble = QUIET[name]().set_params(n_estimators=3, device="cuda", random_state=0)
    ensemble.fit(X, y, sample_weight=np.linspace(1, 2, len(y)))
    assert ensemble.vectorized_
    assert replays
    assert ensemble.score(X, y) > 0.8


@pytest.mark.parametrize("cls", [skens.GradientBoostingClassifier, skens.GradientBoostingRegressor])
def test_gradient_boosting_never_waits_inside_a_pass(blobs, no_waiting, stack_sizes, cls):
    assert cls(n_estimators=3, device="cuda", random_state=0).fit(*blobs).score(*blobs) > 0.7
    assert stack_sizes == [1, 1, 1]


def test_the_watch_on_waits_can_fail(blobs, no_waiting):
    class Waiting(nn.CrossEntropyLoss):
        def forward(self, logits, y):
            return super().forward(logits, y) + 0 * logits.max().item()

    with pytest.raises(RuntimeError, match="synchronizing"):
        skens.VotingClassifier(classifier(criterion=Waiting), 2, device="cuda").fit(*blobs)


@pytest.mark.parametrize("form", ["too large", "sparse"])
def test_data_that_stays_on_the_host(blobs, no_waiting, monkeypatch, form):
    X, y = blobs
    expected = skens.VotingClassifier(classifier(), 2, device="cuda", random_state=0).fit(X, y)
    if form == "too large":
        monkeypatch.setattr(_inputs, "free_bytes", lambda device: 0)
    X = sparse.csr_matrix(X) if form == "sparse" else X
    found = skens.VotingClassifier(classifier(), 2, device="cuda", random_state=0).fit(X, y)
    assert torch.equal(weights_of(found.estimators_[1]), weights_of(expected.estimators_[1]))


def test_embeddings(blobs, no_waiting, replays):
    tokens = np.random.default_rng(0).integers(10, size=(120, 5))
    both_paths(classifier(Tokens), tokens, blobs[1], device="cuda")
    assert replays


class Rescaling(Net64):
    def forward(self, x):
        return super().forward(x * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device))


class DrawingInPython(Net64):
    def forward(self, x):
        return super().forward(x + 0 * random.random())


class DrawingOnTheHost(Net64):
    def forward(self, x):
        return super().forward(x + 0 * torch.rand(()))


@pytest.mark.parametrize("module", [Rescaling, DrawingInPython, DrawingOnTheHost])
def test_a_forward_that_needs_the_host_is_not_replayed(blobs, replays, module):
    both_paths(classifier(module), *blobs, device="cuda")
    assert not replays


@pytest.mark.parametrize("middle", [nn.Dropout, lambda: nn.Sequential(nn.Dropout(), nn.PReLU())])
def test_each_replay_draws_new_masks_from_the_seed(blobs, replays, middle):
    net = classifier(Net(middle=middle), lr=0, batch_size=-1, iterator_train__shuffle=False)
    ensemble = skens.VotingClassifier(net, 2, reinitialize=False, device="cuda", random_state=0)
    state = torch.cuda.get_rng_state()
    first, second = (
        [member.history[:, "train_loss"] for member in ensemble.fit(*blobs).estimators_]
        for _ in range(2)
    )
    assert replays
    assert first == second
    assert len(np.unique(first)) == 2 * 6
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.parametrize("module", [Net(middle=batch_norm), Pictures().float(), Gated().float()])
def test_mixed_precision_stays_near_float32(blobs, replays, module, vectorize):
    def losses(mixed):
        ensemble = skens.VotingClassifier(classifier(module, lr=0.003), 2, reinitialize=False)
        ensemble.set_params(
            mixed_precision=mixed, vectorize=vectorize, device="cuda", random_state=0
        )
        return np.array(ensemble.fit(*blobs).estimators_[1].history[:, "train_loss"])

    assert 1e-5 < np.abs(losses(True) - losses(False)).max() < 5e-2
    assert bool(replays) == vectorize


def test_convolutions_are_grouped_by_vmap(monkeypatch):
    kernel, X = kernel_for_pictures("cuda"), torch.randn(2, 7, 3, 16, 16, device="cuda")
    kernel(X)  # the first call also tries which operations vmap can run
    calls, vmap = [], torch.vmap
    monkeypatch.setattr(torch, "vmap", lambda *a, **k: (calls.append(1), vmap(*a, **k))[1])
    kernel(X)
    assert len(calls) == 2


@pytest.mark.parametrize("free", [None, 200_000])
def test_stacks_fit_the_free_memory(blobs, monkeypatch, stack_sizes, free):
    if free:
        monkeypatch.setattr(_memory, "free_bytes", lambda device: free)
    skens.VotingClassifier(classifier(Net64), 12, device="cuda").fit(*blobs)
    count = len(stack_sizes)
    assert count == 1 if free is None else 1 < count < 12


@pytest.mark.filterwarnings("ignore:.*only partly trained")
def test_an_interrupted_fit_can_be_collected_during_the_next(blobs):
    def fit(score):
        net = classifier(callbacks=[EpochScoring(score, on_train=True, name="score")])
        return skens.VotingClassifier(net, 2, device="cuda", random_state=0).fit(*blobs)

    def collect(net, X, y):
        tracebacks.clear()
        gc.collect()
        torch.cuda.empty_cache()
        return 0

    expected = fit(lambda net, X, y: 0)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(lambda net, X, y: signal.raise_signal(signal.SIGINT))
    tracebacks = [caught]
    del caught
    assert torch.equal(*(weights_of(each.estimators_[1]) for each in (fit(collect), expected)))


def test_fits_leave_no_memory_behind(blobs):
    def held_after_a_fit():
        skens.VotingClassifier(real_net(), 4, device="cuda").fit(*blobs)
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    first, *_, last = [held_after_a_fit() for _ in range(10)]
    assert last[0] == first[0]
    assert last[1] <= first[1] + 2**23
