"""Most of the tests' time is compiling, so most of them skip the compiler's optimisations."""

import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiling(request):
    optimised = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not optimised)
