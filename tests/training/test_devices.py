"""A stack keeps to its modules' device. The meta device stands in for a GPU."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from skens._stack._program import NotStackableError
from tests.helpers import stack_of
from tests.training.layers import LAYERS, WIDTH, function, layer, linear
from tests.training.pretend_gpu import tensors

HOST_SCALARS = {
    "a random factor": function(lambda h: h * torch.rand(())),
    "a scale made before a layer": layer(
        lambda self, h: 1 / torch.sqrt(torch.tensor(8.0)) * self.inner(h), inner=linear
    ),
}
NAMES = [
    *("batch norm", "layer norm", "group norm", "embedding", "2-D convolution", "Dropout"),
    *("GRU's states", "LSTM with dropout", "LSTM with a projection", "attention with weights"),
    *("encoder with dropout", "causal dot product", "dot product with padding"),
]
MAKERS = {**{name: LAYERS[name] for name in NAMES}, **HOST_SCALARS}


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert len({x.device for x in tensors((args, kwargs)) if x.ndim}) <= 1, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", MAKERS)
def test_no_operation_mixes_devices(name):
    stack = stack_of(nn.Sequential(linear(), MAKERS[name]()).to("meta"))
    X = torch.empty(2, 5, WIDTH, device="meta")
    with OneDevice():
        output, backward = stack.record(X, training=True).forward(X)
        backward(torch.ones_like(output))
    assert {weights.grad.device for weights in stack.tensors if weights.requires_grad} == {X.device}


def test_a_draw_that_zeros_would_break_is_not_tried():
    """On a GPU it would fail an assertion in a kernel, after which the process can't use CUDA."""
    stack = stack_of(function(lambda h: h * h.softmax(1).multinomial(1))().to("meta"))
    with pytest.raises(NotStackableError, match="multinomial"):
        stack.record(torch.empty(2, 5, WIDTH, device="meta"), training=True)
