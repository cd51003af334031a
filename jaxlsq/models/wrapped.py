"""A user's function or an expression, as a model."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging
from jaxlsq.models.base import Model
from jaxlsq.models.curve import Curve, Limits, Values, given
from jaxlsq.portable import xp
from jaxlsq.problem.data import is_pandas
from jaxlsq.problem.expressions import Formula
from jaxlsq.problem.signature import Signature, check_names
from jaxlsq.tracing import numpy_tracer
from jaxlsq.tracing.snapshot import snapshot


@dataclass(frozen=True, repr=False)
class Wrapped(Model):
    """A user's function or an expression."""

    function: Callable[..., Any]
    names: tuple[str, ...]
    """As the function knows them."""
    starts: tuple[tuple[str, Any], ...] = ()
    prefix: str = ""

    @property
    def __name__(self) -> str:
        function = getattr(self.function, "func", self.function)
        return self.prefix + getattr(function, "__name__", "function").strip("<>")

    @property
    def param_names(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in self.names)

    @property
    def natural_bounds(self) -> dict[str, tuple[float | None, float | None]]:
        bounds = getattr(self.function, "natural_bounds", {})
        return {self.prefix + name: pair for name, pair in bounds.items()}

    def prefixed(self, prefix: str) -> Self:
        return replace(self, prefix=prefix + self.prefix)

    def _snapshot(self, copy: Callable[[Any], Any]) -> Self:
        return replace(self, function=copy(self.function))

    def _evaluate(self, x: Any, values: Values) -> Array:
        unprefixed = {name: values[self.prefix + name] for name in self.names}
        return numpy_tracer.unwrap(Signature.of(self.function).call(self.function, x, unprefixed))

    def _known(self, limits: Limits) -> Values:
        known = {self.prefix + name: value for name, value in self.starts} | given(limits)
        return {name: known[name] for name in self.param_names if name in known}

    def _at_start(self, x: Any, shape: tuple[int, ...], limits: Limits, per_fit_x: bool) -> Array:
        """For y of this `shape`. The function is written for one curve, and may change its x."""
        if len(known := self._known(limits)) < len(self.names):
            return 1.0
        if per_fit_x:
            each = (jax.tree.map(operator.itemgetter(i), x) for i in range(shape[0]))
            rows = (self._evaluate(snapshot(one), known) for one in each)
            values = np.real([np.broadcast_to(row, shape[1:]) for row in rows])
        else:
            values = xp.real(self._evaluate(x if is_staging() else snapshot(x), known))
        return xp.where(xp.isfinite(values), values, 0)

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        """The function at its start, if it has one; and as a term, a line for what that misses."""
        line = [xp.ones_like(curve.y), *curve.centred] if curve.is_term(self) else []
        return [curve.functions[id(self)], *line]

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        values = dict.fromkeys(self.param_names, 1.0) | self._known(curve.limits)
        lead = weights[0].shape
        return {k: xp.broadcast_to(v, lead + np.shape(v)) for k, v in values.items()}, weights[0]


class Expression(Wrapped):
    @property
    def guess(self) -> NoReturn:  # type: ignore[override]
        # So a p0 that leaves a parameter out is reported, as it is for a plain function.
        raise AttributeError("An expression has no guess.")


def expression(text: str, variables: Iterable[str] | str = ("x",)) -> Model:
    """A model from a formula such as `"a*exp(-k*x) + c"`.

    Every name but the `variables` and `pi` is a parameter, in order of first appearance. The
    model's x is an array for one variable, or a dict by name. A name with spaces or units goes in
    backticks.
    """
    formula = Formula.parse(text, [variables] if isinstance(variables, str) else list(variables))
    return Expression(formula, formula.param_names)


def as_model(model: Any, x: Any) -> Any:
    """Text as an expression in x, or in the keys of a dict or DataFrame; anything else as it is."""
    if not isinstance(model, str):
        return model
    is_table = isinstance(x, Mapping) or (is_pandas(x) and x.ndim == 2)
    return expression(model, x.keys() if is_table else "x")


def wrap(function: Callable[..., Any] | str, p0: Mapping[str, float] | None = None) -> Model:
    """A plain function `f(x, a, b)` or an expression in x, as a model that adds and multiplies.

    Its parameters start at `p0`, else at their float defaults, else at 1.
    """
    if isinstance(function, str):
        function = expression(function)
    if isinstance(function, Model) and not p0:
        return function
    if not callable(function):
        raise TypeError(
            f"A model combines with a model, a function or an expression, not {function!r:.60}. "
            "For a known number, use models.constant and fix its offset."
        )
    signature, p0 = Signature.of(function), dict(p0 or {})
    if signature.star:
        raise TypeError(f"The function must name its parameters, not take *{signature.star}.")
    check_names("p0", p0, signature.declared)
    names = signature.default_start(is_part=True) | p0 if signature.declared else {}
    starts = {name: value for name, value in signature.defaults if name in names} | p0
    ordered = tuple(name for name in signature.declared if name in names)
    return Wrapped(function, ordered, tuple(starts.items()))
