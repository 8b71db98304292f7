"""Shuffles a log's episodes or clusters in a way that its row order cannot change."""

import numpy as np
from jaxtyping import Int, UInt64

from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.decisions.holdout import roles
from jaxoff.workflows.shared.blocks import Index, map_blocks


def split(episodes: Episodes, seed: int) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """Return each episode's role, and the place of its cluster in a seeded shuffle.

    Clusters are sorted by a digest of their steps, and then permuted. The permutation is seeded
    by the whole log too: a fixed one would give the halves of every log nearly the same make-up.
    """
    unit = cluster_of(episodes)
    digests = np.zeros(unit.max() + 1, np.uint64)
    np.add.at(digests, unit, np.concatenate(map_blocks(_digests, episodes)))
    random = np.random.default_rng([seed, int(_mixed(digests).sum())])
    place = np.empty(len(digests), np.int32)
    place[np.argsort(digests)] = random.permutation(len(digests))
    return roles(len(digests))[place][unit], place[unit]


def _digests(episodes: Episodes, _: Index) -> UInt64[np.ndarray, " N"]:
    steps = _mixed((episodes.reward + 0.0).astype(np.float64).view(np.uint64))
    outcome = 4 * episodes.next_state.astype(np.int64) + 2 * episodes.terminated + episodes.stopped
    for column in (episodes.step, episodes.state, episodes.action, outcome):
        steps = _mixed(steps + column.astype(np.uint64))
    totals = np.diff(np.append(np.uint64(0), steps.cumsum())[episodes.boundaries])
    return _mixed(totals + episodes.initial_state.astype(np.uint64))


def _mixed(x: UInt64[np.ndarray, " M"]) -> UInt64[np.ndarray, " M"]:
    """Scramble the bits, one to one."""
    x = (x ^ (x >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return x ^ (x >> np.uint64(29))
