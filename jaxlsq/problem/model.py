"""The user's function, with each of its parameters known to be free, fixed or tied."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.problem.signature import Signature
from jaxlsq.tracing.blackbox import Blackbox, Callback, probe_value
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.numpy_tracer import NumpyTracer, unwrap, wrap
from jaxlsq.tracing.snapshot import for_tracing, snapshot
from jaxlsq.tracing.trace import RecentTraces, Traced, trace

_recent = RecentTraces(64)


@dataclass(frozen=True, eq=False)
class Model:
    """`function(x, **params)` if it has a signature, else `function(params, *x)`."""

    function: Callable[..., Any]
    signature: Signature | None
    free: Layout
    names: tuple[Any, ...] | None
    """All the top-level names, in order; None if the parameters are not a dict."""
    fixed: dict[str, Any]
    """Those that are the same for all fits."""
    tied: dict[str, Callable[[dict[str, Any]], Any]]
    y_tree: Any
    """The structure of y, into which the output is put; None to take the output's own."""
    examples: dict[int, Any] = field(default_factory=dict)
    """The x of a curve of each length, if `own` has the `"length"` of each fit."""
    callbacks: deque[Callback] = field(default_factory=lambda: deque(maxlen=16))
    """Keeps a black box reachable from the programs most recently traced."""

    def complete(self, free: Any, own_fixed: dict[str, Any]) -> Any:
        """All the parameters, from the free ones."""
        if self.names is None:
            return free
        return _Resolver({**free, **self.fixed, **own_fixed}, self.tied).all(self.names)

    def __call__(self, free: Any, own: dict[str, Any], x: Any) -> Any:
        params, x = self.complete(free, own.get("fixed", {})), own.get("x", x)
        if "length" in own:
            return self._by_length(free, own)
        if self.signature is None:
            out = self.function(params, *x)
        else:
            out = self.signature.call(self.function, x, params)
        if out is None:
            raise TypeError("The model returned None. Does it lack a return statement?")
        return out

    def _by_length(self, free: Any, own: dict[str, Any]) -> Array:
        """For curves that were padded to one length. The model sees only x that some curve has."""
        width, total, rest = len(jax.tree.leaves(own["x"])[0]), 0.0, {"fixed": own.get("fixed", {})}
        for length, example in self.examples.items():
            is_ours = unwrap(own["length"]) == length

            def cut(ours: Any, other: Array, is_ours: Array = is_ours) -> Any:
                x = namespace(is_ours).where(is_ours, unwrap(ours)[: len(other)], other)
                return wrap(x) if isinstance(ours, NumpyTracer) else x

            out = unwrap(self(free, rest, jax.tree.map(cut, own["x"], example, is_leaf=_is_array)))
            xp = namespace(is_ours, out)
            total += xp.where(is_ours, xp.pad(out, (0, width - length)), 0)
        return total

    def trace(self, own: dict[str, Any], x: Any, start: Array, traced: bool) -> Traced:
        """The program of one fit. `own` has its per-fit `"x"` and `"fixed"`, if there are any.

        `start` holds flat parameters at which a black box may be called, to learn its shape.
        """
        if isinstance(self.function, Blackbox):
            return self._trace_callback(own, x, start, traced)

        def anew() -> Traced:
            code = getattr(getattr(self.function, "func", self.function), "__code__", None)
            function, habits = for_tracing(self.function)
            fresh = replace(self, function=function)
            return trace(fresh, self.free, own, x, self.arrange, code, habits)

        if traced:
            return anew()
        # The parameters' own containers may be classes of the user's, with methods.
        reached = (
            self.function,
            self.fixed,
            self.tied,
            x,
            self.examples,
            self.free.build(self.free.shapes),
        )
        return _recent.get(reached, (self.names, self.y_tree, self.signature is None), own, anew)

    def _trace_callback(self, own: dict[str, Any], x: Any, start: Array, traced: bool) -> Traced:
        probe = self.free.leaves(start)
        leaves, tree = jax.tree.flatten((own, x))
        count = len(jax.tree.leaves(own))
        moving = [i for i, leaf in enumerate(leaves) if i < count or is_traced(leaf)]

        def plain(*arrays: Array) -> list[Array]:
            values = dict(enumerate(leaves)) | dict(zip(moving, arrays[len(probe) :], strict=True))
            own, data = jax.tree.unflatten(tree, values.values())
            data = snapshot(data) if self.signature else data if moving else x
            out = self(self.free.build(arrays[: len(probe)]), own, data)
            return jax.tree.leaves(self.arrange(out, np))

        firsts = [leaves[i][0] if i < count else leaves[i] for i in moving]
        callback = Callback(plain, [*map(probe_value, (*probe, *firsts))], traced)
        self.callbacks.append(callback)

        def remote(params: list[Array], own: dict[str, Any], _: None) -> Any:
            outs = callback(*params, *jax.tree.leaves(own), *firsts[count:])
            return outs[0] if len(outs) == 1 and self.y_tree is None else self._rebuild(outs)

        return trace(remote, Layout.split(list(probe))[0], own, None)

    def _rebuild(self, outs: list[Array]) -> Any:
        return tuple(outs) if self.y_tree is None else self.y_tree.unflatten(outs)

    def arrange(self, out: Any, xp: Any = jnp) -> Any:
        """A list or tuple of outputs stands for one stacked array, unless y is a tuple too."""
        if type(out) not in (list, tuple):
            return out
        if self.y_tree is None:
            scalars = all(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(out))
            return xp.asarray(out) if scalars else out
        if jax.tree_util.treedef_is_leaf(self.y_tree):
            same = len({np.shape(part) for part in out}) == 1
            return xp.asarray(out) if same else tuple(out)
        return tuple(out)

    def frozen(self) -> "Model":
        """The model as it is now, whatever becomes of the user's variables."""
        function, fixed, tied = snapshot((self.function, self.fixed, self.tied))
        return replace(self, function=function, fixed=fixed, tied=tied)

    def raise_pending(self) -> None:
        """Raise what a black box raised while compiled code was calling it."""
        for callback in self.callbacks:
            error, callback.error = callback.error, None
            if error is not None:
                raise error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"callbacks": deque(maxlen=16)}


def _is_array(value: Any) -> bool:
    return not isinstance(value, dict)


class _Resolver(dict):
    """The params dict that a tie sees. It works out other ties as they are asked for."""

    def __init__(self, known: dict[str, Any], tied: dict[str, Callable[..., Any]]) -> None:
        super().__init__(known)
        self.tied, self.path = tied, []  # type: ignore[var-annotated]

    def __missing__(self, name: str) -> Any:
        if name in self.path:
            raise ValueError(f"tied goes in a circle: {' -> '.join([*self.path, name])}.")
        if name not in self.tied:
            raise ValueError(f"The tie of {self.path[-1]!r} uses {name!r}, which is no parameter.")
        self.path.append(name)
        self[name] = self.tied[name](self)
        self.path.pop()
        return self[name]

    def all(self, names: tuple[Any, ...]) -> dict[str, Any]:
        return {name: self[name] for name in names}
