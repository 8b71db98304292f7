"""Sums influences over episodes or clusters, whose steps may then depend on each other."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.intervals.influence import Influence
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
    xp, layout = namespace(episodes, cell, problem), problem.counts.layout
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
class Weights:
    """The `Influence` of M estimates, arranged so that a step costs two look-ups for each."""

    visits: Float[Array, " P"]
    num_starts: Float[Array, ""]
    offset: Float[Array, "M B"]
    reward: Float[Array, "M P"]
    start: Float[Array, "M S"]

    @classmethod
    def of(cls, problem: Problem, estimates: Sequence[Influence]) -> "Weights":
        """Arrange them."""
        xp, bins = namespace(problem, estimates), problem.bins
        mean, per_bin = bins.mean, problem.per_bin
        offset = [x.outcome + per_bin(x.choice) - per_bin(x.reward) * mean for x in estimates]
        reward, start = [x.reward.ravel() for x in estimates], [x.start for x in estimates]
        tables = map(xp.stack, (offset, reward, start))
        return cls(problem.counts.visits.ravel(), problem.counts.starts.sum(), *tables)


@pytree
class Scores:
    """Each cluster's part of the error of M estimates.

    Attributes:
        sums: The parts, with 0 for the numbers that no cluster has.
        num_clusters: How many clusters there are.
        lone: The pairs seen in one cluster only, whose error the sums cannot show.
    """

    sums: Float[Array, "M N"]
    num_clusters: Int[Array, ""]
    lone: Bool[Array, " P"]


def scores(steps: Steps, weights: Weights) -> Scores:
    """Sum the influences of whole clusters.

    A cluster that holds a share h of a pair's steps pulls the pair's mean towards itself, so its
    terms are divided by sqrt(1 - h), as in the CR2 estimator of Bell and McCaffrey (2002).
    """
    xp, nothing = namespace(steps, weights), 0 * steps.sizes
    share = _shares(steps, weights.visits)
    scale, alone = _corrections(share), possible(share >= 1)
    lone = scatter(xp.zeros(len(weights.visits), bool), steps.pair[alone], share[alone] >= 1, "max")
    started = steps.first >= 0
    start_share = divide(scatter(nothing, steps.owner, started), weights.num_starts)
    start_scale = started * lookup(_corrections(start_share), steps.owner)

    def summed(offset: Array, reward: Array, start: Array) -> Array:
        terms = scale * (lookup(offset, steps.bin) + lookup(reward, steps.pair) * steps.reward)
        starts = start_scale * lookup(start, xp.maximum(steps.first, 0))
        return scatter(scatter(nothing, steps.cluster, terms), steps.owner, starts)[:-1]

    sums = xp.stack(list(map(summed, weights.offset, weights.reward, weights.start)))
    return Scores(sums, steps.owner.max() + 1, lone)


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


def _corrections(share: Array) -> Array:
    return divide(1, namespace(share).sqrt(1 - share))
