"""scikit-learn's own checks, over every public estimator."""

import pytest
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

import skens
from skens.ensemble import TableBoostingClassifier, TableBoostingRegressor
from tests.helpers import ENSEMBLES, ESTIMATORS, SEARCHES

# The checks feed the combiners raw features, and split classes of two rows into folds.
pytestmark = pytest.mark.filterwarnings(
    "ignore:X is not a table of members", "ignore:The least populated class"
)
# These checks need members that have learned something.
JUDGES_QUALITY = ("check_classifiers_", "check_regressors_train", "check_class_weight")
# These compare the predictions of two calls or two fits, in which a faulty stack would show.
COMPARES_PREDICTIONS = ("check_methods_", "check_fit_idempotent", "check_estimators_pickle")


def adapted(estimator, check_name):
    """A copy with no more epochs, folds, members or stacking than the check needs.

    On such small data, setting up a member takes longer than training it. So the checks of input
    handling, which all strategies share, get a stack of several members only for plain voting.
    """
    params, changes = estimator.get_params(), {}
    if not check_name.startswith(JUDGES_QUALITY):
        changes |= {name: 1 for name in params if name.endswith("max_epochs")}
    # cv changes what fit_transform returns.
    if "final_estimator" in params and not check_name.startswith("check_transformer_"):
        changes["cv"] = 2
    plain_voting = type(estimator).__name__.startswith("Voting") and params["cv"] is None
    stacked = plain_voting or check_name.startswith(JUDGES_QUALITY + COMPARES_PREDICTIONS)
    if "n_estimators" in params and not stacked:
        changes["vectorize"] = False
        if not isinstance(estimator.estimator, list):
            changes["n_estimators"] = 1
    return clone(estimator).set_params(**changes)


def small(cls, **options):
    """An instance that trains for a fraction of a second."""
    Net = skens.NetClassifier if is_classifier(cls()) else skens.NetRegressor
    if cls in ENSEMBLES:
        return cls(member(Net), 2, **options)
    if cls in SEARCHES:
        return cls(member(Net), {"lr": [0.02, 0.04]}, cv=2)
    return Net(max_epochs=8, lr=0.02, batch_size=64) if cls is Net else cls()


def member(Net):
    settings = {"module__hidden_sizes": (32,), "optimizer__weight_decay": 0}
    return Net(max_epochs=5, lr=0.04, batch_size=100, **settings)


TREES = [TableBoostingClassifier, TableBoostingRegressor]
INSTANCES = [
    *map(small, ESTIMATORS),
    small(skens.VotingClassifier, cv=2, combiner=skens.WassersteinCombiner()),
    *(cls(max_iter=8, learning_rate=0.5, min_samples_leaf=2) for cls in TREES),
    small(skens.BaggingRegressor, cv=2, refit=False),
    skens.WassersteinCombiner(tune=True, learn_cost=True),
    skens.RegressionCombiner(tune=True),
    skens.RegressionCombiner("median", tune=True),
    skens.VotingClassifier([("a", LogisticRegression()), ("b", member(skens.NetClassifier))]),
    skens.StackingRegressor([("a", Ridge()), ("b", member(skens.NetRegressor))]),
]


def expected_failures(estimator):
    if type(estimator).__name__ in skens.combine.__all__:
        return {}
    weights = "a weight of 2 and a repeated row differ, unless all rows fit in one batch"
    failures = {
        f"check_sample_weight_equivalence_on_{x}_data": weights for x in ("dense", "sparse")
    }
    if getattr(estimator, "cv", None) is not None and type(estimator) not in SEARCHES:
        folds = "fit_transform gives out-of-fold predictions"
        failures |= {f"check_transformer_{x}": folds for x in ("general", "data_not_an_array")}
    return failures


@parametrize_with_checks(INSTANCES)
def test_check_estimator(estimator, check):
    name = check.func.__name__
    if reason := expected_failures(estimator).get(name):
        pytest.xfail(reason)  # without running it, since either outcome would be accepted
    check(adapted(estimator, name))


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_feature_names_and_dataframe_output(cls):
    checks = [estimator_checks.check_dataframe_column_names_consistency]
    if hasattr(cls, "transform"):
        checks += [
            estimator_checks.check_transformer_get_feature_names_out_pandas,
            estimator_checks.check_get_feature_names_out_error,
        ]
    if cls in ENSEMBLES + SEARCHES:
        checks.append(estimator_checks.check_set_output_transform_pandas)
    if issubclass(cls, skens.base.BaseCombiner):  # which refuses named columns of raw features
        checks = [estimator_checks.check_get_feature_names_out_error]
    for check in checks:
        check(cls.__name__, adapted(small(cls), check.__name__))


def test_discovery_finds_them_all():
    assert {cls.__name__ for cls in ENSEMBLES + SEARCHES + TREES} == set(skens.ensemble.__all__)
    assert len(ESTIMATORS) == len(ENSEMBLES + SEARCHES) + len(skens.combine.__all__) + 2
