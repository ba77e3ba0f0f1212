"""The rule for `nn.RNN`, `nn.GRU` and `nn.LSTM`.

A time step is one batched product of each member's weights, [W_input | W_hidden | bias], with its
column of [input; hidden state; 1]. Rows lie on the last axis. The backward pass is written out,
since autograd's bookkeeping for a dozen small operations per time step would double the time.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from skens._stack._rules import RULES, dropout

aten = torch.ops.aten
_MAX_CPU_LSTM_WEIGHTS = 40_000  # in one layer; beyond that, oneDNN's kernel for one member wins


class _Cell(ABC):
    """One layer's arithmetic after the product, over tensors of shape (time, members, ..., rows).

    `gates` holds the products, and `hidden` and `memory` the states before each step and after the
    last. `by_gates` is where `backward` leaves the gradient of one step's products.
    """

    n_gates: ClassVar[int]

    def __init__(self, gates: Tensor, hidden: Tensor, memory: Tensor) -> None:
        self.hidden, self.memory = hidden.unbind(), memory.unbind()
        self.gates = list(zip(*(each.unbind() for each in self._split(gates, 2)), strict=True))
        self.by_gates = torch.empty_like(gates[0])
        self.gradients = self._split(self.by_gates, 1)

    def _split(self, gates: Tensor, axis: int) -> Sequence[Tensor]:
        return gates.chunk(self.n_gates, axis)

    @staticmethod
    def join(by_input: Tensor, by_hidden: Tensor) -> Tensor:
        """One matrix from torch's two, each of which has its bias as a last column."""
        bias = by_input[..., -1:] + by_hidden[..., -1:]
        return torch.cat([by_input[..., :-1], by_hidden[..., :-1], bias], 2)

    @abstractmethod
    def forward(self, t: int) -> None:
        """Compute the states after step `t`."""

    @abstractmethod
    def backward(self, t: int, by_hidden: Tensor, by_memory: Tensor) -> Tensor | None:
        """Fill `by_gates`, and update `by_memory`. Returns what bypasses the product, if any."""


class _Tanh(_Cell):
    n_gates = 1

    def forward(self, t: int) -> None:
        torch.tanh(self.gates[t][0], out=self.hidden[t + 1])

    def backward(self, t: int, by_hidden: Tensor, by_memory: Tensor) -> None:
        aten.tanh_backward.grad_input(by_hidden, self.hidden[t + 1], grad_input=self.by_gates)


class _ReLU(_Cell):
    n_gates = 1

    def forward(self, t: int) -> None:
        torch.clamp(self.gates[t][0], min=0, out=self.hidden[t + 1])

    def backward(self, t: int, by_hidden: Tensor, by_memory: Tensor) -> None:
        output = self.hidden[t + 1]
        aten.threshold_backward.grad_input(by_hidden, output, 0, grad_input=self.by_gates)


class _GRU(_Cell):
    """The gates are reset, update, and the candidate's parts from input and hidden state."""

    n_gates = 4

    def _split(self, gates: Tensor, axis: int) -> Sequence[Tensor]:
        return *gates.chunk(4, axis), gates.chunk(2, axis)[0]  # the last has both sigmoid gates

    @staticmethod
    def join(by_input: Tensor, by_hidden: Tensor) -> Tensor:
        size = by_input.shape[1] // 3
        (gates, candidate), pad = by_hidden.split(2 * size, 1), (0, 0, 0, size)
        by_hidden = torch.cat([torch.nn.functional.pad(gates, pad), candidate], 1)
        return _Cell.join(torch.nn.functional.pad(by_input, pad), by_hidden)

    def forward(self, t: int) -> None:
        reset, update, candidate, from_hidden, sigmoids = self.gates[t]
        sigmoids.sigmoid_()
        candidate.addcmul_(reset, from_hidden).tanh_()
        torch.lerp(candidate, self.hidden[t], update, out=self.hidden[t + 1])

    def backward(self, t: int, by_hidden: Tensor, by_memory: Tensor) -> Tensor:
        reset, update, candidate, from_hidden, sigmoids = self.gates[t]
        by_reset, by_update, by_candidate, by_from_hidden, by_sigmoids = self.gradients
        torch.sub(self.hidden[t], candidate, out=by_update).mul_(by_hidden)
        bypass = by_hidden * update
        aten.tanh_backward.grad_input(by_hidden - bypass, candidate, grad_input=by_candidate)
        torch.mul(by_candidate, reset, out=by_from_hidden)
        torch.mul(by_candidate, from_hidden, out=by_reset)
        aten.sigmoid_backward.grad_input(by_sigmoids, sigmoids, grad_input=by_sigmoids)
        return bypass


class _LSTM(_Cell):
    """The gates are input, forget, output and candidate, so that the sigmoids lie together."""

    n_gates = 4

    def __init__(self, gates: Tensor, hidden: Tensor, memory: Tensor) -> None:
        memory, squashed = memory.unbind(1)
        super().__init__(gates, hidden, memory)
        self.squashed = squashed.unbind()  # the tanh of the memory after each step

    def _split(self, gates: Tensor, axis: int) -> Sequence[Tensor]:
        return *gates.chunk(4, axis), gates.narrow(axis, 0, gates.shape[axis] // 4 * 3)

    @staticmethod
    def join(by_input: Tensor, by_hidden: Tensor) -> Tensor:
        entry, forget, candidate, output = _Cell.join(by_input, by_hidden).chunk(4, 1)
        return torch.cat([entry, forget, output, candidate], 1)

    def forward(self, t: int) -> None:
        entry, forget, output, candidate, sigmoids = self.gates[t]
        sigmoids.sigmoid_()
        torch.mul(forget, self.memory[t], out=self.memory[t + 1]).addcmul_(entry, candidate.tanh_())
        torch.tanh(self.memory[t + 1], out=self.squashed[t])
        torch.mul(output, self.squashed[t], out=self.hidden[t + 1])

    def backward(self, t: int, by_hidden: Tensor, by_memory: Tensor) -> None:
        entry, forget, output, candidate, sigmoids = self.gates[t]
        by_entry, by_forget, by_output, by_candidate, by_sigmoids = self.gradients
        torch.mul(by_hidden, self.squashed[t], out=by_output)
        by_memory.addcmul_(aten.tanh_backward(by_hidden, self.squashed[t]), output)
        torch.mul(by_memory, candidate, out=by_entry)
        torch.mul(by_memory, self.memory[t], out=by_forget)
        aten.tanh_backward.grad_input(by_memory * entry, candidate, grad_input=by_candidate)
        aten.sigmoid_backward.grad_input(by_sigmoids, sigmoids, grad_input=by_sigmoids)
        by_memory.mul_(forget)


class _Layer(torch.autograd.Function):
    """From (time, members, inputs, rows) to all hidden states, and an LSTM's last memory."""

    @staticmethod
    def forward(
        ctx: Any, make: type[_Cell], x: Tensor, weights: Tensor, first: Tensor, cell_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        n_steps, n_members, n_inputs, n_rows = x.shape
        columns = x.new_empty(n_steps + 1, n_members, weights.shape[2], n_rows)
        columns[:-1, :, :n_inputs], columns[0, :, n_inputs:-1], columns[:, :, -1] = x, first, 1
        gates, hidden = x.new_empty(n_steps, *weights.shape[:2], n_rows), columns[:, :, n_inputs:-1]
        memory = x.new_empty(n_steps + 1, 2, *cell_state.shape)
        memory[0, 0] = cell_state
        cell = make(gates, hidden, memory)
        for t, (column, products) in enumerate(
            zip(columns[:-1].unbind(), gates.unbind(), strict=True)
        ):
            torch.bmm(weights, column, out=products)
            cell.forward(t)
        ctx.save_for_backward(weights, columns, gates, memory)
        ctx.make, ctx.n_inputs = make, n_inputs
        return hidden[1:].clone(), memory[-1, 0].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_output: Tensor, by_memory: Tensor) -> tuple[Tensor | None, ...]:
        weights, columns, gates, memory = ctx.saved_tensors
        n_inputs, needs_input = ctx.n_inputs, ctx.needs_input_grad[1]
        cell = ctx.make(gates, columns[:, :, n_inputs:-1], memory)
        by_input, by_hidden = (
            part.contiguous()
            for part in weights.mT[:, :-1].split_with_sizes([n_inputs, by_output.shape[2]], 1)
        )
        by_x = gates.new_empty(*gates.shape[:2], n_inputs, gates.shape[3]) if needs_input else None
        by_weights, by_memory = torch.zeros_like(weights), by_memory.clone()
        by_outputs, rows = by_output.contiguous().unbind(), columns.mT.unbind()
        gradient = by_outputs[-1]
        for t in reversed(range(len(gates))):
            bypass = cell.backward(t, gradient, by_memory)
            by_weights.baddbmm_(cell.by_gates, rows[t])
            if by_x is not None:
                torch.bmm(by_input, cell.by_gates, out=by_x[t])
            gradient = (
                by_hidden.bmm(cell.by_gates)
                if bypass is None
                else bypass.baddbmm_(by_hidden, cell.by_gates)
            )
            if t:
                gradient += by_outputs[t - 1]
        return None, by_x, by_weights, gradient, by_memory


def _recurrent(cell: type[_Cell], x: Tensor, states: Any, weights: Any, *options: Any) -> Any:
    """Takes the arguments of `torch.lstm`. The two directions run as twice as many members."""
    if not isinstance(weights, list | tuple) or _is_mixed(x.device.type):
        return NotImplemented  # a packed sequence, or mixed precision
    has_biases, n_layers, p, training, bidirectional, batch_first = options
    n_directions, n_weights = 1 + bidirectional, 4 if has_biases else 2
    has_projection = len(weights) != n_layers * n_directions * n_weights
    size = weights[0][0].numel() + weights[1][0].numel()
    if has_projection or (cell is _LSTM and x.is_cpu and size > _MAX_CPU_LSTM_WEIGHTS):
        return NotImplemented
    matrices = [
        cell.join(
            *map(_with_bias, weights[i : i + 2], [*weights[i + 2 : i + n_weights], None, None])
        )
        for i in range(0, len(weights), n_weights)
    ]
    # Other cells have a memory of no features.
    hidden, memory = states if cell is _LSTM else (states, states[..., :0])
    x, last_states = x.permute(2, 0, 3, 1) if batch_first else x.permute(1, 0, 3, 2), []
    for first in range(0, len(matrices), n_directions):
        layer = slice(first, first + n_directions)
        x = dropout(x, p) if first and training else x
        x = torch.cat([x, x.flip(0)], 1) if bidirectional else x
        starts = (each[:, layer].transpose(0, 1).flatten(0, 1).mT for each in (hidden, memory))
        x, last_memory = _Layer.apply(cell, x, torch.cat(matrices[layer]), *starts)
        last_states.append((x[-1], last_memory))
        if bidirectional:
            forwards, backwards = x.chunk(2, 1)
            x = torch.cat([forwards, backwards.flip(0)], 2)
    ends = [
        torch.cat(each).unflatten(0, (len(matrices), len(hidden))).permute(1, 0, 3, 2)
        for each in zip(*last_states, strict=True)
    ]
    return x.permute(1, 3, 0, 2) if batch_first else x.permute(1, 0, 3, 2), *ends[
        : 1 + (cell is _LSTM)
    ]


def _is_mixed(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def _with_bias(weight: Tensor, bias: Tensor | None) -> Tensor:
    column = weight.new_zeros(*weight.shape[:2], 1) if bias is None else bias.unsqueeze(2)
    return torch.cat([weight, column], 2)


@contextlib.contextmanager
def scattered_weights(function: Callable[..., object]) -> Iterator[None]:
    """Silence cuDNN's advice to flatten a recurrent layer's weights, which are a stack's here."""
    if function not in _CELLS:
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single")
        yield


_CELLS: dict[Callable[..., object], type[_Cell]] = {
    torch.rnn_tanh: _Tanh,
    torch.rnn_relu: _ReLU,
    torch.gru: _GRU,
    torch.lstm: _LSTM,
}
RULES.update({function: functools.partial(_recurrent, cell) for function, cell in _CELLS.items()})
