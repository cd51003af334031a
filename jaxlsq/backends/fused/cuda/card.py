"""A GPU's kernel on the chunks of an eager batch."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.xla.kernels import Kernel
from jaxlsq.backends.xla.tiling import Tiling, room_on, senders
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution
from jaxlsq.solvers.settling import settles
from jaxlsq.solvers.state import State

WIDTHS = (2**6, 2**10, 2**14, 2**18)
"""Of a chunk. Each is compiled by itself, so there are few. The last fills an H100 eight times."""
MOST_NUMBERS = 2**25
"""In a chunk's inputs and outputs together."""
COPIES = 3
"""Of each array on the card: as it was sent, widened, and transposed."""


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
        return not self.structure.options.is_sandwich

    def _chunk(self, data: Data, begin: Array, orders: Array) -> tuple[Solution, Array]:
        """Whole numbers go back in their own types, and what the host can infer stays behind."""
        options, chosen = self.structure.options, jnp.arange(len(begin)) < orders[0, 0]
        found, states = cuda.solve_traced(self.structure, self.stage, data, begin, chosen)
        is_alike = not (
            settles(options, firms_wall=self.stage.probes)
            or options.blocks.keeps_noise
            or self.structure.per_fit.settings
        )
        cov_root: Any = found.cov_root
        return found._replace(
            cov_root=cov_root[:, *np.triu_indices(self.structure.size)]
            if self._is_triangular
            else cov_root,
            cost=None
            if options.blocks.is_least_squares and not options.blocks.priors
            else found.cost,
            settings=found.settings[:1] if is_alike else found.settings,
            **{name: getattr(found, name).astype(kind) for name, kind in INTEGER_TYPES.items()},
        ), states

    def unpack(self, sent: Solution) -> Solution:
        cov_root: Any = sent.cov_root
        if self._is_triangular:
            size = self.structure.size
            cov_root = np.zeros((len(cov_root), size, size), cov_root.dtype)
            cov_root[:, *np.triu_indices(size)] = sent.cov_root
        return sent._replace(cov_root=cov_root, cost=sent.sse if sent.cost is None else sent.cost)
