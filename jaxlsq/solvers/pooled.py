"""The objective of a global fit: one block, mapped over C curves.

They have s parameters in common and q more each. As one vector of s + qC, the shared ones come
first, and then the first of each curve's own, and so on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, namespace
from jaxlsq.noise.base import Tally
from jaxlsq.noise.blocks import Settings
from jaxlsq.noise.parameters import to_coordinate
from jaxlsq.portable import xp
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers import factors
from jaxlsq.solvers.arrow import Arrow
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.whole import Moments, Weighing, Whole, is_free
from jaxlsq.tracing.analysis import integrates, is_smooth


class OnCurve(NamedTuple):
    """A function of one curve's objective, as it is weighed. Equal ones share compiled code."""

    function: Callable[..., Any]
    purpose: str
    static: tuple[tuple[str, Any], ...]
    is_stepped: bool = False

    def __call__(self, curve: Objective, weighing: Weighing, *arrays: Any) -> Any:
        curve = curve.weighed(self.purpose, **weighing._asdict())
        curve = curve.in_coordinates() if self.is_stepped else curve
        return self.function(curve, *arrays, **dict(self.static))


class Curves(Protocol):
    """How a back end goes through the curves of a `problem`."""

    problem: Problem

    def each(self, function: OnCurve, *arrays: Any) -> Any:
        """`function(objective, *rows)` of every curve, for pytrees of arrays `(C, ...)`."""

    def values(self, params: Array) -> Array:
        """`(C, n)`: the model's."""

    def separately(self, problem: Problem, chosen: Array, tolerance: float) -> Solution:
        """An ordinary batch of them."""


class Summary(NamedTuple):
    """Of one curve. It is one function for all that a fit needs beside its steps."""

    moments: Moments
    tally: Tally
    penalty: Array


def summary(curve: Objective, params: Array) -> Summary:
    return Summary(curve.moments, curve.own_tally(params), curve.penalty(params))


class Pooled(Whole):
    """The curves that are not `active` count for nothing, and stay at their `start` `(C, p)`."""

    restarts: Array = None
    """`(k, C, p)`: from which each curve is tried again, once the shared parameters are known."""

    def __init__(
        self, curves: Curves, shared: tuple[int, ...], active: Array, start: Array
    ) -> None:
        structure, data = curves.problem.structure, curves.problem.data
        self.curves, self.options, self.active, self.shape = (
            curves,
            structure.options,
            active,
            start.shape,
        )
        self.is_shared = np.isin(np.arange(structure.size), shared)
        self.is_smooth = is_smooth(structure.program)
        self.is_integrated = integrates(structure.program)
        self.shared, self.own = len(shared), structure.size - len(shared)
        self.order = np.argsort(self.is_shared, stable=True)
        """The parameters of a curve, with its own first."""
        self._unordered = np.argsort(self.order)
        self.is_own = np.arange(self.shared + self.own * len(start)) >= self.shared
        self.linear = self.join(np.broadcast_to(structure.linear, self.shape), "all")
        is_left_out = ~active[:, None]
        self.lower, self.upper = (
            self.join(xp.where(is_left_out, xp.where(self.is_shared, far, start), limit), how)
            for limit, far, how in zip(data.bounds, (-np.inf, np.inf), ("max", "min"), strict=True)
        )
        settings = structure.options.blocks.settings(
            xp.broadcast_to(data.settings, (len(start), data.settings.shape[-1]))
        )
        # Each curve has its own walls, and may have been given its own scale. The rest is common.
        first, own = xp.argmax(active), ("force", "width")
        common = {
            k: v[first] for k, v in settings._asdict().items() if v is not None and k not in own
        }
        self._scales = None if structure.options.blocks.rescaled.any() else settings.scale
        count = xp.maximum(xp.sum(active, dtype=start.dtype), 1)
        self.weighing = Weighing(settings._replace(**common), curves=count)

    def ordered(self, flat: Array) -> Array:
        """`(p, C)`, with the curves' own parameters first."""
        like = namespace(flat)
        common = like.broadcast_to(flat[: self.shared, None], (self.shared, self.shape[0]))
        return like.concatenate([flat[self.shared :].reshape(self.own, self.shape[0]), common])

    def flat(self, ordered: Array, how: Any = "sum") -> Array:
        """The reverse. `how` reduces a last axis; or it names such a method of an array."""
        common = ordered[self.own :]
        common = getattr(common, how)(axis=1) if isinstance(how, str) else how(common)
        return namespace(ordered).concatenate([common, ordered[: self.own].ravel()])

    def split(self, flat: Array) -> Array:
        return self.ordered(flat)[self._unordered].T

    def join(self, each: Array, how: Any = "sum") -> Array:
        return self.flat(each.T[self.order], how)

    def among(self, places: list[int]) -> np.ndarray:
        flags = np.isin(np.arange(self.shape[1]), places)
        return self.join(np.broadcast_to(flags, self.shape), "all")

    def unordered(self, matrices: Array) -> Array:
        """`(C, p, p)`, from those that have the curves' own parameters first along both axes."""
        return _permuted(matrices, self._unordered)

    def _by_curve(self, settings: Settings) -> Settings:
        settings = settings if self._scales is None else settings._replace(scale=self._scales)
        return jax.tree.map(lambda a: xp.broadcast_to(a, (self.shape[0], a.shape[-1])), settings)

    def each(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        blocks, (settings, floor, *rest) = self.options.blocks, self.weighing

        def repeated(array: Array) -> Array:
            array = xp.asarray(array, self.lower.dtype)
            return xp.broadcast_to(array, (self.shape[0], *array.shape))

        floor = floor and floor._replace(least=repeated(floor.least))
        weighing = Weighing(self._by_curve(settings), floor, *jax.tree.map(repeated, rest))
        purpose = self.purpose if blocks.heeds_purpose else "step"
        on_curve = OnCurve(function, purpose, tuple(static.items()), self.is_stepped)
        return self.masked(self.curves.each(on_curve, weighing, *arrays))

    def masked(self, found: Any) -> Any:
        """With zeros for the curves that are left out."""
        if not is_staging() and self.active.all():
            return found
        return jax.tree.map(lambda a: xp.where(self.active, a.T, 0).T, found)

    def summed(self, found: Any) -> Any:
        return jax.tree.map(lambda array: array.sum(axis=0), found)

    def packed(self) -> Array:
        return self._by_curve(self.kept()).packed()

    def tally(self, params: Array, cost: Array | None = None) -> Tally:
        found, blocks = self.each(summary, self.split(params)), self.options.blocks
        if not (blocks.fit_levels.any() and any(getattr(n, "sides", ()) for n in blocks.noises)):
            return self.summed(found.tally)
        is_own = ~self.is_shared & ~np.isin(np.arange(self.shape[1]), blocks.level_places)
        own = xp.sum(self.split(self.lower < self.upper) & is_own, 1, params.dtype, keepdims=True)
        hidden = found.tally.censored * blocks.fit_levels
        idle = xp.maximum(own - (found.moments.count - hidden).sum(axis=1, keepdims=True), 0)
        share = hidden / xp.maximum(hidden.sum(axis=1, keepdims=True), 1)
        return self.summed(found.tally._replace(idle=idle * share))

    def _sizes(self, params: Array | None, block: int) -> Array:
        mean = None if params is None else self.curves.values(self.split(params))
        sizes = self.curves.problem.data.sizes_in(self.options.blocks, block, mean)
        return xp.where(self.active[:, None], sizes, np.inf).ravel()

    def ranked_sizes(self, params: Array | None, block: int, ranks: Array, near: Array) -> Array:
        return xp.sort(self._sizes(params, block))[ranks.astype(int)]

    def count_sizes(self, params: Array | None, block: int, sizes: Array) -> Array:
        return xp.sum(self._sizes(params, block) == sizes[:, None], 1, sizes.dtype)

    def linear_step(self, params: Array) -> tuple[Array, Array]:
        local = (algebra := Arrow(self)).evaluate(self, params)
        return algebra.step(
            local, 0 * params, is_free(params, local, self.lower, self.upper) & self.linear, None
        ), local.cost

    def meat(self, roots: Array) -> Array:
        return pooled_root(roots @ roots.mT, self.is_shared)

    def inverse_factor(self, excess: Array) -> Array:
        own, is_own = self.own, np.arange(self.shape[1]) < self.own
        matrices = np.diag(is_own).astype(excess.dtype) - _permuted(excess, self.order)
        root, rest = factors.semidefinite_root(matrices, own)
        corner = rest[:, own:, own:].sum(axis=0) + np.eye(self.shared, dtype=excess.dtype)
        root = root + xp.pad(factors.semidefinite_root(corner)[0], (own, 0))
        return self.unordered(factors.inverse_of_lower(root).mT)

    def from_basis(self, basis: Array, flat: Array) -> Array:
        return self.join(
            factors.dot(basis, self.split(flat)[:, None]), lambda a: a[:, xp.argmax(self.active)]
        )

    def restart(self, i: Array) -> Array:
        """`(C, p)`: one of the `restarts`, in the coordinates that it takes."""
        if not self.is_stepped:
            return self.restarts[i]
        flat = self.join(self.restarts[i], lambda each: each[:, 0])
        return self.split(self.mapped(to_coordinate, flat))

    def separately(self, params: Array, start: Array, tolerance: float) -> Solution:
        """The fit of each curve from its `start`, at these shared `params` and present settings."""
        if self.is_stepped:
            start = xp.where(self.is_shared, self.split(params), start)
            start = self.split(self.from_coordinates(self.join(start, lambda each: each[:, 0])))
        params, problem = self.split(self.from_coordinates(params)), self.curves.problem
        lower, upper = (xp.where(self.is_shared, params, limit) for limit in problem.data.bounds)
        arrays = {"lower": lower, "upper": upper, "settings": self.packed()}
        problem = problem.with_per_fit(
            **{k: a.astype(problem.structure.dtype) for k, a in arrays.items()}
        )
        problem = problem.with_options(
            held="settings", cov="classical", history=False, is_dense=True
        )
        found = self.curves.separately(
            problem.with_start(xp.clip(start, lower, upper)), self.active, tolerance
        )
        if not self.is_stepped:
            return found
        flat = self.mapped(to_coordinate, self.join(found.params, lambda each: each[:, 0]))
        return found._replace(params=self.split(flat))


def _permuted(matrices: Array, order: Array) -> Array:
    return matrices[:, order[:, None], order]


def pooled_root(grams: Array, is_shared: Array, total: Array | None = None) -> Array:
    """The factor of each curve's `(C, p, p)`, with the curves' `total` in its shared corner."""
    order, own = np.argsort(is_shared, stable=True), int(np.sum(~is_shared))
    grams = _permuted(grams, order)
    total = grams[:, own:, own:].sum(axis=0) if total is None else total
    grams = xp.where(np.outer(is_shared[order], is_shared[order]), xp.pad(total, (own, 0)), grams)
    return _permuted(factors.semidefinite_root(grams)[0], np.argsort(order))
