"""A batch that was fitted in parts: groups of unequal length, or blocks of an array on disk."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.results.base import STATIC, Result, result_type
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.plots import curve_plots

if TYPE_CHECKING:
    import pandas as pd

_PER_FIT = (
    *("solution", "cov_root", "roles", "status_code", "steps", "sse", "n_obs", "dof"),
    *("cost", "loss_scale", "starts", "sums", "cluster_dof"),
)
_COMMON = ("layout", "absolute_sigma", "backend", "backend_reason")


class Part(NamedTuple):
    fits: Any
    """A slice or the indices of its fits, in the flat batch."""
    load: Callable[[], dict[str, Any]]
    """Gives the fields of its `FitResult` that are not estimates, reading data again if need be."""


def _joined(batch: tuple[int, ...], pieces: Iterable[tuple[Part, Any]]) -> Any:
    """A pytree with the batch axes, from a like one for the fits of each part."""
    whole = None
    for part, found in pieces:
        if whole is None:
            whole = jax.tree.map(
                lambda a: np.empty((math.prod(batch), *a.shape[1:]), a.dtype), found
            )
        for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=True):
            target[part.fits] = values
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), whole)


@result_type
class PartedResult(Result):
    """Estimates for the whole batch. What needs the data is worked out part by part."""

    cost: Array
    loss_scale: Array
    starts: Any
    cluster_dof: Array | None
    sums: dict[str, Array] | None
    backend: str = dataclasses.field(metadata=STATIC)
    backend_reason: str | None = dataclasses.field(metadata=STATIC)
    """As for `FitResult`; of the slower back end, if any part ran on it."""
    loss: Any = dataclasses.field(metadata=STATIC)
    parts: Sequence[Part] = dataclasses.field(metadata=STATIC)

    @staticmethod
    def gather(batch: tuple[int, ...], results: Iterable[tuple[Part, FitResult]]) -> dict[str, Any]:
        """The fields of the whole. Each part's result is let go as soon as it is copied in."""
        parts: list[Part] = []
        common: dict[str, Any] = {}

        def fields() -> Iterator[tuple[Part, Any]]:
            for part, result in results:
                parts.append(part)
                if not common.get("backend_reason"):
                    common.update({name: getattr(result, name) for name in _COMMON})
                common["loss"] = result.source.options.loss
                yield part, {name: getattr(result, name) for name in _PER_FIT}

        return _joined(batch, fields()) | common | {"parts": tuple(parts)}

    def _part(self, part: Part) -> FitResult:
        axes = len(self.batch_shape)
        fields = {name: getattr(self, name) for name in _PER_FIT}
        fields = jax.tree.map(lambda a: a.reshape(-1, *a.shape[axes:])[part.fits], fields)
        return FitResult(**(part.load() | fields), **{k: getattr(self, k) for k in _COMMON})

    def _collect(self, function: Callable[[FitResult], Any]) -> Any:
        """`function` of each part, whose results are joined along the batch axes."""
        return _joined(self.batch_shape, ((p, function(self._part(p))) for p in self.parts))

    def _one(self, position: int) -> FitResult:
        for part in self.parts:
            fits = np.r_[part.fits]
            if position in fits:
                return self._part(part)[int(np.argmax(fits == position))]
        raise IndexError(position)

    def __getitem__(self, index: Any) -> FitResult:
        """One fit, as `fit` would return it."""
        position = np.arange(self.sse.size).reshape(self.batch_shape)[index]
        if np.ndim(position):
            raise IndexError(f"Index one fit of the batch {self.batch_shape} at a time.")
        return self._one(int(position))

    @property
    def fitted(self) -> Any:
        return self._collect(lambda part: part.fitted)

    @property
    def residuals(self) -> Any:
        return self._collect(lambda part: part.residuals)

    def predict(self, x: Any = None) -> Any:
        """The model at an x that is common to all fits, with the batch axes in front."""
        return self.fitted if x is None else self._collect(lambda part: part.predict(x))

    def band(
        self, x: Any = None, level: float = 0.95, kind: str = "confidence", *, sigma: Any = None
    ) -> tuple[Array, Array]:
        return self._collect(lambda part: part.band(x, level, kind, sigma=sigma))

    @property
    def sst(self) -> Array:
        return self.sums["sst"] if self.sums else self._collect(lambda part: part.sst)

    @property
    def loglik(self) -> Array:
        return self._collect(lambda part: part.loglik)

    @property
    def _log_weight(self) -> Array:
        return self._collect(lambda part: part._log_weight)

    @property
    def _parameter_count(self) -> Array:
        return self._collect(lambda part: part._parameter_count)

    @property
    def _shared_count(self) -> int:
        return self._part(self.parts[0])._shared_count

    @property
    def _misfit(self) -> Array | None:
        if isinstance(self.loss, Likelihood):
            return None
        if self.loss == "poisson" and self._part(self.parts[0]).data.prior is not None:
            return self._collect(lambda part: part._misfit)
        return self.cost if self.loss == "poisson" else super()._misfit

    @property
    def _test_dof(self) -> Array:
        return super()._test_dof if self.cluster_dof is None else self.cluster_dof

    def _some_intervals(self, wanted: Array, level: float, method: str, **options: Any) -> Any:
        if method == "wald":
            return self._interval(level, method, **options)
        return self._collect(lambda p: tuple(p._some_intervals(wanted, level, method, **options)))

    def _function_interval(self, f: Any, level: float, method: str, **options: Any) -> Any:
        if method == "wald":
            return super()._function_interval(f, level, method, **options)
        return self._collect(lambda part: part._function_interval(f, level, method, **options))

    def contour(self, a: str, b: str, level: float = 0.95) -> Array:
        return self._collect(lambda part: part.contour(a, b, level))

    @property
    def x_fitted(self) -> Any:
        return self._collect(lambda part: part.x_fitted)

    @property
    def _least_squares(self) -> bool:
        return self._part(self.parts[0])._least_squares

    @property
    def f_pvalue(self) -> Array:
        """The p-value against a flat line."""
        return self._collect(lambda part: part.f_pvalue)

    def _refit_interval(self, level: float, method: str, **options: Any) -> tuple[Array, Array]:
        return self._collect(lambda part: part._refit_interval(level, method, **options))

    def _heading(self) -> str:
        return self._part(self.parts[0])._heading()

    def _notes(self) -> list[str]:
        first = self._part(self.parts[0])
        return dataclasses.replace(first, starts=self.starts)._notes()

    def plot(self, kind: str | None = None, ax: Any = None) -> Any:
        """Draw the `"curves"` or the `"worst"` of them; or `"maps"` or `"histograms"`."""
        return curve_plots.plot_batch(self, kind, ax)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _rebuild, (
            type(self),
            cloudpickle.dumps({f.name: getattr(self, f.name) for f in dataclasses.fields(self)}),
        )


def _rebuild(kind: type, fields: bytes) -> Any:
    import cloudpickle

    return kind(**cloudpickle.loads(fields))


@result_type
class GroupsResult(PartedResult):
    """The result of `fit_groups`: a batch with one fit for each group, in the order of `groups`."""

    groups: "pd.Index" = dataclasses.field(metadata=STATIC)
    index: "pd.Index" = dataclasses.field(metadata=STATIC)
    """The table's."""
    rows: tuple[Array, ...] = dataclasses.field(metadata=STATIC)
    """For each part, `(fits, points)`: the row of the table that each point is; -1 for padding."""

    def __getitem__(self, group: Any) -> FitResult:
        """The fit of the group with this key."""
        if group not in self.groups:
            raise KeyError(f"No group is called {group!r}; see result.groups.")
        return self._one(self.groups.get_loc(group))

    def __iter__(self) -> Iterator[Any]:
        """The keys, as of a dict."""
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)

    def items(self) -> Iterator[tuple[Any, FitResult]]:
        return ((group, self._one(i)) for i, group in enumerate(self.groups))

    @property
    def _fit_labels(self) -> Any:
        return self.groups

    @property
    def shared(self) -> Any:
        """The parameters common to all groups; see `FitResult.shared`."""
        return self._part(self.parts[0]).shared

    @property
    def pooled_dof(self) -> Array | None:
        return self._part(self.parts[0]).pooled_dof

    @property
    def _test_dof(self) -> Array:
        return self._collect(lambda part: part._test_dof)

    def _by_row(self, name: str) -> "pd.Series":
        import pandas as pd

        found = [getattr(self._part(part), name) for part in self.parts]
        column = np.full(len(self.index) + 1, np.nan, found[0].dtype)
        for rows, values in zip(self.rows, found, strict=True):
            column[rows] = values
        return pd.Series(column[:-1], self.index, name=name)

    @property
    def fitted(self) -> "pd.Series":
        """The model at each row of the table."""
        return self._by_row("fitted")

    @property
    def residuals(self) -> "pd.Series":
        """y less the fit at each row of the table."""
        return self._by_row("residuals")

    @property
    def x_fitted(self) -> "pd.Series":
        """After a fit with `sigma_x`: the estimate of the true x at each row of the table."""
        return self._by_row("x_fitted")

    def band(
        self, x: Any = None, level: float = 0.95, kind: str = "confidence", *, sigma: Any = None
    ) -> tuple[Array, Array]:
        if x is None:
            raise ValueError(
                "Groups have no x in common; give one, or ask one group: result[key].band()."
            )
        return super().band(x, level, kind, sigma=sigma)

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each group: its key, estimates, errors, intervals, status and statistics."""
        frame = super().to_frame(level)
        frame.insert(frame.shape[1], "f_pvalue", self.f_pvalue, allow_duplicates=True)
        for i, name in enumerate(self.groups.names):
            while name in frame:
                name = f"{name}_"
            frame.insert(i, name, self.groups.get_level_values(i))
        return frame
