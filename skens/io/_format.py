"""The version of the file format, and the migrations from older versions.

A new parameter of an estimator needs no migration: it gets its default. For any other change to
what is stored, increment FORMAT, add a migration, and run tests/io/fixtures/write.py, which adds
files of the new format beside the old ones. A migration edits the document in place::

    def _rename_rate(document):
        for node in document["nodes"]:
            if node.get("type") == "skens.ensemble.GradientBoostingRegressor":
                node["attributes"]["_shrinkage"] = node["attributes"].pop("_rate")

    MIGRATIONS = {1: _rename_rate}
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Document = dict[str, Any]  # the JSON of a file: "versions", "root" and "nodes"
Node = dict[str, Any]  # the JSON of one object
Value = bool | int | float | str | list[int] | None  # in a node; [n] refers to node n

FORMAT = 1
MIGRATIONS: dict[int, Callable[[Document], None]] = {}  # from each format to the next


def migrate(document: Document, version: int) -> None:
    """Migrate a document from format `version` to the current format, in place."""
    for older in range(version, FORMAT):
        MIGRATIONS[older](document)
