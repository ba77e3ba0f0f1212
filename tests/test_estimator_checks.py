"""scikit-learn's own checks, over every public estimator."""

import pytest
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

import skens
from tests.helpers import ENSEMBLES, ESTIMATORS

# The checks feed the combiners raw features, and split classes of two rows into folds.
pytestmark = pytest.mark.filterwarnings(
    "ignore:X is not a table of members", "ignore:The least populated class"
)
# These checks need members that have learned something.
JUDGES_QUALITY = ("check_classifiers_", "check_regressors_train", "check_class_weight")


def with_two_folds(estimator):
    """Stacking's five folds would take most of the time of its checks."""
    return clone(estimator).set_params(cv=2) if hasattr(estimator, "final_estimator") else estimator


def barely_trained(estimator):
    epochs = [name for name in estimator.get_params() if name.endswith("max_epochs")]
    return clone(estimator).set_params(**dict.fromkeys(epochs, 2))


def quick(cls, **options):
    """An instance that trains for a fraction of a second."""
    Net = skens.NetClassifier if is_classifier(cls()) else skens.NetRegressor
    net = Net(max_epochs=8, lr=0.02, batch_size=64)
    if cls in ENSEMBLES:
        net.set_params(module__hidden_sizes=(32,), optimizer__weight_decay=0)
        return cls(**{"estimator": net, "n_estimators": 2, **options})
    return net if cls is Net else cls()


INSTANCES = [
    *map(quick, ESTIMATORS),
    quick(skens.VotingClassifier, cv=2, combiner=skens.WassersteinCombiner()),
    quick(skens.BaggingRegressor, cv=2, refit=False),
    skens.WassersteinCombiner(tune=True, learn_cost=True),
    skens.VotingClassifier([("a", LogisticRegression()), ("b", quick(skens.NetClassifier))]),
    skens.StackingRegressor([("a", Ridge()), ("b", quick(skens.NetRegressor))]),
]


def expected_failures(estimator):
    if type(estimator).__name__ in skens.combine.__all__:
        return {}
    weights = "a weight of 2 and a repeated row differ, unless all rows fit in one batch"
    failures = {
        f"check_sample_weight_equivalence_on_{x}_data": weights for x in ("dense", "sparse")
    }
    if getattr(estimator, "cv", None) is not None:
        folds = "fit_transform gives out-of-fold predictions"
        failures |= {f"check_transformer_{x}": folds for x in ("general", "data_not_an_array")}
    return failures


@parametrize_with_checks(INSTANCES, expected_failed_checks=expected_failures)
def test_check_estimator(estimator, check):
    name = check.func.__name__
    if not name.startswith("check_transformer_"):  # cv changes what fit_transform returns
        estimator = with_two_folds(estimator)
    check(estimator if name.startswith(JUDGES_QUALITY) else barely_trained(estimator))


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_feature_names_and_dataframe_output(cls):
    checks = [estimator_checks.check_dataframe_column_names_consistency]
    if hasattr(cls, "transform"):
        checks += [
            estimator_checks.check_transformer_get_feature_names_out_pandas,
            estimator_checks.check_get_feature_names_out_error,
        ]
    if cls in ENSEMBLES:
        checks.append(estimator_checks.check_set_output_transform_pandas)
    for check in checks:
        check(cls.__name__, barely_trained(with_two_folds(quick(cls))))


def test_discovery_finds_them_all():
    assert {cls.__name__ for cls in ENSEMBLES} == set(skens.ensemble.__all__)
    assert len(ESTIMATORS) == len(ENSEMBLES) + len(skens.combine.__all__) + 2
