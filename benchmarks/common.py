"""Data, timing and reporting for the benchmarks."""

import argparse
import contextlib
import gzip
import io
import os
import platform
import re
import textwrap
import time
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import torch
from sklearn.metrics import log_loss
from torch.utils.data import DataLoader, Dataset

from benchmarks.networks import LeNet, SmallNet  # noqa: F401


class Settings(NamedTuple):
    """Options for a module's `measure`. Without a folder, it uses synthetic data instead."""

    data: Path | None = None
    fashion: Path | None = None
    quick: bool = False
    device: str = "cpu"


class Table(NamedTuple):
    """One table of results, as returned by a module's `measure`."""

    title: str
    note: str  # a short description of the method
    columns: list[str]
    rows: list[list[str]]  # formatted cells
    ratios: dict[str, float]  # speed-ups for the summary, by "WORK, against PEER"


def markdown_rows(columns, rows):
    head, *body = ("| " + " | ".join(map(str, row)) + " |" for row in (columns, *rows))
    return "\n".join([head, "|" + "---|" * len(columns), *body, ""])


def markdown(table):
    """Format a table as Markdown, with its title and note."""
    note = textwrap.fill(table.note, 100, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join([f"### {table.title}", note, markdown_rows(table.columns, table.rows)])


def _device(name):
    if name != "cpu" and not (name.startswith("cuda") and torch.cuda.is_available()):
        raise argparse.ArgumentTypeError(f"{name!r} can't be used here; give cpu, or cuda on a GPU")
    return name


def settings_parser(description):
    """A parser with an option for each field of `Settings`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder with letter/letter.npz")
    parser.add_argument("--fashion", type=Path, help="a folder with Fashion-MNIST's idx files")
    parser.add_argument("--quick", action="store_true", help="faster, but less precise")
    parser.add_argument("--device", default="cpu", type=_device, help="cpu (the default) or cuda")
    return parser


def run_module(measure, description):
    """Run one module's `measure` from the command line: `python -m benchmarks.NAME [options]`."""
    settings = Settings(**vars(settings_parser(description).parse_args()))
    print(machine(settings.device))
    for table in measure(settings):
        print("\n" + markdown(table), end="", flush=True)


def median_times(actions, n_runs, device="cpu"):
    """Return the median time in seconds of each of `actions`, by name.

    The runs are interleaved, so that changes in the machine's load affect all actions equally.
    """

    def run_and_synchronize(action):
        action()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)

    seconds = {name: [] for name in actions}
    for _ in range(n_runs):
        for name, action in actions.items():
            seconds[name].append(timed(partial(run_and_synchronize, action))[1])
    return {name: float(np.median(times)) for name, times in seconds.items()}


def arguments(description, **extra):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        help="a folder with the data that doc/accuracy.md lists",
    )
    for name, options in extra.items():
        parser.add_argument(f"--{name}", **options)
    return parser.parse_args()


def run_parts(description, *parts):
    """Run the functions that `--only` names, or all, on one torch thread."""
    by_name = {part.__name__: part for part in parts}
    options = arguments(description, only={"nargs": "*", "default": by_name, "choices": by_name})
    torch.set_num_threads(1)
    describe_machine()
    for name in options.only:
        by_name[name](options)


def load_letter(folder):
    """UCI Letter Recognition (Frey and Slate, 1991), as train and test pairs of the usual split."""
    with np.load(folder / "letter" / "letter.npz") as stored:
        X, y = stored["X"].astype(np.float32), np.unique(stored["y"], return_inverse=True)[1]
    return (X[:16000], y[:16000]), (X[16000:], y[16000:])


def letter_or_synthetic(folder):
    """Letter with standardised features; without a folder, random clusters of the same shapes."""
    if folder is None:
        rng = np.random.default_rng(0)
        y = rng.integers(26, size=20000)
        X = (rng.normal(size=(26, 16))[y] + rng.normal(size=(20000, 16))).astype(np.float32)
        parts = (X[:16000], y[:16000]), (X[16000:], y[16000:])
    else:
        parts = load_letter(folder)
    mean, scale = parts[0][0].mean(axis=0), parts[0][0].std(axis=0)
    return [((X - mean) / scale, y) for X, y in parts]


def load_fashion(folder):
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from its four idx files, scaled to [0, 1]."""

    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    return [
        (
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / np.float32(255),
            read(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int64),
        )
        for part in ("train", "t10k")
    ]


class BatchIndexedDataset(Dataset):
    """A dataset that indexes a whole batch at once, so that a baseline doesn't loop over rows."""

    def __init__(self, X, y=None):
        self.X = torch.as_tensor(X)
        self.y = torch.zeros(len(X)) if y is None else torch.as_tensor(y)

    def __len__(self):
        return len(self.X)

    def __getitem__(self, row):
        return self.X[row], self.y[row]

    def __getitems__(self, rows):
        rows = torch.as_tensor(np.array(rows))
        return self.X[rows], self.y[rows]


def identity(batch):
    return batch


def fast_loader(X, y, batch_size):
    return DataLoader(BatchIndexedDataset(X, y), batch_size, shuffle=True, collate_fn=identity)


def timed(action):
    """Return the result of `action` and its time in seconds. Its printed output is discarded."""
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        result = action()
        return result, time.perf_counter() - start


def quality(proba, y):
    proba = np.asarray(proba, dtype=np.float64)
    proba = proba / proba.sum(axis=1, keepdims=True)
    return np.mean(proba.argmax(axis=1) == y), log_loss(y, proba, labels=range(proba.shape[1]))


def row(*cells):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def machine(device="cpu"):
    """Describe the hardware and library versions, as part of a sentence."""
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor = named[1] if named else processor
    hardware = (
        f"{joblib.cpu_count()} cores ({processor}, {torch.backends.cpu.get_cpu_capability()}; "
        f"torch's threads: {torch.get_num_threads()})"
    )
    if device != "cpu":
        hardware = f"one {torch.cuda.get_device_name(device)} and {hardware}"
    versions = [f"Python {platform.python_version()}"]
    for name in ("torch", "scikit-learn", "skorch", "POT", "torchensemble"):
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    return f"{hardware}, with {', '.join(versions)}"


def describe_machine(*baselines):
    names = ("torch", "scikit-learn", "skorch", *baselines)
    print(f"{os.cpu_count()} cores, {platform.machine()}, {torch.get_num_threads()} torch threads")
    print(", ".join(f"{name} {version(name)}" for name in names))
