import itertools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from sklearn.metrics import confusion_matrix

from skens import costs
from skens.transport import barycenter

TREE = {"animal": {"pet": ["cat", "dog"], "wild": ["fox"]}, "vehicle": ["van"]}


def test_mapping_allows_overlaps_gaps_and_labels_without_targets():
    cost = costs.from_mapping({"a": ["x", "y"], "b": "y", "other": []}, targets=["x", "y", "z"])
    assert_array_equal(cost.to_numpy(), [[0, 0, 1], [1, 0, 1], [1, 1, 1]])
    assert (list(cost.labels), list(cost.targets)) == (["a", "b", "other"], ["x", "y", "z"])


def test_integer_labels_are_sorted():
    cost = costs.from_mapping({1: [2], 0: [1, 0]})
    assert_array_equal(cost.to_numpy(), [[0, 0, 1], [1, 1, 0]])


def test_missing_labels_are_dropped_and_tensors_are_read_by_value():
    cost = costs.from_mapping(pd.Series({"a": "cat", "b": "dog", "c": None}, dtype="string"))
    assert_array_equal(cost.to_numpy(), [[0, 1], [1, 0], [1, 1]])
    assert costs.from_mapping({0: torch.tensor([0, 1])}).targets.tolist() == [0, 1]
    tree = costs.from_hierarchy(pd.Series({"cat": "pet", "pet": np.nan, "van": "van"}))
    assert (tree.labels.tolist(), tree.targets.tolist()) == (["cat", "pet", "van"], ["cat", "van"])


def test_a_large_mapping_is_sparse():
    cost = costs.from_mapping({g: range(10 * g, 10 * g + 10) for g in range(5000)})
    assert (cost.is_sparse, cost.shape) == (True, (5000, 50_000))
    assert len(pickle.dumps(cost)) < 2e6


@pytest.mark.parametrize(
    "tree",
    [
        TREE,
        {"animal": ["pet", "wild"], "pet": ["cat", "dog"], "wild": ["fox"], "vehicle": ["van"]},
        {"cat": "pet", "dog": "pet", "fox": "wild", "van": "vehicle"}
        | {"pet": "animal", "wild": "animal"},
        [("animal", "pet", n) for n in ("cat", "dog")]
        + [("animal", "wild", "fox"), ("vehicle", "van")],
        pd.DataFrame(
            [("animal", "pet", n) for n in ("cat", "dog")]
            + [("animal", "wild", "fox"), ("vehicle", "van", None)]
        ),
    ],
)
def test_hierarchy_in_every_form(tree):
    frame = costs.from_hierarchy(tree).to_frame()
    assert list(frame) == ["cat", "dog", "fox", "van"]
    expected = [[0, 1, 2, 3], [0, 0, 2, 3], [0, 0, 0, 3], [3, 3, 3, 0]]
    assert_array_equal(frame.loc[["cat", "pet", "animal", "vehicle"]], expected)


def test_hierarchy_with_coarse_targets_a_cap_and_two_parents():
    frame = costs.from_hierarchy(TREE, ["pet", "wild", "vehicle"], max_height=2).to_frame()
    assert_array_equal(frame.loc[["cat", "animal"]], [[0, 2, 2], [0, 0, 2]])
    frame = costs.from_hierarchy({"pet": ["cat", "ferret"], "wild": ["ferret", "fox"]}).to_frame()
    assert_array_equal(frame.loc[["ferret", "cat"]], [[1, 0, 1], [0, 1, 2]])


@pytest.mark.parametrize("max_distance", [1, 3])
def test_graph_counts_steps(max_distance):
    adjacency = sparse.random(200, 200, 0.004, random_state=0).tocoo()
    steps = shortest_path(adjacency, directed=False, unweighted=True)
    expected = np.where(steps <= max_distance, steps, np.inf)
    pairs = list(zip(adjacency.row.tolist(), adjacency.col.tolist(), strict=True))
    neighbours = {a: [b for first, b in pairs if first == a] for a, _ in pairs}
    for graph in (adjacency, pairs, neighbours):
        cost = costs.from_graph(graph, range(200), max_distance=max_distance)
        assert cost.is_sparse
        assert_array_equal(cost.to_numpy(), expected)


def test_synsets_are_restricted_to_the_given_labels():
    cost = costs.from_graph(
        [["car", "auto", "motorcar"], ["car", "gondola"]], ["car", "cat", "auto"]
    )
    assert_array_equal(cost.to_numpy()[0], [0, np.inf, 1])


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "sqeuclidean"])
def test_embeddings_give_scipys_distances(metric, monkeypatch):
    monkeypatch.setattr("skens.costs._vectors._BLOCK", 100)
    a, b = np.split(np.random.default_rng(0).normal(5, size=(50, 4)), [30])
    full = cdist(a, b, metric)
    found = costs.from_embeddings(torch.tensor(a), target_embeddings=b, metric=metric)
    assert_allclose(found.to_numpy(), full, atol=1e-9)
    kept = (full <= np.sort(full)[:, 2:3]) | (full == full.min(axis=0))
    found = costs.from_embeddings(a, target_embeddings=b, metric=metric, n_neighbors=3)
    assert_allclose(found.to_numpy(), np.where(kept, full, np.inf), atol=1e-9)
    assert not costs.from_embeddings(a.astype("float32"), metric=metric).to_numpy().diagonal().any()


def test_n_neighbors_never_builds_the_dense_matrix():
    vectors = np.random.default_rng(0).normal(size=(6000, 3)).astype(np.float32)
    with torch.profiler.profile(profile_memory=True) as profile:  # whose own imports don't count
        tracemalloc.start()
        cost = costs.from_embeddings(vectors, n_neighbors=4)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    largest_tensor = max(event.self_cpu_memory_usage for event in profile.events())
    assert cost.is_sparse
    assert 0 < largest_tensor < 6000**2 * 4 / 4
    assert peak < 6000**2 * 4 / 3


def test_cooccurrence():
    Y = np.random.default_rng(0).random((60, 4)) < [0.5, 0.3, 0.4, 0]
    expected = 1 - np.eye(4)
    expected[:3, :3] = cdist(Y.T[:3], Y.T[:3], "cosine")
    for given in (Y, sparse.csr_array(Y), pd.DataFrame(Y, columns=list("dcba"))):
        cost = costs.from_cooccurrence(given)
        assert_allclose(cost.to_numpy(), expected, atol=1e-12)
    assert list(cost.labels) == list(cost.targets) == list("dcba")


def test_confusion_from_rows_a_matrix_or_a_crosstab():
    y_true, y_pred = [0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 1, 1]
    expected = [[1, 0, 0], [0.25, 0.5, 0.25], [1 / 3] * 3]
    found = costs.from_confusion(y_true, y_pred, labels=[0, 1, 2], smoothing=0)
    assert_allclose(found.to_numpy(), expected)
    assert_allclose(
        costs.from_confusion(confusion_matrix(y_true, y_pred), smoothing=0).to_numpy(), expected
    )
    counts = pd.crosstab(
        pd.Series(y_true).map("abc".__getitem__), pd.Series(y_pred).map("xy".__getitem__)
    )
    frame = costs.from_confusion(counts, smoothing=0).to_frame()
    assert frame.loc["y", "b"] == 0.5
    square = pd.crosstab(pd.Series([0, 1, 1]), pd.Series(["x", "y", "y"]))
    assert costs.from_confusion(square).targets.tolist() == [0, 1]


def test_attributes_keep_their_names_and_scale_each_class():
    table = pd.DataFrame([[1, 1, 0], [0, 1, 0]], ["zebra", "horse"], ["stripes", "hooves", "fins"])
    found = costs.from_attributes(table)
    assert found.to_frame().T.equals(table.astype(float))
    assert_allclose(found.to_kernel().apply(np.eye(2)), [[0.5, 0], [0.5, 1], [0, 0]])


class Tokenizer:
    def __init__(self, *tokens):
        self.tokens, self.eos_token_id, self.all_special_ids = tokens, 0, [0]

    def get_vocab(self):
        return {token: at for at, token in enumerate(self.tokens)}


SPELLINGS = {
    "byte-level": Tokenizer("<|end|>", "Ġcar", "ts", "Ġ", "Ġcaf", "ĠcafÃ©", "Ġa"),
    "sentencepiece": Tokenizer("</s>", "▁car", "ts", "<0x20>", "▁caf", "▁café", "▁a"),
    "plain": Tokenizer("<eos>", " car", "ts", " ", " caf", " café", " a"),
}


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(SPELLINGS, 2)))
def test_spellings_of_one_vocabulary_match_token_for_token(source, target):
    found = costs.from_vocabularies(SPELLINGS[source], SPELLINGS[target])
    assert_allclose(found.to_numpy(), np.eye(7), atol=1e-3)


def test_vocabularies_link_by_prefix_both_ways():
    found = costs.from_vocabularies(
        ["car", "##s", "carts"], [" c", " car", " cars", "s"], shape=(4, 5)
    )
    matrix = found.to_numpy()
    assert [np.flatnonzero(row > 1e-3).tolist() for row in matrix] == [[1, 2], [3], [1], []]
    assert_allclose(matrix[:3].sum(axis=1), 1)
    assert matrix.min() > 0


def test_wordpiece_has_no_capitals_and_no_space_before_marks():
    found = costs.from_vocabularies(["ĠThe", ".", "Ġ.", "The"], ["the", ".", "##.", "##s"])
    assert found.to_numpy().argmax(axis=1).tolist() == [0, 1, 1, 0]


def test_to_kernel_works_with_barycenter():
    cost = costs.from_graph([(at, at + 1) for at in range(199)], max_distance=3)
    rows = np.random.default_rng(0).dirichlet(np.ones(200), size=(2, 3))
    options = {"tol": None, "max_iter": 4}
    expected = barycenter(rows, cost.to_numpy(), reg=0.5, **options)
    assert_allclose(barycenter(rows, kernel=cost.to_kernel(0.5), **options), expected)
    with pytest.raises(TypeError, match="to_kernel"):
        barycenter(rows, cost, reg=0.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: costs.from_mapping([["a"]]), "Give a dict"),
        (lambda: costs.from_mapping({"a": "Cat"}, ["cat"]), "Did you mean 'cat'"),
        (lambda: costs.from_hierarchy({"a": ["b"], "b": ["a"]}), "cycle"),
        (lambda: costs.from_hierarchy({0: [0, 1], 1: [2, 3]}), "use from_mapping"),
        (lambda: costs.from_mapping(pd.DataFrame({"a": [1], "b": [2]})), "Give a Series"),
        (lambda: costs.from_graph([("a", "b", 0.9)]), "weights"),
        (lambda: costs.from_graph([[0, 1, 0], [1, 0, 1], [0, 1, 0]]), "like a matrix"),
        (lambda: costs.from_embeddings(np.eye(2), ["a", None]), "missing value"),
        (lambda: costs.from_hierarchy("cat"), "tree is not valid"),
        (lambda: costs.from_hierarchy(TREE, ["cow"]), "not among the nodes"),
        (lambda: costs.from_hierarchy({0: {1: range(2, 20_000)}}), "max_height=1"),
        (lambda: costs.from_graph(np.eye(3)), "sparse adjacency"),
        (lambda: costs.from_graph([("a", "b")], ["A", "B"]), "None of labels"),
        (lambda: costs.from_embeddings([[1, 0], [0, 0]]), "Row 1 .* all zero"),
        (lambda: costs.from_embeddings([[1, np.nan]]), "Row 0 .* NaN"),
        (lambda: costs.from_embeddings(np.eye(2), ["a", "a"]), "twice"),
        (lambda: costs.from_embeddings(np.eye(2), ["a"]), "1 labels, but 2"),
        (lambda: costs.from_embeddings(np.eye(2), targets=["a", "b"]), "without target_emb"),
        (lambda: costs.from_embeddings(np.eye(2), metric="cos"), "metric='cos'"),
        (lambda: costs.from_embeddings(np.eye(2), target_embeddings=np.eye(3)), "same model"),
        (lambda: costs.from_attributes([[50, 0]]), "percentages"),
        (lambda: costs.from_attributes([[-1, 1]]), "-1"),
        (lambda: costs.from_attributes(pd.DataFrame({"n": ["a"], "x": [1]})), "make it the index"),
        (lambda: costs.from_attributes([[1], [0]]).to_kernel(), "no attribute"),
        (lambda: costs.from_cooccurrence([[2, 0]]), "Y holds 2"),
        (lambda: costs.from_confusion([0, 1], np.eye(2)), "learn_cost=True"),
        (lambda: costs.from_vocabularies("gpt2", ["a"]), "AutoTokenizer"),
        (lambda: costs.from_vocabularies(["a"], ["b"]), "No token"),
        (lambda: costs.from_vocabularies(["a"], ["a", "b"], shape=(1, 1)), "at least"),
        (lambda: costs.Cost(sparse.identity(2), fill=1), "below fill"),
        (lambda: costs.Cost(sparse.csr_array((2, 2))), "stores nothing"),
        (lambda: costs.Cost(np.eye(2), fill=1), "dense"),
        (lambda: costs.from_hierarchy(TREE).for_labels(["cow"]), "cow"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
