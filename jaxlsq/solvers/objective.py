"""The residuals of T fits and their Jacobian, with weights, missing points and the loss applied."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.problem import analysis
from jaxlsq.problem.problem import Data, Form
from jaxlsq.solvers import losses
from jaxlsq.solvers.differences import difference_columns
from jaxlsq.solvers.lanes import SMALL, select


class Weighted(NamedTuple):
    """The least-squares problem that stands for the loss at one point."""

    residual: Array
    """`(n, T)`."""
    factor: Array
    """`(n, T)`: what the loss multiplies each weighted residual and its derivatives by."""
    terms: Array | None
    """`(n, T)`: what sums to the cost; None if that is the squared residual."""

    @property
    def cost(self) -> Array:
        return jnp.sum(self.residual**2 if self.terms is None else self.terms, axis=0)

    @property
    def score(self) -> Array:
        """`(n, T)`: half the derivative of the cost by each weighted value of the model."""
        return self.residual * self.factor


def to_lanes(form: Form, data: Data) -> Data:
    """Move the axis over the fits from the front to the back."""
    return form.map_own(lambda array: jnp.moveaxis(array, 0, -1), data)


class Objective:
    """A tile of T fits. Parameters are `(p, T)`, and `data` has its axis over the fits last."""

    def __init__(self, form: Form, data: Data) -> None:
        self.form, self.data = form, data
        self.mode = analysis.derivative_mode(form.program)

        def field(name: str) -> Array:
            array = getattr(data, name)
            return array if getattr(form.per_fit, name) else array[..., None]

        self.lower, self.upper, self.loss_scale = map(field, ("lower", "upper", "loss_scale"))
        y, self.weight = field("y"), field("weight")
        self.used = ~jnp.isnan(y) & (self.weight != 0)
        self.y = jnp.where(self.used, y, 0)

    def with_loss_scale(self, scale: Array) -> "Objective":
        twin = Objective(self.form, self.data)
        twin.loss_scale = scale
        return twin

    @cached_property
    def linear(self) -> np.ndarray:
        """`(p, 1)`: the parameters that enter the model linearly."""
        sizes = [math.prod(shape) for shape in self.form.shapes]
        return np.repeat(analysis.linear_leaves(self.form.program), sizes)[:, None]

    def count(self) -> Array:
        """`(T,)`: the number of observations."""
        return jnp.sum(self.used, axis=0, dtype=self.y.dtype)

    def magnitude(self) -> Array:
        """`(T,)`: the length of the weighted data, which sets the rounding error of residuals."""
        squares = self.whiten(self.y) ** 2
        poisson = self.form.options.loss == "poisson"
        return jnp.sqrt(jnp.sum(self.weight**2 * self.y if poisson else squares, axis=0))

    # One fit.

    def _leaves(self, params: Array) -> list[Array]:
        ends = np.cumsum([math.prod(shape) for shape in self.form.shapes])
        pieces = zip(jnp.split(params, ends[:-1]), self.form.shapes, strict=True)
        return [piece.reshape(shape) for piece, shape in pieces]

    def _flat_model(self, leaves: Sequence[Array], inputs: Sequence[Array]) -> Array:
        def real(out: Array) -> Array:
            parts = jnp.stack([out.real, out.imag], axis=-1) if jnp.iscomplexobj(out) else out
            return parts.astype(self.y.dtype).ravel()

        return jnp.concatenate([real(out) for out in self.form.program(leaves, inputs)])

    def _model(self, params: Array, inputs: Sequence[Array]) -> Array:
        return self._flat_model(self._leaves(params), inputs)

    def _model_and_columns(self, params: Array, inputs: Sequence[Array]) -> tuple[Array, Any]:
        def model(params: Array) -> Array:
            return self._model(params, inputs)

        if self.mode == "reverse":
            values, pull = jax.vjp(model, params)
            return values, jax.vmap(pull)(jnp.eye(len(values), dtype=values.dtype))[0].T
        if len(params) > SMALL or not analysis.is_plain(self.form.program):
            return _push_basis(model, params)
        # One leaf at a time, so that each column is only the arithmetic that depends on it.
        leaves, columns = self._leaves(params), []
        for i, leaf in enumerate(leaves):

            def along(leaf: Array, i: int = i) -> Array:
                return self._flat_model([*leaves[:i], leaf, *leaves[i + 1 :]], inputs)

            for unit in np.eye(leaf.size, dtype=leaf.dtype):
                columns.append(jax.jvp(along, (leaf,), (unit.reshape(leaf.shape),))[1])
        return model(params), columns

    # T fits.

    def _across(self, function: Callable, params: Array) -> Any:
        """Map `function(params, inputs)` of one fit over the lanes."""
        own, inputs = self.form.per_fit.inputs, self.data.inputs
        if params.shape[-1] > 1:
            axes = tuple(-1 if flag else None for flag in own)
            return jax.vmap(function, in_axes=(-1, axes), out_axes=-1)(params, inputs)
        inputs = tuple(a[..., 0] if flag else a for a, flag in zip(inputs, own, strict=True))
        return jax.tree.map(lambda out: out[..., None], function(params[:, 0], inputs))

    def predict(self, params: Array) -> Array:
        """`(n, T)`: the model's values, flat and real."""
        return self._across(self._model, params)

    def whiten(self, values: Array) -> Array:
        """Weight `(..., n, T)` values; those of omitted points become zero, even if NaN."""
        if self.data.whitener is not None:
            values = self.data.whitener @ jnp.where(self.used, values, 0)
        return jnp.where(self.used, values, 0) * self.weight

    def weigh(self, values: Array) -> Weighted:
        """Apply the loss to the model's `values`."""
        residual, loss = self.whiten(values - self.y), self.form.options.loss
        if loss == "squared":
            return Weighted(residual, jnp.ones((), residual.dtype), None)
        if loss == "poisson":
            deviance, factor = losses.poisson_terms(jnp.where(self.used, values, 0), self.y)
            return Weighted(residual * factor, factor, deviance * self.weight**2)
        z = (residual / self.loss_scale) ** 2
        factor = losses.ROBUST[loss].root_weight(z)
        terms = jnp.where(jnp.isfinite(residual), losses.ROBUST[loss].rho(z), jnp.nan)
        return Weighted(residual * factor, factor, self.loss_scale**2 * terms)

    def differentiate(self, params: Array, *, repair: bool) -> tuple[Array, Any, Array]:
        """The model's values, its p weighted columns `(n, T)`, and their relative error `(T,)`.

        With `repair`, entries that are not finite are found again by differences.
        """
        exact = jnp.zeros(params.shape[-1], params.dtype)

        def differences(values: Array) -> tuple[Array, Array]:
            def weighted(params: Array) -> Array:
                return self.whiten(self.predict(params))

            return difference_columns(weighted, params, self.whiten(values), self.lower, self.upper)

        if self.mode == "differences":
            values = self.predict(params)
            return values, *differences(values)
        values, columns = self._across(self._model_and_columns, params)
        # A parameter between equal bounds does not move, whatever its derivative.
        movable = self.lower < self.upper
        if not repair:
            return values, jax.tree.map(self.whiten, columns), exact
        columns = jnp.where(movable[:, None], self.whiten(jnp.asarray(columns)), 0)
        broken = ~jnp.isfinite(columns).all(axis=(0, 1)) & jnp.isfinite(self.whiten(values)).all(0)

        def mend(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            found = differences(values)[0]
            return jnp.array(False), select(jnp.isfinite(columns), columns, found)

        # A loop of no or one turn, because under vmap a cond would always run both branches.
        return values, lax.while_loop(lambda c: c[0], mend, (broken.any(), columns))[1], exact

    def cost_and_gradient(self, params: Array) -> tuple[Array, Array]:
        """The cost `(T,)` and half its gradient `(p, T)`, without the Jacobian if possible."""
        if not analysis.allows(self.form.program, "reverse"):
            values, columns, _ = self.differentiate(params, repair=False)
            weighted = self.weigh(values)
            return weighted.cost, jnp.sum(jnp.asarray(columns) * weighted.score, axis=1)

        def residual(params: Array) -> tuple[Array, Array]:
            values = self.predict(params)
            return self.whiten(values), values

        _, pull, values = jax.vjp(residual, params, has_aux=True)
        weighted = self.weigh(values)
        return weighted.cost, pull(weighted.score)[0]

    def estimated_scale(self, params: Array) -> Array:
        """`(T,)`: the scale of the robust loss that suits the residuals at `params`."""
        residual = self.whiten(self.predict(params) - self.y)
        noise = losses.noise_level(residual, self.used, len(params))
        # Where most points are fitted exactly the noise is rounding, but it must not be zero.
        limits = jnp.finfo(noise.dtype)
        floor = 1e3 * limits.eps * lax.stop_gradient(self.magnitude()) / jnp.sqrt(self.count())
        noise = jnp.maximum(noise, jnp.maximum(floor, limits.tiny**0.25))
        return losses.ROBUST[self.form.options.loss].tuning * noise


def _push_basis(model: Callable[[Array], Array], params: Array) -> tuple[Array, Array]:
    def push(unit: Array) -> tuple[Array, Array]:
        return jax.jvp(model, (params,), (unit,))

    return jax.vmap(push, out_axes=(None, 0))(jnp.eye(len(params), dtype=params.dtype))
