"""The choices that shape the solver, checked once."""

import numbers
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlsq.arrays import is_traced, precision
from jaxlsq.noise import variances
from jaxlsq.noise.base import Gaussian, Noise, Robust
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.counts import Poisson
from jaxlsq.noise.likelihoods import Custom, Likelihood
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.parameters import Parameter
from jaxlsq.noise.serial import Serial
from jaxlsq.problem import effects, series, ties
from jaxlsq.problem.axes import bare
from jaxlsq.problem.data import as_numbers, check_choice, first_position
from jaxlsq.problem.priors import as_priors
from jaxlsq.problem.ranges import as_ranges
from jaxlsq.problem.signature import Signature
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.scalar import ScalarFunction

ROBUST_LOSSES = ("huber", "soft_l1", "cauchy", "tukey")
LOSSES = ("squared", *ROBUST_LOSSES, "poisson")
COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "cluster")
BACKENDS = ("auto", "fused", "xla")
SECOND_ORDER = ("lm", "gauss-newton")

STEPS = 2_000
"""The default step limit: five times what the slowest NIST problem takes."""
DESCENT_STEPS = 20_000
"""The default for first-order methods, whose steps are cheaper and gain less."""


class Scaled(NamedTuple):
    """A ready likelihood, with the `scale` of each point that the user calls by this `name`."""

    likelihood: Likelihood
    scale: Any
    name: str


def with_arguments(
    function: Callable[..., Any], count: int, what: str
) -> tuple[ScalarFunction, tuple[Parameter, ...]]:
    """After the first so many, each of its arguments that has no default is a parameter."""
    signature = Signature.of(function)
    names = [name for name in signature.declared[count - 1 :] if name in signature.required]
    names += [k for k in signature.keyword_only if k in signature.required and k not in names]
    if keywords := tuple(name for name in names if name in signature.keyword_only):
        function = partial(_by_keyword, function, keywords)
    return ScalarFunction(function, count + len(names), what), tuple(map(Parameter, names))


def _by_keyword(function: Callable[..., Any], names: tuple[str, ...], *args: Any) -> Any:
    return function(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))


@dataclass(frozen=True)
class Limits:
    """The pair that is `censored`, which is not one entry for each of two outputs."""

    sides: tuple[int, ...]
    values: tuple[Any, ...]

    @classmethod
    def of(cls, given: Any) -> Any:
        """Within any dict or tuple by output. None if nothing is censored."""
        if isinstance(given, Mapping):
            return {key: cls.of(each) for key, each in given.items()}
        if given is None or isinstance(given, Limits):
            return given
        is_sequence = type(given) in (tuple, list) or getattr(given, "shape", ()) == (2,)
        if is_sequence and any(isinstance(each, tuple | Limits) for each in given):
            return tuple(map(cls.of, given))
        if not is_sequence or len(given) != 2 or any(map(np.ndim, given)):
            raise TypeError(
                "censored must be a pair (low, high) of numbers, with None for no limit, "
                f"not {given!r:.60}."
            )
        low, high = (each if each is None else as_numbers(each, "censored") for each in given)
        low, high = -np.inf if low is None else low, np.inf if high is None else high
        if not (is_traced(low, high) or low < high):
            raise ValueError(f"censored={given!r} must have its low limit under its high one.")
        found = {-1: low, 1: high}
        found = {side: v for side, v in found.items() if is_traced(v) or np.isfinite(v)}
        return cls(tuple(found), tuple(found.values())) if found else None


def loss_and_sigma(loss: Any, sigma: Any, weights: Any) -> tuple[Any, Any]:
    """The scale of a ready likelihood goes the way of `sigma`."""
    if not isinstance(loss, Scaled):
        if callable(loss):
            function, parameters = with_arguments(loss, 2, "loss")
            loss = Custom(function, parameters=parameters)
        if isinstance(loss, Custom) and sigma is not None:
            raise ValueError(
                "A loss function sets the noise itself, so it takes no sigma. Write the scale in "
                "the function; or give weights, which multiply each point's loss."
            )
        return loss, sigma
    if sigma is not None or weights is not None:
        raise ValueError(
            f"The {loss.likelihood} likelihood has {loss.name}; leave sigma and weights out."
        )
    if isinstance(loss.scale, numbers.Real) and not 0 < float(loss.scale) < np.inf:
        raise ValueError(f"{loss.name}={loss.scale!r} must be positive and finite.")
    is_bad = np.less if loss.likelihood.is_count else np.less_equal
    if type(loss.scale) in (np.ndarray, list) and (bad := is_bad(loss.scale, 0)).any():
        raise ValueError(
            f"{loss.name} must be positive, but is not at {first_position(bad)}. Mask that point."
        )
    return loss.likelihood, loss.scale


@dataclass(frozen=True)
class Options:
    method: Any = "lm"
    blocks: Blocks = field(default_factory=Blocks)
    cov: str = "classical"
    held: Literal["levels", "settings"] | None = None
    """What a refit takes from the data's settings, and does not settle again."""
    max_steps: int = STEPS
    has_y: bool = True
    """False for `least_squares`, whose y is only a row of zeros."""
    gives_up: bool = False
    """Whether a fit that only crawls is ended early, so that it cannot hold up a batch."""
    history: bool = False
    batch_size: int | None = None
    seed: int = 0
    backend: str = "auto"
    is_dense: bool = False
    """Whether the solution must have a dense factor of its covariance, whatever that costs."""
    layout: Layout | None = None
    """The user's structure of the parameters, which an optax optimiser may go by."""

    @property
    def is_sandwich(self) -> bool:
        """Whether the solver gives HC errors. Clustered ones are made from its classical ones."""
        return self.cov.startswith("HC")

    @property
    def has_block_sandwich(self) -> bool:
        """Whether classical errors allow for blocks of one level whose scores differ in size."""
        return self.has_plain_errors and bool(self.blocks.beside_robust.any())

    @property
    def has_sandwich(self) -> bool:
        """Of either kind."""
        return self.is_sandwich or self.has_block_sandwich

    @property
    def has_plain_errors(self) -> bool:
        """Whether the covariance needs only the inverse of JᵀJ, with the blocks weighed somehow."""
        noises = self.blocks.noises
        return self.cov == "classical" and all(n.is_expected and not n.parameters for n in noises)

    @property
    def absolute_sigma(self) -> bool:
        """Whether the errors owe nothing to the residuals."""
        return self.blocks.is_known and not (self.is_sandwich or self.blocks.fit_levels.any())

    def with_blocks(self, **changes: Any) -> "Options":
        return replace(self, blocks=replace(self.blocks, **changes))


def noise_of(loss: Any, *, absolute_sigma: bool = False, has_scale: bool = False) -> Noise:
    """That for a checked `loss`."""
    if isinstance(loss, Noise):
        return loss
    if loss in ROBUST_LOSSES:
        return Robust(loss=loss, estimates_scale=not has_scale)
    return Poisson() if loss == "poisson" else Gaussian(absolute_sigma)


@dataclass
class Request:
    """The keyword arguments of a nonlinear fit as they were given; `fit` says what they mean."""

    traced: bool
    """Whether the call is under a JAX transform."""
    sigma: Any = None
    weights: Any = None
    y_cov: Any = None
    absolute_sigma: bool = False
    bounds: Any = None
    fixed: Any = None
    tied: Any = None
    shared: Any = None
    random: Any = None
    priors: Any = None
    sigma_x: Any = None
    groups: Any = None
    loss: Any = "squared"
    loss_scale: Any = None
    loss_axis: Any = None
    noise: Any = None
    censored: Any = None
    correlation: Any = None
    cov: str = "classical"
    method: Any = "lm"
    missing: str = "omit"
    x_range: Any = None
    mask: Any = None
    per_fit_x: bool = False
    starts: int | None = None
    seed: int = 0
    max_steps: int | None = None
    history: bool = False
    batch_size: int | None = None
    dtype: Any = None
    backend: str = "auto"
    progress: bool | None = None
    check: bool = True
    lengths: Any = None
    """Of each curve, if they are padded to one length and the model could tell."""
    may_be_short: bool = False
    """Whether it is a part of a call, whose points may be too few by themselves."""
    experiments: Any = None
    """Of a joint fit: the `Setup` of each by itself, which has its points and their noise."""
    tied_bounds: Any = None
    """Those of the `bounds` that are on tied names, once they have been taken out."""
    held_parts: dict[str, Any] = field(default_factory=dict)
    """Likewise the entries and slices that are fixed or tied, which stay in their arrays."""
    own: dict[str, Parameter] = field(default_factory=dict)
    """The parameters of the noises, once the outputs are known; see `noises.py`."""
    prefix: str = ""
    """What the names of those begin with, in one of several experiments."""
    population: effects.Stated = field(default_factory=dict)
    """Likewise what is said of the distribution of the `random` parameters."""

    def __post_init__(self) -> None:
        for name in ("fixed", "tied"):
            value = getattr(self, name)
            if not isinstance(value, Mapping | None):
                raise TypeError(f"{name} must be a dict by parameter name, not {value!r:.60}.")
            setattr(self, name, dict(value or {}))
        self.x_range = as_ranges(self.x_range)
        for name in ("mask", "loss_scale"):
            setattr(self, name, bare(getattr(self, name)))
        loss, sigma = loss_and_sigma(self.loss, self.sigma, self.weights)
        vars(self).update(loss=loss, sigma=sigma, priors=as_priors(self.priors))
        self.censored = Limits.of(self.censored)
        if isinstance(self.shared, str) or hasattr(self.shared, "__iter__"):
            names = [self.shared] if isinstance(self.shared, str) else self.shared
            vars(self).update(shared=tuple(names))
        if self.random is not None or self.priors:
            self._take_population()
        for name, tie in self.tied.items():
            if isinstance(tie, str):
                self.tied[name] = ties.Tie.parse(tie)
            elif not callable(tie):
                raise TypeError(
                    f"tied[{name!r}] must be an expression, or a function of the params dict."
                )
            if name in self.fixed:
                raise ValueError(f"{name} is both fixed and tied; choose one.")
        if not self._is_optax and self.method not in (*SECOND_ORDER, "gd"):
            raise ValueError(
                f"method={self.method!r} is not 'lm', 'gauss-newton', 'gd' or an optax optimiser, "
                "such as optax.adam(0.01)."
            )
        check_choice("backend", self.backend, BACKENDS)
        check_choice("cov", self.cov, COVARIANCES)
        check_choice("missing", self.missing, ("raise", "omit"))
        check_choice("dtype", self._dtype_name, ("float64", "float32"))
        if self.batch_size is not None and not self._is_optax:
            raise ValueError("batch_size needs an optax optimiser as method, such as optax.adam.")
        for name in ("max_steps", "batch_size", "starts"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.groups is not None and not (
            self.cov == "cluster" or self.correlation or self.experiments
        ):
            raise ValueError("groups is for cov='cluster' or a correlation; they go together.")
        # Else each output is checked by itself, once the outputs are known.
        if not any(map(_has_entries, (self.loss, self.noise, self.censored, self.correlation))):
            self._check_loss()

    def _take_population(self) -> None:
        self.random, priors = effects.as_groups(self.random) or None, list(self.priors)
        for i, prior in enumerate(priors):
            priors[i], self.population = effects.of_earlier(
                prior, self.random or (), self.population
            )
        self.priors = tuple(priors)
        if not self.random:
            return
        for is_wrong, message in [
            (
                self.traced,
                "a call outside jit, vmap and grad, since it chooses its nodes as it goes",
            ),
            (self.cov == "cluster", "no clusters. Its HC errors take each curve as one"),
            (
                self.sigma_x is not None,
                "no sigma_x, since points whose true x is not known have no likelihood",
            ),
            (self.history, "no history, since each round of the fit has other nodes"),
            (self.method not in SECOND_ORDER, "method='lm'"),
        ]:
            if is_wrong:
                raise ValueError(f"random takes {message}.")
        self.fixed = self.without_population(self.fixed, "fixed", sum(self.random, ()))
        self.bounds = self.without_population(self.bounds, "bounds")
        self.tied = self.without_population(self.tied, "tied")
        self.priors = as_priors([self.without_population(each, "priors") for each in self.priors])

    def without_population(self, given: Any, argument: str, means: Any = ()) -> Any:
        """What is `given` for this argument, less what this moves to `population`."""
        if self.random:
            given, self.population = effects.taken_apart(given, argument, self.population, means)
        return given

    @property
    def is_global(self) -> bool:
        """Whether the curves are fitted together."""
        return bool(self.shared or self.random)

    def _check_loss(self) -> None:
        if not isinstance(self.loss, Likelihood):
            check_choice("loss", self.loss, LOSSES)
        for name in ("loss_scale", "loss_axis"):
            if getattr(self, name) is not None and self.loss not in ROBUST_LOSSES:
                raise ValueError(
                    f"{name} has no meaning for loss='{self.loss}'; choose a robust loss."
                )
        self._check_noise()
        if self.absolute_sigma and not isinstance(self.loss, Likelihood) and self.loss != "poisson":
            if all(given is None for given in (self.sigma, self.weights, self.y_cov)):
                raise ValueError(
                    "absolute_sigma=True needs sigma, weights or y_cov; pass sigma=1 if that is "
                    "truly the noise."
                )
            if self.loss != "squared" or self.cov != "classical":
                raise ValueError(
                    "absolute_sigma=True does not go with a robust loss or HC errors or clustered "
                    "ones, which take the noise from the residuals."
                )
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise ValueError(message)

    def _check_noise(self) -> None:
        if self.noise is not None:
            check_choice("noise", self.noise, tuple(variances.NAMED))
            if self.loss != "squared":
                raise ValueError(
                    f"noise={self.noise!r} is Gaussian, so it takes no other loss. For heavy "
                    "tails, write a likelihood whose scale is a parameter: loss=f(mean, y, scale)."
                )
        if self.censored and not (self.loss == "squared" or isinstance(self.loss, Normal)):
            raise ValueError(
                f"censored is for Gaussian noise, and not the {self.loss} loss. Write the chance "
                "of a censored y into a likelihood: loss=f(mean, y)."
            )
        if self.correlation is not None:
            series.parsed(self.correlation)
            if self.censored or not (self.loss == "squared" or isinstance(self.loss, Normal)):
                raise ValueError(
                    "correlation is for Gaussian noise that is not censored. With another loss, "
                    "cov='cluster' allows for correlation within groups."
                )
        if self.noise == "scatter" and self.sigma is None and self.weights is None:
            raise ValueError("noise='scatter' is added to each point's sigma, so it needs sigma.")
        if self.absolute_sigma and self.noise not in (None, "scatter"):
            raise ValueError(
                f"noise={self.noise!r} estimates the size of the noise, so sigma cannot be "
                "absolute. For noise beyond a known sigma, use noise='scatter'."
            )

    def _conflicts(self) -> list[tuple[Any, str]]:
        is_clustered, has_x = self.cov == "cluster", self.sigma_x is not None
        noise, has_cov = self.distribution, self.y_cov is not None
        is_weighted = self.sigma is not None or self.weights is not None
        return [
            (is_clustered and self.groups is None, "cov='cluster' and groups go together."),
            (
                has_x and noise.is_scored,
                f"sigma_x needs Gaussian errors in y of a given sigma, not {noise} ones.",
            ),
            (has_x and has_cov, "sigma_x moves each point by itself, so it takes no y_cov."),
            (
                has_x and not is_weighted,
                "sigma_x needs the sigma of y too, since their ratio decides the fit.",
            ),
            (
                noise.has_wall and (has_cov or self.sigma is not None),
                "loss='poisson' takes real counts, and no sigma or y_cov: counts set their own.",
            ),
            (
                noise.is_scored and has_cov,
                "A likelihood is that of one point, so it takes no y_cov.",
            ),
            (has_cov and is_weighted, "Give y_cov, sigma or weights, but only one of them."),
        ]

    @property
    def is_by_output(self) -> bool:
        """Whether the outputs may differ in their loss."""
        given = self.loss_scale, self.loss_axis
        is_apart = any(map(_has_entries, (self.loss, self.noise, self.censored, self.correlation)))
        return is_apart or any(isinstance(each, Mapping) for each in given)

    @property
    def distribution(self) -> Noise:
        """That of its one output."""
        has_scale, is_absolute = self.loss_scale is not None, bool(self.absolute_sigma)
        found = noise_of(self.loss, absolute_sigma=is_absolute, has_scale=has_scale)
        if (self.noise or self.censored or self.correlation) and not isinstance(found, Normal):
            plain = variances.Variance() if is_absolute else variances.Constant()
            form = variances.NAMED.get(self.noise, plain)
            found = Normal(form, parameters=form.parameters)
        if self.correlation and isinstance(found, Normal):
            return Serial.of(found, series.parsed(self.correlation)[0])
        if self.censored and isinstance(found, Normal):
            return replace(found, sides=self.censored.sides, limits=self.censored.values)
        return found

    @property
    def _is_optax(self) -> bool:
        return callable(getattr(self.method, "init", None)) and hasattr(self.method, "update")

    @property
    def _dtype_name(self) -> str:
        if self.dtype is None:
            return "float64"
        return self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name

    @property
    def can_leave_data(self) -> bool:
        """Whether data may stay on their devices; these other paths work from the host."""
        has_more = self.y_cov is not None or self.sigma_x is not None or self.correlation
        return not (self.traced or self.is_global or has_more)

    def precision(self) -> AbstractContextManager[None]:
        return precision(traced=self.traced, x64=self._dtype_name == "float64")

    def options(self, layout: Layout, blocks: Blocks, *, batched: bool, has_y: bool) -> Options:
        return Options(
            method=self.method,
            blocks=blocks,
            cov=self.cov,
            max_steps=int(
                self.max_steps or (STEPS if self.method in SECOND_ORDER else DESCENT_STEPS)
            ),
            has_y=has_y,
            gives_up=batched and not self.is_global and self.max_steps is None,
            history=bool(self.history),
            batch_size=self.batch_size,
            seed=self.seed if self.batch_size else 0,
            backend=self.backend,
            layout=layout if self._is_optax else None,
        )


def _has_entries(loss: Any) -> bool:
    return isinstance(loss, Mapping) or type(loss) in (tuple, list)


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name}={value!r} must be a whole number, 1 or more.")
