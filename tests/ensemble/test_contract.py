"""What every ensemble promises."""

import copy
import pickle
import random

import joblib
import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GroupKFold, KFold, cross_validate
from skorch import NeuralNet
from skorch.callbacks import Checkpoint, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn

from tests.helpers import (
    ENSEMBLES,
    Net,
    Recorder,
    classifier,
    needs_gpu,
    recorder_of,
    regressor,
    weights_of,
)

BRIEF = {"max_epochs": 2}  # for nets that need not have learned anything


class Case:
    """An ensemble class with a plain skorch net and data that suit it."""

    def __init__(self, cls, blobs, plane):
        self.cls, self.classifies = cls, is_classifier(cls())
        self.X, self.y = blobs if self.classifies else plane
        self.n_outputs = 3 if self.classifies else 1
        self.one_net = cls.__name__.startswith(("Snapshot", "FastGeometric"))

    def make(self, module=Net, net=(), **options):
        net = (classifier if self.classifies else regressor)(module, **dict(net))
        folds = {"cv": 2} if "Stacking" in self.cls.__name__ else {}
        return self.cls(net, **{"n_estimators": 3, "random_state": 0, **folds, **options})

    def fit(self, *args, **options):
        return self.make(*args, **options).fit(self.X, self.y)

    def output(self, ensemble):
        return (ensemble.predict_proba if self.classifies else ensemble.predict)(self.X)


@pytest.fixture(params=ENSEMBLES)
def case(request, blobs, plane):
    return Case(request.param, blobs, plane)


def test_members_and_their_table(case, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ensemble = case.fit().fit(case.X, case.y)
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert ensemble.score(case.X, case.y) > 0.8
    assert ensemble.vectorized_ == (ensemble.fallback_reason_ is None)
    assert len(ensemble.estimators_) == 3
    assert list(ensemble.named_estimators_) == ["member0", "member1", "member2"]
    for net in ensemble.estimators_:
        assert isinstance(net, NeuralNet)
        assert np.isfinite(net.history[-1, "train_loss"])
        assert len(net.predict(case.X.astype(np.float32))) == 120
    members = ensemble.predict_members(case.X)
    assert members.shape == (120, 3, case.n_outputs)
    assert not np.allclose(members[:, 0], members[:, 1])
    assert_array_equal(ensemble.transform(case.X), members.reshape(120, -1))
    assert ensemble.get_feature_names_out()[-1] == f"member2__{case.n_outputs - 1}"


def test_a_rows_result_is_the_same_in_any_batch(case):
    ensemble = case.fit(net=BRIEF)
    alone = np.vstack([ensemble.transform(row[None]) for row in case.X[:10]])
    assert_allclose(alone, ensemble.transform(case.X)[:10], atol=1e-12)


def test_seeds(case):
    def global_state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    net = {"module__middle": nn.Dropout, "train_split": ValidSplit(0.2), **BRIEF}
    before = global_state()
    first = case.output(case.fit(net=net))
    assert global_state() == before
    torch.rand(1), np.random.rand()
    assert_array_equal(case.output(case.fit(net=net)), first)
    assert not np.allclose(case.output(case.fit(net=net, random_state=1)), first)


def test_n_jobs_does_not_change_the_result(case):
    net = (
        {}
        if "Snapshot" in case.cls.__name__
        else {"callbacks": [LRScheduler("StepLR", step_size=2)]}
    )
    folds = {"cv": 2, "refit": False} if case.one_net else {}
    alone, shared = (case.fit(net=net, n_jobs=n_jobs, **folds) for n_jobs in (1, 2))
    assert_allclose(case.output(shared), case.output(alone), atol=1e-4)
    for member in [*alone.estimators_, *shared.estimators_] if net else ():
        assert_allclose(member.history[:6, "event_lr"], np.repeat([0.03, 0.003, 0.0003], 2))


def test_copies_train_independently(case):
    ensemble = case.fit()
    before = case.output(ensemble)
    for twin in (copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble))):
        assert_array_equal(case.output(twin), before)
        twin.partial_fit(case.X, case.y)
        assert len(twin.estimators_) == 3
        for new, old in zip(twin.estimators_, ensemble.estimators_, strict=True):
            assert len(new.history) == len(old.history) + 6
            assert not torch.equal(weights_of(new), weights_of(old))
        assert twin.score(case.X, case.y) > 0.8
        assert_array_equal(case.output(twin.fit(case.X, case.y)), before)
    assert_array_equal(case.output(ensemble), before)


def test_pickles_hold_only_public_classes(case):
    stored = pickle.dumps(case.fit(net=BRIEF, n_estimators=2, random_state=None))
    assert b"skens.ensemble._" not in stored
    assert not any(
        f"skens.{part}._".encode() in stored for part in ("nets", "combine", "transport")
    )
    assert b"skens._training" not in stored


def test_partial_fit_from_the_start(case):
    ensemble = case.make(net={"max_epochs": 1})
    first = case.y != 2 if case.classifies else slice(60)
    ensemble.partial_fit(case.X[first], case.y[first], *[[0, 1, 2]] * case.classifies)
    assert ensemble.predict_members(case.X).shape == (120, 3, case.n_outputs)
    for _ in range(8):
        ensemble.partial_fit(case.X, case.y)
    if "Stacking" not in case.cls.__name__:  # its final estimator stays as the first call left it
        assert ensemble.score(case.X, case.y) > 0.8


def test_warm_start_adds_members(case):
    ensemble = case.fit(n_estimators=2, warm_start=True)
    before = ensemble.predict_members(case.X)
    ensemble.set_params(n_estimators=4).fit(case.X, case.y)
    after = ensemble.predict_members(case.X)
    assert after.shape[1] == len(ensemble.estimators_) == 4
    assert_array_equal(after[:, :2], before)
    assert not np.allclose(after[:, 2], after[:, 0])
    assert ensemble.score(case.X, case.y) > 0.8
    with pytest.warns(UserWarning, match="adds no member"):
        ensemble.fit(case.X, case.y)
    with pytest.raises(ValueError, match="4 fitted members must stay"):
        ensemble.set_params(n_estimators=3).fit(case.X, case.y)
    assert_array_equal(ensemble.predict_members(case.X), after)


def test_a_module_instance(case):
    module = Net(n_outputs=case.n_outputs)
    start = copy.deepcopy(module.state_dict())
    still = {"lr": 1e-12, "max_epochs": 1}

    def kept(ensemble, layer):
        found = [getattr(net.module_, layer).weight for net in ensemble.estimators_]
        return [torch.allclose(weights, start[f"{layer}.weight"]) for weights in found]

    if case.one_net:
        assert all(kept(case.fit(module, still), "out"))
    else:
        with pytest.warns(UserWarning, match="all members start from the same weights"):
            assert all(kept(case.fit(module, still), "out"))
    assert not any(kept(case.fit(module, still, reinitialize=True), "hidden"))
    new_head = case.fit(module, still, reinitialize=["out"])
    assert all(kept(new_head, "hidden"))
    assert not any(kept(new_head, "out"))
    case.fit(module, BRIEF, reinitialize=False)
    torch.testing.assert_close(module.state_dict(), start, rtol=0, atol=0)
    with pytest.raises(ValueError, match="'fc', which matches no layer"):
        case.fit(module, reinitialize=["fc"])


def test_clones_hash_alike(case):
    ensemble = case.make(Net(n_outputs=case.n_outputs))
    clones = [clone(ensemble), clone(ensemble), pickle.loads(pickle.dumps(clone(ensemble)))]
    assert len(set(map(joblib.hash, clones))) == 1
    assert joblib.hash(case.make(Net(n_outputs=case.n_outputs))) != joblib.hash(clones[0])


@pytest.mark.parametrize("loader", [{}, {"iterator_train__num_workers": 0}])
def test_weights_follow_their_rows(case, loader):
    # Each row stands three times: with its target, with a wrong one of little weight, and with a
    # wild one of none.
    wrong = (case.y + 1) % 3 if case.classifies else -case.y
    X = np.vstack([case.X, case.X, case.X * 1e30])
    y, weights = np.r_[case.y, wrong, wrong], np.repeat([1, 0.02, 0], 120)
    options = {"net": {"batch_size": 64, **loader}, "n_estimators": 2}
    if "Stacking" in case.cls.__name__:  # each fold needs rows of all three kinds
        options["cv"] = KFold(2, shuffle=True, random_state=0)
    for given, right in ((weights, case.y), (weights[np.r_[120:240, :120, 240:360]], wrong)):
        ensemble = case.make(**options).fit(X, y, sample_weight=given)
        assert ensemble.score(case.X, right) > 0.8


def test_groups_reach_the_nets_split(case):
    groups = np.arange(120) % 12
    X = np.column_stack([case.X[:, :5], groups / 12])
    net = {"train_split": ValidSplit(3), "callbacks": [Recorder()], "max_epochs": 3}
    with sklearn.config_context(enable_metadata_routing=True):
        ensemble = case.make(net=net).set_fit_request(groups=True)
        options = {"cv": GroupKFold(2), "params": {"groups": groups}, "return_estimator": True}
        fits = cross_validate(ensemble, X, case.y, error_score="raise", **options)["estimator"]
    recorder = recorder_of(fits[0].estimators_[-1])
    trained, held_out = (
        {value for x, _ in batches for value in x[:, 5].tolist()}
        for batches in (recorder.batches_, recorder.valid_)
    )
    assert held_out
    assert not trained & held_out


def test_one_checkpoint_folder_per_member(case, tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path, f_pickle="net.pkl")
    case.fit(net={"callbacks": [checkpoint], **BRIEF})
    folders = {path.parent.name for path in tmp_path.glob("*/params.pt")}
    expected = {"member0"} if case.one_net else {"member0", "member1", "member2"}
    assert {name for name in folders if "fold" not in name} == expected
    assert pickle.loads((tmp_path / "member0" / "net.pkl").read_bytes()).initialized_


def test_divergence_is_reported_and_the_earlier_fit_stays(case):
    ensemble = case.fit(net=BRIEF)
    before = case.output(ensemble)
    with pytest.raises(ValueError, match=r"member0.* diverged.*lr="):
        ensemble.set_params(estimator__lr=1e38, estimator__optimizer=torch.optim.SGD).fit(
            case.X * 1e3, case.y
        )
    assert_array_equal(case.output(ensemble), before)


def test_the_docstring_lists_every_parameter(case):
    for name in case.cls().get_params():
        assert f"\n{name} : " in "\n".join(map(str.strip, case.cls.__doc__.splitlines()))


@needs_gpu
def test_a_gpu_gives_the_cpus_result(case):
    assert_allclose(case.output(case.fit(device="cuda")), case.output(case.fit()), atol=1e-2)
