"""`BaseEnsemble`: the parameters and methods that all ensembles share."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, SupportsIndex, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Bunch, Tags, get_tags

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._data._loaders import is_streamed, piece_by_piece
from skens._export import to_torch
from skens._export._parts import Formula, check_not_overridden, first_column
from skens._stack._cache import forget
from skens._training._checkpoints import Folder
from skens._training._divergence import undone_on_error
from skens._training._plan import Plan
from skens._utils._bar import rows_bar
from skens._utils._checks import (
    check_n_jobs,
    check_option,
    check_positive,
    check_verbose,
    fresh_fit,
    suggestion,
)
from skens._utils._features import check_input_features
from skens._utils._interrupt import PartlyFitted, interruptible
from skens._utils._seeds import draw_seeds
from skens._utils._typing import ArrayLike, InputLike, Labels, PathLike, RandomStateLike
from skens._utils._warnings import warn
from skens.ensemble._aggregation import Aggregation
from skens.ensemble._conformal import calibrate
from skens.ensemble._context import FitContext
from skens.ensemble._devices import Devices, check_devices, listed_devices
from skens.ensemble._final_step import (
    FinalStep,
    final_step_name,
    fit_final_step,
    prepare_final_step,
)
from skens.ensemble._fit_steps import (
    FitArguments,
    check_same_problem,
    check_warm_start,
    read_arguments,
    record_fallback,
    warm_start_copy,
)
from skens.ensemble._folds import CVLike, choose_folds
from skens.ensemble._hashing import with_tensors_by_value
from skens.ensemble._held_out import of_folds
from skens.ensemble._interrupts import keep_trained_members
from skens.ensemble._members import ByFold, Members, Rows
from skens.ensemble._reinitialize import Reinitialize, Reinitializer
from skens.ensemble._resuming import check_checkpoint_dir, open_checkpoints
from skens.ensemble._templates import (
    DEFAULT_COUNT,
    EstimatorLike,
    Template,
    is_member_list,
    listed_members,
    other_estimators,
    read_templates,
    warn_of_settings,
)
from skens.nets._base import BaseNet
from skens.nets._modules import is_builtin
from skens.nets._predict import check_predict_dtype

Self = TypeVar("Self", bound="BaseEnsemble")

_CHUNK_VALUES = 2**20  # the number of member outputs in float64 that prediction holds at a time
_MIN_CHUNK_ROWS = 1024
_BAR_STEPS = 50
_SMALL_ARRAY_SIZE = 2**16

#: For `ClassifierMixin` and `RegressorMixin`, the subclass of `BaseEnsemble` that adds `predict`.
TASK_CLASSES: dict[type, type] = {}


class _EnsembleMeta(ABCMeta):
    """Derives a class with one of scikit-learn's two mixins from the matching task class.

    So ``class Mine(ClassifierMixin, BaseEnsemble)`` inherits a classifier's methods and parameters.
    """

    def __new__(
        cls, name: str, bases: tuple[type, ...], namespace: dict, **options: object
    ) -> type:
        for mixin, task_class in TASK_CLASSES.items():
            ancestors = {ancestor for base in bases for ancestor in base.__mro__}
            if mixin in ancestors and task_class not in ancestors:
                bases = (*(base for base in bases if base not in task_class.__mro__), task_class)
        return super().__new__(cls, name, bases, namespace, **options)


class _Absent:
    def __get__(self, instance: object, owner: type) -> None:
        raise AttributeError(f"{owner.__name__} does not have this parameter.")


def no_parameter() -> Any:
    """A dataclass field that removes an inherited parameter from a strategy."""
    return field(default=_Absent(), init=False)


@dataclass(eq=False, repr=False)
class BaseEnsemble(TransformerMixin, BaseEstimator, metaclass=_EnsembleMeta):
    """Base class for ensembles of neural networks.

    To write a strategy, derive from scikit-learn's `ClassifierMixin` or `RegressorMixin` and from
    this class, in that order, and override `make_plan`. The mixin adds `predict`, `partial_fit`,
    `predict_uncertainty` and, for a classifier, `predict_proba`.

    Decorate the subclass with ``@dataclass(eq=False, repr=False, kw_only=True)``. It then has the
    parameters of :class:`~skens.VotingClassifier` or :class:`~skens.VotingRegressor`, and those
    that it adds as fields. Or write an ordinary ``__init__``: the parameters that it leaves out
    keep their defaults. Either way, `estimator` is one net or module.

    Examples
    --------
    >>> from sklearn.base import ClassifierMixin
    >>> from sklearn.datasets import load_wine
    >>> from skens.base import BaseEnsemble, Plan
    >>> class HalfOfRows(Plan):
    ...     def rows(self, rows, rng):
    ...         return rng.choice(rows, len(rows) // 2, replace=False)
    >>> class SubsampleClassifier(ClassifierMixin, BaseEnsemble):
    ...     def make_plan(self):
    ...         return HalfOfRows()
    >>> X, y = load_wine(return_X_y=True)
    >>> SubsampleClassifier(n_estimators=3).fit(X, y).predict_proba(X).shape
    (178, 3)
    """

    estimator: EstimatorLike = None
    n_estimators: int = DEFAULT_COUNT
    _: KW_ONLY
    cv: CVLike = None
    refit: bool = True
    reinitialize: Reinitialize = None
    vectorize: bool | str = "auto"
    share_batches: bool = False
    warm_start: bool = False
    device: Devices = None
    mixed_precision: bool | str = False
    predict_dtype: str = "auto"
    n_jobs: int | None = None
    random_state: RandomStateLike = None
    checkpoint_dir: PathLike | None = None
    verbose: int = 0

    _takes_any_estimator: ClassVar[bool] = False  # as opposed to nets and modules only
    _takes_lists: ClassVar[bool] = False  # of (name, estimator)
    _one_net: ClassVar[bool] = False  # whether the members are snapshots of a single net
    _sums_scores: ClassVar[bool] = False  # whether the members are terms of a sum of logits

    # Fitted state that an older pickle may lack.
    _conformal = None  # the calibration of quantiles and sets, if there are held-out rows
    _unmet = None
    _y_digest = None  # None once the members have seen several datasets
    _x_digest = None

    # What a strategy may override.

    def make_plan(self) -> Plan:
        """Return the :class:`~skens.base.Plan` by which the members are trained.

        `fit` and `partial_fit` call this before any training, so it is also the place to validate
        the parameters that a strategy adds.
        """
        return Plan()

    def _add_members(self, fit: FitContext, fitted: ByFold) -> None:
        """Train new members into each fold of `fitted`, which holds those of a warm start."""
        fit.add_members(fitted, self.make_plan())

    def _train_further(self, fit: FitContext, fitted: ByFold) -> None:
        """Continue the training of the members in `fitted`, for `partial_fit`."""
        fit.train_further(fitted, self.make_plan())

    def _after_training(self, fit: FitContext) -> None:
        """Set the strategy's other fitted attributes, once the members are stored."""

    def _aggregation(self) -> Aggregation:
        """How the fitted members' outputs become a prediction."""
        members, name = Members(self), final_step_name(self)
        if name and getattr(self, f"{name}_", None) is not None:
            return FinalStep(members, name)
        return Aggregation(members)

    def _check_params(self) -> None:
        name = type(self).__name__
        if not isinstance(self, tuple(TASK_CLASSES.values())):
            raise TypeError(
                f"{name} is neither a classifier nor a regressor. Derive it from ClassifierMixin "
                f"or RegressorMixin too, as in `class {name}(ClassifierMixin, BaseEnsemble)`."
            )
        if type(self).__hash__ is None:
            raise TypeError(f"{name} is not hashable. Decorate it with @dataclass(eq=False).")
        check_positive("n_estimators", getattr(self, "n_estimators", 1), integer=True)
        Reinitializer.of(self.reinitialize)
        check_option("vectorize", self.vectorize, ["auto", True, False])
        check_option("share_batches", self.share_batches, [True, False])
        check_option("warm_start", self.warm_start, [True, False])
        check_option("refit", getattr(self, "refit", True), [True, False])
        check_verbose(self.verbose)
        check_devices(self.device)
        check_predict_dtype(self.predict_dtype, listed_devices(self.device))
        check_checkpoint_dir(self.checkpoint_dir)
        check_n_jobs(self.n_jobs)

    # Fitting.

    def fit(
        self: Self,
        X: InputLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train the members.

        Parameters
        ----------
        X : array of any rank, DataFrame, sparse matrix, dict of arrays, Dataset or DataLoader
            The inputs. A Dataset or a memory map is read a batch at a time. A DataLoader's options
            take the place of the net's `batch_size` and `iterator_train__*`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), optional
            The targets. A Dataset of (x, y) pairs needs none, and nor do frozen members under a
            combiner that learns nothing.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row in the loss. A row of weight 0 is not trained on.
        groups : array-like of shape (n_samples,), optional
            Rows of a group stay on one side of every split.

        Returns
        -------
        self
        """
        with interruptible():
            self._fit((X, y, sample_weight, groups), warm_start_copy(self))
        return self

    def fit_transform(
        self,
        X: InputLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Train the members, and return their predictions for `X` side by side.

        With `cv`, each row's predictions come from networks that were not trained on it.
        """
        with interruptible():
            table = self._fit((X, y, sample_weight, groups), warm_start_copy(self))
        if table is None or self.cv is None:
            return self._in_chunks(self._aggregation().transform, X)
        return table

    @fresh_fit
    def _fit(
        self,
        arguments: FitArguments,
        earlier: BaseEnsemble | None = None,
        classes: ArrayLike | None = None,
        *,
        partial: bool = False,
    ) -> np.ndarray | None:
        """Train new members. Returns their out-of-fold predictions, if there are folds."""
        self._check_params()
        templates = read_templates(self)
        data, folder = self._begin_fit(templates, arguments, earlier, classes, partial=partial)
        fit = FitContext(self, templates, data, partial=partial, earlier=earlier, folder=folder)
        try:
            with fit.trainer:
                table = self._fit_members(fit)
        except KeyboardInterrupt as interrupt:
            if not fit.trainer.results or (note := keep_trained_members(self, fit)) is None:
                raise
            record_fallback(self, fit)
            raise PartlyFitted(
                f"The fit was interrupted. The ensemble can predict, but is only partly trained, "
                f"and has {len(self._names)} of its {len(templates)} members.{note}"
            ) from interrupt
        record_fallback(self, fit)
        return table

    def _begin_fit(
        self,
        templates: list[Template],
        arguments: FitArguments,
        earlier: BaseEnsemble | None = None,
        classes: ArrayLike | None = None,
        *,
        partial: bool = False,
    ) -> tuple[Data, Folder | None]:
        """Read the data, set what is known before training, and open the checkpoints."""
        data = read_arguments(self, arguments, getattr(earlier, "classes_", classes), templates)
        if earlier is None:
            first, state = templates[0], self.random_state
            if state is None and not first.listed:
                state = getattr(first.estimator, "random_state", None)
            (self._seed,) = draw_seeds(state, 1)
        else:
            check_warm_start(earlier, templates, data)
        warn_of_settings(templates, self)
        forget(self)
        nets = [each.estimator for each in templates if isinstance(each.estimator, BaseNet)]
        data.inputs.check_features(self, reset=True, rigid=any(net._sizes_module() for net in nets))
        if any(net._encodes(data.inputs) for net in nets):
            data.inputs.encoder = getattr(earlier, "encoder_", None)
            self.encoder_ = data.table_encoder()
        self._task, self._n_outputs, self._conformal = data.task, data.n_outputs, None
        self._y_form = (data.labels.ndim, data.labels.dtype)
        self._y_digest, self._x_digest = data.digests()
        if earlier is not None and not earlier._has_only_seen(data):
            self._y_digest = None
        if data.classes is not None:
            self.classes_ = data.classes
        Members.declare(self, templates)
        folder = None
        if self.checkpoint_dir is not None and not partial:
            folder, self._seed = open_checkpoints(self, data, self._seed, earlier)
        return data, folder

    def _fit_members(self, fit: FitContext) -> np.ndarray | None:
        data, earlier, refit = fit.data, fit.earlier, getattr(self, "refit", True)
        step_learns = prepare_final_step(self, data)
        folds = choose_folds(self, earlier, data, required=step_learns)
        self._kept_folds = None if refit else folds
        fit.rows = {fold: train for fold, (train, _) in enumerate(folds)}
        fitted: ByFold = {fold: {} for fold in ([None, *fit.rows] if refit else fit.rows)}
        if earlier is not None:
            fitted |= Members(earlier).by_fold()
        self._add_members(fit, fitted)
        Members.store(self, {None: fitted[None]} if refit else fitted)
        members = Members(self)
        table = members.predict_out_of_fold(data.inputs, fitted, folds) if folds else None
        if step_learns and table is not None:
            fit_final_step(self, data, table)
        self._after_training(fit)
        # The members that a warm start keeps may have held out rows of other data.
        same_data = self._y_digest is not None and (
            earlier is None or hasattr(earlier, "oof_score_") or earlier._conformal is not None
        )
        if same_data or (folds and refit):
            self._conformal = calibrate(self, data, of_folds(fitted, folds))
        if same_data and all(hasattr(net, "held_out_rows_") for net in members.estimators):
            self._store_scores("oof", self._aggregation().predict_held_out(data.inputs), data)
        return table

    def _has_only_seen(self, data: Data) -> bool:
        """Whether all training so far was on these rows, in this order."""
        y, x = data.digests()
        return y == self._y_digest and self._x_digest in (None, x)

    def _store_scores(self, prefix: str, values: np.ndarray, data: Data) -> None:
        """Store predictions for the training rows (NaN where there is none) and their score."""
        scored = ~np.isnan(values).all(axis=1)
        weights = None if data.weights is None else data.weights[scored]
        metric = accuracy_score if is_classifier(self) else r2_score
        score = metric(data.labels[scored], self._decide(values[scored]), sample_weight=weights)
        setattr(self, f"{prefix}_score_", score)
        if is_classifier(self):
            setattr(self, f"{prefix}_decision_function_", values)
        else:
            setattr(self, f"{prefix}_prediction_", self._decide(values))

    def _partial_fit(self: Self, arguments: FitArguments, classes: ArrayLike | None = None) -> Self:
        if self.checkpoint_dir is not None:
            warn(
                f"checkpoint_dir={self.checkpoint_dir!r} has no effect on partial_fit. Call "
                "skens.save between the calls instead."
            )
        with interruptible():
            if hasattr(self, "estimators_"):
                self._fit_further(arguments, classes)
            else:
                self._fit(arguments, classes=classes, partial=True)
        return self

    def _fit_further(self, arguments: FitArguments, classes: ArrayLike | None) -> None:
        self._check_params()
        templates = read_templates(self)
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(
                f"classes={classes!r} differs from the first, {self.classes_!r}. Leave it out."
            )
        if [template.name for template in templates[: len(self._names)]] != self._names:
            raise ValueError(
                "estimator or n_estimators has changed since fit, but partial_fit trains the "
                "existing members. Set them back, or call fit."
            )
        data = read_arguments(self, arguments, getattr(self, "classes_", None), templates)
        check_same_problem(self, data)
        if not self._has_only_seen(data):
            self._y_digest = None
        fit, fitted = FitContext(self, templates, data, partial=True), Members(self).by_fold()
        try:
            with fit.trainer, undone_on_error(self.estimators_):
                self._train_further(fit, fitted)
                Members.store(self, fitted)
                self._after_training(fit)
        except KeyboardInterrupt as interrupt:
            self._conformal = None
            raise PartlyFitted(
                "partial_fit was interrupted. The ensemble can predict, but its members have had "
                "only a part of this training."
            ) from interrupt
        for name in [name for name in vars(self) if name.startswith("oof_")]:
            delattr(self, name)  # the members have changed, and may have seen those rows
        self._conformal = None
        record_fallback(self, fit)

    # Prediction.

    @property
    def named_estimators_(self) -> Bunch:
        """The members by name. With ``refit=False``, each is a list of its folds' networks."""
        return Members(self).by_name()

    def transform(self, X: InputLike) -> np.ndarray:
        """The members' predictions side by side, as a combiner reads them.

        Returns
        -------
        ndarray of shape (n_samples, total number of member outputs)
            Member after member. `get_feature_names_out` names the columns.
        """
        return self._in_chunks(self._aggregation().transform, X)

    def predict_members(self, X: InputLike) -> np.ndarray:
        """Each member's predictions, of shape (n_samples, n_members, n_outputs).

        A classifier's are in the order of `classes_`, with zero for labels that a member lacks.
        """
        aggregation = self._aggregation()
        align = aggregation.members.align
        advice = "the members don't fit in one array. Use transform"

        def aligned(inputs: Inputs, rows: Rows) -> np.ndarray:
            outputs = enumerate(aggregation.member_outputs(inputs, rows))
            return np.stack([align(index, output, advice) for index, output in outputs], axis=1)

        return self._in_chunks(aligned, X)

    def get_feature_names_out(self, input_features: Labels | None = None) -> np.ndarray:
        """The names of `transform`'s columns, each of the form ``member__label``."""
        columns = Members(self).columns()
        check_input_features(self, input_features)
        return np.array([f"{name}__{label}" for name, label in columns], dtype=object)

    def _in_chunks(self, compute: Callable[[Inputs, Rows], np.ndarray], X: InputLike) -> np.ndarray:
        """The result of `compute(inputs, rows)` for all of X, in bounded working memory."""
        if is_streamed(X):
            return piece_by_piece(lambda piece: self._in_chunks(compute, piece), X)
        inputs = Inputs.for_fitted(X, self)
        if type(X) is np.ndarray and _is_small_and_finite(X):
            inputs.values = X  # scikit-learn's validation would take as long as the members
        n_values = _CHUNK_VALUES * (2 if self.predict_dtype == "float32" else 1)
        size = max(_MIN_CHUNK_ROWS, n_values // (len(self.estimators_) * self._n_outputs))
        if self.verbose:  # small chunks keep the bar moving for large members
            size = min(size, max(_MIN_CHUNK_ROWS, len(inputs) // _BAR_STEPS))
        if len(inputs) > size:  # a chunk ends where a member's own batch would
            batch = Members(self).common_batch_size(inputs)
            size = max(batch, size - size % batch)
        if len(inputs) <= size:
            return np.ascontiguousarray(compute(inputs, None))
        with rows_bar(self, len(inputs)) as bar:
            for start in range(0, len(inputs), size):
                chunk = compute(inputs, np.arange(start, min(start + size, len(inputs))))
                if not start:
                    result = np.empty((len(inputs), *chunk.shape[1:]), chunk.dtype)
                result[start : start + size] = chunk
                bar.update(len(chunk))
        return result

    def _decide(self, values: np.ndarray) -> np.ndarray:
        """What `predict` returns, given the probabilities or targets as a matrix."""
        if self._task == "regression":
            return values[:, 0] if self._y_form[0] == 1 else values
        if self._task == "multilabel":
            return (values > getattr(self, "_threshold", 0.5)).astype(self._y_form[1])
        return self.classes_[values.argmax(axis=1)]

    def to_torch(self) -> torch.nn.Module:
        """Export the members and their aggregation as one plain torch module.

        Returns
        -------
        torch.nn.Module
            A copy in evaluation mode. It takes a tensor of inputs, and gives what `predict_proba`
            gives, or a regressor's `predict`. For a table with categories, dates or text, the
            tensor is ``encoder_.transform(X)``.
        """
        return to_torch(self)

    def _torch_steps(self, method: str) -> list[torch.nn.Module]:
        """Modules that compute `transform` or, for "predict", `predict_proba` or `predict`."""
        if method == "transform":
            check_not_overridden(self, ["transform"])
            return self._aggregation().transform_steps()
        check_not_overridden(self, ["predict_proba" if is_classifier(self) else "predict"])
        flat = is_regressor(self) and self._y_form[0] == 1
        return self._aggregation().predict_steps() + [Formula(first_column)] * flat

    # Parameters, tags and copies.

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """The parameters. Those of a listed member are named ``name__param``."""
        params = super().get_params(deep=deep)
        for name, member in listed_members(self.estimator).items() if deep else ():
            params.setdefault(name, member)
            if hasattr(member, "get_params") and not isinstance(member, type):
                params.update({f"{name}__{k}": v for k, v in member.get_params().items()})
        return params

    def set_params(self: Self, **params: Any) -> Self:
        """Set parameters. A listed member's name replaces it; ``name__param`` reaches into it."""
        if "estimator" in params:
            self.estimator = params.pop("estimator")
        top_level, names = self.get_params(deep=False), listed_members(self.estimator)
        replaced = {name: params.pop(name) for name in names if name in params.keys() - top_level}
        if replaced and is_member_list(self.estimator):
            self.estimator = [(name, replaced.get(name, each)) for name, each in self.estimator]
        holders = {**top_level, **listed_members(self.estimator), **params}
        for key in params:
            name, nested, _ = key.partition("__")
            if name not in top_level and name not in names:
                known = sorted([*top_level, *names])
                raise ValueError(
                    f"Invalid parameter {name!r} for {type(self).__name__}. Valid parameters are "
                    f"{known}.{suggestion(name, known)}"
                )
            if nested and not hasattr(holders[name], "set_params"):
                net = "NetClassifier" if is_classifier(self) else "NetRegressor"
                combiner = "GeometricCombiner()" if is_classifier(self) else "RegressionCombiner()"
                examples = {"combiner": combiner, "final_estimator": "a linear model"}
                example = examples.get(name, f"{net}(module)")
                raise ValueError(
                    f"{key} can't be set, since {name}={holders[name]!r:.60} has no parameters. "
                    f"Set {name} to an estimator first, such as {example}."
                )
        return super().set_params(**params)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        make, arguments, state, *rest = super().__reduce_ex__(protocol)
        if "estimators_" not in state:
            state = with_tensors_by_value(state)
        return make, arguments, state, *rest

    def __copy__(self: Self) -> Self:
        shallow = object.__new__(type(self))
        shallow.__dict__.update(self.__dict__)
        return shallow

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        given = list(listed_members(self.estimator).values()) or [self.estimator]
        others = other_estimators(self.estimator)
        tags.input_tags.sparse = all(get_tags(each).input_tags.sparse for each in others)
        tags.input_tags.allow_nan = all(map(_allows_nan, given))
        tags.input_tags.three_d_array = not others
        return tags


def _allows_nan(given: EstimatorLike) -> bool:
    if isinstance(given, BaseEstimator):
        return bool(get_tags(given).input_tags.allow_nan)
    return given is None or is_builtin(given) or given == "drop"


def _is_small_and_finite(X: np.ndarray) -> bool:
    return X.dtype.kind in "iuf" and 0 < X.size <= _SMALL_ARRAY_SIZE and bool(np.isfinite(X).all())
