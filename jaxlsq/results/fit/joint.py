"""The result of `fit_joint`, and each experiment's view of it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import wald
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import check_names
from jaxlsq.results.base import STATIC, result_type
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.fit.source import precision_of
from jaxlsq.results.plots import curve_plots
from jaxlsq.solvers.objective import Objective


class Noise(NamedTuple):
    """That of one experiment, whose points run from `first` up to `end` among all."""

    name: str
    first: int
    end: int
    loss: Any
    is_known: bool
    has_sigma: bool


@result_type
class _SeveralNoises(FitResult):
    """A variance is a sum over the experiments, and is only as sure as their estimates of noise.

    So each quantity has its own degrees of freedom, by Welch and Satterthwaite's rule.
    """

    shares: Array = None
    """`(experiments, k, k)`: each one's share of the information, in the basis of `cov_root`."""
    noise_dof: Array = None
    """`(experiments,)`: their points less their leverage, or infinite if the noise is known."""

    def _dof_of(self, gradient: Array) -> Array:
        along = gradient @ self.cov_root
        along = self._xp.nan_to_num(wald.ratio(along, wald.row_norms(along)[..., None]))
        parts = self._xp.einsum("...i,eij,...j->...e", along, self.shares, along)
        with np.errstate(divide="ignore"):
            return 1 / (parts**2 / self.noise_dof).sum(axis=-1)

    @property
    def _parameter_dof(self) -> Array:
        return self._dof_of(np.eye(self.layout.size, dtype=self.cov_root.dtype))

    @property
    def _test_dof(self) -> Array:
        return self._parameter_dof.min(axis=-1)


@result_type
class JointResult(_SeveralNoises):
    """`sse` and `rmse` are in units of each experiment's noise. Values are dicts by experiment."""

    noises: tuple[Noise, ...] = dataclasses.field(default=(), metadata=STATIC)
    levels: Array = None
    """`(experiments,)`: the estimated noise of a point of unit weight, or 1 if it is known."""

    def __iter__(self) -> Iterator[str]:
        function: Any = self.source.model.function
        return (member.name for member in function.members)

    def __getitem__(self, name: Any) -> "ExperimentResult":
        """One experiment's view: all the parameters, with its own curve, residuals and noise."""
        check_names("The index", [name], self, "experiments")
        i = [noise.name for noise in self.noises].index(name)
        with precision_of(self.solution):
            return self._view(self.noises[i], self.levels[i], self.shares[i].trace())

    def _view(self, noise: Noise, level: Array, leverage: Array) -> "ExperimentResult":
        whole, source, points = self._problem(), self.source, slice(noise.first, noise.end)
        joint: Any = source.model.function
        x = next(member.x for member in joint.members if member.name == noise.name)
        model = dataclasses.replace(
            source.model,
            function=dataclasses.replace(joint, only=noise.name),
            y_tree=jax.tree.structure(source.outputs.unflatten(whole.data.y[0])[noise.name]),
        )
        traced = model.trace(self.per_fit, x, whole.start[0], self._is_traced)
        data = whole.data._replace(
            y=whole.data.y[:, points], weight=whole.data.weight[points] * level
        )
        options = dataclasses.replace(
            source.options, loss=noise.loss, absolute_sigma=noise.is_known
        )
        problem = Problem.of(traced, data, whole.start, options)
        setup = Setup(
            model=model,
            outputs=Outputs.of(traced.out_tree, traced.program.output_types),
            has_sigma=noise.has_sigma,
            problem=problem,
            x=x,
            per_fit=self.per_fit,
        )
        values = self._xp.asarray(self._evaluate(whole)[0][points])
        objective = Objective(problem.form, problem.data._replace(y=data.y[0]))
        sse, count = (objective.residuals(values) ** 2).sum(), objective.used.sum()
        cost = objective.weigh(values).cost if options.is_scored else sse
        figures = {
            "sse": sse,
            "cost": cost,
            "n_obs": count,
            "dof": count - leverage.round().astype(count.dtype),
        }
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(_SeveralNoises)}
        fields |= {name: self._xp.asarray(value)[()] for name, value in figures.items()}
        fields |= FitResult.context_of(setup) | {"absolute_sigma": noise.is_known}
        return ExperimentResult(**fields, level=level)

    @property
    def _misfit(self) -> Array | None:
        return super()._misfit if all(noise.is_known for noise in self.noises) else None

    def _notes(self) -> list[str]:
        def words(noise: Noise, level: Array) -> str:
            loss = "" if noise.loss == "squared" else f", {noise.loss} loss"
            found = f"{'sigma × ' * noise.has_sigma}{level:.4g}"
            found = "known" if noise.is_known else f"estimated as {found}"
            return f"{noise.name}: noise {found}{loss}."

        each = {n.name: words(n, level) for n, level in zip(self.noises, self.levels, strict=True)}
        return [*map(each.__getitem__, self), *super()._notes()[1:]]

    def plot(self, kind: str | None = None, ax: Any = None, *, level: float = 0.95) -> Any:
        """A panel for each experiment, above its residuals; or another `kind`, as for one fit."""
        self._need_eager("plot()")
        if kind not in (None, "fit"):
            return super().plot(kind, ax, level=level)
        return curve_plots.plot_experiments({name: self[name] for name in self}, ax, level)


@result_type
class ExperimentResult(_SeveralNoises):
    level: Array

    @property
    def rmse(self) -> Array:
        """The estimate of this experiment's noise, by which it was weighted."""
        is_estimated = not self.absolute_sigma or self.source.options.loss in ROBUST_LOSSES
        return self._if_converged(self.level) if is_estimated else super().rmse

    def _check_refits(self, what: str) -> None:
        raise ValueError(f"Ask the whole of a joint fit for {what}, and not one experiment.")
