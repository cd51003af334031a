"""The arrays that a kernel reads and writes, and how it is told where they are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jaxlsq.backends.fused.ir.graph import Node


class Operand(NamedTuple):
    """A matrix with a row for each fit, or one row for all."""

    name: str
    type: str
    per_fit: bool
    size: int | None
    """The length of a row; None if it has an entry for each point."""


@dataclass(frozen=True)
class KernelSignature:
    type: str
    """That of the floats."""
    fit: tuple[Operand, ...]
    """What the solver's jaxpr takes: the start or state, the bounds, settings and priors."""
    observed: tuple[tuple[Operand, ...], ...]
    """y, any weights and any blocks' numbers, each with an operand for each row of a point."""
    scalars: tuple[Operand, ...]
    columns: tuple[Operand, ...]
    solution: tuple[Operand, ...]
    state: Operand | None
    """Written at least for the fits that are handed over."""
    links: tuple[Operand, ...] = ()
    """The rows of `Data.links`."""

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        return (*self.fit, *sum(self.observed, ()), *self.links, *self.scalars, *self.columns)

    @cached_property
    def outputs(self) -> tuple[Operand, ...]:
        return (*self.solution, *([self.state] if self.state else []))

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def status(self) -> Operand:
        return next(operand for operand in self.solution if operand.name == "status")

    def scratch_before(self, wanted: Operand | None) -> tuple[int, int]:
        """The single vectors and the columns of them ahead of an operand's, or those of all.

        Single vectors come first, so that their places do not depend on the number of points.
        """
        few = along = 0
        per_fit = [operand for operand in self.operands if operand.per_fit]
        for operand in sorted(per_fit, key=lambda operand: operand.size is None):
            if operand is wanted:
                break
            few, along = few + (operand.size or 0), along + (operand.size is None)
        return few, along


class Arguments:
    """What a kernel is told when it is launched, as nodes. Each target has its own convention."""

    count: Node
    """Of fits; at least one."""
    points: Node
    depth: Node
    """The turns in a block of points; or how many turns lanes may idle before they are refilled."""
    lanes: Node
    kept: Node
    reserved: Node
    """The addresses of scratch memory: for `LaneLayout.keep` and `LaneLayout.reserve`."""
    curves: Node
    function: Node
    work: Node
    sizes: Node
    """Those for `LaneLayout.reserve_curves`; and of a `WholeCurve`'s code, memory and sizes."""

    def address(self, operand: Operand, fit: Any, position: Any) -> Node:
        raise NotImplementedError

    def for_each_fit(self, visit: Callable[[Node], None]) -> None:
        """Visit the fits that this launch, or this thread of it, is to do."""
        raise NotImplementedError
