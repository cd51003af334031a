"""The GPU's path, held to the CPU's answers. With no card at hand, its kernel is emulated."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq as lsq
from benchmarks import card as card_report
from benchmarks import warps
from benchmarks.workloads import FIELD, WORKLOADS
from jaxlsq import devices
from jaxlsq.backends.fused.cpu import traced
from jaxlsq.backends.fused.cuda import card, first_use, launching, ptx
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.schedule import Scheduler
from jaxlsq.backends.xla import kernels
from jaxlsq.batch import curves as global_curves
from jaxlsq.batch import global_fit, postponed, reducing
from jaxlsq.batch import traced as traced_batch
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request
from tests.fused import emulator
from tests.nonlinear.common import P0, X, assert_agrees, curves, decay, scipy_fit

HAS_CARD = cuda.is_nvidia(jax.devices()[0])
pytestmark = pytest.mark.skipif(not (HAS_CARD or emulator.IS_POSSIBLE), reason="needs glibc")


@contextmanager
def on_card(launch=None):
    """Gives the threads for each fit in every launch that is traced meanwhile."""
    launch, threads = launch or (cuda.launch if HAS_CARD else emulator.launch), []

    def forget():
        kernels._cached.cache_clear()
        traced_batch._solver.cache_clear()
        global_fit._compiled.cache_clear()
        global_curves._compiled.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "launch", lambda k, *a: threads.append(k.threads) or launch(k, *a))
        if not HAS_CARD:
            patch.setattr(devices, "HOST_PLATFORM", None)
            patch.setattr(cuda, "is_nvidia", lambda _: True)
            patch.setattr(traced, "solve_traced", cuda.solve_traced)
            patch.setattr(traced, "reduce_traced", cuda.reduce_traced)
            patch.setattr(first_use, "FITS", 5)
        forget()
        try:
            yield threads
        finally:
            forget()


def on_both(call, threads=1):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = call()
    with on_card() as launched:
        found = call()
    assert set(launched) == {threads}
    return found, expected


def assert_same(found, expected, rtol):
    assert found.backend == expected.backend == "fused"
    for name in ("status", "roles", "n_obs", "dof"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))
    for name in ("values", "errors", "sse", "cost", "settings"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol, 1e-12)
    np.testing.assert_allclose(found.corr, expected.corr, atol=10 * rtol)


def test_only_the_usual_bytes_come_back_and_the_covariance_outlives_y(monkeypatch):
    ys, sizes, get = np.array(curves(300)), [], jax.device_get
    ys[5, ::3], ys[7] = np.nan, np.nan
    with jax.default_device(jax.devices("cpu")[0]):
        expected = lsq.fit_many(decay, X, ys, P0)
    monkeypatch.setattr(postponed, "WORTH_POSTPONING", 0)
    monkeypatch.setattr(devices, "WORTH_KEEPING", 1000)
    with on_card(), jax.enable_x64(True):
        lsq.fit_many(decay, X, held := jnp.array(ys), P0)
        with monkeypatch.context() as patch:
            patch.setattr(jax, "device_get", lambda tree: sizes.append(tree) or get(tree))
            found = lsq.fit_many(decay, X, held, P0)
        held.delete()
        sent = next(each for each in sizes if isinstance(each, card.Sent))
        assert sum(a.nbytes for a in jax.tree.leaves(sent)) // len(sent.steps) == 7 * 8 + 1
        assert_same(found, expected, 1e-12)


@pytest.mark.parametrize(("name", "count"), [("spot", 131), ("dose", 1), ("biexp", 1100)])
def test_a_thread_for_each_fit_takes_the_steps_of_the_cpu(name, count):
    load = WORKLOADS[name]
    ys = load.simulate(count)[1]
    found, expected = on_both(lambda: lsq.fit_many(load.model, load.x, ys, load.start))
    assert_same(found, expected, 1e-12)
    np.testing.assert_array_equal(found.steps, expected.steps)


def spoilt(count, x=X):
    """With gaps, empty curves, and flat ones that only QR can judge."""
    ys = curves(count, x=x)
    ys[::3, 5], ys[2::11], ys[4::11] = np.nan, 5, np.nan
    return ys


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"sigma": 1 + spoilt(70) ** 2 % 1, "mask": np.arange(70) % 9 > 0},
        {"bounds": {"c": (np.linspace(0, 8, 70), None)}, "p0": P0 | {"c": np.full(70, 9)}},
        {"loss": "huber", "cov": "HC3"},
        {"correlation": "ar1", "groups": np.arange(32) % 2},
        {"loss": "cauchy", "loss_scale": np.linspace(1, 3, 70), "dtype": "float32"},
        {"x": X * np.linspace(1, 2, 70)[:, None], "per_fit_x": True, "fixed": {"a": 100}},
    ],
)
def test_options(options):
    arguments = {"x": X, "y": spoilt(70), "p0": P0} | options
    found, expected = on_both(lambda: lsq.fit_many(decay, **arguments))
    assert_same(found, expected, 1e-3 if "dtype" in options else 1e-9)


@pytest.mark.long
def test_a_warp_for_each_fit_of_many_parameters():
    load = WORKLOADS["peaks"]
    x, ys = load.x[:-7], load.simulate(5)[1][:, :-7]
    ys[1, -1] = np.nan
    assert_same(*on_both(lambda: lsq.fit_many(load.model, x, ys, load.start), cuda.WARP), 1e-8)


@pytest.mark.long
@pytest.mark.parametrize(("points", "loss"), [(1025, "huber"), (8300, "squared")])
def test_a_warp_for_each_long_curve(points, loss):
    x = np.linspace(0, 5, points)
    ys = spoilt(5, x) if loss == "squared" else curves(3, x=x)
    assert_same(*on_both(lambda: lsq.fit_many(decay, x, ys, P0, loss=loss), cuda.WARP), 1e-7)


@pytest.mark.long
def test_a_warp_reads_the_point_before_each():
    x = np.random.default_rng(0).permutation(np.linspace(0, 5, 1025))
    ys = curves(3, x=x) + 2 * np.sin(40 * x)
    ys[1, ::7] = np.nan
    found = on_both(lambda: lsq.fit_many(decay, x, ys, P0, correlation="exponential"), cuda.WARP)
    assert_same(*found, 1e-6)


@pytest.mark.long
def test_pieces_and_complex_values_in_a_warp():
    def model(x, c, w):
        return jnp.polyval(c, x) / (1 + 1j * w * x), jnp.exp(1j * w * x[:9])

    x, rng = np.linspace(-1, 1, 40), np.random.default_rng(0)
    ys = [y + rng.normal(0, 0.01, (3, len(y))) for y in map(np.asarray, model(x, np.ones(7), 1.1))]
    p0 = {"c": np.ones(7), "w": 1.0}
    assert_same(*on_both(lambda: lsq.fit_many(model, x, tuple(ys), p0), cuda.WARP), 1e-8)


@pytest.mark.long
@pytest.mark.parametrize("name", ["peaks", "spectra"])
def test_a_large_batch_of_many_parameters_has_a_thread_for_each_fit(name, monkeypatch):
    load = (WORKLOADS | FIELD)[name]
    monkeypatch.setattr(cuda, "FEW_FITS", 0)
    monkeypatch.setattr(launching, "RESIDENT_WARPS", 1)
    ys = load.simulate(70)[1]
    found, expected = on_both(lambda: lsq.fit_many(load.model, load.x, ys, load.start))
    assert_same(found, expected, 1e-10)
    np.testing.assert_array_equal(found.steps, expected.steps)


@pytest.mark.parametrize("loss", ["squared", pytest.param("huber", marks=pytest.mark.long)])
def test_a_refilled_thread_gives_the_bits_that_any_other_would(loss, monkeypatch):
    ys, mask = np.round(abs(spoilt(400))), np.arange(400) % 200 > 40

    def fit(order):
        with on_card():
            return lsq.fit_many(decay, X, ys[order], P0, loss=loss, mask=mask[order])

    expected, order = fit(slice(None)), np.random.default_rng(0).permutation(400)
    monkeypatch.setattr(launching, "RESIDENT_WARPS", 2)
    found = fit(order)
    assert len(set(found.steps)) > 3
    for name in ("values", "errors", "status", "steps", "sse", "settings"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name)[order])


@pytest.mark.parametrize("most_warps", [2**31, 5000, 7])
@pytest.mark.parametrize("groups", [1, 1536, 1537, 8192, 131_072])
def test_the_warps_have_a_place_for_every_fit_and_end_together(groups, most_warps):
    layers = launching.layers(groups, most_warps)
    assert layers == sorted(layers, reverse=True) and layers[0] <= most_warps
    assert groups <= sum(layers) <= groups + max(layers[0] * (layers[0] == most_warps), 120)
    if most_warps > groups:
        assert len(layers) <= -(-groups // launching.RESIDENT_WARPS)


@pytest.mark.long
@pytest.mark.parametrize("name", ["lifetime", "uptake"])
def test_a_warp_shares_a_model_that_mixes_its_points(name, monkeypatch):
    load, memory = FIELD[name], []
    ys, launch = load.simulate(9)[1], cuda.launch if HAS_CARD else emulator.launch
    ys[1, 40] = np.nan
    monkeypatch.setattr(launching, "MOST_MEMORY", 2**19)
    monkeypatch.setattr(
        cuda if HAS_CARD else emulator,
        "launch",
        lambda *args: memory.append(args[-1][-1].size) or launch(*args),
    )

    def call():
        return lsq.fit_many(load.model, load.x, ys, load.start, **load.options)

    assert_same(*on_both(call, cuda.WARP), 1e-7)
    assert 2**17 < max(memory) <= 2**19


def smoothed(x, a, k, c):
    weights = jnp.exp(-(x**2))
    return jnp.convolve(weights / weights.sum(), a * jnp.exp(-k * x))[: len(x)] + c


@pytest.mark.long
@pytest.mark.parametrize("model", [decay, smoothed])
def test_a_new_length_compiles_no_kernel(model, monkeypatch):
    made, assembly, code = [], ptx.assembly, processor.object_code
    monkeypatch.setattr(ptx, "assembly", lambda text: made.append(text) or assembly(text))
    monkeypatch.setattr(processor, "object_code", lambda *a: made.append(a[0]) or code(*a))
    known, chunks = [], []
    with on_card():
        for points in (41, 46, 59):
            x = np.linspace(0, 5, points)
            ys = np.asarray(model(x, 100, 1, 5)) + np.random.default_rng(0).normal(size=(3, points))
            fit = lsq.fit_many(model, x, ys, P0)
            np.testing.assert_allclose(fit.sse, ((fit.predict(x) - ys) ** 2).sum(axis=1), 1e-9)
            assert fit.backend == "fused" and fit.converged.all()
            known.append(len(set(made)))
            chunks.append(kernels._cached.cache_info().misses)
    assert known[0] == known[2]
    assert chunks[1] == chunks[2] or model is smoothed


@pytest.mark.long
@pytest.mark.skipif(not emulator.IS_POSSIBLE, reason="needs glibc")
def test_slow_fits_do_not_hold_up_their_warps():
    own, waiting, once = warps.count("dose", "squared", 1e-7, queue=1, groups=32)
    same, refilled, fillings = warps.count("dose", "squared", 1e-7, queue=16, groups=32)
    assert own == same and once == 1
    assert own < refilled < refilled + fillings / 2 < 0.9 * waiting


def recurrence(x, a, k, c):
    steps = jax.lax.scan(lambda level, dx: (level * jnp.exp(-k * dx),) * 2, a, jnp.diff(x))[1]
    smooth = jnp.convolve(jnp.append(a, steps), jnp.array([0.05, 0.9, 0.05]), "same")
    return smooth.at[np.array([3, 3, 7])].add(0.1 * k) + c + 1e-3 * jnp.cumsum(smooth)


def dosed(t, ka, ke, lag):
    def rates(t, y):
        return -ka * y[0], ka * y[0] - ke * y[1] * jnp.where(t < 5, 1, 0.5)

    return lsq.solve_ode(rates, [0, 0], t, doses=([lag, 3], [10, 5], [0, 1]))[:, 1]


@pytest.mark.long
def test_a_differential_equation_has_a_thread_for_each_fit():
    rng = np.random.default_rng(0)
    t = rng.permuted(np.tile(np.r_[0.101, 0.103, np.geomspace(0.2, 12, 10)], (40, 1)), axis=1)
    # Every other fit is stiff.
    ka = np.tile([1.5, 500], 20)
    ys = np.array([dosed(*each, 0.3, 0.1) for each in zip(t, ka, strict=True)])
    ys, start = ys + rng.normal(0, 0.01, ys.shape), {"ka": 1.1 * ka, "ke": 0.4, "lag": 0.0999}
    found, expected = on_both(lambda: lsq.fit_many(dosed, t, ys, start, per_fit_x=True))
    assert expected.converged.all()
    assert_same(found, expected, 1e-6)


@pytest.mark.long
def test_a_recurrence_has_a_thread_for_each_fit(monkeypatch):
    x = np.linspace(0, 5, 40) * np.linspace(1, 1.2, 150)[:, None]
    ys = spoilt(150, x[0])
    monkeypatch.setattr(launching, "RESIDENT_WARPS", 2)
    fits = on_both(lambda: lsq.fit_many(recurrence, x, ys, P0, per_fit_x=True))
    assert_same(*fits, 1e-9)


@pytest.mark.long
@pytest.mark.parametrize(("points", "threads"), [(32, 1), (50, cuda.WARP)])
def test_a_global_fit(points, threads):
    x = np.linspace(0, 5, points)
    ys = curves(12, x=x)
    ys[::3, 5] = np.nan
    assert_same(*on_both(lambda: lsq.fit_many(decay, x, ys, P0, shared="k"), threads), 1e-7)


@pytest.mark.long
def test_a_global_fit_under_jit():
    def rate(ys):
        fit = lsq.fit_many(decay, X, ys, P0, shared=("a", "k", "c"))
        assert fit.backend == "fused"
        return fit.values, fit.errors

    def call():
        with jax.enable_x64(True):
            return jax.device_get(jax.jit(rate)(curves(6)))

    np.testing.assert_allclose(*on_both(call), 1e-7)


def sums(objective, params):
    return objective.normal_equations(params), objective.own_cost(params) > 100


@pytest.mark.parametrize("platforms", [(), ("cpu",), ("cpu", "cuda")])
def test_a_reduction_under_jit_and_vmap(platforms):
    ys, request = curves(6), Request(traced=False)
    with request.precision(), on_card() if "cuda" in platforms else nullcontext([]) as launched:
        problem = curve_problem(decay, X, ys, P0, request, batched=True).problem
        params = problem.start * np.linspace(0.8, 1.2, 18).reshape(1, 6, 3) * [[[1]], [[1.1]]]
        each = partial(reducing.each_fit, problem, frozenset(platforms), sums)
        (gram, cost), is_poor = jax.device_get(jax.jit(jax.vmap(each))(params))
    expected = ((decay(X, *params.T[..., None]).swapaxes(0, 1) - ys) ** 2).sum(axis=-1)
    assert bool(launched) == ("cuda" in platforms) and is_poor.dtype == bool
    np.testing.assert_allclose([cost, gram[..., -1, -1]], [expected] * 2, 1e-6)
    np.testing.assert_array_equal(is_poor, expected > 100)


def test_one_fit():
    with on_card() as launched:
        fit = lsq.fit(decay, X, curves(), P0)
    assert launched and fit.backend == "fused"
    assert_agrees(fit, scipy_fit(curves()), 1e-8)


@pytest.mark.long
def test_under_jit_vmap_and_grad():
    def rate(y):
        return lsq.fit(decay, X, y, P0).params["k"]

    def call():
        with jax.enable_x64(True):
            return jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(rate)))(curves(67)))

    for found, expected in zip(*on_both(call), strict=True):
        np.testing.assert_allclose(found, expected, 1e-7, 1e-12)


@pytest.fixture
def sent(monkeypatch):
    """The y of each chunk, and the solution that comes back."""
    chunks, call = [], card.CardKernel.__call__

    def spy(kernel, data, *rest):
        chunks.append((data.y, (out := call(kernel, data, *rest))[0]))
        return out

    monkeypatch.setattr(card.CardKernel, "__call__", spy)
    return chunks


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_little_crosses_the_bus(dtype, sent):
    counts = np.random.default_rng(0).poisson(curves(64, noise=0)).astype(dtype)
    with on_card():
        found = lsq.fit_many(decay, X, counts, P0, loss="poisson")
    ((y, solution),) = sent
    assert y.dtype == dtype
    # The estimates, their errors, sse and cost; and one byte.
    assert sum(a.nbytes for a in jax.tree.leaves(solution[:2])) == 64 * (8 * 8 + 1)
    expected = lsq.fit_many(decay, X, counts.astype(float), P0, loss="poisson")
    assert_same(found, expected, 1e-12)
    for name in ("residuals", "r2", "aic"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 1e-9)


@pytest.mark.long
def test_guesses_starts_and_refits_stay_on_the_card(sent, monkeypatch):
    monkeypatch.setattr(devices, "WORTH_KEEPING", 1000)
    monkeypatch.setattr("jaxlsq.problem.guesses.LARGE_CHUNK_POINTS", 1024)
    ys = np.round(curves(50, noise=1)).astype(np.uint8)

    def guess(x, y):
        return {"a": y.max() - y.min(), "k": 1.0, "c": y.min() - 200}

    def call():
        fit = lsq.fit_many(decay, X, jax.device_put(ys), guess, starts=4)
        return fit, fit.conf_int(method="profile")

    (found, interval), (expected, expected_interval) = on_both(call)
    assert all(isinstance(y, jax.Array) for y, _ in sent[:3])
    assert found.data.y.dtype == np.uint8
    assert_same(found, expected, 1e-4)
    np.testing.assert_array_equal(found.starts.agreed, expected.starts.agreed)
    np.testing.assert_allclose(interval["k"], expected_interval["k"], 1e-4)


def test_a_card_that_is_short_of_memory_gets_smaller_chunks(monkeypatch):
    widths, attempt = [], Scheduler._attempt

    def short(scheduler, job):
        widths.append(job.kernel.tiling.chunk)
        if widths[-1] > 100:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return attempt(scheduler, job)

    monkeypatch.setattr(Scheduler, "_attempt", short)
    assert_same(*on_both(lambda: lsq.fit_many(decay, X, spoilt(300), P0)), 1e-9)
    assert widths[:3] == [1024, 256, 64]
    monkeypatch.setattr(card, "room_on", lambda _: 2**20)
    widths.clear()
    with on_card():
        assert lsq.fit_many(decay, X, curves(300), P0).converged.all()
    assert max(widths) <= 100


def refusing(*_):
    raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_INVALID_PTX\nand more")


def wrong(*args, launch=cuda.launch if HAS_CARD else emulator.launch):
    params, *rest = launch(*args)
    return [params * 1.01, *rest]


@pytest.mark.long
@pytest.mark.parametrize(
    ("launch", "reason"),
    [(refusing, r"could not be launched on .*INVALID_PTX\)"), (wrong, "differed from the CPU's")],
)
def test_a_kernel_that_fails_its_check_is_not_used(launch, reason, monkeypatch):
    monkeypatch.setattr(first_use, "_faults", type(first_use._faults)(8))
    ys = curves(9)
    with on_card(launch) as launched:
        with pytest.warns(lsq.BackendWarning, match=reason) as caught:
            fit = lsq.fit_many(decay, X, ys, P0)
        with warnings.catch_warnings(action="error"):
            again = lsq.fit_many(decay, X, ys[:3], P0)
        with pytest.raises(ValueError, match=reason):
            lsq.fit_many(decay, X, ys, P0, backend="fused")
        assert (len(caught), len(launched)) == (1, 1)
        with pytest.warns(lsq.BackendWarning, match=reason), jax.enable_x64(True):
            inside = jax.jit(lambda x, ys: lsq.fit_many(decay, x, ys, P0))(X, ys)
            np.testing.assert_allclose(inside.values, fit.values, 1e-4)
    assert fit.backend == again.backend == inside.backend == "xla"
    assert "the kernel" in again.backend_reason
    assert_agrees(fit[8], scipy_fit(ys[8]), 1e-3)


@pytest.mark.long
def test_what_a_card_leaves_to_xla(monkeypatch):
    x = np.linspace(0, 5, 70_000)
    with on_card() as launched:
        assert "32 threads" in lsq.fit(decay, x, curves(x=x), P0).backend_reason
        with monkeypatch.context() as patch:
            patch.setattr(cuda, "is_nvidia", lambda _: False)
            assert "no NVIDIA GPU" in lsq.fit_many(decay, X, curves(3), P0).backend_reason
    assert not launched


@pytest.mark.long
def test_the_report_on_a_card():
    with on_card():
        row = card_report.measure("spot, uint16 counts", fits=4)
    assert (row["back end"], row["as on the CPU"], row["sound"]) == ("fused", "100.00%", True)


def test_a_global_fit_says_which_sums_a_card_has_failed(monkeypatch):
    monkeypatch.setattr(reducing, "_faults", type(reducing._faults)(8))
    monkeypatch.setattr(reducing, "fault_of", lambda *_: "the kernel could not be launched")
    with on_card():
        fit = lsq.fit_many(decay, X, curves(4), P0, shared="k")
    assert fit.converged.all()
    assert fit.backend_reason.endswith("left to XLA: the kernel could not be launched")
