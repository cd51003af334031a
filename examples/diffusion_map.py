"""A simulated diffusion (IVIM) map with Rician noise. Its priors are learnt from the image."""

import numpy as np

import jaxlsq as lsq


def signal(b, s0, f, slow, fast):
    return s0 * (f * np.exp(-b * fast) + (1 - f) * np.exp(-b * slow))


b = np.array([0, 10, 20, 40, 80, 120, 200, 400, 600, 800, 1000])  # s/mm²
rng, (u, v) = np.random.default_rng(0), np.indices((64, 64, 1))[:2] - 32
lesion = np.exp(-((np.hypot(u + 7, v - 8) / 14) ** 4))
f, slow = 0.1 + 0.1 * lesion + 0.03 * np.sin(u / 6), 1.2e-3 - 5e-4 * lesion
clean = signal(b, 1000, f, slow, rng.normal(0.025, 0.004, f.shape))
noise = rng.normal(0, 20, (2, *clean.shape))
volume = np.hypot(clean + noise[0], noise[1])

options = {
    "p0": {"s0": volume[..., 0], "f": 0.1, "slow": 1e-3, "fast": 0.02},
    "bounds": {"f": (0, 0.5), "slow": (0, 3e-3), "fast": (3e-3, 0.1)},
    "loss": lsq.likelihoods.rician(sigma=20),
}
plain = lsq.fit_many(signal, b, volume, **options)
maps = lsq.fit_many(signal, b, volume, random=[("f", "slow"), "fast"], **options)
print(maps.shared.to_frame()[["estimate", "stderr"]])

errors = {
    name: np.sqrt(np.nanmean((fit.params["f"] - f[..., 0]) ** 2))
    for name, fit in {"plain": plain, "learnt priors": maps}.items()
}
for name, error in errors.items():
    print(f"{name}: f is off by {error:.3f}")
maps.plot()[0].figure.savefig("diffusion_map.png")
