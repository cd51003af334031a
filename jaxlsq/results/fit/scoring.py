"""The scoring that finds the restricted estimates of a noise, and the covariance there."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import wald
from jaxlsq.noise.blocks import Blocks, Settings
from jaxlsq.problem.problem import Data
from jaxlsq.results.fit.balance import finite, points_of, whitened

MOST_STEPS, SETTLED = 20, 0.002
"""The scoring ends when no parameter of the noise moves by more than this share of its error."""
LOST = 1.0
"""A last step of over so many errors shows that it has not found a minimum."""
APPROACH = 0.5
"""A step goes no further than this share of the way to a bound, or this far in a logarithm."""
DIFFERENCE = 0.45
"""A difference spans eps to this, of the error that one point would leave."""
MOST_FLATTENING = 9
"""The restriction is taken to leave at least one part in so many of the information."""
MANY_CURVES = 8
"""From so many on, those with a noise of their own show how far their weights are to be trusted."""
MOST_DISTRUST = 5
"""If that multiplies a shared error by more, curves whose noise has run off have decided it."""
HOLDING = 0.25
"""A bound holds its parameter to within eps to this, of its error."""
RIDGE = 100
"""In roundings. It stands in for the information along a direction that has none."""


class Linearised(NamedTuple):
    """Some fits. Their k directions are the columns of the root of their covariance."""

    data: Data
    settings: Settings
    values: Array
    slopes: Array
    """`(B, n, k)`: the model's."""
    chain: Array
    """`(B, k, Q)`: those of the coordinates of the noises' parameters."""
    priors: Array
    """`(B, k, k)`: their information."""
    pull: Array
    """`(B, k)`: the slope of half their cost."""
    limits: Array
    """`(2, B, Q)`: those of the coordinates."""
    is_released: Array
    """`(B, Q)`: the deviations that have ended at zero, where the bias alone may have put them."""
    converged: Array


class Scoring(NamedTuple):
    move: Array
    """`(B, k)`."""
    own: Array
    variance: Array
    last: Array
    """`(B, Q)`: the coordinates, their variances, and their last step."""


def weighs_curves(blocks: Blocks, shared: tuple[int, ...], curves: int) -> bool:
    """Whether many curves of a global fit each have a noise of their own, and so a weight."""
    has_own = any(not each.is_fixed and each.place not in shared for each in blocks.parameters)
    return has_own and bool(shared) and curves >= MANY_CURVES


def holding(slopes: Array) -> Array:
    """The rows of narrow priors, which hold the quantities that have these slopes `(..., k)`."""
    unit = finite(wald.ratio(slopes, wald.row_norms(slopes)[..., None]))
    return unit * float(np.finfo(slopes.dtype).eps) ** -HOLDING


@partial(jax.jit, static_argnums=(0, 1, 2))
def scored(
    blocks: Blocks, shared: tuple[int, ...], is_rebased: bool, fits: Linearised
) -> tuple[Array, Array]:
    """`(B, 5, Q)`: the coordinates, and how their errors change and how far they have yet to go.

    An error is multiplied by the second, which is how Fisher's has grown on the way. Its square is
    multiplied by the third, since the restriction flattens the cost: the way over the first step.
    The last flags a noise that has run off, so that the scoring cannot settle. Also gives any
    `_basis`.
    """
    chain, first = fits.chain, fits.settings.own
    is_shared = np.isin(np.arange(chain.shape[1]), shared)
    is_log = np.array([each.coordinate == "log" for each in blocks.parameters])
    spans = wald.row_norms(chain.mT) * fits.values.shape[1] ** 0.5
    spans *= float(np.finfo(chain.dtype).eps) ** DIFFERENCE

    # A curve that is all beyond a limit has no information, and its determinant means nothing.
    points = points_of(fits.data, fits.values)
    is_seen = blocks.tallied(fits.data.block, points, fits.settings).censored == 0

    def scores(move: Array, own: Array, is_first: Array) -> tuple[Array, Array, Array, Any, Array]:
        """The slopes of half the cost and of the restriction, the variances, a solver, and the
        part of the first slope that is in the released deviations.
        """
        change = jnp.vecdot(fits.slopes, move[:, None])
        values = fits.values + finite(wald.ratio(change, fits.data.weight))
        weigh = partial(whitened, blocks, fits.data, values=values, slopes=fits.slopes)
        rows, found = weigh(fits.settings._replace(own=own))
        slope, information = _normal_equations(fits, rows, found)
        holds = holding(chain.mT) * (fits.is_released & (own == 0) & ~is_first)[..., None]
        information += fits.priors + holds.mT @ holds
        solve, inverse = _inverted(information, is_shared, fits.converged)
        sums = jnp.stack([a.sum(axis=1) for each in found.own for a in each.score], axis=1)
        released = jnp.vecdot(chain, jnp.where(fits.is_released, sums, 0)[:, None])

        def leverages(own: Array) -> Array:
            rows, found = weigh(fits.settings._replace(own=own))
            return finite(jnp.vecdot(rows @ inverse, rows) * (1 - found.excess)) * is_seen

        def restriction(span: Array) -> Array:
            change = (leverages(own + span) - before).sum(axis=1) / 2
            return finite(wald.ratio(change, (own + span - own).sum(axis=1)))

        before, units = leverages(own), np.eye(own.shape[1], dtype=own.dtype)[:, None]
        more = jnp.vecdot(chain, jax.lax.map(restriction, spans * units).T[:, None])
        slope += jnp.vecdot(fits.priors, move[:, None])
        return slope, more, jnp.vecdot(chain, inverse @ chain, axis=1), solve, released

    def is_moving(state: Scoring) -> Array:
        moves = (state.last**2 > SETTLED**2 * state.variance).any(axis=1) & fits.converged
        return jnp.broadcast_to(moves.any() if shared else moves, moves.shape)[:, None]

    def stepped(state: Scoring, origin: tuple[Array, ...], is_first: Array) -> Any:
        slope, more, variance, solve, released = scores(state.move, state.own, is_first)
        # What is left of the slope at the estimates is held by their priors and bounds.
        here = slope - released, variance, solve(more)
        origin = jax.tree.map(partial(jnp.where, is_first), here, origin)
        move = solve(origin[0] - slope - more)
        room = APPROACH * (fits.limits - state.own)
        room = jnp.where(is_log, jnp.clip(room, -APPROACH, APPROACH), room)
        last = jnp.clip(jnp.vecdot(chain, move[..., None], axis=1), *room)
        new = Scoring(state.move + move, state.own + last, variance, last)
        goes = is_moving(state) & jnp.isfinite(last + variance).all(axis=1, keepdims=True)
        return jax.tree.map(partial(jnp.where, goes), new, state), origin

    def turn(carry: Any, is_first: Array) -> Any:
        goes = is_moving(carry[0]).any()
        return jax.lax.cond(
            goes, lambda: stepped(carry[0], carry[1], is_first), lambda: carry
        ), None

    state = Scoring(0 * chain[..., 0], first, 0 * first, spans)
    carry = state, (state.move, state.variance, state.move)
    end, (_, variance, more) = jax.lax.scan(turn, carry, np.arange(MOST_STEPS) == 0)[0]
    step = -jnp.vecdot(chain, more[..., None], axis=1)
    along = finite(wald.ratio(step, variance))
    owner = [i for i, noise in enumerate(blocks.noises) for _ in noise.parameters]
    way, step = ((along * a) @ np.equal.outer(owner, owner) for a in (end.own - first, step))
    flattening = jnp.minimum(finite(wald.ratio(way, step)), MOST_FLATTENING)
    growth = jnp.sqrt(jnp.maximum(finite(wald.ratio(end.variance, variance)), 1))
    is_lost = (end.last**2 > LOST**2 * jnp.maximum(end.variance, variance)) & (variance > 0)
    doubt, own = end.last * jnp.maximum(flattening, 1), end.own
    found = jnp.stack([own, growth, flattening, doubt, is_lost], axis=1)
    own = jnp.where(is_lost.any(axis=1, keepdims=True), first, own)
    return found, _basis(blocks, is_shared, fits, own) if is_rebased else chain[:, :0]


def _jackknife(blocks: Blocks, is_shared: Array, fits: Linearised) -> Array:
    """`(k, k)`: the covariance of the shared directions, by leaving out each curve in turn."""

    def cost(move: Array) -> Array:
        values = fits.values + finite(wald.ratio(fits.slopes @ move, fits.data.weight))
        settings = fits.settings._replace(own=fits.settings.own + move @ fits.chain)
        found = blocks.weigh(fits.data.block, points_of(fits.data, values), settings)
        return found.terms.sum(axis=1) / 2

    # The curvature is the observed one, since a curve that is missed then weighs less.
    still = jnp.zeros(len(is_shared), fits.values.dtype)
    information, slope = jax.jacfwd(lambda at: (jax.jacfwd(cost)(at),) * 2, has_aux=True)(still)
    holds = holding(fits.chain.mT) * fits.is_released[..., None]
    information = finite(information + fits.priors + holds.mT @ holds)
    through = _eliminated(information, is_shared, fits.converged)[1] * fits.converged[:, None, None]
    each, eye = through.mT @ information @ through, np.eye(len(is_shared), dtype=slope.dtype)
    others = each.sum(axis=0) - each + eye * (~is_shared + RIDGE * float(np.finfo(eye.dtype).eps))
    moves = jnp.linalg.solve(others, through.mT @ finite(slope + fits.pull)[..., None])[..., 0]
    return moves.T @ moves * (1 - 1 / fits.converged.sum(dtype=eye.dtype))


def _basis(blocks: Blocks, is_shared: Array, fits: Linearised, own: Array) -> Array:
    """`(B, k, k)`: what takes the root of the covariance to that at these `own` of the noise.

    The information is the identity in the first's directions, and only the points' part changes.
    """

    def information(own: Array, level: Array) -> Array:
        settings = fits.settings._replace(own=own)
        rows, found = whitened(blocks, fits.data, settings, fits.values, fits.slopes)
        rows += jnp.stack(found.cross, axis=-1) @ fits.chain.mT
        rows = finite(rows / blocks.along(fits.data.block, level)[..., None])
        return rows.mT @ rows

    allowed = jnp.where(blocks.fit_levels, fits.settings.noise, 1)
    eye, curves = np.eye(len(is_shared), dtype=own.dtype), fits.converged.sum(dtype=own.dtype)
    change = information(own, jnp.ones_like(allowed)) - information(fits.settings.own, allowed)
    change, least = eye / jnp.where(is_shared, curves, 1) + change, None
    if weighs_curves(blocks, tuple(np.flatnonzero(is_shared)), len(own)):
        least = jnp.where(curves >= MANY_CURVES, _jackknife(blocks, is_shared, fits), 0)
        # LAPACK's calls must not run side by side.
        change, least = jax.lax.optimization_barrier((change, least))
    inverse = _inverted(change, is_shared, fits.converged, least)[1]
    # With the shared directions first, they stay the same for every curve.
    order = eye[np.argsort(~is_shared, kind="stable")]
    found = order.T @ jnp.linalg.cholesky(order @ inverse @ order.T) @ order
    found = jnp.where(jnp.isfinite(found).all(axis=(1, 2), keepdims=True), found, eye)
    if least is None:
        return found
    return jnp.where(jnp.trace(least) <= MOST_DISTRUST**2 * is_shared.sum(), found, np.nan)


def _normal_equations(fits: Linearised, rows: Array, found: Any) -> tuple[Array, Array]:
    """`(B, k)` and `(B, k, k)`, from the model's weighed `rows`."""
    ends = np.cumsum([len(own.score) for own in found.own])[:-1]
    chains = jnp.split(fits.chain, ends, axis=2)
    every = [(rows + jnp.stack(found.cross, axis=-1) @ fits.chain.mT, found.residual)]
    for own, chain in zip(found.own, chains, strict=True):
        for row in own.rows:
            earlier = jnp.moveaxis(fits.data.earlier(jnp.moveaxis(fits.slopes, -1, 0)), 0, -1)
            more = row.factor[..., None] * fits.slopes + row.lag[..., None] * earlier
            every.append((more + jnp.stack(row.cross, axis=-1) @ chain.mT, row.residual))
        *columns, residual = own.summed(found.residual).rows()
        every.append((jnp.stack(columns, axis=-1) @ chain.mT, residual))
    slope = sum(jnp.vecdot(each, residual[..., None], axis=1) for each, residual in every)
    return slope, sum(each.mT @ each for each, _ in every)


def _eliminated(matrices: Array, is_shared: Array, converged: Array) -> tuple[Array, Array]:
    """Each curve's inverse in its own directions, and the shared ones with those following."""
    eye = np.eye(len(is_shared), dtype=matrices.dtype)
    own, shared = eye * ~is_shared, eye * is_shared
    matrices = jnp.where(converged[:, None, None], matrices, 0)
    ridge = RIDGE * float(np.finfo(eye.dtype).eps) * eye
    inverse = own @ jnp.linalg.inv(own @ matrices @ own + shared + ridge)
    return inverse, shared - inverse @ own @ matrices @ shared


def _inverted(
    matrices: Array, is_shared: Array, converged: Array, least: Array | None = None
) -> tuple[Any, Array]:
    """A function that solves for all the curves at once, and each curve's part of the inverse.

    In the shared directions that is no less than the `least`.
    """
    inverse, through = _eliminated(matrices, is_shared, converged)
    if not is_shared.any():
        return lambda slope: jnp.vecdot(inverse, slope[:, None]), inverse
    ridge = np.diag(~is_shared + RIDGE * float(np.finfo(inverse.dtype).eps)).astype(inverse.dtype)
    matrices = jnp.where(converged[:, None, None], matrices, 0)
    corner = jnp.linalg.inv((through.mT @ matrices @ through).sum(axis=0) + ridge)
    if least is not None:
        # On the axes that the two have in common, each variance is the greater.
        root = jnp.linalg.cholesky(corner)
        excess, axes = jnp.linalg.eigh(jnp.linalg.solve(root, jnp.linalg.solve(root, least).T))
        corner = (root @ axes * jnp.maximum(excess, 1)) @ (root @ axes).T

    def solve(slope: Array) -> Array:
        slope = jnp.where(converged[:, None], slope, 0)
        common = corner @ jnp.vecdot(through, slope[..., None], axis=1).sum(axis=0)
        return jnp.vecdot(inverse, slope[:, None]) + through @ common

    return solve, inverse + through @ corner @ through.mT
