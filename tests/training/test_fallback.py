"""What the stacked trainer can't honour trains one by one, with the cause."""

import re

import pytest
import torch
from skorch import NeuralNetClassifier
from skorch.callbacks import Freezer
from torch import nn

import skens
from tests.helpers import CLASSIFIERS, Net, Recorder, classifier, recorder_of


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 16, batch_first=True)
        self.out = nn.Linear(16, 3)

    def forward(self, x):
        steps = nn.utils.rnn.pack_padded_sequence(x.view(-1, 2, 3), [2] * len(x), batch_first=True)
        return self.out(self.lstm(steps)[1][0][-1])


class Rescaling(Net):
    def forward(self, x):
        return super().forward(x / max(1, x.abs().max().item() / 100))


class Branching(Net):
    def forward(self, x):
        return super().forward(x / 2 if x[0, 0] > 0 else x)


class Noting(Net):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x):
        if self.training:
            self.sizes.append(len(x))
        return super().forward(x)


class OwnProjection(Net):
    def __init__(self):
        super().__init__()
        self.projection = torch.eye(6) + 0.1 * torch.randn(6, 6)  # not a buffer

    def forward(self, x):
        return super().forward(x @ self.projection)


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.hidden.register_forward_hook(lambda layer, inputs, output: 2 * output)


class TwoOutputs(Net):
    def forward(self, x):
        return super().forward(x), self.hidden(x)


class WithPenalty(NeuralNetClassifier):
    def get_loss(self, y_pred, y_true, *args, **kwargs):
        logits, hidden = y_pred
        return super().get_loss(logits, y_true, *args, **kwargs) + 0.01 * hidden.square().mean()


class OwnStep(NeuralNetClassifier):
    def train_step(self, batch, **fit_params):
        self.steps_ = getattr(self, "steps_", 0) + 1
        return super().train_step(batch, **fit_params)


class OwnFit(NeuralNetClassifier):
    def fit(self, X, y):
        self.was_called_ = True
        return super().fit(X, y)


class OwnLoader(torch.utils.data.DataLoader):
    pass


NETS = {
    "packed sequence": classifier(Packed),
    "calls item": classifier(Rescaling),
    "torch.where": classifier(Branching),
    "changes attributes": classifier(Noting),
    "differ in more than": classifier(OwnProjection),
    "hooks": classifier(Hooked),
    "overrides get_loss": classifier(TwoOutputs, WithPenalty),
    "LBFGS": classifier(optimizer=torch.optim.LBFGS, lr=0.3, optimizer__max_iter=3, batch_size=-1),
    "callback Recorder": classifier(callbacks=[Recorder()]),
    "callback Freezer": classifier(callbacks=[Freezer("hidden.bias")]),
    "an iterator_train or get_iterator of its own": classifier(iterator_train=OwnLoader),
    "overrides train_step": classifier(cls=OwnStep),
    "overrides fit": classifier(cls=OwnFit),
}


@pytest.mark.parametrize("cause", NETS)
def test_the_cause_is_given_and_the_members_learn(blobs, cause):
    ensemble = skens.VotingClassifier(NETS[cause], 2, random_state=0).fit(*blobs)
    assert not ensemble.vectorized_
    assert cause in ensemble.fallback_reason_
    assert re.fullmatch(r".+; .+", ensemble.fallback_reason_)  # the cause, and then the remedy
    assert ensemble.score(*blobs) > 0.85
    with pytest.raises(ValueError, match=f"vectorize=True.*{cause}"):
        skens.VotingClassifier(NETS[cause], 2, vectorize=True).fit(*blobs)


def test_what_caused_the_fallback_is_honoured(blobs):
    def member(cause):
        return skens.VotingClassifier(NETS[cause], 2).fit(*blobs).estimators_[1]

    assert member("changes attributes").module_.sizes == [32, 32, 32, 24] * 6
    assert member("overrides train_step").steps_ == 24
    assert len(recorder_of(member("callback Recorder")).batches_) == 24
    assert member("overrides fit").was_called_


@pytest.mark.parametrize("cls", CLASSIFIERS)
@pytest.mark.parametrize(
    "cause", ["calls item", "overrides get_loss", "LBFGS", "callback Recorder"]
)
def test_every_strategy_has_the_slow_path(blobs, cls, cause):
    ensemble = cls(NETS[cause], 2, random_state=0).fit(*blobs)
    assert not ensemble.vectorized_
    assert ensemble.score(*blobs) > 0.85


@pytest.mark.parametrize("cls", [skens.FusionClassifier, skens.SoftGradientBoostingClassifier])
def test_a_step_that_cannot_be_shared_is_refused(blobs, cls):
    with pytest.raises(ValueError, match="OwnStep overrides train_step"):
        cls(NETS["overrides train_step"], 2).fit(*blobs)


def test_a_net_with_its_own_fit_cannot_follow_a_schedule(blobs):
    with pytest.raises(ValueError, match="overrides fit"):
        skens.SnapshotEnsembleClassifier(NETS["overrides fit"], 2).fit(*blobs)


class OwnLoss(NeuralNetClassifier):
    def train_step_single(self, batch, **fit_params):
        y_pred = self.infer(batch[0])
        loss = nn.functional.cross_entropy(y_pred, batch[1])
        loss.backward()
        return {"loss": loss, "y_pred": y_pred}


def test_a_step_that_would_skip_the_strategys_loss_is_refused(blobs):
    with pytest.raises(ValueError, match=r"does not call self\.get_loss"):
        skens.AdversarialTrainingClassifier(classifier(cls=OwnLoss), 2).fit(*blobs)


def test_boosting_cannot_be_stacked(blobs):
    with pytest.raises(ValueError, match="each member needs those before it"):
        skens.GradientBoostingClassifier(classifier(), 2, vectorize=True).fit(*blobs)
