"""How an ensemble's parameters are reached, copied and pickled."""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator, is_classifier
from skorch import NeuralNet

from skens._utils._checks import suggestion
from skens.ensemble._hashing import with_tensors_by_value
from skens.ensemble._templates import is_member_list


class MemberParams(BaseEstimator):
    """An estimator whose `estimator` may be a list of (name, estimator), or hold tensors."""

    estimator: Any

    def _listed(self) -> dict[str, Any]:
        return dict(self.estimator) if is_member_list(self.estimator) else {}

    def _other_estimators(self) -> list[Any]:
        """The given estimators that are neither nets nor modules."""
        given = list(self._listed().values()) or [self.estimator]
        return [e for e in given if hasattr(e, "fit") and not isinstance(e, NeuralNet | type)]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters. Those of a listed member are named ``name__param``."""
        params = super().get_params(deep=deep)
        for name, member in self._listed().items() if deep else ():
            params.setdefault(name, member)
            if hasattr(member, "get_params") and not isinstance(member, type):
                params.update({f"{name}__{k}": v for k, v in member.get_params().items()})
        return params

    def set_params(self, **params: Any) -> Any:
        """Set parameters. A listed member's name replaces it; ``name__param`` reaches into it."""
        if "estimator" in params:
            self.estimator = params.pop("estimator")
        own = self.get_params(deep=False)
        replaced = {
            name: params.pop(name) for name in self._listed() if name in params.keys() - own
        }
        if replaced:
            self.estimator = [(name, replaced.get(name, each)) for name, each in self.estimator]
        holders = {**own, **self._listed(), **params}
        for key in params:
            name, nested, _ = key.partition("__")
            if name not in own and name not in self._listed():
                known = sorted([*own, *self._listed()])
                raise ValueError(
                    f"Invalid parameter {name!r} for {type(self).__name__}. Valid parameters are "
                    f"{known}.{suggestion(name, known)}"
                )
            if nested and not hasattr(holders[name], "set_params"):
                net = "NetClassifier" if is_classifier(self) else "NetRegressor"
                examples = {"combiner": "GeometricCombiner()", "final_estimator": "a linear model"}
                example = examples.get(name, f"{net}(module)")
                raise ValueError(
                    f"{key} can't be set, since {name}={holders[name]!r:.60} has no parameters. "
                    f"Set {name} to an estimator first, such as {example}."
                )
        return super().set_params(**params)

    def __reduce_ex__(self, protocol: Any) -> Any:
        make, arguments, state, *rest = super().__reduce_ex__(protocol)
        if "estimators_" not in state:
            state = with_tensors_by_value(state)
        return make, arguments, state, *rest

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin
