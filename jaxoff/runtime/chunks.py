"""Runs a batched computation in chunks that fit a memory budget, several at a time."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TypeVar

import chex
import jax
import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from jaxoff.runtime.devices import from_all_processes, processes_agree
from jaxoff.runtime.interrupts import stop_if_interrupted
from jaxoff.runtime.kernels import local_devices, on_cpu
from jaxoff.runtime.pool import Job, abandon, inheriting, num_cores

T = TypeVar("T")
DEFAULT_MEMORY = 2**30
# A chunk should be large enough to repay each operation's overhead, and small enough to stay in the
# cache. This holds on a GPU too.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 16_384
_CPU_CHUNK_BYTES, _CPU_LEAST = 2**25, 16
_ALIASING = 128  # Rows of this or a higher power of two evict each other from a cache.
_QUIET_SECONDS = 3.0
# How many chunks are queued for each worker: enough to keep it busy, and few to discard on a stop.
_QUEUED = 4


def map_chunks(
    run: Callable[[Int[np.ndarray, " C"]], T],
    total: int,
    *,
    bytes_each: float,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
    unit: str = "dataset",
) -> T:
    """Call `run` on chunks of the indices below `total`, and join its arrays along axis 0."""
    parts = chunks(
        run, range(total), bytes_each=bytes_each, memory=memory, progress=progress, unit=unit
    )
    return joined(list(parts))


def joined(parts: list[T]) -> T:
    """Join chunks' arrays along axis 0."""
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def chunks(
    run: Callable[[Int[np.ndarray, " C"]], T],
    indices: range,
    *,
    bytes_each: float,
    memory: float,
    progress: bool,
    unit: str = "dataset",
    distributed: bool = False,
    limit: int | None = None,
) -> Iterator[T]:
    """Call `run` on chunks of the indices, several at a time, and yield up to `limit` results.

    Every chunk has one size, so `run` compiles once; the last is padded with indices past the
    end. If `distributed`, processes take turns at the chunks, and must all make the same call.
    """
    hosts, host = (jax.process_count(), jax.process_index()) if distributed else (1, 0)
    devices = len(local_devices()) if distributed else 1
    workers, size = _shape(-(-indices.stop // hosts), devices, bytes_each, memory, unit)
    firsts = indices[:: size * hosts][:limit]
    if distributed and not processes_agree(size):
        raise ValueError(
            "the processes must have equal numbers of cores and devices, and equal memory="
        )

    @inheriting
    def chunk(first: int) -> T:
        part = jax.tree.map(np.array, run(first + host * size + np.arange(size, dtype=np.uint32)))
        chex.assert_tree_shape_prefix(part, (size,))
        return part

    jobs: collections.deque[Job[T]] = collections.deque()
    waiting = iter(firsts)
    bar = tqdm(
        total=indices.stop,
        initial=indices.start,
        unit=unit,
        delay=_QUIET_SECONDS,
        mininterval=1,
        disable=_hidden() if progress and host == 0 else True,
    )
    try:
        for first in firsts:
            stop_if_interrupted()
            for later in itertools.islice(waiting, _QUEUED * workers - len(jobs)):
                jobs.append(Job(functools.partial(chunk, later), workers=workers))
            part = jobs[0].result()
            jobs.popleft()
            kept = slice(min(size * hosts, indices.stop - first))
            yield jax.tree.map(itemgetter(kept), from_all_processes(part) if distributed else part)
            bar.update(kept.stop)
    finally:
        abandon(jobs)
        bar.close()


def _hidden() -> bool | None:
    """Return tqdm's `disable`: draw in a notebook, and elsewhere only on a terminal (None)."""
    return False if type(sys.stderr).__module__.startswith("ipykernel.") else None


def _shape(
    total: int, devices: int, bytes_each: float, memory: float, unit: str
) -> tuple[int, int]:
    """Return how many chunks to run at once, and their size. `memory` is for each device."""
    if not bytes_each <= memory:
        raise ValueError(
            f"one {unit} needs about {bytes_each:.3g} bytes, more than memory={memory:.3g}; "
            "raise that budget"
        )
    total, fitting = -(-total // devices), int(min(memory / bytes_each, 2**31))
    if on_cpu():
        # XLA's CPU loops and scatters each use one core, so chunks have to run side by side.
        workers = min(max(num_cores() // devices, 1), fitting, total)
        largest = min(max(int(_CPU_CHUNK_BYTES // bytes_each), _CPU_LEAST), _CPU_CHUNK)
    else:
        workers, largest = 1, _ACCELERATOR_CHUNK
    allowed, wanted = min(largest, fitting // workers), -(-total // workers)
    size = min(2 ** (allowed.bit_length() - 1), 2 ** (wanted - 1).bit_length())
    if on_cpu() and size >= _ALIASING and size + 8 <= fitting // workers:
        size += 8
    return workers, devices * size
