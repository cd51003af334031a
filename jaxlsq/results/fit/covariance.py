"""The covariance of a large batch, or of a fit with no Jacobian, waits until it is asked for."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch import large
from jaxlsq.batch.postponed import Postponed
from jaxlsq.problem import axes
from jaxlsq.problem.problem import Problem
from jaxlsq.results.base import Result, result_type
from jaxlsq.results.fit.assemble import result_fields
from jaxlsq.results.fit.balance import with_priors_counted
from jaxlsq.results.fit.holding import with_data
from jaxlsq.results.fit.predicting import Predicting
from jaxlsq.results.tables import Summary
from jaxlsq.status import Role

QUICK_PARAMETERS = 4_000
"""A summary waits for the covariance of up to so many, which takes some seconds."""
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


@result_type
class Deferring(Predicting):
    """Its `cov_root` may be `Postponed`; or None, if the rank and the errors are to come too."""

    @property  # type: ignore[misc]
    def cov_root(self) -> Array:
        held = vars(self)["cov_root"]
        return held.formed if isinstance(held, Postponed) else held

    @cov_root.setter
    def cov_root(self, value: Any) -> None:
        vars(self)["cov_root"] = value

    @property
    def _needed_bytes(self) -> int:
        self._need_eager("The errors of so many parameters")
        return large.bytes_for_covariance(self._sample._problem().structure)

    @property
    def _has_room(self) -> bool:
        return self._has_errors or self._needed_bytes <= large.memory_for_covariance()

    @property
    def _dense(self) -> Any:
        """With its covariance, and the rank and roles that go with that."""
        return self if self._has_errors else self._formed

    @cached_property
    def _formed(self) -> Any:
        if not self._has_room:
            raise ValueError(
                f"The whole covariance of {self.layout.size:,} parameters would take "
                f"{self._needed_bytes / 1e9:,.0f} GB to form. Ask for the errors that you need, as "
                "stderr['name'] or derive(lambda p: p[:10])."
            )
        return dataclasses.replace(self, **self._covariance())

    def _settled(self, held: Any = "settings") -> Problem:
        problem = self._problem()
        return problem.settled(problem.start, self._rows(self.settings, slice(None)), held)

    @with_data
    def _covariance(self) -> dict[str, Any]:
        solution = large.with_covariance(self._settled())
        found = result_fields(self.source, self.source.options.blocks, self.per_fit, solution)
        found = with_priors_counted(found, self.source, self.source.options.blocks, self.data.prior)
        return {name: found[name] for name in ("cov_root", "roles", "dof")}

    def _check_request(self, count: int) -> None:
        if count > MOST_SOLVES:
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
        if self.source.model.tied and np.delete(rows, self._free, axis=2).any():
            raise ValueError("Write this in terms of the free parameters, and not the tied ones.")
        errors = large.errors_along(self._settled(), np.ravel(self.dof), rows[..., self._free])
        return self._if_converged(errors.reshape(marked.value.shape[:-1]))[()]

    @property
    def stderr(self) -> Any:
        if self.layout.keys is not None and not self._has_room:
            return ErrorsByName(self)
        return self.layout.unflatten(self.errors)

    stderr.__doc__ = Result.stderr.__doc__
    _standard_errors = with_covariance(Result._standard_errors)
    _interval = with_covariance(Result._interval)
    cov = property(with_covariance(Result.cov.fget))  # type: ignore[attr-defined]
    identified = property(with_covariance(Result.identified.fget))  # type: ignore[attr-defined]

    def summary(self, level: float = 0.95) -> Summary:
        is_quick = self.layout.size <= QUICK_PARAMETERS and not (self._is_traced or self.stored)
        is_wanted = self.batch_shape or (is_quick and self.converged.any() and self._has_room)
        return Result.summary(self._dense if is_wanted else self, level)

    summary.__doc__ = Result.summary.__doc__

    def _need_eager(self, what: str) -> None:
        if self._is_traced:
            raise TypeError(f"{what} needs a fit that was made outside jit, vmap and grad.")
