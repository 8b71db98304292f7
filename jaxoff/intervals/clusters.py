"""Sums influences over episodes or clusters, whose steps may then depend on each other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import Index, Tallied, map_blocks
from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.intervals import corrections
from jaxoff.intervals.influence import Linear
from jaxoff.intervals.problem import Problem
from jaxoff.runtime import (
    Array,
    cast,
    divide,
    lookup,
    namespace,
    possible,
    pytree,
    run_heads,
    run_starts,
    scatter,
    sort_order,
)

# A cluster that is too small to hold this share of a pair's steps is taken to hold one of them.
_SMALL_SHARE = 0.05


@pytree
class Steps:
    """Where each step and each start of some episodes counts.

    Attributes:
        pair: Each step's pair.
        bin: Its bin of the `Problem`.
        reward: Its reward.
        cluster: Its cluster, numbered below N. Padding gets N.
        first: Each episode's start, or -1.
        owner: Each episode's cluster.
        sizes: The number of steps in each cluster, and 0 for padding.
    """

    pair: Int[Array, " T"]
    bin: Int[Array, " T"]
    reward: Float[Array, " T"]
    cluster: Int[Array, " T"]
    first: Int[Array, " N"]
    owner: Int[Array, " N"]
    sizes: Float[Array, " N+1"]


def locate(episodes: Episodes, cell: Int[Array, " T"], problem: Problem) -> Steps:
    """Place the steps, given the flat `cell` of each; R * K for one that shows no outcome."""
    xp, layout = namespace(episodes, cell, problem), problem.layout
    num_cells, size = layout.next_state.size, episodes.num_episodes
    pair = cast(episodes.state, np.intp) * layout.num_actions + episodes.action
    unshown = possible(cell >= num_cells)
    kind = xp.where(episodes.stopped[unshown], num_cells, num_cells + layout.available.size)
    bins = xp.where(cell[unshown] >= num_cells, kind + pair[unshown], cell[unshown])
    bins = scatter(cast(cell, np.intp), unshown, bins, "set")
    owner, cluster = cluster_of(episodes), cast(episodes.episode, np.intp)
    if episodes.cluster is not None:
        cluster = lookup(xp.append(owner, size), cluster)
    sizes = scatter(xp.zeros(size + 1, problem.dtype), owner, episodes.lengths)
    reward = cast(episodes.reward, problem.dtype)
    return Steps(pair, bins, reward, cluster, episodes.initial_state, owner, sizes)


@pytree
class ClusterSums:
    """Each cluster's part of the error of M estimates.

    Attributes:
        sums: The parts, with 0 for the numbers that no cluster has.
        num_clusters: How many clusters there are.
        alone: The pairs that only one cluster shows, whose error the sums cannot show.
    """

    sums: Float[Array, "M N"]
    num_clusters: Int[Array, ""]
    alone: Bool[Array, "S A"]


class _Influences(NamedTuple):
    """A step in bin b with reward r has the influence `offset[b] + reward[b] * r`."""

    offset: Float[Array, " B"]
    reward: Float[Array, " B"]
    start: Float[Array, " S"]


def cluster_sums(data: Tallied, problem: Problem, estimates: Sequence[Linear]) -> ClusterSums:
    """Sum the influences of each cluster's steps and starts. A long log goes block by block."""
    xp, mean = namespace(data, problem, estimates), problem.bins.mean
    tables = [
        _Influences(x.outcome + problem.per_bin(x.choice) - x.reward * mean, x.reward, x.start)
        for x in estimates
    ]
    visits, num_starts = problem.steps.visits.ravel(), problem.counts.starts.sum()

    def block(episodes: Episodes, rows: Index) -> tuple[Array, Array, Array]:
        steps = locate(episodes, xp.asarray(data.cell)[rows], problem)
        share, count = _shares(steps, visits), steps.owner.max() + 1
        sums = _summed(steps, corrections.leverage(share), num_starts, tables)
        whole = possible(share >= 1)
        alone = xp.where(share[whole] >= 1, steps.pair[whole], len(visits))
        return sums[:, :count] if xp is np else sums, count[None], alone

    if xp is np:
        blocks = map_blocks(block, data.episodes, by_cluster=True)
    else:
        blocks = [block(data.episodes, slice(None))]
    sums, counts, pairs = (xp.concatenate(x, axis=-1) for x in zip(*blocks, strict=True))
    alone = scatter(xp.zeros(len(visits) + 1, bool), pairs, True, "set")[:-1]
    return ClusterSums(sums, counts.sum(), alone.reshape(problem.steps.visits.shape))


def _summed(
    steps: Steps, scale: Float[Array, " T"], num_starts: Array, tables: Sequence[_Influences]
) -> Float[Array, "M N"]:
    xp, nothing, started = namespace(steps, scale, tables), 0 * steps.sizes, steps.first >= 0
    start_share = divide(scatter(nothing, steps.owner, started), num_starts)
    start_scale = started * lookup(corrections.leverage(start_share), steps.owner)

    def summed(table: _Influences) -> Float[Array, " N"]:
        terms = lookup(table.offset, steps.bin) + lookup(table.reward, steps.bin) * steps.reward
        starts = start_scale * lookup(table.start, xp.maximum(steps.first, 0))
        return scatter(scatter(nothing, steps.cluster, scale * terms), steps.owner, starts)[:-1]

    return xp.stack([summed(table) for table in tables])


def _shares(steps: Steps, visits: Float[Array, " P"]) -> Float[Array, " T"]:
    """Return the share of its pair's steps that each step's cluster holds; 0 for padding."""
    xp, total = namespace(steps, visits), lookup(visits, steps.pair)
    room = lookup(steps.sizes, steps.cluster)
    large = room > _SMALL_SHARE * total
    chosen = possible(large)
    keys = [steps.cluster[chosen], steps.pair[chosen]]
    order = sort_order(keys, [len(steps.sizes), len(visits)])
    heads = run_heads(run_starts(*(lookup(key, order) for key in keys)))
    held = lookup(scatter(xp.zeros(len(chosen), total.dtype), heads, 1), heads)
    chosen = lookup(chosen, order)
    held = xp.where(lookup(large, chosen), held, 0)
    return divide(scatter(xp.minimum(room, 1), chosen, held, "max"), total)
