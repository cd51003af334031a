"""An initial value problem as the integrator takes it: a program, and the arrays that it reads."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jaxlsq.arrays import Array
from jaxlsq.ode.inlining import inlined
from jaxlsq.ode.pulses import Pulses
from jaxlsq.ode.switches import Switches
from jaxlsq.tracing.analysis import MOVES, STEEP, primitives_in
from jaxlsq.tracing.guarded import NONLINEAR
from jaxlsq.tracing.program import Program

CACHED_SYSTEMS = 64
_PASSING = MOVES | {"add", "sub", "neg", "mul", "square", "dot_general", "convert_element_type"}
"""What is not finite does not become so by these."""


class Events(NamedTuple):
    """In the order of their times. Those at infinity never happen."""

    times: Array
    """`(e,)`."""
    jumps: Array
    """`(e, n)`: what each adds to the states."""
    inflows: Array | None
    """`(e, n)`: what each adds to the rates from then on."""


class Control(NamedTuple):
    rtol: Array
    depth: Array
    """Tails are followed down to this share of their peaks, and not at all if it is 1."""
    atol: Array | None
    """`(n,)`: a limit on the error that a state is allowed on account of its peak."""
    max_step: Array | None
    max_steps: Array


class Operands(NamedTuple):
    """For m times and n states. A like tuple, with None for zeros, holds their tangents."""

    times: Array
    """`(m,)`: those before `t0` come first. On each side they lead away from it."""
    y0: Array
    t0: Array
    events: Events | None
    inputs: tuple[Array | None, ...]
    """Those of the program."""
    control: Control | None


@dataclass(frozen=True)
class System:
    """All that the integrator's code depends on, beside the shapes of its operands."""

    program: Program
    """From t and y to the rates."""
    tree: Any
    """The structure of the `Operands`."""
    has_past: bool
    """Whether a time may be before `t0`."""
    has_default_accuracy: bool
    """Whether a fit may choose another `rtol`."""

    @staticmethod
    @lru_cache(maxsize=CACHED_SYSTEMS)
    def of(*fields: Any) -> "System":
        """One object for equal fields, which keeps what it has traced."""
        return System(*fields)

    @cached_property
    def rates(self) -> Any:
        """`rates(t, y, inputs)`. It is traced once, however often it is used."""

        def rates(t: Array, y: Array, inputs: Any) -> Array:
            return self.program((t, y), inputs, for_xla=False)[0].astype(y.dtype)

        return jax.jit(rates)

    @cached_property
    def slope(self) -> Any:
        """`slope(t, y, inputs, dt, dy, moves)`: the tangent of the rates."""
        return jax.jit(lambda *args: tangent_of(self.rates, args[:3], args[3:]))

    @property
    def operations(self) -> int:
        """Roughly, those of the rates on single numbers."""
        program = self.program
        computing = (op for op in program.ops if op.primitive.name not in ("slice", "squeeze"))
        return sum(
            max(math.prod(program.shape(v)) for v in (*op.args, *op.outs)) for op in computing
        )

    @cached_property
    def needs_guards(self) -> bool:
        """Whether a slope within the rates may be infinite although they are finite."""
        unbounded: set[Any] = set()
        for op in self.program.ops:
            name = op.primitive.name
            if name in STEEP or [*jaxprs_in_params(op.params)]:
                return True
            passes = name in _PASSING or (name == "integer_pow" and op.params["y"] > 0)
            absorbed = () if passes else op.args[1:] if name == "div" else op.args
            if not unbounded.isdisjoint(absorbed):
                return True
            if not unbounded.isdisjoint(op.args) or (name in NONLINEAR and not passes):
                unbounded.update(op.outs)
        return False

    @property
    def outline(self) -> Any:
        """Its share of that of a model's program."""
        return self.program.outline

    @cached_property
    def _inlined(self) -> Program:
        return inlined(self.program)

    @cached_property
    def switches(self) -> Switches:
        return Switches(self._inlined)

    @cached_property
    def pulses(self) -> Pulses:
        """Those of the time alone."""
        return Pulses(self._inlined, of_states=False)

    @cached_property
    def state_pulses(self) -> Pulses:
        return Pulses(self._inlined, of_states=True)

    @cached_property
    def watches_states(self) -> bool:
        """Whether a switch or a pulse is timed by a state."""
        return bool(self.state_pulses) or not self.switches.is_timed.all()

    @cached_property
    def hides_inputs(self) -> bool:
        """Whether a `while` has a switch or a pulse of the time. Its turns cannot be laid out."""
        if not any("while" in primitives_in(op) for op in self.program.ops):
            return False
        whole = inlined(self.program, with_first_turns=True)
        found = Switches(whole).is_timed.sum() + len(Pulses(whole, of_states=False))
        return bool(found > self.switches.is_timed.sum() + len(self.pulses))


def tangent_of(function: Any, primals: Any, tangents: Any) -> Any:
    """That of `function(*primals)`, where None stands for zeros among the leaves of `tangents`."""
    tree: Any
    leaves, tree = jax.tree.flatten(primals, is_leaf=lambda leaf: leaf is None)
    moves = {i: m for i, m in enumerate(tree.flatten_up_to(tangents)) if m is not None}

    def moved(values: dict[int, Array]) -> Any:
        return function(*tree.unflatten([values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(moved, ({i: jnp.asarray(leaves[i]) for i in moves},), (moves,))[1]
