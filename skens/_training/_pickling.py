"""Pickle nets for a worker or a checkpoint, which the same version of skens will read."""

from __future__ import annotations

import io
from typing import Any

import cloudpickle
from skorch import NeuralNet
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from skens._training._skorch import from_state
from skens._utils._parametrized import reduce_parametrized


def reduce_net(item: object) -> Any:
    """For `Pickler.reducer_override`: how to pickle nets and parametrized layers.

    skorch nests pickles of its own, which fail on a class in a notebook, and torch refuses a
    parametrized layer.
    """
    if isinstance(item, NeuralNet):
        return from_state, (type(item), {}), vars(item), None, None, _set_attributes
    if isinstance(item, nn.Module) and is_parametrized(item):
        return reduce_parametrized(item)
    return NotImplemented


def _set_attributes(net: NeuralNet, attributes: dict[str, object]) -> None:
    vars(net).update(attributes)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: object) -> Any:
        reduced = reduce_net(item)
        return super().reducer_override(item) if reduced is NotImplemented else reduced


def dumps(value: object) -> bytes:
    """`value` for another process, with the classes and functions that it can't import."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
