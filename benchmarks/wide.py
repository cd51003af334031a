"""Dense problems of many parameters: a network beside plain loops, and a batch past 32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_factor, cho_solve
from threadpoolctl import threadpool_limits

import jaxlsq as lsq
from benchmarks.timing import once, race

ADAM_STEPS, BATCH_SIZE, LM_STEPS = 5_000, 128, 20


def network(x, layers):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return (x @ layers[-1][0] + layers[-1][1])[..., 0]


def training_set(width=24, points=4_000, seed=0):
    """A simulated surface with noise, and a start for two hidden layers."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (points, 2))
    y = np.sin(2 * x[:, 0]) * np.cos(3 * x[:, 1]) + 0.05 * rng.normal(size=points)
    shapes = [(2, width), (width, width), (width, 1)]
    return x, y, [(rng.normal(size=s) / s[0] ** 0.5, 0.1 * rng.normal(size=s[1])) for s in shapes]


def optax_loop(optimiser):
    """All of the steps in one compiled scan. It gives the last sse."""

    @jax.jit
    def train(x, y, layers):
        def step(carry, key):
            layers, memory = carry
            rows = jax.random.randint(key, (BATCH_SIZE,), 0, len(y))
            slopes = jax.grad(lambda at: jnp.mean((network(x[rows], at) - y[rows]) ** 2))(layers)
            updates, memory = optimiser.update(slopes, memory)
            return (optax.apply_updates(layers, updates), memory), None

        keys = jax.random.split(jax.random.key(0), ADAM_STEPS)
        layers = lax.scan(step, (layers, optimiser.init(layers)), keys)[0][0]
        return jnp.sum((network(x, layers) - y) ** 2)

    return train


@jax.jit
def plain_lm(x, y, layers, goal, most):
    """A gradient for each example, and Cholesky, until the sse is at the `goal`. With its steps."""
    start, unravel = ravel_pytree(layers)

    def step(carry):
        at, damping, sse, steps = carry
        each = jax.vmap(jax.grad(network, 1), (0, None))(x, unravel(at))
        slopes = jnp.vstack([leaf.reshape(len(x), -1).T for leaf in jax.tree.leaves(each)])
        matrix = slopes @ slopes.T + damping * jnp.eye(len(at))
        trial = at - cho_solve(cho_factor(matrix), slopes @ (network(x, unravel(at)) - y))
        found = jnp.sum((network(x, unravel(trial)) - y) ** 2)
        gains = found < sse
        damping *= jnp.where(gains, 1 / 3, 4)
        return jnp.where(gains, trial, at), damping, jnp.where(gains, found, sse), steps + 1

    first = start, 1.0, jnp.sum((network(x, layers) - y) ** 2), 0
    return lax.while_loop(lambda c: (c[2] > goal) & (c[3] < most), step, first)[2:]


def peaks(x, height, centre, width):
    return (height[:, None] * np.exp(-0.5 * ((x - centre[:, None]) / width[:, None]) ** 2)).sum(0)


def spectra(count, fits=2_000, points=400):
    """The fit of simulated spectra of `count` Gaussians, with errors."""
    rng, x = np.random.default_rng(0), np.linspace(0, count, points)
    start = {"height": np.full(count, 7.5), "centre": np.arange(count) + 0.5}
    start["width"] = np.full(count, 0.15)
    spreads = zip(start.values(), (2.5, 0.05, 0.03), strict=True)
    truth = [mean + rng.uniform(-half, half, (fits, count)) for mean, half in spreads]
    y = np.array([peaks(x, *each) for each in zip(*truth, strict=True)])
    y += 0.2 * rng.normal(size=y.shape)
    return lambda: lsq.fit_many(peaks, x, y, start).stderr


def _row(name, ours, theirs, first, aim, rounds=3):
    warm, peer = race(ours, theirs, rounds=rounds)
    return {
        "job": name,
        "seconds": warm,
        "the other's": peer,
        "ratio": warm / peer,
        "aim": aim,
        "first call": first,
    }


def _trainer(x, y, layers, **options):
    return lambda: lsq.fit(network, x, y, {"layers": layers}, check=False, **options)


def adam(**sizes):
    (x, y, layers), optimiser = training_set(**sizes), optax.adam(3e-3)
    ours = _trainer(x, y, layers, method=optimiser, batch_size=BATCH_SIZE, max_steps=ADAM_STEPS)
    (first, fit), loop = once(ours), optax_loop(optimiser)
    with jax.enable_x64(True):
        row = _row("Adam; an optax loop", ours, lambda: float(loop(x, y, layers)), first, 1.5)
        return row | {"sse over the other's": float(fit.sse / loop(x, y, layers))}


def levenberg(rounds=3, **sizes):
    x, y, layers = training_set(**sizes)
    first, fit = once(ours := _trainer(x, y, layers, max_steps=LM_STEPS))
    reached = []

    def theirs():
        # LAPACK's idle threads would spin on XLA's cores, and slow the loop several times.
        with threadpool_limits(1):
            reached.append(float(plain_lm(x, y, layers, fit.sse, 2 * LM_STEPS)[0]))

    with jax.enable_x64(True):
        row = _row("LM; a plain loop", ours, theirs, first, 1.2, rounds)
    return row | {"sse over the other's": float(fit.sse / reached[0])}


def batch(count=12):
    first = once(ours := spectra(count))[0]
    return _row(f"a batch of {3 * count} parameters; one of 30", ours, spectra(10), first, 2.5)


def run():
    return [adam(), levenberg(), batch()]
