"""The result of `fit_joint`, and each experiment's view of it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.batch.large import Information
from jaxlsq.noise.blocks import Blocks, Settings
from jaxlsq.noise.priors import Priors
from jaxlsq.problem import correlated, orthogonal
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.setup import Setup, Specification
from jaxlsq.problem.signature import check_names
from jaxlsq.results.base import Derived
from jaxlsq.results.fit import balance, goodness
from jaxlsq.results.fit.covariance import Route
from jaxlsq.results.fit.holding import statistic
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.plots import curve_plots
from jaxlsq.results.pytree import result_type


@result_type
class JointResult(FitResult):
    """`sse` and `rmse` are in units of each experiment's noise. Values are dicts by experiment."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.model.function.experiments)

    def __getitem__(self, name: Any) -> Any:
        """One experiment's view: all the parameters, with its own curve, residuals and noise."""
        check_names("The index", [name], [*self], "experiments")
        numbers = [i for i, block in enumerate(self.source.blocks) if block.path[0] == name]
        with precision_of(self.solution):
            setup = self._setup_of(name, np.array(numbers))
            figures = self._figures_of(setup.problem.structure.options.blocks, np.array(numbers))
        fields = self._arrays() | self._common() | figures | self.context_of(setup)
        fields |= {"absolute_sigma": setup.problem.structure.options.absolute_sigma, "known": None}
        return ExperimentResult(**fields, joint=self)

    def contrast(self, f: Callable[[Any], Any]) -> Derived:
        """As `derive`, but `f` is given the params under each experiment's name."""
        names = [*self]
        return self.derive(lambda params: f(dict.fromkeys(names, params)))

    def _setup_of(self, name: str, numbers: Array) -> Setup:
        whole, source = self._problem(), self.source
        first, end = source.blocks[numbers[0]].first, source.blocks[numbers[-1]].end
        joint, data = source.model.function, whole.data
        x = next(member.x for member in joint.members if member.name == name)
        y_tree = jax.tree.structure(source.outputs.unflatten(data.y[0])[name])
        model = dataclasses.replace(source.model.of_experiment(name), y_tree=y_tree)
        per_fit = orthogonal.with_points(self.per_fit, (self._measured or {}).get(name))
        traced = model.trace(per_fit, x, whole.start[0], self._is_traced)
        runs, inputs = correlated.between(source.runs, data.inputs, first, end)
        ours, every = slice(numbers[0], numbers[-1] + 1), source.options.blocks
        levels = tuple(int(level - numbers[0]) for level in every.levels[ours])
        noise = Blocks.of(tuple(n.moved(-first) for n in every.noises[ours]), Priors(), (), levels)
        data = data._replace(
            y=data.y[:, first:end],
            weight=data.weight[..., first:end],
            settings=self._settings_of(noise, numbers)[0],
            inputs=inputs,
            block=self.data.block[first:end] - numbers[0] if len(numbers) > 1 else None,
            prior=None,
            links=data.links[..., first:end] if noise.is_serial else None,  # type: ignore[index]
        )
        blocks = tuple(
            block._replace(path=block.path[1:], first=block.first - first, end=block.end - first)
            for block in map(source.blocks.__getitem__, numbers)
        )
        outputs = Outputs.of(traced.out_tree, traced.program.output_types)
        spec = Specification(model=model, outputs=outputs, blocks=blocks, runs=runs)
        options = dataclasses.replace(source.options, blocks=noise)
        problem = spec.stated(traced, per_fit, data, whole.start, options)
        return Setup(**spec.specified(), problem=problem, x=x, per_fit=per_fit)

    def _settings_of(self, noise: Blocks, numbers: Array) -> Array:
        def ours(name: str, array: Array, length: int) -> Array:
            if name == "compliance":
                return array
            each = array.reshape(1, len(self.source.blocks), -1)[:, numbers]
            return each[..., : length // len(numbers)].reshape(1, length)

        each = zip(Settings._fields, balance.settings_of(self), noise.lengths, strict=True)
        return Settings._make(ours(*field) if field[2] else None for field in each).packed()

    def _figures_of(self, noise: Blocks, numbers: Array) -> dict[str, Array]:
        """As if the experiment were alone, but for its share of the degrees of freedom."""
        settings, tally, data = balance.settings_of(self), balance.tally(self), self._problem().data
        counts = self.source.options.blocks.summed(data.block, data.points(data.y).used)
        unit = settings.level**2 if noise.is_balanced and not noise.has_one_level else 1
        if len(self.source.blocks) == 1 and not (noise.is_known and self.data.prior is not None):
            dof = self.dof.reshape(1, 1)
        elif (dof := settings.dof) is None:
            dof = counts - self._xp.trace(self._shares, axis1=1, axis2=2)[None]
        figures = {"sse": tally.sse / unit, "cost": tally.cost / unit, "n_obs": counts, "dof": dof}
        figures = {name: self._xp.asarray(a[0, numbers].sum())[()] for name, a in figures.items()}
        return figures | {"settings": self._settings_of(noise, numbers)[0]}

    def plot(self, kind: str | None = None, ax: Any = None, *, level: float = 0.95) -> Any:
        """A panel for each experiment, above its residuals; or another `kind`, as for one fit."""
        self._need_eager("plot()")
        if kind not in (None, "fit"):
            return super().plot(kind, ax, level=level)
        return curve_plots.plot_experiments({name: self[name] for name in self}, ax, level)


@result_type
class ExperimentResult(FitResult):
    joint: Any = None

    @property
    def rmse(self) -> Array:
        """The estimate of this experiment's noise, which for a robust loss leaves outliers out."""
        blocks, joint = self.source.options.blocks, self.joint.source
        is_own = len(blocks) > 1 or len(joint.blocks) == 1 or not blocks.robust.any()
        return super().rmse if is_own else self._level

    @property
    def _level(self) -> Array:
        if not self.source.options.blocks.robust.any():
            return self.rmse
        noise = self.joint.noise
        return noise[self.source.model.function.only] if isinstance(noise, dict) else noise

    @statistic
    def _calibrated_pvalue(self) -> Array:
        return self._if_converged(goodness.pvalue(self, rank=self._rank)[0])

    @property
    def _welch_terms(self) -> dict[str, Array] | None:
        return self.joint._welch_terms

    @property
    def _parameter_dof(self) -> Array:
        return self.joint._parameter_dof

    @property
    def _test_dof(self) -> Array:
        return self.joint._test_dof

    @property
    def _restricted(self) -> Array | None:
        return self.joint._restricted

    @property
    def _pull(self) -> Array | None:
        return self.joint._pull

    def _null_space(self) -> Array:
        return self.joint._null_space()

    @property
    def _has_room(self) -> bool:
        return self._has_errors or self.joint._has_room

    @property
    def _route(self) -> Route:
        return Route.COVARIANCE if self._has_errors else self.joint._route

    @property
    def _quantities_route(self) -> Route:
        return Route.COVARIANCE if self._has_errors else self.joint._quantities_route

    @property
    def _information(self) -> Information:
        return self.joint._information

    def _covariance(self) -> dict[str, Any]:
        return {name: getattr(self.joint._dense, name) for name in ("cov_root", "roles")}

    def _check_refits(self, what: str) -> None:
        raise ValueError(f"Ask the whole of a joint fit for {what}, and not one experiment.")

    def _content(self, data: bool) -> dict[str, Any]:
        return super()._content(False)
