"""Bad input is named before any training, and nothing is lost or changed by it."""

import copy
import inspect
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from skorch.callbacks import EarlyStopping, EpochScoring
from skorch.dataset import ValidSplit
from skorch.history import History

import skens
from skens import NetClassifier, NetRegressor, VotingClassifier
from tests import processes
from tests.helpers import ENSEMBLES, Net, classifier, regressor

BAD = {
    "estimator": ["mlp", 3],
    "n_estimators": [0, 2.5, "3"],
    "reinitialize": [3, []],
    "vectorize": ["yes"],
    "share_batches": ["yes"],
    "warm_start": ["no"],
    "device": ["gpu", "cuda:99", []],
    "mixed_precision": ["bf16"],
    "predict_dtype": ["float16", None],
    "n_jobs": [0, 1.5],
    "random_state": ["seed", -1],
    "checkpoint_dir": [True, "", __file__],
    "verbose": [-1, "yes"],
    "cv": [1, 500, True, [1, 2], [([0], [999])], GroupKFold(2)],
    "refit": ["no"],
    "class_weight": ["balance", {0: "a"}, {7: 1}, {0: -1}, np.ones(3)],
    "combiner": ["mean", skens.GeometricCombiner],
    "final_estimator": ["logistic"],
    "bootstrap": ["no"],
    "max_samples": [0, 1.5],
    "resample": ["batches"],
    "oob_score": ["yes"],
    "epsilon": [-1, 8, np.nan],
    "clip": [(1, 0), 1],
    "cycle": [0, 1.5],
    "lr_max": [0],
    "lr_min": [-1, 5],
    "shrinkage_rate": [0, 2],
    "n_iter_no_change": [0],
    "validation_fraction": [1, "0.1"],
    "tol": [-1, np.inf],
    "module": ["mlp", None, LogisticRegression(), torch.nn.Linear],
    "encode": ["yes"],
    "criterion": ["mse", None, torch.nn.functional.cross_entropy],
    "optimizer": ["adam", torch.optim.Adam(Net().parameters())],
    "lr": ["0.1", -1],
    "lr_schedule": ["cosin"],
    "max_epochs": [-1, 2.5],
    "batch_size": [0, "all"],
    "train_split": [0.2, ValidSplit],
    "variance_factor": [0, "large"],
    "classes": [[0, 1], "abc"],
    "iterator_train": [3],
    "iterator_valid": [3],
    "dataset": ["rows"],
    "callbacks": ["early", [3]],
    "predict_nonlinearity": ["softmax"],
    "compile": ["yes"],
    "use_caching": ["no"],
    "torch_load_kwargs": [3],
    "distribution": ["gaussian"],
    "scale_target": ["yes"],
    "early_stopping": ["yes"],
    "max_bins": [-1, 2.5],
    "scale_penalty": [-1, "high"],
    "levels": [[0.5, 2], "all"],
}


@pytest.fixture
def untrained(monkeypatch):
    """Call this, and any training from then on fails the test."""
    return lambda: monkeypatch.setattr(History, "new_epoch", lambda _: pytest.fail("it trained"))


def small(cls):
    if cls not in ENSEMBLES:
        return cls(max_epochs=1, optimizer__weight_decay=0)
    return cls((classifier if is_classifier(cls()) else regressor)(max_epochs=1), 2)


@pytest.mark.parametrize("cls", [*ENSEMBLES, NetClassifier, NetRegressor])
def test_every_parameter_is_checked_and_the_earlier_fit_stays(cls, blobs, untrained):
    fitted = small(cls).fit(*blobs)
    expected = fitted.predict(blobs[0])
    untrained()
    for name in inspect.signature(cls).parameters.keys() - {"kwargs"}:
        for value in BAD[name]:
            good, vars(fitted)[name] = vars(fitted)[name], value
            with pytest.raises((TypeError, ValueError), match=name):
                fitted.fit(*blobs)
            vars(fitted)[name] = good
            assert_array_equal(fitted.predict(blobs[0]), expected)


@pytest.mark.parametrize("wrap", [lambda net: net, VotingClassifier])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0.1}, "Did you mean 'lr'"),
        ({"max_epoch": 3}, "Did you mean 'max_epochs'"),
        ({"hidden_sizes": (8,)}, "Did you mean 'module__hidden_sizes'"),
        ({"module__hidden_size": (8,)}, "Did you mean 'hidden_sizes'"),
        ({"optimizer__momentum": 0.9}, "optimizer__momentum is not valid, since optimizer=AdamW"),
        ({"iterator_train__shufle": True}, "Did you mean 'shuffle'"),
        ({"callbacks": EarlyStopping()}, "Give a list of skorch callbacks"),
        ({"predict_nonlinearity": "softmax"}, "predict_nonlinearity='softmax'"),
    ],
)
def test_invalid_net_options_are_refused(blobs, untrained, wrap, options, message):
    untrained()
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(NetClassifier(**options)).fit(*blobs)


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [("stop", None)]},
        {"lr": None, "optimizer__lr": 0.03},
        {"batch_size": None, "iterator_train__batch_size": 32, "iterator_valid__batch_size": 32},
        {
            "callbacks": [
                EpochScoring("accuracy", on_train=True, name="valid_acc"),
                EarlyStopping("valid_acc"),
            ]
        },
    ],
)
def test_what_skorch_takes_is_not_refused(blobs, options):
    assert VotingClassifier(classifier(**options), 2).fit(*blobs).score(*blobs) > 0.9


def test_sorted_targets_are_not_mistaken_for_divergence(plane):
    y = np.r_[np.zeros(32), np.full(88, 30.0)]
    net = regressor(iterator_train__shuffle=False, lr=1e-4)
    member = skens.VotingRegressor(net, 1).fit(plane[0], y).estimators_[0]
    assert member.history[-1, "train_loss"] > 100 * member.history[0, "batches", 0, "train_loss"]


def test_a_regressor_with_a_classifiers_criterion(plane):
    with pytest.raises(ValueError, match="criterion=CrossEntropyLoss is for classes"):
        NetRegressor(criterion=torch.nn.CrossEntropyLoss).fit(*plane)


def test_nan_in_a_dataset(blobs):
    whole = torch.utils.data.TensorDataset(
        *map(torch.tensor, (with_value(blobs[0], np.nan), blobs[1]))
    )
    dataset = torch.utils.data.Subset(whole, range(120))
    ensemble = VotingClassifier(classifier(), 2).fit(*blobs)
    with pytest.raises(ValueError, match="NaN for item 1 of X"):
        ensemble.predict(dataset)
    with pytest.raises(ValueError, match="If the Dataset X gives NaN"):
        ensemble.fit(dataset)


def with_value(values, value):
    values = np.array(values, dtype=float)
    values.flat[7] = value
    return values


def frame(X, **more):
    return pd.DataFrame(X, columns=list("abcdef")).assign(**more)


DATA = {
    r"NaN, first in row 1, column 1.*SimpleImputer": lambda X, y: (with_value(X, np.nan), y),
    "infinity, first in row 1, column 'b'": lambda X, y: (frame(with_value(X, -np.inf)), y),
    r"1e\+300, which is infinite in.*float32": lambda X, y: (with_value(X, 1e300), y),
    r"\['city', 'day'\] of X are not numbers": lambda X, y: (
        frame(X, city="Oslo", day=pd.Timestamp(0)),
        y,
    ),
    "rows of X differ in shape": lambda X, y: ([[1, 2], [3]], [0, 1]),
    "NaN, first in row 0, column 'g'": lambda X, y: (frame(X, g=[pd.NA, 1] * 60), y),
    "y holds times": lambda X, y: (X, y.astype("timedelta64[s]")),
    "masked values": lambda X, y: (X, np.ma.masked_equal(y, 2)),
    "several inputs as a dict": lambda X, y: ([X, X], y),
    "X has 0 sample": lambda X, y: (X[:0], y[:0]),
    "X is a str": lambda X, y: ("table.csv", y),
    "120 and 119": lambda X, y: (X, y[1:]),
    "only one class": lambda X, y: (X, 0 * y),
    "y contains NaN.*drop the rows": lambda X, y: (X, with_value(y, np.nan)),
    "continuous values.*regressor": lambda X, y: (X, y + 0.5),
    r"types \['NoneType', 'str'\]": lambda X, y: (X, ["a", "b", None] * 40),
    "sample_weight gives the weights": lambda X, y: (X, y, ["a"] * 120),
    "sample_weight gives weights from -1": lambda X, y: (X, y, y - 1),
    "sample_weight has shape": lambda X, y: (X, y, [1, 2]),
    "groups has shape": lambda X, y: (X, y, None, [1, 2]),
    "groups=.* has missing values": lambda X, y: (X, y, None, with_value(y, np.nan)),
}


@pytest.mark.parametrize("cls", [VotingClassifier, NetClassifier])
@pytest.mark.parametrize("message", DATA)
def test_bad_data(cls, message, blobs, untrained):
    fitted = small(cls).set_params(**{} if cls in ENSEMBLES else {"encode": False}).fit(*blobs)
    expected = fitted.predict_proba(blobs[0])
    untrained()
    with pytest.raises((TypeError, ValueError), match=message):
        fitted.fit(*DATA[message](*blobs))
    assert_array_equal(fitted.predict_proba(blobs[0]), expected)


@pytest.mark.parametrize("name", ["id", "Unnamed: 0", "customer_id", "label"])
def test_an_id_or_the_target_left_in_a_table(blobs, name):
    X, y = frame(blobs[0], store_id=np.arange(120) % 7), pd.Series(blobs[1], name="label")
    X[name] = y if name == "label" else np.arange(120)[::-1]
    with pytest.warns(UserWarning, match=f"The column {name!r} of X .* drop it") as seen:
        small(NetClassifier).fit(X, y)
    assert len(seen) == 1


def test_labels_that_differ_only_in_case_or_spaces(blobs):
    X, y = blobs
    small(NetClassifier).fit(X, np.array(["a", "A", "b"])[y])
    with pytest.warns(UserWarning, match="'STAY ' and 'stay' differ only in case"):
        small(NetClassifier).fit(X, np.array(["stay", "STAY ", "go"])[y])


def test_a_net_prints_inside_another_estimator():
    expected = "VotingClassifier(estimator=NetClassifier(lr=0.1), n_estimators=3)"
    assert repr(VotingClassifier(NetClassifier(lr=0.1), 3)) == expected


def test_parts_that_the_default_module_would_misread(blobs):
    X, y = blobs
    table = frame(X)
    ensemble = VotingClassifier(small(NetClassifier), 2).fit({"u": X[:, :2], "v": table}, y)
    for other in ({"u": X[:, :2], "a": table}, {"u": X, "v": X[:, :2]}):
        with pytest.raises(ValueError, match="rows of X have the shape"):
            ensemble.predict(other)
    with pytest.raises(ValueError, match=r"X\['v'\] has the columns \['f', 'e'"):
        ensemble.predict({"u": X[:, :2], "v": table.iloc[:, ::-1]})


@pytest.mark.parametrize(
    "options",
    [
        {"combiner": LogisticRegression(C=-1)},
        {"estimator": [("net", classifier()), ("linear", LogisticRegression(C=-1))]},
    ],
)
def test_invalid_sklearn_parameters_raise_before_the_nets_train(blobs, untrained, options):
    untrained()
    with pytest.raises(ValueError, match="'C' parameter"):
        VotingClassifier(**{"estimator": classifier(), **options}).fit(*blobs)


@pytest.mark.parametrize(
    ("ensemble", "message"),
    [
        (skens.GradientBoostingClassifier(classifier(), 1, tol=0.1), "tol=0.1 has no effect"),
        (skens.AdversarialTrainingClassifier(classifier(), 2, clip=(0, 1)), "but X runs from -"),
        (skens.VotingRegressor(regressor(lr=1e3), 2), r"member\d diverged: its loss grew.*lr=1000"),
    ],
)
def test_warnings(blobs, ensemble, message):
    with pytest.warns(UserWarning, match=message):
        ensemble.fit(*blobs)


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: skens.VotingRegressor(net, 2)])
def test_a_partial_fit_that_diverges_is_undone(plane, wrap):
    X, y = plane
    options = {"optimizer": torch.optim.SGD, "optimizer__momentum": 0.9, "random_state": 0}
    hit, spared = (wrap(NetRegressor(max_epochs=3, **options)).fit(X, y) for _ in range(2))
    with pytest.raises(ValueError, match="diverged"):
        hit.partial_fit(X, 1e15 * y)
    assert_array_equal(hit.predict(X), spared.predict(X))
    assert_array_equal(hit.partial_fit(X, y).predict(X), spared.partial_fit(X, y).predict(X))


@pytest.mark.parametrize("cls", ENSEMBLES)
def test_no_call_changes_its_arguments(cls, blobs):
    class InPlace(Net):
        def forward(self, x):
            return super().forward(x.mul_(1.5))

    make = classifier if is_classifier(cls()) else regressor
    module = InPlace(n_outputs=3 if is_classifier(cls()) else 1)
    net = make(
        module, max_epochs=1, callbacks=[EarlyStopping("train_loss")][: "Snap" not in str(cls)]
    )
    X, y = np.float32(blobs[0]), blobs[1]
    arguments = X, y, np.float32(1 + y), np.arange(120) % 10
    before, weights = copy.deepcopy(arguments), copy.deepcopy(module.state_dict())
    callbacks = joblib.hash(net.callbacks)
    ensemble = cls(net, 2, reinitialize=True).fit(*arguments)
    ensemble.partial_fit(X, y).transform(X)
    for one, other in zip(arguments, before, strict=True):
        assert_array_equal(one, other)
    torch.testing.assert_close(module.state_dict(), weights, atol=0, rtol=0)
    assert not net.initialized_
    assert joblib.hash(net.callbacks) == callbacks


CAPPED = """
import resource, numpy as np, skens
from skens import FusionClassifier, NetClassifier, SnapshotEnsembleClassifier, VotingClassifier
from skorch.history import History

X, y = np.random.default_rng(0).normal(size=(4000, 8)), np.arange(4000) % 2
def net(*sizes, **options):
    options.update(max_epochs=1, optimizer__weight_decay=0)
    return NetClassifier(module__hidden_sizes=sizes, **options)
VotingClassifier(net(8), 2).fit(X, y)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
VotingClassifier(net(64, 64), 20).fit(X, y)
History.new_epoch = None  # the refusal must come before any training
for ensemble in [
    VotingClassifier(net(8), 10**9),
    VotingClassifier(net(50_000, 50_000)),
    VotingClassifier(net(2000, 2000), 100),
    SnapshotEnsembleClassifier(net(2000, 2000), 100),
    FusionClassifier(net(4000, batch_size=4000), 40),
]:
    try:
        ensemble.fit(X, y)
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")
def test_what_cannot_fit_is_refused_under_a_memory_cap():
    printed = processes.run_script(CAPPED)
    starts = [
        "n_estimators=1,000,",
        "The module MLP",
        "Training 100",
        "Training 100",
        "A stack of 40",
    ]
    for line, start in zip(printed.splitlines(), starts, strict=True):
        assert line.startswith(start)
        assert "B of memory, but" in line
