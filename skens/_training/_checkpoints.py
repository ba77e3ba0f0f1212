"""The files in `checkpoint_dir`: one for each group of nets that train together."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from skens._training._adapter import NetAdapter
from skens._training._skorch import overridden
from skens._training._state import LiveState
from skens._utils._checks import first_line
from skens._utils._files import replacing
from skens._utils._seeds import generator_states, set_generator_states
from skens._utils._warnings import warn

SUFFIX = ".checkpoint"
_CHECKSUM_BYTES = 4
_POSITION = ("step", "epoch", "active", "status", "stacked", "fallback_reason")  # of a NetAdapter
START_ANEW = "To start anew, delete that folder or set another checkpoint_dir."


class Folder(NamedTuple):
    """Where one fit keeps its files. `prefix` differs for each call to `Trainer.train`."""

    path: Path
    identity: str  # a digest of the fit's data and settings
    prefix: str = ""

    def file(self, name: str) -> Path:
        """The file of this name."""
        return self.path / f"{self.prefix}{name}{SUFFIX}"

    def write(self, name: str, value: object) -> bool:
        """Replace a file, and say whether that worked. A full disk is no reason to end the fit."""
        body = pickle.dumps((self.identity, value), pickle.HIGHEST_PROTOCOL)
        try:
            with replacing(self.file(name)) as file:
                file.write(_checksum(body))
                file.write(body)
        except OSError as error:
            warn(
                f"checkpoint_dir={str(self.path)!r} can't be written "
                f"({error.strerror or first_line(error)}). The fit goes on and keeps trying; until "
                "that is mended, it can't be resumed from this epoch."
            )
            return False
        return True

    def read(self, name: str) -> Any:
        """What was written under this name, or None."""
        try:
            stored = memoryview(self.file(name).read_bytes())
        except FileNotFoundError:
            return None
        checksum, body = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if not body or checksum != _checksum(body):
            raise self.error(name, "is damaged")
        identity, value = pickle.loads(body)
        if identity != self.identity:
            raise self.error(name, "was written by a fit with other data or settings")
        return value

    def error(self, name: str, cause: str) -> ValueError:
        """The error for a file that can't be used."""
        return ValueError(f"The checkpoint {str(self.file(name))!r} {cause}. {START_ANEW}")


def _checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "big")


class Checkpoint:
    """The file of a group of members that are set up, and have not begun to train."""

    def __init__(self, folder: Folder, name: str, members: Sequence[NetAdapter]) -> None:
        self._folder, self._name, self._members = folder, name, members
        self._states = [
            # An overridden train_step may accumulate gradients across epochs.
            LiveState(
                (member.net, member.training.rng, member.stopping),
                gradients=bool(overridden(member.net, ["train_step"])),
            )
            for member in members
        ]
        self._names = [member.name for member in members]
        self._outlines = [zlib.crc32(repr(state.outline).encode()) for state in self._states]
        self._rows = [zlib.crc32(member.training.rows.tobytes()) for member in members]
        self._n_snapshots = [0] * len(members)

    def save(self) -> None:
        """Write the state at the end of an epoch. A snapshot of a net is written once."""
        saved = []
        for index, (member, state) in enumerate(zip(self._members, self._states, strict=True)):
            for number in range(self._n_snapshots[index], len(member.snapshots)):
                snapshot = state.dumps(member.snapshots[number])
                if not self._folder.write(self._snapshot_name(index, number), snapshot):
                    return
            self._n_snapshots[index] = len(member.snapshots)
            position = {name: getattr(member, name) for name in _POSITION}
            saved.append((position, len(member.snapshots), state.capture()))
        generators = generator_states(self._members[0].device)
        self._folder.write(self._name, (self._names, self._outlines, self._rows, generators, saved))

    def restore(self) -> None:
        """Bring the members and the global generators to the state in the file, if there is one."""
        if (stored := self._folder.read(self._name)) is None:
            return
        names, outlines, rows, generators, saved = stored
        if names != self._names:
            warn(
                f"The members are split into other stacks than in {str(self._folder.path)!r}, as "
                f"on a GPU with more or less free memory, so {self._names[0]} and those after it "
                "train from the start."
            )
            return
        if outlines != self._outlines:
            raise self._folder.error(self._name, "is of another module or other callbacks")
        if rows != self._rows:
            raise self._folder.error(self._name, "is of other rows; seed cv and train_split")
        for index, (member, state) in enumerate(zip(self._members, self._states, strict=True)):
            position, self._n_snapshots[index], captured = saved[index]
            vars(member).update(position)
            state.restore(captured)
            member.read_rates()
            for number in range(self._n_snapshots[index]):
                name = self._snapshot_name(index, number)
                if (snapshot := self._folder.read(name)) is None:
                    raise self._folder.error(name, "is missing")
                member.snapshots.append(state.loads(snapshot))
        set_generator_states(generators, self._members[0].device)

    def _snapshot_name(self, index: int, number: int) -> str:
        return f"{self._name}-net{index}-copy{number}"
