"""The likelihood, the priors and the bounds of a fit as one JAX function, for samplers."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, float_type, is_staging, precision
from jaxlsq.devices import gathered
from jaxlsq.inference.priors import prior_columns
from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role


class Density:
    """It is zero at the estimates if there are no priors; the caller adds their log-likelihood."""

    def __init__(self, result: Any) -> None:
        options = result.source.options
        if options.loss in ROBUST_LOSSES or options.cov != "classical" or result.source.shared:
            raise ValueError("log_prob needs a likelihood: no robust loss, HC errors or shared.")
        self.result, self.size = result, result.layout.size
        self.free = np.arange(self.size)[result._free]
        is_held = (np.reshape(result.roles, (-1, self.size)) == Role.FIXED).all(axis=0)
        is_held |= np.isin(result.names, result.source.model.tied_entries)
        self.moving = np.flatnonzero(~is_held[self.free])
        """Where those that a sampler moves stand among the free parameters."""
        self.loglik = np.ravel(result.loglik)
        with precision(x64=result.solution.dtype == np.float64):
            problem = result._problem()
            self.data, self.start = gathered(problem.data), problem.start
            self._forms = {problem.form.dtype: (problem.form, self.data)}

    def _in_precision(self) -> tuple[Structure, Data]:
        """A sampler may work in another precision than the fit did."""
        if (dtype := float_type()) in self._forms:
            return self._forms[dtype]
        result, form = self.result, next(iter(self._forms.values()))[0]
        source = result.source
        x = result.x if source.args is None else source.args
        traced = source.model.trace(result.per_fit, x, self.start[0], True)
        problem = Problem.of(traced, self.data, self.start, form.options)
        return problem.form, jax.tree.map(jnp.asarray, problem.data)

    def __call__(self, values: Any) -> Array:
        is_eager = not (is_staging() or isinstance(values, jax.Array))
        with precision(traced=not is_eager, x64=self.start.dtype == np.float64):
            values = (np if is_eager else jnp).asarray(values, float_type())
            batch, count = self.result.batch_shape, values.shape[-1] if values.ndim else 0
            if count not in (len(self.moving), self.size) or (batch and values.shape[:-1] != batch):
                raise ValueError(
                    f"log_prob takes an array of shape {(*batch, len(self.moving))}, for the "
                    f"parameters that are not fixed or tied, and not {values.shape}."
                )
            values = values if count == len(self.moving) else values[..., self.free[self.moving]]
            form, data = self._in_precision()
            # A copy, so that JAX does not see one array in two precisions.
            arrays = (np.array(a, form.dtype) for a in (self.start, self.loglik))
            rows = values.reshape(len(self.start), -1, len(self.moving))
            found = _compiled(form, tuple(self.moving))(data, rows, *arrays).reshape(
                values.shape[:-1]
            )
            return np.asarray(found)[()] if is_eager else found


@lru_cache(maxsize=16)
def _compiled(form: Structure, moving: tuple[int, ...]) -> Callable[..., Array]:
    def one_fit(data: Data, rows: Array, best: Array, loglik: Array) -> Array:
        objective = Objective(form, data)
        least, count = objective.cost(best), objective.sizes.count

        def at(values: Array) -> Array:
            wanted = best.at[np.array(moving)].set(values)
            params = jnp.clip(wanted, data.lower, data.upper)
            cost = objective.cost(params)
            # Noise that is not known takes its best value, which is also its marginal's shape.
            rise = cost - least if form.options.absolute_sigma else count * jnp.log(cost / least)
            if data.prior is not None:
                rise += jnp.sum(prior_columns(data.prior, params)[-1] ** 2)
            is_possible = (params == wanted)[np.array(moving)].all() & (rise == rise)
            return jnp.where(is_possible, loglik - rise / 2, -np.inf)

        return jax.vmap(at)(rows)

    return jax.jit(jax.vmap(one_fit, (form.fit_axes, 0, 0, 0)))
