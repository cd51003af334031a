"""Ridge, principal components, robust fits and linearized curves."""

import itertools

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn import decomposition, linear_model, pipeline, preprocessing

import jaxlsq as lsq
from tests.linear.data import close, e, frame, i, simulate, table, yl
from tests.reference import needs_data

METHODS = ["huber", "tukey", "mm", "lms", "lts"]
RESISTANT = METHODS[2:]


def test_ridge_leaves_the_intercept_free():
    close(lsq.ridge(i, yl + 100, alpha=1).values, [102.0483680556, 0.4909027778], 1e-10)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(60, 3), (10, 40)])
def test_ridge_against_its_closed_form(shape, intercept):
    X, y, w = simulate(*shape)
    fit = lsq.ridge(X, y, 2.5, weights=w, intercept=intercept)
    peer = linear_model.Ridge(2.5, fit_intercept=intercept).fit(X, y, w)
    close(fit.coef, peer.coef_)
    close(fit.fitted, peer.predict(X))
    A = np.c_[np.ones((len(y), int(intercept))), X] * np.sqrt(w)[:, None]
    smoother = np.linalg.solve(A.T @ A + np.diag([0] * intercept + [2.5] * shape[1]), A.T)
    hat = np.diag(A @ smoother)
    close(fit.dof, len(y) - hat.sum())
    close(fit.cov, smoother @ smoother.T * fit.sse / fit.dof, atol=1e-12)
    close(fit.diagnostics().leverage, hat)
    uneven = lsq.ridge(X, y, 2.5, weights=w, intercept=intercept, cov="HC0")
    close(uneven.errors, np.sqrt(smoother**2 @ (w * fit.residuals**2)))


@pytest.mark.parametrize("shape", [(30, 8), (20, 30)])
def test_gcv_finds_the_minimum(shape):
    X, y, _ = simulate(*shape)
    y = y + 30 * np.random.default_rng(5).normal(size=len(y))

    def gcv(log_alpha):
        A = X - X.mean(0)
        rest = (
            np.eye(len(y))
            - 1 / len(y)
            - A @ np.linalg.solve(A.T @ A + np.exp(log_alpha) * np.eye(shape[1]), A.T)
        )
        return np.sum((rest @ y) ** 2) / np.trace(rest) ** 2

    fit = lsq.ridge(X, y, "gcv")
    best = optimize.minimize_scalar(gcv, bounds=(-3, 9), options={"xatol": 1e-9})
    close(fit.alpha, np.exp(best.x), 1e-5)


def test_shrinkage_and_units():
    X, y, _ = simulate()
    units = np.array([1e-12, 1, 1e15])
    close(lsq.ridge(X * units, y, 0).coef * units, lsq.ols(X, y).coef)
    for fit in (lambda X: lsq.ridge(X, y, "gcv", standardize=True), lambda X: lsq.pcr(X, y, 2)):
        close(fit(X * units).coef * units, fit(X).coef, 1e-6)


def test_pcr_against_a_pipeline():
    X, y, _ = simulate(q=5)
    steps = preprocessing.StandardScaler(), decomposition.PCA(2), linear_model.LinearRegression()
    peer = pipeline.make_pipeline(*steps).fit(X, y)
    fit, on_scores = lsq.pcr(X, y, components=2), lsq.ols(peer[:2].transform(X), y)
    close(fit.values[0] + X @ fit.coef, peer.predict(X))
    close(fit.explained_variance[:2], steps[1].explained_variance_ratio_)
    close(fit.band(), on_scores.band())
    close(fit.diagnostics().cooks_distance, on_scores.diagnostics().cooks_distance)
    close(lsq.pcr(X, y, None).cov, lsq.ols(X, y).cov)
    assert lsq.pcr(X, y, fit.explained_variance[:2].sum() - 1e-9).components == 2
    scores = [(r := lsq.pcr(X, y, k)).sse / r.dof**2 for k in range(1, 6)]
    assert lsq.pcr(X, y).components == 1 + np.argmin(scores)


def test_pcr_names_a_constant_column():
    X, y, _ = simulate()
    with pytest.warns(lsq.UndeterminedWarning, match="Intercept, x4, x5:"):
        fit = lsq.pcr(np.c_[X, np.full(60, 0.1), np.ones(60)], y, 2)
    close(fit.band(), lsq.pcr(X, y, 2).band())


@pytest.mark.parametrize("method", METHODS)
def test_robust_with_zero_scale(method):
    fit = lsq.robust(i, np.where(i == 7, 90, 1 + 2 * i), method)
    close(fit.values, [1, 2], 1e-10)
    assert fit.robust_weights.tolist() == (i != 7).tolist() and fit.scale == 0
    assert "row 7" in fit.summary()
    close(lsq.robust(i, 0 * i, method).values, [0, 0])


@needs_data
@pytest.mark.parametrize("method", RESISTANT)
def test_known_outliers(method):
    stars, hbk = table("starsCYG"), table("hbk")
    assert lsq.ols("log_light ~ log_Te", stars).values[1] < 0
    fit = lsq.robust("log_light ~ log_Te", stars, method)
    assert fit.values[1] > 2 and not fit.robust_weights[[10, 19, 29, 33]].any()
    fit = lsq.robust("Y ~ X1 + X2 + X3", hbk, method)
    assert not fit.robust_weights[:10].any() and fit.distances[:10].min() > 8
    assert fit.distances[10:].max() < 5


@pytest.mark.long
@pytest.mark.parametrize("method", RESISTANT)
@pytest.mark.parametrize(("n", "far"), [(200, 10), (200, 1e9), (4000, 10)])
def test_a_third_of_the_rows_may_be_anywhere(method, n, far):
    X, y, _ = simulate(n)
    X[: n // 3, 0] += far
    y[: n // 3] -= 3 * far
    fit = lsq.robust(X, y, method)
    close(fit.values, [4, 1, 2, 3], 0, atol=0.6 if n == 200 else 0.2)
    assert fit.outliers[: n // 3].all() and fit.outliers[n // 3 :].mean() < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_lts_and_lms_reach_the_exhaustive_optimum(seed):
    X, y, _ = simulate(13, 1, seed)
    x, A = X[:, 0], np.c_[np.ones(13), X]
    trimmed = min(
        np.linalg.lstsq(A[list(rows)], y[list(rows)])[1][0]
        for rows in itertools.combinations(range(13), 8)
    )
    close(np.sort(lsq.robust(x, y, "lts").residuals ** 2)[:8].sum(), trimmed)
    # The narrowest band is parallel to the line through some two points.
    slopes = [(y[a] - y[b]) / (x[a] - x[b]) for a, b in itertools.combinations(range(13), 2)]
    heights = np.sort(y - np.outer(slopes, x))
    close(
        np.median(abs(lsq.robust(x, y, "lms").residuals)),
        (heights[:, 6:] - heights[:, :7]).min() / 2,
    )


def test_mm_with_too_many_columns_for_a_clean_subset():
    X, y, _ = simulate(600, 25)
    X[:180, :3] += 10
    y[:180] -= 50
    close(lsq.robust(X, y, subsets=100).coef, np.arange(1, 26), 0, atol=0.25)


@pytest.mark.long
def test_lms_of_many_rows_is_at_least_as_narrow_as_the_truth():
    X, y, _ = simulate(8000, 4)
    noise = y - 4 - X @ np.arange(1, 5)
    assert np.median(abs(lsq.robust(X, y, "lms").residuals)) < np.median(abs(noise))


def test_mm_against_its_definition():
    X, y, _ = simulate(50, 1)
    y[:8] += 15
    A = np.c_[np.ones(50), X]

    def rho(u, c):
        return np.sum(1 - (1 - np.minimum(abs(u / c), 1) ** 2) ** 3)

    def m_scale(b):
        return optimize.brentq(lambda s: rho((y - A @ b) / s, 1.54764) - 24, 1e-3, 1e3, xtol=1e-14)

    simplex = {"method": "Nelder-Mead", "options": {"xatol": 1e-9, "fatol": 1e-13}}
    first = optimize.minimize(m_scale, [4, 1], **simplex)
    second = optimize.minimize(lambda b: rho((y - A @ b) / first.fun, 4.685), first.x, **simplex)
    fit = lsq.robust(X, y)
    close(fit.scale, first.fun)
    close(fit.values, second.x, 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_robust_ignores_units_and_rows_without_weight(method):
    X, y, w = simulate(40, 2)
    y[:4] += 20
    keep, units = np.arange(40) % 6 != 5, np.array([1e-9, 1e12])
    base = lsq.robust(X[keep], y[keep], method, weights=w[keep])
    fit = lsq.robust(X * units, 1e-20 * y, method, weights=1e8 * w * keep)
    close(fit.values * np.r_[1, units], 1e-20 * base.values)
    close(fit.errors * np.r_[1, units], 1e-20 * base.errors)


@pytest.mark.parametrize("n", [150, 3000])
def test_robust_with_rare_categories(n):
    data = frame(n)
    data["g"] = np.minimum(np.arange(n) // 5, 12)
    data["y"] += 20 * data.g + 50 * (np.arange(n) % 10 == 0)
    fit = lsq.robust("y ~ x + z + C(g)", data, subsets=200)
    assert fit.outliers[::10].all() and (fit.robust_weights == 0).sum() == n // 10


@pytest.mark.parametrize("kind", ["exponential", "power", "logarithmic"])
def test_linearized_against_a_line(kind):
    x, y = i + 1, yl
    u, v = x if kind == "exponential" else np.log(x), y if kind == "logarithmic" else np.log(y)
    line, fit = stats.linregress(u, v), lsq.linearized(kind, x, y)
    back = (lambda z: z) if kind == "logarithmic" else np.exp
    a, half = back(line.intercept), stats.t.ppf(0.975, 10) * line.intercept_stderr
    close(fit.params, [a, line.slope])
    close(fit.stderr, [line.intercept_stderr * (1 if kind == "logarithmic" else a), line.stderr])
    close(fit.conf_int()["a"], back(line.intercept + np.array([-half, half])))
    close(fit.model(x, **fit.params), back(line.intercept + line.slope * u))
    close(fit.predict(x, corrected=False), fit.model(x, **fit.params))
    close(fit.r2, line.rvalue**2)
    assert "y = a" in fit.summary()


def test_linearized_predicts_the_mean_and_has_a_comparable_aic():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, 20_000)
    y = 3 * np.exp(0.7 * x + 0.8 * rng.normal(size=len(x)))
    fit = lsq.linearized("exponential", x, y)
    close(fit.predict(1.0), 3 * np.exp(0.7 + 0.8**2 / 2), 0.02)
    low, high = fit.band(x, kind="prediction")
    close(np.mean((low < y) & (y < high)), 0.95, 0.005)
    density = stats.lognorm(np.sqrt(fit.sse / len(x)), scale=fit.predict(corrected=False))
    close(fit.loglik, density.logpdf(y).sum())
    assert lsq.compare(line=lsq.ols(x, y), curve=fit).best == "curve"


def test_linearized_carries_sigma_to_the_logarithm():
    close(
        lsq.linearized("power", i + 1, yl, sigma=0.1 * yl).cov,
        lsq.linearized("power", i + 1, yl).cov,
    )
    close(lsq.linearized("power", i, yl, weights=i > 0).n_obs, 11)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: lsq.linearized("exponential", i, yl - 3), "y is -0.97 at row 0.*no logarithm"),
        (lambda: lsq.linearized("power", i, yl), "x is 0 at row 0"),
        (lambda: lsq.linearized("logarithmic", i + 1, yl).predict([1, -2]), "x is -2 at row 1"),
        (lambda: lsq.linearized("exponential", i + 1e6, yl), "out of the range"),
        (lambda: lsq.linearized("linear", i, yl), "not one of"),
        (lambda: lsq.ridge(i, yl, -1), "alpha=-1"),
        (lambda: lsq.ridge(i, yl, weight=i), "Unknown option 'weight'"),
        (lambda: lsq.pcr(np.c_[i, 2 * i], yl, 2), "have only 1"),
        (lambda: lsq.pcr(i, yl, 0), "components=0"),
        (lambda: lsq.robust(i, yl, cov="HC3"), "takes no cov"),
        (lambda: lsq.robust(i, yl, "lts", coverage=0.2), "coverage=0.2"),
        (lambda: lsq.robust(i, yl, "huber", max_steps=1), "did not settle"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((ValueError, TypeError, lsq.ConvergenceError), match=words):
        call()


def test_linearized_starts_a_nonlinear_fit_that_compares_with_it():
    y = 5 * np.exp(-0.3 * i) + e
    start = lsq.linearized("exponential", i, y)
    curve = lsq.fit(start.model, i, y, start.params)
    close(curve.params, [5.0249827484, -0.3010248439])
    assert lsq.compare(logs=start, line=lsq.ols(i, y), direct=curve).best == "direct"
