"""The progress bar, for a terminal or a notebook."""

from __future__ import annotations

import warnings
from typing import Any

_LONG_SECONDS = 0.25


def make_bar(name: str, total: float, **options: Any) -> Any:
    """A tqdm bar: a widget in a notebook that can show one, and else a line on standard error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm
    return tqdm(desc=name, total=total, dynamic_ncols=True, **options)


def rows_bar(estimator: Any, n_rows: int) -> Any:
    """A bar over the rows of a prediction. It shows up only with `verbose`, and if that is long."""
    name = type(estimator).__name__
    return (
        make_bar(name, n_rows, unit=" rows", delay=_LONG_SECONDS) if estimator.verbose else _Quiet()
    )


class _Quiet:
    def __enter__(self) -> _Quiet:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, n_rows: int) -> None:
        pass
