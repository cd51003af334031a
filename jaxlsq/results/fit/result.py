"""The result of `fit`, `fit_many` and `least_squares`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.batch.driver import Outcome
from jaxlsq.devices import check_at_hand, is_resident, resident_leaves, spans_processes
from jaxlsq.inference import wald
from jaxlsq.inference.diagnostics import Diagnostics
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.problem.setup import Setup
from jaxlsq.results.base import STATIC, result_type
from jaxlsq.results.fit import captions, statistics
from jaxlsq.results.fit.assemble import result_fields
from jaxlsq.results.fit.history import History
from jaxlsq.results.fit.predicting import Predicting, over_outer_axes
from jaxlsq.results.fit.source import NO_LABELS, Labels, Source, precision_of
from jaxlsq.results.intervals import profiles as intervals
from jaxlsq.results.intervals import regions
from jaxlsq.results.intervals.density import Density
from jaxlsq.results.plots import curve_plots
from jaxlsq.status import Role
from jaxlsq.tracing.blackbox import Blackbox
from jaxlsq.tracing.numpy_tracer import unwrap
from jaxlsq.tracing.snapshot import snapshot

if TYPE_CHECKING:
    import pandas as pd


_CONTEXT = ("x", "per_fit", "data", "source", "pooled_dof")


def _entries(layout: Any, places: Array, params: Any) -> Array:
    flat = jax.numpy.hstack(
        [leaf.ravel() for leaf in map(jax.numpy.asarray, unwrap(layout.split(params)[1]))]
    )
    return flat[places]


@result_type
class FitResult(Predicting):
    """One nonlinear fit or a batch of them. See `Result` for the estimates and statistics."""

    cost: Array
    """What was minimised: `sse`, or the robust loss, or the Poisson deviance."""
    loss_scale: Array
    """The residual at which a robust loss leaves the parabola, as given or as estimated."""
    path: Array | None = None
    pooled_dof: Any = None
    cluster_dof: Array | None = None
    starts: Any = None
    """After `starts=n`: how many agreed, and any rival optimum."""
    backend: str = dataclasses.field(default="xla", metadata=STATIC)
    """Which back end ran: `"fused"`, or the slower `"xla"`."""
    backend_reason: str | None = dataclasses.field(default=None, metadata=STATIC)
    """What kept the fit from the fused back end, if anything did."""
    sums: dict[str, Array] | None = None
    """`statistics.SUMS`, found at once if the data are on disk, or span processes."""

    @classmethod
    def of(cls, setup: Setup, outcome: Outcome, labels: Labels = NO_LABELS) -> Self:
        fields = result_fields(setup, setup.per_fit, outcome.solution)
        fields |= cls.context_of(setup, labels)
        if spans_processes(data := setup.problem.data):
            sums = {name: statistics.summed(name, data, setup.outputs) for name in statistics.SUMS}
            fields["sums"] = {name: a.reshape(setup.batch)[()] for name, a in sums.items()}
        if outcome.solution.cov_root is None:
            cls = import_module("jaxlsq.results.fit.large").LargeResult
        if outcome.cluster_dof is not None:
            fields["cluster_dof"] = outcome.cluster_dof.reshape(setup.batch)[()]
        result = cls(
            **fields,
            backend=outcome.backend.name,
            backend_reason=outcome.backend.reason,
            pooled_dof=outcome.pooled_dof,
            absolute_sigma=setup.problem.form.options.absolute_sigma,
            starts=outcome.starts,
        )
        if setup.needs_check and "measured" in setup.per_fit and not result._is_traced:
            (result._one(int(np.argmax(result.converged))) if setup.batch else result).predict()
        return result

    @staticmethod
    def context_of(
        setup: Setup, labels: Labels = NO_LABELS, is_part: bool = False
    ) -> dict[str, Any]:
        """The fields that hold the model and the data."""
        form, is_curve = setup.problem.form, setup.model.signature is not None
        source = Source(
            **setup.specified(model=setup.model.frozen()),
            # A black box's program calls the user's live function, so it is traced again.
            form=None if isinstance(setup.model.function, Blackbox) else form,
            per_fit=form.per_fit,
            options=form.options,
            args=None if is_curve else snapshot(setup.x),
            labels=labels,
            resident_x=bool(resident_leaves(setup.x)),
            outline=form.program.outline,
            is_part=is_part,
        )
        x = setup.x if is_curve else None
        return {"x": x, "per_fit": setup.per_fit, "data": setup.problem.data, "source": source}

    def context(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _CONTEXT}

    def __getitem__(self, index: Any) -> "FitResult":
        """One fit of a batch, or a part of the batch, as NumPy would index its axes."""
        if not self.source.batch or self.batch_shape != self.source.batch:
            raise TypeError(
                "Only a result of fit_many can be indexed; see params for a value by name."
            )
        chosen = np.arange(math.prod(self.batch_shape)).reshape(self.batch_shape)[index]
        fits, source, axes = np.ravel(chosen), self.source, len(self.batch_shape)
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if not f.metadata}
        fields = jax.tree.map(
            lambda a: a.reshape(-1, *a.shape[axes:])[chosen],
            {name: value for name, value in fields.items() if name not in _CONTEXT},
        )
        named = source.labels.fits is not None and np.ndim(chosen) == 1
        labels = source.labels._replace(fits=source.labels.fits[fits] if named else None)
        check_at_hand(self.data)

        def rows(array: Array) -> Array:
            if not is_resident(array):
                return array[fits]
            with precision_of(self.solution):
                return np.asarray(array[fits])

        return dataclasses.replace(
            self,
            **fields,
            per_fit=jax.tree.map(rows, self.per_fit),
            data=source.per_fit.map(lambda flag, a: rows(a) if flag else a, self.data),
            source=dataclasses.replace(source, batch=np.shape(chosen), labels=labels, is_part=True),
        )

    def _sum(self, name: str) -> Array:
        if self.sums and name in self.sums:
            return self.sums[name]
        return self._batched(statistics.summed(name, self.data, self.source.outputs))

    @property
    def history(self) -> History:
        """The cost and the free parameters at the start and after each step."""
        if self.path is None:
            raise AttributeError("No history was kept; pass history=True to the fit.")
        path = (
            self.path if is_traced(self.steps) else self.path[..., : int(np.max(self.steps)) + 1, :]
        )
        return History(
            path[..., 0],
            self.source.model.free.unflatten(path[..., 1:]),
            self.source.model.free.names,
            path[..., 1:],
        )

    # Statistics.

    @property
    @over_outer_axes
    def sst(self) -> Array:
        is_curve = self.source.args is None
        return self._sum("sst") + (0 if is_curve else np.nan)

    @property
    @over_outer_axes
    def _log_weight(self) -> Array:
        return self._sum("log_weight")

    @property
    @over_outer_axes
    def loglik(self) -> Array:
        """That of the loss; NaN for a robust loss, which is no likelihood."""
        if (loss := self.source.options.loss) == "poisson":
            return self._if_converged(self._sum("saturated_loglik") - self._data_cost / 2)
        if isinstance(loss, Likelihood):
            y, weight = statistics.observed(self)
            with np.errstate(all="ignore"):
                rest = self._xp.where(weight != 0, loss.constant(y, 1 / weight), 0).sum(axis=1)
            return self._if_converged(-self._data_cost / 2 - self._batched(rest))
        return super().loglik + (np.nan if loss in ROBUST_LOSSES else 0)

    @property
    def _data_cost(self) -> Array:
        """Of a likelihood: `cost` without that of the priors."""
        if self.data.prior is None:
            return self.cost
        return self.cost - self._batched(statistics.prior_cost(self))

    def _statistics(self) -> dict[str, Any]:
        return captions.statistics(self, super()._statistics())

    def _heading(self) -> str:
        return captions.heading(self)

    def _notes(self) -> list[str]:
        return captions.footnotes(self, super()._notes())

    def _null_space(self) -> Array:
        if self._is_traced or self.source.shared or spans_processes(self.data):
            return super()._null_space()
        with precision_of(self.solution):
            return self._batched(statistics.null_space(self))

    @property
    def _is_biased(self) -> bool:
        """Whether the errors of a global fit carry a bias, as a last column of their factor."""
        return bool(self.source.shared) and self.cov_root.shape[-1] > self.source.model.free.size

    @property
    def _parameter_count(self) -> Array:
        """All that are not fixed or tied, determined or not; of a global fit, a curve's own."""
        free = np.delete(np.arange(self.layout.size)[self._free], self.source.shared or [])
        free = free[~np.isin(self.names, self.source.model.tied_entries)[free]]
        return (self.roles[..., free] != Role.FIXED).sum(axis=-1)

    @property
    def _shared_count(self) -> int:
        shared = np.arange(self.layout.size)[self._free][list(self.source.shared)]
        return int((self.roles.reshape(-1, self.layout.size)[:, shared] != Role.FIXED).all(0).sum())

    @property
    def _misfit(self) -> Array | None:
        if isinstance(loss := self.source.options.loss, Likelihood):
            return None
        return self._data_cost if loss == "poisson" else super()._misfit

    @property
    def _test_dof(self) -> Array:
        dof = super()._test_dof if self.cluster_dof is None else self.cluster_dof
        if self.pooled_dof is None or self.absolute_sigma:
            return dof
        return (
            self.pooled_dof.reshape(self.pooled_dof.shape + (1,) * len(self.source.batch)) + 0 * dof
        )

    @property
    @over_outer_axes
    def shared(self) -> statistics.Shared:
        """Of a global fit. `params` and `stderr` repeat its shared parameters for each curve."""
        if not self.source.shared:
            raise AttributeError("This is not a global fit; pass shared=[...] to fit_many.")
        return statistics.shared(self)

    @property
    @over_outer_axes
    def f_pvalue(self) -> Array:
        """The p-value against a flat line: by F, or by chi² if the noise is known."""
        xp, gain = self._xp, self.sst - self.sse
        if isinstance(self.source.options.loss, Likelihood) or "measured" in self.per_fit:
            return np.nan * gain
        if self.source.options.loss == "poisson":
            gain = self._sum("null_deviance") - self._data_cost
        extra = xp.maximum(self.n_obs - self.dof - 1 + len(self.source.shared), 1)
        variance = 1.0 if self.absolute_sigma else wald.ratio(self.sse, self.dof)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = xp.maximum(gain, 0) / extra / variance
        return self._if_converged(
            wald.f_tail(statistic, extra, np.inf + 0 * extra if self.absolute_sigma else self.dof)
        )

    @property
    def _least_squares(self) -> bool:
        return self.source.options.loss == "squared"

    def _need_eager(self, what: str) -> None:
        if self._is_traced:
            raise TypeError(f"{what} needs a fit that was made outside jit, vmap and grad.")

    def _check_refits(self, what: str) -> None:
        self._need_eager(what)
        if self.source.shared and self.source.is_part:
            raise ValueError(f"Ask the whole of a global fit for {what}, and not a part.")
        if self.cluster_dof is not None:
            raise ValueError(
                f"{what} would take the points to be independent, unlike the clusters."
            )

    @over_outer_axes
    def _refit_interval(self, level: float, method: str, **options: Any) -> tuple[Array, Array]:
        self._check_refits(f"method={method!r}")
        interval = intervals.profile if method == "profile" else intervals.bootstrap
        return interval(self, level, **options)

    @over_outer_axes
    def _some_intervals(self, wanted: Array, level: float, method: str, **options: Any) -> Any:
        if method != "profile":
            return self._interval(level, method, **options)
        ends = np.array(self._refit_interval(level, method, wanted=wanted, **options))
        # A tied parameter is a function of the others.
        for name in self.source.model.tied if not self.source.shared else ():
            if wanted[places := np.ravel(self.layout.places[name])].any():
                found = regions.function_profile(
                    self, level, partial(_entries, self.layout, places)
                )
                ends[..., places] = found.reshape(2, *self.batch_shape, -1)
        return ends

    @over_outer_axes
    def _function_interval(self, f: Any, level: float, method: str, **options: Any) -> Any:
        if method == "wald":
            return super()._function_interval(f, level, method, **options)
        self._check_refits(f"method={method!r}")
        follow: Any = regions.function_profile if method == "profile" else intervals.bootstrap
        like = self.derive(f).value
        ends = follow(self, level, function=f, **options)
        return tuple(intervals.shaped_like(self, like, end) for end in ends)

    @over_outer_axes
    def contour(self, a: str, b: str, level: float = 0.95) -> Array:
        """`(*batch, points, 2)`: a closed line around two parameters' joint profile region."""
        self._check_refits("contour()")
        wald.check_level(level)
        return regions.contour(self, (a, b), level)

    @functools.cached_property
    def log_prob(self) -> Callable[[Any], Array]:
        """`log_prob(values)`: the likelihood, the priors and the bounds, as one JAX function.

        `values` is the flat vector of the parameters that are not fixed or tied. For one fit it may
        have more axes in front, such as one over walkers.
        """
        if self._xp is not np:
            self._need_eager("log_prob")
        with ThreadPoolExecutor(1) as pool:
            # A new thread is outside any trace that a sampler has begun.
            return pool.submit(lambda: self._check_refits("log_prob") or Density(self)).result()  # type: ignore[func-returns-value]

    @over_outer_axes
    def diagnostics(self) -> Diagnostics:
        """Tests of the residuals and each point's influence. Print it to have them read out."""
        self._need_eager("diagnostics()")
        if self.batch_shape:
            raise TypeError(
                "Diagnostics are for one fit; index the batch, as result[i].diagnostics()."
            )
        if not self.converged:
            raise ValueError(f"Diagnostics need a fit that converged. {self.status.message}")
        return statistics.diagnose(self)

    def plot(self, kind: str | None = None, ax: Any = None, *, level: float = 0.95) -> Any:
        """Draw on `ax`, or on new axes, and return them.

        One fit: `"fit"` (the default: data, curve, band, components and residuals), `"nyquist"`,
        `"contours"`, `"history"`, `"diagnostics"`, or one of its panels. A batch: `"curves"`,
        `"maps"`, `"histograms"` or `"worst"`.
        """
        self._need_eager("plot()")
        if self.batch_shape:
            return curve_plots.plot_batch(self, kind, ax)
        return curve_plots.plot_one(self, kind, ax, level)

    @property
    def _fit_labels(self) -> Any:
        return self.source.labels.fits

    def _one(self, position: int) -> "FitResult":
        return self[np.unravel_index(position, self.batch_shape)]

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        frame = super().to_frame(level)
        labels = self.source.labels.fits
        return frame if labels is None else frame.set_axis(labels)
