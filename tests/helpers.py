"""Modules and nets as users write them, and the ensembles found by discovery."""

import copy
import inspect
import os

import pytest
import torch
from sklearn.base import BaseEstimator, is_classifier
from skorch import NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Callback
from torch import nn

import skens
from skens._stack._recorder import Recorder as ModuleRecorder
from skens._stack._stack import Stack

ESTIMATORS = [
    cls
    for cls in map(vars(skens).get, skens.__all__)
    if inspect.isclass(cls) and issubclass(cls, BaseEstimator)
]
SEARCHES = [cls for cls in ESTIMATORS if hasattr(cls, "param_distributions")]
ENSEMBLES = [cls for cls in ESTIMATORS if hasattr(cls, "predict_members") and cls not in SEARCHES]
CLASSIFIERS = [cls for cls in ENSEMBLES if is_classifier(cls())]
REGRESSORS = [cls for cls in ENSEMBLES if cls not in CLASSIFIERS]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class Net(nn.Module):
    def __init__(self, n_inputs=6, n_outputs=3, middle=nn.Identity, end=None):
        super().__init__()
        self.hidden = nn.Linear(n_inputs, 16)
        self.middle = middle()
        self.out = nn.Linear(16, n_outputs)
        self.end = end

    def forward(self, x):
        x = self.out(torch.tanh(self.middle(self.hidden(x))))
        return x if self.end is None else self.end(x)


class Net64(Net):
    """In float64, two ways of computing the same thing agree to many digits."""

    def __init__(self, **options):
        super().__init__(**options)
        self.double()


def softmax(x):
    return x.softmax(-1)


def log_softmax(x):
    return x.log_softmax(-1)


def flat(x):
    return x.squeeze(-1)


def batch_norm():
    return nn.BatchNorm1d(16)


def classifier(module=Net, cls=NeuralNetClassifier, **options):
    """A plain skorch classifier."""
    defaults = {"criterion": nn.CrossEntropyLoss, **_TRAINING}
    return cls(module, **{**defaults, **options})


def regressor(module=Net, cls=NeuralNetRegressor, **options):
    """A plain skorch regressor."""
    sizes = {"module__n_outputs": 1} if module in (Net, Net64) else {}
    return cls(module, **{**sizes, **_TRAINING, **options})


_TRAINING = {
    "optimizer": torch.optim.Adam,
    "lr": 0.03,
    "max_epochs": 6,
    "batch_size": 32,
    "train_split": None,
    "iterator_train__shuffle": True,
}


def stack_of(module, count=2):
    """A stack of copies of a module."""
    return Stack([ModuleRecorder(copy.deepcopy(module)) for _ in range(count)])


def weights_of(net):
    """All of a net's parameters and buffers as one vector."""
    tensors = net.module_.state_dict().values()
    return torch.cat([tensor.flatten().double().cpu() for tensor in tensors])


class Recorder(Callback):
    """Notes each training batch and its learning rates. Read it from the fitted member."""

    def initialize(self):
        self.batches_, self.rates_, self.valid_ = [], [], []
        return self

    def on_batch_end(self, net, batch=None, training=None, **kwargs):
        (self.batches_ if training else self.valid_).append(batch)
        if training:
            self.rates_.append([group["lr"] for group in net.optimizer_.param_groups])


class Placed(NeuralNetClassifier):
    """A net that notes where it was last trained, and can still be stacked."""

    def on_train_end(self, net, **kwargs):
        self.place_ = {"process": os.getpid(), "threads": torch.get_num_threads()}


def places_of(ensemble):
    return [net.place_ for net in ensemble.estimators_]


def recorder_of(net):
    return dict(net.callbacks_)["Recorder"]
