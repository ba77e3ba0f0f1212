"""Docstring parts that a family of classes shares."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Mapping
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def documented(parts: Mapping[str, str]) -> Callable[[Class], Class]:
    """Replace each line of the form ``{name}`` in a class's docstring with ``parts[name]``."""

    def insert(line: re.Match[str]) -> str:
        return textwrap.indent(parts[line[2]].strip("\n"), line[1])

    def decorate(cls: Class) -> Class:
        if cls.__doc__:  # None under python -OO
            cls.__doc__ = re.sub(r"^( *)\{(\w+)\}$", insert, cls.__doc__, flags=re.MULTILINE)
        return cls

    return decorate
