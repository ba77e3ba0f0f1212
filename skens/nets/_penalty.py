"""A penalty that a module adds to any loss by itself."""

from __future__ import annotations

from typing import Any

import torch


class WithPenalty(torch.autograd.Function):
    """Pass an output on, and give a penalty the gradient that it would get as part of the loss."""

    generate_vmap_rule = True

    @staticmethod
    def forward(output: torch.Tensor, penalty: torch.Tensor) -> torch.Tensor:
        """The output as it is."""
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is kept for the backward pass."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output's gradient, and one for the penalty."""
        return gradient, gradient.new_ones(())
