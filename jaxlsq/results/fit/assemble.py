"""From a solver's `Solution` to the fields of a result, with fixed and tied parameters put back."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.devices import gathered
from jaxlsq.inference.delta import linearize_function, nudges
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.priors import side_by_side
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.priors import wall_limits
from jaxlsq.problem.setup import Setup, Specification
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution
from jaxlsq.solvers.settling import LEAST_DOF
from jaxlsq.status import Role, Status
from jaxlsq.tracing.layout import Layout

BY_DOUBT = Role.AT_BOUND, Role.FREE, Role.UNDETERMINED


class Estimates(NamedTuple):
    """`(B, p)` values and roles, and the `(B, p, k)` factor of their covariance."""

    values: Array
    cov_root: Array | None
    roles: Array


def result_fields(
    spec: Specification, blocks: Blocks, per_fit: dict[str, Any], solution: Solution
) -> dict[str, Any]:
    """The fields that come from the solution, with the batch axes in front."""
    if isinstance(solution.params, jax.Array) or solution.status.dtype.kind == "f":
        whole = {k: getattr(solution, k).astype(kind) for k, kind in INTEGER_TYPES.items()}
        solution = solution._replace(**whole)
    layout, full = _complete(
        spec.model,
        per_fit.get("fixed", {}),
        Estimates(solution.params, solution.cov_root, solution.roles),
    )
    if spec.model.bounded:
        force = blocks.settings(solution.settings).force
        full = _on_walls(spec.model, per_fit, layout, full, force)
    if blocks.is_balanced and blocks.has_one_level and (len(blocks) == 1 or blocks.priors.count):
        # What the priors determine costs the data no degrees of freedom.
        dof = blocks.settings(solution.settings).dof.sum(axis=1)
        dof = namespace(dof).where(
            (dof > LEAST_DOF) & (solution.status < Status.NON_FINITE), dof, 0
        )
        solution = solution._replace(**{"pooled_dof" if spec.shared else "dof": dof})
    same = ("steps", "n_obs", "dof", "sse", "cost", "settings")
    arrays = {
        "solution": full.values,
        "cov_root": full.cov_root,
        "found_errors": _errors(spec.model, layout, solution),
        "roles": full.roles,
        "status_code": solution.status,
        "path": solution.history,
        "global_dof": solution.pooled_dof,
        **{name: getattr(solution, name) for name in same},
    }

    def shaped(array: Array) -> Array:
        return array.reshape(spec.batch + array.shape[1:]) if spec.batch else array[0]

    return {"layout": layout, **{k: a if a is None else shaped(a) for k, a in arrays.items()}}


def bounds_of(setup: Setup, layout: Layout, like: Array) -> Array | None:
    """`(*batch, 2, p)`, for fitted and for tied parameters; None if there are known to be none."""
    model, bounds = setup.model, setup.problem.data.bounds
    bounds = bounds if isinstance(like, jax.Array) else gathered(bounds)
    xp, places = (
        namespace(*bounds, like),
        np.arange(layout.size)[free_positions(model.free, layout)],
    )
    is_open = all(isinstance(a, np.ndarray) and a.ndim == 1 and np.isinf(a).all() for a in bounds)
    if is_open and not model.bounded:
        return None
    lower, upper = map(xp.atleast_2d, bounds)
    if setup.shared:
        random = setup.effects.places if setup.effects else ()
        is_shared = np.isin(np.arange(len(places)), [*{*setup.shared} - {*random}])
        lower = xp.where(is_shared, lower.max(axis=0), lower)
        upper = xp.where(is_shared, upper.min(axis=0), upper)
    # A tied entry of an array is held while the rest is fitted, which is no bound on its value.
    order = np.zeros(layout.size, int)
    order[places] = np.where(model.is_tied_entry, 0, 1 + np.arange(len(places)))
    walls = [place for name in model.bounded for place in np.ravel(layout.places[name])]
    order[walls] = 1 + len(places) + np.arange(len(walls))
    sides = zip((-np.inf, np.inf), (lower, upper), wall_limits(model, setup.per_fit), strict=True)
    ends = [side_by_side([np.full((1, 1), none), *rest])[:, order] for none, *rest in sides]
    both = xp.stack(xp.broadcast_arrays(*ends), axis=1).astype(like.dtype)
    both = both[0] if len(both) == 1 else both.reshape(*setup.batch, 2, -1)
    return xp.broadcast_to(both, (*setup.batch, 2, layout.size))


def free_positions(free: Layout, full: Layout) -> Any:
    """Where the fitted parameters stand among all of them."""
    if free == full:
        return slice(None)
    numbered = full.unflatten(np.arange(full.size))
    leaves = Layout.split({name: numbered[name] for name in free.keys or ()})[1]
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def _errors(model: BoundModel, layout: Layout, solution: Solution) -> Array | None:
    """Those that the solver found, with zeros for fixed parameters. It knows nothing of ties."""
    if solution.errors is None or model.tied:
        return None
    if model.free == layout:
        return solution.errors
    errors = np.zeros((len(solution.errors), layout.size), solution.errors.dtype)
    errors[solution.status != Status.CONVERGED] = np.nan
    errors[:, free_positions(model.free, layout)] = solution.errors
    return errors


def _complete(
    model: BoundModel, fixed: dict[str, Any], free: Estimates
) -> tuple[Layout, Estimates]:
    if model.names is None or (model.names == model.free.keys and not model.tied):
        return model.free, free
    xp, count = namespace(free.values), len(free.values)
    values = {**model.free.unflatten(free.values), **fixed}
    slopes: dict[str, Any] = {}
    if model.tied:

        def ties(params: Any, fixed: Any) -> dict[str, Any]:
            every = model.complete(params, fixed)
            names = (k.partition("[")[0] if k in model.tied_entries else k for k in model.tied)
            return {name: every[name] for name in names}

        nudge, along = nudges(free.cov_root, free.roles), None
        if free.cov_root is None:
            # Only the roles are wanted, which a random move of the parameters in each shows.
            moves = np.random.default_rng(0).uniform(1, 2, model.free.size)
            along = (free.roles[:, None] == np.array(BY_DOUBT)[:, None]) * moves
        tied, slopes = linearize_function(ties, model.free, free.values, fixed, nudge, along)
        values |= tied

    def piece(name: str) -> tuple[Any, list[Estimates]]:
        """One fit's value under this name, and the estimates of each of its leaves."""
        value = model.fixed[name] if name in model.fixed else values[name]
        layout, leaves = Layout.split(value)
        if name in model.fixed:
            leaves = [
                xp.broadcast_to(xp.asarray(a, free.values.dtype), (count, *np.shape(a)))
                for a in leaves
            ]
        one = layout.build(np.broadcast_to(0.0, leaf.shape[1:]) for leaf in leaves)
        flats = [leaf.reshape(count, math.prod(leaf.shape[1:])) for leaf in leaves]
        if name in slopes and name in numbered:
            # The entries that are not tied keep their own roles.
            fitted = jax.tree.map(lambda a: a[:, np.ravel(numbered[name])], free)
            tied = _tied(flats[0], slopes[name], free)
            is_tied = model.is_tied_entry[np.ravel(numbered[name])]
            return one, [tied._replace(roles=xp.where(is_tied, tied.roles, fitted.roles))]
        if name in slopes:
            return one, [
                _tied(a, s, free) for a, s in zip(flats, Layout.split(slopes[name])[1], strict=True)
            ]
        if name in numbered:
            rows = [np.ravel(leaf) for leaf in Layout.split(numbered[name])[1]]
            return one, [jax.tree.map(lambda a, i=i: a[:, i], free) for i in rows]
        return one, [_fixed(flat, free) for flat in flats]

    numbered = model.free.unflatten(np.arange(model.free.size))
    pieces = {name: piece(name) for name in model.names}
    layout = Layout.split({name: one for name, (one, _) in pieces.items()})[0]
    parts = [part for _, parts in pieces.values() for part in parts]
    return layout, jax.tree.map(lambda *arrays: xp.concatenate(arrays, axis=1), *parts)


def _on_walls(
    model: BoundModel, per_fit: dict[str, Any], layout: Layout, full: Estimates, force: Array
) -> Estimates:
    """A tied value that rests on its bound is that bound, and not a rounding beyond it."""
    xp, (low, high) = namespace(full.values), wall_limits(model, per_fit)
    places = np.concatenate([np.ravel(layout.places[name]) for name in model.bounded])
    values = xp.clip(full.values[:, places], low, high)
    values = xp.where(force > 0, high, xp.where(force < 0, low, values)) + 0 * values
    roles = xp.where(force != 0, np.int8(Role.AT_BOUND), full.roles[:, places])
    order = np.arange(layout.size)
    order[places] = layout.size + np.arange(len(places))
    values, roles = (
        xp.concatenate([old, new.astype(old.dtype)], axis=1)[:, order]
        for old, new in ((full.values, values), (full.roles, roles))
    )
    return full._replace(values=values, roles=roles)


def _fixed(values: Array, free: Estimates) -> Estimates:
    xp = namespace(free.values)
    cov_root = (
        None
        if free.cov_root is None
        else xp.zeros((*values.shape, free.cov_root.shape[-1]), free.cov_root.dtype)
    )
    return Estimates(
        values.astype(free.values.dtype), cov_root, xp.full(values.shape, Role.FIXED, np.int8)
    )


def _tied(values: Array, slopes: Array, free: Estimates) -> Estimates:
    """Errors by the delta method. A tie is as well known as the least known thing it uses."""
    xp = namespace(free.values)
    slopes = slopes.reshape(*values.shape, -1).astype(free.values.dtype)
    roles = xp.full(values.shape, Role.FIXED, np.int8)
    moved = np.array([BY_DOUBT]) if free.cov_root is None else free.roles
    for role in BY_DOUBT:
        uses = ((slopes != 0) & (moved == role)[:, None]).any(axis=-1)
        roles = xp.where(uses, np.int8(role), roles)
    with np.errstate(invalid="ignore"):
        cov_root = None if free.cov_root is None else slopes @ free.cov_root
    return Estimates(values.astype(free.values.dtype), cov_root, roles)
