"""The symbols that an object file needs from outside, and whether this process has them.

LLVM's linker leaves a symbol that it cannot find at address zero, so the first call would end the
process. Its objects are 64-bit and little-endian: Mach-O on macOS, and ELF elsewhere, Windows too.
"""

import struct
from collections.abc import Iterator

_ELF_SYMBOL_TABLE, _MACH_SYMBOL_TABLE = 2, 2
"""`SHT_SYMTAB` and `LC_SYMTAB`."""
_MACH_UNDEFINED = 1
"""`N_UNDF | N_EXT`."""


class LinkError(RuntimeError):
    """Machine code calls something that this process does not have."""


def external_symbols(code: bytes) -> set[str]:
    """By their names in C."""
    is_elf = code.startswith(b"\x7fELF")
    places = _in_elf(code) if is_elf else _in_mach_o(code)
    names = (code[place : code.index(0, place)].decode() for place in places)
    return {name if is_elf else name.removeprefix("_") for name in names if name}


def _in_elf(code: bytes) -> Iterator[int]:
    first, step, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + i * step) for i in range(count)]
    for kind, start, size, strings in sections:
        if kind == _ELF_SYMBOL_TABLE:
            symbols = struct.iter_unpack("<I2xH16x", code[start : start + size])
            yield from (sections[strings][1] + name for name, section in symbols if not section)


def _in_mach_o(code: bytes) -> Iterator[int]:
    (commands,), place = struct.unpack_from("<I", code, 16), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, place)
        if kind == _MACH_SYMBOL_TABLE:
            start, count, strings = struct.unpack_from("<III", code, place + 8)
            symbols = struct.iter_unpack("<IB11x", code[start : start + 16 * count])
            yield from (strings + name for name, flags in symbols if flags == _MACH_UNDEFINED)
        place += size


def check_links(code: bytes) -> None:
    """LLVM sees the symbols of the process only once it has made an engine."""
    from llvmlite import binding

    missing = [name for name in external_symbols(code) if not binding.address_of_symbol(name)]
    if missing:
        raise LinkError(f"this process has no {', '.join(sorted(missing))}")
