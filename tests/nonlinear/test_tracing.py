"""Models as people write them, their derivatives, and what is compiled when."""

import functools
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.special

import jaxlsq as lsq
from jaxlsq.arrays import precision
from jaxlsq.backends.fused.cpu import kernel as cpu
from jaxlsq.backends.xla import kernels
from jaxlsq.inference.delta import linearize_function
from jaxlsq.tracing import blackbox
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.reach import is_library
from tests.nonlinear.common import (
    BACKENDS,
    P0,
    X,
    assert_agrees,
    curves,
    decay,
    numpy_decay,
    scipy_fit,
)

Y = curves()
BACKGROUND = np.zeros(32)
SHIFT = 0.0


class Instrument:
    def __call__(self, x, a, k, c):
        return decay(x, a, k, c)

    def response(self, x, a, k, c):
        return numpy_decay(x, a, k, c)


@pytest.mark.parametrize(
    "model",
    [
        numpy_decay,
        Instrument(),
        Instrument().response,
        jax.jit(decay),
        functools.partial(lambda name, x, a, k, c: decay(x, a, k, c), "label"),
        lambda x, *p: numpy_decay(np.asarray(x), *p),
        lambda x, a, *, k, c, verbose=False: decay(x, a, k, c),
        lambda x, **p: decay(x, **p),
    ],
)
def test_kinds_of_callable(model):
    assert_agrees(lsq.fit(model, X, Y, P0), scipy_fit(Y))


def accumulated(x, a, b):
    total = np.zeros(len(x))
    for power, scale in enumerate((a, b)):
        total += scale * np.exp(-x * b) ** power
    return total


def assigned(x, a, b):
    y = np.zeros_like(x)
    y[x > 1] = a * np.sin(b)
    head = y[:5]
    head += b**2
    y[y < 0] = 0
    return y


def piecewise(x, a, b):
    y, late = np.zeros_like(x), X > 1
    alias = [y]
    y[late] = a * np.exp(-b * x[late])
    y += b
    return alias[0]


NUMPY_MODELS = [
    piecewise,
    accumulated,
    assigned,
    lambda x, a, b: np.where(x < a, scipy.special.erf(b * x), np.clip(a * x, 0, b + 5)),
    lambda x, a, b: scipy.special.erfcx(a * x + 20 * b) + scipy.special.voigt_profile(x, a, b),
    lambda x, a, b: np.array([a * x, np.cos(b * x)]).sum(axis=0) + np.polyval([a, b], x),
    lambda x, a, b: np.piecewise(
        x, [x < a], [lambda x: b * np.sqrt(x + 1), lambda x: np.tanh(a * x)]
    ),
    lambda x, a, b: np.interp(x - a, X, np.cumsum(np.exp(-b * X))) * pd.Series(X + 1),
    lambda x, a, b: np.fft.irfft(np.fft.rfft(np.exp(-a * x)) * b, len(x)) / np.max(x + a),
    lambda x, a, b: jnp.exp(-a * x) * b * np.log1p(x) + np.sin(b),
    lambda x, a, b: (
        np.convolve(np.exp(-a * x), np.exp(-b * x[:19]))[:32] + np.correlate(a * x, x + b, "same")
    ),
    # Finite and smooth in the parameters, but NaN under plain autodiff.
    lambda x, a, b: a * x + a / (1 + (x / a) ** (b - 0.5)),
    lambda x, a, b: np.sqrt(a * x) + a + np.exp(b * np.log(x / a)),
    lambda x, a, b: a / (1 + np.exp(-400 * b * (x - 2.5 * a))) + b,
]


@pytest.mark.long
@pytest.mark.parametrize("model", NUMPY_MODELS)
def test_values_and_derivatives_match_numpy(model):
    point = np.array([1.3, 1.33])
    values, slopes = linearize_function(
        lambda p: p["a"] * 0 + model(X * 1 + 0 * p["a"], **p), Layout.of_names("ab"), point
    )
    with np.errstate(all="ignore"), jax.enable_x64(True):
        np.testing.assert_allclose(values, model(X, *point), rtol=1e-9, atol=1e-300)
        steps = 1e-7 * np.eye(2)
        expected = [(model(X, *(point + h)) - model(X, *(point - h))) / 2e-7 for h in steps]
    np.testing.assert_allclose(slopes.T, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.long
def test_an_infinite_slope_at_the_start():
    fit = lsq.fit(
        lambda x, d, c: jnp.sqrt(d * x) + c, X, np.sqrt(3 * X) + 1, (0, 0), bounds={"d": (0, None)}
    )
    assert fit.params == pytest.approx({"d": 3, "c": 1})


def branching(x, a, k, c):
    if k > 0:
        return numpy_decay(x, a, k, c)
    raise AssertionError("called outside its bounds")


def with_math(x, a, k, c):
    return [a * math.exp(-k * t) + c for t in x]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "line", "mend"),
    [(branching, "if k > 0", "np.where"), (with_math, "math.exp", "np.exp")],
)
def test_untraceable_models(model, line, mend):
    with pytest.raises(TypeError, match="cannot be traced") as caught:
        lsq.fit(model, X, Y, P0)
    message = str(caught.value)
    assert line in message and mend in message and "lsq.blackbox" in message
    assert message.count("\n") == 2
    fit = lsq.fit(lsq.blackbox(model), X, Y, P0 | {"k": 1e-9}, bounds={"k": (1e-9, None)})
    assert_agrees(fit, scipy_fit(Y))
    np.testing.assert_allclose(fit.predict(X[:3]), numpy_decay(X[:3], *fit.values))


def test_masks_of_x_are_traced_and_a_lost_term_is_caught():
    def masked(x, a, k, c):
        y = np.zeros_like(x)
        for part in (x < 1, x >= 1):
            y[part] = numpy_decay(x[part], a, k, c)
        return y

    def aliased(x, a, k, c):
        total = np.zeros(len(x))
        parts = [total]
        total += c
        return parts[0] + a * np.exp(-k * x)

    assert_agrees(lsq.fit(masked, X, Y, P0), scipy_fit(Y))
    with pytest.raises(TypeError, match="cannot be traced faithfully"):
        lsq.fit(aliased, X, Y, P0)


@pytest.mark.long
def test_black_box_adapts_its_steps_and_serves_batches():
    def peak(t, a, t0, w):
        return a * np.exp(-(((t - t0) / w) ** 2))

    t, start = 1.76e9 + 10 * X, (2, 1.76e9 + 22, 8)
    y = peak(t, 3, 1.76e9 + 25, 6) + np.random.default_rng(0).normal(0, 0.05, 32)
    exact = lsq.fit(peak, t, y, start)
    for fit in (
        lsq.fit(lsq.blackbox(peak), t, y, start),
        lsq.fit_many(lsq.blackbox(peak), t, [y, y], start)[1],
    ):
        assert np.all(abs(fit.values - exact.values) < 0.01 * exact.errors)
        np.testing.assert_allclose(fit.errors, exact.errors, rtol=1e-3)


@pytest.mark.long
def test_a_noisy_black_box_is_not_chased_and_a_redundant_one_is_seen():
    calls = []

    def noisy(x, a, k, c):
        calls.append(a)
        return numpy_decay(x, a, k, c) * (1 + 1e-13 * np.sin(1e12 * k + x))

    assert_agrees(fit := lsq.fit(lsq.blackbox(noisy), X, Y, P0), scipy_fit(Y))
    assert fit.steps < 10 and len(calls) < 7 * (fit.steps + 1)
    with pytest.warns(lsq.UndeterminedWarning, match="a, c"):
        lsq.fit(lsq.blackbox(lambda x, a, k, c: numpy_decay(x, a * c, k, 0)), X, Y, [80, 1, 1])


def test_a_black_box_off_the_cpu_keeps_its_digits():
    """Other platforms lower it to this."""
    with precision():
        callback = blackbox.Callback(lambda a: [a + 1j / 3, a.sum() / 3], [np.ones(2)], False)
        form = {"like": callback.like, "real": np.dtype(float), "batch": (3,), "keep": None}
        number, rows = np.full((3, 1), callback.number, np.int32), X[:6].reshape(3, 2)
        found = jax.jit(lambda *args: blackbox._by_copies(*args, **form))(number, rows)
    np.testing.assert_equal([*map(np.asarray, found)], [rows + 1j / 3, rows.sum(1) / 3])


def test_a_bug_in_the_model_comes_out_as_it_is():
    def late(x, a, k, c):
        return numpy_decay(x, a, k, c) if a == 80 else {}["oops"]

    with pytest.raises(KeyError, match="oops"):
        lsq.fit(lsq.blackbox(late), X, Y, P0)
    with pytest.raises(ZeroDivisionError):
        lsq.fit(lambda x, a: a * x * (1 / 0), X, Y, [1])


@contextmanager
def compilations():
    count = []

    def listen(event, *_, **__):
        count.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    with pytest.MonkeyPatch.context() as patch:
        layout_of = cpu.layout_of
        patch.setattr(cpu, "layout_of", lambda spec: count.append(spec) or layout_of(spec))
        yield count
    jax.monitoring.unregister_event_duration_listener(listen)


@jax.jit
def shifted(y):
    return y + SHIFT


def test_changed_globals_change_the_answer_without_compiling(monkeypatch):
    def offset():
        return lsq.fit(lambda x, a, k, c: shifted(decay(x, a, k, c)) + BACKGROUND, X, Y, P0).params[
            "c"
        ]

    first = offset()
    with compilations() as count:
        monkeypatch.setitem(globals(), "SHIFT", 2.0)
        assert offset() == pytest.approx(first - 2)
        monkeypatch.setitem(globals(), "BACKGROUND", np.ones(32))
        assert offset() == pytest.approx(first - 3)
        BACKGROUND[:] = 4
        assert offset() == pytest.approx(first - 6)
    assert not count


@pytest.mark.cpu
@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_new_data_bounds_and_batch_sizes_do_not_compile(backend):
    # A flat curve needs QR, which is compiled when it is first needed.
    lsq.fit_many(decay, X, np.vstack([curves(10), 5 + 0 * X]), P0, backend=backend)
    with compilations() as count:
        for size in (1, 77, 9000):
            ys = np.random.default_rng(size).normal(size=(size, 32))
            lsq.fit_many(
                lambda x, a, k, c: a * jnp.exp(-k * x) + c,
                2 * X,
                ys,
                P0,
                bounds={"k": (0, size)},
                backend=backend,
            )
    assert not count


@pytest.mark.cpu
@pytest.mark.long
@pytest.mark.parametrize(("backend", "most"), [("fused", 1), ("xla", 4)])
def test_fifty_lengths_share_their_compilations(backend, most):
    with compilations() as count:
        for length in np.linspace(20, 200, 50).astype(int):
            x = np.linspace(0, 5, length)
            y = numpy_decay(x, 100, 1.2, 5) + x / length
            fit = lsq.least_squares(
                lambda p, x, y: decay(x, *p) + x / len(x) - y, [80, 1, 1], (x, y), backend=backend
            )
            assert (fit.params, fit.n_obs) == (pytest.approx([100, 1.2, 5]), length)
    assert 0 < len(count) <= most


def test_a_model_that_mixes_points_is_not_padded():
    x = X[:21]
    fit = lsq.fit(
        lambda x, k: jnp.exp(-k * x) / jnp.exp(-k * x).sum(), x, np.exp(-x) / np.exp(-x).sum(), [2]
    )
    assert fit.params["k"] == pytest.approx(1)


def test_threads_and_a_bounded_cache():
    ys = curves(8)
    with ThreadPoolExecutor(4) as pool:
        for y, fit in zip(ys, pool.map(lambda y: lsq.fit(decay, X, y, P0), ys), strict=True):
            assert_agrees(fit, scipy_fit(y))
    assert kernels._cached.cache_info().maxsize == kernels.CACHED_KERNELS
    assert cpu._cached.cache_info().maxsize == cpu.CACHED_KERNELS


def test_the_callers_32_bit_code_and_ours_leave_each_other_alone():
    stamps = 1.76e9 + X

    def model(_, a, k, c):
        return decay(stamps - (1.76e9 + 0 * a), a, k, c)

    theirs = jax.jit(lambda a: a * stamps)
    theirs(1.0)
    assert_agrees(lsq.fit(model, X, Y, P0), scipy_fit(Y), 1e-5)
    assert jax.jit(lambda a: a + stamps)(1.0).dtype == theirs(2.0).dtype == jnp.float32


def test_import_is_light_and_changes_nothing():
    script = """
import logging, os, sys, jax
def state():
    return dict(jax.config.values), dict(os.environ), list(logging.root.handlers)
before = state()
import jaxlsq
jaxlsq.fit, jaxlsq.ols
assert not {"pandas", "scipy.special", "scipy.stats", "matplotlib", "optax"} & set(sys.modules)
jaxlsq.fit(lambda x, a: a * x, [1, 2, 3], [2, 4, 6.1], [1])
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_model_that_counts_its_points():
    x = np.linspace(0, 5, 30)
    fit = lsq.fit(lambda x, a, b: a * jnp.arange(len(x)) + b, x, x + 2, [1, 1])
    np.testing.assert_allclose(fit.values, [5 / 29, 2])


def test_a_black_box_whose_jacobian_cannot_be_held_is_refused():
    with pytest.raises(ValueError, match="Finite differences of 100,000 parameters"):
        lsq.least_squares(lsq.blackbox(lambda p: p - 1), np.zeros(100_000))


@pytest.mark.long
@pytest.mark.parametrize("flaw", ["rounds its values", "prints its parameters", "centred on zero"])
def test_a_black_boxs_noise_is_not_taken_for_a_bend(flaw):
    def peak(x, a, m, s):
        return a * np.exp(-0.5 * ((x - m) / s) ** 2)

    def box(x, a, m, s):
        if flaw == "prints its parameters":
            return peak(x, *(float(f"{each:g}") for each in (a, m, s)))
        return np.round(peak(x, a, m, s), 4 if flaw == "rounds its values" else 20)

    x = np.linspace(-3, 3, 40)
    centre, noise = (0, 1e-9) if flaw == "centred on zero" else (0.4, 0.05)
    y = peak(x, 3, centre, 0.7) + np.random.default_rng(0).normal(0, noise, 40)
    exact, found = (lsq.fit(f, x, y, [2, 0.2, 1]) for f in (peak, lsq.blackbox(box)))
    assert (abs(found.values - exact.values) < 0.02 * exact.errors).all()
    np.testing.assert_allclose(found.errors, exact.errors, 5e-3)


def test_packages_of_any_environment_are_libraries():
    assert is_library("/home/a/.local/lib/python3.11/site-packages/jax/core.py")
    assert is_library("/usr/lib/python3/dist-packages/scipy/stats.py")
    assert is_library(r"C:\Users\a\AppData\Roaming\Python\site-packages\jax\core.py")
    assert not is_library("/home/a/my-site-packages/model.py")


def test_a_model_that_catches_the_tracers_error_is_told_so():
    def model(t, a, k):
        try:
            return float(a) * np.exp(-k * t)
        except Exception:
            return 0 * t

    t = np.linspace(0, 4, 30)
    with pytest.raises(TypeError, match="catch the error"):
        lsq.fit(model, t, 3 * np.exp(-t), [1, 1])


def test_a_list_may_be_given_to_numpy_by_keyword():
    def model(t, a, k):
        return np.average([a * np.exp(-k * t), t], axis=0, weights=[9, 1])

    t = np.linspace(0, 4, 30)
    np.testing.assert_allclose(lsq.fit(model, t, model(t, 3, 2), [1, 1]).values, [3, 2])
