"""A model seen through an instrument: the mean of its copies, delayed as the response says.

The response is interpolated between its samples, as `quadrature` has it. A decay jumps from zero
where its copy begins; on the data's own even x that is at a sample, so each step has a Gauss rule.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.models.base import Model
from jaxlsq.models.combined import Sum
from jaxlsq.models.curve import Axis, Curve, Hints, Values, least, picked, total
from jaxlsq.models.curves import Constant, Exponential, Line
from jaxlsq.models.quadrature import (
    GAUSS,
    HERMITE,
    STENCIL,
    gentle_slopes,
    lagrange,
    missed,
    parts_for,
    refined,
    support,
)
from jaxlsq.models.ready import Ready, grid
from jaxlsq.models.wrapped import Wrapped
from jaxlsq.portable import flow, xp
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.tracing.numpy_tracer import unwrap

NODES = 24
"""The search takes the response as so many pulses of equal area."""
FEW_ENTRIES = 2**16
"""Up to so many values, NumPy takes all the pulses at once: its calls cost more than their work."""
UNEVEN = 0.1
"""In steps: how far an even x may be off, as one that was rounded for a file is."""
UNCHANGED = (Constant, Line)
"""By a response that is centred."""
OWN_X = "Give the response with its own x, as convolved((x, response)); the model then takes any x."


@dataclass(frozen=True, eq=False)
class Response:
    x: Array | None
    """Rising; None if it is the data's."""
    weights: Array
    """Each sample's share of the area."""

    @classmethod
    def of(cls, given: Any) -> "Response":
        is_pair = isinstance(given, tuple | list) and len(given) == 2 and np.ndim(given[0]) > 0
        x, values = (as_numbers(a, "The response") for a in (given if is_pair else (0, given)))
        if values.ndim != 1 or len(values) < 2 or (is_pair and x.shape != values.shape):
            raise ValueError(
                "The response must be one curve of two points or more, or a pair (x, values) of "
                f"one length, not of shape {(x.shape, values.shape) if is_pair else values.shape}."
            )
        if "c" in (x.dtype.kind, values.dtype.kind):
            raise TypeError("The response must be real.")
        for each in (x, values):
            if not is_traced(each) and (bad := ~np.isfinite(each)).any():
                raise ValueError(f"The response is not finite at {first_position(bad)}.")
        if is_pair:
            order = namespace(x).argsort(x)
            x, values = x[order], values[order]
            if not (is_traced(x) or np.diff(x).all()):
                raise ValueError("The x of the response repeats a value.")
            values = values * namespace(x).gradient(x)
        if not (is_traced(values) or values.sum() > 0):
            raise ValueError("The response must have a positive sum.")
        return cls(x if is_pair else None, values / values.sum())

    @property
    def places(self) -> Array:
        """Its x; or, if that is the data's, the numbers of the points."""
        return np.arange(float(len(self.weights))) if self.x is None else self.x

    @property
    def centroid(self) -> Array:
        return (self.places * self.weights).sum()

    @property
    def pulses(self) -> tuple[Array, Array]:
        """`(NODES,)`: the place and the width of each equal part of the area."""
        on, places = namespace(self.places, self.weights), self.places
        steps, shares = on.gradient(places), on.cumsum(on.maximum(self.weights, 0))
        edges = on.append(places[0] - steps[0] / 2, places + steps / 2)
        marks = np.linspace(0.002, 0.998, 2 * NODES + 1)
        found = on.interp(marks, on.append(0, shares / shares[-1]), edges)
        return found[1::2], on.diff(found[::2])

    def delayed(self, steps: Array) -> Array:
        """The weights, by cubic interpolation."""
        values = namespace(self.weights).pad(self.weights, 2)
        slopes = gentle_slopes(values)
        whole = xp.floor(-steps)
        t, first = -steps - whole, np.arange(2, len(values) - 2) + whole.astype(int)
        i = xp.clip(first, 0, len(values) - 2)
        (a, b), (left, right) = ([xp.asarray(v)[i], xp.asarray(v[1:])[i]] for v in (values, slopes))
        return (1 - t) ** 2 * (a + t * (2 * a + left)) + t**2 * (b + (1 - t) * (2 * b - right))

    def on(self, axis: Axis) -> tuple[Array, Array]:
        """`(B, 1)`: the x of a place of zero, and the length of a unit of `places`."""
        if self.x is not None:
            return 0 * axis.low, 1 + 0 * axis.low
        first, last = axis.order[:, :1], picked(axis.order, xp.maximum(total(axis.used) - 1, 0))
        step = axis.span / xp.where(last == first, 1, last - first).astype(axis.span.dtype)
        return axis.low - step * first, step

    def step_of(self, x: Array, *, must_rise: bool, batch_axes: int = 0) -> Array:
        """That of the data's x; NaN if it is traced, and proves to be uneven."""
        if (shape := x.shape[batch_axes:]) != self.weights.shape:
            raise ValueError(
                f"The response has {len(self.weights)} points, and x has shape {shape}. {OWN_X}"
            )
        step = (x[..., -1:] - x[..., :1]) / (shape[0] - 1)
        is_even = abs(x - x[..., :1] - step * self.places) < UNEVEN * (
            step if must_rise else abs(step)
        )
        if not (is_traced(is_even) or is_even.all()):
            raise ValueError(f"x must {'rise' if must_rise else 'go'} in even steps. {OWN_X}")
        return namespace(is_even).where(is_even.all(), step[..., 0], np.nan)


@dataclass(frozen=True, repr=False)
class Delay(Ready):
    """For the search, the instrument is one more part, whose shape is the shift."""

    response: Any = None
    one_amplitude = False

    @property
    def shape_at(self) -> tuple[int, ...]:  # type: ignore[override]
        return (0,) * len(self.names)

    def blur(self, axis: Axis) -> Array:
        """Twice the distance between the quartiles, which is about the full width."""
        places = self.response.pulses[0]
        return 2 * abs(self.response.on(axis)[1]) * (places[3 * NODES // 4] - places[NODES // 4])

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        return [(-curve.axis.span / 2, curve.axis.span / 2)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """Within a few widths of the response; and that which takes it to the data's top."""
        (zero, unit), places = self.response.on(curve.axis), self.response.pulses[0]
        width = curve.axis.blur / 2
        top = least(curve.axis.x, curve.y >= -least(-curve.y, curve.axis.used, 0), np.inf)
        far = top - zero - unit * places[NODES // 2] - width * np.array([0, 1])
        return grid(xp.hstack([width * np.array([0, -0.5, 0.5, -1.5, 1.5]), far]))


@dataclass(frozen=True, repr=False)
class Convolved(Model):
    model: Model
    response: Response
    shift: str | None
    """The name of that parameter, if it is one."""
    causal: bool = True

    def __post_init__(self) -> None:
        parts = self.model._parts()
        if any(isinstance(part, Delay) for part in parts):
            raise ValueError("The model is convolved already; convolve the two responses instead.")
        if self.shift in self.model.param_names:
            raise ValueError(f"The model has a parameter {self.shift}; give the model a prefix.")
        if self.shift and not any(map(self._begins, self.model._terms())):
            raise ValueError("shift is for a decay. A peak or a step moves with its own center.")

    @property
    def __name__(self) -> str:
        name = self.model.__name__
        return f"convolved ({name})" if " " in name else f"convolved {name}"

    @property
    def param_names(self) -> tuple[str, ...]:
        return self.model.param_names + self._delay.names

    @property
    def natural_bounds(self) -> dict[str, tuple[float | None, float | None]]:
        return self.model.natural_bounds

    def prefixed(self, prefix: str) -> Self:
        shift = self.shift and prefix + self.shift
        return replace(self, model=self.model.prefixed(prefix), shift=shift)

    @property
    def components(self) -> Callable[..., dict[str, Array]]:
        if not isinstance(self.model, Sum):
            raise AttributeError("Only a sum has components.")
        return self._components

    def _snapshot(self, copy: Callable[[Any], Any]) -> Self:
        inner: Any = self.model
        return replace(self, model=inner._snapshot(copy) if hasattr(inner, "_snapshot") else inner)

    def _begins(self, term: Model) -> bool:
        """Whether it is zero before x = 0."""
        return self.causal and any(isinstance(p, Wrapped) or p.is_decay for p in term._parts())

    def _check_x(self, x: Any, batch_axes: int) -> None:
        (x,) = self._delay.coordinates(x)
        if self.response.x is None:
            must_rise = any(map(self._begins, self.model._terms()))
            self.response.step_of(x, must_rise=must_rise, batch_axes=batch_axes)

    # Values.

    def _evaluate(self, x: Any, values: Values) -> Array:
        (x,) = self._delay.coordinates(unwrap(x))
        x, shift = namespace(x).asarray(x), unwrap(values[self.shift]) if self.shift else None
        found, decays, others = 0.0, list[Model](), list[Model]()
        for term in self.model._terms():
            if type(term) in UNCHANGED:
                found = found + term._evaluate(x, values)
            else:
                (decays if self._begins(term) else others).append(term)
        is_own = self.response.x is None
        if decays:
            found = found + (self._decays if is_own else self._decays_anywhere)(
                decays, x, values, shift
            )
        if others:
            found = found + (self._broadened if is_own else self._broadened_anywhere)(
                others, x, values
            )
        return found

    def _broadened(self, terms: list[Any], x: Array, values: Values) -> Array:
        """The interpolation is linear, so it can smooth the model and leave one convolution."""
        response, count = self.response, len(self.response.weights)
        step, used = response.step_of(x, must_rise=False), support(response.weights)
        parts = parts_for(response.weights)
        within = (np.arange(parts) + 0.5) / parts
        whole = np.arange(STENCIL[0] - used.stop, count - used.start + STENCIL[-1] - 1)
        lags = np.add.outer(whole, within).ravel()
        zero = x[0] + step * response.centroid
        fine = sampled = _sum(terms, zero + step * lags, values)
        for peak in filter(_is_peak, terms):
            place = (unwrap(values[peak.names[1]]) - zero) / step * parts
            for beside, lack in missed(peak, values, step / parts, 0.5 - place).items():
                fine = fine + lack * xp.maximum(1 - abs(lags * parts - place - beside), 0)
        smooth = xp.convolve(fine, lagrange(within)[::-1].ravel() / parts, "valid")[::parts]
        return self._unsigned(xp.convolve(smooth, response.weights[used], "valid"), sampled.min())

    def _broadened_anywhere(self, terms: list[Any], x: Array, values: Values) -> Array:
        places, weights = refined(self.response.x, self.response.weights)
        on, x = namespace(places), x + self.response.centroid
        sampled = _sum(terms, x[..., None] - places, values)
        found = (sampled * weights).sum(axis=-1)
        for peak in filter(_is_peak, terms):
            step, numbers = on.gradient(places)[weights.argmax()], np.arange(len(places)) * 1.0
            offset = xp.interp(x - unwrap(values[peak.names[1]]), places, numbers, -1, len(places))
            for beside, lack in missed(peak, values, step, offset).items():
                found = found + lack * xp.interp(offset - beside, numbers, weights, 0, 0)
        return self._unsigned(found, sampled.min(axis=-1))

    def _decays_anywhere(
        self, terms: list[Any], x: Array, values: Values, shift: Array | None
    ) -> Array:
        """By the middle of the part of each step that comes after the decay's start."""
        places, weights = refined(self.response.x, self.response.weights)
        steps = namespace(places).gradient(places)
        lags = x[..., None] - places - (0 if shift is None else shift)
        share = xp.clip(lags / steps + 0.5, 0, 1)
        sampled = _sum(terms, xp.where(share > 0, lags + (1 - share) * steps / 2, steps), values)
        return self._unsigned((sampled * share * weights).sum(axis=-1), sampled.min(axis=-1))

    def _unsigned(self, found: Array, least: Array) -> Array:
        """Interpolation may dip below zero in a far tail, which a mean of counts must not."""
        return xp.where((found < 0) & (least >= 0) & (self.response.weights.min() >= 0), 0, found)

    def _decays(self, terms: list[Any], x: Array, values: Values, shift: Array | None) -> Array:
        response, weights = self.response, self.response.weights
        step, count, found = response.step_of(x, must_rise=True), len(weights), 0.0
        weights = weights if shift is None else response.delayed(shift / step)
        slopes = gentle_slopes(weights)
        if rest := [term for term in terms if type(term) is not Exponential]:
            decay = _sum(rest, step * (response.places[:, None] + GAUSS), values)
            shares = [(decay * row).sum(axis=-1) for row in HERMITE]
            for each, now, before in ((weights, *shares[:2]), (slopes, *shares[2:])):
                found = found + xp.convolve(now + _late(before), each)[:count]
        ends = weights, _late(weights), slopes, _late(slopes)
        for term in terms:
            if type(term) is Exponential:
                amplitude, rate = (unwrap(values[name]) for name in term.names)
                decay = amplitude * xp.exp(-rate * step * GAUSS)
                gain = sum(
                    (decay * row).sum() * end for row, end in zip(HERMITE, ends, strict=True)
                )
                found = found + _decayed(gain, xp.exp(-rate * step))
        return found

    # The search.

    @cached_property
    def _delay(self) -> Delay:
        names = (self.shift,) if self.shift else ()
        return Delay(self.__name__, names, response=self.response)

    def _parts(self) -> tuple[Any, ...]:
        return (*self.model._parts(), self._delay)

    def _terms(self) -> tuple[Any, ...]:
        each = self.model._terms()
        return tuple(
            replace(self, model=t, shift=(self._begins(t) and self.shift) or None) for t in each
        )

    def _kinds(self) -> list[tuple[Any, Any]]:
        seen = self.response, self.shift, self.causal
        return [((kind, seen), term) for kind, term in self.model._kinds()]

    @property
    def _has_scale(self) -> bool:
        return self.model._has_scale

    def _seen(self, term: Model, curve: Curve) -> Curve:
        """A decay's x is the time since it began."""
        axis = curve.axis
        since = axis._replace(x=axis.x - axis.low, low=0 * axis.low, high=axis.span)
        return replace(curve, axes=(since,)) if self._begins(term) else curve

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        return [c for term in self.model._terms() for c in self._of_term(term, curve, shape)]

    def _of_term(self, term: Model, curve: Curve, shape: Values) -> list[Array]:
        if type(term) in UNCHANGED:
            return term._columns(curve, shape)
        unit, seen = self.response.on(curve.axis)[1], self._seen(term, curve)
        begins, shift = self._begins(term), xp.nan_to_num(shape[self.shift]) if self.shift else 0

        def at(x: Array, used: Array = seen.axis.used) -> list[Array]:
            functions = {
                id(part): part._at_start(x, x.shape, curve.limits, per_fit_x=False) + 0 * x
                for part in term._parts()
                if isinstance(part, Wrapped)
            }
            axes = (seen.axis._replace(x=x, used=used),)
            return term._columns(replace(seen, axes=axes, functions=functions), shape)

        if begins and self.response.x is None:
            # The rise is too steep for pulses to stand for, and an FFT's rounding does no harm.
            places = np.arange(n := curve.y.shape[1], dtype=curve.y.dtype)
            weights = self.response.delayed(shift / unit) if self.shift else self.response.weights
            response = xp.fft.rfft(xp.asarray(weights, places.dtype), 2 * n)
            decays = (c * _gregory(n).astype(c.dtype) for c in at(abs(unit) * places, np.True_))
            return [xp.fft.irfft(xp.fft.rfft(c, 2 * n) * response)[..., :n] for c in decays]

        def delayed(place: Array, width: Array) -> list[Array]:
            if not begins:
                return at(curve.axis.x - unit * (place - self.response.centroid))
            lag = curve.axis.x - shift - place
            return [c * xp.clip(lag / width + 0.5, 0, 1) for c in at(xp.maximum(lag, 0))]

        pulses = [xp.asarray(a, curve.y.dtype) for a in self.response.pulses]
        if is_staging():
            return [column.mean(axis=0) for column in jax.vmap(delayed)(*pulses)]
        if _is_peak(term):
            centre = np.asarray(shape[term.param_names[-2]])
            if centre.size * curve.y.shape[1] * NODES <= FEW_ENTRIES:
                at_once = (a.reshape(-1, *(1,) * max(centre.ndim, 2)) for a in pulses)
                return [column.mean(axis=0) for column in delayed(*at_once)]
        sums: Any = None
        for pulse in zip(*pulses, strict=True):
            sums = [*map(np.add, sums, delayed(*pulse))] if sums else delayed(*pulse)
        return [each / NODES for each in sums]

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        lead, rest = weights[0].shape, 1.0
        values = {name: xp.broadcast_to(shape[name], lead) for name in self._delay.names}
        for term in (terms := self.model._terms()):
            count = len(self._of_term(term, curve, shape)) if len(terms) > 1 else len(weights)
            found, rest = term._assign(self._seen(term, curve), shape, weights[:count])
            values, weights = values | found, weights[count:]
        return values, rest if len(terms) == 1 else 1.0


def check_new_x(model: Any, old: Any, new: Any) -> None:
    """A response that has no x of its own would move and stretch with any other of that length."""
    parts = model._parts() if isinstance(model, Model) else ()
    if is_traced(old, new) or not any(isinstance(p, Delay) and p.response.x is None for p in parts):
        return
    for a, b in zip(*map(jax.tree.leaves, (old, new)), strict=False):
        if a.shape == b.shape and abs(a - b).max() > UNEVEN * np.ptp(a) / a.shape[-1]:
            raise ValueError(f"The response is on the x of the data, and this is another. {OWN_X}")


def _sum(terms: list[Model], x: Array, values: Values) -> Array:
    return xp.broadcast_to(sum(term._evaluate(x, values) for term in terms), x.shape)


def _is_peak(term: Model) -> bool:
    return hasattr(term, "placed")


def _late(values: Array) -> Array:
    """By one step."""
    return namespace(values).pad(values[:-1], (1, 0))


def _gregory(count: int) -> Array:
    """The weights of his rule, which is near enough for a start."""
    return np.r_[5 / 12, 13 / 12, np.ones(count - 2)]


def _decayed(weights: Array, factor: Array) -> Array:
    """Σ weights[j] factor^(i - j) over j ≤ i, in time linear in the points."""
    if not is_staging():
        from scipy.signal import lfilter

        return lfilter([1], [1, -factor], weights)

    def step(last: Array, weight: Array) -> tuple[Array, Array]:
        return (now := last * factor + weight), now

    return flow.scan(step, 0 * factor, jnp.asarray(weights, factor.dtype))[1]
