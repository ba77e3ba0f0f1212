"""Draw seeds, and seed the global random number generators temporarily."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from skens._utils._typing import Device, RandomStateLike


def draw_seeds(random_state: RandomStateLike, count: int) -> list[int]:
    """Draw `count` seeds. A larger `count` gives the same first seeds."""
    try:
        generator = check_random_state(random_state)
    except ValueError as error:
        raise ValueError(
            f"random_state={random_state!r} is not valid. Set it to an integer from 0 to 2**32 - "
            "1, a numpy.random.RandomState or None."
        ) from error
    return generator.randint(np.iinfo(np.int32).max, size=count).tolist()


def derive(seed: int, *purpose: int) -> int:
    """Derive an independent seed from `seed` for each tuple of integers `purpose`."""
    return int(np.random.SeedSequence([seed, len(purpose), *purpose]).generate_state(1)[0] >> 1)


def _accelerator(device: Device | None) -> ModuleType | None:
    kind = torch.device(device or "cpu").type
    return None if kind in ("cpu", "meta") else getattr(torch, kind)


def generator_states(device: Device | None) -> tuple[Any, ...]:
    """Return the states of the global generators of Python, NumPy, torch and `device`."""
    backend = _accelerator(device)
    on_device = backend.get_rng_state(device) if backend else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device


def set_generator_states(states: tuple[Any, ...], device: Device | None) -> None:
    """Restore the states that `generator_states` returned."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if backend := _accelerator(device):
        backend.set_rng_state(states[3], device)


@contextmanager
def seeded(seed: int, device: Device | None = "cpu") -> Iterator[None]:
    """Seed all global generators inside the context, and restore their states afterwards."""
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
