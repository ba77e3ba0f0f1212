import pytest

import skens
from benchmarks.flats import flats
from skens.nets import _defaults


@pytest.fixture
def table():
    """300 flats with an id, a date as text, categories, gaps, a boolean and remarks; and rents."""
    X = flats(300)
    return X, X.pop("rent")


@pytest.fixture(scope="session")
def fitted():
    """A briefly trained ensemble, and its table."""
    X = flats(300)
    y = X.pop("rent")
    net = skens.NetRegressor(max_epochs=4)
    return skens.VotingRegressor(net, 2, random_state=0).fit(X, y), X


@pytest.fixture
def short(monkeypatch):
    """Nets with `max_epochs="auto"` take at most 30 steps."""
    monkeypatch.setattr(_defaults, "steps", lambda *_, **__: 30)
