"""One curve's likelihood, integrated over its random parameters. A back end maps it over them all.

The parameters are `centre + factor @ u`, for a standard normal u. A quadratic model of the curve's
cost, its `Site`, gives u a Gaussian posterior. The nodes are laid out in that posterior's own
coordinates, so they follow it as the population changes, and a deviation of zero is no special
case. The slopes are those of the sum itself, nodes and all. So both are exact for a model that is
linear in its random parameters, and err only by as much as the posterior is not Gaussian.

The nodes are a lattice with a random shift (Sloan and Joe, 1994), drawn out to tails far heavier
than a Gaussian's. Each curve has its own shift. So the errors of many curves add up as their noise
does, where those of one Gauss-Hermite rule would add up to a bias.

A parameter that is neither shared nor random is at its best value for each node.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.noise.counts import SOFT_WALL
from jaxlsq.population.coordinates import Distribution
from jaxlsq.solvers.factors import dot, floored_cholesky, written_inverse
from jaxlsq.solvers.objective import Objective

WIDTH, TAIL = 0.6, 0.02
"""A node is WIDTH t (1 + TAIL t²) for a logistic t, which is nearly normal in its middle."""
GENERATORS = 128
"""So many are tried for a lattice."""
LEAST_NARROWING = 0.4
"""The nodes close in by no more than this at a time, since too few may have missed the tails."""
MOST_CURVES = 1e30
"""A curve that is one of so many has no share in the priors of the population."""


class Site(NamedTuple):
    """The quadratic model of a curve's cost, with its own parameters at their best."""

    mode: Array
    gradient: Array
    """`(p,)`: half that of the cost."""
    gram: Array
    follows: Array
    """`(own, p)`: how the own parameters move with the others."""


class Rule(NamedTuple):
    count: Array
    step: Array
    shift: Array
    """`(q,)`: the lattice is `shift + j * step`, modulo one."""
    middle: Array
    root: Array
    """The mean, and a factor of the covariance, that the nodes have in the site's coordinates."""


class Integral(NamedTuple):
    cost: Array
    """-2 log of it, without the constants of the noise."""
    slopes: Distribution
    sharpening: Array
    """The slope of the cost by the factor on the site."""
    information: Array
    """`(p, p)`: on the centre, if the model were linear."""
    noise: Array
    """`(q, q)`: the information that a level of noise has in common with the covariance."""
    spent: Array
    """What the random parameters take from the points that tell of that level."""
    middle: Array
    root: Array
    """Those for the next `Rule`."""
    error: Array
    """Relative: by how much half the nodes give another integral."""
    spread: Array
    posterior: Array
    """`(q, q)`: factors of the random parameters' covariance in the site, and of their second
    moment about its middle in the posterior itself."""


@lru_cache(maxsize=256)
def lattice_step(count: int, size: int) -> Array:
    """`(size,)`: that of Korobov's lattice of `count` points with the least worst-case error."""
    odd = np.arange(1, max(count // 2, 2), 2)
    tried = np.random.default_rng(0).permutation(odd)[: GENERATORS if size > 1 else 1]
    steps = np.array([[pow(int(a), i, count) for i in range(size)] for a in tried])
    u = np.arange(count) / count
    bernoulli = 1 + 2 * np.pi**2 * (u**2 - u + 1 / 6) * min(1, 3 / size)
    errors = [bernoulli[np.outer(s, np.arange(count)) % count].prod(axis=0).sum() for s in steps]
    return steps[np.argmin(errors)] / count


def _times(a: Array, b: Array) -> Array:
    return dot(a[:, None], b.T)


def _picked(array: Array, places: tuple[int, ...]) -> Array:
    return jnp.stack([array[i] for i in places])


def _corner(matrix: Array, places: tuple[int, ...]) -> Array:
    return _picked(_picked(matrix, places).T, places)


def _with_entries(array: Array, places: tuple[int, ...], values: Array) -> Array:
    return jnp.stack(
        [values[places.index(i)] if i in places else array[i] for i in range(len(array))]
    )


def _log_determinant(triangle: Array) -> Array:
    return sum(jnp.log(triangle[i, i]) for i in range(len(triangle)))


def _finite(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _at_level(curve: Objective, level: Array) -> Objective:
    return curve.weighed(
        level=None if curve.blocks.is_known else level,
        compliance=jnp.full(1, SOFT_WALL, level.dtype),
        curves=jnp.asarray(MOST_CURVES, level.dtype),
    )


@dataclass(frozen=True)
class Siting:
    """Gives a curve's cost, its `Site`, and the log determinant of its `own` information."""

    own: tuple[int, ...]
    passes = 64
    """See `each_fit`. One kind of code then serves any number of curves."""

    def __call__(self, curve: Objective, mode: Array, level: Array) -> tuple[Array, Site, Array]:
        gram, cost = _at_level(curve, level).normal_equations(mode)
        gram, tiny = _finite(gram), float(jnp.finfo(mode.dtype).eps) ** 0.6
        first, rows, log_determinant = gram, list[Array](), jnp.zeros_like(cost)
        for i in self.own:
            is_known = gram[i, i] > tiny * first[i, i]
            moves = is_known & (curve.lower[i] < mode[i]) & (mode[i] < curve.upper[i])
            pivot = jnp.where(moves, gram[i, i], 1)
            row, log_determinant = (
                jnp.where(moves, gram[i] / pivot, 0),
                log_determinant + jnp.log(pivot),
            )
            rows = [*(each - each[i] * row for each in rows), row]
            gram = gram - gram[i][:, None] * row
        is_common = ~np.isin(np.arange(len(gram)), self.own)
        gram = jnp.where(is_common & is_common[:, None], gram, 0)
        follows = -jnp.where(is_common, jnp.stack(rows or [0 * gram[0]]), 0)[:, :-1]
        return cost, Site(mode, gram[-1, :-1], gram[:-1, :-1], follows), log_determinant


@dataclass(frozen=True)
class Tallying:
    """Gives each block's sse, cost and censored points. No level divides the residuals."""

    passes = 64

    def __call__(self, curve: Objective, params: Array) -> tuple[Array, Array, Array]:
        tally = curve.own_tally(params)
        return tally.sse, tally.cost, tally.censored


class _Sums(NamedTuple):
    """Over the nodes, each times its weight. z is a node in the site's coordinates."""

    mass: Array
    alternating: Array
    first: Array
    second: Array
    """Of z, and of z zᵀ."""


@dataclass(frozen=True)
class Integrating:
    """Gives a curve's `Integral`. Its site is taken to be so many times `sharper` than it was."""

    random: tuple[int, ...]
    own: tuple[int, ...]
    moving: tuple[int, ...]
    """Those of its own that equal bounds do not hold."""
    passes = 64
    """See `each_fit`."""

    def __call__(
        self, curve: Objective, at: Distribution, sharper: Array, site: Site, rule: Rule
    ) -> Integral:
        curve, size = _at_level(curve, at.level), len(self.random)
        eye, gram = np.eye(size, dtype=sharper.dtype), _corner(site.gram, self.random)

        def placed(centre: Array, factor: Array, sharper: Array) -> tuple[Array, ...]:
            """The node z has u = mean + root z, and the parameters `middle + spread z`."""
            pull = _picked(site.gradient + dot(site.gram, centre - site.mode), self.random)
            precision = eye + sharper * _times(factor.T, _times(gram, factor))
            root = written_inverse(floored_cholesky(precision, 0.5)).T
            spread = _times(factor, root)
            along = -sharper * dot(spread.T, pull)
            means = _picked(centre, self.random) + dot(spread, along)
            middle = _with_entries(centre, self.random, means)
            return middle, spread, dot(root, along), root, _log_determinant(root)

        (middle, spread, mean, root, log_volume), pull_back = jax.vjp(
            placed, at.centre, at.factor, sharper
        )
        least, (sums, gradient, crossed, terms), normal = self._summed(
            curve, site, rule, middle, spread, mean, root
        )
        sums, gradient, crossed, terms = _over(sums, gradient, crossed, terms)
        u = mean + dot(root, sums.first)
        by_root = mean[:, None] * sums.first + _times(root, sums.second)
        centre, factor, sharpening = pull_back(
            (2 * gradient, 2 * crossed, 2 * u, 2 * by_root, jnp.asarray(-2, sharper.dtype))
        )
        cost = least - 2 * (jnp.log(sums.mass / normal.mass) + log_volume)
        cost = cost - 2 * _log_determinant(rule.root)

        # What the same nodes make of a Gaussian shows their error in its moments.
        normal = _over(normal)[0]
        first = sums.first - dot(rule.root, normal.first)
        excess = normal.second - normal.first * normal.first[:, None] - eye
        second = sums.second - sums.first * sums.first[:, None]
        second -= _times(rule.root, _times(excess, rule.root.T))
        posterior = _times(
            spread, floored_cholesky(second + first * first[:, None], LEAST_NARROWING**4)
        )
        whitening = written_inverse(rule.root)
        moved = dot(whitening, first - rule.middle)
        second = _times(whitening, _times(second, whitening.T)) + moved * moved[:, None] / 2
        next_root = _times(rule.root, floored_cholesky(second, LEAST_NARROWING**2))

        felt = sharper * _times(_picked(site.gram, self.random).T, spread)
        information = sharper * site.gram - _times(felt, felt.T)
        on_means = _corner(information, self.random)
        shown, left = _times(on_means, at.factor), _times(root, root.T)
        return Integral(
            cost,
            Distribution(centre, factor, -2 * terms / at.level),
            sharpening,
            information,
            on_means - _times(shown, shown.T),
            size - (left**2).sum(axis=0).sum(),
            first,
            next_root,
            abs(sums.alternating - normal.alternating),
            spread,
            posterior,
        )

    def _summed(
        self, curve: Objective, site: Site, rule: Rule, *placed: Array
    ) -> tuple[Array, tuple[_Sums, Array, Array, Array], _Sums]:
        """The least cost at any node; sums with weights relative to that; and a Gaussian's."""
        (middle, spread, mean, root), limits = placed, jnp.finfo(rule.count.dtype)
        edge = float(limits.eps)

        def add(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            turn, sign, place, least, sums, normal = carry
            inside = jnp.clip(place, edge, 1 - edge)
            inverse = 1 / (inside * (1 - inside))
            t = jnp.log(inside**2 * inverse)
            node, volume = WIDTH * t * (1 + TAIL * t**2), ((1 + 3 * TAIL * t**2) * inverse).prod()
            z = rule.middle + dot(rule.root, node)
            u, means = mean + dot(root, z), _picked(middle, self.random) + dot(spread, z)
            cost, gradient, terms = self._at(curve, site, _with_entries(middle, self.random, means))
            cost = jnp.where(jnp.isfinite(cost), cost + dot(u, u), limits.max)
            fading = jnp.exp(-abs(cost - least) / 2)
            kept, weight = jnp.where(cost < least, fading, 1), jnp.where(cost < least, 1, fading)
            weight = jnp.where(cost < limits.max, weight * volume, 0)
            crossed = _picked(gradient, self.random)[:, None] * z
            here = _Sums(1, sign, z, z * z[:, None]), gradient, crossed, terms
            gaussian = jnp.exp(-dot(node, node) / 2) * volume
            there = _Sums(1, sign, node, node * node[:, None])
            return (
                turn + 1,
                -sign,
                jnp.where(place + rule.step < 1, place + rule.step, place + rule.step - 1),
                jnp.minimum(cost, least),
                jax.tree.map(lambda total, term: kept * total + weight * term, sums, here),
                jax.tree.map(lambda total, term: total + gaussian * term, normal, there),
            )

        zero, square = jnp.zeros_like(rule.count), jnp.zeros_like(root)
        blank = _Sums(zero, zero, jnp.zeros_like(mean), square)
        sums = blank, jnp.zeros_like(middle), square, jnp.zeros(len(curve.blocks), zero.dtype)
        first = zero, zero + 1, rule.shift, zero + limits.max, sums, blank
        return lax.while_loop(lambda carry: carry[0] < rule.count, add, first)[3:]

    def _at(self, curve: Objective, site: Site, params: Array) -> tuple[Array, Array, Array]:
        """The cost, half its gradient, and each block's part of it. A bound stops a draw."""
        if self.own:
            own = _picked(site.mode, self.own) + dot(site.follows, params - site.mode)
            params = _with_entries(params, self.own, own)
        moves = (curve.lower <= params) & (params <= curve.upper)
        params = jnp.clip(params, curve.lower, curve.upper)
        is_linear = curve.linear[[*self.moving]].all() and curve.blocks.is_least_squares
        for _ in range(0 if not self.moving else 1 if is_linear else 2):
            step, before = curve.step_in(self.moving, params)
            trial = jnp.clip(params + _finite(step), curve.lower, curve.upper)
            # Where the curve hardly feels a parameter, its step may go anywhere.
            params = (
                trial if is_linear else jnp.where(curve.own_cost(trial) <= before, trial, params)
            )

        gradient, terms, penalty = curve.slope(params)
        cost = terms.sum() + penalty
        moves &= ~np.isin(np.arange(len(params)), self.own)
        return cost, jnp.where(moves, _finite(gradient), 0), _finite(terms)


def _over(sums: _Sums, *others: Array) -> tuple[Array, ...]:
    """As means. The mass stays."""
    means = jax.tree.map(lambda total: total * (1 / sums.mass), (sums, *others))
    return means[0]._replace(mass=sums.mass), *means[1:]
