"""What skorch, torch, scikit-learn and joblib let their users do also holds here."""

import functools

import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback, Checkpoint, EarlyStopping, LRScheduler, ProgressBar
from torch import nn

from skens import NetClassifier, NetRegressor, VotingClassifier
from tests.helpers import Net, classifier


def small(cls=NetClassifier, **options):
    return cls(**{"max_epochs": 4, "optimizer__weight_decay": 0, "random_state": 0, **options})


def test_a_regressor_under_metadata_routing(plane):
    weights = np.arange(120) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipe = make_pipeline(scaler, small(NetRegressor).set_fit_request(sample_weight=True))
        routed = pipe.fit(*plane, sample_weight=weights).predict(plane[0])
    assert_allclose(routed, small(NetRegressor).fit(*plane, weights).predict(plane[0]), atol=1e-4)


def test_workers_may_write_to_a_members_large_arrays():
    X, y = np.random.default_rng(0).normal(size=(10, 70_000)), np.arange(10) % 2
    here, there = (VotingClassifier(GaussianNB(), 2, n_jobs=n).fit(X, y) for n in (1, 2))
    means = [each.partial_fit(X + 1, y).estimators_[1].theta_ for each in (here, there)]
    assert_allclose(*means)


class Fourier(Net):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.filter))


def test_complex_weights(blobs):
    ensemble = VotingClassifier(classifier(Fourier), 2).fit(*blobs)
    own = ensemble.estimators_[1].module_(torch.tensor(blobs[0]).float()).softmax(1).detach()
    assert_allclose(ensemble.predict_members(blobs[0])[:, 1], own, atol=1e-5)


def test_a_checkpoint_callback_saves_the_nets_own_rate(blobs, tmp_path):
    best = Checkpoint("train_loss_best", dirname=tmp_path, load_best=True)
    assert small(lr=0.01, callbacks=[best]).fit(*blobs).optimizer_.param_groups[0]["lr"] == 0.01


def test_a_rate_that_a_callback_sets(blobs):
    class Lowers(Callback):
        def on_epoch_end(self, net, **kwargs):
            net.set_params(lr=0.001)

    plain, lowered = (small(lr=0.01, callbacks=own).fit(*blobs) for own in (None, [Lowers()]))
    assert_allclose(
        10 * np.array(lowered.history[1:, "step_rates"]), plain.history[1:, "step_rates"]
    )


class Wraps(NeuralNetClassifier):
    @functools.wraps(NeuralNetClassifier.get_loss)
    def get_loss(self, *arguments, **options):
        return 2 * super().get_loss(*arguments, **options)


class HooksOptimizer(NeuralNetClassifier):
    def on_train_begin(self, net, **kwargs):
        self.optimizer_.register_step_post_hook(lambda *_: None)


class HooksGradient(NeuralNetClassifier):
    def on_train_begin(self, net, **kwargs):
        self.module_.out.weight.register_post_accumulate_grad_hook(lambda weights: None)


class KeepsGradients(NeuralNetClassifier):
    def _zero_grad_optimizer(self, set_to_none=None):
        pass


PLATEAU = LRScheduler("ReduceLROnPlateau", monitor=lambda net: 1.0, step_every="batch")


@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (classifier(cls=Wraps), "get_loss"),
        (classifier(cls=HooksOptimizer), "optimizer has hooks"),
        (classifier(cls=HooksGradient), "hooks on its weights"),
        (classifier(cls=KeepsGradients), "_zero_grad_optimizer"),
        (classifier(callbacks=[PLATEAU]), "monitor"),
    ],
)
def test_code_that_a_stack_would_skip(blobs, net, reason):
    assert reason in VotingClassifier(net, 2).fit(*blobs).fallback_reason_


def test_a_nets_own_check_of_the_data(blobs):
    class Picky(NeuralNetClassifier):
        def check_data(self, X, y):
            raise ValueError("not this data")

    with pytest.raises(ValueError, match="not this data"):
        VotingClassifier(classifier(cls=Picky), 2).fit(*blobs)


def test_skorchs_progress_bar_and_no_device(blobs, capsys):
    net = small(callbacks=[ProgressBar()], device=None).fit(*blobs)
    assert "/4 " in capsys.readouterr().err
    assert net.batch_size == "auto"


def test_balanced_classes_count_the_sample_weights(blobs):
    X, y = blobs
    tenfold = small(class_weight="balanced").fit(X, y, np.where(y == 0, 10, 1))
    assert_allclose(
        tenfold.predict_proba(X),
        small(class_weight="balanced").fit(X, y).predict_proba(X),
        atol=1e-5,
    )


def test_a_search_as_a_member_gets_weights_and_groups(blobs):
    search = GridSearchCV(LogisticRegression(), {"C": [1]}, cv=GroupKFold(2))
    details = {"sample_weight": 1 + 9 * (blobs[1] == 0), "groups": np.arange(120) % 4}
    member = VotingClassifier(search, 1).fit(*blobs, **details).estimators_[0]
    assert_allclose(
        member.best_estimator_.coef_, search.fit(*blobs, **details).best_estimator_.coef_
    )


def test_a_setting_for_a_callback_that_is_not_there(blobs):
    net = small(callbacks=[("stop", EarlyStopping("train_loss"))], callbacks__stopp__patience=2)
    with pytest.raises(ValueError, match="Did you mean 'stop'"):
        net.fit(*blobs)


def test_settings_reach_a_fitted_nets_optimizer(blobs):
    net = small(lr=0.05, max_epochs=1).fit(*blobs)
    for params, kind, rate in [
        ({"lr": "auto"}, torch.optim.AdamW, 0.01),
        ({"optimizer__param_groups__0__lr": 0.002}, torch.optim.AdamW, 0.002),
        ({"optimizer": torch.optim.SGD}, torch.optim.SGD, 0.01),
    ]:
        optimizer = net.set_params(**params).partial_fit(*blobs).optimizer_
        assert (type(optimizer), optimizer.param_groups[0]["lr"]) == (kind, rate)
