"""A solution and its tangents as JAX's primitives, which a kernel can recognise.

The tangents are linear in those of the operands. Under `vmap` they become further columns of one
integration, and their transpose integrates a column for each number that moves. Derivatives of a
higher order are those of the integrator's own steps.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlsq.arrays import Array
from jaxlsq.ode.integrator import integrate
from jaxlsq.ode.system import CACHED_SYSTEMS, Operands, System
from jaxlsq.tracing.analysis import ODE
from jaxlsq.tracing.guarded import product

Mapped = tuple[tuple[bool, ...], ...]
"""For each `vmap`, outermost first: which of the arguments have its axis."""

solution_p = Primitive(ODE)
"""From the leaves of `Operands` to the states `(m, n)`, and the time reached and steps taken."""
solution_p.multiple_results = True
tangents_p = Primitive("jaxlsq_ode_tangents")
"""From those, and c tangents for each that is `moving`, to the states' `(c, m, n)`."""
order_p = Primitive("jaxlsq_order")
"""`argsort` along the last axis, of numbers that are not NaN."""


@lru_cache(maxsize=CACHED_SYSTEMS)
def integrator_of(system: System, moving: tuple[int, ...]) -> Any:
    """`integrate`, for flat arguments."""

    def flat(*args: Array, lengths: Any = None) -> tuple[Array, Array]:
        size = system.tree.num_leaves
        moves = dict(zip(moving, args[size:], strict=True))
        return integrate(
            system,
            system.tree.unflatten(args[:size]),
            system.tree.unflatten(map(moves.get, range(size))),
            len(args[-1]) if moving else 0,
            lengths,
        )

    return jax.jit(flat)


def _vmapped(function: Callable[..., Any], mapped: Mapped) -> Callable[..., Any]:
    for flags in reversed(mapped):
        function = jax.vmap(function, [0 if flag else None for flag in flags])
    return function


def batch_shape(shapes: Sequence[tuple[int, ...]], mapped: Mapped) -> tuple[int, ...]:
    found = []
    for level, flags in enumerate(mapped):
        first = flags.index(True)
        found.append(shapes[first][sum(outer[first] for outer in mapped[:level])])
    return tuple(found)


def on_xla(system: System, moving: tuple[int, ...], mapped: Mapped, *args: Array) -> Any:
    """What `integrate` gives, after the axes that are `mapped`."""
    return _vmapped(integrator_of(system, moving), mapped)(*args)


def _solution(*args: Array, system: System, mapped: Mapped, run: Any = on_xla) -> list[Array]:
    found, progress = run(system, (), mapped, *args)
    return [found[..., 0, :], progress]


def _tangents(
    *args: Array, system: System, moving: tuple[int, ...], mapped: Mapped, run: Any = on_xla
) -> Array:
    return run(system, moving, mapped, *args)[0][..., 1:, :].swapaxes(-2, -3)


IMPLEMENTATIONS = {solution_p: _solution, tangents_p: _tangents}
"""A back end may lower them with another function to `run`."""


def _solution_shapes(*args: Any, system: System, mapped: Mapped) -> list[Any]:
    batch, (times, y0) = batch_shape([a.shape for a in args], mapped), args[:2]
    shapes = (*batch, times.shape[-1], y0.shape[-1]), (*batch, 2)
    return [jax.core.ShapedArray(shape, y0.dtype) for shape in shapes]


def _tangents_shape(*args: Any, system: System, moving: Any, mapped: Mapped) -> Any:
    states = _solution_shapes(*args, system=system, mapped=mapped)[0]
    count = args[-1].shape[sum(flags[-1] for flags in mapped)]
    return states.update(shape=(*states.shape[:-2], count, *states.shape[-2:]))


def _batched(primitive: Primitive, args: Any, axes: Any, *, mapped: Mapped, **params: Any) -> Any:
    size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    first = params["system"].tree.num_leaves
    if any(axis is not None for axis in axes[:first]):
        args = [a if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(args, axes, strict=True)]
        flags = tuple(axis is not None for axis in axes)
        found = primitive.bind(*args, mapped=(flags, *mapped), **params)
        return found, [0, 0] if primitive.multiple_results else 0

    def merged(i: int) -> Array:
        place = sum(flags[i] for flags in mapped)
        array = jnp.moveaxis(batching.bdim_at_front(args[i], axes[i], size), 0, place)
        return array.reshape(*array.shape[:place], -1, *array.shape[place + 2 :])

    moves = map(merged, range(first, len(args)))
    found, place = primitive.bind(*args[:first], *moves, mapped=mapped, **params), len(mapped)
    return found.reshape(*found.shape[:place], size, -1, *found.shape[-2:]), place


def _is_given(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0


def _solution_jvp(args: Any, tangents: Any, *, system: System, mapped: Mapped) -> Any:
    """The integrator holds the times and `t0` still. Moving them only slides along the solution."""
    states, progress = solution_p.bind(*args, system=system, mapped=mapped)
    given = [i for i, tangent in enumerate(tangents) if _is_given(tangent)]

    def one(states: Array, *flat: Array) -> Array:
        operands: Operands = system.tree.unflatten(flat[: len(args)])
        known = dict(zip(given, flat[len(args) :], strict=True))
        moves: Operands = system.tree.unflatten(map(known.get, range(len(args))))
        y0, found = moves.y0, jnp.zeros_like(states)
        if moves.t0 is not None:
            slide = product(moves.t0, system.rates(operands.t0, operands.y0, operands.inputs))
            y0 = -slide if y0 is None else y0 - slide
        still = jax.tree.map(lambda _: None, moves.control)
        leaves = system.tree.flatten_up_to(
            moves._replace(times=None, y0=y0, t0=None, control=still)
        )
        if moving := tuple(i for i, leaf in enumerate(leaves) if leaf is not None):
            columns = (leaves[i][None] for i in moving)
            bind = partial(tangents_p.bind, system=system, moving=moving, mapped=())
            found = bind(*flat[: len(args)], *columns)[0]
        if moves.times is None:
            return found
        return found + product(moves.times[:, None], _rates_at(system, operands, states))

    levels = tuple((True, *flags, *(flags[i] for i in given)) for flags in mapped)
    found = _vmapped(one, levels)(states, *args, *(tangents[i] for i in given))
    return [states, progress], [found, ad.Zero(jax.typeof(progress).to_tangent_aval())]


def _rates_at(system: System, operands: Operands, states: Array) -> Array:
    found = jax.vmap(system.rates, (0, 0, None))(operands.times, states, operands.inputs)
    if (events := operands.events) is None or events.inflows is None:
        return found
    has_begun = events.times[:, None] <= operands.times[:, None, None]
    return found + jnp.where(has_begun, events.inflows, 0).sum(axis=1)


def _tangents_transpose(
    cotangent: Any, *args: Any, system: System, moving: tuple[int, ...], mapped: Mapped
) -> list[Any]:
    first = system.tree.num_leaves
    wanted = [i for i in range(first, len(args)) if ad.is_undefined_primal(args[i])]
    if type(cotangent) is ad.Zero:
        return [None] * len(args)
    places = tuple(moving[i - first] for i in wanted)

    def one(cotangent: Array, *leaves: Array) -> list[Array]:
        shapes = [np.shape(leaves[place]) for place in places]
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        units = np.split(np.eye(ends[-1], dtype=cotangent.dtype), ends[:-1], axis=1)
        moves = (unit.reshape(-1, *shape) for unit, shape in zip(units, shapes, strict=True))
        jacobian = tangents_p.bind(*leaves, *moves, system=system, moving=places, mapped=())
        parts = jnp.split(product(cotangent[:, None], jacobian).sum(axis=(2, 3)), ends[:-1], 1)
        return [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]

    found = _vmapped(one, tuple((True, *flags[:first]) for flags in mapped))(
        cotangent, *args[:first]
    )
    sums = {
        i: part.sum(tuple(level for level, flags in enumerate(mapped) if not flags[i]))
        for i, part in zip(wanted, found, strict=True)
    }
    return list(map(sums.get, range(len(args))))


def _tangents_jvp(
    args: Any, tangents: Any, *, system: System, moving: tuple[int, ...], mapped: Mapped
) -> tuple[Array, Array]:
    first = system.tree.num_leaves
    params: dict[str, Any] = {"system": system, "moving": moving}
    found = tangents_p.bind(*args, mapped=mapped, **params)
    change = jnp.zeros_like(found)
    if any(map(_is_given, tangents[first:])):
        moves = map(ad.instantiate_zeros, tangents[first:])
        change = tangents_p.bind(*args[:first], *moves, mapped=mapped, **params)
    if given := [i for i in range(first) if _is_given(tangents[i])]:

        def one(*flat: Array) -> Array:
            moves = dict(zip(given, flat[len(args) :], strict=True))
            return _by_jacobian(partial(_tangents, mapped=(), **params), flat[: len(args)], moves)

        levels = tuple((*flags, *(flags[i] for i in given)) for flags in mapped)
        change += _vmapped(one, levels)(*args, *(tangents[i] for i in given))
    return found, change


def _by_jacobian(function: Callable[..., Array], args: Any, moves: dict[int, Array]) -> Array:
    """The tangent of a function that has only forward mode, in a form that has both."""

    @jax.custom_jvp
    def jacobian(*args: Array) -> Array:
        return plain(*args)

    def plain(*args: Array) -> Array:
        parts = zip(jax.jacfwd(function, tuple(moves))(*args), moves.values(), strict=True)
        return jnp.concatenate([j.reshape(*j.shape[: j.ndim - m.ndim], -1) for j, m in parts], -1)

    def rule(args: Any, tangents: Any) -> tuple[Array, Array]:
        zero = jax.custom_derivatives.SymbolicZero
        moves = {i: t for i, t in enumerate(tangents) if type(t) is not zero and _is_given(t)}
        return jacobian(*args), _by_jacobian(plain, args, moves)

    jacobian.defjvp(rule, symbolic_zeros=True)
    flat = jnp.concatenate([move.ravel() for move in moves.values()])
    return product(jacobian(*args), flat).sum(axis=-1)


def _order(keys: Array) -> Array:
    return jnp.argsort(keys).astype(np.int32)


@lru_cache(maxsize=CACHED_SYSTEMS)
def _compiled(primitive: Primitive, **params: Any) -> Any:
    return jax.jit(partial(primitive.bind, **params))


def _at_once(primitive: Primitive, *args: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(primitive, **params)(*args)


def _define(primitive: Primitive, function: Any, shapes: Any, batched: Any) -> None:
    primitive.def_impl(partial(_at_once, primitive))
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, mlir.lower_fun(function, primitive.multiple_results))
    batching.primitive_batchers[primitive] = batched


_define(solution_p, _solution, _solution_shapes, partial(_batched, solution_p))
_define(tangents_p, _tangents, _tangents_shape, partial(_batched, tangents_p))
_define(
    order_p,
    _order,
    lambda keys: jax.core.ShapedArray(keys.shape, np.dtype(np.int32)),
    lambda args, axes: (order_p.bind(jnp.moveaxis(args[0], axes[0], 0)), 0),
)
ad.primitive_jvps[solution_p] = _solution_jvp
ad.primitive_jvps[tangents_p] = _tangents_jvp
ad.primitive_transposes[tangents_p] = _tangents_transpose
