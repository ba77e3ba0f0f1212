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


@contextmanager
def seeded(seed: int, device: Any = "cpu") -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, which modules and datasets draw from."""
    device = torch.device(device or "cpu")
    accelerated = device.type not in ("cpu", "meta")
    backend = getattr(torch, device.type) if accelerated else None
    saved = (random.getstate(), np.random.get_state(), torch.get_rng_state())
    saved_on_device = backend.get_rng_state(device) if backend else None
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if backend:
        backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])
        if backend:
            backend.set_rng_state(saved_on_device, device)
