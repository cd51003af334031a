"""What a call says of a population: which parameters are random, and of their distribution."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.problem.axes import bare, common
from jaxlsq.problem.signature import check_names
from jaxlsq.tracing.layout import Layout

SPREAD_NAME = re.compile(r"\b(?:sd|corr)\([^()]*\)")
ARGUMENTS = ("p0", "fixed", "bounds", "priors", "tied")
Stated = dict[str, dict[str, Any]]
"""By argument and then by name: the entries that are of the population, and not of the model."""


class Effects(NamedTuple):
    groups: tuple[tuple[int, ...], ...]
    """The positions of the random parameters among the free ones. Those of a group correlate."""
    stated: Stated

    @property
    def places(self) -> tuple[int, ...]:
        return sum(self.groups, ())

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Those that correlate, by their numbers among the `places`."""
        ends = itertools.pairwise(np.cumsum([0, *map(len, self.groups)]).tolist())
        return [pair for each in ends for pair in itertools.combinations(range(*each), 2)]

    @classmethod
    def of(cls, random: Any, shared: Any, stated: Stated, free: Layout) -> "Effects":
        names = [name for group in random for name in group]
        check_names("random", names, free.keys or (), "free parameters")
        for name in names:
            if name in (shared or ()):
                raise ValueError(
                    f"{name} is both shared and random; choose one. A random parameter's mean is "
                    "common to the curves already."
                )
            if names.count(name) > 1:
                raise ValueError(f"random names {name} twice.")
        groups: list[tuple[int, ...]] = []
        for group in random:
            places = [int(i) for name in group for i in np.ravel(free.places[name])]
            groups += [tuple(places)] if _is_joint(group) else [(i,) for i in places]
        return cls(tuple(groups), stated)


class _Alone(tuple[str, ...]):
    """A name that was given in no tuple, so that the entries of its array do not correlate."""


def _is_joint(group: tuple[str, ...]) -> bool:
    return not isinstance(group, _Alone)


def as_groups(random: Any) -> tuple[tuple[str, ...], ...]:
    """From a name, a tuple of names that correlate, or a list of either."""
    if random is None:
        return ()
    is_group = isinstance(random, tuple) and all(isinstance(name, str) for name in random)
    each = [random] if isinstance(random, str) or is_group else random
    if isinstance(each, Iterable) and not isinstance(each, Mapping):
        groups = [g if isinstance(g, tuple | list) else _Alone([g]) for g in each]
        if all(isinstance(name, str) for group in groups for name in group):
            return tuple(g if isinstance(g, tuple) else tuple(g) for g in groups if g)
    raise TypeError(
        "random must be a list of names, with those that correlate in a tuple, such as "
        f"[('ka', 'cl'), 'v'], not {random!r:.60}."
    )


def is_spread(name: Any) -> bool:
    return isinstance(name, str) and bool(SPREAD_NAME.fullmatch(name))


def taken_apart(given: Any, argument: str, stated: Stated, means: Any = ()) -> tuple[Any, Stated]:
    """`given` without its entries for deviations, correlations and `means`; `stated` with them."""
    names = [k for k in given if is_spread(k) or k in means] if isinstance(given, Mapping) else []
    if not names:
        return given, stated
    ours = {name.replace(" ", ""): _plain(given[name], argument, name) for name in names}
    if argument == "priors" and (twice := ours.keys() & stated.get(argument, {})):
        raise ValueError(f"{min(twice)} has two priors; give it one.")
    rest = {name: value for name, value in given.items() if name not in names}
    return rest, stated | {argument: stated.get(argument, {}) | ours}


def of_earlier(prior: Any, random: Any, stated: Stated) -> tuple[Any, Stated]:
    """An earlier population as a prior, without its deviations and correlations.

    Those of what is `random` again go to `stated`, as their priors. Any other parameter is a new
    draw from that population, so they widen its prior.
    """
    if isinstance(prior, Mapping) or not any(map(is_spread, prior.names)):
        return prior, stated
    values, cov = bare(prior.values), bare(prior.cov)
    names = tuple(name for name in prior.names if not is_spread(name))
    group_of = {name: next((g for g in random if name.split("[")[0] in g), ()) for name in names}
    # Each picks its entry from the values.
    sd, corr = np.zeros((len(names), len(values))), np.zeros((len(names), len(names), len(values)))
    for (i, one), (j, other) in itertools.product(enumerate(names), repeat=2):
        if (name := f"sd({one})" if i == j else f"corr({one},{other})") not in prior.names:
            continue
        at, group = prior.names.index(name), group_of[one]
        if i == j:
            sd[i, at] = not group
        else:
            corr[i, j, at] = corr[j, i, at] = 1
        is_again = group and group == group_of[other] and (i == j or _is_joint(group))
        if is_again and 0 < cov[at, at] < np.inf:
            stated = taken_apart({name: (values[at], cov[at, at] ** 0.5)}, "priors", stated)[1]
    sd, corr, ours = sd @ values, np.eye(len(names)) + corr @ values, slice(len(names))
    values, cov = common(values[ours]), common(cov[ours, ours] + corr * sd * sd[:, None])
    return dataclasses.replace(prior, values=values, cov=cov, names=names), stated


def _plain(value: Any, argument: str, name: str) -> Any:
    if argument == "tied":
        if not isinstance(value, str):
            raise TypeError(f"tied[{name!r}] must be an expression, such as '2*sd(a)'.")
        return value
    is_pair = argument in ("bounds", "priors")
    try:
        if argument == "bounds":
            ends = zip(value, (-np.inf, np.inf), strict=True)
            value = [far if end is None else end for end, far in ends]
        array = np.asarray(bare(value), float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if np.isnan(array).any() or (is_spread(name) and array.shape != (2,) * is_pair):
        kind = "a pair of numbers" if is_pair else "one number"
        raise ValueError(f"{argument}[{name!r}] must be {kind}, not {value!r:.60}.")
    return array.tolist()
