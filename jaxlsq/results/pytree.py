"""What makes a class a result: it is immutable, and can leave `jit` and `vmap`."""

import dataclasses
from typing import TypeVar, dataclass_transform

import jax

T = TypeVar("T")
STATIC = {"static": True}
"""Field metadata for what is not an array: `field(metadata=STATIC)`. It must be hashable."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
def result_type(cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass and a pytree."""
    frozen = dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(frozen)
