"""Converged means a minimum: silent slopes, columns of rounding, corners, and means of zero.

The data are simulated, but for the powder pattern.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxlsq as lsq
import jaxlsq.scipy
from benchmarks import datasets, survey
from jaxlsq.backends.fused.cpu import kernel as cpu
from tests.nonlinear.common import BACKENDS, P0, X, curves, decay, numpy_decay
from tests.reference import needs_data


def least_sse(model, x, y, start, **options):
    tight = {"jac": "3-point", "x_scale": "jac", "xtol": 1e-14, "ftol": 1e-14}
    found = optimize.least_squares(lambda p: model(x, *p) - y, start, **tight, **options)
    return 2 * found.cost


def noise(size, shape, seed=0):
    return np.random.default_rng(seed).normal(0, size, shape)


def sse_by_every_entry_point(model, x, y, start, bounds=None):
    names = lsq.fit(model, x, y, start, bounds=bounds).names
    limits = np.transpose([(bounds or {}).get(name, (-np.inf, np.inf)) for name in names])
    yield from (lsq.fit(model, x, y, start, bounds=bounds, backend=b).sse for b in BACKENDS)
    yield lsq.fit_many(model, x, [y] * 2, start, bounds=bounds).sse[1]
    found = jaxlsq.scipy.curve_fit(model, x, y, start, bounds=limits)[0]
    yield np.sum((model(x, *found) - y) ** 2)
    with jax.enable_x64(True):
        yield float(jax.jit(lambda y: lsq.fit(model, x, y, start, bounds=bounds).sse)(y))


@pytest.mark.long
@needs_data
def test_a_voigt_leaves_the_width_of_zero_at_which_its_slope_vanishes():
    x, y, sigma = np.loadtxt(datasets.DATA / "field/powder_hrpt_lbco.xye").T
    x, y, sigma = (column[abs(x - 140.95) < 6] for column in (x, y, sigma))
    widths = np.meshgrid(*[[0.05, 0.1, 0.2, 0.5, 1]] * 2)
    start = [1200, 140.95, *map(np.ravel, widths), 170]
    fits = lsq.fit_many(lsq.models.voigt + lsq.models.constant, x, [y] * 25, start, sigma=sigma)
    np.testing.assert_allclose(fits.sse, 271.156, rtol=1e-5)


def blurred(x, a, blur):
    return a * np.exp(-(x**2) / (1 + blur**2))


@pytest.mark.long
def test_a_parameter_in_which_the_model_is_even_leaves_zero():
    y = blurred(X, 3, 0.8) + noise(0.02, 32)
    found = list(sse_by_every_entry_point(blurred, X, y, [1.0, 0.0]))
    np.testing.assert_allclose(found, least_sse(blurred, X, y, [3, 0.8]), rtol=1e-6)


def test_one_that_belongs_at_zero_is_on_its_bound_and_in_the_others_errors():
    y = 3 * np.exp(-(X**2) / 0.9) + noise(0.02, 32)
    fit = lsq.fit(blurred, X, y, [1, 0.5], bounds={"blur": (0, None)})
    squared = lsq.fit(
        lambda x, a, v: a * np.exp(-(x**2) / (1 + v)), X, y, [1, 0.5], bounds={"v": (0, None)}
    )
    assert fit.at_bound["blur"] and fit.identified["blur"] and fit.dof == 30
    np.testing.assert_allclose(fit.errors, squared.errors, rtol=1e-3)


def wave(x, a, f, phase, level):
    return a * np.sin(2 * np.pi * f * x + phase) + level


@pytest.mark.parametrize("phase", [-1.5, -2.2, 4.0])
def test_an_amplitude_that_is_driven_to_zero_comes_back(phase):
    x = np.linspace(-3, 3, 25)
    y = wave(x, 0.2, 0.16, 1.2, 0.5) + noise(0.02, 25)
    fit = lsq.fit(wave, x, y, [0.4, 0.16, phase, 0.5], bounds={"a": (0, None)})
    assert fit.sse == pytest.approx(least_sse(wave, x, y, [0.2, 0.16, 1.2, 0.5]), rel=1e-8)


def step(x, edge, low, high):
    return np.where(x > edge, high, low)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1.7e9, 60), (0, 1e-9)])
def test_a_step_is_found_and_its_place_is_known_to_a_point(origin, unit):
    places = np.arange(150.0)
    ys = step(places, np.array([[17.5], [60.5], [131.5]]), 2, 7) + noise(0.3, (3, 150))
    fits = lsq.fit_many(step, origin + unit * places, ys, [origin + unit * 100.3, 1, 5])
    for y, sse in zip(ys, fits.sse, strict=True):
        splits = (i * y[:i].var() + (150 - i) * y[i:].var() for i in range(1, 150))
        assert sse == pytest.approx(min(splits), rel=1e-6)
    assert ((0.5 < fits.stderr["edge"] / unit) & (fits.stderr["edge"] / unit < 3)).all()


@pytest.mark.parametrize("start", [[1, 0.1], [1, 0.01], [100, 0.05], [1, -0.01]])
def test_growth_on_calendar_years(start):
    years = np.arange(1985, 2025.0)
    y = 50 * np.exp(0.03 * (years - 1985)) * (1 + noise(0.02, 40))

    def growth(t, a, k):
        return a * np.exp(k * t)

    expected = least_sse(growth, years - 2005, y, [90, 0.03])
    assert lsq.fit(growth, years, y, start).sse == pytest.approx(expected, rel=1e-8)


@pytest.mark.cpu
def test_clean_fits_are_not_probed(monkeypatch):
    stages, call = [], cpu.CpuKernel.__call__

    def spy(kernel, *args):
        stages.append(kernel.spec.program.task)
        call(kernel, *args)

    monkeypatch.setattr(cpu.CpuKernel, "__call__", spy)
    lsq.fit(decay, X, curves(), P0, bounds={"c": (None, 3)})
    lsq.fit_many(decay, X, np.round(abs(curves(9))), P0, loss="poisson")
    assert [stage.probes for stage in stages] == [False, False]


def ellipse(grid, height, u0, v0, long, short, angle):
    u, v = grid[0] - u0, grid[1] - v0
    along, across = u * np.cos(angle) + v * np.sin(angle), v * np.cos(angle) - u * np.sin(angle)
    return height * np.exp(-((along / long) ** 2 + (across / short) ** 2) / 2)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_angle_of_a_round_start_is_not_flung(dtype):
    grid = np.indices((13, 13), float).reshape(2, -1)
    truths = [[10, 6.2, 6, 2.8, 1.2, angle] for angle in np.linspace(0, 3, 12)]
    ys = np.array([ellipse(grid, *p) for p in truths]) + noise(0.1, (12, 169))
    fits = lsq.fit_many(ellipse, grid, ys, [8, 6, 6, 2, 2, 0.7], dtype=dtype)
    expected = [least_sse(ellipse, grid, y, p) for y, p in zip(ys, truths, strict=True)]
    np.testing.assert_allclose(fits.sse, expected, rtol=1e-4)
    assert (abs(fits.params["angle"]) < 1000).all()


def test_a_slope_that_overflows_before_the_value_does():
    def tailed(x, area, center, width, tau):
        edge = special.erfc((center + width**2 / tau - x) / (width * 2**0.5))
        return area / (2 * tau) * np.exp((center - x) / tau + (width / tau) ** 2 / 2) * edge

    def stable(x, area, center, width, tau):
        return area * stats.exponnorm.pdf(x, tau / width, center, width)

    x, truth = np.linspace(0, 60, 601), [10, 40, 0.3, 0.0575]
    y = stable(x, *truth) + noise(0.002, 601, seed=8)
    values, cov = optimize.curve_fit(stable, x, y, truth, xtol=1e-14, ftol=1e-14)
    start = [8, 39.8, 0.4, 0.3]
    for fit in (lsq.fit(tailed, x, y, start), lsq.fit_many(tailed, x, [y], start)[0]):
        np.testing.assert_allclose(fit.values, values, rtol=1e-5)
        np.testing.assert_allclose(fit.errors, np.sqrt(np.diag(cov)), rtol=1e-3)


@pytest.mark.long
def test_a_batch_reaches_a_corner_on_a_sampled_x():
    def hinge(x, a, b, join):
        return a + b * np.minimum(x, join)

    x = np.repeat(np.arange(0, 241.0, 30), 3)
    ys = hinge(x, 4, 0.05, 120) + noise(0.4, (200, 27))
    fits = lsq.fit_many(hinge, x, ys, [3, 0.04, 100])
    alone = [lsq.fit(hinge, x, y, [3, 0.04, 100]).sse for y in ys]
    assert fits.converged.all() and np.sum(abs(fits.params["join"] - 120) < 0.01) > 10
    np.testing.assert_allclose(fits.sse, alone, rtol=1e-5)


# Counts.


def least_deviance(model, x, y, start):
    """By SLSQP, with the constraint that no mean is negative."""

    def deviance(p):
        mean = np.maximum(model(x, *p), 1e-300)
        return 2 * np.sum(model(x, *p) - y + special.xlogy(y, y) - special.xlogy(y, mean))

    constraint = {"type": "ineq", "fun": lambda p: model(x, *p)}
    found = optimize.minimize(deviance, start, method="SLSQP", constraints=constraint, tol=1e-12)
    # It may end a little outside, which gains up to this much.
    return found.fun + 2 * len(x) * max(-model(x, *found.x).min(), 0)


def on_a_slope(x, height, center, width, level, slope):
    return height * np.exp(-0.5 * ((x - center) / width) ** 2) + level + slope * x


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("model", "x", "truth"),
    [
        (numpy_decay, np.linspace(0, 10, 64), [200, 1, 0]),
        (on_a_slope, np.arange(60.0), [40, 30, 3, 0.1, 0]),
    ],
)
def test_no_mean_is_negative_and_no_bound_is_needed(model, x, truth, backend):
    counts = np.random.default_rng(0).poisson(model(x, *truth), (200, len(x)))
    start = np.multiply(truth, 0.95) + np.eye(len(truth))[-1 - (len(truth) > 3)] * 0.2
    fits = lsq.fit_many(model, x, counts, start, loss="poisson", backend=backend)
    lowest = model(x, *fits.values.T[..., None]).min(axis=1)
    assert fits.converged.all() and lowest.min() > -1e-6 and np.sum(lowest < 1e-6) > 20
    for i in np.flatnonzero(lowest < 1e-6)[:6]:
        assert fits.cost[i] < least_deviance(model, x, counts[i], start) + 1e-4


def line(x, a, b):
    return a + b * x


def test_errors_at_a_mean_of_zero_cover_the_truth():
    x = np.linspace(0, 1, 20)
    counts = np.random.default_rng(0).poisson(line(x, 0.1, 10), (2000, 20))
    fits = lsq.fit_many(line, x, counts, [1, 5], loss="poisson")
    scatter = fits.values.std(axis=0)
    assert np.mean(fits.params["a"] < 1e-6) > 0.4
    assert (fits.errors > scatter / 2).all() and (np.median(fits.errors, 0) < 2 * scatter).all()
    # No counts in n bins put a constant within about 1/n of zero.
    empty = lsq.fit(lambda x, c: c + 0 * x, x, np.zeros(20), [1], loss="poisson")
    assert abs(empty.values[0]) < 1e-6 and 1 < 20 * empty.errors[0] < 1.6


@pytest.mark.long
def test_the_derivative_of_a_fit_that_leans_on_zero():
    """With a held at zero by the first bin, b is Σy/Σx."""
    x = np.linspace(0, 1, 20)
    counts = np.floor(np.maximum(12 * x - 2, 0))

    def slope(y):
        return lsq.fit(line, x, y, [1.0, 5.0], loss="poisson").params["b"]

    with jax.enable_x64(True):
        value, gradient = jax.device_get(jax.value_and_grad(slope)(jnp.asarray(counts)))
    assert value == pytest.approx(counts.sum() / x.sum(), rel=1e-6)
    np.testing.assert_allclose(gradient[counts > 0], 1 / x.sum(), rtol=1e-5)


def peak(x, height, center, width):
    return height * np.exp(-0.5 * ((x - center) / width) ** 2)


def test_a_stray_count_where_the_start_underflows():
    x = np.arange(256.0)
    ys = np.random.default_rng(2).poisson(peak(x, 30, 100, 3), (2, 256))
    ys[0, 240] = ys[1, 250] = 1
    mean = ys @ x / ys.sum(axis=1)
    spread = np.sqrt(ys @ x**2 / ys.sum(axis=1) - mean**2)
    fits = lsq.fit_many(peak, x, ys, [25, 100, 3], loss="poisson")
    np.testing.assert_allclose(fits.values[:, 1:], np.c_[mean, spread], rtol=1e-4)
    # No mean can reach a count here, and that is no fit.
    held = lsq.fit_many(
        peak, x, ys, [25, 100, 3], loss="poisson", bounds={"width": (1, 3), "center": (90, 110)}
    )
    assert (held.status == lsq.Status.NON_FINITE).all()


@pytest.mark.long
@pytest.mark.parametrize("name", ["dose", "voigt + line"])
def test_a_small_survey(name):
    row = survey.measure(name, curves=100, judged=5)
    assert row["a nearby point is better"] == 0
    assert 90 < float(row["coverage, high signal"][:-1]) < 99


# Folds, saddles and aliases.

T = np.linspace(0, 10, 40)


@pytest.mark.long
def test_a_fold_with_no_bound_leaves_the_others_their_errors():
    ys = 3 * np.exp(-(X**2) / 0.97) + noise(0.03, (300, 32))
    fits = lsq.fit_many(blurred, X, ys, [1, 0.5])
    assert fits.converged.all() and np.mean(abs(fits.params["blur"]) < 1e-3) > 0.5
    assert (abs(fits.stderr["a"] / fits.params["a"].std() - 1.1) < 0.6).all()
    one = lsq.fit(
        blurred, X, ys[np.argmin(abs(fits.params["blur"]))], [1, 0.5], bounds={"blur": (0, None)}
    )
    np.testing.assert_allclose(one.conf_int(method="profile")["a"], one.conf_int()["a"], atol=0.015)


def test_a_column_that_has_shrunk_since_a_poor_start_is_no_fold():
    def diluted(t, volume, k, c):
        return 1e8 / volume * jnp.exp(-k * t) + c

    y = diluted(T / 2, 1e6, 1, 4) + noise(2, len(T))
    near, far = (lsq.fit(diluted, T / 2, y, [volume, 0.5, 1]) for volume in (1e6, 1e3))
    np.testing.assert_allclose(far.errors, near.errors, 1e-3)


@pytest.mark.long
def test_a_voigt_of_a_pure_lorentzian_converges():
    def voigt(x, area, sigma, gamma):
        return area * special.voigt_profile(x - 5, sigma, gamma)

    ys = voigt(T, 3, 0, 1) + noise(0.01, (100, 40))
    fits = lsq.fit_many(voigt, T, ys, [1, 0.5, 0.7])
    lorentzians = lsq.fit_many(lambda x, a, g: a * g / np.pi / (g**2 + (x - 5) ** 2), T, ys, [1, 1])
    assert fits.converged.all() and (fits.sse < lorentzians.sse * (1 + 1e-3)).all()


@pytest.mark.parametrize(
    ("model", "truth", "start"),
    [
        (lambda x, a, w: a * np.cos(w * x), [2, 0.5], [1, 0]),
        (lambda x, a, w, c: c + a * np.sin(w * x), [1, 0.3, 1], [0, 0, 1]),
        (lambda x, a, k, c: c + a**2 * (1 - np.exp(-k * x)), [1.4, 0.5, 1], [0, 0, 0]),
    ],
)
def test_starts_of_zero(model, truth, start):
    fit = lsq.fit(model, T, model(T, *truth) + noise(0.05, 40), start)
    np.testing.assert_allclose(abs(fit.values), truth, rtol=0.1)


@pytest.mark.long
def test_a_skewed_peak_does_not_rest_on_its_inflection():
    """At no skew the place and the width stand in for it, so the cost is flat to second order."""

    def peak(x, area, place, width, skew):
        return area * stats.skewnorm.pdf(x, skew, place, width)

    x, truth = np.linspace(-5, 5, 200), [10, 1, 1.5, -3]
    y = peak(x, *truth) + noise(0.02, 200)
    best = optimize.least_squares(lambda p: peak(x, *p) - y, truth)
    assert lsq.fit(peak, x, y, [10, 0, 1, 0.5]).sse == pytest.approx(2 * best.cost, rel=1e-6)


def test_places_of_steps_that_make_up_for_each_other_are_undetermined():
    y = step(T, 5, 1, 3) + noise(0.3, 40)
    with pytest.warns(lsq.UndeterminedWarning, match="u, v"):
        lsq.fit(lambda x, u, v, low, high: step(x, u + v, low, high), T, y, [2, 2, 1, 2])
    fit = lsq.fit(step, T, y, [4, 1, 2])
    np.testing.assert_allclose(fit.conf_int(method="profile")["edge"], T[19:21], rtol=1e-5)
    low, high = fit.conf_int(method="bootstrap", samples=100)["edge"]
    assert low < T[19] and T[20] < high


@pytest.mark.long
@pytest.mark.parametrize("start", [{"a": 1, "blur": 0}, {"a": 1, "blur": np.array([0.0, 1, 1])}])
def test_a_global_fit_is_probed(start):
    ys = blurred(X, 3, 1.5) + noise(0.02, (3, 32))
    fits = lsq.fit_many(blurred, X, ys, start, shared="a" if np.ndim(start["blur"]) else "blur")
    np.testing.assert_allclose(abs(fits.values), [[3, 1.5]] * 3, rtol=0.03)


@pytest.mark.long
def test_a_matrix_free_fit_is_probed(monkeypatch):
    monkeypatch.setattr("jaxlsq.solvers.stages.DENSE_PARAMETERS", 35)
    fit = lsq.least_squares(lambda p: (p**2 - 1, p**2 - 1.1), np.r_[0, np.full(40, 2.0)])
    np.testing.assert_allclose(fit.params**2, 1.05)


@pytest.mark.long
def test_a_parameter_in_a_corner_has_no_derivative():
    def corner(y):
        return lsq.fit(lambda x, a, at, c: c + a * abs(x - at), T, y, [1.0, 4.0, 1.0]).params["at"]

    # A point below the corner draws it to its own x.
    ys = 1 + abs(T - T[20]) - 2 * (T == T[20]) + noise(0.5, (100, 40))
    with jax.enable_x64(True):
        at, slopes = jax.device_get(jax.vmap(jax.value_and_grad(corner))(ys))
    is_held = abs(at - T[20]) < 1e-7
    assert is_held.sum() > 2 and not slopes[is_held].any()
