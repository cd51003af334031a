"""Checks of what a call says about its parameters, beyond their starts and bounds."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.problem import ties
from jaxlsq.problem.axes import bare
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.options import Request
from jaxlsq.problem.signature import Signature, check_names
from jaxlsq.tracing.analysis import resized
from jaxlsq.tracing.blackbox import Blackbox


def is_entry(name: Any, whole: Collection[Any]) -> bool:
    """Whether it is the name of one entry of an array, and not one of those that are `whole`."""
    return name not in whole and ties.entry_of(name) is not None


def with_entries_held(request: Request, whole: Collection[Any], fixed: Any = None) -> Request:
    """One entry cannot be taken out of its array. If it is fixed or tied, equal bounds hold it.

    The user's own bounds on tied names are set apart first.
    """
    if isinstance(request.bounds, Mapping) and request.tied:
        on_ties = {k: pair for k, pair in request.bounds.items() if ties.is_among(k, request.tied)}
        rest = {k: pair for k, pair in request.bounds.items() if k not in on_ties}
        request = dataclasses.replace(request, bounds=rest, tied_bounds=on_ties)
    fixed = [name for name in request.fixed if is_entry(name, whole)] if fixed is None else fixed
    held = {name: request.fixed[name] for name in fixed}
    held |= {name: 0.0 for name in request.tied if is_entry(name, whole)}
    if not held:
        return request
    if request.bounds and not isinstance(request.bounds, Mapping):
        raise ValueError("To fix or tie single entries, give bounds by name too, as a dict.")
    bounds = dict(request.bounds or {})
    for name in bounds.keys() & held.keys():
        check_fixed_within(name, held[name], bounds[name])
    return dataclasses.replace(
        request,
        fixed={name: value for name, value in request.fixed.items() if name not in held},
        bounds=bounds | {name: (value, value) for name, value in held.items()},
    )


def check_fixed_within(name: str, value: Any, bounds: Any) -> None:
    value, low, high = map(bare, (value, *bounds))
    if is_traced(value, low, high):
        return
    if (low is not None and np.any(value < low)) or (high is not None and np.any(value > high)):
        raise ValueError(f"{name} is fixed at {value}, outside its bounds {bounds}.")


def names_of(
    signature: Signature, start: Any, request: Request
) -> tuple[list[str], frozenset[str]]:
    """All the parameters in order; and those that the model lacks, which ties may use."""
    tied = [name for name in request.tied if not is_entry(name, signature.declared)]
    given = {"p0": start, "fixed": request.fixed, "tied": tied}
    is_open = signature.star or signature.any_keyword or not request.tied
    every = dict.fromkeys(name for names in given.values() for name in names)
    helpers = [] if is_open else [name for name in every if name not in signature.declared]
    declared = {
        argument: [n for n in names if n not in helpers] for argument, names in given.items()
    }
    if set(signature.required) - every.keys():
        # A name that is missing may be one that is misspelt.
        signature.order(given)
    return signature.order(declared) + helpers, frozenset(helpers)


def check_ties(
    model: BoundModel, start: Any, fixed: Any, fixed_per_fit: Any, request: Request
) -> None:
    """A name that the model lacks must be one that a tie uses, or a tie that is only reported."""
    if not (model.helpers or model.tied_entries):
        return
    one = fixed | jax.tree.map(lambda a: np.zeros(a.shape[1:]), fixed_per_fit)
    known = {name: value for name, value in (start | one).items() if name not in model.tied}
    unused = model.helpers - ties.names_used(known, model.tied, model.names or ())
    unused -= model.tied.keys()
    for argument, names in ("fixed", request.fixed), ("p0", start):
        check_names(argument, unused & {*names}, [k for k in model.names or () if k not in unused])


def check_pointwise(
    model: BoundModel, per_fit: dict[str, Any], x: Any, start: Array, traced: bool
) -> None:
    """For errors in x, each value of the model must depend on the x of its own point alone."""
    if isinstance(model.function, Blackbox):
        raise ValueError("sigma_x needs a pointwise model that can be traced.")
    per_fit = per_fit if "x" in per_fit else per_fit | {"x": jax.tree.map(lambda a: a[None], x)}
    found = model.trace(per_fit, None, start, traced)
    given = per_fit["x"] if model.uncertain is None else per_fit["x"][model.uncertain]
    if resized(found.program, given.shape[1] + 1):
        return
    if not traced:
        # It cannot be proved, so it is tried: moving some points must leave the others' values.
        moved = np.random.default_rng(0).permutation(given.shape[1]) % 2 == 0

        def values(share: float) -> Array:
            pairs = zip(found.inputs, found.per_fit, strict=True)
            nudge = share * moved * (np.nanmean(given[0]) - given[0] + np.nanstd(given[0]) / 7)
            inputs = [a[0] + nudge if a is given else a[0] if flag else a for a, flag in pairs]
            outputs = jax.jit(found.program.__call__)(model.free.leaves(start + 0.1), inputs)
            return namespace(given).concatenate([np.ravel(out) for out in outputs])

        before, after = values(0.0), values(0.01)
        if before.shape == moved.shape and np.array_equal(before[~moved], after[~moved], True):
            return
    raise ValueError(
        "sigma_x needs a pointwise model, in which each value depends on the x of its own point "
        "alone. This one mixes its points, or cannot be shown not to."
    )
