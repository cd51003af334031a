"""A call's data as blocks of points: one curve, its named outputs, or several experiments."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.devices import resident_leaves
from jaxlsq.noise.base import Noise, Robust
from jaxlsq.problem import axes, correlated, series
from jaxlsq.problem.censoring import censored
from jaxlsq.problem.correlated import Correlated
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.observations import Observations, Outputs, by_output
from jaxlsq.problem.options import Request
from jaxlsq.problem.outputs import Output, outputs_of
from jaxlsq.problem.setup import Block, Setup
from jaxlsq.tracing.composing import leaves_read
from jaxlsq.tracing.program import Program

MANY_POINTS = 20
"""So many residuals give their noise to a sixth."""


class Observed(NamedTuple):
    """Flat, as `Data` has them."""

    y: Array
    weight: Array
    blocks: tuple[Block, ...]
    noises: tuple[Noise, ...]
    scale: Array
    """`(K,)` or `(B, K)`."""
    constants: tuple[Array, ...]
    """Those of each noise."""
    levels: tuple[int, ...]
    """For each block, the first that has its level of noise."""
    runs: tuple[Correlated, ...] = ()
    run_inputs: tuple[Array, ...] = ()
    links: Array | None = None
    """`(B or 1, 2, n)`."""
    short: tuple[int, ...] = ()
    """The blocks that have too few points to show their noise."""

    @property
    def numbers(self) -> Array | None:
        """`(n,)`: that of each point's block, if there are several."""
        sizes = [block.end - block.first for block in self.blocks]
        return np.repeat(np.arange(len(sizes), dtype=float), sizes) if len(sizes) > 1 else None


def observed(
    given: Observations, outputs: Outputs, request: Request, batch: tuple[int, ...], chosen: Array,
    *, has_y: bool,
) -> Observed:  # fmt: skip
    """Without a sigma to say how they compare, named outputs each have a noise of their own."""
    each = outputs_of(request, given.y, outputs)
    errors = [
        dataclasses.replace(
            given, y=leaf, sigma=own.sigma, weights=own.weights, are_trials=noise.is_count
        )
        for leaf, (_, _, own, noise) in zip(jax.tree.leaves(given.y), each, strict=True)
        if own is not request
    ]
    sides = tuple(side for one in each for side in getattr(one.noise, "sides", ()))
    y, weight = dataclasses.replace(given, censored=sides).flatten(outputs, batch, chosen, errors)
    blocks, firsts = _blocks_of(each, outputs, has_y=has_y)
    y = censored(
        y, weight, given.given_y, blocks, [first.noise for first in firsts], request, batch
    )
    whole, links = [first.noise for first in firsts], None
    if any(noise.is_serial for noise in whole):
        links = _links(
            (y == y) & (weight != 0), given, outputs, each, request.groups, batch, chosen
        )
        whole = [*map(series.with_evenness, whole, (links[:, 1, b.first : b.end] for b in blocks))]
    noises, constants = zip(*(noise.parted() for noise in whole), strict=True)
    for block, noise in zip(blocks, noises, strict=True):
        _check_possible(noise, block, y, weight, outputs, batch, chosen)
        is_lone = block.end - block.first <= noise.length > 1 and not request.shared
        if is_lone and (len(blocks) == 1 or getattr(noise, "estimates_scale", False)):
            raise ValueError(
                f"Along loss_axis the residuals{_of(block)} are one vector, so none can stand out."
            )
    scales = [_loss_scale(first.request.loss_scale, batch) for first in firsts]
    xp = namespace(*scales)
    scale = xp.stack(xp.broadcast_arrays(*(s.ravel() if s.shape else s for s in scales)), axis=-1)
    is_written = [not (f.noise.is_known or _is_apart(f, has_y=has_y)) for f in firsts]
    levels = tuple(is_written.index(True) if flag else i for i, flag in enumerate(is_written))
    found = Observed(y, weight, blocks, noises, scale, constants, levels, links=links)
    if request.y_cov is None:
        return found
    is_plain = request.cov == "classical" and all(noise.is_likelihood for noise in noises)
    order = _order_as_written(given.y, outputs)
    run, inputs, weight = correlated.decorrelation(
        request.y_cov, y := y * 1.0, order, batch, symmetric=not is_plain
    )
    xp = namespace(y, *inputs)
    # An infinity must fail its fit, and not turn into gaps.
    is_infinite = xp.isinf(y)
    y = correlated.decorrelated([run], inputs, xp.where(is_infinite, 0, y))
    y = xp.where(is_infinite, np.inf, y)
    return found._replace(y=y, weight=weight, runs=(run,), run_inputs=inputs)


def _links(
    used: Array, given: Observations, outputs: Outputs, each: list[Output], groups: Any,
    batch: tuple[int, ...], chosen: Array,
) -> Array:  # fmt: skip
    """Each output is a series, or one for each of its `groups`."""
    ends = np.cumsum([0, *outputs.sizes])
    codes = (
        np.zeros((1, outputs.size), int)
        if groups is None
        else labelled(groups, given.y, outputs, batch)
    )

    def links_of(output: Output, shape: tuple[int, ...], here: slice) -> Array | None:
        if not output.noise.is_serial:
            return None
        if groups is None and sum(length > 1 for length in shape) > 1:
            raise ValueError(
                f"A curve of shape {shape} is no one series. Say which points are correlated "
                "together by groups=."
            )
        lead = batch if given.per_fit_x else ()
        places = series.places_of(output.request.correlation, given.x, output.path, shape, lead)
        links = series.links_of(used[:, here], codes[:, here], places)
        series.check_distinct(links, places, batch, chosen)
        return links

    parts = map(links_of, each, outputs.shapes, map(slice, ends, ends[1:]))
    return series.side_by_side([*parts], outputs.sizes)


def _of(block: Block) -> str:
    return f" of {block.name!r}" * bool(block.path)


def _is_apart(output: Output, *, has_y: bool) -> bool:
    """Whether it has a level of noise of its own."""
    given = output.request.sigma, output.request.weights, output.request.y_cov
    return has_y and not output.noise.is_known and all(each is None for each in given)


def _blocks_of(
    each: list[Output], outputs: Outputs, *, has_y: bool
) -> tuple[tuple[Block, ...], list[Output]]:
    """The blocks, and the first output of each. Outputs that nothing tells apart are one."""

    def kind(i: int) -> Any:
        request, noise = each[i].request, each[i].noise
        scales = id(request.loss_scale), id(request.censored)
        return i if _is_apart(each[i], has_y=has_y) else (noise, scales)

    numbers, ends = range(len(each)), [0, *itertools.accumulate(outputs.sizes)]
    runs: list[tuple[Any, list[int]]] = []
    whole = [((), numbers)] if all(kind(i) == kind(0) for i in numbers) else None
    for named, members in whole or itertools.groupby(numbers, lambda i: each[i].named):
        run = [*members]
        is_one = all(kind(i) == kind(run[0]) for i in run)
        runs += [(named, run)] if is_one else [(each[i].path, [i]) for i in run]
    blocks = []
    for path, run in runs:
        request = each[run[0]].request
        has_sigma = request.sigma is not None or request.y_cov is not None
        blocks.append(Block(path, ends[run[0]], ends[run[-1] + 1], has_sigma))
    return tuple(blocks), [each[run[0]] for _, run in runs]


def of_experiments(experiments: Mapping[str, Setup]) -> Observed:
    """Side by side, in the order of their names, in which JAX puts the outputs."""
    parts, short, first, count = [], list[int](), 0, 0
    for name in sorted(experiments):
        setup = experiments[name]
        data, blocks = setup.problem.data, setup.problem.structure.options.blocks
        parts.append(
            Observed(
                data.y,
                namespace(data.weight).broadcast_to(data.weight, data.y.shape[1:]),
                tuple(
                    Block(
                        (name, *block.path), first + block.first, first + block.end, block.has_sigma
                    )
                    for block in setup.blocks
                ),
                tuple(noise.moved(first) for noise in blocks.noises),
                blocks.settings(data.settings).scale,
                tuple(blocks.constants(blocks.settings(data.settings))),
                tuple(count + level for level in blocks.levels or range(len(blocks))),
                tuple(r._replace(first=first + r.first, end=first + r.end) for r in setup.runs),
                correlated.inputs_of(setup.runs, data.inputs),
                None if data.links is None else data.links[None],
            )
        )
        short += [count + i for i in blocks.short]
        first, count = first + setup.outputs.size, count + len(blocks)
    joined = (
        sum(each, ()) if isinstance(each[0], tuple) else namespace(*each).concatenate(each, -1)
        for each in zip(*(part[:-2] for part in parts), strict=True)
    )
    links = series.side_by_side([p.links for p in parts], [p.y.shape[1] for p in parts])
    return Observed._make([*joined, links, tuple(short)])


def parameters_read(found: Observed, outputs: Outputs, program: Program) -> Array:
    """`(K, p)`: which parameters each block may depend on."""
    sizes = [math.prod(program.shape(leaf)) for leaf in program.params]
    reads, firsts = np.zeros((len(found.blocks), len(sizes)), bool), np.cumsum([0, *outputs.sizes])
    for first, leaves in zip(firsts, leaves_read(program), strict=False):
        for row, block in zip(reads, found.blocks, strict=True):
            row[[*leaves]] |= block.first <= first < block.end
    return reads.repeat(sizes, axis=1)


def shares_read(found: Observed, reads: Array) -> tuple[float, ...]:
    """Of all the parameters, for each block. Those of one level divide theirs by their points."""
    sizes = np.array([block.end - block.first for block in found.blocks])[:, None] * reads
    pooled = np.equal.outer(found.levels, found.levels) @ sizes
    return tuple((sizes / np.maximum(pooled, 1)).mean(axis=1).tolist())


def estimable(found: Observed, reads: Array, *, is_joint: bool) -> Observed:
    """A level needs more points than its equal share of the parameters, to show its noise.

    One with `MANY_POINTS` need only exceed those that it alone reads, if the rest could determine
    the others. A shorter experiment is refused, and a shorter output is `short`. Outputs that
    together have no spare point need no weights, and have one level.
    """
    members = np.equal.outer(firsts := np.unique(found.levels), found.levels)
    reads = members @ reads
    shares = (reads / np.maximum(reads.sum(axis=0), 1)).sum(axis=1)
    counts = [block.end - block.first for block in found.blocks]
    if is_joint and not is_traced(found.y, found.weight):
        used = ((found.y == found.y) & (found.weight != 0))[0]
        counts = [int(used[block.first : block.end].sum()) for block in found.blocks]
    own, alone = members @ counts, (reads & (reads.sum(axis=0) == 1)).sum(axis=1)
    is_checked = (own >= MANY_POINTS) & (own.sum() - own > reads.shape[1] - alone)
    is_lone = sum(not found.noises[i].is_known for i in firsts) == 1
    for i, count, share in zip(firsts, own, np.where(is_checked, alone, shares), strict=True):
        block, noise = found.blocks[i], found.noises[i]
        if noise.is_known or i in found.short or not 0 < count <= share:
            continue
        if is_joint:
            raise ValueError(
                f"The experiment {block.name!r} has {count} usable points, too few to estimate "
                "its noise. Give its sigma, with absolute_sigma=True."
            )
        if is_lone or own.sum() <= reads.shape[1]:
            return _with_one_level(found)
        found = found._replace(short=(*found.short, int(i)))
    return found


def _with_one_level(found: Observed) -> Observed:
    noise, scale = found.noises[0], found.scale
    are_alike = len({*found.noises}) == 1 and (
        not isinstance(noise, Robust)
        or noise.estimates_scale
        or (not is_traced(scale) and (scale == scale[..., :1]).all())
    )
    if are_alike:
        whole = Block((), 0, found.blocks[-1].end, False)
        return found._replace(blocks=(whole,), noises=(noise,), scale=scale[..., :1], levels=(0,))
    known = [noise.is_known for noise in found.noises]
    levels = (i if is_known else known.index(False) for i, is_known in enumerate(known))
    return found._replace(levels=tuple(levels))


def clusters(groups: Any, y: Any, outputs: Outputs, batch: tuple[int, ...]) -> Array:
    if (codes := labelled(groups, y, outputs, batch)).max() < 1 and len(codes) == 1:
        raise ValueError("Clustered errors need at least two groups.")
    return codes


def labelled(groups: Any, y: Any, outputs: Outputs, batch: tuple[int, ...]) -> Array:
    """`(B or 1, n)`: a number for each point's label. Equal labels have one, in whichever fit."""
    import pandas as pd

    leaves, each = jax.tree.leaves(y), []
    for given, leaf in zip(by_output("groups", groups, y), leaves, strict=True):
        each.append(np.asarray(axes.along_points("groups", given, leaf.shape, batch)))
    codes = pd.factorize(
        np.concatenate([a.ravel() for a in each], dtype=object if each[1:] else None)
    )[0]
    each = [
        part.reshape(a.shape)
        for a, part in zip(each, np.split(codes, np.cumsum([a.size for a in each])), strict=False)
    ]
    if bad := [part < 0 for part in each if (part < 0).any()]:
        raise ValueError(f"groups has no label at {first_position(bad[0])}.")
    pairs = list(zip(each, outputs.shapes, strict=True))
    lead = batch if any(part.ndim > len(shape) for part, shape in pairs) else ()
    whole = [np.broadcast_to(part, lead + shape) for part, shape in pairs]
    return outputs.flatten(whole, (math.prod(lead),))


def _order_as_written(y: Any, outputs: Outputs) -> Array:
    """`(n,)`: each point's place when a dict's outputs keep their order, which JAX does not."""

    def written(node: Any, numbers: Any) -> list[int]:
        if isinstance(node, dict):
            return [i for key in node for i in written(node[key], numbers[key])]
        if isinstance(node, tuple):
            return [i for pair in zip(node, numbers, strict=True) for i in written(*pair)]
        return jax.tree.leaves(numbers)

    places = np.split(np.arange(outputs.size), np.cumsum(outputs.sizes)[:-1])
    leaves = written(y, outputs.tree.unflatten(range(len(places))))
    return np.argsort(np.concatenate([places[i] for i in leaves]))


def _loss_scale(given: Any, batch: tuple[int, ...]) -> Array:
    if given is None:
        return np.array(1.0)
    scale = as_numbers(given, "loss_scale")
    if scale.shape in ((), batch) and (is_traced(scale) or ((scale > 0) & (scale < np.inf)).all()):
        return scale
    raise ValueError(f"loss_scale={given!r} must be one positive number, or one for each fit.")


def _check_possible(
    noise: Noise, block: Block, y: Array, weight: Array, outputs: Outputs, batch: tuple[int, ...],
    chosen: Array,
) -> None:  # fmt: skip
    if not noise.is_scored:
        return
    firsts = itertools.accumulate(outputs.sizes, initial=0)
    if any(block.first <= i < block.end for i in itertools.compress(firsts, outputs.is_complex)):
        raise ValueError(f"The {noise} likelihood is for real counts or values, not a complex y.")
    # A negative count fails only its own fit of a batch.
    if is_traced(y, weight, chosen) or resident_leaves((y, weight)) or (batch and noise.has_wall):
        return
    here = slice(block.first, block.end)
    y, weight = y[:, here], weight if weight.shape == (1,) else weight[..., here]
    bad, rule = noise.fault(y, 1 / np.where(weight != 0, weight, 1))
    if np.any(bad) and (bad := bad & (weight != 0) & np.reshape(chosen, (-1, 1))).any():
        value = "negative" if noise.has_wall else y[bad][0]
        raise ValueError(
            f"The {noise} likelihood is for {rule}, but y is {value} at "
            f"{first_position(bad.reshape(*batch, -1))}{_of(block)}."
        )
