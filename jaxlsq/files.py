"""Writing a file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """A draft beside `path`, which takes its place only once it is complete."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxlsq-") as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
