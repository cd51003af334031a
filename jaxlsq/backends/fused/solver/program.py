"""The whole scalar program of a kernel: one stage of the solver, or the model's values alone."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.backends.fused.ir.graph import I8, I32, Graph, Node
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.lazy import Lazy
from jaxlsq.backends.fused.model.points import PointModel
from jaxlsq.backends.fused.model.reading import reading_of
from jaxlsq.backends.fused.solver.interpret import SolverInterpreter
from jaxlsq.backends.fused.solver.layouts import LaneLayout, PointsAcrossLanes
from jaxlsq.backends.fused.solver.objective import CACHED_TRACES, Reduction, SolverSpec, trace_task
from jaxlsq.backends.fused.solver.operands import KernelSignature, Operand
from jaxlsq.backends.fused.solver.replay import model_at
from jaxlsq.problem.problem import Structure
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution
from jaxlsq.solvers.stages import Stage
from jaxlsq.solvers.state import State
from jaxlsq.tracing.analysis import integrates, is_smooth

_NOTHING = Lazy.of((0,), [])


def _scalars(model: PointModel, kind: str) -> tuple[Operand, ...]:
    return tuple(Operand(f"scalars {i}", kind, *group) for i, group in enumerate(model.scalars))


def _columns(model: PointModel, kind: str) -> tuple[Operand, ...]:
    return tuple(Operand(f"column {i}", kind, flag, None) for i, flag in enumerate(model.columns))


class Solving(NamedTuple):
    """A kernel that runs one stage, or one reduction, for each fit."""

    model: PointModel
    solver: SolverSpec
    task: Stage | Reduction
    per_fit: tuple[bool, ...]
    """For the weights, the two bounds, the settings, the priors and the links."""

    @classmethod
    def of(
        cls,
        structure: Structure,
        task: Stage | Reduction,
        *,
        is_weighted: bool,
        model: PointModel | None = None,
    ) -> "Solving":
        model, flags, smooth = (
            model or reading_of(structure).model,
            structure.per_fit,
            is_smooth(structure.program),
        )
        solver = SolverSpec(
            structure.options,
            structure.dtype,
            tuple(structure.linear),
            model.rows,
            smooth,
            is_weighted,
            integrates(structure.program),
        )
        return cls(
            model,
            solver,
            task,
            (
                flags.weight,
                flags.lower,
                flags.upper,
                flags.settings,
                bool(flags.prior),
                bool(flags.links),
            ),
        )

    @property
    def size(self) -> int:
        return len(self.solver.linear)

    @property
    def keeps_history(self) -> bool:
        return isinstance(self.task, Stage) and self.solver.options.history

    def signature(self) -> KernelSignature:
        kind, size = scalars.type_of(self.solver.dtype), self.size
        weight, lower, upper, settings, prior, links = self.per_fit
        closed = trace_task(self.solver, self.task)
        fit = (
            Operand("begin", kind, True, closed.in_avals[0].size),
            Operand("lower", kind, lower, size),
            Operand("upper", kind, upper, size),
            Operand("given settings", kind, settings, closed.in_avals[3].size),
            *(Operand("prior", kind, prior, aval.size) for aval in closed.in_avals[4:]),
        )
        rows = range(self.model.rows)
        y = tuple(Operand(f"y {i}", kind, True, None) for i in rows)
        weights = tuple(Operand(f"weight {i}", kind, weight, None) for i in rows)
        has_state = isinstance(self.task, Stage) and not self.task.last
        avals = closed.out_avals[: -1 if has_state else None]
        whole = {name: I8 if t is np.int8 else I32 for name, t in INTEGER_TYPES.items()}
        is_traced = isinstance(self.task, Stage) and self.task.is_traced
        names = (name for name in Solution._fields if name != ("errors" if is_traced else "basis"))
        solution = tuple(
            Operand(name, whole.get(name, kind), True, math.prod(a.shape))
            for name, a in zip(names, avals, strict=False)
        )
        if self.keeps_history:
            steps = self.solver.options.max_steps + 1
            solution = (*solution[:-1], solution[-1]._replace(size=steps * (1 + size)))
        state = Operand("state", kind, True, State.length(size)) if has_state else None
        blocks = tuple(Operand(f"block {i}", kind, False, None) for i in rows)
        has_blocks = len(self.solver.options.blocks) > 1
        observed = (y, weights if self.solver.is_weighted else (), blocks if has_blocks else ())
        return KernelSignature(
            kind,
            fit,
            observed,
            _scalars(self.model, kind),
            _columns(self.model, kind),
            solution,
            state,
            tuple(Operand(name, kind, links, None) for name in ("offset", "gap"))
            * self.solver.options.blocks.is_serial,
        )

    def write(self, layout: LaneLayout) -> None:
        closed, signature = trace_task(self.solver, self.task), layout.signature
        layout.is_hasty = isinstance(self.task, Stage) and self.task.algebra == "normal equations"

        def run() -> list[Lazy]:
            inputs = [
                Lazy.of(aval.shape, [layout.entry(operand, i) for i in range(aval.size)])
                for operand, aval in zip(signature.fit, closed.in_avals, strict=True)
            ]
            with layout.graph.contracting():
                solver = SolverInterpreter(layout)
                found = zip(signature.outputs, solver.run(closed, inputs), strict=True)
                return [
                    _NOTHING if each.name == "history" else solver.output(a) for each, a in found
                ]

        layout.build(run)


@lru_cache(maxsize=CACHED_TRACES)
def reducing(structure: Structure, task: Reduction, is_weighted: bool) -> tuple[Solving, Any]:
    """The program of a reduction, and the shapes and types of one fit's results."""
    program = Solving.of(structure, task, is_weighted=is_weighted)
    return program, task.traced(program.solver)[1]


class Evaluating(NamedTuple):
    """A kernel that gives the model's values and, for each of `slopes` parameters, their slopes."""

    model: PointModel
    dtype: np.dtype
    size: int
    slopes: int

    def signature(self) -> KernelSignature:
        kind, count = scalars.type_of(self.dtype), self.model.rows * (1 + self.slopes)
        fit = (Operand("begin", kind, True, self.size),)
        outputs = tuple(Operand(f"output {i}", kind, True, None) for i in range(count))
        return KernelSignature(
            kind,
            fit,
            ((), ()),
            _scalars(self.model, kind),
            _columns(self.model, kind),
            outputs,
            None,
        )

    def write(self, layout: LaneLayout) -> None:
        assert isinstance(layout, PointsAcrossLanes)
        graph: Graph = layout.graph

        def at_point(turn: Node, _: list[Node]) -> list[Node]:
            params = [layout.entry(layout.signature.fit[0], i) for i in range(self.size)]
            found = model_at(layout, point := layout.point(turn), params, slopes=self.slopes > 0)
            for operand, value in zip(layout.signature.outputs, found, strict=False):
                address = layout.arguments.address(operand, layout.fit, point.position)
                graph.store(address, graph.splat(value))
            return []

        def run() -> list[Lazy]:
            graph.count(0, layout.turns, [], at_point)
            return [_NOTHING] * len(layout.signature.outputs)

        layout.build(run)
