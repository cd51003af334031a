"""The residuals of T fits and their Jacobian, with weights, missing points and the loss applied."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property, partial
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
from jaxlsq.solvers.lanes import SMALL, select, stack, store, units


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


def linear_parameters(form: Form) -> np.ndarray:
    """`(p,)`: which parameters enter the model linearly."""
    return np.repeat(analysis.linear_leaves(form.program), [*map(math.prod, form.shapes)])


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
        twin = copy.copy(self)
        twin.loss_scale = scale
        return twin

    def without_loss(self) -> "Objective":
        options = dataclasses.replace(self.form.options, loss="squared")
        return Objective(dataclasses.replace(self.form, options=options), self.data)

    @cached_property
    def linear(self) -> np.ndarray:
        """`(p, 1)`: the parameters that enter the model linearly."""
        return linear_parameters(self.form)[:, None]

    def count(self) -> Array:
        """`(T,)`: the number of observations."""
        return jnp.sum(self.used, axis=0, dtype=self.y.dtype)

    def magnitude(self) -> Array:
        """`(T,)`: the length of the weighted data, which sets the rounding error of residuals."""
        values = self.whiten(self.y)
        if self.form.options.loss == "poisson":
            return jnp.sqrt(jnp.sum(self.weight * values, axis=0))
        # The mean size, which is otherwise smaller, is still there when the squares vanish.
        values = store(abs(values))
        return jnp.maximum(jnp.sqrt(jnp.sum(values**2, axis=0)), jnp.mean(values, axis=0))

    def _leaves(self, params: Array) -> list[Array]:
        ends = np.cumsum([math.prod(shape) for shape in self.form.shapes])
        pieces = zip(jnp.split(params, ends[:-1]), self.form.shapes, strict=True)
        return [piece.reshape(*shape, params.shape[-1]) for piece, shape in pieces]

    def _model(self, leaves: Sequence[Array]) -> Array:
        program, inputs, own = self.form.program, self.data.inputs, self.form.per_fit.inputs
        width = leaves[0].shape[-1]
        if width > 1:
            outs = program(leaves, inputs, own)
        else:
            # Unmapped, a model's own branches and loops stay as they were written.
            alone = [a[..., 0] if flag else a for a, flag in zip(inputs, own, strict=True)]
            outs = [out[..., None] for out in program([leaf[..., 0] for leaf in leaves], alone)]

        def real(out: Array) -> Array:
            parts = jnp.stack([out.real, out.imag], axis=-2) if jnp.iscomplexobj(out) else out
            return parts.astype(self.y.dtype).reshape(-1, width)

        return jnp.concatenate([real(out) for out in outs])

    def predict(self, params: Array) -> Array:
        """`(n, T)`: the model's values, flat and real."""
        return self._model(self._leaves(params))

    def _model_and_columns(self, params: Array) -> tuple[Array, Any]:
        """The fits are independent, so one product gives a row or a column of every Jacobian."""
        if self.mode == "reverse":
            values, pull = jax.vjp(self.predict, params)
            return values, jax.vmap(pull, out_axes=1)(units(values))[0]
        if len(params) > SMALL or not analysis.is_plain(self.form.program):
            push = partial(jax.jvp, self.predict, (params,))
            return jax.vmap(push, out_axes=(None, 0))((units(params),))
        # One leaf at a time, so that each column is only the arithmetic that depends on it.
        leaves, columns = self._leaves(params), []
        for i, leaf in enumerate(leaves):

            def along(leaf: Array, i: int = i) -> Array:
                return self._model([*leaves[:i], leaf, *leaves[i + 1 :]])

            for unit in np.eye(math.prod(leaf.shape[:-1]), dtype=leaf.dtype):
                tangent = jnp.broadcast_to(unit.reshape(*leaf.shape[:-1], 1), leaf.shape)
                columns.append(jax.jvp(along, (leaf,), (tangent,))[1])
        return self._model(leaves), columns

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
        values, columns = self._model_and_columns(params)
        if not repair or analysis.is_smooth(self.form.program):
            return values, jax.tree.map(self.whiten, columns), exact
        # A parameter between equal bounds does not move, whatever its derivative.
        movable = self.lower < self.upper
        columns = jnp.where(movable[:, None], self.whiten(stack(columns)), 0)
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
            return weighted.cost, jnp.sum(stack(columns) * weighted.score, axis=1)

        def residual(params: Array) -> tuple[Array, Array]:
            values = self.predict(params)
            return self.whiten(values), values

        _, pull, values = jax.vjp(residual, params, has_aux=True)
        weighted = self.weigh(values)
        return weighted.cost, pull(weighted.score)[0]

    def estimated_scale(self, params: Array) -> Array:
        """`(T,)`: the scale of the robust loss that suits the residuals at `params`."""
        residual = self.whiten(self.predict(params) - self.y)
        loss = self.form.options.loss
        return losses.suited_scale(loss, residual, self.used, len(params), self.magnitude())
