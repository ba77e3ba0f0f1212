"""Several modules of one design as one function, over tensors with a first axis of members."""

from __future__ import annotations

import contextlib
import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.func import functional_call, vmap

from skens._stack._layers import STACKED, IndexedEmbedding, ViewsMayCopy
from skens._utils._tensors import call, map_tensors, tensors_in, with_tensors


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's parameters and buffers."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


class Slot(NamedTuple):
    """All members' values of one parameter or buffer."""

    tensor: torch.Tensor
    transposed: bool  # products are faster with a linear layer's weights as (in, out)

    def by_member(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turn a tensor laid out like this slot into the members' layout, or the other way."""
        return tensor.mT if self.transposed else tensor


class Stack(ABC):
    """The members' weights, copied into stacked tensors that can be trained and stored back."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.n_members = len(modules)
        self.template = copy.deepcopy(modules[0])
        self._own = [named_tensors(module) for module in modules]
        self.slots: dict[str, Slot] = {}
        for name, first in self._own[0].items():
            transposed = self._is_transposed(name)
            stacked = torch.stack([own[name].detach() for own in self._own])
            stacked = stacked.mT.contiguous() if transposed else stacked
            self.slots[name] = Slot(stacked.requires_grad_(first.requires_grad), transposed)

    def _is_transposed(self, name: str) -> bool:
        return False

    @abstractmethod
    def __call__(self, X: Any) -> torch.Tensor:
        """The outputs, of shape (members, rows, ...), for inputs of such a shape."""

    def train(self, mode: bool) -> None:
        """Switch between training and evaluation."""
        self.template.train(mode)

    def store(self) -> None:
        """Copy the weights back into the members' own modules."""
        with torch.no_grad():
            for name, slot in self.slots.items():
                for own, values in zip(self._own, slot.by_member(slot.tensor), strict=True):
                    own[name].copy_(values)

    def load(self) -> None:
        """Copy the weights that train from the members' own modules."""
        with torch.no_grad():
            for name, slot in self.slots.items():
                if slot.tensor.requires_grad:
                    slot.by_member(slot.tensor).copy_(torch.stack([own[name] for own in self._own]))


class MappedStack(Stack):
    """Any module that `torch.func.vmap` can run."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__(modules)
        for layer in self.template.modules():
            if type(layer) is nn.Embedding:
                layer.__class__ = IndexedEmbedding

    def __call__(self, X: Any) -> torch.Tensor:
        """The outputs."""

        def one(tensors: dict[str, torch.Tensor], parts: list[torch.Tensor]) -> Any:
            x = with_tensors(X, parts)
            arguments = ((), dict(x)) if isinstance(x, Mapping) else ((x,), {})
            return functional_call(self.template, tensors, *arguments)

        tensors = {name: slot.tensor for name, slot in self.slots.items()}
        return vmap(one, randomness="different")(tensors, tensors_in(X))


class FoldedStack(Stack):
    """A module whose weights all lie in layers that have a stacked form, which is faster.

    It is right only if `forward` keeps rows apart and in order, which the caller must verify.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__(modules)
        pictures = any(isinstance(layer, nn.Conv2d) for layer in self.template.modules())
        self._context = ViewsMayCopy if pictures else contextlib.nullcontext
        made: dict[int, nn.Module] = {}
        for path, layer in list(self.template.named_modules(remove_duplicate=False)):
            if vars(layer).get("inplace"):
                vars(layer)["inplace"] = (
                    False  # on a view it would cost a copy in the backward pass
                )
            if type(layer) not in STACKED:
                continue
            if id(layer) not in made:
                prefix = f"{path}." if path else ""
                tensors = {name: self.slots[prefix + name].tensor for name in named_tensors(layer)}
                made[id(layer)] = STACKED[type(layer)](layer, tensors, self.n_members)
            parent, _, name = path.rpartition(".")
            if path:
                setattr(self.template.get_submodule(parent), name, made[id(layer)])
            else:
                self.template = made[id(layer)]

    @staticmethod
    def can_hold(modules: Sequence[nn.Module]) -> bool:
        """Whether all that differs between the members lies in layers with a stacked form."""
        held = [t for layer in modules[0].modules() for t in layer.parameters(recurse=False)]
        if len(held) != len(set(held)):
            return False  # two layers share weights
        for layers in zip(*map(_other_layers, modules), strict=True):
            if next(layers[0].parameters(recurse=False), None) is not None:
                return False
            for buffers in zip(*(layer.buffers(recurse=False) for layer in layers), strict=True):
                if not all(torch.equal(buffers[0], other) for other in buffers[1:]):
                    return False
        return True

    def _is_transposed(self, name: str) -> bool:
        path, _, own = name.rpartition(".")
        return own == "weight" and type(self.template.get_submodule(path)) is nn.Linear

    def __call__(self, X: Any) -> torch.Tensor:
        """The outputs."""
        with self._context():
            output = call(self.template, map_tensors(lambda x: x.flatten(0, 1), X))
        return output.unflatten(0, (self.n_members, -1))


def _other_layers(module: nn.Module) -> Iterator[nn.Module]:
    return (layer for layer in module.modules() if type(layer) not in STACKED)
