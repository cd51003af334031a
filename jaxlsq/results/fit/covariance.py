"""The covariance of a large batch, or of a fit with no Jacobian, waits until it is asked for.

Its `Route` says where a result's errors come from. What is found on the way is kept, unless traced.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.batch import large
from jaxlsq.batch.postponed import Postponed
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function, nudges, traced_function
from jaxlsq.portable import with_entries
from jaxlsq.problem.problem import Problem, Structure
from jaxlsq.quota import memory_for_matrices
from jaxlsq.results.base import Result
from jaxlsq.results.fit.assemble import result_fields
from jaxlsq.results.fit.balance import with_priors_counted
from jaxlsq.results.fit.holding import with_data
from jaxlsq.results.fit.predicting import Predicting
from jaxlsq.results.pytree import result_type
from jaxlsq.results.tables import Summary
from jaxlsq.solvers.stages import DENSE_PARAMETERS, algebra_of
from jaxlsq.status import Role
from jaxlsq.tracing.numpy_tracer import unwrap

QUICK_PARAMETERS = 4_000
"""A summary waits for the covariance of up to so many, which takes some seconds."""
FOR_PRODUCTS = 48
"""The bytes that an entry of the covariance takes while a sparse factor gives it."""
MOST_SOLVES = 1_000
"""The most errors that are found at one request, if each takes a solve of its own."""


class Route(Enum):
    """The way to a result's errors."""

    FILE = auto()
    """It was loaded without its data, and has what was saved."""
    COVARIANCE = auto()
    """From the dense covariance, which it holds or forms."""
    FACTOR = auto()
    """All at once, from the factor of a sparse JᵀJ."""
    SOLVES = auto()
    """Those that are asked for, each by conjugate gradients."""


DENSE = Route.FILE, Route.COVARIANCE
"""These take dense gradients to `cov_root`."""


def kept(method: Callable[[Any], Any]) -> Any:
    """A property that is found once; but each time under a transform, since tracers expire."""
    once = functools.cached_property(method)
    once.__set_name__(object, f"_kept{method.__name__}")
    return property(
        lambda self: method(self) if self._is_traced else once.__get__(self), doc=method.__doc__
    )


@dataclasses.dataclass(frozen=True)
class Solved:
    """Stands for gradients `(*batch, *points, p)` whose `errors` have been found without them."""

    errors: Array

    @property
    def ndim(self) -> int:
        return self.errors.ndim + 1


class ErrorsByName(Mapping[str, Any]):
    """`stderr`, where each name's errors are found when it is looked up."""

    def __init__(self, result: "Deferring") -> None:
        self._result, self._places = result, result.layout.unflatten(np.arange(result.layout.size))

    def __getitem__(self, name: str) -> Array:
        result, places = self._result, np.asarray(self._places[name])
        errors = result.derive(lambda params: params[name]).stderr
        return np.where(result.roles[..., places] == Role.AT_BOUND, np.nan, errors)[()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def with_covariance(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run on the same fit with its covariance formed."""

    @functools.wraps(method)
    def run(self: "Deferring", *args: Any, **kwargs: Any) -> Any:
        return method(self._dense, *args, **kwargs)

    return run


def with_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """The like for what needs only the roles and the errors, which a sparse fit has without it."""

    @functools.wraps(method)
    def run(self: "Deferring", *args: Any, **kwargs: Any) -> Any:
        is_known = self._route in (Route.FACTOR, Route.FILE)
        return method(self if is_known else self._dense, *args, **kwargs)

    return run


@result_type
class Deferring(Predicting):
    """Its `cov_root` may be `Postponed`; or None, if the errors are to come from the data."""

    @property  # type: ignore[misc]
    def cov_root(self) -> Array:
        held = vars(self)["cov_root"]
        return held.formed if isinstance(held, Postponed) else held

    @cov_root.setter
    def cov_root(self, value: Any) -> None:
        vars(self)["cov_root"] = value

    def __getstate__(self) -> dict[str, Any]:
        # A factor is large, and soon made again.
        return {k: v for k, v in super().__getstate__().items() if k != "_kept_information"}

    @property
    def _structure(self) -> Structure:
        return self._source.structure or self._retraced

    @kept
    def _retraced(self) -> Structure:
        with precision_of(self.solution):
            return self._sample._problem().structure

    @property
    def _is_factored(self) -> bool:
        """Whether a sparse factor can give its errors."""
        if self._has_errors or self.stored:
            return False
        with precision_of(self.solution):
            return self.source.options.has_plain_errors and algebra_of(self._structure) == "sparse"

    @property
    def _has_room(self) -> bool:
        """Whether the dense covariance may be formed unasked."""
        if self._has_errors or self.stored:
            return self._has_errors
        if self._is_factored and self._structure.size > DENSE_PARAMETERS:
            return False
        return large.bytes_for_covariance(self._structure) <= memory_for_matrices()

    @property
    def _route(self) -> Route:
        if self.stored:
            return Route.FILE
        if not self._is_factored:
            return Route.COVARIANCE if self._has_room else Route.SOLVES
        # Only the dense covariance has a derivative, or shows a tie's fold.
        needs_dense = self._is_traced or self.source.model.tied
        return Route.COVARIANCE if needs_dense and self._has_room else Route.FACTOR

    @property
    def _quantities_route(self) -> Route:
        """The degrees of freedom of a balanced fit's quantities need their dense gradients."""
        route = self._route
        needs_dense = route is Route.FACTOR and self.source.options.blocks.is_balanced
        return Route.COVARIANCE if needs_dense and self._has_room else route

    @property
    def _dense(self) -> Any:
        """With its covariance, and the rank and roles that go with that."""
        return self if self._has_errors else self._formed

    @kept
    def _formed(self) -> Any:
        self._check_room(large.bytes_for_covariance(self._structure))
        return dataclasses.replace(self, **self._covariance())

    def _check_room(self, needed: int) -> None:
        if needed > memory_for_matrices():
            raise ValueError(
                f"The whole covariance of {self.layout.size:,} parameters would take "
                f"{needed / 1e9:,.0f} GB to form. Ask for the errors that you need, as "
                "stderr['name'] or derive(lambda p: p[:10])."
            )

    def _settled(self, held: Any = "settings") -> Problem:
        problem = self._problem()
        return problem.settled(problem.start, self._rows(self.settings, slice(None)), held)

    @with_data
    def _covariance(self) -> dict[str, Any]:
        solution = large.with_covariance(self._settled())
        found = result_fields(self.source, self.source.options.blocks, self.per_fit, solution)
        found = with_priors_counted(found, self.source, self.source.options.blocks, self.data.prior)
        # The sparse algebra has decided the rank already, and has probed.
        names = ["cov_root"] if self._is_factored else ["cov_root", "roles", "dof"]
        return {name: found[name] for name in names}

    @kept
    def _information(self) -> large.Information:
        return large.Information(self._settled(), self.dof.ravel())

    @property
    def _nudge(self) -> Array | None:
        if (route := self._quantities_route) in DENSE:
            return Result._nudge.fget(self if self.stored else self._dense)  # type: ignore[attr-defined]
        if route is Route.FACTOR and not self._is_traced:
            return self._within(nudges(self._rough_spreads[..., None], self.roles))
        return None

    def _errors_of(self, quantities: large.Quantities, **how: bool) -> Array:
        """`(*batch, k)`."""
        count = sum(math.prod(shape) for shape, _ in quantities.program.output_types)
        if count > MOST_SOLVES and self._route is Route.SOLVES:
            raise ValueError(
                f"Each of these {count:,} errors takes a solve of its own, and the limit is "
                f"{MOST_SOLVES:,}. Ask for some of them, as derive(lambda p: p['name'][:10])."
            )
        nudge = None if how else self._nudge
        nudge = nudge if nudge is None else nudge.reshape(-1, self.layout.size)[:, self._free]
        found = self._information.errors(quantities, nudge, **how)
        return self._if_converged(self._batched(found))

    def _quantities(self, f: Callable[[Any], Any]) -> large.Quantities:
        model = self.source.model
        traced = traced_function(
            lambda free, fixed: f(model.complete(free, fixed)),
            model.free,
            self.per_fit.get("fixed", {}),
        )
        return large.Quantities(traced.program, traced.inputs, traced.per_fit)

    def _flat_params(self, params: Any) -> list[Array]:
        parts = [params[key] for key in self.layout.keys] if self.layout.keys else params
        return self.layout.split(unwrap(parts))[1]

    def _linearized(self, f: Callable[[Any], Any]) -> tuple[Any, Any]:
        if self._quantities_route in DENSE:
            return super()._linearized(f)
        values, errors = self._solved_function(f)
        return values, jax.tree.map(Solved, errors)

    @with_data
    def _solved_function(self, f: Callable[[Any], Any]) -> tuple[Any, Any]:
        nowhere = np.zeros((self.sse.size, 0, self.layout.size))
        values = linearize_function(f, self.layout, self.values, along=nowhere)[0]
        (leaves, tree), errors = jax.tree.flatten(values), self._errors_of(self._quantities(f))
        ends = np.cumsum([leaf.size // self.sse.size for leaf in leaves])
        parts = zip(self._xp.split(errors, ends[:-1], axis=-1), leaves, strict=True)
        return values, jax.tree.unflatten(
            tree, (part.reshape(leaf.shape)[()] for part, leaf in parts)
        )

    def _slopes_at(self, problem: Problem) -> tuple[Array, Any]:
        if self._quantities_route in DENSE:
            return super()._slopes_at(problem)
        structure = problem.structure
        model = large.Quantities(structure.program, problem.data.inputs, structure.per_fit.inputs)
        return self._evaluate(problem)[0], Solved(self._errors_of(model))

    def _propagate(self, gradient: Any) -> Array:
        if isinstance(gradient, Solved):
            return gradient.errors
        return Result._propagate(self if self.stored else self._dense, gradient)

    @with_data
    def _marginal_errors(self, *, is_rough: bool = False) -> Array:
        """`(*batch, p)`, whatever the roles."""
        tied = not is_rough and self.source.model.tied and self._quantities(self._flat_params)
        found = self._information.errors(tied or None, is_rough=is_rough)
        if not tied:
            blank = self._xp.zeros((len(found), self.layout.size), found.dtype)
            found = with_entries(blank, (..., self._free), found)
        return self._batched(found)

    @kept
    def _rough_spreads(self) -> Array:
        return self._marginal_errors(is_rough=True)

    @kept
    def _spreads(self) -> Array:
        """The errors, with those that parameters on a bound have as well."""
        is_factor = self._route is Route.FACTOR
        found = self._marginal_errors() if is_factor else wald.row_norms(self._dense.cov_root)
        return self._xp.where(self.roles == Role.UNDETERMINED, np.inf, found)

    def _standard_errors(self) -> Array:
        if self._route is not Route.FACTOR:
            return Result._standard_errors(self._dense)
        return self._if_converged(wald.by_role(self._spreads, self.roles))

    @property
    def stderr(self) -> Any:
        if self.layout.keys is not None and self._route is Route.SOLVES:
            return ErrorsByName(self)
        return self.layout.unflatten(self.errors)

    stderr.__doc__ = Result.stderr.__doc__
    _interval = with_errors(Result._interval)
    identified = property(with_errors(Result.identified.fget))  # type: ignore[attr-defined]

    def _products(self) -> Array:
        if self._has_room or self._route is not Route.FACTOR:
            return Result._products(self._dense)
        self._check_room(FOR_PRODUCTS * self.sse.size * self.layout.size**2)
        return self._solved_products()

    @with_data
    def _solved_products(self) -> Array:
        return self._errors_of(self._quantities(self._flat_params), is_crossed=True)

    def summary(self, level: float = 0.95) -> Summary:
        is_quick = self.layout.size <= QUICK_PARAMETERS and not (self._is_traced or self.stored)
        is_wanted = self.batch_shape or (is_quick and self.converged.any() and self._has_room)
        is_wanted = is_wanted and self.found_errors is None and self._route is not Route.FACTOR
        return Result.summary(self._dense if is_wanted else self, level)

    summary.__doc__ = Result.summary.__doc__

    @property
    def _shows_errors(self) -> bool:
        if self._has_errors or self.found_errors is not None:
            return True
        return self._route is Route.FACTOR and (self._has_room or self._has_quick_errors)

    @kept
    @with_data
    def _has_quick_errors(self) -> bool:
        return self._information.is_quick

    def _need_eager(self, what: str) -> None:
        if self._is_traced:
            raise TypeError(f"{what} needs a fit that was made outside jit, vmap and grad.")
