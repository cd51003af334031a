"""The result of `fit_groups`: its fits go by their keys, and its values by the table's rows."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.problem import correlated
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.setup import Setup, Specification, shortened
from jaxlsq.results.fit.parts import holding
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.status import Status

if TYPE_CHECKING:
    import pandas as pd


@result_type
class GroupsResult(FitResult):
    """A batch with one fit for each group, in the order of `groups`."""

    index: Any = dataclasses.field(default=None, metadata=STATIC)
    """The table's."""
    rows: Any = dataclasses.field(default=(), metadata=STATIC)
    """For each part, `(fits, points)`: the row of the table that each point is; -1 for padding."""

    @property
    def groups(self) -> "pd.Index":
        return self.labels.fits

    @property
    def _keys(self) -> Any:
        return self.groups

    @property
    def _plain(self) -> Any:
        return FitResult

    def __getitem__(self, group: Any) -> Any:
        """The fit of the group with this key."""
        if isinstance(group, slice | list | np.ndarray):
            raise TypeError("Groups are indexed by one key at a time; see result.to_frame().")
        if group not in self.groups:
            raise KeyError(f"No group is called {group!r}; see result.groups.")
        return self._one(self.groups.get_loc(group))

    def _one(self, position: int) -> Any:
        fit = super()._one(position)
        if self.stored:
            return fit
        part, _, (place,) = holding(self.parts, np.array([position]), len(self))[0]
        rows = self.rows[self.parts.index(part)][place]
        try:
            return fit if rows.min() >= 0 else _unpadded(fit, int((rows >= 0).sum()))
        except (TypeError, ValueError, IndexError):
            # The model may not even run on a group that was too short to fit.
            if fit.status == Status.TOO_FEW_POINTS:
                return fit
            raise

    def __iter__(self) -> Iterator[Any]:
        """The keys, as of a dict."""
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)

    def items(self) -> Iterator[tuple[Any, FitResult]]:
        return ((group, self._one(i)) for i, group in enumerate(self.groups))

    def _by_row(self, name: str) -> "pd.Series":
        import pandas as pd

        found = [getattr(self._part(part), name) for part in self.parts] or [getattr(super(), name)]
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

    def predict(self, x: Any = None, *, per_fit_x: bool = False) -> Any:
        return self.fitted if x is None else super().predict(x, per_fit_x=per_fit_x)

    def components(self, x: Any = None) -> dict[str, Array]:
        return super().components(_needed(x, "components"))

    def band(
        self, x: Any = None, level: float = 0.95, kind: str = "confidence", **errors: Any
    ) -> tuple[Array, Array]:
        return super().band(_needed(x, "band"), level, kind, **errors)

    def to_frame(self, level: float = 0.95, *, peaks: bool = False) -> "pd.DataFrame":
        """A row for each group: its key, estimates, errors, intervals, status and statistics."""
        frame = super().to_frame(level, peaks=peaks).reset_index(drop=True)
        if not self.stored or "f_pvalue" in (self.known or ()):
            frame.insert(frame.shape[1], "f_pvalue", self.f_pvalue, allow_duplicates=True)
        for i, name in enumerate(self.groups.names):
            while name in frame:
                name = f"{name}_"
            frame.insert(i, name, self.groups.get_level_values(i))
        return frame


def _needed(x: Any, what: str) -> Any:
    if x is None:
        raise ValueError(
            f"Groups have no x in common; give one, or ask one group: result[key].{what}()."
        )
    return x


def _unpadded(fit: FitResult, length: int) -> FitResult:
    """One group's fit, on its own points alone."""
    source, data, start = fit.source, fit.data, fit._free_values
    per_fit = shortened({k: v for k, v in fit.per_fit.items() if k != "length"}, [0], length)
    runs, inputs = correlated.shortened(source.runs, data.inputs, length)
    data = data.shortened(length)._replace(inputs=inputs)
    with precision_of(fit.solution):
        traced = source.model.trace(per_fit, None, start[0], False)
        outputs = Outputs.of(traced.out_tree, traced.program.output_types)
        blocks = (source.blocks[0]._replace(end=length),)
        spec = Specification(**source.specified(outputs=outputs, blocks=blocks, runs=runs))
        problem = spec.stated(traced, per_fit, data, start, source.options)
        setup = Setup(**spec.specified(), problem=problem, x=None, per_fit=per_fit)
    return dataclasses.replace(fit, **fit.context_of(setup, is_part=True))
