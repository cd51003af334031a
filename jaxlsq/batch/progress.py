"""A progress bar for long batches, where someone is there to see it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

QUIET_SECONDS = 2.0
"""By default nothing is drawn for a batch that ends sooner."""


@contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[int], Any]]:
    """Gives a function to call with each count of finished fits.

    `wanted=None` draws the bar on a terminal or in a notebook, and not into a file or a pipe.
    """
    watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    if not (watched if wanted is None else wanted):
        yield int
        return
    if "ipykernel" in sys.modules and "ipywidgets" in sys.modules:
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm
    with tqdm(total=total, unit=" fits", delay=0 if wanted else QUIET_SECONDS) as bar:
        yield bar.update
