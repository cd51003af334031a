"""A result that was loaded without its model or its data."""

import dataclasses
from typing import Any, NoReturn

from jaxlsq.arrays import Array
from jaxlsq.results.base import STATIC, Result, result_type
from jaxlsq.saving.descriptions import index_of


def _statistic(name: str) -> Any:
    return property(lambda self: self.stored["statistics"][name])


@result_type
class BareResult(Result):
    """It has the estimates, their covariance and the statistics, but cannot predict or refit."""

    stored: dict[str, Any] = dataclasses.field(metadata=STATIC)

    sst, loglik, _log_weight = map(_statistic, ("sst", "loglik", "log_weight"))  # type: ignore[assignment]
    _misfit, _test_dof = map(_statistic, ("chi2", "test_dof"))  # type: ignore[assignment]
    _parameter_count, _least_squares = map(_statistic, ("parameter_count", "is_least_squares"))  # type: ignore[assignment]

    @property
    def cost(self) -> Array:
        return self.stored["further"]["cost"]

    @property
    def groups(self) -> Any:
        """The keys of a result of `fit_groups`."""
        return index_of(self.stored["groups"])

    def to_frame(self, level: float = 0.95) -> Any:
        frame, groups = super().to_frame(level), self.groups
        return (
            frame if groups is None else frame.set_axis(groups).reset_index(allow_duplicates=True)
        )

    def _heading(self) -> str:
        return self.stored["heading"]

    def _statistics(self) -> dict[str, Any]:
        return self.stored["figures"]

    def _notes(self) -> list[str]:
        return self.stored["notes"]

    def _title(self, position: int) -> str:
        return super()._title(position) if self.groups is None else str(self.groups[position])

    def _needs_model(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"This needs the model and the data. {self.stored['lack']}")

    predict = plot = diagnostics = contour = log_prob = _linearize = _refit_interval = _needs_model
