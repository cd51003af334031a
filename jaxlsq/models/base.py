"""What every model can do. Models are immutable.

Its operators and `convolved` return subclasses, which are imported only when they are called.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, precision
from jaxlsq.models import matching
from jaxlsq.models.curve import Curve, Limits, Values
from jaxlsq.models.search import search
from jaxlsq.portable import xp
from jaxlsq.problem.integers import with_indices
from jaxlsq.problem.observations import as_x
from jaxlsq.problem.signature import check_names
from jaxlsq.tracing import numpy_tracer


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


def _wrap(other: Any) -> "Model":
    from jaxlsq.models.wrapped import wrap

    return wrap(other)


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
        from jaxlsq.models.combined import Sum

        return Sum(self, _wrap(other))

    def __radd__(self, other: Any) -> "Model":
        # The built-in sum starts from zero.
        return self if isinstance(other, int) and other == 0 else _wrap(other) + self

    def __mul__(self, other: Any) -> "Model":
        from jaxlsq.models.combined import product

        return product(self, _wrap(other))

    def __rmul__(self, other: Any) -> "Model":
        return _wrap(other) * self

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
