"""The likelihood, the priors and the bounds of a fit as one JAX function, for samplers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, float_type, is_staging, precision, precision_of
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Data, Problem, Structure, in_order
from jaxlsq.results.fit import balance
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role


class Density:
    """At the estimates it is `loglik`, less half the cost of the priors."""

    def __init__(self, result: Any) -> None:
        options, shared = result._source.options, result.source.shared
        if not options.blocks.is_likelihood or options.cov != "classical":
            raise ValueError("log_prob needs a likelihood: no robust loss or HC errors.")
        self.result, self.size = result, result.layout.size
        self.free = np.arange(self.size)[result._free]
        is_held = (np.reshape(result.roles, (-1, self.size)) == Role.FIXED).all(axis=0)
        is_held |= result.layout.among(result.source.model.tied_entries)
        self.moving = np.flatnonzero(~is_held[self.free])
        """Where those that a sampler moves stand among the free parameters."""
        parts = [(np.r_[part.fits], result._part(part)) for part in result.parts]
        self.parts = parts or [(np.arange(result.sse.size), result)]
        self.fits = np.flatnonzero(result.converged) if shared else np.arange(result.sse.size)
        self.start, self.loglik = result._free_values, np.ravel(result.loglik)
        self.shape, self.places = (*result.batch_shape, len(self.moving)), None
        if shared:
            is_shared = np.isin(self.moving, shared)
            count, own = is_shared.sum(), (~is_shared).sum()
            self.places = np.zeros((len(self.start), len(self.moving)), int)
            self.places[:, is_shared] = np.arange(count)
            self.places[np.ix_(self.fits, ~is_shared)] = count + np.arange(
                len(self.fits) * own
            ).reshape(len(self.fits), own)
            self.shape, self.loglik = (int(count + len(self.fits) * own),), _pooled_loglik(result)
        with precision_of(result.solution):
            self._kept = {float_type(): [*self._pieces(lambda part: part._problem())]}

    def _pieces(
        self, problem_of: Callable[[Any], Problem]
    ) -> Iterator[tuple[Array, Structure, Data]]:
        for fits, part in self.parts:
            for some, problem in problem_of(part).by_length():
                yield fits[some], problem.structure, gathered(problem.data)

    def _in_precision(self) -> list[tuple[Array, Structure, Data]]:
        """A sampler may work in another precision than the fit did."""

        def problem_of(part: Any) -> Problem:
            source, start = part.source, part._free_values
            traced = source.model.trace(
                part.per_fit, part.x if source.args is None else source.args, start[0], True
            )
            options = source.options.with_blocks(
                priors=replace(source.options.blocks.priors, ties=None)
            )
            return source.stated(traced, part.per_fit, gathered(part.data), start, options)

        return self._kept.get(float_type()) or [
            (fits, structure, jax.tree.map(jnp.asarray, data))
            for fits, structure, data in self._pieces(problem_of)
        ]

    def __call__(self, values: Any) -> Array:
        is_eager = not (is_staging() or isinstance(values, jax.Array))
        with precision(traced=not is_eager, x64=self.start.dtype == np.float64):
            values = (np if is_eager else jnp).asarray(values, float_type())
            if values.shape[-1:] == (self.size,) != self.shape[-1:] and self.places is None:
                values = values[..., self.free[self.moving]]
            if values.shape[-1:] != self.shape[-1:] or self.shape[:-1] not in (
                (),
                values.shape[:-1],
            ):
                raise ValueError(
                    f"log_prob takes an array of shape {self.shape}, for the parameters that are "
                    f"not fixed or tied, and not {values.shape}."
                )
            if self.places is None:
                rows = values.reshape(len(self.start), -1, len(self.moving))
            else:
                rows = values.reshape(-1, values.shape[-1])[:, self.places].swapaxes(0, 1)
            found = self._at(rows, np if is_eager else jnp).reshape(values.shape[:-1])
            return found[()]

    def _at(self, rows: Array, xp: Any) -> Array:
        """`(B or 1, W)`, for values `(B, W, m)`."""
        pieces, curves = self._in_precision(), len(self.fits) if self.places is not None else None
        # A copy, so that JAX does not see one array in two precisions.
        start, loglik = (np.array(a, float_type()) for a in (self.start, self.loglik))
        each = [
            _compiled(structure, tuple(self.moving), curves)(data, rows[fits], start[fits])
            for fits, structure, data in pieces
        ]
        ordered = in_order([fits for fits, *_ in pieces], jax.tree.map(xp.asarray, each))
        cost, least, count, penalty = (a[self.fits] for a in ordered)
        if curves:
            cost, least, count, penalty = (
                a.sum(axis=0, keepdims=True) for a in (cost, least, count, penalty)
            )
        # Noise that is not known takes its best value, which is also its marginal's shape.
        is_known = self.result.source.options.blocks.known | (count == 0)
        with np.errstate(all="ignore"):
            ratio = xp.where(is_known, 1, cost) / xp.where(is_known, 1, least)
            rise = xp.where(is_known, cost - least, count * xp.log(ratio)).sum(axis=-1) + penalty
        return xp.where(rise == rise, loglik[:, None] - rise / 2, -np.inf)


def _pooled_loglik(result: Any) -> Array:
    """`(1,)`: that of a global fit, whose curves have one noise."""
    whole, blocks, good = (
        result._sample,
        result.source.options.blocks,
        np.ravel(result._sample.converged),
    )
    with precision_of(whole.solution):
        data, cost = gathered(whole.data), balance.tally(whole).cost[good]
    count = blocks.summed(data.block, data.points(data.y).used)[good]
    with np.errstate(all="ignore"):
        own, pooled = (
            np.nansum(n * np.log(c / n), axis=0)
            for c, n in ((cost, count), (cost.sum(0)[None], count.sum(0)[None]))
        )
    return (
        np.ravel(whole.loglik)[good].sum(keepdims=True)
        + np.where(blocks.known, 0, own - pooled).sum() / 2
    )


@lru_cache(maxsize=16)
def _compiled(
    structure: Structure, moving: tuple[int, ...], curves: int | None
) -> Callable[..., Any]:
    """Gives each block's cost at the values and at the estimates, its points, and the penalty."""

    def one_fit(data: Data, rows: Array, best: Array) -> Any:
        objective = Objective(structure, data).weighed(
            "levels", curves=curves and jnp.asarray(curves, best.dtype)
        )
        priors, least = objective.blocks.priors, objective.own_tally(best).cost

        def at(values: Array) -> Any:
            wanted = best.at[np.array(moving)].set(values)
            params = jnp.clip(wanted, data.lower, data.upper)
            is_possible = (params == wanted)[np.array(moving)].all()
            if priors.walls:
                is_possible &= (
                    abs(priors.overshoot(data.prior, params))
                    <= 2 * abs(priors.overshoot(data.prior, best))
                ).all()
            penalty = jnp.where(is_possible, objective.penalty(params), np.inf)
            return objective.own_tally(params).cost, least, count, penalty

        count = objective.moments.count
        return jax.vmap(at)(rows)

    return jax.jit(jax.vmap(one_fit, (structure.fit_axes, 0, 0)))
