"""The result of `fit`, `fit_many` and `least_squares`."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.batch.driver import Outcome
from jaxlsq.devices import spans_processes
from jaxlsq.inference import wald
from jaxlsq.inference.diagnostics import Diagnostics
from jaxlsq.problem import axes
from jaxlsq.problem.priors import wall_limits
from jaxlsq.problem.setup import Setup
from jaxlsq.results.base import STATIC, Result, result_type
from jaxlsq.results.fit import balance, captions, statistics
from jaxlsq.results.fit.assemble import result_fields
from jaxlsq.results.fit.covariance import Deferring, with_covariance
from jaxlsq.results.fit.history import History
from jaxlsq.results.fit.holding import Holding, statistic, with_data
from jaxlsq.results.fit.source import NO_LABELS, Labels
from jaxlsq.results.intervals import profiles, regions
from jaxlsq.results.intervals.bootstrap import bootstrap
from jaxlsq.results.intervals.density import Density
from jaxlsq.results.intervals.refitting import shaped_like
from jaxlsq.results.plots import curve_plots
from jaxlsq.saving import fits as saving
from jaxlsq.status import Role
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
class FitResult(Deferring):
    """One nonlinear fit or a batch of them. See `Result` for the estimates and statistics."""

    cost: Array = None
    """What was minimised: `sse`, or the robust loss, or the Poisson deviance."""
    path: Array | None = None
    global_dof: Array | None = None
    """Those of a global fit, repeated for each curve."""
    cluster_dof: Array | None = None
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
        if outcome.cluster_dof is not None:
            fields["cluster_dof"] = outcome.cluster_dof.reshape(setup.batch)[()]
        result = cls(
            **fields,
            **cls.context_of(setup),
            labels=labels,
            backend=outcome.backend.name,
            backend_reason=outcome.backend.reason,
            absolute_sigma=options.absolute_sigma,
            starts=outcome.starts,
        )
        if setup.needs_check and "measured" in setup.per_fit and not result._is_traced:
            (result._one(int(np.argmax(result.converged))) if setup.batch else result).predict()
        if spans_processes(result.data):
            return result._knowing("sst", "_log_weight", "loglik", "f_pvalue")
        return result

    def _knowing(self, *names: str) -> Self:
        """With these statistics found now, so that they will not need the data."""
        return dataclasses.replace(
            self, known=(self.known or {}) | {k.lstrip("_"): getattr(self, k) for k in names}
        )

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

    def _chosen(self, chosen: Array) -> Self:
        """A part of a global fit keeps what only all the curves can tell."""
        if self.global_dof is None or self.stored or self.source.is_part:
            return super()._chosen(chosen)
        return Holding._chosen(self._pooled() if self._is_traced else self._kept_pooled, chosen)

    def _pooled(self) -> Self:
        has_priors = bool(self.source.options.blocks.priors.count)
        return self._knowing(
            "_totals", *["_prior_cost"] * has_priors, *["_shares"] * self._has_own_dof
        )

    _kept_pooled = functools.cached_property(_pooled)

    @property
    def _totals(self) -> tuple[Array, ...]:
        """Of a global fit: its sse, n_obs and chi2, repeated for each curve."""
        if self.known and "totals" in self.known:
            return self.known["totals"]
        sums = (
            self._xp.where(self.converged, a, 0).sum() for a in (self.sse, self.n_obs, self.chi2)
        )
        return tuple(self._xp.broadcast_to(total, self.batch_shape) for total in sums)

    # The noise.

    def _by_block(self, values: Array) -> Any:
        """From `(*batch, K)`: a dict by name, if there are several."""
        if len(blocks := self._source.blocks) == 1:
            return values[..., 0][()]
        return {block.name: values[..., i][()] for i, block in enumerate(blocks)}

    @property
    def loss_scale(self) -> Any:
        """The residual at which a robust loss leaves the parabola, as given or as estimated."""
        if self.stored:
            return (self.known or {}).get("loss_scale")
        return self._by_block(self.source.options.blocks.settings(self.settings).scale)

    @statistic
    def noise(self) -> Any:
        """That of a point of unit weight, or 1 if it is known; by name if there are several."""
        return self._by_block(self._if_converged(self._batched(balance.levels(self))))

    @property
    def pooled_dof(self) -> Array | None:
        """The degrees of freedom of a global fit as a whole."""
        if self.global_dof is None:
            return None
        outer = 0 if self.stored or self.parts else len(self.batch_shape) - len(self.source.batch)
        return self.global_dof.reshape(*self.batch_shape[:outer], -1).max(axis=-1)

    @statistic
    def _shares(self) -> Array:
        return self._batched(balance.shares(self._dense))

    @property
    def _has_own_dof(self) -> bool:
        """Whether each quantity has its own degrees of freedom."""
        if self.stored or self.cluster_dof is not None:
            return False
        return self.source.options.blocks.is_balanced and self._has_room

    @property
    def _test_dof(self) -> Array:
        if self.known and "test_dof" in self.known:
            return self.known["test_dof"]
        if self._has_own_dof:
            return self._parameter_dof.min(axis=-1)
        if self.cluster_dof is not None:
            return self.cluster_dof
        return (
            super()._test_dof if self.global_dof is None or self.absolute_sigma else self.global_dof
        )

    def _dof_of(self, gradient: Array) -> Array:
        if not self._has_own_dof:
            return super()._dof_of(gradient)
        return self._dense._welch_dof(axes.per_fit(gradient))

    @with_data
    def _welch_dof(self, gradient: Any) -> Array:
        return balance.welch_dof(self, gradient.value)

    @property
    def _parameter_dof(self) -> Array:
        if self.known and "parameter_dof" in self.known:
            return self.known["parameter_dof"]
        return self._each_dof() if self._has_own_dof else super()._parameter_dof

    @with_covariance
    @with_data
    def _each_dof(self) -> Array:
        units = np.eye(self.layout.size, dtype=self.solution.dtype)
        return balance.welch_dof(self, np.broadcast_to(units, self.batch_shape + units.shape))

    # Statistics.

    @statistic
    def sst(self) -> Array:
        """The weighted sum of squares of y about its mean."""
        return statistics.summed("sst", self) + (0 if self.source.args is None else np.nan)

    @statistic
    def _log_weight(self) -> Array:
        return statistics.summed("log_weight", self)

    @statistic
    def loglik(self) -> Array:
        """That of the loss; NaN for a robust loss, which is no likelihood."""
        blocks = self.source.options.blocks
        if len(blocks) == 1 and not blocks.is_scored:
            return Result.loglik.fget(self) + (0 if blocks.is_likelihood else np.nan)  # type: ignore[attr-defined]
        return self._if_converged(statistics.loglik(self))

    @statistic
    def f_pvalue(self) -> Array:
        """The p-value against a flat line: by F, or by chi² if the noise is known."""
        return self._if_converged(statistics.f_pvalue(self))

    @property
    def _data_cost(self) -> Array:
        """`cost` without that of the priors."""
        return (
            self.cost - self._prior_cost if self._source.options.blocks.priors.count else self.cost
        )

    @statistic
    def _prior_cost(self) -> Array:
        return self._batched(balance.prior_cost(self))

    @property
    def _misfit(self) -> Array | None:
        if self.known and "misfit" in self.known:
            return self.known["misfit"]
        blocks = self.source.options.blocks
        if not (blocks.is_known and blocks.has_misfit):
            return None
        return self.sse if blocks.is_least_squares else self._data_cost

    @property
    def _least_squares(self) -> bool:
        if self.stored:
            return self.stored.content["statistics"]["is_least_squares"]
        blocks = self.source.options.blocks
        return blocks.is_least_squares and (len(blocks) == 1 or blocks.is_known)

    @property
    def _parameter_count(self) -> Array:
        """All that are not fixed or tied, determined or not; of a global fit, a curve's own."""
        if self.stored:
            return (self.known or {})["parameter_count"]
        free = np.delete(np.arange(self.layout.size)[self._free], self.source.shared or [])
        free = free[~np.isin(self.names, self.source.model.tied_entries)[free]]
        return (self.roles[..., free] != Role.FIXED).sum(axis=-1)

    @property
    def _shared_count(self) -> int:
        if self.stored:
            return sum(map(np.size, jax.tree.leaves(self.shared.params)))
        shared = np.arange(self.layout.size)[self._free][list(self.source.shared)]
        return int((self.roles.reshape(-1, self.layout.size)[:, shared] != Role.FIXED).all(0).sum())

    @property
    def shared(self) -> statistics.Shared:
        """Of a global fit. `params` and `stderr` repeat its shared parameters for each curve."""
        if self.global_dof is None:
            raise AttributeError("This is not a global fit; pass shared=[...] to fit_many.")
        if self.stored:
            return statistics.Shared(**self.stored.content["shared"])
        return statistics.shared(self) if self.parts else with_data(statistics.shared)(self)

    def _null_space(self) -> Array:
        if self.stored and (found := (self.known or {})["null_space"]) is not None:
            return found
        if self.stored or self._is_traced or self.source.shared or spans_processes(self.data):
            return super()._null_space()
        return with_data(statistics.null_space)(self)

    @property
    def _bias(self) -> Array | None:
        """`(*batch, p)`: the bias of a global fit, which is the last column of `cov_root`."""
        if not self.source.shared or self.cov_root.shape[-1] == self.source.model.free.size:
            return None
        bias = self._xp.nan_to_num(self.cov_root[..., -1])
        return bias if self._is_traced or bias.any() else None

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
        return saving.of_fit(self._dense if self._has_room else self, data)

    # What needs the model to be fitted again.

    def _check_refits(self, what: str) -> None:
        self._need_eager(what)
        if self._source.shared and self.source.is_part:
            raise ValueError(f"Ask the whole of a global fit for {what}, and not a part.")
        if self.cluster_dof is not None:
            raise ValueError(
                f"{what} would take the points to be independent, unlike the clusters."
            )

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

    @with_covariance
    @with_data
    def _some_profiles(self, wanted: Array, level: float, **options: Any) -> Any:
        self._check_refits("method='profile'")
        ends = np.array(profiles.profile(self, level, wanted, **options))
        # A tied parameter is a function of the others.
        model, limits = self.source.model, np.full((2, self.sse.size, self.layout.size), np.inf)
        limits[0] = -np.inf
        if model.bounded:
            walls = np.concatenate([np.ravel(self.layout.places[name]) for name in model.bounded])
            limits[..., walls] = wall_limits(model, self.per_fit)
        for name in model.tied:
            if wanted[places := np.ravel(self.layout.places[name])].any():
                entries = partial(_entries, self.layout, places)
                found = regions.function_profile(self, level, entries, limits[..., places])
                ends[..., places] = found.reshape(2, *self.batch_shape, -1)
        return tuple(ends)

    def _function_interval(self, f: Any, level: float, method: str, **options: Any) -> Any:
        if method == "wald":
            return super()._function_interval(f, level, method, **options)
        return self._refit_function(f, level, method, **options)

    @with_covariance
    @with_data
    def _refit_function(self, f: Any, level: float, method: str, **options: Any) -> Any:
        self._check_refits(f"method={method!r}")
        follow: Any = regions.function_profile if method == "profile" else bootstrap
        like = self.derive(f).value
        ends = follow(self, level, function=f, **options)
        return tuple(shaped_like(self, like, end) for end in ends)

    @with_covariance
    @with_data
    def contour(self, a: str, b: str, level: float = 0.95) -> Array:
        """`(*batch, points, 2)`: a closed line around two parameters' joint profile region."""
        self._check_refits("contour()")
        wald.check_level(level)
        return regions.contour(self, (a, b), level)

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
        `"contours"`, `"history"`, `"diagnostics"`, or one of its panels. A batch: `"curves"`,
        `"maps"`, `"histograms"` or `"worst"`.
        """
        self._need_eager("plot()")
        if self._source and self.batch_shape:
            return curve_plots.plot_batch(self, kind, ax)
        return curve_plots.plot_one(self, kind, ax, level)

    @with_covariance
    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A tidy table: a row per parameter for one fit, a row per fit for a batch."""
        frame = Result.to_frame(self, level)
        return frame if self.labels.fits is None else frame.set_axis(self.labels.fits)
