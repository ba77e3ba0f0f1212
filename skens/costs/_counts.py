"""Build costs from counts on labelled samples."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from skens._utils._checks import check_positive
from skens._utils._memory import check_fits
from skens._utils._typing import ArrayLike, Labels, MatrixLike
from skens.costs._matrices import Cost, Similarity
from skens.costs._names import (
    as_label_list,
    as_labels,
    in_sorted_order,
    is_frame,
    labelled_rows,
    locate,
    pick_labels,
)
from skens.transport._arrays import to_numpy
from skens.transport._inputs import check_room
from skens.transport._sparse import ENTRY_BYTES, as_csr


def from_cooccurrence(Y: MatrixLike, labels: Labels | None = None) -> Cost:
    """Build a cost that is low between labels that occur together.

    The cost is 1 - n(a, b) / sqrt(n(a) n(b)), where n counts the rows with those labels: 0 from a
    label to itself, and 1 between labels that never occur together.

    Parameters
    ----------
    Y : array-like, DataFrame or SciPy sparse matrix of shape (n_samples, n_labels)
        Whether each row has each label. Use training rows.
    labels : array-like of shape (n_labels,), optional
        The columns' labels, unless `Y` has them. Without any, the cost is aligned by position.

    Examples
    --------
    >>> from skens.costs import from_cooccurrence
    >>> Y = [[1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 0, 0], [0, 0, 1]]
    >>> from_cooccurrence(Y, ["sea", "ship", "tree"]).to_frame()
          sea  ship  tree
    sea   0.0   0.5   1.0
    ship  0.5   0.0   1.0
    tree  1.0   1.0   0.0
    """
    names = None
    if is_frame(Y):
        names, Y = Y.columns, Y.reset_index(drop=True)
    marks = as_csr("Y", Y if sparse.issparse(Y) else labelled_rows("Y", Y, None, "labels")[0])
    if len(invalid := marks.data[(marks.data != 0) & (marks.data != 1)]):
        raise ValueError(f"Y holds {invalid[0]:.4g}. Give 1 where a row has a label, and else 0.")
    pairs = min(int(np.square(marks.sum(axis=1)).sum()), marks.shape[1] ** 2)
    what = f"A cost of up to {pairs:,} pairs of labels"
    check_fits(ENTRY_BYTES * pairs, None, what, "Drop rare labels, or rows with very many.")
    unused = sparse.diags((marks.sum(axis=0) == 0).astype(np.float64))
    both = sparse.coo_array(marks.T @ marks + unused)
    counts = both.diagonal()
    both.data = 1 - both.data / np.sqrt(counts[both.row] * counts[both.col])
    return Cost(both, pick_labels(names, labels, "labels", marks.shape[1]), fill=1.0)._compact()


def from_confusion(
    y_true: MatrixLike,
    y_pred: ArrayLike | None = None,
    *,
    labels: Labels | None = None,
    targets: Labels | None = None,
    smoothing: float = 1.0,
) -> Similarity:
    """Estimate the probability of each target, given the label that a member predicts.

    The member's labels need not be the targets. A combiner's ``learn_cost=True`` does the same
    from probabilities.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,), or matrix of shape (n_targets, n_labels)
        The true targets of rows that the member was not trained on. Or, with no `y_pred`, counts
        as ``sklearn.metrics.confusion_matrix`` or ``pd.crosstab(y_true, y_pred)`` lays them out.
    y_pred : array-like of shape (n_samples,), optional
        The labels that the member predicted.
    labels, targets : array-like, optional
        All of the member's labels and all targets, if the rows lack some; or the names of a
        matrix's columns and rows.
    smoothing : float, default=1.0
        Pseudo-count that is added for each label, spread evenly over the targets.

    Examples
    --------
    >>> from skens.costs import from_confusion
    >>> from_confusion(["cat", "dog", "dog", "dog"], ["small", "big", "big", "big"]).to_frame()
             cat    dog
    big    0.125  0.875
    small  0.750  0.250
    """
    check_positive("smoothing", smoothing, also=[0, 0.0])
    if y_pred is None:
        counts, targets = labelled_rows("y_true", y_true, targets, "targets")
        column_labels = y_true.columns if is_frame(y_true) else None
        counts, labels = counts.T, pick_labels(column_labels, labels, "labels", counts.shape[1])
        if is_frame(y_true) and targets is None:
            targets = None if labels is None else np.arange(counts.shape[1])
        if counts.min() < 0:
            raise ValueError(f"y_true holds {counts.min():.4g}. Give a matrix of counts.")
        if labels is not None and targets is not None and labels[-1] == targets[-1] == "All":
            raise ValueError("y_true has totals named 'All'. Make the table with margins=False.")
    else:
        rows, labels = _encode_labels("y_pred", y_pred, "labels", labels)
        columns, targets = _encode_labels("y_true", y_true, "targets", targets)
        if len(rows) != len(columns):
            raise ValueError(
                f"y_true has {len(columns)} rows, but y_pred has {len(rows)}. Give the same rows."
            )
        check_room((len(labels), len(targets)), 3 * 8, "table of confusions")
        counts = np.zeros((len(labels), len(targets)))
        np.add.at(counts, (rows, columns), 1)
    counts = counts + smoothing / counts.shape[1]
    counts += counts.sum(axis=1, keepdims=True) == 0  # uniform for a label never predicted
    return Similarity(counts / counts.sum(axis=1, keepdims=True), labels, targets)


def _encode_labels(
    name: str, values: MatrixLike, known_name: str, known: Labels | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each value among the labels, and those labels."""
    values = np.asarray(to_numpy(values) if hasattr(values, "detach") else values, dtype=object)
    given = as_label_list(name, values) if values.ndim == 1 else []
    if not 0 < len(given) == values.size or any(isinstance(x, float) and x % 1 for x in given):
        raise ValueError(
            f"{name}={values.tolist()!r:.60} is not valid. Give one label per row, and drop rows "
            "that have none. To learn from probabilities, set the combiner's learn_cost=True."
        )
    labels = as_labels(known_name, in_sorted_order(set(given)) if known is None else known)
    return locate(given, labels.tolist(), name, known_name), labels
