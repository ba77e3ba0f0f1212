"""The settings that a hyper-ensemble tries by default. `benchmarks/portfolio.py` chooses them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from skens._data._data import Data
from skens._data._hold_out import MIN_ROWS
from skens.ensemble._templates import Template
from skens.ensemble._trees import TableBoostingClassifier, TableBoostingRegressor
from skens.nets import NetClassifier, NetRegressor, _defaults

#: The name of the estimator and its values. A net's "length", "bins" and "penalty" are factors on
#: its defaults for `max_epochs`, `max_bins` and `scale_penalty`, which depend on the data.
Entry = tuple[str, dict[str, Any]]

_NET: tuple[str, ...] = ("length", "bins", "penalty", "lr", "optimizer__weight_decay")
_NET += ("module__hidden_sizes", "module__activation", "module__dropout")
_TREES: tuple[str, ...] = (
    "learning_rate",
    "max_leaf_nodes",
    "min_samples_leaf",
    "l2_regularization",
)
_TREES += ("max_features", "max_bins")


def _entry(name: str, *values: object) -> Entry:
    return name, dict(zip(_NET if name == "net" else _TREES, values, strict=False))


ENTRIES = [
    _entry("net", 1, 1, 1),
    _entry("trees", 0.14, 16, 8, 0.3, 0.35, 255),
    _entry("net", 3, 2.5, 1, 0.03, 0.039, (64,), nn.ReLU, 0.0),
    _entry("net", 1, 1, 4, 0.032, 0.22, (64, 64, 64), nn.ReLU, 0.0),
    _entry("net", 1, 0.5, 1, 0.028, 0.35, (64, 64, 64), nn.SiLU, 0.1),
    _entry("net", 3, 0, 4, 0.0099, 0.25, (64, 64, 64), nn.ReLU, 0.0),
    _entry("net", 1, 2.5, 1, 0.012, 0.16, (64,), nn.ReLU, 0.0),
    _entry("trees", 0.15, 16, 16, 0.0, 0.2, 255),
]
_MAX_TREE_OUTPUTS = 32  # each iteration grows a tree for each class or target
_SETTINGS_ON_TINY_TABLES = 3


def random_entries(rng: np.random.Generator) -> Iterator[Entry]:
    """Endless draws from the space that the portfolio was chosen from."""

    def one_of(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    def log_uniform(low: float, high: float) -> float:
        return float(f"{low * (high / low) ** rng.random():.2g}")

    for number in itertools.count():
        if number % 4 == 3:
            yield (
                "trees",
                {
                    "learning_rate": log_uniform(0.04, 0.15),
                    "max_leaf_nodes": one_of(3, 4, 6, 10, 16, 31, 63),
                    "min_samples_leaf": one_of(2, 4, 8, 16, 32),
                    "l2_regularization": one_of(0.0, 0.3, 3.0),
                    "max_features": one_of(0.1, 0.2, 0.35, 0.6, 1.0),
                    "max_bins": one_of(32, 255, 255),
                },
            )
            continue
        yield (
            "net",
            {
                "length": one_of(1, 1, 2, 3),
                "bins": one_of(0, 0.3, 0.5, 1, 1, 2.5),
                "penalty": one_of(0.25, 1, 1, 4),
                "lr": log_uniform(0.006, 0.04),
                "optimizer__weight_decay": log_uniform(0.03, 1.5),
                "module__hidden_sizes": one_of((64,), (64, 64), (128, 64), (64,) * 3, (128,) * 3),
                "module__activation": one_of(nn.ReLU, nn.ReLU, nn.SiLU),
                "module__dropout": one_of(0.0, 0.0, 0.0, 0.1, 0.2),
            },
        )


class Portfolio:
    """The portfolio's settings for some data, in the form of a `SearchSpace`."""

    def __init__(self, data: Data, n_iter: int | str, *, include_trees: bool) -> None:
        self._n_rows, self._regression = len(data), data.task == "regression"
        net, trees = (
            (NetRegressor, TableBoostingRegressor)
            if self._regression
            else (NetClassifier, TableBoostingClassifier)
        )
        self._is_table = data.inputs.is_table
        self._templates = {"net": Template("net", net(), True)}
        if include_trees and self._is_table and data.n_outputs <= _MAX_TREE_OUTPUTS:
            self._templates["trees"] = Template("trees", trees(), True)
        usable = sum(name in self._templates for name, _ in ENTRIES)
        auto = usable if len(data) >= MIN_ROWS else _SETTINGS_ON_TINY_TABLES
        self.count = auto if isinstance(n_iter, str) else n_iter

    def draw(self, seed: int) -> Iterator[tuple[Template, dict[str, Any]]]:
        """Yield `count` settings: the portfolio's, and then random ones."""
        entries = itertools.chain(ENTRIES, random_entries(np.random.default_rng(seed)))
        usable = (entry for entry in entries if entry[0] in self._templates)
        return map(self.setting, itertools.islice(usable, self.count))

    def setting(self, entry: Entry) -> tuple[Template, dict[str, Any]]:
        """An entry's estimator, and its values for this data."""
        name, values = entry[0], dict(entry[1])
        if name == "net":
            n_rows, task = self._n_rows, {"regression": self._regression}
            steps = values.pop("length") * _defaults.steps(n_rows, True, **task)
            penalty = values.pop("penalty") * _defaults.scale_penalty(n_rows, **task)
            values |= {
                "max_epochs": _defaults.epochs(steps, n_rows, _defaults.batch_size(n_rows, True)),
                "early_stopping": n_rows >= MIN_ROWS,
                "lr_schedule": "linear",
                "max_bins": round(values.pop("bins") * _defaults.max_bins(n_rows)),
                "scale_penalty": float(f"{penalty:.2g}"),
            }
            if not self._is_table:  # other inputs get no embedding
                del values["max_bins"], values["scale_penalty"]
        return self._templates[name], values
