import pytest

import skens
from tests.io import zoo


@pytest.fixture(scope="session")
def fitted_zoo():
    """All of the zoo, fitted. No test may change it."""
    return zoo.fitted(zoo.without_sklearn() | zoo.with_sklearn())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.skens"


@pytest.fixture
def again(path):
    """Save something, and load it."""

    def round_trip(value, trusted=None):
        skens.save(value, path)
        return skens.load(path, trusted=trusted)

    return round_trip
