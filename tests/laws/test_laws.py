"""One problem has one answer, however it is stated, and any two options go together."""

import itertools
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.laws.problems import OPTIONS, REFUSED, Problem, are_distinct, is_refused
from tests.laws.ways import WAYS

SEED = int(os.environ.get("JAXLSQ_LAWS_SEED", 0))
PAIRS = [pair for pair in itertools.combinations(OPTIONS, 2) if are_distinct(pair)]


def can_state(way, names):
    return are_distinct(names) and not is_refused(names) and not WAYS[way][2] & {*names}


def drawn(way, rng):
    while not can_state(way, names := tuple(rng.choice([*OPTIONS], rng.integers(2, 4), False))):
        pass
    return pytest.param(way, names, id=f"{way}: {', '.join(names)}")


def with_a_way(names, rng):
    way = rng.choice([way for way in WAYS if can_state(way, names)])
    return pytest.param(way, names, id=f"{way}: {', '.join(names)}", marks=pytest.mark.long)


def cases():
    rng = np.random.default_rng(SEED)
    yield from (drawn(way, rng) for way in WAYS)
    yield from (with_a_way(pair, rng) for pair in PAIRS if not is_refused(pair))


def by_name(result, quantity):
    return {"values": result.params, "errors": result.stderr}.get(quantity) or result.conf_int()


@pytest.mark.parametrize(("way", "names"), [*cases()])
def test_one_problem_has_one_answer(way, names):
    problem = Problem.drawn(names, np.random.default_rng([SEED, *map(ord, way + "".join(names))]))
    stated, compared, _ = WAYS[way]
    found = stated(problem)
    found, expected = found if type(found) is tuple else (found, problem.fit())
    # A first-order method ends a little farther from the minimum.
    tolerance = 1e-2 if "optax" in names else 1e-3
    with jax.enable_x64(isinstance(found.sse, jax.Array)):
        assert np.all(found.converged) and np.all(expected.converged)
        for quantity in compared:
            if quantity not in ("values", "errors", "intervals"):
                pair = (np.sum(getattr(result, quantity)) for result in (found, expected))
                np.testing.assert_allclose(*pair, rtol=tolerance, err_msg=quantity)
                continue
            ours = by_name(found, quantity)
            for name, theirs in by_name(expected, quantity).items():
                room = (
                    np.nan_to_num(expected.stderr[name]).max()
                    + 1e-4 * abs(expected.params[name]).max()
                )
                pair = np.broadcast_arrays(*(np.transpose(each) for each in (ours[name], theirs)))
                np.testing.assert_allclose(
                    *pair, rtol=0, atol=tolerance * room, err_msg=f"{quantity} of {name}"
                )


@pytest.mark.parametrize("names", [pair for pair in PAIRS if is_refused(pair)], ids=", ".join)
def test_what_the_mathematics_forbids_is_refused(names):
    with pytest.raises(ValueError, match=r"sigma|y_cov|weights"):
        Problem.drawn(names, np.random.default_rng(0)).fit()


def test_the_manual_gives_each_reason():
    manual = (Path(__file__).parents[2] / "docs" / "fitting.md").read_text("utf-8")
    assert [reason for reason in REFUSED if reason not in manual] == []
