"""Build costs from vectors that describe the labels: embeddings and attributes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse

from skens._utils._checks import check_option, check_positive
from skens._utils._memory import check_fits
from skens._utils._typing import ArrayLike, Labels, MatrixLike
from skens.costs._matrices import AttributeTable, Cost
from skens.costs._names import is_frame, labelled_rows, pick_labels
from skens.transport._arrays import full_precision
from skens.transport._inputs import check_room
from skens.transport._sparse import ENTRY_BYTES

_MAX_DENSE_SIZE = 2**22  # above this, n_neighbors="auto" makes the cost sparse
_N_NEIGHBORS = 64
_BLOCK = 2**22  # distances computed at a time


def from_embeddings(
    embeddings: MatrixLike | Mapping[Any, ArrayLike],
    labels: Labels | None = None,
    *,
    target_embeddings: MatrixLike | Mapping[Any, ArrayLike] | None = None,
    targets: Labels | None = None,
    metric: str = "cosine",
    n_neighbors: int | str | None = "auto",
) -> Cost:
    """Build a cost from the distances between label embeddings, such as word vectors.

    Parameters
    ----------
    embeddings : array-like, tensor or DataFrame of shape (N, d), or dict of vectors
        A vector for each of the member's labels.
    labels : array-like of shape (N,), optional
        Their labels, unless `embeddings` has them. Without any, the cost is aligned by position.
    target_embeddings, targets : optional
        The same for the targets, if they are not the member's labels.
    metric : {"cosine", "euclidean", "sqeuclidean"}, default="cosine"
    n_neighbors : int, "auto" or None, default="auto"
        Let each label's mass move only to this many nearest targets, which makes the cost sparse;
        the full matrix is then never built. Each target also keeps its nearest label. None
        keeps all, and "auto" keeps all up to 2,048 x 2,048 labels and 64 beyond.

    Examples
    --------
    >>> from skens.costs import from_embeddings
    >>> from_embeddings({"car": [1, 0], "cat": [0, 1], "van": [4, 3]}).to_frame().round(1)
         car  cat  van
    car  0.0  1.0  0.2
    cat  1.0  0.0  0.4
    van  0.2  0.4  0.0
    """
    check_option("metric", metric, ["cosine", "euclidean", "sqeuclidean"])
    check_positive("n_neighbors", n_neighbors, integer=True, also=["auto", None])
    vectors, labels = labelled_rows("embeddings", embeddings, labels, "labels")
    others = vectors
    if target_embeddings is not None:
        others, targets = labelled_rows("target_embeddings", target_embeddings, targets, "targets")
        if labels is not None and targets is None:
            targets = np.arange(len(others))
    elif targets is not None:
        raise ValueError("targets is given without target_embeddings. Give both, or neither.")
    if vectors.shape[1] != others.shape[1]:
        raise ValueError(
            f"embeddings has {vectors.shape[1]} dimensions, but target_embeddings has "
            f"{others.shape[1]}. Embed both with the same model."
        )
    if isinstance(n_neighbors, str):
        n_neighbors = None if len(vectors) * len(others) <= _MAX_DENSE_SIZE else _N_NEIGHBORS
    use_float64 = metric != "cosine" or np.float64 in (vectors.dtype, others.dtype)
    dtype = np.dtype(np.float64 if use_float64 else np.float32)
    blocks = _distances(vectors, others, metric, dtype)
    if n_neighbors is not None and n_neighbors < len(others):
        size = int(n_neighbors) * len(vectors)
        check_fits(
            2 * ENTRY_BYTES * size, None, f"A cost of {size:,} entries", "Lower n_neighbors."
        )
        return Cost(_nearest(blocks, n_neighbors, len(others)), labels, targets)
    check_room(shape := (len(vectors), len(others)), dtype.itemsize, "cost")
    values, start = np.empty(shape, dtype), 0
    for block in blocks:
        values[start : start + len(block)] = block.numpy()
        start += len(block)
    return Cost._of(values, labels, targets)


def _distances(
    vectors: np.ndarray, others: np.ndarray, metric: str, dtype: np.dtype
) -> Iterator[torch.Tensor]:
    """Yield the distance matrix in blocks of rows."""
    same = others is vectors
    a, b = (torch.from_numpy(np.array(x, dtype, order="C")) for x in (vectors, others))
    if metric == "cosine":
        a, b = _normalize("embeddings", a), _normalize("target_embeddings", b)
    else:  # center, or the expansion of the square below loses precision
        a, b = a - b.mean(0), b - b.mean(0)
    squares = b.square().sum(1)
    step = max(1, _BLOCK // len(b))
    for start in range(0, len(a), step):
        rows = a[start : start + step]
        if metric == "cosine":
            with full_precision(rows):
                block = torch.addmm(a.new_ones(()), rows, b.T, alpha=-1)
        else:
            block = torch.addmm(rows.square().sum(1, keepdim=True) + squares, rows, b.T, alpha=-2)
        if same:
            block.diagonal(start).zero_()
        block.clamp_(min=0)
        yield block.sqrt_() if metric == "euclidean" else block


def _normalize(name: str, vectors: torch.Tensor) -> torch.Tensor:
    sizes = vectors.abs().amax(1, keepdim=True)
    if not sizes.all():
        raise ValueError(
            f"Row {int(sizes.argmin())} of {name} is all zero, so it has no direction. Give that "
            "label a vector, or set metric='euclidean'."
        )
    vectors.div_(sizes)  # keeps the squares from overflowing or underflowing
    return vectors.div_(vectors.norm(dim=1, keepdim=True))


def _nearest(blocks: Iterable[torch.Tensor], count: int, n_targets: int) -> sparse.csr_array:
    """Keep each row's `count` smallest distances and each column's smallest, sparsely."""
    values, columns, n_rows = [], [], 0
    best = torch.full((n_targets,), torch.inf, dtype=torch.float64)
    best_rows = torch.zeros(n_targets, dtype=torch.int64)
    for block in blocks:
        nearest = block.topk(count, dim=1, largest=False, sorted=False)
        values.append(nearest.values.ravel().double())
        columns.append(nearest.indices.ravel())
        better = torch.nonzero(block.amin(0) < best).ravel()
        least = block[:, better].min(0)
        best[better], best_rows[better] = least.values.double(), least.indices + n_rows
        n_rows += len(block)
    row = torch.cat([torch.arange(n_rows).repeat_interleave(count), best_rows]).numpy()
    column = torch.cat([*columns, torch.arange(n_targets)]).numpy()
    _, once = np.unique(row * n_targets + column, return_index=True)
    stored = torch.cat([*values, best]).numpy()[once]
    return sparse.csr_array((stored, (row[once], column[once])), shape=(n_rows, n_targets))


def from_attributes(
    table: MatrixLike,
    *,
    classes: Labels | None = None,
    attributes: Labels | None = None,
    likelihood: bool = False,
) -> AttributeTable:
    """Relate a member that scores attributes, such as "striped", to the classes that have them.

    A combiner reads that member as one score from 0 to 1 for each attribute, in the order of the
    table's columns unless they are named, and predicts one of the classes.

    Parameters
    ----------
    table : array-like or DataFrame of shape (n_classes, n_attributes)
        1 where a class has an attribute and 0 where it lacks it, or values between.
    classes, attributes : array-like, optional
        The labels of the rows and of the columns, unless `table` has them.
    likelihood : bool, default=False
        If False, the scores are masses, and the kernel is the table with each class's attributes
        summing to 1 (Dognin et al., 2019). If True, they are probabilities, and a class is as
        likely as its pattern of present and absent attributes (Lampert et al., 2009). That is more
        accurate where the scores are calibrated.

    Examples
    --------
    >>> from skens import WassersteinCombiner
    >>> from skens.costs import from_attributes
    >>> table = [[1, 1, 0], [1, 0, 1], [0, 1, 1]]  # striped, hooved, hunts
    >>> kernel = from_attributes(table, classes=["zebra", "tiger", "boar"])
    >>> X = [[0.9, 0.2, 0.7, 0.8, 0.1, 0.9]]  # two members
    >>> WassersteinCombiner(kernel=kernel).fit(X).predict(X)
    array(['tiger'], dtype='<U5')
    """
    values, classes = labelled_rows("table", table, classes, "classes")
    column_labels = table.columns if is_frame(table) else None
    attributes = pick_labels(column_labels, attributes, "attributes", values.shape[1])
    if attributes is not None and classes is None:
        classes = np.arange(len(values))
    return AttributeTable(values.T, attributes, classes, likelihood=likelihood)
