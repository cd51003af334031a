"""What a call has become: a problem, and what is needed to read its solution."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.problem import correlated, orthogonal
from jaxlsq.problem.correlated import Correlated
from jaxlsq.problem.effects import Effects
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.options import Options
from jaxlsq.problem.problem import Data, Problem, Ragged
from jaxlsq.problem.ready import ReadyGuess
from jaxlsq.tracing.trace import Memo, Traced


class Block(NamedTuple):
    """The points from `first` up to `end`, which have one noise."""

    path: tuple[Any, ...]
    """The keys that lead to it in y; none if it is all of y."""
    first: int
    end: int
    has_sigma: bool
    """Whether its weights came from standard deviations, which a plot can show."""

    @property
    def name(self) -> Any:
        return self.path[0] if len(self.path) == 1 else self.path


@dataclass(frozen=True, eq=False, kw_only=True)
class Specification:
    """The model and the shapes by which flat arrays become the user's again. It holds no data."""

    model: BoundModel
    outputs: Outputs
    batch: tuple[int, ...] = ()
    shared: tuple[int, ...] = ()
    """The positions, among the free parameters, of those common to all fits."""
    blocks: tuple[Block, ...] = ()
    runs: tuple[Correlated, ...] = ()
    tied_priors: tuple[str, ...] = ()
    """The tied names that have priors."""

    def specified(self, **changes: Any) -> dict[str, Any]:
        """These fields alone, for making another kind of specification."""
        return {name: getattr(self, name) for name in Specification.__dataclass_fields__} | changes

    def stated(
        self, traced: Traced, per_fit: dict[str, Any], data: Data, start: Array, options: Options
    ) -> Problem:
        """The problem of the `traced` model, whose inputs take the place of any in the `data`."""
        traced = correlated.with_decorrelation(
            traced, self.runs, correlated.inputs_of(self.runs, data.inputs)
        )
        if (priors := options.blocks.priors).tied + priors.walls and priors.ties is None:
            ties = self.model.trace_ties([*self.tied_priors, *self.model.bounded], per_fit)
            options = options.with_blocks(priors=dataclasses.replace(priors, ties=ties.program))
        ragged = None
        if "length" in per_fit:
            lengths, fits = np.unique(per_fit["length"], return_index=True)
            each = {
                n: correlated.with_decorrelation(
                    self.model.trace(shortened(per_fit, [fit], n), None, start[fit], False),
                    *correlated.shortened(self.runs, data.inputs, n),
                )
                for n, fit in zip(lengths.tolist(), fits, strict=True)
            }
            place = [leaf is per_fit["length"] for leaf in jax.tree.leaves(per_fit)].index(True)
            ragged = Ragged(each, 1 + place)
        return Problem.of(traced, data, start, options, ragged)


def shortened(per_fit: dict[str, Any], fits: Any, length: int | None) -> dict[str, Any]:
    """What these fits have of their own, for their first so many points."""

    def cut(array: Array) -> Array:
        return array[fits, :length] if array.ndim > 1 else array[fits]

    return {
        key: jax.tree.map(cut if key in ("x", orthogonal.KEY) else lambda array: array[fits], value)
        for key, value in per_fit.items()
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class Setup(Specification):
    """With the data, ready to be solved."""

    problem: Problem
    x: Any
    """What is common to the fits: x, or the `args` of `least_squares`."""
    per_fit: dict[str, Any]
    """What is not, such as `"x"` and `"fixed"`, with a flat axis over the fits in front."""
    mask: Array | None = None
    """`(B,)`."""
    effects: Effects | None = None
    """The random parameters, which count among the `shared` ones, as their means are."""
    needs_check: bool = False
    memo: Memo = field(default_factory=Memo)
    guess: ReadyGuess | None = None
    """That which found the starts, if they need checking: it did so for the batch as a whole, or
    there are ties or priors."""
    has_default_start: bool = False
    """Whether there was no p0, and no guess either."""
    unstarted: tuple[str, ...] = ()
    """The parameters of the noise whose starts are to come from a first, rough fit."""
    clusters: Array | None = None
    """`(B or 1, n)`: the number of each point's cluster, if the errors are to allow for them."""

    @property
    def has_errors_in_x(self) -> bool:
        return orthogonal.points_in(self.per_fit) is not None

    def with_exact_x(self, *, traced: bool) -> "Setup":
        """The same fits of the model without its wrapper. They keep no history."""
        problem, per_fit = self.problem, orthogonal.with_points(self.per_fit, None)
        plain = self.model.trace(per_fit, self.x, problem.start[0], traced)
        dtype, options = problem.structure.dtype, problem.structure.options
        inputs = tuple(
            a.astype(dtype) if a.dtype.kind == "f" and a.dtype != dtype else a for a in plain.inputs
        )
        problem = self.stated(
            plain._replace(inputs=inputs), per_fit, problem.data, problem.start, options
        )
        return dataclasses.replace(
            self, problem=problem.with_options(history=False), per_fit=per_fit
        )
