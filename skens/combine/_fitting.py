"""Fit a combiner: read the table's layout, match the labels, and learn what is asked for.

These functions set the combiner's fitted attributes, whose names are part of the file format.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from sklearn.base import BaseEstimator

from skens._utils._checks import fresh_fit, preview
from skens._utils._typing import Array
from skens._utils._warnings import warn
from skens.combine import (
    _label_matching,
    _labels,
    _layout,
    _learning,
    _params,
    _specialists,
    _tuning,
)
from skens.combine._classes import find_classes
from skens.combine._decoding import is_named
from skens.combine._layout import Member
from skens.combine._links import Link, check_kernels_fit
from skens.combine._overfit import warn_of_overfitting
from skens.combine._pooling import check_pool
from skens.combine._subset import Tuned, tune_subset
from skens.combine._table import Table
from skens.combine._targets import LabelledRows, Targets
from skens.costs import AttributeTable
from skens.transport._arrays import as_float


def fit_table(combiner: BaseEstimator, table: Table, y_true: Targets | None) -> None:
    """Find the members in a sample of the table, check every row against them, and fit."""
    table.warn_if_members_first()
    sample_rows, sample = table.sample()
    _, given = combiner._relation()
    multilabel = _is_multilabel(combiner, y_true)
    independent = multilabel or isinstance(given, AttributeTable)
    if independent:
        _layout.check_named_scores(sample, table.names)
    try:
        members = _find_members(combiner, table, sample, y_true, independent)
        members = _set_layout(combiner, members, y_true)
        for _ in combiner._reader().chunks(table.values):
            pass
    except ValueError:
        if not table.depth:
            _layout.check_non_prediction_columns(sample, table.names, independent=independent)
        params = (combiner.weights, given, combiner.classes, combiner.member_sizes)
        is_bare = not (table.depth or is_named(table.names)) and combiner.input_type == "auto"
        if y_true is None or multilabel or not is_bare or any(x is not None for x in params):
            raise
        if _layout.resembles_predictions(sample, y_true.values[sample_rows]):
            raise
        _fit_raw_scores(combiner, table.values, y_true)
        return
    links = _match_labels(combiner, members, table.names, y_true, combiner.classes)
    _check_several_classes(combiner)
    _learn(combiner, links, table.values, y_true, held_out=False)


@fresh_fit
def fit_members(
    combiner: BaseEstimator,
    labels: dict[str, np.ndarray],
    classes: np.ndarray,
    y_true: Targets,
    table: np.ndarray | None,
) -> None:
    """Fit inside an ensemble, which knows its members' names and labels.

    Without the out-of-fold `table`, the parameters are checked and nothing is learned.
    """
    combiner._check_params()
    if combiner.input_type not in ("auto", "proba"):
        raise ValueError(
            f"The combiner has input_type={combiner.input_type!r}, but an ensemble gives it "
            "probabilities. Leave input_type out."
        )
    combiner._decoding = None
    sizes = list(map(len, labels.values()))
    _layout.check_sizes(combiner.member_sizes, sizes, "members")
    members = [
        Member(name, None if y_true.is_indicator else list(labels[name]), member.columns)
        for name, member in zip(labels, _layout.consecutive(sizes), strict=True)
    ]
    members = _set_layout(combiner, members, y_true)
    inherits = combiner.classes is None and not y_true.is_indicator
    links = _match_labels(
        combiner, members, None, y_true, classes if inherits else combiner.classes
    )
    if len(combiner.classes_) != len(classes):
        raise ValueError(
            f"The combiner has classes={preview(combiner.classes_)}, but the ensemble has "
            f"{preview(classes)}. Leave the combiner's classes out; or, to predict labels that "
            "y lacks, put it after the ensemble in a pipeline."
        )
    combiner.n_features_in_ = sum(sizes)
    _learn(combiner, links, table, y_true, held_out=True)


def _fit_raw_scores(combiner: BaseEstimator, values: Array, y_true: Targets) -> None:
    """Treat X as one member's scores, and relate each column to the labels it is high for."""
    columns = np.arange(values.shape[1])
    _set_layout(combiner, [Member(None, None, columns)], y_true)
    combiner._kinds, combiner._exclusive, combiner.member_labels_ = ["scores"], True, [columns]
    _set_classes(combiner, np.unique(y_true.values))
    _check_several_classes(combiner)
    rows = LabelledRows.read(combiner._reader(), values, y_true.encode(combiner.classes_))
    _set_links(combiner, [_learning.link_raw_scores(rows, len(combiner.classes_))])
    warn(
        "X is not a table of members' probabilities, so it is read as one member's scores, "
        "whose cost is learned from y and not tuned. To combine members, give each a block "
        "that sums to 1."
    )


def _is_multilabel(combiner: BaseEstimator, y_true: Targets | None) -> bool:
    return bool(combiner.multilabel or (y_true is not None and y_true.is_indicator))


def _find_members(
    combiner: BaseEstimator,
    table: Table,
    sample: np.ndarray,
    y_true: Targets | None,
    independent: bool,
) -> list[Member]:
    """The members of a table, from the most reliable evidence that there is."""
    try:
        # With a column for each member, `member_sizes` can only have said so.
        decoded = combiner._decoding and combiner._decoding["labels"] is not None
        sizes = (
            None
            if decoded and np.all(np.equal(combiner.member_sizes, 1))
            else combiner.member_sizes
        )
        if found := _layout.stated_members(sample, table.names, table.depth, sizes):
            return found
        cost_sizes = _params.listed_sizes(*combiner._relation())
        size = _usual_size(combiner, table.names or [], y_true) if independent else None
        return _layout.consecutive(_layout.implied_sizes(sample, cost_sizes, independent, size))
    except ValueError:
        table.check_range(type(combiner).__name__)  # logits explain an odd layout best
        raise


def _usual_size(
    combiner: BaseEstimator, names: Sequence[Hashable], y_true: Targets | None
) -> int | None:
    """The likely number of columns per member, where row sums don't reveal it."""
    if (size := _params.shared_size(*combiner._relation())) is not None:
        return size
    if combiner.classes is not None:
        return np.size(combiner.classes)
    if y_true is not None:
        return y_true.values.shape[1] if y_true.is_indicator else len(y_true.labels())
    return len(set(names)) if len(set(names)) < len(names) else None


def _set_layout(
    combiner: BaseEstimator, members: list[Member], y_true: Targets | None
) -> list[Member]:
    """Store what a `Reader` needs, and return the members with their costs or kernels."""
    name, given = combiner._relation()
    matrices = _params.per_member(name, given, members)
    multilabel = _is_multilabel(combiner, y_true)
    combiner._kinds = kinds = [
        "independent" if multilabel or isinstance(matrix, AttributeTable) else "distribution"
        for matrix in matrices
    ]
    combiner.member_sizes_ = sizes = [len(member.columns) for member in members]
    combiner.member_names_ = [member.name for member in members]
    combiner.weights_ = _params.checked_weights(combiner.weights, members)
    combiner._columns = [member.columns for member in members]
    in_order = (np.diff(np.concatenate(combiner._columns)) == 1).all()
    combiner._uniform = bool(in_order) and len(set(sizes)) == len(set(kinds)) == 1
    return [m._replace(matrix=matrix) for m, matrix in zip(members, matrices, strict=True)]


def _match_labels(
    combiner: BaseEstimator,
    members: list[Member],
    column_names: list[Hashable] | None,
    y_true: Targets | None,
    classes: Array,
) -> list[Link]:
    """Set the target labels, and return how each member's labels relate to them."""
    name, _ = combiner._relation()
    _params.check_axes(name, members)
    known = [*(() if classes is None else classes), *(y_true.labels() if y_true else ())]
    members = _label_matching.with_plain_labels(members, column_names, known)
    indicator = y_true is not None and y_true.is_indicator
    if indicator:  # an ensemble numbers the labels of a 2-D y
        members = [
            m._replace(labels=None) if _labels.are_positions(m.labels) else m for m in members
        ]
    if y_true is None:
        has_classes = any(isinstance(member.matrix, AttributeTable) for member in members)
        combiner._exclusive = has_classes or not combiner.multilabel
    else:
        combiner._exclusive = not indicator
    partial = combiner.missing_labels == "unknown" and combiner._exclusive
    options = {"exclusive": combiner._exclusive, "joined": partial}
    targets = find_classes(name, members, classes, y_true, **options)
    _set_classes(combiner, targets, keep_order=indicator)
    ordered = indicator or combiner.classes is not None
    matcher = _label_matching.Matcher(name, list(targets), ordered, combiner.learn_cost, partial)
    links = matcher.link(members)
    if combiner.missing_labels is None and combiner._exclusive and not combiner.learn_cost:
        _specialists.warn_of_vetoes(combiner, links)
    combiner.member_labels_ = _label_matching.labels_of(members, links, targets)
    return links


def _set_classes(combiner: BaseEstimator, targets: np.ndarray, *, keep_order: bool = False) -> None:
    """`targets` are in the order of the kernels' columns, and `classes_` are sorted."""
    order = np.arange(len(targets)) if keep_order else np.argsort(targets)
    combiner.classes_, combiner._targets = targets[order], targets
    combiner._order = None if (order == np.arange(len(order))).all() else order
    threshold = _params.checked_threshold(combiner.threshold, targets, combiner._exclusive)
    combiner._threshold = threshold[order]


def _check_several_classes(combiner: BaseEstimator) -> None:
    if combiner._exclusive and len(combiner.classes_) == 1:
        raise ValueError(
            f"There is only one class, {preview(combiner.classes_)}, so every row would get it. "
            "Give each member a column for each class; if y lacks some, list all in classes=."
        )


def _learn(
    combiner: BaseEstimator,
    links: list[Link],
    values: Array | None,
    y_true: Targets | None,
    *,
    held_out: bool,
) -> None:
    """Make the kernels; with `tune` or `learn_cost`, from the rows of `values` if given."""
    reader, tune = combiner._reader(), combiner.tune
    itemsize = 8 if values is None else as_float(values[:0]).dtype.itemsize
    check_kernels_fit(links, itemsize, reader.device)
    if not combiner._learns or values is None or y_true is None:
        _set_links(combiner, links)
        return
    if combiner.learn_cost:
        _learning.check_memory(links, tune=tune)
    differentiated = links if combiner._has_reg and not combiner.learn_cost else []
    _tuning.check_memory(values.shape, len(combiner.classes_), differentiated, reader.device)
    rows = LabelledRows.read(reader, values, y_true.encode(combiner._targets))
    warn_of_overfitting(rows, links, held_out=held_out)
    folds = []
    if combiner.learn_cost:
        for test in rows.y_true.folds() if tune else ():  # so that tuning is unbiased
            train = rows.take(np.setdiff1d(np.arange(len(values)), test))
            learned = _set_links(combiner, _learning.learn_links(train, links))
            folds.append(_tuning.Fold(combiner._pooling(), learned, test))
        links = _learning.learn_links(rows, links)
        pairs = zip(links, combiner.member_labels_, strict=True)
        combiner.costs_ = [x.relation._named(labels, combiner._targets) for x, labels in pairs]  # type: ignore[union-attr]
    links = _set_links(combiner, links)
    if tune:
        untuned = _tuning.Fold(combiner._pooling(), links, np.arange(len(values)))
        if combiner.max_members is None and combiner.scoring is None:
            found = Tuned(*_tuning.tune(rows, folds or [untuned], reader.device))
        else:
            found = tune_subset(combiner, values, rows, folds or [untuned], untuned)
        factors, combiner.calibration_, reg = found
        combiner.weights_ = combiner.weights_ * factors / (combiner.weights_ @ factors)
        if (tuned := untuned.scale_reg(reg)).solver is not None:
            combiner.kernels_, combiner.reg_ = tuned.kernels, tuned.solver.reg


def _set_links(combiner: BaseEstimator, links: list[Link]) -> list[Link]:
    """Make the untuned kernels. Return the links that apply after `Pooling.prepare`."""
    n_targets = len(combiner.classes_)
    combiner.calibration_ = None
    combiner._tables = {
        index: link.relation.to_numpy()
        for index, link in enumerate(links)
        if isinstance(link.relation, AttributeTable) and link.relation.likelihood
    }
    lacking = any(x.positions is not None and len(x.positions) < n_targets for x in links)
    fills = lacking and not combiner._exclusive and combiner.missing_labels != "impossible"
    combiner._known = [x.positions for x in links] if fills else []
    filled = [index for index, positions in enumerate(combiner._known) if positions is not None]
    combiner._covers = None
    if combiner.missing_labels == "unknown" and combiner._exclusive:
        direct = Link.direct(np.arange(n_targets), n_targets)
        covers = _specialists.coverage(
            [direct if index in combiner._tables else link for index, link in enumerate(links)]
        )
        _specialists.check_connected(combiner, covers)
        filled = [i for i, each in enumerate(covers) if not _specialists.known_targets(each).all()]
        combiner._covers = covers if filled else None
    # `Pooling.prepare` already maps these members to the targets.
    combiner._arrived = mapped = sorted({*combiner._tables, *filled})
    if mapped:
        direct = Link.direct(np.arange(n_targets), n_targets)
        links = [direct if index in mapped else link for index, link in enumerate(links)]
    combiner.kernels_ = combiner._make_kernels(links)
    check_pool(combiner._pooling(), n_targets, type(combiner).__name__, tune=combiner.tune)
    return links
