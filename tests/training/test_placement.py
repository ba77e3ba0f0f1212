"""A pass keeps to the members' device, and reads no value back.

Tensors on torch's `meta` device have no values, so reading one is an error, as is mixing one with a
tensor on the CPU.
"""

import numpy as np
import pytest
import torch
from skorch.callbacks import GradientNormClipping
from skorch.dataset import ValidSplit
from torch import nn, optim

import skens
from skens._data._data import read_data
from skens._training import _memory
from skens._training._adapter import NetAdapter
from skens._training._batches import stacked_batches
from skens._training._jobs import Job
from skens._training._steps import StackedSteps
from tests.helpers import Net64, batch_norm, classifier
from tests.training.test_equivalence import Gated, Pictures

CLIPPED = {"train_split": ValidSplit(4), "callbacks": [GradientNormClipping(1.0)]}
NETS = {
    "chain": lambda: classifier(
        module__middle=lambda: nn.Sequential(batch_norm(), nn.Dropout()), **CLIPPED
    ),
    "rules": lambda: classifier(Pictures, optimizer=optim.RMSprop, **CLIPPED),
    "vmap": lambda: classifier(Gated, criterion__label_smoothing=0.1, **CLIPPED),
    "scaled targets": lambda: skens.NetRegressor(Net64, module__n_outputs=1, **CLIPPED),
}


def steps_on_meta(make_net, X, y):
    """A net is probed on values, so it is set up on the CPU and then moved."""
    classify = not isinstance(make_net(), skens.NetRegressor)
    data = read_data(X, y, np.linspace(1, 2, len(y)), classify=classify, whom="test")
    members = [NetAdapter(Job("net", make_net(), seed), data) for seed in range(2)]
    for rate, member in zip((0.1, 0.01), members, strict=True):
        member.net.device, member.net.lr = "meta", rate
        member.net.module_.to("meta")
        member.net.initialize_optimizer()
        member._start_batches(np.random.default_rng(0))
    return StackedSteps(members, replay=False)


@pytest.mark.parametrize("name", NETS)
def test_steps_run_without_values(blobs, name):
    steps = steps_on_meta(NETS[name], *blobs)
    for training in (True, False):
        steps.begin_pass(training)
        with torch.set_grad_enabled(training):
            batches = list(stacked_batches([m.batches(training=training) for m in steps.members]))
            outcomes = [steps.step(batch) for batch in batches]
        assert all(tensor.is_meta for batch in batches for tensor in batch[:3])
        assert all(losses.is_meta and losses.shape == (2,) for losses, _ in outcomes)
    steps.store()
    for net in steps.nets:
        moments = [m for state in net.optimizer_.state.values() for m in state.values() if m.ndim]
        assert moments
        assert all(moment.is_meta for moment in moments)


@pytest.mark.parametrize(("free", "room"), [(80, 20), (41, 20), (39, 10), (5, 2.5)])
def test_a_gpus_stacks_change_only_when_its_memory_is_short(monkeypatch, free, room):
    properties = type("Properties", (), {"total_memory": 80 * 2**30})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(_memory, "free_bytes", lambda device: free * 2**30)
    assert _memory._stack_bytes(torch.device("cuda")) == room * 2**30
