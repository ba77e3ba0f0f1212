"""scikit-learn's transformers and wrappers around an ensemble."""

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_selector
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_selection import SelectKBest, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from skens import NetRegressor, VotingClassifier, VotingRegressor, to_torch
from tests.export.common import check_eager, check_onnx, tensors
from tests.export.test_ensembles import small


@pytest.fixture
def frame(blobs):
    X = pd.DataFrame(blobs[0], columns=list("abcdef")).astype(float)
    return X.assign(e=np.arange(len(X)) % 3, f=np.arange(len(X)) % 2 - 1.0)


def split(*parts, **options):
    return ColumnTransformer([(f"part{at}", *part) for at, part in enumerate(parts)], **options)


STEPS = [
    PCA(3),
    PCA(3, whiten=True),
    TruncatedSVD(3),
    SelectKBest(k=2),
    VarianceThreshold(0.5),
    *(pre.Normalizer(norm) for norm in ("l1", "l2", "max")),
    pre.FunctionTransformer(np.square),
    SimpleImputer(missing_values=-1, add_indicator=True),
    split((pre.StandardScaler(), ["c", "a"]), ("drop", ["b"]), remainder="passthrough"),
    split((PCA(1), slice("b", "d")), ("passthrough", slice(0, 2)), (PCA(), [])),
    split((PCA(1), [True] * 3 + [False] * 3), (PCA(1), [-1, 0]), transformer_weights={"part0": 3}),
    split((pre.OneHotEncoder(drop="if_binary"), make_column_selector("[ef]"))),
    split((pre.OneHotEncoder(drop="first"), ["f", "e"]), remainder=pre.MinMaxScaler()),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_transformers(step, frame, blobs):
    check_eager(make_pipeline(clone(step), LogisticRegression()).fit(frame, blobs[1]), frame)


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize("keep", [False, True])
def test_missing_values(keep, frame, blobs):
    frame = frame.mask(frame > 2).assign(b=np.nan)
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=keep)
    check_eager(make_pipeline(imputer, LogisticRegression()).fit(frame, blobs[1]), frame)


def test_an_unknown_category(frame, blobs):
    X, y, new = frame[["e", "f"]].to_numpy(), blobs[1], np.array([[7.0, 0], [1, 0]])
    lenient = make_pipeline(pre.OneHotEncoder(handle_unknown="ignore"), LogisticRegression())
    check_eager(lenient.fit(X, y), new)
    strict = to_torch(make_pipeline(pre.OneHotEncoder(), LogisticRegression()).fit(X, y))
    assert strict(tensors(new)).isnan().all(1).tolist() == [True, False]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_calibration(method, binary, blobs):
    if method not in CalibratedClassifierCV.__doc__:
        pytest.skip("this scikit-learn lacks the method")
    X, y = blobs[0], np.array(["c", "a", "b"])[blobs[1] % (3 - binary)]
    model = CalibratedClassifierCV(VotingClassifier(small(), 2), method=method, cv=2)
    check_eager(model.fit(X, y), X + 0.1, tolerance=1e-3)


@pytest.mark.parametrize(
    "options", [{"transformer": pre.MinMaxScaler()}, {"func": np.log1p, "inverse_func": np.expm1}]
)
def test_transformed_targets(options, plane):
    X, y = plane[0], 50 * np.abs(plane[1])
    model = TransformedTargetRegressor(VotingRegressor(small(NetRegressor), 2), **options)
    check_eager(model.fit(X, y), X)
    check_eager(model.set_params(regressor=Ridge()).fit(X, np.c_[y, 2 * y]), X)


def test_a_tabular_pipeline_in_onnxruntime(frame, blobs):
    frame, y = frame.assign(a=frame.a.mask(frame.b > 1)), blobs[1]
    numbers = make_pipeline(SimpleImputer(), pre.Normalizer(), PCA(3))
    columns = split((numbers, slice(0, 4)), (pre.OneHotEncoder(), ["e", "f"]))
    pipe = make_pipeline(columns, VotingClassifier(small(encode=False), 2)).fit(frame, y)
    model = CalibratedClassifierCV(FrozenEstimator(pipe), method="isotonic").fit(frame, y)
    check_onnx(model, frame, tolerance=1e-3)


REFUSED = {
    "part0.*categories are no numbers": split((pre.OneHotEncoder(), ["a"])),
    "groups infrequent": split((pre.OneHotEncoder(max_categories=2), ["e"])),
    "its function is none of": pre.FunctionTransformer(np.sin),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, frame, blobs):
    with pytest.raises(TypeError, match=message):
        to_torch(make_pipeline(clone(REFUSED[message]), Ridge()).fit(frame, blobs[1]))


def test_a_calibrated_decision_function_is_refused(blobs):
    with pytest.raises(TypeError, match="decision_function"):
        to_torch(CalibratedClassifierCV(LogisticRegression(), cv=2).fit(*blobs))
