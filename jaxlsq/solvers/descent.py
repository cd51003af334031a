"""First-order methods as a compiled loop: plain gradient descent, and any optax optimiser.

Small steps say nothing about the distance left to go, so these methods share the stopping rule of
Levenberg-Marquardt: every `ROUND` steps, the Gauss-Newton step is measured in standard errors.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.portable import select
from jaxlsq.problem.problem import map_points
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.factors import safe_inverse
from jaxlsq.solvers.levenberg import PATIENCE, Minimiser
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.solvers.whole import Whole
from jaxlsq.status import Status
from jaxlsq.tracing.layout import StaticLeaf

ROUND = 25
BLOWN_UP = 1e12
"""A cost this many times the first one has diverged."""
EXACT_FIT = 1e-10
"""Data without noise have no standard errors to go by: stop at this relative step instead."""
MINI_BATCH_SLACK = 100
"""Mini-batches jitter about the minimum, so for them 0.1 standard errors is negligible."""


class _Run(NamedTuple):
    state: State
    local: Local
    """The model at the start of the round."""
    memory: Any
    """The method's own state."""
    history: Array | None


class _Gradient:
    """Descent along the gradient scaled by the columns, with Barzilai and Borwein's step length."""

    def __init__(self, minimiser: Minimiser) -> None:
        self.minimiser = minimiser

    def first(self, params: Array) -> Any:
        return params, jnp.zeros_like(params)

    def step(self, run: _Run) -> tuple[Array, Any]:
        minimiser, params, (last, last_gradient) = self.minimiser, run.state.params, run.memory
        objective, scale = minimiser.objective, run.state.scale
        gradient = objective.cost_and_gradient(params)[1]
        move = params - last
        length = jnp.sum((scale * move) ** 2) / jnp.sum(move * (gradient - last_gradient))
        # With unit columns no curvature exceeds p.
        length = jnp.where((length > 0) & (length < jnp.inf), length, 1 / len(params))
        direction = gradient * safe_inverse(scale) ** 2
        # The method needs leave to go uphill, but never above where the round began.
        ceiling = run.local.cost + minimiser.yardsticks(run.state, run.local).cost_rounding

        def trial(length: Array) -> Array:
            return jnp.clip(params - length * direction, objective.lower, objective.upper)

        def too_far(length: Array) -> Array:
            return ~(objective.cost(trial(length)) <= ceiling) & (length > minimiser.eps)

        return trial(lax.while_loop(too_far, lambda length: length / 4, length)), (params, gradient)


class _Optax:
    """Any optax optimiser on the mean cost, given the parameters in the user's own structure."""

    def __init__(self, minimiser: Minimiser) -> None:
        import optax

        self.objective, self.options = minimiser.objective, minimiser.options
        self.optimiser = optax.with_extra_args_support(self.options.method)
        layout = self.options.layout
        slots = tuple(StaticLeaf(None) if isinstance(s, StaticLeaf) else s for s in layout.slots)
        self.layout = dataclasses.replace(layout, slots=slots)
        self.places = None
        """In a global fit, where each leaf stands. Those of the curves' own have their axis."""
        if (places := self.objective.split(np.arange(len(self.objective.linear)))).ndim > 1:
            is_shared = self.layout.leaves(self.objective.is_shared)
            pairs = zip(self.layout.leaves(places), is_shared, strict=True)
            self.places = [leaf[0] if flags.all() else leaf for leaf, flags in pairs]

    def _tree(self, params: Array) -> Any:
        if self.places is None:
            return self.layout.unflatten(params)
        return self.layout.build(params[leaf] for leaf in self.places)

    def _flat(self, tree: Any) -> Array:
        keys = self.layout.keys
        leaves = jax.tree.leaves(tree if keys is None else [tree[key] for key in keys])
        flat = jnp.concatenate([leaf.ravel() for leaf in leaves])
        return (
            flat
            if self.places is None
            else flat[np.argsort(np.hstack([*map(np.ravel, self.places)]))]
        )

    def first(self, params: Array) -> Any:
        return self.optimiser.init(self._tree(params))

    def step(self, run: _Run) -> tuple[Array, Any]:
        objective, params = self.objective, run.state.params
        count = jnp.maximum(objective.sizes.count, 1)
        if self.options.batch_size:
            key = jax.random.fold_in(jax.random.key(self.options.seed), run.state.steps.astype(int))
            objective, share = _mini_batch(objective, self.options.batch_size, key)
            count *= share
        mean_cost = _bounded_mean_cost(objective, count)

        def value_fn(tree: Any) -> Array:
            return mean_cost(self._flat(tree))

        tree = self._tree(params)
        value, grad = jax.value_and_grad(value_fn)(tree)
        updates, memory = self.optimiser.update(
            grad, run.memory, tree, value=value, grad=grad, value_fn=value_fn
        )
        memory = jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), memory, run.memory
        )
        return jnp.clip(params + self._flat(updates), objective.lower, objective.upper), memory


def _bounded_mean_cost(objective: Whole, count: Array) -> Callable[[Array], Array]:
    """The mean cost, level beyond the bounds, so that a line search may stray there safely."""
    lower, upper = objective.lower, objective.upper

    @jax.custom_jvp
    def mean_cost(params: Array) -> Array:
        return objective.cost(jnp.clip(params, lower, upper)) / count

    @mean_cost.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (params,), (tangent,) = primals, tangents
        cost, gradient = objective.cost_and_gradient(jnp.clip(params, lower, upper))
        held = (params <= lower) & (gradient > 0) | (params >= upper) & (gradient < 0)
        held |= (params < lower) | (params > upper) | (lower == upper)
        return cost / count, jnp.sum(jnp.where(held, 0, 2 * gradient / count) * tangent)

    return mean_cost


def _mini_batch(objective: Any, size: int, key: Array) -> tuple[Whole, float]:
    """`size` points drawn at random, the same in each curve, and their share of all.

    Only one curve of a pointwise model can be spared computing the rest.
    """
    is_one = isinstance(objective, Objective)
    structure = objective.structure if is_one else objective.curves.problem.structure
    if size >= structure.points:
        return objective, 1.0
    rows, share = jax.random.randint(key, (size,), 0, structure.points), size / structure.points
    objective = objective.weighed(prior_share=jnp.asarray(share, structure.dtype))
    if not (is_one and structure.is_divisible):
        return objective.weighed(
            draws=jnp.zeros(structure.points, structure.dtype).at[rows].add(1)
        ), share
    axes = structure.point_axes(objective.data, one_fit=True)
    data = map_points(lambda array, axis: jnp.take(array, rows, axis), objective.data, axes)
    return objective.over(structure.resized(size), data), share


def descend(minimiser: Minimiser, state: State, history: Array | None) -> tuple[State, Local, Any]:
    """Run the fit to its end, as `Minimiser.run` would."""
    objective, options, algebra = minimiser.objective, minimiser.options, minimiser.algebra
    method = _Gradient(minimiser) if options.method == "gd" else _Optax(minimiser)
    first_cost = objective.cost(state.params)

    def note(history: Array | None, state: State) -> Array | None:
        return (
            None
            if history is None
            else objective.record(history, state, objective.cost(state.params))
        )

    def step(run: _Run) -> _Run:
        params, memory = method.step(run)
        blown_up = ~jnp.isfinite(params).all()
        moved = run.state._replace(params=params, steps=run.state.steps + 1)
        state = select(
            blown_up, run.state._replace(verdict=run.state.verdict * 0 + Status.DIVERGED), moved
        )
        return _Run(state, run.local, memory, note(run.history, state))

    def examine(run: _Run) -> _Run:
        state, local = run.state, algebra.evaluate(objective, run.state.params)
        yardsticks = minimiser.yardsticks(state, local)
        free = minimiser.is_free(state.params, local)
        newton = algebra.step(local, jnp.zeros_like(state.params), free, None)
        gain = abs(local.gradient @ newton)
        near = gain <= yardsticks.negligible * (MINI_BATCH_SLACK if options.batch_size else 1)
        progress = gain < state.mark_gain / 2
        idle = jnp.where(progress | ~near, 0, state.idle + 1)
        spent = state.steps >= options.max_steps
        converged = yardsticks.is_converged(gain, minimiser.tolerance)
        converged |= (abs(newton) <= EXACT_FIT * abs(state.params)).all() & (2 * gain > local.cost)
        converged |= near & (spent | (idle >= PATIENCE))
        finite = jnp.isfinite(local.cost + local.norms.sum())
        verdict = jnp.select(
            [
                state.verdict != RUNNING,
                minimiser.has_too_few,
                ~finite & (state.steps == 0),
                ~finite | (local.cost > BLOWN_UP * first_cost),
                converged,
                spent,
            ],
            [
                state.verdict,
                Status.TOO_FEW_POINTS,
                Status.NON_FINITE,
                Status.DIVERGED,
                Status.CONVERGED,
                Status.MAX_STEPS,
            ],
            RUNNING,
        )
        state = state._replace(
            scale=jnp.maximum(state.scale / 2, local.norms),
            idle=idle,
            mark_gain=jnp.where(progress, gain, state.mark_gain),
            verdict=verdict.astype(idle.dtype),
        )
        return run._replace(state=state, local=local)

    def is_running(run: _Run) -> Array:
        return run.state.verdict == RUNNING

    def one_round(carry: tuple[_Run, Array]) -> tuple[_Run, Array]:
        run, fresh = carry
        end = jnp.minimum(run.state.steps + jnp.where(fresh, 0, ROUND), options.max_steps)
        run = lax.while_loop(lambda run: is_running(run) & (run.state.steps < end), step, run)
        return examine(run), jnp.array(False)

    run = _Run(state, algebra.blank(state.params), method.first(state.params), note(history, state))
    run, _ = lax.while_loop(lambda c: c[1] | is_running(c[0]), one_round, (run, jnp.array(True)))
    return run.state, run.local, run.history
