"""The Jacobian that is put together from a program's sparsity is that of plain autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlsq.solvers.sparse.pattern import Pattern
from jaxlsq.tracing.lifting import lift
from jaxlsq.tracing.sparsity.slopes import sparsity_of

P = 240
RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.integers(0, P, (2, 300))
W = RNG.normal(size=P)


def relaxed(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(c[1]) * x), (0, x))[1]


def by_rows(f):
    return lambda x: jax.vmap(f)(x.reshape(-1, 6))


SPARSE = {
    "differences": lambda x: jnp.r_[jnp.diff(x**2, 2), x[::7], jnp.roll(x, 5) * x[::-1]],
    "a grid": lambda x: jnp.hstack(jnp.gradient(jnp.pad(x.reshape(12, 20), 1, "edge"))) ** 2,
    "padding": lambda x: lax.pad(x, x[0], [(-2, 3, 1)]) * jnp.r_[jnp.tile(x, 2)],
    "edges": lambda x: jnp.sin(x[FIRST]) * jnp.exp(x)[SECOND],
    "a hub": lambda x: x[FIRST] / x[0 * SECOND],
    "an index past the end": lambda x: x.at[FIRST + 50].get(mode="fill", fill_value=2.0) ** 2,
    "segment sums": lambda x: jax.ops.segment_sum(x[FIRST] ** 2, SECOND, P - 9)[FIRST % 99] ** 2,
    "setting": lambda x: (
        x.at[FIRST].set(x[SECOND] ** 2).at[3:9].add(x[:6]).at[FIRST].subtract(x[0])
    ),
    "a moving index": lambda x: jnp.interp(np.arange(500) / 2.1 + x[0], np.arange(P), x),
    "sorting": lambda x: jnp.diff(jnp.sort(x)),
    "a moving slice": lambda x: lax.dynamic_slice(x, (jnp.argmax(x) // 9,), (99,)) ** 2,
    "a constraint": lambda x: jnp.r_[jnp.diff(x), x.mean(), jnp.sin(x @ W), x @ x],
    "short convolution": lambda x: jnp.convolve(x**2, x[:5], "same"),
    "longer convolution": lambda x: jnp.convolve(x**2, W[:17]),
    "blurring": lambda x: jax.scipy.signal.convolve2d(x.reshape(12, 20) ** 2, W[:6].reshape(2, 3)),
    "pooling": lambda x: lax.reduce_window(x**2, 0.0, lax.add, (4,), (2,), "SAME"),
    "complex": lambda x: jnp.exp(1j * x)[FIRST] * jnp.fft.fft(x.reshape(-1, 4)).ravel()[SECOND],
    "products": by_rows(lambda v: v.reshape(2, 3).T @ v[:2] + jnp.cumsum(v)[3:] * v.max()),
    "batched products": lambda x: jnp.einsum(
        "kaeij,ejbk->ebia", x.reshape(2, 2, 10, 2, 3), jnp.sin(x).reshape(10, 3, 4, 2)
    ),
    "solves": by_rows(lambda v: jnp.linalg.solve(v[:4].reshape(2, 2) + 5 * np.eye(2), v[4:])),
    "a map": lambda x: lax.map(lambda v: v[1:] * v[0] * x[0], x.reshape(-1, 6)),
    "steps": lambda x: lax.scan(lambda c, w: (c * jnp.roll(c, 1) + w, c), x, W[:3])[1],
    "a loop": relaxed,
    "a choice": lambda x: lax.cond(x[0] > 0, jnp.sin, lambda x: jnp.roll(x, 1) ** 2, x),
    "a checkpoint": lambda x: jax.checkpoint(lambda x: jax.nn.softplus(x)[FIRST])(x),
}
DENSE = {
    "a running sum": jnp.cumsum,
    "a mean in every row": lambda x: x - x.mean(),
    "a matrix": lambda x: np.outer(W, W) @ x,
    "a recursion": lambda x: lax.scan(lambda c, v: (c / 2 + v, c), 0.0, x)[1],
}


def read(function, x):
    program, inputs = lift(jax.make_jaxpr(function)(x), 1, np.dtype(float))
    return sparsity_of(program), inputs


@pytest.mark.long
@pytest.mark.parametrize("name", SPARSE)
@jax.enable_x64(True)
def test_the_pieces_join_to_the_jacobian(name):
    x = np.random.default_rng(1).uniform(0.5, 2, P)
    sparsity, inputs = read(function := SPARSE[name], x)

    def real(x):
        out = function(x)
        return (jnp.stack([out.real, out.imag], -1) if jnp.iscomplexobj(out) else out).ravel()

    both = jax.jit(lambda x: (sparsity.slopes(x, inputs), real(x), jax.jacfwd(real)(x)))
    (values, slopes, indices), expected, jacobian = jax.tree.map(np.asarray, both(x))
    pattern = Pattern(sparsity, indices, (), np.zeros((0, P), bool))
    np.testing.assert_allclose(values, expected, atol=1e-12)
    found = pattern.matrix(pattern.chained(slopes)[1])
    np.testing.assert_allclose(found.toarray(), jacobian, atol=1e-11)

    change, weights = RNG.normal(size=slopes.shape), RNG.normal(size=found.nnz)
    ends = [pattern.chained(slopes + side * 1e-6 * change)[1] @ weights for side in (1, -1)]
    pulled = np.sum(pattern.pulled(slopes, weights) * change)
    np.testing.assert_allclose(pulled, (ends[0] - ends[1]) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("name", DENSE)
@jax.enable_x64(True)
def test_a_dense_program_is_not_taken_for_sparse(name):
    assert read(DENSE[name], W)[0] is None


@jax.enable_x64(True)
def test_a_crowded_node_needs_no_more_colours():
    first, second = np.triu_indices(40, 1)
    assert read(lambda x: x[first] * x[second], W)[0].colours.max() == 1
