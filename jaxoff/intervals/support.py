"""What a log shows to be possible, which positive weights on its clusters cannot change."""

import numpy as np
from jaxtyping import Bool, Int

from jaxoff.intervals.clusters import Steps
from jaxoff.intervals.problem import Problem
from jaxoff.intervals.sums import Sums, roomy
from jaxoff.runtime import Array, cast, concrete, lookup, namespace, possible, pytree, scatter
from jaxoff.runtime.distinct import distinct


@pytree
class Support:
    """The maps from the weights of clusters to the sums that a model is made of.

    Only the P pairs that are logged or used are listed. A *link* joins two states. The first
    column of a sum over steps is the cluster, counted from 1 so that spare places get no weight.

    Attributes:
        pairs: The listed pairs, as `s * A + a`.
        listed: False for the spare ones among them.
        states: The state of each.
        steps: The steps that continue, end, are censored and are stopped, in P groups for each.
        rewards: The rewards of each pair, unless they are known.
        starts: The starts in each state, unless they are known.
        links: The links from each state, by their successors.
        flows: The steps along the link in each place of `links`, with their pairs.
        arrivals: The steps into each state, with their pairs, if any policy needs them.
    """

    pairs: Int[Array, " P"]
    listed: Bool[Array, " P"]
    states: Int[Array, " P"]
    steps: Sums
    rewards: Sums | None
    starts: Sums | None
    links: Sums
    flows: Sums
    arrivals: Sums | None


def support(problem: Problem, steps: Steps, used: Bool[Array, "S A"], jumps: Array) -> Support:
    """Arrange a log for policies with these `used` pairs; `jumps` if they need its whole row."""
    layout, xp = problem.counts.layout, namespace(problem, steps, used)
    pairs, listed, number = _listed(used | (problem.counts.visits > 0))
    size, real = layout.num_states, steps.cluster < len(steps.owner)
    cluster, pair = cast(steps.cluster + 1, np.int32), lookup(number, steps.pair * real)
    kind, successor = (lookup(x, steps.bin * real) for x in outcomes(problem))
    group, continues = cast(kind, np.int64) * len(pairs) + pair, real & (kind == 0)
    links, place = _links(problem)
    place = lookup(place, xp.where(continues, steps.bin, 0))
    rewards = starts = arrivals = None
    if not problem.known_reward:
        rewards = Sums.of(pair, len(pairs), real & (steps.reward != 0), cluster, steps.reward)
    if not problem.known_initial:
        starts = Sums.of(steps.first, size, steps.first >= 0, cast(steps.owner + 1, np.int32))
    if not concrete(jumps) or jumps:
        arrivals = Sums.of(successor, size, continues, cluster, pair)
    return Support(
        pairs,
        listed,
        pairs // layout.num_actions,
        Sums.of(group, 4 * len(pairs), real, cluster),
        rewards,
        starts,
        links,
        Sums.of(place, links.columns[0].size, continues, cluster, pair),
        arrivals,
    )


def outcomes(problem: Problem) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """Return each bin's kind, numbered as in `Support.steps`, and its successor if it has one."""
    layout, xp = problem.counts.layout, namespace(problem)
    unshown = np.repeat(np.array([3, 2], np.int8), layout.available.size)
    kind = xp.concatenate([layout.terminated.ravel().astype(np.int8), unshown])
    return kind, xp.pad(layout.next_state.ravel(), (0, len(unshown)))


def _listed(wanted: Bool[Array, "S A"]) -> tuple[Int[Array, " P"], Array, Int[Array, " S*A"]]:
    """Return the wanted pairs and some spare ones, which are which, and each pair's number."""
    pairs = cast(possible(wanted), np.int32)
    number = scatter(np.zeros(wanted.size, np.int32), pairs, np.arange(len(pairs)), "set")
    size = roomy(len(pairs)) if concrete(wanted) else len(pairs)
    return np.pad(pairs, (0, size - len(pairs))), np.arange(size) < len(pairs), number


def _links(problem: Problem) -> tuple[Sums, Int[Array, " R*K"]]:
    """Return the links and each cell's place among them. Concrete cells share their links."""
    layout, xp = problem.counts.layout, namespace(problem)
    size, cells = layout.num_states, possible((problem.counts.cells.count > 0) & ~layout.terminated)
    state = lookup(layout.pair, cells // layout.next_state.shape[1]) // layout.num_actions
    successor, link = lookup(layout.next_state.ravel(), cells), np.arange(len(cells))
    if xp is np:
        keys, link = distinct(state.astype(np.int64) * size + successor)
        state, successor = np.divmod(keys, size)
    number = np.arange(1, len(state) + 1)
    links = Sums.of(state, size, number > 0, cast(successor, np.int32), number)
    successors, numbers = links.columns
    places = scatter(np.zeros(len(state) + 1, int), numbers.ravel(), np.arange(numbers.size), "set")
    place = scatter(np.zeros(layout.next_state.size, int), cells, lookup(places, link + 1), "set")
    return Sums(links.group, (successors,), size), place
