"""The code for GPUs, on a CPU that stands in for one: replays, their release, and waiting."""

import signal

import numpy as np
import pytest
import torch
from skorch.callbacks import EarlyStopping, EpochScoring
from skorch.dataset import Dataset, ValidSplit
from skorch.helper import predefined_split
from torch import nn, optim

import skens
from skens._training import _grouping, _steps
from tests.helpers import Net64, classifier
from tests.training.layers import LAYERS, WIDTH
from tests.training.pretend_gpu import Graph, PretendGPU, Watch
from tests.training.test_equivalence import both_paths


@pytest.fixture
def gpu(monkeypatch):
    return PretendGPU(monkeypatch)


def around(name):
    """A net with one of `LAYERS` in its middle."""

    def module():
        return nn.Sequential(nn.Linear(6, WIDTH), LAYERS[name](), nn.Linear(WIDTH, 3)).double()

    return classifier(module, optimizer=optim.SGD, max_epochs=2, batch_size=60)


@pytest.mark.parametrize(
    ("name", "replayed"),
    [
        *[(name, True) for name in ("GRU", "LSTM's states", "encoder with padding", "batch norm")],
        ("own slope", True),
        ("an assertion", False),
    ],
)
def test_replays_give_skorchs_results(blobs, gpu, name, replayed):
    both_paths(around(name), *blobs)
    assert gpu.replays == 3 * replayed
    assert not gpu.alive


def test_graphs_are_released_before_the_remaining_members_capture_theirs(blobs, gpu, monkeypatch):
    alive, begin = [], Graph.capture_begin
    monkeypatch.setattr(
        Graph, "capture_begin", lambda *a, **k: (alive.append(gpu.alive), begin(*a, **k))
    )
    stopping = EarlyStopping(patience=1, threshold=0.2)
    net = classifier(max_epochs=30, batch_size=45, train_split=ValidSplit(4), callbacks=[stopping])
    skens.VotingClassifier(net, 4, random_state=0).fit(*blobs)
    assert alive.count(0) > 1
    assert max(alive) == 1  # the graph for training, while that for validation is captured


@pytest.mark.filterwarnings("ignore:.*only partly trained")
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_graphs_are_released_however_a_fit_ends(blobs, gpu, error):
    def fail(net, X, y):
        assert gpu.alive
        return signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    net = classifier(callbacks=[EpochScoring(fail, on_train=True)])
    with pytest.raises(error):
        skens.VotingClassifier(net, 2).fit(*blobs)
    assert not gpu.alive


@pytest.mark.filterwarnings("ignore:.*only partly trained")
def test_ctrl_c_waits_for_the_end_of_a_capture(blobs, gpu, monkeypatch):
    begin = Graph.capture_begin
    monkeypatch.setattr(
        Graph,
        "capture_begin",
        lambda *a, **k: (begin(*a, **k), signal.raise_signal(signal.SIGINT)),
    )
    with pytest.raises(KeyboardInterrupt):
        skens.VotingClassifier(classifier(), 2).fit(*blobs)
    (graph,) = gpu.graphs
    assert graph.kernels
    assert not graph.is_alive
    assert not gpu.watchers


class Unstackable(Net64):
    def forward(self, x):
        return super().forward(x * x.max().item() if len(x) == 24 else x)


def test_graphs_are_released_when_the_stack_is_given_up(blobs, gpu):
    assert not skens.VotingClassifier(classifier(Unstackable), 2).fit(*blobs).vectorized_
    assert gpu.replays
    assert not gpu.alive


@pytest.fixture
def waits(gpu, monkeypatch):
    """For each stacked step, whether the host waited."""
    found, step = [], _steps.StackedSteps.step

    def watched(self, batch):
        before = gpu.waits
        with Watch(gpu):
            outcome = step(self, batch)
        found.append(gpu.waits > before)
        return outcome

    monkeypatch.setattr(_steps.StackedSteps, "step", watched)
    monkeypatch.setattr(_grouping, "_MIN_STEPS_ALONE", 0)
    return found


@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
@pytest.mark.parametrize("soft", ["", "Soft"])
def test_boosting_waits_once_for_each_member_at_most(blobs, gpu, waits, soft, task):
    X, y = blobs
    held_out = predefined_split(Dataset(X[:9], y[:9]))  # for which the earlier members run again
    net = getattr(skens, f"Net{task}")(Net64, max_epochs=2, batch_size=60, train_split=held_out)
    net.set_params(module__n_outputs=3 if task == "Classifier" else 1)
    cls = getattr(skens, f"{soft}GradientBoosting{task}")
    stacked = cls(net, 2, random_state=0).fit(X, y)
    assert np.flatnonzero(waits).tolist() == ([] if soft else [6])
    assert gpu.replays == 4
    looped = cls(net, 2, vectorize=False, random_state=0).fit(X, y)
    torch.testing.assert_close(stacked.transform(X), looped.transform(X))
