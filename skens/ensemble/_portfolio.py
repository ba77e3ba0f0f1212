"""The settings that a hyper-ensemble tries by default. `benchmarks/portfolio.py` chooses them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from skens._data._data import Data
from skens._data._hold_out import MIN_ROWS
from skens.ensemble._templates import Template
from skens.ensemble._trees import TableBoostingClassifier, TableBoostingRegressor
from skens.nets import NetClassifier, NetRegressor, _defaults

#: The name of the estimator and its values. A net's "length" is a factor on its default epochs.
Entry = tuple[str, dict[str, Any]]

CLASSIFICATION: list[Entry] = [("net", {"length": 1}), ("trees", {})]
REGRESSION: list[Entry] = CLASSIFICATION
_MAX_TREE_OUTPUTS = 32  # each iteration grows a tree for each class or target
_SETTINGS_ON_TINY_TABLES = 3


def random_entries(rng: np.random.Generator) -> Iterator[Entry]:
    """Endless draws from the space that the portfolio was chosen from."""
    yield from ()


class Portfolio:
    """The portfolio's settings for some data, in the form of a `SearchSpace`."""

    def __init__(self, data: Data, n_iter: int | str, *, include_trees: bool) -> None:
        self._n_rows, self._regression = len(data), data.task == "regression"
        net, trees = (
            (NetRegressor, TableBoostingRegressor)
            if self._regression
            else (NetClassifier, TableBoostingClassifier)
        )
        self._templates = {"net": Template("net", net(), True)}
        if include_trees and data.inputs.is_table and data.n_outputs <= _MAX_TREE_OUTPUTS:
            self._templates["trees"] = Template("trees", trees(), True)
        self._entries = REGRESSION if self._regression else CLASSIFICATION
        usable = sum(name in self._templates for name, _ in self._entries)
        auto = usable if len(data) >= MIN_ROWS else _SETTINGS_ON_TINY_TABLES
        self.count = auto if isinstance(n_iter, str) else n_iter

    def draw(self, seed: int) -> Iterator[tuple[Template, dict[str, Any]]]:
        """Yield `count` settings: the portfolio's, and then random ones."""
        entries = itertools.chain(self._entries, random_entries(np.random.default_rng(seed)))
        usable = (entry for entry in entries if entry[0] in self._templates)
        return map(self.setting, itertools.islice(usable, self.count))

    def setting(self, entry: Entry) -> tuple[Template, dict[str, Any]]:
        """An entry's estimator, and its values for this data."""
        name, values = entry[0], dict(entry[1])
        if name == "net":
            steps = _defaults.steps(self._n_rows, True, regression=self._regression)
            size = _defaults.batch_size(self._n_rows, True)
            values["max_epochs"] = _defaults.epochs(
                values.pop("length") * steps, self._n_rows, size
            )
            values |= {"early_stopping": self._n_rows >= MIN_ROWS, "lr_schedule": "linear"}
        return self._templates[name], values
