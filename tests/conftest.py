import signal

import numpy as np
import pytest
from sklearn.datasets import make_classification

from skens._training import _local


@pytest.fixture
def blobs():
    """120 rows of 6 features in float64, with 3 classes that a small net can learn."""
    X, y = make_classification(
        120, 6, n_informative=4, n_classes=3, n_clusters_per_class=1, class_sep=2, random_state=0
    )
    return (X - X.mean(0)) / X.std(0), y


@pytest.fixture
def plane(blobs):
    """The same rows, with a smooth target."""
    X, _ = blobs
    return X, X[:, 0] - 0.5 * X[:, 1] + np.sin(X[:, 2])


@pytest.fixture
def stack_sizes(monkeypatch):
    """The number of members in each stack that has trained."""
    sizes, train = [], _local.train_group

    def counted(members, *arguments):
        if members[0].stacked:
            sizes.append(len(members))
        train(members, *arguments)

    monkeypatch.setattr(_local, "train_group", counted)
    return sizes


@pytest.fixture(autouse=True)
def _default_sigint():
    """Let Ctrl-C raise, although a shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
