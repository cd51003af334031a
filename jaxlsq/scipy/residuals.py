"""The user's function as a model for the solver: traced, with a given Jacobian, or a black box."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from jaxlsq.arrays import Array, namespace, precision
from jaxlsq.scipy.jacobians import dense
from jaxlsq.scipy.settings import Loss
from jaxlsq.tracing.blackbox import Blackbox, Callback
from jaxlsq.tracing.numpy_tracer import unwrap
from jaxlsq.tracing.snapshot import for_tracing, snapshot

INSIDE = 1e-10
"""How far SciPy's 'trf' moves a start off its bound, where many models are not defined."""
SPARE_ENTRIES = 4
"""Compiled code has room for this many times the entries of the first sparse Jacobian."""


class Residuals:
    """`finish(call(*leaves)) - target`: `(m,)`, weighted and real.

    The leaves are the parameters one by one if they are `spread`, and else one array of them.
    """

    def __init__(
        self,
        call: Callable[..., Any],
        finish: Callable[[Array], Array],
        target: Array,
        *,
        spread: bool,
    ) -> None:
        self.call, self.finish, self.target, self.spread = call, finish, target, spread

    def leaves(self, params: Array) -> list[Array]:
        return list(params) if self.spread else [params]

    def values(self, params: Array) -> Array:
        """In plain NumPy, as SciPy would call the function."""
        with precision(), np.errstate(all="ignore"):
            return self.finish(as_array(self.call(*self.leaves(np.array(params)))))

    def __call__(self, params: Array) -> Array:
        return self.values(params) - self.target


def as_array(out: Any) -> Array:
    array = np.asanyarray(out)
    return array.astype(complex if array.dtype.kind == "c" else float)


def off_bounds(start: Array, lower: Array, upper: Array) -> Array:
    room = np.minimum(INSIDE * np.maximum(abs(start), 1), upper / 2 - lower / 2)
    return start + room * (start == lower) - room * (start == upper)


def first_output(
    call: Callable[..., Any], start: Array, bounds: tuple[Array, Array], *, spread: bool
) -> tuple[Callable[..., Any], Array]:
    """The function to call from now on, and what it returns just inside the bounds.

    That is the user's own, so that its side effects happen. One written in JAX is copied, since
    a jitted function that has seen an array in float64 would fail on it later in float32.
    """

    def output(function: Callable[..., Any]) -> Any:
        point = off_bounds(start, *bounds)
        with precision(), np.errstate(all="ignore"):
            return function(*point) if spread else function(point)

    with contextlib.suppress(Exception):
        if isinstance(out := output(twin := snapshot(call)), jax.Array):
            return twin, as_array(out)
    if (out := output(call)) is None:
        raise TypeError("The function returned None. Does it lack a return statement?")
    return call, as_array(out)


class Models:
    """Functions `(x, *leaves)` to fit to `target`, which differ only in how they are derived."""

    def __init__(self, residuals: Residuals, loss: Loss, start: Array) -> None:
        self.residuals, self.loss, self.start = residuals, loss, start
        self.size = residuals.target.size
        self.callbacks: list[Callback] = []
        self.target = self._pad(residuals.target * bool(loss.built_in))

    def _pad(self, values: Array) -> Array:
        """SciPy takes fewer residuals than parameters, and zeros make up the number."""
        missing = self.start.size - self.size
        return namespace(values).pad(values, (0, missing)) if missing > 0 else values

    def _remote(self, function: Callable[[Array], list[Array]], probe: Array) -> Callable[..., Any]:
        self.callbacks.append(callback := Callback(function, [probe], False))
        return lambda value: callback(lax.stop_gradient(value))

    def raise_pending(self) -> None:
        for callback in self.callbacks:
            if callback.error is not None:
                raise callback.error

    def _with_loss(self, values: Callable[..., Array]) -> Callable[..., Array]:
        if self.loss.built_in:
            return lambda _, *leaves: self._pad(values(*leaves))
        roots = self._remote(self.loss.roots, self.residuals.target)

        def model(_: None, *leaves: Array) -> Array:
            residuals = values(*leaves) - self.residuals.target
            root, slope = roots(residuals)
            return self._pad(root + slope * _tangent(residuals))

        return model

    def plain(self, params: Array) -> Array:
        """What each of the models must return."""
        if self.loss.built_in:
            return self._pad(self.residuals.values(params))
        return self._pad(self.loss.roots(self.residuals(params))[0])

    def traced(self) -> Callable[..., Array]:
        def values(*leaves: Any) -> Array:
            # A copy, so that no tracer is left in the user's lists and objects.
            out = for_tracing(snapshot(self.residuals.call))[0](*leaves)
            return self.residuals.finish(jnp.asarray(unwrap(out)))

        return self._with_loss(values)

    def with_twins(self, params: Array) -> Array:
        """As `plain`, by the function that is traced."""
        with precision():
            return np.asarray(self.traced()(None, *self.residuals.leaves(params)))

    def black_box(self) -> Blackbox:
        return Blackbox(lambda _, *leaves: self.plain(np.hstack(leaves)))

    def with_jacobian(self, jacobian: Callable[[Array], Any], large: bool) -> Callable[..., Array]:
        """The function's own values, plus a zero whose derivative is the given Jacobian."""
        first = jacobian(self.start) if large else None
        if isinstance(first, LinearOperator):
            raise ValueError(
                "jac returns a LinearOperator, which cannot be used on a problem of this size "
                "whose function cannot be traced. Return a sparse array."
            )
        room = SPARE_ENTRIES * (first.nnz + self.size) if sparse.issparse(first) else None  # type: ignore[union-attr]
        last: dict[bytes, list[Array]] = {}

        def linearize(params: Array) -> list[Array]:
            # The solver may ask for one point several times.
            if (key := params.tobytes()) not in last:
                last.clear()
                values = self.residuals.values(params)
                if not np.isfinite(values).all():
                    raise FloatingPointError
                matrix = jacobian(params)
                last[key] = [values, dense(matrix) if room is None else _entries(matrix, room)]
            return last[key]

        remote = self._remote(linearize, self.start)

        def values(*leaves: Array) -> Array:
            params = jnp.hstack(unwrap(leaves))
            (values, matrix), step = remote(params), _tangent(params)
            if room is None:
                return values + matrix @ step
            rows, columns = matrix[:2].astype(int)
            return values.at[rows].add(matrix[2] * step[columns])

        return self._with_loss(values)


def _tangent(value: Array) -> Array:
    """Zero, with the derivative of `value`."""
    return value - lax.stop_gradient(value)


def _entries(matrix: Any, room: int) -> Array:
    """`(3, room)`: the rows, columns and values of a sparse matrix."""
    matrix = sparse.coo_array(matrix)
    if matrix.nnz > room:
        raise RuntimeError(
            f"The sparse Jacobian has grown to {matrix.nnz} entries, and there is room for {room}. "
            "Have jac store the entries that are zero at the start too."
        )
    return np.pad([matrix.row, matrix.col, matrix.data], ((0, 0), (0, room - matrix.nnz)))
