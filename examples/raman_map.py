"""A simulated Raman map, fitted without starts. The first band is absent from much of it."""

import numpy as np

import jaxlsq as lsq
from jaxlsq.models import line, lorentzian

model = lorentzian.prefixed("a_") + lorentzian.prefixed("b_") + line

shift = np.linspace(1250, 1700, 300)  # 1/cm
u, v = np.indices((40, 40, 1))[:2]
amount = 80 * np.clip(np.sin(u / 7) * np.cos(v / 9), 0, None)
spectra = model(shift, amount, 1350, 15, 150, 1580 + u / 8, 9, 0.02, 20)
spectra += np.random.default_rng(0).normal(0, 3, spectra.shape)

# Where a band is absent its centre and width mean nothing, so they are held to what is known.
maps = lsq.fit_many(model, shift, spectra, priors={"a_center": (1350, 3), "a_gamma": (15, 2)})
print(maps.summary())
maps.save("raman_map.lsq")
maps.plot()[0].figure.savefig("raman_map.png")
