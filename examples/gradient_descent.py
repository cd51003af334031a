"""Learn y = 4x + 2 by gradient descent, then a plane by every method. The data is simulated."""

import numpy as np
import optax

import jaxlsq as lsq

rng = np.random.default_rng(0)
train, test = np.split(rng.permutation(100), [70])

x = rng.uniform(0, 2, 100)
y = 4 * x + 2 + rng.normal(0, 0.5, 100)
fit = lsq.fit("w*x + b", x[train], y[train], {"w": 0, "b": 0}, method=optax.sgd(0.1), history=True)
print(fit.summary())
print(f"\nTest MSE: {np.mean((fit.predict(x[test]) - y[test]) ** 2):.3f}\n")
fit.history.plot()[0].figure.savefig("gradient_descent.png")


def plane(x, b, w1, w2):
    return b + w1 * x[:, 0] + w2 * x[:, 1]


x = rng.uniform(0, 2, (100, 2))
y = plane(x, 2, 4, -3) + rng.normal(0, 0.5, 100)
methods = {"optax.sgd": optax.sgd(0.1), "gauss-newton": "gauss-newton", "lm": "lm"}
fits = {
    name: lsq.fit(plane, x[train], y[train], (0, 0, 0), method=m) for name, m in methods.items()
}
for name, fit in (fits | {"closed form": lsq.ols(x[train], y[train])}).items():
    error = np.mean((fit.predict(x[test]) - y[test]) ** 2)
    print(f"{name:13} {np.round(fit.values, 6)}  test MSE {error:.4f}  {fit.steps} steps")
