"""Arrays, tables and formulas become checked `Rows`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.devices import home_of, is_resident, to_host
from jaxlsq.problem import data
from jaxlsq.results.regression.data import Rows, Schema
from jaxlsq.results.regression.result import COPIED

_NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


@dataclasses.dataclass(frozen=True)
class ArrayEncoder:
    """Reads new predictors `(*points, q)`: a table by name if the fit had names, else by order."""

    columns: tuple[str, ...]
    named: bool

    def __call__(self, x: Any) -> Array:
        q = len(self.columns)
        one_row = q > 1 and data.is_pandas(x) and x.ndim == 1
        if isinstance(x, Mapping) or (self.named and (one_row or _is_frame(x))):
            by_name = {str(key): value for key, value in x.items()}
            if absent := [name for name in self.columns if name not in by_name]:
                raise ValueError(f"The new data lack the columns {', '.join(map(repr, absent))}.")
            parts = [_real(by_name[name], f"Column {name!r}") for name in self.columns]
            xp = namespace(*parts)
            return xp.stack(xp.broadcast_arrays(*parts), axis=-1)
        x = _real(x, "x")
        if q == 1 and (x.ndim < 2 or x.shape[-1] != 1):
            return x[..., None]
        if x.shape[-1:] != (q,):
            raise ValueError(f"x has shape {x.shape}, but the fit has {q} predictors in each row.")
        return x

    def describe(self) -> dict[str, Any]:
        return {"columns": self.columns, "named": self.named}


def prepare(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    sigma: Any = None,
    weights: Any = None,
    groups: Any = None,
    missing: str = "raise",
    names: Sequence[str] | None = None,
    context: Mapping[str, Any] | None = None,
    many: bool = False,
    also: Any = None,
    stay: bool = False,
) -> Rows:
    """Check the data of one regression, or of `many`. A tracer in `also` makes the call traced.

    If they may `stay`, an X on a device is left there with its y. Weights and flags for the rows,
    which are much smaller, are on the host.
    """
    data.check_choice("missing", missing, ("raise", "omit"))
    extras = {"sigma": sigma, "weights": weights, "groups": groups}
    if isinstance(X, str):
        if many or names is not None:
            raise TypeError("A formula makes one regression and names its own terms; pass arrays.")
        schema, X, y, extras, gaps = _from_formula(X, y, intercept, extras, context)
        masked: Array = np.False_
    else:
        data.check_same_index({"X": X, **({} if many else {"y": y}), **extras})
        home = home_of(X) if stay and is_resident(X) and not is_staging() else None
        schema, X, y, masked = _from_arrays(X, y, intercept, names, many, home)
        gaps = {}
    if not schema.names:
        raise ValueError("The model has no terms: give X a column, or keep the intercept.")
    if len(set(schema.names)) < len(schema.names):
        twice = next(name for name in schema.names if schema.names.count(name) > 1)
        raise ValueError(f"Two terms are called {twice!r}; rename or drop one of the columns.")

    traced = is_traced(X, y, sigma, weights, groups, also) or is_staging()
    root_weight = _root_weight(extras, y.shape, masked, X, y)
    schema = dataclasses.replace(schema, weighted=sigma is not None or weights is not None)
    omit = missing == "omit"
    if not is_traced(X, y, root_weight) and not (many and omit):
        root_weight, left_out = _check_finite(X, y, root_weight, schema, gaps, omit)
        if not many:
            schema = dataclasses.replace(schema, missing=np.flatnonzero(left_out | masked))
        omit = False
    codes = _codes(extras["groups"], root_weight)
    if traced:
        dtype = jnp.result_type(*filter(is_traced, (X, y, root_weight, also)), 1.0)
        dtype = jnp.promote_types(dtype, jnp.float32)
        # Copies, because JAX ties a NumPy array that it has closed over to one precision.
        X, y, root_weight = (
            jnp.asarray(a if is_traced(a) else np.array(a), dtype) for a in (X, y, root_weight)
        )
    elif isinstance(X, np.ndarray):
        X, y = (np.array(a) if a.size <= COPIED else a for a in (X, y))
    elif isinstance(y, np.ndarray):
        y = np.array(y)
    return Rows(schema=schema, X=X, y=y, root_weight=root_weight, groups=codes, omit=omit)


def _is_frame(value: Any) -> bool:
    return data.is_pandas(value) and value.ndim == 2


def _real(value: Any, name: str, home: Any = None) -> Array:
    if _is_frame(value):
        from pandas.api.types import infer_dtype

        for label, values in value.items():
            if values.dtype.kind not in "biufc" and infer_dtype(values) not in _NUMERIC:
                raise TypeError(
                    f"Column {label!r} of {name} holds {infer_dtype(values)} values, not numbers. "
                    "Convert it, or use a formula such as 'y ~ x + C(group)' for categories."
                )
        value = value.astype(complex if any(d.kind == "c" for d in value.dtypes) else float)
    array = data.as_numbers(value, name, home=home)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} is complex, and regression is for real data; fit() takes both.")
    return array


def _from_arrays(
    X: Any, y: Any, intercept: bool, names: Sequence[str] | None, many: bool, home: Any
) -> tuple[Schema, Array, Array, Array]:
    if isinstance(X, Mapping):
        names, X = list(X), ArrayEncoder(tuple(map(str, X)), True)(X)
    elif names is None and data.is_pandas(X):
        names = X.columns if X.ndim == 2 else None if X.name is None else [X.name]
    labels = None if many else next((a.index for a in (y, X) if data.is_pandas(a)), None)
    response = getattr(y, "name", None) if data.is_pandas(y) and y.ndim == 1 else None
    X_mask, masked = data.masked_entries(X), data.masked_entries(y)
    X, y = _real(X, "X", home), _real(y, "y", home)
    if not many and y.shape[1:] == (1,):
        y, masked = y[:, 0], masked[:, 0] if masked.ndim else masked
    if y.ndim == 0 or (y.ndim > 1 and not many):
        raise ValueError(f"y has shape {y.shape}, but must be (n,); ols_many fits several at once.")
    given, n = X.shape, y.shape[-1]
    default = ["x"] if X.ndim == 1 else [f"x{j + 1}" for j in range(given[-1] if given else 0)]
    X = X[:, None] if X.ndim == 1 else X
    if X.shape[:-1] not in ((n,), y.shape):
        wanted = f"({n},) or ({n}, p)" + (f", or {y.shape} followed by p" if many else "")
        raise ValueError(f"X has shape {given} and y has shape {y.shape}; X must be {wanted}.")
    if n == 0:
        raise ValueError("X and y have no rows.")
    columns = tuple(map(str, default if names is None else names))
    if len(columns) != X.shape[-1]:
        raise ValueError(f"names has {len(columns)} entries, but X has {X.shape[-1]} columns.")
    if X_mask.ndim:
        masked = masked | X_mask.reshape(X.shape).any(axis=-1)
    encoder = ArrayEncoder(columns, named=names is not None)
    response = "y" if response is None else str(response)
    return Schema(columns, bool(intercept), encoder, response, labels=labels), X, y, masked


def _from_formula(
    text: str, table: Any, intercept: bool, extras: dict[str, Any], context: Any
) -> tuple[Schema, Array, Array, dict[str, Any], dict[str, Array]]:
    from jaxlsq.linear.formula import apply_formula, as_table, column

    if isinstance(table, Mapping):
        data.check_same_index({f"table[{key!r}]": value for key, value in table.items()})
    table = as_table(table)
    data.check_same_index({"table": table, **extras})
    reserved = [value for value in extras.values() if isinstance(value, str)]
    extras = {k: column(table, v) if isinstance(v, str) else v for k, v in extras.items()}
    used = np.ones(len(table), bool)
    if not is_traced(extras["sigma"], extras["weights"]):
        # A row without weight must not add a category or move the centre of a polynomial.
        for name, nothing in (("weights", 0), ("sigma", np.inf)):
            if np.shape(extras[name]) == used.shape:
                used &= data.as_numbers(extras[name], name) != nothing
    parsed = apply_formula(
        text, table, intercept=intercept, used=used, reserved=reserved, context=context
    )
    variables, variable = parsed.encoder.variables, None
    if len(variables) == 1 and not parsed.encoder.spec.factor_contrasts:
        values = table[variables[0]]
        if values.dtype.kind in "iuf":
            variable = (variables[0], np.array(data.as_numbers(values, "x")))
    schema = Schema(
        parsed.names,
        parsed.encoder.intercept,
        parsed.encoder,
        parsed.response,
        labels=table.index,
        variable=variable,
    )
    return schema, _real(parsed.X, "A term"), _real(parsed.y, "y"), extras, parsed.gaps


def _root_weight(
    extras: dict[str, Any], shape: tuple[int, ...], masked: Array, X: Array, y: Array
) -> Any:
    """The root weights, `(n,)` or of y's shape; zero at masked entries."""
    root_weight: Array = None
    for name in ("sigma", "weights"):
        if extras[name] is not None and np.shape(extras[name]) not in ((), shape[-1:], shape):
            raise ValueError(f"{name} has shape {np.shape(extras[name])}, but y has {shape}.")
    if extras["sigma"] is not None or extras["weights"] is not None:
        gaps = False if is_traced(X, y) else _is_nan(y) | _is_nan(X @ np.ones(X.shape[-1]))
        root_weight = data.root_weights(extras["sigma"], extras["weights"], unused=gaps)
        if not is_traced(root_weight):
            # A weight that is missing along with its row must not hide the row from `missing`.
            given = extras["weights"] if extras["sigma"] is None else extras["sigma"]
            lost = np.isnan(data.as_numbers(given, "weights")) & ~data.masked_entries(given)
            root_weight = np.where(lost, 1.0, root_weight)
    root_weight = np.ones(shape[-1]) * (1.0 if root_weight is None else root_weight)
    return namespace(root_weight).where(masked, 0.0, root_weight) if masked.any() else root_weight


def _check_finite(
    X: Array, y: Array, root_weight: Array, schema: Schema, gaps: dict[str, Array], omit: bool
) -> tuple[Array, Array]:
    """The root weights with missing rows at zero, and which those are; else a named error."""
    with np.errstate(all="ignore"):
        sums = X @ np.ones(X.shape[-1]) + y
    suspect = ~to_host(namespace(sums).isfinite(sums)) & (root_weight != 0)
    if not suspect.any():
        return root_weight, suspect
    terms = [(schema.response, y), *((name, X[..., j]) for j, name in enumerate(schema.columns))]
    absent = [*gaps.items(), *((name, _is_nan(values)) for name, values in terms)]
    left_out = suspect & (_is_nan(y) | to_host((X != X).any(axis=-1)))
    if not omit and left_out.any():
        name, flags = next((name, f & suspect) for name, f in absent if (f & suspect).any())
        subject = f"{name} is NaN" if name in gaps or not gaps else "The formula gives NaN"
        raise ValueError(
            f"{subject} at {_place(flags, schema)}. Pass missing='omit' to leave such rows out."
        )
    for name, values in terms:
        if (flags := to_host(abs(values) == np.inf) & suspect & ~left_out).any():
            raise ValueError(f"{name} is infinite at {_place(flags, schema)}; mend or drop it.")
    return np.where(left_out, 0.0, root_weight), left_out


def _is_nan(values: Array) -> np.ndarray:
    return to_host(namespace(values).isnan(values))


def _place(flags: Array, schema: Schema) -> str:
    first = int(np.argmax(flags))
    label = first if schema.labels is None else schema.labels[first]
    return data.first_position(flags) + ("" if str(label) == str(first) else f", labelled {label}")


def _codes(groups: Any, root_weight: Array) -> Array | None:
    """Cluster labels of any type as integers below n."""
    if groups is None:
        return None
    if np.shape(groups) != root_weight.shape[-1:]:
        raise ValueError(
            f"groups has shape {np.shape(groups)}, but must be {root_weight.shape[-1:]}."
        )
    if is_traced(groups):
        return jnp.unique(groups, return_inverse=True, size=len(groups))[1]
    import pandas as pd

    codes = pd.factorize(
        groups if data.is_pandas(groups) else pd.Series(np.asarray(to_host(groups)))
    )[0]
    codes = np.where(np.ma.getmask(groups), -1, codes) if np.ma.isMA(groups) else codes
    if (unknown := (codes < 0) & (True if is_traced(root_weight) else root_weight != 0)).any():
        raise ValueError(f"groups is missing at {data.first_position(unknown)}.")
    return np.maximum(codes, 0)
