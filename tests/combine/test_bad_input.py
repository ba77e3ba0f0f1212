"""Every public parameter of the combiners, costs and kernels refuses what it can't use."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skens import ArithmeticCombiner, WassersteinCombiner, combine, costs, transport
from skens.costs import Cost, Similarity
from skens.transport import DenseKernel, SparseKernel, barycenter

L = list("abcd")
P = np.random.default_rng(0).dirichlet(np.full(4, 0.5), size=(40, 3))
X, Y, CODES = P.reshape(40, 12), np.tile(L, 10), np.arange(40) % 4
NAMED = pd.DataFrame(X, columns=[f"m{member}__{label}" for member in range(3) for label in L])
C = np.abs(np.subtract.outer(np.arange(4.0), np.arange(4.0)))
K, FRAME = np.exp(-C), pd.DataFrame(C, L, L)
S, SPARSE_COST = sparse.csr_array(K), sparse.csr_array(C + 1)
RAGGED = [[1], [1, 2]]

FLAG = ["yes", 2, None]
POSITIVE = [0, -1, nan, inf, "small", True, [1, 2], torch.ones(2)]
COUNT = [0, -1, 2.5, "many", True]
DEVICE = ["gpu", "cuda:99", 2.5]
NUMBERS = ["abc", object(), [], {}, RAGGED, K * 1j, np.ones((0, 4)), torch.eye(4).to_sparse()]
MATRIX = [*NUMBERS, 1.0, np.ones(4), K * nan, K * -inf, pd.DataFrame(K, L, L).reset_index()]
LABELS = ["abcd", 4, [], list("aabc"), [*"abc", None], [0, 1, 2, nan], [[1], [2], [3], [4]]]
AXIS = [*LABELS, L[:3], set(L)]
TABLE = [*NUMBERS, X[0], X * nan, X * inf, -X, 100 * X, sparse.csr_array(X)]
ROW_WEIGHTS = ["abc", RAGGED, np.ones(39)]
OPERAND = ["abc", None, np.ones(4), np.ones((3, 2)), K * 1j]

# The bad values of a parameter: under "function.parameter", or else under its name alone.
BAD = {
    "X": TABLE,
    "y": ["abc", 3, RAGGED, Y[1:], [*Y[1:], None], [*Y[1:], 1], [*CODES[1:], nan], X],
    "score.y": ["abc", Y[1:], [*Y[1:], None]],
    "sample_weight": [*ROW_WEIGHTS, -np.ones(40), np.zeros(40), np.full(40, nan)],
    "score.sample_weight": [*ROW_WEIGHTS, np.zeros(40), np.full(40, nan)],
    "weights": [*NUMBERS, 1, [1, 2], [0, 0, 0], [1, -1, 1], [1, nan, 1], [1, inf, 1], list("123")],
    "cost": [*MATRIX, C[:3], [C, C], S, FRAME.iloc[[0, 1, 1, 3]] * nan],
    "kernel": [*MATRIX, K[:3], [K, K], -K, 0 * K, -S, 0 * S],
    "classes": [*AXIS, [*"abc", 1], list("ABCD")],
    "multilabel": FLAG,
    "threshold": [-0.1, 1, nan, "high", [0.5, 0.5], {"z": 0.5}, 0.3, None],
    "member_sizes": [0, 5, 4.0, [4, 4], [-4, 16], "abc"],
    "tune": FLAG,
    "learn_cost": FLAG,
    "input_type": ["Logits", None, "binary"],
    "missing_labels": ["Unknown", True],
    "max_members": [*COUNT, 2],
    "scoring": ["auc", ["accuracy"], "accuracy"],
    "verbose": [-1, "yes", 0.5, None],
    "reg": [*POSITIVE, "Auto"],
    "reg_m": POSITIVE,
    "max_iter": [*COUNT, None],
    "tol": POSITIVE,
    "device": DEVICE,
    "members": ["abc", X, list(P[0, :2]), [P[:2, 0], P[:3, 1], P[:3, 2]], L[:3], list(-P[0])],
    "row": [40, -41, 0.5, "a", None],
    "top": COUNT,
    "input_features": [3, L],
    "histograms": [*NUMBERS, X, -P, P * nan, P * inf, P * 0],
    "matrix": [*MATRIX, -K, 0 * K],
    "from_cost.cost": [*MATRIX, sparse.csr_array((0, 0))],
    "fill": [nan, -inf, "far", 0, [9, 9], np.ones(2)],
    "floor": [-1, nan, inf, "low", RAGGED, np.ones(2), True],
    **dict.fromkeys(["u", "v", "log_u", "log_v"], OPERAND),
    "values": [*MATRIX, S * nan, S * 1j, sparse.csr_array((0, 0))],
    "labels": AXIS,
    "targets": AXIS,
    "for_labels.labels": [*LABELS, set(L), ["A"]],
    "likelihood": FLAG,
    "mapping": [L, {}, {"x": []}, {"x": [L]}, {nan: L}, {"x": {"a": 0.3}}, FRAME],
    "tree": ["abc", {}, [], 3, {"a": ["b"], "b": ["a"]}, [["a", ["b"]]]],
    "from_hierarchy.targets": [*LABELS, ["A"]],
    "max_height": COUNT,
    "graph": ["abc", {}, [[]], K, S[:3], S * nan, [("a", "b", 0.5)], [("a", ["b"])]],
    "from_graph.labels": [*LABELS, list("ABCD")],
    "from_mapping.targets": [*LABELS, L[:3]],
    "max_distance": [*COUNT, None],
    "embeddings": [*MATRIX, 0 * K, pd.DataFrame(K).assign(id=[7, 3, 9, 1])],
    "target_embeddings": [*MATRIX, 0 * K, K[:, :3]],
    "metric": ["Cosine", "l2", None],
    "n_neighbors": COUNT,
    "table": [*MATRIX, -K, 100 * K],
    "from_attributes.classes": AXIS,
    "attributes": AXIS,
    "Y": [*MATRIX, K, sparse.csr_array((0, 3))],
    **dict.fromkeys(["y_true", "y_pred"], ("abc", [], Y[1:], [*Y[1:], None], X, X[:, 0], RAGGED)),
    **dict.fromkeys(["from_confusion.labels", "from_confusion.targets"], (*LABELS, L[:3])),
    "smoothing": [-1, nan, inf, "some", None],
    **dict.fromkeys(["source", "target"], ("gpt2", [], [1, 2], set(L), {"a": -1}, ["z"])),
    **dict.fromkeys(["from_values.values", "target_values"], (*LABELS, set(L), [1, inf])),
    "power": POSITIVE,
    "rescale": FLAG,
    "shape": [4, (1, 1), (4, 4, 4), (4.5, 5), "big"],
}
# What a message may call a parameter.
ALSO_CALLED = {
    "values": "cost|kernel|table|values",
    "matrix": "kernel",
    "cost": "costs?",
    "kernel": "kernels?",
    "members": "members?",
    "X": "X|member",
    "classes": "classes|targets",
}

# Arguments that are fine, for each function, class and method.
GOOD = {
    "fit": {"X": X, "y": Y},
    "score": {"X": X, "y": Y},
    **{name: {"X": X} for name in ("transform", "predict", "predict_proba", "transport_plans")},
    "combine": {"members": list(P[0])},
    "barycenter": {"histograms": P[:2], "cost": C, "reg": 1.0, "weights": np.ones(3)},
    "DenseKernel": {"matrix": K},
    "SparseKernel": {"matrix": S},
    "DenseKernel.from_cost": {"cost": C, "reg": 1.0},
    "SparseKernel.from_cost": {"cost": SPARSE_COST, "reg": 1.0},
    "apply": {"v": K},
    "apply_transposed": {"u": K},
    "log_apply": {"log_v": K},
    "log_apply_transposed": {"log_u": K},
    "to": {"device": "cpu"},
    "Cost": {"values": SPARSE_COST},
    "Similarity": {"values": S},
    "AttributeTable": {"values": K},
    "for_labels": {"labels": L},
    "Cost.to_kernel": {"reg": 1.0},
    "from_mapping": {"mapping": {"x": L}},
    "from_hierarchy": {"tree": {"x": L}},
    "from_graph": {"graph": [L]},
    "from_embeddings": {"embeddings": K, "target_embeddings": K},
    "from_attributes": {"table": K},
    "from_cooccurrence": {"Y": np.eye(4)[CODES]},
    "from_confusion": {"y_true": Y, "y_pred": Y},
    "from_values": {"values": L},
    "from_vocabularies": {"source": L, "target": L},
}


def good_arguments(name):
    return GOOD.get(name, GOOD.get(name.rpartition(".")[2], {}))


def public_names(cls):
    """A class's public methods and properties, except those that scikit-learn gives it."""
    ours = [vars(base) for base in cls.__mro__ if base.__module__.startswith("skens")]
    names = {name for each in ours for name in each if not name.startswith(("_", "set_"))}
    return sorted(names - {"fit_transform", *getattr(cls, "__dataclass_fields__", ())})


def public_calls():
    for package in (combine, costs, transport):
        for name in set(package.__all__) - {"Kernel", "ConvergenceWarning", "RegressionCombiner"}:
            exported = getattr(package, name)
            yield name, exported
            if inspect.isclass(exported):
                made = exported(**good_arguments(name))
                made = made.fit(X, Y) if package is combine else made
                made = exported(C if exported is Cost else K, L) if package is costs else made
                for method in public_names(exported):
                    # pool is a hook, which is only given what the combiner has checked.
                    if callable(getattr(made, method)) and method != "pool":
                        yield f"{name}.{method}", getattr(made, method)


CALLS = dict(sorted(public_calls(), key=lambda item: item[0]))


@pytest.mark.parametrize(
    ("name", "parameter"),
    [(name, each) for name, call in CALLS.items() for each in inspect.signature(call).parameters],
)
def test_a_bad_value_is_refused_by_name(name, parameter):
    def call(**change):
        arguments = good_arguments(name) | change
        if name == "barycenter" and "kernel" in change:
            arguments |= {"cost": None, "reg": None}
        made = CALLS[name](**arguments)
        return made.fit(X, Y) if name in combine.__all__ else made

    call()
    values = BAD.get(f"{name.rpartition('.')[2]}.{parameter}", BAD.get(parameter))
    assert values, f"List some bad values of {parameter} in BAD."
    for value in values:
        with pytest.raises((TypeError, ValueError)) as caught:  # noqa: PT012
            call(**{parameter: value})
            pytest.fail(f"{value!r} is accepted")
        assert caught.match(rf"\b({ALSO_CALLED.get(parameter, parameter)})\b"), value


def test_the_public_surface():
    products = ["apply", "apply_transposed", "log_apply", "log_apply_transposed"]
    assert public_names(transport.Kernel) == [*products, "shape", "to"]
    for cls in (DenseKernel, SparseKernel):
        assert set(public_names(cls)) == {*public_names(transport.Kernel), "from_cost"}
    for cls in (Cost, Similarity, costs.AttributeTable):
        assert public_names(cls) == [
            "for_labels",
            "is_sparse",
            "shape",
            "to_frame",
            "to_kernel",
            "to_numpy",
        ]
    methods = "combine fit get_feature_names_out pool predict predict_proba score to_torch"
    for name in set(combine.__all__) - {"RegressionCombiner"}:
        assert public_names(CALLS[name]) == [*methods.split(), "transform", "transport_plans"]
        fitted = CALLS[name]().fit(X)
        for attribute in vars(fitted):
            assert attribute.startswith("_") or f"{attribute} : " in fitted.__doc__


@pytest.mark.parametrize("y", [None, Y])
@pytest.mark.parametrize(
    ("table", "column"),
    [
        (NAMED.assign(id=np.arange(40) + 1000), "'id'"),
        (NAMED.assign(id=[f"row {at}" for at in range(40)]), "'id'"),
        (NAMED.assign(day=pd.Timestamp(0)), "'day'"),
        (NAMED.assign(seconds=np.linspace(0, 9, 40)), "'seconds'"),
        (NAMED.reset_index(names="Unnamed: 0"), "'Unnamed: 0'"),
        (NAMED.assign(label=Y), "'label'"),
        (NAMED.assign(label=CODES % 2), "'label'"),
        (pd.DataFrame(X).add_prefix("p").assign(id=range(40), label=CODES % 2), "'id', 'label'"),
        (pd.concat({"m": pd.DataFrame(P[:, 0], columns=L)}, axis=1).reset_index(), "'index'"),
        (np.column_stack([np.arange(40), X]), "0"),
        (np.column_stack([np.arange(40), np.eye(4)[CODES]]), "0"),
        (np.column_stack([X, CODES]), "12"),
    ],
)
def test_an_id_or_label_column_is_named(table, column, y):
    with pytest.raises(ValueError, match=rf"columns \[\(?{column}.* of X .*Drop"):
        WassersteinCombiner().fit(table, y)


def test_ids_and_labels_are_found_among_independent_scores():
    indicator = np.eye(4)[CODES]
    with pytest.raises(ValueError, match=r"columns \['a', 'b', 'c', 'd'\] of X"):
        ArithmeticCombiner().fit(NAMED.join(pd.DataFrame(indicator, columns=L)), indicator)
    with pytest.raises(ValueError, match=r"columns \[0\] of X"):
        ArithmeticCombiner().fit(np.column_stack([np.arange(40), X]), indicator)


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (FRAME.reset_index(names="Unnamed: 0"), "'Unnamed: 0'.*index_col=0"),
        (FRAME.assign(id=range(4)), "'id'.*index_col=0"),
        (FRAME.rename(columns={"a": nan}), "missing label in the columns of cost"),
        (FRAME.rename(index={"a": "b"}), "twice in the index of cost"),
        (FRAME.drop(index="c"), r"no row for \['c'\]"),
        (FRAME.rename(index={"a": " a"}), "only in case or spaces"),
    ],
)
def test_faults_in_the_labels_of_a_cost(cost, message):
    with pytest.raises(ValueError, match=message):
        WassersteinCombiner(cost=cost).fit(NAMED)


@pytest.mark.parametrize("prefix", ["", "model_"])
@pytest.mark.parametrize(
    "settings",
    [{"classes": list("ABCD")}, {"cost": FRAME.rename(index=str.upper, columns=str.upper)}],
)
def test_columns_that_differ_from_the_labels_in_case_are_not_read_by_position(settings, prefix):
    with pytest.raises(ValueError, match="only in case or spaces"):
        WassersteinCombiner(**settings).fit(pd.DataFrame(P[:, 0], None, L[::-1]).add_prefix(prefix))


@pytest.mark.parametrize(
    "call",
    [
        lambda: WassersteinCombiner(cost=K).fit(X),
        lambda: ArithmeticCombiner(cost=np.eye(4)).fit(X),
        lambda: WassersteinCombiner(cost=pd.DataFrame(K, L, L)[::-1]).fit(NAMED.iloc[:, ::-1]),
        lambda: WassersteinCombiner(cost=K / K.sum(1, keepdims=True)).fit(X),
        lambda: WassersteinCombiner(kernel=C).fit(X),
        lambda: barycenter(P, torch.tensor(K), reg=1),
        lambda: barycenter(P, kernel=C),
        lambda: Cost(S, L),
        lambda: Similarity(FRAME),
        lambda: DenseKernel(C),
        lambda: DenseKernel.from_cost(K, 1),
    ],
)
def test_a_cost_and_a_similarity_are_told_apart(call):
    with pytest.warns(UserWarning, match="looks like a matrix of") as caught:
        call()
    assert [warning.filename for warning in caught] == [__file__]


def test_unusual_but_valid_costs_are_accepted():
    rng = np.random.default_rng(0)
    odd = [-K, 0 * K, 1 - np.eye(4)[::-1], *rng.random((50, 2, 2)), *rng.random((50, 3, 3))]
    for values in odd:
        assert_array_equal(Cost(values).to_numpy(), values)
    assert Cost(K, L, list("wxyz")).shape == (4, 4)


def test_one_class():
    with pytest.raises(ValueError, match=r"only one class, \['a'\]"):
        WassersteinCombiner(learn_cost=True).fit(X, ["a"] * 40)
    with pytest.raises(ValueError, match="only one class"):
        ArithmeticCombiner().fit(np.ones((5, 3)))
    with pytest.warns(UserWarning, match="only one class"):
        ArithmeticCombiner(tune=True).fit(X, Y, sample_weight=Y == "a")


def test_masked_values_count_as_missing():
    with pytest.raises(ValueError, match="NaN in row"):
        ArithmeticCombiner().fit(np.ma.masked_less(P, 0.01))


def test_a_column_of_totals_is_not_a_label():
    with pytest.raises(ValueError, match="margins=False"):
        costs.from_confusion(pd.crosstab(Y, Y, margins=True))


@pytest.mark.parametrize("kernel", [DenseKernel(K), SparseKernel(S)])
def test_a_kernel_is_not_rounded_to_the_integers_that_it_is_applied_to(kernel):
    assert_allclose(kernel.apply(np.eye(4, dtype=int)), K)


@pytest.mark.parametrize(
    "change",
    [
        {"max_iter": 0},
        {"tol": "small"},
        {"weights": [1, 2]},
        {"classes": list("wxyz")},
        {"cost": C * nan},
        {"cost": None, "kernel": K, "reg": 1.0},  # a warning, which is an error here
    ],
)
def test_a_refused_fit_leaves_every_attribute_as_it_was(change):
    def state():
        return {k: pickle.dumps(v) for k, v in vars(combiner).items() if k not in change}

    combiner = WassersteinCombiner(cost=C, weights=[1, 2, 3]).fit(X, Y)
    expected, before = combiner.transform(X), state()
    with pytest.raises((ValueError, UserWarning)):
        combiner.set_params(**change).fit(P[:, ::-1], CODES)
    assert state() == before
    assert_array_equal(combiner.transform(X), expected)


def read_only(value):
    value = copy.deepcopy(value)
    arrays = [value.data, value.indices, value.indptr] if sparse.issparse(value) else [value]
    for array in value if isinstance(value, list) else arrays:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    return value


@pytest.mark.parametrize("name", [name for name in CALLS if good_arguments(name)])
def test_no_call_changes_its_arguments(name):
    arguments = {key: read_only(value) for key, value in good_arguments(name).items()}
    before = pickle.dumps(arguments)
    CALLS[name](**arguments)
    assert pickle.dumps(arguments) == before


@pytest.mark.parametrize("build", [costs.from_graph, costs.from_cooccurrence, Similarity])
def test_a_sparse_matrix_is_not_sorted_in_place(build):
    matrix = sparse.csr_array((np.ones(3), [1, 0, 1], [0, 2, 3]), shape=(2, 2))
    build(matrix)
    assert matrix.indices.tolist() == [1, 0, 1]


def test_learning_changes_no_argument():
    kernel = torch.tensor(K, requires_grad=True)
    combiner = WassersteinCombiner(kernel=DenseKernel(kernel), weights=read_only(np.ones(3)))
    for setting in ("tune", "learn_cost"):
        combiner.set_params(**{setting: True}).fit(*map(read_only, (X, Y, np.ones(40))))
    assert kernel.grad is None


@pytest.mark.parametrize(
    "relation",
    [
        lambda a: {"cost": np.negative(a, out=a)},
        lambda a: {"cost": pd.DataFrame(np.negative(a, out=a), L, L, copy=False)},
        lambda a: {"kernel": a},
        lambda a: {"kernel": torch.from_numpy(a)},
        lambda a: {"kernel": DenseKernel(a)},
        lambda a: {"kernel": DenseKernel(torch.from_numpy(a))},
        lambda a: {"kernel": DenseKernel.from_cost(np.negative(a, out=a), 1)},
        lambda a: {"kernel": sparse.csr_array((a.ravel(), S.indices, S.indptr))},
    ],
)
def test_a_fitted_combiner_shares_no_array_with_the_caller(Combiner, relation):
    matrix, weights, classes, table = K.copy(), np.arange(1.0, 4), np.array(L), X.copy()
    combiner = Combiner(weights=weights, classes=classes, **relation(matrix)).fit(table)

    def state():
        return pickle.dumps({k: v for k, v in vars(combiner).items() if "_" in (k[0], k[-1])})

    before = state()
    matrix[:], weights[:], classes[:], table[:] = 7, 7, "z", 7
    assert state() == before
