import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.decomposition import KernelPCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from skorch import NeuralNetBinaryClassifier
from skorch.dataset import Dataset
from torch import nn

import skens
from skens import NetClassifier, NetRegressor, VotingClassifier, WassersteinCombiner, to_torch
from skens.nets import SoftTree
from tests import helpers
from tests.export.common import assert_close, check_eager, check_graph, check_onnx, tensors
from tests.helpers import CLASSIFIERS, REGRESSORS, Net

FAMILIES = [VotingClassifier, skens.FusionClassifier, skens.GradientBoostingClassifier]


def small(cls=NetClassifier, **options):
    sizes = {} if "module" in options else {"module__hidden_sizes": (8,)}
    return cls(max_epochs=2, batch_size=64, random_state=0, **sizes, **options)


def fitted(cls, net, X, y, **options):
    if hasattr(cls(), "final_estimator"):
        options.setdefault("cv", 2)
    return cls(net, 2, random_state=0, **options).fit(X, y)


def labels_of(X):
    return np.column_stack([X[:, 0] > 0, X[:, 1] > 0.5, X[:, 2] > 0]).astype(int)


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_classifiers(cls, blobs):
    X, y = blobs
    ensemble = fitted(cls, small(), 50 * X + 9, np.array(["c", "a", "b"])[y])
    check_eager(ensemble, 50 * X + 9)
    if cls not in FAMILIES:  # the embedding doubles the time of tracing
        ensemble = fitted(cls, small(encode=False), 50 * X + 9, y)
    check_graph(ensemble, 50 * X + 9)
    check_eager(fitted(cls, small(), X, labels_of(X)), X)


@pytest.mark.parametrize("cls", REGRESSORS)
def test_regressors(cls, plane):
    X, y = plane
    for target in (y[:, None], np.column_stack([y, 3 * y + 20]), 1e3 * y + 500):
        ensemble = fitted(cls, small(NetRegressor), X, target)
        check_eager(ensemble, X)
    if cls is not skens.VotingRegressor:  # the embedding doubles the time of tracing
        ensemble = fitted(cls, small(NetRegressor, encode=False), X, target)
    check_graph(ensemble, X)


def test_the_mean_of_a_normal_distribution(plane):
    X, y = plane
    net = small(NetRegressor, distribution="normal")
    check_eager(fitted(skens.VotingRegressor, net, X, np.column_stack([y, 5 - y])), X)
    check_eager(net.fit(X, y), X)


def with_extra(x):
    return x, x.sum()


ENDS = {
    "softmax": (3, helpers.softmax),
    "log softmax": (3, helpers.log_softmax),
    "tuple": (3, with_extra),
    "one logit": (1, None),
    "squeezed": (1, torch.squeeze),
    "sigmoid": (1, torch.sigmoid),
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("cls", FAMILIES)
def test_what_a_module_emits(cls, end, blobs):
    X, y = blobs
    width, function = ENDS[end]
    net = small(module=Net, module__n_outputs=width, module__end=function)
    ensemble = fitted(cls, net, X, y if width == 3 else y == 1)
    check_eager(ensemble, X)
    check_eager(make_pipeline(FrozenEstimator(ensemble), LogisticRegression()).fit(X, y), X)


def pictures():
    return nn.Sequential(
        *(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Flatten(), nn.Linear(4, 3), nn.Softmax(1)),
    )


def dense():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(6, 8), nn.Dropout(), nn.GELU(), nn.Linear(8, 3), nn.Softmax(1)
    )


@pytest.mark.parametrize("make", [pictures, dense])
def test_pictures(make, blobs):
    X, y = blobs[0].reshape(-1, 1, 2, 3), blobs[1]
    ensemble = fitted(VotingClassifier, small(module=make()), X, y, reinitialize=True)
    module = check_eager(ensemble, X)
    assert not any(layer.training for layer in module.modules())
    check_graph(ensemble, X)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.net = nn.Embedding(3, 6), Net(end=helpers.softmax)

    def forward(self, word, x):
        return self.net(self.words(word) + x.mul_(2))


def test_dicts_and_integers(blobs):
    X, y = {"x": blobs[0], "word": blobs[1]}, blobs[1]
    check_eager(fitted(VotingClassifier, small(), X, y), X)
    ensemble = fitted(skens.FusionClassifier, small(module=Parts), X, y)
    module, given = check_eager(ensemble, X), tensors(X)
    assert_close(module(**given), ensemble.predict_proba(X), 1e-5)
    assert given["x"].equal(tensors(X)["x"])
    with pytest.raises(ValueError, match="fractions"):
        module(x=given["x"], word=given["word"] + 0.5)
    for member in ensemble.estimators_:  # so sure of itself that its softmax gives zeros
        member.module_.net.out.weight.data *= 1e9
    check_onnx(ensemble, X)


def test_mixed_members_and_kept_folds(blobs):
    X, y = blobs
    coarse = small().fit(X, np.where(y == 0, "zero", "more"))
    plain = helpers.classifier().fit(X.astype(np.float32), y)
    members = [
        ("mlp", small()),
        ("coarse", FrozenEstimator(coarse)),
        ("plain", FrozenEstimator(plain)),
        ("tree", small(module=SoftTree)),
        ("own", small(module=Net, predict_nonlinearity=lambda x: (2 * x).softmax(-1))),
        ("linear", make_pipeline(MinMaxScaler(), LogisticRegression())),
    ]
    ensemble = VotingClassifier(members, cv=2, refit=False, random_state=0)
    with pytest.raises(ValueError, match="Give it a cost"):
        ensemble.fit(X, y).to_torch()
    combiner = WassersteinCombiner(cost={"coarse": [[1, 0, 0], [0, 1, 1]]})
    check_eager(ensemble.set_params(combiner=combiner).fit(X, y), X)


def test_soft_trees(blobs):
    check_graph(fitted(VotingClassifier, small(module=SoftTree, module__depth=2), *blobs), blobs[0])


def test_a_member_that_lacks_a_class(blobs):
    X, y = blobs
    y = np.where(np.arange(len(y)) == 0, -1, y)
    ensemble = VotingClassifier(LogisticRegression(), 1, cv=KFold(2), refit=False).fit(X, y)
    assert {len(member.classes_) for member in ensemble.estimators_} == {3, 4}
    check_eager(ensemble, X)


def test_plain_skorch_nets(blobs):
    X, y = blobs[0].astype(np.float32), blobs[1]
    options = {"module__n_outputs": 1, "criterion": nn.BCEWithLogitsLoss}
    binary = helpers.classifier(cls=NeuralNetBinaryClassifier, **options)
    logs = helpers.classifier(module__end=helpers.log_softmax, predict_nonlinearity=None)
    for net, target in ((binary, (y == 1).astype(np.float32)), (logs, y)):
        check_eager(net.fit(X, target), X)
        check_eager(VotingClassifier([("net", FrozenEstimator(net))]).fit(X, target), X)
    check_eager(helpers.regressor().fit(X, X[:, :1]), X)


def test_last_steps(blobs):
    X, y = blobs
    stacking, net = skens.StackingClassifier, small()
    for final in (small(), helpers.classifier(), WassersteinCombiner(weights=[1, 3])):
        check_eager(fitted(stacking, net, X, y, final_estimator=final), X)
    check_eager(fitted(stacking, net, X, y == 0), X)
    labels = labels_of(X)
    check_eager(stacking(net, 2, cv=2).fit(X, labels, sample_weight=y + 1), X)
    with pytest.warns(UserWarning, match="Label not 1 is present in all"):
        check_eager(fitted(stacking, net, X, labels * [1, 0, 1]), X)
    for final in (Ridge(), small(NetRegressor)):
        ensemble = fitted(skens.StackingRegressor, Ridge(), X, X[:, 0], final_estimator=final)
        check_eager(ensemble, X)


def test_a_frozen_combiner_that_saw_another_order(blobs):
    X, y = blobs
    members = [("a", small()), ("b", small(module=Net))]
    table = VotingClassifier(members[::-1]).set_output(transform="pandas").fit_transform(X, y)
    combiner = FrozenEstimator(skens.GeometricCombiner(weights=[1, 4]).fit(table))
    check_eager(VotingClassifier(members, combiner=combiner).fit(X, y), X)


SCALERS = [
    StandardScaler(),
    StandardScaler(with_mean=False),
    RobustScaler(with_scaling=False),
    MinMaxScaler((-1, 2), clip=True),
    MaxAbsScaler(),
    "passthrough",
]


@pytest.mark.parametrize("scaler", SCALERS, ids=str)
def test_pipelines(scaler, blobs):
    X, y = 3 * blobs[0] + 1, blobs[1]
    members = VotingClassifier(small(), 2)
    check_eager(make_pipeline(scaler, members, WassersteinCombiner()).fit(X, y), 2 * X)


def test_a_search_over_a_pipeline_in_onnxruntime(blobs):
    X, y = blobs
    pipe = make_pipeline(StandardScaler(), VotingClassifier(small(), 10), WassersteinCombiner())
    search = GridSearchCV(pipe, {"wassersteincombiner__reg": [0.2]}, cv=2).fit(X, y)
    model = check_onnx(search, X, example_rows=1)
    # One product for each layer, two for the embedding and each sweep, for any number of members.
    assert sum(node.op_type in ("MatMul", "Gemm") for node in model.graph.node) <= 2 + 2 + 2 * 5


def test_small_numbers_in_onnxruntime(plane):
    X, y = 1e-10 * (plane[0][:, :1] + 3), 1e-10 * (plane[1] + 3)
    members = skens.GradientBoostingRegressor(small(NetRegressor), 2, shrinkage_rate=0.5)
    check_onnx(make_pipeline(StandardScaler(), members).fit(X, y), X)


def test_strict_export(blobs):
    X, y = blobs
    combiner = WassersteinCombiner(max_iter=2)
    check_graph(fitted(VotingClassifier, small(), X, y, combiner=combiner), X, strict=True)


@pytest.mark.parametrize("options", [{}, {"module": Net}])
def test_the_module_is_an_independent_copy(options, blobs):
    X, y = blobs
    ensemble = fitted(VotingClassifier, small(**options), X, y, combiner=WassersteinCombiner())
    module, expected = ensemble.to_torch(), ensemble.predict_proba(X)
    wide = pickle.loads(pickle.dumps(module)).double()
    assert wide(tensors(X)).dtype == torch.float64
    assert_close(wide(torch.tensor(X)), expected, 1e-10)
    assert copy.deepcopy(module).to("meta")(tensors(X).to("meta")).is_meta
    with pytest.raises(ValueError, match="fit saw 6 features"):
        module(tensors(X[:, :1]))
    module(tensors(X))[:, 0].sum().backward()
    assert all(weights.grad.any() for weights in module.parameters())
    torch.optim.SGD(module.parameters(), lr=1).step()
    np.testing.assert_array_equal(ensemble.predict_proba(X), expected)


class Smoothed(VotingClassifier):
    def predict_proba(self, X):
        return 0.7 * super().predict_proba(X) + 0.1


class Halved(NetClassifier):
    def infer(self, x, **options):
        return super().infer(x / 2, **options)


class Shifted(Dataset):
    def transform(self, X, y):
        return super().transform(X + 1, y)


REFUSED = {
    "In member 'forest'.*RandomForestClassifier": VotingClassifier(
        [("net", small()), ("forest", RandomForestClassifier(2))]
    ),
    "In final_estimator.*RandomForestClassifier": skens.StackingClassifier(
        small(), 2, cv=2, final_estimator=RandomForestClassifier(2)
    ),
    r"In step 'kernelpca'.*pipeline\[1:\]": make_pipeline(KernelPCA(2), small()),
    "Smoothed: it overrides predict_proba": Smoothed(small(), 2),
    "Halved: it overrides infer": skens.FusionClassifier(small(Halved), 2),
    "its dataset may change the rows": VotingClassifier(small(dataset=Shifted), 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, blobs):
    with pytest.raises(TypeError, match=message):
        to_torch(copy.deepcopy(REFUSED[message]).fit(*blobs))


@pytest.mark.parametrize(
    "estimator",
    [VotingClassifier(), WassersteinCombiner(), small(), make_pipeline(MinMaxScaler(), small())],
)
def test_unfitted(estimator):
    with pytest.raises(NotFittedError):
        to_torch(estimator)
