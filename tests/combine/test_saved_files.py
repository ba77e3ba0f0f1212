"""Predictions, costs and hierarchies in the forms in which people save them, and selection."""

import io
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.naive_bayes import GaussianNB

import skens
from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, VotingClassifier
from skens.costs import from_hierarchy, from_mapping, from_vocabularies

RNG = np.random.default_rng(0)
IDS = pd.Index([f"row{i}" for i in range(600)], name="id")
POSITIVE = RNG.random(600) < 0.4
Y = pd.Series(np.where(POSITIVE, "yes", "no"), IDS)
SKILL = [2, 2, 1.5, 0, 0, 0.3, 0]
LOGITS = np.outer(POSITIVE - 0.5, SKILL) + RNG.normal(size=(600, 7))
BINARY = pd.DataFrame(expit(LOGITS), IDS, [f"model{i}" for i in range(7)])
LABELS = np.array(["ash", "beech", "cedar"])
PROBA = RNG.dirichlet(np.ones(3), (600, 2))
NAMED = pd.concat({m: pd.DataFrame(PROBA[:, i], IDS, LABELS) for i, m in enumerate("ab")}, axis=1)
TREES = pd.Series(LABELS[PROBA.sum(1).argmax(1)], IDS)


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (BINARY, {}),
        (BINARY.set_axis(["pred"] * 7, axis=1), {}),
        (pd.concat({n: BINARY[n].to_frame("pred") for n in BINARY}, axis=1), {}),
        (BINARY.to_numpy(), {"input_type": "binary"}),
        (BINARY.to_numpy(), {"member_sizes": 1}),
        (1 - BINARY, {"classes": ["yes", "no"]}),
        (logit(BINARY), {"input_type": "binary_logits"}),
    ],
)
def test_one_column_for_each_binary_model(table, options):
    combiner, mean = ArithmeticCombiner(**options).fit(table, Y), BINARY.mean(axis=1)
    assert_allclose(combiner.predict_proba(table)[:, 1], mean)
    assert_array_equal(combiner.predict(table), np.where(mean > 0.5, "yes", "no"))
    assert_allclose(combiner.to_torch()(torch.tensor(np.array(table)))[:, 1], mean)
    report = skens.compare(combiner, table, Y, combiners=[GeometricCombiner()])
    assert report.log_loss["arithmetic"] == pytest.approx(log_loss(Y, mean))


@pytest.mark.parametrize(
    ("table", "y", "message"),
    [
        (BINARY, None, "set input_type to 'binary'"),
        (BINARY.to_numpy()[:, :3], Y, "set input_type to 'binary'"),
        (BINARY.assign(number=range(600)), Y, "Column 'number' of X holds 2 in row 2"),
        (BINARY.assign(target=POSITIVE * 1), Y, r"columns \['target'\] of X look like"),
        (logit(BINARY), Y, "input_type='binary_logits'"),
        (np.log(NAMED), TREES, "input_type='logits'"),
        (BINARY.add_prefix("feature_") * 5, TREES, "member_sizes"),
    ],
)
def test_an_unclear_layout_names_what_settles_it(table, y, message):
    with pytest.raises(ValueError, match=message):
        ArithmeticCombiner().fit(table, y)


@pytest.mark.parametrize("table", [np.log(NAMED) + 3, np.log(PROBA), np.log(PROBA).reshape(600, 6)])
def test_logits(table):
    combiner = ArithmeticCombiner(input_type="logits").fit(table, TREES)
    assert_allclose(combiner.transform(table), PROBA.mean(axis=1))
    assert_allclose(combiner.to_torch()(torch.tensor(np.array(table))), PROBA.mean(axis=1))


def test_logits_of_independent_labels():
    combiner = ArithmeticCombiner(input_type="logits", multilabel=True, member_sizes=3)
    assert_allclose(combiner.fit_transform(logit(PROBA).reshape(600, 6)), PROBA.mean(axis=1))


@pytest.mark.parametrize("labels", [["ash", "beech", "cedar"], [3, 7, 10]])
def test_votes(labels, tmp_path):
    a, b, c = labels
    votes = pd.DataFrame({"x": [a, b, c], "y": [a, c, None], "z": [b, c, None]})
    expected = [[2 / 3, 1 / 3, 0], [0, 1 / 3, 2 / 3], [0, 0, 1]]
    for combiner in (
        MajorityCombiner().fit(votes, labels),
        MajorityCombiner(input_type="labels").fit(votes),
    ):
        assert_allclose(combiner.transform(votes), expected)
        assert list(combiner.predict(votes)) == [a, c, c]
    skens.save(combiner, tmp_path / "vote.skens")
    assert skens.load(tmp_path / "vote.skens").score(votes, [a, c, a]) == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match=r"X holds the labels \['Ash'\]"):
        combiner.predict(votes.assign(x="Ash"))


@pytest.mark.parametrize("pattern", ["prediction_{}", "p({})", "{}_proba", "prob {}"])
def test_affixed_columns_under_every_join(pattern):
    files = {name: NAMED[name].rename(columns=pattern.format) for name in "ab"}
    files["b"] = files["b"].iloc[:, ::-1]
    prefixed = [frame.add_prefix(f"{name}__") for name, frame in files.items()]
    for parts in (files, list(files.values()), prefixed):
        table = pd.concat(parts, axis=1)
        assert ArithmeticCombiner().fit(table, TREES).score(table, TREES) == 1
    assert skens.compare(files, TREES, combiners=[]).accuracy["arithmetic"] == 1


def test_frames_are_aligned_by_their_ids():
    combiner, shuffled = ArithmeticCombiner().fit(NAMED), NAMED["b"].sort_index()
    assert_allclose(combiner.combine([NAMED["a"], shuffled]), PROBA.mean(axis=1))
    assert combiner.score(NAMED, TREES.sort_index()) == 1
    report = skens.compare({"a": NAMED["a"], "b": shuffled}, TREES[::-1], combiners=[])
    assert report.accuracy["arithmetic"] == 1
    tuned = [ArithmeticCombiner(tune=True).fit(BINARY, y).weights_ for y in (Y, Y.sort_index())]
    assert_array_equal(*tuned)
    with pytest.raises(ValueError, match=r"members\[1\] shares only a part of its index"):
        combiner.combine([NAMED["a"][1:], NAMED["b"][:-1]])


FILE = "id,a__x,a__y\nr1,0.25,0.75\nr2,0.5,0.5\n"
COST = "label,x,y\nx,0.0,1.5\ny,1.5,0.0\n"


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda text: text.replace(",", ";"), {}, "sep=';'"),
        (lambda text: text.replace(",", ";"), {"index_col": 0}, "sep=';'"),
        (lambda text: text.replace(",", "\t"), {"index_col": 0}, r"sep='\\t'"),
        (
            lambda t: t.replace(",", ";").replace(".", ","),
            {"index_col": 0, "sep": ";"},
            "decimal=','",
        ),
        (lambda text: "My results,,\n" + text, {"index_col": 0}, "skiprows=1"),
        (lambda text: text.replace("5,", "5%,"), {"index_col": 0}, "percentages"),
    ],
)
def test_a_misread_file_names_the_cause(change, options, cause):
    with pytest.raises(ValueError, match=cause):
        ArithmeticCombiner().fit(csv(change(FILE), **options))
    with pytest.raises(ValueError, match=cause):
        ArithmeticCombiner(cost=csv(change(COST), **options)).fit(csv(FILE, index_col=0))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("l,x,y,\nx,0,1,\ny,1,0,\n", "is empty"), ("Costs,,\n,,\nl,x,y\nx,0,1\ny,1,0", "skiprows=1")],
)
def test_an_empty_column_or_a_title_in_a_cost_or_a_joined_file(text, cause):
    good, bad = (csv(each, index_col=0) for each in ("l,x,y\nx,0,1\ny,1,0", text))
    with pytest.raises(ValueError, match=cause):
        ArithmeticCombiner(cost=bad).fit(good)
    with pytest.raises(ValueError, match=cause):
        ArithmeticCombiner().fit(pd.concat({"a": bad, "b": good}, axis=1))


def test_labels_that_look_alike():
    forms = {form: unicodedata.normalize(form, "café") for form in ("NFC", "NFD")}
    table = pd.concat({k: pd.DataFrame({v: [0.8], "tea": 0.2}) for k, v in forms.items()}, axis=1)
    assert_allclose(GeometricCombiner().fit_transform(table), [[0.8, 0.2]])
    with pytest.warns(UserWarning, match="'ash' and 'ash ' differ only in case or spaces"):
        ArithmeticCombiner(missing_labels="impossible").fit(NAMED, [*TREES[1:], "ash "])
    with pytest.raises((UserWarning, ValueError), match="differ only in Unicode form"):
        VotingClassifier(GaussianNB(), 1).fit(PROBA[:4, 0], [*forms.values()] * 2)
    with pytest.warns(UserWarning, match="'cat' and 'Cat' differ only in case"):
        from_mapping({"pet": "cat", "animal": "Cat"})
    with pytest.raises(ValueError, match=r"columns \['y'\] stand twice in cost"):
        ArithmeticCombiner(cost=csv("l,x,y,y\nx,0,1,1\ny,1,0,0", index_col=0)).fit(
            csv(FILE, index_col=0)
        )


TREE = "group,name\nanimal,cat\nanimal,dog\nvehicle,van\n"


@pytest.mark.parametrize(
    "text",
    [
        "child,parent\ncat,animal\ndog,animal\nvan,vehicle\n",
        "Name,Parent\nanimal,\nvehicle,\ncat,animal\ndog,animal\nvan,vehicle\n",
        "parent,child\n,animal\nanimal,cat\nanimal,dog\nvehicle,van\n",
        TREE + ",\n , \n",
        "child,parent,\ncat,animal,\ndog,animal,\nvan,vehicle,\n",
    ],
)
def test_a_hierarchy_file_in_another_form(text):
    pd.testing.assert_frame_equal(*(from_hierarchy(csv(each)).to_frame() for each in (text, TREE)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            TREE.replace("animal,dog", ",dog"),
            r"merged in a spreadsheet, fill them with frame\.ffill",
        ),
        (TREE.replace("animal,dog", "Animal,dog"), "differ only in case or spaces"),
        (TREE.replace("animal,dog", "animal ,dog"), "differ only in case or spaces"),
        ("name,kind\ncat,animal\ndog,animal\nvan,vehicle\n", "upside down"),
        (TREE.replace(",", ";"), "sep=';'"),
        ("My tree,\n" + TREE, "skiprows=1"),
        ("child,parent,remark\ncat,animal,new\nvan,vehicle,old\n", "give only those"),
    ],
)
def test_a_doubtful_hierarchy_file_names_the_cause(text, cause):
    with pytest.raises((UserWarning, ValueError), match=cause):
        from_hierarchy(csv(text))


def test_a_deep_hierarchy_is_refused():
    nested = "leaf"
    for level in range(3000):
        nested = {level: [nested]}
    for tree in (nested, {level: level + 1 for level in range(3000)}):
        with pytest.raises(ValueError, match=r"levels deep, but at most 100 .* from_values"):
            from_hierarchy(tree)


def test_control_tokens_bytes_and_other_scripts():
    class Tokenizer:
        added_tokens_decoder = {1: pd.Series({"special": True}), 2: pd.Series({"special": False})}  # noqa: RUF012

        def get_vocab(self):
            return {"<": 0, "<repo>": 1, "<b>": 2}

    shares = from_vocabularies(["<"], Tokenizer()).to_numpy()[0]
    assert shares[1] < 1e-3 < shares[2]
    for target in (["\n", "<0x0A>", "▁a"], ["<0x0A>", "\n", "▁a"]):
        assert from_vocabularies(["Ċ", "Ġa"], target).to_numpy()[0].argmax() == target.index("\n")
    assert from_vocabularies(["▁Мир"], ["the", "мир", "##s"]).to_numpy()[0, 1] > 0.9


@pytest.mark.parametrize("scoring", [None, "roc_auc", "accuracy"])
@pytest.mark.parametrize("kind", [ArithmeticCombiner, skens.WassersteinCombiner])
def test_selection_keeps_the_useful_members(kind, scoring):
    combiner = kind(tune=True, max_members=3, scoring=scoring).fit(BINARY, Y)
    assert_array_equal(combiner.weights_ > 0, np.array(SKILL) > 1)
    full = combiner.predict_proba(BINARY)
    assert roc_auc_score(Y, full[:, 1]) > 0.98
    assert_allclose(combiner.predict_proba(BINARY.iloc[:, :3]), full)
    assert_allclose(combiner.predict_proba(BINARY.drop(columns="model4")), full)
    with pytest.raises(ValueError, match="model0"):
        combiner.predict_proba(BINARY.iloc[:, 1:])


def test_scoring_decides_between_members():
    sharp = 0.5 + 1e-3 * (POSITIVE + 0.1 * RNG.normal(size=600))  # ranks well, and is timid
    table = BINARY[["model0"]].assign(ranks=np.where(np.arange(600) < 6, 1 - POSITIVE, sharp))
    for scoring, chosen in (("roc_auc", [0, 1]), ("neg_brier_score", [1, 0])):
        combiner = ArithmeticCombiner(tune=True, max_members=1, scoring=scoring).fit(
            table, POSITIVE
        )
        assert_array_equal(combiner.weights_, chosen)


class Unused(GaussianNB):
    calls = 0

    def predict_proba(self, X):
        Unused.calls += 1
        return super().predict_proba(X)[::-1]


def test_an_ensemble_does_not_run_the_members_that_it_dropped(blobs):
    members = [("bad", Unused()), ("good", LogisticRegression())]
    combiner = ArithmeticCombiner(tune=True, max_members=1)
    ensemble = VotingClassifier(members, combiner=combiner).fit(*blobs)
    expected, Unused.calls = ensemble.combiner_.predict_proba(ensemble.transform(blobs[0])), 0
    assert_allclose(ensemble.predict_proba(blobs[0]), expected)
    assert Unused.calls == 0


def test_the_report_takes_scoring_and_binary_members():
    for table in (BINARY, dict(BINARY.items())):
        report = skens.compare(table, Y, combiners=[], scoring=["roc_auc", "f1_macro"])
        own, mean = (roc_auc_score(Y, each) for each in (BINARY.model2, BINARY.mean(axis=1)))
        assert report.roc_auc["model2"] == pytest.approx(own)
        assert report.roc_auc_diff["model2"] == pytest.approx(own - mean)
