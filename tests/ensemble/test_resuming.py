"""`checkpoint_dir`: a fit that is cut short and resumed ends as an undisturbed one does."""

import os
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback, EarlyStopping, LRScheduler, Unfreezer
from skorch.dataset import ValidSplit
from skorch.history import History
from torch import nn

import skens
from skens import NetClassifier, NetRegressor, VotingClassifier
from tests import processes
from tests.ensemble import killed
from tests.helpers import ENSEMBLES, Net, classifier, weights_of


def noisy():
    return nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.2))


def assert_same_members(one, other):
    for a, b in zip(one.estimators_, other.estimators_, strict=True):
        assert torch.equal(weights_of(a), weights_of(b))
        timeless = [[{**epoch, "dur": 0} for epoch in net.history] for net in (a, b)]
        assert timeless[0] == timeless[1]
        states = [net.optimizer_.state_dict() for net in (a, b)]
        torch.testing.assert_close(states[0]["state"], states[1]["state"], atol=0, rtol=0)
        assert states[0]["param_groups"] == states[1]["param_groups"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_every_strategy_outlives_sigkill_at_random_moments(blobs, plane, tmp_path):
    cases = {}
    for cls in ENSEMBLES:
        classify = is_classifier(cls())
        kind = NetClassifier if classify else NetRegressor
        net = kind(Net, module__middle=noisy, module__n_outputs=3 if classify else 1, max_epochs=4)
        # The classifiers are stacked where they can be, and the regressors go through skorch.
        ensemble = cls(net, 2, vectorize="auto" if classify else False, random_state=0)
        if "Stacking" in cls.__name__:
            ensemble.set_params(cv=2)
        cases[cls.__name__] = (ensemble, *(blobs if classify else plane))
    outcomes = processes.call(killed.undisturbed_and_resumed, cases, tmp_path)
    assert sum(kills for *_, kills in outcomes) > len(cases)
    for undisturbed, resumed, _ in outcomes:
        assert_same_members(undisturbed, resumed)
        assert_array_equal(undisturbed.predict(blobs[0]), resumed.predict(blobs[0]))


class Crash(BaseException):
    pass


@pytest.fixture
def epochs(monkeypatch):
    """Counts the epochs that nets begin, and crashes in number `crash_in`."""

    class Epochs:
        count, crash_in = 0, None

    new_epoch = History.new_epoch

    def counted(history):
        Epochs.count += 1
        if Epochs.count == Epochs.crash_in:
            raise Crash
        new_epoch(history)

    monkeypatch.setattr(History, "new_epoch", counted)
    return Epochs


def crash(ensemble, epochs, at, *data):
    epochs.count, epochs.crash_in = 0, at
    with pytest.raises(Crash):
        clone(ensemble).fit(*data)
    epochs.count, epochs.crash_in = 0, None


def resumed_alike(ensemble, epochs, folder, at, *data):
    undisturbed = clone(ensemble).fit(*data)
    ensemble = clone(ensemble).set_params(checkpoint_dir=folder)
    crash(ensemble, epochs, at, *data)
    assert_same_members(undisturbed, ensemble.fit(*data))
    return ensemble


class Average(Callback):
    """Keeps a running mean of the weights, as users' callbacks do, and ends with it."""

    def on_train_begin(self, net, **kwargs):
        self.weights_ = list(net.module_.parameters())
        self.means_ = [weights.detach().clone() for weights in self.weights_]
        self.rng_, self.lock_ = np.random.default_rng(0), threading.Lock()

    def on_epoch_end(self, net, **kwargs):
        for mean, weights in zip(self.means_, self.weights_, strict=True):
            mean.lerp_(weights.detach(), self.rng_.uniform())

    def on_train_end(self, net, **kwargs):
        for mean, weights in zip(self.means_, self.weights_, strict=True):
            weights.data.copy_(mean)


class Accumulating(NeuralNetClassifier):
    def train_step(self, batch, **fit_params):
        step = self.train_step_single(batch, **fit_params)
        self.steps_ = getattr(self, "steps_", 0) + 1
        if not self.steps_ % 3:
            self.optimizer_.step()
            self.optimizer_.zero_grad()
        return step


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.lstm(x.view(-1, 3, 2))[0][:, -1])


class Augmented(torch.utils.data.Dataset):
    def __init__(self, X, y):
        self.X, self.y = np.float32(X), y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.X[row] + np.float32(np.random.normal(0, 0.1, 6)), self.y[row]


def frozen_start():
    module = Net()
    module.hidden.requires_grad_(False)
    return module


NETS = {
    "rates that part": classifier(
        callbacks=[LRScheduler("ReduceLROnPlateau", monitor="valid_loss", patience=0)],
        train_split=ValidSplit(4),
        lr=0.3,
    ),
    "a lambda for each step": classifier(
        callbacks=[LRScheduler("LambdaLR", step_every="batch", lr_lambda=lambda t: 0.9**t)]
    ),
    "a callback's own state": classifier(callbacks=[Average()]),
    "a later unfreezing": classifier(frozen_start, callbacks=[Unfreezer("hidden*", at=2)]),
    "gathered gradients": classifier(cls=Accumulating),
    "L-BFGS": classifier(optimizer=torch.optim.LBFGS, optimizer__max_iter=2),
    "an LSTM": classifier(Recurrent),
    "a loader's generator": classifier(iterator_train__generator=torch.Generator()),
    "the default": NetClassifier(max_epochs=6),
}


@pytest.mark.parametrize("name", NETS)
def test_all_of_a_nets_state_is_resumed(blobs, epochs, tmp_path, name):
    resumed_alike(VotingClassifier(NETS[name], 3, random_state=0), epochs, tmp_path, 11, *blobs)


def test_members_that_stop_at_different_epochs(blobs, epochs, tmp_path):
    stopping = EarlyStopping(patience=3, load_best=True)
    net = classifier(
        callbacks=[stopping], train_split=ValidSplit(4, stratified=True), module__middle=noisy
    )
    ensemble = VotingClassifier(net.set_params(max_epochs=30), 4, random_state=0)
    lengths = [len(member.history) for member in clone(ensemble).fit(*blobs).estimators_]
    assert min(lengths) < max(lengths) < 30
    for at in (4 * min(lengths) - 1, sum(lengths)):  # before the first stops, and after
        assert resumed_alike(ensemble, epochs, tmp_path / str(at), at, *blobs).vectorized_


def test_a_dataset_that_draws_noise(blobs, epochs, tmp_path):
    ensemble = VotingClassifier(classifier(), 2, random_state=0)
    resumed_alike(ensemble, epochs, tmp_path, 9, Augmented(*blobs))


@pytest.mark.parametrize(("vectorize", "left"), [(True, 3 * 3), (False, 8)])
def test_no_finished_epoch_is_run_again(blobs, epochs, tmp_path, vectorize, left):
    ensemble = VotingClassifier(classifier(), 3, vectorize=vectorize, random_state=0)
    ensemble = resumed_alike(ensemble, epochs, tmp_path, 11, *blobs)
    assert epochs.count == left
    assert_same_members(clone(ensemble).fit(*blobs), ensemble)
    assert epochs.count == left


@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)])
def test_a_fit_without_a_seed_keeps_the_one_that_it_drew(blobs, epochs, tmp_path, random_state):
    ensemble = VotingClassifier(classifier(), 2, cv=KFold(2, shuffle=True), checkpoint_dir=tmp_path)
    first = ensemble.set_params(random_state=random_state).fit_transform(*blobs)
    epochs.count = 0
    assert_array_equal(ensemble.fit_transform(*blobs), first)
    assert not epochs.count


def test_other_estimators_are_fitted_once(blobs, tmp_path, monkeypatch):
    members = [("forest", RandomForestClassifier(3)), ("net", classifier())]
    ensemble = VotingClassifier(members, checkpoint_dir=tmp_path)
    expected = clone(ensemble).fit(*blobs).predict_proba(blobs[0])
    monkeypatch.setattr(RandomForestClassifier, "fit", None)
    assert_array_equal(ensemble.fit(*blobs).predict_proba(blobs[0]), expected)


def test_a_fit_from_workers_is_resumed_without_them(blobs, epochs, tmp_path):
    net = classifier(module__middle=noisy)
    ensemble = skens.FastGeometricClassifier(net, 2, cv=3, refit=False, checkpoint_dir=tmp_path)
    whole = clone(ensemble).set_params(n_jobs=2).fit(*blobs)
    for file in tmp_path.glob("2-member0-fold2*"):
        file.unlink()
    assert_same_members(whole, ensemble.fit(*blobs))
    assert epochs.count == 6


def test_a_warm_start_has_checkpoints_of_its_own(blobs, epochs, tmp_path):
    def script(**options):
        ensemble = VotingClassifier(classifier(), 2, warm_start=True, random_state=0, **options)
        return ensemble.fit(*blobs).set_params(n_estimators=4).fit(*blobs)

    undisturbed = script()
    epochs.count, epochs.crash_in = 0, 12 + 7
    with pytest.raises(Crash):
        script(checkpoint_dir=tmp_path)
    epochs.count, epochs.crash_in = 0, None
    assert_same_members(undisturbed, script(checkpoint_dir=tmp_path))
    assert epochs.count == 6


@pytest.fixture
def begun(blobs, epochs, tmp_path):
    net = classifier(callbacks=[LRScheduler("StepLR", step_size=2)])
    ensemble = VotingClassifier(net, 2, random_state=0, checkpoint_dir=tmp_path)
    crash(ensemble, epochs, 5, *blobs)
    return ensemble


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"estimator__lr": 0.1}, "estimator__lr was 0.03 and is 0.1"),
        ({"n_estimators": 3}, "n_estimators was 2 and is 3"),
        ({"random_state": 1}, "random_state was 0 and is 1"),
        ({"estimator__optimizer": torch.optim.SGD}, "optimizer was Adam and is SGD"),
        ({"estimator__module__middle": noisy}, "estimator__module__middle"),
        ({"estimator__callbacks": [LRScheduler("StepLR", step_size=3)]}, "callbacks differs"),
    ],
)
def test_other_settings_are_refused_by_name(begun, blobs, change, named):
    before = {file: file.read_bytes() for file in begun.checkpoint_dir.iterdir()}
    with pytest.raises(ValueError, match=f"checkpoint_dir=.*{named}.*delete that folder"):
        begun.set_params(**change).fit(*blobs)
    assert {file: file.read_bytes() for file in begun.checkpoint_dir.iterdir()} == before


def test_other_data_is_refused_by_name(begun, blobs):
    X, y = blobs
    nudged = X.copy()
    nudged[77, 3] += 1e-9
    for data, named in [
        ((nudged, y), "X differs"),
        ((X, y[::-1]), "y differs"),
        ((X, y, np.arange(120)), "sample_weight"),
        ((X, y, None, y), "groups"),
    ]:
        with pytest.raises(ValueError, match=f"holds another fit: {named}[^;]*To resume"):
            begun.fit(*data)
    begun.set_params(n_jobs=1).fit(np.asfortranarray(X), y.tolist())


@pytest.mark.parametrize(
    "form", [pd.DataFrame, sparse.csr_array, lambda X: {"x": X}, lambda X: Augmented(X, X[:, 0])]
)
def test_each_form_of_data_is_told_from_another(blobs, tmp_path, form):
    X, y = blobs
    ensemble = VotingClassifier(classifier(max_epochs=1), 1, checkpoint_dir=tmp_path)
    ensemble.fit(form(X), y).fit(form(X.copy()), y)
    with pytest.raises(ValueError, match="X differs"):
        ensemble.fit(form(X * 2), y)


def test_a_module_instance_counts_with_the_weights_that_are_kept(blobs, tmp_path):
    def fit(folder, reinitialize):
        options = {"reinitialize": reinitialize, "checkpoint_dir": tmp_path / folder}
        return VotingClassifier(classifier(Net()), 2, **options).fit(*blobs)

    assert_same_members(fit("a", True), fit("a", True))
    fit("b", False)
    with pytest.raises(ValueError, match=r"estimator__module differs.*reinitialize"):
        fit("b", False)


class Decay:
    def __init__(self, lambda_):
        self.lambda_ = lambda_

    def rate(self, epoch):
        return self.lambda_**epoch


def decaying(rate):
    return {"estimator": classifier(callbacks=[LRScheduler("LambdaLR", lr_lambda=rate)])}


def made_rate(base):
    def rate(epoch):
        return base**epoch

    return rate


def with_buffer(value):
    module = Net()
    module.register_buffer("kept", torch.tensor(value))
    return {"estimator": classifier(module), "reinitialize": True}


def with_new_head(value):
    module = Net()
    for weights in module.hidden.parameters():
        weights.data.fill_(value)
    return {"estimator": classifier(module), "reinitialize": ["out"]}


def with_frozen_step(value):
    scaler = StandardScaler().fit(value * np.eye(6))
    return {"estimator": make_pipeline(FrozenEstimator(scaler), LogisticRegression())}


def with_a_repeated_layer(value):
    layers = nn.ReLU(), nn.Tanh()
    module = nn.Sequential(*layers, layers[value == 0.5], nn.LazyLinear(3))
    return {"estimator": classifier(module)}


def with_dtype(value):
    module = nn.Sequential(nn.LazyLinear(3))
    module.cast_to = torch.float32 if value == 0.5 else torch.float64
    return {"estimator": classifier(module)}


def lazy(value):
    module = nn.Sequential(nn.LazyLinear(8), nn.Dropout(value), nn.LazyLinear(3))
    return {"estimator": classifier(module)}


@pytest.mark.parametrize(
    "options",
    [
        lambda value: decaying(lambda epoch, base=value: base**epoch),
        lambda value: decaying(made_rate(value)),
        lambda value: decaying(Decay(value).rate),
        with_buffer,
        with_new_head,
        with_frozen_step,
        with_a_repeated_layer,
        with_dtype,
        lazy,
    ],
)
def test_a_setting_deep_inside_an_object(blobs, tmp_path, options):
    def fit(value):
        VotingClassifier(n_estimators=2, checkpoint_dir=tmp_path, **options(value)).fit(*blobs)

    fit(0.5)
    fit(0.5)
    with pytest.raises(ValueError, match="holds another fit: estimator"):
        fit(0.6)


def test_a_dataset_with_a_generator_of_its_own(blobs, tmp_path):
    class Noisy(Augmented):
        def __getitem__(self, row):
            return self.X[row] * np.random.default_rng().uniform(0.9, 1.1), self.y[row]

    ensemble = VotingClassifier(classifier(max_epochs=1), 1, checkpoint_dir=tmp_path)
    ensemble.fit(Noisy(*blobs)).fit(Noisy(*blobs))
    with pytest.raises(ValueError, match="X differs"):
        ensemble.fit(Noisy(-blobs[0], blobs[1]))


def test_the_final_estimator_may_change(blobs, epochs, tmp_path):
    cv = KFold(2, shuffle=True, random_state=np.random.RandomState(0))
    ensemble = skens.StackingClassifier(classifier(), 2, cv=cv, checkpoint_dir=tmp_path).fit(*blobs)
    epochs.count = 0
    ensemble.set_params(final_estimator=LogisticRegression(C=9)).fit(*blobs)
    assert (ensemble.final_estimator_.C, epochs.count) == (9, 0)


def normed():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(6, 8)), nn.Linear(8, 3))


def test_parametrized_layers_in_checkpoints_and_workers(blobs, epochs, tmp_path):
    snapshots = skens.SnapshotEnsembleClassifier(classifier(normed), 3, random_state=0)
    resumed_alike(snapshots, epochs, tmp_path, 4, *blobs)
    vote = VotingClassifier(classifier(normed()), 2, reinitialize=False, random_state=0)
    here = clone(vote).fit(*blobs).predict_proba(blobs[0])
    assert np.abs(vote.set_params(n_jobs=2).fit(*blobs).predict_proba(blobs[0]) - here).max() < 1e-4


def test_weights_and_groups(blobs, epochs, tmp_path):
    ensemble = skens.BaggingClassifier(
        classifier(train_split=ValidSplit(3)), 2, cv=2, random_state=0
    )
    resumed_alike(ensemble, epochs, tmp_path, 17, *blobs, np.arange(120) % 4, np.arange(120) // 5)


def test_a_folder_that_vanishes_does_not_end_the_fit(blobs, tmp_path):
    class Removes(Callback):
        def on_epoch_end(self, net, **kwargs):
            shutil.rmtree(tmp_path / "a", ignore_errors=True)

    ensemble = VotingClassifier(classifier(callbacks=[Removes()]), 1, checkpoint_dir=tmp_path / "a")
    with pytest.warns(UserWarning, match="checkpoint_dir=.* can't be written"):
        ensemble.fit(*blobs)
    assert ensemble.score(*blobs) > 0.9


def test_a_module_whose_code_has_changed_its_layers(begun, blobs, monkeypatch):
    monkeypatch.setattr(Net.__init__, "__defaults__", (6, 3, noisy, None))
    with pytest.raises(ValueError, match=r"member0\.checkpoint' is of another module"):
        begun.fit(*blobs)


@pytest.mark.parametrize("pattern", ["*member0*", "*.json"])
def test_a_damaged_file_is_named(begun, blobs, pattern):
    (file,) = begun.checkpoint_dir.glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{file.name}.* damaged"):
        begun.fit(*blobs)


def test_a_refused_fit_does_not_bind_the_folder(blobs, tmp_path):
    ensemble = VotingClassifier(classifier(module__n_outputs=7), 2, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="7"):
        ensemble.fit(*blobs)
    assert ensemble.set_params(estimator__module__n_outputs=3).fit(*blobs).score(*blobs) > 0.9


def test_what_cannot_be_kept_is_named(blobs, tmp_path):
    class Late(Callback):
        def on_epoch_end(self, net, **kwargs):
            self.lock_ = threading.Lock()

    ensemble = VotingClassifier(classifier(callbacks=[Late()]), 1, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match=r"can't hold Late\.lock_") as seen:
        ensemble.fit(*blobs)
    assert len(seen) == 1


def test_partial_fit_says_that_it_keeps_none(blobs, tmp_path):
    with pytest.warns(UserWarning, match="no effect on partial_fit"):
        VotingClassifier(classifier(), 2, checkpoint_dir=tmp_path).partial_fit(*blobs)
    assert not list(tmp_path.iterdir())
