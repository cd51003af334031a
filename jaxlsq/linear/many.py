"""Eager batches of regressions, a chunk at a time on every core.

Responses that share a design and weights share its factorisation. A large batch of small designs
goes through a compiled modified Gram-Schmidt, which on `[X, y]` is as stable as Householder QR
(Björck, 1967) and whose vector lanes run across the fits. Any fit that it cannot vouch for passes,
by itself, to the general solve.
"""

import math
import operator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, cores, precision
from jaxlsq.devices import platform
from jaxlsq.linear.estimate import Errors, estimates
from jaxlsq.linear.solve import LinearSolution, solve
from jaxlsq.results.regression.data import Rows

CHUNK = 2**19
"""Numbers of data in a chunk: 4 MiB, which stays in cache from one pass to the next."""
TILE = 64
"""Fits that a CPU works on together."""
COMPILED_FITS, COMPILED_COLUMNS = 4096, 12
"""Compiling pays from this many fits, and unrolling up to this many predictors."""
MOST_INFLATION = 1e5
"""Gram-Schmidt loses about eps times the variance inflation: this keeps 10 digits."""
LEAST_SPREAD = 1e-5
"""Centring keeps 10 digits of a column whose spread is this share of its mean."""
ACCELERATOR_RUN = 31
"""On a GPU, sums are taken in runs of so many points. XLA spreads a longer one over a block of
threads, and fails to compile if that lacks the shared memory for all the results."""


def fit(rows: Rows, errors: Errors) -> dict[str, Array]:
    """The array fields of the result for `rows` with batch axes."""
    *batch, n = rows.y.shape
    count, q, p = math.prod(batch), rows.X.shape[-1], len(rows.schema.names)
    rows = rows.replace(
        X=rows.X if rows.X.ndim == 2 else rows.X.reshape(count, n, q),
        y=rows.y.reshape(count, n),
        root_weight=rows.root_weight
        if rows.root_weight.ndim == 1
        else rows.root_weight.reshape(count, n),
    )
    out = {name: np.empty(count) for name in ("sse", "total", "level")}
    out |= {name: np.empty(count, int) for name in ("n_obs", "dof")}
    out |= {"solution": np.empty((count, p)), "origin": np.empty((count, q))}
    out |= {"roles": np.zeros((count, p), np.int8), "status_code": np.zeros(count, np.int8)}
    out |= {"centred": np.empty(count, bool), "cov_root": np.empty((count, p, min(n, p)))}
    aliased = []

    def store(where: Any, fields: dict[str, Array]) -> None:
        for name, values in fields.items():
            out[name][where] = values

    def general(where: Array) -> None:
        part = _some(rows, where)
        if part.X.ndim > 2 or part.root_weight.ndim > 1 or _has_gaps(part).any():
            part = part.complete()
        else:  # Gaps in a common X are common to every fit.
            part = part.replace(
                root_weight=part.replace(y=part.y[0]).complete().root_weight, omit=False
            )
        solution = solve(part)
        fields = estimates(part, solution, errors.cov_root(part, solution), p)
        null, blind = fields.pop("null"), fields["roles"].any(axis=-1)
        aliased.append((where[blind], null[blind]))
        store(where, fields)

    def compiled(first: int) -> Array:
        where = slice(min(first, count - size), first + size)  # The last chunk overlaps.
        part = _some(rows, where)
        part = part.replace(schema=rows.schema.bare, root_weight=None if unit else part.root_weight)
        with precision():
            served, fields = _kernel(part.replace(omit=False), errors)
            if rows.omit and np.isnan(fields["sse"]).any():
                served, fields = _kernel(part, errors)
        fresh = slice(first - where.start, None)
        store(slice(first, first + size), {k: np.asarray(v)[fresh] for k, v in fields.items()})
        return first + np.flatnonzero(~np.asarray(served)[fresh])

    size = max(CHUNK // (n * (q + 1)), 1)
    left, common = np.arange(count), np.arange(0)
    # The spare thread stores one chunk while the others compute.
    with ThreadPoolExecutor(cores() + 1) as pool:
        if rows.X.ndim == 2 and rows.root_weight.ndim == 1:
            gaps = _has_gaps(rows)
            left, common = left[gaps], left[~gaps]
        if len(left) >= COMPILED_FITS and q <= COMPILED_COLUMNS and size >= TILE and n > p:
            size = min(size, COMPILED_FITS) // TILE * TILE
            unit = bool((rows.root_weight == 1).all())
            left = np.concatenate([compiled(0), *pool.map(compiled, range(size, count, size))])
            common = common[:0]
        shared = max(CHUNK // (2 * n), p) if errors.cov == "classical" else size
        chunks = [common[i : i + shared] for i in range(0, len(common), shared)]
        list(pool.map(general, chunks + [left[i : i + size] for i in range(0, len(left), size)]))
    out["null"] = np.zeros((count, p, min(n, p) if out["roles"].any() else 0))
    for where, null in aliased:
        out["null"][where] = null[..., : out["null"].shape[-1]]
    return {name: values.reshape((*batch, *values.shape[1:])) for name, values in out.items()}


def _has_gaps(rows: Rows) -> Array:
    """`(fits,)`: whether a fit has values of y to omit."""
    return np.isnan(rows.y).any(axis=-1) & rows.omit


def _some(rows: Rows, where: Any) -> Rows:
    return rows.replace(
        X=rows.X if rows.X.ndim == 2 else rows.X[where],
        y=rows.y[where],
        root_weight=rows.root_weight if rows.root_weight.ndim == 1 else rows.root_weight[where],
    )


@partial(jax.jit, static_argnums=1)
def _kernel(rows: Rows, errors: Errors) -> tuple[Array, dict[str, Array]]:
    """Which fits of a chunk were served, and their fields. The weights are None if all are 1."""
    count, n = rows.y.shape
    plain = rows.root_weight is None and not rows.omit
    rows = rows.replace(
        root_weight=jnp.ones(n) if rows.root_weight is None else rows.root_weight
    ).complete()
    X = jnp.broadcast_to(rows.X, (count, *rows.X.shape[-2:]))
    data = (X, rows.y, None if plain else jnp.broadcast_to(rows.root_weight, (count, n)))
    tile = TILE if platform() == "cpu" else count
    tiles = jax.tree.map(lambda a: a.reshape(count // tile, tile, *a.shape[1:]), data)
    solved = jax.lax.map(lambda part: _gram_schmidt(rows.schema.intercept, *part), tiles)
    served, solution = jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), solved)
    fields = estimates(rows, solution, errors.cov_root(rows, solution), 0)
    return served, {name: fields[name] for name in fields if name not in ("null", "roles")}


def _sums(terms: list[Array]) -> list[Array]:
    """The sum `(fits,)` of each `(n, fits)`, in one reduction that reads what they share once."""
    points, fits = terms[0].shape
    count = 1 if platform() == "cpu" else -(-points // ACCELERATOR_RUN)
    runs = [jnp.pad(t, ((0, -points % count), (0, 0))).reshape(count, -1, fits) for t in terms]
    zeros = [jnp.zeros((), terms[0].dtype)] * len(terms)
    sums = jax.lax.reduce(runs, zeros, lambda a, b: list(map(operator.add, a, b)), (1,))
    return [each.sum(axis=0) for each in sums]


def _gram_schmidt(
    intercept: bool, X: Array, y: Array, root_weight: Array | None
) -> tuple[Array, LinearSolution]:
    """Solve a tile, with X `(fits, n, q)`. The constant is always the first column removed."""
    fits, n, q = X.shape
    columns = [X[..., j].T for j in range(q)] + [y.T]
    unit: Array = 1.0 if root_weight is None else root_weight.T
    if root_weight is not None:
        columns = [jnp.where(unit == 0, 0.0, column) * unit for column in columns]
    # The barrier makes XLA transpose once, not in every product.
    columns = jax.lax.optimization_barrier(columns)
    n_obs = jnp.full(fits, n) if root_weight is None else (unit != 0).sum(0)
    mass = jnp.full(fits, float(n)) if root_weight is None else (unit**2).sum(0)
    means = [total / mass for total in _sums([column * unit for column in columns])]
    centred = [column - mean * unit for column, mean in zip(columns, means, strict=True)]
    columns = centred if intercept else columns
    if not intercept:  # What is left of a constant shows whether the columns hold one.
        columns = [*columns, jnp.broadcast_to(unit, columns[0].shape)]

    # As each column is orthogonalised, `mixes` records it as a combination of the originals.
    mixes = [jnp.broadcast_to(row[:, None], (q, fits)) for row in np.eye(len(columns), q)]
    basis, squares = [], [jnp.zeros(fits)] * len(columns)
    for j in range(q):
        dots = _sums([columns[0] * column for column in columns])
        shares = [dot / dots[0] for dot in dots[1:]]
        squares[j:] = [s + dot / dots[0] * dot for s, dot in zip(squares[j:], dots, strict=True)]
        basis.append(mixes[0] / jnp.sqrt(dots[0]))
        columns = [c - share * columns[0] for c, share in zip(columns[1:], shares, strict=True)]
        mixes = [m - share * mixes[0] for m, share in zip(mixes[1:], shares, strict=True)]
    sse, *constant = _sums([column**2 for column in columns])
    factor = jnp.stack(basis, axis=1) if q else jnp.zeros((0, 0, fits))
    mean, spread = jnp.stack(means), jnp.stack([*squares[:q], squares[q] + sse])
    served = (n_obs > q + intercept) & jnp.isfinite(sse)
    served &= ((factor**2).sum(1) * spread[:q] < MOST_INFLATION).all(0)
    served &= (spread > LEAST_SPREAD**2 * mass * mean**2).all(0)
    coef = -mixes[0]
    if intercept:
        coef = jnp.concatenate([mean[q:], coef])
        first = np.eye(1, q + 1)[..., None] / jnp.sqrt(mass)
        factor = jnp.concatenate([first, jnp.pad(factor, [(0, 0), (1, 0), (0, 0)])])
    else:
        served &= constant[0] * MOST_INFLATION > mass
    factor, flag = jnp.moveaxis(factor, -1, 0), jnp.full(fits, intercept)
    rank, origin = jnp.full(fits, q + intercept), mean[:q].T * intercept
    null = jnp.zeros_like(factor[..., :1])
    return served, LinearSolution(coef.T, origin, factor, null, rank, sse, spread[q], flag, n_obs)
