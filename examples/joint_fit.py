"""Two simulated experiments with one rate: a voltage that rises, and counts that fall."""

import numpy as np

import jaxlsq as lsq


def rise(t, volts, k):
    return volts * (1 - np.exp(-k * t))


def fall(t, height, k, dark):
    return height * np.exp(-k * t) + dark


rng, t1, t2 = np.random.default_rng(0), np.linspace(0, 4, 25), np.linspace(0, 8, 40)
experiments = {
    "rise": lsq.Experiment(rise, t1, rng.normal(rise(t1, 2, 0.7), 0.05)),
    "fall": lsq.Experiment(fall, t2, rng.poisson(fall(t2, 50, 0.7, 2)), loss="poisson"),
}
fit = lsq.fit_joint(experiments, {"volts": 1, "k": 1, "height": 30, "dark": 1})
print(fit.summary())
np.ravel(fit.plot())[0].figure.savefig("joint_fit.png")
