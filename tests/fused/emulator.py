"""Runs the LLVM text of a GPU's kernel on the CPU, with a coroutine for each thread of a warp.

A thread runs alone up to the next shuffle, vote or barrier. So a kernel that counts on its
threads being in step anywhere else gives wrong answers here, and one that leaves its arrays hits
a fence.
"""

import ctypes
import platform
import re
import sys
import threading
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from llvmlite import binding

from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.fused.ir import processor
from tests.fused.common import fenced

IS_POSSIBLE = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
CONTEXT, STACK = 2**13, 2**18
"""Bytes for a `ucontext_t`, and for a thread's stack."""

# The table holds: the block, the warp's first thread, the present lane, the address of the
# contexts, and the kernel's arguments.
RUNTIME = f"""
@table = internal global ptr null
@words = internal global [32 x i32] zeroinitializer
@ballots = internal global [32 x i32] zeroinitializer
@awaited = internal global [32 x i32] zeroinitializer
@turns = internal global [32 x i32] zeroinitializer
@counts = global [3 x i64] zeroinitializer
declare i32 @swapcontext(ptr, ptr)
declare i32 @llvm.vector.reduce.umax.v32i32(<32 x i32>)

define void @count(i64 %which, i32 %more) {{
  %at = getelementptr i64, ptr @counts, i64 %which
  %old = load volatile i64, ptr %at
  %wide = zext i32 %more to i64
  %new = add i64 %old, %wide
  store volatile i64 %new, ptr %at
  ret void
}}
define void @turn() {{
  %lane = call i32 @sreg.laneid()
  %ours = getelementptr i32, ptr @turns, i32 %lane
  %old = load volatile i32, ptr %ours
  %new = add i32 %old, 1
  store volatile i32 %new, ptr %ours
  call void @count(i64 0, i32 1)
  ret void
}}
define i64 @word(i64 %i) {{
  %table = load volatile ptr, ptr @table
  %at = getelementptr i64, ptr %table, i64 %i
  %word = load volatile i64, ptr %at
  ret i64 %word
}}
define i32 @sreg.ctaid.x() {{
  %word = call i64 @word(i64 0)
  %block = trunc i64 %word to i32
  ret i32 %block
}}
define i32 @sreg.laneid() {{
  %word = call i64 @word(i64 2)
  %lane = trunc i64 %word to i32
  ret i32 %lane
}}
define i32 @sreg.tid.x() {{
  %first = call i64 @word(i64 1)
  %lane = call i64 @word(i64 2)
  %sum = add i64 %first, %lane
  %thread = trunc i64 %sum to i32
  ret i32 %thread
}}
define ptr @context() {{
  %lane = call i64 @word(i64 2)
  %first = call i64 @word(i64 3)
  %offset = mul i64 %lane, {CONTEXT}
  %address = add i64 %first, %offset
  %context = inttoptr i64 %address to ptr
  ret ptr %context
}}
define void @next() {{
  %lane = call i64 @word(i64 2)
  %more = add i64 %lane, 1
  %next = and i64 %more, 31
  %table = load volatile ptr, ptr @table
  %at = getelementptr i64, ptr %table, i64 2
  store volatile i64 %next, ptr %at
  ret void
}}
define i32 @vote.ballot.sync(i32 %mask, i1 %flag) {{
  %lane = call i32 @sreg.laneid()
  %vote = getelementptr i32, ptr @ballots, i32 %lane
  %ours = getelementptr i32, ptr @awaited, i32 %lane
  %value = zext i1 %flag to i32
  store volatile i32 %value, ptr %vote
  store volatile i32 %mask, ptr %ours
  %one = insertelement <32 x i32> poison, i32 %mask, i32 0
  %masks = shufflevector <32 x i32> %one, <32 x i32> poison, <32 x i32> zeroinitializer
  %awaited = load volatile <32 x i32>, ptr @awaited, align 4
  %here = icmp eq <32 x i32> %awaited, %masks
  %arrived = bitcast <32 x i1> %here to i32
  %is_last = icmp eq i32 %arrived, %mask
  br i1 %is_last, label %release, label %wait
release:
  %turns = load volatile <32 x i32>, ptr @turns, align 4
  %taken = select <32 x i1> %here, <32 x i32> %turns, <32 x i32> zeroinitializer
  %others = sub <32 x i32> %turns, %taken
  store volatile <32 x i32> %others, ptr @turns, align 4
  %most = call i32 @llvm.vector.reduce.umax.v32i32(<32 x i32> %taken)
  call void @count(i64 1, i32 %most)
  %votes = load volatile <32 x i32>, ptr @ballots, align 4
  %flags = icmp ne <32 x i32> %votes, zeroinitializer
  %all = bitcast <32 x i1> %flags to i32
  %bits = and i32 %all, %mask
  %first = insertelement <32 x i32> poison, i32 %bits, i32 0
  %each = shufflevector <32 x i32> %first, <32 x i32> poison, <32 x i32> zeroinitializer
  %results = select <32 x i1> %here, <32 x i32> %each, <32 x i32> %votes
  store volatile <32 x i32> %results, ptr @ballots, align 4
  %rest = select <32 x i1> %here, <32 x i32> zeroinitializer, <32 x i32> %awaited
  store volatile <32 x i32> %rest, ptr @awaited, align 4
  br label %wait
wait:
  %from = call ptr @context()
  call void @next()
  %to = call ptr @context()
  call i32 @swapcontext(ptr %from, ptr %to)
  %left = load volatile i32, ptr %ours
  %waits = icmp ne i32 %left, 0
  br i1 %waits, label %wait, label %done
done:
  %found = load volatile i32, ptr %vote
  ret i32 %found
}}
define void @bar.warp.sync(i32 %mask) {{
  call void @count(i64 2, i32 1)
  call i32 @vote.ballot.sync(i32 %mask, i1 false)
  ret void
}}
define i32 @shfl.sync.idx.i32(i32 %mask, i32 %value, i32 %source, i32 %clamp) {{
  %lane = call i32 @sreg.laneid()
  %ours = getelementptr i32, ptr @words, i32 %lane
  store volatile i32 %value, ptr %ours
  call void @bar.warp.sync(i32 %mask)
  %other = and i32 %source, %clamp
  %theirs = getelementptr i32, ptr @words, i32 %other
  %found = load volatile i32, ptr %theirs
  call void @bar.warp.sync(i32 %mask)
  ret i32 %found
}}
define i1 @vote.any.sync(i32 %mask, i1 %flag) {{
  %bits = call i32 @vote.ballot.sync(i32 %mask, i1 %flag)
  %any = icmp ne i32 %bits, 0
  ret i1 %any
}}
define void @warp(ptr %table, ptr %caller) {{
  store volatile ptr %table, ptr @table
  %first = call ptr @context()
  call i32 @swapcontext(ptr %caller, ptr %first)
  ret void
}}
"""


@cache
def compiled(kernel):
    numbers = range(3 + len(kernel.signature.operands))
    lines = [
        line
        for line in kernel.text.splitlines()
        if not line.startswith("target") and not (line.startswith("declare") and "nvvm" in line)
    ]
    text = "\n".join(lines).replace("ptx_kernel ", "")
    text = text.replace("llvm.nvvm.read.ptx.", "").replace("llvm.nvvm.", "")
    text = re.sub(r"br i1 \S+ label %steps,", r"call void @turn()\n\g<0>", text)
    thread = [
        "define void @thread() {",
        *(f"%a{i} = call i64 @word(i64 {4 + i})" for i in numbers),
        f"call void @kernel({', '.join(f'i64 %a{i}' for i in numbers)})",
        "call i32 @vote.ballot.sync(i32 -1, i1 false)",
        "ret void",
        "}",
    ]
    machine = processor.target_machine(processor.host(), optimised=False)
    module = binding.parse_assembly("\n".join([text, RUNTIME, *thread]))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


@contextmanager
def counting(kernel):
    """The turns of the solver's loop in all threads; those in all warps; and threads' barriers.

    Between two votes a warp takes as many turns as its slowest thread.
    """
    address = compiled(kernel).get_global_value_address("counts")
    totals = np.frombuffer((ctypes.c_int64 * 3).from_address(address), np.int64)
    yield (counts := -totals)
    counts += totals


_lock = threading.Lock()
_contexts, _stacks = np.zeros((33, CONTEXT // 8), np.int64), np.zeros((32, STACK), np.uint8)


def run(kernel, blocks, arrays):
    libc, pointer, engine = ctypes.CDLL(None), ctypes.c_void_p, compiled(kernel)
    warp = ctypes.CFUNCTYPE(None, pointer, pointer)(engine.get_function_address("warp"))
    thread = pointer(engine.get_function_address("thread"))
    places = [context.ctypes.data for context in _contexts]
    table = np.array([0, 0, 0, places[0], *(array.ctypes.data for array in arrays)], np.int64)
    for block, first in np.ndindex(blocks, cuda.BLOCK // cuda.WARP):
        for lane in range(cuda.WARP):
            libc.getcontext(pointer(places[lane]))
            # `uc_link`, and the three fields of `uc_stack`. All have ended when one returns.
            _contexts[lane, 1:5] = places[-1], _stacks[lane].ctypes.data, 0, STACK
            libc.makecontext(pointer(places[lane]), thread, 0)
        table[:3] = block, first * cuda.WARP, 0
        warp(table.ctypes.data, places[-1])


def launch(kernel, blocks, inputs, outputs):
    """In place of `cuda.launch`. What the kernel does not write is left as nonsense."""

    def call(_, outputs, *inputs):
        outputs = list(map(np.asarray, outputs))
        arrays = [fenced(np.asarray(array), at_end=True) for array in (*inputs, *outputs)]
        for array in arrays[len(inputs) :]:
            array.fill(77)
        with _lock:
            run(kernel, blocks, arrays)
        for output, array in zip(outputs, arrays[len(inputs) :], strict=True):
            output[...] = array

    return buffer_callback(call, outputs)(*map(jax.numpy.asarray, inputs))
