"""Timing on a noisy machine: contestants take turns, and each keeps its best."""

import os
import platform
import time
from importlib.metadata import distributions
from pathlib import Path

import jax

PACKAGES = ("jax", "llvmlite", "numpy", "scipy", "optimistix", "lmfit", "statsmodels")


def once(function):
    """Seconds taken, and the result."""
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def race(*functions, rounds=5):
    """The best time of each function, after a first call that is not counted."""
    for function in functions:
        function()
    times = [[once(function)[0] for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    device = jax.devices()[0]
    where = "the CPU" if device.platform == "cpu" else device.device_kind
    installed = {package.name.lower(): package.version for package in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    software = f"Python {platform.python_version()}, {versions}"
    return f"{cpu}, {os.cpu_count()} cores. {software}. JAX ran on {where}."


def show(rows):
    """Rows of like dicts as a Markdown table."""
    names = list(dict.fromkeys(name for row in rows for name in row))

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return f"{value:,}" if type(value) is int else str(value)

    lines = [names, ["---"] * len(names), *([cell(row.get(n, "")) for n in names] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
