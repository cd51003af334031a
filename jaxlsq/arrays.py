"""The two kinds of call: eager ones in float64 NumPy, and traced ones in the caller's precision."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from jaxlsq.quota import thread_limits

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer: most of the package serves all three."""
PIECE = 2**22
"""The bytes of a large host array that one thread works on at a time."""
ALIGNED_FROM = 2**16
"""Bytes. JAX copies a smaller array in less time than aligning it takes."""
UNDERFLOW_MARGIN = 1e3
"""Squares this near the least normal number may already have been flushed to zero."""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a JAX transform, so that its value cannot be looked at."""
    for tree in trees:
        # Most arguments are plain arrays, and a small fit asks this a dozen times.
        if type(tree) is not np.ndarray and any(
            isinstance(a, Tracer) for a in jax.tree.leaves(tree)
        ):
            return True
    return False


def is_staging() -> bool:
    """Whether the caller is under a JAX transform, even if no argument shows it."""
    return get_opaque_trace_state() != _eager_state()


@cache
def _eager_state() -> Any:
    with jax.core.eval_context():
        return get_opaque_trace_state()


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`, which keeps float64."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def float_type() -> np.dtype:
    """That of this thread's present precision."""
    return np.dtype(np.float64 if jax.enable_x64.value else np.float32)


@cache
def _first_process() -> int:
    return os.getpid()


@contextmanager
def precision(*, traced: bool = False, x64: bool = True) -> Iterator[None]:
    """Set this thread's precision for one call; under a transform the caller's holds.

    Matrix products are always asked for in full, because recent GPUs round float32 to TF32. An
    eager call chooses its own devices, so it steps outside any mesh that the caller has set.
    """
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked after a fit, and JAX's threads do not survive that. Start "
            "workers with multiprocessing.get_context('spawn'); or use fit_many, which takes every "
            "core by itself."
        )
    with jax.default_matmul_precision("highest"):
        if traced:
            yield
        else:
            with jax.enable_x64(x64), jax.set_mesh(None):
                yield


def in_native_order(array: np.ndarray) -> np.ndarray:
    """FITS and many instruments' files are big-endian, which JAX refuses."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def swapped(tree: Any, old: list[Any], new: Iterable[Any]) -> Any:
    """`tree` with `new` leaves in place of the `old`. Unlike JAX, this keeps a dict's order."""
    twins = dict(zip(map(id, old), new, strict=True))

    def swap(node: Any) -> Any:
        if type(node) is dict:
            return {key: within(value) for key, value in node.items()}
        return twins.get(id(node), node)

    def within(node: Any) -> Any:
        return jax.tree.map(swap, node, is_leaf=lambda node: type(node) is dict)

    return within(tree) if twins else tree


def on_host(function: Callable[..., Any], like: Any, *args: Any) -> Any:
    """`function(*args)` in NumPy, also from compiled code. Its results are floats shaped `like` so.

    JAX's callback runs outside this thread's precision, so wide numbers travel as pairs of words.
    """
    if not is_staging():
        return function(*args)
    (leaves, tree), (outs, out_tree) = jax.tree.flatten(args), jax.tree.flatten(like)
    leaves, dtype = [jnp.asarray(leaf) for leaf in leaves], outs[0].dtype
    types = [leaf.dtype for leaf in leaves]

    def to_words(array: Array) -> Array:
        return array[..., None].view(np.uint32) if array.dtype.itemsize > 4 else array

    def from_words(array: Array, dtype: np.dtype) -> Array:
        return array.view(dtype)[..., 0] if dtype.itemsize > 4 else array

    def call(*words: Array) -> list[Array]:
        given = map(from_words, (np.array(each, order="C") for each in words), types)
        with jax.core.eval_context(), precision(x64=dtype == np.float64):
            found = jax.tree.leaves(function(*jax.tree.unflatten(tree, given)))
        return [to_words(np.array(each, dtype, order="C")) for each in found]

    shapes = [jax.eval_shape(to_words, jax.ShapeDtypeStruct(out.shape, dtype)) for out in outs]
    found = jax.pure_callback(call, shapes, *map(to_words, leaves), vmap_method="sequential")
    return jax.tree.unflatten(out_tree, (from_words(each, dtype) for each in found))


def with_slope(function: Callable[[Array], Any], at: Array) -> tuple[Any, Any]:
    """The values and the derivatives of a function that acts on each entry alone."""
    return jax.jvp(function, (at,), (jnp.ones_like(at),))


def along(function: Callable[..., Array], i: int) -> Callable[..., Array]:
    """The derivative of such a function of several arrays, by the one with this number."""

    def slope(*at: Array) -> Array:
        return with_slope(lambda value: function(*at[:i], value, *at[i + 1 :]), at[i])[1]

    return slope


def with_columns(function: Callable[[Array], Array], at: Array) -> tuple[Array, Array]:
    """The values `(n,)` of a function of a vector, and the columns `(p, n)` of their Jacobian."""
    push = partial(jax.jvp, function, (at,))
    return jax.vmap(push, out_axes=(None, 0))((jnp.eye(len(at), dtype=at.dtype),))


def has_underflowed(sse: Array, count: Array, size: Array) -> Array:
    """Whether data of this size are too small for the squares of their residuals to be held.

    Such an sse would pass for a perfect fit. In larger data it is one, to half their digits.
    """
    limits = np.finfo(sse.dtype)
    least = UNDERFLOW_MARGIN * float(limits.tiny) * count
    return (sse < least) & (size > 0) & (size < (least / float(limits.eps)) ** 0.5)


def cores() -> int:
    """Those that this process may use, within its container's quota and the usual variables."""
    has_affinity = hasattr(os, "sched_getaffinity")
    visible = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([visible, *thread_limits()])


@contextmanager
def workers(count: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that an interrupt does not wait for: what they have not begun is cancelled."""
    pool = ThreadPoolExecutor(count, thread_name_prefix="jaxlsq")
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_pieces(function: Callable[[slice], Any], array: np.ndarray) -> None:
    """Call `function` on slices that cover the first axis, on every core if the array is large."""
    if array.nbytes <= 2 * PIECE:
        function(slice(None))
        return
    step = max(PIECE * len(array) // array.nbytes, 1)
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda i: function(slice(i, i + step)), range(0, len(array), step)))


def row_by_row(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, by `in_pieces` if they are NumPy's. One of a single row serves all."""
    count = max(map(len, arrays))
    if namespace(*arrays) is not np or count < 2:
        return function(*arrays)
    first = function(*(array[:1] for array in arrays))
    found = np.empty((count, *first.shape[1:]), first.dtype)

    def fill(rows: slice) -> None:
        found[rows] = function(*(array[rows] if len(array) > 1 else array for array in arrays))

    whole = (each for each in (found, *arrays) if len(each) == count)
    in_pieces(fill, max(whole, key=lambda each: each.nbytes))
    return found


def checksum(*arrays: np.ndarray) -> int:
    """Of every entry, whatever the strides and however many cores there are."""
    sums: dict[tuple[int, int], int] = {}
    for i, array in enumerate(map(np.atleast_1d, arrays)):

        def add(rows: slice, i: int = i, array: np.ndarray = array) -> None:
            sums[i, rows.start or 0] = zlib.crc32(np.ascontiguousarray(array[rows]).data)

        in_pieces(add, array)
    return zlib.crc32(repr(sorted(sums.items())).encode())


def private_copy(array: np.ndarray) -> np.ndarray:
    """A copy. A large one begins on a 64-byte boundary, where JAX can use it without another."""
    if array.nbytes < ALIGNED_FROM:
        return np.array(array)
    raw = np.empty(array.nbytes + 64, np.uint8)
    first = -raw.ctypes.data % 64
    copy = raw[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    source, target = array.squeeze(), copy.squeeze()
    in_pieces(lambda rows: np.copyto(target[rows], source[rows]), target)
    return copy


def precision_of(array: Array) -> AbstractContextManager[None]:
    """The precision in which a result that holds this array does further work."""
    traced = isinstance(array, jax.Array) or is_staging()
    return precision(traced=traced, x64=array.dtype == np.float64)


def summed_by(rows: Array, cells: Array, count: int) -> Array:
    """`(count, k)`: the totals of `(..., k)` rows in the `cells` `(...)` that they belong to."""
    rows, cells = rows.reshape(cells.size, rows.shape[-1]), cells.ravel()
    if namespace(rows) is np:
        return np.stack([np.bincount(cells, each, count) for each in rows.T], axis=1)
    return jax.ops.segment_sum(rows, cells, count)
