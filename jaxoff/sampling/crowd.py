"""Samples counts by moving all episodes forward together, with one multinomial draw per state."""

import jax
import jax.numpy as jnp
from jaxtyping import Int

from jaxoff.runtime import (
    Array,
    anywhere,
    lookup,
    namespace,
    possible,
    promoting,
    pytree,
    run_heads,
    run_starts,
    scatter,
)
from jaxoff.runtime.batching import batch_last
from jaxoff.sampling import bits, draws, splits
from jaxoff.sampling.bits import Word
from jaxoff.sampling.graph import Draw, Graph


@pytree
class _Plan:
    """The sampler's tables. Each of the F edges stands for all the arcs between two nodes."""

    move: splits.Program
    share: splits.Program
    arc: Int[Array, " F"]
    target: Int[Array, " F"]
    first_edge: Int[Array, " S+1"]
    step_limit: Int[Array, ""] | None
    num_arcs: int = jax.tree.static()


@promoting
def move_crowd(graph: Graph) -> Draw:
    """Count by moving all episodes at once.

    The cost follows the number of edges times the longest episode, so it grows only with the
    logarithm of the number of episodes.
    """
    xp, size = namespace(graph), len(graph.source)
    starts = run_starts(graph.source, graph.target)
    share, weight = splits.multinomial(run_heads(starts), graph.probability)
    arc = possible(starts).astype("int32")
    source, target, weight = (lookup(x, arc) for x in (graph.source, graph.target, weight * starts))
    move, _ = splits.multinomial(run_heads(run_starts(source)), weight)
    # A node without an edge is never entered, so it may point anywhere.
    last = xp.full(graph.num_states + 1, len(arc) - 1, "int32")
    first_edge = scatter(last, source, xp.arange(len(arc)), "min")
    programs = splits.program(move, len(arc), 1), splits.program(share, size, 1)
    plan = _Plan(*programs, arc, target, first_edge, graph.step_limit, size)
    return jax.tree_util.Partial(_draw, plan)


@batch_last
def _draw(plan: _Plan, items: tuple[Word, Int[Array, " D"]]) -> tuple[Array, Array]:
    plan, (streams, num_episodes) = jax.lax.optimization_barrier(plan), items

    def empty(size: int) -> Array:
        return jnp.zeros((size, len(num_episodes)), num_episodes.dtype)

    def advance(carry: tuple) -> tuple:
        turn, walkers, used, steps = carry
        waiting = scatter(empty(len(used)), plan.first_edge, walkers)
        moved, _ = splits.run(plan.move, bits.split(streams, turn + 1), waiting)
        steps += walkers.sum(axis=0, dtype=steps.dtype)
        going = steps < draws.count_limit()
        if plan.step_limit is not None:
            going &= turn < plan.step_limit
        walkers = scatter(empty(len(walkers)), plan.target, moved).at[-1].set(0)
        return turn + 1, jnp.where(going[None], walkers, 0), used + moved, steps

    walkers = empty(len(plan.first_edge)).at[-1].set(num_episodes)
    start = (
        jnp.int32(0),
        walkers,
        empty(len(plan.arc)),
        jnp.zeros(len(num_episodes), draws.real_dtype()),
    )
    _, _, used, steps = jax.lax.while_loop(lambda carry: anywhere(carry[1] > 0), advance, start)
    arcs = scatter(empty(plan.num_arcs), plan.arc, used)
    return splits.run(plan.share, bits.split(streams, 0), arcs)[0], steps < draws.count_limit()
