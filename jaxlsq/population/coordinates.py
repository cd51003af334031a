"""A population's parameters as the solver moves them, as they are reported, and as curves see them.

There are k, in this order: the shared parameters and the means, the deviations, the correlations,
and the levels of any noise that is not known. The solver has variances for the deviations and the
levels, since the likelihood has a slope in a variance at zero. It has partial correlations, which
give a valid matrix anywhere between ±1 (Lewandowski, Kurowicka and Joe, 2009).
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.noise.blocks import Blocks
from jaxlsq.problem.effects import ARGUMENTS, SPREAD_NAME, Effects
from jaxlsq.problem.signature import check_names
from jaxlsq.problem.ties import Tie
from jaxlsq.tracing.layout import Layout

IMAGINARY = 1e-100
"""A step so far along the imaginary axis gives a derivative with no cancellation."""


class Distribution(NamedTuple):
    """What a curve's likelihood depends on."""

    centre: Array
    """`(p,)`: the shared parameters and the means; zero for a curve's own."""
    factor: Array
    """`(q, q)`: the Cholesky factor of the random parameters' covariance."""
    level: Array
    """`(K,)`: each block's noise; one where that is known."""


def _matrix(correlations: Array, pairs: list[tuple[int, int]], size: int) -> Array:
    """`(..., q, q)`, with these below the diagonal and ones on it."""
    matrix = np.zeros((*correlations.shape[:-1], size, size), correlations.dtype) + np.eye(size)
    for place, (i, j) in enumerate(pairs):
        matrix[..., j, i] = correlations[..., place]
    return matrix


def covariance_factor(deviations: Array, correlations: Array, pairs: Any) -> Array:
    """`(..., q, q)`: Cholesky's, also if the matrix is singular or its entries are complex."""
    root = _matrix(correlations, pairs, deviations.shape[-1])
    for j in range(root.shape[-1]) if pairs else ():
        column = root[..., j:, j] - (root[..., j:, :j] * root[..., j, None, :j]).sum(axis=-1)
        # A correlation of one leaves nothing in the columns after it, but for rounding.
        is_empty = abs(pivot := column[..., :1]) < 1e-14
        root[..., j:, j] = np.where(is_empty, 0, column / np.sqrt(np.where(is_empty, 1, pivot)))
    return root * deviations[..., None]


class Coordinates:
    def __init__(
        self, effects: Effects, free: Layout, common: tuple[int, ...], blocks: Blocks, bounds: Array
    ) -> None:
        """`common` are the shared and the random places, and `bounds` `(2, p)` the model's."""
        self.effects, self.free, self.common = effects, free, np.array(common)
        self.random = np.array(effects.places)
        self.own = tuple(i for i in range(free.size) if i not in common)
        firsts = np.cumsum([0, *map(len, effects.groups)])
        self.pairs = effects.pairs
        owners = np.array(blocks.levels or range(len(blocks)))
        self.has_level = (owners == np.unique(owners[~blocks.known])[:, None]) & ~blocks.known
        """`(levels, K)`."""
        self.has_one_level = bool(len(self.has_level) == 1 and self.has_level.all())
        """Whether one unknown level scales all the noise."""
        ends = np.cumsum([0, len(common), len(self.random), len(self.pairs), len(self.has_level)])
        self.means, self.deviations, self.correlations, self.levels = itertools.starmap(
            slice, itertools.pairwise(ends.tolist())
        )
        self.size, labels = int(ends[-1]), [free.name(i) for i in self.random]
        self.names = [*map(free.name, common), *(f"sd({name})" for name in labels)]
        self.names += [f"corr({labels[i]},{labels[j]})" for i, j in self.pairs]
        """Those of all but the levels."""
        self.is_variance, self.is_correlation = np.zeros((2, self.size), bool)
        self.is_variance[self.deviations] = self.is_variance[self.levels] = True
        self.is_correlation[self.correlations] = True
        squared = [each.place for each in blocks.parameters if each.coordinate == "square"]
        self.is_variance[self.means] = np.isin(common, squared) & ~np.isin(common, self.random)
        self.is_noise = np.arange(self.size) >= self.levels.start
        """The levels, and the parameters of the noise that the curves share."""
        noises = [each.place for each in blocks.parameters if each.place not in self.random]
        self.is_noise[self.means] = np.isin(common, noises)
        self._read(bounds[:, self.common])
        is_later = np.array([i not in firsts for i, _ in self.pairs], bool)
        is_limited = (abs(self.limits[:, self.correlations]) != 1).any(axis=0)
        self.is_partial = np.zeros(self.size, bool)
        # A limit on a correlation is none on a partial one, so then they are moved as they are.
        self.is_partial[self.correlations] = is_later & ~(is_later & is_limited).any()
        self.bounds = np.where(self.is_variance, self.limits**2, self.limits)
        """`(2, k)`: the solver's."""
        self.lower, self.upper = self.bounds

    def _read(self, bounds: Array) -> None:
        """What the call has stated, by position."""
        places = {name: i for i, name in enumerate(self.names)}
        for place, (i, j) in enumerate(self.pairs, self.correlations.start):
            places["corr({},{})".format(*map(self.free.name, self.random[[j, i]]))] = place
        self.places = places
        stated: dict[str, dict[int, Array]] = {argument: {} for argument in ARGUMENTS}
        for argument, entries in self.effects.stated.items():
            for name, value in entries.items():
                if name in (self.free.keys or ()):
                    at = np.searchsorted(self.common, np.ravel(self.free.places[name]))
                    if np.shape(value) not in ((), np.shape(self.free.places[name])):
                        raise ValueError(f"{name} is random, so its mean is fixed at one value.")
                    stated[argument] |= zip(at.tolist(), np.resize(value, len(at)), strict=True)
                else:
                    known = [name] if name in places else self.names[self.means.stop :]
                    check_names(argument, [name], known, "deviations and correlations")
                    stated[argument][places[name]] = value
        self.limits = np.where(self.is_variance, [[0.0], [np.inf]], [[-1.0], [1.0]])
        """`(2, k)`: the bounds of the reported values."""
        self.limits[:, self.means] = bounds
        for argument in ("bounds", "p0", "fixed"):
            for i, value in stated[argument].items():
                (low, high), (least, most) = np.resize(value, 2), self.limits[:, i]
                if not max(low, least) <= min(high, most):
                    raise ValueError(
                        f"{argument} gives {self.names[i]} as {value}, but it must lie within "
                        f"({least}, {most})."
                    )
                if argument != "p0":
                    self.limits[:, i] = max(low, least), min(high, most)
        self.starts, self.priors = stated["p0"], stated["priors"]
        for i, (mean, sd) in self.priors.items():
            if not (np.isfinite(mean) and sd > 0):
                raise ValueError(f"The prior of {self.names[i]} needs a mean, and a positive sd.")
        self.ties = {i: self._tie(text) for i, text in stated["tied"].items()}
        self.reported_limits = self.limits.copy()
        """With those of the tied values, which the solver holds."""
        for i in self.ties:
            if i in stated["fixed"] or i in stated["bounds"]:
                raise ValueError(f"{self.names[i]} is tied, so it cannot be fixed or bounded.")
            self.limits[:, i] = 0

    def _tie(self, text: str) -> Tie:
        names = [name.replace(" ", "") for name in SPREAD_NAME.findall(text)]
        check_names("tied", names, self.places, "parameters of the population")
        each = iter(names)
        return Tie.parse(SPREAD_NAME.sub(lambda _: f"entry_{self.places[next(each)]}", text))

    def reported(self, point: Array) -> Array:
        """`(..., k)`, from the solver's."""
        values = np.where(self.is_variance, np.sqrt(np.where(self.is_variance, point, 1)), point)
        if self.is_partial.any():
            root = _matrix(point[..., self.correlations], self.pairs, len(self.random))
            left = np.cumprod(np.sqrt(1 - np.tril(root, -1) ** 2), axis=-1)
            root[..., 1:] *= left[..., :-1]
            values[..., self.correlations] = (root @ root.mT)[..., *np.transpose(self.pairs)]
        for i, tie in [*self.ties.items()] * len(self.ties):
            named = {f"entry_{j}": values[..., j] for j in range(self.size)}
            values[..., i] = tie(named | {k: values[..., j] for k, j in self.places.items()})
        return values

    def with_covariance(self, point: Array, cov: Array) -> Array:
        """The solver's point, with this covariance of the random parameters."""
        point, rows = point.copy(), np.transpose(self.pairs)[::-1]
        point[self.deviations], sizes = cov.diagonal(), np.sqrt(cov.diagonal())
        found = np.nan_to_num(cov / sizes / sizes[:, None])[*rows]
        if self.is_partial.any():
            root = covariance_factor(np.ones(len(cov)), found, self.pairs)
            found = (root / np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1]))[*rows]
        point[self.correlations] = np.nan_to_num(found)
        return point

    def distribution(self, values: Array) -> Distribution:
        """From the reported values `(..., k)`."""
        centre = np.zeros((*values.shape[:-1], self.free.size), values.dtype)
        centre[..., self.common] = values[..., self.means]
        level = values[..., self.levels] @ self.has_level + ~self.has_level.any(axis=0)
        spreads = values[..., self.deviations], values[..., self.correlations]
        return Distribution(centre, covariance_factor(*spreads, self.pairs), level)

    def at(self, point: Array) -> Distribution:
        return self.distribution(self.reported(point))

    def slopes(self, point: Array) -> tuple[Array, Distribution]:
        """Those of the reported values and of the distribution, with an axis over the k first."""
        moves = np.diag((self.lower < self.upper) & ~(self.is_variance & (point == 0)))
        values = self.reported(point + 1j * IMAGINARY * moves)
        each = (a.imag / IMAGINARY for a in self.distribution(values))
        return values.imag / IMAGINARY, Distribution._make(each)
