"""The posterior of a simulated decay, sampled from the fit's own log_prob.

This needs emcee: pip install emcee
"""

import emcee
import numpy as np

import jaxlsq as lsq

rng, t = np.random.default_rng(0), np.linspace(0, 4, 30)
counts = rng.poisson(60 * np.exp(-1.2 * t) + 4)
fit = lsq.fit("a*exp(-k*x) + c", t, counts, [50, 1, 1], loss="poisson", bounds={"c": (0, None)})

walkers = rng.multivariate_normal(fit.values, fit.cov / 10, 32)
sampler = emcee.EnsembleSampler(32, 3, fit.log_prob, vectorize=True)
sampler.run_mcmc(emcee.State(walkers, random_state=np.random.RandomState(0).get_state()), 1000)
chain = sampler.get_chain(discard=200, flat=True)

profile = fit.conf_int(0.95, method="profile")
for name, draws in zip(fit.names, chain.T, strict=True):
    low, high = np.percentile(draws, [2.5, 97.5])
    print(f"{name}: sampled {low:.3f} to {high:.3f}, profiled {np.round(profile[name], 3)}")

grid = fit.plot("contours")
for ax, (i, j) in zip(grid, [(0, 1), (0, 2), (1, 2)], strict=True):
    ax.plot(chain[::50, i], chain[::50, j], "k.", markersize=1.5)
grid[0].figure.savefig("posterior.png")
