"""Which device solves which fits of an eager call."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxlsq import devices
from jaxlsq.arrays import Array
from jaxlsq.backends.costs import is_sooner_on_host
from jaxlsq.backends.fused.cuda.kernel import is_nvidia
from jaxlsq.backends.reasons import refusal_of_call, refusal_of_model
from jaxlsq.backends.table import Fits, as_index
from jaxlsq.problem.problem import Problem, Structure
from jaxlsq.solvers.stages import LONG_CURVE
from jaxlsq.tracing.analysis import calls_library, derivative_mode, is_plain

WORTH_SENDING = 2**22
"""Jacobians of fewer entries in all are done on the CPU before an accelerator has compiled."""


def choose_devices(problem: Problem, repeats: int = 1, *, is_global: bool = False) -> list[Any]:
    """Where the data are; else where the caller has said; else where the job ends sooner."""
    if resident := devices.resident_leaves(problem.data):
        return sorted(resident[0].sharding.addressable_devices, key=lambda device: device.id)
    if chosen := jax.default_device.value:
        return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
    program = problem.structure.program
    small = repeats * problem.count * problem.points * problem.structure.size < WORTH_SENDING
    if (small and is_plain(program)) or derivative_mode(program) == "differences":
        return _one_host()
    local = jax.local_devices()
    is_known = is_nvidia(local[0]) and hasattr(local[0], "core_count") and _has_kernel(problem)
    if is_known and is_sooner_on_host(problem, local, repeats, is_global=is_global):
        return _one_host()
    return local[:1] if local[0].platform == "cpu" and calls_library(program) else local


def _one_host() -> list[Any]:
    has_cpu = "cpu" in (jax.config.jax_platforms or "cpu")  # type: ignore[attr-defined]
    return jax.local_devices(backend="cpu" if has_cpu else None)[:1]


def _has_kernel(problem: Problem) -> bool:
    """Whether the host would have one. XLA's code there is far slower."""
    structure = problem.structure
    is_free = structure.options.backend != "xla"
    return is_free and not (refusal_of_call(structure, True) or refusal_of_model(structure))


def _is_short(structure: Structure) -> bool:
    """Whether one fit is too little work to share between devices."""
    longest = max(math.prod(shape) for shape, _ in structure.program.types)
    return longest <= LONG_CURVE and structure.points < LONG_CURVE


class Place(NamedTuple):
    """What the choice of a back end needs to know of where a problem runs."""

    devices: tuple[Any, ...]
    rows_are_sharded: bool = False
    is_traced: bool = False

    @classmethod
    def under_trace(cls, problem: Problem) -> "Place":
        is_long = problem.count == 1 and not _is_short(problem.structure)
        first = jax.local_devices(backend=devices.platform())[0]
        return cls((first,), is_long and devices.mesh_of(problem.data) is not None, True)

    @property
    def is_host(self) -> bool:
        return self.devices[0].platform == devices.HOST_PLATFORM


def sent_ahead(problem: Problem, repeats: int) -> Problem:
    """The problem on its one card, if it has one, so that y need not be sent for each repeat."""
    places = choose_devices(problem, repeats)
    if len(places) > 1 or Place(tuple(places)).is_host:
        return problem
    data = problem.structure.map_per_fit(
        lambda array: jax.device_put(array, places[0]), problem.data
    )
    return Problem(problem.structure, data, problem.start)


class Placement:
    """Gives each device a run of the fits: those that it holds already, or else an even share.

    A fit that is `alone` has one run, and the rows of a long one stay as they are sharded.
    """

    def __init__(self, problem: Problem, *, alone: bool) -> None:
        structure, count, data, self.alone = problem.structure, problem.count, problem.data, alone
        self.sharding: Any = None
        """How the fits are sharded, if they came so."""
        if not all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(data)):
            data = devices.settled(data)
            mesh = None if alone else devices.mesh_of(structure.per_fit_arrays(data))
            if mesh and (spec := devices.split(mesh, count, 0))[0]:
                self.sharding = NamedSharding(mesh, spec)
                data = structure.per_fit.map(self._shard, data)
            elif _is_short(structure) if alone else devices.mesh_of(data):
                data = devices.gathered(data)
            problem = Problem(structure, data, problem.start)
        self.problem = problem
        if self.sharding:
            held = self.sharding.addressable_devices_indices_map((count,))
            runs = {range(count)[index]: device for device, (index,) in held.items()}
            self.runs, self.devices = list(runs), tuple(runs.values())
        else:
            self.devices = tuple(choose_devices(problem)[: 1 if alone else None])
            ends = [count * i // len(self.devices) for i in range(len(self.devices) + 1)]
            self.runs = list(map(range, ends, ends[1:]))

    def _shard(self, is_per_fit: bool, array: Array) -> Array:
        if is_per_fit and isinstance(array, jax.Array):
            return jax.device_put(array, self.sharding)
        return devices.to_host(array)

    @property
    def place(self) -> Place:
        return Place(self.devices, self.alone and devices.mesh_of(self.problem.data) is not None)

    def chosen(self, mask: Array | None) -> list[Fits]:
        """For each device, its fits that the `mask` chooses."""
        if mask is None:
            return list(map(Fits, self.runs))
        return [Fits(run.start + np.flatnonzero(mask[as_index(run)])) for run in self.runs]

    def parts(self, array: jax.Array) -> list[jax.Array]:
        """What each device holds of an array."""
        held = {shard.device: shard.data for shard in array.addressable_shards}
        return [held[device] for device in self.devices]

    def on_host(self, which: int) -> Problem:
        """The run of one CPU device, as views in NumPy. Its fits count from the run's first."""
        problem, run = self.problem, as_index(self.runs[which])
        if len(self.runs) == 1 and not devices.resident_leaves(problem.data):
            return problem

        def view(is_per_fit: bool, array: Array) -> np.ndarray:
            if is_per_fit and isinstance(array, jax.Array) and self.sharding:
                return np.asarray(self.parts(array)[which])
            return np.asarray(array)[run] if is_per_fit else np.asarray(array)

        data = problem.structure.per_fit.map(view, problem.data)
        return Problem(problem.structure, data, problem.start[run])

    def complete(self, table: Any) -> Any:
        """The table with what other processes found for their fits, if there are any."""
        if self.sharding is None or self.sharding.is_fully_addressable:
            return table

        def gathered(column: np.ndarray) -> np.ndarray:
            sharded = jax.make_array_from_callback(column.shape, self.sharding, column.__getitem__)
            return devices.to_host(sharded)

        return jax.tree.map(gathered, table)
