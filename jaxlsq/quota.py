"""The limits that an environment sets on the number of threads, and on memory."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

VARIABLES = ("PYTHON_CPU_COUNT", "OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "LOKY_MAX_CPU_COUNT")
"""Dask and joblib set `OMP_NUM_THREADS` in their workers."""
OVERRIDE = "JAXLSQ_NUM_THREADS"
"""It takes the place of those, which are often set for the sake of another library."""
UNKNOWN_MEMORY = 2**33


def memory_for_matrices() -> int:
    """Half of the machine's or the container's, in bytes."""
    if not hasattr(os, "sysconf"):
        return UNKNOWN_MEMORY // 2
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_quotas()]) // 2


_limiting = threading.Lock()
_holders: list[Any] = [0, None]


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  Its BLAS is not NumPy's.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """For many small calls of BLAS, whose threads would spend many times as long in waiting.

    The limit is the whole process's, so the last thread to leave puts back what the first found.
    """
    with _limiting:
        _holders[:] = _holders[0] + 1, _holders[1] or _blas().limit(limits=1)
    try:
        yield
    finally:
        with _limiting:
            _holders[0] -= 1
            if not _holders[0]:
                _holders[1] = _holders[1].restore_original_limits()


def thread_limits() -> list[int]:
    return [*(_counts(OVERRIDE) or _counts(*VARIABLES)), *cpu_quotas()]


def _counts(*names: str) -> list[int]:
    """OpenMP allows a list, whose first number is for the outermost level."""
    texts = (os.environ.get(name, "").partition(",")[0].strip() for name in names)
    return [int(text) for text in texts if text.isdecimal() and int(text) > 0]


@cache
def cpu_quotas(root: str = "/") -> tuple[int, ...]:
    """In whole cores, those of this process's control group on Linux and of the groups above it."""
    found = _limits(Path(root), "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return tuple(math.ceil(quota / period) for quota, period in found if quota > 0)


@cache
def memory_quotas(root: str = "/") -> tuple[int, ...]:
    """The like in bytes."""
    found = _limits(Path(root), "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return tuple(each[0] for each in found)


def _limits(root: Path, controller: str, new: list[str], old: list[str]) -> Iterator[list[int]]:
    """The numbers in each group's files: the `new` ones in version 2, and the `old` in 1."""
    mount = root / "sys/fs/cgroup"
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            top, names = (mount / controller, old) if controllers else (mount, new)
            group = PurePosixPath(path.lstrip("/"))
            for each in (group, *group.parents):
                # With no limit the number is "max" in version 2.
                with suppress(OSError, ValueError):
                    yield [
                        int(n) for name in names for n in (top / each / name).read_text().split()
                    ]
