"""The model's values and slopes from one back end, and other processors than this one."""

import ctypes
import mmap

import jax
import numpy as np

from jaxlsq.backends.fused.cpu import run as fused
from jaxlsq.backends.fused.ir import processor
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request


def problem_of(model, x, p0, backend="fused", dtype="float64"):
    request = Request(traced=False, backend=backend, dtype=dtype)
    with request.precision():
        like = jax.eval_shape(lambda x, p: model(x, *p), x, [np.asarray(p, dtype) for p in p0])
        y = jax.tree.map(lambda a: np.ones(a.shape, a.dtype), like)
        return curve_problem(model, x, y, list(p0), request, batched=False).problem


def in_kernel(model, x, p0, dtype="float64"):
    """Values `(n,)` and slopes `(p, n)`, with no repairs."""
    values, slopes = fused.evaluate(problem_of(model, x, p0, dtype=dtype), gradients=True)
    return values[0], slopes[0]


def in_xla(model, x, p0):
    problem = problem_of(model, x, p0, "xla")
    with jax.enable_x64(True):
        values, slopes = evaluate(problem, gradients=True, traced=True)
    return np.asarray(values[0]), np.asarray(slopes[0]).T


def narrowed(bits):
    """This processor without its wider vectors; None if it has none so wide."""
    host = processor.host()
    if 8 * host.vector_bytes <= bits:
        return host if 8 * host.vector_bytes == bits else None
    features = "+fma,+avx,+avx2" if bits == 256 else "+fma,+avx"
    return host._replace(name="x86-64", features=features)


def fenced(array, at_end):
    """A copy that ends, or begins, at a page that may not be touched."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    first = (pages - 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
