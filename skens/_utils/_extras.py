"""Import optional dependencies."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an ImportError that says which extra `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}, which can't be imported ({error}). Install the {extra!r} "
            f'extra with: pip install "skens[{extra}]", or in a checkout pip install ".[{extra}]"'
        ) from error
