"""A simulated lifetime image: photon counts of a decay, convolved with a response."""

import numpy as np

import jaxlsq as lsq

t = np.linspace(0, 12.5, 128)  # ns
response = np.exp(-0.5 * ((t - 1) / 0.12) ** 2)
response /= response.sum()


def counts(t, amplitude, tau, background):
    return np.convolve(response, amplitude * np.exp(-t / tau))[: len(t)] + background


u, v = np.indices((64, 64)) - 32
tau = np.where(np.hypot(u - 6, v + 8) < 14, 1.2, 2.5)
clean = np.array([counts(t, 60, each, 0.3) for each in tau.ravel()])
photons = np.random.default_rng(0).poisson(clean).reshape(64, 64, -1).astype(np.uint16)

start = {"amplitude": photons.max(axis=-1), "tau": 2, "background": 1}
maps = lsq.fit_many(counts, t, photons, start, loss="poisson", bounds={"tau": (0.05, 20)})
print(maps.summary())
maps.plot()[0].figure.savefig("lifetime_image.png")
