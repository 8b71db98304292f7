"""Samples by state elimination, at a cost that does not depend on the number of episodes.

Removing state k from the graph gives each edge i -> j the extra weight w(i, k) w(k, j) / leave(k),
where leave(k) is k's weight to the other remaining nodes. Once only the node between episodes is
left, its loop is taken once per episode. The states are then put back in reverse order: the count
of i -> j splits binomially into "direct" and "through k", and k's own loops are negative binomial
in the number of times it is entered. Nothing is subtracted, so small weights stay accurate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxoff.runtime import (
    Array,
    concrete,
    divide,
    lookup,
    namespace,
    promoting,
    pytree,
    run_heads,
    run_starts,
    scatter,
)
from jaxoff.runtime.batching import batch_last
from jaxoff.runtime.tuning import rounded_up
from jaxoff.sampling import draws, splits
from jaxoff.sampling.bits import Word
from jaxoff.sampling.graph import Draw, Graph
from jaxoff.sampling.splits import NOWHERE, Splits

# Planning keeps a table of all pairs of nodes. A traced graph is unrolled, and taken as complete.
MAX_STATES, MAX_TRACED_STATES, MAX_SPLITS = 4096, 40, 4_000_000


class _Removal(NamedTuple):
    """The indices of the edges that removing a state involves. `loop` is its self-loop, if any."""

    state: int
    into: Int[np.ndarray, " I"]
    out: Int[np.ndarray, " O"]
    across: Int[np.ndarray, "I O"]
    loop: Int[np.ndarray, " _"]


@pytree
class _Plan:
    program: splits.Program
    episodes: Int[Array, ""]  # The count that starts at the number of episodes.
    num_arcs: int = jax.tree.static()
    num_counts: int = jax.tree.static()


@promoting
def eliminate_states(graph: Graph) -> Draw:
    """Count by eliminating states. The cost is at most S**3 / 3 binomials, and less if sparse."""
    if graph.step_limit is not None:
        raise ValueError("state elimination cannot keep a step limit; use the crowd or the walk")
    found = elimination_within(graph, MAX_SPLITS)
    if found is None:
        raise ValueError(
            f"state elimination takes at most {MAX_STATES} states ({MAX_TRACED_STATES} if traced) "
            f"and {MAX_SPLITS:,} splits; use the crowd"
        )
    return found[0]


def elimination_within(graph: Graph, budget: float) -> tuple[Draw, int] | None:
    """Return an elimination and its number of splits, or None if that exceeds `budget`."""
    if graph.num_states > (MAX_STATES if concrete(graph) else MAX_TRACED_STATES):
        return None
    ordered = _order(graph, min(budget, MAX_SPLITS))
    if ordered is None:
        return None
    removals, edge = ordered
    xp, num_arcs, num_edges = namespace(graph), len(graph.source), int(edge.max()) + 1
    edge_of_arc = lookup(edge.ravel(), graph.source * len(edge) + graph.target)
    weight = scatter(xp.zeros(num_edges, graph.probability.dtype), edge_of_arc, graph.probability)
    restore = _restoration(removals, weight)

    # An edge is counted at its first arc, ready to be shared over its arcs; new edges and the
    # states' entries are counted after all the arcs.
    size = rounded_up(num_arcs + num_edges + graph.num_states)
    place = scatter(xp.arange(num_arcs, size), edge_of_arc, xp.arange(num_arcs), "min")
    place = xp.append(place, NOWHERE)
    restore = restore._replace(
        origin=place[restore.origin], destinations=place[restore.destinations]
    )
    heads = run_heads(run_starts(graph.source, graph.target))
    share, _ = splits.multinomial(heads, graph.probability, int(restore.level.max(initial=0)))
    program = splits.program(splits.joined([restore, share]), size, 3)
    plan = _Plan(program, place[edge[-1, -1]], num_arcs, size)
    return jax.tree_util.Partial(_draw, plan), len(restore.level)


def _order(graph: Graph, budget: float) -> tuple[list[_Removal], Int[np.ndarray, "N N"]] | None:
    """Choose the order of removal, and number the edges. Return None if it exceeds `budget`.

    The state with the fewest pairs of incoming and outgoing edges goes first (Markowitz's rule).
    """
    nodes = graph.num_states + 1
    linked = np.full((nodes, nodes), not concrete(graph.source, graph.target))
    if concrete(graph.source, graph.target):
        linked[graph.source, graph.target] = linked[-1, -1] = True
    edge, num_edges = np.full((nodes, nodes), -1, np.int32), int(linked.sum())
    edge[linked] = np.arange(num_edges)
    np.fill_diagonal(linked, False)
    ins, outs, left, removals = linked.sum(0), linked.sum(1), np.arange(nodes) < nodes - 1, []
    for _ in range(nodes - 1):
        k = int(np.argmin(np.where(left, ins * outs, nodes**2)))
        before, after = np.flatnonzero(linked[:, k]), np.flatnonzero(linked[k])
        budget -= len(before) * len(after)
        if budget < 0:
            return None
        block = np.ix_(before, after)
        across = edge[block]
        new = across < 0
        across[new] = num_edges + np.arange(new.sum())
        edge[block], num_edges = across, num_edges + int(new.sum())
        distinct = before[:, None] != after[None]
        linked[block], linked[k], linked[:, k], left[k] = distinct, False, False, False
        outs[before] += (new & distinct).sum(1) - 1
        ins[after] += (new & distinct).sum(0) - 1
        loop = edge[k, k : k + 1]
        removals.append(_Removal(k, edge[before, k], edge[k, after], across, loop[loop >= 0]))
    return removals, edge


def _restoration(removals: list[_Removal], weight: Array) -> Splits:
    """Return the splits that put the states back.

    Count number `len(weight) + k` is how often state k is entered.
    """
    xp, odds = namespace(weight), []
    for removal in removals:
        leave = weight[removal.out].sum()
        through = weight[removal.into][:, None] * divide(weight[removal.out], leave)[None]
        odds.append((through.ravel(), weight[removal.across].ravel(), weight[removal.loop], leave))
        weight = scatter(weight, removal.across, through)

    parts, ready = [], np.zeros(len(weight) + len(removals), np.int64)
    for removal, (through, direct, again, leave) in zip(removals[::-1], odds[::-1], strict=True):
        entries, across = len(weight) + removal.state, removal.across.ravel()
        columns = np.broadcast_arrays(removal.into[:, None], removal.out[None], entries)
        destinations = np.stack(columns, axis=-1).reshape(-1, 3)
        level = ready[across]
        ready[across] += 1
        np.maximum.at(ready, destinations, level[:, None] + 1)
        parts.append(
            Splits(level, np.zeros(len(across), bool), across, destinations, through, direct)
        )
        if len(removal.loop):
            ready[removal.loop] = ready[entries] + 1
            origin, destinations = (
                np.array([entries]),
                np.array([[*removal.loop, NOWHERE, NOWHERE]]),
            )
            loop = np.ones(1, bool)
            parts.append(
                Splits(ready[origin], loop, origin, destinations, again, xp.stack([leave]))
            )
    return splits.joined(parts)


@batch_last
def _draw(plan: _Plan, items: tuple[Word, Int[Array, " D"]]) -> tuple[Array, Array]:
    plan, (streams, num_episodes) = jax.lax.optimization_barrier(plan), items
    empty = jnp.zeros((plan.num_counts, len(num_episodes)), num_episodes.dtype)
    counts, growth = splits.run(plan.program, streams, scatter(empty, plan.episodes, num_episodes))
    return counts[: plan.num_arcs], num_episodes + growth < draws.count_limit()
