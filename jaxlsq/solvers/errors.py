"""The covariance of a solution under its loss, from the factor of (JᵀJ)⁻¹."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference import counts, losses
from jaxlsq.inference.covariance import huber_factor, noise
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.inference.sandwich import adjusted_for_leverage
from jaxlsq.solvers.algebra import Algebra
from jaxlsq.solvers.factors import inverse_factor, inverse_sqrt
from jaxlsq.solvers.objective import Objective, Spread

FLOOR_ROUNDS = 3
"""Each takes the square root of the factor by which the floor is still too high."""


class ResidualSums(NamedTuple):
    sse: Array
    scores: Array
    """The sum of squares of ψ(r) for a robust loss, else of the reweighted residuals."""
    slopes: Array
    square_slopes: Array
    """The sums of ψ'(r) and of its square."""
    faint: Array
    negative: Array
    lost: Array
    """For counts: how many bins have a mean under one, one below zero, and counts but no mean."""

    @classmethod
    def of(cls, objective: Objective, params: Array) -> "ResidualSums":
        values = objective.predict(params)
        residual = objective.residuals(values)
        if objective.loss in losses.ROBUST:
            scores, slopes = losses.scores(objective.loss, residual, objective.loss_scale)
        else:
            scores, slopes = objective.weigh(values).residual, jnp.ones_like(residual)
        slopes, flags = jnp.where(objective.used, slopes, 0), [jnp.zeros_like(residual)] * 3
        if objective.loss == "poisson":
            mean, seen = objective.in_counts(values)
            lost = counts.terms(mean, seen, 1.0).is_lost
            flags = [objective.used & (mean < 1), mean < -counts.firm_give(mean.dtype), lost]
        terms = (residual**2, scores**2, slopes, slopes**2, *flags)
        return cls(*(jnp.sum(each, dtype=residual.dtype) for each in terms))

    @classmethod
    def at(cls, objective: Objective, params: Array, cost: Array) -> "ResidualSums":
        """Over all the points. The squared loss needs no pass over them."""
        if objective.loss != "squared":
            return objective.total(lambda block: cls.of(block, params))
        count, zero = objective.sizes.count, jnp.zeros_like(cost)
        return cls(objective.without_prior(cost, params), cost, count, count, zero, zero, zero)

    def gain(self, loss: str, count: Array, dof: Array) -> Array:
        """What a robust loss multiplies the errors by."""
        is_robust = loss in losses.ROBUST
        return huber_factor(self.slopes, self.square_slopes, count, dof) if is_robust else 1.0


def floored(
    cov_root_at: Callable[[Spread], tuple[Array, Any]], cov_root: Array, rest: Any, rounds: Array
) -> tuple[Spread, Any]:
    """The `Spread` that is consistent with the covariance which it leads to.

    `cov_root_at` gives that covariance's factor and anything else wanted. `cov_root` and `rest` are
    what holds after no `rounds`.
    """

    def once_more(carry: Any) -> Any:
        _, following, _, count = carry
        cov_root, rest = cov_root_at(following)
        return following, Spread(cov_root, 0 * count), rest, count + 1

    zero, nothing = jnp.zeros_like(rounds), jnp.zeros_like(cov_root)
    first = Spread(nothing, zero), Spread(nothing, zero + 1), rest, zero
    spread, _, rest, _ = lax.while_loop(lambda carry: carry[3] < rounds, once_more, first)
    return spread, rest


def _observed(objective: Objective, params: Array, cov_root: Array, fitted: Array) -> Array:
    """The factor for the observed information, from that for the curvature of the steps."""

    def excess(block: Objective) -> tuple[Array, tuple[()]]:
        values, columns, _ = block.differentiate(params, repair=False)
        weighted = block.weigh(values)
        share = weighted.excess * inverse_sqrt(weighted.excess, weighted.excess > 0)
        return cov_root.T @ jnp.where(fitted[:, None], columns * (weighted.factor * share), 0), ()

    return cov_root @ inverse_factor(
        jnp.eye(len(cov_root), dtype=cov_root.dtype) - objective.gram(excess)[0]
    )


def scaled_covariance(
    objective: Objective,
    algebra: Algebra,
    params: Array,
    sums: ResidualSums,
    cov_root: Any,
    fitted: Array,
    dof: Array,
) -> Array | None:
    """The factor of the covariance of the `fitted` parameters, from `cov_root`, that of (JᵀJ)⁻¹."""
    options, count = objective.options, objective.sizes.count
    robust, gain = options.loss in losses.ROBUST, sums.gain(options.loss, count, dof)
    if (
        cov_root is not None
        and isinstance(options.loss, Likelihood)
        and not options.loss.is_expected
    ):
        cov_root = (
            cov_root
            if options.cov != "classical"
            else _observed(objective, params, cov_root, fitted)
        )
    if cov_root is None or options.absolute_sigma:
        return cov_root
    if robust:
        variance = (gain * noise(sums.scores, jnp.maximum(dof, 1))) ** 2
        plain = algebra.evaluate(objective.with_loss(loss="squared", variance=variance), params)
        cov_root = algebra.covariance(plain, fitted).cov_root
    if options.cov == "classical":
        return cov_root * (gain * noise(sums.scores, dof))

    def scores(block: Objective) -> tuple[Array, tuple[()]]:
        values, columns, _ = block.differentiate(params, repair=False)
        weighted = block.weigh(values, columns)
        columns = jnp.where(fitted[:, None], columns if robust else columns * weighted.factor, 0)
        basis = cov_root.T @ columns
        residuals = weighted.score if robust else weighted.residual
        variance = sums.scores / jnp.maximum(dof, 1)
        return basis * adjusted_for_leverage(residuals, basis.T, options.cov, variance), ()

    inflation = noise(count if options.cov == "HC1" else dof, dof)
    return cov_root @ objective.triangle(scores)[0] * (gain * inflation)
