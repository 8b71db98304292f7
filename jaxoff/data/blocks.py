"""Cuts a long log into blocks for the cores, and pads a short one to share compiled code."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes, map_steps
from jaxoff.data.layout import Layout
from jaxoff.runtime import Array, in_parallel, run_starts
from jaxoff.runtime.distinct import take
from jaxoff.runtime.tuning import bucket

T = TypeVar("T")
Index = slice | Int[np.ndarray, " _M"]
BLOCK = 2**17
_SMALL = 2**14  # Up to this many cells, waste costs nothing beside a compilation.


class Tallied(NamedTuple):
    """Episodes with their counts, and each step's flat cell; R * K if it shows no outcome."""

    episodes: Episodes
    counts: Counts
    cell: Int[Array, " T"]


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

    return in_parallel(block, list(itertools.pairwise(edges)))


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


def padded(data: Tallied) -> Tallied:
    """Add terminal states and spare cells to concrete counts. Pairs keep their numbers."""
    counts = data.counts
    old, actions = counts.layout, counts.num_actions
    # With no successor in the data, the pooled rule spreads evenly over states, spare ones too.
    leads_on = ((counts.cells.count > 0) & ~old.terminated).any()
    states = bucket(counts.num_states, 16) if leads_on else counts.num_states
    rows, width = old.next_state.shape
    wide = bucket(width, 8) if states * actions * 8 <= _SMALL else width
    spill = grown(old.spill, bucket(len(old.spill), 64))
    pair = np.concatenate([np.arange(states * actions, dtype=np.int32), spill])
    row = np.arange(rows) + (np.arange(rows) >= old.available.size) * (
        states * actions - old.available.size
    )
    place = np.append(row[:, None] * wide + np.arange(width), len(pair) * wide).astype(np.int32)

    next_state, terminated = np.repeat(pair // actions, wide), np.zeros(len(pair) * wide, bool)
    next_state[place[:-1]], terminated[place[:-1]] = old.next_state.ravel(), old.terminated.ravel()
    available = grown(old.available, states)
    layout = Layout(next_state.reshape(-1, wide), terminated.reshape(-1, wide), spill, available)
    cells = counts.cells.gathered(place[:-1].reshape(rows, width), layout.next_state.shape)
    pairs = np.arange(old.available.size).reshape(old.available.shape)
    stopped, censored = (
        x.gathered(pairs, available.shape) for x in (counts.stopped, counts.censored)
    )
    starts = grown(counts.starts, states)
    counts = Counts(layout, cells, stopped, censored, starts, counts.valid)
    return Tallied(data.episodes, counts, take(place, data.cell))


def padded_episodes(episodes: Episodes, available: Bool[Array, "S A"]) -> Episodes:
    """Add padding, and empty episodes that show no start and belong to the first cluster."""
    size, number = bucket(episodes.capacity, 1024), bucket(episodes.num_episodes, 256)
    cluster = np.arange(episodes.num_episodes) if episodes.cluster is None else episodes.cluster
    probability = episodes.behavior_probability
    return dataclasses.replace(
        map_steps(lambda x: grown(x, size), episodes),
        boundaries=grown(episodes.boundaries, number + 1, episodes.boundaries[-1]),
        initial_state=grown(episodes.initial_state, number, -1),
        available=available,
        behavior_probability=None if probability is None else grown(probability, size, 1),
        cluster=grown(cluster.astype(np.int32), number, cluster[0]),
    )


def grown(x: Array, size: int, fill: float = 0) -> np.ndarray:
    """Lengthen the first axis to `size`."""
    return np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1), constant_values=fill)


def resized(tables: T, num_states: int) -> T:
    """Cut arrays over states to this many, or add spare states that hold 0."""

    def fitted(x: Array) -> Array:
        return x if np.shape(x)[:1] in ((), (num_states,)) else grown(x[:num_states], num_states)

    return jax.tree.map(fitted, tables)
