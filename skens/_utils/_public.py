"""Give public classes their public import path."""

from __future__ import annotations

import sys


def publish(package: str) -> None:
    """Set `__module__` to `package` for the classes in its `__all__`.

    Pickles refer to a class by its `__module__`, so they keep working when private files move.
    """
    module = sys.modules[package]
    for name in module.__all__:
        if isinstance(exported := getattr(module, name), type):
            exported.__module__ = package
