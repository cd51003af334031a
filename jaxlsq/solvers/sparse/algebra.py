"""The `Algebra` of a sparse Jacobian. Compiled code finds the slopes, and NumPy does the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_staging, on_host, with_slope
from jaxlsq.caching import Recent
from jaxlsq.portable import xp
from jaxlsq.quota import one_thread
from jaxlsq.solvers.algebra import Algebra, Covariance, Local
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.sparse.groups import shortfalls
from jaxlsq.solvers.sparse.inverse import Inverse
from jaxlsq.solvers.sparse.jacobian import Jacobian, Terms
from jaxlsq.solvers.sparse.pattern import Pattern
from jaxlsq.tracing.guarded import product
from jaxlsq.tracing.sparsity.slopes import Sparsity, sparsity_of

NUDGE_POWER = 0.5
"""A slope that is not finite is taken eps to this away, as a share of the parameter."""
REWEIGHING = 1e-4
"""The step of a central difference in the weight of a block."""
LARGE_PATTERN = 2**20
"""So many entries take some hundreds of megabytes with their factor, so fewer patterns are kept."""

_patterns, _jacobians = Recent(6), Recent(2)


def _terms(curve: Objective, params: Array, beside: Array | None = None) -> tuple[Terms, Array]:
    """And the cost. Slopes that are not finite are those at a point `beside`, if one is given."""
    sparsity, priors = sparsity_of(curve.structure.program), curve.blocks.priors
    assert sparsity is not None
    values, slopes, indices = sparsity.slopes(params, curve.data.inputs)
    if beside is not None:
        slopes = jnp.where(
            jnp.isfinite(slopes), slopes, sparsity.slopes(beside, curve.data.inputs)[1]
        )
    weighted, rest = curve.weigh(params, values), jnp.zeros((0, len(params)), params.dtype)
    factor = curve.whiten(jnp.ones_like(values)) * weighted.factor
    residual, costs = weighted.residual, weighted.terms
    if priors:
        named, (own, unit) = len(priors.places), with_slope(curve.prior_residuals, params)
        factor, residual = jnp.r_[factor, unit[:named]], jnp.r_[residual, own]
        if len(own) > named:
            rest = jax.jacrev(lambda params: curve.prior_residuals(params)[named:])(params)
        costs = jnp.r_[costs, own**2]
    return Terms(slopes, indices, factor, rest, residual, costs), costs.sum()


def _pattern(sparsity: Sparsity, indices: Array, named: tuple[int, ...], rest: Array) -> Pattern:
    key = sparsity, named, indices.tobytes(), (flags := rest != 0).tobytes()
    size = 1 + sparsity.pattern.nnz // LARGE_PATTERN
    return _patterns.get(key) or _patterns.put(key, Pattern(sparsity, indices, named, flags), size)


def _jacobian(sparsity: Sparsity, named: tuple[int, ...], terms: Terms) -> Jacobian:
    return Jacobian(_pattern(sparsity, terms.indices, named, terms.rest), terms)


def sparse_jacobian(sparsity: Sparsity, params: Array, inputs: Any) -> Any:
    """That of any program with this `sparsity`, as one of SciPy's matrices."""
    slopes, indices = map(np.asarray, sparsity.compiled(params, inputs)[1:])
    pattern = _pattern(sparsity, indices, (), np.zeros((0, len(params))))
    return pattern.matrix(pattern.chained(slopes)[1])


class Sparse(Algebra):
    """An eager `Local` holds the `Jacobian`, and a traced one the `Terms` that it is made from."""

    has_factor = False
    first_damping = 1e-16

    def __init__(self, objective: Any) -> None:
        self.objective, sparsity = objective, sparsity_of(objective.structure.program)
        assert sparsity is not None
        self._assembled = partial(_jacobian, sparsity, objective.blocks.priors.places)
        self._last: Any = None

    def _with(self, matrix: Any, function: Callable[..., Any], like: Any, *args: Any) -> Any:
        """`function(jacobian, *args)`, as floats shaped `like` so."""

        def run(terms: Terms, *args: Any) -> Any:
            # Compiled code asks several things of each point, which share its factor.
            key = self._assembled.args, *(array.tobytes() for array in terms)
            found = _jacobians.get(key) or _jacobians.put(key, self._assembled(terms))
            with found.lock, np.errstate(all="ignore"), one_thread():
                return function(found, *args)

        if is_staging():
            return on_host(run, like, *lax.stop_gradient((matrix, *args)))
        cast = partial(np.asarray, dtype=self.objective.structure.dtype)
        with one_thread():
            return jax.tree.map(lambda array: cast(array)[()], function(matrix, *args))

    def blank(self, params: Array) -> Local:
        zeros, terms = xp.zeros_like(params), None
        if is_staging():
            terms = jax.eval_shape(partial(_terms, self.objective), params)[0]
        return Local(zeros[0], zeros, zeros, jax.tree.map(jnp.zeros_like, terms))

    def at_trial(self, objective: Any, params: Array) -> Local:
        return self.evaluate(objective, params, is_trial=True)

    def evaluate(self, objective: Any, params: Array, *, is_trial: bool = False) -> Local:
        def local(*beside: Array) -> Local:
            terms, cost = objective.each(_terms, params, *beside)
            matrix: Any = terms if is_staging() else self._assembled(terms)
            if not is_staging() and is_trial:
                matrix.lent, self._last = self._last and self._last.to_lend, matrix
            gradient, norms = self._with(matrix, _gradient_and_norms, (params, params))
            return Local(cost, gradient, norms, matrix)

        found, eps = local(), float(np.finfo(params.dtype).eps)
        if objective.is_smooth or objective.purpose == "derivative":
            return found
        is_steep = xp.isfinite(found.cost) & ~xp.isfinite(found.norms.sum())
        nudge = eps**NUDGE_POWER * xp.where(params == 0, eps**NUDGE_POWER, abs(params))
        beside = xp.where(params + nudge > objective.upper, params - nudge, params + nudge)
        if not is_staging():
            return local(beside) if is_steep else found
        if objective.purpose in ("levels", "errors"):
            # These are differentiated in reverse, which a loop cannot be.
            return lax.cond(is_steep, partial(local, beside), lambda: found)
        # A loop of no or one turn, because under vmap a cond would always run both branches.
        again = lambda _: (jnp.array(False), local(beside))  # noqa: E731
        return lax.while_loop(lambda carry: carry[0], again, (is_steep, found))[1]

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        return self.checked_step(local, ridge, free, shift, False)

    def checked_step(
        self, local: Local, ridge: Array, free: Array, shift: Array | None, is_decisive: Any
    ) -> Array:
        return self._with(local.matrix, Jacobian.step, ridge, ridge, free, shift, is_decisive)

    def within(self, local: Local, ridge: Array, *rest: Any) -> Array:
        return self._with(local.matrix, Jacobian.within, ridge, ridge, *rest)

    def image(self, local: Local, step: Array) -> Array:
        return self._with(local.matrix, Jacobian.image, local.cost, step)

    def groups(self, local: Local) -> Array:
        """`(p,)`: see `Groups`."""
        numbers = self._with(local.matrix, lambda it: it.pattern.groups.of_columns, local.norms)
        return numbers.astype(int)

    def shortfalls(self, local: Local, found: Local, aim: Array, move: Array) -> Array:
        """See `groups.shortfalls`."""
        costs = (found.matrix if is_staging() else found.matrix.terms).costs
        return self._with(local.matrix, shortfalls, (aim,) * 3, aim, move, costs, found.gradient)

    def _of_inverse(self, matrix: Any, free: Array, function: Any, like: Any, *args: Any) -> Any:
        """`function(inverse, *args)`, for the `Inverse` over the `free` parameters."""

        def run(jacobian: Jacobian, free: Array, *args: Any) -> Any:
            return function(Inverse.of(jacobian, free), *args)

        return self._with(matrix, run, like, free, *args)

    def covariance(self, local: Local, free: Array) -> Covariance:
        like = local.norms, local.cost
        flags, rank = self._of_inverse(
            local.matrix, free, lambda it: (it.undetermined, it.rank), like
        )
        return Covariance(None, flags != 0, rank)

    def preconditioner(self, local: Local, free: Array) -> Callable[[Array], Array]:
        return lambda side: self._of_inverse(local.matrix, free, Inverse.times, side, side)

    def variances(self, local: Local, free: Array, gradients: Array | None) -> Array:
        if gradients is None:
            return self._of_inverse(
                local.matrix, free, lambda inverse: inverse.variances, local.norms
            )
        like = np.zeros(gradients.shape[0], local.norms.dtype)
        return self._of_inverse(local.matrix, free, Inverse.variances_along, like, gradients)

    def has_needed_factor(self, local: Local, free: Array) -> Array:
        return self._of_inverse(local.matrix, free, lambda it: it.has_needed_factor, local.cost)

    def rough_variances(self, local: Local, free: Array) -> Array:
        return self._of_inverse(local.matrix, free, lambda it: it.rough_variances, local.norms)

    @one_thread()
    def projected(
        self, local: Local, free: Array, root: Array, targets: Array
    ) -> tuple[Array, Array]:
        """Eagerly, with the model's rows times `root`: the leverages, and a fit to `targets`."""
        terms, rows = local.matrix.terms, len(targets)
        residual = np.pad(targets, (0, len(terms.residual) - rows))
        factor = np.r_[root, terms.factor[len(root) :]]
        jacobian = Jacobian(local.matrix.pattern, terms._replace(factor=factor, residual=residual))
        inverse = Inverse(jacobian, free)
        fit = jacobian.matrix @ (inverse.times(jacobian.gradient * jacobian.norms) * jacobian.norms)
        return inverse.leverages()[:rows], fit[:rows]

    def floor_root(self, objective: Any, local: Local, free: Array) -> Array:
        def errors(inverse: Inverse, weight: Array) -> Array:
            factor = inverse.jacobian.terms.factor[: objective.structure.points]
            shares = np.maximum(inverse.leverages()[: len(factor)], 0)
            return np.where(factor != 0, np.sqrt(shares) * abs(weight / factor), 0)

        return self._of_inverse(local.matrix, free, errors, objective.data.y, objective.data.weight)

    def leverages(self, objective: Any, params: Array, local: Local, fitted: Array) -> Array:
        like = np.zeros(count := len(objective.blocks), objective.structure.dtype)
        number = objective.data.block
        number = xp.zeros(objective.structure.points) if number is None else number

        def summed(inverse: Inverse, number: Array) -> Array:
            return np.bincount(number.astype(int), inverse.leverages()[: len(number)], count)

        @jax.custom_jvp
        def found(terms: Terms, fitted: Array, number: Array) -> Array:
            return self._of_inverse(terms, fitted, summed, like, number)

        @found.defjvp
        def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
            terms, fitted, number = primals
            moving = [tangents[0].slopes, tangents[0].factor, tangents[0].rest]

            def change(block: int) -> Array:
                slopes = self._of_inverse(terms, fitted, _leverage_slopes, moving, number == block)
                return sum(product(*pair).sum() for pair in zip(slopes, moving, strict=True))

            return found(*primals), jnp.stack([*map(change, range(count))])

        return (found if is_staging() else found.fun)(local.matrix, fitted, number)


def _gradient_and_norms(jacobian: Jacobian) -> tuple[Array, Array]:
    return jacobian.gradient * jacobian.norms, jacobian.norms


def _leverage_slopes(inverse: Inverse, chosen: Array) -> list[Array]:
    """The gradient of the `chosen` rows' leverage, by the slopes, factors and rest of the `Terms`.

    That leverage is the slope of log det JᵀJ by their weight, whose slope by J is 2 J (JᵀJ)⁻¹.
    """
    jacobian, pattern, terms = inverse.jacobian, inverse.jacobian.pattern, inverse.jacobian.terms
    chosen = np.pad(chosen, (0, len(pattern.counts) - len(chosen)))

    def at(weight: float) -> Array:
        root = np.where(chosen, weight**0.5, 1)
        moved = Jacobian(pattern, terms._replace(factor=terms.factor * root[: len(terms.factor)]))
        beside = Inverse(moved, inverse.asked).beside_jacobian()
        return 2 * root[pattern.rows] * beside * moved.inverse_norms[pattern.columns]

    by_entry = (at(1 + REWEIGHING) - at(1 - REWEIGHING)) / (2 * REWEIGHING)
    own, others = np.split(by_entry, [len(jacobian.unweighted)])
    rows, rest = pattern.rows[: len(own)], np.zeros(terms.rest.shape)
    rest[pattern.rest] = others
    of_model = (own * terms.factor[rows])[rows < pattern.sparsity.points]
    factor = np.bincount(rows, own * np.nan_to_num(jacobian.unweighted), len(terms.factor))
    return [pattern.pulled(terms.slopes, of_model), factor, rest]
