"""A fit that was saved without its data, as something that can still predict at new x."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxlsq.batch.verify import agree
from jaxlsq.loading import problems
from jaxlsq.models.joint import Joint
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.problem import Data
from jaxlsq.problem.setup import Block
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.fit.source import CHANGED, Source
from jaxlsq.results.pytree import result_type
from jaxlsq.saving import descriptions
from jaxlsq.saving.curves import values_on_grid
from jaxlsq.tracing.trace import Memo


@result_type
class _Evaluating(FitResult):
    """Its data are two points for each output, with the least and the greatest weight."""

    @property
    def _source(self) -> Source:
        return self.source

    @property
    def _has_room(self) -> bool:
        if not self._has_errors:
            raise ValueError("The file has no covariance, and without the data none can be found.")
        return True

    def _problem(self) -> Any:
        """There is none to hold a black box to. `Curve` has checked it instead."""

    def _at(self, x: Any, *args: Any, **options: Any) -> Any:
        joint = self.source.model.function
        is_joint = isinstance(joint, Joint) and not joint.only and isinstance(x, dict)
        if is_joint and (absent := [name for name in joint.experiments if name not in x]):
            raise ValueError(f"The file holds no data, so give an x for {absent[0]!r} too.")
        return super()._at(x, *args, **options)

    def _band(self, x: Any, level: float, kind: str, **errors: Any) -> Any:
        if kind == "prediction" and self.stored and self.stored.content["curve"]["has_errors_in_x"]:
            raise ValueError("After errors in x, a prediction band needs a file with the data.")
        return super()._band(x, level, kind, **errors)


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    source: Source
    check: dict[str, Any]

    @classmethod
    def of(cls, content: dict[str, Any], given: dict[str, Any]) -> "Curve":
        """`given` has the `model`, `tied` and `loss` of `load`."""
        stored = content["curve"]
        model = problems.model_of(stored, given, stored["check"]["spans"]).frozen(Memo())
        leaves, tree = jax.tree.flatten(stored["y_structure"])
        source = Source(
            model=model,
            outputs=Outputs(tree, ((2,),) * len(leaves), (False,) * len(leaves)),
            shared=tuple(stored["shared"]),
            blocks=tuple(
                Block(**each | {"first": 2 * each["first"], "end": 2 * each["end"]})
                for each in stored["blocks"]
            ),
            options=descriptions.options_of(content["options"], given["loss"], stored["blocks"]),
            args=None,
        )
        curve = cls(source, stored["check"])
        values, has_fits = curve.check["values"], len(curve.check["params"])
        is_blind = values is None or not np.isfinite(values).any()
        if is_blind and has_fits and (given["model"] is not None or given["tied"] is not None):
            raise ValueError(
                "The model gave no values on an even grid of x, so without the data nothing shows "
                "that this is the one that was fitted. Save the fit with its data."
            )
        try:
            is_same = curve._is_unchanged()
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{problems.OTHER_MODEL}: {error}") from error
        if not is_same:
            raise ValueError(f"{problems.OTHER_MODEL}: it gives other values.")
        return curve

    def _is_unchanged(self) -> bool:
        if (expected := self.check["values"]) is None:
            return True
        found = values_on_grid(self.source, self.source.model, self.check)
        return found.shape == expected.shape and agree(found, expected, problems.slack(found.dtype))

    def __call__(self, result: Any) -> FitResult:
        """These fits, with the model."""
        if not self._is_unchanged():
            raise RuntimeError(CHANGED)
        params = result.layout.unflatten(result.solution.reshape(-1, result.layout.size))
        every = np.arange(result.sse.size)
        fixed = {name: params[name] for name in self.check["fixed"]}
        lengths = [(block.end - block.first) // 2 for block in self.source.blocks]
        weight = result._rows(result._weight_range, every).repeat(lengths, axis=1)
        data = Data._make([None] * len(Data._fields))
        return _Evaluating(
            **result._arrays() | result._common(),
            source=dataclasses.replace(self.source, batch=result.batch_shape),
            per_fit={"fixed": fixed},
            data=data._replace(weight=weight.reshape(len(every), 2 * sum(lengths))),
        )
