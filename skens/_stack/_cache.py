"""Keep what was made from fitted modules, for exactly as long as they stay as they were."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from skens._stack._state import ModuleState

Made = TypeVar("Made")


class Snapshot:
    """A `ModuleState` with the values of its tensors, which can be checked in microseconds.

    Tensors are compared by value, since a write through `.data` or NumPy leaves no other trace.
    """

    def __init__(self, *roots: object, shallow: Iterable[object] = ()) -> None:
        self._state = state = ModuleState(*roots, shallow=shallow)
        self._tensors = [t for t in (*state.tensors, *state.constants) if isinstance(t, Tensor)]
        self.is_complete = (
            state.is_complete
            and all(
                tensor.layout == torch.strided and not tensor.is_meta for tensor in self._tensors
            )
            and len({tensor.device for tensor in self._tensors if not tensor.is_cpu}) <= 1
        )
        if not self.is_complete:
            return
        storages = {tensor.untyped_storage() for tensor in self._tensors}
        raw = [torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in storages]
        self._memory = [each.numpy().data for each in raw if each.is_cpu]
        self._on_device = [each for each in raw if not each.is_cpu]
        self._saved_layout = self._layout()
        self._saved_memory = list(map(bytearray, self._memory))
        self._saved_on_device = torch.cat(self._on_device) if self._on_device else None

    def _layout(self) -> list[list[Any]]:
        facts = (Tensor.data_ptr, Tensor.stride, Tensor.numel)
        return [list(map(type, self._state.layers)), *(list(map(f, self._tensors)) for f in facts)]

    def is_current(self) -> bool:
        """Whether nothing has changed."""
        saved_on_device = self._saved_on_device
        return (
            self._state.is_unchanged()
            and self._layout() == self._saved_layout  # and so the memory is still the tensors'
            and self._saved_memory == self._memory
            and (saved_on_device is None or saved_on_device.equal(torch.cat(self._on_device)))
        )


# The entries lie outside their owners, so no pickle, copy or `vars` of an owner ever sees one.
_entries: weakref.WeakKeyDictionary[Any, tuple[object, Any, list[Snapshot]]]
_entries = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def cached(owner: object, key: object, make: Callable[[], tuple[Made, list[Snapshot]]]) -> Made:
    """The result of `make`, kept while `owner` lives, `key` is equal and its snapshots are current.

    Neither the key nor the result may refer to the owner, which would then live forever.
    """
    entry = _entries.get(owner)
    if entry is not None and entry[0] == key and all(map(Snapshot.is_current, entry[2])):
        return entry[1]
    with _lock:
        if _entries.get(owner) is not entry:  # another thread was first
            return cached(owner, key, make)
        forget(owner)
        made, snapshots = make()
        if all(snapshot.is_complete for snapshot in snapshots):
            _entries[owner] = (key, made, snapshots)
        return made


def forget(owner: object) -> None:
    """Free what is kept for `owner`."""
    _entries.pop(owner, None)
