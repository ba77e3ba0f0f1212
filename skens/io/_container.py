"""The container: a safetensors file with arrays, a JSON document, a version and a checksum.

The safetensors library reads it. We write it ourselves, because that library can neither write to
an open file nor copy tensors from a GPU one at a time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import safetensors
import torch

from skens._utils._version import __version__
from skens.io import _format

_DOCUMENT = "skens.json.zlib"
# Every format, past or future, starts with the header's length and then these entries.
_START = b'{"__metadata__":{"skens_sha256":"'
_METADATA = re.compile(rb'([0-9a-f]{64})","skens_format":"([1-9]\d*)","skens_version":"([^"]*)"')
_DIGEST = slice(8 + len(_START), 8 + len(_START) + 64)
_CHUNK = 2**22
_MAX_HEADER_BYTES = 10**8 - 8  # the limit of safetensors
_DTYPES = {  # all others are written as bytes
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_OTHER_FILES = {
    rb"(?s).{8}\{\"": "a safetensors file that skens.save did not write",
    rb"\x80[\x02-\x05]": "a pickle or a joblib file. If you trust it, open it with joblib.load",
    rb"PK\x03\x04": "a zip archive, as torch.save and skops write. Open it with what wrote it",
    rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]|BZh|\xfd7zXZ": "compressed, perhaps by joblib.dump",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with: git lfs pull",
}


class LoadError(ValueError):
    """Raised when `load` rejects a file. The message names the file and the cause.

    Attributes
    ----------
    untrusted : sequence of str
        The classes and functions in the file that are missing from `trusted`. Empty if the
        error has another cause.

    Examples
    --------
    >>> import tempfile
    >>> import skens
    >>> skens.load(tempfile.gettempdir())
    Traceback (most recent call last):
    skens.io.LoadError: Can't load ...: it is a folder. Name a file that skens.save wrote.
    """

    untrusted: Sequence[str] = ()


def load_error(path: str, cause: str) -> LoadError:
    """Return the `LoadError` for a file."""
    return LoadError(f"Can't load {path}: {cause}.")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def write(file: BinaryIO, document: _format.Document, arrays: dict[str, torch.Tensor]) -> None:
    """Write the document and the contiguous arrays, without copying them as a whole."""
    text = bytearray(zlib.compress(json.dumps(document, separators=(",", ":")).encode(), 3))
    arrays = {name: a if a.dtype in _DTYPES else as_bytes(a) for name, a in arrays.items()}
    arrays[_DOCUMENT] = torch.frombuffer(text, dtype=torch.uint8)
    # Keeps every array aligned.
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].element_size())
    header: dict[str, dict] = {
        "__metadata__": {
            "skens_sha256": "0" * 64,
            "skens_format": str(_format.FORMAT),
            "skens_version": __version__,
        }
    }
    end = 0
    for name, array in widest_first:
        span = [end, end := end + array.nbytes]
        header[name] = {"dtype": _DTYPES[array.dtype], "shape": array.shape, "data_offsets": span}
    head = json.dumps(header, separators=(",", ":")).encode()
    if len(head) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"The estimator holds {len(arrays):,} arrays, more than one file can list. Save its "
            "members or steps apart."
        )
    head += b" " * (-len(head) % 8)
    head = len(head).to_bytes(8, "little") + head
    digest = hashlib.sha256(head[: _DIGEST.start] + head[_DIGEST.stop :])
    file.write(head)
    for _, array in widest_first:
        for chunk in as_bytes(array).split(_CHUNK):
            memory = chunk.cpu().numpy().data
            digest.update(memory)
            file.write(memory)
    file.seek(_DIGEST.start)
    file.write(digest.hexdigest().encode())


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[_format.Document, Callable[[str], torch.Tensor]]]:
    """Verify a file, and yield its migrated document and a function that reads an array."""
    if os.path.isdir(path):
        raise load_error(path, "it is a folder. Name a file that skens.save wrote")
    with open(path, "rb") as file:
        digest, version = _verify(path, file)
    with safetensors.safe_open(path, "pt", backend="pread") as source:
        if source.metadata().get("skens_sha256") == digest:
            document = json.loads(zlib.decompress(source.get_tensor(_DOCUMENT).numpy().data))
            _format.migrate(document, version)
            yield document, lambda name: as_bytes(source.get_tensor(name))
            return
    with opened(path) as newer:  # another save has just replaced the file
        yield newer


def _verify(path: str, file: BinaryIO) -> tuple[str, int]:
    """Check that the file is intact, and return its checksum and format version."""
    start = file.read(512)
    if not start:
        raise load_error(path, "it is empty")
    metadata = _METADATA.match(start, _DIGEST.start) if start[8:].startswith(_START) else None
    if metadata is None:
        if start[8:].startswith(_START) or (len(start) > 8 and _START.startswith(start[8:])):
            raise load_error(path, _describe_damage(file))
        kinds = (what for magic, what in _OTHER_FILES.items() if re.match(magic, start))
        hint = next((f". It is {what}" for what in kinds), "")
        raise load_error(path, f"it is not a skens file, or its start is damaged{hint}")
    expected, version, writer = (part.decode(errors="replace") for part in metadata.groups())
    if int(version) > _format.FORMAT:
        raise load_error(
            path,
            f"it is in format {version}, from a newer skens ({writer}), and this one "
            f"({__version__}) reads formats up to {_format.FORMAT}. Upgrade skens",
        )
    digest = hashlib.sha256(start[: _DIGEST.start] + start[_DIGEST.stop :])
    while chunk := file.read(_CHUNK):
        digest.update(chunk)
    if digest.hexdigest() != expected:
        raise load_error(path, _describe_damage(file))
    return expected, int(version)


def _describe_damage(file: BinaryIO) -> str:
    """Return whether a damaged skens file is truncated or corrupt, as a phrase for an error."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    needed = 8 + int.from_bytes(file.read(8), "little")
    if needed <= size:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            entries = json.loads(file.read(needed - 8)).values()
            needed += max(entry.get("data_offsets", [0, 0])[1] for entry in entries)
    if size < needed:
        return f"it is cut short, at {size:,} bytes of at least {needed:,}. Copy or save it again"
    return "it was altered or damaged, since its checksum does not match. Copy or save it again"
