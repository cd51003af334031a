"""One problem has one answer, however it is stated, and any two options go together."""

import dataclasses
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
ON_XLA = {"history", "optax"}
"""These take seconds to compile in each new way, so their pairs keep to one."""


def can_state(way, names):
    return are_distinct(names) and not is_refused(names) and not WAYS[way][2] & {*names}


def case(way, names, *marks):
    return pytest.param(way, names, id=f"{way}: {', '.join(names)}", marks=marks)


def cases():
    rng, quick = np.random.default_rng(SEED), [name for name in OPTIONS if name not in ON_XLA]
    for way in WAYS:
        while not can_state(way, names := tuple(rng.choice(quick, rng.integers(2, 4), False))):
            pass
        yield case(way, names, *[pytest.mark.long] * ("jit" in way or "xla" in way))
    for i, names in enumerate(PAIRS):
        ways = ["in_another_order"] if ON_XLA & {*names} else WAYS
        if ways := [way for way in ways if can_state(way, names)]:
            drawn = case(rng.choice(ways), names, pytest.mark.long)
            # All the pairs take three quarters of an hour, so the seed chooses half of them.
            yield from [drawn] * ("JAXLSQ_ALL_PAIRS" in os.environ or (i + SEED) % 2 == 0)
    for name in sorted(ON_XLA):
        for way in rng.choice([way for way in WAYS if can_state(way, [name])], 3, False):
            yield case(way, [name], pytest.mark.long)


def by_name(result, quantity):
    return {"values": result.params, "errors": result.stderr}.get(quantity) or result.conf_int()


def cases_with_no_start():
    """Each eager way, with an option or none."""
    rng, quick = np.random.default_rng(SEED), [name for name in OPTIONS if name not in ON_XLA]
    for way in WAYS:
        names = rng.choice([name for name in quick if can_state(way, [name])], rng.integers(2))
        if "jit" not in way:
            yield case(way, tuple(names), *[pytest.mark.long] * (way != "in_a_batch"))


@pytest.mark.parametrize(("way", "names"), [*cases()])
def test_one_problem_has_one_answer(way, names):
    assert_one_answer(way, names)


@pytest.mark.parametrize(("way", "names"), [*cases_with_no_start()])
def test_with_no_p0_the_answer_is_that_from_a_good_start(way, names):
    assert_one_answer(way, names, p0=None)


def assert_one_answer(way, names, **changes):
    problem = Problem.drawn(names, np.random.default_rng([SEED, *map(ord, way + "".join(names))]))
    assert_agree(dataclasses.replace(problem, **changes), *WAYS[way][:2], reference=problem)


def assert_agree(problem, stated, compared, reference=None):
    """`stated(problem)` gives two results, or one to hold to the fit of the `reference`."""
    found, problem = stated(problem), reference or problem
    found, expected = found if type(found) is tuple else (found, problem.fit())
    # A batch stops at about a thousandth of a classical error, and a sandwich's may be smaller.
    tolerance = 5e-3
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
                if quantity == "intervals" and name.startswith("noise_"):
                    # These are skewed, and each end has the error that its distance implies.
                    reach = np.nan_to_num(abs(pair[1] - np.ravel(expected.params[name])), posinf=0)
                    room = np.maximum(room, reach / 2)
                pair = [each / room for each in pair] if np.all(room) else pair
                atol = tolerance * np.all(room)
                np.testing.assert_allclose(*pair, 0, atol, err_msg=f"{quantity} of {name}")


@pytest.mark.parametrize("names", [pair for pair in PAIRS if is_refused(pair)], ids=", ".join)
def test_what_the_mathematics_forbids_is_refused(names):
    with pytest.raises(ValueError, match=r"sigma|y_cov|weights|Gaussian"):
        Problem.drawn(names, np.random.default_rng(0)).fit()


def test_the_manual_gives_each_reason():
    manual = (Path(__file__).parents[2] / "docs" / "fitting.md").read_text("utf-8")
    assert [reason for reason in REFUSED if reason not in manual] == []
