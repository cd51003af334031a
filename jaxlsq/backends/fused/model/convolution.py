"""A convolution of two vectors in a kernel, a block of its results at a time.

It is direct, since an FFT's rounding error is that of the largest value and swamps a decay's tail.
"""

from collections.abc import Callable
from functools import partial

from jaxlsq.backends.fused.ir.graph import I64, Node, fma
from jaxlsq.backends.fused.lowering.lazy import Lazy, Ramp
from jaxlsq.backends.fused.math.elementary import at_least, at_most
from jaxlsq.backends.fused.model.stored import Buffer, Memory

TAPS = 4
"""A turn adds so many taps to the memory's `sums`, so that it needs few loads."""
MOST_RANGES = 3
"""Only the results that are asked for are computed, until so many ranges have been."""


def margin(memory: Memory) -> int:
    """The zeros that an operand needs on each side."""
    return memory.sums * memory.width + TAPS * memory.tap_stride


def correlation(
    memory: Memory, operands: Callable[[], list[Buffer]], sizes: list[int], before: int, count: int
) -> Lazy:
    """`(1, 1, count)`: out[i] = Σ signal[i + k - before] kernel[k], for operands of these sizes."""
    ranges: list[tuple[int, int]] = []
    computed = memory.later(partial(_correlate, memory, operands, sizes, before))

    def at(index: tuple) -> Node:
        low, high = index[2].span if isinstance(index[2], Ramp) else (index[2],) * 2
        known = next((each for each in ranges if each[0] <= low and high <= each[1]), None)
        if known is None:
            ranges.append(known := (low, high) if len(ranges) < MOST_RANGES else (0, count - 1))
        return computed(*known).read(index[2] + -known[0])

    return Lazy((1, 1, count), at)


def _correlate(
    memory: Memory,
    operands: Callable[[], list[Buffer]],
    sizes: list[int],
    before: int,
    low: int,
    high: int,
) -> Buffer:
    """The results from `low` to `high`. The lanes are fits, or else neighbouring results."""
    graph, (signal, kernel) = memory.graph, operands()
    varying, kind = signal.varying or kernel.varying, signal.held
    across = 1 if varying else memory.width
    block, stride = memory.sums * across, 1 if varying else memory.tap_stride
    out = memory.buffer(high - low + block, [kind], varying)

    def one_block(first: Node, _: list[Node]) -> list[Node]:
        def add_taps(k: Node, sums: list[Node]) -> list[Node]:
            window, taps = signal.places(first + k - before)[0], kernel.at(kernel.places(k)[0])
            for tap in range(0, TAPS * stride, stride):
                places = (window + (i * across + tap) * signal.step for i in range(len(sums)))
                values = [
                    graph.load(p, kind, varying=signal.varying or not varying) for p in places
                ]
                sums = [fma(v, taps.read(tap), s) for v, s in zip(values, sums, strict=True)]
            return sums

        def add_run(k: Node, sums: list[Node]) -> list[Node]:
            return graph.count(k, k + stride, sums, add_taps) if stride > 1 else add_taps(k, sums)

        # Other taps meet only the zeros beyond the signal's ends.
        begin = at_least(before - (block - 1) - first, 0)
        end = at_most(before + sizes[0] - first, sizes[1])
        zeros = [graph.constant(0, kind, varying=True)] * memory.sums
        for i, total in enumerate(graph.count(begin, end, zeros, add_run, TAPS * stride)):
            graph.store(out.places(first - low)[0] + i * across * out.step, total)
        return []

    def without_margins(i: Node) -> None:
        """A margin's zero times NaN spoils a result that has no such term. It is summed again."""
        begin, end = at_least(before - i, 0), at_most(before + sizes[0] - i, sizes[1])

        def add(k: Node, total: list[Node]) -> list[Node]:
            return [fma(signal.read(i + k - before), kernel.read(k), total[0])]

        def again() -> None:
            zero = graph.constant(0, kind, varying=varying)
            out.write(i - low, graph.count(begin, end, [zero], add)[0])

        # A lane whose parameters are NaN has NaN in its first term too, and costs nothing more.
        found = out.read(i - low, changes=True)
        first = signal.read(i + begin - before) * kernel.read(begin)
        graph.when(graph.any(found.ne(found) & first.eq(first)), again)

    graph.count(low, graph.constant(high + 1, I64), [], one_block, block)
    memory.in_any_order(high + 1 - low, lambda i: without_margins(i + low))
    return out.written()
