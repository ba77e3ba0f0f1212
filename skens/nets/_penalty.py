"""A penalty that a module adds to any loss by itself."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function


def with_penalty(output: torch.Tensor, penalty: torch.Tensor) -> torch.Tensor:
    """Return `output`, and give `penalty` the gradient that it would get as a term of the loss."""
    if has_torch_function((output,)) and not torch.compiler.is_compiling():
        return handle_torch_function(with_penalty, (output,), output, penalty)
    return _WithPenalty.apply(output, penalty)


class _WithPenalty(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(output: torch.Tensor, penalty: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is kept for the backward pass."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient.new_ones(())
