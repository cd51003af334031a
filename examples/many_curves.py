"""The main job: fit 100,000 simulated decays at once, each with errors and a status."""

import time

import matplotlib.pyplot as plt
import numpy as np

import jaxlsq as lsq


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


rng = np.random.default_rng(0)
t = np.linspace(0, 5, 32)
rows, columns = np.indices((250, 400))
true = {
    "a": 100 + 40 * np.sin(columns / 40),
    "k": 0.7 + np.exp(-((rows - 125) ** 2 + (columns - 200) ** 2) / 8000),
    "c": rng.uniform(2, 10, rows.shape),
}
y = decay(t, *(value[..., None] for value in true.values())) + rng.normal(0, 2, (*rows.shape, 32))

for note in ("with compiling", "once compiled"):
    began = time.perf_counter()
    fits = lsq.fit_many(decay, t, y, {"a": 100, "k": 1, "c": 5})
    seconds = time.perf_counter() - began
    print(
        f"{rows.size:,} simulated curves in {seconds:.2f} s {note}: "
        f"{rows.size / seconds:,.0f} fits a second"
    )

print(f"\n{fits.summary()}\n")
for name, (low, high) in fits.conf_int(0.95).items():
    covered = np.mean((low < true[name]) & (true[name] < high))
    print(
        f"{name}: true mean {true[name].mean():.4f}, "
        f"recovered {np.nanmean(fits.params[name]):.4f}; "
        f"{covered:.1%} of the 95% intervals hold the truth"
    )

figure, axes = plt.subplots(1, 3, figsize=(11, 2.7), layout="constrained")
fits[125, 200].plot(ax=axes[0]).set(title="one of 100,000 simulated curves", xlabel="t")
for ax, title, image in zip(
    axes[1:], ("rate k", "standard error of k"), (fits.params["k"], fits.stderr["k"]), strict=True
):
    figure.colorbar(ax.imshow(image), ax=ax)
    ax.set(title=title, xticks=[], yticks=[])
figure.savefig("many_curves.png", dpi=90)
print("\nSaved many_curves.png")
