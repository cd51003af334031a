"""The choices that shape the solver, checked once."""

import numbers
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlsq.arrays import precision
from jaxlsq.problem.axes import bare
from jaxlsq.problem.data import check_choice
from jaxlsq.tracing.layout import Layout

ROBUST_LOSSES = ("huber", "soft_l1", "cauchy", "tukey")
LOSSES = ("squared", *ROBUST_LOSSES, "poisson")
COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3")
BACKENDS = ("auto", "fused", "xla")
SECOND_ORDER = ("lm", "gauss-newton")

STEPS = 2_000
"""The default step limit: five times what the slowest NIST problem takes."""
DESCENT_STEPS = 20_000
"""The default for first-order methods, whose steps are cheaper and gain less."""


@dataclass(frozen=True)
class Options:
    method: Any = "lm"
    loss: str = "squared"
    estimate_scale: bool = False
    """Whether the scale of a robust loss is found from the residuals."""
    cov: str = "classical"
    absolute_sigma: bool = False
    max_steps: int = STEPS
    has_y: bool = True
    """False for `least_squares`, whose y is only a row of zeros."""
    gives_up: bool = False
    """Whether a fit that only crawls is ended early, so that it cannot hold up a batch."""
    history: bool = False
    batch_size: int | None = None
    seed: int = 0
    backend: str = "auto"
    matrix_free: bool = False
    """Whether the Jacobian is not to be formed, although its size would allow it."""
    layout: Layout | None = None
    """The user's structure of the parameters, which an optax optimiser may go by."""


@dataclass(frozen=True)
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
    loss: str = "squared"
    loss_scale: Any = None
    cov: str = "classical"
    method: Any = "lm"
    missing: str = "omit"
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

    def __post_init__(self) -> None:
        for name in ("fixed", "tied"):
            value = getattr(self, name)
            if not isinstance(value, Mapping | None):
                raise TypeError(f"{name} must be a dict by parameter name, not {value!r:.60}.")
            object.__setattr__(self, name, dict(value or {}))
        for name in ("mask", "loss_scale"):
            object.__setattr__(self, name, bare(getattr(self, name)))
        for name, tie in self.tied.items():
            if not callable(tie):
                raise TypeError(f"tied[{name!r}] must be a function of the params dict.")
            if name in self.fixed:
                raise ValueError(f"{name} is both fixed and tied; choose one.")
        if not self._is_optax and self.method not in (*SECOND_ORDER, "gd"):
            raise ValueError(
                f"method={self.method!r} is not 'lm', 'gauss-newton', 'gd' or an optax optimiser, "
                "such as optax.adam(0.01)."
            )
        check_choice("loss", self.loss, LOSSES)
        check_choice("backend", self.backend, BACKENDS)
        check_choice("cov", self.cov, COVARIANCES)
        check_choice("missing", self.missing, ("raise", "omit"))
        check_choice("dtype", self._dtype_name, ("float64", "float32"))
        if self.loss_scale is not None and self.loss not in ROBUST_LOSSES:
            raise ValueError(
                f"loss_scale has no meaning for loss={self.loss!r}; choose a robust loss."
            )
        if self.batch_size is not None and not self._is_optax:
            raise ValueError("batch_size needs an optax optimiser as method, such as optax.adam.")
        if self.absolute_sigma and self.loss != "poisson":
            if all(given is None for given in (self.sigma, self.weights, self.y_cov)):
                raise ValueError(
                    "absolute_sigma=True needs sigma, weights or y_cov; pass sigma=1 if that is "
                    "truly the noise."
                )
            if self.loss != "squared" or self.cov != "classical":
                raise ValueError(
                    "absolute_sigma=True does not go with a robust loss or HC errors, which take "
                    "the noise from the residuals."
                )
        if self.shared and (
            self.method not in SECOND_ORDER
            or self.cov != "classical"
            or self.starts
            or self.history
        ):
            raise ValueError(
                "A fit with shared parameters takes method 'lm' or 'gauss-newton' and classical "
                "errors, and neither starts nor history."
            )
        for name in ("max_steps", "batch_size", "starts"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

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
        return not (self.traced or self.shared or self.y_cov is not None)

    def precision(self) -> AbstractContextManager[None]:
        return precision(traced=self.traced, x64=self._dtype_name == "float64")

    def options(self, layout: Layout, *, batched: bool, has_y: bool) -> Options:
        return Options(
            method=self.method,
            loss=self.loss,
            estimate_scale=self.loss in ROBUST_LOSSES and self.loss_scale is None,
            cov=self.cov,
            absolute_sigma=bool(self.absolute_sigma)
            or (self.loss, self.cov) == ("poisson", "classical"),
            max_steps=int(
                self.max_steps or (STEPS if self.method in SECOND_ORDER else DESCENT_STEPS)
            ),
            has_y=has_y,
            gives_up=batched and not self.shared and self.max_steps is None,
            history=bool(self.history),
            batch_size=self.batch_size,
            seed=self.seed if self.batch_size else 0,
            backend=self.backend,
            layout=layout if self._is_optax else None,
        )


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name}={value!r} must be a whole number, 1 or more.")
