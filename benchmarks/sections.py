"""The sections of the benchmark pages: the function that measures each, and its method."""

SPEED = {
    "Batches": (
        "batches:run",
        "Simulated curves from `benchmarks/workloads.py`: 200,000 fits, or 10,000 for `peaks`. "
        "NumPy in and out, float64, standard errors included, after compilation. The peers are a "
        "loop over `scipy.optimize.curve_fit` and `jit(vmap(optimistix.LevenbergMarquardt))` at "
        'tolerances of 1e-6, timed on a part of the curves. "As good" is an sse within 1e-5 of '
        "SciPy's or lower. First calls are on all the curves, and include compiling.\n\n"
        "![Speed of fit_many over its peers](speed.png)",
    ),
    "Every option in every entry point": (
        "combinations:run",
        "Seconds for the first call in a new process, and for the second, errors included. The "
        "data are the ion-channel block of Crumb et al., as Johnstone and Mirams tabulated it: "
        "210 groups for `fit_groups`, the hERG channel's 30 for the global fit, and one or two of "
        "those for `fit` and `fit_joint`. The model is a Hill curve from 0 to 100.",
    ),
    "Ways in": (
        "ways:run",
        "50,000 simulated Lorentzians of 41 points, after compilation. Each time is set beside "
        "that of the plain `fit_many` of the same curves. The aim is the most that it should be.",
    ),
    "Models from the field": (
        "ways:field",
        "2,000 simulated curves each, after compilation. SciPy's `least_squares` is timed on 40 of "
        "them, and is given the start even where jaxlsq guesses. It gets deviance residuals for "
        "`lifetime`, and `odeint` for `kinetics`, which jaxlsq gets in diffrax.",
    ),
    "Differential equations": (
        "odes:run",
        "Both tools get the same function, which calls `odeint` at its default tolerances. The "
        "data are simulated, but for STAT5's (Boehm et al., 2014); the single fits are stiff. "
        "`curve_fit` is timed on 12 curves of a batch, and takes differences of 1e-5, without "
        'which it stops early. "Off by" is the greatest distance, in standard errors, from '
        "`curve_fit` around `odeint` at 1e-12. The first call is in a new process.",
    ),
    "Sparse problems": (
        "sparse:run",
        "From `benchmarks/graphs.py`, each in a process of its own. M3500 and sphere2500 are the "
        "public pose graphs, and the rest are simulated. The peer of a graph is GTSAM's "
        "Levenberg-Marquardt at its defaults, and that of its errors is GTSAM's marginals. GTSAM "
        "measures a pose's error by the logarithm of its group, so its least sse differs a little. "
        "The peer of the bundle is a plain loop on SuperLU, with compiled slopes. Each call of "
        "jaxlsq traces the model and finds the rank; the errors are timed apart.",
    ),
    "Priors and likelihoods": (
        "experiments:run",
        "50,000 simulated decays of 32 points, after compilation. Each time is set beside that of "
        "the plain `fit_many` of the same curves. The aim is the most that it should be.",
    ),
    "Errors in x": (
        "experiments:errors_in_x",
        "Simulated decays, after compilation. odrpack gets the same start and weights; in the "
        'batch it is timed on 200 of the curves. "Apart" is the greatest difference between the '
        "two sets of estimates, in standard errors.",
    ),
    "Populations": (
        "populations:run",
        "Simulated, after compilation, errors included. The subjects have an oral dose, 10 points "
        "and two random effects; nlme is timed inside R, if `Rscript` is there. The voxels have 11 "
        "b-values and three random parameters. The aims are 10× faster and 60× the plain batch.",
    ),
    "Hopeless curves": (
        "batches:hopeless",
        "The time of a spoilt batch over that of the clean one.",
    ),
    "Real curves": (
        "batches:real",
        "qPCR amplification curves (Vermeulen data; Ruijter et al., 2013) with a logistic, and a "
        "sarcoma viability screen (Lee et al., doi:10.1038/s44320-023-00004-7) with a bounded Hill "
        'curve on the raw doses. Both tools get the same starts and bounds. "As good" is an sse '
        "within 1e-3 of SciPy's or lower.",
    ),
    "Features": ("features:run", "The ratio is the first time over the second: under 1 is faster."),
    "Regression": ("linear:run", "Simulated designs. The ratio is the peer's time over ours."),
    "Large jobs": (
        "memory:run",
        "Simulated data. The times of the first two include compiling. Peak memory is that of "
        "the whole process, without the pages of the mapped file.",
    ),
    "Networks and wide batches": (
        "wide:run",
        "Simulated data, in float64. The network has two hidden layers of 24 tanh units, and 4,000 "
        "points. Adam takes 5,000 steps of 128 points, as does a jitted optax loop. "
        "Levenberg-Marquardt takes 20 steps; a jitted loop, with a gradient for each example and "
        "Cholesky, runs until its sse is as low, or for 40 steps. "
        "The batches are 2,000 spectra of 400 points, with "
        "12 Gaussians and with 10, errors included. The aim is the most that the ratio should be.",
    ),
}

ACCURACY = {
    "Accuracy": (
        "accuracy:run",
        "NIST's 27 nonlinear problems from both starts, and 26 hard problems from ISIS and CUTEst, "
        "which count as solved within 1e-4 of the best known sse. Default settings. The errors "
        "leave out Lanczos1, whose residuals are below the rounding of its data.",
    ),
    "Verdicts": (
        "survey:run",
        "Simulated curves, 800 for each model: at high and low signal, with and without bounds, "
        "from starts that are off by up to 80% of a parameter's range. SciPy's `least_squares` "
        "judges 100 of them, with exact derivatives. A point is better if it gains a tenth of a "
        "variance, and nearby if it is within three errors. Coverage is of 95% Wald intervals. A "
        "minimum is worse if a fit from the truth finds a better one.",
    ),
    "Profiles and contours": (
        "grids:run",
        "12 simulated curves for each experiment of `benchmarks/scenes.py`. The 95% profile "
        "intervals of two parameters, and their contour, are held to the cost on a grid of 200 by "
        "200 that just holds the region. A miss is a share of the region's extent. The last row is "
        "the ion-channel block of Crumb et al., as Johnstone and Mirams tabulated it, with a Hill "
        "curve from 0 to 100 whose slope has no bounds. There a miss is a share of the end itself, "
        "and four curves of zeros are left out.",
    ),
    "Coverage, tests and derivatives": (
        "calibration:run",
        "The same experiments, fitted from the truth. Coverage is of 95% intervals, over all the "
        "parameters: Wald's of 10,000 curves, and the profile's of 1,000. The aim is 93% to 97%. "
        "The test is `chi2_pvalue` with the noise known, and 4% to 6% of true models should fall "
        "under 0.05. The derivative of 100 fits' estimates along a random change of y is held to "
        "central differences, within 1%.",
    ),
    "Intervals of populations": (
        "populations:intervals",
        "The coverage of 95% Wald intervals in simulated studies of `a*exp(-exp(log_k)*t)`, with "
        "a = 10 shared, log_k drawn from −1 ± 0.9 and a noise of 1. The aim is 93% to 97%. Chance "
        "moves a figure by 0.7% in 1,000 studies, and by 0.9% in 600.",
    ),
    "A diffusion map": (
        "experiments:diffusion",
        "20,000 simulated voxels of a two-exponential (IVIM) signal at 11 b-values, at a "
        "signal-to-noise ratio of 30, fitted within bounds. The priors have the mean and deviation "
        "of the population. The errors are root mean squares against the truth.",
    ),
    "Ready models": (
        "guesses:run",
        "Simulated well-posed curves in arbitrary units, fitted without `p0`. Each has its own x, "
        "but for the last column, which counts four batches of 250 on one x each.",
    ),
}

RELEASE = {
    "Later calls": (
        "release:warm",
        "Both versions run in processes of their own, and take turns. NumPy in and out, float64, "
        "standard errors included, after compilation.",
    ),
    "First calls": (
        "release:first",
        "The wait for a first result in a new process, after imports, with tracing and compiling.",
    ),
}

WITHOUT_A_CARD = {
    "Around a GPU's kernel": (
        "transfers:run",
        "For each of 2 million simulated spots, NumPy in and out, errors included: the bytes that "
        "cross the bus, and the CPU time that the host spends outside the transfers and the "
        "kernel. This needs no card, and is no measure of a card's speed.",
    ),
    "Registers on a GPU": (
        "registers:run",
        "What `ptxas` reports for the kernels of a large batch: the registers of a thread, plus "
        "the bytes of spill stores if there are any. In brackets are those of the stores that lie "
        "in loops over the points; the rest run once in a step. Each is the worse of sm_80 and "
        "sm_90. The last column is the kernel for the few fits that go on to QR. This needs no "
        "card, and is no measure of speed.",
    ),
    "Steps of a GPU's warp": (
        "warps:run",
        "Turns of the solver's loop for 32 fits, counted in an emulator on 3,072 simulated curves; "
        "counts are true Poisson draws. A warp that is not refilled waits for its slowest fit. It "
        "has a queue of 96 fits in an eager chunk and of 512 in a launch of 4 million. A filling "
        "costs about half a turn. This needs no card, and is no measure of speed.",
    ),
}

ON_A_CARD = {
    "Batches": (
        "card:run",
        "The simulated curves of [the CPU's page](benchmarks.md), repeated to 4 million fits, or "
        "200,000 for `peaks`, 20,000 for `uptake` and 10,000 for `lifetime`. NumPy in and out, "
        "standard errors included, after compilation. "
        "Under `jit` the results stay on the card. `jit(vmap(optimistix.LevenbergMarquardt))` runs "
        "on the same card, on a twentieth of the curves, and returns no errors.",
    ),
    "One long curve": (
        "card:long_curve",
        "Three simulated peaks on 100 million points, after compilation.",
    ),
}

PAGES = {
    "benchmarks": ("Benchmarks", SPEED),
    "benchmarks-accuracy": ("Benchmarks of accuracy and coverage", ACCURACY),
    "benchmarks-release": ("Benchmarks beside release 0.2.0", RELEASE),
    "benchmarks-kernels": ("A GPU's kernel, without a card", WITHOUT_A_CARD),
}
GPU_PAGES = {"benchmarks-gpu": ("Benchmarks on a GPU", ON_A_CARD)}

OTHER_PAGES = """This page has speed. Others have [accuracy and coverage](benchmarks-accuracy.md), \
[the last release](benchmarks-release.md),
[a GPU](benchmarks-gpu.md), and \
[what can be counted of its kernel without one](benchmarks-kernels.md)."""

LOSSES = """## Where a peer wins

- **The first fit of a model.** Compiling takes a few tenths of a second, or a few seconds on XLA.
  SciPy does a thousand small fits in that time.
- **One small fit, repeated.** `curve_fit` is faster; see the features table.
- **Pose graphs in three dimensions.** GTSAM is about a fifth faster; see the sparse problems.
- **Black boxes.** Each evaluation calls back into Python, and is slower than in SciPy.
"""
