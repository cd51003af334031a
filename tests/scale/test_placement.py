"""A job in host memory goes where it ends sooner. The cards here are only descriptions."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks.workloads import FIELD, WORKLOADS
from jaxlsq.backends import costs, placement
from jaxlsq.backends.fused.ir import processor
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request

CARDS = {"H200": ("9.0", 132), "T4": ("7.5", 40), "RTX 4090": ("8.9", 128)}


@pytest.mark.parametrize(
    ("card", "cores", "name", "fits", "how", "is_sent"),
    [
        ("H200", 16, "spot", 4_000_000, {}, True),
        ("H200", 16, "spot", 40_000, {}, False),
        ("H200", 16, "spot", 4_000_000, {"is_global": True}, False),
        ("H200", 16, "lifetime", 65_536, {}, True),
        ("H200", 16, "lifetime", 10, {}, False),
        ("T4", 16, "spot", 4_000_000, {}, False),
        ("T4", 16, "lifetime", 65_536, {}, False),
        ("T4", 16, "spot", 4_000_000, {"dtype": "float32"}, True),
        ("T4", 16, "spot", 4_000_000, {"backend": "xla"}, True),
        ("T4", 2, "spot", 4_000_000, {}, True),
        ("RTX 4090", 8, "peaks", 200_000, {}, True),
    ],
)
def test_the_default_device(card, cores, name, fits, how, is_sent, monkeypatch):
    load, (capability, count), how = (WORKLOADS | FIELD)[name], CARDS[card], dict(how)
    is_global, request = how.pop("is_global", False), Request(traced=False, **how)
    client, host = SimpleNamespace(platform_version="cuda 13"), jax.local_devices(backend="cpu")
    device = SimpleNamespace(
        platform="gpu", client=client, compute_capability=capability, core_count=count
    )
    wide = processor.host()._replace(features="+fma,+avx512dq")
    with request.precision():
        ys = load.simulate(2)[1]
        few = curve_problem(load.model, load.x, ys, load.start, request, batched=True).problem
        y, start = (np.broadcast_to(a[0], (fits, a.shape[1])) for a in (few.data.y, few.start))
        problem = type(few)(few.structure, few.data._replace(y=y), start)
        monkeypatch.setattr(
            jax, "local_devices", lambda backend=None: host if backend else [device]
        )
        monkeypatch.setattr(costs, "cores", lambda: cores)
        monkeypatch.setattr(costs, "processor", SimpleNamespace(host=lambda: wide))
        found = placement.choose_devices(problem, is_global=is_global)
    assert found == ([device] if is_sent else host[:1])
