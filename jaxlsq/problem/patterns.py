"""Patterns such as `*_height`, in `fixed`, `bounds`, `priors` and `shared`, become names."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import is_traced
from jaxlsq.problem.axes import bare
from jaxlsq.problem.options import Request
from jaxlsq.problem.signature import Signature, as_value, check_names
from jaxlsq.tracing.layout import Layout, split_index


def for_model(request: Request, model: Any, p0: Any) -> Request:
    """The request without patterns, for the parameters that this model and start would fit."""
    if not has_patterns(request):
        return request
    signature, p0 = Signature.of(model), bare(p0)
    start: dict[str, Any] = dict.fromkeys([*signature.required, *request.own], 0.0)
    if p0 is None and not hasattr(model, "guess"):
        start |= signature.default_start()
    elif p0 is not None and not callable(p0):
        held = [k for k in start for key in (*request.fixed, *request.tied) if matches(key, k)]
        start |= signature.name_values(p0, held)
    return written_out(request, start)


def written_out(request: Request, start: Any) -> Request:
    """The request without patterns, for parameters like the `start`."""
    if not has_patterns(request):
        return request
    if type(start) is dict:
        names = {
            k: Layout.split({k: as_value(bare(v))})[0].leaf_names
            for k, v in start.items()
            if k not in request.tied or _is_rescaled(k, request)
        }
    else:
        names = dict.fromkeys(Layout.split(start)[0].leaf_names, ())
    untied = {k: leaves for k, leaves in names.items() if k not in request.tied}
    fixed = _expanded("fixed", request.fixed, untied)
    names = {k: leaves for k, leaves in names.items() if k not in fixed}
    priors = [_expanded("priors", each, names, fixed) for each in request.priors]
    bounds = _expanded("bounds", request.bounds, names, fixed)
    shared = request.shared
    if isinstance(shared, tuple):
        untied = {k: leaves for k, leaves in untied.items() if k not in fixed}
        shared = tuple(_expanded("shared", dict.fromkeys(shared), untied, fixed))
    return dataclasses.replace(request, fixed=fixed, bounds=bounds, priors=priors, shared=shared)


def _is_rescaled(name: str, request: Request) -> bool:
    """Whether a peak's area or width sets it, and leaves it as free to move as it was."""
    tie: Any = request.tied[name]
    if (measure := getattr(tie, "measure", None)) is None:
        return False
    return not measure.is_multiple or tie.name not in (*request.fixed, *request.tied)


def written_out_among(request: Request, names: Collection[str], others: Collection[str]) -> Request:
    """Only the patterns that match some of these `names`, and none of the `others`."""

    def of(argument: str, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        ours = {
            key: value
            for key, value in given.items()
            if any(matches(key, k) for k in names) and not any(matches(key, k) for k in others)
        }
        fixed = () if argument == "fixed" else request.fixed
        found = _expanded(argument, ours, dict.fromkeys(names, ()), fixed)
        return {key: value for key, value in given.items() if key not in ours} | found

    if not has_patterns(request):
        return request
    priors = [of("priors", each) for each in request.priors]
    fixed, bounds = of("fixed", request.fixed), of("bounds", request.bounds)
    return dataclasses.replace(request, fixed=fixed, bounds=bounds, priors=priors)


def has_patterns(request: Request) -> bool:
    shared = dict.fromkeys(request.shared) if isinstance(request.shared, tuple) else None
    given = request.fixed, request.bounds, shared, *request.priors
    return any(_is_pattern(key) for each in given if isinstance(each, Mapping) for key in each)


def _is_pattern(key: Any) -> bool:
    return isinstance(key, str) and "*" in key


def matches(pattern: Any, name: Any) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, str(pattern).split("*"))), str(name)))


def _matched(pattern: str, names: Mapping[Any, tuple[str, ...]]) -> list[Any]:
    """The parameters, or else their leaves, or else this slice of each."""
    found: list[Any] = []
    for name, leaves in names.items():
        found += [name] if matches(pattern, name) else [k for k in leaves if matches(pattern, k)]
    if not found and (part := split_index(pattern)):
        return [f"{name}{pattern.removeprefix(part[0])}" for name in _matched(part[0], names)]
    return found


def _expanded(
    argument: str, given: Any, names: Mapping[Any, tuple[str, ...]], fixed: Collection[Any] = ()
) -> Any:
    """A name has its way before a pattern, and a pattern before one that matches more names."""
    if not isinstance(given, Mapping):
        return given
    matched = {k: _matched(k, names) for k in given if _is_pattern(k) and k not in names}
    check_names(argument, [k for k in matched if not matched[k]], names, "parameters to fit")
    found = {k: value for k, value in given.items() if k not in matched}
    owners: dict[Any, str] = {}
    for pattern in sorted(matched, key=lambda k: len(matched[k])):
        for name in (k for k in matched[pattern] if k not in given and k not in fixed):
            first = owners.setdefault(name, pattern)
            found[name] = given[first]
            is_even = len(matched[first]) == len(matched[pattern])
            if is_even and not _are_equal(given[first], given[pattern]):
                raise ValueError(
                    f"In {argument}, {first!r} and {pattern!r} both match {name}. Name it too."
                )
    return found


def _are_equal(one: Any, other: Any) -> bool:
    if len(jax.tree.leaves(one)) != len(jax.tree.leaves(other)):
        return False
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(a is b or (not is_traced(a, b) and np.array_equal(a, b)) for a, b in pairs)
