"""Reading the table: the right result or an error, never a wrong result."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from skens import ArithmeticCombiner, WassersteinCombiner
from skens.combine import _table

LABELS = list("abcd")
Y = np.tile(LABELS, 10)


def named(proba, pattern="m{}__{}"):
    columns = [pattern.format(member, label) for member in range(3) for label in LABELS]
    return pd.DataFrame(proba.reshape(len(proba), -1), columns=columns)


def concatenated(proba):
    frames = {f"m{i}": pd.DataFrame(proba[:, i], columns=LABELS) for i in range(3)}
    return pd.concat(frames, axis=1)


@pytest.mark.parametrize(
    "form",
    [
        lambda p: p,
        lambda p: p.tolist(),
        lambda p: pd.DataFrame(p.reshape(40, 12)),
        named,
        concatenated,
        lambda p: named(p, "union__m{}__{}"),
        lambda p: named(p, "model_{}_{}").iloc[:, [3, 1, 0, 2, *range(4, 12)]],
        lambda p: named(p).iloc[:, np.arange(12).reshape(3, 4).T.ravel()],
        lambda p: named(p).iloc[:, [3, 1, 0, 2, 4, 5, 6, 7, 11, 10, 9, 8]],
        lambda p: concatenated(p).iloc[:, [3, 1, 0, 2, 4, 5, 6, 7, 11, 10, 9, 8]],
        lambda p: concatenated(p).droplevel(0, axis=1).iloc[:, [3, 1, 0, 2, *range(4, 12)]],
    ],
)
def test_every_form_of_a_table_gives_the_same_result(Combiner, proba, table, form):
    combiner = Combiner(weights=[1, 2, 4]).fit(form(proba), Y)
    assert combiner.member_sizes_ == [4, 4, 4]
    assert_array_equal(combiner.classes_, LABELS)
    expected = Combiner(weights=[1, 2, 4]).fit_transform(table)
    assert_allclose(combiner.predict_proba(form(proba)), expected, atol=1e-12)


def test_names_give_the_labels_without_y():
    columns = ["a__10", "a__9", "b__9", "b__2"]
    X = pd.DataFrame([[0.8, 0.2, 0.4, 0.6]], columns=columns)
    combiner = ArithmeticCombiner(missing_labels="impossible").fit(X)
    assert combiner.classes_.tolist() == [2, 9, 10]
    assert_allclose(combiner.transform(X), [[0.3, 0.3, 0.4]])


def test_y_may_lack_labels(proba, table):
    y = np.tile(["a", "c"], 20)
    assert_array_equal(ArithmeticCombiner().fit(named(proba), y).classes_, LABELS)
    assert_array_equal(ArithmeticCombiner(classes=LABELS).fit(table, y).classes_, LABELS)
    with pytest.raises(ValueError, match=r"predicts 4 labels, but there are 2 targets.*classes="):
        ArithmeticCombiner().fit(table, y)


def test_y_with_an_unknown_label_is_refused(table):
    with pytest.raises(ValueError, match=r"\['D '\].*differ only in case or spaces"):
        ArithmeticCombiner(classes=LABELS).fit(table, np.tile(["a", "D "], 20))


def test_unsorted_classes_name_the_columns_and_outputs_are_sorted(proba, table):
    combiner = ArithmeticCombiner(classes=list("dbca")).fit(table)
    assert_array_equal(combiner.classes_, LABELS)
    assert_allclose(combiner.transform(table), proba.mean(1)[:, [3, 1, 2, 0]])


@pytest.mark.parametrize("blur", [lambda p: p.round(2), lambda p: p.astype(np.float16)])
def test_rounded_probabilities_are_read(proba, table, blur):
    assert_allclose(ArithmeticCombiner().fit_transform(blur(table)), proba.mean(1), atol=0.01)


@pytest.mark.parametrize("y", [None, Y])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (np.log, r"Negative values.*row 0.*softmax"),
        (lambda X: 100 * X, "divide them by 100"),
        (lambda X: X.reshape(40, 3, 4).swapaxes(1, 2).reshape(40, 12), "layout"),
        (lambda X: np.column_stack([X, X[:, :2] * 0]), "can't be read as equal members"),
    ],
)
def test_tables_that_are_not_probabilities_are_refused(Combiner, table, spoil, message, y):
    with pytest.raises(ValueError, match=message):
        Combiner().fit(spoil(table), y)


@pytest.mark.parametrize("y", [None, Y])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.nan, "NaN in row 17 of member 1"),
        (np.inf, "infinity in row 17 of member 1"),
        (-0.01, "Negative.*row 17 of member 1"),
        (3.0, "Row 17 of member 1 sums to"),
    ],
)
def test_one_bad_value_is_named_by_member_and_row(table, monkeypatch, value, message, y):
    monkeypatch.setattr(_table, "_CHUNK_VALUES", 60)
    fitted = WassersteinCombiner().fit(table, y)
    table[17, 5] = value
    with pytest.raises(ValueError, match=message):
        WassersteinCombiner().fit(table, y)
    with pytest.raises(ValueError, match=message):
        fitted.transform(table)


@pytest.mark.parametrize("settings", [{}, {"member_sizes": [1, 1, 1, 1]}])
@pytest.mark.parametrize("with_y", [False, True])
def test_binary_models_with_one_column_each_are_refused(Combiner, settings, with_y):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=100)
    X = 1 / (1 + np.exp(-(4 * y[:, None] - 2 + rng.normal(size=(100, 4)))))
    with pytest.raises(ValueError, match=r"layout|equal members"):
        Combiner(**settings).fit(X, y if with_y else None)


def test_a_list_of_members_is_not_taken_for_samples(proba):
    with pytest.raises(ValueError, match=r"np\.hstack"):
        ArithmeticCombiner().fit(list(proba.swapaxes(0, 1)))
    with pytest.raises(ValueError, match=r"\(samples, members, labels\)"):
        ArithmeticCombiner().fit(proba.swapaxes(0, 1), Y)


@pytest.mark.parametrize("sizes", [[4, 4], [0, 12], "abc", 5, [4.0, 4.0, 4.0]])
def test_bad_member_sizes(table, sizes):
    with pytest.raises(ValueError, match=r"member_sizes=.* does not fit the 12 columns"):
        ArithmeticCombiner(member_sizes=sizes).fit(table)


def test_member_sizes_must_agree_with_the_names(proba):
    with pytest.raises(ValueError, match=r"give the sizes \[4, 4, 4\]"):
        ArithmeticCombiner(member_sizes=[6, 6]).fit(named(proba))


def test_columns_are_checked_against_fit(proba):
    for form in (named, concatenated):
        combiner = ArithmeticCombiner().fit(form(proba))
        with pytest.raises(ValueError, match="same order"):
            combiner.transform(form(proba).iloc[:, ::-1])


def test_a_member_that_abstains_is_left_out_of_its_row(Combiner, proba):
    gaps = proba.copy()
    gaps[::2, 0] = np.nan
    gaps[1::2, 2] = np.nan
    result = Combiner(weights=[1, 2, 4]).fit_transform(gaps.reshape(40, 12))
    assert_allclose(result[::2], Combiner(weights=[2, 4]).fit_transform(proba[::2, 1:]))
    assert_allclose(result[1::2], Combiner(weights=[1, 2]).fit_transform(proba[1::2, :2]))


def test_a_row_needs_one_member(proba):
    proba[3, :2] = np.nan
    with pytest.raises(ValueError, match=r"On row 3 .* abstains"):
        ArithmeticCombiner(weights=[1, 1, 0]).fit(proba)


def test_other_features_are_read_as_one_member_with_a_warning(Combiner):
    rng = np.random.default_rng(0)
    y = np.tile([0, 1, 2], 30)
    X = rng.uniform(size=(90, 6)) + 5 * np.repeat(np.eye(3), 2, axis=1)[y]
    with pytest.warns(UserWarning, match="not a table of members' probabilities"):
        combiner = Combiner(verbose=1).fit(X, y)
    assert combiner.member_sizes_ == [6]
    assert combiner.score(X, y) == 1
    with pytest.raises(ValueError, match="sums to"):
        Combiner(member_sizes=[6]).fit(X, y)


def test_chunks_change_nothing(Combiner, table, monkeypatch):
    whole = Combiner().fit_transform(table)
    monkeypatch.setattr(_table, "_CHUNK_VALUES", 80)
    assert_allclose(Combiner().fit_transform(table), whole, atol=1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensors_give_tensors(Combiner, table, dtype):
    table[0, :4] = np.nan
    combiner = Combiner(classes=[8, 5, 6, 7]).fit(torch.tensor(table))
    result = combiner.predict_proba(torch.tensor(table, dtype=dtype))
    assert result.dtype == dtype
    assert_allclose(result, combiner.predict_proba(table), atol=1e-5)
    assert torch.equal(combiner.predict(torch.tensor(table)), torch.tensor(combiner.predict(table)))


def test_a_refused_fit_keeps_the_earlier_one(Combiner, table):
    combiner = Combiner().fit(table, Y)
    before = combiner.predict(table)
    with pytest.raises(ValueError, match="targets"):
        combiner.fit(table[:, :8], np.arange(40) % 3)
    assert_array_equal(combiner.predict(table), before)


def test_weights_with_names_are_matched_by_name(proba, table):
    expected = ArithmeticCombiner(weights=[1, 2, 4]).fit_transform(table)
    by_name = {"m2": 4, "m0": 1, "m1": 2}
    for weights in (by_name, pd.Series(by_name), pd.Series([1, 2, 4])):
        assert_allclose(ArithmeticCombiner(weights=weights).fit_transform(named(proba)), expected)
    with pytest.raises(ValueError, match="name no members"):
        ArithmeticCombiner(weights=pd.Series(by_name)).fit(table)
    with pytest.raises(ValueError, match="lacks the members"):
        ArithmeticCombiner(weights={"m0": 1}).fit(named(proba))


def test_bare_labels_that_repeat_are_matched_without_y(proba):
    X = concatenated(proba).droplevel(0, axis=1).iloc[:, [3, 1, 0, 2, *range(4, 12)]]
    assert_allclose(ArithmeticCombiner().fit_transform(X), proba.mean(1))
