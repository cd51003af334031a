"""The residuals of a fit as blocks, each with its own noise, and the priors as one more.

A curve is one block. Named outputs and the experiments of a joint fit are several. If the noise of
a block is not known, and there is anything to weigh it against, the fit is *balanced*: the block's
residuals are divided by a `level`, which is estimated with the fit. Outputs that are
weighted as written are blocks only for their losses, and share one level.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.noise.base import Gaussian, Noise, Points, Robust, Tally, Tuning, Weighted
from jaxlsq.noise.parameters import (
    Coordinate,
    NoiseScores,
    NoiseValues,
    Parameter,
    coordinate_slope,
    to_coordinate,
)
from jaxlsq.noise.priors import Priors
from jaxlsq.noise.vectors import MOST_UNROLLED, Vectors


class Settings(NamedTuple):
    """What a fit settles beside its parameters: mostly `(K,)` for K blocks; None if unneeded."""

    scale: Array
    """Where a robust loss leaves the parabola."""
    level: Array = None
    """What the weighted residuals are divided by."""
    dof: Array = None
    """The points less their leverage."""
    noise: Array = None
    gain: Array = None
    """For the errors: the noise of a point of unit weight, and Huber's factor in that."""
    compliance: Array = None
    """`(1,)`: that of the wall under Poisson means."""
    constants: Array = None
    """`(K c,)`: those of each block's loss that a transform traces. They are given."""
    own: Array = None
    """`(Q,)`: the noises' parameters, in their coordinates. They are not kept."""
    force: Array = None
    width: Array = None
    """`(walls,)`; see `priors.py`."""

    def packed(self) -> Array:
        arrays = [array for array in self._replace(own=None) if array is not None]
        return namespace(*arrays).concatenate(arrays, axis=-1)


@dataclass(frozen=True)
class Blocks:
    noises: tuple[Noise, ...] = (Gaussian(),)
    reads: tuple[float, ...] = (1.0,)
    """The share of the parameters that each depends on."""
    priors: Priors = field(default_factory=Priors)
    is_balanced: bool = False
    keeps_noise: bool = False
    """Whether the settings are to hold the noise although the fit does not need it."""
    levels: tuple[int, ...] = ()
    """If any blocks share a level: for each block, the first that has its level."""
    short: tuple[int, ...] = ()
    """Those that cannot show their noise. It is taken to be no less than the size of their y."""

    @staticmethod
    @lru_cache(maxsize=64)
    def of(
        noises: tuple[Noise, ...],
        priors: Priors,
        reads: tuple[float, ...] = (),
        levels: tuple[int, ...] = (),
        short: tuple[int, ...] = (),
        *,
        keeps_noise: bool = False,
        is_sandwich: bool = False,
    ) -> "Blocks":
        """A sandwich needs each block's degrees of freedom, even if its noise is known."""
        is_known, are_several = all(noise.is_known for noise in noises), len(noises) > 1
        levels = levels if len({*levels}) < len(noises) else ()
        has_rivals = len({*levels} or noises) > 1 or priors.count > 0
        fits_level = any(noise.fits_level for noise in noises)
        is_balanced = (are_several and is_sandwich) or ((fits_level or not is_known) and has_rivals)
        has_scales = any(isinstance(noise, Robust) and noise.estimates_scale for noise in noises)
        reads = reads if reads and has_scales else (1.0,) * len(noises)
        keeps_noise |= bool(levels) or fits_level or any(noise.is_serial for noise in noises)
        return Blocks(noises, reads, priors, is_balanced, keeps_noise, levels, short)

    def __len__(self) -> int:
        return len(self.noises)

    @cached_property
    def has_one_level(self) -> bool:
        return len({*self.levels} or self.noises) == 1

    @cached_property
    def rows(self) -> int | None:
        """How many residuals in a row make whole vectors; None if no small number does."""
        kinds = {noise.vectors for noise in self.noises if noise.vectors}
        length = max((each.length for each in kinds), default=1)
        if kinds and self.is_serial:
            return None
        return length if kinds <= {Vectors((length,), (-1,))} and length <= MOST_UNROLLED else None

    @cached_property
    def is_known(self) -> bool:
        return all(noise.is_known for noise in self.noises)

    @cached_property
    def is_least_squares(self) -> bool:
        return all(type(noise) is Gaussian for noise in self.noises)

    @cached_property
    def is_scored(self) -> bool:
        return any(noise.is_scored for noise in self.noises)

    @cached_property
    def is_serial(self) -> bool:
        return any(noise.is_serial for noise in self.noises)

    @cached_property
    def has_wall(self) -> bool:
        return any(noise.has_wall for noise in self.noises)

    @cached_property
    def has_misfit(self) -> bool:
        return all(noise.has_misfit for noise in self.noises)

    @cached_property
    def has_test(self) -> bool:
        """Whether a misfit has a p-value."""
        return all(noise.is_known and noise.has_test for noise in self.noises)

    @cached_property
    def is_likelihood(self) -> bool:
        return all(noise.is_likelihood for noise in self.noises)

    @cached_property
    def has_own_errors(self) -> bool:
        """Whether the points must be weighed again for the errors."""
        is_inflated = self.is_balanced and self.fit_levels.any()
        return bool(is_inflated) or any(noise.has_own_errors for noise in self.noises)

    @cached_property
    def fits_weights(self) -> bool:
        return any(noise.fits_weights for noise in self.noises)

    @cached_property
    def heeds_purpose(self) -> bool:
        return self.has_own_errors or self.priors.walls > 0

    @cached_property
    def fit_levels(self) -> np.ndarray:
        """`(K,)`, like the next six: those whose own parameters give their size."""
        return np.array([noise.fits_level for noise in self.noises])

    @cached_property
    def known(self) -> np.ndarray:
        return np.array([noise.is_known for noise in self.noises])

    @cached_property
    def robust(self) -> np.ndarray:
        return np.array([isinstance(noise, Robust) for noise in self.noises])

    @cached_property
    def is_short(self) -> np.ndarray:
        return np.isin(self.levels or range(len(self)), self.short)

    @cached_property
    def beside_robust(self) -> np.ndarray:
        """Those that share their level, if any that has it is robust."""
        return (self.pooled(np.ones(len(self))) > 1) & (self.pooled(self.robust) > 0)

    @cached_property
    def rescaled(self) -> np.ndarray:
        """Those whose robust loss takes its scale from the residuals."""
        return np.array([isinstance(n, Robust) and n.estimates_scale for n in self.noises])

    @cached_property
    def jumping(self) -> np.ndarray:
        """Those whose errors jump as a residual crosses the scale."""
        return np.array([isinstance(n, Robust) and n.loss == "huber" for n in self.noises])

    # The parameters of the noises.

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """All Q of them, block by block. Several may have one place."""
        return tuple(each for noise in self.noises for each in noise.parameters)

    @cached_property
    def stepped(self) -> dict[int, Coordinate]:
        """The places of those in whose coordinates the solver steps."""
        return {each.place: each.coordinate for each in self.parameters if each.is_stepped}

    @cached_property
    def level_places(self) -> list[int]:
        """The places of those that give a noise its size."""
        return [each.place for n in self.noises if n.fits_level for each in n.parameters]

    def own_values(
        self, params: Array, prior: Array | None, *, is_stepped: bool = False
    ) -> NoiseValues:
        """At `params` `(..., p)`, in which the `stepped` ones may be coordinates already."""
        size, values, places, slopes = params.shape[-1], [], [], []
        for each in self.parameters:
            coordinate: Coordinate = "plain" if is_stepped and each.is_stepped else each.coordinate
            if each.place < size:
                slope = coordinate_slope(coordinate, value := params[..., each.place])
            else:
                value, slope = self.priors.tied_value(prior, params, each.place - size)
                slope = slope * (coordinate_slope(coordinate, value) + 0 * value)[..., None]
            values.append(to_coordinate(coordinate, value))
            places.append(each.place if each.place < size else None)
            slopes.append(slope)
        return NoiseValues(namespace(*values).stack(values, axis=-1), tuple(places), tuple(slopes))

    def at(self, flat: Array, params: Array, prior: Array | None) -> Settings:
        """The `settings`, with the noises' parameters as they are among these `params`."""
        own = self.own_values(params, prior).values if self.parameters else None
        return self.settings(flat)._replace(own=own)

    # The settings travel as one flat array.

    @cached_property
    def lengths(self) -> Settings:
        count, walls = len(self), self.priors.walls
        kept = count * (self.is_balanced or self.keeps_noise)
        levels, constants = count * self.is_balanced, count * max(n.constants for n in self.noises)
        return Settings(count, levels, kept, kept, kept, +self.has_wall, constants, 0, walls, walls)

    @property
    def settings_length(self) -> int:
        return sum(self.lengths)

    def settings(self, flat: Array) -> Settings:
        """From `(..., settings_length)`."""
        ends = np.cumsum(self.lengths).tolist()
        pairs = zip(self.lengths, ends, strict=True)
        return Settings._make(flat[..., end - n : end] if n else None for n, end in pairs)

    def first_settings(self, scale: Array, constants: Sequence[Array]) -> Array:
        """Flat, for the given `scale` `(..., K)` and `constants`. The fit finds the others."""
        if self.settings_length == len(self):
            return scale
        xp, lead = namespace(scale, *constants), scale.shape[:-1]
        found = Settings._make(xp.ones((*lead, n), scale.dtype) for n in self.lengths)
        if width := self.lengths.constants // len(self):
            flat = xp.concatenate([xp.pad(each, (0, width - len(each))) for each in constants])
            found = found._replace(constants=xp.broadcast_to(flat, (*lead, len(flat))))
        return found._replace(scale=scale).packed()

    def constants(self, settings: Settings) -> list[Array]:
        """Each block's own `(..., c)`."""
        flat, width = settings.constants, self.lengths.constants // len(self)
        return [
            flat[..., i * width : i * width + noise.constants] if width else np.zeros(0)
            for i, noise in enumerate(self.noises)
        ]

    def given(self, settings: Settings) -> list[Noise]:
        """The noises with their constants and any values of their parameters, for `(..., n)`."""
        found, first = [], 0
        for noise, constants in zip(self.noises, self.constants(settings), strict=True):
            ours = range(first, first := first + len(noise.parameters))
            if ours and settings.own is not None:
                noise = replace(noise, values=tuple(settings.own[..., i : i + 1] for i in ours))
            found.append(noise.given(constants[..., None, :]) if noise.constants else noise)
        return found

    def for_new_data(self, settings: Settings) -> list[Noise]:
        """As `given`, but with a level that allows for the degrees of freedom, as the errors do."""
        return [
            noise.widened(settings.noise[..., i, None]) if noise.fits_level else noise
            for i, noise in enumerate(self.given(settings))
        ]

    def unit(self, settings: Settings) -> Array:
        """A variance, in the unit that costs are reported in: that of y, if there is one level."""
        is_level = settings.level is not None and self.has_one_level
        return settings.level[..., 0] ** 2 if is_level else 1.0

    def pooled(self, values: Array) -> Array:
        """`(..., K)`: for each block, the sum over those that have its level."""
        if not self.levels:
            return values
        shares = np.equal.outer(self.levels, self.levels)
        return namespace(values).where(shares, values[..., None, :], 0).sum(axis=-1)

    # Point by point. `number` says which block each is in, and is None if there is one.

    def along(self, number: Array | None, values: Array) -> Array:
        """Each point's entry of `values` `(..., K)`."""
        found = values[..., :1]
        for i in range(1, len(self)):
            found = namespace(number, values).where(number == i, values[..., i : i + 1], found)
        return found

    def reported_weight(self, number: Array | None, weight: Array, flat: Array) -> Array:
        """The weights of the reported sse. With several levels, each is a block's unit."""
        if self.has_one_level or not self.is_balanced:
            return weight
        return weight / self.along(number, self.settings(flat).level)

    def summed(self, number: Array | None, terms: Array) -> Array:
        """`(..., K)` from `(..., n)`."""
        if number is None:
            return terms.sum(axis=-1, keepdims=True)
        xp, each = namespace(number, terms), np.arange(len(self), dtype=number.dtype)[:, None]
        return xp.where(number == each, terms[..., None, :], 0).sum(axis=-1)

    def each(
        self,
        number: Array | None,
        points: Points,
        function: Callable[[Any, Points], Any],
        settings: Settings | None = None,
    ) -> Any:
        """`function(noise, points)` by each point's own noise: an array, or a named tuple.

        A function that reads a noise's constants or parameters needs the `settings`.
        """
        noises = self.noises if settings is None else self.given(settings)
        kinds: dict[Any, list[int]] = {}
        for i, noise in enumerate(self.noises):
            kinds.setdefault(i if noise.constants or noise.parameters else noise, []).append(i)
        if len(kinds) == 1:
            return function(noises[0], points)
        found: Any = None
        for places in kinds.values():
            here: Array = np.False_
            for i in places:
                here = here | (number == i)
            ours = function(noises[places[0]], points._replace(used=points.used & here))
            found = ours if found is None else _chosen(here, ours, found)
        return found

    def tuning(self, number: Array | None, settings: Settings, **rest: Any) -> Tuning:
        return Tuning(self.along(number, settings.scale), settings.compliance, **rest)

    def weigh(
        self, number: Array | None, points: Points, settings: Settings, **rest: Any
    ) -> Weighted:
        """`rest` are the further fields of `Tuning`."""
        tuning, own = self.tuning(number, settings, **rest), list[NoiseScores]()

        def weighed(noise: Noise, points: Points) -> Weighted:
            own.extend((found := noise.weigh(points, tuning)).own)
            return found._replace(own=())

        found = self.each(number, points, weighed, settings)._replace(own=tuple(own))
        if settings.level is None:
            return found
        return found.scaled(self.along(number, 1 / settings.level))

    def tallied(self, number: Array | None, points: Points, settings: Settings) -> Tally:
        """Each point's part in the `tally`."""
        tuning = self.tuning(number, settings)
        return self.each(
            number, points, lambda noise, points: noise.tally(points, tuning), settings
        )

    def tally(self, number: Array | None, points: Points, settings: Settings) -> Tally:
        """`(..., K)` sums, in which no level divides the residuals."""
        terms, like = self.tallied(number, points, settings), points.mean
        xp = namespace(like, *terms)
        return Tally._make(
            self.summed(number, xp.broadcast_to(xp.asarray(each, like.dtype), like.shape))
            for each in terms
        )


def _chosen(here: Array, ours: Any, others: Any) -> Any:
    if isinstance(ours, tuple):
        each = (_chosen(here, *pair) for pair in zip(ours, others, strict=True))
        return tuple(each) if type(ours) is tuple else type(ours)(*each)
    return namespace(here, ours, others).where(here, ours, others)
