import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner
from skens.costs import from_attributes, from_embeddings
from tests.helpers import needs_gpu

pytestmark = needs_gpu
RNG = np.random.default_rng(0)
X = RNG.dirichlet(np.full(12, 0.5), size=(60, 3))
Y = X.mean(axis=1).argmax(axis=1)
VECTORS = RNG.normal(size=(12, 4))
SETTINGS = {
    "default": {},
    "dense": {"cost": from_embeddings(VECTORS)},
    "sparse": {"cost": from_embeddings(VECTORS, n_neighbors=4)},
    "multilabel": {"multilabel": True, "classes": range(12, 0, -1)},
    "attributes": {"kernel": from_attributes(RNG.random((5, 12)), likelihood=True)},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    "Combiner", [ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner]
)
@pytest.mark.parametrize("abstains", [False, True])
def test_tensors_stay_on_the_gpu(Combiner, name, abstains):
    values = X.copy()
    values[:5, 0] = np.nan if abstains else values[:5, 0]
    tensor = torch.tensor(values, device="cuda")
    combiner = Combiner(**SETTINGS[name]).fit(tensor)
    for found, expected in [
        (combiner.transform(tensor), combiner.transform(values)),
        (combiner.predict(tensor), combiner.predict(values)),
        (combiner.combine(list(tensor[7])), combiner.transform(values)[7]),
    ]:
        assert found.is_cuda
        assert_allclose(found.cpu().numpy(), expected, atol=1e-9)
    assert len(combiner.transport_plans(tensor)) == 3 - abstains


@pytest.mark.parametrize("name", ["dense", "sparse"])
@pytest.mark.parametrize(
    "options", [{}, {"reg": 1e-4}, {"reg": 0.5, "tol": 1e-4, "max_iter": 999, "reg_m": 1}]
)
def test_float32_arrays_are_combined_on_the_device(name, options):
    combiner = WassersteinCombiner(**SETTINGS[name], **options)
    expected = combiner.fit_transform(X)
    found = combiner.set_params(device="cuda").fit_transform(X.astype(np.float32))
    assert (type(found), found.dtype) == (np.ndarray, np.float32)
    assert_allclose(found, expected, atol=5e-4)


@pytest.mark.parametrize("name", ["default", "sparse"])
def test_tuning_on_the_gpu_leaves_a_model_for_any_machine(name):
    options = {"tune": True, "learn_cost": name == "default", "classes": range(12)}
    expected = WassersteinCombiner(**SETTINGS[name], **options).fit_transform(X, Y)
    combiner = WassersteinCombiner(**SETTINGS[name], **options, device="cuda").fit(X, Y)
    assert_allclose(combiner.transform(X), expected, atol=0.02)
    assert b"cuda" not in pickle.dumps(combiner.set_params(device=None))


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_iterations_never_wait_for_the_host(name):
    tensor, waits = torch.tensor(X, device="cuda"), []
    for max_iter in (2, 40):
        combiner = WassersteinCombiner(**SETTINGS[name], reg=0.5, max_iter=max_iter).fit(X)
        combiner.transform(tensor)
        with pytest.warns(UserWarning, match="ynchroniz") as seen:  # noqa: PT031
            torch.cuda.set_sync_debug_mode("warn")
            try:
                combiner.transform(tensor)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(each.message) for each in seen))
    assert waits[0] == waits[1] > 0
