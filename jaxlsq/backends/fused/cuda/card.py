"""A GPU's kernel on the chunks of an eager batch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.table import as_index
from jaxlsq.backends.xla.kernels import Kernel, some_rows
from jaxlsq.backends.xla.tiling import Tiling, room_on, senders
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.settling import settles
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.status import Status

WIDTHS = (2**6, 2**10, 2**14, 2**18)
"""Of a chunk. Each is compiled by itself, so there are few. The last fills an H100 eight times."""
MOST_NUMBERS = 2**25
"""In a chunk's inputs and outputs together."""
COPIES = 3
"""Of each array on the card: as it was sent, widened, and transposed."""
SELDOM = ("steps", "status", "n_obs", "dof", "roles", "settings")
"""But for the first, these fields are the same in nearly all of a chunk's solutions."""
UNUSUAL = 255


class Sent(NamedTuple):
    """A chunk's solutions. The bus is the limit, so the last two are fetched only if needed."""

    always: dict[str, Array]
    steps: Array
    """One byte, which is `UNUSUAL` for a fit whose row of `rest` is needed."""
    usual: Array
    """The row that the others have."""
    rest: Array
    """Those of the `SELDOM` fields that are not sent `always`, side by side."""
    cov_root: Array


class CardKernel(Kernel):
    """One launch takes every fit of the chunk to the end of its stage."""

    is_fused = True

    @staticmethod
    def tilings(structure: Structure, devices: Sequence[Any], count: int) -> tuple[Tiling, Tiling]:
        inputs = zip(structure.program.inputs, structure.per_fit.inputs[1:], strict=True)
        numbers = sum(
            math.prod(structure.program.shape(each)) for each, per_fit in inputs if per_fit
        )
        numbers += 2 * structure.points + 2 * State.length(structure.size) + structure.size**2
        room = room_on(devices) // (senders() * COPIES * structure.dtype.itemsize)
        # What is sent to fill up the last chunk is at most three times the batch.
        width = next((width for width in WIDTHS if 4 * width >= count), WIDTHS[-1])
        while width > 1 and width * numbers > min(room, MOST_NUMBERS):
            width //= 2
        return (Tiling(width, width, senders()),) * 2

    @property
    def _is_triangular(self) -> bool:
        """Whether the covariance's factor is: a sandwich mixes its columns."""
        return not self.structure.options.has_sandwich

    def _chunk(self, data: Data, begin: Array, orders: Array) -> tuple[Sent, Array]:
        options, chosen = self.structure.options, jnp.arange(len(begin)) < orders[0, 0]
        found, states = cuda.solve_traced(self.structure, self.stage, data, begin, chosen)
        fields = {name: each for name, each in found._asdict().items() if each is not None}
        cov_root, steps = fields.pop("cov_root"), fields["steps"]
        varying = ["params", "errors", "sse"]
        if options.blocks.is_least_squares and not options.blocks.priors:
            del fields["cost"]
        else:
            varying.append("cost")
        is_settled = settles(options, firms_wall=self.stage.probes) or options.blocks.keeps_noise
        varying += ["settings"] * (is_settled or self.structure.per_fit.settings)
        always = {name: fields.pop(name) for name in varying}
        rest = jnp.column_stack([fields.get(name, begin[:, :0]) for name in SELDOM])
        rank = jnp.where(found.status == Status.CONVERGED, found.dof, -1)
        usual = rest[jnp.argmax(rank - found.roles.any(axis=1) / 2)][None]
        is_usual = (rest == usual)[:, 1:].all(axis=1) & (steps < UNUSUAL)
        if self._is_triangular:
            cov_root = cov_root[:, *np.triu_indices(self.structure.size)]
        steps = jnp.where(is_usual, steps, UNUSUAL).astype(np.uint8)
        return Sent(always, steps, usual, rest, cov_root), states

    def deliver(self, sent: Sent, table: Solution, fits: Any) -> tuple[Array, Array]:
        count, index, size = len(fits), as_index(fits), self.structure.size
        fetch = sent._replace(rest=None, cov_root=None if table.cov_root is None else sent.cov_root)
        always, steps, usual, _, packed = jax.device_get(fetch)
        also = {} if table.cost is table.sse else {"cost": always["sse"]}
        for name, column in (also | always).items():
            getattr(table, name)[index] = column[:count]
        if packed is not None and self._is_triangular:
            packed, triangles = np.zeros((count, size, size), packed.dtype), packed
            packed[:, *np.triu_indices(size)] = triangles[:count]
        if packed is not None:
            table.cov_root[index] = packed[:count]  # type: ignore[index]
        unusual = np.flatnonzero(steps[:count] == UNUSUAL)
        rows = some_rows(sent.rest, unusual)
        places = fits.start + unusual if isinstance(fits, range) else fits[unusual]
        first = 0
        for name in (name for name in SELDOM if name not in always):
            column = getattr(table, name).reshape(len(table.status), -1)
            part = slice(first, first := first + column.shape[1])
            if name == "steps":
                column[index, 0] = steps[:count]
            else:
                # As one item, a short row is repeated several times faster.
                item = f"V{column[0].nbytes}"
                column.view(item)[index] = usual[:, part].astype(column.dtype).view(item)
            column[places] = rows[:, part]
        left = np.flatnonzero(table.status[index] <= RUNNING)
        return left, table.status[index][left]
