"""Which back end runs, what it says about that, and when a trace may be used again."""

import functools
import math
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.special

import jaxlsq as lsq
from jaxlsq.backends.fused.cpu import callback
from jaxlsq.backends.fused.cpu import kernel as cpu
from jaxlsq.problem import model as model_module
from jaxlsq.tracing.fingerprint import fingerprint
from tests.nonlinear.common import P0, X, assert_agrees, curves, decay, numpy_decay, scipy_fit

Y = curves()


@pytest.fixture
def launches(monkeypatch):
    counts, call = [], cpu.CpuKernel.__call__
    monkeypatch.setattr(
        cpu.CpuKernel, "__call__", lambda k, n, *a: counts.append(n) or call(k, n, *a)
    )
    return counts


@pytest.mark.cpu
def test_the_kernel_is_what_runs_by_default(launches):
    ys = curves(5)
    table = pd.DataFrame({"g": np.repeat(range(5), 32), "x": np.tile(X, 5), "y": ys.ravel()})
    calls = [
        lambda: lsq.fit(numpy_decay, X, Y, P0),
        lambda: lsq.fit_many("a*exp(-k*x) + c", X, ys, P0),
        lambda: lsq.fit_groups(decay, table, P0, x="x", y="y", by="g"),
        lambda: jax.block_until_ready(jax.jit(jax.vmap(lambda y: lsq.fit(decay, X, y, P0)))(ys)),
    ]
    for call, fits in zip(calls, (1, 5, 5, 5), strict=True):
        launches.clear()
        fit = call()
        assert (fit.backend, fit.backend_reason, launches) == ("fused", None, [fits])
    launches.clear()
    assert lsq.fit(decay, X, Y, P0, backend="xla").residuals.shape == X.shape
    assert not launches


def blurred(x, a, k, c):
    return np.fft.irfft(np.fft.rfft(a * np.exp(-k * x)) * 0.9 ** np.arange(17)) + c


def endless(x, a, k, c):
    return sum(jnp.sin(a * x + i) * jnp.exp(-k * i * x) for i in range(120)) + c


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (blurred, {}, "np.fft.rfft"),
        (lsq.blackbox(numpy_decay), {}, "back into Python"),
        (lambda x, a, k, c: scipy.special.jv(k, x) * a + c, {}, "scipy.special.jv"),
        (lambda x, a, k, c: a * np.sort(np.sin(k * x)) + c, {}, "np.sort"),
        (endless, {}, "too large to compile quickly"),
        (decay, {"method": "gd"}, "first-order"),
        (
            lambda x, c: jnp.polyval(c, x),
            {"p0": {"c": np.ones(33)}, "fixed": {"c[0]": 0}},
            "33 parameters",
        ),
    ],
)
def test_insisting_on_the_kernel_gives_the_reason(model, options, reason):
    with pytest.raises(ValueError, match=f"backend='fused' cannot take this fit: .*{reason}"):
        lsq.fit(model, X, Y, **({"p0": P0} | options), backend="fused")


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="backend='cuda' is not one of 'auto', 'fused', 'xla'"):
        lsq.fit(decay, X, Y, P0, backend="cuda")


@pytest.mark.long
def test_a_slope_that_is_not_finite_is_handed_to_xla():
    def root(x, a, c):
        return np.sqrt(a) * x + c

    ys = np.stack([2 * X + 1, 3 * X])
    fit = lsq.fit_many(root, X, ys, {"a": np.array([0.0, 1]), "c": 0}, bounds={"a": (0, None)})
    np.testing.assert_allclose(fit.values, [[4, 1], [9, 0]], atol=1e-7)


@pytest.mark.cpu
def test_code_that_is_optimised_later_gives_the_same_bits(monkeypatch):
    def model(x, a, k, c):
        return a / (1 + k * x) ** 3 + c

    first = lsq.fit(model, X, Y, P0)
    kernels = []
    call = cpu.CpuKernel.__call__
    monkeypatch.setattr(cpu.CpuKernel, "__call__", lambda k, *a: kernels.append(k) or call(k, *a))
    monkeypatch.setattr(cpu, "HASTY_WORK", 1)
    np.testing.assert_array_equal(lsq.fit(model, X, Y, P0).cov, first.cov)
    assert kernels[0]._allowance < 0


# A repeated fit is not traced again, unless something that its model can reach has changed.

SETTINGS = {"offset": [0.0]}
SPACE = types.SimpleNamespace(offset=np.zeros(1))
HELPER = types.ModuleType("helper")
HELPER.offset = 0.0


class Holder:
    offset = 0.0


def offset_from(source):
    return source.offset


def with_default(offset=0.0):
    return offset


def test_a_repeated_fit_is_traced_once(monkeypatch):
    traces, trace = [], model_module.trace
    monkeypatch.setattr(model_module, "trace", lambda *a: traces.append(1) or trace(*a))
    for y in curves(3):
        fit = lsq.fit(lambda x, a, k, c: a * np.exp(-k * x) + c * math.sqrt(1.0), X.copy(), y, P0)
        assert_agrees(fit, scipy_fit(y))
    assert len(traces) == 1
    shifted = lsq.fit(lambda x, a, k, c: a * np.exp(-k * x) + c * math.sqrt(1.0), X + 1, Y, P0)
    assert_agrees(shifted, scipy_fit(Y, X + 1))


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda: SETTINGS["offset"][0], lambda m: m.setitem(SETTINGS, "offset", [2.0])),
        (lambda: SPACE.offset[0], lambda m: m.setattr(SPACE, "offset", np.full(1, 2.0))),
        (lambda: HELPER.offset, lambda m: m.setattr(HELPER, "offset", 2.0)),
        (lambda: offset_from(HELPER), lambda m: m.setattr(HELPER, "offset", 2.0)),
        (lambda: vars(HELPER)["offset"], lambda m: m.setattr(HELPER, "offset", 2.0)),
        (lambda: Holder.offset, lambda m: m.setattr(Holder, "offset", 2.0)),
        (functools.partial(offset_from, Holder()), lambda m: m.setattr(Holder, "offset", 2.0)),
        (lambda: with_default(), lambda m: m.setattr(with_default, "__defaults__", (2.0,))),
        (lambda: with_default(), lambda m: m.setitem(globals(), "with_default", lambda: 2.0)),
        (lambda: getattr(np, "shift", 0), lambda m: m.setattr(np, "shift", 2.0, raising=False)),
    ],
)
def test_a_change_to_anything_it_reaches_changes_the_answer(read, change, monkeypatch):
    def model(x, a, k, c):
        return numpy_decay(x, a, k, c) + read()

    before = [lsq.fit(model, X, Y, P0).params["c"] for _ in range(2)][1]
    change(monkeypatch)
    assert lsq.fit(model, X, Y, P0).params["c"] == pytest.approx(before - 2)


def imports():
    import os

    return os.getpid()


@pytest.mark.parametrize(
    "function",
    [
        lambda: np.loadtxt("table.txt"),
        lambda: np.random.rand(),
        lambda: open("table.txt"),  # noqa: SIM115
        lambda: sys.argv[0] + sys.stdin.readline(),
        lambda rng=np.random.default_rng(): rng.normal(),  # noqa: B008
        lambda f=np.frompyfunc(print, 1, 1): f(1),  # noqa: B008
        imports,
    ],
)
def test_what_may_change_unseen_has_no_fingerprint(function):
    assert fingerprint(function) is None


@pytest.mark.long
@pytest.mark.cpu
def test_without_jax_s_callback_a_traced_fit_takes_xla(monkeypatch):
    monkeypatch.setattr(callback, "EXISTS", False)
    monkeypatch.delattr(callback, "on_buffers")
    with jax.enable_x64(True):
        fit = jax.jit(lambda y: lsq.fit(decay, X, y, P0))(curves())
        values = np.asarray(fit.values)
    assert fit.backend == "xla" and "version of JAX" in fit.backend_reason
    np.testing.assert_allclose(values, lsq.fit(decay, X, curves(), P0).values, rtol=1e-8)
