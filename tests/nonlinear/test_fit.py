"""`fit` and `least_squares`: options, statistics, failure and bad input."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

import jaxlsq as lsq
from benchmarks.datasets import DATA
from tests.nonlinear.common import (
    P0,
    TRUTH,
    X,
    assert_agrees,
    curves,
    decay,
    decay_jacobian,
    numpy_decay,
    scipy_fit,
)
from tests.reference import needs_data

Y = curves()


def test_statistics_match_their_formulas():
    fit = lsq.fit(decay, X, Y, P0)
    assert_agrees(fit, scipy_fit(Y))
    assert (fit.names, fit.status, fit.n_obs, fit.dof) == (
        ("a", "k", "c"),
        lsq.Status.CONVERGED,
        32,
        29,
    )
    residuals, jacobian = Y - numpy_decay(X, *fit.values), decay_jacobian(X, *fit.values)
    sse = residuals @ residuals
    np.testing.assert_allclose(fit.residuals, residuals, atol=1e-12)
    np.testing.assert_allclose(fit.cov, np.linalg.inv(jacobian.T @ jacobian) * sse / 29)
    assert fit.r2 == pytest.approx(1 - sse / (32 * Y.var()), rel=1e-12)
    loglik = scipy.stats.norm.logpdf(residuals, scale=np.sqrt(sse / 32)).sum()
    assert (fit.loglik, fit.aic) == pytest.approx((loglik, 6 - 2 * loglik))
    assert fit.pvalues["c"] == pytest.approx(
        2 * scipy.stats.t.sf(fit.params["c"] / fit.stderr["c"], 29)
    )
    assert fit.f_pvalue == pytest.approx(
        scipy.stats.f.sf((32 * Y.var() - sse) / 2 / (sse / 29), 2, 29)
    )
    assert fit.conf_int(0.9)["k"] == pytest.approx(
        scipy.stats.t.interval(0.9, 29, fit.params["k"], fit.stderr["k"])
    )
    assert type(fit.params["k"]) is np.float64


@pytest.mark.parametrize("seed", range(10))
def test_invariances(seed):
    rng, y = np.random.default_rng(seed), curves(seed=seed)
    base = lsq.fit(decay, X, y, P0)
    order = rng.permutation(32)
    assert_agrees(lsq.fit(decay, X[order], y[order], P0), (base.values, base.errors), 1e-9)
    wide = {name: (value - 1 - 50 * abs(value), None) for name, value in P0.items()}
    assert_agrees(lsq.fit(decay, X, y, P0, bounds=wide), (base.values, base.errors), 1e-9)

    y_unit, x_unit = 10 ** rng.uniform(-12, 12, 2)
    units = np.array([y_unit, 1 / x_unit, y_unit])
    scaled = lsq.fit(decay, X * x_unit, y * y_unit, units * [*P0.values()])
    assert_agrees(scaled, (base.values * units, base.errors * units), 1e-9)

    raised = lsq.fit(decay, X, y + 1e11, P0 | {"c": 1e11})
    assert np.all(abs(raised.values - [0, 0, 1e11] - base.values) < 1e-3 * base.errors)
    np.testing.assert_allclose(raised.errors, base.errors, rtol=1e-3)

    counts = np.r_[2, 0, np.ones(30, int)][order]
    weighted = lsq.fit(decay, X, y, P0, weights=counts)
    np.testing.assert_allclose(
        weighted.values, lsq.fit(decay, X.repeat(counts), y.repeat(counts), P0).values, 1e-9
    )
    assert weighted.n_obs == 31


@pytest.mark.parametrize("seed", range(10))
def test_bounds_give_the_constrained_optimum(seed):
    y, limits = curves(seed=seed), np.random.default_rng(seed).uniform([85, 1.0, 2], [110, 1.4, 8])
    fit = lsq.fit(
        decay, X, y, P0, bounds={name: (0, high) for name, high in zip(P0, limits, strict=True)}
    )
    np.testing.assert_allclose(fit.values, scipy_fit(y, bounds=(0, limits))[0], rtol=1e-6)
    pinned = fit.values == limits
    assert list(fit.at_bound.values()) == list(pinned) == list(np.isnan(fit.errors))


def test_fixed_and_tied():
    fixed = lsq.fit(decay, X, Y, (80, 1), fixed={"c": 5})
    values, cov = scipy.optimize.curve_fit(lambda x, a, k: numpy_decay(x, a, k, 5), X, Y, (80, 1))
    assert_agrees(fixed, ([*values, 5], [*np.sqrt(np.diag(cov)), 0]), 1e-5)
    assert fixed.dof == 30
    tied = lsq.fit(decay, X, Y, P0, tied={"c": lambda p: p["a"] / 20})
    values, cov = scipy.optimize.curve_fit(
        lambda x, a, k: numpy_decay(x, a, k, a / 20), X, Y, (80, 1)
    )
    assert_agrees(
        tied, ([*values, values[0] / 20], [*np.sqrt(np.diag(cov)), np.sqrt(cov[0, 0]) / 20]), 1e-5
    )
    np.testing.assert_allclose(tied.predict(X[:3]), numpy_decay(X[:3], *tied.values))
    with pytest.raises(ValueError, match="circle: k -> c -> k"):
        lsq.fit(decay, X, Y, P0, tied={"c": lambda p: p["k"], "k": lambda p: p["c"]})


def test_correlated_errors_and_gaps():
    cov = 4 * 0.6 ** abs(np.subtract.outer(np.arange(32), np.arange(32)))
    kept = np.arange(32) != 7
    fit = lsq.fit(decay, X, np.where(kept, Y, np.nan), P0, y_cov=cov, missing="omit")
    assert_agrees(fit, scipy_fit(Y[kept], X[kept], sigma=cov[kept][:, kept]))
    assert "omitted" in fit.summary()


def test_a_gap_does_not_shift_a_convolution():
    kernel = np.array([0.5, 0.3, 0.2])

    def blurred(x, a, k, c):
        return np.convolve(a * np.exp(-k * x), kernel)[: len(x)] + c

    y = blurred(X[:25], **TRUTH)
    y[3] = np.nan
    assert lsq.fit(blurred, X[:25], y, P0, missing="omit").params == pytest.approx(TRUTH)


@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
def test_an_optimum_at_infinity_is_undetermined():
    fit = lsq.fit(decay, X, np.r_[50, -1, np.resize([0.5, -0.5], 30)], P0)
    assert fit.identified == {"a": True, "k": False, "c": True}
    assert np.isinf(fit.derive(lambda p: 1 / p["k"]).stderr)
    assert not lsq.fit(decay, X, np.full(32, 3.0), P0).identified["k"]


@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
def test_a_start_that_is_far_too_small():
    assert lsq.fit(decay, X, numpy_decay(X, 5e5, 0.01, 15)).values == pytest.approx(
        [5e5, 0.01, 15], 1e-6
    )
    assert not lsq.fit(decay, X, np.full(32, 3.0), (1e-16, 1, 3), check=False).identified["k"]


def test_data_that_are_all_zero():
    with pytest.warns(lsq.UndeterminedWarning, match="determine k"):
        fit = lsq.fit(lambda x, k: 100 / (1 + jnp.exp(k - x)), X, 0 * X, [1])
    assert fit.steps < 100


def test_a_minimum_at_a_corner_converges():
    def hinge(x, a, b, x0):
        return a + b * jnp.maximum(x - x0, 0)

    y = 1 + 2 * np.maximum(X - X[12], 0) - 0.5 * (np.arange(32) == 12)
    fit = lsq.fit(hinge, X, y, (0, 1, 1.0))
    design = np.stack([np.ones(32), np.maximum(X - X[12], 0)], axis=1)
    assert fit.sse == pytest.approx(np.linalg.lstsq(design, y)[1][0], rel=1e-4)


@pytest.mark.long
@needs_data
def test_a_corner_that_moves_is_let_go():
    """Photon counts on a shifted instrument response: the interpolation has a corner a channel."""
    counts, response = (
        np.loadtxt(DATA / "field" / f"tcspc_{name}.txt", skiprows=10)[:, 1]
        for name in ("Atto550_DNA", "irf")
    )
    t, window = np.arange(len(counts)) * 0.02743484, slice(201, 3894)

    def model(t, a1, tau1, a2, tau2, shift, background):
        shifted = np.interp(t - shift, t, response / response.sum())
        decays = a1 * np.exp(-t / tau1) + a2 * np.exp(-t / tau2)
        return (
            np.fft.irfft(np.fft.rfft(shifted, 8192) * np.fft.rfft(decays, 8192))[window]
            + background
        )

    def deviances(p):
        y, mean = counts[window], model(t, *p)
        return np.sign(y - mean) * np.sqrt(2 * abs(mean - y + scipy.special.xlogy(y, y / mean)))

    fit = lsq.fit(model, t, counts[window], (5e3, 1, 5e3, 4, 0, 1), loss="poisson")
    polished = scipy.optimize.least_squares(deviances, fit.values, x_scale="jac")
    assert fit.cost == pytest.approx(2 * polished.cost, abs=1e-3)
    # The model misses the background before the pulse, so scoring alone takes 278 steps.
    assert fit.steps < 100


def test_a_long_curve_is_taken_in_blocks():
    x = np.linspace(0, 5, 70_001)
    y = curves(x=x)
    assert_agrees(lsq.fit(decay, x, y, P0, sigma=1 + x), scipy_fit(y, x, sigma=1 + x))


def test_step_limit_raises_with_the_attempt():
    with pytest.raises(lsq.ConvergenceError, match="MAX_STEPS after 2 steps") as caught:
        lsq.fit(decay, X, Y, P0, max_steps=2)
    attempt = pickle.loads(pickle.dumps(caught.value)).fit
    assert np.isnan(attempt.values).all()
    assert attempt.last_params["a"] == pytest.approx(100, rel=0.1)
    assert "FAILED" in attempt.summary()


def test_least_squares_keeps_the_structure_and_its_args():
    seen = []

    def residual(p, data, label):
        seen.append(label)
        return {
            "fit": p["size"][0] * jnp.exp(-p["rate"]["k"] * data["x"]) + p["size"][1] - data["y"]
        }

    start = {"size": np.array([80, 1]), "rate": {"k": 1}}
    fit = lsq.least_squares(residual, start, args=({"x": X, "y": Y}, "text"))
    values, errors = (a[[0, 2, 1]] for a in scipy_fit(Y))
    assert_agrees(fit, (values, errors))
    assert fit.names == ("size[0]", "size[1]", "rate.k")
    assert fit.stderr["rate"]["k"] == pytest.approx(errors[2])
    assert set(seen) == {"text"}
    held = lsq.least_squares(
        residual, start, ({"x": X, "y": Y}, ""), fixed={"size[1]": 5}, bounds={"rate": (0, 1.1)}
    )
    assert (held.params["size"][1], held.params["rate"]["k"]) == (5, 1.1)


def test_a_root_is_found_exactly():
    fit = lsq.least_squares(lambda p: np.array([10 * (p[1] - p[0] ** 2), 1 - p[0]]), [-1.2, 1])
    assert fit.params == pytest.approx([1, 1], rel=1e-14)


def test_result_is_a_snapshot():
    x, y, offset = X.copy(), Y.copy(), np.zeros(32)
    fit = lsq.fit(lambda x, a, k, c: decay(x, a, k, c) + offset, x, y, P0)
    assert (x == X).all() and (y == Y).all()
    before = fit.residuals
    x[:], y[:], offset[:] = 0, 0, 9
    for twin in (fit, pickle.loads(pickle.dumps(fit))):
        np.testing.assert_array_equal(twin.residuals, before)
        np.testing.assert_allclose(twin.predict(X), Y - before)
    with pytest.raises(ValueError, match="read-only"):
        fit.values[0] = 0


def test_a_model_that_has_changed_beyond_the_snapshot_is_refused():
    class Settings:
        offset = 0.0

    fit = lsq.fit(
        lambda x, a, k, c: decay(x, a, k, c) + Settings.offset * np.ones(len(x)), X, Y, P0
    )
    Settings.offset = 1.0
    with pytest.raises(RuntimeError, match="changed since the fit"):
        fit.predict(X)


def test_a_misfit_made_of_rounding_is_no_answer():
    t = 1.7e9 + 5e4 * X
    start = np.polynomial.Polynomial.fit(t, Y, 4).convert().coef[::-1]
    with pytest.raises(lsq.ConvergenceError, match="subtract an origin"):
        lsq.fit(lambda x, c: jnp.polyval(c, x), t, Y, {"c": start})


def test_names_stay_text():
    fit = lsq.fit(lambda x, *p: decay(x, *p), X, Y, {"<b>": 80, "k": 1, "c": 1})
    assert "&lt;b&gt;" in fit._repr_html_()
    assert fit.to_frame().loc["<b>", "estimate"] == fit.params["<b>"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:-1]}, r"y has shape \(31,\), but the model returns shape \(32,\)"),
        ({"x": [], "y": []}, "y is empty"),
        ({"x": X[:2], "y": Y[:2]}, "2 usable points, fewer than the 3"),
        ({"weights": np.arange(32) < 2}, "2 usable points"),
        ({"y": np.where(X == X[3], np.nan, Y)}, "y is NaN at row 3"),
        ({"x": np.where(X == X[3], np.nan, X)}, "x is NaN at row 3"),
        ({"y": np.where(X == X[3], np.inf, Y)}, "y is infinite at row 3"),
        ({"y": ["one"] * 32}, "y must be.*text"),
        ({"x": np.arange(32).astype("M8[D]")}, "x must be.*dates"),
        ({"p0": P0 | {"kk": 1}}, "p0 names 'kk'.*Did you mean 'k'"),
        ({"p0": {"a": 1}}, "no start for k, c"),
        ({"p0": (1, 2)}, "p0 has 2 values"),
        ({"p0": P0 | {"k": np.nan}}, "p0 of k is nan"),
        ({"p0": P0 | {"k": "1"}}, "must be numbers"),
        ({"p0": P0 | {"k": None}}, "must be numbers"),
        ({"bounds": {"z": (0, 1)}}, "bounds names 'z'"),
        ({"bounds": {"k": (2, 3)}}, r"p0 of k is 1.0, outside its bounds \(2.0, 3.0\)"),
        ({"bounds": {"k": (3, 0)}}, "low must not be above high"),
        ({"bounds": {"k": 0}}, "must be a pair"),
        ({"bounds": (0, 1)}, "bounds must be a dict"),
        ({"bounds": {"c": (0, 1)}, "fixed": {"c": 2}}, "c is fixed at 2, outside its bounds"),
        ({"fixed": {"z": 1}}, "fixed names 'z'"),
        ({"fixed": P0}, "no parameter to fit"),
        ({"sigma": 1, "weights": 1}, "not both"),
        ({"sigma": np.ones((32, 32))}, "goes in y_cov"),
        ({"y_cov": -np.eye(32)}, "positive definite"),
        ({"loss": "l1"}, "loss='l1' is not one of"),
        ({"loss": "poisson", "y": -Y}, "negative at row 0"),
        ({"method": "newton"}, "method='newton'"),
        ({"max_steps": 0}, "max_steps=0"),
        ({"model": 3}, "model must be a function"),
        ({"model": lambda x, a, k, c: None}, "returned None"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lsq.fit(**({"model": decay, "x": X, "y": Y, "p0": P0} | change))
