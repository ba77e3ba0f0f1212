"""Public homes for classes."""

from __future__ import annotations

import sys


def publish(package: str) -> None:
    """Make `package` the home of the classes in its `__all__`.

    A pickle refers to a class by its home, so stored models survive a move of private files.
    """
    module = sys.modules[package]
    for name in module.__all__:
        if isinstance(exported := getattr(module, name), type):
            exported.__module__ = package
