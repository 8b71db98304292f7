"""Times jaxoff and a peer in turns, so that both meet the same load on the machine."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax

_LEAST_SECONDS = 2.0


class Row(NamedTuple):
    """One job. Times are in seconds; `first` is jaxoff's first call, compilation included."""

    job: str
    first: float
    ours: float
    peer_name: str = ""
    peer: float | None = None


def seconds(function: Callable[[], object]) -> float:
    """Time one call, waiting for any JAX arrays that it returns."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def compare(
    job: str,
    ours: Callable[[], object],
    peer_name: str = "",
    peer: Callable[[], object] | None = None,
    repeats: int = 7,
) -> Row:
    """Warm both up, then take the best of at least `repeats` alternating calls."""
    first, calls = seconds(ours), [ours] if peer is None else [ours, peer]
    if peer is not None:
        peer()
    times: list[list[float]] = []
    # Some systems give a process its second core only once it has been busy for a while.
    while len(times) < repeats or sum(map(sum, times)) < _LEAST_SECONDS:
        times.append([seconds(call) for call in calls])
    best = [min(column) for column in zip(*times, strict=True)]
    return Row(job, first, best[0], peer_name, *best[1:])
