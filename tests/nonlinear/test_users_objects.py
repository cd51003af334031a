"""A fit runs the user's program as it is written, and its result remembers that program."""

import enum
import functools
import gc
import pickle
import types
import weakref
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import jaxlsq as lsq
from jaxlsq.tracing.snapshot import for_tracing, refreshed, snapshot

X = np.linspace(0.1, 5, 40)
ONES = np.ones(40)
Y = 6 * np.exp(-0.7 * X)
GAIN = 1.0


def decay(x, a, k):
    return a * jnp.exp(-k * x)


def shape(x):
    return ONES * x


class Detector:
    def __init__(self):
        self.response, self.kind, self.chosen = np.ones(3), shape, self.first
        self.part = types.SimpleNamespace(owner=self, table=np.ones(3))

    def first(self):
        return ONES

    def __call__(self):
        return self.kind is shape

    def has_shape(self):
        return self.kind is shape

    def __copy__(self):
        raise AssertionError("The user's own code was run.")

    __deepcopy__ = __reduce_ex__ = __getstate__ = __copy__


class Mode(enum.Enum):
    FAST = 1


class Registry:
    default = shape


class Slotted:
    __slots__ = ("kind",)


def set_gain():
    global GAIN
    GAIN = 2.0


def read_gain():
    set_gain()
    return GAIN * ONES[0] == 2


def identities():
    detector, mode, slotted, module = Detector(), Mode.FAST, Slotted(), types.ModuleType("mine")
    slotted.kind = module.kind = shape
    members, keyed, frozen = {shape, detector}, {shape: 1, detector: 1}, frozenset([(detector, 1)])
    ordered, long = OrderedDict(a=shape), [*range(300), shape]
    weak = weakref.WeakKeyDictionary({detector: 1})
    return {
        "set": lambda: shape in members and detector in members,
        "keys": lambda: keyed[shape] and keyed[detector],
        "within a key": lambda: (detector, 1) in frozen,
        "weak key": lambda: detector in weak,
        "library's container": lambda: ordered["a"] is shape,
        "long list": lambda: shape in long,
        "class": lambda: Registry.default is shape,
        "module": lambda: module.kind is shape,
        "slots": lambda: slotted.kind is shape,
        "enum": lambda: mode is Mode.FAST,
        "cycle": lambda: detector.part.owner is detector,
        "another method": lambda: detector.has_shape(),
        "call": detector,
        "method as a setting": lambda: detector.chosen == detector.first,
        "assigned global": read_gain,
    }


@pytest.mark.parametrize("name", identities())
def test_a_stand_in_means_what_its_original_does(name, monkeypatch):
    for stand_in in (snapshot, refreshed, lambda f: for_tracing(snapshot(f))[0]):
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        assert stand_in(identities()[name])()


def test_a_function_in_a_set():
    doubled = {shape}
    fit = lsq.fit(lambda x, a, k: decay(shape(x), a, k) * (1 + (shape in doubled)), X, Y, [2, 0.6])
    np.testing.assert_allclose(fit.values, [3, 0.7])
    np.testing.assert_allclose(fit.predict(X), Y)


def test_a_fit_does_not_close_the_users_file(tmp_path):
    class Instrument:
        def __init__(self):
            self.log, self.response = (tmp_path / "log").open("w"), np.ones(40)

        def __del__(self):
            self.log.close()

        def model(self, x, a, k):
            return decay(x, a, k) * self.response

    instrument = Instrument()
    fit = lsq.fit(instrument.model, X, Y, [5, 0.6])
    np.testing.assert_allclose(fit.predict(X), Y)
    instrument.response[:] = 2
    with pytest.raises(RuntimeError, match="changed since the fit"):
        fit.predict(X)
    del fit
    gc.collect()
    assert not instrument.log.closed


def test_a_result_remembers_the_attributes_of_an_object():
    def passed_on(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Base:
        def model(self, x, a, k):
            return decay(x, a, k) * self.response

    class Instrument(Base):
        @passed_on
        def model(self, x, a, k):
            return scipy.signal.convolve(super().model(x, a, k), [self.gain], "same")

    instrument = Instrument()
    instrument.response, instrument.gain = np.ones(40), 2.0
    fit = lsq.fit(instrument.model, X, Y, [5, 0.6])
    instrument.response[:], instrument.gain = 0, 7.0
    np.testing.assert_allclose(fit.values, [3, 0.7])
    np.testing.assert_allclose(fit.predict(X), Y)


def scanned(held):
    return lambda x, a, k: jax.lax.scan(
        lambda c, _: (c * jnp.exp(-k * 0.125) + held.value, c), a, x
    )[1]


def shifted(held):
    return lambda x, a, k: decay(x, a, k) + 0.1 * np.roll(a * np.exp(-k * x), held.value)


def indexed(held):
    return lambda x, a, k: decay(x, a, k) + 0.1 * decay(x, a, k)[held.value]


def scaled(held):
    return lambda x, a, k: decay(x, a, k) * held.value


@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        (scanned, 0.0, 0.05),
        pytest.param(shifted, 1, 9, marks=pytest.mark.long),
        (indexed, 0, 9),
        (scaled, ONES, ONES + 1e-7),
        (scaled, jnp.ones(40), jnp.zeros(40)),
    ],
)
def test_predict_tells_that_a_class_attribute_has_changed(make, old, new):
    class Settings:
        value = old

    fit = lsq.fit(make(Settings), X, Y, [5, 0.6])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).predict(X), Y - fit.residuals)
    Settings.value = new
    with pytest.raises(RuntimeError, match="changed since the fit"):
        fit.predict(X)


def test_the_next_fit_sees_the_globals_of_another_module():
    physics = types.ModuleType("physics")
    source = """
import jax, jax.numpy as jnp
GAIN = SCALE = 1.0
def step(c, _): return (c[0] * jnp.exp(-c[1]), c[1]), GAIN * c[0]
scaled = jax.jit(lambda y: SCALE * y)
"""
    exec(compile(source, "physics.py", "exec"), vars(physics))

    def model(x, a, k):
        return physics.scaled(jax.lax.scan(physics.step, (a, k), x)[1])

    for physics.GAIN, physics.SCALE in ((1.0, 1.0), (1.0, 3.0), (2.0, 3.0)):
        found = lsq.fit(model, X, Y, [5, 0.1]).params["a"]
        assert found == pytest.approx(Y[0] / physics.GAIN / physics.SCALE)


TABLE = jnp.ones(5)


def summed(count):
    def step(state):
        return state[0] + 1, state[1] + TABLE[state[0]]

    return jax.lax.while_loop(lambda s: (s[0] < count) & (TABLE[s[0]] < 1e9), step, (0, 0.0))[1]


def entry_if(is_wanted, index):
    return jax.lax.cond(is_wanted, lambda i: 1.0 * TABLE[i], lambda i: 1 + 0 * TABLE[0], index)


@pytest.mark.long
@pytest.mark.parametrize(
    ("index", "model"),
    [
        (40, lambda x, a, k: decay(x, a, k) * decay(x, a, k)[40]),
        pytest.param(
            -41,
            lambda x, a, k: decay(x, a, k).at[0].add(decay(x, a, k)[-41]),
            marks=pytest.mark.long,
        ),
        (5, lambda x, a, k: decay(x, a, k) * TABLE[x.astype(int)]),
        (5, lambda x, a, k: decay(x, a, k) * jax.lax.map(lambda i: TABLE[i], x.astype(int))),
        (5, lambda x, a, k: decay(x, a, k) * jax.jit(lambda i: TABLE[i])(x.astype(int))),
        (5, lambda x, a, k: decay(x, a, k) * jax.checkpoint(lambda i: TABLE[i])(x.astype(int))),
        (5, lambda x, a, k: decay(x, a, k) * TABLE.at[x.astype(int)].get()),
        (7, lambda x, a, k: decay(x, TABLE.at[7].add(1).sum() * a, k)),
        (5, lambda x, a, k: decay(x, a, k) * summed(jnp.array(7))),
        (9, lambda x, a, k: decay(x, a, k) * entry_if(a > 0, 9)),
    ],
)
def test_an_index_past_the_end_of_a_jax_array(index, model):
    with pytest.raises(IndexError, match=f"index {index} is out of bounds.*test_users_objects"):
        lsq.fit(model, X, Y, [5, 0.6])


@pytest.mark.long
def test_an_index_that_is_guarded_or_has_a_mode_is_no_error():
    def model(x, a, k):
        same = TABLE.at[9].set(2, mode="drop")[0] / TABLE[0]
        return decay(x, a, k) * entry_if(a < 0, 9) * same * summed(jnp.array(5)) / TABLE.sum()

    np.testing.assert_allclose(lsq.fit(model, X, Y, [5, 0.6]).values, [6, 0.7], 1e-6)


@pytest.mark.long
def test_an_index_is_checked_at_a_new_x_unless_it_is_clipped():
    fit = lsq.fit(lambda x, a, k: decay(x, a, k) * TABLE[(x / 2).astype(int)], X, Y, [5, 0.6])
    with pytest.raises(IndexError, match="index 5 is out of bounds for an axis with size 5"):
        fit.predict(2 * X)
    clipped = lambda x, a, k: decay(x, a, k) * TABLE.at[x.astype(int)].get(mode="clip")  # noqa: E731
    np.testing.assert_allclose(lsq.fit(clipped, X, Y, [5, 0.6]).values, [6, 0.7])


def test_an_attribute_that_is_named_only_in_text_is_read_again():
    settings = types.ModuleType("settings")

    def model(x, a, k):
        return decay(x, a, k) * float("{0.gain}".format(settings))  # noqa: UP030, UP032

    for settings.gain in 2.0, 2.0, 3.0:
        assert lsq.fit(model, X, Y, [5, 0.6]).values[0] == pytest.approx(6 / settings.gain)


def test_a_remembered_model_keeps_no_other_global_alive():
    scope = {"np": np, "large": np.zeros(10)}
    exec("def model(x, a, k): return a * np.exp(-k * x) + 0.125", scope)
    x, watched = np.linspace(0, 3, 9), weakref.ref(scope["large"])
    fit = lsq.fit(scope["model"], x, 2 * np.exp(-x) + 0.125, (1, 2))
    np.testing.assert_allclose(fit.predict(np.zeros(1)), 2.125)
    del fit, scope["large"]
    gc.collect()
    assert watched() is None


def test_the_mode_of_another_call_does_not_excuse_an_index():
    def model(x, a, k):
        blurred = jnp.convolve(a * jnp.exp(-k * x), jnp.ones(3), mode="same")
        return blurred.at[99].set(0.0)

    with pytest.raises(IndexError, match="index 99"):
        lsq.fit(model, np.arange(9.0), np.exp(-np.arange(9.0)), [1, 1])
