"""Make a usable ensemble of the members that were trained before Ctrl-C."""

from __future__ import annotations

import contextlib

from sklearn.base import BaseEstimator

from skens._training._jobs import Result
from skens.ensemble._context import FitContext
from skens.ensemble._final_step import use_untrained_final_step
from skens.ensemble._members import ByFold, Members


def keep_trained_members(ensemble: BaseEstimator, fit: FitContext) -> str | None:
    """Store the usable members. Returns a note for the warning, or None if there are none."""
    kept_folds, trained = ensemble._kept_folds, _usable_results(ensemble, fit)
    if not any(trained.values()):
        return None
    earlier = Members(fit.earlier).by_fold() if fit.earlier else {}
    found: ByFold = {}
    for fold, results in trained.items():
        found[fold] = fit.frozen_members() | earlier.get(fold, {})
        if ensemble._one_net:  # its members are the snapshots, or the net if no cycle has ended
            nets = [net for result in results.values() for net in result.snapshots]
            if nets or found[fold]:
                results = dict(enumerate(map(Result, nets), len(found[fold])))
        found[fold] |= results
    # The fold with the most members decides which are kept. Folds that lack any are left out.
    indices = max((sorted(found[fold]) for fold in found if trained[fold]), key=len)
    complete = [fold for fold in found if found[fold].keys() >= set(indices)]
    ensemble._kept_folds = kept_folds and [kept_folds[fold] for fold in complete]
    named = indices if fit.templates[0].listed else range(len(indices))
    Members.declare(ensemble, [fit.templates[index] for index in named])
    Members.store(ensemble, {fold: {i: found[fold][i] for i in indices} for fold in complete})
    note = use_untrained_final_step(ensemble, fit.data)
    with contextlib.suppress(ValueError):  # too few members for an out-of-bag score
        ensemble._after_training(fit)
    return note


def _usable_results(ensemble: BaseEstimator, fit: FitContext) -> ByFold:
    """The results of the kept folds that are trained well enough not to spoil the others.

    They have had at least half as much training as the most trained copy of the same estimator,
    and a whole epoch if any member has.
    """
    folds = ensemble._kept_folds
    latest: ByFold = {fold: {} for fold in range(len(folds))} if folds else {None: {}}
    for job, result in fit.trainer.results:
        if job.fold in latest:
            before = latest[job.fold].get(job.index, result)
            done = max(before.fraction_done, result.fraction_done)
            latest[job.fold][job.index] = result._replace(fraction_done=done)
    results = [item for members in latest.values() for item in members.items()]
    sources = [id(template.estimator) for template in fit.templates]
    most_done = {sources[0]: float(fit.earlier is not None and not fit.templates[0].listed)}
    for index, result in results:
        most_done[sources[index]] = max(most_done.get(sources[index], 0.0), result.fraction_done)
    needs_epoch = any(_has_epoch(result) for _, result in results)

    def is_usable(index: int, result: Result) -> bool:
        enough = result.fraction_done >= most_done[sources[index]] / 2
        return bool(result.snapshots) or (enough and (_has_epoch(result) or not needs_epoch))

    return {
        fold: {index: result for index, result in members.items() if is_usable(index, result)}
        for fold, members in latest.items()
    }


def _has_epoch(result: Result) -> bool:
    return bool(getattr(result.estimator, "history", True))
