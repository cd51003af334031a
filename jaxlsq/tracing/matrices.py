"""`solve`, `inv`, `det` and `expm` of small matrices, written out in plain operations.

A kernel can take these, and XLA runs them faster than a call of LAPACK for each matrix. Any axes
before the last two are a stack of matrices.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from jaxlsq.arrays import Array

TAYLOR_NORM, TAYLOR_DEGREE = 0.25, 12
"""Up to this norm, the series of the exponential to this degree is exact to rounding."""
MOST_SQUARINGS = 28
"""They reach a norm of 6·10⁷. Beyond it the exponential is NaN, as JAX's is beyond 4·10⁵."""


def _size(z: Array) -> Array:
    z = lax.stop_gradient(z)
    return abs(z.real) + abs(z.imag) if jnp.iscomplexobj(z) else abs(z)


def _eliminated(matrix: Array) -> tuple[list[Array], Array]:
    """With partial pivoting. Gives each row from its pivot on, and the sign of the swaps."""
    rows, done, sign = list(jnp.unstack(matrix, axis=-2)), [], jnp.ones((), matrix.dtype)
    while rows:
        top, *rows = rows
        for i, row in enumerate(rows):
            swap = _size(row[..., :1]) > _size(top[..., :1])
            top, rows[i] = jnp.where(swap, row, top), jnp.where(swap, top, row)
            sign = jnp.where(swap, -sign, sign)
        # A zero pivot has only zeros below it.
        pivot = jnp.where(top[..., :1] == 0, 1, top[..., :1])
        rows = [row[..., 1:] - row[..., :1] / pivot * top[..., 1:] for row in rows]
        done.append(top)
    return done, sign


def solve(a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    stack = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    both = jnp.concatenate([jnp.broadcast_to(m, stack + m.shape[-2:]) for m in (a, b)], -1)
    found: list[Array] = []
    for row in reversed(_eliminated(both)[0]):
        rest = row[..., 1 + len(found) :]
        for i, known in enumerate(found, 1):
            rest -= row[..., i : i + 1] * known
        found.insert(0, rest / row[..., :1])
    return jnp.stack(found, -2)


def inv(a: Array) -> Array:
    return solve(a, jnp.eye(a.shape[-1], dtype=a.dtype))


def det(a: Array) -> Array:
    rows, sign = _eliminated(a)
    return math.prod((row[..., :1] for row in rows), start=sign)[..., 0]


def expm(a: Array) -> Array:
    """By scaling and squaring. Every squaring is done, and those not needed are dropped."""
    if a.ndim > 2:
        # One at a time, a matrix stays in a kernel's registers.
        return lax.map(expm, a.reshape(-1, *a.shape[-2:])).reshape(a.shape)
    norm = _size(a).sum(-1).max()
    squarings = jnp.ceil(jnp.log2(jnp.maximum(norm / TAYLOR_NORM, 1)))
    a = a * jnp.where(squarings <= MOST_SQUARINGS, 0.5**squarings, jnp.nan)
    # Paterson and Stockmeyer's rule: Horner's in a³, whose coefficients are quadratics in a.
    powers = [jnp.eye(a.shape[-1], dtype=a.dtype), a, a @ a]
    cube, total = powers[2] @ a, None
    for first in range(TAYLOR_DEGREE - 3, -1, -3):
        rest = cube / math.factorial(TAYLOR_DEGREE) if total is None else cube @ total
        total = sum((p / math.factorial(k) for k, p in enumerate(powers, first)), rest)

    def square(state: tuple[Any, Array], _: None) -> tuple[tuple[Array, Array], None]:
        total, left = state
        return (jnp.where(left > 0, total @ total, total), left - 1), None

    return lax.scan(square, (total, squarings), length=MOST_SQUARINGS)[0][0]


_FORMS: dict[str, tuple[Callable[..., Array], Callable[..., Array], range]] = {
    "solve": (jnp.linalg.solve, solve, range(1, 6)),
    "inv": (jnp.linalg.inv, inv, range(1, 6)),
    "det": (jnp.linalg.det, det, range(1, 6)),
    "expm": (jax.scipy.linalg.expm, expm, range(1, 5)),
}
"""JAX's function, ours, and the orders for ours."""


def is_call_of(eqn: Any, function: Any) -> bool:
    """The name of a `jit` proves nothing: it may be the user's, and `vmap` and `jvp` keep it."""
    try:
        plain = jax.make_jaxpr(function)(*(atom.aval for atom in eqn.invars)).eqns[-1]
    except (TypeError, ValueError, IndexError):
        return False
    ours, theirs = eqn.params["jaxpr"], plain.params["jaxpr"]
    return ours is theirs or str(ours) == str(theirs)


def written_out(eqn: Any) -> Any:
    """The closed jaxpr of a `jit`; ours, if it is one of JAX's functions of a small matrix."""
    closed, avals = eqn.params["jaxpr"], [atom.aval for atom in eqn.invars]
    if eqn.params["name"] not in _FORMS:
        return closed
    theirs, ours, orders = _FORMS[eqn.params["name"]]
    is_small = bool(avals and avals[0].shape) and avals[0].shape[-1] in orders
    if not (is_small and is_call_of(eqn, theirs)):
        return closed
    dtype = eqn.outvars[0].aval.dtype
    return jax.make_jaxpr(lambda *args: ours(*(a.astype(dtype) for a in args)))(*avals)
