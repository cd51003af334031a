import pytest

from jaxlsq.backends.fused.cpu import run
from jaxlsq.backends.fused.ir import processor


@pytest.fixture
def use(monkeypatch):
    """Sets the processor for which kernels are made."""

    def use(chosen):
        run._spec_of.cache_clear()
        monkeypatch.setattr(processor, "host", lambda: chosen)

    yield use
    run._spec_of.cache_clear()
