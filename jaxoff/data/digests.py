"""Hashes a log's content, to seed random splits of it.

A split that is seeded this way depends neither on the order of the episodes nor on the seed that
generated them. A 64-bit word is stored as two uint32, so that NumPy and JAX give the same bits,
with or without x64.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int, UInt32

from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.runtime import Array, concrete, fetched, lookup, namespace, scatter, sort_order
from jaxoff.runtime.distinct import blocks

Words: TypeAlias = UInt32[Array, "2 N"]
_SALT = 0x6A61786F, 0x66662D31  # A constant of our own: "jaxoff-1".


def fingerprint(episodes: Episodes) -> tuple[Int[Array, " N"], UInt32[Array, " 2"]]:
    """Return the clusters sorted by their hashes, and a hash of the whole log.

    Without clusters, each episode is its own cluster. Callers should assign random draws in this
    order, and seed their generator with the log's hash too. With a fixed seed, all logs that have
    few distinct outcomes would be split alike.
    """
    episodes = fetched(episodes)
    xp, digests = namespace(episodes), _of_episodes(episodes)
    if episodes.cluster is not None:
        unit = cluster_of(episodes)
        nothing = xp.zeros(int(unit.max()) + 1, np.uint32)
        digests = _hashed(scatter(nothing, unit, half) for half in digests)
    ties = _by_probabilities(episodes, digests.shape[1])
    order = ties[sort_order([digests[0][ties] >> 1, digests[1][ties]], [2**31, 2**32])]
    return order, _hashed(digests.sum(axis=1, keepdims=True, dtype=np.uint32))[:, 0]


def _by_probabilities(episodes: Episodes, num_clusters: int) -> Int[Array, " N"]:
    """Sort the clusters by a hash of their logged probabilities, in which equal ones may differ."""
    xp, logged = namespace(episodes), episodes.behavior_probability
    if logged is None or episodes.exact_probabilities:
        return xp.arange(num_clusters)
    steps = _hashed([episodes.step, logged.astype(np.float32).view(np.uint32)])[0]
    owner = lookup(xp.append(cluster_of(episodes), num_clusters), episodes.episode)
    return xp.argsort(scatter(xp.zeros(num_clusters + 1, np.uint32), owner, steps)[:-1])


def _of_episodes(episodes: Episodes) -> Words:
    xp, mask, step = namespace(episodes), episodes.mask, episodes.step
    shown = episodes.state, episodes.next_state
    states = _ranks(episodes.num_states, *(xp.where(mask, x, -1) for x in shown))
    actions = _ranks(episodes.num_actions, xp.where(mask, episodes.action, -1))

    def of_steps(rows: slice) -> Words:
        state, following = (lookup(states, x[rows] + 1) for x in shown)
        flags = 2 * episodes.terminated[rows].astype(np.int32) + episodes.stopped[rows].astype(
            np.int32
        )
        choice = 4 * lookup(actions, episodes.action[rows] + 1) + flags
        return _hashed([step[rows], state, choice, following, *_bits(episodes.reward[rows])])

    pieces = blocks(episodes.capacity) if concrete(episodes) else [slice(None)]
    steps = xp.concatenate([xp.zeros((2, 1), np.uint32), *map(of_steps, pieces)], axis=1)
    totals = xp.diff(steps.cumsum(axis=1, dtype=np.uint32)[:, episodes.boundaries], axis=1)
    # Only an episode without steps needs its start to tell it apart.
    start = xp.where(
        episodes.lengths > 0, xp.minimum(episodes.initial_state, 0), episodes.initial_state
    )
    return _hashed([*totals, start])


def _ranks(size: int, *columns: Int[Array, " T"]) -> Int[Array, " L"]:
    """Renumber the indices that occur, so that labels only a policy names do not change a hash.

    The result is looked up at index + 1, since -1 marks a missing entry.
    """
    seen = namespace(columns).zeros(size + 1, bool)
    for column in columns:
        seen = scatter(seen, column + 1, True, "set")
    return namespace(seen).pad(seen[1:].cumsum(dtype=np.int32), (1, 0))


def _bits(reward: Float[Array, " T"]) -> list[Array]:
    """Encode each number exactly as integers, which are the same for float32 and float64."""
    xp = namespace(reward)
    fraction, exponent = xp.frexp(reward)
    high = xp.floor(fraction * 2.0**24)
    return [x.astype(np.int32) for x in (exponent, high, (fraction * 2.0**24 - high) * 2.0**29)]


def _hashed(columns: Iterable[Array]) -> Words:
    """Hash each row of integer columns to 64 bits."""
    high, low = map(np.uint32, _SALT)
    for column in [*columns, np.uint32(0), np.uint32(0)]:
        high = _mixed((high ^ column.astype(np.uint32)) + low)
        low = _mixed(low ^ high)
    return namespace(high).stack([high, low])


def _mixed(x: UInt32[Array, " N"]) -> UInt32[Array, " N"]:
    """Scramble the bits, one to one."""
    x = (x ^ (x >> 16)) * np.uint32(0x9E3779B1)
    return x ^ (x >> 15)
