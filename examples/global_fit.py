"""Two lifetimes common to 40 simulated wavelengths, each with amplitudes of its own."""

import numpy as np

import jaxlsq as lsq


def decays(t, fast, tau1, slow, tau2):
    return fast * np.exp(-t / tau1) + slow * np.exp(-t / tau2)


t, mix = np.linspace(0, 12, 60), np.linspace(0.05, 0.95, 40)[:, None]
y = decays(t, mix, 1.1, 1 - mix, 3.2) + np.random.default_rng(0).normal(0, 0.01, (40, 60))

fit = lsq.fit_many(
    decays, t, y, {"fast": 0.5, "tau1": 0.5, "slow": 0.5, "tau2": 5}, shared=["tau1", "tau2"]
)
for name, value in fit.shared.params.items():
    print(f"{name} = {value:.3f} ± {fit.shared.stderr[name]:.3f}")
print(fit.to_frame()[["fast", "fast_stderr", "slow", "slow_stderr"]].iloc[::8])
