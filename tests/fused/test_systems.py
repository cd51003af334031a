"""Kernels for other operating systems, and the limits that a system sets on threads."""

import ctypes
import os
import sys

import numpy as np
import pytest
from llvmlite import binding

import jaxlsq as lsq
from jaxlsq import quota
from jaxlsq.arrays import cores
from jaxlsq.backends.fused.cpu import kernel as cpu
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.ir.linking import LinkError, external_symbols
from jaxlsq.backends.fused.ir.processor import MachineCode, Processor
from tests.fused.test_machines import several_fits
from tests.nonlinear.common import P0, X, assert_agrees, curves, decay, scipy_fit

pytestmark = pytest.mark.cpu

AVX2 = "haswell", "+avx,+avx2,+fma"
# On Windows, llvmlite itself adds "-elf" to the triple.
WINDOWS = Processor("x86_64-pc-windows-msvc-elf", *AVX2)
SYSTEMS = {
    WINDOWS: {"__chkstk"},
    Processor("x86_64-unknown-linux-gnu", *AVX2): set(),
    Processor("x86_64-apple-darwin", *AVX2): set(),
    Processor("aarch64-unknown-linux-gnu", "generic", ""): set(),
    Processor("arm64-apple-darwin", "generic", ""): set(),
}
"""With what a kernel may call there. Every Windows process has `__chkstk`, from ntdll."""
each_system = pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system.triple)
on_x86_linux = pytest.mark.skipif(
    sys.platform != "linux" or not processor.host().has("avx2"), reason="runs x86 code as ELF"
)


def symbols_of(text, system, optimised):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = processor.target_machine(system, optimised=optimised)
    return external_symbols(processor.object_code(text, machine))


@pytest.fixture(scope="module")
def specs():
    found, kernel_for = set(), cpu.kernel_for
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "kernel_for", lambda spec: found.add(spec) or kernel_for(spec))
        several_fits()
    assert len(found) == 3
    return found


@pytest.mark.long
@each_system
@pytest.mark.parametrize("optimised", [False, pytest.param(True, marks=pytest.mark.long)])
def test_kernels_call_only_what_the_system_has(system, optimised, specs):
    for spec in specs:
        layout = cpu.layout_of(spec._replace(processor=system))
        text = processor.module_text(layout.graph, layout.width, system)
        assert symbols_of(text, system, optimised) <= SYSTEMS[system]


CALLS_OUT = "declare void @absent()\ndefine void @kernel(i64 %t) {\ncall void @absent()\nret void}"


@each_system
def test_a_call_to_the_outside_is_seen(system):
    assert symbols_of(CALLS_OUT, system, False) == {"absent"}


def test_code_with_a_missing_symbol_is_never_run():
    with pytest.raises(LinkError, match="no absent"):
        MachineCode(CALLS_OUT, processor.host(), optimised=False)


@pytest.mark.long
@on_x86_linux
def test_a_kernel_that_cannot_be_linked_takes_xla(use):
    """MinGW's probe has another name, which Linux does not have."""
    use(Processor("x86_64-pc-windows-gnu-elf", *AVX2))
    fit = lsq.fit(decay, X, curves(), P0)
    assert fit.backend == "xla"
    assert fit.backend_reason == "a kernel cannot be linked: this process has no ___chkstk_ms"
    assert_agrees(fit, scipy_fit(curves()))


# Linux grows a stack without probes, so the stand-in for `__chkstk` has nothing to do.
BRIDGE = """
define void @probe() { ret void }
define void @kernel(ptr %words) {
    %function = load ptr, ptr %words
    %second = getelementptr i64, ptr %words, i64 1
    %table = load i64, ptr %second
    call win64cc void %function(i64 %table)
    ret void
}"""


@pytest.fixture(scope="session")
def bridge():
    code = MachineCode(BRIDGE, processor.host(), optimised=False)
    binding.add_symbol("__chkstk", code._engine.get_function_address("probe"))
    return code


@on_x86_linux
def test_the_windows_kernel_runs_by_its_calling_convention(use, bridge, monkeypatch):
    calls = []

    def call(code, table):
        calls.append(words := (ctypes.c_int64 * 2)(code.address, table))
        bridge._function(ctypes.addressof(words))

    def running(x, a, k):
        return np.cumsum(a * np.exp(-k * x))

    use(WINDOWS)
    monkeypatch.setattr(MachineCode, "__call__", call)
    ys = curves(9)
    assert_agrees(lsq.fit(decay, X, ys[0], P0, backend="fused"), scipy_fit(ys[0]))
    assert_agrees(lsq.fit_many(decay, X, ys, P0, backend="fused")[8], scipy_fit(ys[8]), 1e-3)
    # Here one function of Windows's calls another.
    fit = lsq.fit(running, X, running(X, 2, 0.7), [1, 1], backend="fused")
    np.testing.assert_allclose(fit.values, [2, 0.7])
    assert len(calls) >= 3


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "4,2", "PYTHON_CPU_COUNT": "default"}, 4),
        ({"OMP_NUM_THREADS": "64", "PYTHON_CPU_COUNT": "3"}, 3),
        ({"OMP_NUM_THREADS": "0", "LOKY_MAX_CPU_COUNT": "-1"}, 8),
        ({"OMP_NUM_THREADS": "1", "JAXLSQ_NUM_THREADS": "6"}, 6),
    ],
)
def test_variables_limit_the_threads(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(quota, "cpu_quotas", lambda: (8,))
    monkeypatch.setattr(os, "environ", variables)
    assert cores() == expected


V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, (2,)),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000\n", "pod/cpu.max": "50000 100000"}, (1,)),
        ("5:memory:/a\n4:cpu,cpuacct:/docker/a", V1 | {"cpu/cpu.cfs_quota_us": "300000\n"}, (3,)),
        ("4:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, ()),
        ("nonsense", {}, ()),
    ],
)
def test_the_quota_of_a_container(groups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota.cpu_quotas(str(tmp_path)) == expected
