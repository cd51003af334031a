"""Every statistic that statsmodels also gives, to 1e-8."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg, stats
from statsmodels.stats import diagnostic, outliers_influence, stattools

import jaxlsq as lsq
from tests.linear.data import close, frame, simulate, table
from tests.reference import needs_data

TABLES = {
    "DNase": "density ~ np.log(conc) + C(Run)",
    "Duncan": "prestige ~ income + education + C(type)",
    "Indometh": "np.log(conc) ~ time + I(time ** 2)",
    "Puromycin": "rate ~ np.log(conc) * C(state)",
    "Theoph": "conc ~ Wt + Dose + Time",
    "airquality": "Ozone ~ Solar_R + Wind + Temp",
    "anscombe": "y2 ~ x2",
    "co2": "co2 ~ I(date / 10000 - 1980)",
    "engel": "foodexp ~ income",
    "hbk": "Y ~ X1 + X2 + X3",
    "mtcars": "mpg ~ wt + hp + qsec + C(cyl)",
    "stackloss": "stack_loss ~ Air_Flow + Water_Temp + Acid_Conc_",
    "starsCYG": "log_light ~ log_Te",
}
SIMULATED = ["y ~ x + z + C(g)", "y ~ 0 + x + z", "y ~ 0 + C(g) + x"]
CASES = [*SIMULATED, *(pytest.param(name, marks=needs_data) for name in TABLES)]
COVARIANCES = ["classical", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster"]


def case(name):
    return (TABLES[name], table(name)) if name in TABLES else (name, frame())


def ordered(ours, theirs):
    """Our names in the order of statsmodels' columns."""
    spelt = {name.replace(" ", ""): name for name in ours.names}
    return [spelt[name.replace(" ", "")] for name in theirs.model.exog_names]


@pytest.mark.parametrize(
    ("name", "weighted"),
    [(name, weighted) for name in SIMULATED for weighted in (False, True)]
    + [pytest.param(name, name in ("airquality", "engel"), marks=needs_data) for name in TABLES],
)
def test_inference(name, weighted):
    formula, data = case(name)
    w = np.random.default_rng(0).uniform(0.5, 2, len(data)) if weighted else None
    groups = np.arange(len(data)) % 9
    model = smf.wls(formula, data, weights=np.ones(len(data)) if w is None else w)
    used = np.asarray(model.data.row_labels)
    for cov in COVARIANCES:
        extra = {"HAC": {"lags": 3}, "cluster": {"groups": groups}}.get(cov, {})
        kwds = {"HAC": {"maxlags": 3}, "cluster": {"groups": groups[used]}}.get(cov)
        ours = lsq.ols(formula, data, weights=w, cov=cov, missing="omit", **extra)
        theirs = model.fit(
            cov_type=cov.replace("classical", "nonrobust"), cov_kwds=kwds, use_t=True
        )
        names = ordered(ours, theirs)
        for mine, other in [
            (ours.params, theirs.params),
            (ours.stderr, theirs.bse),
            (ours.tvalues, theirs.tvalues),
            (ours.pvalues, theirs.pvalues),
            (ours.conf_int(0.9), theirs.conf_int(0.1)),
        ]:
            close([mine[name] for name in names], other)
        close(
            [ours.sse, ours.ssr, ours.sst, ours.r2, ours.adj_r2, ours.loglik, ours.aic, ours.bic],
            [
                theirs.ssr,
                theirs.ess,
                theirs.ess + theirs.ssr,
                theirs.rsquared,
                theirs.rsquared_adj,
                theirs.llf,
                theirs.aic,
                theirs.bic,
            ],
        )
        assert (ours.n_obs, ours.dof) == (theirs.nobs, theirs.df_resid)
        if cov == "cluster" and ours.dof_model >= 9:
            assert np.isnan(ours.fvalue)  # Nine groups cannot test that many slopes.
        elif cov == "classical" or "0 + C(g)" not in formula:  # statsmodels gives none there.
            close([ours.fvalue, ours.f_pvalue], [theirs.fvalue, theirs.f_pvalue])
        bands = theirs.get_prediction().summary_frame(0.05)
        if cov == "cluster":  # statsmodels uses groups - 1 for intervals, but n - p for bands.
            close((ours.band()[1] - ours.fitted)[used], stats.t.ppf(0.975, 8) * bands["mean_se"])
        else:
            close(np.transpose(ours.band())[used], bands[["mean_ci_lower", "mean_ci_upper"]])
            new = np.transpose(ours.band(kind="prediction"))
            close(new[used], bands[["obs_ci_lower", "obs_ci_upper"]])
        test = theirs.f_test((np.eye(len(names))[-1] + np.eye(len(names))[0], 0.5))
        close(ours.f_test(f"`{names[-1]}` + `{names[0]}` = 0.5")[:2], [test.fvalue, test.pvalue])


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("name", [c for c in CASES if c != SIMULATED[1]])
def test_diagnostics(name):
    formula, data = case(name)
    fit, theirs = lsq.ols(formula, data, missing="omit"), smf.ols(formula, data).fit()
    d, r, A = fit.diagnostics(), theirs.resid.to_numpy(), theirs.model.exog
    used, influence = np.asarray(theirs.model.data.row_labels), theirs.get_influence()
    close(d.durbin_watson, stattools.durbin_watson(r))
    close(d.jarque_bera, stattools.jarque_bera(r)[:2])
    close(d.shapiro_wilk, tuple(stats.shapiro(r)))
    close(d.condition_number, theirs.condition_number)
    close(d.leverage[used], influence.hat_matrix_diag)
    close(d.cooks_distance[used], influence.cooks_distance[0])
    close(d.standardized[used], influence.resid_studentized_internal)
    if len(r) < 300:  # statsmodels refits for each row.
        close(d.studentized[used], influence.resid_studentized_external)
    if "Intercept" in fit.names:
        # On Anscombe's symmetric parabola the statistic is zero.
        close(
            d.breusch_pagan,
            diagnostic.het_breuschpagan(r, A)[:2],
            atol=1e-14 * (name == "anscombe"),
        )
        # het_white fits rounding noise where products of dummies repeat, so drop the repeats.
        products = (A[:, :, None] * A[:, None, :]).reshape(len(A), -1)
        keep = linalg.qr(products, mode="r", pivoting=True)[1][: np.linalg.matrix_rank(products)]
        close(d.white, diagnostic.het_breuschpagan(r, products[:, sorted({0, *keep})])[:2])
        if "C(" not in formula:
            close(d.white, diagnostic.het_white(r, A)[:2])
        # The same model standardised, where statsmodels' own powers lose no digits.
        Z = sm.add_constant(stats.zscore(A[:, 1:]))
        scaled = sm.OLS(stats.zscore(theirs.model.endog), Z).fit()
        reset = diagnostic.linear_reset(scaled, power=3, use_f=True)
        close(d.reset, [reset.fvalue, reset.pvalue])
        vif = [outliers_influence.variance_inflation_factor(A, j) for j in range(1, A.shape[1])]
        close([d.vif[name] for name in ordered(fit, theirs)[1:]], vif)


@pytest.mark.parametrize("method", ["huber", "tukey"])
@pytest.mark.parametrize("name", CASES)
def test_m_estimates(name, method):
    formula, data = case(name)
    norm = {"huber": sm.robust.norms.HuberT, "tukey": sm.robust.norms.TukeyBiweight}[method]()
    theirs = smf.rlm(formula, data, M=norm).fit(conv="coefs", tol=1e-13, maxiter=600)
    ours = lsq.robust(formula, data, method, missing="omit")
    names = ordered(ours, theirs)
    close([ours.params[name] for name in names], theirs.params)
    close([ours.stderr[name] for name in names], theirs.bse)
    close(ours.scale, theirs.scale)
    close(ours.robust_weights[theirs.model.data.row_labels], theirs.weights, atol=1e-9)


def test_nested_models_and_restrictions():
    X, y, _ = simulate()
    small, big = (sm.OLS(y, sm.add_constant(A)).fit() for A in (X[:, :1], X))
    f, p, _ = big.compare_f_test(small)
    fit = lsq.ols(X, y)
    both = lsq.compare(line=lsq.ols(X[:, 0], y), plane=fit)
    close([both.fvalue[1], both.f_pvalue[1], *both.aic], [f, p, small.aic, big.aic])
    assert both.best == "plane" and "Lowest AIC: plane" in str(both)
    for same in (
        ["x2", "x3"],
        "x2 = 0, x3 = 0",
        {"x2": 0, "x3": 0},
        np.eye(4)[2:],
        "x2, x3, x2+x3",
    ):
        close(fit.f_test(same), [f, p, 2, 56])
    test = big.f_test("x1 = 1, 2*x2 - x3 = 1")
    close(fit.f_test("x1 = 1, 2*x2 - x3 = 1")[:2], [test.fvalue, test.pvalue])
    close(fit.f_test("-(x1 - x2)/2 = -0.5"), fit.f_test([0, 1, -1, 0], 1))
    close(fit.f_test("x1 = x2 = x3"), fit.f_test([[0, 1, -1, 0], [0, 0, 1, -1]]))
    with pytest.raises(ValueError, match="contradict"):
        fit.f_test("x1 = 1, x1 = 2")
    for text in ("x9 = 1", "x1 * x2 = 0", "print(x1)"):
        with pytest.raises(ValueError, match="Cannot read"):
            fit.f_test(text)


def test_compare_refuses_what_does_not_compare():
    X, y, w = simulate()
    fit = lsq.ols(X[:, :2], y)
    for other, words in [
        (lsq.ols(X[1:], y[1:]), "used 60 points"),
        (lsq.ols(X, 2 * y), "different y"),
        (lsq.robust(X, y, "huber"), "no likelihood"),
    ]:
        with pytest.raises(ValueError, match=words):
            lsq.compare(fit, other)
    for other in (lsq.ols(X[:, 2], y), lsq.ols(X, y, weights=w), lsq.ridge(X, y)):
        assert np.isnan(lsq.compare(fit, other).fvalue).all()
    assert "<b>" not in lsq.compare(fit, **{"<b>": fit})._repr_html_()


def test_held_out_score():
    from sklearn.metrics import mean_squared_error, r2_score

    train, test = frame(seed=1), frame(seed=2)
    fit = lsq.ols("np.log(y + 5) ~ x + g", train)
    y, predicted = np.log(test.y + 5), smf.ols("np.log(y + 5) ~ x + g", train).fit().predict(test)
    for score in (fit.score(test), fit.score(test, y)):
        close(score, [mean_squared_error(y, predicted), r2_score(y, predicted)])


def test_omitted_rows_are_as_deleted_under_every_covariance():
    X, y, w = simulate()
    keep, groups = np.arange(60) % 7 != 2, np.arange(60) % 14
    for cov in COVARIANCES:
        all_, some = ({"groups": g} if cov == "cluster" else {} for g in (groups, groups[keep]))
        fit = lsq.ols(X, y, weights=w * keep, cov=cov, **all_)
        other = lsq.ols(X[keep], y[keep], weights=w[keep], cov=cov, **some)
        close(fit.pvalues, list(other.pvalues.values()))
        close([fit.f_pvalue, fit.aic], [other.f_pvalue, other.aic])


@pytest.mark.parametrize("cov", ["classical", "HAC", "cluster"])
def test_bootstrap_is_near_wald(cov):
    X, y, _ = simulate(400, 1)
    fit = lsq.ols(X, y, cov=cov, groups=np.arange(400) // 4 if cov == "cluster" else None)
    ends = fit.conf_int(0.8, "bootstrap", samples=400)["x1"]
    close(ends, fit.conf_int(0.8)["x1"], 0, atol=0.3 * fit.stderr["x1"])
