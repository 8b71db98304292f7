"""Works through a long log in blocks of whole clusters, which fit the cache, on every core."""

import dataclasses
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from jaxoff.data.arrays import run_starts
from jaxoff.data.cores import num_cores
from jaxoff.data.episodes import Episodes, map_steps

T = TypeVar("T")
Index = slice | Int[np.ndarray, " M"]
BLOCK = 2**17


def map_blocks(
    run: Callable[[Episodes, Index], T], episodes: Episodes, *, by_cluster: bool = False
) -> list[T]:
    """Call `run` on each block's episodes and the places of its steps.

    Blocks follow the episodes' order, or `by_cluster` the clusters'.
    """
    # A block may build a table over all pairs, and should be long enough to repay it.
    size = max(BLOCK, episodes.available.size)
    order, allowed, offsets = None, None, episodes.boundaries[:-1]
    if by_cluster and episodes.cluster is not None:
        order = np.argsort(episodes.cluster, kind="stable")
        allowed = np.flatnonzero(run_starts(episodes.cluster[order]))
        offsets = np.append(0, episodes.lengths[order].cumsum())[allowed]
    firsts = np.unique(np.searchsorted(offsets, np.arange(0, offsets[-1] + 1, size)))
    edges = np.append(firsts if allowed is None else allowed[firsts], episodes.num_episodes)

    def block(span: tuple[int, int]) -> T:
        return run(*select(episodes, slice(*span) if order is None else order[slice(*span)]))

    with ThreadPoolExecutor(num_cores()) as pool:
        return list(pool.map(block, itertools.pairwise(edges)))


def select(episodes: Episodes, chosen: Index, limit: int | None = None) -> tuple[Episodes, Index]:
    """Return some episodes, each cut to `limit` steps if given, and the places of their steps."""
    firsts = episodes.boundaries[:-1][chosen]
    lengths = np.minimum(episodes.boundaries[1:][chosen] - firsts, limit or episodes.capacity)
    boundaries = np.append(0, lengths.cumsum())
    if isinstance(chosen, slice) and limit is None:
        steps: Index = slice(firsts[0], firsts[0] + boundaries[-1])
    else:
        steps = np.repeat(firsts - boundaries[:-1], lengths) + np.arange(boundaries[-1])
    part = dataclasses.replace(
        map_steps(lambda x: x[steps], episodes),
        boundaries=boundaries,
        initial_state=episodes.initial_state[chosen],
        cluster=None if episodes.cluster is None else episodes.cluster[chosen],
    )
    return part, steps
