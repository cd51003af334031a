"""The restricted estimates of a noise's parameters, on which their intervals are centred.

Fitted residuals are smaller and less correlated than the noise, so maximum likelihood finds too
little of both. More curves are no cure if each has its own parameters (Neyman and Scott, 1948).
Restricted maximum likelihood adds half the log determinant of the model's information to the cost.
Its minimum is found by scoring from the fit's own, with the model linearised there. Such a bias
also makes the model's errors too small, so a large fit has those of the restricted noise.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.batch.evaluate import CHUNK_ENTRIES, evaluate
from jaxlsq.devices import fetched
from jaxlsq.inference import wald
from jaxlsq.noise.blocks import Blocks, Settings
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.parameters import Parameter, coordinate_slope, from_coordinate, to_coordinate
from jaxlsq.noise.variances import Combined, Scatter
from jaxlsq.problem.problem import Data, Problem
from jaxlsq.results.fit.balance import finite, points_of, settings_of, whitened
from jaxlsq.status import Role
from jaxlsq.tracing.guarded import guarded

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
INEXACT = 0.1
"""If the points are not all Gaussian, the shift is off by about this share of it in simulations."""
WELL_KNOWN = 0.25
"""A part of a deviation whose error is under this share of it is clearly above zero."""
MANY_PARAMETERS = 10
"""With fewer, the bias is about an error at most, and `stderr` need not wait for it."""
MANY_CURVES = 8
"""From so many on, those with a noise of their own show how far their weights are to be trusted."""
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


class Restricted(NamedTuple):
    """`(*batch, p)` each. But for the `bias`, they are NaN except for the parameters of a noise."""

    value: Array
    error: Array
    dof: Array
    low_power: Array
    high_power: Array
    """Each side of an interval is Wald's in this power of the parameter; zero is its logarithm."""
    bias: Array
    """What the fit's own errors gain in quadrature, so that they are no less than its bias."""

    @np.errstate(all="ignore")
    def ends(self, critical: Array) -> tuple[Array, Array]:
        xp, half = namespace(self.value), critical * self.error

        def end(half: Array, power: Array) -> Array:
            share, safe = half / xp.where(power == 1, 1, self.value), xp.where(power == 0, 1, power)
            is_open = (power != 0) & (power != 1) & (power * share <= -1)
            bent = xp.log1p(xp.where(is_open | (power == 1), 0, power * share)) / safe
            factor = xp.exp(xp.where(power == 0, share, bent))
            found = xp.where(power == 1, self.value + half, self.value * factor)
            return xp.where(is_open, xp.where(power > 0, 0, np.inf), found)

        return end(-half, self.low_power), end(half, self.high_power)


FIELDS = len(Restricted._fields)


@np.errstate(all="ignore")
def estimates(result: Any) -> Array:
    """`(B, 6 + k, p)`: the fields of `Restricted`, and any columns that replace `cov_root`."""
    xp, source, problem = result._xp, result.source, result._problem()
    blocks, size = problem.structure.options.blocks, result.layout.size
    step = 16 * CHUNK_ENTRIES // (problem.points * problem.structure.size) + 1
    step = max(problem.count, 1) if result._is_traced or source.shared else step
    chunks = (slice(i, i + step) for i in range(0, problem.count, step))
    # A sandwich mixes the shared directions with the others, and few clusters do not span them.
    is_mixed = source.options.cov == "cluster" or (source.shared and source.options.is_sandwich)
    root = result._classical_root() if is_mixed else result.cov_root
    root = root.reshape(-1, *root.shape[-2:])
    count = len(source.shared) + (problem.structure.size - len(source.shared)) * (
        problem.count if source.shared else 1
    )
    is_rebased = (
        count >= MANY_PARAMETERS and blocks.fits_weights and source.options.cov == "classical"
    )
    linearised = (_constant(_linearised(result, problem, root[i], i, is_rebased)) for i in chunks)
    scored = [_scored(blocks, source.shared, is_rebased, each) for each in linearised]
    scores, bases = (xp.concatenate([xp.asarray(a) for a in b]) for b in zip(*scored, strict=True))
    own, growth, flattening, doubt, is_lost = xp.moveaxis(scores, 1, 0)
    values, roles = result.values.reshape(-1, size), result.roles.reshape(-1, size)
    errors = wald.row_norms(result.cov_root).reshape(-1, size)
    settings = settings_of(result)
    found = xp.zeros((len(values), FIELDS, size), values.dtype)
    found += np.array([np.nan] * 5 + [0], values.dtype)[:, None]
    owners = [(i, each) for i, own in enumerate(blocks.noises) for each in own.parameters]
    for i, (block, each) in enumerate(owners):
        place, slope = result.layout.place(each.name), partial(coordinate_slope, each.coordinate)
        value, error, kind = values[:, place], errors[:, place], blocks.noises[block]
        centre = from_coordinate(each.coordinate, own[:, i]) + 0 * value
        # The errors have allowed for some of the flattening already, by n/(n - p).
        more = flattening[:, i] / (settings.noise[:, block] ** 2 if kind.fits_level else 1)
        is_raised = (value == 0) & (centre > 0) & (roles[:, place] == Role.AT_BOUND)
        spread = xp.where(is_raised, error**2, error * slope(value))
        spread = spread * growth[:, i] * xp.sqrt(xp.maximum(more, 1))
        spread = xp.hypot(spread, doubt[:, i]) / slope(centre)
        if not isinstance(kind, Normal) or kind.sides:
            spread = xp.hypot(spread, INEXACT * (centre - value))
        excess = ((centre - value) ** 2 - error**2 * ~is_raised) * (count >= MANY_PARAMETERS)
        bias = xp.sign(centre - value) * xp.sqrt(xp.where(excess > 0, excess, 1)) * (excess > 0)
        powers = _powers(kind, each, spread / centre)
        dof = settings.dof[:, block] if isinstance(kind, Normal) else np.inf
        fields = xp.stack([centre, spread, *(a + 0 * centre for a in (dof, *powers)), bias], axis=1)
        is_found = ((roles[:, place] == Role.FREE) | is_raised) & xp.isfinite(centre + spread)
        here = is_found[:, None, None] & (np.arange(size) == place)
        found = xp.where(here, fields[..., None], found)
    if is_rebased:
        # A global fit's last column may be the bias that bounds give it.
        own_columns = np.delete(np.arange(bases.shape[1]), source.shared)
        root, rest = xp.split(root, [bases.shape[1]], axis=2)
        root = xp.where(xp.isfinite(root), finite(root) @ bases, root)
        # One curve whose noise has run off does not take the errors of the shared parameters.
        is_lost, is_shared = is_lost.any(axis=1), ~(root != 0)[..., own_columns].any(axis=-1)
        is_kept = is_shared & ~(is_lost | ~result.converged.ravel()).all()
        root = xp.where((is_lost[:, None] & ~is_kept)[..., None], np.nan, root)
        found = xp.concatenate([found, root.mT, rest.mT], axis=1)
    return _constant(found)


def for_new_data(result: Any) -> Settings:
    """`(B, K)`: the settings, with the restricted noise if the errors are those of that."""
    settings, blocks, xp = settings_of(result), result.source.options.blocks, result._xp
    if not blocks.parameters or result._restricted_root is None:
        return settings
    values = result._restricted_fields().value.reshape(-1, result.layout.size)
    own = xp.stack(
        [
            to_coordinate(a.coordinate, values[:, result.layout.place(a.name)])
            for a in blocks.parameters
        ],
        axis=1,
    )
    owner = [i for i, noise in enumerate(blocks.noises) for _ in noise.parameters]
    is_found = ~xp.isnan(own)
    has_own = (is_found[..., None] & np.equal.outer(owner, range(len(blocks)))).any(axis=1)
    own = xp.where(is_found, without_slope(own, settings.own), settings.own)
    return settings._replace(
        own=own, noise=xp.where(has_own & blocks.fit_levels, 1, settings.noise)
    )


def without_slope(found: Array, values: Array) -> Array:
    """What was `found` from the fit as a constant, with no finite derivative by its `values`."""
    if not is_traced(values):
        return found
    zero = jnp.nan_to_num(values - jax.lax.stop_gradient(values))
    return jax.lax.stop_gradient(found) + guarded(jax.lax.sqrt_p, (("accuracy", None),), zero)


def _powers(noise: Any, parameter: Parameter, share: Array) -> tuple[Array, Array]:
    """Those of `Restricted`, for a parameter whose error is this `share` of it."""
    if parameter.coordinate != "square":
        return (float(parameter.coordinate == "plain"),) * 2
    if isinstance(noise.form, Combined | Scatter):
        # A part of a variance may be zero, which its square can reach and its logarithm cannot.
        return (2 * namespace(share).maximum(1 - WELL_KNOWN / share, 0),) * 2
    # A short series may be a random walk, whose deviation has no limit.
    return 0.0, -1.0 * (noise.is_serial and not noise.parameters[-1].is_fixed)


def _constant(tree: Any) -> Any:
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def _linearised(
    result: Any, problem: Problem, root: Array, fits: slice, releases: bool
) -> Linearised:
    some, xp, converged = problem.take(fits), result._xp, result.converged.ravel()[fits]
    blocks, data = some.structure.options.blocks, fetched(some.data)
    root = finite(root[..., : some.structure.size])
    is_held = result.roles.reshape(-1, root.shape[1])[fits] == Role.AT_BOUND
    places = [result.layout.place(each.name) for each in blocks.parameters]
    is_square = [releases and a.is_stepped and a.coordinate == "square" for a in blocks.parameters]
    is_zero = is_held & (result.solution.reshape(-1, root.shape[1])[fits] == 0)
    is_released = is_zero[:, places] & np.array(is_square)
    is_held &= ~(is_released[..., None] & np.equal.outer(places, range(root.shape[1]))).any(axis=1)
    # The row of a deviation of zero is that of its square, scaled to the root of its length.
    squares = root[:, places] * wald.row_norms(root[:, places])[..., None]
    rows, root = _holding(root) * is_held[..., None], root[:, result._free]
    values, slopes = evaluate(some, gradients=True, traced=result._is_traced)
    units = np.eye(len(blocks.parameters), dtype=root.dtype)
    blank = xp.zeros((*some.start.shape, len(units)), root.dtype)
    chain = blocks.own_values(some.start, data.prior).added(blank, [*units])
    pull = 0 * root[:, 0]
    if (priors := blocks.priors).count:
        more = priors.slopes(data.prior, some.start) @ root
        is_own = ~np.array(priors.is_shared[: priors.count] or False)
        residuals = finite(priors.residuals(data.prior, some.start)) * is_own
        pull = xp.vecdot(more, residuals[..., None], axis=1).astype(root.dtype)
        if result.source.shared:
            more = more * priors.shares(xp.maximum(converged.sum(), 1.0))[: priors.count, None]
        rows = xp.concatenate([rows, more], axis=1)

    def limit(each: Parameter, side: int) -> Array:
        natural = [(-np.inf, np.inf)[side] if a is None else a for a in (each.low, each.high)][side]
        is_free = each.place < some.structure.size
        found = (data.bounds[side][..., each.place] if is_free else natural) + blank[:, 0, 0]
        return to_coordinate(each.coordinate, found)

    limits = [xp.stack([limit(each, side) for each in blocks.parameters], 1) for side in (0, 1)]
    return Linearised(
        data._replace(inputs=()),
        jax.tree.map(lambda array: array[fits], settings_of(result)),
        values,
        finite(slopes) @ root,
        xp.where(is_released[:, None], squares.mT, finite(root.mT @ chain)),
        (rows.mT @ rows).astype(root.dtype),
        pull,
        xp.stack(limits).astype(root.dtype),
        is_released,
        converged,
    )


def _holding(slopes: Array) -> Array:
    """The rows of narrow priors, which hold the quantities that have these slopes `(..., k)`."""
    unit = finite(wald.ratio(slopes, wald.row_norms(slopes)[..., None]))
    return unit * float(np.finfo(slopes.dtype).eps) ** -HOLDING


@partial(jax.jit, static_argnums=(0, 1, 2))
def _scored(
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
        holds = _holding(chain.mT) * (fits.is_released & (own == 0) & ~is_first)[..., None]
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
    rows, found = whitened(blocks, fits.data, fits.settings, fits.values, fits.slopes)
    slope, information = _normal_equations(fits, rows, found)
    holds = _holding(fits.chain.mT) * fits.is_released[..., None]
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
    has_own = any(not a.is_fixed and not is_shared[a.place :][:1].any() for a in blocks.parameters)
    if has_own and is_shared.any() and len(own) >= MANY_CURVES:
        least = _jackknife(blocks, is_shared, fits) * (curves >= MANY_CURVES)
        # LAPACK's calls must not run side by side.
        change, least = jax.lax.optimization_barrier((change, least))
    inverse = _inverted(change, is_shared, fits.converged, least)[1]
    # With the shared directions first, they stay the same for every curve.
    order = eye[np.argsort(~is_shared, kind="stable")]
    found = order.T @ jnp.linalg.cholesky(order @ inverse @ order.T) @ order
    return jnp.where(jnp.isfinite(found).all(axis=(1, 2), keepdims=True), found, eye)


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
