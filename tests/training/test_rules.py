"""Layers that have a stacked version run by it, and train as they do one by one."""

import pytest
import torch
from torch import nn

from skens._stack._execute import Executor
from tests.helpers import Net64, classifier
from tests.training.test_equivalence import both_paths


class Category(nn.Embedding):
    """Takes its indices from a column of floats, and joins their embedding to the others."""

    def forward(self, x):
        index = x[:, 0].detach().sigmoid().mul(3).long()
        return torch.cat([super().forward(index), x[:, 1:]], dim=1)


# Each makes a layer, and gives the shape in which it takes a row's 16 values.
LAYERS = {
    "layer norm": (lambda: nn.LayerNorm(4, eps=0.01), (4, 4)),
    "batch norm": (lambda: nn.BatchNorm1d(4), (4, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4, eps=0.01), (4, 2, 2)),
    "group norm without weights": (lambda: nn.GroupNorm(2, 16, affine=False), (16,)),
    "1-D convolution": (lambda: nn.Conv1d(4, 4, 3, padding=1), (4, 4)),
    "2-D convolution": (lambda: nn.Conv2d(1, 4, 3), (1, 4, 4)),
    "embedding of a column": (lambda: Category(4, 1), (16,)),
    "pooling": (lambda: nn.MaxPool1d(3, 1, 1), (4, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_by_rules_alone(blobs, monkeypatch, name):
    make, shape = LAYERS[name]
    # The other two ways give the same results, so they are taken away.
    monkeypatch.delattr(torch, "vmap")
    monkeypatch.delattr(Executor, "_by_loop")

    def middle():
        return nn.Sequential(nn.Unflatten(1, shape), make(), nn.Flatten())

    net = classifier(Net64, module__middle=middle, max_epochs=1, optimizer=torch.optim.SGD)
    both_paths(net, *blobs)
