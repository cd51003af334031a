"""An error bar means what it says: beside bounds, in large fits and in global ones. Simulated."""

import numpy as np
import pytest
from scipy import optimize, stats

import jaxlsq as lsq
import jaxlsq.scipy
from tests.nonlinear.common import BACKENDS, P0, X, curves, decay, decay_jacobian, numpy_decay

Y = curves()


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_nothing_jumps_when_a_bound_is_touched(backend):
    free = lsq.fit(decay, X, Y, P0)
    bounds = {"c": (None, free.params["c"] - 1e-6)}
    one = lsq.fit(decay, X, Y, P0, bounds=bounds, backend=backend)
    for fit in (one, lsq.fit_many(decay, X, [Y], P0, bounds=bounds, backend=backend)[0]):
        assert fit.at_bound["c"] and np.isnan(fit.stderr["c"]) and fit.dof == 29
        np.testing.assert_allclose(fit.errors[:2], free.errors[:2], rtol=1e-4)
        np.testing.assert_allclose(fit.band(X[::9]), free.band(X[::9]), rtol=1e-4)
        assert fit.derive(lambda p: p["c"]).stderr == pytest.approx(free.stderr["c"], rel=1e-4)
        assert fit.aic == pytest.approx(free.aic) and "method='profile'" in fit.summary()


def test_the_scipy_adapter_counts_a_parameter_on_a_bound():
    limits = (-np.inf, [np.inf, np.inf, 3])
    with pytest.warns(optimize.OptimizeWarning, match="bound of c"):
        cov = jaxlsq.scipy.curve_fit(numpy_decay, X, Y, [80, 1, 1], bounds=limits)[1]
    theirs = optimize.curve_fit(numpy_decay, X, Y, [80, 1, 1], bounds=limits, jac=decay_jacobian)[1]
    np.testing.assert_allclose(cov[:2, :2], theirs[:2, :2], rtol=1e-4)


B = np.array([0, 10, 20, 30, 50, 75, 100, 150, 200, 400, 600, 800, 1000.0])


def diffusion(b, s0, f, slow, fast):
    return s0 * (f * np.exp(-b * fast) + (1 - f) * np.exp(-b * slow))


def voxels(ys):
    bounds = {"s0": (0, None), "f": (0, 1), "slow": (0, 5e-3), "fast": (5e-3, 0.2)}
    return lsq.fit_many(diffusion, B, ys, [1000, 0.1, 1e-3, 0.02], bounds=bounds)


def test_intervals_cover_in_voxels_that_end_on_a_bound():
    rng = np.random.default_rng(1)
    truth = rng.uniform([0.05, 7e-4, 0.01], [0.3, 1.6e-3, 0.08], (10_000, 3)).T
    fits = voxels(diffusion(B, 1000, *truth[..., None]) + rng.normal(0, 50, (10_000, 13)))
    low, high = fits.conf_int()["f"]
    chosen = fits.at_bound["fast"] & np.isfinite(high - low)
    assert chosen.sum() > 1000 and np.mean(((low < truth[0]) & (truth[0] < high))[chosen]) > 0.93


def test_criteria_charge_for_every_parameter_that_is_fitted():
    ys = diffusion(B, 1000, 0, 1e-3, 0) + np.random.default_rng(2).normal(0, 20, (2000, 13))
    two, one = voxels(ys), lsq.fit_many(lambda b, a, d: a * np.exp(-b * d), B, ys, [1000, 1e-3])
    gain, good = 13 * np.log(two.sse / one.sse), two.converged
    np.testing.assert_allclose((two.aic - one.aic)[good], gain[good] + 4)
    np.testing.assert_allclose((two.bic - one.bic)[good], gain[good] + 2 * np.log(13))
    assert np.mean(two.bic < one.bic) < 0.1
    held = lsq.fit(decay, X, Y, P0, fixed={"c": 5}, tied={"a": lambda p: 83 * p["k"]})
    assert held.aic == pytest.approx(2 - 2 * held.loglik)


def test_goodness_of_fit():
    fair, tight, loose = (
        lsq.fit(decay, X, Y, P0, sigma=sigma, absolute_sigma=True) for sigma in (2, 0.5, 9)
    )
    assert fair.chi2 == fair.sse and fair.reduced_chi2 == pytest.approx(fair.sse / 29)
    assert fair.chi2_pvalue == pytest.approx(stats.chi2.sf(fair.sse, 29))
    problems = [{f.problem for f in fit.diagnostics().findings} for fit in (fair, tight, loose)]
    assert [found - problems[0] for found in problems[1:]] == [{"misfit"}, {"overstated"}]
    assert "reduced" in tight.summary() and "χ²" in str(tight.diagnostics())
    unknown = lsq.fit(decay, X, Y, P0)
    assert np.isnan([unknown.chi2, unknown.reduced_chi2, unknown.chi2_pvalue]).all()
    assert "χ²" not in unknown.summary()
    line = lsq.ols(X, Y, sigma=2, absolute_sigma=True)
    assert line.chi2 == line.sse and line.diagnostics().findings[1].problem == "misfit"
    counts = lsq.fit_many(
        decay, X, np.random.default_rng(0).poisson(curves(900, noise=0)), P0, loss="poisson"
    )
    np.testing.assert_array_equal(counts.to_frame()["chi2"], counts.cost)
    assert 0.03 < np.mean(counts.chi2_pvalue < 0.05) < 0.08


def test_the_summary_names_strong_correlations():
    x = np.linspace(10, 11, 30)
    fit = lsq.fit(lambda x, a, b: a + b * x, x, x + np.cos(99 * x), [0, 1])
    assert f"Strongly correlated: a with b ({fit.corr[0, 1]:+.3f})" in fit.summary()
    assert "correlated" not in lsq.fit(decay, X, Y, P0).summary()


@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
def test_regressions_and_fits_have_one_rank():
    u, w, e = np.random.default_rng(3).normal(size=(3, 50))
    ranks = []
    for gap in 10.0 ** np.arange(-15, -10):
        design = np.c_[u, u + gap * w]
        fit = lsq.fit(lambda x, c, b: c + x @ b, design, u + e, {"c": 0, "b": np.ones(2)})
        ranks.append((50 - fit.dof, 50 - lsq.ols(design, u + e).dof))
    assert ranks == [(2, 2)] * 3 + [(3, 3)] * 2


# Large problems.


@pytest.fixture
def errors_in_x(monkeypatch):
    """A fit with a true x for each point, and the errors with those eliminated in closed form."""
    monkeypatch.setattr("jaxlsq.solvers.stages.DENSE_PARAMETERS", 50)
    rng, true = np.random.default_rng(0), np.linspace(0, 5, 70)
    x, y = true + rng.normal(0, 0.05, 70), numpy_decay(true, 3, 0.8, 0) + rng.normal(0, 0.02, 70)

    def residual(p):
        return (numpy_decay(p["x"], p["a"], p["k"], p["c"]) - y) / 0.02, (p["x"] - x) / 0.05

    fit = lsq.least_squares(residual, {"a": 2.0, "c": 0, "k": 1.0, "x": x}, fixed={"c": 0})
    a, _, k, at = fit.params.values()
    columns = decay_jacobian(at, a, k, 0)[:, :2].T / np.hypot(0.02, 0.05 * a * k * np.exp(-k * at))
    return fit, np.sqrt(np.diag(np.linalg.inv(columns @ columns.T)) * fit.sse / 68)


@pytest.mark.long
def test_the_covariance_of_a_matrix_free_fit_is_formed_on_request(errors_in_x):
    fit, expected = errors_in_x
    assert fit.cov_root is None
    np.testing.assert_allclose([fit.stderr["a"], fit.stderr["k"]], expected, rtol=1e-6)
    assert fit.cov.shape == (73, 73) and f"{expected[0]:.4g}" in fit.summary()
    assert np.diff(fit.conf_int()["k"]) == pytest.approx(2 * stats.t.isf(0.025, 68) * expected[1])


@pytest.mark.long
def test_beyond_memory_the_errors_asked_for_are_solved_for(errors_in_x, monkeypatch):
    monkeypatch.setattr("jaxlsq.results.fit.covariance.memory_for_matrices", lambda: 1000)
    fit, expected = errors_in_x
    np.testing.assert_allclose([fit.stderr["a"], fit.stderr["k"]], expected, rtol=1e-6)
    assert fit.stderr["c"] == 0 and fit.stderr["x"].shape == (70,)
    assert fit.derive(lambda p: 2 * p["a"]).stderr == pytest.approx(2 * expected[0])
    assert "when you ask" in fit.summary()
    with pytest.raises(ValueError, match="Ask for the errors that you need"):
        _ = fit.cov


@pytest.mark.long
@pytest.mark.parametrize("size", [3, 40])
def test_fewer_equations_than_unknowns(size):
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.least_squares(lambda p: np.stack([p @ p - 4, p[0] - 1]), np.ones(size))
    assert fit.params @ fit.params == pytest.approx(4) and fit.params[0] == pytest.approx(1)
    assert not fit.identified[1:].any()


# Global fits.


@pytest.mark.long
def test_the_bias_of_a_global_fit_is_in_its_errors():
    t = np.linspace(0, 10, 32)
    counts = np.random.default_rng(0).poisson(numpy_decay(t, 20, 0.6, 0.02), (1500, 32))
    options = {"loss": "poisson", "bounds": {"c": (0, None)}}
    fit = lsq.fit_many(decay, t, counts, [20, 0.5, 0.1], shared="k", **options)
    miss, plain = abs(fit.shared.params["k"] - 0.6), np.linalg.norm(fit.cov_root[0, 1, :3])
    assert 4 * plain < miss < 3 * fit.shared.stderr["k"] < 10 * miss
    assert "Sharing c too" in fit.summary()
    unbounded = lsq.fit_many(decay, t, counts, [20, 0.5, 0.1], shared="k", loss="poisson").shared
    assert abs(unbounded.params["k"] - 0.6) < 3 * unbounded.stderr["k"]
    cured = lsq.fit_many(decay, t, counts, [20, 0.5, 0.1], shared=["k", "c"], **options)
    assert abs(cured.shared.params["k"] - 0.6) < 3 * cured.shared.stderr["k"] < miss


@pytest.mark.long
def test_profiles_of_a_global_fit_are_those_of_one_large_fit():
    ys = curves(3, noise=12)
    fit = lsq.fit_many(decay, X, ys, P0, shared="k")
    start = {"a": np.full((3, 1), 80.0), "k": 1, "c": np.ones((3, 1))}
    expected = lsq.fit(decay, X, ys, start).conf_int(method="profile")
    for name, ends in fit.conf_int(method="profile").items():
        np.testing.assert_allclose(
            ends, np.broadcast_to(np.reshape(expected[name], (2, -1)), (2, 3)), 1e-3, 1e-3
        )
    with pytest.raises(ValueError, match="whole of a global fit"):
        fit[0].conf_int(method="profile")


@pytest.mark.long
def test_refitted_intervals_of_many_curves_are_near_walds():
    fit = lsq.fit_many(decay, X, curves(20), P0, shared="k")
    for options, rtol in (
        ({"method": "profile"}, 0.02),
        ({"method": "bootstrap", "samples": 400}, 0.25),
    ):
        for name, (low, high) in fit.conf_int(**options).items():
            wald = np.diff(fit.conf_int()[name], axis=0)[0]
            np.testing.assert_allclose(np.median(high - low), np.median(wald), rtol)
            assert ((low < fit.params[name]) & (fit.params[name] < high)).all()


def test_a_sigmoid_that_runs_off_has_no_error_of_zero():
    """Simulated shallow curves. In some, two columns are all but dependent and a third is."""

    def sigmoid(x, low, high, middle, slope):
        return low + (high - low) / (1 + np.exp(slope * (middle - x)))

    x = np.linspace(-4, 4, 10)
    ys = sigmoid(x, 0, 1, 0, 0.2) + np.random.default_rng(0).normal(0, 0.05, (1000, 10))
    fits = lsq.fit_many(sigmoid, x, ys, [0, 1, 0, 1])
    assert np.isinf(fits.errors).any()
    assert not (fits.errors == 0).any()
