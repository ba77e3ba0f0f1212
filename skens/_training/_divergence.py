"""Detect divergence, and roll a fitted net back when further training fails."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from skorch import NeuralNet
from skorch.history import History

from skens._training._skorch import fitted_parts
from skens._utils._tensors import map_tensors
from skens._utils._warnings import warn

_GROWTH = 100  # of the loss over a training; noise and a hard first batch explain far less


def _losses(epoch: dict) -> list[float]:
    return [record["train_loss"] for record in epoch["batches"] if "train_loss" in record]


def _advice(rate: float) -> str:
    return f"Lower lr={rate}, scale X and y, or add a GradientNormClipping callback."


def last_loss(history: History) -> float:
    """The loss of the last training batch."""
    return (_losses(history[-1]) or [0.0])[-1]


def diverged(name: str, loss: float, epoch: int, rate: float, *, unchecked: bool) -> ValueError:
    """The error for a loss that is not finite. `unchecked` inputs may not be finite either."""
    return ValueError(
        f"{name} diverged: its loss is {loss} in epoch {epoch}. {_advice(rate)}"
        + " If the Dataset X gives NaN or infinity, drop those items." * unchecked
    )


def warn_if_grown(name: str, history: History, rate: float, usual: Callable[[], float]) -> None:
    """Warn if the last epoch's loss is far above both the first batch's and ``usual()``."""
    first, last = _losses(history[0]), _losses(history[-1])
    end = statistics.median(last or [0.0])
    if first and end > _GROWTH * max(abs(first[0]), 1) and end > _GROWTH * usual():
        warn(f"{name} diverged: its loss grew from {first[0]:.3g} to {end:.3g}. {_advice(rate)}")


@contextmanager
def undone_on_error(estimators: Iterable[object]) -> Iterator[None]:
    """On an error, restore the weights, optimizers and history of the nets in `estimators`."""
    rollbacks = [_rollback(net) for net in estimators if isinstance(net, NeuralNet)]
    try:
        yield
    except Exception:
        for rollback in rollbacks:
            rollback()
        raise


def _rollback(net: NeuralNet) -> Callable[[], None]:
    attributes, n_epochs = dict(vars(net)), len(net.history)
    modules = fitted_parts(net, torch.nn.Module)
    optimizers = fitted_parts(net, torch.optim.Optimizer)
    tensors = [t for module in modules for t in (*module.parameters(), *module.buffers())]
    values = [(t, t.detach().clone()) for t in tensors if not torch.nn.parameter.is_lazy(t)]
    states = [map_tensors(torch.clone, optimizer.state_dict()) for optimizer in optimizers]

    def undo() -> None:
        vars(net).clear()
        vars(net).update(attributes)
        del net.history[n_epochs:]
        for tensor, value in values:
            tensor.data, tensor.grad = value, None
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        for module in modules:
            module.eval()

    return undo
