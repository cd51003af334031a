"""What a call has become: a problem, and what is needed to read its solution."""

from dataclasses import dataclass, fields
from typing import Any

from jaxlsq.arrays import Array
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.ready import ReadyGuess


@dataclass(frozen=True, eq=False, kw_only=True)
class Specification:
    """The model and the shapes by which flat arrays become the user's again. It holds no data."""

    model: BoundModel
    outputs: Outputs
    batch: tuple[int, ...] = ()
    shared: tuple[int, ...] = ()
    """The positions, among the free parameters, of those common to all fits."""
    has_sigma: bool = False
    """Whether the weights came from standard deviations, which a plot can show."""

    def specified(self, **changes: Any) -> dict[str, Any]:
        """These fields alone, for making another kind of specification."""
        return {field.name: getattr(self, field.name) for field in fields(Specification)} | changes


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
    needs_check: bool = False
    per_fit_names: frozenset[str] = frozenset()
    """Those in `p0` and `fixed` that had a value for each fit."""
    guess: ReadyGuess | None = None
    """That which found the starts, if it did so for the batch as a whole."""
    clusters: Array | None = None
    """`(B or 1, n)`: the number of each point's cluster, if the errors are to allow for them."""
