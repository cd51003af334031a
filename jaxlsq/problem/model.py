"""The user's function, with each of its parameters known to be free, fixed or tied."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.problem import orthogonal, ties
from jaxlsq.problem.signature import Signature
from jaxlsq.tracing.blackbox import Blackbox, Callback, probe_value
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.numpy_tracer import NumpyTracer, unwrap, wrap
from jaxlsq.tracing.snapshot import for_tracing, snapshot
from jaxlsq.tracing.trace import Memo, Traced, remembered, trace


@dataclass(frozen=True, eq=False)
class BoundModel:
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
    helpers: frozenset[str] = frozenset()
    """The names that only ties use."""
    bounded: tuple[str, ...] = ()
    """The tied names that have bounds, which are among the fixed values."""
    uncertain: Any = None
    """If points have errors in x and x is a dict, the key of the part that has errors.

    In a joint fit the points are a dict by experiment, and these keys are pairs with its name."""
    gives: orthogonal.Wanted = "values"
    """What is wanted of such points."""
    callbacks: deque[Callback] = field(default_factory=lambda: deque(maxlen=16))
    """Keeps a black box reachable from the programs most recently traced."""

    def complete(
        self, free: Any, fixed_per_fit: dict[str, Any], mirrors: bool | None = None
    ) -> Any:
        """All the parameters, from the free ones. If it is said how, ties keep to their bounds."""
        if self.names is None:
            return free
        known, tied = {**free, **self.fixed, **fixed_per_fit}, dict(self.tied)
        for name in self.bounded:
            limits: Any = [known.pop(each) for each in ties.limit_names(name)]
            if mirrors is not None and name in tied:
                tied[name] = ties.within(tied[name], limits, mirrors)
        return ties.resolved(known, tied, self.names)

    def is_tied(self, name: Any) -> bool:
        """Whether it is a tied name, or an entry of one."""
        return ties.is_among(name, self.tied)

    @property
    def tied_entries(self) -> list[str]:
        """Those of arrays that are fitted. The solver holds them, and the ties replace them."""
        keys = self.free.keys or ()
        return [name for name in self.tied if (entry := ties.entry_of(name)) and entry[0] in keys]

    @property
    def is_tied_entry(self) -> np.ndarray:
        """`(p,)`: which of the free parameters are such."""
        return self.free.among(self.tied_entries)

    def __call__(self, free: Any, per_fit: dict[str, Any], x: Any) -> Any:
        fixed, x = per_fit.get("fixed", {}), per_fit.get("x", x)
        measured = orthogonal.points_in(per_fit)
        if not isinstance(measured, dict):
            return (
                self._orthogonal(free, fixed, x, measured)
                if measured
                else self._values(free, fixed, x)
            )
        joint: Any = self.function
        return {
            name: self.of_experiment(name)(
                free,
                orthogonal.with_points({"fixed": fixed}, measured.get(name)),
                joint.x_of(name, x, free),
            )
            for name in (measured if self.gives == "x" else joint.experiments)
        }

    def of_experiment(self, name: str) -> "BoundModel":
        """One model of a joint fit, which still takes all the parameters."""
        function, key = replace(self.function, only=name), dict(self.uncertain or ()).get(name)  # type: ignore[type-var]
        return replace(self, function=function, uncertain=key)

    def _values(self, free: Any, fixed: dict[str, Any], x: Any) -> Any:
        """A tie may pass its bounds on the way to the minimum, but the function must not see that.

        So beyond them the values go on by a reflection in the bound, which keeps their slope.
        """
        out = self._call(self.complete(free, fixed, False), x)
        if not self.bounded:
            return out
        mirrored = self._call(self.complete(free, fixed, True), x)
        return jax.tree.map(lambda a, b: a + (a - b), *unwrap((out, mirrored)))

    def _call(self, params: Any, x: Any) -> Any:
        if self.signature is None:
            out = self.function(params, *x)
        else:
            params = {name: value for name, value in params.items() if name not in self.helpers}
            out = self.signature.call(self.function, x, params)
        if out is None:
            raise TypeError("The model returned None. Does it lack a return statement?")
        return out

    def _orthogonal(self, free: Any, fixed: dict[str, Any], x: Any, points: Any) -> Array:
        """For points with errors in x."""
        is_wrapped, key = isinstance(points.y, NumpyTracer), self.uncertain
        points, given = unwrap(points), unwrap(x if key is None else x[key])

        def model(free: Any, moved: Array) -> Array:
            free, moved = wrap((free, moved)) if is_wrapped else (free, moved)
            return unwrap(self._values(free, fixed, moved if key is None else x | {key: moved}))

        return orthogonal.values(model, unwrap(free), given, points, self.gives)

    def trace_ties(self, names: list[str], per_fit: dict[str, Any]) -> Traced:
        """The program that gives the values of these tied names, or of entries of them."""
        fresh = replace(self, tied=for_tracing(self.tied)[0])

        def values(free: Any, fixed: Any, _: None) -> list[Any]:
            every = fresh.complete(free, fixed)
            return [ties.value_of(every, name) for name in names]

        return trace(values, self.free, per_fit.get("fixed", {}))

    def trace(self, per_fit: dict[str, Any], x: Any, start: Array, traced: bool) -> Traced:
        """The program of one fit. `per_fit` has its per-fit `"x"` and `"fixed"`, if there are any.

        `start` holds flat parameters at which a black box may be called, to learn its shape.
        """
        if isinstance(self.function, Blackbox):
            return self._trace_callback(per_fit, x, start, traced)

        def anew() -> Traced:
            code = getattr(getattr(self.function, "func", self.function), "__code__", None)
            function, habits = for_tracing(self.function)
            fresh = replace(self, function=function)
            return trace(fresh, self.free, per_fit, x, self.arrange, code, habits)

        if traced:
            return anew()
        # The parameters' own containers may be classes of the user's, with methods.
        reached = (
            self.function,
            self.fixed,
            self.tied,
            x,
            self.free.build(self.free.shapes),
        )
        kind = self.signature is None, self.helpers, self.bounded, self.uncertain, self.gives
        return remembered(reached, (self.names, self.y_tree, kind), per_fit, anew)

    def _trace_callback(
        self, per_fit: dict[str, Any], x: Any, start: Array, traced: bool
    ) -> Traced:
        probe = self.free.leaves(start)
        leaves, tree = jax.tree.flatten((per_fit, x))
        count = len(jax.tree.leaves(per_fit))
        moving = [i for i, leaf in enumerate(leaves) if i < count or is_traced(leaf)]

        def plain(*arrays: Array) -> list[Array]:
            values = dict(enumerate(leaves)) | dict(zip(moving, arrays[len(probe) :], strict=True))
            per_fit, data = jax.tree.unflatten(tree, values.values())
            data = snapshot(data) if self.signature else data if moving else x
            out = self(self.free.build(arrays[: len(probe)]), per_fit, data)
            return jax.tree.leaves(self.arrange(out, np))

        firsts = [leaves[i][0] if i < count else leaves[i] for i in moving]
        callback = Callback(plain, [*map(probe_value, (*probe, *firsts))], traced)
        self.callbacks.append(callback)

        def remote(params: list[Array], per_fit: dict[str, Any], _: None) -> Any:
            outs = callback(*params, *jax.tree.leaves(per_fit), *firsts[count:])
            return outs[0] if len(outs) == 1 and self.y_tree is None else self._rebuild(outs)

        return trace(remote, Layout.split(list(probe))[0], per_fit, None)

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

    def frozen(self, memo: Memo) -> "BoundModel":
        """The model as it is now, whatever becomes of the user's variables."""
        reached = self.function, self.fixed, self.tied
        memo.frozen = memo.frozen or snapshot(reached, is_legible=memo.is_remembered)
        function, fixed, tied = memo.frozen
        return replace(self, function=function, fixed=fixed, tied=tied)

    def raise_pending(self) -> None:
        """Raise what a black box raised while compiled code was calling it."""
        for callback in self.callbacks:
            error, callback.error = callback.error, None
            if error is not None:
                raise error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"callbacks": deque(maxlen=16)}
