"""Which device solves which fits, and how chunks of their data get there."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxlsq import devices
from jaxlsq.arrays import Array
from jaxlsq.batch.kernels import local_sharding
from jaxlsq.problem.analysis import calls_library, derivative_mode, is_plain
from jaxlsq.problem.problem import Data, Problem

WORTH_SENDING = 2**22
"""Jacobians of fewer entries in all are done on the CPU before an accelerator has compiled."""


def choose_devices(problem: Problem) -> list[Any]:
    """Where the data are; else where the caller has said; else what suits the size of the job."""
    if resident := devices.resident_leaves(problem.data):
        return sorted(resident[0].sharding.addressable_devices, key=lambda device: device.id)
    if chosen := jax.default_device.value:
        return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
    local, program = jax.local_devices(), problem.form.program
    small = problem.count * problem.points * problem.form.size < WORTH_SENDING
    is_black_box = derivative_mode(program) == "differences"
    if not (is_black_box or (small and is_plain(program))):
        return local[:1] if local[0].platform == "cpu" and calls_library(program) else local
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return (jax.local_devices(backend="cpu") if has_cpu else local)[:1]


class Placement:
    """Gives each device a run of the fits: those that it holds already, or else an even share."""

    def __init__(self, problem: Problem) -> None:
        self.form, count, data = problem.form, problem.count, devices.settled(problem.data)
        mesh = devices.mesh_of(self.form.own_arrays(data))
        self.whole: Any = None
        """How the fits are sharded, if they came so."""
        if mesh and (spec := devices.split(mesh, count, 0))[0]:
            self.whole = NamedSharding(mesh, spec)
            held = self.whole.addressable_devices_indices_map((count,))
            runs = {range(count)[index]: device for device, (index,) in held.items()}
            self.runs, self.devices = list(runs), tuple(runs.values())
        else:
            # Only what is on one device can be used where it is.
            data = devices.gathered(data) if devices.mesh_of(data) else data
            self.devices = tuple(choose_devices(Problem(self.form, data, problem.start)))
            ends = [count * i // len(self.devices) for i in range(len(self.devices) + 1)]
            self.runs = list(map(range, ends, ends[1:]))
        self.data = jax.tree.map(self._place, self.form.per_fit, data)

    def _place(self, own: bool, array: Array) -> Array:
        if not own:
            array = devices.to_host(array) if self.whole else array
            return jax.device_put(array, local_sharding(self.devices, None))
        if self.whole and isinstance(array, jax.Array):
            return jax.device_put(array, self.whole)
        return array

    def chunk(self, fits: list[Any], size: int, used: int) -> Data:
        """The data of `size` fits a device. Each device's last one is repeated up to `used`."""

        def rows(array: Array) -> Array:
            parts = [self._rows(array, i, some, size, used) for i, some in enumerate(fits)]
            return self.join(parts, 0)

        return self.form.map_own(rows, self.data)

    def _rows(self, array: Array, which: int, fits: Any, size: int, used: int) -> Array:
        if isinstance(array, np.ndarray):
            return padded(array[as_index(fits)], size, used)
        shard, first = self.parts(array)[which], self.runs[which].start
        if isinstance(fits, range):
            return _run_of(shard, fits.start - first, size)
        return take(shard, padded(fits - first, size, size), 0)

    def join(self, parts: list[Array], axis: int) -> Array:
        """One array that is sharded along `axis`, from a part for each device."""
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] *= len(parts)
        return jax.make_array_from_single_device_arrays(
            tuple(shape), local_sharding(self.devices, axis), jax.device_put(parts, [*self.devices])
        )

    def parts(self, array: jax.Array) -> list[jax.Array]:
        """What each device holds of an array; the inverse of `join`."""
        held = {shard.device: shard.data for shard in array.addressable_shards}
        return [held[device] for device in self.devices]

    def complete(self, array: np.ndarray) -> np.ndarray:
        """`(..., B)` with what other processes found for their fits, if there are any."""
        if self.whole is None or self.whole.is_fully_addressable:
            return array
        spec = devices.split(self.whole.mesh, array.shape[-1], array.ndim - 1)
        sharded = jax.make_array_from_callback(
            array.shape, self.whole.update(spec=spec), array.__getitem__
        )
        return devices.to_host(sharded)


def as_index(fits: Any) -> Any:
    """A slice for a range, so that NumPy does not copy."""
    return slice(fits.start, fits.stop) if isinstance(fits, range) else fits


def padded(rows: np.ndarray, size: int, used: int) -> np.ndarray:
    """`size` rows: these, the last again up to `used`, and zeros that nothing looks at."""
    if len(rows) == size:
        return rows
    full = np.zeros((size, *rows.shape[1:]), rows.dtype)
    if len(rows):
        full[: len(rows)], full[len(rows) : used] = rows, rows[-1]
    return full


@partial(jax.jit, static_argnums=2)
def take(array: Array, index: Array, axis: int) -> Array:
    return jnp.take(array, index, axis, mode="clip")


@partial(jax.jit, static_argnums=2)
def _run_of(array: Array, first: Array, size: int) -> Array:
    return take(array, first + jnp.arange(size), 0)
