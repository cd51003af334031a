"""A simulated diffusion (IVIM) map. The noise is Rician, and priors keep voxels off the bounds."""

import numpy as np

import jaxlsq as lsq


def signal(b, s0, f, slow, fast):
    return s0 * (f * np.exp(-b * fast) + (1 - f) * np.exp(-b * slow))


b = np.array([0, 10, 20, 40, 80, 120, 200, 400, 600, 800, 1000])  # s/mm²
u, v = np.indices((96, 96, 1))[:2] - 48
lesion = np.hypot(u + 10, v - 12) < 18
clean = signal(b, 1000, np.where(lesion, 0.2, 0.08), np.where(lesion, 7e-4, 1.2e-3), 0.025)
noise = np.random.default_rng(0).normal(0, 20, (2, *clean.shape))
volume = np.hypot(clean + noise[0], noise[1])

options = {
    "p0": {"s0": volume[..., 0], "f": 0.1, "slow": 1e-3, "fast": 0.02},
    "bounds": {"f": (0, 0.5), "slow": (0, 3e-3), "fast": (3e-3, 0.1)},
    "loss": lsq.likelihoods.rician(sigma=20),
}
plain = lsq.fit_many(signal, b, volume, **options)
maps = lsq.fit_many(signal, b, volume, priors={"f": (0.12, 0.08), "fast": (0.025, 0.01)}, **options)

on_bound = {
    name: np.any(list(fit.at_bound.values()), axis=0).mean()
    for name, fit in {"plain": plain, "with priors": maps}.items()
}
for name, share in on_bound.items():
    print(f"{name}: {share:.1%} of the voxels have a parameter on a bound")
maps.plot()[0].figure.savefig("diffusion_map.png")
