"""What a solver asks of one fit, whether that is one curve or many that are pooled."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.losses import LEAST_SCALE
from jaxlsq.noise.base import Tally
from jaxlsq.noise.blocks import Settings
from jaxlsq.noise.parameters import from_coordinate, to_coordinate
from jaxlsq.portable import with_entries, xp
from jaxlsq.problem.options import Options
from jaxlsq.solvers import factors
from jaxlsq.solvers.state import State


class Sizes(NamedTuple):
    count: Array
    """The number of observations."""
    magnitude: Array
    """The length of the weighted data, which sets the rounding error of the residuals."""


class Moments(NamedTuple):
    """`(K,)`: sums over each block's data."""

    count: Array
    squares: Array
    sizes: Array
    """Those of `Noise.size`."""
    weights: Array
    values: Array
    """The squared weights, and their products with y."""

    @property
    def magnitudes(self) -> Array:
        # The mean size, which is otherwise smaller, is still there when the squares vanish.
        return xp.maximum(xp.sqrt(self.squares), self.sizes / xp.maximum(self.count, 1))


class VarianceFloor(NamedTuple):
    """How well the means of counts are known, for their errors.

    A mean of zero would have no variance, and would fix the parameters exactly. But the true mean
    may be a standard error higher, so no bin's variance is taken to be less than that.
    """

    cov_root: Array
    """A factor of the covariance; or `(n,)`, the errors of the weighted means themselves."""
    least: Array
    """A floor in counts that holds beside that."""


class Weighing(NamedTuple):
    """How the residuals are weighed at present."""

    settings: Settings
    floor: VarianceFloor | None = None
    curves: Array | None = None
    """In a global fit, how many there are to share the priors of the shared parameters."""
    draws: Array | None = None
    """`(n,)`: how often a mini-batch has each point."""
    prior_share: Array | None = None
    """The share of the priors that goes with a mini-batch."""
    is_slow: Array | None = None
    """See `Tuning`."""


class Whole:
    options: Options
    lower: Array
    upper: Array
    linear: np.ndarray
    """`(p,)`: the parameters that enter the model linearly."""
    weighing: Weighing
    purpose = "step"
    """Or what else it is weighed for: its `"levels"`, its `"errors"` or its `"derivative"`."""
    moments: Moments
    is_stepped = False
    """Whether it takes the noises' parameters in their coordinates; see `Blocks.stepped`."""

    def each(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        """`function(curve, *arrays, **static)` of each curve's `Objective`, with its rows of them.

        The function must be one of a module, and reach the points only through reductions.
        """
        raise NotImplementedError

    def summed(self, found: Any) -> Any:
        """What `each` found, added up over the curves."""
        raise NotImplementedError

    def split(self, flat: Array) -> Array:
        """Each curve's entries of a vector over all the parameters."""
        raise NotImplementedError

    def join(self, each: Array, how: Any = "sum") -> Array:
        """The reverse, with a shared parameter's entries combined by this reduction."""
        raise NotImplementedError

    def ranked_sizes(self, params: Array | None, block: int, ranks: Array, near: Array) -> Array:
        """A block's `Data.sizes_in` at two equal or consecutive `ranks`, perhaps `near` this."""
        raise NotImplementedError

    def count_sizes(self, params: Array | None, block: int, sizes: Array) -> Array:
        """`(k,)`: how many of those equal each of these."""
        raise NotImplementedError

    def linear_step(self, params: Array) -> tuple[Array, Array]:
        """The step that solves for the linear parameters alone, and the cost before it."""
        raise NotImplementedError

    def meat(self, roots: Array) -> Array:
        """A factor of the whole sandwich's middle, from that of each curve's own points."""
        raise NotImplementedError

    def inverse_factor(self, excess: Array) -> Array:
        """A factor of the inverse of the identity less the curves' `excess`."""
        raise NotImplementedError

    def from_basis(self, basis: Array, flat: Array) -> Array:
        """A factor of the covariance, times a vector."""
        return factors.dot(basis, flat)

    def blank_root(self, params: Array) -> Array:
        """Zeros in the shape of such a factor."""
        shape = self.split(params).shape
        return xp.zeros_like(params, shape=shape + shape[-1:])

    def blank_history(self, params: Array) -> Array:
        """A row for each step: the cost, and then the parameters."""
        return xp.full((self.options.max_steps + 1, 1 + len(params)), np.nan, params.dtype)

    def recorded(self, history: Array, step: Array, row: Array) -> Array:
        return with_entries(history, step.astype(int), row)

    def record(self, history: Array | None, state: State, cost: Array) -> Array | None:
        """With the row of this step, if a history is kept."""
        if history is None:
            return None
        row = xp.append(cost, self.from_coordinates(state.params))
        return self.recorded(history, state.steps, row)

    def kept(self) -> Settings:
        """Those of the settings that a solution holds."""
        pairs = zip(self.settings, self.options.blocks.lengths, strict=True)
        return Settings._make(array if length else None for array, length in pairs)

    def packed(self) -> Array:
        """Those as one flat array, for each curve."""
        return self.kept().packed()

    @property
    def settings(self) -> Settings:
        return self.weighing.settings

    def weighed(self, purpose: str | None = None, **changes: Any) -> Self:
        """The same fit with `changes` to the fields of `Weighing` and of its `Settings`."""
        twin, ours = copy.copy(self), {k: v for k, v in changes.items() if k in Weighing._fields}
        settings = ours.get("settings", self.settings)
        ours["settings"] = settings._replace(**{k: changes[k] for k in changes.keys() - ours})
        twin.weighing, twin.purpose = self.weighing._replace(**ours), purpose or self.purpose
        return twin

    def mapped(self, function: Callable[[Any, Array], Array], flat: Array) -> Array:
        """`(..., p)` with `function(coordinate, value)` for the parameters that are `stepped`."""
        stepped = self.options.blocks.stepped
        for coordinate in dict.fromkeys(stepped.values()):
            here = self.among([place for place in stepped if stepped[place] == coordinate])
            with np.errstate(all="ignore"):
                flat = xp.where(here, function(coordinate, xp.where(here, flat, 1)), flat)
        return flat

    def among(self, places: list[int]) -> np.ndarray:
        """`(p,)`: which parameters have these places in a curve."""
        return np.isin(np.arange(len(self.linear)), places)

    def in_coordinates(self) -> Self:
        twin = copy.copy(self)
        twin.lower, twin.upper = (self.mapped(to_coordinate, a) for a in (self.lower, self.upper))
        twin.is_stepped = True
        return twin

    def from_coordinates(self, params: Array) -> Array:
        """The parameters as the user has them."""
        return self.mapped(from_coordinate, params) if self.is_stepped else params

    @property
    def sizes(self) -> Sizes:
        count, magnitudes, level = self.moments.count, self.moments.magnitudes, self.settings.level
        if (robust := self.options.blocks.robust).any():
            # Outliers lengthen the data, but the other points' rounding is far under the scale.
            most = self.settings.scale / (LEAST_SCALE * float(np.finfo(count.dtype).eps))
            magnitudes = xp.where(robust, xp.minimum(magnitudes, most), magnitudes)
        magnitudes = magnitudes if level is None else magnitudes / level
        return Sizes(count.sum(), magnitudes[0] if len(count) == 1 else factors.lengths(magnitudes))

    def cost(self, params: Array) -> Array:
        """That of the data and the priors."""
        return self.summed(self.each(_own_cost, self.split(params)))

    def cost_and_gradient(self, params: Array) -> tuple[Array, Array]:
        """The cost and half its gradient `(p,)`, without the Jacobian if possible."""
        cost, gradient = self.each(_own_gradient, self.split(params))
        return self.summed(cost), self.join(gradient)

    def tally(self, params: Array, cost: Array | None = None) -> Tally:
        """The sums over each block. The `cost` at these parameters may spare a pass."""
        raise NotImplementedError


def _own_cost(curve: Any, params: Array) -> Array:
    return curve.own_cost(params)


def _own_gradient(curve: Any, params: Array) -> tuple[Array, Array]:
    return curve.own_gradient(params)


def is_free(params: Array, local: Any, lower: Array, upper: Array) -> Array:
    """The parameters that the cost depends on and that no bound holds back."""
    held = (params <= lower) & (local.gradient >= 0) | (params >= upper) & (local.gradient <= 0)
    return ~held & (local.norms > 0)
