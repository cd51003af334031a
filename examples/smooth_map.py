"""A simulated map of decay rates, with a penalty on the differences between neighbours."""

import matplotlib.pyplot as plt
import numpy as np

import jaxlsq as lsq


def decay(t, a, k):
    return a * np.exp(-k * t)


def residual(p):
    misfit = (decay(t, p["a"][..., None], p["k"][..., None]) - y) / 5
    return misfit, np.diff(p["k"], axis=0) / 0.04, np.diff(p["k"], axis=1) / 0.04


t, (u, v) = np.linspace(0, 3, 8), np.indices((128, 128, 1))[:2]
rate, brightness = 1 + 0.4 * np.sin(u / 12) * np.cos(v / 18), 25 + v
y = np.random.default_rng(0).normal(decay(t, brightness, rate), 5)

apart = lsq.fit_many(decay, t, y, {"a": 80, "k": 1})
start = {"a": np.full((128, 128), 80.0), "k": np.ones((128, 128))}
smooth = lsq.least_squares(residual, start, sigma=1, absolute_sigma=True)
for name, fit in ("pixel by pixel", apart), ("smooth", smooth):
    print(f"{name}: off by {np.nanmedian(abs(fit.params['k'] - rate[..., 0])):.3f} at the median")

figure, axes = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
maps = {"k, pixel by pixel": apart.params["k"], "k, smooth": smooth.params["k"]}
for ax, (title, image) in zip(
    axes, (maps | {"its error": smooth.stderr["k"]}).items(), strict=True
):
    limits = {"vmin": 0.5, "vmax": 1.5} if title in maps else {}
    figure.colorbar(ax.imshow(image, **limits))
    ax.set(title=title, xticks=[], yticks=[])
figure.savefig("smooth_map.png")
