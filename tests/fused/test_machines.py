"""Kernels on other processors, and what they may touch."""

import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxlsq as lsq
from jaxlsq.backends.fused.cpu import kernel as cpu
from jaxlsq.backends.fused.ir import processor
from tests.fused.common import fenced, narrowed
from tests.nonlinear.common import P0, X, assert_agrees, curves, decay, scipy_fit

pytestmark = pytest.mark.cpu


def mixed(x, a, k, c):
    return a * jnp.exp(-k * x) * jnp.cos(x / k) + jnp.where(x > 1, c * x**k, c)


def several_fits():
    x = np.linspace(0, 5, 301)
    clean = 9 * np.exp(-x) * np.cos(x) + np.maximum(x, 1)
    ys = clean + np.random.default_rng(0).normal(0, 0.1, (37, len(x)))
    ys[3], ys[5, 7] = 0, np.nan
    many = lsq.fit_many(mixed, x, ys, [8, 1.1, 1], loss="huber", backend="fused")
    return many, lsq.fit(mixed, x, ys[0], [8, 1.1, 1], backend="fused")


@pytest.mark.long
@pytest.mark.parametrize("bits", [512, 256, 128])
def test_every_width_of_vector_gives_the_same_fits(bits, use):
    if (narrow := narrowed(bits)) is None:
        pytest.skip(f"this processor has no {bits}-bit vectors")
    usual_many, usual_one = several_fits()
    use(narrow)
    many, one = several_fits()
    np.testing.assert_array_equal(many.solution, usual_many.solution)
    np.testing.assert_array_equal(many.errors, usual_many.errors)
    assert_agrees(one, (usual_one.values, usual_one.errors), 1e-11)
    assert_agrees(lsq.fit_many(decay, X, curves(9), P0)[8], scipy_fit(curves(9)[8]), 1e-3)


def test_a_processor_without_a_fused_multiply_add_takes_xla(use):
    use(processor.Processor("x86_64-unknown-linux-gnu", "x86-64", "+sse2"))
    fit = lsq.fit(decay, X, curves(), P0)
    assert (fit.backend, fit.backend_reason) == ("xla", "this processor has no fused multiply-add")


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("at_end", [True, False])
def test_a_kernel_keeps_to_its_arrays(dtype, at_end, monkeypatch):
    """Each operand, and the scratch memory, is moved against a fence. A stray access is fatal."""
    call, scratch = cpu.CpuKernel.__call__, cpu.scratch_memory

    def between_fences(kernel, count, points, arrays):
        copies = [fenced(array, at_end) for array in arrays]
        call(kernel, count, points, copies)
        for i in range(len(kernel.signature.inputs), len(arrays)):
            arrays[i][...] = copies[i]

    monkeypatch.setattr(cpu.CpuKernel, "__call__", between_fences)
    monkeypatch.setattr(cpu, "scratch_memory", lambda size: fenced(scratch(size), at_end))

    def line(x, a, c):
        return sum(c[i] * x**i for i in range(6)) + a * c[0] * 0 + jnp.exp(a * x)

    for count, points in [(1, 9), (7, 15), (8, 16), (17, 25), (33, 49), (2, 2049), (3, 2063)]:
        x = np.tile(np.linspace(-1, 1, points), (count, 1))
        ys = 3 * x + 1 + np.random.default_rng(0).normal(0, 0.01, x.shape)
        options = {"sigma": 1 + x**2, "dtype": dtype, "backend": "fused"}
        fit = lsq.fit_many(
            lambda x, a, c: a * x + c, x, ys, [1, 0], per_fit_x=True, loss="huber", **options
        )
        np.testing.assert_allclose(fit.values, np.tile([3, 1], (count, 1)), atol=0.05)
        np.testing.assert_allclose(fit.fitted, ys, atol=0.1)
        options["sigma"] = options["sigma"][0]
        wide = lsq.fit_many(line, x[0], ys, {"a": 0.0, "c": np.ones(6)}, max_steps=9, **options)
        assert (wide.sse < 1e-3 * points).all()


@pytest.mark.parametrize(
    "awkward",
    [
        np.asfortranarray,
        lambda y: np.repeat(y, 2, axis=1)[:, ::2],
        lambda y: y[::-1, ::-1].copy()[::-1, ::-1],
        lambda y: y.astype(">f8"),
        lambda y: y.astype(np.int16),
        lambda y: np.frombuffer(b"?" + y.tobytes(), offset=1).reshape(y.shape),
    ],
)
def test_strides_alignment_and_types(awkward):
    ys, xs = np.round(curves(13)), np.tile(np.arange(32.0), (13, 1))
    starts = np.tile([80.0, 1, 1], (13, 1))

    def fit(form):
        return lsq.fit_many(
            lambda x, a, k, c: decay(x / 6, a, k, c), form(xs), form(ys), form(starts),
            sigma=form(1 + xs), per_fit_x=True, backend="fused",
        )  # fmt: skip

    np.testing.assert_array_equal(fit(awkward).values, fit(np.array).values)


def test_an_operand_of_the_wrong_shape_is_refused(monkeypatch):
    call = cpu.CpuKernel.__call__
    monkeypatch.setattr(cpu.CpuKernel, "__call__", lambda k, count, n, a: call(k, count, n + 1, a))
    with pytest.raises(ValueError, match="was given float64 of shape"):
        lsq.fit_many(decay, X, curves(3), P0)


def test_a_long_curve_needs_little_stack():
    x, found = np.linspace(0, 5, 1_000_003), []
    y = curves(x=x)

    def fit():
        found.append(lsq.fit(decay, x, y, P0, loss="huber", backend="fused"))

    fit()
    before = threading.stack_size(2**18)
    try:
        fit()
    finally:
        threading.stack_size(before)
    np.testing.assert_array_equal(found[0].values, found[1].values)
    assert found[1].loss_scale == pytest.approx(1.345 * 2, rel=0.01)


def test_rounding_does_not_hide_a_dependent_column_in_a_long_curve():
    x = np.linspace(0, 5, 2_000_000)
    y = scipy.special.erf(x) + np.random.default_rng(0).normal(size=len(x))
    with pytest.warns(lsq.UndeterminedWarning, match="a, b"):
        fit = lsq.fit(lambda x, a, b, c: a * x + b * (x / 3) + c, x, y, [1, 1, 1], backend="fused")
    assert fit.dof == len(x) - 2
