"""First-order methods as a compiled loop: plain gradient descent, and any optax optimiser.

Small steps say nothing about the distance left to go, so these methods share the stopping rule of
Levenberg-Marquardt: every `ROUND` steps, the Gauss-Newton step is measured in standard errors.
With many parameters that would cost far more than the steps, so a fit is screened first.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_staging
from jaxlsq.portable import flow, select, xp
from jaxlsq.problem.problem import map_points
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.factors import safe_inverse
from jaxlsq.solvers.iterative import Iterative, Products, conjugate_gradients
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.solvers.stopping import PATIENCE, StoppingRule, Yardsticks
from jaxlsq.solvers.whole import Whole, is_free
from jaxlsq.solvers.wide import Screened
from jaxlsq.status import Status
from jaxlsq.tracing.analysis import allows
from jaxlsq.tracing.layout import StaticLeaf

ROUND = 25
BLOWN_UP = 1e12
"""A cost this many times the first one has diverged."""
EXACT_FIT = 1e-10
"""Data without noise have no standard errors to go by: stop at this relative step instead."""
MINI_BATCH_SLACK = 100
"""Mini-batches jitter about the minimum, so for them 0.1 standard errors is negligible."""
SURELY = 4
"""A bound on the gain must pass the threshold by this factor, since both are rough."""
MOST_TURNS = 30
"""Those of conjugate gradients, for a bound where that along the gradient falls short."""
LATENESS = 0.25
"""Far from the minimum, a round is at least this share of the steps so far."""


class Course(NamedTuple):
    """What a method keeps while the loss is rescaled, so that its moments and schedule go on."""

    memory: Any
    history: Array | None

    @classmethod
    def first(cls, objective: Whole, state: State, history: Array | None) -> "Course":
        return cls(_compiled(objective, _first_memory, state.params), history)


class _Run(NamedTuple):
    state: State
    memory: Any
    """The method's own state."""
    history: Array | None
    first_cost: Array
    ceiling: Array
    """The cost at the start of the round, with its rounding."""
    length: Array
    """The steps of the next round."""


class _Gradient:
    """Descent along the gradient scaled by the columns, with Barzilai and Borwein's step length."""

    def __init__(self, objective: Whole) -> None:
        self.objective = objective

    def first(self, params: Array) -> Any:
        return params, jnp.zeros_like(params)

    def step(self, run: _Run) -> tuple[Array, Any]:
        objective, params, (last, last_gradient) = self.objective, run.state.params, run.memory
        scale, eps = run.state.scale, float(jnp.finfo(params.dtype).eps)
        gradient = objective.cost_and_gradient(params)[1]
        move = params - last
        length = jnp.sum((scale * move) ** 2) / jnp.sum(move * (gradient - last_gradient))
        # With unit columns no curvature exceeds p.
        length = jnp.where((length > 0) & (length < jnp.inf), length, 1 / len(params))
        direction = gradient * safe_inverse(scale) ** 2

        def trial(length: Array) -> Array:
            return jnp.clip(params - length * direction, objective.lower, objective.upper)

        def too_far(length: Array) -> Array:
            # The method needs leave to go uphill, but never above where the round began.
            return ~(objective.cost(trial(length)) <= run.ceiling) & (length > eps)

        return trial(lax.while_loop(too_far, lambda length: length / 4, length)), (params, gradient)


class _Optax:
    """Any optax optimiser on the mean cost, given the parameters in the user's own structure."""

    def __init__(self, objective: Any) -> None:
        import optax

        self.objective, self.options = objective, objective.options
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
    # `randint` hashes three times, which for a small network is a third of the step.
    rows, share = jax.random.bits(key, (size,)) % structure.points, size / structure.points
    objective = objective.weighed(prior_share=jnp.asarray(share, structure.dtype))
    if not (is_one and structure.is_divisible):
        return objective.weighed(
            draws=jnp.zeros(structure.points, structure.dtype).at[rows].add(1)
        ), share
    axes = structure.point_axes(objective.data, one_fit=True)
    data = map_points(lambda array, axis: jnp.take(array, rows, axis), objective.data, axes)
    return objective.over(structure.resized(size), data), share


def descend(
    rule: StoppingRule, state: State, course: Course, is_short: Any = False
) -> tuple[State, Local, Course]:
    """Run the fit to its end; or, if this run `is_short`, until its steps have doubled."""
    objective, algebra = rule.objective, rule.algebra
    is_screened = isinstance(algebra, Screened | Iterative) and allows(
        objective.structure.program, "reverse"
    )

    def one_round(carry: tuple[_Run, Local, Array]) -> tuple[_Run, Local, Array]:
        run = _compiled(objective, _train, carry[0])

        def examined() -> tuple[_Run, Local]:
            local = algebra.evaluate(objective, run.state.params)
            return _examine(rule, run, local, is_screened=is_screened), local

        if not is_screened:
            return *examined(), xp.array(False)
        first = _screen(rule, run, 1)
        far, seen, is_far = flow.cond(
            first[2], lambda: first, lambda: _screen(rule, run, MOST_TURNS)
        )
        spared = far, seen._replace(matrix=blank.matrix)
        return *flow.cond(is_far, lambda: spared, examined), xp.array(False)

    blank, zero = algebra.blank(state.params), xp.zeros_like(state.steps)
    history, cost = _compiled(objective, _begin, state, course.history)
    end = xp.where(is_short, 2 * state.steps + ROUND, np.inf)
    run, local, _ = flow.while_loop(
        lambda carry: carry[2] | (carry[0].state.verdict == RUNNING) & (carry[0].state.steps < end),
        one_round,
        (_Run(state, course.memory, history, cost, cost, zero), blank, xp.array(True)),
    )
    return run.state, local, Course(run.memory, run.history)


def _compiled(objective: Whole, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
    """`function(objective, ...)`, which is JAX's even if the solver is NumPy's."""
    if is_staging():
        return function(objective, *arrays, **static)
    return objective.each(function, *arrays, **static)


def _method(objective: Any) -> _Gradient | _Optax:
    return _Gradient(objective) if objective.options.method == "gd" else _Optax(objective)


def _noted(objective: Whole, history: Array | None, state: State) -> Array | None:
    if history is None:
        return None
    return objective.record(history, state, objective.cost(state.params))


def _first_memory(objective: Whole, params: Array) -> Any:
    return _method(objective).first(params)


def _begin(objective: Whole, state: State, history: Array | None) -> tuple[Any, Array]:
    return _noted(objective, history, state), objective.cost(state.params)


def _train(objective: Any, run: _Run) -> _Run:
    """One round of steps."""
    method, most = _method(objective), objective.options.max_steps

    def step(run: _Run) -> _Run:
        params, memory = method.step(run)
        blown_up = ~jnp.isfinite(params).all()
        moved = run.state._replace(params=params, steps=run.state.steps + 1)
        state = select(
            blown_up, run.state._replace(verdict=run.state.verdict * 0 + Status.DIVERGED), moved
        )
        history = _noted(objective, run.history, state)
        return run._replace(state=state, memory=memory, history=history)

    end = jnp.minimum(run.state.steps + run.length, most)
    return lax.while_loop(
        lambda run: (run.state.verdict == RUNNING) & (run.state.steps < end), step, run
    )


def _near(rule: StoppingRule, yardsticks: Yardsticks) -> Array:
    """The greatest gain of the Gauss-Newton step at which a fit may be called converged."""
    return yardsticks.negligible * (MINI_BATCH_SLACK if rule.options.batch_size else 1)


def _long_round(objective: Objective, steps: Array) -> Array:
    """The steps until the next check of a fit that is far from its minimum."""
    size, points = objective.options.batch_size, objective.structure.points
    epoch = max(points // size, 1) if size and objective.structure.is_divisible else 1
    return xp.maximum(ROUND * epoch, xp.floor(LATENESS * steps))


def _least_gain(objective: Objective, params: Array, turns: int) -> tuple[Local, Array]:
    """The model with rough norms and no matrix, and a lower bound on its Gauss-Newton gain.

    No step gains more in the linear model than that one. So any number of `turns` of conjugate
    gradients give a bound, and one nearly always serves.
    """
    eps = float(jnp.finfo(params.dtype).eps)
    if objective.options.method == "gd":
        local = Iterative(objective).evaluate(objective, params)._replace(matrix=None)
        scale = safe_inverse(local.norms)
    else:
        # No column is shorter than this.
        cost, gradient = objective.cost_and_gradient(params)
        local = Local(cost, gradient, abs(gradient) * safe_inverse(jnp.sqrt(abs(cost))), None)
        scale = jnp.ones_like(params)
    scale = jnp.where(is_free(params, local, objective.lower, objective.upper), scale, 0)
    products, side = Products.of(objective, params), scale * local.gradient
    normal = products.normal(scale)
    step = side if turns == 1 else conjugate_gradients(normal, side, eps**0.5, turns)[0]
    return local, (side @ step) ** 2 / ((image := products.times(scale * step)) @ image)


def _screen(rule: StoppingRule, run: _Run, turns: int) -> tuple[_Run, Local, Array]:
    """The run as it goes on if `_examine` is sure to find it unfinished; and whether that is so."""
    state, objective = run.state, rule.objective
    local, gain = _compiled(objective, _least_gain, state.params, turns=turns)
    yardsticks = rule.yardsticks(state, local)
    exact_fit = EXACT_FIT * xp.sum(abs(local.gradient * state.params))
    is_far = (gain > SURELY * xp.maximum(_near(rule, yardsticks), exact_fit)) & (gain < xp.inf)
    is_far &= (local.cost <= BLOWN_UP * run.first_cost) & (state.verdict == RUNNING)
    spent = state.steps >= rule.options.max_steps
    state = state._replace(
        scale=xp.maximum(state.scale / 2, local.norms),
        idle=0 * state.idle,
        verdict=xp.where(spent, Status.MAX_STEPS, state.verdict),
    )
    ceiling, length = local.cost + yardsticks.cost_rounding, _long_round(objective, state.steps)
    run = run._replace(state=state, ceiling=ceiling, length=length)
    return run, local, is_far & ~rule.has_too_few


def _examine(rule: StoppingRule, run: _Run, local: Local, *, is_screened: bool) -> _Run:
    """Measure the Gauss-Newton step, and give the fit its verdict if it has ended."""
    state, yardsticks = run.state, rule.yardsticks(run.state, local)
    free = rule.is_free(state.params, local)
    newton = rule.algebra.step(local, xp.zeros_like(state.params), free, None)
    gain = abs(local.gradient @ newton)
    near = gain <= _near(rule, yardsticks)
    progress = gain < state.mark_gain / 2
    idle = xp.where(progress | ~near, 0, state.idle + 1)
    spent = state.steps >= rule.options.max_steps
    converged = yardsticks.is_converged(gain, rule.tolerance)
    converged |= (abs(newton) <= EXACT_FIT * abs(state.params)).all() & (2 * gain > local.cost)
    converged |= near & (spent | (idle >= PATIENCE))
    finite = xp.isfinite(local.cost + local.norms.sum())
    verdict = xp.select(
        [
            state.verdict != RUNNING,
            rule.has_too_few,
            ~finite & (state.steps == 0),
            ~finite | (local.cost > BLOWN_UP * run.first_cost),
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
        scale=xp.maximum(state.scale / 2, local.norms),
        idle=idle,
        mark_gain=xp.where(progress, gain, state.mark_gain),
        verdict=verdict.astype(idle.dtype),
    )
    length = xp.full_like(run.length, ROUND)
    if is_screened:
        length = xp.where(near, length, _long_round(rule.objective, state.steps))
    return run._replace(state=state, ceiling=local.cost + yardsticks.cost_rounding, length=length)
