"""Where the tests run."""

import os

import jax
import pytest

# Test workers and the command line's processes share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


@pytest.fixture(autouse=True)
def on_the_accelerator(request):
    """Problems as small as these would stay on the CPU, and leave an accelerator untested."""
    if jax.default_backend() != "cpu":
        platform = "cpu" if request.node.get_closest_marker("cpu") else None
        jax.config.update("jax_default_device", jax.devices(platform)[0])
