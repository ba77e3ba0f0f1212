"""Ensembles whose members are copies of one net, taken along its training."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from skens._training._jobs import Job, Result
from skens._training._plan import Plan
from skens._training._skorch import fitted_copy, move
from skens.ensemble._crew import Crew
from skens.ensemble._devices import check_one_device
from skens.ensemble._standalone import Standalone, Team


class OneNet(Standalone):
    """A strategy gives the plan whose schedule keeps the members. Folds are stacked."""

    _starts_several_nets = False

    @abstractmethod
    def _cycles(self, count: int) -> Plan:
        """The plan that keeps `count` members."""

    def _start(self, crew: Crew, teams: list[Team], plan: Plan) -> list[Job]:
        """For each team without members, the job that runs `plan`."""
        return [crew.new(0, plan, team.rows, team.fold) for team in teams]

    def _grow(self, crew: Crew, teams: list[Team]) -> None:
        if len(teams) == 1:
            check_one_device(self, "without folds takes them all from one net")
        for had in sorted({len(team.members) for team in teams} - {self.n_estimators}):
            own = [team for team in teams if len(team.members) == had]
            plan = self._cycles(self.n_estimators - had)
            if had:  # a warm start goes on from the last member
                nets = [fitted_copy(team.members[-1]) for team in own]
                pairs = zip(nets, own, strict=True)
                jobs = [crew.resumed(net, 0, plan, team.rows, team.fold) for net, team in pairs]
            else:
                jobs = self._start(crew, own, plan)
            for team, trained in zip(own, crew.train(jobs), strict=True):
                team.members += trained.snapshots
                team.samples += [None] * len(trained.snapshots)
                if len(team.members) < self.n_estimators:
                    raise ValueError(
                        f"A callback stopped the training after {len(team.members)} of "
                        f"n_estimators={self.n_estimators} cycles. Remove the callback that stops."
                    )

    def _found(self, crew: Crew, old: Team, trained: dict[int, Result]) -> dict[int, Any]:
        nets = [*old.members, *(net for each in trained.values() for net in each.snapshots)]
        nets = nets or [each.estimator for each in trained.values()]  # no cycle has ended
        return {index: (net, None) for index, net in enumerate(nets)}

    def _after_training(self, crew: Crew) -> None:
        for net in self.estimators_:
            move(net, "cpu")
