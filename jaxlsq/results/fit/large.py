"""The result of a fit that never formed its Jacobian. Its errors wait until they are asked for."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch import large
from jaxlsq.results.base import result_type
from jaxlsq.results.fit.assemble import result_fields
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.fit.source import precision_of
from jaxlsq.results.tables import Summary
from jaxlsq.status import Role

QUICK_PARAMETERS = 4_000
"""A summary waits for the covariance of up to so many, which takes some seconds."""
MOST_SOLVES = 1_000
"""The most errors that are found at one request, if each takes a solve of its own."""


class ErrorsByName(Mapping[str, Any]):
    """`stderr`, where each name's errors are found when it is looked up."""

    def __init__(self, result: "LargeResult") -> None:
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


@result_type
class LargeResult(FitResult):
    @property
    def _fits_in_memory(self) -> bool:
        self._need_eager("The errors of so many parameters")
        return large.bytes_for_covariance(self._problem().form) <= large.memory_for_covariance()

    @cached_property
    def _dense(self) -> FitResult:
        """The same fit with its covariance, and the rank and roles that go with that."""
        if not self._fits_in_memory:
            needed = large.bytes_for_covariance(self._problem().form)
            raise ValueError(
                f"The whole covariance of {self.layout.size:,} parameters would take "
                f"{needed / 1e9:,.0f} GB to form. Ask for the errors that you need, as "
                "stderr['name'] or derive(lambda p: p[:10])."
            )
        with precision_of(self.solution):
            solution = large.with_covariance(self._problem(), np.ravel(self.loss_scale))
            found = result_fields(self.source, self.per_fit, solution)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return FitResult(**fields | {name: found[name] for name in ("cov_root", "roles", "dof")})

    def _check_request(self, count: int) -> None:
        if count > MOST_SOLVES:
            raise ValueError(
                f"Each of these {count:,} errors takes a solve of its own, and the limit is "
                f"{MOST_SOLVES:,}. Ask for some of them, as derive(lambda p: p['name'][:10])."
            )

    def _propagate(self, gradient: Array) -> Array:
        if self._fits_in_memory:
            return self._dense._propagate(gradient)
        rows = gradient.reshape(self.sse.size, -1, self.layout.size)
        self._check_request(rows.shape[1])
        held = np.delete(rows, self._free, axis=2)
        if self.source.model.tied and held.any():
            raise ValueError("Write this in terms of the free parameters, and not the tied ones.")
        with precision_of(self.solution):
            scale, dof = np.ravel(self.loss_scale), np.ravel(self.dof)
            errors = large.errors_along(self._problem(), scale, dof, rows[..., self._free])
        return self._if_converged(errors.reshape(gradient.shape[:-1]))[()]

    def _standard_errors(self) -> Array:
        return self._dense.errors.copy()

    @property
    def stderr(self) -> Any:
        by_name = self.layout.keys is not None and not self._fits_in_memory
        return ErrorsByName(self) if by_name else self._dense.stderr

    @property
    def cov(self) -> Array:
        return self._dense.cov

    @property
    def identified(self) -> Any:
        return self._dense.identified

    def _interval(self, level: float, method: str = "wald", **options: Any) -> tuple[Array, Array]:
        return self._dense._interval(level, method, **options)

    def diagnostics(self) -> Any:
        return self._dense.diagnostics()

    def to_frame(self, level: float = 0.95) -> Any:
        return self._dense.to_frame(level)

    def summary(self, level: float = 0.95) -> Summary:
        is_quick = self.layout.size <= QUICK_PARAMETERS and not self._is_traced
        if (is_quick and self.converged.any() and self._fits_in_memory) or self.batch_shape:
            return self._dense.summary(level)
        return super().summary(level)
