"""Settings that keep the test suite fast. The fixtures are in tests/conftest.py."""

import gc

from joblib.externals.loky.backend.context import set_start_method

from tests.processes import START_METHOD


def pytest_configure():
    """Collect garbage less often, and fork joblib's workers from a server that has the imports."""
    gc.set_threshold(20_000)
    if START_METHOD == "forkserver":
        set_start_method(START_METHOD, force=True)


def pytest_collection_finish():
    """Exclude the imported modules from later garbage collections."""
    gc.freeze()
