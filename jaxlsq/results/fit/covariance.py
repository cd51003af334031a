"""The covariance of a large batch, or of a fit with no Jacobian, waits until it is asked for."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.batch import large
from jaxlsq.batch.postponed import Postponed
from jaxlsq.inference import wald
from jaxlsq.portable import with_entries
from jaxlsq.problem import axes
from jaxlsq.problem.problem import Problem, Structure
from jaxlsq.quota import memory_for_matrices
from jaxlsq.results.base import Result, result_type
from jaxlsq.results.fit.assemble import linearized_ties, result_fields
from jaxlsq.results.fit.balance import with_priors_counted
from jaxlsq.results.fit.holding import with_data
from jaxlsq.results.fit.predicting import Predicting
from jaxlsq.results.tables import Summary
from jaxlsq.solvers.solve import DENSE_PARAMETERS, algebra_of
from jaxlsq.status import Role

QUICK_PARAMETERS = 4_000
"""A summary waits for the covariance of up to so many, which takes some seconds."""
FOR_PRODUCTS = 48
"""The bytes that an entry of the covariance takes while a sparse factor gives it."""
MOST_SOLVES = 1_000
"""The most errors that are found at one request, if each takes a solve of its own."""


class ErrorsByName(Mapping[str, Any]):
    """`stderr`, where each name's errors are found when it is looked up."""

    def __init__(self, result: "Deferring") -> None:
        self._result, self._places = result, result.layout.unflatten(np.arange(result.layout.size))

    def __getitem__(self, name: str) -> Array:
        result, places = self._result, np.asarray(self._places[name])
        result._check_request(places.size)
        units = (places[..., None] == np.arange(result.layout.size)).astype(result.solution.dtype)
        errors = result._propagate(np.broadcast_to(units, result.batch_shape + units.shape))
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
        is_known = self._by_factor or self.found_errors is not None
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

    @property
    def _structure(self) -> Structure:
        return self._source.structure or self._sample._problem().structure

    @property
    def _is_factored(self) -> bool:
        """Whether a sparse factor can give its errors."""
        if self._has_errors or self.stored:
            return False
        with precision_of(self.solution):
            return self.source.options.has_plain_errors and algebra_of(self._structure) == "sparse"

    @property
    def _by_factor(self) -> bool:
        """Whether it is to. Only the dense covariance has a derivative, or shows a tie's fold."""
        return self._is_factored and not (
            self._has_room and (self._is_traced or self.source.model.tied)
        )

    @property
    def _has_room(self) -> bool:
        """Whether the dense covariance may be formed unasked."""
        if self._has_errors or self.stored:
            return self._has_errors
        if self._is_factored and self._structure.size > DENSE_PARAMETERS:
            return False
        return large.bytes_for_covariance(self._structure) <= memory_for_matrices()

    @property
    def _dense(self) -> Any:
        """With its covariance, and the rank and roles that go with that."""
        if self._has_errors:
            return self
        return self._formed_anew() if self._is_traced else self._formed

    @cached_property
    def _formed(self) -> Any:
        return self._formed_anew()

    def _formed_anew(self) -> Any:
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
        kept = {name: found[name] for name in ("cov_root", "roles", "dof")}
        # The sparse algebra has decided the rank already, and has probed.
        return {"cov_root": kept["cov_root"]} if self._is_factored else kept

    def _check_request(self, count: int) -> None:
        if count > MOST_SOLVES and not self._is_factored:
            raise ValueError(
                f"Each of these {count:,} errors takes a solve of its own, and the limit is "
                f"{MOST_SOLVES:,}. Ask for some of them, as derive(lambda p: p['name'][:10])."
            )

    def _propagate(self, gradient: Array) -> Array:
        if self._has_room:
            return Result._propagate(self._dense, gradient)
        return self._solved_errors(axes.per_fit(gradient))

    @with_data
    def _solved_errors(self, marked: Any) -> Array:
        rows = marked.value.reshape(self.sse.size, -1, self.layout.size)
        self._check_request(rows.shape[1])
        errors = large.errors_along(self._settled(), self.dof.ravel(), self._by_free(rows))
        return self._if_converged(errors.reshape(marked.value.shape[:-1]))[()]

    def _by_free(self, rows: Array) -> Array:
        """Gradients `(B, k, p)` by the fitted parameters alone, which the tied ones follow."""
        if not self.source.model.tied:
            return rows[..., self._free]
        places, slopes = self._tied_slopes()
        rows, tied = with_entries(rows, (..., places), 0), rows[..., places]
        return rows[..., self._free] + tied @ slopes

    def _tied_slopes(self) -> tuple[np.ndarray, Array]:
        """The places of the tied values, and their slopes `(B, t, free)`."""
        model, values = self.source.model, self._free_values
        slopes = linearized_ties(model, self.per_fit.get("fixed", {}), values)[1]
        places = np.concatenate([np.ravel(self.layout.places[name]) for name in slopes])
        each = (
            a.reshape(len(values), -1, values.shape[1]) for a in jax.tree.leaves([*slopes.values()])
        )
        return places, self._xp.concatenate([*each], axis=1)

    @with_data
    def _marginal_errors(self) -> Array:
        """`(*batch, p)`, whatever the roles."""
        found = partial(large.errors_along, self._settled(), self.dof.ravel())
        errors = self._xp.zeros((self.sse.size, self.layout.size), self.solution.dtype)
        errors = with_entries(errors, (..., self._free), found(None))
        if self.source.model.tied:
            places, slopes = self._tied_slopes()
            errors = with_entries(errors, (..., places), found(slopes))
        return self._batched(errors)

    @property
    def _spreads(self) -> Array:
        """The errors, with those that parameters on a bound have as well."""
        spreads = (
            self._marginal_errors() if self._by_factor else wald.row_norms(self._dense.cov_root)
        )
        return self._xp.where(self.roles == Role.UNDETERMINED, np.inf, spreads)

    def _standard_errors(self) -> Array:
        if not self._by_factor:
            return Result._standard_errors(self._dense)
        return self._if_converged(wald.by_role(self._marginal_errors(), self.roles))

    @property
    def stderr(self) -> Any:
        is_solved = not (self._has_room or self._is_factored or self.stored)
        if self.layout.keys is not None and is_solved:
            return ErrorsByName(self)
        return self.layout.unflatten(self.errors)

    stderr.__doc__ = Result.stderr.__doc__
    _interval = with_errors(Result._interval)
    identified = property(with_errors(Result.identified.fget))  # type: ignore[attr-defined]

    def _products(self) -> Array:
        if self._has_room or not self._by_factor:
            return Result._products(self._dense)
        self._check_room(FOR_PRODUCTS * self.sse.size * self.layout.size**2)
        return self._solved_products()

    @with_data
    def _solved_products(self) -> Array:
        units = np.eye(self.layout.size, dtype=self.solution.dtype)
        rows = self._by_free(self._xp.broadcast_to(units, (self.sse.size, *units.shape)))
        found = large.errors_along(self._settled(), self.dof.ravel(), rows, is_crossed=True)
        return self._batched(found)

    def summary(self, level: float = 0.95) -> Summary:
        is_quick = self.layout.size <= QUICK_PARAMETERS and not (self._is_traced or self.stored)
        is_wanted = self.batch_shape or (is_quick and self.converged.any() and self._has_room)
        is_wanted = is_wanted and not (self._by_factor or self.found_errors is not None)
        return Result.summary(self._dense if is_wanted else self, level)

    summary.__doc__ = Result.summary.__doc__

    @property
    def _shows_errors(self) -> bool:
        return self._has_errors or self.found_errors is not None or self._is_factored

    def _need_eager(self, what: str) -> None:
        if self._is_traced:
            raise TypeError(f"{what} needs a fit that was made outside jit, vmap and grad.")
