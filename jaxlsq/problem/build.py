"""A user's call becomes a `Problem`, and a `Setup` that remembers how to read its solution."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace, private_copy
from jaxlsq.devices import WORTH_KEEPING, gathered, home_of, mesh_of, resident_leaves
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.problem import axes, constraints, orthogonal, parameters
from jaxlsq.problem.carried import plain
from jaxlsq.problem.data import as_it_is, as_numbers, first_position, is_narrow
from jaxlsq.problem.guesses import guess_starts
from jaxlsq.problem.model import Model
from jaxlsq.problem.observations import (
    Observations,
    Outputs,
    as_x,
    check_indexes,
    flat_x,
    map_arrays,
    whitener,
)
from jaxlsq.problem.options import Request
from jaxlsq.problem.priors import prior_rows
from jaxlsq.problem.problem import Data, Form, Problem
from jaxlsq.problem.ready import ReadyGuess
from jaxlsq.problem.signature import Signature, as_value, check_names
from jaxlsq.tracing.blackbox import Blackbox
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.trace import Traced

_BY_FIT = ("mask", "fixed", "bounds", "loss_scale", "priors")


class Setup(NamedTuple):
    """A problem, with what is needed to trace its model again and to name its parts."""

    problem: Problem
    model: Model
    x: Any
    """What is common to the fits: x, or the `args` of `least_squares`."""
    own: dict[str, Any]
    """What is not: `"x"` and `"fixed"`, with a flat axis over the fits in front."""
    outputs: Outputs
    batch: tuple[int, ...]
    mask: Array | None
    """`(B,)`."""
    shared: tuple[int, ...] = ()
    """The positions, among the free parameters, of those common to all fits."""
    needs_check: bool = False
    per_fit_names: frozenset[str] = frozenset()
    """Those in `p0` and `fixed` that had a value for each fit."""
    guess: ReadyGuess | None = None
    """That which found the starts, if it did so for the batch as a whole."""
    clusters: Array | None = None
    """`(B or 1, n)`: the number of each point's cluster, if the errors are to allow for them."""
    has_sigma: bool = False
    """Whether the weights came from standard deviations, which a plot can show."""


@dataclass(frozen=True)
class _Bound:
    """One reading of the call: the batch shape, and which values have it."""

    batch: tuple[int, ...]
    model: Model
    start: Array
    guessed: frozenset[str]
    own: dict[str, Any]
    traced: Traced

    @cached_property
    def outputs(self) -> Outputs:
        return Outputs.of(self.traced.out_tree, self.traced.program.output_types)


class _RowsOfOneArrayError(Exception):
    """y is a tuple, but the model returns one array."""


def curve_problem(model: Any, x: Any, y: Any, p0: Any, request: Request, *, batched: bool) -> Setup:
    """The problem of `fit` or, if `batched`, of `fit_many`."""
    if isinstance(x, axes.Marked):
        x, request = x.value, dataclasses.replace(request, per_fit_x=x.is_per_fit and batched)
    asked, request = request, constraints.with_entries_held(request, Signature.of(model).declared)
    by_name = {"p0": p0} if isinstance(p0, Mapping) else {}
    others = {name: getattr(request, name) for name in _BY_FIT} | by_name if batched else {}
    check_indexes(
        batched,
        x=x,
        y=y,
        sigma=request.sigma,
        weights=request.weights,
        sigma_x=request.sigma_x,
        groups=request.groups,
        **others,
    )
    # What is lazy or on disk is read once.
    x, y = map_arrays(plain, x, "x"), map_arrays(plain, y, "y")
    large = [a for a in resident_leaves([y, x]) if batched or a.size > WORTH_KEEPING]
    home = home_of(large) if request.can_leave_data and not isinstance(model, Blackbox) else None
    if request.starts and mesh_of(large):
        home = None
    if batched and not request.traced and is_narrow(y):
        numbers = as_it_is(y, home=home)
    else:
        numbers = map_arrays(partial(as_numbers, home=home), y, "y")
    if numbers is None or not all(leaf.size for leaf in jax.tree.leaves(numbers)):
        raise ValueError("y is empty: there is nothing to fit.")
    if batched and isinstance(y, list) and isinstance(numbers, tuple):
        raise ValueError("The curves in y differ in length. Pad them with NaN, or use fit_groups.")
    data = Observations(
        x, y, as_x(x, per_fit=request.per_fit_x, home=home), numbers, request.sigma,
        request.weights, request.per_fit_x, request.missing, home,
    )  # fmt: skip
    errors: list[Exception] = []
    longest = max((leaf.shape for leaf in jax.tree.leaves(numbers)), key=len)
    signature, held = Signature.of(model), {**request.fixed, **request.tied}
    start = {} if p0 is None or callable(p0) else signature.name_values(axes.bare(p0), held)
    if isinstance(p0, axes.Marked):
        start = {name: axes.Marked(value, p0.is_per_fit) for name, value in start.items()}
    guesses = cache(partial(_guessed, model, data, p0, start, request))

    def attempt(batch: tuple[int, ...], own: frozenset[str]) -> tuple[_Bound, frozenset[str]]:
        bound = _bind_curve(model, data, start, guesses(batch)[:2], request, batch, own)
        if not (wrong := bound.outputs.mismatch(numbers, len(batch))):
            return bound, own
        is_one_array = jax.tree_util.treedef_is_leaf(bound.outputs.tree)
        if type(y) is tuple and is_one_array and len(set(map(np.shape, y))) == 1:
            raise _RowsOfOneArrayError
        if batched and not request.per_fit_x and not bound.outputs.mismatch(numbers, 0):
            wrong += " If each fit has its own x, pass per_fit_x=True; for one curve, use fit."
        raise ValueError(wrong)

    for batch in batch_shapes(longest, request.mask) if batched else [()]:
        size = sum(leaf.size * (1 + (leaf.dtype.kind == "c")) for leaf in jax.tree.leaves(numbers))
        try:
            bound, own = axes.decide(
                start, request.fixed, batch, size // math.prod(batch), partial(attempt, batch)
            )
        except _RowsOfOneArrayError:
            return curve_problem(model, x, list(y), p0, asked, batched=batched)
        except axes.AmbiguousError:
            raise
        except axes.REJECTIONS as error:
            errors.append(error)
        else:
            return _finish(bound, data, request)._replace(
                per_fit_names=own, guess=guesses(batch)[2]
            )
    for name, value in p0.items() if batched and isinstance(p0, Mapping) else ():
        if (shape := getattr(value, "shape", ())) and shape != longest[: len(shape)]:
            errors[0].add_note(
                f"p0 of {name} has shape {shape}, so it was taken as one array for all fits. A "
                "value for each fit must begin with the batch axes of y."
            )
    raise errors[0]


def batch_shapes(shape: tuple[int, ...], mask: Any) -> Iterator[tuple[int, ...]]:
    """The shapes that the batch could have, likeliest first; the model's output decides."""
    if len(shape) < 2:
        raise ValueError(
            f"y has shape {shape}, with no batch axis in front. For one curve, use fit."
        )
    shapes = [shape[:count] for count in range(len(shape) - 1, 0, -1)]
    if mask is not None and np.shape(mask) not in shapes:
        raise ValueError(
            f"mask has shape {np.shape(mask)}, but must have the batch axes of y {shape}, with "
            "True for each curve to fit. To leave out single points, make them NaN."
        )
    return iter(shapes if mask is None else [np.shape(mask)])


def _guessed(
    function: Any,
    data: Observations,
    p0: Any,
    start: dict[str, Any],
    request: Request,
    batch: tuple[int, ...],
) -> tuple[dict[str, Any], bool, ReadyGuess | None]:
    """The starts that were not given, whether each fit has its own, and what is to check them."""
    signature, held = Signature.of(function), {**request.fixed, **request.tied}

    def name(values: Any) -> dict[str, Any]:
        return {k: as_value(v) for k, v in signature.name_values(values, held).items()}

    if callable(p0):
        return guess_starts(p0, name, data, batch), True, None
    if not (hasattr(function, "guess") and set(signature.required) - {*start, *held}):
        return signature.default_start() if p0 is None else {}, False, None
    if not hasattr(function, "prefixed"):
        return guess_starts(function.guess, name, data, batch, ready_for=request.loss), True, None
    bounds, mask = (
        request.bounds if isinstance(request.bounds, Mapping) else {},
        _as_mask(request.mask),
    )
    known = {k: tuple(v) for k, v in bounds.items() if isinstance(v, tuple | list) and len(v) == 2}
    known |= {k: (v, v) for k, v in (start | request.fixed).items() if v is not None}
    ready = ReadyGuess(
        function, data, batch, known, request.loss, np.True_ if mask is None else mask
    )
    ready.names -= {*start, *held}
    return name(ready.values), True, ready if ready.matched else None


def _bind_curve(
    function: Any,
    data: Observations,
    start: dict[str, Any],
    guesses: tuple[dict[str, Any], bool],
    request: Request,
    batch: tuple[int, ...],
    per_fit: frozenset[str],
) -> _Bound:
    signature, held = Signature.of(function), {**request.fixed, **request.tied}
    own = {"x": flat_x(data.x, batch)} if data.per_fit_x else {}
    start = {k: as_value(axes.bare(v)) for k, v in start.items()}
    fixed = {k: as_value(gathered(axes.bare(v))) for k, v in request.fixed.items()}
    guessed = {k: v for k, v in guesses[0].items() if k not in start}
    leads = dict.fromkeys(guessed, batch if guesses[1] else ())
    examples = {}
    if request.lengths is not None:
        own["length"] = request.lengths
        for length, fit in zip(*np.unique(request.lengths, return_index=True), strict=True):
            examples[int(length)] = jax.tree.map(itemgetter((fit, slice(length))), own["x"])
    names, helpers = constraints.names_of(signature, guessed | start, request)
    for k in start | fixed:
        leads[k] = batch if k in per_fit else ()
    one = {k: parameters.one_fit(v, leads[k]) for k, v in (guessed | start).items()}
    # A tracer is carried as data, so that a result can outlive the trace.
    own_fixed = {
        k: v if axes.has_batch_axes(v, leads[k]) else jnp.broadcast_to(v, batch + v.shape)
        for k, v in fixed.items()
        if axes.has_batch_axes(v, leads[k]) or isinstance(v, jax.core.Tracer)
    }
    count = math.prod(batch)
    own["fixed"] = {
        k: (private_copy(v) if isinstance(v, np.ndarray) else v).reshape(
            count, *v.shape[len(batch) :]
        )
        for k, v in own_fixed.items()
    }
    free = [name for name in names if name not in held]
    model = Model(
        function,
        signature,
        Layout.split({name: one[name] for name in free})[0],
        tuple(names),
        {k: v for k, v in fixed.items() if k not in own_fixed},
        request.tied,
        jax.tree.structure(data.y),
        examples,
        helpers,
    )
    constraints.check_ties(model, one, fixed, own["fixed"], request)
    start = {name: start[name] if name in start else guessed[name] for name in free}
    x = None if data.per_fit_x else data.x
    if request.sigma_x is not None:
        mask = _as_mask(request.mask)
        points = orthogonal.measured(
            data, request.sigma_x, batch, np.True_ if mask is None else mask
        )
        model = dataclasses.replace(
            model,
            uncertain=orthogonal.uncertain_part(data.x, request.sigma_x)[0],
            gives="values to differentiate twice" if request.traced else "values",
        )
        first = parameters.flat_start(start, model.free, batch)[0]
        constraints.check_pointwise(model, own, x, first, request.traced)
        own["measured"] = points
    return _trace(model, start, frozenset(guessed), own, x, batch, request)


def _trace(
    model: Model,
    start: Any,
    guessed: frozenset[str],
    own: dict[str, Any],
    x: Any,
    batch: tuple[int, ...],
    request: Request,
) -> _Bound:
    for name, value in start.items() if model.free.keys else ():
        if isinstance(value, str) or (value is None and model.signature):
            raise TypeError(f"p0 of {name} is {value!r}; starts must be numbers.")
    if not model.free.size:
        raise ValueError("There is no parameter to fit: p0 is empty, or all are fixed or tied.")
    flat = parameters.flat_start(start, model.free, batch)
    return _Bound(batch, model, flat, guessed, own, model.trace(own, x, flat[0], request.traced))


def residual_problem(function: Any, p0: Any, args: Any, request: Request) -> Setup:
    """The problem of `least_squares`."""
    if not callable(function):
        raise TypeError(f"residual must be a function (p, *args), not {function!r:.60}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as args=(data,), not {type(args).__name__}.")
    # Without names, every key of `fixed` is that of an entry.
    whole = [*p0] if type(p0) is dict else []
    request = constraints.with_entries_held(request, whole, fixed=request.fixed.keys() - whole)
    fixed, names = {name: axes.bare(value) for name, value in request.fixed.items()}, None
    if type(p0) is dict:
        p0 = {name: as_value(value) for name, value in p0.items()}
        tied = (name for name in request.tied if not constraints.is_entry(name, whole))
        names = tuple(dict.fromkeys([*p0, *tied]))
        p0 = {name: p0[name] for name in p0 if name not in fixed and name not in request.tied}
    elif request.tied:
        raise ValueError("tied needs p0 to be a dict, so that parameters have names.")
    model = Model(function, None, Layout.split(p0)[0], names, fixed, request.tied, None)
    constraints.check_ties(model, p0, fixed, {}, request)
    bound = _trace(model, p0, frozenset(), {}, args, (), request)
    if not bound.outputs.size:
        raise ValueError("The residual function returns nothing: there is nothing to fit.")
    zeros = bound.outputs.unflatten(np.zeros(bound.outputs.size))
    data = Observations(None, zeros, None, zeros, request.sigma, request.weights, False, "omit")
    return _finish(bound, data, request)._replace(x=args)


def _finish(bound: _Bound, given: Observations, request: Request) -> Setup:
    batch, model, layout = bound.batch, bound.model, bound.model.free
    count, dtype = math.prod(batch), float_type()
    mask = _as_mask(request.mask)
    chosen = np.True_ if mask is None else mask
    y, weight = given.flatten(bound.outputs, batch, chosen)
    shared, held = _shared_positions(model, request.shared), {*request.fixed, *request.tied}
    prior = prior_rows(request.priors, layout, held, batch, shared)
    priors, has_y = 0 if prior is None else prior.shape[1], model.signature is not None
    options = request.options(layout, batched=bool(batch), has_y=has_y, priors=priors)
    if isinstance(options.loss, Likelihood):
        _check_possible(options.loss, y, weight, bound.outputs, batch, chosen)
    if options.loss == "poisson":
        _check_counts(y, request, bound.outputs, batch)

    limits = parameters.flat_bounds(_bounds_of_free(model, request.bounds), layout, batch)
    guessed = np.zeros(layout.size, bool)
    if bound.guessed:
        flags = {
            k: jax.tree.map(lambda a, k=k: np.full(np.shape(a), k in bound.guessed), v)
            for k, v in layout.unflatten(guessed).items()
        }
        guessed = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(list(flags.values()))])
    start = parameters.within_bounds(bound.start, limits, guessed, layout, batch, chosen)
    if options.has_y and not (request.is_part or is_traced(y, weight, limits)):
        points = bound.outputs.size if batch else ((y == y) & (weight != 0)).sum()
        size = (limits[0] < limits[1]).sum(axis=1).min() - len(shared) - priors
        _check_enough(int(points), int(size), batch)

    scale = _loss_scale(request.loss_scale, batch)
    if request.y_cov is not None and (given.sigma is not None or given.weights is not None):
        raise ValueError("Give y_cov, sigma or weights, but only one of them.")
    white = None if request.y_cov is None else whitener(request.y_cov, y)
    lower, upper = (limit if len(limit) > 1 else limit[0] for limit in limits)
    data = Data(
        y,
        weight,
        lower,
        upper,
        scale.reshape(-1) if scale.shape else scale,
        bound.traced.inputs,
        white,
        prior if prior is None or len(prior) > 1 else prior[0],
    )
    per_fit = Data(
        True, weight.ndim == 2, lower.ndim == 2, upper.ndim == 2, bool(scale.shape),
        bound.traced.per_fit, None if white is None else False,
        None if prior is None else len(prior) > 1,
    )  # fmt: skip
    if dtype != np.float64:
        data, start = jax.tree.map(lambda a: _in_precision(a, dtype), (data, start))
    if len(start) != count:
        start = namespace(start).broadcast_to(start, (count, layout.size))
    problem = Problem(Form(bound.traced.program, per_fit, options), data, start)
    x = None if given.per_fit_x else given.x
    return Setup(
        problem,
        model,
        x,
        bound.own,
        bound.outputs,
        batch,
        None if mask is None else mask.reshape(-1),
        shared,
        bound.traced.needs_check,
        has_sigma=given.sigma is not None,
        clusters=None if request.groups is None else _clusters(request.groups, given.y, batch),
    )


def _loss_scale(given: Any, batch: tuple[int, ...]) -> Array:
    if given is None:
        return np.array(1.0)
    scale = as_numbers(given, "loss_scale")
    if scale.shape in ((), batch) and (is_traced(scale) or ((scale > 0) & (scale < np.inf)).all()):
        return scale.copy()
    raise ValueError(f"loss_scale={given!r} must be one positive number, or one for each fit.")


def _shared_positions(model: Model, shared: Any) -> tuple[int, ...]:
    if not shared:
        return ()
    names = [shared] if isinstance(shared, str) else list(shared)
    check_names("shared", names, model.free.keys or (), "free parameters")
    numbered = model.free.unflatten(np.arange(model.free.size))
    leaves = Layout.split([numbered[name] for name in names])[1]
    return tuple(map(int, np.unique(np.concatenate([np.ravel(leaf) for leaf in leaves]))))


def _in_precision(array: Array, dtype: np.dtype) -> Array:
    is_host_float = isinstance(array, np.ndarray | np.generic) and array.dtype == np.float64
    return np.asarray(array, dtype) if is_host_float else array


def _as_mask(mask: Any) -> Array | None:
    if mask is None:
        return None
    if is_traced(mask):
        return mask.astype(bool)
    numbers = as_numbers(mask, "mask")
    if (odd := (numbers != 0) & (numbers != 1)).any():
        raise ValueError(
            f"mask must be True or False, but is {numbers[odd][0]} at {first_position(odd)}."
        )
    return numbers == 1


def _bounds_of_free(model: Model, bounds: Any) -> Any:
    """The user's bounds over the model's own, less those of parameters that are not fitted."""
    if model.signature and not isinstance(bounds, Mapping | None):
        raise TypeError(f"bounds must be a dict, such as {{'k': (0, None)}}, not {bounds!r:.60}.")
    if not isinstance(bounds, Mapping | None):
        return tuple(bounds)
    bounds = bounds or {}
    for name in bounds.keys() & model.tied.keys() - {*model.tied_entries}:
        raise ValueError(f"{name} is tied, so it cannot have bounds. Bound what it is tied to.")
    for name in bounds.keys() & model.fixed.keys():
        value, (low, high) = model.fixed[name], map(axes.bare, bounds[name])
        if (low is not None and np.any(value < low)) or (high is not None and np.any(value > high)):
            raise ValueError(f"{name} is fixed at {value}, outside its bounds {bounds[name]}.")
    natural = getattr(model.function, "natural_bounds", {})
    held = set(model.names or ()) - set(model.free.keys or ())
    return {name: pair for name, pair in (natural | dict(bounds)).items() if name not in held}


def _clusters(groups: Any, y: Any, batch: tuple[int, ...]) -> Array:
    import pandas as pd

    if not hasattr(y, "shape") or y.dtype.kind == "c":
        raise ValueError("Clustered errors need a y that is one real array.")
    labels = np.asarray(axes.along_points("groups", groups, y.shape, batch))
    is_own = labels.ndim > y.ndim - len(batch)
    labels = np.broadcast_to(labels, y.shape if is_own else y.shape[len(batch) :])
    codes = pd.factorize(labels.ravel())[0].reshape(math.prod(batch) if is_own else 1, -1)
    if (codes < 0).any():
        raise ValueError(
            f"groups has no label at {first_position(codes.reshape(labels.shape) < 0)}."
        )
    if codes.max() < 1:
        raise ValueError("Clustered errors need at least two groups.")
    # Each fit numbers its own clusters from zero, however many labels the batch has.
    order = np.argsort(codes, axis=1)
    ranks = np.cumsum(np.diff(np.take_along_axis(codes, order, 1), prepend=-1) > 0, axis=1) - 1
    np.put_along_axis(codes, order, ranks, 1)
    return codes


def _check_possible(
    loss: Likelihood,
    y: Array,
    weight: Array,
    outputs: Outputs,
    batch: tuple[int, ...],
    chosen: Array,
) -> None:
    if any(outputs.is_complex):
        raise ValueError(f"The {loss} likelihood is for a real y.")
    if is_traced(y, weight, chosen) or resident_leaves((y, weight)):
        return
    bad, rule = loss.fault(y, 1 / np.where(weight != 0, weight, 1))
    if np.any(bad) and (bad := bad & (weight != 0) & np.reshape(chosen, (-1, 1))).any():
        raise ValueError(
            f"The {loss} likelihood is for {rule}, but y is {y[bad][0]} at "
            f"{first_position(bad.reshape(*batch, -1))}."
        )


def _check_enough(points: int, size: int, batch: tuple[int, ...]) -> None:
    if points < max(size, 1):
        hint = f" A value of p0 for each fit must have the shape {batch}." if batch else ""
        raise ValueError(
            f"There are {points} usable points, fewer than the {size} parameters to fit. "
            f"Fix some parameters or add data.{hint}"
        )


def _check_counts(y: Array, request: Request, outputs: Outputs, batch: tuple[int, ...]) -> None:
    if request.sigma is not None or request.y_cov is not None or any(outputs.is_complex):
        raise ValueError(
            "loss='poisson' takes real counts, and no sigma or y_cov: counts set their own."
        )
    if not batch and not is_traced(y) and (negative := y[0] < 0).any():
        raise ValueError(
            f"loss='poisson' needs counts, but y is negative at {first_position(negative)}."
        )
