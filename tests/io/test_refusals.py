"""Files that are not opened, and estimators that are not saved."""

import errno
import functools
import os
import pickle
import sys
import zipfile

import joblib
import pytest
import safetensors.torch
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import PrintLog
from torch import nn

import skens
from skens.io import LoadError, _container, _format
from tests.io import zoo
from tests.io.tools import read, rewrite


@pytest.fixture
def saved(path):
    skens.save(skens.ArithmeticCombiner().fit(zoo.TABLE), path)
    return path


def refused(path, cause, **options):
    with pytest.raises(LoadError, match=cause) as caught:
        skens.load(path, **options)
    assert str(path) in str(caught.value)
    return caught.value


def test_a_truncated_file_is_rejected_at_any_length(saved):
    whole = saved.read_bytes()
    for length in [*range(200), *range(200, len(whole), 7)]:
        saved.write_bytes(whole[:length])
        refused(saved, "cut short" if length > 8 else "not a skens file" if length else "empty")


def test_a_change_to_any_byte_is_detected(saved):
    whole = saved.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for place in range(len(whole)):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        refused(saved, "checksum" if place >= header else "damaged|cut short")
    saved.write_bytes(whole + b"\n")
    refused(saved, "checksum")


def _zip(value, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("schema.json", "{}")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda value, path: path.write_bytes(pickle.dumps(value)), "pickle"),
        (joblib.dump, "joblib"),
        (functools.partial(joblib.dump, compress=3), "joblib"),
        (torch.save, "torch.save"),
        (_zip, "zip archive"),
        (safetensors.torch.save_file, "safetensors file that skens.save did not write"),
        (lambda value, path: path.write_text("a,b\n1,2\n"), "not a skens file"),
        (lambda value, path: path.mkdir(), "folder"),
    ],
)
def test_a_foreign_file(write, cause, path):
    write({"weight": torch.ones(2)}, path)
    refused(path, cause)


def test_a_newer_file(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_format, "FORMAT", 99)
        later.setattr(_container, "__version__", "7.0")
        skens.save(skens.ArithmeticCombiner(), path)
    refused(path, r"format 99, from a newer skens \(7.0\).*Upgrade skens")


def test_a_newer_skens_with_the_same_format(saved):
    rewrite(saved, lambda document: document["versions"].update(skens="70.0"))
    with pytest.warns(UserWarning, match=r"model.skens was saved by skens 70.0"):
        skens.load(saved)


def test_bad_arguments(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.skens"):
        skens.load(tmp_path / "none.skens")
    with pytest.raises(FileNotFoundError, match=r"absent.model\.skens'"):
        skens.save(skens.ArithmeticCombiner(), tmp_path / "absent" / "model.skens")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        skens.save(skens.ArithmeticCombiner(), tmp_path)
    with pytest.raises(TypeError, match=r"save\(estimator, "):
        skens.save(saved, skens.ArithmeticCombiner())
    for trusted in (True, [nn.ReLU()], zoo.layers()):
        with pytest.raises(TypeError, match=r"trusted=\[MyModule\]"):
            skens.load(saved, trusted=trusted)


def double(X):
    return 2 * X


def test_the_error_lists_what_to_trust(path):
    skens.save(make_pipeline(FunctionTransformer(double), zoo.net(module=zoo.Tied)), path)
    names = ["tests.io.test_refusals.double", "tests.io.zoo.Tied"]
    assert refused(path, "not trusted.*double.*Tied.*trusted=").untrusted == names
    assert refused(path, "not trusted", trusted=[double]).untrusted == names[1:]
    for trusted in (names, [double, zoo.Tied], {double, names[1]}):
        pipe = skens.load(path, trusted=trusted)
        assert (pipe[0].func, pipe[1].module) == (double, zoo.Tied)
    with pytest.raises(ImportError, match=r"'nowhere\.Tied', which can't be imported"):
        skens.load(path, trusted=[double, "nowhere.Tied"])


def _class(module, name="Net"):
    return type(name, (nn.Module,), {"__module__": module})


def test_a_class_that_has_moved_or_been_renamed(path):
    skens.save([_class("__main__")()], path)
    moved, renamed = _class("models"), _class("models", "Other")
    assert type(skens.load(path, trusted=[moved])[0]) is moved
    refused(path, "__main__.Net", trusted=[renamed])
    assert type(skens.load(path, trusted={"__main__.Net": renamed})[0]) is renamed


def test_classes_of_one_name_are_never_mixed_up(path):
    first, second = _class("a"), _class("b")
    skens.save([first, second], path)
    assert skens.load(path, trusted=[second, first]) == [first, second]
    refused(path, r"\['b.Net'\]", trusted=[first])
    refused(path, r"\['a.Net', 'b.Net'\]", trusted=[_class("c")])
    with pytest.raises(TypeError, match=r"estimator\[1\].*second class or function called a.Net"):
        skens.save([first, _class("a")], path)


def by_hand(path, *nodes):
    rewrite(path, lambda document: document.update(root=[0], nodes=list(nodes)))
    return path


def test_an_untrusted_callable_is_not_called(saved, tmp_path):
    mark = tmp_path / "mark"
    by_hand(saved, {"kind": "call", "type": "os.mkdir", "arguments": [str(mark)]})
    assert refused(saved, "not trusted").untrusted == ["os.mkdir"]
    assert not mark.exists()
    skens.load(saved, trusted=["os.mkdir"])  # which shows that the file was sound
    assert mark.exists()


def test_nothing_is_imported_because_a_file_names_it(saved, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Net: ...")
    monkeypatch.syspath_prepend(tmp_path)
    refused(by_hand(saved, {"kind": "object", "type": "planted.Net"}), "planted.Net")
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        "builtins.eval",
        "builtins.getattr",
        "builtins.open",
        "torch.load",
        "numpy.load",
        "torch.nn.functional.torch",
        "torch.nn.functional.handle_torch_function",
        "skorch.NeuralNet.load_params",
        "skens.io.load",
        "sklearn.pipeline.deepcopy",
        "sklearn.datasets.fetch_openml",
        "skens._training._adapter.NetAdapter",
    ],
)
def test_an_allowlisted_package_does_not_allow_all_of_its_names(name, saved):
    assert refused(by_hand(saved, {"kind": "name", "type": name}), "trusted").untrusted == [name]


def test_allowlisted_code_is_not_called_while_loading(saved, capsys):
    say = {"kind": "name", "type": "builtins.print"}
    refused(by_hand(saved, {"kind": "call", "type": "builtins.print"}), "would call builtins.print")
    net = {"kind": "object", "type": "skorch.NeuralNet"}
    refused(by_hand(saved, net | {"attributes": {"__deepcopy__": [1]}}, say), "__deepcopy__")
    method = {"kind": "own method", "parts": {"of": [1], "name": "load_params"}}
    refused(by_hand(saved, method, net), "method load_params")
    by_hand(  # an optimizer's __setstate__ calls a method of its defaults
        saved,
        {"kind": "object", "type": "torch.optim.SGD", "attributes": {"defaults": [1]}},
        {"kind": "object", "type": "torch.nn.Identity", "attributes": {"setdefault": [2]}},
        {
            "kind": "partial",
            "parts": {"func": [3], "args": [4], "keywords": None, "attributes": None},
        },
        say,
        {"kind": "tuple", "items": ["called"]},
    )
    refused(saved, "would call a function")
    assert not capsys.readouterr().out


def test_skorch_is_never_handed_a_pickle(saved):
    stored = {"kind": "bytes", "parts": {"hex": pickle.dumps({"unpickled": True}).hex()}}
    state = {"device": "cpu", "__cuda_dependent_attributes__": [1]}
    by_hand(saved, {"kind": "object", "type": "skorch.NeuralNet", "attributes": state}, stored)
    assert not hasattr(skens.load(saved), "unpickled")


def test_a_view_outside_its_memory(path):
    skens.save(torch.ones(2), path)

    def widen(document):
        next(n for n in document["nodes"] if n.get("items") == [2])["items"] = [2000]

    rewrite(path, widen)
    refused(path, "out of bounds")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (
            make_pipeline(FunctionTransformer(lambda X: X), zoo.voting()),
            r"estimator.steps\[0\]\[1\].func: it is a lambda.*with def",
        ),
        (
            zoo.voting(zoo.net(callbacks=[PrintLog(sink=sys.__stdout__)])),
            r"estimator.estimator.callbacks\[0\].sink: it is an open file",
        ),
        (PrintLog(sink=[].append), r"estimator.sink: it is <built-in method append"),
        (zoo.net(module__rows=(n for n in ())), r"estimator.module__rows: .*generator"),
        (nn.Sequential(nn.Linear(1, 1, device="meta")), r"estimator.0.weight: .*kind of tensor"),
    ],
)
def test_the_error_for_an_unstorable_value_gives_its_path(estimator, message, saved):
    before = saved.read_bytes()
    with pytest.raises(TypeError, match=f"^Can't save {message}"):
        skens.save(estimator, saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_no_other(error, saved, monkeypatch):
    def fail(descriptor):
        raise error

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        skens.save(zoo.layers(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_that_is_replaced_while_it_is_read(saved, monkeypatch):
    real = safetensors.safe_open

    def replace_first(*args, **options):
        monkeypatch.undo()
        skens.save("the newer one", saved)
        return real(*args, **options)

    monkeypatch.setattr(safetensors, "safe_open", replace_first)
    assert skens.load(saved) == read(saved)[0]["root"] == "the newer one"


def test_saving_an_exported_module_points_to_torch_export(path):
    module = skens.ArithmeticCombiner().fit(zoo.TABLE).to_torch()
    with pytest.raises(TypeError, match=r"from to_torch.*torch\.export\.save"):
        skens.save(module, path)
