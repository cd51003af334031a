"""The public reference data is not part of the project, so the tests that read it can skip."""

import pytest

from benchmarks.datasets import DATA

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="set JAXLSQ_DATA to the reference data")
