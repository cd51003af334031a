"""A small network trained on simulated data by Levenberg-Marquardt, and by Adam."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxlsq as lsq

rng = np.random.default_rng(0)
x = np.linspace(-3, 3, 200)
y = np.sin(2 * x) * np.exp(-(x**2) / 8) + rng.normal(0, 0.01, 200)
start = {
    "hidden": {"w": rng.normal(size=12), "b": rng.normal(size=12)},
    "out": {"w": rng.normal(0, 0.1, 12), "b": 0.0},
}


def residual(p):
    hidden = jnp.tanh(x[:, None] * p["hidden"]["w"] + p["hidden"]["b"])
    return hidden @ p["out"]["w"] + p["out"]["b"] - y


ax = plt.subplots(layout="constrained")[1]
for name, method, steps in (("LM", "lm", 100), ("Adam", optax.adam(0.02), 5000)):
    # Training is stopped on a budget, not at a minimum: the weights are in fit.last_params.
    fit = lsq.least_squares(
        residual, start, method=method, max_steps=steps, history=True, check=False
    )
    print(
        f"{name}: rms error {np.sqrt(fit.sse / 200):.4f} after {fit.steps} steps; the noise is 0.01"
    )
    ax.loglog(np.arange(fit.steps + 1) + 1, fit.history.sse, label=name)
ax.set(xlabel="step", ylabel="sse")
ax.legend()
ax.figure.savefig("network.png")
