"""Three overlapping peaks on a sloping baseline, with no starting values. The data is simulated."""

import numpy as np

import jaxlsq as lsq
from jaxlsq.models import gaussian, line

x = np.linspace(400, 700, 300)
peaks = [(8, 480, 12), (5, 530, 18), (11, 610, 9)]
y = sum(h * np.exp(-0.5 * ((x - c) / s) ** 2) for h, c, s in peaks) + 0.004 * x
y += np.random.default_rng(0).normal(0, 0.2, x.size)

model = gaussian.prefixed("p1_") + gaussian.prefixed("p2_") + gaussian.prefixed("p3_") + line
fit = lsq.fit(model, x, y)
print(fit.summary())

area = fit.derive(lambda p: p["p1_height"] * p["p1_sigma"] * np.sqrt(2 * np.pi))
print(f"\nArea of p1: {area.value:.1f} ± {area.stderr:.1f}\n")
print(fit.diagnostics())
fit.plot()[0].figure.savefig("spectrum.png")
