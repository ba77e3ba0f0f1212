"""Keep what was made from fitted modules, for exactly as long as they stay as they were."""

from __future__ import annotations

import enum
import numbers
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

Made = TypeVar("Made")

# Things that can't change, or that a deep copy shares with its original.
_SETTLED = (
    *(types.NoneType, numbers.Number, np.generic, str, bytes, range, slice, enum.Enum),
    *(type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.device),
)
# A module's many tables of hooks, less the two that a forward pass reads.
_IDLE_IN_FORWARD = {
    key
    for key in vars(nn.Module())
    if "hook" in key and not re.fullmatch("_forward(_pre)?_hooks", key)
}


class Snapshot:
    """The state of some objects, against which they can be checked in microseconds.

    Tensors are compared by value, since a write through `.data` or NumPy leaves no other trace.
    Everything lies in flat lists, so that the comparisons run without a loop in Python.

    Parameters
    ----------
    whole : modules, arrays and containers, which are followed to their ends.
    outsides : objects of which only the attributes' identities count.
    """

    def __init__(self, whole: Iterable[Any], outsides: Iterable[Any] = ()) -> None:
        self.complete = True  # False if something was found whose changes can't be seen
        self._objects = list(outsides)
        self._containers: list[Any] = [vars(each) for each in self._objects]
        self._empty: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        self._memory: list[memoryview] = []
        self._follow(list(whole))
        self._remote: list[torch.Tensor] = []
        for storage in {t.untyped_storage() for t in self._tensors} if self.complete else ():
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            if raw.is_cpu:
                self._memory.append(raw.numpy().data)
            else:
                self._remote.append(raw)
        self.complete &= len({raw.device for raw in self._remote}) <= 1
        if self.complete:
            self._saved_containers = [container.copy() for container in self._containers]
            self._saved_layout = self._layout()
            self._saved_memory = [bytearray(memory) for memory in self._memory]
            self._saved_remote = torch.cat(self._remote) if self._remote else None

    def _follow(self, waiting: list[Any]) -> None:
        seen = set()
        while waiting:
            item = waiting.pop()
            if id(item) in seen or isinstance(item, _SETTLED):
                continue
            seen.add(id(item))
            if isinstance(item, dict | list | set):
                (self._containers if item else self._empty).append(item)
                waiting += item.values() if isinstance(item, dict) else item
            elif isinstance(item, tuple | frozenset):
                waiting += item
            elif isinstance(item, nn.Module):
                self._objects.append(item)
                self._containers.append(state := vars(item))
                waiting += (state[key] for key in state.keys() - _IDLE_IN_FORWARD)
            elif type(item) in (torch.Tensor, nn.Parameter) and item.layout == torch.strided:
                self._tensors.append(item)
                self.complete &= not item.is_meta
            elif type(item) is np.ndarray and item.dtype.kind in "biuf" and item.flags.c_contiguous:
                self._memory.append(item.data)
            else:
                self.complete = False

    def _layout(self) -> list[Any]:
        facts = (torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.numel)
        return [list(map(type, self._objects)), *(list(map(f, self._tensors)) for f in facts)]

    def holds(self) -> bool:
        """Whether nothing has changed."""
        try:
            return (
                self.complete
                and not any(self._empty)
                and self._containers == self._saved_containers
                and self._layout() == self._saved_layout  # and so the memory is still the tensors'
                and self._saved_memory == self._memory
                and (
                    self._saved_remote is None or self._saved_remote.equal(torch.cat(self._remote))
                )
            )
        except (RuntimeError, ValueError):  # an array was replaced, and won't compare as a whole
            return False


# The entries lie outside their owners, so no pickle, copy or `vars` of an owner ever sees one.
_entries: weakref.WeakKeyDictionary[Any, tuple[Any, Any, list[Snapshot]]]
_entries = weakref.WeakKeyDictionary()
_making = threading.RLock()


def cached(owner: Any, key: Any, make: Callable[[], tuple[Made, list[Snapshot]]]) -> Made:
    """What `make` makes, kept while `owner` lives, `key` is equal and its snapshots hold.

    Neither the key nor the result may refer to the owner, which would then live forever.
    """
    entry = _entries.get(owner)
    if entry is not None and entry[0] == key and all(map(Snapshot.holds, entry[2])):
        return entry[1]
    with _making:
        if _entries.get(owner) is not entry:  # another thread was first
            return cached(owner, key, make)
        forget(owner)
        made, snapshots = make()
        if all(snapshot.complete for snapshot in snapshots):
            _entries[owner] = (key, made, snapshots)
        return made


def forget(owner: Any) -> None:
    """Free what is kept for `owner`."""
    _entries.pop(owner, None)
