"""From a Python function, however it is written, to a `Program` and its inputs."""

import re
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxlsq.arrays import Array, is_traced, swapped
from jaxlsq.caching import Recent
from jaxlsq.devices import gathered, resident_leaves
from jaxlsq.tracing.fingerprint import MOST_BYTES, fingerprint, held
from jaxlsq.tracing.indices import subscripts
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.lifting import lift
from jaxlsq.tracing.numpy_tracer import LongLoopError, UntraceableError, unwrap, wrap, wrapping
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.reach import is_library
from jaxlsq.tracing.snapshot import Habits, refreshed


@dataclass
class Memo:
    """What calls that are sure to have the same trace need to find only once."""

    frozen: Any = None
    """A snapshot of all that the model reads."""
    is_remembered: bool = False
    can_vouch: bool = False
    """Whether a check at some parameters holds for all: nothing is indexed or changed in place."""
    is_vouched: bool = False
    is_faithful: bool = False
    """Whether only an index past the end could make the trace differ from a plain call."""


class Traced(NamedTuple):
    """A program, the values of its inputs, and the structure of what it returns."""

    program: Program
    inputs: tuple[Array, ...]
    per_fit: tuple[bool, ...]
    """Whether each input has a leading axis over the fits."""
    out_tree: Any
    needs_check: bool
    """Whether the function could compute something else when it is called with plain numbers."""
    memo: Memo | None = None


class _Style(NamedTuple):
    """One way of showing the model its arguments."""

    numpy: bool
    """Tracers are wrapped so that NumPy functions accept them."""
    hide_data: bool
    """The common data is wrapped or traced too, as `zeros_like(x)` or `x.at[...]` need."""


_STYLES = (_Style(False, False), _Style(True, True), _Style(True, False), _Style(False, True))
REMEMBERED = 64
_last_styles = Recent(REMEMBERED)
"""By a model's code. A failed attempt takes longer than a small fit."""
_nesting = Recent(REMEMBERED)
"""By a model's code, whether it handed JAX a function of its own when it was last traced."""
_traces = Recent(REMEMBERED)
"""Those of small calls, by the `fingerprint` of all that they depend on."""
_OURS_AND_JAXS = (str(Path(__file__).parent), *jax.__path__)
_UNKNOWN_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, UntraceableError)


def trace(
    function: Callable[[Any, Any, Any], Any],
    layout: Layout,
    per_fit: Any = None,
    common: Any = None,
    arrange: Callable[[Any], Any] = lambda out: out,
    code: Any = None,
    habits: Habits = Habits(),  # noqa: B008
) -> Traced:
    """Trace `function(params, per_fit, common)` for one fit, in the present precision.

    The leaves of `per_fit` have an axis over the fits. `common` is first offered as it is, so
    that whatever the function does to it alone runs once, in NumPy. `arrange` is applied to the
    result, once that is made of JAX arrays. The style that works is remembered for `code`.
    """
    dtype = jnp.result_type(float)
    per_fit_leaves, per_fit_tree = jax.tree.flatten(per_fit)
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in layout.shapes]
    rows = [
        jax.ShapeDtypeStruct(leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype))
        for leaf in per_fit_leaves
    ]

    # An array on a device is an argument of the trace, so that it is not fetched without need.
    residents = resident_leaves(common)
    far = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in residents]

    def call(style: _Style, params: list[Array], rows: list[Array], far: list[Array]) -> Any:
        data = refreshed(swapped(common, residents, far))
        if style.hide_data and not style.numpy:
            data = jax.tree.map(lambda x: jnp.asarray(x) if _is_numbers(x) else x, data)
        if not style.numpy:
            return arrange(
                unwrap(function(layout.build(params), jax.tree.unflatten(per_fit_tree, rows), data))
            )
        data = wrap(data, plain=style.hide_data) if style.hide_data or is_traced(data) else data
        out = function(
            layout.build(wrap(params)), jax.tree.unflatten(per_fit_tree, wrap(rows)), data
        )
        return arrange(unwrap(out))

    failures = {}
    # JAX's arrays cannot be changed in place, so a helper that does that would be lost on them.
    styles = (
        _STYLES[1:] + _STYLES[:1] if habits.writes_in_place and not habits.uses_jax else _STYLES
    )
    for style in dict.fromkeys([_last_styles.get(code, styles[0]), *styles]):
        try:
            # A warning from data alone, such as log(0), would come again with each style.
            with np.errstate(all="ignore"), wrapping(style.numpy):
                closed, out = _present_jaxpr(partial(call, style), code, params, rows, far)
        except LongLoopError:
            raise
        except Exception as error:
            failures[style] = error
            continue
        if code:
            _last_styles.put(code, style)
        program, (floats, *arrays) = lift(closed, len(params), dtype)
        flags = (False,) + (True,) * len(rows) + (False,) * (len(far) + len(arrays))
        inputs = (floats, *per_fit_leaves, *residents, *arrays)
        # JAX's own functions mean the same traced or not, and are slow to call with plain numbers.
        clamps = any(op.primitive.name in ("dynamic_slice", "gather") for op in program.ops)
        may_differ = style.numpy or (
            habits.has_code and (habits.writes_in_place or not habits.uses_jax)
        )
        is_indexed = bool(subscripts(program.ops))
        can_vouch = not (habits.writes_in_place or clamps or is_indexed)
        memo = Memo(can_vouch=can_vouch, is_faithful=not may_differ)
        return Traced(
            program, inputs, flags, jax.tree.structure(out), may_differ or is_indexed, memo
        )
    if residents:
        return trace(function, layout, per_fit, gathered(common), arrange, code, habits)
    raise _explain(failures[_STYLES[0]], failures[_STYLES[1]])


def _present_jaxpr(function: Callable[..., Any], code: Any, *args: Any) -> tuple[Any, Any]:
    """The jaxpr and the shape of the result, from the values that globals have now.

    JAX keeps the trace of a jitted helper or of a loop's body, with the globals that it then read.
    Its caches go by the named axes in scope too, so an axis of a new name escapes them all. That
    traces each of JAX's own functions again as well, so it is done only where it can matter.
    """
    if not _nesting.get(code):
        try:
            closed, out = jax.make_jaxpr(function, return_shape=True)(*args)
            if not _nests_functions(closed.jaxpr):
                return closed, out
        except (*_UNKNOWN_VALUE, LongLoopError):
            raise
        except (TypeError, ValueError):
            pass  # An old trace may have had another shape.
    closed, out = jax.make_jaxpr(function, axis_env=[(object(), 1)], return_shape=True)(*args)
    if code:
        _nesting.put(code, _nests_functions(closed.jaxpr))
    return closed, out


def _nests_functions(jaxpr: Any) -> bool:
    """Whether it holds the trace of a function that may be the user's."""
    return any(
        eqn.primitive.name in ("scan", "while", "cond")
        or not (inner.debug_info.func_filename or "").startswith(_OURS_AND_JAXS)
        for eqn in jaxpr.eqns
        for inner in jaxprs_in_params(eqn.params)
    )


def remembered(
    reached: Any, structure: Hashable, per_fit: Any, make: Callable[[], Traced]
) -> Traced:
    """`make()`, if that depends only on these and on the shapes in `per_fit`."""
    leaves, tree = jax.tree.flatten(per_fit)
    structure = structure, tree, *((a.shape[1:], a.dtype.str) for a in leaves)
    if (before := fingerprint(reached)) is None:
        return make()
    key, end = (before, structure, jax.enable_x64.value), 1 + len(leaves)
    if (kept := _traces.get(key)) is not None:
        return kept._replace(inputs=(kept.inputs[0], *leaves, *kept.inputs[1:]))
    traced = make()
    common = (traced.inputs[0], *traced.inputs[end:])
    # A function that changes what it reaches would not give the same trace twice.
    size = sum(array.nbytes for array in common)
    if size <= MOST_BYTES and fingerprint(reached) == before:
        if traced.memo:
            traced.memo.is_remembered = True
        _traces.put(
            key, traced._replace(inputs=common), 1 + 16 * max(size, held(before)) // MOST_BYTES
        )
    return traced


def _is_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def _cause(error: BaseException | None) -> BaseException | None:
    """The error about an unknown value, if there is one: NumPy hides it behind its own."""
    while error is not None and not isinstance(error, _UNKNOWN_VALUE):
        error = error.__cause__
    return error


def _explain(as_jax: Exception, as_numpy: Exception) -> Exception:
    """The model's own error if it has a bug; else a short one about what cannot be traced."""
    if isinstance(as_jax, NotImplementedError):
        # NumPy calls an array's own method, as for `take`, with defaults that JAX lacks.
        as_jax = as_numpy
    for failure in as_jax, as_numpy:
        if "Indexer must have integer" in str(failure):
            return TypeError(f"{failure} Give x as integers, or index by its .astype(int).")
    if _cause(as_jax) is None and not _mentions_tracers(as_jax):
        return as_jax
    uses_numpy = isinstance(_cause(as_jax), jax.errors.TracerArrayConversionError)
    error = as_numpy if uses_numpy else as_jax
    cause = _cause(error)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not is_library(f.filename)), None)
    if isinstance(cause, jax.errors.TracerBoolConversionError):
        why = "it branches on a parameter (if, and, or, min, max)"
        mend = "Use np.where(condition, a, b), np.minimum or np.maximum"
    elif isinstance(cause, jax.errors.NonConcreteBooleanIndexError):
        why, mend = "it selects points by a parameter", "Use np.where(condition, a, b)"
    elif any(Path(f.filename).parts[-3:-2] == ("scipy",) for f in frames):
        why, mend = (
            "it calls into SciPy",
            "Use NumPy or jax.scipy there; or if the manual lists it, import it outside the model",
        )
    elif (
        frame
        and re.search(r"\]\s*[-+*/]?=[^=]", frame.line or "")
        and "math." not in str(frame.line)
    ):
        why = "it stores a value that depends on a parameter into a plain NumPy array"
        mend = "Begin from np.zeros_like(x), or use np.where or np.stack"
    elif isinstance(cause, jax.errors.JAXTypeError):
        why = "it needs a parameter as a plain number (math, float, int or another library)"
        mend = "Use a NumPy or JAX function, such as np.exp for math.exp"
    else:
        why = str(cause or f"{type(error).__name__}: {error}").partition("\n")[0][:200]
        mend = "Write that line another way"
    where = f"\n  {frame.filename}, line {frame.lineno}: {frame.line}" if frame else ""
    explained = UntraceableError(
        f"The model cannot be traced: {why}.{where}\n"
        f"{mend}; or wrap the model in lsq.blackbox(model) to fit it by finite differences."
    )
    explained.__suppress_context__ = True
    return explained


def _mentions_tracers(error: Exception) -> bool:
    return "Tracer" in str(error) or "JAX arrays are immutable" in str(error)
