"""Modules that are one chain of dense layers, which a stack can train without autograd.

Much of a small step is overhead. In a chain's, neither the user's `forward` nor autograd runs.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skens._stack import _links
from skens._stack._stack import Stack, named_tensors
from skens._utils._seeds import seeded

_RESHAPES = {
    *(torch.flatten, torch.reshape, torch.squeeze, Tensor.flatten, Tensor.reshape),
    *(Tensor.squeeze, Tensor.view, Tensor.contiguous, Tensor.float, Tensor.double, Tensor.to),
}
_QUERIES = {"__get__", "__len__", "dim", "numel", "size"}  # such as x.shape


class _Call(NamedTuple):
    link: _links.Link
    settings: dict[str, Any]
    tensors: dict[str, str]  # the names of the module's tensors, by argument


class Chain(NamedTuple):
    """What a module's `forward` does in training, and in evaluation."""

    training: list[_Call]
    evaluation: list[_Call]


def find_chain(module: nn.Module, X: Any, batch_size: int) -> Chain | None:
    """The module's chain, if it is one, from a few rows `X`. The module stays as it is.

    Its `forward` must be known to do the same whatever the values, and on every call.
    """
    if not (isinstance(X, Tensor) and X.is_floating_point() and X.ndim > 1):
        return None
    module, chains = copy.deepcopy(module), []
    with seeded(0, X.device):
        for n_rows in (batch_size, batch_size + 1):  # a setting may depend on the number of rows
            rows = torch.arange(n_rows) % len(X)
            try:
                chains.append(Chain(*(_trace(module.train(on), X[rows]) for on in (True, False))))
            except Exception:  # a true fault of the module shows again on the general path
                return None
    return chains[0] if chains[0] == chains[1] else None


def find_evaluation_chain(module: nn.Module, X: Any) -> Chain | None:
    """The same for a module that is in evaluation mode, and will stay so."""
    if not (isinstance(X, Tensor) and X.is_floating_point() and X.ndim > 1):
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad():
            few, more = (_trace(module, torch.cat([X] * times)) for times in (1, 2))
    except Exception:
        return None
    return Chain(few, few) if few == more else None


def _trace(module: nn.Module, x: Tensor) -> list[_Call]:
    tracer = _Tracer(module, x)
    with tracer:
        output = module(x)
    if tracer.broken or output is not tracer.current:
        raise _NoChainError
    return tracer.calls


class _NoChainError(Exception):
    pass


class _Tracer(TorchFunctionMode):
    """Follows one tensor through a `forward`. Any call that is no link on it breaks the chain."""

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.current, self.broken = x, False
        self.calls: list[_Call] = []
        self._kind = (x.shape[:1], x.dtype, x.device)
        self._names = {id(tensor): name for name, tensor in named_tensors(module).items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.broken = self.broken or not self._follow(func, args, kwargs or {}, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        if not isinstance(result, Tensor):
            return func.__name__ in _QUERIES
        if func is Tensor.add_ and not result.is_floating_point():
            return self._note(_links.count, (self.current, *args), kwargs)
        x, self.current = self.current, result
        if not (args and args[0] is x and torch.is_grad_enabled()):
            return False
        if (result.shape[:1], result.dtype, result.device) != self._kind:
            return False
        if func in _links.LINKS:
            return self._note(_links.LINKS[func], args, kwargs)
        return func in _RESHAPES  # they change nothing in a row's flat form

    def _note(self, link: _links.Link, args: Any, kwargs: Any) -> bool:
        try:
            given = inspect.signature(link).bind(*args, **kwargs).arguments
        except TypeError:  # an option that the link lacks
            return False
        x, named = given.pop("x"), given.pop("tensors", {})
        given |= named
        if link is _links.table_embedding and self.calls:
            return False
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        if not (_suits(link, x, given) and all(id(t) in self._names for t in tensors.values())):
            return False
        settings = {key: value for key, value in given.items() if key not in tensors}
        if link is _links.relu:
            fresh = (_links.linear, _links.batch_norm)  # their pulls don't read their outputs
            settings["inplace"] = bool(self.calls) and self.calls[-1].link in fresh
        names = {key: self._names[id(tensor)] for key, tensor in tensors.items()}
        self.calls.append(_Call(link, settings, names))
        return True


def _suits(link: _links.Link, x: Tensor, given: dict[str, Any]) -> bool:
    """Whether a link, which sees each row as flat, does what torch did with these arguments."""
    if link is _links.linear:
        weight, bias = given["weight"], given.get("bias")
        return x.ndim == weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if link is _links.batch_norm:
        return x.ndim == 2
    if link in (_links.softmax, _links.log_softmax):
        return x.ndim == 2 and given["dim"] in (1, -1)
    if isinstance(other := given.get("other"), Tensor):
        return other.shape == x.shape[1:] and not other.requires_grad
    return True


class ChainStack(Stack):
    """Modules that are all one `chain`."""

    def __init__(self, modules: Sequence[nn.Module], chain: Chain) -> None:
        super().__init__(modules)
        self._links = {True: self._bound(chain.training), False: self._bound(chain.evaluation)}

    def _bound(self, calls: list[_Call]) -> list[tuple[_links.Link, dict[str, Any], bool]]:
        """Each link with its arguments, and whether a gradient must reach it."""
        links, reached = [], False
        for link, settings, names in calls:
            tensors = {key: self.slots[name].tensor for key, name in names.items()}
            reached |= any(tensor.requires_grad for tensor in tensors.values())
            links.append((link, {**settings, **tensors}, reached))
        return links

    def run(self, X: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The outputs as (members, outputs, rows), and the backward pass from their gradient.

        Both must be called without autograd.
        """
        x, pulls = X.flatten(2).mT, []
        for link, arguments, reached in self._links[self.template.training]:
            x, pull = link(x, **arguments)
            if reached:
                pulls.append(pull)

        def backward(gradient: Tensor) -> None:
            while pulls:
                pull = pulls.pop()
                gradient = pull(gradient, bool(pulls))

        return x, backward

    def __call__(self, X: Any) -> Tensor:
        """The outputs, for a loss that autograd differentiates. `X` gets no gradient."""
        with torch.no_grad():
            output, backward = self.run(X)
        if torch.is_grad_enabled():
            output = output.detach().requires_grad_()
            output.register_post_accumulate_grad_hook(lambda leaf: backward(leaf.grad))
        return output.mT
