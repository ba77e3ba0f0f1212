"""Files and pickles from a release load in every later version."""

import importlib
import io
import json
import lzma
import os
import pickle
import re
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.preprocessing import StandardScaler

import skens
from skens.io import _format
from tests.io import zoo
from tests.io.fixtures.write import HERE, versions
from tests.io.tools import needs_pickles, read, rewrite

FORMATS = range(1, _format.FORMAT + 1)
RELEASES = {"0.1.0": "965bb28222d7bebc7e4fb18b1cedf29c6d7a1dde"}


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def check(estimators, folder):
    """Check that estimators predict the stored outputs, can be cloned, and can train further."""
    stored = expected(folder)["outputs"]
    assert estimators
    for name, (estimator, data) in estimators.items():
        outputs = zoo.outputs(estimator, data)
        for method, values in stored[name].items():
            if np.asarray(values).dtype.kind == "f":
                tolerance = 2e-2 if name == "bfloat16" else 1e-5  # on another processor
                np.testing.assert_allclose(outputs[method], values, atol=tolerance, err_msg=name)
            else:
                assert outputs[method] == values, name
        assert type(estimator).__name__ in repr(clone(estimator))
        if hasattr(estimator, "partial_fit") and name != "mixed members":
            assert zoo.outputs(estimator.partial_fit(*zoo.DATA[data]), data) != outputs, name


def unpickle(folder):
    with lzma.open(folder / "all.pickle.xz") as file:
        return pickle.load(file)


def write_fixtures_with(commit, checkout):
    """Run a commit's own fixture script under the installed libraries, and return its folder.

    The commit comes from the git repository in $SKENS_REPOSITORY, or else from this checkout.
    CI sets the variable, so that a missing commit is a failure there and never a skip.
    """
    repository = os.environ.get("SKENS_REPOSITORY")
    archive = checkout / "source.zip"
    command = ["git", "archive", f"--output={archive}", commit, "skens", "tests"]
    try:
        subprocess.run(command, cwd=repository or HERE.parents[2], check=True)
    except (OSError, subprocess.CalledProcessError):
        if repository:
            raise
        pytest.skip(f"set SKENS_REPOSITORY to a git clone that has the commit {commit}")
    shutil.unpack_archive(archive, checkout)
    fixtures = checkout / "tests" / "io" / "fixtures"
    for stored in list(fixtures.glob("format-*")):
        shutil.rmtree(stored)
    script = (
        "import os, skens; from tests.io.fixtures import write; "
        "assert os.path.samefile(skens.__path__[0], 'skens'), skens; write.main()"
    )
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run([sys.executable, "-c", script], cwd=checkout, env=environment, check=True)
    (folder,) = fixtures.glob("format-*")
    return folder


@pytest.mark.parametrize("release", RELEASES)
def test_files_and_pickles_written_by_a_release_under_the_installed_libraries(release, tmp_path):
    folder = write_fixtures_with(RELEASES[release], tmp_path)
    assert expected(folder)["versions"] == versions()
    check(unpickle(folder), folder)
    check(skens.load(folder / "own.skens", [zoo.Tied]), folder)
    check(skens.load(folder / "sklearn.skens"), folder)


@pytest.fixture(params=FORMATS)
def stored(request):
    """The folder of a format's committed fixtures."""
    return HERE / f"format-{request.param}"


def test_a_stored_file(stored):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InconsistentVersionWarning)
        check(skens.load(stored / "own.skens", [zoo.Tied]), stored)


# The next two files hold other libraries' private state, so they open only under the versions that
# wrote them. The test of the releases, above, checks the same models under every version.


def test_a_stored_file_with_scikit_learns_estimators(stored):
    if (made_with := expected(stored)["versions"]["scikit-learn"]) != sklearn.__version__:
        pytest.skip(f"the committed file needs scikit-learn {made_with}")
    check(skens.load(stored / "sklearn.skens"), stored)


def test_a_stored_pickle(stored):
    if (made_with := expected(stored)["versions"]) != versions():
        pytest.skip(f"the committed pickle needs {made_with}")
    check(unpickle(stored), stored)


def assert_public(names):
    ours = [name.rpartition(".") for name in names if name.startswith("skens.")]
    assert len(ours) > 24
    for package, _, name in ours:
        assert "._" not in package
        assert name in importlib.import_module(package).__all__


def test_a_file_names_only_public_classes(fitted_zoo, path):
    skens.save(fitted_zoo, path)
    assert_public({node["type"] for node in read(path)[0]["nodes"] if "type" in node})


@needs_pickles
def test_a_pickle_names_only_public_classes(fitted_zoo):
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    estimators = [fitted_zoo, zoo.without_sklearn(), zoo.with_sklearn()]
    pickled = pickle.dumps(estimators)
    Reader(io.BytesIO(pickled)).load()
    assert_public(names)
    assert not re.search(rb"skens(\.\w+)*\._", pickled)  # nor in the pickles that skorch nests


def test_migrations_run_in_turn(path, monkeypatch):
    def step(old, new):
        def rename(document):
            attributes = document["nodes"][0]["attributes"]
            attributes[new] = attributes.pop(old)

        return rename

    skens.save(skens.WassersteinCombiner(reg=0.25), path)
    now = _format.FORMAT
    monkeypatch.setattr(_format, "FORMAT", now + 2)
    monkeypatch.setattr(_format, "MIGRATIONS", {now: step("reg", "b"), now + 1: step("b", "blur")})
    assert skens.load(path).blur == 0.25


def test_every_older_format_has_its_migration():
    assert sorted(_format.MIGRATIONS) == list(FORMATS[:-1])


def test_a_parameter_that_was_added_since_gets_its_default(fitted_zoo, path):
    def forget(document):
        for node in document["nodes"]:
            for name in ("mixed_precision", "use_caching", "lr_schedule", "floatfmt"):
                node.get("attributes", {}).pop(name, None)

    skens.save(fitted_zoo["VotingClassifier"][0], path)
    rewrite(path, forget)
    loaded = skens.load(path).partial_fit(zoo.X, zoo.TEXT)
    assert loaded.get_params()["mixed_precision"] is False
    assert loaded.estimators_[0].use_caching == loaded.estimators_[0].lr_schedule == "auto"


def test_a_file_holds_no_internals_of_torch_or_pandas(fitted_zoo, path):
    skens.save([fitted_zoo["net"], zoo.FRAME], path)
    assert not re.search(r"hooks|pandas\.|torch\.nn\.modules", json.dumps(read(path)[0]["nodes"]))


def test_safetensors_reads_the_weights_by_name(fitted_zoo, path):
    model, _ = fitted_zoo["VotingClassifier"]
    skens.save(model, path)
    weight = read(path)[1]["estimators_[1].module_.layers.0.weight"]
    assert torch.equal(weight, model.estimators_[1].module_.layers[0].weight)


def test_another_scikit_learn_version_warns(path):
    skens.save(StandardScaler().fit(zoo.X), path)
    rewrite(path, lambda document: document["nodes"][0]["attributes"].update(_sklearn_version="1"))
    with pytest.warns(InconsistentVersionWarning, match="StandardScaler from version 1 "):
        skens.load(path)
