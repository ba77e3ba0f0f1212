"""Raise a MemoryError before an allocation that would get the process killed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from skens._utils._typing import Device

_SMALL = 2**25  # bytes; smaller requests are not checked
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# By controller, for cgroups v2 and v1: the files of the limit and the usage, and the prefix of the
# keys in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_fits(n_bytes: int, device: Device | None, what: str, advice: str) -> None:
    """Raise a MemoryError that starts with `what` if `n_bytes` exceeds the available memory."""
    if n_bytes < _SMALL or (left := available_bytes(device)) is None or n_bytes <= left:
        return
    where = "" if device is None or torch.device(device).type == "cpu" else f" on {device}"
    raise MemoryError(
        f"{what} needs about {_format_bytes(n_bytes)} of memory, but {_format_bytes(left)} is "
        f"available{where}. {advice}"
    )


def available_bytes(device: Device | None = None) -> int | None:
    """Return the bytes that this process can still allocate on a device, or None if unknown."""
    if device is None or torch.device(device).type == "cpu":
        left = min([*_left_in_system(), *_left_under_rlimits(), *_left_in_cgroups()], default=None)
        return None if left is None else max(0, left)
    if torch.device(device).type != "cuda" or not torch.cuda.is_available():
        return None
    return free_bytes(device)


def free_bytes(device: Device) -> int:
    """Return the free bytes on a CUDA device, including torch's unused cache."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(torch.empty(0, device=device).device)[0] + cached


def _format_bytes(n_bytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9)):
        if n_bytes >= size:
            return f"{n_bytes / size:,.1f} {unit}"
    return f"{n_bytes / 1e6:.0f} MB"


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _read_counters(path: Path) -> dict[str, int]:
    """Parse lines such as ``VmSize: 12 kB`` and ``active_file 4096`` into bytes by name."""
    return {
        words[0].rstrip(":"): int(words[1]) * (1024 if words[-1] == "kB" else 1)
        for words in map(str.split, _read_lines(path))
        if len(words) > 1 and words[1].isdigit()
    }


def _left_in_system() -> Iterator[int]:
    if "MemAvailable" in (counters := _read_counters(_PROC / "meminfo")):
        yield counters["MemAvailable"] + counters.get("SwapFree", 0)
        return
    with contextlib.suppress(AttributeError, ValueError, OSError):  # macOS has only the total
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            yield pages * os.sysconf("SC_PAGE_SIZE")


def _left_under_rlimits() -> Iterator[int]:
    try:
        import resource
    except ImportError:  # Windows
        return
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - _read_counters(_PROC / "self/status").get(used, 0)


def _left_in_cgroups() -> Iterator[int]:
    """Yield the remaining bytes of the process's control group and of each ancestor."""
    for line in _read_lines(_PROC / "self/cgroup"):
        controller, _, group = line.partition(":")[2].partition(":")
        if controller not in _CGROUP_FILES:
            continue
        *names, prefix = _CGROUP_FILES[controller]
        leaf = Path(group.lstrip("/"))
        for folder in (_CGROUPS / controller / part for part in (leaf, *leaf.parents)):
            limit, used = ("".join(_read_lines(folder / name)) for name in names)
            if limit.isdigit() and used.isdigit():
                counters = _read_counters(folder / "memory.stat")  # the page cache is reclaimable
                files = sum(counters.get(f"{prefix}{x}_file", 0) for x in ("active", "inactive"))
                yield int(limit) - int(used) + files
