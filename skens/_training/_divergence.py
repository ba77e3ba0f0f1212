"""Notice a training that diverges, and undo one that fails on a fitted net."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from skorch import NeuralNet

from skens._utils._warnings import warn

_GROWTH = 100  # of the loss over a training; noise and a hard first batch explain far less


def _losses(epoch: dict[str, Any]) -> list[float]:
    return [record["train_loss"] for record in epoch["batches"] if "train_loss" in record]


def _advice(rate: Any) -> str:
    return f"Lower lr={rate}, scale X and y, or add a GradientNormClipping callback."


def check_finite(name: str, history: Any, number: int, rate: Any, *, unchecked: bool) -> None:
    """Raise if epoch `number`, the last in `history`, ended in a loss that is not finite.

    `unchecked` says that the inputs are not known to be finite.
    """
    records = reversed(history[-1]["batches"])
    loss = next((record["train_loss"] for record in records if "train_loss" in record), 0.0)
    if not math.isfinite(loss):
        raise ValueError(
            f"{name} diverged: its loss is {loss} in epoch {number}. {_advice(rate)}"
            + " If the Dataset X gives NaN or infinity, drop those items." * unchecked
        )


def warn_if_grown(name: str, history: Any, rate: Any, usual: Callable[[], float]) -> None:
    """Warn if the last epoch's losses are far above the first batch's, and a `usual` start's."""
    first, last = _losses(history[0]), _losses(history[-1])
    end = statistics.median(last or [0.0])
    if first and end > _GROWTH * max(abs(first[0]), 1) and end > _GROWTH * usual():
        warn(f"{name} diverged: its loss grew from {first[0]:.3g} to {end:.3g}. {_advice(rate)}")


@contextmanager
def undone_on_error(estimators: Iterable[Any]) -> Iterator[None]:
    """Give the fitted nets among these their weights, optimizers and history back if this fails."""
    undo = [_undoer(net) for net in estimators if isinstance(net, NeuralNet)]
    try:
        yield
    except Exception:
        for each in undo:
            each()
        raise


def _undoer(net: NeuralNet) -> Callable[[], None]:
    attributes, n_epochs = dict(vars(net)), len(net.history)
    parts = [part for name, part in attributes.items() if name.endswith("_")]
    modules = [part for part in parts if isinstance(part, torch.nn.Module)]
    optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
    tensors = [t for module in modules for t in (*module.parameters(), *module.buffers())]
    values = [(t, t.detach().clone()) for t in tensors if not torch.nn.parameter.is_lazy(t)]
    states = [_copied(optimizer.state_dict()) for optimizer in optimizers]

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


def _copied(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _copied(value) for key, value in state.items()}
    if isinstance(state, list):
        return list(map(_copied, state))
    return state.clone() if isinstance(state, torch.Tensor) else state
