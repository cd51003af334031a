"""Certified values, exact arithmetic, and inputs that other tools get wrong."""

import pickle
import re
from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import pytest

import jaxlsq as lsq
from tests.linear.data import close, e, i, simulate, yl
from tests.reference import DATA, needs_data

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{k}" for k in range(1, 6)]


def nist(name):
    """X, y, whether there is an intercept, and the certified estimates and errors."""
    lines = (DATA / "nist" / "linear" / f"{name}.dat").read_text().splitlines()
    certified = np.array([s.split()[1:] for s in lines if re.match(r"\s*B\d+\s+[-\d]", s)], float)
    data, intercept = np.loadtxt(lines[60:]), not name.startswith("NoInt")
    X = data[:, 1:]
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(certified) + 1 - intercept)
    return X, data[:, 0], intercept, *certified.T


@needs_data
@pytest.mark.parametrize("name", NIST)
def test_nist(name):
    X, y, intercept, values, errors = nist(name)
    rtol = 1e-7 if name == "Filip" else 1e-10
    fit = lsq.ols(X, y, intercept=intercept)
    close(fit.values, values, rtol)
    close(fit.errors, errors, 10 * rtol, atol=1e-13)
    for design in (X, np.stack([X, X])):
        close(lsq.ols_many(design, [y, y], intercept=intercept).values[1], values, rtol)


@pytest.mark.long
@needs_data
@pytest.mark.parametrize(("name", "rtol"), [("Filip", 1e-7), ("Wampler5", 1e-10)])
def test_compiling_keeps_the_extended_precision(name, rtol):
    X, y, _, values, _ = nist(name)
    with jax.enable_x64(True):
        close(jax.jit(lambda X, y: lsq.ols(X, y).values)(X, y), values, rtol)


def exact(X, y):
    """Least squares in rational arithmetic."""
    Z = np.vectorize(Fraction)(np.column_stack([np.ones(len(y)), X, y]))
    M = (Z.T @ Z)[:-1]
    for j in range(len(M)):
        M[j] /= M[j, j]
        for k in set(range(len(M))) - {j}:
            M[k] -= M[k, j] * M[j]
    return M[:, -1].astype(float)


@pytest.mark.parametrize("n", [40, 20_000])
def test_ill_conditioned_with_large_residuals_matches_exact_arithmetic(n):
    rng = np.random.default_rng(n)
    X, y = rng.uniform(2, 9, (40, 1)) ** np.arange(1, 8), rng.normal(size=40) * 1e3
    fit = lsq.ols(np.tile(X, (n // 40, 1)), np.tile(y, n // 40))
    close(fit.values, exact(X, y), 1e-11)


@pytest.mark.parametrize("seed", range(5))
def test_units_and_row_order_change_nothing(seed):
    X, y, w = simulate(seed=seed)
    rng = np.random.default_rng(seed)
    units, order = 10.0 ** rng.integers(-60, 60, 3), rng.permutation(len(y))
    base = lsq.ols(X, y, weights=w, cov="HC3")
    fit = lsq.ols((X * units)[order], 1e-30 * y[order], weights=1e20 * w[order], cov="HC3")
    close(fit.values * np.r_[1, units], 1e-30 * base.values, 1e-11)
    close(fit.tvalues, list(base.tvalues.values()), 1e-10)
    close([fit.fvalue, fit.r2], [base.fvalue, base.r2], 1e-10)
    close(fit.diagnostics().white, lsq.ols(X, y, weights=w).diagnostics().white)


@pytest.mark.parametrize("explicit", [False, True])
def test_millisecond_timestamps(explicit):
    t = 1.76e12 + 6e4 * i
    fit = lsq.ols(np.c_[1 + 0 * i, t] if explicit else t, yl, intercept=not explicit)
    close(fit.values, [-1.4500510791e7, 8.2389277389e-6], 1e-10)
    close(fit.errors, [1.2259623521e5, 6.9656938763e-8], 1e-9)
    close(fit.r2, lsq.ols(i, yl).r2)


def test_microsecond_timestamps_keep_their_residuals():
    fit, base = lsq.ols(1_760_000_000_000_000 + np.arange(12), yl), lsq.ols(i, yl)
    close(fit.residuals, base.residuals, 1e-10)
    close(fit.errors[1], base.errors[1])


def test_columns_in_very_different_units():
    fit = lsq.ols(np.c_[1e7 * i, (i % 3) / 100], 1 + 0.5 * i + 2 * (i % 3) + e)
    close(fit.values, [1.0280833333, 4.9422222222e-8, 200.20277778], 1e-9)
    close(fit.errors, [3.1516346435e-2, 4.5313267164e-10, 1.9157922052], 1e-9)


def test_dummy_trap():
    g = i % 2
    with pytest.warns(lsq.UndeterminedWarning, match="Intercept, x1, x2:"):
        fit = lsq.ols(np.c_[g, 1 - g, i], yl + g)
    assert list(fit.identified.values()) == [False, False, False, True]
    assert np.isinf(fit.errors[:3]).all() and fit.dof == 9
    close([fit.values[3], fit.errors[3]], [0.4935714286, 0.0040903441])
    close(fit.derive(lambda p: p["x1"] - p["x2"]), [1.0364285714, 0.0282401652])
    close(fit.band(), lsq.ols(np.c_[g, i], yl + g).band())
    assert np.isinf(fit.band([1, 1, 3.0])).all()
    assert "Aliased, so not separately estimable: Intercept, x1, x2" in fit.summary()


@pytest.mark.parametrize("n", [50, 100_000])
def test_only_aliased_columns_are_named(n):
    X, y, _ = simulate(n)
    share = np.random.default_rng(1).random(n)
    one = (share / 3 + 0.1) + (0.9 - share / 3)  # Constant but for rounding.
    cases = {
        "x1, x2, x4:": np.c_[X, 1e9 * X[:, 0] - 3e7 * X[:, 1]],
        "determine x4:": np.c_[X, np.zeros(n)],
        "Intercept, x4:": np.c_[X, one],
        "Intercept, x4, x5:": np.c_[X, share > 0.3, share <= 0.3],
        "determine x4, x5:": np.c_[X, share + 1e9, share + 1e9],
        "x4, x5:": np.c_[X, share + 1e9, 3 * (share + 1e9)],
    }
    for named, design in cases.items():
        with pytest.warns(lsq.UndeterminedWarning, match=named):
            fit = lsq.ols(design, y)
        assert fit.rank == design.shape[1]


def test_zero_weights_are_not_observations():
    fit = lsq.ols(i, np.where(i < 6, yl, np.nan), weights=i < 6)
    close(fit.values, [2.0057142857, 0.5037142857])
    close(fit.errors, [0.0391569318, 0.0129331089])
    assert (fit.n_obs, fit.dof) == (6, 4)
    assert "Omitted for zero weight: 6 of 12 (rows 6, 7" in fit.summary()


def test_sigma_and_weights():
    s = 0.02 * (1 + i)
    for fit in (lsq.ols(i, yl, sigma=s), lsq.ols(i, yl, weights=s**-2)):
        close(fit.values, [2.0248730321, 0.4948882970])
    A = np.c_[1 + 0 * i, i] / s[:, None]
    close(lsq.ols(i, yl, sigma=s, absolute_sigma=True).cov, np.linalg.inv(A.T @ A))


def test_constant_response():
    fit = lsq.ols(i, np.full(12, 0.1))
    assert fit.params == {"Intercept": 0.1, "x": 0}
    assert np.isnan([fit.r2, fit.pvalues["x"], fit.fvalue]).all()
    assert "passes through every point" in str(fit.diagnostics()) and "nan" in fit.summary()


def test_missing_values():
    y = np.where(i == 3, np.nan, yl)
    with pytest.raises(ValueError, match=r"y is NaN at row 3.*missing='omit'"):
        lsq.ols(i, y)
    masked = np.ma.masked_equal(np.where(i == 3, -999, yl), -999)
    masked_x = np.ma.array(i, mask=i == 3)
    for fit in (lsq.ols(i, y, missing="omit"), lsq.ols(i, masked), lsq.ols(masked_x, yl)):
        close(fit.values, [2.0341121495, 0.4938851802])
        close(fit.errors, [0.0299906888, 0.0044617434])
        assert "Omitted for missing values: 1 of 12 (row 3)" in fit.summary()
        assert np.flatnonzero(np.isnan(fit.residuals)).tolist() == [3]


def test_forgotten_intercept():
    close(lsq.ols(i + 20, 50 + e).r2, 0.155, 5e-3)
    through_zero = lsq.ols(i + 20, 50 + e, intercept=False)
    close(through_zero.r2, 0.982, 1e-3)
    assert "R² (uncentred)" in through_zero.summary()
    fit = lsq.ols(np.c_[i, i % 3], yl)
    close(fit.predict([[3, 4]]), [fit.values @ [1, 3, 4]])
    assert np.shape(fit.predict([3, 4])) == ()


@pytest.mark.long
def test_many_float32_rows():
    x = np.linspace(100, 110, 200_000, dtype=np.float32)
    close(lsq.ols(x, 3 + 2 * x).values, [3, 2], 1e-6)
    traced = jax.jit(lsq.ols)(x, 3 + 2 * x)
    assert traced.values.dtype == np.float32
    close(traced.values, [3, 2], 1e-4)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((i, yl[:5]), {}, ValueError, r"X has shape \(12,\) and y has shape \(5,\)"),
        ((i, np.c_[yl, yl]), {}, ValueError, "ols_many"),
        (([], []), {}, ValueError, "no rows"),
        (
            (np.where(i == 2, np.inf, i), yl),
            {"missing": "omit"},
            ValueError,
            "x is infinite at row 2",
        ),
        ((i, yl + 1j), {}, TypeError, "complex"),
        ((pd.DataFrame({"g": ["007"] * 12}), yl), {}, TypeError, "Column 'g'"),
        ((pd.Series(i), pd.Series(yl)[::-1]), {}, ValueError, "different pandas indexes"),
        ((pd.DataFrame({"Intercept": i}), yl), {}, ValueError, "Two terms"),
        ((i, yl), {"sigma": np.where(i == 2, 0, 1)}, ValueError, "row 2"),
        ((i, yl), {"weights": np.where(i == 2, np.nan, 1)}, ValueError, "row 2"),
        ((i, yl), {"weights": np.ones(3)}, ValueError, "weights has shape"),
        ((i, yl), {"cov": "hc3"}, ValueError, "not one of"),
        ((i, yl), {"cov": "cluster"}, ValueError, "groups"),
        ((i, yl), {"cov": "cluster", "groups": 0 * i}, ValueError, "two groups"),
        ((i, yl), {"cov": "HAC", "lags": -1}, ValueError, "lags=-1"),
        ((i, yl), {"absolute_sigma": True}, ValueError, "needs sigma"),
        ((np.eye(3), yl[:3]), {}, lsq.ConvergenceError, "3 usable rows cannot determine 4"),
        ((i, yl), {"weights": 0 * i}, lsq.ConvergenceError, "0 usable rows"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, error, words):
    with pytest.raises(error, match=words):
        lsq.ols(*arguments, **options)


def test_a_result_owns_its_data_and_pickles():
    X, y, _ = simulate()
    fits = [lsq.ols(X, y), lsq.ridge(X, y), lsq.pcr(X, y), lsq.robust(X, y), lsq.ols_many(X, [y])]
    fits.append(lsq.linearized("power", i + 1, yl))
    before = [fit.residuals for fit in fits]
    X[:], y[:] = 0, 0
    for fit, residuals in zip(fits, before, strict=True):
        copy = pickle.loads(pickle.dumps(fit))
        close(copy.residuals, residuals, 0)
        assert copy.summary() == fit.summary()


def test_large_data_changed_after_the_fit_is_noticed():
    rng = np.random.default_rng(0)
    X, y = rng.random((100_000, 30)), rng.random(100_000)
    fit = lsq.ols(X, y)
    close(fit.residuals @ fit.residuals, fit.sse, 1e-12)
    X[:, 3] = 0
    with pytest.raises(ValueError, match="changed in place"):
        _ = fit.residuals


def test_a_new_number_of_rows_compiles_nothing(caplog):
    def run(n):
        X, y, _ = simulate(n)
        return [fit(X, y).summary() for fit in (lsq.ols, lsq.ridge, lsq.pcr, lsq.robust)]

    run(30)
    with jax.log_compiles():
        run(47)
    assert "Compiling" not in caplog.text
    assert not jax.config.jax_enable_x64
