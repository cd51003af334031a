"""Simulated single molecules on a camera with read noise, localised by maximum likelihood."""

import numpy as np

import jaxlsq as lsq


def spot(pixel, height, u0, v0, width, background):
    u, v = pixel
    return height * np.exp(-((u - u0) ** 2 + (v - v0) ** 2) / (2 * width**2)) + background


rng, pixels = np.random.default_rng(0), np.indices((9, 9))
u0, v0 = rng.uniform(3.5, 4.5, (2, 20_000, 1, 1))
mean = spot(pixels, 60, u0, v0, 1.3, 2)
frames = rng.poisson(mean) + rng.normal(0, 2, mean.shape)  # Some counts are negative.

start = {"height": 50, "u0": 4, "v0": 4, "width": 1.5, "background": 1}
spots = lsq.fit_many(spot, pixels, frames, start, loss=lsq.likelihoods.poisson_gaussian(2))

scatter, reported = np.std(spots.params["u0"] - u0.ravel()), np.mean(spots.stderr["u0"])
print(f"The positions scatter by {scatter:.4f} pixels. Their mean error is {reported:.4f}.")
spots[0].plot()[0].figure.savefig("localised_spots.png")
