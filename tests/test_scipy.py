"""`jaxlsq.scipy` against SciPy itself, and against exact answers where SciPy is wrong.

All data are simulated.
"""

import inspect
import json
import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.integrate import odeint
from scipy.sparse.linalg import aslinearoperator

import jaxlsq as lsq
from jaxlsq.scipy import Bounds, OptimizeWarning, curve_fit, least_squares

pytestmark = pytest.mark.filterwarnings("error::scipy.optimize.OptimizeWarning")

X = np.arange(12.0)
NOISE = np.array([3, -1, 4, -1, -5, 9, -2, 6, -5, 3, -5, -8]) / 100
Y = 5 * np.exp(-0.3 * X) + NOISE
P0, RIGHT = (4, 0.2), (5.0249827484, 0.3010248439)
SIGMA = 0.02 * (1 + X)
COVARIANCE = np.outer(SIGMA, SIGMA) * 0.5 ** abs(X - X[:, None])
TIGHT = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}
CASES = json.loads(Path(__file__).with_name("curves.json").read_text())


def decay(x, a, k):
    return a * np.exp(-k * x)


def decay_jac(x, a, k):
    return np.stack([np.exp(-k * x), -a * x * np.exp(-k * x)], axis=1)


def misfit(p, x=X, y=Y):
    return p[0] * np.exp(-p[1] * x) - y


def changed(array, value, index=4):
    array = np.array(array)
    array[index] = value
    return array


def assert_like_scipy(*args, **options):
    ours, theirs = curve_fit(*args, **options), sp.curve_fit(*args, **options, **TIGHT)
    assert_allclose(ours[0], theirs[0], 1e-6)
    assert_allclose(ours[1], theirs[1], 1e-5)


@pytest.mark.parametrize("ours", [curve_fit, least_squares])
def test_arguments_are_in_scipys_order(ours):
    theirs = list(inspect.signature(getattr(sp, ours.__name__)).parameters)
    assert list(inspect.signature(ours).parameters)[: len(theirs)] == theirs


# curve_fit.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"absolute_sigma": True},
        {"sigma": 0.05, "absolute_sigma": True},
        {"sigma": SIGMA},
        {"sigma": list(-SIGMA), "absolute_sigma": True},
        {"sigma": COVARIANCE},
        {"bounds": (0, [10, 1])},
        {"bounds": Bounds([0, 0], [np.inf, 1]), "method": "dogbox", "jac": "3-point"},
        {"method": "trf", "x_scale": [10, 1], "tr_solver": "exact"},
        {"jac": decay_jac, "sigma": SIGMA},
        {"jac": decay_jac, "sigma": COVARIANCE, "method": "trf"},
        {"jac": lambda *args: decay_jac(*args).T, "col_deriv": True},
        {"epsfcn": 1e-13, "diag": [1, 10]},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options):
    assert_like_scipy(decay, list(X), tuple(Y), **options)


@pytest.mark.parametrize("sigma", [None, SIGMA, COVARIANCE])
def test_omitting_nan(sigma):
    assert_like_scipy(decay, X, changed(Y, np.nan), P0, sigma, nan_policy="omit")
    assert_like_scipy(
        decay, changed(X, np.nan, 7), changed(Y, np.nan), P0, sigma, nan_policy="omit"
    )


def test_a_missing_y_keeps_its_x_in_a_running_sum():
    def total(x, a, k):
        return decay(np.cumsum(x), a, k)

    y = changed(total(X, 5, 0.1), np.nan)
    assert_allclose(curve_fit(total, X, y, P0, nan_policy="omit")[0], [5, 0.1])


@pytest.mark.parametrize("method", ["lm", "trf"])
def test_full_output(method):
    call = {"sigma": SIGMA, "method": method, "full_output": True}
    _, _, info, message, flag = curve_fit(decay, X, Y, P0, **call)
    theirs = sp.curve_fit(decay, X, Y, P0, **call, **TIGHT)[2]
    assert flag == 1 and "minimum" in message and info.keys() == theirs.keys()
    assert_allclose(info["fvec"], theirs["fvec"], atol=1e-6)
    if method == "lm":
        assert_array_equal(info["ipvt"], theirs["ipvt"] - theirs["ipvt"].min())
        assert_allclose(abs(np.tril(info["fjac"])), abs(np.tril(theirs["fjac"])), 1e-5)
        assert_allclose(info["qtf"], 0, atol=1e-8)


def func(x, a, b, c):
    return a * np.exp(-b * x) + c


def test_scipys_curve_fit_examples():
    x = np.linspace(0, 4, 50)
    y = func(x, 2.5, 1.3, 0.5) + 0.2 * np.random.default_rng(1).normal(size=50)
    assert_like_scipy(func, x, y)
    bounds = (0, [3.0, 1.0, 0.5])
    with pytest.warns(OptimizeWarning, match="bound of b"):
        popt, pcov = curve_fit(func, x, y, bounds=bounds)
    assert_allclose(popt, sp.curve_fit(func, x, y, bounds=bounds, **TIGHT)[0], 1e-6)
    theirs = sp.curve_fit(func, x, y, bounds=bounds, **TIGHT)[1]
    assert_allclose(pcov[::2, ::2], theirs[::2, ::2], 1e-5)
    assert np.linalg.cond(pcov) == np.inf


def test_scipys_example_of_parameters_far_from_their_start():
    x = np.linspace(0, 4, 50)
    for options in ({}, {"x_scale": [1000, 1, 1]}):
        popt, _ = curve_fit(func, x, func(x, 500000, 0.01, 15), method="trf", **options)
        assert_allclose(popt, [500000, 0.01, 15], 1e-6)


# The engine's own tests take all the cases; here, those that the adapter could spoil.
ADAPTED = [
    c for c in CASES if {"bounds", "sigma", "dtype"} & c.keys() or "stderr" not in c["expect"]
]


@pytest.mark.long
@pytest.mark.parametrize("case", ADAPTED, ids=lambda case: case["name"])
def test_hard_curves(case):
    names, expect = list(case["p0"]), case["expect"]
    scope = {name: getattr(np, name) for name in ("exp", "log", "sqrt")}
    model = eval(f"lambda x, {', '.join(names)}: {case['model']}", scope)
    x, y = (np.array(case[key], case.get("dtype")) for key in "xy")
    limits = np.array([case.get("bounds", {}).get(name, [None] * 2) for name in names], float)
    bounds = np.where(np.isnan(limits), [-np.inf, np.inf], limits).T
    blind = {
        "optimum_on_bound": ["c"],
        "as_many_points_as_parameters": names,
    }.get(case["name"], expect.get("unidentifiable", []))
    with pytest.warns(OptimizeWarning, match=", ".join(blind)) if blind else nullcontext():
        popt, pcov, info, *_ = curve_fit(
            model, x, y, list(case["p0"].values()), case.get("sigma"), bounds=bounds, method="trf",
            full_output=True,
        )  # fmt: skip
    errors = np.sqrt(np.diag(pcov))
    assert [name for name, e in zip(names, errors, strict=True) if not e < np.inf] == blind
    assert_allclose(info["fvec"] @ info["fvec"], expect["sse"], 1e-5, atol=1e-25)
    right = [expect["params"][name] for name in names] if "params" in expect else None
    if expect.get("stderr"):
        assert_allclose(errors, [expect["stderr"][name] for name in names], 1e-3)
        assert (abs(popt - right) < 0.01 * errors).all()
    elif right:
        assert_allclose(popt, right, 1e-7)
    if case["name"] == "equal_bounds_fix_parameter":
        assert_allclose(errors, [0.026377, 0.004922, 0], 1e-3)


def catches_errors(x, a, k):
    try:
        k = float(k)
    except TypeError:
        k = P0[1]
    return decay(x, a, k)


def shifts_x(x, a, k):
    x *= -1
    return a * np.exp(k * x)


def fills_an_array(x, a, k):
    out = np.zeros_like(x)
    out[x < 5], out[x >= 5] = decay(x[x < 5], a, k), decay(x[x >= 5], a, k)
    return out


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, k: [a * math.exp(-k * t) for t in x],
        lambda x, a, k: decay(x, a, k) if k > 0 else np.full(12, np.inf),
        lambda x, a, k: decay(x, a if isinstance(a, float) else 1.0, k),
        lambda x, *p: decay(x, *np.array(p, float)),
        lambda x, a, k: odeint(lambda y, _: -k * y, a, x, rtol=1e-12, atol=1e-12)[:, 0],
        lambda x, a, k: a * jnp.exp(-k * x),
        np.vectorize(decay),
        lsq.blackbox(decay),
        partial(lambda x, a, k, scale: scale * decay(x, a, k), scale=1),
        catches_errors,
        shifts_x,
        fills_an_array,
    ],
)
def test_any_model(model):
    popt, pcov = curve_fit(model, X, Y, P0)
    assert_allclose(popt, RIGHT, 1e-8)
    assert_allclose(pcov, sp.curve_fit(decay, X, Y, P0, **TIGHT)[1], 1e-5)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("x", "pick"),
    [
        (pd.Series(X), lambda x: x.iloc[:]),
        (pd.DataFrame({"t": X, "site": "north"}), lambda x: x.t.values),
        ({"t": X, "unit": "s"}, lambda x: x["t"]),
        ((X, X + 1), lambda x: x.min(axis=0)),
        (None, lambda x: X),
    ],
)
def test_any_xdata(x, pick):
    assert_allclose(curve_fit(lambda x, a, k: decay(pick(x), a, k), x, Y, P0)[0], RIGHT, 1e-9)


def test_a_single_value_is_broadcast():
    assert_like_scipy(lambda x, c: c, X, Y)
    assert_like_scipy(lsq.blackbox(lambda x, a, k: decay(x, a, k) - Y), X, 0, P0)


@pytest.mark.long
def test_a_black_box_keeps_its_side_effects_and_its_own_errors():
    seen = []

    def model(x, a, k):
        seen.append(float(k))
        if k > 0.29 and a < 0:
            raise KeyError("mine")
        return decay(x, a, k)

    assert curve_fit(model, X, Y, P0)[0][1] == seen[-1] and len(seen) > 10
    with pytest.raises(KeyError, match="mine"):
        curve_fit(model, X, -Y, (-4, 0.2))


def test_a_start_on_a_bound_where_the_model_is_undefined():
    def model(x, a, k):
        return decay(x, math.exp(math.log(a)), k)

    assert_allclose(curve_fit(model, X, Y, (0, 0.2), bounds=(0, 10))[0], RIGHT, 1e-8)


def test_a_parameter_whose_exact_slope_is_zero_still_moves():
    popt, _ = curve_fit(lambda x, a, k: decay(x, a, k**2), X, Y, (4, 0))
    assert_allclose(popt ** [1, 2], RIGHT, 1e-8)


def test_the_given_jacobian_is_used_and_a_wrong_one_that_stalls_is_replaced():
    def jac(x, a, k):
        seen.append(k)
        return decay_jac(x, a, k)

    seen = []
    assert curve_fit(decay, X, Y, P0, jac=jac)[0][1] in seen and len(set(seen)) > 2
    assert_allclose(curve_fit(decay, X, Y, P0, jac=lambda *a: -decay_jac(*a))[0], RIGHT, 1e-9)


@pytest.mark.long
def test_inputs_that_scipy_gets_wrong():
    masked = np.ma.masked_equal(changed(Y, -999), -999)
    assert_allclose(curve_fit(decay, X, masked, P0)[0], [5.0225353993, 0.2992448166], 1e-9)
    assert_allclose(least_squares(misfit, P0, args=(X, masked)).x, [5.0225353993, 0.2992448166])
    assert_allclose(curve_fit(decay, X, Y[:, None], P0)[0], RIGHT, 1e-9)
    unseen = curve_fit(decay, X, Y, P0, np.where(X < 6, 1, np.inf))[1]
    assert_allclose(unseen, sp.curve_fit(decay, X[:6], Y[:6], P0)[1], 1e-5)
    with pytest.raises(ValueError, match="indexes"):
        curve_fit(decay, pd.Series(X), pd.Series(Y).sort_values(), P0)
    for bad in (0, np.nan):
        with pytest.raises(ValueError, match=r"sigma.*row 4"):
            curve_fit(decay, X, Y, P0, changed(SIGMA, bad))
    with pytest.raises(RuntimeError, match="not finite in the initial point, at row 0"):
        curve_fit(lambda x, a, b: a * np.log(x - b), X, Y, (1, 0.5))
    # The model is flat at the default start.
    assert_allclose(curve_fit(decay, 400 + 100 * X, Y)[0], [16.752062688, 0.00301024844])


def test_complex_data():
    def model(x, r, t):
        return r / (1 + 1j * x * t)

    popt, pcov = curve_fit(model, X, model(X, 5, 0.4) + NOISE + 1j * NOISE[::-1], P0)
    assert_allclose([*popt, *np.diag(pcov) ** 0.5], [5.017553, 0.402642, 0.0328827, 0.004342], 1e-4)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"ydata": changed(Y, np.nan)}, ValueError, "ydata.*row 4"),
        ({"xdata": changed(X, np.inf)}, ValueError, "xdata.*row 4"),
        ({"ydata": changed(Y, np.nan), "nan_policy": "raise"}, ValueError, "ydata.*row 4"),
        ({"nan_policy": "propagate"}, ValueError, "nan_policy"),
        ({"xdata": [], "ydata": []}, ValueError, "empty"),
        ({"ydata": Y[:5]}, ValueError, r"\(5,\).*\(12,\)"),
        ({"f": lambda x, *p: x, "p0": None}, ValueError, "number of fit parameters"),
        (
            {"f": lambda x, a, b, c: x, "p0": None, "xdata": [1, 2], "ydata": [1, 2]},
            TypeError,
            "=3",
        ),
        ({"p0": [1]}, TypeError, "missing"),
        ({"sigma": SIGMA[:5]}, ValueError, "sigma"),
        ({"sigma": -np.eye(12)}, ValueError, "positive definite"),
        ({"bounds": (0, 10), "method": "lm"}, ValueError, "bounds"),
        ({"bounds": (1, 10)}, ValueError, "outside"),
        ({"method": "newton"}, ValueError, "method"),
        ({"args": (1,)}, ValueError, "args"),
        ({"loss": "huber"}, TypeError, "method='trf'"),
        ({"tolerance": 1, "method": "trf"}, TypeError, "tolerance"),
        ({"maxfev": 2}, RuntimeError, "Optimal parameters not found.*maxfev = 2"),
        ({"p0": (1, -1e3), "method": "trf"}, ValueError, "not finite"),
    ],
)
def test_curve_fit_raises_what_scipy_does(change, kind, words):
    call = {"f": decay, "xdata": X, "ydata": Y, "p0": P0} | change
    with pytest.raises(kind), np.errstate(all="ignore"):
        sp.curve_fit(**call)
    with pytest.raises(kind, match=words):
        curve_fit(**call)


@pytest.mark.parametrize(
    "options",
    [
        {"factor": 1},
        {"method": "trf", "workers": 2},
        {"method": "trf", "tr_options": {"damp": 1}},
    ],
)
def test_what_cannot_be_honoured_is_refused(options):
    with pytest.raises(ValueError, match="cannot be honoured"):
        curve_fit(decay, X, Y, P0, **options)


# least_squares.


def rosenbrock(x):
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def broyden(x):
    f = (3 - x) * x + 1
    f[1:] -= x[:-1]
    f[:-1] -= 2 * x[1:]
    return f


def broyden_jac(x):
    return sparse.diags_array([-1.0, 3 - 2 * x, -2.0], offsets=[-1, 0, 1], shape=(x.size,) * 2)


def cubic_loss(z):
    return np.array([3 * (np.cbrt(1 + z) - 1), (1 + z) ** (-2 / 3), -2 / 3 * (1 + z) ** (-5 / 3)])


def assert_same_result(*args, **options):
    ours, theirs = least_squares(*args, **options), sp.least_squares(*args, **options, **TIGHT)
    assert ours.keys() == theirs.keys() and ours.success and ours.status == 1
    for key in ("x", "cost", "fun", "jac", "grad", "optimality", "active_mask"):
        assert_allclose(ours[key], theirs[key], 1e-5, atol=1e-6, err_msg=key)
    assert (ours.njev is None) == (theirs.njev is None)


@pytest.mark.parametrize("method", ["trf", "dogbox", "lm"])
def test_args_and_kwargs(method):
    assert_same_result(misfit, P0, method=method, args=(X,), kwargs={"y": 2 * Y})


def test_scipys_least_squares_examples():
    def parts(x):
        value = x[0] + 1j * x[1] - (0.5 + 0.5j)
        return np.array([value.real, value.imag])

    assert_same_result(rosenbrock, np.array([2, 2]))
    assert_same_result(
        rosenbrock, [2, 2], lambda x: [[-20 * x[0], 10], [-1, 0]], ([-np.inf, 1.5], np.inf)
    )
    assert_same_result(parts, (0.1, 0.1), bounds=([0, 0], [1, 1]))


@pytest.mark.long
@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan", cubic_loss])
def test_losses(loss):
    options, y = {"loss": loss, "f_scale": 0.1}, changed(Y, 4)
    assert_same_result(misfit, (5, 0.28), args=(X, y), **options)
    if loss in ("arctan", cubic_loss):
        assert_same_result(lsq.blackbox(misfit), (5, 0.28), args=(X, y), **options)
        assert_like_scipy(lsq.blackbox(decay), X, y, (5, 0.28), method="trf", **options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fun", "size", "option"),
    [
        (broyden, 100_000, "jac_sparsity"),
        (broyden, 100_000, None),
        (lsq.blackbox(broyden), 20_000, "jac_sparsity"),
        (lsq.blackbox(broyden), 20_000, "jac"),
    ],
)
def test_large_sparse_systems(fun, size, option):
    start = -np.ones(size)
    options = {"jac_sparsity": broyden_jac(start), "jac": broyden_jac}
    result = least_squares(fun, start, **({option: options[option]} if option else {}))
    assert result.success and abs(broyden(result.x)).max() < 1e-10
    assert sparse.issparse(result.jac) == bool(option)
    assert_allclose(result.jac @ start, broyden_jac(result.x) @ start, 1e-6)
    assert_allclose(result.jac.T @ start, broyden_jac(result.x).T @ start, 1e-6)


def test_an_operator_as_jacobian():
    result = least_squares(misfit, P0, lambda p: aslinearoperator(decay_jac(X, *p)))
    assert_allclose(result.x, RIGHT, 1e-9)


def test_fewer_residuals_than_variables():
    result = least_squares(lambda x: x @ x - 4, [1, 2])
    assert result.success and result.jac.shape == (1, 2)
    assert_allclose(result.x @ result.x, 4)


def test_limit_on_evaluations():
    for limit in (1, 2):
        result = least_squares(misfit, P0, max_nfev=limit)
        assert (result.success, result.status, result.nfev) == (False, 0, limit)
        assert_allclose(result.fun, misfit(result.x))


def test_callback_and_verbose(capsys):
    seen = []
    result = least_squares(misfit, P0, callback=seen.append, verbose=2)
    assert_array_equal(seen[-1], result.x)
    assert capsys.readouterr().out.count("Iteration") == len(seen) > 2

    def stop(intermediate_result):
        if intermediate_result.nit == 2:
            raise StopIteration

    result = least_squares(misfit, P0, callback=stop)
    assert (result.status, result.success) == (-2, False)
    assert_array_equal(result.x, seen[1])


@pytest.mark.parametrize(
    "change",
    [
        {"method": "newton"},
        {"jac": "5-point"},
        {"jac": lambda p: np.ones((3, 2))},
        {"jac_sparsity": np.ones((3, 2))},
        {"jac_sparsity": np.ones((12, 2)), "method": "lm"},
        {"loss": "l1"},
        {"loss": "huber", "method": "lm"},
        {"loss": lambda z: np.ones((4, 12))},
        {"x0": [[4, 0.2]]},
        {"x0": [4j, 0.2]},
        {"bounds": (0, 1, 2)},
        {"bounds": (10, 0)},
        {"bounds": ([0, 0, 0], 10)},
        {"bounds": (0, 1)},
        {"x_scale": [-1, 1]},
        {"x_scale": "auto"},
        {"ftol": None, "xtol": None, "gtol": None},
        {"max_nfev": 0},
        {"verbose": 3},
        {"fun": lambda p: np.outer(p, p)},
        {"fun": lambda p: p * np.nan},
        {"fun": lambda p: p[0], "method": "lm"},
    ],
    ids=lambda change: "-".join(change),
)
def test_least_squares_raises_what_scipy_does(change):
    for solve in (sp.least_squares, least_squares):
        with pytest.raises(ValueError):
            solve(**{"fun": misfit, "x0": P0} | change)
