"""Whether an argument of a batch has a value for each fit, or is common to them all."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlsq.problem.signature import as_value

T = TypeVar("T")
REJECTIONS = (ValueError, TypeError, IndexError)
"""What a model or a check raises when the arguments are read the wrong way."""


@dataclass(frozen=True)
class Marked:
    value: Any
    is_per_fit: bool

    def _snapshot(self, copy: Callable[[Any], Any]) -> "Marked":
        return Marked(copy(self.value), self.is_per_fit)


def per_fit(array: Any) -> Marked:
    """Mark an argument of a batch as having the batch axes in front, and so a value for each fit.

    It may be x, `sigma`, `weights`, a bound, or a value in `p0` or `fixed`.
    """
    return Marked(array, True)


def common(array: Any) -> Marked:
    """Mark an argument of a batch as the same for every fit, whatever its shape."""
    return Marked(array, False)


def bare(value: Any) -> Any:
    return value.value if isinstance(value, Marked) else value


def has_batch_axes(leaf: Any, batch: tuple[int, ...]) -> bool:
    return bool(batch) and getattr(leaf, "shape", ())[: len(batch)] == batch


def could_be_per_fit(name: str, value: Any, batch: tuple[int, ...]) -> bool:
    """By its mark, which is checked, or else by its shape."""
    if isinstance(value, float) or (isinstance(value, Marked) and not value.is_per_fit):
        return False
    found = any(has_batch_axes(leaf, batch) for leaf in jax.tree.leaves(as_value(bare(value))))
    if isinstance(value, Marked) and batch and not found:
        raise ValueError(
            f"{name} is marked per_fit, so it must begin with the batch axes {batch}, but it has "
            f"the shape {np.shape(value.value)}."
        )
    return found


def decide(
    p0: Mapping[str, Any],
    fixed: Mapping[str, Any],
    batch: tuple[int, ...],
    points: int,
    attempt: Callable[[frozenset[str]], T],
) -> T:
    """`attempt(names)`, for the names in `p0` and `fixed` that have a value for each fit.

    A value that is not marked, and begins with the batch axes, could also be one array for all the
    fits. The model decides: `attempt` raises if it does not take that reading. If it takes both,
    and a curve has enough `points` for both, the call is refused.
    """
    values = {**p0, **fixed}
    per_fit_names = frozenset(
        name for name, value in values.items() if could_be_per_fit(name, value, batch)
    )
    doubtful = [
        name for name in values if name in per_fit_names and not isinstance(values[name], Marked)
    ]

    def could_be_common(name: str) -> bool:
        size = sum(map(np.size, jax.tree.leaves(as_value(values[name]))))
        return name in fixed or size + len(p0) - 1 <= points

    def readings() -> Iterator[frozenset[str]]:
        yield per_fit_names
        if doubtful:
            yield from dict.fromkeys(
                [per_fit_names - {*doubtful}, *(per_fit_names - {name} for name in doubtful)]
            )

    errors: list[Exception] = []
    taken: list[tuple[frozenset[str], T]] = []
    for names in readings():
        if taken and (
            math.prod(batch) == 1 or not all(map(could_be_common, per_fit_names - names))
        ):
            continue
        try:
            taken.append((names, attempt(names)))
        except REJECTIONS as error:
            errors.append(error)
        if len(taken) > 1:
            name = min(taken[0][0] ^ taken[1][0])
            raise AmbiguousError(f"{'fixed' if name in fixed else 'p0'}[{name!r}]", batch)
    if not taken:
        raise errors[0]
    return taken[0][1]


class AmbiguousError(ValueError):
    def __init__(self, name: str, batch: tuple[int, ...]) -> None:
        super().__init__(
            f"{name} begins with the batch axes {batch}, so it could hold a value for each fit or "
            "be one array for all of them. Say which, as lsq.per_fit(array) or lsq.common(array)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def marked(values: Mapping[str, Any], per_fit_names: frozenset[str]) -> dict[str, Any]:
    """The values, with nothing left to decide about them."""
    return {name: Marked(bare(value), name in per_fit_names) for name, value in values.items()}


def along_points(name: str, value: Any, shape: tuple[int, ...], batch: tuple[int, ...]) -> Any:
    """`sigma` or `weights`, with axes that broadcast to a y of this `shape` as was meant."""
    curve, given = shape[len(batch) :], np.shape(array := bare(value))
    if isinstance(value, Marked) and value.is_per_fit:
        array = (
            array if hasattr(array, "shape") and not hasattr(array, "index") else np.asarray(array)
        )
        could_be_per_fit(name, per_fit(array), batch)
        given = given + (1,) * (len(shape) - len(given))
        array = array if given == array.shape else np.reshape(array, given)
    elif isinstance(value, Marked) and len(given) > len(curve):
        raise ValueError(
            f"{name} is marked common, but has shape {given}, and a curve has {curve}."
        )
    fits = len(given) <= len(shape) and all(
        size in (1, full) for size, full in zip(given[::-1], shape[::-1], strict=False)
    )
    if not fits:
        hint = " For one value for each fit, say lsq.per_fit(array)." if given == batch else ""
        hint = " A covariance matrix goes in y_cov." if not batch and given == shape * 2 else hint
        raise ValueError(f"{name} has shape {given}, which does not fit y's {shape}.{hint}")
    is_like_batch = given == batch != curve and math.prod(batch) > 1 and len(given) < len(shape)
    if is_like_batch and not isinstance(value, Marked):
        raise AmbiguousError(name, batch)
    return array
