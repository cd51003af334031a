"""A model that takes XLA is told which of its calls decided that, and where it is."""

import re

import diffrax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from numpy import sort

import jaxlsq as lsq
from tests.nonlinear.common import X


def blurred(x, a, k):
    return np.fft.irfft(np.fft.rfft(a * np.exp(-k * x)) * 0.9 ** np.arange(17))


def solved(x, a, k):
    matrix = np.eye(32) + k * np.outer(x, x)
    return np.linalg.solve(
        matrix,
        a * np.exp(-x),
    )


def integrated(x, a, k):
    term, save = diffrax.ODETerm(lambda t, y, _: -k * y), diffrax.SaveAt(ts=x)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 5, 0.1, a, saveat=save).ys


def in_a_loop(x, a, k):
    def step(y, _):
        return jnp.sort(k * y), None

    return lax.scan(step, a * jnp.sin(x), length=3)[0]


def reason_for(model):
    with pytest.raises(ValueError, match="cannot take this fit") as caught:
        lsq.fit(model, X, X, [2, 0.7], backend="fused")
    return str(caught.value)


@pytest.mark.parametrize(
    ("model", "call", "lines_down"),
    [
        (blurred, "np.fft.rfft", 1),
        (solved, "np.linalg.solve", 2),
        pytest.param(integrated, "diffrax.diffeqsolve", 2, marks=pytest.mark.long),
        (in_a_loop, "jnp.sort", 2),
        (lambda x, a, k: a * scipy.special.jv(k, np.exp(x)), "scipy.special.jv", 0),
        (lambda x, a, k: np.exp(np.sort(np.sin(k * x))) * a, "np.sort", 0),
        (lambda x, a, k: sort(a * np.cos(k * x)), "sort", 0),
    ],
)
def test_the_call_is_named_with_its_line(model, call, lines_down):
    line = model.__code__.co_firstlineno + lines_down
    assert f"calls {call} at {__file__}, line {line}," in reason_for(model)


def test_code_with_no_source():
    model = eval("lambda x, a, k: a * np.median(k * x) * x")
    assert "calls np.median at <string>, line 1" in reason_for(model)


def test_the_fit_itself_is_not_blamed():
    reason = reason_for(lsq.blackbox(blurred))
    assert re.search("uses a call back into Python, and", reason)


def test_the_result_has_the_reason():
    fit = lsq.fit_many(blurred, X, [blurred(X, 100, 1.2)] * 2, [80, 1])
    assert fit.backend == "xla" and "np.fft.rfft" in fit.backend_reason
    assert "slower back end" in fit.summary()
    np.testing.assert_allclose(fit.values[1], [100, 1.2])
