"""A T1 map of a simulated phantom from five flip angles, inside a mask."""

import numpy as np

import jaxlsq as lsq

TR = 15.0  # ms


def signal(angle, m0, t1):
    relaxed = np.exp(-TR / t1)
    return m0 * np.sin(angle) * (1 - relaxed) / (1 - np.cos(angle) * relaxed)


angles = np.radians([3, 6, 10, 20, 30])
u, v = np.indices((128, 128)) - 64
head = np.hypot(u / 58, v / 46) < 1
t1 = np.where(np.hypot(u + 15, v - 10) < 14, 1800.0, 900.0)
images = head[..., None] * signal(angles, 1e4, t1[..., None])
images += np.random.default_rng(0).normal(0, 8, images.shape)

maps = lsq.fit_many(
    signal,
    angles,
    images,
    lambda x, y: {"m0": 10 * y.max(), "t1": 1000.0},
    bounds={"t1": (10, 10_000)},
    mask=head,
)
print(maps.summary())
print(f"\nT1 in the lesion: {np.mean(maps.params['t1'][t1 == 1800]):.0f} ms; the truth is 1800")
maps.plot()[0].figure.savefig("parameter_map.png")
maps.plot("worst")[0].figure.savefig("parameter_map_worst.png")
