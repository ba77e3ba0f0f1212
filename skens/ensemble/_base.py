"""What all ensembles share: their parameters, and the course of a fit."""

from __future__ import annotations

import copy
import zlib
from abc import abstractmethod
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import get_tags

from skens._data._data import Data, read_data
from skens._data._inputs import Inputs
from skens._stack._cache import forget
from skens._training._divergence import undone_on_error
from skens._utils._checks import (
    check_n_jobs,
    check_option,
    check_positive,
    check_verbose,
    fresh_fit,
)
from skens._utils._interrupt import PartlyFitted, interruptible
from skens._utils._seeds import draw_seeds
from skens._utils._warnings import warn
from skens.ensemble._crew import Crew
from skens.ensemble._devices import check_devices
from skens.ensemble._fitted import FittedEnsemble
from skens.ensemble._restart import check_reinitialize, warn_if_alike
from skens.ensemble._resuming import check_checkpoint_dir, open_checkpoints
from skens.ensemble._templates import (
    DEFAULT_COUNT,
    Template,
    declared_classes,
    read_templates,
    warn_of_unused_settings,
)
from skens.nets import MLP, SoftTree
from skens.nets._base import BaseNet

Self = TypeVar("Self", bound="BaseEnsemble")


@dataclass(eq=False, repr=False)
class BaseEnsemble(FittedEnsemble):
    """Trains members, as a strategy says.

    The parameters are dataclass fields, so a subclass lists only those that it adds.
    """

    estimator: Any = None
    n_estimators: int = DEFAULT_COUNT
    _: KW_ONLY
    reinitialize: Any = None
    vectorize: bool | str = "auto"
    warm_start: bool = False
    device: Any = None
    mixed_precision: bool | str = False
    n_jobs: int | None = None
    random_state: Any = None
    checkpoint_dir: Any = None
    verbose: int = 0

    _takes_any_estimator: ClassVar[bool] = False
    _takes_lists: ClassVar[bool] = False
    _starts_several_nets: ClassVar[bool] = True
    _uses_raw_outputs: ClassVar[bool] = True  # as opposed to each member's own predictions

    @abstractmethod
    def _fit_members(self, crew: Crew, earlier: Any) -> np.ndarray | None:
        """Set `estimators_`, keeping those of the `earlier` fit if there is one.

        Returns the out-of-fold table, if `fit_transform` is to give one.
        """

    @abstractmethod
    def _train_further(self, crew: Crew) -> None:
        """Train the fitted members on the crew's data."""

    def fit(
        self: Self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Train the members.

        Parameters
        ----------
        X : array of any rank, DataFrame, sparse matrix, dict of arrays, or torch Dataset
            The inputs. A Dataset or a memory map is read a batch at a time.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), optional
            The targets. A Dataset of (x, y) pairs needs none.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row in the loss. A row of weight 0 is not trained on.
        groups : array-like of shape (n_samples,), optional
            Rows of a group stay on one side of every split.

        Returns
        -------
        self
        """
        with interruptible():
            self._fit(self._earlier(), X, y, sample_weight, groups)
        return self

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> np.ndarray:
        """Train the members, and give their predictions for `X` side by side.

        With `cv`, each row's predictions come from networks that were not trained on it.
        """
        with interruptible():
            table = self._fit(self._earlier(), X, y, sample_weight, groups)
        return self._in_chunks(self._table, X) if table is None else table

    def _earlier(self) -> Any:
        return copy.copy(self) if self.warm_start is True and hasattr(self, "estimators_") else None

    @fresh_fit
    def _fit(
        self, earlier: Any, *arguments: Any, classes: Any = None, partial: bool = False
    ) -> np.ndarray | None:
        self._check_params()
        templates = read_templates(self)
        data = self._read(arguments, getattr(earlier, "classes_", classes), templates)
        if earlier is None:
            self._seed = self._draw_seed(templates)
        else:
            earlier._check_growth(templates, data)
        copies = Counter(id(template.estimator) for template in templates)
        for key, estimator in {id(t.estimator): t.estimator for t in templates}.items():
            if self.reinitialize is None and self._starts_several_nets and copies[key] > 1:
                warn_if_alike(estimator)
            warn_of_unused_settings(estimator, self)
        forget(self)
        nets = [template.estimator for template in templates]
        rigid = any(isinstance(net, BaseNet) and net._sizes_module() for net in nets)
        data.inputs.check_features(self, reset=True, rigid=rigid)
        if any(isinstance(net, BaseNet) and net._encodes(data.inputs) for net in nets):
            data.inputs.encoder = getattr(earlier, "encoder_", None)
            self.encoder_ = data.table_encoder()
        self._task, self._n_outputs = data.task, data.n_outputs
        self._y_form = (data.labels.ndim, data.labels.dtype)
        if data.classes is not None:
            self.classes_ = data.classes
        self._names = [template.name for template in templates]
        folder = None
        if self.checkpoint_dir is not None and not partial:
            folder, self._seed = open_checkpoints(self, data, self._seed, earlier)
        crew = Crew(self, templates, data, self._seed, partial=partial, folder=folder)
        try:
            with crew.trainer:
                table = self._fit_members(crew, earlier)
                self._score_held_out_rows(data, earlier)
        except KeyboardInterrupt as interrupt:
            if not crew.reasons or (note := self._salvage(crew, earlier)) is None:
                raise
            self._note_path(crew, earlier)
            raise PartlyFitted(
                f"The fit was interrupted. The ensemble can predict, but is only partly trained, "
                f"and has {len(self._names)} of its {len(templates)} members.{note}"
            ) from interrupt
        self._note_path(crew, earlier)
        return table

    def _score_held_out_rows(self, data: Data, earlier: Any) -> None:
        """Set the `oof_` attributes, if all members stopped on rows of this data."""
        self._y_digest = zlib.crc32(np.ascontiguousarray(data.y).data)
        if not all(hasattr(member, "held_out_rows_") for member in self.estimators_):
            return
        if earlier is not None and not (
            hasattr(earlier, "oof_score_") and earlier._y_digest == self._y_digest
        ):
            return  # the members that the warm start keeps held out rows of other data
        values = self._held_out_predictions(data.inputs)
        self._report_scores("oof", values, data)

    def _held_out_predictions(self, inputs: Inputs) -> np.ndarray:
        """The predictions for the rows that all members held out, and NaN for the others."""
        values = np.full((len(inputs), self._n_outputs), np.nan)
        rows = self.estimators_[0].held_out_rows_
        values[rows] = self._predict(inputs, rows)
        return values

    def _report_scores(self, prefix: str, values: np.ndarray, data: Data) -> None:
        """Keep predictions for the training rows, NaN where there is none, and their score."""
        scored = ~np.isnan(values).all(axis=1)
        weights = None if data.weights is None else data.weights[scored]
        metric = accuracy_score if is_classifier(self) else r2_score
        score = metric(data.labels[scored], self._decide(values[scored]), sample_weight=weights)
        setattr(self, f"{prefix}_score_", score)
        if is_classifier(self):
            setattr(self, f"{prefix}_decision_function_", values)
        else:
            setattr(self, f"{prefix}_prediction_", self._decide(values))

    def _salvage(self, crew: Crew, earlier: Any) -> str | None:
        """After Ctrl-C, make an ensemble of what has been trained.

        Returns what else the warning should say, or None if there is nothing to keep.
        """
        (trained,) = crew.worth_keeping([None], warm=earlier is not None)
        if not trained:
            return None
        kept = earlier.estimators_ if earlier else []
        self.estimators_ = [*kept, *(each.estimator for each in trained.values())]
        self._names = self._names[: len(self.estimators_)]
        return ""

    def _partial_fit(self: Self, *arguments: Any, classes: Any = None) -> Self:
        if self.checkpoint_dir is not None:
            warn(
                f"checkpoint_dir={self.checkpoint_dir!r} has no effect on partial_fit. Call "
                "skens.save between the calls instead."
            )
        with interruptible():
            if hasattr(self, "estimators_"):
                self._fit_further(arguments, classes)
            else:
                self._fit(None, *arguments, classes=classes, partial=True)
        return self

    def _fit_further(self, arguments: tuple[Any, ...], classes: Any) -> None:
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
        data = self._read(arguments, getattr(self, "classes_", None), templates)
        self._check_same_problem(data)
        crew = Crew(self, templates, data, self._seed, partial=True)
        try:
            with crew.trainer, undone_on_error(self.estimators_):
                self._train_further(crew)
        except KeyboardInterrupt as interrupt:
            raise PartlyFitted(
                "partial_fit was interrupted. The ensemble can predict, but its members have had "
                "only a part of this training."
            ) from interrupt
        for name in [name for name in vars(self) if name.startswith("oof_")]:
            delattr(self, name)  # the members have changed, and may have seen those rows
        self._note_path(crew, None)

    def _check_params(self) -> None:
        check_positive("n_estimators", self.n_estimators, integer=True)
        check_reinitialize(self.reinitialize)
        check_option("vectorize", self.vectorize, ["auto", True, False])
        check_option("warm_start", self.warm_start, [True, False])
        check_verbose(self.verbose)
        check_devices(self.device)
        check_checkpoint_dir(self.checkpoint_dir)
        check_n_jobs(self.n_jobs)

    def _read(self, arguments: tuple[Any, ...], classes: Any, templates: list[Template]) -> Data:
        classify, whom = is_classifier(self), type(self).__name__
        data = read_data(*arguments, classify=classify, classes=classes, whom=whom)
        if classes is None and data.task == "multiclass":
            data = data.with_classes(declared_classes(templates, data.labels))
        return data.weighted_by_class(getattr(self, "class_weight", None))

    def _draw_seed(self, templates: list[Template]) -> int:
        own = None if templates[0].listed else getattr(templates[0].estimator, "random_state", None)
        return draw_seeds(own if self.random_state is None else self.random_state, 1)[0]

    def _check_same_problem(self, data: Data) -> None:
        data.inputs.check_features(self, reset=False)
        if (data.task, data.n_outputs) != (self._task, self._n_outputs):
            raise ValueError(
                f"y is a {data.task} target with {data.n_outputs} outputs, but the members were "
                f"trained on a {self._task} one with {self._n_outputs}. Fit a new ensemble."
            )

    def _check_growth(self, templates: list[Template], data: Data) -> None:
        """Check that a warm start can keep this fit's members."""
        self._check_same_problem(data)
        names = [template.name for template in templates]
        if names[: len(self._names)] != self._names:
            raise ValueError(
                f"With warm_start=True the {len(self._names)} fitted members must stay, but "
                f"n_estimators={self.n_estimators} or the list in estimator leaves some out. Add "
                "members, or set warm_start=False."
            )
        if names == self._names:
            warn(
                f"With warm_start=True and n_estimators still {len(names)}, fit adds no member. "
                "Raise n_estimators, or call partial_fit to train the members further."
            )

    def _note_path(self, crew: Crew, earlier: Any) -> None:
        idle = "no member was trained" if earlier is None else earlier.fallback_reason_
        reasons = dict.fromkeys(filter(None, crew.reasons or [idle]))
        self.fallback_reason_ = "; ".join(reasons) or None
        self.vectorized_ = not reasons

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        others = self._other_estimators()
        inputs = [get_tags(estimator).input_tags for estimator in others]
        given = list(self._listed().values()) or [self.estimator]
        tags.input_tags.sparse = all(each.sparse for each in inputs)
        tags.input_tags.allow_nan = all(map(_allows_nan, given))
        tags.input_tags.three_d_array = not others
        return tags


def _allows_nan(given: Any) -> bool:
    if isinstance(given, BaseEstimator):
        return bool(get_tags(given).input_tags.allow_nan)
    return given is None or given is MLP or given is SoftTree or given == "drop"
