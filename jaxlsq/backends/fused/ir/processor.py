"""Machine code for a processor, from a graph."""

import ctypes
import hashlib
from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxlsq.backends.fused.ir.graph import Graph
from jaxlsq.backends.fused.ir.linking import LinkError, check_links
from jaxlsq.backends.fused.ir.llvm import Printer, WideMasks, parsed

# Subnormal numbers take an x86 processor a hundred times as long, and the tail of any peak has
# them. So a kernel flushes them to zero, as XLA does, and then restores its thread's setting.
_FLUSHING = {
    "x86_64": (
        """%setting = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %setting)
        %before = load i32, ptr %setting
        %flushing = or i32 %before, 32832
        store i32 %flushing, ptr %setting
        call void @llvm.x86.sse.ldmxcsr(ptr %setting)
        call void @solve(i64 %table)
        store i32 %before, ptr %setting
        call void @llvm.x86.sse.ldmxcsr(ptr %setting)""",
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
    ),
    "aarch64": (
        """%before = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %before, 16777216
        call void @llvm.aarch64.set.fpcr(i64 %flushing)
        call void @solve(i64 %table)
        call void @llvm.aarch64.set.fpcr(i64 %before)""",
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
    ),
}
_LARGE_FRAME = """%frame = alloca [65536 x i8]
    store volatile i8 0, ptr %frame"""
"""A body that needs all that any kernel needs from outside: the probe of its stack."""


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_supported(self) -> bool:
        return refusal(self) is None

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def registers(self) -> int:
        """For vectors."""
        return 16 if self.architecture == "x86_64" and not self.has("avx512dq") else 32

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512dq") else 32 if self.has("avx2") else 16


@cache
def host() -> Processor:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = binding.get_process_triple()
    features = binding.get_host_cpu_features().flatten() if triple.startswith("x86_64") else ""
    return Processor(triple, binding.get_host_cpu_name(), features)


@cache
def refusal(processor: Processor) -> str | None:
    """Why no kernel can run here, if none can."""
    from llvmlite import binding

    # The generated functions rest on it.
    if processor.architecture not in _FLUSHING or (
        processor.architecture == "x86_64" and not processor.has("fma")
    ):
        return "this processor has no fused multiply-add"
    if processor.is_windows and processor.architecture == "aarch64":
        return "a kernel cannot be linked on Windows for Arm"
    try:
        binding.check_jit_execution()
        MachineCode(_module(_LARGE_FRAME, (), processor), processor, optimised=False)
    except (LinkError, OSError) as error:
        return f"a kernel cannot be linked: {error}"
    return None


def module_text(graph: Graph, width: int, processor: Processor) -> str:
    """A module whose function `kernel` takes the address of the table of `Arguments`."""
    has_masks = width == 1 or processor.has("avx512dq")
    lane = f"i{8 * processor.vector_bytes // width}"
    printer = Printer(graph, width) if has_masks else WideMasks(graph, width, lane)
    return _module(printer.body, printer.declarations.values(), processor)


def _module(body: str, intrinsics: Iterable[str], processor: Processor) -> str:
    (entry, declarations), bits = _FLUSHING[processor.architecture], 8 * processor.vector_bytes
    # Probes make a large frame touch its pages in order, as a stack's guard page needs. On Windows
    # LLVM calls the system's `__chkstk` unasked, and would take this value for a function's name.
    probes = "" if processor.is_windows else '"probe-stack"="inline-asm"'
    return f"""target triple = "{processor.triple}"
        define void @kernel(i64 %table) nounwind {{
        {entry}
        ret void
        }}
        define internal void @solve(i64 %argument0) noinline nounwind alignstack(64)
            {probes} "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" {{
        {body}
        ret void
        }}
        {declarations}
        """ + "\n".join(intrinsics)


def target_machine(processor: Processor, *, optimised: bool) -> Any:
    from llvmlite import binding

    target = binding.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, int(optimised), jit=True
    )


def object_code(text: str, machine: Any) -> bytes:
    with parsed(text) as module:
        return machine.emit_object(module)


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


class MachineCode:
    """Call it with the address of a table. The interpreter's lock is released meanwhile."""

    store: ClassVar[Store | None] = None
    """Where code is kept between processes. Only the command sets this."""

    def __init__(self, text: str, processor: Processor, *, optimised: bool) -> None:
        from llvmlite import binding

        machine, store = target_machine(processor, optimised=optimised), self.store
        about = repr((text, processor, optimised, binding.llvm_version_info))
        key = f"jaxlsq-{hashlib.sha256(about.encode()).hexdigest()}"
        # An entry begins with its digest, so that one which was cut short is not run.
        entry = (store and store.get(key)) or b""
        if hashlib.sha256(code := entry[32:]).digest() != entry[:32]:
            code = object_code(text, machine)
            if store:
                store.put(key, hashlib.sha256(code).digest() + code)
        # The engine owns the code, and frees it when this object goes.
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        check_links(code)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address("kernel")
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_int64)(self.address)

    def __call__(self, table: int) -> None:
        self._function(table)
