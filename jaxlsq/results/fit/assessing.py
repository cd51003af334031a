"""The noise, the degrees of freedom and the statistics of a nonlinear result."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.devices import spans_processes
from jaxlsq.inference import wald
from jaxlsq.results.base import Result
from jaxlsq.results.fit import balance, goodness, restricted, statistics
from jaxlsq.results.fit.covariance import Deferring, kept
from jaxlsq.results.fit.holding import Holding, statistic, with_data
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.saving.descriptions import describe_noise
from jaxlsq.status import Role

MOST_TESTED = 2**19
"""Of the points whose misfits a summary tests."""


def _of_size(described: dict[str, Any]) -> list[dict[str, Any]]:
    """The parameters of a noise, without that of any correlation."""
    return described.get("parameters", [])[: -1 if "serial" in described else None]


@result_type
class Assessing(Deferring):
    """What `FitResult` has in order to judge its fit."""

    cost: Array = None
    """What was minimised: `sse`, or the robust loss, or the Poisson deviance."""
    global_dof: Array | None = None
    """Those of a global fit, repeated for each curve."""
    cluster_dof: Array | None = None
    population: Any = dataclasses.field(default=None, metadata=STATIC)
    """After a fit with `random`: what it has as `shared`."""

    def _knowing(self, *names: str) -> Self:
        """With these statistics found now, so that they will not need the data."""
        return dataclasses.replace(
            self, known=(self.known or {}) | {k.lstrip("_"): getattr(self, k) for k in names}
        )

    def _chosen(self, chosen: Array) -> Self:
        """A part of a global fit keeps what only all the curves can tell."""
        if self.global_dof is None or self.stored or self.source.is_part:
            return super()._chosen(chosen)
        return Holding._chosen(self._pooled() if self._is_traced else self._kept_pooled, chosen)

    def _pooled(self) -> Self:
        more = ["_shares"] * self._has_own_dof + ["_restricted"] * self._can_restrict
        return self._knowing("_totals", "_prior_cost", *more)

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

    @statistic
    def _level(self) -> Array:
        """The noise of a fit of one block, if that is not known."""
        if not (self.source.options.blocks.robust.any() and self.sse.size):
            return self.rmse
        return self._if_converged(self._batched(balance.robust_level(self)))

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
        is_one = np.shape((self.known or {}).get("parameter_dof", 0))[-1:] == (1,)
        if is_one or self.stored or self.population or self.cluster_dof is not None:
            return False
        blocks = self.source.options.blocks
        return (blocks.is_balanced or blocks.fits_weights) and self._has_room

    @property
    def _test_dof(self) -> Array:
        if self.known and "test_dof" in self.known:
            return self.known["test_dof"]
        if self._has_own_dof:
            return self._parameter_dof.min(axis=-1)
        if self.cluster_dof is not None:
            return self.cluster_dof
        if self._censoring and not (self.absolute_sigma or self.stored):
            return self._batched(balance.settings_of(self).dof.sum(axis=1))[()]
        return (
            super()._test_dof if self.global_dof is None or self.absolute_sigma else self.global_dof
        )

    def _dof_of(self, gradient: Array) -> Array:
        if (terms := self._welch_terms) is None:
            return super()._dof_of(gradient)
        return balance.welch_dof(self._dense.cov_root, terms, gradient)

    @property
    def _welch_terms(self) -> dict[str, Array] | None:
        """What each quantity's own degrees of freedom come from, if it has any."""
        if self.stored:
            return (self.known or {}).get("welch_terms")
        return with_data(balance.welch_terms)(self._dense) if self._has_own_dof else None

    @property
    def _parameter_dof(self) -> Array:
        if self.known and "parameter_dof" in self.known:
            return self.known["parameter_dof"]
        return self._each_dof() if self._has_own_dof else super()._parameter_dof

    def _each_dof(self) -> Array:
        units = np.eye(self.layout.size, dtype=self.solution.dtype)
        return self._dof_of(np.broadcast_to(units, self.batch_shape + units.shape))

    # The bias of a noise's parameters.

    @property
    def _can_restrict(self) -> bool:
        if self.stored or self.population or not self.sse.size:
            return False
        return any(not a.is_fixed for a in self.source.options.blocks.parameters) and self._has_room

    @kept
    def _restricted(self) -> Array | None:
        """`(*batch, 6 + k, p)`: see `restricted.estimates`; None if no noise is fitted."""
        if self.known and "restricted" in self.known:
            return None if self.population else self.known["restricted"]
        return self._found_restricted if self._can_restrict else None

    @statistic
    def _found_restricted(self) -> Array:
        return self._batched(restricted.estimates(self._dense))

    def _restricted_fields(self) -> restricted.Restricted | None:
        if (found := self._restricted) is None:
            return None
        return restricted.Restricted(*self._xp.moveaxis(found[..., : restricted.FIELDS, :], -2, 0))

    @property
    def _is_few(self) -> bool:
        return self.global_dof is None and self.layout.size < restricted.MANY_PARAMETERS

    @property
    def _restricted_root(self) -> Array | None:
        """`cov_root` at the restricted noise, if the errors are to be those."""
        found = None if self._is_few else self._restricted
        if found is None or found.shape[-2] == restricted.FIELDS:
            return None
        return restricted.without_slope(
            found[..., restricted.FIELDS :, :].mT, self.solution[..., None]
        )

    @property
    def _root_of_errors(self) -> Array:
        return self.cov_root if (root := self._restricted_root) is None else root

    @property
    def _noise_bias(self) -> Array | None:
        """`(*batch, p)`: what the errors gain for it, in quadrature; None if nothing."""
        if self._is_few or (found := self._restricted_fields()) is None:
            return None
        if not is_traced(bias := found.bias):
            return bias if bias.any() else None
        return self._xp.where(bias != 0, restricted.without_slope(bias, self.solution), 0)

    def _widened(self, errors: Array, bias: Array) -> Array:
        is_more = (bias != 0) & self._xp.isfinite(errors)
        return self._xp.where(is_more, self._xp.hypot(errors, bias + ~is_more), errors)[()]

    @property
    def errors(self) -> Array:
        errors = super().errors if self._restricted_root is None else self._standard_errors()
        bias = self._noise_bias
        return errors if bias is None else self._widened(errors, bias)

    errors.__doc__ = Result.errors.__doc__

    def _products(self) -> Array:
        found, bias = super()._products(), self._noise_bias
        return found if bias is None else found + bias[..., None] * bias[..., None, :]

    def _propagate(self, gradient: Any) -> Array:
        errors = super()._propagate(gradient)
        if (bias := self._noise_bias) is None:
            return errors
        bias = bias[(..., *[None] * (gradient.ndim - bias.ndim), slice(None))]
        return self._widened(errors, self._xp.where(bias != 0, gradient * bias, 0).sum(axis=-1))

    def _interval(self, level: float, method: str = "wald", **options: Any) -> tuple[Array, Array]:
        ends = super()._interval(level, method, **options)
        if method != "wald" or (found := self._restricted_fields()) is None:
            return ends
        xp = self._xp
        own = found.ends(wald.critical_value(level, xp.fmin(self._parameter_dof, found.dof)))
        if self.bounds is not None:
            own = tuple(xp.clip(end, *xp.moveaxis(self.bounds, -2, 0)) for end in own)
        own = tuple(restricted.without_slope(end, self.solution) for end in own)
        low, high = (xp.where(xp.isnan(found.value), *both) for both in zip(ends, own, strict=True))
        return low, high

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
        has_priors = self.source.options.blocks.priors.count
        return self._batched(balance.prior_cost(self)) if has_priors else 0 * self.cost

    @statistic
    def _prior_count(self) -> Array:
        blocks, prior = self.source.options.blocks, self.data.prior
        return balance.prior_counts(blocks, prior, self.batch_shape)[0][()]

    @property
    def _misfit(self) -> Array | None:
        if self.known and "misfit" in self.known:
            return self.known["misfit"]
        blocks = self.source.options.blocks
        if not blocks.has_test:
            return None
        if not blocks.has_misfit:
            return self._point_misfit + self._prior_cost
        return self.sse if blocks.is_least_squares and not blocks.priors else self.cost

    @statistic
    def _point_misfit(self) -> Array:
        return self._batched(goodness.chi2(self)) if self.sse.size else self.sse

    @property
    def _follows_chi2(self) -> bool:
        """Whether the misfit does, if there is one."""
        if self.stored:
            return True
        blocks = self.source.options.blocks
        return not (blocks.has_test and blocks.is_scored)

    @property
    def chi2_pvalue(self) -> Array:
        if self.known and "chi2_pvalue" in self.known:
            return self.known["chi2_pvalue"]
        is_plain = self._follows_chi2 or not self.sse.size
        return super().chi2_pvalue if is_plain else self._calibrated_pvalue

    chi2_pvalue.__doc__ = Result.chi2_pvalue.__doc__

    def _tested(self) -> Any:
        if self._follows_chi2 or "chi2_pvalue" in (self.known or ()):
            return super()._tested()
        # Each of these p-values takes a Jacobian, so a large batch is judged by a sample.
        step = int(self.n_obs.sum()) // MOST_TESTED + 1
        return self if step == 1 else self._chosen(np.arange(0, self.sse.size, step))

    @statistic
    def _calibrated_pvalue(self) -> Array:
        found = self._batched(goodness.pvalue(self))
        return self._if_converged(self._xp.where(self.dof > 0, found, np.nan))[()]

    @with_data
    def _pooled_pvalue(self) -> Array:
        """Of a global fit, repeated for each curve."""
        return self._batched(goodness.pvalue(self, is_pooled=True))

    @property
    def _pull(self) -> Array | None:
        """`(*batch, p)`: the step that bounds have held back; None if there are none."""
        if self.stored or "pull" in (self.known or ()):
            return (self.known or {}).get("pull")
        if not is_traced(self.roles):
            has_none = not (self.roles == Role.AT_BOUND).any()
        else:
            limits = self.data.bounds
            has_none = not (is_traced(limits) or self.source.model.bounded)
            has_none = has_none and not np.isfinite(limits).any()
        return None if has_none else self._dense._found_pull

    @statistic
    def _found_pull(self) -> Array:
        return self._batched(goodness.pull(self))

    @property
    def _as_prior(self) -> tuple[Array, Array]:
        """A bound is no part of what the data say, so their Gaussian may have its top beyond it."""
        if (pull := self._pull) is None:
            return super()._as_prior
        dense, xp = self._dense, self._xp
        roles = xp.where(dense.roles == Role.AT_BOUND, np.int8(Role.FREE), dense.roles)
        return self.values + pull, dataclasses.replace(dense, roles=roles, found_errors=None).cov

    @property
    def _likelihood(self) -> tuple[Any, ...]:
        """A user's function has no name to go by. One that was not loaded is like no other."""
        noises = [None] * len(self._noises) if self.stored else self.source.options.blocks.noises

        def kind(described: dict[str, Any], noise: Any) -> Any:
            if described["loss"] == "function":
                return object() if noise is None else dataclasses.replace(noise, parameters=())
            fixed = tuple(each["is_fixed"] for each in _of_size(described))
            if (
                "serial" in described
                and described["form"] in ("known", "constant")
                and not any(fixed)
            ):
                return "squared"
            return (described["form"], fixed) if "form" in described else described["loss"]

        return tuple(map(kind, self._noises, noises))

    @property
    def _noises(self) -> list[dict[str, Any]]:
        """As a file describes them."""
        if not self.stored:
            return [*map(describe_noise, self.source.options.blocks.noises)]
        options = self.stored.content["options"]
        return options.get("noises", [{"loss": "squared"} | options])

    @property
    def _correlations(self) -> tuple[set[str], int]:
        """Their kinds; and how many of their parameters, in all the curves, `dof` leaves out."""
        serial = [each for each in self._noises if "serial" in each]
        own = (
            each["parameters"][-1]
            for each in serial
            if not all(p["is_fixed"] for p in _of_size(each))
        )
        places = [self.layout.place(each["name"]) for each in own]
        roles = self.roles.reshape(-1, self.layout.size)[np.ravel(self.converged)][:, places]
        fitted = (roles != Role.FIXED).sum(axis=0)
        shared = {} if self.global_dof is None or not places else self.shared.params
        count = sum(
            1 if self.layout.name(i) in shared else n for i, n in zip(places, fitted, strict=True)
        )
        return {each["serial"]["correlation"] for each in serial}, int(count)

    @property
    def _censoring(self) -> set[int]:
        """The sides on which any y may be censored."""
        return {side for each in self._noises for side in each.get("sides", ())}

    @property
    def _tied_names(self) -> Any:
        if not self.stored:
            return self.source.model.tied
        return self.stored.content.get("curve", {}).get("tied", ())

    @property
    def _levels(self) -> tuple[int, int]:
        """How many of a curve's own parameters, and of the shared ones, stand for levels of noise.

        AIC does not count the level of a plain fit, so it does not count these.
        """
        names, tied = set(), self._tied_names
        for each in (each for each in self._noises if "form" in each):
            free = [p["name"] for p in _of_size(each) if not (p["is_fixed"] or p["name"] in tied)]
            names |= {*free[:1]}
        if not names or self.global_dof is None:
            return len(names), 0
        if self.stored:
            shared = len(names & self.shared.params.keys())
        else:
            places = self.source.model.free.places
            shared = sum(np.ravel(places[name])[0] in self.source.shared for name in names)
        return len(names) - shared, shared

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
        free = free[~self.layout.among(self.source.model.tied_entries)[free]]
        return (self.roles[..., free] != Role.FIXED).sum(axis=-1) - self._levels[0]

    @property
    def _shared_count(self) -> int:
        if self.stored:
            return sum(map(np.size, jax.tree.leaves(self.shared.params))) - self._levels[1]
        shared = np.arange(self.layout.size)[self._free][list(self.source.shared)]
        is_fitted = (self.roles.reshape(-1, self.layout.size)[:, shared] != Role.FIXED).all(0)
        return int(is_fitted.sum()) - self._levels[1]

    @property
    def shared(self) -> Any:
        """Of a global fit. `params` and `stderr` repeat its shared parameters for each curve."""
        if self.population:
            return self.population
        if self.global_dof is None:
            raise AttributeError("This is not a global fit; pass shared=[...] to fit_many.")
        if self.stored:
            whole = dict(self.stored.content["shared"])
            return statistics.Shared(test=whole.pop("chi2_pvalue", None), **whole)
        return statistics.shared(self) if self.parts else with_data(statistics.shared)(self)

    def _null_space(self) -> Array:
        if self.stored and (found := (self.known or {})["null_space"]) is not None:
            return found
        if self.stored or self._is_traced or self.source.shared or spans_processes(self.data):
            return super()._null_space()
        return with_data(statistics.null_space)(self)

    @property
    def _bias(self) -> Array | None:
        """`(*batch, p)`: all the bias that the errors carry."""
        found = [a for a in (self._pinned_bias, self._noise_bias) if a is not None]
        return sum(found) if found else None

    @property
    def _pinned_bias(self) -> Array | None:
        """That which bounds give a global fit. It is the last column of `cov_root`."""
        if self.population:
            return None
        if not self.source.shared or self.cov_root.shape[-1] == self.source.model.free.size:
            return None
        bias = self._xp.nan_to_num(self.cov_root[..., -1])
        return bias if self._is_traced or bias.any() else None
