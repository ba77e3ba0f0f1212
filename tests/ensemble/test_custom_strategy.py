"""Strategies that are written outside the package, from public names alone."""

import inspect
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

import skens
from skens.base import BaseEnsemble, Plan
from tests.export.common import check_eager, check_graph, prediction
from tests.helpers import Net64, Recorder, classifier, recorder_of, regressor


@dataclass
class NegativeCorrelationPlan(Plan):
    diversity: float
    together = True  # one loss joins the members, on the same batch

    def loss(self, step):
        spread = step.squared_error(step.scores, step.scores.mean(0))
        return (step.loss(step.output) - self.diversity * spread).sum()


@dataclass(eq=False, repr=False, kw_only=True)
class NegativeCorrelation(BaseEnsemble):
    diversity: float = 0.01

    def make_plan(self):
        if not 0 <= self.diversity < 1:
            raise ValueError(f"diversity={self.diversity!r} is not valid. Set it in [0, 1).")
        return NegativeCorrelationPlan(self.diversity)


@dataclass(eq=False, repr=False)
class NegativeCorrelationClassifier(ClassifierMixin, NegativeCorrelation):
    """Members that are rewarded for disagreeing, merged by a combiner."""


@dataclass(eq=False, repr=False)
class NegativeCorrelationRegressor(RegressorMixin, NegativeCorrelation):
    """The mean of members that are rewarded for disagreeing."""


STRATEGY = [
    NegativeCorrelationPlan,
    NegativeCorrelation,
    NegativeCorrelationClassifier,
    NegativeCorrelationRegressor,
]


def quick(cls, max_epochs=5, **options):
    Net = skens.NetClassifier if is_classifier(cls()) else skens.NetRegressor
    net = Net(max_epochs=max_epochs, lr=0.04, batch_size=100, module__hidden_sizes=(32,))
    return cls(net.set_params(optimizer__weight_decay=0), 2, **options)


@pytest.fixture(params=STRATEGY[2:])
def case(request, blobs, plane):
    return request.param, *(blobs if is_classifier(request.param()) else plane)


def test_the_strategy_takes_at_most_50_lines():
    assert sum(len(inspect.getsourcelines(cls)[0]) + 2 for cls in STRATEGY) <= 50


def test_it_has_the_parameters_and_methods_of_voting(case):
    ensemble = case[0]()
    voting = skens.VotingClassifier() if is_classifier(ensemble) else skens.VotingRegressor()
    assert ensemble.get_params() == {**voting.get_params(), "diversity": 0.01}
    public = [{name for name in dir(each) if name[0] != "_"} for each in (ensemble, voting)]
    assert public[0] == {*public[1], "diversity"}


def test_stacked_training_agrees_with_the_loop_and_follows_the_loss(case):
    cls, X, y = case
    net = (classifier if is_classifier(cls()) else regressor)(Net64)
    stacked, looped, plain = (
        cls(net, 3, diversity=diversity, vectorize=vectorize, random_state=0).fit(X, y)
        for diversity, vectorize in [(0.5, "auto"), (0.5, False), (0.0, "auto")]
    )
    assert stacked.vectorized_
    assert not looped.vectorized_
    assert_allclose(stacked.transform(X), looped.transform(X), atol=1e-8)
    assert not np.allclose(stacked.transform(X), plain.transform(X), atol=1e-2)


@parametrize_with_checks(
    [quick(cls) for cls in STRATEGY[2:]],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{x}_data": "a weight of 2 and a repeated row differ"
        for x in ("dense", "sparse")
    },
)
def test_check_estimator(estimator, check):
    judges_quality = ("check_classifiers_", "check_regressors_train", "check_class_weight")
    check(
        estimator if check.func.__name__.startswith(judges_quality) else quick(type(estimator), 1)
    )


def test_saving_and_export(case, tmp_path):
    cls, X, y = case
    ensemble = quick(cls, cv=2, refit=False).fit(X, y)
    assert ensemble.vectorized_
    skens.save(ensemble, tmp_path / "model.skens")
    loaded = skens.load(tmp_path / "model.skens", trusted=[cls])
    for restored in (loaded, pickle.loads(pickle.dumps(ensemble))):
        assert_array_equal(prediction(restored, X), prediction(ensemble, X))
    check_eager(loaded, X)
    check_graph(loaded, X)


def test_a_learned_combiner_partial_fit_and_uncertainty(blobs):
    X, y = blobs
    ensemble = quick(NegativeCorrelationClassifier, combiner=LogisticRegression(), cv=2).fit(X, y)
    assert ensemble.combiner_.coef_.shape == (3, 6)
    assert len(ensemble.partial_fit(X, y).estimators_[0].history) == 10
    assert ensemble.score(X, y) > 0.8
    assert (ensemble.predict_uncertainty(X).epistemic > 0).all()


@dataclass
class ShortPlan(Plan):
    factors: object

    def rows(self, rows, rng):
        return rng.choice(rows, 32, replace=False)

    def schedule(self, batches, epochs, lr):
        return self.factors


class ShortClassifier(ClassifierMixin, BaseEnsemble):
    def __init__(self, estimator=None, *, factors=(1, 0.5, 0.25), vectorize="auto"):
        self.estimator = estimator
        self.factors = factors
        self.vectorize = vectorize

    def make_plan(self):
        return ShortPlan(self.factors)

    def predict(self, X):
        return super().predict(X) + 10


@pytest.mark.parametrize("vectorize", ["auto", False])
def test_an_ordinary_constructor_with_rows_and_a_schedule(blobs, vectorize):
    X, y = blobs
    ensemble = clone(ShortClassifier(classifier(callbacks=[Recorder()]), vectorize=vectorize))
    assert list(ensemble.get_params(deep=False)) == ["estimator", "factors", "vectorize"]
    assert len(ensemble.fit(X, y).estimators_) == 10
    recorder = recorder_of(ensemble.estimators_[0])
    assert_allclose(np.ravel(recorder.rates_), [0.03, 0.015, 0.0075])
    assert len({label for batch in recorder.batches_ for label in batch[0][:, 0].tolist()}) == 32
    assert_array_equal(ensemble.predict(X), ensemble.predict_proba(X).argmax(1) + 10)


@dataclass
class Comparable(RegressorMixin, BaseEnsemble):
    pass


class Forgetful(ClassifierMixin, BaseEnsemble):
    def make_plan(self):
        return Plan


@pytest.mark.parametrize(
    ("ensemble", "error", "message"),
    [
        (NegativeCorrelation(), TypeError, "neither a classifier nor a regressor"),
        (Comparable(), TypeError, r"@dataclass\(eq=False\)"),
        (Forgetful(), TypeError, "Return an instance of skens.base.Plan"),
        (NegativeCorrelationClassifier(diversity=2), ValueError, "diversity=2"),
        (ShortClassifier(factors=0.5), ValueError, "schedule returned 0.5"),
    ],
)
def test_mistakes_are_named(blobs, ensemble, error, message):
    with pytest.raises(error, match=message):
        ensemble.fit(*blobs)
