"""Seed the global generators for a while, and leave them as they were found."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state


def draw_seeds(random_state: Any, count: int) -> list[int]:
    """`count` seeds. Drawing more later leaves the first ones as they are."""
    try:
        generator = check_random_state(random_state)
    except ValueError as error:
        raise ValueError(
            f"random_state={random_state!r} is not valid. Set it to an integer from 0 to 2**32 - "
            "1, a numpy.random.RandomState or None."
        ) from error
    return generator.randint(np.iinfo(np.int32).max, size=count).tolist()


def derive(seed: int, *purpose: int) -> int:
    """A seed of its own for each purpose."""
    return int(np.random.SeedSequence([seed, len(purpose), *purpose]).generate_state(1)[0] >> 1)


def _accelerator(device: Any) -> Any:
    kind = torch.device(device or "cpu").type
    return None if kind in ("cpu", "meta") else getattr(torch, kind)


def generator_states(device: Any) -> tuple[Any, ...]:
    """The states of Python's, NumPy's and torch's generators, which modules and datasets use."""
    backend = _accelerator(device)
    on_device = backend.get_rng_state(device) if backend else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device


def set_generator_states(states: tuple[Any, ...], device: Any) -> None:
    """Put the generators back into such states."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if backend := _accelerator(device):
        backend.set_rng_state(states[3], device)


@contextmanager
def seeded(seed: int, device: Any = "cpu") -> Iterator[None]:
    """Seed those generators for a while."""
    device = torch.device(device or "cpu")
    saved = generator_states(device)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if backend := _accelerator(device):
        backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    try:
        yield
    finally:
        set_generator_states(saved, device)
