"""Fits of differential equations, against the same fits of their closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
from numpy.testing import assert_allclose
from scipy.integrate import odeint, solve_ivp
from scipy.optimize import least_squares

import jaxlsq as lsq
from benchmarks import odes
from jaxlsq.backends.fused.cpu import kernel
from jaxlsq.batch import stages
from jaxlsq.scipy import curve_fit
from tests.ode.systems import HOURS, absorbed, bateman, by_scipy, predation

TRUTH, P0 = (10, 1.2, 0.2), {"dose": 8.0, "ka": 2.0, "ke": 0.1}


def exactly(t, dose, ka, ke):
    return dose * bateman(t, ka, ke, jnp)


def oral(t, dose, ka, ke):
    return lsq.solve_ode(absorbed, [dose, 0], t, (ka, ke))[:, 1]


def simulated(noise, *count, t=HOURS):
    clean = TRUTH[0] * bateman(t, *TRUTH[1:])
    return clean + noise * np.random.default_rng(0).normal(size=(*count, len(t)))


def assert_same(found, expected, errors=1e-3):
    """To a hundredth of a standard error."""
    assert np.all(found.converged)
    for name, value in expected.params.items():
        assert np.all(abs(found.params[name] - value) <= 0.01 * expected.stderr[name]), name
        assert_allclose(found.stderr[name], expected.stderr[name], errors)


@pytest.mark.parametrize("noise", [1e-1, 1e-5])
def test_one_fit(noise):
    y = simulated(noise)
    fit, expected = (lsq.fit(model, HOURS, y, P0) for model in (oral, exactly))
    assert fit.backend == "fused"
    assert_same(fit, expected)
    new = np.array([30, 0.1, 0.1, 3])
    assert_allclose(fit.predict(new), expected.predict(new), 1e-5)


@pytest.mark.parametrize(
    ("options", "is_traced"),
    [
        ({"shared": "ke"}, False),
        pytest.param({"history": True}, False, marks=pytest.mark.long),
        pytest.param({}, True, marks=pytest.mark.long),
    ],
)
def test_every_kind_of_fit_is_as_fine_as_its_data_need(options, is_traced):
    ys = simulated(np.array([[1e-9], [1e-9 if "shared" in options else 0.1]]), 2)

    def estimates(ys):
        return lsq.fit_many(oral, HOURS, ys, P0, **options).solution

    with jax.enable_x64(is_traced):
        found = (jax.jit(estimates) if is_traced else estimates)(ys)
    expected = lsq.fit_many(exactly, HOURS, ys, P0, **options)
    assert np.all(abs(np.asarray(found) - expected.solution) <= 0.01 * expected.errors)


def test_exact_data():
    assert_allclose(lsq.fit(oral, HOURS, simulated(0), P0).solution, TRUTH, 1e-7)


@pytest.mark.parametrize("noise", [0.1, 1e-4, np.where(np.arange(300) == 7, 1e-5, 0.1)[:, None]])
def test_a_batch_is_as_fine_as_its_data_need(noise):
    ys = simulated(noise, 300)
    ys[3] = np.nan
    found, expected = (lsq.fit_many(m, HOURS, ys, P0, missing="omit") for m in (oral, exactly))
    assert found.backend == "fused"
    assert found.status[3] == lsq.Status.TOO_FEW_POINTS
    others = np.arange(300) != 3
    assert_same(found[others], expected[others])


@pytest.mark.parametrize("in_logs", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_batch_follows_the_tails_that_count(in_logs):
    """A few curves, which are not in the sample, fall by up to fifty decades."""
    rates, scale = np.full(200, 0.1), jnp.log if in_logs else lambda y: y
    rates[3:7] = 0.35, 0.8, 1.6, 5
    logs = np.random.default_rng(0).normal(2 - rates[:, None] * HOURS, 0.1)
    ys, sigma = (logs, None) if in_logs else (np.exp(logs), 0.1 * np.exp(logs))
    models = (
        lambda t, y0, k: scale(lsq.solve_ode(lambda t, y: -k * y, y0, t)[:, 0]),
        lambda t, y0, k: scale(y0 * jnp.exp(-k * t)),
    )
    start = {"y0": 7.0, "k": 1.05 * rates}
    assert_same(*(lsq.fit_many(model, HOURS, ys, start, sigma=sigma) for model in models))


def rebound(t, y0, k, turn):
    return lsq.solve_ode(lambda t, y: k * y * (t - turn), y0, t)[:, 0]


def rebound_exactly(t, y0, k, turn):
    return y0 * jnp.exp(k * t * (t / 2 - turn))


def test_states_that_grow_again_in_a_batch():
    """Only a few, which are not in the sample, fall far: by up to 40 decades."""
    k, t = np.full(200, 0.02), np.r_[0:1:5j, 19:20:5j]
    k[3:7] = 0.1, 0.2, 0.6, 2
    ys = np.random.default_rng(0).normal(np.exp(k[:, None] * t * (t / 2 - 10)), 0.01)
    start = {"y0": 1.1, "k": 1.05 * k, "turn": 10.0}
    assert_same(*(lsq.fit_many(m, t, ys, start) for m in (rebound, rebound_exactly)))


def test_data_that_are_all_in_a_tail():
    t = np.linspace(40, 44, 10)
    y = np.random.default_rng(0).normal(np.exp(-t), 1e-20)
    models = (
        lambda t, k: lsq.solve_ode(lambda t, y: -k * y, 1, t)[:, 0],
        lambda t, k: jnp.exp(-k * t),
    )
    assert_same(*(lsq.fit(model, t, y, [1.01]) for model in models))


@pytest.mark.long
def test_tails_count_if_the_weights_are_written_into_the_model():
    t = np.linspace(0, 50, 40)
    y = np.exp(-t) * np.random.default_rng(0).normal(5, 0.25, len(t))
    models = (
        lambda t, y0, k: lsq.solve_ode(lambda t, y: -k * y, y0, t)[:, 0] / y,
        lambda t, y0, k: y0 * jnp.exp(-k * t) / y,
    )
    assert_same(*(lsq.fit(model, t, np.ones(len(t)), (4, 1.1)) for model in models))
    residuals = (lambda p, f=model: f(t, p["y0"], p["k"]) - 1 for model in models)
    assert_same(*(lsq.least_squares(each, {"y0": 4.0, "k": 1.1}) for each in residuals))


def test_a_traced_dose_to_no_state_is_not_dropped():
    def model(x, ka):
        doses = {"time": x["t"], "amount": x["amount"], "state": x["state"]}
        return lsq.solve_ode(absorbed, [1, 0], x["t"], (ka, 0.2), doses=doses)[:, 1]

    x = {"t": np.arange(1.0, 5), "amount": np.eye(4)[2], "state": np.full(4, 2.0)}
    assert np.isnan(jax.jit(model)(x, 1.0)).tolist() == [False, False, True, True]


def test_stiff_fits_beside_others():
    """No fit depends on what the other lanes do."""
    rates, t = np.array([1.2, 300, 2, 1e5, 40] * 2), np.r_[np.logspace(-5.5, -1, 6), 1, 2, 6, 12]
    ys = 10 * bateman(t, rates[:, None], 0.2) + np.random.default_rng(0).normal(0, 0.01, (10, 10))
    starts = {"dose": 9.0, "ka": 1.5 * rates, "ke": 0.1}
    found = lsq.fit_many(oral, t, ys, starts)
    assert_same(found, lsq.fit_many(exactly, t, ys, starts))
    other_way = lsq.fit_many(oral, t, ys[::-1], starts | {"ka": 1.5 * rates[::-1]})
    assert (other_way.solution[::-1] == found.solution).all()


@pytest.mark.long
def test_a_batch_of_oscillators():
    t, truth = np.linspace(1, 40, 30), np.array([1.1, 0.4, 0.1, 0.4])
    ys = by_scipy(predation, [10, 5], t, truth)[:, 0]
    ys = ys + np.random.default_rng(0).normal(0, 0.02, (200, 30))

    def model(t, a, b, c, d, rtol=None):
        return lsq.solve_ode(predation, [10, 5], t, (a, b, c, d), rtol=rtol)[:, 0]

    def finely(t, a, b, c, d):
        return model(t, a, b, c, d, 1e-12)

    start = dict(zip("abcd", 1.01 * truth, strict=True))
    assert_same(
        lsq.fit_many(lambda t, a, b, c, d: model(t, a, b, c, d), t, ys, start),
        lsq.fit_many(finely, t, ys, start),
    )


@pytest.mark.long
def test_subjects_with_their_own_times_and_doses():
    rng, rows = np.random.default_rng(0), []
    for subject in range(5):
        t = rng.permutation(np.r_[rng.uniform(0.2, 30, 9), 0, rng.uniform(8, 12)])
        amount = np.where(t == 0, 1, np.nan)
        amount[np.argmin(abs(t - 10))] = 1 + subject
        c = sum(
            10 * a * bateman(t - at, 1.2, 0.2) for a, at in zip(amount, t, strict=True) if a > 0
        )
        rows.append(pd.DataFrame({"id": subject, "t": t, "amount": amount, "c": c}))
    table = pd.concat(rows, ignore_index=True)
    table["c"] += rng.normal(0, 0.02, len(table))

    def model(x, dose, ka, ke):
        doses = {"time": x["t"], "amount": x["amount"]}
        return dose * lsq.solve_ode(absorbed, [0, 0], x["t"], (ka, ke), doses=doses)[:, 1]

    def by_sums(x, dose, ka, ke):
        return exactly(x["t"][:, None] - x["t"], dose, ka, ke) @ jnp.nan_to_num(x["amount"])

    columns = {"x": ["t", "amount"], "y": "c", "by": "id"}
    table["amount"] = table["amount"].fillna(0)
    for shared in (None, "ka"):
        found, expected = (
            lsq.fit_groups(m, table, P0, **columns, shared=shared) for m in (model, by_sums)
        )
        assert found.backend == "fused"
        assert_same(found, expected)


@pytest.mark.long
def test_species_with_their_own_noise_and_a_profile():
    def both(t, dose, ka, ke):
        gut, plasma = lsq.solve_ode(absorbed, [dose, 0], t, (ka, ke)).T
        return {"gut": gut, "plasma": plasma}

    def both_exactly(t, dose, ka, ke):
        return {"gut": dose * jnp.exp(-ka * t), "plasma": exactly(t, dose, ka, ke)}

    gut = 10 * np.exp(-1.2 * HOURS) + np.random.default_rng(1).normal(0, 0.5, len(HOURS))
    y = {"gut": gut, "plasma": simulated(0.05)}
    found, expected = (lsq.fit(model, HOURS, y, P0) for model in (both, both_exactly))
    assert_same(found, expected)
    ends = (fit.conf_int(method="profile")["ke"] for fit in (found, expected))
    assert_allclose(*ends, atol=0.01 * expected.stderr["ke"])


def for_odeint(y, t, ka, ke):
    change = np.zeros(2)
    change[0] = -ka * y[0]
    change[1] = ka * y[0] - ke * y[1] * math.exp(0 * t)
    return change


def by_odeint(t, dose, ka, ke):
    return odeint(for_odeint, [dose, 0], np.r_[0, t], args=(ka, ke))[1:, 1]


def by_solve_ivp(t, dose, ka, ke):
    found = solve_ivp(absorbed, (0, t[-1]), [dose, 0], t_eval=t, args=(ka, ke))
    return found.y[1] if found.success else np.full(len(t), np.inf)


def in_tiny_units(t, dose, ka, ke):
    """SciPy's own absolute tolerance makes nonsense of this."""
    rates = lambda t, y: np.array([[-ka, 0], [ka, -ke]]) @ y  # noqa: E731
    found = scipy.integrate.solve_ivp(rates, (0, 24), [1e-12 * dose, 0], "BDF", dense_output=True)
    return 1e12 * np.abs(found.sol(t)[1])


def in_two_legs(t, dose, ka, ke):
    first = solve_ivp(absorbed, (0, 0.1), [dose, 0], args=(ka, ke), rtol=1e-10, atol=1e-12)
    times = np.r_[0.1, t]
    return odeint(absorbed, first.y[:, -1], times, (ka, ke), tfirst=True, tcrit=[50.0])[1:, 1]


@pytest.mark.parametrize(
    "model",
    [
        by_odeint,
        by_solve_ivp,
        pytest.param(in_tiny_units, marks=pytest.mark.long),
        pytest.param(in_two_legs, marks=pytest.mark.long),
    ],
)
def test_models_for_scipy_work_as_they_are(model):
    y = simulated(0.001)
    fit, expected = lsq.fit(model, HOURS, y, P0), lsq.fit(exactly, HOURS, y, P0)
    assert fit.backend == "fused"
    assert_same(fit, expected)
    assert_allclose(fit.predict(HOURS), expected.predict(HOURS), 1e-5)


@pytest.mark.parametrize("model", [by_solve_ivp, pytest.param(by_odeint, marks=pytest.mark.long)])
def test_curve_fit(model):
    y = simulated(0.001)
    expected = lsq.fit(exactly, HOURS, y, P0)
    found, covariance = curve_fit(model, HOURS, y, [*P0.values()])
    assert (abs(found - expected.solution) < 0.01 * np.sqrt(np.diag(covariance))).all()
    assert_allclose(np.sqrt(np.diag(covariance)), [*expected.stderr.values()], 1e-3)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda f, t: solve_ivp(f, (0, 24), [1], t_eval=t, events=lambda t, y: y[0]).y, "events"),
        (lambda f, t: solve_ivp(f, (0, 24), [1], t_eval=t, nonsense=1).y, "nonsense"),
        (lambda f, t: solve_ivp(f, (0, 24), [1]).y[0] * t, "t_eval"),
        (lambda f, t: solve_ivp(f, (0, 24), [1]).t, "t_eval"),
        (lambda f, t: odeint(f, [1], t, full_output=True, tfirst=True)[0], "full_output"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(call, name):
    with pytest.raises(TypeError, match=name):
        lsq.fit(lambda t, k: call(lambda t, y: -k * y, t), HOURS, np.exp(-HOURS), [1.0])


def test_an_integration_that_blows_up():
    def growth(t, k):
        return lsq.solve_ode(lambda t, y: k * y**2, 1, t)[:, 0]

    # The first steps from the start are far too long.
    y = 1 / (1 - 0.0415 * HOURS) + np.random.default_rng(0).normal(0, 0.01, len(HOURS))
    expected = lsq.fit(lambda t, k: 1 / (1 - k * t), HOURS, y, [0.0415])
    assert_same(lsq.fit(growth, HOURS, y, [0.01]), expected)
    with pytest.raises(lsq.ConvergenceError, match="integration stopped at t=5, short of t=6"):
        lsq.fit(growth, HOURS, y, [0.2])
    batch = lsq.fit_many(growth, HOURS, np.stack([y, y]), {"k": np.array([0.2, 0.01])})
    assert batch.status.tolist() == [lsq.Status.NON_FINITE, lsq.Status.CONVERGED]


@pytest.mark.long
def test_fifty_stiff_states():
    """Diffusion with a loss, on a grid. Each of its modes decays by itself."""
    places, t = np.arange(1, 51), np.geomspace(0.01, 2, 12)
    modes = np.sqrt(2 / 51) * np.sin(np.pi * np.outer(places, places) / 51)
    speeds, start = 4 * np.sin(np.pi * places / 102) ** 2, 1.0 * (places < 20)

    def rates(t, y, spread, loss):
        padded = np.concatenate([np.zeros(1), y, np.zeros(1)])
        return spread * (padded[2:] - 2 * y + padded[:-2]) - loss * y

    def model(t, spread, loss):
        return lsq.solve_ode(rates, start, t, (spread, loss))[:, ::10]

    def by_modes(t, spread, loss):
        return (modes @ start * jnp.exp(-(spread * speeds + loss) * t[:, None]) @ modes)[:, ::10]

    y = model(t, 500.0, 0.5) + np.random.default_rng(0).normal(0, 0.002, (12, 5))
    found, expected = (lsq.fit(each, t, y, [300.0, 1.0]) for each in (model, by_modes))
    assert found.backend == "fused"
    assert_same(found, expected)


@pytest.mark.long
@pytest.mark.skipif(not odes.STAT5.exists(), reason="needs the reference data")
def test_stat5_as_published():
    """The estimates are those of R's deSolve. SciPy refits at the ends of a profile."""
    case = odes.cases()["STAT5, 8 states"]
    model, start, bounds = case.model(), {"p": np.array(case.start, float)}, {"p": case.bounds}

    def each(t, p):
        return dict(zip("abc", model(t, p).reshape(3, -1), strict=True))

    y = dict(zip("abc", case.measured.reshape(3, -1), strict=True))
    fit = lsq.fit(each, case.t, y, start, bounds=bounds)
    assert fit.backend == "fused"
    assert (abs(fit.solution - [-1.5691, -5, -2.2099, -1.7858, 5, 4.1977]) < 0.02).all()
    known = lsq.fit(
        model, case.t, case.measured, start, bounds=bounds, sigma=case.noise, absolute_sigma=True
    )
    # That is about a hundredth of the least standard error.
    assert_allclose(known.solution, [-1.5691, -5, -2.2099, -1.7858, 5, 4.1977], atol=4e-4)
    assert_allclose(known.loglik, -138.222, atol=1e-3)
    fine = case.model(rtol=1e-10, atol=1e-12)

    def residuals(rest, first):
        return (fine(case.t, np.r_[first, rest]) - case.measured) / case.noise

    for end in known.conf_int(method="profile")["p"]:
        start, how = 0.999 * known.solution[1:], {"diff_step": 1e-5, "max_nfev": 40}
        refit = least_squares(residuals, start, bounds=case.bounds, args=(end[0],), **how)
        assert_allclose(2 * refit.cost - known.chi2, 3.8415, atol=2e-3)


def test_a_state_that_rises_from_zero_as_a_fractional_power():
    def avrami(t, k, n):
        return odeint(lambda y, t: n * k * (k * t) ** (n - 1) * (1 - y), 0, t)[:, 0]

    def closed(t, k, n):
        return 1 - np.exp(-((k * t) ** n))

    t = np.linspace(0, 10, 21)
    y = np.random.default_rng(0).normal(closed(t, 0.3, 1.5), 0.005)
    fit, expected = (lsq.fit(model, t, y, {"k": 0.2, "n": 1.8}) for model in (avrami, closed))
    assert fit.backend == "fused"
    assert_same(fit, expected)


@pytest.mark.cpu
def test_the_odd_fit_that_a_loose_tolerance_stalls_needs_no_later_stage(monkeypatch):
    case, seen = odes.cases()["predation, 2 states"], []
    ys, run = case.curves()[:4000], stages.run_stage

    def watched(problem, stage, *args):
        left = run(problem, stage, *args)
        seen.append((stage.first, len(left.index)))
        return left

    monkeypatch.setattr(stages, "run_stage", watched)
    fits = case.ours(case.model(), ys)
    assert all(is_first for is_first, _ in seen)
    assert any(left for _, left in seen)
    assert fits.converged.all()


@pytest.mark.cpu
def test_subjects_of_several_lengths_share_the_code_of_their_integrator():
    def dosed(x, k):
        doses = {"time": x["t"], "amount": x["dose"]}
        return lsq.solve_ode(lambda t, y: -k * y, 0, x["t"], doses=doses)[:, 0]

    def compiled_for(length):
        x, rng = {"t": np.arange(length) ** 1.2, "dose": np.ones(length)}, np.random.default_rng(0)
        since = x["t"][:, None] - x["t"]
        y = np.tril(np.exp(-0.3 * abs(since))).sum(axis=1)
        fit = lsq.fit(dosed, x, rng.normal(y, 1e-4), {"k": 0.5})
        assert_allclose(fit.params["k"], 0.3, 1e-3)
        return kernel._optimised.cache_info().misses

    assert compiled_for(12) == compiled_for(15)
