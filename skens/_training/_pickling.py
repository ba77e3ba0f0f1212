"""Pickle nets for a worker or a checkpoint, which the same version of skens will read."""

from __future__ import annotations

import io
from types import NotImplementedType

import cloudpickle
from skorch import NeuralNet
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from skens._utils._parametrized import reduce_parametrized


def reduce_net(item: object) -> tuple | NotImplementedType:
    """Reduce nets and parametrized layers, as a `Pickler.reducer_override`.

    skorch's nested pickles fail on a class from a notebook, and torch refuses parametrized layers.
    """
    if isinstance(item, NeuralNet):
        return object.__new__, (type(item),), vars(item), None, None, _set_attributes
    if isinstance(item, nn.Module) and is_parametrized(item):
        return reduce_parametrized(item)
    return NotImplemented


def _set_attributes(net: NeuralNet, attributes: dict[str, object]) -> None:
    vars(net).update(attributes)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: object) -> tuple | NotImplementedType:
        reduced = reduce_net(item)
        return super().reducer_override(item) if reduced is NotImplemented else reduced


def dumps(value: object) -> bytes:
    """Pickle `value` for another process, with the classes and functions that it can't import."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
