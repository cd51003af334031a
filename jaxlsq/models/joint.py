"""The models of several experiments as one, whose parameters are shared by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from jaxlsq.models.base import Model
from jaxlsq.problem.signature import Signature, check_names
from jaxlsq.tracing.numpy_tracer import NumpyTracer, wrap


class Member(NamedTuple):
    name: str
    function: Callable[..., Any]
    names: tuple[str, ...]
    """Those of its parameters."""
    x: Any


@dataclass(frozen=True, eq=False)
class Joint:
    """It returns a dict by experiment. Its x is a dict too, of any that are not the data's own."""

    members: tuple[Member, ...]
    only: str | None = None
    """If this names an experiment, the x and the values are those of that one alone."""

    @property
    def __name__(self) -> str:
        return self.only or " and ".join(member.name for member in self.members)

    @property
    def param_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for member in self.members for name in member.names))

    @property
    def natural_bounds(self) -> dict[str, Any]:
        each = (getattr(member.function, "natural_bounds", {}) for member in self.members)
        return {name: pair for bounds in each for name, pair in bounds.items()}

    def __call__(self, x: Any, *values: Any) -> Any:
        params = dict(zip(self.param_names, values, strict=True))

        def of(member: Member, x: Any) -> Any:
            used = {name: params[name] for name in member.names}
            return Signature.of(member.function).call(member.function, x, used)

        if self.only:
            return of(next(member for member in self.members if member.name == self.only), x)
        if not isinstance(x, dict):
            raise TypeError("The x of a joint fit is a dict by experiment. Or ask result[name].")
        check_names("x", x, self.experiments, "experiments")
        return {m.name: of(m, self.x_of(m.name, x, values)) for m in self.members}

    def components(self, x: Any, *values: Any) -> dict[str, Any]:
        """The terms of the one experiment's model; of the whole, by experiment and term."""
        params, found = dict(zip(self.param_names, values, strict=True)), dict[str, Any]()
        for name, function, names, _ in self.members:
            if hasattr(function, "components") and self.only in (None, name):
                at = x if self.only else self.x_of(name, x, values)
                terms = function.components(at, **{key: params[key] for key in names})
                found |= {k if self.only else f"{name} {k}": v for k, v in terms.items()}
        return found

    def _peaks(self) -> list[tuple[str, Any]]:
        """If one prefix stands for peaks of different kinds, each has its experiment's name too."""
        ours = (each for each in self.members if self.only in (None, each.name))
        found = [
            (name, *peak)
            for name, function, *_ in ours
            if isinstance(function, Model)
            for peak in function._peaks()
        ]
        kinds = {(prefix, type(peak)) for _, prefix, peak in found}
        is_clear = len(kinds) == len(dict(kinds))
        return [(prefix if is_clear else f"{name} {prefix}", peak) for name, prefix, peak in found]

    @property
    def has_components(self) -> bool:
        ours = (each.function for each in self.members if self.only in (None, each.name))
        return any(hasattr(function, "components") for function in ours)

    @property
    def experiments(self) -> list[str]:
        return [member.name for member in self.members]

    def x_of(self, name: str, given: dict[str, Any], params: Any) -> Any:
        """The one that is given; else the experiment's own, as the kind of array `params` has."""
        leaves = jax.tree.leaves(params, is_leaf=lambda leaf: isinstance(leaf, NumpyTracer))
        own = self.members[self.experiments.index(name)].x
        is_wrapped = any(isinstance(leaf, NumpyTracer) for leaf in leaves)
        return given.get(name, wrap(own, plain=True) if is_wrapped else own)

    def _snapshot(self, copy: Callable[[Any], Any]) -> "Joint":
        members = (m._replace(function=copy(m.function), x=copy(m.x)) for m in self.members)
        return replace(self, members=tuple(members))
