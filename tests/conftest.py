"""Where the tests run."""

import gc
import itertools
import os
from pathlib import Path

import jax
import pytest

# Test workers and the command line's processes share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

MAPS, MOST_MAPS, TESTS = Path("/proc/self/maps"), 30_000, itertools.count()


@pytest.fixture(autouse=True)
def room_for_code():
    """Each program of XLA's takes hundreds of memory maps, and Linux gives a process 65,530."""
    if next(TESTS) % 4 == 0 and MAPS.exists() and MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()
        gc.collect()


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


@pytest.fixture(autouse=True)
def on_the_accelerator(request):
    """Problems as small as these would stay on the CPU, and leave an accelerator untested."""
    if jax.default_backend() != "cpu":
        platform = "cpu" if request.node.get_closest_marker("cpu") else None
        jax.config.update("jax_default_device", jax.devices(platform)[0])


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("reference data" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(f"{count} tests were skipped for want of the reference data.")
