"""`solve_ode` with plain numbers, against closed forms and SciPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import interp1d
from scipy.optimize import brentq
from scipy.special import i0e
from scipy.stats import poisson

import jaxlsq as lsq
from tests.ode.systems import (
    HOURS,
    absorbed,
    assert_near,
    bateman,
    by_scipy,
    infused,
    predation,
    robertson,
    saturable,
    van_der_pol,
)

T, long = np.linspace(0, 48, 25), pytest.mark.long
HELD = interp1d([0, 30, 30.1, 50], [0, 1, 0, 0], "previous")


def decay(t, y, k):
    return -k * y


@pytest.mark.parametrize(
    ("rates", "y0", "t", "args"),
    [
        (saturable, [10, 0], HOURS, (1.2, 1.5, 4.0)),
        (predation, [10, 5], np.linspace(1, 40, 30), (1.1, 0.4, 0.1, 0.4)),
        (robertson, [1, 0, 0], np.logspace(-3, 9, 25), (0.04, 3e7, 1e4)),
        (van_der_pol, [2, 0], np.linspace(1, 2000, 20), (1000.0,)),
    ],
    ids=["kinetics", "oscillating", "stiff", "stiff by turns"],
)
def test_against_scipy(rates, y0, t, args):
    # An explicit method alone would need millions of steps for the stiff ones.
    found = lsq.solve_ode(rates, y0, t, args, max_steps=5000)
    assert type(found) is np.ndarray
    assert found.dtype == np.float64
    assert_near(found, by_scipy(rates, y0, t, args, atol=1e-18), 1e-6)
    assert not jax.config.jax_enable_x64


def test_fifty_states():
    def chain(t, y, k):
        return k * (np.concatenate([np.zeros(1), y[:-1]]) - y)

    t = np.linspace(5, 80, 16)
    found = lsq.solve_ode(chain, np.eye(50)[0], t, (1.0,))
    assert_near(found, poisson.pmf(np.arange(50), t[:, None]), 1e-8)


@pytest.mark.parametrize("units", [(1e-12, 1e-9, 1e9), (1e9, 1e12, 1e-12)])
def test_units_do_not_matter(units):
    second, first_unit, second_unit = units

    def rates(t, y, ka, ke, ratio):
        return -ka * y[0], ka * ratio * y[0] - ke * y[1]

    args = 1 / second, 0.2 / second, second_unit / first_unit
    found = lsq.solve_ode(rates, [first_unit, 0], HOURS * second, args)
    assert_allclose(found[:, 1] / second_unit, bateman(HOURS, 1, 0.2), 1e-7)


def test_a_stiff_step_sees_the_error_of_a_sum_of_inputs():
    def rates(t, y):
        return 1e9 * (1 - y[0]), np.cos(t)

    assert_allclose(lsq.solve_ode(rates, [0, 0], [30, 60])[:, 1], np.sin([30, 60]), atol=1e-7)


def test_a_tolerance_is_heeded():
    errors = [
        abs(lsq.solve_ode(decay, 1, [5], (1.0,), rtol=rtol)[0, 0] * np.exp(5) - 1)
        for rtol in (1e-4, 1e-8, 1e-12)
    ]
    assert 1e-7 < errors[0] < 5e-4
    assert errors[1] < 5e-8
    assert errors[2] < 1e-11


def test_a_tail_keeps_its_digits():
    assert_allclose(lsq.solve_ode(decay, 1, [90], (1.0,), max_steps=500), np.exp(-90), 1e-6)
    assert_allclose(lsq.solve_ode(decay, 1, [200], (1.0,), atol=0), np.exp(-200), 1e-6)
    found = lsq.solve_ode(lambda t, y: y * (t - 30), 1, [5, 60])
    assert_allclose(found[:, 0], [np.exp(-137.5), 1], 1e-6)


def test_a_tail_that_is_only_rounding_spoils_no_other():
    found = lsq.solve_ode(lambda t, y: (1 - np.exp(y[0]), -y[1]), [1, 1], [90], max_steps=500)[0]
    assert abs(found[0]) < 1e-14
    assert_allclose(found[1], np.exp(-90), 1e-6)


def test_times_in_any_order():
    t = np.array([[3, -1, 0, 3], [-0.5, np.nan, 1, 2]])
    assert_allclose(lsq.solve_ode(decay, 1, t, (1.0,), t0=0.5), np.exp(0.5 - t)[..., None], 1e-7)
    assert lsq.solve_ode(decay, [1, 2], [], (1.0,)).shape == (0, 2)


def test_complex_states():
    assert_allclose(lsq.solve_ode(decay, 1 + 0j, T, (1j,))[:, 0], np.exp(-1j * T), 1e-6)


@pytest.mark.parametrize(
    "doses",
    [
        {"time": [12, 0, 25, 3], "amount": [1, 2, 3, np.nan]},
        pd.DataFrame({"times": [12, 0, 25, np.nan], "amounts": [1, 2, 3, 4], "state": 0}),
        ([12, 0, 25, 25], [[1, 0], [2, 0], [1, 0], [2, 0]]),
    ],
    ids=["dict", "table", "tuple"],
)
def test_doses(doses):
    found = lsq.solve_ode(absorbed, [0, 0], T, (1.0, 0.2), doses=doses)
    expected = sum(amount * bateman(T - at, 1, 0.2) for at, amount in [(12, 1), (0, 2), (25, 3)])
    assert_allclose(found[:, 1], expected, 1e-7)
    assert found[0, 0] == 2


def test_infusions_that_overlap():
    doses = {"time": [1, 2, 30], "amount": [1, 2, 1], "duration": [3, 5, 0], "state": 1}
    found = lsq.solve_ode(absorbed, [0, 0], T, (1.0, 0.2), doses=doses)
    bolus = np.exp(-0.2 * (T - 30)) * (T >= 30)
    assert_allclose(found[:, 1], infused(T, 1, 3, 0.2) + 2 * infused(T, 2, 5, 0.2) + bolus, 1e-7)


def branching(t, y):
    change = np.zeros(1)
    change[0] = -0.2 * math.exp(0 * t) * max(y[0], 0)
    if 4.5 <= t < 4.51:
        return change + 100
    if t < 4.5 or t >= 4.51:
        return change


def pulse_at(knots):
    values = np.eye(len(knots))[2]
    return lambda t, y: np.interp(t, knots, values), np.trapezoid(values, knots)


@pytest.mark.parametrize(
    ("rates", "last"),
    [
        (branching, infused(48, 4.5, 0.01, 0.2)),
        pulse_at(np.array([0, 4.5, 4.51, 4.52, 50])),
        pulse_at(np.arange(0, 50, 0.25)),
        (lambda t, y: np.where(t % 5 < 0.1, 1, 0), 1),
        (lambda t, y: jnp.array([0, 1.0, 0])[jnp.searchsorted(jnp.array([1, 1.1]), t)], 0.1),
        (lambda t, y: np.where(y < 1, 0.25, 0.5), 23),
        (lambda t, y: np.maximum(t - 1, 0) ** 1.5, 47**2.5 / 2.5),
        (lambda t, y: np.maximum(0, 1 - abs(t - 30) / 0.1), 0.1),
        (lambda t, y: np.clip(t - 30, 0, 0.1) - np.clip(t - 30.2, 0, 0.1), 0.02),
        (lambda t, y: HELD(t), 0.1),
    ],
    ids="if,table,even table,periodic,held,of a state,corner,peak,ramps,steps".split(","),  # noqa: SIM905
)
def test_no_pulse_or_switch_is_passed_over(rates, last):
    assert_allclose(lsq.solve_ode(rates, 0, [48])[0], last, 1e-6)


def test_a_peak_that_only_just_passes_a_threshold():
    def rates(t, y, ka, threshold):
        return *absorbed(t, y[:2], ka, 0.2), np.where(y[1] > threshold, 1, 0)

    def excess(t, ka, threshold):
        return bateman(t, ka, 0.2) - threshold

    for ka in np.random.default_rng(0).uniform(0.5, 3, 30):
        peak = np.log(ka / 0.2) / (ka - 0.2)
        args = ka, 0.9995 * bateman(peak, ka, 0.2)
        above = brentq(excess, peak, 48, args) - brentq(excess, 0, peak, args)
        assert_allclose(lsq.solve_ode(rates, [1, 0, 0], [48], args, rtol=1e-5)[0, 2], above, 0.02)
    found = lsq.solve_ode(lambda t, y: (1 - t, y[0] > 0.499), [0, 0], [3])
    assert_allclose(found[0, 1], 2 * np.sqrt(0.002), 1e-7)


PULSES = {
    # Each is of a time, a place and a width, and has an area of 1.
    "gaussian": lambda t, c, w: np.exp(-(t - c) * (t - c) / (2 * w * w)) / (w * np.sqrt(2 * np.pi)),
    "edges": lambda t, c, w: (np.tanh((t - c) / w) - np.tanh((t - c) / w - 20)) / (40 * w),
    "alpha": lambda t, c, w: t / w**2 * np.exp(-t / w),
    "logistic": lambda t, c, w: (
        1 / (1 + np.exp((c - t) / w)) / (1 + np.exp((t - c) / w - 30)) / (30 * w)
    ),
    "sech": lambda t, c, w: 0.5 / w / np.cosh((t - c) / w) ** 2,
    "flat top": lambda t, c, w: (
        20 * np.sin(np.pi / 20) / (2 * np.pi * w) / (1 + ((t - c) / w) ** 20)
    ),
    "weibull": lambda t, c, w: 3 * t**2 / w**3 * np.exp(-((t / w) ** 3)),
    "late": lambda t, c, w: np.maximum(t - c, 0) / w**2 * np.exp(-np.maximum(t - c, 0) / w),
    "lognormal": lambda t, c, w: (
        np.exp(-0.5 * (np.log(t / c) * c / w) ** 2 - 0.5 * (w / c) ** 2) / (w * np.sqrt(2 * np.pi))
    ),
    "gamma": lambda t, c, w: (
        (t / w * np.exp(1 - t / w)) ** 100.0 / (w * np.exp(100) * math.gamma(101) / 100.0**101)
    ),
    "of ten": lambda t, c, w: 10 ** -(((t - c) / w) ** 2) / (w * np.sqrt(np.pi / np.log(10))),
    "daily": lambda t, c, w: np.exp(-(((t % 24 - c / 2) / w) ** 2)) / (2 * w * np.sqrt(np.pi)),
    "crests": lambda t, c, w: (np.sin(np.pi * (t - c) / 2) > np.cos(w)) * np.pi / (48 * w),
    "von Mises": lambda t, c, w: np.exp((np.cos(np.pi * (t - c) / 2) - 1) / w) / (48 * i0e(1 / w)),
}


@pytest.mark.parametrize(
    "name",
    [n if i < 3 or n == "crests" else pytest.param(n, marks=long) for i, n in enumerate(PULSES)],
)
def test_no_smooth_pulse_is_passed_over(name):
    def rates(t, y, place, width):
        return 1 + PULSES[name](t, place, width)

    rng = np.random.default_rng(0)
    for place, width in zip(rng.uniform(5, 40, 20), 10 ** rng.uniform(-4, -1, 20), strict=True):
        for rtol, within in (1e-9, 1e-5), (1e-5, 0.03):
            found = lsq.solve_ode(rates, 0, [48], (place, width), rtol=rtol, max_steps=3000)
            assert_allclose(found - 48, 1, within, err_msg=f"{place} {width} {rtol}")


def test_a_pulse_is_found_backward_too():
    found = lsq.solve_ode(lambda t, y: PULSES["gaussian"](t, -31, 1e-3), 1, [-48, 48])
    assert_allclose(found[:, 0], [0, 1], atol=1e-7)


def test_a_state_that_is_only_rounding():
    def rates(t, y):
        return -y[0], y[0] * 3 / 3 * 0.1 - y[0] * 0.1

    assert_allclose(lsq.solve_ode(rates, [1, 0], [5])[0], [np.exp(-5), 0], 1e-7, 1e-15)


@pytest.mark.parametrize(
    ("rates", "y0", "options", "message"),
    [
        (lambda t, y: y * y, 1, {}, "stopped at t=1, short of t=2"),
        (lambda t, y: np.sqrt(3 - t), 0, {}, "stopped at t=3, short of t=4"),
        (lambda t, y: y * y, np.nan, {}, "stopped at t=0"),
        (lambda t, y: np.cos(1e6 * t), 0, {}, "100,250 steps"),
        (lambda t, y: -np.sign(y), 1, {"max_steps": 2000}, "stopped at t=1.* 2,000 steps"),
    ],
)
def test_a_failure_gives_the_time_reached(rates, y0, options, message):
    with pytest.raises(lsq.IntegrationError, match=message):
        lsq.solve_ode(rates, y0, T, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rates": 3}, "must be a function"),
        ({"rates": lambda t, y, *_: y[0]}, "must be 2 numbers"),
        ({"rates": lambda t, y, *_: None}, "return statement"),
        ({"y0": [1, [2, 3]]}, "y0 must be an array"),
        ({"rates": lambda t, y, *_: (y[0], y[2])}, "index 2"),
        ({"y0": []}, "at least one state"),
        ({"t": ["a"]}, "t must be real"),
        ({"rtol": 0}, "rtol must be positive"),
        ({"atol": [1, 2, 3]}, "one for each state"),
        ({"doses": [(0, 1), (2, 3)]}, "dict or a table"),
        ({"doses": {"time": 0, "amt": 1}}, "'amt'"),
        ({"doses": {"time": [0, 1], "amount": [1, 2, 3]}}, "one for each dose"),
        ({"doses": {"time": -1, "amount": 1}}, "before the start"),
        ({"doses": {"time": 0, "amount": 1, "state": 2}}, "from 0 to 1"),
        ({"doses": {"time": 0, "amount": 1, "state": np.nan}}, "state of a dose is NaN"),
        ({"doses": {"time": 0, "amount": 1, "duration": -1}}, "cannot be negative"),
    ],
)
def test_bad_arguments(changes, message):
    given = {"rates": absorbed, "y0": [1, 0], "t": T, "args": (1.0, 0.2)} | changes
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        lsq.solve_ode(**given)
