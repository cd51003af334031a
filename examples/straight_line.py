"""A straight line through simulated data, beside the textbook formulas for it."""

import numpy as np

import jaxlsq as lsq

rng = np.random.default_rng(1)
x = np.linspace(0, 10, 25)
y = 1.5 + 0.8 * x + rng.normal(0, 0.7, x.size)

fit = lsq.ols(x, y)
print(fit.summary())

sxx = np.sum((x - x.mean()) ** 2)
sxy = np.sum((x - x.mean()) * (y - y.mean()))
slope = sxy / sxx
intercept = y.mean() - slope * x.mean()
s = np.sqrt(np.sum((y - intercept - slope * x) ** 2) / (x.size - 2))

pairs = {
    "slope = Sxy/Sxx": (slope, fit.params["x"]),
    "intercept = ȳ - slope x̄": (intercept, fit.params["Intercept"]),
    "slope error = s/√Sxx": (s / np.sqrt(sxx), fit.stderr["x"]),
    "intercept error = s√(1/n + x̄²/Sxx)": (
        s * np.sqrt(1 / x.size + x.mean() ** 2 / sxx),
        fit.stderr["Intercept"],
    ),
}
print(f"\n{'closed form':>16}{'ols':>16}")
for formula, (by_hand, fitted) in pairs.items():
    print(f"{by_hand:16.12f}{fitted:16.12f}   {formula}")

fit.plot().figure.savefig("straight_line.png")
