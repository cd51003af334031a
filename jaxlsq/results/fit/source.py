"""What a nonlinear result keeps of its problem, in order to predict and to fit again."""

import sys
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.devices import fetched, resident_leaves, spans_processes
from jaxlsq.problem.correlated import inputs_of, with_decorrelation
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.options import Options
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.problem.setup import Specification
from jaxlsq.tracing.blackbox import Blackbox


@dataclass(frozen=True, eq=False)
class Labels:
    """What the data were called, if they came from pandas."""

    x: Any = None
    y: Any = None
    fits: Any = None

    def _replace(self, fits: Any) -> "Labels":
        return self if fits is self.fits else Labels(self.x, self.y, fits)


NO_LABELS = Labels()
SAME_INPUT_POWER = 0.75
"""An input of the model is unchanged within eps to this, which allows for another machine."""
CHANGED = (
    "Something that the model reads, such as a class attribute or a table, has changed since the "
    "fit. Restore it, or fit again."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Specification):
    """The part that is not arrays. The structure is None after pickling, and is traced again."""

    structure: Structure | None = None
    per_fit: Any = None
    """Which of the data's arrays have an axis over the fits."""
    options: Options
    args: tuple[Any, ...] | None
    """Those of `least_squares`; None for a curve."""
    resident_x: bool = False
    """Whether x was on a device, where the model is traced another way."""
    outline: Any = None
    """That of the program which was fitted; None if there are no data to trace it on."""
    is_part: bool = False
    """Whether it was indexed out of a batch."""
    python: tuple[int, ...] = sys.version_info[:2]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        # Plain pickle refuses lambdas and closures, which is what most models are.
        return _unpickle, (
            cloudpickle.dumps(vars(self) | {"structure": None, "args": fetched(self.args)}),
        )

    def problem(self, data: Data, x: Any, per_fit: dict[str, Any], params: Array) -> Problem:
        """The problem that was solved, starting from `params` `(B, p)`."""
        if self.structure is not None:
            return Problem(self.structure, data, params)
        return self.stated(
            self.retrace(data, x, per_fit, params), per_fit, data, params, self.options
        )

    def retrace(self, data: Data, x: Any, per_fit: dict[str, Any], params: Array) -> Any:
        """Trace the model again on its data. A snapshot cannot reach everything, so check it."""
        if self.outline is None:
            return None
        x = x if self.args is None else self.args
        traced = self._trace(self.model, per_fit, x, params)
        if isinstance(self.model.function, Blackbox) or is_traced(traced.inputs, data):
            return traced
        if self.resident_x != bool(resident_leaves(x)):
            return traced
        plain, traced = (
            traced,
            with_decorrelation(traced, self.runs, inputs_of(self.runs, data.inputs)),
        )
        # The arrays of x and of each fit are the result's own, and may lie on a device.
        own = set(map(id, resident_leaves([x, per_fit])))
        is_same = len(traced.inputs) == len(data.inputs) and all(
            np.shape(now) == np.shape(then) and (id(now) in own or _is_same_input(now, then))
            for now, then in zip(traced.inputs, data.inputs, strict=True)
        )
        if not is_same or self.outline != traced.program.outline:
            raise RuntimeError(CHANGED)
        return plain

    def prediction(
        self, model: BoundModel, x: Any, per_fit: dict[str, Any], params: Array
    ) -> tuple[Problem, Outputs, bool]:
        """A problem whose unweighted values at its start are those of `model` at x.

        The flag says whether they need to be checked against a call with plain numbers.
        """
        traced = self._trace(model, per_fit, x, params)
        outputs = Outputs.of(traced.out_tree, traced.program.output_types)
        ones = np.ones(outputs.size, params.dtype)
        unbounded = np.full(params.shape[-1], np.inf, params.dtype)
        data = Data(ones, ones, -unbounded, unbounded, ones[:1], traced.inputs)
        problem = Specification(model=model, outputs=outputs).stated(
            traced, per_fit, data, params, Options()
        )
        return problem, outputs, traced.needs_check

    def _trace(self, model: BoundModel, per_fit: dict[str, Any], x: Any, params: Array) -> Any:
        if self.python != sys.version_info[:2]:
            raise RuntimeError(
                "This result was pickled by Python {}.{}, and its model runs only there. Its "
                "estimates and errors are whole.".format(*self.python)
            )
        traced = isinstance(params, jax.Array)
        params = params if len(params) else np.ones((1, params.shape[1]), params.dtype)
        first = params[0] if traced else params[np.argmax(np.isfinite(params).all(axis=1))]
        return model.trace(per_fit, x, first, traced)


def _is_same_input(now: Array, then: Array) -> bool:
    if now is then or spans_processes([now, then]):
        return True
    if jax.dtypes.issubdtype(now.dtype, jax.dtypes.prng_key):
        now, then = jax.random.key_data(now), jax.random.key_data(then)
    if then.dtype.kind not in "fc":
        return np.array_equal(now, then)
    return np.allclose(now, then, np.finfo(then.dtype).eps ** SAME_INPUT_POWER, 0, equal_nan=True)


def _unpickle(state: bytes) -> Source:
    import cloudpickle

    return Source(**cloudpickle.loads(state))
