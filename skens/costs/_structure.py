"""Build costs from known structure among the labels: a mapping, a hierarchy or a graph."""

from __future__ import annotations

import graphlib
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from skens._utils._checks import check_positive, preview
from skens._utils._memory import check_fits
from skens._utils._spelling import alike
from skens._utils._typing import Labels
from skens._utils._warnings import warn
from skens.costs._matrices import Cost
from skens.costs._names import (
    as_label_list,
    as_labels,
    file_hint,
    in_natural_order,
    in_sorted_order,
    is_frame,
    is_group,
    is_missing,
    locate,
)
from skens.transport._sparse import ENTRY_BYTES, as_csr

#: From each node to related ones, or else groups or paths of nodes.
_Nodes: TypeAlias = Mapping[Any, object] | Iterable[Iterable[Hashable]]

_MAX_ENTRIES, _MAX_DEPTH = 2**27, 100
_PARENT = re.compile("parent|super|coarse")  # in the name of a column


def from_mapping(
    mapping: Mapping[Any, Hashable | Iterable[Hashable]], targets: Labels | None = None
) -> Cost:
    """Build a cost of 0 from each label to the targets that it covers, and 1 to the rest.

    Parameters
    ----------
    mapping : dict or Series
        From each label to a target, or to a list of them. Labels may overlap. One with an empty
        list says nothing about the target.
    targets : array-like, optional
        All target labels, if there are some that no label covers.

    Examples
    --------
    >>> from skens.costs import from_mapping
    >>> from_mapping({"animal": ["cat", "dog"], "vehicle": "van"}).to_frame()
             cat  dog  van
    animal   0.0  0.0  1.0
    vehicle  1.0  1.0  0.0
    """
    if is_frame(mapping):
        raise TypeError(
            "mapping is a DataFrame, which doesn't say which column holds the targets. Give a "
            "Series, as in frame.set_index('label')['target']."
        )
    if not hasattr(mapping, "items") or not len(mapping):
        raise TypeError(
            f"mapping={mapping!r:.60} is not valid. Give a dict from each of a member's labels to "
            "the targets that it covers, such as {'animal': ['cat', 'dog']}."
        )
    pairs = [(label, t) for label, value in mapping.items() for t in _targets(value)]
    if not pairs:
        raise ValueError("mapping covers no target. Give a label a target, or a list of them.")
    labels = as_labels("mapping", in_natural_order(label for label, _ in mapping.items())).tolist()
    covered = [target for _, target in pairs]
    targets = as_labels("targets", in_natural_order(covered) if targets is None else targets)
    _warn_if_alike("mapping", labels)
    _warn_if_alike("mapping", covered)
    rows = locate((label for label, _ in pairs), labels, "mapping", "its keys")
    columns = locate(covered, targets.tolist(), "mapping", "targets")
    covers = _adjacency(rows, columns, (len(labels), len(targets)))
    return _level_cost([covers], labels, targets, fill=1.0)


def from_hierarchy(
    tree: _Nodes | pd.DataFrame, targets: Labels | None = None, *, max_height: int | None = None
) -> Cost:
    """Build a cost from every node of a taxonomy to its leaves, for members at any level.

    The cost is 0 between a node and its ancestors or descendants. Otherwise it is the height, above
    the leaves, of the lowest common ancestor: 1 between sibling leaves.

    Parameters
    ----------
    tree : dict, or list of paths
        From each node to its children, as a list or as a dict of the same kind; or from each node
        to its parent; or paths such as ``("animal", "pet", "cat")``, also as the rows of a
        DataFrame, which is read from the right if it has two columns and the second is named like
        "parent". A node may have several parents, and there may be several roots. It may be up to
        100 levels deep.
    targets : array-like, optional
        The nodes to predict, if they are not the leaves.
    max_height : int, optional
        The largest cost. A low one keeps the cost of a large taxonomy sparse.

    Examples
    --------
    >>> from skens.costs import from_hierarchy
    >>> from_hierarchy({"animal": ["cat", "dog"], "vehicle": ["van"]}).to_frame()
             cat  dog  van
    animal   0.0  0.0  2.0
    cat      0.0  1.0  2.0
    dog      1.0  0.0  2.0
    van      2.0  2.0  0.0
    vehicle  2.0  2.0  0.0
    """
    check_positive("max_height", max_height, integer=True, also=[None])
    children: dict[Hashable, list[Hashable]] = {}
    for parent, child in _edges(tree):
        children.setdefault(child, [])
        if not is_missing(parent):
            children.setdefault(parent, []).append(child)
    # A class may be the only child of a group with the same name.
    children = {node: [] if set(below) == {node} else below for node, below in children.items()}
    heights = _heights(children)
    _warn_if_alike("tree", children)
    if (depth := max(heights.values())) > _MAX_DEPTH:
        raise _depth_error(f"{depth:,}")
    nodes = in_sorted_order(children)
    leaves = [node for node in nodes if not children[node]]
    targets = as_labels("targets", leaves if targets is None else targets)
    chosen = locate(targets.tolist(), nodes, "targets", "the nodes of tree")

    edges = [(child, parent) for parent, below in children.items() for child in below]
    lower, upper = (
        locate((edge[end] for edge in edges), nodes, "tree", "its nodes") for end in (0, 1)
    )
    up = _adjacency(lower, upper, (len(nodes), len(nodes)))
    *_, under = _reachable(
        up, depth, "Leave out some levels of tree."
    )  # under[a, b]: a is b or its descendant
    height = np.array([heights[node] for node in nodes])
    n_roots = int(np.sum(np.diff(up.indptr) == 0))
    top = min(max(1, height.max() + (n_roots > 1)), max_height or math.inf)
    levels = [(under + under.T)[:, chosen]]
    for level in range(1, int(top)):
        ancestors = under[:, np.flatnonzero(height == level)]
        advice = f"Set max_height={level} or less."
        levels.append(_checked_product(ancestors, ancestors[chosen].T, advice))
    return _level_cost(levels, nodes, targets, fill=float(top))


def from_graph(
    graph: _Nodes | sparse.sparray, labels: Labels | None = None, *, max_distance: int = 1
) -> Cost:
    """Build a cost that counts the steps between labels in a graph, such as one of synonyms.

    Mass can't move between labels that are further apart than `max_distance`.

    Parameters
    ----------
    graph : dict, list of groups, SciPy sparse matrix or networkx graph
        From each label to its neighbours; or groups, such as pairs or WordNet's synsets, all of
        whose labels are neighbours; or an adjacency matrix. Links go both ways, and have no weight.
    labels : array-like, optional
        The labels to keep, in order. The graph may lack some, and its other nodes are left out.
        For a matrix, the labels of its rows. By default all nodes, sorted.
    max_distance : int, default=1
        Maximum number of steps that mass can move.

    Examples
    --------
    >>> from skens.costs import from_graph
    >>> from_graph([("auto", "car"), ("car", "van")]).to_frame()
          auto  car  van
    auto   0.0  1.0  inf
    car    1.0  0.0  1.0
    van    inf  1.0  0.0
    """
    check_positive("max_distance", max_distance, integer=True)
    if isinstance(graph, sparse.sparray | sparse.spmatrix):
        if graph.shape[0] != graph.shape[1]:
            raise ValueError(f"graph has shape {graph.shape}. Give a square adjacency matrix.")
        if np.isnan((links := as_csr("graph", graph)).data).any():
            raise ValueError("graph holds NaN. Give 1 where two labels are linked, and else 0.")
        steps = links != 0
    else:
        groups = _groups(graph)
        nodes = {node for group in groups for node in group}
        _warn_if_alike("graph", nodes)
        if not nodes and labels is None:
            raise ValueError("graph has no labels. Give it links, or list the labels in labels=.")
        labels = as_labels("labels", in_sorted_order(nodes) if labels is None else labels)
        index = {label: i for i, label in enumerate(labels.tolist())}
        if nodes and nodes.isdisjoint(index):
            raise ValueError(
                f"None of labels, {preview(labels)}, is in graph, whose nodes are "
                f"{preview(nodes)}. Spell them alike in both."
            )
        pairs = [(index[n], i) for i, group in enumerate(groups) for n in group if n in index]
        rows, columns = np.array(pairs, dtype=np.intp).reshape(-1, 2).T
        belongs = _adjacency(rows, columns, (len(labels), len(groups)))
        steps = _checked_product(belongs, belongs.T, "Leave out the largest groups.")
    return _level_cost(list(_reachable(steps + steps.T, max_distance)), labels, None, fill=math.inf)


def _targets(targets: object) -> list[Hashable]:
    if isinstance(targets, Mapping):
        raise TypeError(
            f"mapping holds {targets!r:.60}, whose values would be ignored. Give a list of "
            "targets; for shares use Similarity(frame), and for several levels from_hierarchy."
        )
    return as_label_list("mapping", targets)


def _groups(graph: object) -> list[Sequence[Hashable]]:
    if hasattr(graph, "nodes") and hasattr(graph, "edges"):
        return [*([node] for node in graph.nodes), *graph.edges()]
    if isinstance(graph, Mapping):
        return [
            (node, other)
            for node, neighbors in graph.items()
            for other in [node, *as_label_list("graph", neighbors)]
        ]
    groups = list(graph) if is_group(graph) and not hasattr(graph, "shape") else []
    if not groups or not all(map(is_group, groups)):
        raise TypeError(
            f"graph={graph!r:.60} is not valid. Give a dict from each label to its neighbours, a "
            "list of groups such as [('car', 'auto')], or a SciPy sparse adjacency matrix."
        )
    groups = [as_label_list("graph", group) for group in groups]
    if any(isinstance(node, float) for group in groups for node in group) or (
        len(groups) > 2 and all(len(g) == len(groups) and set(g) <= {0, 1} for g in groups)
    ):
        raise ValueError(
            f"graph={graph!r:.60} looks like a matrix, or like links with weights. Give groups of "
            "labels or a SciPy sparse matrix; for weighted links, use Cost(sparse_matrix)."
        )
    return groups


def _edges(tree: _Nodes | pd.DataFrame) -> Iterator[tuple[Hashable, Hashable]]:
    """Yield (parent, child) pairs. The parent of a root is None."""
    if hasattr(tree, "columns"):
        tree = _paths_in(tree)
    if hasattr(tree, "items") and not any(is_group(value) for _, value in tree.items()):
        yield from ((parent, child) for child, parent in tree.items())
    elif hasattr(tree, "items"):
        yield from _nested_edges(None, dict(tree.items()))
    elif is_group(tree) and all(map(is_group, paths := list(tree))):
        nodes = [found for path in paths if (found := as_label_list("tree", path))]
        firsts, lasts = ({path[end] for path in nodes} for end in (0, -1))
        if len(nodes) > 2 and len(lasts) < len(firsts) == len(nodes):
            warn(
                f"tree looks upside down: its paths start at {preview(firsts)} and meet in "
                f"{preview(lasts)}. Write each from the root to the leaf, as "
                "frame.iloc[:, ::-1] does."
            )
        for path in nodes:
            yield from itertools.pairwise([None, *path])


def _paths_in(frame: pd.DataFrame) -> np.ndarray:
    """A table's rows from root to leaf. A header such as child, parent turns them around."""
    paths, names = np.array(frame, dtype=object), [str(name).lower() for name in frame.columns]
    if len(names) == 1 and (hint := file_hint(frame)):
        raise ValueError(f"tree has the one column {names[0]!r}. Give one for each level.{hint}")
    blank = np.vectorize(lambda x: is_missing(x) or not str(x).strip(), [bool])(paths)
    paths[blank] = None
    if len(names) > 1 and any("unnamed: " in name for name in names) and not blank.all(axis=0)[-1]:
        raise ValueError(
            f"tree has the columns {preview(frame.columns)}. Drop a column of row numbers, and "
            "skip a title above the header with read_csv(..., skiprows=1)."
        )
    while len(names) > 1 and blank[:, -1].all():  # as a separator at the end of each line leaves
        paths, blank, names = paths[:, :-1], blank[:, :-1], names[:-1]
    if len(names) > 1 and _PARENT.search(names[1]) and not _PARENT.search(names[0]):
        if len(names) == 2:
            return paths[:, ::-1]
        warn(
            f"The columns {preview(frame.columns)} of tree are read as levels, from the root to "
            "the leaves. If the first two are a child and its parent, give only those."
        )
    if len(names) == 2 and "parent" in names[0]:  # where a root has none
        roots = set(paths[blank[:, 0], 1]) & set(paths[:, 0])
        blank[[node in roots for node in paths[:, 1]]] = False
    if len(gaps := np.flatnonzero((blank[:, :-1] & ~blank[:, 1:]).any(axis=1))):
        warn(
            f"Row {gaps[0]} of tree has a node under a blank cell, and so skips that level. If "
            "the cells were merged in a spreadsheet, fill them with frame.ffill()."
        )
    return paths


def _warn_if_alike(name: str, labels: Iterable[Hashable]) -> None:
    if found := alike(labels):
        warn(f"{name} has two labels where {found} If they are one, spell them alike.")


def _depth_error(depth: str) -> ValueError:
    return ValueError(
        f"tree is {depth} levels deep, but at most {_MAX_DEPTH} are taken. For labels in a chain, "
        "use from_values or from_graph."
    )


def _nested_edges(
    parent: Hashable, below: object, depth: int = 0
) -> Iterator[tuple[Hashable, Hashable]]:
    if depth > 2 * _MAX_DEPTH + 2:  # a level may be a dict in a list
        raise _depth_error(f"over {_MAX_DEPTH}")
    if isinstance(below, Mapping):
        for node, subtree in below.items():
            yield parent, node
            yield from _nested_edges(node, subtree, depth + 1)
    elif is_group(below):
        for each in below.tolist() if hasattr(below, "tolist") else below:
            yield from _nested_edges(parent, each, depth + 1)
    elif not is_missing(below):
        yield parent, below


def _heights(children: dict[Hashable, list[Hashable]]) -> dict[Hashable, int]:
    if not children:
        raise TypeError(
            "tree is not valid. Give a dict from each node to its children or to its parent, or a "
            "list of paths such as [('animal', 'cat')]."
        )
    heights: dict[Hashable, int] = {}
    try:
        for node in graphlib.TopologicalSorter(children).static_order():
            heights[node] = max((heights[child] + 1 for child in children[node]), default=0)
    except graphlib.CycleError as error:
        raise ValueError(
            f"tree has the cycle {preview(error.args[1])}. Give each node a name of its own. If "
            "each level numbers its labels from 0, use from_mapping."
        ) from None
    return heights


def _adjacency(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape=shape)


def _reachable(
    steps: sparse.csr_array, max_steps: int, fix: str | None = None
) -> Iterator[sparse.csr_array]:
    """Yield the boolean matrices of the nodes reachable in 0, 1, ..., `max_steps` steps."""
    reached = sparse.csr_array(sparse.identity(steps.shape[0], dtype=bool))
    yield reached
    for count in range(max_steps):
        advice = fix or (f"Set max_distance={count} or less." if count else "Give fewer links.")
        before, reached = reached.nnz, reached + _checked_product(reached, steps, advice)
        if reached.nnz == before:
            return
        yield reached


def _checked_product(left: sparse.sparray, right: sparse.sparray, advice: str) -> sparse.sparray:
    terms = int(left.sum(axis=0) @ right.sum(axis=1))
    if (size := min(terms, left.shape[0] * right.shape[1])) > _MAX_ENTRIES:
        raise ValueError(f"The cost would hold up to {size:,} entries. {advice}")
    check_fits(ENTRY_BYTES * size, None, f"A cost of up to {size:,} entries", advice)
    return left @ right


def _level_cost(
    levels: list[sparse.sparray], labels: Labels | None, targets: Labels | None, *, fill: float
) -> Cost:
    """Build the cost that is i for the pairs that first appear in ``levels[i]``."""
    nearness = sparse.csr_array(levels[0].shape)
    for cost, level in enumerate(levels):
        nearness = nearness.maximum(level.astype(np.float64) * (len(levels) - cost))
    nearness.data = len(levels) - nearness.data
    return Cost(nearness, labels, targets, fill=fill)._compact()
