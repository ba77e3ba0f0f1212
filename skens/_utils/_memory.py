"""Refuse what can't fit in memory, before the system ends the process for trying."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_SMALL = 2**25  # bytes; less than this is not worth the look
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# By controller, for cgroups of version 2 and 1: the limit, the use, and memory.stat's prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_fits(n_bytes: int, device: Any, what: str, way_out: str) -> None:
    """Raise a MemoryError if `what`, the subject of a sentence, needs more than there is left."""
    if n_bytes < _SMALL or (left := available_bytes(device)) is None or n_bytes <= left:
        return
    where = "" if _on_host(device) else f" on {device}"
    raise MemoryError(
        f"{what} needs about {_size(n_bytes)} of memory, but {_size(left)} is available{where}. "
        f"{way_out}"
    )


def available_bytes(device: Any = None) -> int | None:
    """What this process can still allocate on a torch device, or None if that is not known."""
    if _on_host(device):
        left = min([*_left_in_system(), *_left_under_rlimits(), *_left_in_cgroups()], default=None)
        return None if left is None else max(0, left)
    if torch.device(device).type != "cuda" or not torch.cuda.is_available():
        return None
    return free_bytes(device)


def free_bytes(device: Any) -> int:
    """The memory that torch can still take on a CUDA device, with what it has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(torch.empty(0, device=device).device)[0] + cached


def _on_host(device: Any) -> bool:
    return device is None or torch.device(device).type == "cpu"


def _size(n_bytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9)):
        if n_bytes >= size:
            return f"{n_bytes / size:,.1f} {unit}"
    return f"{n_bytes / 1e6:.0f} MB"


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _counters(path: Path) -> dict[str, int]:
    """The bytes in lines such as ``VmSize: 12 kB`` and ``active_file 4096``."""
    return {
        words[0].rstrip(":"): int(words[1]) * (1024 if words[-1] == "kB" else 1)
        for words in map(str.split, _lines(path))
        if len(words) > 1 and words[1].isdigit()
    }


def _left_in_system() -> Iterator[int]:
    if "MemAvailable" in (counters := _counters(_PROC / "meminfo")):
        yield counters["MemAvailable"] + counters.get("SwapFree", 0)
        return
    with contextlib.suppress(AttributeError, ValueError, OSError):  # macOS tells only the total
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            yield pages * os.sysconf("SC_PAGE_SIZE")


def _left_under_rlimits() -> Iterator[int]:
    try:
        import resource
    except ImportError:  # Windows
        return
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - _counters(_PROC / "self/status").get(used, 0)


def _left_in_cgroups() -> Iterator[int]:
    """What is left in the process's control group, and in each one above it."""
    for line in _lines(_PROC / "self/cgroup"):
        controller, _, group = line.partition(":")[2].partition(":")
        if controller not in _CGROUP_FILES:
            continue
        *names, prefix = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / controller / part for part in (own, *own.parents)):
            limit, used = ("".join(_lines(folder / name)) for name in names)
            if limit.isdigit() and used.isdigit():
                counters = _counters(folder / "memory.stat")  # cached files give way
                files = sum(counters.get(f"{prefix}{x}_file", 0) for x in ("active", "inactive"))
                yield int(limit) - int(used) + files
