"""The curves of a population, each with its mode and the nodes that are laid about that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.noise.counts import SOFT_WALL
from jaxlsq.population.coordinates import Coordinates, Distribution
from jaxlsq.population.quadrature import (
    Integral,
    Integrating,
    Rule,
    Site,
    Siting,
    Tallying,
    lattice_step,
)
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.pooled import Curves
from jaxlsq.status import Status
from jaxlsq.tracing.analysis import integrates

MODE_TOLERANCE = 1e-2
"""In errors. The nodes give the same integral wherever they are centred."""
LEAST_WORK, LEAST_INTEGRATED_WORK = 2**17, 2**13
"""So many values of the model take less time than the Python around them."""
MOST_FIRST_NODES, MOST_NODES = (2**6, 2**8, 2**9), 2**16
"""The first are for one random parameter, two, and more."""
SEARCHED_FITS, MOST_TRIES, MOST_SEARCHES = 2**10, 16, 4
"""A search for other modes has about so many fits, with at most so many for a curve."""
SCATTER = 1.5
"""Its starts are so many times as wide as the population."""
RIVAL_COST, RIVAL_DISTANCE = 14, 3
"""Another mode counts if it has a thousandth of the height, and is so many errors away."""
MOST_FOR_RIVALS = 256
"""A curve that has one begins with at most so many times the nodes."""
NO_SPREAD = 1e-8
"""Of its mean's size: a deviation of zero, as a prior can stand for it."""


@dataclass(frozen=True, eq=False)
class Members:
    coordinates: Coordinates
    kind: Callable[[Problem], Curves]
    problem: Problem
    """Its starts are the modes."""
    index: Array
    """Each curve's place in the whole batch."""
    rank: Array
    """And in an order that the data decide, so that its nodes do not depend on that place."""
    counts: Array
    """`(C, K)`: the observations in each block."""
    rivals: Array
    """`(C, p)`: each curve's second mode; NaN if it has none."""
    site: Any = None
    rule: Any = None
    sited: Any = None
    first_sited: Any = None
    """The `Distribution` at which the modes were last found, and first."""
    turn: int = 0
    """How many times the nodes have been drawn."""

    def __len__(self) -> int:
        return len(self.index)

    def take(self, some: Array) -> "Members":
        some = np.flatnonzero(some) if some.dtype == bool else some
        names = "index", "rank", "counts", "rivals", "site", "rule"
        arrays = {name: getattr(self, name) for name in names}
        arrays = jax.tree.map(lambda array: array.take(some, axis=0), arrays)
        return replace(self, problem=self.problem.take(some), **arrays)

    def sample(self, count: int) -> "Members":
        """About so many, from all ranks alike."""
        if len(self) <= count:
            return self
        ranks = np.linspace(0, len(self) - 1, 2 * count + 1)[1::2].astype(int)
        found = self.take(np.sort(np.argsort(self.rank)[ranks]))
        return replace(found, rank=np.argsort(np.argsort(found.rank)))

    @cached_property
    def curves(self) -> Curves:
        return self.kind(self.problem)

    def each(self, function: Any, common: tuple[Any, ...], *own: Any) -> Any:
        rows = jax.tree.map(lambda a: np.broadcast_to(a, (len(self), *np.shape(a))), common)
        return self.curves.each(function, *rows, *own)

    @property
    def is_gaussian(self) -> bool:
        """Whether every posterior is, so that it can have no second mode."""
        structure, free = self.problem.structure, [*self.coordinates.random, *self.coordinates.own]
        return structure.options.blocks.is_least_squares and bool(structure.linear[free].all())

    @cached_property
    def moving(self) -> tuple[int, ...]:
        """The curves' own parameters, less those that equal bounds hold."""
        moves: Array = np.atleast_2d(self.problem.data.lower < self.problem.data.upper).any(axis=0)
        return tuple(i for i in self.coordinates.own if moves[i])

    # The modes.

    def prior_rows(self, at: Distribution) -> Array:
        """`(q, p + 1)`: the population as linear priors."""
        random, factor = self.coordinates.random, at.factor
        size = np.fmax(abs(at.centre[random]), np.linalg.norm(factor, axis=1))
        least = NO_SPREAD * np.where(size > 0, size, 1)
        rows = np.zeros((len(random), len(at.centre) + 1))
        rows[:, random] = np.linalg.inv(factor + np.diag(np.maximum(least - factor.diagonal(), 0)))
        rows[:, -1] = rows[:, :-1] @ at.centre
        return rows

    def given(self, at: Distribution) -> Problem:
        """Each curve by itself, with the shared parameters held and the population as its prior."""
        problem, coordinates = self.problem, self.coordinates
        structure, data, blocks = problem.structure, problem.data, problem.structure.options.blocks
        is_shared = np.isin(np.arange(structure.size), coordinates.common)
        is_shared[coordinates.random] = False
        lower, upper = (np.where(is_shared, at.centre, limit) for limit in data.bounds)
        prior: Array = None if data.prior is None else blocks.priors.without_shared(data.prior)
        rows = np.broadcast_to(
            rows := self.prior_rows(at), (len(np.atleast_2d(prior)), *rows.shape)
        )
        priors, prior = blocks.priors.with_rows(prior, rows)
        balanced = replace(blocks, priors=priors, is_balanced=not blocks.is_known)
        given = blocks.settings(data.settings)
        constants = [np.atleast_2d(each)[0] for each in blocks.constants(given)]
        settings = balanced.settings(balanced.first_settings(given.scale, constants).copy())
        for array, value in (settings.level, at.level), (settings.compliance, SOFT_WALL):
            if array is not None:
                array[...] = value
        settings = settings.packed()
        arrays = {"lower": lower, "upper": upper, "settings": settings, "prior": prior.squeeze()}
        data = data._replace(**{k: a.astype(structure.dtype) for k, a in arrays.items()})
        flags = structure.per_fit._replace(prior=len(prior) > 1)
        options = replace(structure.options, blocks=balanced, held="settings")
        start = np.clip(problem.start, data.lower, data.upper)
        return Problem(replace(structure, per_fit=flags, options=options), data, start)

    def solved(self, problem: Problem, tolerance: float = MODE_TOLERANCE) -> Solution:
        return self.curves.separately(problem, np.ones(problem.count, bool), tolerance)

    def sited_at(self, at: Distribution, first: Array | None = None) -> "Members":
        """With the modes and sites there. With `first` starts, other modes are looked for too."""
        problem = self.given(at)
        best = _Modes.of(self.solved(problem), problem.start)
        rivals = _Modes(np.full(len(self), np.inf), np.full_like(best.params, np.nan), best.errors)

        def tried(fits: Array, starts: Array) -> bool:
            """Whether these found a mode that was not known."""
            some = problem.take(fits)
            starts = np.clip(starts, *some.data.bounds).astype(some.start.dtype)
            found = _Modes.of(self.solved(some.with_start(starts)), starts)
            return bool(best.challenged(rivals, fits, found))

        if len(fits := np.flatnonzero(np.isfinite(self.rivals[:, 0]))):
            tried(fits, self.rivals[fits])
        if len(fits := np.flatnonzero(best.cost == np.inf)):
            starts = best.params[fits].copy()
            starts[:, self.coordinates.common] = at.centre[self.coordinates.common]
            tried(fits, starts)
        tries = int(np.clip(SEARCHED_FITS // len(self), 1, MOST_TRIES))
        for search in range(0 if first is None or self.is_gaussian else MOST_SEARCHES):
            fits, random = np.tile(np.arange(len(self)), tries), self.coordinates.random
            draws = self._draws("standard_normal", (tries, len(random)), search).swapaxes(0, 1)
            starts = best.params[fits]
            starts[:, random] = at.centre[random] + SCATTER * np.vstack(draws) @ at.factor.T
            if search == 0 and first is not None:
                # A start that was given for each curve may know its mode.
                starts[: len(self)] = np.where(
                    np.ptp(first, axis=0) > 0, first, starts[: len(self)]
                )
            if not tried(fits, starts):
                break
        is_rival = rivals.cost < best.cost + RIVAL_COST
        found = replace(
            self,
            problem=self.problem.with_start(best.params),
            rivals=np.where(is_rival[:, None], rivals.params, np.nan),
            sited=at,
            first_sited=self.first_sited or at,
        )
        return replace(found, site=found.siting(at)[1])._with_first_rule()

    def siting(self, at: Distribution, modes: Array | None = None) -> tuple[Array, Site, Array]:
        level = np.broadcast_to(at.level, (len(self), len(at.level)))
        modes = self.problem.start if modes is None else modes
        return self.each(Siting(self.coordinates.own), (), modes, level)

    def tallies(self, params: Array) -> tuple[Array, Array, Array]:
        return self.each(Tallying(), (), params)

    def own_information(self, at: Distribution) -> Array:
        """`(C,)`: its log determinant at the modes, with this noise; see `restriction.py`."""
        coordinates, modes = self.coordinates, np.array(self.problem.start)
        noises = coordinates.common[coordinates.is_noise[coordinates.means]]
        modes[:, noises] = at.centre[noises]
        return np.where(self._has_measured_own, self.siting(at, modes)[2], 0)

    @cached_property
    def first_own_information(self) -> Array:
        return self.own_information(self.first_sited)

    @cached_property
    def _has_measured_own(self) -> Array:
        """Censored points alone hold no parameter, and so lose nothing to it."""
        return (self.counts - self.tallies(self.problem.start)[2]).sum(axis=1) >= len(self.moving)

    # The nodes.

    def _draws(self, kind: str, shape: tuple[int, ...], seed: int) -> Array:
        rng = np.random.default_rng([self.turn, seed])
        return getattr(rng, kind)((self.rank.max() + 1, *shape)).take(self.rank, axis=0)

    def _precision_root(self) -> Array:
        """`(C, q, q)`: R, for which R Rᵀ is the sites' precision of the standardised parameters."""
        at, random = self.sited, self.coordinates.random
        gram = self.site.gram[:, random[:, None], random]
        precision = at.factor.T @ gram @ at.factor
        slack = np.finfo(gram.dtype).eps * len(random) * np.einsum("cii->ci", precision)
        return np.linalg.cholesky(precision + np.eye(len(random)) * (1 + slack[:, None]))

    def _with_first_rule(self) -> "Members":
        """Nodes about the mode, or about both modes, and as many as most curves had."""
        size, structure = len(self.coordinates.random), self.problem.structure
        work = LEAST_INTEGRATED_WORK if integrates(structure.program) else LEAST_WORK
        count: Array = min(
            work / (len(self) * structure.points), MOST_FIRST_NODES[min(size, 3) - 1]
        )
        count = np.full(len(self), max(count, 2 ** np.clip(size + 2, 4, 6)), float)
        middle, root = np.zeros((len(self), size)), np.tile(np.eye(size), (len(self), 1, 1))
        if len(some := np.flatnonzero(np.isfinite(self.rivals[:, 0]))):
            middle[some], root[some], more = self.take(some)._about_both()
            count[some] *= more
        if self.rule is not None:
            count = np.maximum(count, np.median(self.rule.count))
        return self._with_rule(count, middle, root)

    def _about_both(self) -> tuple[Array, Array, Array]:
        """The moments of two modes of equal mass, and the factor on the nodes that they need."""
        at, other = self.sited, replace(self, problem=self.problem.with_start(self.rivals))
        ours, theirs = (
            each._precision_root() for each in (self, replace(other, site=other.siting(at)[1]))
        )
        apart = (self.rivals - self.site.mode) @ self.prior_rows(at)[:, :-1].T
        half, width = (apart[:, None] @ ours)[:, 0] / 2, np.linalg.solve(theirs, ours)
        spread = (np.eye(len(at.factor)) + width.mT @ width) / 2 + half[:, None] * half[..., None]
        root = np.linalg.cholesky(spread)
        return (
            half,
            root,
            np.minimum(
                2 * np.linalg.det(root) / np.minimum(np.linalg.det(width), 1), MOST_FOR_RIVALS
            ),
        )

    def _with_rule(self, count: Array, middle: Array, root: Array) -> "Members":
        """In the order of their counts, since a kernel's curves wait for those beside them."""
        powers, size = np.round(np.log2(count.clip(2, MOST_NODES))).astype(int), middle.shape[1]
        steps = np.zeros((powers.max() + 1, size))
        for power in np.flatnonzero(np.bincount(powers)):
            steps[power] = lattice_step(2 ** int(power), size)
        rule = Rule(2.0**powers, steps[powers], self._draws("random", (size,), 0), middle, root)
        found = replace(self, rule=rule, turn=self.turn + 1)
        is_sorted = (np.diff(powers) <= 0).all()
        return found if is_sorted else found.take(np.argsort(-powers.astype("i1"), stable=True))

    def refined(self, last: Integral, factor: float = 2) -> "Members":
        """With at least so many times the nodes, about where the `last` found the mass."""
        error = np.nan_to_num(last.error, nan=1.0)
        excess = error / max(np.sqrt(np.mean(error**2)), 1e-4)
        count = self.rule.count * factor * np.clip(excess, 1, 8) ** (2 / 3)
        # The moments of two modes would draw the nodes away from the lesser.
        moves = np.isnan(self.rivals[:, 0]) & np.isfinite(np.einsum("cij->c", last.root))
        middle = np.where(moves[:, None], last.middle, self.rule.middle)
        root = np.where(moves[:, None, None], last.root, self.rule.root)
        return self._with_rule(count, middle, root)

    def sharpness(self, at: Distribution) -> float:
        """How many times the curvature of the sites has grown, if one level of noise scales it."""
        is_scaled = self.coordinates.has_one_level
        return float(self.sited.level[0] / at.level[0]) ** 2 if is_scaled else 1.0

    def integrals(self, at: Distribution) -> Integral:
        coordinates = self.coordinates
        function = Integrating(coordinates.effects.places, coordinates.own, self.moving)
        return self.each(function, (at, np.float64(self.sharpness(at))), self.site, self.rule)


@dataclass
class _Modes:
    cost: Array
    params: Array
    errors: Array

    @classmethod
    def of(cls, found: Solution, start: Array) -> "_Modes":
        is_good = np.isfinite(found.cost) & (found.status < Status.NON_FINITE)
        root: Array = found.cov_root
        errors = np.sqrt(np.einsum("cij,cij->ci", root, root))
        params = np.where(is_good[:, None], found.params, start)
        return cls(np.where(is_good, found.cost, np.inf), params, errors)

    def _is_far(self, fits: Array, params: Array, errors: Array) -> Array:
        reach = RIVAL_DISTANCE * np.fmin(self.errors[fits], errors)
        return ((abs(params - self.params[fits]) > reach) & (reach > 0)).any(axis=1)

    def challenged(self, rivals: "_Modes", fits: Array, found: "_Modes") -> int:
        """Keep the best two modes of each curve, in place. Gives how many of those are new."""
        counts = found.cost < self.cost[fits] + RIVAL_COST
        counts &= self._is_far(fits, found.params, found.errors) | (self.cost[fits] == np.inf)
        some = np.flatnonzero(counts & (found.cost < rivals.cost[fits] - 0.1))
        some = some[np.argsort(found.cost[some], stable=True)]
        fits, first = np.unique(fits[some], return_index=True)
        some = some[first]
        rivals.cost[fits], rivals.params[fits] = found.cost[some], found.params[some]
        better = fits[is_better := rivals.cost[fits] < self.cost[fits]]
        for ours, theirs in (self.cost, rivals.cost), (self.params, rivals.params):
            ours[better], theirs[better] = theirs[better], ours[better]
        self.errors[better] = found.errors[some[is_better]]
        return len(fits)
