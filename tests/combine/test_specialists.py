"""Members that know only some of the labels."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import skens
from skens import ArithmeticCombiner, GeometricCombiner, VotingClassifier, WassersteinCombiner
from skens.costs import from_mapping

KINDS = [ArithmeticCombiner, GeometricCombiner, WassersteinCombiner]
RNG = np.random.default_rng(0)
TRUTH = pd.DataFrame(RNG.dirichlet(np.full(5, 3), 200), columns=list("abcde"))
Y = np.array([RNG.choice(list("abcde"), p=row) for row in TRUTH.to_numpy()])


def conditioned(labels):
    return TRUTH[list(labels)].div(TRUTH[list(labels)].sum(axis=1), axis=0)


def table_of(*label_sets):
    return pd.concat({labels: conditioned(labels) for labels in label_sets}, axis=1)


@pytest.mark.parametrize("kind", KINDS)
def test_consistent_specialists_give_back_the_distribution(kind):
    table = table_of("abc", "edc", "abe", "bde")
    assert_allclose(kind(missing_labels="unknown").fit_transform(table), TRUTH, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_specialists", [1, 10])
def test_specialists_veto_nothing(kind, n_specialists):
    members = {"all": pd.DataFrame([[0.01, 0.01, 0.98]], columns=["cat", "dog", "truck"])}
    members |= {f"p{i}": pd.DataFrame({"cat": [0.7], "dog": 0.3}) for i in range(n_specialists)}
    table = pd.concat(members, axis=1)
    cat, dog, truck = kind(missing_labels="unknown").fit_transform(table)[0]
    assert truck == pytest.approx(0.98, abs=0.002)
    assert cat > 1.4 * dog
    with pytest.warns(UserWarning, match=r"\['truck'\] are missing from member 1 \('p0'\)"):
        unset = kind().fit_transform(table)
    assert_allclose(unset, kind(missing_labels="impossible").fit_transform(table))


@pytest.mark.parametrize("kind", KINDS)
def test_a_coarse_specialist_takes_its_split_from_the_others(kind):
    coarse = pd.DataFrame({"ab": TRUTH.a + TRUTH.b, "c": TRUTH.c})
    table = pd.concat({"coarse": coarse.div(coarse.sum(axis=1), axis=0)}, axis=1)
    table = table.join(table_of("ab", "cde"))
    cost = {"coarse": from_mapping({"ab": ["a", "b"], "c": "c"})}
    combiner = kind(cost=cost, missing_labels="unknown").fit(table)
    assert list(combiner.classes_) == list("abcde")
    assert abs(combiner.transform(table) - TRUTH.to_numpy()).mean() < 0.003


def test_a_member_without_weight_or_an_answer_has_no_say():
    table = table_of("abcde", "abc", "cde")
    table["abc"] = table["abc"].to_numpy()[::-1]
    assert (
        abs(ArithmeticCombiner(missing_labels="unknown").fit_transform(table) - TRUTH).max().max()
        > 0.05
    )
    assert_allclose(
        ArithmeticCombiner(missing_labels="unknown", weights=[1, 0, 2]).fit_transform(table), TRUTH
    )
    table["abc"] = np.nan
    assert_allclose(ArithmeticCombiner(missing_labels="unknown").fit_transform(table), TRUTH)


@pytest.mark.parametrize(
    ("label_sets", "weights"), [(["ab", "ba", "cde", "dc"], None), (["ab", "cde", "bc"], [1, 1, 0])]
)
def test_label_sets_that_dont_connect(label_sets, weights):
    with pytest.raises(
        ValueError, match=r"no member knows both one of \['a', 'b'\] and one of \['c'"
    ):
        GeometricCombiner(missing_labels="unknown", weights=weights).fit(table_of(*label_sets))


@pytest.mark.parametrize("kind", KINDS)
def test_tuning_tensors_saving_and_export(kind, tmp_path):
    table = table_of("abc", "cde", "abe") ** 4
    table = table / table.T.groupby(level=0).transform("sum").T
    plain, tuned = (kind(missing_labels="unknown", tune=t).fit(table, Y) for t in (False, True))
    expected = tuned.predict_proba(table)
    assert log_loss(Y, expected) < 0.85 * log_loss(Y, plain.predict_proba(table))
    skens.save(tuned, tmp_path / "combiner.skens")
    assert_allclose(skens.load(tmp_path / "combiner.skens").predict_proba(table), expected)
    tensor = torch.tensor(table.to_numpy())
    assert_allclose(
        torch.export.export(tuned.to_torch(), (tensor,)).module()(tensor), expected, atol=1e-9
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        assert_allclose(tuned.predict_proba(tensor), expected, atol=1e-9)


def test_multilabel_scores_can_rule_labels_out():
    table = pd.DataFrame({"m__a": [0.8], "m__b": 0.6, "n__a": 0.4})
    found = [
        ArithmeticCombiner(multilabel=True, missing_labels=each).fit_transform(table)
        for each in (None, "unknown", "impossible")
    ]
    assert_allclose(np.vstack(found), [[0.6, 0.6], [0.6, 0.6], [0.6, 0.3]])


def test_frozen_specialists_in_an_ensemble_without_y(blobs):
    X, y = blobs
    members = [
        (f"not{c}", FrozenEstimator(LogisticRegression().fit(X[y != c], y[y != c])))
        for c in range(3)
    ]
    ensemble = VotingClassifier(members, combiner=GeometricCombiner(missing_labels="unknown")).fit(
        X
    )
    assert ensemble.score(X, y) > 0.9
    report = skens.compare(ensemble, X, y, combiners=[WassersteinCombiner()])
    assert report.accuracy["wasserstein"] > 0.9
    with pytest.warns(UserWarning, match="read as ruling them out"):
        VotingClassifier(members).fit(X, y)
    with pytest.raises(ValueError, match="requires y"):
        ensemble.set_params(combiner__tune=True).fit(X)
