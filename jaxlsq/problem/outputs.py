"""What a call says of each of its outputs: the loss, its scale and its axis, and the errors."""

import dataclasses
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxlsq.noise.base import Noise, Robust
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.vectors import Vectors
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.options import ROBUST_LOSSES, Request, Scaled
from jaxlsq.problem.signature import check_names

Path = tuple[Any, ...]


class Output(NamedTuple):
    path: Path
    """The keys that lead to it in y."""
    named: Path
    """As many of those as it takes to tell its loss."""
    request: Request
    """As if it were the only one."""
    noise: Noise


def outputs_of(request: Request, y: Any, outputs: Outputs | None = None) -> list[Output]:
    """One for each leaf of y. Without the model's `outputs`, the noises have no vectors."""
    paths = [tuple(map(_key_of, path)) for path, _ in jax.tree.leaves_with_path(y)]
    has_tuples = tuple in (type(request.loss_scale), type(request.loss_axis))
    is_apart = request.is_by_output or (has_tuples and isinstance(y, tuple | list))
    each = _requests(request, y, paths) if is_apart else [((), request)] * len(paths)
    noises, found = [own.distribution for _, own in each], []
    are_several = sum(map(_has_ready_names, noises)) > 1
    for i, (path, (named, own), noise) in enumerate(zip(paths, each, noises, strict=True)):
        if outputs and own.loss_axis is not None and isinstance(noise, Robust):
            vectors = _vectors(own.loss_axis, outputs.shapes[i], outputs.is_complex[i], path)
            noise = dataclasses.replace(noise, vectors=vectors).moved(sum(outputs.sizes[:i]))
        if _has_ready_names(noise):
            prefix = request.prefix + prefix_of(path) * are_several
            renamed = tuple(each._replace(name=prefix + each.name) for each in noise.parameters)
            noise = dataclasses.replace(noise, parameters=renamed)
        found.append(Output(path, named, own, noise))
    return found


def _has_ready_names(noise: Noise) -> bool:
    """Whether it has parameters that the user did not name. Each output has its own of those."""
    return isinstance(noise, Normal) and bool(noise.parameters) and noise.form.name != "function"


def prefix_of(path: Path) -> str:
    """For the names of an output's or an experiment's noise, so that a tie can use them."""
    return re.sub(r"^(?=\d)", "y", re.sub(r"\W", "_", "".join(f"{key}_" for key in path)))


def _requests(request: Request, y: Any, paths: list[Path]) -> list[tuple[Path, Request]]:
    """What is said of all the outputs at once holds for those that it has a meaning for."""
    names = (
        "loss",
        "loss_scale",
        "loss_axis",
        "noise",
        "censored",
        "correlation",
        "sigma",
        "weights",
    )
    found, unused = [], {k for k in names[1:] if getattr(request, k) is not None}
    for path in paths:
        said = {name: _said(name, getattr(request, name), y, path) for name in names}
        own = {name: value for name, (value, _) in said.items()}
        loss = own["loss"] = "squared" if own["loss"] is None else own["loss"]
        is_robust = loss in ROBUST_LOSSES
        is_gaussian = is_robust or loss == "squared"
        # Censoring and correlation would mean something under any loss, so they are never dropped.
        takes: tuple[bool, ...] = is_robust, is_robust, is_gaussian, True, True
        takes += (is_gaussian, not isinstance(loss, Scaled))
        for name, is_taken in zip(names[1:], takes, strict=True):
            if not (is_taken or said[name][1] == len(path)):
                own[name] = None
        unused -= {name for name in unused if own[name] is not None}
        for name in names[6:]:
            if is_gaussian and own[name] is None and getattr(request, name) is not None:
                raise ValueError(f"{name} has no value for the output {_name_of(path)}.")
        # The series and the clusters are read for all the outputs at once.
        own |= {} if request.cov == "cluster" else {"groups": None}
        try:
            named = path[: max(said[name][1] for name in names[:6])]
            found.append((named, dataclasses.replace(request, **own)))
        except (TypeError, ValueError) as error:
            error.add_note(f"This is for the output {_name_of(path)}.")
            raise
    for name in unused:
        if not isinstance(getattr(request, name), Mapping | tuple):
            raise ValueError(f"{name} has no meaning for the loss of any output.")
    return found


def _said(name: str, given: Any, node: Any, path: Path) -> tuple[Any, int]:
    """The part of an argument that is for the leaf at this `path`, and how many keys led to it."""
    for depth, key in enumerate(path):
        children = _children(node)
        is_list = type(given) is list and (name != "loss_scale" or type(node) is list)
        if isinstance(node, tuple | list) and (is_list or type(given) in (tuple, type(node))):
            if len(given) == len(node):
                given = dict(zip(children, given, strict=True))
            elif name == "loss":
                raise ValueError(f"loss has {len(given)} entries, for {len(node)} outputs.")
        if not isinstance(given, Mapping):
            if name == "loss" and type(given) in (tuple, list):
                raise ValueError(f"loss must be a dict, with some of the keys {[*children]}.")
            return given, depth
        check_names(name, given, children, "outputs")
        given, node = given.get(key), children[key]
    if isinstance(given, Mapping) or (name == "loss" and type(given) in (tuple, list)):
        raise ValueError(f"{name} has several entries for {_name_of(path)}, which is one array.")
    return given, len(path)


def _children(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    found = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {_key_of(key): child for (key,), child in found}


def _key_of(key: Any) -> Any:
    return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))


def _name_of(path: Path) -> str:
    return repr(path[0] if len(path) == 1 else path) if path else "y"


def _vectors(given: Any, shape: tuple[int, ...], is_complex: bool, path: Path) -> Vectors | None:
    """Both parts of a complex number are in its vector."""
    axes = given if type(given) is tuple else (given,)
    if not all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in axes):
        raise TypeError(f"loss_axis must be an axis or a tuple of them, not {given!r:.60}.")
    if not all(-len(shape) <= i < len(shape) for i in axes):
        which = f"the output {_name_of(path)}" if path else "the output of one fit"
        raise ValueError(f"loss_axis={given!r} is no axis of {which}, which has shape {shape}.")
    return Vectors.of((*shape, 1 + is_complex), [*(i % len(shape) for i in axes), len(shape)])
