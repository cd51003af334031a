"""The folder in which one run leaves its compiled code for the next."""

import contextlib
import os
import warnings
from pathlib import Path

import jax
import platformdirs

from jaxlsq.backends.fused.ir.processor import MachineCode

LARGEST = 2**29
"""Bytes. Beyond it the entries that were used longest ago are dropped."""


def private_folder() -> Path | None:
    """The cache folder, made if need be; None if it is switched off or others could write to it."""
    asked = os.environ.get("JAXLSQ_CACHE")
    if asked == "":
        return None
    folder = Path(asked or platformdirs.user_cache_dir("jaxlsq")).resolve()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
        # Its entries are run as code. On Windows the user's own cache folder is private already.
        if hasattr(os, "getuid") and (found.st_uid != os.getuid() or found.st_mode & 0o022):
            raise PermissionError("it must be yours, and closed to others' writing")
    except OSError as error:
        warnings.warn(f"Compiled code is not cached in {folder}: {error}.", stacklevel=1)
        return None
    return folder


def switch_on() -> None:
    """The setting is process-wide, which is why only the command may make it."""
    if folder := private_folder():
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", LARGEST)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # JAX's own store, so that one limit holds for both kinds of code. It is not public.
        with contextlib.suppress(ImportError):
            from jax._src.lru_cache import LRUCache

            MachineCode.store = LRUCache(str(folder), max_size=LARGEST)
