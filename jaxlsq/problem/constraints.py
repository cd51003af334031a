"""Checks of what a call says about its parameters, beyond their starts and bounds."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.problem import ties
from jaxlsq.problem.axes import bare
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.options import Request
from jaxlsq.problem.signature import Signature, as_value, check_names
from jaxlsq.tracing.analysis import allows, integrates, resized, unsorted
from jaxlsq.tracing.blackbox import Blackbox
from jaxlsq.tracing.composing import flat_real
from jaxlsq.tracing.layout import split_index
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.sparsity.reads import is_diagonal

INTEGRATED_SLACK = 1e-5
"""Of a model's largest value, which allows for single precision."""


def is_part(name: Any, whole: Collection[Any]) -> bool:
    """Whether it names a part of a parameter, as `c[0]` and `net.bias` do, and not all of one."""
    if name in whole or not isinstance(name, str):
        return False
    return bool(split_index(name)) or re.split(r"[.[]", name)[0] in whole


def with_parts_apart(
    request: Request, whole: Collection[Any], fixed: Any = None, also: Collection[str] = ()
) -> Request:
    """The parts that are fixed or tied are set apart, and so are the bounds on tied names.

    `also` are fixed names that must stay among the free parameters, as parts do.
    """
    if isinstance(request.bounds, Mapping) and request.tied:
        on_ties = {k: pair for k, pair in request.bounds.items() if ties.is_among(k, request.tied)}
        rest = {k: pair for k, pair in request.bounds.items() if k not in on_ties}
        request = dataclasses.replace(request, bounds=rest, tied_bounds=on_ties)
    fixed = [name for name in request.fixed if is_part(name, whole)] if fixed is None else fixed
    held = {name: request.fixed[name] for name in (*fixed, *also)}
    for name in (name for name in request.tied if is_part(name, whole)):
        if not ties.entry_of(name):
            raise ValueError(f"tied names {name}, but a tie is a parameter or a slice of an array.")
        held[name] = 0.0
    if not held:
        return request
    for name in request.bounds.keys() & held.keys() if isinstance(request.bounds, Mapping) else ():
        check_fixed_within(name, held[name], request.bounds[name])
    rest = {name: value for name, value in request.fixed.items() if name not in held}
    return dataclasses.replace(request, fixed=rest, held_parts=held)


def check_fixed_within(name: str, value: Any, bounds: Any) -> None:
    value, low, high = (as_value(bare(each)) for each in (value, *bounds))
    if is_traced(value, low, high):
        return
    if (low is not None and np.any(value < low)) or (high is not None and np.any(value > high)):
        raise ValueError(f"{name} is fixed at {value}, outside its bounds {bounds}.")


def names_of(
    signature: Signature, start: Any, request: Request
) -> tuple[list[str], frozenset[str]]:
    """All the parameters in order; and those that the model lacks, for ties and the noise."""
    tied = [name for name in request.tied if not is_part(name, signature.declared)]
    own = [name for name in request.own if name not in signature.declared]
    given = {"p0": start, "fixed": request.fixed, "tied": tied}
    if own and not (signature.star or signature.any_keyword or request.tied):
        for argument, names in given.items():
            check_names(argument, names, [*signature.declared, *own])
    given = {argument: [n for n in names if n not in own] for argument, names in given.items()}
    is_open = signature.star or signature.any_keyword or not request.tied
    every = dict.fromkeys(name for names in given.values() for name in names)
    helpers = [] if is_open else [name for name in every if name not in signature.declared]
    declared = {
        argument: [n for n in names if n not in helpers] for argument, names in given.items()
    }
    if set(signature.required) - every.keys():
        # A name that is missing may be one that is misspelt.
        signature.order(given)
    return signature.order(declared) + helpers + own, frozenset(helpers + own)


def check_ties(
    model: BoundModel, start: Any, fixed: Any, fixed_per_fit: Any, request: Request
) -> None:
    """A name that the model lacks must be one that a tie uses, or a tie that is only reported."""
    if not (model.helpers - request.own.keys() or model.tied_entries):
        return
    one = fixed | jax.tree.map(lambda a: np.zeros(a.shape[1:]), fixed_per_fit)
    known = {name: value for name, value in (start | one).items() if name not in model.tied}
    unused = model.helpers - ties.names_used(known, model.tied, model.names or ())
    unused -= {*model.tied, *request.own}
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

    def at(x: Array, program: Program = found.program) -> Array:
        pairs = zip(found.inputs, found.per_fit, strict=True)
        inputs = [x if a is given else a[0] if flag else a for a, flag in pairs]
        return flat_real(program(model.free.leaves(start + 0.1), inputs), x.dtype)

    like = jax.ShapeDtypeStruct(given.shape[1:], jax.dtypes.canonicalize_dtype(given.dtype))
    in_order = partial(at, program=unsorted(found.program))
    if traced and allows(found.program, "forward") and is_diagonal(in_order, like):
        return
    if not traced or (integrates(found.program) and not is_traced(found.inputs, start)):
        # It cannot be proved, so it is tried: moving some points must leave the others' values.
        moved = np.random.default_rng(0).permutation(given.shape[1]) % 2 == 0
        compiled = jax.jit(at)

        def values(share: float) -> Array:
            nudge = share * moved * (np.nanmean(given[0]) - given[0] + np.nanstd(given[0]) / 7)
            with jax.core.eval_context():
                return np.asarray(compiled(given[0] + nudge))

        before, after = values(0.0), values(0.01)
        # An integrator's steps, and so its last digits, depend on all the times.
        slack = INTEGRATED_SLACK * np.nanmax(abs(before)) if integrates(found.program) else 0
        if before.shape == moved.shape and np.allclose(
            before[~moved], after[~moved], 0, slack, True
        ):
            return
    raise ValueError(
        "sigma_x needs a pointwise model, in which each value depends on the x of its own point "
        "alone. This one mixes its points, or cannot be shown not to."
    )
