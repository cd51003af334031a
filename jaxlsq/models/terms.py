"""A regression's terms as a model, for one whose noise has parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxlsq.arrays import Array


@dataclass(frozen=True, eq=False)
class Terms:
    """Its x is a dict. That has the `"terms"`, and any `"variable"` that they are all made of."""

    param_names: tuple[str, ...]
    intercept: bool
    encode: Callable[[Any], Array]
    """As `Schema.encode`."""
    __name__ = "a regression"

    def __call__(self, x: dict[str, Array], *values: Array) -> Array:
        terms, slopes = x["terms"], values[self.intercept :]
        found = terms @ jnp.stack(slopes) if slopes else jnp.zeros(terms.shape[:-1])
        return found + values[0] if self.intercept else found

    def read(self, new: Any) -> dict[str, Array]:
        """Its x, from new data as the user holds them."""
        return {"terms": self.encode(new)}

    def _snapshot(self, _: Any) -> "Terms":
        return self
