"""What a nonlinear result keeps of its problem, in order to predict and to fit again."""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, precision
from jaxlsq.devices import fetched, resident_leaves
from jaxlsq.problem.model import Model
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.options import Options
from jaxlsq.problem.problem import Data, Form, Problem
from jaxlsq.tracing.blackbox import Blackbox


class Labels(NamedTuple):
    """What the data were called, if they came from pandas."""

    x: Any = None
    y: Any = None
    fits: Any = None


NO_LABELS = Labels()
CHANGED = (
    "Something that the model reads, such as a class attribute or a table, has changed since the "
    "fit. Restore it, or fit again."
)


@dataclass(frozen=True, eq=False)
class Source:
    """The part that is not arrays. The form is None after pickling, and is then traced again."""

    model: Model
    form: Form | None
    per_fit: Data
    options: Options
    outputs: Outputs
    batch: tuple[int, ...]
    args: tuple[Any, ...] | None
    """Those of `least_squares`; None for a curve."""
    shared: tuple[int, ...]
    labels: Labels
    resident_x: bool
    """Whether x was on a device, where the model is traced another way."""
    outline: Any
    """That of the program which was fitted."""
    has_sigma: bool = False
    is_part: bool = False
    """Whether it was indexed out of a batch."""
    python: tuple[int, ...] = sys.version_info[:2]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        # Plain pickle refuses lambdas and closures, which is what most models are.
        return _unpickle, (
            cloudpickle.dumps(vars(self) | {"form": None, "args": fetched(self.args)}),
        )

    def problem(self, data: Data, x: Any, own: dict[str, Any], params: Array) -> Problem:
        """The problem that was solved, starting from `params` `(B, p)`."""
        if self.form is not None:
            return Problem(self.form, data, params)
        traced = self.retrace(data, x, own, params)
        form = Form(traced.program, self.per_fit._replace(inputs=traced.per_fit), self.options)
        return Problem(form, data._replace(inputs=traced.inputs), params)

    def retrace(self, data: Data, x: Any, own: dict[str, Any], params: Array) -> Any:
        """Trace the model again on its data. A snapshot cannot reach everything, so check it."""
        x = x if self.args is None else self.args
        traced = self._trace(self.model, own, x, params)
        if isinstance(self.model.function, Blackbox) or is_traced(traced.inputs, data):
            return traced
        if self.resident_x != bool(resident_leaves(x)):
            return traced
        is_same = len(traced.inputs) == len(data.inputs) and all(
            np.shape(now) == np.shape(then)
            and (not isinstance(now, np.ndarray) or np.allclose(now, then, 1e-6, 0, equal_nan=True))
            for now, then in zip(traced.inputs, data.inputs, strict=True)
        )
        if not is_same or self.outline != traced.program.outline:
            raise RuntimeError(CHANGED)
        return traced

    def prediction(
        self, model: Model, x: Any, own: dict[str, Any], params: Array
    ) -> tuple[Problem, Outputs, bool]:
        """A problem whose unweighted values at its start are those of `model` at x.

        The flag says whether they need to be checked against a call with plain numbers.
        """
        traced = self._trace(model, own, x, params)
        outputs = Outputs.of(traced.out_tree, traced.program.output_types)
        ones = np.ones(outputs.size, params.dtype)
        unbounded = np.full(params.shape[-1], np.inf, params.dtype)
        data = Data(ones, ones, -unbounded, unbounded, ones.dtype.type(1), traced.inputs)
        per_fit = Data(False, False, False, False, False, traced.per_fit)
        return (
            Problem(Form(traced.program, per_fit, Options()), data, params),
            outputs,
            traced.needs_check,
        )

    def _trace(self, model: Model, own: dict[str, Any], x: Any, params: Array) -> Any:
        if self.python != sys.version_info[:2]:
            raise RuntimeError(
                "This result was pickled by Python {}.{}, and its model runs only there. Its "
                "estimates and errors are whole.".format(*self.python)
            )
        traced = isinstance(params, jax.Array)
        first = params[0] if traced else params[np.argmax(np.isfinite(params).all(axis=1))]
        return model.trace(own, x, first, traced)


def _unpickle(state: bytes) -> Source:
    import cloudpickle

    return Source(**cloudpickle.loads(state))


def precision_of(array: Array) -> AbstractContextManager[None]:
    """The precision in which a result that holds this array does further work."""
    traced = isinstance(array, jax.Array) or is_staging()
    return precision(traced=traced, x64=array.dtype == np.float64)
