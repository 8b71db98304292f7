"""Runs a job in a fresh process, for its peak memory."""

import gc
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from experiments.benchmarks.timing import Row, seconds


def apart(function: Callable[..., Any], *args: object) -> Any:
    """Call a module's function in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measured(job: str, function: Callable[..., Any], *args: object) -> Row:
    """Time a first and a second call in a fresh process, and add its peak memory to `job`."""
    first, second, peak = apart(_measure, function, *args)
    return Row(f"{job} (peak memory {peak / 1e9:.2f} GB)", first, second)


def _measure(function: Callable[..., Any], *args: object) -> tuple[float, float, int]:
    first = seconds(lambda: function(*args))
    gc.collect()  # JAX lets go of the first call's NumPy arrays only now.
    second = seconds(lambda: function(*args))
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage also counts the parent's peak.
        return first, second, 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return first, second, peak * (1 if sys.platform == "darwin" else 1024)
