"""Choose when to measure, by differentiating a fit's standard error with respect to the times."""

import jax
import jax.numpy as jnp
import optax

import jaxlsq as lsq


def decay(t, a, k):
    return a * jnp.exp(-k * t)


def error_of_rate(t):
    """The error of k that a simulated experiment at these times would give, for a noise of 0.02."""
    fit = lsq.fit(decay, t, decay(t, 1.0, 0.5), {"a": 0.8, "k": 1}, sigma=0.02, absolute_sigma=True)
    return fit.stderr["k"]


slope = jax.jit(jax.value_and_grad(error_of_rate))
times, optimiser = jnp.linspace(0, 10, 6), optax.adam(0.1)
state = optimiser.init(times)
print(f"Even times {times}: error of k {slope(times)[0]:.4f}")
for _ in range(300):
    updates, state = optimiser.update(slope(times)[1], state)
    times = jnp.clip(times + updates, 0, 10)
print(f"Best times {times.round(2)}: error of k {slope(times)[0]:.4f}")
