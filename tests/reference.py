"""Where the public reference data is. It is not part of the project, so its tests can skip."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("JAXLSQ_DATA", Path(__file__).parents[2] / "shared" / "data"))
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="set JAXLSQ_DATA to the reference data")
