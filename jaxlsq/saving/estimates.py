"""A result that was loaded without its model or its data."""

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.results.base import STATIC, Result, result_type
from jaxlsq.results.fit.statistics import Shared
from jaxlsq.saving.descriptions import index_of


class Stored(dict):
    """Hashable, as the static part of a result must be."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


def _statistic(name: str) -> Any:
    return property(lambda self: self.stored["statistics"][name])


@result_type
class BareResult(Result):
    """It has the estimates, their covariance and the statistics, but cannot predict or refit."""

    stored: dict[str, Any] = dataclasses.field(metadata=STATIC)

    sst, loglik, _log_weight = map(_statistic, ("sst", "loglik", "log_weight"))  # type: ignore[assignment]
    _misfit, _test_dof = map(_statistic, ("chi2", "test_dof"))  # type: ignore[assignment]
    _parameter_dof = _statistic("parameter_dof")
    _parameter_count, _least_squares = map(_statistic, ("parameter_count", "is_least_squares"))  # type: ignore[assignment]

    @property
    def cost(self) -> Array:
        return self.stored["further"]["cost"]

    @property
    def _fit_labels(self) -> Any:
        return index_of(self.stored["labels"])

    @property
    def groups(self) -> Any:
        """The keys of a result of `fit_groups`."""
        return self._fit_labels if self.stored["is_grouped"] else None

    @property
    def shared(self) -> Shared:
        if self.stored["shared"] is None:
            raise AttributeError("This is not a global fit.")
        return Shared(**self.stored["shared"])

    def __getitem__(self, index: Any) -> "BareResult":
        """One fit or a part of the batch; for groups, by key."""
        if not self.batch_shape:
            raise TypeError("Only a batch can be indexed; see params for a value by name.")
        fits = np.arange(self.sse.size).reshape(self.batch_shape)
        fits = fits[index if self.groups is None else self.groups.get_loc(index)]

        def chosen(value: Any) -> Any:
            if np.shape(value)[: (axes := len(self.batch_shape))] != self.batch_shape:
                return value
            return value.reshape(-1, *value.shape[axes:])[fits]

        stored = {
            k: jax.tree.map(chosen, self.stored[k]) for k in ("statistics", "further", "null_space")
        }
        stored = Stored(self.stored | stored | {"labels": None, "is_grouped": False})
        arrays = {
            f.name: chosen(getattr(self, f.name))
            for f in dataclasses.fields(self)
            if not f.metadata
        }
        return dataclasses.replace(self, **arrays, stored=stored)

    def _null_space(self) -> Array:
        found = self.stored["null_space"]
        return super()._null_space() if found is None else found

    def to_frame(self, level: float = 0.95) -> Any:
        frame, labels = super().to_frame(level), self._fit_labels
        frame = frame if labels is None else frame.set_axis(labels)
        return frame.reset_index(allow_duplicates=True) if self.stored["is_grouped"] else frame

    def _heading(self) -> str:
        return self.stored["heading"]

    def _statistics(self) -> dict[str, Any]:
        return self.stored["figures"] or super()._statistics()

    def _notes(self) -> list[str]:
        return self.stored["notes"]

    def _needs_model(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"This needs the model and the data. {self.stored['lack']}")

    predict = plot = diagnostics = contour = log_prob = _linearize = _refit_interval = _needs_model
