"""A kernel's launch as a JAX primitive.

As such it waits to learn its platform, and an outer `vmap` only makes its batch larger.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxlsq.arrays import Array
from jaxlsq.backends.xla.tiling import on_each_shard
from jaxlsq.problem.problem import Data, Structure

LAUNCHERS = {"cpu": "jaxlsq.backends.fused.cpu.traced", "cuda": "jaxlsq.backends.fused.cuda.kernel"}
"""For each platform, the module whose `solve_traced` and `reduce_traced` call a kernel."""


class BatchPrimitive:
    """`run(launcher, structure, task, data, *arrays)` gives floats with a row for each fit.

    The `launcher` is None unless the code is compiled for one of the platforms of the call.
    `shapes(structure, task)` has those of one fit's results.
    """

    def __init__(self, name: str, run: Callable[..., list[Array]], shapes: Callable) -> None:
        self._run, self._shapes, self._primitive = run, shapes, (primitive := Primitive(name))
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._abstract)
        primitive.def_impl(partial(self._lowered, None))
        batching.primitive_batchers[primitive] = self._mapped
        for platform in (None, *LAUNCHERS):
            lowering = mlir.lower_fun(partial(self._lowered, platform))
            mlir.register_lowering(primitive, lowering, platform)

    def __call__(
        self, platforms: frozenset[str], structure: Structure, task: Any, data: Data, *arrays: Array
    ) -> list[Array]:
        leaves = jax.tree.leaves(data)
        return self._primitive.bind(
            *leaves, *arrays, platforms=platforms, structure=structure, task=task
        )

    def _lowered(
        self, platform: Any, *args: Array, platforms: Any, structure: Structure, task: Any
    ) -> list[Array]:
        tree: Any = jax.tree.structure(structure.per_fit.map(bool))
        data, arrays = tree.unflatten(args[: tree.num_leaves]), args[tree.num_leaves :]
        launcher = import_module(LAUNCHERS[platform]) if platform in platforms else None
        return self._run(launcher, structure, task, data, *arrays)

    def _abstract(self, *args: Any, structure: Structure, task: Any, **_: Any) -> list[Any]:
        shapes, count = self._shapes(structure, task), args[-1].shape[0]
        return [jax.core.ShapedArray((count, *shape), structure.dtype) for shape in shapes]

    def _mapped(
        self, args: Any, axes: Any, *, structure: Structure, **settings: Any
    ) -> tuple[list[Array], list[int]]:
        outer = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
        inner = batching.bdim_at_front(args[-1], axes[-1], outer).shape[1]
        flags, tree = jax.tree.flatten(structure.per_fit)
        rows = [True] * (len(args) - len(flags))

        def merged(array: Array, axis: int | None, per_fit: bool) -> Array:
            if axis is None and not per_fit:
                return array
            array = batching.bdim_at_front(array, axis, outer)
            if per_fit:
                return array.reshape(outer * inner, *array.shape[2:])
            return jnp.repeat(array, inner, axis=0)

        now = [flag or axis is not None for flag, axis in zip(flags, axes, strict=False)]
        structure = dataclasses.replace(structure, per_fit=jax.tree.unflatten(tree, now))
        arrays = tuple(map(merged, args, axes, flags + rows))
        bind = partial(self._primitive.bind, structure=structure, **settings)
        found = on_each_shard(bind, arrays, tuple(0 if flag else None for flag in now + rows))
        return [a.reshape(outer, inner, *a.shape[1:]) for a in found], [0] * len(found)
