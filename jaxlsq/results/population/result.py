"""What a fit with `random` has as its `shared`: the estimates of the population."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.inference import wald
from jaxlsq.population import fitting, maximum
from jaxlsq.population.estimates import Estimate, cost_at
from jaxlsq.population.members import Members
from jaxlsq.problem.data import check_choice
from jaxlsq.results.base import Result
from jaxlsq.results.fit import balance, statistics
from jaxlsq.results.plots.population_plots import plot_population
from jaxlsq.results.population import intervals, new_curves
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.status import Role
from jaxlsq.tracing.layout import Layout

FEW_CURVES = 1000
"""The refits of so few may go far enough to need new nodes, which must agree with the old."""
WALD_SHARE = 0.71
"""Of a mean's ν degrees of freedom. Its error by maximum likelihood is short by 1/(2ν). Student's
95% point exceeds the normal one by 1.21/ν, so with 1.21/1.71 of them it makes up for both."""


@result_type
class Population(Result):
    """The shared parameters, and the means, deviations and correlations of the random ones."""

    estimate: Estimate = dataclasses.field(metadata=STATIC)
    curves: Any = dataclasses.field(metadata=STATIC)
    """The whole batch."""

    @classmethod
    def of(cls, curves: Any, estimate: Estimate) -> "Population":
        size = (layout := Layout.split(estimate.structure)[0]).size
        return cls(
            layout=layout,
            solution=estimate.values[:size],
            cov_root=estimate.cov_root[:size],
            roles=estimate.roles[:size],
            bounds=estimate.limits[:, :size],
            status_code=np.int8(estimate.status),
            steps=np.int32(estimate.steps),
            sse=np.float64(estimate.sse),
            n_obs=np.int64(estimate.points),
            dof=curves.pooled_dof,
            absolute_sigma=curves.absolute_sigma,
            estimate=estimate,
            curves=curves,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("_members", "_best")}

    def _total(self, name: str) -> Array:
        return np.sum(getattr(self.curves, name), where=self.curves.converged)

    def _source_for(self, what: str) -> None:
        if self.curves.stored:
            raise ValueError(f"{what} needs the model and the data. {self.curves.stored.lack}")
        if self.curves.source.is_part:
            raise ValueError(f"Ask the whole of a global fit for {what}, and not a part.")

    # The likelihood.

    @cached_property
    def _members(self) -> Members:
        curves = self.curves._sample
        good = np.ravel(curves.converged)
        return fitting.members_of(curves.source, self.estimate.effects, curves._problem(), good)[0]

    @cached_property
    def _best(self) -> maximum.Maximum:
        """With nodes that refits can share."""
        rounds = maximum.MOST_ROUNDS if len(self._members) < FEW_CURVES else 2
        return maximum.maximum_at(self._members, self.estimate.point, rounds)

    @cached_property
    def loglik(self) -> Array:  # type: ignore[override]
        """The marginal log-likelihood. For many curves it needs more nodes than the fit took."""
        if not self.converged or self.estimate.loglik is not None:
            return self._if_converged(np.float64(self.estimate.loglik))
        curves, cost = self.curves._sample, self.estimate.cost
        with precision_of(curves.solution), np.errstate(all="ignore"):
            if cost is None:
                found = maximum.accurate_nodes(self._members, self.estimate.point)[1]
                cost = cost_at(found, self.estimate.edge)
            constants = statistics.summed("constants", curves)
        return -cost / 2 - np.sum(constants, where=curves.converged)

    @property
    def noise(self) -> Any:
        """That of a point of unit weight, or 1 if it is known; by name if there are several."""
        found, one = self.curves.noise, np.argmax(self.curves.converged)
        if isinstance(found, dict):
            return {name: np.ravel(each)[one] for name, each in found.items()}
        return np.ravel(found)[one]

    @property
    def sst(self) -> Array:
        return self._total("sst")

    @property
    def _log_weight(self) -> Array:
        return self._total("_log_weight")

    @property
    def _rank(self) -> Array:
        """As for any fit, a level of noise is not counted."""
        own, shared = self.curves._levels
        return self.n_obs - self.dof - shared - own * self.curves.converged.sum()

    @property
    def _freedom(self) -> Array:
        """The `dof` as other fits count it, with priors as points if the noise is known."""
        curves, spare = self.curves, self.n_obs - self._rank
        if curves.stored or not (blocks := curves.source.options.blocks).is_known:
            return spare
        own, shared = balance.prior_counts(blocks, curves._sample.data.prior, curves.batch_shape)
        return spare + np.sum(own, where=curves.converged) + np.max(shared)

    @property
    def _prior_cost(self) -> Array:
        return self.estimate.prior_cost

    @property
    def _likelihood(self) -> tuple[Any, ...]:
        return self.curves._likelihood

    @property
    def _censoring(self) -> set[int]:
        return self.curves._censoring

    @property
    def _levels(self) -> tuple[int, int]:
        return self.curves._levels

    @property
    def _misfit(self) -> None:
        return None

    @property
    def _least_squares(self) -> bool:
        return False

    # Intervals.

    @property
    def _parameter_dof(self) -> Array:
        return self.estimate.dof[: self.layout.size] * np.where(self._is_mean, WALD_SHARE, 1)

    @property
    def _test_dof(self) -> Array:
        return self._parameter_dof.min()

    def _dof_of(self, gradient: Array) -> Array:
        """The fewest of the parameters that each quantity reads."""
        return np.where(gradient != 0, self._parameter_dof, np.inf).min(axis=-1)

    @property
    def _is_mean(self) -> Array:
        """Or a shared parameter."""
        return np.arange(self.layout.size) < len(self.estimate.common)

    @property
    def _is_correlation(self) -> Array:
        return np.arange(self.layout.size)[::-1] < len(self.estimate.effects.pairs)

    @property
    def _is_deviation(self) -> Array:
        return ~(self._is_mean | self._is_correlation)

    @property
    def _t(self) -> Array:
        """A deviation cannot be tested so, since zero is its bound."""
        return np.where(self._is_deviation, np.nan, super()._t)

    @np.errstate(all="ignore")
    def _interval(self, level: float, method: str = "wald", **options: Any) -> tuple[Array, Array]:
        """Wald's is even in the logarithm of a deviation, and in Fisher's z of a correlation."""
        ends: Array = super()._interval(level, method, **options)
        if method != "wald":
            return ends
        values, half = self.values, wald.critical_value(level, self._parameter_dof) * self.errors
        half = np.array([-half, half])
        ends = np.where(self._is_deviation, values * np.exp(half / values), ends)
        ends = np.where(
            self._is_correlation, np.tanh(np.arctanh(values) + half / (1 - values**2)), ends
        )
        ends = np.where(self.errors == 0, values, ends)
        low, high = ends.clip(*self.estimate.limits[:, : len(values)])
        return low, high

    def _refit_interval(self, level: float, method: str, **options: Any) -> tuple[Array, Array]:
        return self._some_intervals(np.ones(self.layout.size, bool), level, method, **options)

    def _some_intervals(self, wanted: Array, level: float, method: str, **options: Any) -> Any:
        if method == "wald":
            return self._interval(level, method, **options)
        return tuple(intervals.refitted_ends(self, level, method, wanted, None, **options))

    def _function_interval(self, f: Any, level: float, method: str, **options: Any) -> Any:
        if method == "wald":
            return super()._function_interval(f, level, method, **options)
        return intervals.of_function(self, level, method, f, **options)

    # Curves.

    def predict(self, x: Any = None, *, given: Mapping[str, Any] | None = None) -> Any:
        """The typical curve, whose random parameters are at their means.

        `given` has a value for whatever else differs between the curves, such as a dose.
        """
        return new_curves.typical(self, x, given).predict(x)

    def band(
        self,
        x: Any = None,
        level: float = 0.95,
        kind: str = "confidence",
        *,
        sigma: Any = None,
        given: Mapping[str, Any] | None = None,
    ) -> tuple[Any, Any]:
        """`(low, high)`: for the typical curve (`"confidence"`), for a new one (`"curve"`), or for
        a point of a new one (`"prediction"`)."""
        check_choice("kind", kind, ("confidence", "curve", "prediction"))
        wald.check_level(level)
        if kind == "confidence":
            return new_curves.typical(self, x, given).band(x, level)
        return new_curves.band(self, x, level, given, kind == "prediction", sigma)

    def plot(self, ax: Any = None, *, level: float = 0.95, given: Any = None) -> Any:
        """The data and each curve's fit, against the typical curve and the band of a new one."""
        return plot_population(self, ax, level, given)

    def invert(self, *args: Any, **options: Any) -> Any:
        raise TypeError("invert needs the curve that gave the reading; ask result[key].")

    # Words.

    def _heading(self) -> str:
        return f"Population of {self.estimate.curves:,} curves"

    def _statistics(self) -> dict[str, Any]:
        noise = {} if self.absolute_sigma or not self.converged else self.noise
        noise = noise if isinstance(noise, dict) else {"": noise}
        figures = {"points": self.n_obs} | {f"noise {k}".strip(): v for k, v in noise.items()}
        return figures | {"log-likelihood": self.loglik, "AIC": self.aic, "BIC": self.bic}

    def _notes(self) -> list[str]:
        nodes = f"{self.estimate.nodes:,.0f}"
        return [f"The likelihood is the marginal one, by quadrature with {nodes} nodes a curve."]

    def _in_words(self) -> str:
        def entry(name: str, value: float, error: float, role: int) -> str:
            remark = {Role.FIXED: "fixed", Role.AT_BOUND: "at bound"}.get(Role(role))
            return f"{name} = {value:.6g} " + (f"({remark})" if remark else f"± {error:.3g}")

        entries = map(entry, self.names, self.values, self.errors, self.roles)
        return f"A population, with {', '.join(entries)}; see result.shared."

    def save(self, *args: Any, **options: Any) -> None:
        raise TypeError("Save the whole result; its population comes back with it.")
