"""Ensembles whose members each make a prediction of their own."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Bunch
from skorch import NeuralNet

from skens._data._inputs import Inputs
from skens._training._foreign import is_plain_net, predict_foreign
from skens._training._jobs import Job, Result
from skens._training._plan import Plan
from skens._training._skorch import overridden
from skens._utils._checks import check_option, preview
from skens._utils._seeds import derive, seeded
from skens.combine import _labels
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._crew import Crew
from skens.ensemble._folds import Fold, make_folds
from skens.nets._predict import predict

_DEFAULT_FOLDS = 5


@dataclass
class Team:
    """One network for each member, all given the same rows: all of them, or a fold's."""

    rows: np.ndarray | None = None
    fold: int | None = None
    members: list[Any] = field(default_factory=list)
    samples: list[Any] = field(default_factory=list)  # the rows that each member drew


@dataclass(eq=False, repr=False, kw_only=True)
class Standalone(BaseEnsemble):
    """A strategy gives its `_plan`. One whose members come from a single net overrides `_grow`."""

    cv: Any = None
    refit: bool = True

    _uses_raw_outputs = False

    def _plan(self, crew: Crew) -> Plan:
        """The rows, loss and schedule of each member."""
        return Plan()

    def _grow(self, crew: Crew, teams: list[Team]) -> None:
        """Bring each team up to the full number of members."""
        plan, places, jobs = self._plan(crew), [], []
        for team in teams:
            for index in range(len(team.members), len(crew.templates)):
                team.members.append(crew.templates[index].estimator)
                team.samples.append(None)
                if not crew.templates[index].frozen:
                    places.append((team, index))
                    jobs.append(crew.new(index, plan, team.rows, team.fold))
        _train(crew, places, jobs)

    def _prepare_combining(self, crew: Crew) -> bool:
        """Check how the members will be combined, and say whether that is learned from labels."""
        return False

    def _learn_combining(self, crew: Crew, table: np.ndarray) -> None:
        """Learn to combine the members, from their out-of-fold predictions."""

    def _combine_unlearned(self, crew: Crew) -> str:
        """After Ctrl-C: combine the members that there are, and say how if that is not as set."""
        return ""

    def _after_training(self, crew: Crew) -> None:
        """Work out what else the strategy reports of its trained members."""

    def _check_params(self) -> None:
        super()._check_params()
        check_option("refit", self.refit, [True, False])

    def _fit_members(self, crew: Crew, earlier: Any) -> np.ndarray | None:
        self._labels = [self._labels_of(template.estimator) for template in crew.templates]
        learns = self._prepare_combining(crew)
        folds = self._folds(crew, earlier, learns)
        self._kept_folds = None if self.refit else folds
        fold_teams = [Team(train, fold) for fold, (train, _) in enumerate(folds)]
        kept = [Team()] if self.refit else fold_teams
        for team, old in zip(kept, earlier._teams() if earlier else (), strict=bool(earlier)):
            team.members, team.samples = old.members, old.samples
        self._grow(crew, [*kept, *fold_teams] if self.refit else kept)
        self._keep(kept)
        table = self._out_of_fold(crew, fold_teams, folds) if folds else None
        if learns and table is not None:
            self._learn_combining(crew, table)
        self._after_training(crew)
        return None if self.cv is None else table

    def _folds(self, crew: Crew, earlier: Any, learns: bool) -> list[Fold]:
        kept = earlier and earlier._kept_folds
        if earlier and (self.refit == bool(kept) or (kept and _n_rows(kept) != len(crew.data))):
            raise ValueError(
                "With warm_start=True the fitted members keep their folds, so refit can't change, "
                "and with refit=False neither can the rows. Set warm_start=False."
            )
        if self.cv is None and not learns:
            if not self.refit:
                raise ValueError(
                    "refit=False keeps the networks of the folds, but cv=None makes none. Set cv, "
                    "such as cv=5."
                )
            return []
        with seeded(derive(self._seed)):  # for a splitter that shuffles without a seed of its own
            return kept or make_folds(_DEFAULT_FOLDS if self.cv is None else self.cv, crew.data)

    def _salvage(self, crew: Crew, earlier: Any) -> str | None:
        folds: Any = range(len(self._kept_folds)) if self._kept_folds else [None]
        old = earlier._teams() if earlier else [Team() for _ in folds]
        trained = crew.worth_keeping(folds, warm=earlier is not None)
        found = [self._found(crew, *pair) for pair in zip(old, trained, strict=True)]
        best = max(zip(map(bool, trained), found, strict=True), key=lambda x: (x[0], len(x[1])))
        if not best[0]:
            return None
        # Folds that lack one of those members are left out.
        places = sorted(best[1])
        whole = [fold for fold, own in enumerate(found) if own.keys() >= set(places)]
        columns = [zip(*(found[fold][index] for index in places), strict=True) for fold in whole]
        self._keep([Team(None, None, list(nets), list(rows)) for nets, rows in columns])
        self._kept_folds = self._kept_folds and [self._kept_folds[fold] for fold in whole]
        self._labels = [self._labels[index] for index in places]
        named = places if crew.templates[0].listed else range(len(places))
        self._names = [self._names[index] for index in named]
        note = self._combine_unlearned(crew)
        with contextlib.suppress(ValueError):  # too few members for an out-of-bag score
            self._after_training(crew)
        return note

    def _found(self, crew: Crew, old: Team, trained: dict[int, Result]) -> dict[int, Any]:
        """After Ctrl-C: a team's members by number, each with the rows that it drew."""
        return {
            **{i: (each.estimator, None) for i, each in enumerate(crew.templates) if each.frozen},
            **dict(enumerate(zip(old.members, old.samples, strict=True))),
            **{index: (each.estimator, each.samples) for index, each in trained.items()},
        }

    def _keep(self, teams: list[Team]) -> None:
        """Set `estimators_`, member after member. A frozen one stands once for all folds."""
        self.estimators_ = []
        self._samples: list[Any] = []
        self._nets_of: list[list[int]] = []
        for index, first in enumerate(teams[0].members):
            own = teams[:1] if isinstance(first, FrozenEstimator) else teams
            self._nets_of.append(
                list(range(len(self.estimators_), len(self.estimators_) + len(own)))
            )
            self.estimators_ += [team.members[index] for team in own]
            self._samples += [team.samples[index] for team in own]

    def _teams(self) -> list[Team]:
        """The fitted members, as `_keep` was given them."""
        folds = range(len(self._kept_folds)) if self._kept_folds else [None]
        picks = [[own[(fold or 0) % len(own)] for own in self._nets_of] for fold in folds]
        return [
            Team(None, fold, [self.estimators_[i] for i in own], [self._samples[i] for i in own])
            for fold, own in zip(folds, picks, strict=True)
        ]

    def _train_further(self, crew: Crew) -> None:
        plan, teams = self._plan(crew), self._teams()
        trainable = [i for i in range(len(self._names)) if not crew.templates[i].frozen]
        places = [(team, index) for team in teams for index in trainable]
        jobs = [crew.resumed(team.members[i], i, plan, fold=team.fold) for team, i in places]
        _train(crew, places, jobs)
        self._keep(teams)
        self._after_training(crew)

    def _out_of_fold(self, crew: Crew, teams: list[Team], folds: list[Fold]) -> np.ndarray:
        table = np.empty((len(crew.data), sum(map(len, self._labels))))
        for team, (_, rows) in zip(teams, folds, strict=True):
            if len(rows):
                own = [self._output(m, crew.data.inputs, rows) for m in team.members]
                table[rows] = np.hstack(own)
        return table

    def _held_out_predictions(self, inputs: Inputs) -> np.ndarray:
        """Each row's mean prediction by the members that held it out."""
        total, counts = np.zeros((len(inputs), self._n_outputs)), np.zeros((len(inputs), 1))
        for member in self.estimators_:
            total[member.held_out_rows_] += self._output(member, inputs, member.held_out_rows_)
            counts[member.held_out_rows_] += 1
        return total / np.where(counts > 0, counts, np.nan)

    def _labels_of(self, estimator: Any) -> np.ndarray:
        """The labels of a member's columns: a frozen classifier's own, else the ensemble's."""
        if self._task == "multiclass" and isinstance(estimator, FrozenEstimator):
            return np.asarray(estimator.classes_)
        return getattr(self, "classes_", np.arange(self._n_outputs))

    def _output(self, member: Any, inputs: Inputs, rows: Any) -> np.ndarray:
        frozen = isinstance(member, FrozenEstimator)
        model = member.estimator if frozen else member
        classify = is_classifier(self)
        method = "predict_proba" if classify else "predict"
        tamed = isinstance(model, NeuralNet) and hasattr(model, "head_")
        if frozen and not is_plain_net(model):
            tamed = False  # it checks its own features
        if tamed and not overridden(model, (method, "forward", "forward_iter")):
            return predict(model, inputs, rows, self._prediction_device)
        values = predict_foreign(model, inputs, rows, classify=classify)
        n_labels = len(self._labels_of(member))
        if self._task == "multiclass" and not frozen and values.shape[1] < n_labels:
            return _spread(values, model.classes_, self.classes_)  # its rows lacked a class
        if values.shape[1] != n_labels:
            raise ValueError(
                f"A {type(model).__name__} gives {values.shape[1]} outputs a row, but {n_labels} "
                "are needed. Give members that predict the same targets as y holds."
            )
        return values

    def _member_outputs(self, inputs: Inputs, rows: Any) -> list[np.ndarray]:
        outputs = self._outputs(inputs, rows)
        if not self._kept_folds:
            return outputs
        return [np.mean([outputs[index] for index in own], axis=0) for own in self._nets_of]

    def _member_labels(self) -> list[np.ndarray]:
        return self._labels

    def _predict(self, inputs: Inputs, rows: np.ndarray | None) -> np.ndarray:
        return self._combine(self._table(inputs, rows))

    def _combine(self, table: np.ndarray) -> np.ndarray:
        """The prediction from the members' table, in which a member may be NaN on a row."""
        return np.nanmean(table.reshape(len(table), len(self._names), -1), axis=1)

    def predict_members(self, X: Any) -> np.ndarray:
        """Each member's predictions, of shape (n_samples, n_members, n_outputs).

        A classifier's are in the order of `classes_`, with zero for labels that a member lacks.
        """
        return super().predict_members(X)

    def _aligned(self, inputs: Inputs, rows: Any) -> np.ndarray:
        if self._task != "multiclass":
            return super()._aligned(inputs, rows)
        for name, labels in zip(self._names, self._labels, strict=True):
            if foreign := _labels.missing(list(labels), list(self.classes_)):
                raise ValueError(
                    f"Member {name!r} predicts {preview(foreign)}, which are not among classes_, "
                    "so the members don't fit in one array. Use transform."
                )
        aligned = zip(self._member_outputs(inputs, rows), self._labels, strict=True)
        return np.stack([_spread(values, own, self.classes_) for values, own in aligned], axis=1)

    @property
    def named_estimators_(self) -> Bunch:
        """The members by name. With ``refit=False``, each is a list of its folds' networks."""
        members = [[self.estimators_[index] for index in own] for own in self._nets_of]
        pairs = zip(self._names, members, strict=True)
        return Bunch(**{name: own if self._kept_folds else own[0] for name, own in pairs})


def _train(crew: Crew, places: list[tuple[Team, int]], jobs: list[Job]) -> None:
    """Run the jobs, and put each result in its place. One loss joins only the members of a team."""
    pairs = zip(places, jobs, strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: pair[1].plan.together and id(pair[0][0])):
        own, work = zip(*group, strict=True)
        later = [None] * (len(jobs) - 1 - jobs.index(work[-1]))
        for (team, index), trained in zip(own, crew.train(work, later=later), strict=True):
            team.members[index], team.samples[index] = trained.estimator, trained.samples


def _n_rows(folds: list[Fold]) -> int:
    return sum(len(held_out) for _, held_out in folds)


def _spread(values: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    aligned = np.zeros((len(values), len(classes)))
    aligned[:, _labels.positions(list(labels), list(classes))] = values
    return aligned
