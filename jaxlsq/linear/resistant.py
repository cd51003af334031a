"""The searches and iterations of robust regression, for NumPy or JAX arrays.

All work on a `Whitened` whose columns are roughly orthonormal over the bulk of the rows, and on
many candidate fits at once: `b` is `(*candidates, p)`. The high-breakdown search is that of
FAST-LTS (Rousseeuw and Van Driessen, 2006) and FAST-S (Salibian-Barrera and Yohai, 2006): exact
fits through random subsets, two improving steps for all, and convergence for the best few.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.losses import NORMAL_MAD, ROBUST
from jaxlsq.linear.solve import tall_triangle

S_TUNING = 1.54764
"""Tukey's constant for a scale of 50% breakdown that is consistent for normal noise."""
POOL = 1500
"""Subsets are drawn from, and first judged on, about this many rows."""
FINALISTS, FINALISTS_ON_ALL_ROWS = 20, 2
SEARCH_STEPS = 40
EXCHANGE_ROUNDS, EXCHANGE_TRIALS, EXCHANGE_WORK = 12, 60, 2_000_000
"""LMS is improved for this many rounds, with fewer trials where they need more residuals."""
EXCHANGE_JITTER = 50
"""A trial may prefer a row this many times farther from the edge of the band."""
CYCLING, SHORT_MOVE = 100, 0.2
"""After so many steps the scale moves only this share of the way."""
RANKED = 1e-5
"""A search needs each candidate's scale to this share, only in order to rank them."""


class Whitened(NamedTuple):
    """Weighted rows; those that are no observations are zero."""

    basis: Array
    """`(n, p)`."""
    y: Array
    used: Array
    oddness: Array
    """`(n, q + 1)`: how far each predictor and y is from its median, in typical distances."""
    rank: Array
    floor: Array
    """The scale under which residuals are rounding."""

    def residuals(self, b: Array) -> Array:
        return self.y - b @ self.basis.T

    def take(self, index: Array) -> "Whitened":
        by_row = ("basis", "y", "used", "oddness")
        return self._replace(**{name: getattr(self, name)[index] for name in by_row})

    def smallest(self, r: Array, k: Array) -> Array:
        """The k-th smallest |r| among the observations, counting from 1."""
        return kth(abs(r), self.used, k)

    def mad(self, r: Array) -> Array:
        return namespace(r).maximum(median(abs(r), self.used) / NORMAL_MAD, self.floor)

    def excess(self, r: Array, scale: Array) -> Array:
        """Over 1 if `scale` is below the M-scale of r, and under 1 if it is above."""
        xp = namespace(r, scale)
        inside = tukey(r / scale[..., None], S_TUNING)
        dof = xp.maximum(self.used.sum() - self.rank, 1)
        return 2 * (1 - inside * inside * inside).sum(-1) / dof

    def trimmed(self, r: Array, h: Array) -> Array:
        """Weights that keep the h smallest residuals; ties share the last place."""
        edge = self.smallest(r, h)[..., None]
        inside, tied = (abs(r) < edge) & self.used, (abs(r) == edge) & self.used
        share = (h - inside.sum(-1, keepdims=True)) / tied.sum(-1, keepdims=True).clip(1)
        return (inside + tied * share).astype(r.dtype)


def kth(values: Array, used: Array, k: Array) -> Array:
    xp = namespace(values, used, k)
    values, k = xp.where(used, values, np.inf), xp.clip(k - 1, 0, values.shape[-1] - 1)
    return (np.partition(values, k) if xp is np else xp.sort(values))[..., k]


def median(values: Array, used: Array) -> Array:
    n = used.sum()
    return (kth(values, used, (n + 1) // 2) + kth(values, used, n // 2 + 1)) / 2


def tukey(u: Array, c: float) -> Array:
    """The square root of the bisquare weight."""
    return ROBUST["tukey"].root_weight((u / c) ** 2)


def iterate(step: Callable[..., tuple], state: tuple, most: int) -> tuple[tuple, Array, Array]:
    """Apply `done, *state = step(count, *state)` until done; gives the state, count and done."""

    def body(carry: tuple) -> tuple:
        done, *new = step(carry[1], *carry[0])
        return tuple(a.astype(b.dtype) for a, b in zip(new, state, strict=True)), carry[1] + 1, done

    def going(carry: tuple) -> Array:
        return (carry[1] < most) & ~carry[2]

    carry: Any = (state, 0, np.False_)
    if namespace(*state) is not np:
        return jax.lax.while_loop(going, body, carry)
    while going(carry):
        carry = body(carry)
    return carry


def weighted_step(problem: Whitened, r: Array, root_weight: Array) -> Array:
    """The change of `b` that minimises `|root_weight * r|`, by QR.

    A trace of damping leaves `b` where it is in any direction that the weights do not reach.
    """
    xp, p = namespace(r), problem.basis.shape[1]
    data = xp.concatenate([problem.basis, r[:, None]], axis=1) * root_weight[:, None]
    damping = np.finfo(r.dtype).eps ** 0.5 * xp.eye(p, p + 1, dtype=r.dtype)
    triangle = xp.linalg.qr(xp.concatenate([tall_triangle(data), damping]), mode="r")
    return xp.linalg.solve(triangle[:p, :p], triangle[:p, p])


def _rough_steps(problem: Whitened, r: Array, weights: Array) -> Array:
    """The same for many candidates, from Gram matrices: enough to rank them, and far faster."""
    xp, basis = namespace(r), problem.basis
    gram = xp.stack([weights @ (basis * column[:, None]) for column in basis.T], axis=-1)
    size = xp.trace(gram, axis1=-2, axis2=-1)[..., None, None] + 1
    gram = gram + np.finfo(r.dtype).eps ** 0.75 * size * xp.eye(basis.shape[1], dtype=r.dtype)
    return xp.linalg.solve(gram, ((weights * r) @ basis)[..., None])[..., 0]


def reweight(
    problem: Whitened, b: Array, scale: Array, weigh: Callable, rescale: Callable, most: int
) -> tuple[tuple, Array, Array]:
    """Iteratively reweighted least squares, with root weights `weigh(r, scale)`."""
    xp, eps = namespace(b), np.finfo(b.dtype).eps

    def step(count: Array, b: Array, scale: Array) -> tuple:
        r = problem.residuals(b)
        root_weight = weigh(r, scale) * problem.used
        change = weighted_step(problem, r, root_weight)
        b = b + change
        gap = xp.maximum(rescale(problem.residuals(b), scale), problem.floor) - scale
        moved = xp.linalg.norm(root_weight * (problem.basis @ change)) / xp.linalg.norm(root_weight)
        noise = eps**0.75 * scale + problem.floor + 8 * eps * abs(b).sum()
        # A median can make the scale cycle; shorter moves let it settle.
        return (
            ~(moved + abs(gap) > noise),
            b,
            scale + gap * xp.where(count < CYCLING, 1.0, SHORT_MOVE),
        )

    return iterate(step, (b, scale), most)


def _elemental(basis: Array, y: Array, priority: Array, b: Array) -> tuple[Array, Array]:
    """Exact fits through the first independent rows in each order of `priority` `(..., T, n)`.

    Skipping dependent rows (Koller and Stahel, 2017) is what makes dummy columns work: nearly
    every plain random subset of those is singular. Gives the fits, and the rows `(..., T, p)`.
    """
    xp = namespace(basis, priority)
    left = (basis**2).sum(-1)[..., None, :]
    least = np.finfo(basis.dtype).eps ** 0.6 * left
    directions, chosen = xp.zeros((*priority.shape[:-1], 0, basis.shape[-1]), basis.dtype), []
    for _ in range(basis.shape[-1]):
        free = left > least
        chosen.append(xp.argmin(xp.where(free, priority, np.inf), axis=-1))
        new = row = xp.take_along_axis(basis, chosen[-1][..., None], axis=-2)
        for _ in range(2):  # Twice is enough for Gram-Schmidt to be orthogonal.
            new = new - ((directions @ new[..., None]) * directions).sum(-2)
        length = xp.where(free.any(-1), xp.linalg.norm(new, axis=-1), np.inf)[..., None]
        new = new / length
        b = b + new * (y[chosen[-1]] - (row * b).sum(-1))[..., None] / length
        directions = xp.concatenate([directions, new[..., None, :]], axis=-2)
        left = left - (new @ basis.mT) ** 2
    return b, xp.stack(chosen, axis=-1)


def _lowest(losses: Array, keep: int) -> Array:
    """Where the lowest `losses` are, with repeats last: many subsets lead to the same fit."""
    xp = namespace(losses)
    order = xp.argsort(losses)
    repeat = xp.diff(losses[order], prepend=-1) <= np.finfo(losses.dtype).eps ** 0.5 * losses[order]
    return order[xp.argsort(repeat, stable=True)][:keep]


def _pool(problem: Whitened, rng: np.random.Generator) -> Whitened:
    """A sample of the rows, with a few more that bring in every rare category."""
    xp, (n, p) = namespace(problem.y), problem.basis.shape
    size = max(POOL, 10 * p)
    if n <= size:
        return problem
    spots = (np.arange(size) + rng.random(size)) / size * problem.used.sum()
    sample = xp.argsort(~problem.used, stable=True)[spots.astype(int)]
    start = xp.zeros(p, problem.y.dtype)
    spanning = _elemental(problem.basis, problem.y, rng.random((3, n)), start)[1]
    return problem.take(xp.concatenate([sample, spanning.ravel()]))


def search(problem: Whitened, h: Array | None, subsets: int, rng: np.random.Generator) -> Array:
    """The best fits found `(few, p)`, best first: by trimmed squares, or by M-scale if no `h`."""
    xp, pool = namespace(problem.y), _pool(problem, rng)
    zero = xp.zeros(problem.basis.shape[1], problem.y.dtype)

    def improve(part: Whitened, b: Array, steps: int, keep: int) -> Array:
        kept = None if h is None else xp.ceil(h / problem.used.sum() * part.used.sum() - 1e-3)

        def judge(r: Array, scale: Array) -> tuple[Array, Array]:
            if kept is not None:
                weights = part.trimmed(r, kept.astype(int))
                return weights, xp.sqrt((weights * r * r).sum(-1))
            for _ in range(3):
                scale = xp.maximum(scale * xp.sqrt(part.excess(r, scale)), part.floor)
            return tukey(r / scale[..., None], S_TUNING) ** 2 * part.used, scale

        def step(_: Array, b: Array, old: Array) -> tuple:
            r = part.residuals(b)
            weights, new = judge(r, old)
            return (abs(new - old) <= RANKED * new).all(), b + _rough_steps(part, r, weights), new

        b, _ = iterate(step, (b, part.mad(part.residuals(b))), steps)[0]
        r = part.residuals(b)
        return b[_lowest(judge(r, judge(r, part.mad(r))[1])[1], keep)]

    starts = _elemental(pool.basis, pool.y, rng.random((subsets, len(pool.y))), zero)[0]
    # With many columns no random subset is clean, so also start from the central half of the data:
    # by each variable alone, by all together, and by leverage.
    far = [xp.linalg.norm(part, axis=1)[None] for part in (pool.oddness, pool.basis)]
    central = pool.trimmed(xp.concatenate([pool.oddness.T, *far]), pool.used.sum() // 2 + 1)
    starts = xp.concatenate([starts, _rough_steps(pool, pool.y, central)])
    b = improve(pool, starts, 2, FINALISTS)
    b = improve(pool, b, SEARCH_STEPS, FINALISTS if pool is problem else FINALISTS_ON_ALL_ROWS)
    return b if pool is problem else improve(problem, b, SEARCH_STEPS // 4, len(b))


def least_median(
    problem: Whitened, starts: Array, h: Array, subsets: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The fit with the narrowest band that holds h rows, and the half-width that defines it.

    Such a band touches p + 1 rows (Steele and Steiger, 1986). Each round takes rows near the edges
    of a band, and solves for the band that touches them on the same sides.
    """
    xp, n = namespace(starts), len(problem.y)
    if n <= POOL:  # Trimmed squares may favour another region altogether.
        drawn = _elemental(problem.basis, problem.y, rng.random((subsets, n)), 0 * starts[0])[0]
        best = _lowest(problem.smallest(problem.residuals(drawn), h), FINALISTS)
        starts = xp.concatenate([starts[: FINALISTS // 4], drawn[best]])
    trials = int(np.clip(EXCHANGE_WORK // (n * len(starts)), 2, EXCHANGE_TRIALS))
    jitter = xp.asarray(1 + EXCHANGE_JITTER * rng.random((trials, n)) ** 2, starts.dtype)

    def step(count: Array, bands: Array, width: Array) -> tuple:
        r = problem.residuals(bands[:, :-1])
        edge = problem.smallest(r, h)[:, None]
        sides = (xp.where(r < 0, -1, 1) * problem.used).astype(r.dtype)[..., None]
        basis = xp.broadcast_to(problem.basis, (len(r), *problem.basis.shape))
        basis = xp.concatenate([basis, sides], axis=-1)
        gap = abs(abs(r) - edge)
        gap = gap + kth(gap, problem.used, problem.rank + 2)[:, None]
        priority = gap[:, None] * xp.roll(jitter, count * (n // EXCHANGE_ROUNDS + 1), axis=1)
        tried, _ = _elemental(basis, problem.y, priority, bands[:, None])
        widths = problem.smallest(problem.residuals(tried[..., :-1]), h)
        widths = xp.where(xp.isnan(widths), np.inf, widths)
        tried = xp.concatenate([bands[:, None], tried], axis=1)
        widths = xp.concatenate([width[:, None], widths], axis=1)
        return np.False_, tried[np.arange(len(r)), widths.argmin(1)], widths.min(1)

    state = (xp.pad(starts, [(0, 0), (0, 1)]), xp.full(len(starts), np.inf, starts.dtype))
    bands, widths = iterate(step, state, EXCHANGE_ROUNDS)[0]
    best = bands[widths.argmin()]
    return best[:-1], abs(best[-1])
