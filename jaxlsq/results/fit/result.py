"""The result of `fit`, `fit_many` and `least_squares`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.batch import large
from jaxlsq.batch.driver import Outcome
from jaxlsq.batch.global_fit import solve_global
from jaxlsq.batch.postponed import Postponed
from jaxlsq.batch.traced import solve_traced
from jaxlsq.devices import gathered, spans_processes
from jaxlsq.inference import wald
from jaxlsq.inference.diagnostics import Diagnostics
from jaxlsq.problem.effects import is_spread
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.ties import is_constant
from jaxlsq.results import tables
from jaxlsq.results.base import Derived, Result
from jaxlsq.results.contrasts import Covariances
from jaxlsq.results.fit import balance, captions, peaks, statistics
from jaxlsq.results.fit.assemble import bounds_of, free_positions, result_fields
from jaxlsq.results.fit.assessing import Assessing
from jaxlsq.results.fit.covariance import Route, with_covariance, with_errors
from jaxlsq.results.fit.history import History
from jaxlsq.results.fit.holding import with_data
from jaxlsq.results.fit.source import NO_LABELS, Labels
from jaxlsq.results.intervals import contours, profiles
from jaxlsq.results.intervals.bootstrap import bootstrap
from jaxlsq.results.intervals.density import Density
from jaxlsq.results.intervals.refitting import by_fit, shaped_like
from jaxlsq.results.plots import curve_plots
from jaxlsq.results.population.intervals import of_curves
from jaxlsq.results.population.result import Population
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.saving import fits as saving
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.numpy_tracer import unwrap

if TYPE_CHECKING:
    import pandas as pd


def _entries(layout: Any, places: Array, params: Any) -> Array:
    flat = jax.numpy.hstack(
        [leaf.ravel() for leaf in map(jax.numpy.asarray, unwrap(layout.split(params)[1]))]
    )
    return flat[places]


@result_type
class FitResult(Assessing):
    """One nonlinear fit or a batch of them. See `Result` for the estimates and statistics."""

    path: Array | None = None
    failed_start: Array | None = None
    """Of one eager fit that failed: its free parameters at the start, for its plot."""
    starts: Any = None
    """After `starts=n`: how many agreed, and any rival optimum."""
    backend: str = dataclasses.field(default="xla", metadata=STATIC)
    """Which back end ran: `"fused"`, or the slower `"xla"`."""
    backend_reason: str | None = dataclasses.field(default=None, metadata=STATIC)
    """What kept the fit from the fused back end, if anything did."""

    @classmethod
    def of(cls, setup: Setup, outcome: Outcome, labels: Labels = NO_LABELS) -> Self:
        options = setup.problem.structure.options
        fields = result_fields(setup, options.blocks, setup.per_fit, outcome.solution)
        if outcome.postponed:
            found, layout = outcome.solution, fields["layout"]
            places = free_positions(setup.model.free, layout)
            ends = found.params, found.errors, found.status
            fields["cov_root"] = Postponed(
                outcome.postponed, *ends, setup.batch, places, layout.size
            )
        fields = balance.with_priors_counted(
            fields, setup, options.blocks, setup.problem.data.prior
        )
        if outcome.population:
            # It has counted its own, to which priors add nothing.
            fields["global_dof"] = np.asarray(outcome.solution.pooled_dof).reshape(setup.batch)
        if outcome.cluster_dof is not None:
            fields["cluster_dof"] = outcome.cluster_dof.reshape(setup.batch)[()]
        if not (setup.batch or is_traced(status := fields["status_code"])) and status:
            fields["failed_start"] = np.array(gathered(setup.problem.start)[0])
        result = cls(
            **fields,
            **cls.context_of(setup),
            bounds=bounds_of(setup, fields["layout"], fields["solution"]),
            labels=labels,
            backend=outcome.backend.name,
            backend_reason=outcome.backend.reason,
            absolute_sigma=options.absolute_sigma,
            starts=outcome.starts,
        )
        if outcome.population:
            return result._of_population(outcome.population)
        if setup.needs_check and setup.has_errors_in_x and not result._is_traced:
            (result._one(int(np.argmax(result.converged))) if setup.batch else result).predict()
        if spans_processes(result.data):
            return result._knowing("sst", "_log_weight", "loglik", "f_pvalue")
        return result

    def _of_population(self, estimate: Any) -> Self:
        curves = self
        if not self.known:
            dof = np.full(self.solution.shape, max(self.pooled_dof, 1), float)  # type: ignore[type-var]
            is_shared = ~np.isin(estimate.common, estimate.effects.places)
            places = np.arange(self.layout.size)[self._free][estimate.common[is_shared]]
            dof[..., places] = estimate.dof[: len(is_shared)][is_shared]
            known = {"parameter_dof": dof, "test_dof": dof.max(axis=-1)}
            curves = dataclasses.replace(self, known=known)
        population = Population.of(curves, estimate)
        # Its curves need to know that they are one, but not which.
        inner = dataclasses.replace(population, curves=None)
        population = dataclasses.replace(
            population, curves=dataclasses.replace(curves, population=inner)
        )
        return dataclasses.replace(curves, population=population)

    @property
    def history(self) -> History:
        """The cost and the free parameters at the start and after each step."""
        if self.path is None:
            raise AttributeError("No history was kept; pass history=True to the fit.")
        path = (
            self.path if is_traced(self.steps) else self.path[..., : int(np.max(self.steps)) + 1, :]
        )
        free = (
            Layout.split(self.stored.content["free"])[0] if self.stored else self.source.model.free
        )
        return History(path[..., 0], free.unflatten(path[..., 1:]), free.names, path[..., 1:])

    # Peaks.

    def peaks(self) -> Derived:
        """The area and the full width at half height of each ready peak, and their errors."""
        values, slopes = peaks.linearized(self)
        return Derived(
            {name: self._if_converged(value) for name, value in values.items()},
            {name: self._propagate(slope) for name, slope in slopes.items()},
        )

    def _peak_rows(self, level: float) -> dict[str, dict[str, Array]]:
        values, slopes = peaks.linearized(self)
        rows = {}
        for name, slope in slopes.items():
            value, error = self._if_converged(values[name]), self._propagate(slope)
            own = self.values[..., self.names.index(name)] if name in self.names else None
            if own is not None and np.allclose(own, value, peaks.SAME, 0, equal_nan=True):
                continue
            half = wald.critical_value(level, self._dof_of(slope)) * error
            least = 0 if "fwhm" in name else -np.inf
            ends = {"low": np.maximum(value - half, least), "high": value + half}
            rows[name if own is None else f"{name}_"] = {"estimate": value, "stderr": error, **ends}
        return rows

    # Words.

    def _statistics(self) -> dict[str, Any]:
        if self.stored:
            return self.stored.content["figures"] or super()._statistics()
        return captions.statistics(self, super()._statistics())

    def _heading(self) -> str:
        return self.stored.content["heading"] if self.stored else captions.heading(self)

    def _notes(self) -> list[str]:
        if self.stored:
            return self.stored.content["notes"]
        return captions.footnotes(self, super()._notes())

    def _content(self, data: bool) -> dict[str, Any]:
        if self.stored:
            return saving.again(self, data)
        whole = self._dense if self._has_room else self
        if whole._route is Route.FACTOR:
            # If no factor fits in memory, the estimates are saved alone.
            with contextlib.suppress(MemoryError):
                whole = dataclasses.replace(self, found_errors=self.errors)
        return saving.of_fit(whole, data)

    def _covariances(self, fits: Array) -> Covariances:
        if self.cluster_dof is not None:
            raise ValueError(
                "Clusters may span the curves, whose covariance is then not known. Fit them as "
                "one curve with an array of each parameter, and use derive."
            )
        whole = self if self.stored or self._is_traced else self._chosen(fits)
        whole = whole if self.stored else whole._dense
        found = Result._covariances(whole, fits if whole.sse.size > len(fits) else slice(None))
        if (bias := self._noise_bias) is not None:
            found = found._replace(bias=self._rows(bias, fits))
        if self.global_dof is None:
            return found
        if self.stored and "curve" in (content := self.stored.content):
            free = free_positions(Layout.split(content["free"])[0], self.layout)
            shared, cov = content["curve"]["shared"], content["options"]["cov"]
        else:
            shared, free, cov = self._source.shared, self._free, self.source.options.cov
        if self.population:
            # The last columns are the population's, and stand for parameters that all curves share.
            (count, size, width), more = found.root.shape, len(self.population.estimate.point)
            units = np.broadcast_to(np.eye(more, width, width - more), (count, more, width))
            return Covariances(
                np.hstack([found.root, units]), found.null_space, size + np.arange(more)
            )
        found = found._replace(shared=np.arange(self.layout.size)[free][[*shared]])
        if cov == "classical":
            return found
        self._check_refits("a contrast with sandwich errors")
        return found._replace(classical=self._rows(self._classical_root(), fits))

    @with_data
    def _classical_root(self) -> Array:
        """What `cov_root` would be with classical errors."""
        problem = self._settled().with_options(cov="classical", history=False)
        shared, mask = self.source.shared, self.converged.ravel()
        if not shared:
            solution = large.with_covariance(problem)
        elif self._is_traced:
            solution = solve_traced(problem, mask, shared)[0]
        else:
            solution = solve_global(problem, shared, mask)[0]
        blocks = self.source.options.blocks
        return result_fields(self.source, blocks, self.per_fit, solution)["cov_root"]

    # What needs the model to be fitted again.

    def _check_refits(self, what: str) -> None:
        self._need_eager(what)
        if self._source.shared and self.source.is_part:
            raise ValueError(f"Ask the whole of a global fit for {what}, and not a part.")
        if self.population:
            raise ValueError(f"The curves of a population have no {what}; ask result.shared.")
        if self.cluster_dof is not None:
            raise ValueError(
                f"{what} would take the points to be independent, unlike the clusters."
            )

    def conf_int(
        self, level: float = 0.95, method: str = "wald", of: Any = None, **options: Any
    ) -> Any:
        if not self.population or of is None or callable(of):
            return super().conf_int(level, method, of, **options)
        names, found = [of] if isinstance(of, str) else [*of], dict[str, Any]()
        for ask, are_spreads in (self.population.conf_int, True), (super().conf_int, False):
            if some := [name for name in names if is_spread(name) == are_spreads]:
                found |= ask(level, method, some, **options)
        return {name: found[name] for name in names}

    conf_int.__doc__ = Result.conf_int.__doc__

    @with_data
    def _refit_interval(self, level: float, method: str, **options: Any) -> tuple[Array, Array]:
        if method == "profile":
            return self._some_profiles(np.ones(self.layout.size, bool), level, **options)
        self._check_refits(f"method={method!r}")
        return bootstrap(self, level, **options)

    def _some_intervals(self, wanted: Array, level: float, method: str, **options: Any) -> Any:
        if method != "profile":
            return self._interval(level, method, **options)
        return self._some_profiles(wanted, level, **options)

    @with_errors
    @with_data
    def _some_profiles(self, wanted: Array, level: float, **options: Any) -> Any:
        if self.population and not self.source.is_part:
            return of_curves(self, wanted, level, **options)
        self._check_refits("method='profile'")
        ends = np.array(profiles.profile(self, level, wanted, **options))
        # A tied parameter is a function of the others.
        limits = np.reshape([-np.inf, np.inf], (2, 1)) if self.bounds is None else self.bounds
        limits = by_fit(self, np.broadcast_to(limits, (*self.batch_shape, 2, self.layout.size)))
        model = self.source.model
        for name in model.tied:
            if wanted[places := np.ravel(self.layout.places[name])].any():
                fixed = (*model.fixed, *self.per_fit.get("fixed", ()))
                if not self.errors[..., places].any() and is_constant(name, model.tied, fixed):
                    continue
                entries = partial(_entries, self.layout, places)
                room = limits[..., places].swapaxes(0, 1)
                found = profiles.function_profile(self, level, entries, room)
                ends[..., places] = found.reshape(2, *self.batch_shape, -1)
        return tuple(ends)

    @with_errors
    @with_data
    def _profile_curves(self, level: float, most: int) -> dict[str, profiles.Curve]:
        self._check_refits("plot('profiles')")
        wald.check_level(level)
        return profiles.curves(self, level, most)

    def _function_interval(self, f: Any, level: float, method: str, **options: Any) -> Any:
        if method == "wald":
            return super()._function_interval(f, level, method, **options)
        return self._refit_function(f, level, method, **options)

    @with_errors
    @with_data
    def _refit_function(self, f: Any, level: float, method: str, **options: Any) -> Any:
        self._check_refits(f"method={method!r}")
        follow: Any = profiles.function_profile if method == "profile" else bootstrap
        like = self.derive(f).value
        ends = follow(self, level, function=f, **options)
        return tuple(shaped_like(self, like, end) for end in ends)

    @with_errors
    @with_data
    def contour(self, a: str, b: str, level: float = 0.95) -> Array:
        """`(*batch, points, 2)`: a closed line around two parameters' joint profile region."""
        self._check_refits("contour()")
        wald.check_level(level)
        return contours.contour(self, (a, b), level)

    @functools.cached_property
    def log_prob(self) -> Callable[[Any], Array]:
        """`log_prob(values)`: the likelihood, the priors and the bounds, as one JAX function.

        `values` is the flat vector of the parameters that are not fixed or tied. For one fit it may
        have more axes in front, such as one over walkers. For a global fit it has the shared
        parameters, and then each converged curve's own.
        """
        if self._xp is not np:
            self._need_eager("log_prob")
        with ThreadPoolExecutor(1) as pool:
            # A new thread is outside any trace that a sampler has begun.
            return pool.submit(lambda: self._check_refits("log_prob") or Density(self)).result()  # type: ignore[func-returns-value]

    @with_covariance
    def diagnostics(self) -> Diagnostics:
        """Tests of the residuals and each point's influence. Print it to have them read out."""
        self._need_eager("diagnostics()")
        if self.batch_shape:
            raise TypeError(
                "Diagnostics are for one fit; index the batch, as result[i].diagnostics()."
            )
        if not self.converged:
            raise ValueError(f"Diagnostics need a fit that converged. {self.status.message}")
        return with_data(statistics.diagnose)(self)

    def plot(self, kind: str | None = None, ax: Any = None, *, level: float = 0.95) -> Any:
        """Draw on `ax`, or on new axes, and return them.

        One fit: `"fit"` (the default: data, curve, band, components and residuals), `"nyquist"`,
        `"profiles"`, `"contours"`, `"history"`, `"diagnostics"`, or one of its panels. A batch:
        `"curves"`, `"maps"`, `"histograms"` or `"worst"`; or after `random`, `"population"`.
        """
        self._need_eager("plot()")
        is_row = kind is None and len(self.batch_shape) == 1
        if self.population and (kind == "population" or (is_row and not self._source.is_part)):
            return self.population.plot(ax, level=level)
        if self._source and self.batch_shape:
            return curve_plots.plot_batch(self, kind, ax)
        return curve_plots.plot_one(self, kind, ax, level)

    @with_errors
    def to_frame(self, level: float = 0.95, *, peaks: bool = False) -> "pd.DataFrame":
        """A tidy table: a row per parameter for one fit, a row per fit for a batch.

        With `peaks`, their areas and full widths follow the parameters.
        """
        frame = tables.to_frame(self, level, peaks=peaks)
        return frame if self.labels.fits is None else frame.set_axis(self.labels.fits)
