"""A call's data as blocks of points: one curve, its named outputs, or several experiments."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.devices import resident_leaves
from jaxlsq.noise.base import Noise
from jaxlsq.problem import axes, correlated
from jaxlsq.problem.correlated import Correlated
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.observations import Observations, Outputs, by_output
from jaxlsq.problem.options import Request
from jaxlsq.problem.setup import Block, Setup
from jaxlsq.tracing.composing import leaves_read
from jaxlsq.tracing.program import Program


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
    runs: tuple[Correlated, ...] = ()
    run_inputs: tuple[Array, ...] = ()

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
    (noise, constants), (y, weight) = request.noise.parted(), given.flatten(outputs, batch, chosen)
    _check_possible(noise, y, weight, outputs, batch, chosen)
    blocks = [Block((), 0, outputs.size, given.sigma is not None or request.y_cov is not None)]
    is_weighted = any(each is not None for each in (given.sigma, given.weights, request.y_cov))
    if has_y and len(outputs.sizes) > 1 and not (noise.is_known or is_weighted):
        ends = np.cumsum(outputs.sizes).tolist()
        paths = (path for path, _ in jax.tree.leaves_with_path(given.y))
        blocks = [
            Block(tuple(map(_key_of, path)), end - size, end, False)
            for path, size, end in zip(paths, outputs.sizes, ends, strict=True)
        ]
    scale = _loss_scale(request.loss_scale, batch)
    scale = namespace(scale).repeat(
        scale.reshape(-1, 1) if scale.shape else scale[None], len(blocks), -1
    )
    found = Observed(
        y, weight, tuple(blocks), (noise,) * len(blocks), scale, (constants,) * len(blocks)
    )
    if request.y_cov is None:
        return found
    is_plain = request.cov == "classical" and noise.is_likelihood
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


def of_experiments(experiments: Mapping[str, Setup]) -> Observed:
    """Side by side, in the order of their names, in which JAX puts the outputs."""
    parts, first = [], 0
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
                blocks.noises,
                blocks.settings(data.settings).scale,
                tuple(blocks.constants(blocks.settings(data.settings))),
                tuple(r._replace(first=first + r.first, end=first + r.end) for r in setup.runs),
                correlated.inputs_of(setup.runs, data.inputs),
            )
        )
        first += setup.outputs.size
    return Observed._make(
        sum(each, ()) if isinstance(each[0], tuple) else namespace(*each).concatenate(each, -1)
        for each in zip(*parts, strict=True)
    )


def parameters_read(found: Observed, outputs: Outputs, program: Program) -> Array:
    """`(K, p)`: which parameters each block may depend on."""
    sizes = [math.prod(program.shape(leaf)) for leaf in program.params]
    reads, firsts = np.zeros((len(found.blocks), len(sizes)), bool), np.cumsum([0, *outputs.sizes])
    for first, leaves in zip(firsts, leaves_read(program), strict=False):
        for row, block in zip(reads, found.blocks, strict=True):
            row[[*leaves]] |= block.first <= first < block.end
    return reads.repeat(sizes, axis=1)


def estimable(found: Observed, reads: Array, *, is_joint: bool) -> Observed:
    """A block needs more points than its equal share of the parameters, to show its noise.

    If a named output is shorter than that, all the outputs have one noise.
    """
    shares = (reads / np.maximum(reads.sum(axis=0), 1)).sum(axis=1)
    for block, noise, share in zip(found.blocks, found.noises, shares, strict=True):
        count = block.end - block.first
        if not is_joint and count <= share:
            whole = Block((), 0, found.blocks[-1].end, False)
            return found._replace(blocks=(whole,), noises=(noise,), scale=found.scale[..., :1])
        if is_joint and not is_traced(found.y, found.weight):
            count = ((found.y == found.y) & (found.weight != 0))[0, block.first : block.end].sum()
        if not noise.is_known and 0 < count <= share:
            raise ValueError(
                f"The experiment {block.name!r} has {count} usable points, too few to estimate "
                "its noise. Give its sigma, with absolute_sigma=True."
            )
    return found


def clusters(groups: Any, y: Any, outputs: Outputs, batch: tuple[int, ...]) -> Array:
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
    if codes.max() < 1 and not lead:
        raise ValueError("Clustered errors need at least two groups.")
    whole = [np.broadcast_to(part, lead + shape) for part, shape in pairs]
    return outputs.flatten(whole, (math.prod(lead),))


def _key_of(key: Any) -> Any:
    return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))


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
    noise: Noise, y: Array, weight: Array, outputs: Outputs, batch: tuple[int, ...], chosen: Array
) -> None:
    if not noise.is_scored:
        return
    if any(outputs.is_complex):
        raise ValueError(f"The {noise} likelihood is for real counts or values, not a complex y.")
    # A negative count fails only its own fit of a batch.
    if is_traced(y, weight, chosen) or resident_leaves((y, weight)) or (batch and noise.has_wall):
        return
    bad, rule = noise.fault(y, 1 / np.where(weight != 0, weight, 1))
    if np.any(bad) and (bad := bad & (weight != 0) & np.reshape(chosen, (-1, 1))).any():
        value = "negative" if noise.has_wall else y[bad][0]
        raise ValueError(
            f"The {noise} likelihood is for {rule}, but y is {value} at "
            f"{first_position(bad.reshape(*batch, -1))}."
        )
