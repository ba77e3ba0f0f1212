import numpy as np
import pytest

from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner


@pytest.fixture(
    params=[ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner]
)
def Combiner(request):
    return request.param


@pytest.fixture
def proba():
    """Three members' probabilities of four labels, for 40 rows."""
    return np.random.default_rng(0).dirichlet(np.full(4, 0.5), size=(40, 3))


@pytest.fixture
def table(proba):
    return proba.reshape(40, 12)
