"""Pulses that are timed by a state or written inside JAX's control flow, against their areas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.special import expi

import jaxlsq as lsq
from tests.ode.test_solutions import PULSES

long = pytest.mark.long
PLACES = np.array([17.0, 31.0])


def box(t, place, width=0.01):
    return jnp.where((t > place) & (t < place + width), 1 / width, 0)


def gaussian(t, place, width=0.01):
    return jnp.exp(-(((t - place) / width) ** 2)) / (width * np.sqrt(np.pi))


SHAPES = PULSES | {
    "box": box,
    "window": lambda t, c, w: (abs(t - c) < w) / (2 * w),
    "triangle": lambda t, c, w: np.maximum(0, 1 - abs(t - c) / w) / w,
    "tent": lambda t, c, w: np.maximum(0, np.minimum(t - c, c + 2 * w - t)) / w**2,
    "ramps": lambda t, c, w: (np.clip(t, c, c + w) - np.clip(t, c + w, c + 2 * w) + w) / w**2,
    "hinges": lambda t, c, w: np.maximum(t - c - w * np.arange(3), 0) @ np.array([1, -2, 1]) / w**2,
}
QUICK = ("gaussian", "edges", "triangle")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=long) for n in SHAPES])
def test_a_pulse_that_is_timed_by_a_clock(name):
    def rates(t, y, place, width):
        return 2, 1 + 2 * SHAPES[name](y[0], place, width)

    rng = np.random.default_rng(0)
    for place, width in zip(rng.uniform(5, 40, 20), 10 ** rng.uniform(-3, -1, 20), strict=True):
        found = lsq.solve_ode(rates, [0, 0], [24], (place, width), max_steps=5000)
        assert_allclose(found[0, 1] - 24, 1, 1e-5, err_msg=f"{place} {width}")


@long
def test_a_band_of_two_hill_functions():
    def rates(t, y):
        return 1, 1 / (1 + (30 / y[0]) ** 60.0) / (1 + (y[0] / 33) ** 60.0)

    area = quad(lambda x: rates(0, [x])[1], 10, 90, points=[30, 33], epsabs=1e-12)[0]
    assert_allclose(lsq.solve_ode(rates, [1, 0], [5000])[0, 1], area, 1e-7)


def test_corners_that_make_no_pulse_take_no_more_steps():
    def rates(t, y):
        return -1e3 * np.maximum(y[0] - 1, 0), 1e3 * np.maximum(y[0] - 1, 0) - y[1]

    found = lsq.solve_ode(rates, [2, 0], [50], max_steps=400)
    assert_allclose(found[0], [1, np.exp(-50) / 0.999], 1e-6)


def test_a_state_that_passes_through_a_layer_and_falls_back():
    def rates(t, y, height):
        return y[1], -1, 1 + gaussian(y[0], height, 1e-3) * abs(y[1])

    for height in np.linspace(0.05, 0.45, 9):
        assert_allclose(lsq.solve_ode(rates, [0, 1, 0], [2], (height,))[0, 2], 4, 1e-6)


@pytest.mark.parametrize("is_driven", [False, pytest.param(True, marks=long)])
def test_a_stiff_state_that_only_just_passes_a_threshold(is_driven):
    def rates(t, y, peak):
        target = 1 - (t - peak) ** 2 if is_driven else y[1]
        return 1e9 * (target - y[0]), 2 * (peak - t), y[0] > 1 - 1e-4

    for peak in np.linspace(1.5, 9.5, 9):
        found = lsq.solve_ode(rates, [0, 1 - peak**2, 0], [10], (peak,), max_steps=2000)
        assert_allclose(found[0, 2], 0.02, 1e-4)


def scanned(pulse, t, places):
    return lax.scan(lambda total, place: (total + pulse(t, place), None), 0 * t, places)[0]


def counted(pulse, t, places, end=2):
    return lax.fori_loop(0, end, lambda i, total: total + pulse(t, places[0] + 14 * i), 0 * t)


def ruled(pulse, t, places):
    function = jax.custom_jvp(lambda t, places: pulse(t, places).sum())
    function.defjvp(lambda args, moves: jax.jvp(function.fun, args, moves))
    return function(t, places)


WRITINGS = {
    "scan": scanned,
    "fori_loop": counted,
    "custom_jvp": ruled,
    "map": lambda pulse, t, places: lax.map(lambda place: pulse(t, place), places).sum(),
    "carried": lambda pulse, t, places: lax.scan(
        lambda since, _: (since - 14, pulse(since, 17)), t, length=2, reverse=True
    )[1].sum(),
    "nested": lambda pulse, t, places: (
        scanned(lambda t, place: counted(pulse, t, [place]), t, places / 2) / 2
    ),
    "cond": lambda pulse, t, places: lax.cond(t > 1, lambda: pulse(t, places).sum(), lambda: 0 * t),
    "checkpoint": lambda pulse, t, places: jax.checkpoint(pulse)(t, places).sum(),
    "long": lambda pulse, t, places: scanned(pulse, t, jnp.linspace(*places, 100)) / 50,
}


@pytest.mark.parametrize(
    ("name", "pulse"),
    [
        (name, pulse)
        if (name, pulse) in [("scan", box), ("fori_loop", gaussian), ("cond", box)]
        else pytest.param(name, pulse, marks=long)
        for name in WRITINGS
        for pulse in (box, gaussian)
    ],
)
def test_a_pulse_inside_control_flow(name, pulse):
    found = lsq.solve_ode(
        lambda t, y, at: WRITINGS[name](pulse, t, jnp.asarray(at)), 0, [48], PLACES
    )
    assert_allclose(found, 2, 1e-6)


@long
def test_a_loop_of_unknown_length_needs_max_step():
    def rates(t, y, count):
        return counted(gaussian, t, PLACES, jnp.asarray(count).astype(int))

    with pytest.raises(ValueError, match=r"loop of unknown length.*max_step"):
        lsq.solve_ode(rates, 0, [48], (2.0,))
    assert_allclose(lsq.solve_ode(rates, 0, [48], (2.0,), max_step=0.01), 2, 1e-6)


@long
def test_the_loop_of_a_special_function_needs_no_max_step():
    found = lsq.solve_ode(lambda t, y: jax.scipy.special.expi(1 + t), 0, [1])
    assert_allclose(found, quad(expi, 1, 2)[0], 1e-7)


@long
@pytest.mark.parametrize("pulse", [box, gaussian])
def test_the_place_of_a_scanned_pulse_of_a_clock_is_fitted(pulse):
    def model(t, place, k):
        def rates(t, y):
            return 1, scanned(pulse, y[0], place + jnp.array([0, 14])) - k * y[1]

        return lsq.solve_ode(rates, [0, 0], t)[:, 1]

    t = np.array([10, 20, 25, 35, 48.0])
    since = t[:, None] - PLACES
    area = np.expm1(1e-3) / 1e-3 if pulse is box else np.exp(1e-6 / 4)
    y = area * np.where(since > 0, np.exp(-0.1 * since), 0).sum(axis=1)
    assert_allclose(lsq.fit(model, t, y, {"place": 16, "k": 0.2}).solution, [17, 0.1], 1e-6)
