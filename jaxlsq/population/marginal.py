"""The marginal likelihood of a population, as the `Minimiser` sees a fit.

The cost and its slope are the sums of the curves' integrals. The curvature is the information that
the curves would have if their models were linear, corrected by the slopes met along the way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.likelihoods import Likelihood
from jaxlsq.population import singular
from jaxlsq.population.coordinates import Distribution
from jaxlsq.population.members import Members
from jaxlsq.population.quadrature import Integral
from jaxlsq.population.restriction import Restriction, restriction
from jaxlsq.problem.options import Options
from jaxlsq.solvers.algebra import IN_NULL_VECTOR, Algebra, Covariance, Local
from jaxlsq.solvers.whole import Sizes, Whole

NULL = 1e-11
"""An eigenvalue of the information, with a unit diagonal, that is only rounding."""
MOST_CORRECTION, KEPT_CORRECTION = 20, 2
"""The curvature is taken to be within the first factor of the linear model's; see `forget`."""
NUDGE = 0.1
"""In errors: the step of the differences that give the observed curvature. At a bound the slope
jumps as each node crosses it, and the step must span many of those."""
FEW_CURVES = 256
"""The likelihood of so few is skewed enough to need central differences."""
OPTIONS = Options(blocks=Blocks((Likelihood(),)))
Rows = Callable[[Array], tuple[Array, Array]]
"""From the reported values: further residuals `(m,)`, and their slopes `(m, k)` by those."""


class Evaluation(NamedTuple):
    point: Array
    cost: float
    gradient: Array
    """Half that of the cost."""
    information: Array
    """The three are those of the curves, without any priors."""
    integrals: Integral
    slopes: tuple[Array, Distribution]
    restriction: Restriction
    """Its part in the cost and the gradient."""
    bend: Array
    """What the search adds to the information; see `singular.py`."""


def _sum(array: Array) -> Array:
    """Over the curves."""
    return np.einsum("c...->...", array, dtype=float)


def dof_by_block(members: Members, counts: Array) -> Array:
    """`(..., K)`: the observations, less what the curves' own parameters take from them."""
    own, data = [*members.coordinates.own], members.problem.data
    fitted = np.mean(np.sum((data.lower < data.upper)[..., own], axis=-1))
    total = counts.sum(axis=-1, keepdims=True)
    return counts * (1 - fitted * (len(members) if counts.ndim == 1 else 1) / total)


def _gradient(members: Members, at: Distribution, slopes: Distribution, *found: Any) -> Array:
    """Half that of the cost `(..., k)`, from the slopes of one or of each curve, and counts."""
    by, sharpening, counts = found
    by_level = by.level + 2 * counts / at.level
    if members.coordinates.has_one_level:
        by_level[..., 0] -= 2 * sharpening * members.sharpness(at) / at.level[0]
    by_factor = np.tensordot(by.factor, slopes.factor, ((-2, -1), (1, 2)))
    return (by.centre @ slopes.centre.T + by_factor + by_level @ slopes.level.T) / 2


def scores(members: Members, found: Evaluation) -> Array:
    """`(C, k)`: each curve's part of the gradient."""
    each, at = found.integrals, members.coordinates.at(found.point)
    parts = _gradient(members, at, found.slopes[1], each.slopes, each.sharpening, members.counts)
    return parts + found.restriction.scores


def evaluated(members: Members, point: Array) -> Evaluation:
    coordinates = members.coordinates
    at, (by_values, slopes), random = (
        coordinates.at(point),
        coordinates.slopes(point),
        coordinates.random,
    )
    each, counts = members.integrals(at), members.counts.sum(axis=0)
    by = Distribution._make(map(_sum, each.slopes))
    gradient = _gradient(members, at, slopes, by, _sum(each.sharpening), counts)

    # That of a normal vector with the covariance V is tr(V⁻¹ dV V⁻¹ dV)/2.
    size, dof = len(random), dof_by_block(members, counts)
    on_means = each.information[:, random[:, None], random].reshape(len(members), -1).astype(float)
    by_cov = (half := slopes.factor @ at.factor.T) + half.mT
    fourth = (on_means.T @ on_means).reshape((size,) * 4).transpose(1, 2, 3, 0)
    by_cov, by_log = by_cov.reshape(len(point), -1), 2 * slopes.level / at.level
    shares = dof / max(dof.sum(), 1)
    crossed = np.outer(by_cov @ _sum(each.noise).ravel(), by_log @ shares)
    information = by_cov @ fourth.reshape(size**2, -1) @ by_cov.T + crossed + crossed.T
    information += (by_log * shares) @ by_log.T * max(dof.sum() - _sum(each.spent), 0)
    information = information / 2 + slopes.centre @ _sum(each.information) @ slopes.centre.T
    bend = singular.bend(coordinates, at.factor, by.factor, slopes.factor)
    more = restriction(members, point, information)
    cost = float(_sum(each.cost) + 2 * counts @ np.log(at.level)) + more.cost
    gradient += _sum(more.scores)
    return Evaluation(point, cost, gradient, information, each, (by_values, slopes), more, bend)


def population_priors(members: Members) -> Rows:
    """The priors on the population: on its deviations, and on what its curves have in common."""
    coordinates, data = members.coordinates, members.problem.data
    priors, places = members.problem.structure.options.blocks.priors, [*coordinates.priors]
    mean, sd = np.reshape([*coordinates.priors.values()], (-1, 2)).T
    ours = np.eye(coordinates.size)[places] / sd[:, None]

    def rows(values: Array) -> tuple[Array, Array]:
        residuals = (values[places] - mean) / sd
        if not any(priors.is_shared):
            return residuals, ours
        flat, centre = (
            np.reshape(np.asarray(data.prior), (-1, priors.length))[:1],
            members.problem.start[:1].copy(),
        )
        centre[0, coordinates.common] = values[coordinates.means]
        is_shared = np.array(priors.is_shared)
        slopes = np.zeros((is_shared.sum(), coordinates.size))
        slopes[:, coordinates.means] = priors.slopes(flat, centre)[0, is_shared][
            :, coordinates.common
        ]
        return np.r_[residuals, priors.residuals(flat, centre)[0, is_shared]], np.r_[ours, slopes]

    return rows


class Marginal(Whole):
    options, is_integrated = OPTIONS, False

    def __init__(self, members: Members, bounds: Array, rows: tuple[Rows, ...] = ()) -> None:
        self.members, (self.lower, self.upper) = members, bounds
        self.linear, self.rows = (
            np.zeros(len(self.lower), bool),
            (population_priors(members), *rows),
        )
        self.last: Any = None

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.members.counts.sum(dtype=float), np.float64(0))

    def at(self, point: Array) -> Evaluation:
        if self.last is None or not np.array_equal(point, self.last.point):
            self.last = evaluated(self.members, point)
        return self.last

    def penalty(self, found: Evaluation) -> tuple[Array, Array]:
        """The residuals `(m,)` of the priors, and their slopes `(m, k)`."""
        values = self.members.coordinates.reported(found.point)
        residuals, slopes = map(np.concatenate, zip(*(f(values) for f in self.rows), strict=True))
        return residuals, slopes @ found.slopes[0].T


def _spectrum(matrix: Array) -> tuple[Array, Array, Array]:
    """The root of its diagonal; and the eigenvalues and vectors with that scaled to one."""
    unit = np.sqrt(np.maximum(matrix.diagonal(), 0))
    unit = np.where(unit > 0, unit, 1)
    return unit, *np.linalg.eigh(np.nan_to_num(matrix / unit / unit[:, None], posinf=0, neginf=0))


def roots(matrix: Array) -> tuple[Array, Array]:
    """R with R Rᵀ the matrix, which varies smoothly with it; and a generalised inverse of R."""
    unit, values, vectors = _spectrum(matrix)
    root = np.sqrt(np.where(values > NULL, values, 0))
    inverse = np.divide(1, root, np.zeros_like(root), where=root > 0)
    return unit[:, None] * (vectors * root) @ vectors.T, (vectors * inverse) @ vectors.T / unit


@dataclass
class Scoring(Algebra):
    """Holds the curvature itself, as R C Rᵀ for the information R Rᵀ and a `correction` C."""

    correction: Array
    """Each trial corrects it further, by the update of BFGS."""
    previous: Evaluation | None = None
    last: Any = None
    """The `Local` of that."""
    first_damping, slack = 1e-4, 1e-3

    def blank(self, params: Array) -> Local:
        return Local(np.float64(0), 0 * params, 0 * params, np.diag(0 * params))

    def evaluate(self, objective: Marginal, params: Array) -> Local:
        found = objective.at(params)
        if not np.isfinite(found.cost + found.gradient.sum() + found.information.sum()):
            self.last = self.blank(params)._replace(cost=np.float64(np.nan))
            return self.last
        root, inverse = roots(found.information)
        if (last := self.previous) is not None:
            step = root.T @ (params - last.point)
            change = found.gradient - last.gradient - found.bend @ (params - last.point)
            change = inverse @ (change * (params != last.point))
            growth = found.information.diagonal() / last.information.diagonal()
            # The secant says nothing of the curvature here if the information has changed much.
            if not (abs(np.log(growth)) > 1).any() and step @ step > 1e-6:
                self._learn(step, change)
        self.previous = found
        residuals, slopes = objective.penalty(found)
        matrix = root @ self.correction @ root.T + slopes.T @ slopes + found.bend
        cost, gradient = found.cost + residuals @ residuals, found.gradient + residuals @ slopes
        self.last = Local(cost, gradient, np.sqrt(matrix.diagonal().clip(0)), matrix)
        return self.last

    def _learn(self, step: Array, change: Array) -> None:
        """With Powell's damping, which keeps the correction positive."""
        image = self.correction @ step
        expected, met = step @ image, step @ change
        share = 1 if met >= 0.2 * expected else 0.8 * expected / (expected - met)
        change = share * change + (1 - share) * image
        updated = np.outer(change, change) / (step @ change) - np.outer(image, image) / expected
        self.correction = _within_reason(self.correction + updated)

    def forget(self) -> None:
        """For new nodes. Too few make the cost rough, and a steep secant would pass for the end."""
        self.previous = self.last = None
        self.correction = _within_reason(self.correction, KEPT_CORRECTION)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        gradient = local.gradient if shift is None else local.gradient + local.matrix @ shift
        inverse = roots((local.matrix + np.diag(ridge**2)) * np.outer(free, free))[1] * free
        return -inverse.T @ (inverse @ gradient)

    def image(self, local: Local, step: Array) -> Array:
        return step @ local.matrix @ step

    def covariance(self, local: Local, free: Array) -> Covariance:
        _, values, vectors = _spectrum(matrix := local.matrix * np.outer(free, free))
        cov_root = roots(matrix)[1].T * free[:, None]
        is_open = free & (np.linalg.norm(vectors[:, values <= NULL], axis=1) > IN_NULL_VECTOR)
        errors = np.linalg.norm(cov_root, axis=1)
        return Covariance(cov_root, is_open, np.sum(values > NULL, dtype=float), errors)


def _within_reason(correction: Array, most: float = MOST_CORRECTION) -> Array:
    values, vectors = np.linalg.eigh((correction + correction.T) / 2)
    return vectors * abs(values).clip(1 / MOST_CORRECTION, most) @ vectors.T


class Curvature(NamedTuple):
    correction: Array
    """That which gives the observed curvature; see `Scoring`."""
    drifts: Array
    """`(k, k, k)`: the slope of the information by each parameter."""


def observed(sample: Members, whole: Evaluation, count: int, moves: Array) -> Curvature:
    """By differences in those that it `moves`, in a `sample` of so many curves.

    The sample stands for them only in how the curvature departs from the information.
    """
    coordinates, point, size = sample.coordinates, whole.point, len(whole.point)
    centre = whole if len(sample) == count else evaluated(sample, point)
    lower, upper = np.where(coordinates.is_correlation, [[-1], [1]], coordinates.bounds)
    excess, drifts = np.zeros((size, size)), np.zeros((size,) * 3)
    for i in np.flatnonzero(moves := moves & (centre.information.diagonal() > 0)):
        nudge = NUDGE / np.sqrt(centre.information[i, i])
        sides = [min(nudge, (upper[i] - point[i]) / 4), -min(nudge, (point[i] - lower[i]) / 4)]
        if len(sample) > FEW_CURVES:
            sides = [max(sides, key=abs), 0]
        one, other = (
            evaluated(sample, point + s * np.eye(size)[i]) if s else centre for s in sides
        )
        excess[i] = (one.gradient - other.gradient) / (sides[0] - sides[1]) - centre.information[i]
        drifts[i] = (one.information - other.information) / (sides[0] - sides[1])
    scale, inverse = count / len(sample), roots(whole.information)[1]
    excess = np.nan_to_num(excess) * np.outer(moves, moves) * scale
    # Where it is not positive, the fit is at a corner, and the information is the better guide.
    correction = np.eye(size) + inverse @ (excess + excess.T) @ inverse.T / 2
    inner = roots(whole.information * np.outer(moves, moves))[1] * moves
    is_positive = np.linalg.eigvalsh(inner @ (excess + excess.T) @ inner.T / 2)[0] > -1
    return Curvature(correction if is_positive else np.eye(size), np.nan_to_num(drifts) * scale)
