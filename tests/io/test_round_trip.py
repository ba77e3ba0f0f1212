"""Saving and loading restores the whole state."""

import collections
import copy
import dataclasses
import datetime as dt
import enum
import functools
import io
import json
import pathlib
import pickle
import re
import types

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import calibration, ensemble, linear_model, preprocessing, svm
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline
from skorch import NeuralNetClassifier, callbacks
from skorch.dataset import Dataset
from skorch.exceptions import DeviceWarning
from skorch.helper import predefined_split
from skorch.history import History
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler

import skens
from tests import processes
from tests.helpers import ESTIMATORS, needs_gpu, weights_of
from tests.io import zoo
from tests.io.tools import assert_same, needs_pickles, read, rewrite

KINDS = [*zoo.without_sklearn(), *zoo.with_sklearn()]
IN_A_NEW_PROCESS = """
import json, sys, skens, torch
from tests.io import zoo

events = set()
sys.addaudithook(lambda event, arguments: events.add(event))
torch.set_num_threads(int(sys.argv[2]))
loaded = skens.load(sys.argv[1], trusted=["tests.io.zoo.Tied"])
assert "open" in events and "pickle.find_class" not in events
print(json.dumps({name: zoo.outputs(*each) for name, each in loaded.items()}))
"""


def test_the_zoo_has_every_estimator(fitted_zoo):
    assert set(ESTIMATORS) <= {type(estimator) for estimator, _ in fitted_zoo.values()}


def test_a_new_process_predicts_the_same_and_unpickles_nothing(fitted_zoo, path):
    skens.save(fitted_zoo, path)
    printed = processes.run_script(IN_A_NEW_PROCESS, path, torch.get_num_threads())
    assert json.loads(printed) == {name: zoo.outputs(*each) for name, each in fitted_zoo.items()}


@pytest.mark.parametrize("name", KINDS)
def test_the_whole_state_is_restored(name, fitted_zoo, again):
    estimator, _ = fitted_zoo[name]
    loaded = again(estimator, trusted=[zoo.Tied] if name == "tied weights" else None)
    assert_same(estimator, loaded)
    assert loaded.get_params().keys() == estimator.get_params().keys()
    assert type(clone(loaded)) is type(estimator)


def test_unfitted_estimators(again):
    unfitted = [zoo.without_sklearn(), zoo.with_sklearn(), [cls() for cls in ESTIMATORS]]
    loaded = again(unfitted, trusted=zoo.Tied)
    assert_same(unfitted, loaded)
    pair = [kinds[0]["skorch members"][0].fit(zoo.X, zoo.TEXT) for kinds in (unfitted, loaded)]
    assert zoo.outputs(pair[0], "classes") == zoo.outputs(pair[1], "classes")


@pytest.mark.parametrize(
    "name",
    [name for name, (each, _) in zoo.without_sklearn().items() if hasattr(each, "partial_fit")],
)
def test_training_continues_identically_after_loading(name, again):
    estimator, data = zoo.without_sklearn()[name]
    loaded = again(estimator.fit(*zoo.DATA[data]), trusted=[zoo.Tied])
    before = zoo.outputs(estimator, data)
    after = [zoo.outputs(each.partial_fit(*zoo.DATA[data]), data) for each in (estimator, loaded)]
    assert after[0] == after[1] != before


@pytest.mark.parametrize("name", ["BaggingClassifier", "SnapshotEnsembleRegressor"])
def test_a_warm_start_adds_the_same_members(name, again):
    estimator, data = zoo.without_sklearn()[name]
    pair = (estimator.fit(*zoo.DATA[data]), again(estimator))
    for each in pair:
        each.set_params(warm_start=True, n_estimators=3).fit(*zoo.DATA[data])
    assert len(pair[1].estimators_) == 3
    assert zoo.outputs(pair[0], data) == zoo.outputs(pair[1], data)


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.LRScheduler(),
        callbacks.LRScheduler(lr_scheduler.ReduceLROnPlateau, patience=0),
        callbacks.LRScheduler(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=0.2, step_every="batch"),
        callbacks.Initializer("*.bias", fn=functools.partial(nn.init.constant_, val=0.5)),
        callbacks.Unfreezer("*", at=2),
        callbacks.BatchScoring("accuracy"),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_a_plain_skorch_net_with_callbacks(callback, again):
    X, y = zoo.DATA["numbers"]
    net = NeuralNetClassifier(
        zoo.layers(),
        criterion=nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0])),
        max_epochs=2,
        verbose=0,
        train_split=predefined_split(Dataset(X[:6], y[:6])),
        callbacks=[copy.deepcopy(callback)],
    ).fit(X, y)
    loaded = again(net)
    assert loaded.module is loaded.module_
    assert loaded.history == net.history
    assert torch.equal(*(weights_of(each.partial_fit(X, y)) for each in (net, loaded)))
    assert loaded.set_params(lr=0.5).optimizer_.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), (2, 2, 3, 3)),
        (lambda: nn.LSTM(3, 2, bidirectional=True), (4, 2, 3)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 3, activation="gelu"), (3, 2, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 3, activation=nn.Tanh()), (3, 2, 4)),
        (lambda: nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()), (3, 4)),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 2)), (3, 4)),
        (lambda: parametrizations.spectral_norm(nn.Linear(4, 2)), (3, 4)),
        (lambda: parametrizations.weight_norm(nn.GRU(4, 2), "weight_hh_l0"), (3, 4)),
        (lambda: copy.deepcopy(parametrizations.weight_norm(nn.Linear(4, 2))), (3, 4)),
        (lambda: parametrizations.orthogonal(nn.Linear(4, 2)), (3, 4)),
    ],
)
def test_torch_layers_need_no_trust(make, shape, again):
    module, X = make().eval(), torch.randn(shape)
    results = []
    for each in (again(module), module):
        torch.manual_seed(0)
        results.append((each(X), each.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_compiled_module_is_saved_as_the_module_inside(again):
    loaded = again(torch.compile(zoo.layers(), backend="eager"))
    assert type(loaded) is nn.Sequential
    assert_same(loaded.state_dict(), zoo.layers().state_dict())


@pytest.mark.parametrize(
    "steps",
    [
        [preprocessing.SplineTransformer(), SelectKBest(k=3), linear_model.SGDClassifier()],
        [preprocessing.QuantileTransformer(n_quantiles=5), svm.SVC()],
        [preprocessing.TargetEncoder(), ensemble.GradientBoostingClassifier(n_estimators=2)],
        [calibration.CalibratedClassifierCV(zoo.voting(), method="isotonic", cv=2)],
    ],
    ids=lambda steps: type(steps[0]).__name__,
)
def test_scikit_learn_steps_need_no_trust(steps, again, tmp_path):
    pipe = make_pipeline(*steps, memory=joblib.Memory(tmp_path / "cache", verbose=0))
    pipe.fit(zoo.X, zoo.TEXT)
    assert zoo.outputs(again(pipe), "classes") == zoo.outputs(pipe, "classes")


def test_text_with_a_word_that_looks_special(again):
    texts = ["def __init__ self", "a call to __init__", "plain words"] * 12
    pipe = make_pipeline(TfidfVectorizer(), zoo.voting()).fit(texts, zoo.TEXT)
    assert np.array_equal(again(pipe).predict_proba(texts), pipe.predict_proba(texts))


_DAYS = pd.date_range("2020-03-07", periods=3, tz="UTC")
VALUES = [
    [None, True, 10**30, -0.0, float("nan"), float("inf"), "\ud800é", b"\0", 1j, ..., (), [[0]]],
    [{1: 2, (1, "a"): 3, None: 4}, {1, 2}, frozenset("a"), range(3), slice(1, None), bytearray(2)],
    [collections.Counter("aab"), collections.deque([1], 2), collections.defaultdict(list, a=[1])],
    [pathlib.Path("a/b"), re.compile("a", re.I), types.SimpleNamespace(a=1), dt.date(2020, 1, 2)],
    [np.float32(0.1), np.int8(3), np.str_(""), np.True_, np.datetime64("2020"), np.uint64(2**63)],
    [np.zeros((0, 3)), np.array(2.0), np.arange(12)[::-2], np.arange(3, dtype=">i4"), np.float64],
    [np.array(["a", "bc"]), np.array([[1], "a", None], object), np.broadcast_to(1.0, (2, 2))],
    [np.zeros(2, np.dtype([("a", "i1"), ("b", "f8", 2)], align=True)), np.ones(2, "c16")],
    [np.ma.array([1.0, 2.0], mask=[0, 1]), np.array([1], "m8[s]"), np.random.RandomState(0)],
    [sparse.csr_matrix(([0.0], [1], [0, 1])), sparse.coo_array(np.eye(2)), sparse.eye(2)],
    [torch.ones(2, dtype=dtype) for dtype in (torch.half, torch.bool, torch.cdouble, torch.uint16)],
    [torch.empty(0, 2), torch.tensor(1), torch.ones(1).expand(3), torch.arange(9.0)[2::3]],
    [torch.eye(2).to_sparse(), torch.Size([1]), torch.device("cpu"), torch.tensor([1j]).conj()],
    [zoo.FRAME, pd.concat({"p": zoo.NAMED, "q": zoo.NAMED}, axis=1), pd.DataFrame()],
    [pd.DataFrame([["a", 1, 0.5]], columns=list("xxy")), pd.DataFrame([["a"]], dtype=object)],
    [pd.Series([1, None], ["a", "b"], "Int64", "n"), pd.Series(["a", None], dtype="string")],
    [pd.Series(pd.cut([1, 2], 2)), pd.Series(_DAYS, _DAYS), pd.Index([(1, 2), "a"], dtype=object)],
    [pd.period_range("2020", periods=2, freq="M"), pd.CategoricalIndex(["b", "a"]), pd.NaT],
]


@pytest.mark.parametrize("values", VALUES)
def test_values(values, again):
    assert_same(values, again(values))


def test_random_generators_keep_their_state(again):
    pair = [np.random.default_rng(1), torch.Generator().manual_seed(1)]
    pair[0].random(), torch.rand(1, generator=pair[1])
    draws = [(a.random(), torch.rand(1, generator=b)) for a, b in (again(pair), pair)]
    assert draws[0] == draws[1]


def test_shared_objects_stay_shared(again):
    loop, array, tied = [], np.asfortranarray(np.ones((2, 3))), zoo.Tied()
    loop.append((loop, array, array, tied))
    ((inner, first, second, tied),) = loop = again(loop, trusted=[zoo.Tied])
    assert inner is loop
    assert first is second
    assert first.flags.f_contiguous
    assert first.flags.writeable
    assert tied.second.weight is tied.first.weight
    tied.first.weight.data[0, 1] = 7
    assert tied.third.weight[1, 0] == 7


def test_user_defined_classes(again):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Key:
        size: int

    class Hooked(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.register_forward_hook(self.double_it)

        def double_it(self, module, X, output):
            return 2 * output

    class Rebuilt:
        def __getstate__(self):
            return [self.scaler]

        def __setstate__(self, state):
            self.scaler, self.mean = state[0], state[0].mean_

    Mode, Pair = enum.Enum("Mode", "ON OFF"), collections.namedtuple("Pair", "a b")
    rebuilt, hooked = Rebuilt(), Hooked()
    rebuilt.scaler = preprocessing.StandardScaler().fit([[3.0]])
    values = [{Key(2): Mode.OFF}, Pair(1, [2]), rebuilt, hooked]
    loaded = again(values, trusted=[Key, Hooked, Rebuilt, Mode, Pair])
    assert loaded[:2] == values[:2]
    assert loaded[2].mean == 3
    assert loaded[3](torch.ones(1)) == hooked(torch.ones(1))


def test_a_long_history_is_stored_in_columns(again, path):
    batches = [{"train_loss": 1 / n, "train_batch_size": n} for n in range(1, 2000)]
    batches += [{"valid_loss": float("nan")}, {}, {"valid_loss": np.float32(2), "extra": [1]}]
    history = History({"epoch": n, "batches": copy.deepcopy(batches)} for n in range(3))
    assert_same(history, again(history))
    assert len(read(path)[0]["nodes"]) < 100


def _as_if_from_a_gpu(document):
    for node in document["nodes"]:
        for holder in (node, node.get("attributes", {})):
            if holder.get("device") == "cpu":
                holder["device"] = "cuda:63"
        if "capturable" in node.get("keys", ()):
            node["values"][node["keys"].index("capturable")] = True


def test_a_file_from_a_gpu_predicts_and_trains_on_the_cpu(path):
    member = zoo.net(callbacks=[callbacks.LRScheduler("StepLR", step_size=1)])
    combiner = skens.WassersteinCombiner(device="cpu")
    model = zoo.voting(member, combiner=combiner, device="cpu").fit(zoo.X, zoo.TEXT)
    skens.save(model, path)
    rewrite(path, _as_if_from_a_gpu)
    with pytest.warns(DeviceWarning, match="model.skens was saved with device cuda:63"):
        loaded = skens.load(path)
    assert loaded.device == loaded.estimators_[0].device == loaded.combiner_.device == "cpu"
    assert zoo.outputs(loaded, "classes") == zoo.outputs(model, "classes")
    after = [zoo.outputs(each.partial_fit(zoo.X, zoo.TEXT), "classes") for each in (model, loaded)]
    assert after[0] == after[1]


@needs_gpu
def test_a_model_returns_to_its_gpu(again):
    model = zoo.voting(device="cuda").fit(zoo.X, zoo.TEXT)
    loaded = again(model)
    assert next(loaded.estimators_[0].module_.parameters()).is_cuda
    assert zoo.outputs(loaded, "classes") == zoo.outputs(model, "classes")


@needs_pickles
def test_pickle_and_joblib_take_a_loaded_model(fitted_zoo, again):
    loaded, buffer = again(fitted_zoo, trusted=[zoo.Tied]), io.BytesIO()
    joblib.dump(loaded["grid search"], buffer)
    buffer.seek(0)
    assert zoo.outputs(*joblib.load(buffer)) == zoo.outputs(*fitted_zoo["grid search"])
    for name, each in pickle.loads(pickle.dumps(loaded)).items():
        assert zoo.outputs(*each) == zoo.outputs(*fitted_zoo[name]), name
