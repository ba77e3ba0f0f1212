"""A transport plan as a labelled table."""

from __future__ import annotations

import numpy as np
import pandas as pd

from skens.combine._links import Link
from skens.transport import Kernel

_MAX_ENTRIES = 2**22


def plan_frame(
    kernel: Kernel | None,
    log_u: np.ndarray,
    log_v: np.ndarray,
    labels: np.ndarray,
    classes: np.ndarray,
    order: np.ndarray,
    top: int | None,
) -> pd.DataFrame:
    """``diag(u) K diag(v)``. None is the identity, and `order` takes K's columns to `classes`."""
    if kernel is None:
        kernel = Link.selection(np.arange(len(log_u)), len(log_u))
    if top is None and len(labels) * len(classes) > _MAX_ENTRIES:
        raise ValueError(
            f"A whole plan has {len(labels):,} x {len(classes):,} entries. Ask for the largest "
            "flows, as with top=15."
        )
    rows = np.arange(len(labels))
    if top is not None:
        rows = _largest(log_u + kernel.log_apply(log_v[:, None])[:, 0], top)
    with np.errstate(under="ignore"):
        plan = np.exp(log_u[rows, None] + kernel._log_rows(rows) + log_v)[:, order]
    columns = np.arange(len(classes)) if top is None else _largest(plan.sum(axis=0), top)
    return pd.DataFrame(plan[:, columns], index=labels[rows], columns=classes[columns])


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:count]
