"""A CPU's cores. XLA runs a loop on one of them, so work is dispatched from several threads."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor


def num_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def threads(count: int) -> ThreadPoolExecutor:
    """Return a shared pool, since new threads cost a millisecond. Its jobs must not wait on it."""
    return ThreadPoolExecutor(count, "jaxoff")
