"""Models as immutable objects that add and multiply."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, precision
from jaxlsq.models import matching
from jaxlsq.models.curve import Curve, Limits, Values, given
from jaxlsq.models.search import search
from jaxlsq.portable import xp
from jaxlsq.problem.data import is_pandas
from jaxlsq.problem.expressions import Formula
from jaxlsq.problem.integers import with_indices
from jaxlsq.problem.observations import as_x
from jaxlsq.problem.signature import Signature, check_names
from jaxlsq.tracing import numpy_tracer
from jaxlsq.tracing.snapshot import snapshot


def _run(function: Callable[..., Any], x: Any, *args: Any) -> Any:
    """`function(x, *args)` in float64 NumPy if eager, else in the kind of tracer that it got."""
    if not (is_traced(x, args) or is_staging()):
        with precision(), np.errstate(all="ignore"):
            found = with_indices(lambda x: function(x, *args), x, as_x(x))
            return jax.tree.map(lambda a: np.array(a)[()], found)
    leaves = jax.tree.leaves((x, args), is_leaf=lambda a: isinstance(a, numpy_tracer.NumpyTracer))
    out = function(x, *args)
    wrapped = any(isinstance(leaf, numpy_tracer.NumpyTracer) for leaf in leaves)
    return numpy_tracer.wrap(out) if wrapped else out


def measured(peaks: list[tuple[str, Any]], params: Values) -> Values:
    """What these peaks report, each under its prefix."""
    found: Values = {}
    for prefix, peak in peaks:
        values = (xp.asarray(numpy_tracer.unwrap(params[name])) * 1.0 for name in peak.names)
        each = peak.measures(*xp.broadcast_arrays(*values))
        found |= {prefix + name: value for name, value in each.items()}
    return found


class Model:
    """`model(x, <parameters>)`, by position or by name. Combine models with `+` and `*`."""

    __array_ufunc__ = None

    @property
    def __name__(self) -> str:
        raise NotImplementedError

    @property
    def param_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def natural_bounds(self) -> dict[str, tuple[float | None, float | None]]:
        """The limits that the model's meaning sets, such as a width's; `bounds` overrides them."""
        return {}

    def prefixed(self, prefix: str) -> Self:
        """The same model with `prefix` before the name of each parameter."""
        raise NotImplementedError

    def convolved(self, response: Any, shift: bool = False, *, causal: bool = True) -> "Model":
        """The model as an instrument shows it. The response is scaled to a sum of 1.

        A decay begins at the response. A peak, a step or a baseline is broadened where it stands.

        Args:
            response: Its values at the data's own x, which is then evenly spaced; or a pair
                `(x, values)` of its own, with which the model takes any x.
            shift: Fit `shift`, by which the response comes later in the data than was measured.
            causal: Whether decays, and functions of your own, are zero before x = 0. If not, they
                are broadened as peaks are.
        """
        from jaxlsq.models.convolved import Convolved, Response

        return Convolved(self, Response.of(response), "shift" if shift else None, bool(causal))

    def __call__(self, x: Any, /, *values: Any, **named: Any) -> Any:
        return _run(self._whole, x, self._bind(values, named))

    def guess(self, x: Any, y: Any, limits: Limits | None = None, weight: Any = None) -> Values:
        """A start for one curve, in which NaN marks a gap.

        `limits` is `{name: (low, high)}` for what is already known; equal ones give the value.
        `weight` is 1/sigma for each point.
        """
        return self._search(x, y if is_traced(y) else as_x(y), limits or {}, weight)

    def _search(
        self, x: Any, y: Any, limits: Limits, weight: Any = None, windows: Any = None
    ) -> Values:
        def alone(x: Any, *arrays: Any) -> Values:
            y, weight, windows = numpy_tracer.unwrap(arrays)
            found = search(self, x, xp.asarray(y)[None], limits, weight, windows)
            return {name: value[0] for name, value in found.items()}

        found = _run(alone, x, y, weight, windows)
        return {name: found[name] for name in self.param_names}

    def _search_many(self, x: Any, y: Array, limits: Limits, *rest: Any, per_fit_x: bool) -> Values:
        return _run(lambda x: search(self, x, y, limits, *rest, per_fit_x=per_fit_x), x)

    def _match(self, x: Any, y: Array, weight: Array | None, limits: Limits, windows: Any) -> Any:
        with np.errstate(all="ignore"):
            return matching.match(self, x, y, weight, limits, windows)

    def _aligned(self, values: Values, template: Values, limits: Limits) -> Values:
        return matching.aligned(self, values, template, limits)

    def _like_terms(self, limits: Limits) -> list[list[Any]]:
        """The sets of terms that could change places."""
        kinds: dict[Any, list[Any]] = {}
        for kind, term in self._kinds():
            if getattr(term, "shape_at", ()) and not limits.keys() & set(term.shape_names):
                kinds.setdefault(kind, []).append(term)
        return [like for like in kinds.values() if len(like) > 1]

    def _kinds(self) -> list[tuple[Any, Any]]:
        """Each term as it was written, after what it has in common with the like of it."""
        return [(type(self), self)]

    def _peaks(self) -> list[tuple[str, Any]]:
        """The terms that are peaks, each after its prefix."""
        peaks = (term for _, term in self._kinds() if hasattr(term, "measures"))
        return [(peak.names[0].removesuffix("height"), peak) for peak in peaks]

    def peaks(self, params: Mapping[str, Any]) -> Values:
        """The `area` and the `fwhm` of each peak that is a term, named with its prefix."""
        return dict(_run(lambda _, p: OrderedDict(measured(self._peaks(), p)), None, dict(params)))

    def __add__(self, other: Any) -> "Model":
        return Sum(self, wrap(other))

    def __radd__(self, other: Any) -> "Model":
        # The built-in sum starts from zero.
        return self if isinstance(other, int) and other == 0 else wrap(other) + self

    def __mul__(self, other: Any) -> "Model":
        left, right = self, wrap(other)
        # The data can determine only one overall scale.
        if left._has_scale and right._has_scale:
            if (unit := right._without_scale()) is not None:
                right = unit
            else:
                left = left._without_scale() or left
        return Product(left, right)

    def __rmul__(self, other: Any) -> "Model":
        return wrap(other) * self

    def __repr__(self) -> str:
        return f"<model {self.__name__}: {', '.join(self.param_names)}>"

    def _components(self, x: Any, /, *values: Any, **named: Any) -> dict[str, Array]:
        """Each term at x, by its name and in the order of the sum."""

        def terms(x: Any, values: Values) -> dict[str, Array]:
            found: dict[str, Array] = {}
            for i, term in enumerate(self._terms(), 1):
                name = term.__name__
                found[f"{name} ({i})" if name in found else name] = term._evaluate(x, values)
            # JAX would sort a plain dict.
            return OrderedDict(zip(found, xp.broadcast_arrays(*found.values()), strict=True))

        return dict(_run(terms, x, self._bind(values, named)))

    def _bind(self, values: tuple[Any, ...], named: Values) -> Values:
        names = self.param_names
        check_names("The call", named, names)
        if len(values) > len(names) or set(named) != set(names[len(values) :]):
            raise TypeError(f"{self.__name__} takes x and one value each for {', '.join(names)}.")
        return dict(zip(names, values, strict=False)) | named

    def _check_x(self, x: Any, batch_axes: int) -> None:
        """Refuse data that it cannot take, since it may be traced without seeing them."""

    def _whole(self, x: Any, values: Values) -> Array:
        out = self._evaluate(x, values)
        return out if xp.ndim(out) else xp.broadcast_to(out, np.shape(jax.tree.leaves(x)[0]))

    def _evaluate(self, x: Any, values: Values) -> Array:
        """The model's values; a scalar if they do not depend on x."""
        raise NotImplementedError

    def _parts(self) -> tuple[Any, ...]:
        """The models that are neither sums nor products."""
        return (self,)

    def _terms(self) -> tuple[Any, ...]:
        return (self,)

    @property
    def _has_scale(self) -> bool:
        """Whether the parameters are known to be able to multiply the model by any number."""
        return False

    def _without_scale(self) -> "Model | None":
        """The model with its one amplitude held at 1, if it has one."""
        return None

    # For the search, a model is a combination of columns that depend on a few shape parameters.

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        """Each `(..., B, n)`. A part whose shape is still NaN is a constant for now."""
        raise NotImplementedError

    def _held(self, curve: Curve, count: int) -> list[float]:
        """The weights of a term's `count` columns that the search must keep; NaN for the rest."""
        return [np.nan] * count

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        """The parameters for weights `(m, B, 1)`, and the factor that they cannot express."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class _Pair(Model):
    left: Model
    right: Model
    name: str = ""
    operation: ClassVar[Any]

    def __post_init__(self) -> None:
        if clash := [name for name in self.right.param_names if name in self.left.param_names]:
            raise ValueError(
                f"{self.left.__name__} and {self.right.__name__} both have {', '.join(clash)}. "
                "Tell them apart with a prefix, as in model.prefixed('b_'); to make two "
                "parameters equal, use tied."
            )

    @property
    def param_names(self) -> tuple[str, ...]:
        return self.left.param_names + self.right.param_names

    @property
    def natural_bounds(self) -> dict[str, tuple[float | None, float | None]]:
        return self.left.natural_bounds | self.right.natural_bounds

    def prefixed(self, prefix: str) -> Self:
        left, right = self.left.prefixed(prefix), self.right.prefixed(prefix)
        return replace(self, left=left, right=right, name=self.name and prefix + self.name)

    def _evaluate(self, x: Any, values: Values) -> Array:
        return self.operation(self.left._evaluate(x, values), self.right._evaluate(x, values))

    def _check_x(self, x: Any, batch_axes: int) -> None:
        for side in (self.left, self.right):
            side._check_x(x, batch_axes)

    def _parts(self) -> tuple[Any, ...]:
        return self.left._parts() + self.right._parts()

    def _snapshot(self, copy: Callable[[Any], Any]) -> Self:
        """The model with `copy` applied to the user's functions in it."""
        # Not `copy(side)`, whose limit on depth a long sum would pass.
        sides: list[Any] = [
            side._snapshot(copy) if hasattr(side, "_snapshot") else side
            for side in (self.left, self.right)
        ]
        return replace(self, left=sides[0], right=sides[1])


class Sum(_Pair):
    operation = operator.add

    @property
    def __name__(self) -> str:
        return self.name or f"{self.left.__name__} + {self.right.__name__}"

    components = Model._components

    def _terms(self) -> tuple[Any, ...]:
        return self.left._terms() + self.right._terms()

    def _kinds(self) -> list[tuple[Any, Any]]:
        return self.left._kinds() + self.right._kinds()

    @property
    def _has_scale(self) -> bool:
        return self.left._has_scale and self.right._has_scale

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        return self.left._columns(curve, shape) + self.right._columns(curve, shape)

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        count = len(self.left._columns(curve, shape))
        left, _ = self.left._assign(curve, shape, weights[:count])
        return left | self.right._assign(curve, shape, weights[count:])[0], 1.0


class Product(_Pair):
    operation = operator.mul

    @property
    def __name__(self) -> str:
        names = (side.__name__ for side in (self.left, self.right))
        return " * ".join(f"({name})" if "+" in name or "-" in name else name for name in names)

    @property
    def _has_scale(self) -> bool:
        return self.left._has_scale or self.right._has_scale

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        right = self.right._columns(curve, shape)
        return [a * b for a in self.left._columns(curve, shape) for b in right]

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        # The weights are nearly an outer product, whose largest entry's row and column factor it.
        table = weights.reshape(len(self.left._columns(curve, shape)), -1, *weights.shape[1:])
        i, j = (xp.argmax(abs(table).max(axis=other), axis=0)[None] for other in (1, 0))
        a = xp.take_along_axis(table, j[None], axis=1)[:, 0]
        row, largest = xp.take_along_axis(table, i[None], axis=0)[0], xp.take_along_axis(a, i, 0)
        b = xp.where(largest == 0, 1, row / largest)
        spare = self.left._assign(curve, shape, a)[1]
        right, back = self.right._assign(curve, shape, b * spare)
        left, rest = self.left._assign(curve, shape, a * back / xp.where(spare == 0, 1, spare))
        return left | right, rest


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
