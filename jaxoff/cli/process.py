"""Sets up a process that runs one command, so that it starts quickly."""

import contextlib
import gc
import os
import platform

MAX_CACHE_BYTES = 2**28


def prepare() -> None:
    """Call this before JAX is imported."""
    # Importing and tracing make millions of lasting objects, which collections only walk again.
    gc.set_threshold(200_000)
    chosen = {"JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"} & set(os.environ)
    if not chosen and (folder := _private_folder()):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _private_folder() -> str | None:
    """Return a folder for compiled code, unless others could write to it, since JAX runs it.

    Machines that share a home folder may have different processors, so each has its own.
    """
    from platformdirs import user_cache_path

    ours = user_cache_path("jaxoff", appauthor=False)
    with contextlib.suppress(OSError):
        for folder in (ours, own := ours / (platform.node() or "machine")):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
                return None
        return str(own) if os.access(own, os.W_OK) else None
    return None
