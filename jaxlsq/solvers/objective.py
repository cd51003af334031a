"""The residuals of one fit and their Jacobian, with weights, gaps and the loss applied."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference import counts, losses, priors
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.problem.options import Options
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.differences import difference_columns
from jaxlsq.solvers.factors import SMALL, dot, scaled_triangle
from jaxlsq.tracing import analysis


class Weighted(NamedTuple):
    """The least-squares problem that stands for the loss at one point."""

    residual: Array
    """`(n,)`."""
    factor: Array
    """`(n,)`: what the loss multiplies each weighted residual and its derivatives by."""
    terms: Array
    """`(n,)`: what sums to the cost."""
    excess: Array = 0.0
    """`(n,)`: the share of the squared factor that a step needs, but that is no information."""

    @property
    def cost(self) -> Array:
        return jnp.sum(self.terms)

    @property
    def score(self) -> Array:
        """`(n,)`: half the derivative of the cost by each weighted value of the model."""
        return self.residual * self.factor


class Sizes(NamedTuple):
    count: Array
    """The number of observations."""
    magnitude: Array
    """The length of the weighted data, which sets the rounding error of the residuals."""


class Spread(NamedTuple):
    """How well the means of counts are known, for their errors.

    A mean of zero would have no variance, and would fix the parameters exactly. But the true mean
    may be a standard error higher, so no bin's variance is taken to be less than that.
    """

    cov_root: Array
    """`(p, p)`: a factor of the covariance."""
    least: Array
    """A floor in counts that holds beside that."""


class Objective:
    """One fit of p parameters to n points.

    The solver reaches the points only through `total`, `gram`, `triangle` and `ranked`.
    Each takes a function of a block of the points, which is an `Objective` too. Here the block is
    the whole. A back end overrides them to go through the points in its own way.
    """

    options: Options
    linear: np.ndarray
    """`(p,)`: the parameters that enter the model linearly."""
    give: Array | None = None
    """That of the wall under Poisson means; by default it is firm."""
    spread: Spread | None = None
    """If it is given, counts are weighted for their errors, and not for a step."""
    variance: Array | None = None
    """If it is given, the data are weighed by it against the priors."""

    def __init__(self, form: Structure, data: Data) -> None:
        self.form, self.options, self.linear = form, form.options, form.linear
        self.mode = analysis.derivative_mode(form.program)
        self.is_smooth = analysis.is_smooth(form.program)
        self._take(form.widened(data))

    def _take(self, data: Data) -> None:
        self.data, self.loss = data, self.options.loss
        self.lower, self.upper, self.loss_scale = data.lower, data.upper, data.loss_scale

    @property
    def used(self) -> Array:
        """`(n,)`: whether each point is an observation."""
        return ~jnp.isnan(self.data.y) & (self.data.weight != 0)

    def with_loss(self, *, scale: Array | None = None, **changes: Any) -> Self:
        """The `changes` may be of `loss`, `give`, `spread` and `variance`."""
        twin = copy.copy(self)
        vars(twin).update(changes, loss_scale=self.loss_scale if scale is None else scale)
        return twin

    @property
    def loss_settings(self) -> dict[str, Any]:
        """What `with_loss` needs to give another objective this one's loss."""
        return {
            "scale": self.loss_scale,
            "loss": self.loss,
            "give": self.give,
            "spread": self.spread,
        }

    # Reductions over the points.

    def total(self, sums: Callable[["Objective"], Any]) -> Any:
        """The sum over the blocks of a pytree of arrays."""
        return sums(self)

    def gram(self, rows: Callable[["Objective"], tuple[Array, Any]]) -> tuple[Array, Any]:
        """For k columns `(k, n)` and sums from each block: their inner products, and totals."""

        def products(block: Objective) -> tuple[Array, Any]:
            columns, sums = rows(block)
            return columns @ columns.T, sums

        return self.total(products)

    def triangle(self, rows: Callable[["Objective"], tuple[Array, Any]]) -> tuple[Array, Any]:
        """Likewise the columns of R in their QR factorisation, and totals."""
        columns, sums = rows(self)
        return scaled_triangle(columns), sums

    def ranked(self, sizes: Callable[["Objective"], Array], ranks: Array) -> Array:
        """The entries at two equal or consecutive `ranks` among sizes that are not negative."""
        return jnp.sort(sizes(self))[ranks.astype(int)]

    # The model.

    def _leaves(self, params: Array) -> list[Array]:
        ends = np.cumsum([math.prod(shape) for shape in self.form.shapes])
        pieces = zip(jnp.split(params, ends[:-1]), self.form.shapes, strict=True)
        return [piece.reshape(shape) for piece, shape in pieces]

    def _model(self, leaves: Sequence[Array]) -> Array:
        def real(out: Array) -> Array:
            parts = jnp.stack([out.real, out.imag], axis=-1) if jnp.iscomplexobj(out) else out
            return parts.astype(self.data.y.dtype).ravel()

        return jnp.concatenate(list(map(real, self.form.program(leaves, self.data.inputs))))

    def predict(self, params: Array) -> Array:
        """`(n,)`: the model's values, flat and real."""
        return self._model(self._leaves(params))

    def linearize(self, params: Array) -> tuple[Array, Array]:
        """The model's values, and the columns `(p, n)` of their Jacobian, by autodiff."""
        if self.mode == "reverse":
            values, pull = jax.vjp(self.predict, params)
            return values, jax.vmap(pull, out_axes=1)(jnp.eye(len(values), dtype=values.dtype))[0]
        if len(params) > SMALL or not analysis.is_plain(self.form.program):
            push = partial(jax.jvp, self.predict, (params,))
            return jax.vmap(push, out_axes=(None, 0))((jnp.eye(len(params), dtype=params.dtype),))
        # One leaf at a time, so that each column is only the arithmetic that depends on it.
        leaves, columns = self._leaves(params), []
        for i, leaf in enumerate(leaves):

            def along(leaf: Array, i: int = i) -> Array:
                return self._model([*leaves[:i], leaf, *leaves[i + 1 :]])

            for unit in np.eye(leaf.size, dtype=leaf.dtype):
                columns.append(jax.jvp(along, (leaf,), (unit.reshape(leaf.shape),))[1])
        return self._model(leaves), jnp.stack(columns)

    def differentiate(
        self, params: Array, *, repair: bool, mend: bool = True
    ) -> tuple[Array, Array, Array]:
        """The model's values, its weighted columns `(p, n)`, and their relative error.

        With `repair`, entries that are not finite are found again by differences. Without `mend`
        a smooth model's are not even looked at, which spares a batch's first stage the test.
        """

        def differences(values: Array) -> tuple[Array, Array]:
            def weighted(params: Array) -> Array:
                return self.whiten(self.predict(params))

            return difference_columns(weighted, params, self.whiten(values), self.lower, self.upper)

        if self.mode == "differences":
            values = self.predict(params)
            return values, *differences(values)
        values, columns = self.linearize(params)
        columns, exact = self.whiten(columns), jnp.zeros((), params.dtype)
        if self.is_smooth:
            # Its value is finite but its slope is not only where a factor near overflow meets one
            # that has underflowed. The product is zero there, and so is its slope.
            return values, jnp.where(jnp.isfinite(columns), columns, 0) if mend else columns, exact
        # A parameter between equal bounds does not move, whatever its derivative.
        held = (self.lower >= self.upper)[:, None] & ~jnp.isfinite(columns)
        columns = jnp.where(held, 0, columns)
        if not repair:
            return values, columns, exact
        broken = ~jnp.isfinite(columns).all() & jnp.isfinite(self.whiten(values)).all()

        def by_differences(_: tuple[Array, Array]) -> tuple[Array, Array]:
            found = differences(values)[0]
            return jnp.array(False), jnp.where(jnp.isfinite(columns), columns, found)

        # A loop of no or one turn, because under vmap a cond would always run both branches.
        return values, lax.while_loop(lambda c: c[0], by_differences, (broken, columns))[1], exact

    # The data and the loss.

    def whiten(self, values: Array) -> Array:
        """Weight `(..., n)` values; those of omitted points become zero, even if NaN."""
        values = jnp.where(self.used, values, 0)
        if self.data.whitener is not None:
            values = jnp.where(self.used, self.data.decorrelated(values), 0)
        return values * self.data.weight

    def residuals(self, values: Array) -> Array:
        """`(n,)`: the weighted residuals of the model's `values`, before the loss."""
        return self.whiten(values - self.data.y)

    def in_counts(self, values: Array) -> tuple[Array, Array]:
        """`(n,)`: the means and the counts. A weight multiplies both, as an exposure does."""
        return self.whiten(values) * self.data.weight, self.whiten(self.data.y) * self.data.weight

    def is_negative(self, params: Array) -> Array:
        """Whether some mean is through the firm wall."""

        def through(block: Objective) -> Array:
            mean = block.in_counts(block.predict(params))[0]
            return jnp.sum(mean < -counts.firm_give(mean.dtype), dtype=mean.dtype)

        return self.total(through) > 0

    def weigh(self, values: Array, columns: Array | None = None) -> Weighted:
        """Apply the loss to the model's `values`. A `spread` needs their weighted `columns`."""
        residual = self.residuals(values)
        if self.loss == "squared":
            return Weighted(residual, 1.0, residual**2)
        if self.loss == "poisson":
            floor, weight = None, self.data.weight
            if self.spread is not None and columns is not None:
                errors = jnp.sqrt(jnp.sum((self.spread.cov_root.T @ columns) ** 2, axis=0)) * weight
                floor = lax.stop_gradient(jnp.maximum(errors, self.spread.least))
            give = counts.firm_give(values.dtype) if self.give is None else self.give
            deviance, slope, variance, _ = counts.terms(*self.in_counts(values), give, floor)
            factor = lax.rsqrt(variance)
            residual = jnp.where(self.used, slope * (variance * factor), 0)
            return Weighted(residual, factor * weight, deviance)
        if isinstance(self.loss, Likelihood):
            return self._scored(values)
        robust, z = losses.ROBUST[self.loss], (residual / self.loss_scale) ** 2
        factor = robust.root_weight(z)
        terms = jnp.where(jnp.isfinite(residual), robust.rho(z), jnp.nan)
        return Weighted(residual * factor, factor, self.loss_scale**2 * terms)

    def _scored(self, values: Array) -> Weighted:
        mean, y = (jnp.where(self.used, each, 1) for each in (values, self.data.y))
        # The scale is often the same in every fit, and what follows from it is then found once.
        scale = 1 / jnp.where(self.data.weight == 0, 1, self.data.weight)
        cost, slope, curvature, information = self.loss.terms(mean, y, scale)
        curvature = jnp.maximum(curvature, float(jnp.finfo(mean.dtype).tiny) ** 0.5)
        inverse = lax.rsqrt(curvature)
        found = slope * inverse, curvature * inverse * scale, 2 * cost, 1 - information * inverse**2
        return Weighted(*(jnp.where(self.used, each, 0) for each in found))

    # The priors.

    def balance(self, cost: Array, params: Array) -> tuple[priors.Balance, Array]:
        """How the data's `cost` is weighed against the priors, and their columns `(p + 1, k)`."""
        columns = priors.prior_columns(self.data.prior, params)
        if self.variance is not None:
            return priors.Balance(cost, 1.0, self.variance), columns
        return priors.balance(cost, dot(columns[-1], columns[-1]), self._spare), columns

    @property
    def _spare(self) -> Array | None:
        return None if self.options.absolute_sigma else self.sizes.count - len(self.linear)

    def with_prior(self, cost: Array, params: Array) -> Array:
        return self.balance(cost, params)[0].cost if self.options.priors else cost

    def without_prior(self, cost: Array, params: Array) -> Array:
        if not self.options.priors:
            return cost
        residual = priors.prior_columns(self.data.prior, params)[-1]
        return jnp.maximum(priors.without_prior(cost, dot(residual, residual), self._spare), 0)

    def system(
        self, params: Array, *, repair: bool, mend: bool = True
    ) -> tuple[Array, Array, Array]:
        """The reweighted columns with the residual last `(p + 1, n)`, the cost, and their error."""
        values, columns, error = self.differentiate(params, repair=repair, mend=mend)
        weighted = self.weigh(values, columns)
        columns = jnp.concatenate([columns * weighted.factor, weighted.residual[None]])
        return columns, weighted.cost, error

    def cost(self, params: Array) -> Array:
        return self.weigh(self.predict(params)).cost

    def cost_and_gradient(self, params: Array) -> tuple[Array, Array]:
        """The data's cost and half its gradient `(p,)`, without the Jacobian if possible."""
        if not analysis.allows(self.form.program, "reverse"):
            values, columns, _ = self.differentiate(params, repair=False)
            weighted = self.weigh(values)
            return weighted.cost, columns @ weighted.score

        def whitened(params: Array) -> tuple[Array, Array]:
            values = self.predict(params)
            return self.whiten(values), values

        _, pull, values = jax.vjp(whitened, params, has_aux=True)
        weighted = self.weigh(values)
        return weighted.cost, pull(weighted.score)[0]

    @cached_property
    def sizes(self) -> Sizes:
        """Found once, so it must first be asked for outside any loop."""

        def sums(block: Objective) -> tuple[Array, Array, Array]:
            values = block.whiten(block.data.y)
            squares = values * (block.data.weight if self.loss == "poisson" else values)
            return jnp.sum(block.used, dtype=values.dtype), jnp.sum(squares), jnp.sum(abs(values))

        count, squares, sizes = self.total(sums)
        if isinstance(self.loss, Likelihood):
            # The size of y says nothing of that of the scores.
            return Sizes(count, 0 * count)
        if self.loss == "poisson":
            return Sizes(count, jnp.sqrt(squares))
        # The mean size, which is otherwise smaller, is still there when the squares vanish.
        return Sizes(count, jnp.maximum(jnp.sqrt(squares), sizes / jnp.maximum(count, 1)))

    def residual_sizes(self, params: Array) -> Array:
        """`(n,)`: those of the weighted residuals, and infinity for an omitted point."""
        return jnp.where(self.used, abs(self.residuals(self.predict(params))), jnp.inf)

    def estimated_scale(self, params: Array) -> Array:
        """The scale of the robust loss that suits the residuals at `params`."""
        ranked = partial(self.ranked, lambda block: block.residual_sizes(params))
        return losses.suited_scale(self.loss, ranked, len(params), *self.sizes)
