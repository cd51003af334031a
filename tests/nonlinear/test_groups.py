"""`fit_groups`, and global fits with shared parameters."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats

import jaxlsq as lsq
from tests.nonlinear.common import P0, X, curves, decay, numpy_decay, scipy_fit


@pytest.fixture(scope="module")
def table():
    parts = []
    for seed, (name, length) in enumerate(
        {"b": 32, "a": 20, "NA": 25, "short": 2, None: 20}.items()
    ):
        x = np.linspace(0, 5, length)
        parts.append(
            pd.DataFrame({"well": name, "t": x, "signal": curves(seed=seed, x=x), "sd": 1 + x})
        )
    table = pd.concat(parts, ignore_index=True).sample(frac=1, random_state=0)
    table.loc[3, "signal"] = np.nan
    return table


def test_each_group_is_its_own_fit(table):
    result = lsq.fit_groups(decay, table, P0, x="t", y="signal", by="well", sigma="sd")
    frame = pickle.loads(pickle.dumps(result)).to_frame()
    assert list(frame["well"].fillna("-")) == ["NA", "a", "b", "short", "-"]
    assert list(frame["n_obs"]) == [25, 20, 31, 2, 20]
    frame = frame.set_index("well")
    assert frame.loc["short", "status"] == "TOO_FEW_POINTS"
    for name in ("a", "b", "NA"):
        rows = table[table["well"] == name].dropna()
        values, errors = scipy_fit(
            rows["signal"].to_numpy(), rows["t"].to_numpy(), sigma=rows["sd"]
        )
        np.testing.assert_allclose(
            frame.loc[name, ["a", "k", "c"]].astype(float), values, rtol=1e-3
        )
        assert frame.loc[name, "k_stderr"] == pytest.approx(errors[1], rel=1e-3)
        fitted = numpy_decay(rows["t"], *result[name].values)
        np.testing.assert_allclose(result.fitted[rows.index], fitted)
        flat = np.average(rows["signal"], weights=rows["sd"] ** -2)
        sst, sse = (np.sum(((rows["signal"] - fit) / rows["sd"]) ** 2) for fit in (flat, fitted))
        dof = len(rows) - 3
        expected = scipy.stats.f.sf((sst - sse) / 2 / (sse / dof), 2, dof)
        assert frame.loc[name, "f_pvalue"] == pytest.approx(expected, rel=1e-6, abs=0)
    assert "5 fits" in result.summary()


def test_a_series_is_paired_with_groups_by_key(table):
    table, high = table.dropna(), pd.Series({"short": 9, "b": 1.1, "a": 9, "NA": 1.05})
    fit = lsq.fit_groups(
        "a*exp(-k*t) + c", table, P0, x="t", y="signal", by="well", bounds={"k": (0, high)}
    )
    assert {key: one.params["k"] for key, one in fit.items() if one.at_bound["k"]} == {
        "NA": 1.05,
        "b": 1.1,
    }


def test_a_long_group_does_not_widen_the_others():
    lengths = np.r_[50_000, np.random.default_rng(0).integers(8, 40, 200)]
    t = np.concatenate([np.linspace(0, 5, n) for n in lengths])
    table = {"t": t, "y": 3 * np.exp(-t) + 1, "well": np.arange(201).repeat(lengths)}
    result = lsq.fit_groups(decay, table, P0, x="t", y="y", by="well")
    assert len(result.rows) == 2 and sum(rows.size for rows in result.rows) < 1.3 * len(t)
    assert result[7].fitted.shape == (lengths[7],) and result.converged.all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": "signl"}, "y names 'signl'.*Did you mean 'signal'"),
        ({"x": "well"}, "Column 'well' must be"),
        ({"sigma": "t"}, "sigma must be positive"),
        ({"mask": 1}, "an entry for each of the 5 groups"),
        ({"missing": "error"}, "missing='error' is not one of"),
        ({"fixed": {"c": pd.Series({"a": 1})}}, "no value for the group"),
    ],
)
def test_bad_input_names_its_cause(table, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lsq.fit_groups(decay, table, P0, **({"x": "t", "y": "signal", "by": "well"} | change))


def dense_global_fit(xs, ys):
    """SciPy on all the parameters at once: k, then each curve's a and c."""

    def model(_, k, *own):
        return np.concatenate(
            [numpy_decay(x, own[2 * i], k, own[2 * i + 1]) for i, x in enumerate(xs)]
        )

    values, cov = scipy.optimize.curve_fit(
        model, None, np.concatenate(ys), [1, *[80, 1] * len(ys)], ftol=1e-14
    )
    order = [[2 * i + 1, 0, 2 * i + 2] for i in range(len(ys))]
    return values[order], np.array([cov[np.ix_(rows, rows)] for rows in order])


@pytest.mark.long
def test_shared_parameters_match_the_dense_problem():
    ys = curves(7) * np.linspace(1, 3, 7)[:, None]
    ys[2], ys[4, 0] = np.nan, np.inf
    fit, good = lsq.fit_many(decay, X, ys, P0, shared=["k"]), [0, 1, 3, 5, 6]
    values, cov = dense_global_fit([X] * 5, ys[good])
    np.testing.assert_allclose(fit.values[good], values, rtol=1e-6)
    np.testing.assert_allclose(fit.cov[good], cov, rtol=1e-4)
    assert fit.status[[2, 4]].tolist() == [lsq.Status.TOO_FEW_POINTS, lsq.Status.NON_FINITE]
    assert fit.shared.params == pytest.approx({"k": values[0, 1]})
    separate = lsq.fit_many(decay, X, ys, P0)
    sse = separate.sse[good].sum()
    test = lsq.compare(fit, separate).to_frame().iloc[1]
    assert test["fvalue"] == pytest.approx((fit.shared.sse - sse) / 4 / (sse / 145))
    assert (fit.shared.n_obs, fit.shared.dof) == (160, 149)
    interval = scipy.stats.t.interval(0.95, 149, values[0, 1], np.sqrt(cov[0, 1, 1]))
    assert np.array(fit.conf_int()["k"])[:, 0] == pytest.approx(interval)


@pytest.mark.long
def test_a_shared_parameter_that_the_own_ones_absorb_is_undetermined():
    fit = lsq.fit_many(
        lambda x, a, k, gain: gain * decay(x, a, k, 0), X, curves(3) - 5, (80, 1, 1), shared="gain"
    )
    assert {name: known.tolist() for name, known in fit.identified.items()} == {
        "a": [False] * 3, "k": [True] * 3, "gain": [False] * 3,
    }  # fmt: skip


@pytest.mark.long
def test_groups_can_share(table):
    table = table.dropna()
    fit = lsq.fit_groups(decay, table, P0, x="t", y="signal", by="well", shared=["k"])
    groups = [rows for _, rows in table.groupby("well")]
    values, _ = dense_global_fit(
        *([rows[name].to_numpy() for rows in groups] for name in ("t", "signal"))
    )
    np.testing.assert_allclose(fit.values, values, rtol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("loss", ["poisson", "squared"])
def test_no_curve_of_a_large_global_fit_is_left_in_a_valley(loss):
    """While k is still wrong, some curves would have q run into it."""

    def two(x, a, k, b, q):
        return a * np.exp(-k * x) + b * np.exp(-q * x)

    rng, x = np.random.default_rng(2), np.linspace(0, 5, 30)
    a, b, q = (rng.uniform(*span, (300, 1)) for span in ((50, 100), (5, 60), (0.1, 1)))
    ys = rng.poisson(two(x, a, 3, b, q)) if loss == "poisson" else two(x, a, 3, b, q)
    far, near = (
        lsq.fit_many(two, x, ys, p0, shared="k", loss=loss)
        for p0 in ([30, 6, 10, 0.05], {"a": a[:, 0], "k": 3, "b": b[:, 0], "q": q[:, 0]})
    )
    assert far.converged.all() and far.cost.sum() <= near.cost.sum() * (1 + 1e-4) + 1e-9
    assert far.shared.params["k"] == pytest.approx(near.shared.params["k"], abs=0.003)
