"""The starts of a ready model: matched for a whole batch if that can be done, else searched."""

import dataclasses
import math
from collections.abc import Callable, Collection
from functools import partial
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.devices import gathered, resident_leaves, to_host
from jaxlsq.problem.axes import bare
from jaxlsq.problem.data import as_numbers
from jaxlsq.problem.guesses import WEIGHED, for_loss, guess_starts, is_for_card
from jaxlsq.problem.observations import Observations
from jaxlsq.tracing.numpy_tracer import unwrap

FEWEST_MATCHED = 2
NEAR = 3
"""In deviations of a prior: where a guess is sought, if the first lies beyond that."""
NEIGHBOURS = 4
"""A count's variance is taken from so many on each side."""
SEARCHED_POINTS = 2**15
"""NumPy searches about so many at a time: enough to hide its overhead, few enough for a cache."""


class ReadyGuess:
    """`values` are the starts. If they were `matched` for the batch, their fits need checking."""

    def __init__(
        self,
        model: Any,
        data: Observations,
        batch: tuple[int, ...],
        known: dict[str, tuple[Any, Any]],
        loss: str,
        chosen: Array,
    ) -> None:
        if not hasattr(data.y, "shape"):
            raise ValueError(f"{model.__name__} has one output, so y must be one array.")
        self.model, self.data, self.batch, self.loss = model, data, batch, loss
        self.limits, self.windows = _limits_and_windows(model, known, batch)
        self.names = set(model.param_names)
        """Those of the parameters whose starts are guessed."""
        self.near_priors: Callable[[], ReadyGuess] | None = None
        self.like_terms: list[list[Any]] = []
        """Those that ties or priors may tell apart."""
        self.any_widths: Callable[[], ReadyGuess] | None = None
        """A guess without the limits on their widths, if those tell them apart."""
        self._known, self._chosen = known, chosen
        self.weight = data.point_weights(batch, chosen)
        shaped = [part for part in model._parts() if getattr(part, "shape_at", ())]
        is_uneven = len(shaped) > 1 or any(part.is_decay for part in shaped)
        self.weighs_counts = loss == "poisson" and is_uneven
        """Unweighted, the noise of a strong term would hide a weak one, or a decay's tail."""
        self.ready_for = WEIGHED if self.weighs_counts else loss
        self.is_traced = is_staging() or is_traced(data.x, data.y, self.weight, self.windows)
        self.matched: Any = None if self.is_traced else self._match(chosen)
        if self.matched:
            self.values = self.matched.values
        elif self.is_traced or is_for_card(data.y.size):
            self.values = self._compiled(data, batch, self.weight, self.windows)
        else:
            found = self.searched(np.arange(math.prod(batch)))
            self.values = {k: v.reshape(batch + v.shape[1:]) for k, v in found.items()}

    @property
    def is_constrained(self) -> bool:
        """Whether ties or priors may call for another start."""
        return bool(self.near_priors or self.like_terms)

    def heed(self, priors: dict[Any, tuple[Any, Any]], tied: Collection[str]) -> None:
        """Take note of the `marginals` of priors, and of the names that are tied."""
        if widths := self._telling_widths():
            known = {k: pair for k, pair in self._known.items() if k not in widths}
            given = self.model, self.data, self.batch, known, self.loss, self._chosen
            self.any_widths = partial(ReadyGuess, *given)
        if not (priors or tied or widths):
            return
        unplaced = self.names | {*tied} | widths
        placed = {k: (None, None) for k in self.model.param_names if k not in unplaced}
        self.like_terms = self.model._like_terms(placed)
        if ours := {name: pair for name, pair in priors.items() if name in unplaced}:
            self.near_priors = partial(self._near, ours)

    def _telling_widths(self) -> set[str]:
        """Those of like peaks that are not placed, if they have different limits."""
        centres = {peak.shape_names[0] for _, peak in self.model._peaks()}
        found: set[str] = set()
        for like in self.model._like_terms({k: v for k, v in self.limits.items() if k in centres}):
            widths = [term.shape_names[1:] for term in like if hasattr(term, "placed")]
            if len({tuple(map(self.limits.get, names)) for names in widths}) > 1:
                found.update(*widths)
        return found

    def _near(self, priors: dict[str, tuple[Any, Any]]) -> "ReadyGuess":
        known = dict(self._known)
        for name, pair in priors.items():
            ends = zip(known.get(name, (None, None)), (-np.inf, np.inf), strict=True)
            given = (*pair, *(far if end is None else bare(end) for end, far in ends))
            mean, sd, low, high = (gathered(as_numbers(a, f"The prior of {name}")) for a in given)
            xp = namespace(mean, sd, low, high)
            # What an earlier fit held has no deviation, and gives no prior.
            reach = xp.where(sd > 0, NEAR * sd, np.nan)
            known[name] = tuple(xp.clip(mean + side * reach, low, high) for side in (-1, 1))
        return ReadyGuess(self.model, self.data, self.batch, known, self.loss, self._chosen)

    def _flat(self, array: Array) -> Array:
        """With one axis over the fits."""
        shape = self.batch + array.shape[len(self.batch) :]
        return np.broadcast_to(array, shape).reshape(-1, *shape[len(self.batch) :])

    def _match(self, chosen: Array) -> Any:
        data, count = self.data, math.prod(self.batch)
        is_real = isinstance(data.y, np.ndarray) and data.y.dtype.kind != "c"
        if count < FEWEST_MATCHED or not is_real or resident_leaves(self.weight):
            return None
        x, y, weight = gathered(data.x), self._flat(data.y), self.weight
        if data.per_fit_x:
            rows = jax.tree.map(self._flat, x)
            if not all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(rows)):
                return None
            x = jax.tree.map(lambda leaf: leaf[0], rows)
        if weight is not None:
            is_per_fit = math.prod(weight.shape[: len(self.batch)]) > 1
            weight = self._flat(weight)[: None if is_per_fit else 1]
            weight = np.broadcast_to(weight, (len(weight), *y.shape[1:]))
        fits: Any = slice(None) if np.all(chosen) else np.flatnonzero(chosen)
        weight = weight[fits] if weight is not None and len(weight) > 1 else weight
        y = for_loss(self.ready_for, x, y[fits] * 1.0 if y.dtype.kind != "f" else y[fits])
        if self.weighs_counts and len(y):
            some = y[:: len(y) // SEARCHED_POINTS + 1]
            usual = np.nansum(some, axis=0, dtype=float) / np.isfinite(some).sum(axis=0).clip(1)
            weight = _of_counts(self.model, x, usual[None], weight)
        windows = jax.tree.map(lambda limit: limit.ravel()[fits], self.windows)
        if not len(y) or (found := self.model._match(x, y, weight, self.limits, windows)) is None:
            return None
        values = {}
        for name, value in found.values.items():
            values[name] = np.full(count, value[0])
            values[name][fits] = value
        return found._replace(values={k: v.reshape(self.batch) for k, v in values.items()})

    def _compiled(
        self, data: Observations, batch: tuple[int, ...], weight: Any, windows: Any
    ) -> dict[str, Any]:
        if weight is not None:
            weight = namespace(weight).broadcast_to(weight, data.y.shape)
        guess = partial(_search_one, self.model, self.limits, self.weighs_counts)
        extras = {"weight": weight, "windows": windows}
        return guess_starts(guess, dict, data, batch, ready_for=self.ready_for, extras=extras)

    def searched(self, fits: Array) -> dict[str, Array]:
        """What a search finds for each of these fits, which is what it would for that fit alone."""
        data, axes = self.data, len(self.batch)
        x, *arrays = jax.tree.map(to_host, (data.x, data.y, self.weight, self.windows))

        def rows(fits: Array) -> tuple[Any, ...]:
            def of(array: Array) -> Array:
                whole = np.broadcast_to(array, self.batch + array.shape[axes:])
                return whole[np.unravel_index(fits, self.batch) if axes else None]

            return jax.tree.map(of, x) if data.per_fit_x else x, *jax.tree.map(of, arrays)

        found, points = [], math.prod(data.y.shape[axes:])
        if is_for_card(len(fits) * points):
            own, y, *rest = rows(fits)
            return self._compiled(dataclasses.replace(data, x=own, y=y), fits.shape, *rest)
        for some in np.array_split(fits, math.ceil(len(fits) / (SEARCHED_POINTS // points + 1))):
            own, y, *rest = rows(some)
            y = for_loss(self.ready_for, own, y.astype(np.result_type(y, float)))
            rest[0] = _of_counts(self.model, own, y, rest[0]) if self.weighs_counts else rest[0]
            found.append(
                self.model._search_many(own, y, self.limits, *rest, per_fit_x=data.per_fit_x)
            )
        return {k: np.concatenate([each[k] for each in found]) for k in self.model.param_names}

    def aligned(self, fits: Array) -> dict[str, Array]:
        """The same, with each term named as it is in the rest of the batch."""
        found, template = self.searched(fits), self.matched.template
        return self.model._aligned(found, template, self.limits) if template else found


def _of_counts(model: Any, x: Any, y: Array, weight: Array | None) -> Array:
    """The weights of counts `(B, *points)`. A point's own count would favour the low ones."""
    xp, known = namespace(x, y, weight), y > 0
    mean = xp.where(known, y, 0)
    if y.ndim == 2 and not any(getattr(part, "is_image", False) for part in model._parts()):
        x = jax.tree.leaves(x)[0]
        x = x if x.shape[-1:] == y.shape[1:] else 0
        order = xp.argsort(xp.where(known, x, np.inf), axis=-1, stable=True)
        ordered = xp.take_along_axis(xp.stack([mean, known]), order[None], -1)
        wide, n = xp.pad(ordered, ((0, 0), (0, 0), (NEIGHBOURS,) * 2)), y.shape[1]
        sums, counts = xp.stack([wide[..., i : i + n] for i in range(2 * NEIGHBOURS + 1)]).sum(0)
        mean = xp.take_along_axis(sums / xp.maximum(counts, 1), xp.argsort(order, axis=-1), -1)
    return (1 if weight is None else weight) / xp.sqrt(xp.where(known, mean + 0.5, np.inf))


def _search_one(
    model: Any, limits: Any, weighs_counts: bool, x: Any, y: Any, *, weight: Any, windows: Any
) -> dict[str, Any]:
    weight = _of_counts(model, *unwrap((x, y[None], weight)))[0] if weighs_counts else weight
    return model._search(x, y, limits, weight, windows)


def _limits_and_windows(
    model: Any, known: dict[str, tuple[Any, Any]], batch: tuple[int, ...]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The limits that hold for every fit; and each fit's own, on shape parameters."""
    shapes = {name for part in model._parts() for name in getattr(part, "shape_names", ())}
    limits: dict[str, Any] = {}
    windows = {}
    for name, pair in known.items():
        low, high = (
            far if a is None else bare(a) for a, far in zip(pair, (-np.inf, np.inf), strict=True)
        )
        if isinstance(low, Real) and isinstance(high, Real):
            limits[name] = float(low), float(high)
            continue
        low, high = (gathered(as_numbers(limit, f"The limits of {name}")) for limit in (low, high))
        if not {low.shape, high.shape} <= {(), batch}:
            continue
        xp = namespace(low, high)
        low, high = xp.where(low == low, low, -np.inf), xp.where(high == high, high, np.inf)
        is_shape = name in shapes
        if xp is np:
            limits[name] = float(low.min()), float(high.max())
        elif is_shape:
            limits[name] = None, None
        if is_shape and (xp is not np or low.shape or high.shape):
            windows[name] = xp.broadcast_to(low, batch), xp.broadcast_to(high, batch)
    return limits, windows
