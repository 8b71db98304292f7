"""Samples by simulating every step, with the alias method.

Several *lanes* run in parallel. Each takes one arc per turn, and starts its next episode without
waiting for the others.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, UInt32

from jaxoff.runtime import Array, anywhere, cast, lookup, namespace, promoting, pytree, scatter
from jaxoff.runtime.batching import batch_last
from jaxoff.runtime.memo import remembering
from jaxoff.runtime.tuning import tuning
from jaxoff.sampling import bits
from jaxoff.sampling.alias import alias_tables
from jaxoff.sampling.bits import Word
from jaxoff.sampling.draws import whole_dtype
from jaxoff.sampling.graph import Draw, Graph, Request

T = TypeVar("T")
MAX_STEPS = 2**31 - 2**24  # A walk counts in int32, which halves the memory that it touches.
_TURNS = 32


@pytree
class Tables:
    """The tables of a walk. A turn looks up only two words, since gathers are most of its cost.

    A lane that has no episode running rests on an extra arc, E, which is followed by the start
    arcs.

    Attributes:
        follow: The first of the arcs that can follow each arc, and their number.
        choice: Each arc's alias threshold. The low bits hold the position of its alias among the
            arcs that leave the same node.
        alias_bits: The mask of those bits.
        first_start: The arcs before this one are steps.
        lanes: How many lanes count one dataset's steps.
    """

    follow: bits.Packed
    choice: bits.Packed
    alias_bits: UInt32[Array, ""]
    first_start: Int[Array, ""]
    step_limit: Int[Array, ""] | None
    lanes: int = jax.tree.static()

    @property
    def rest(self) -> int:
        return len(jax.tree.leaves(self.choice)[0])

    def is_start(self, arc: Int[Array, "*lanes"]) -> Bool[Array, "*lanes"]:
        return (arc >= self.first_start) & (arc < self.rest)

    def is_step(self, arc: Int[Array, "*lanes"]) -> Bool[Array, "*lanes"]:
        return arc < self.first_start


class _Lanes(NamedTuple):
    arc: Array
    age: Array | None
    remaining: Array


@promoting
def walk(graph: Graph) -> Draw:
    """Count by walking every step. The cost is proportional to the number of episodes."""
    return jax.tree_util.Partial(_draw, tables(graph))


def tables(graph: Graph) -> Tables:
    """Prepare a graph for walking."""
    xp = namespace(graph)
    size = scatter(xp.zeros(graph.num_states + 1, np.int32), graph.source, 1)
    first = xp.cumsum(size, dtype=np.int32) - size
    target = xp.append(graph.target, np.int32(graph.num_states))
    follow = Word(*(cast(lookup(x, target), np.uint32) for x in (first, size)))

    threshold, alias = alias_tables(graph.source, graph.probability)
    alias = xp.where(threshold < 1, alias, np.arange(len(alias), dtype=np.int32))
    place = cast(alias - lookup(first, graph.source), np.uint32)
    masks = (2 ** np.arange(32) - 1).astype(np.uint32)
    mask = lookup(masks, (masks < place.max()).sum())
    choice = bits.from_fraction(xp.where(threshold < 1, threshold, 0))
    choice = choice._replace(low=choice.low & ~mask | place)
    # Small models get their parallelism from a batch of datasets. Large ones are not batched, so
    # they need several lanes for each dataset.
    lanes = max(min((len(alias) + 1) // 1024, 64), tuning().lanes[0])
    words = bits.packed(follow), bits.packed(choice)
    return Tables(*words, mask, first[-1], graph.step_limit, lanes)


@remembering
def tables_for(request: Request) -> Tables:
    """Prepare a request's graph for walking, or return the tables that it was last given."""
    return tables(request.graph)


def lanes_of(
    stream: Word, num_episodes: Int[Array, " D"], lanes: int
) -> tuple[Word, Int[Array, " lanes*D"]]:
    """Share each dataset's episodes between lanes; return their streams and quotas."""
    lane = jnp.arange(lanes)[:, None]
    quota = num_episodes[None] // lanes + (lane < num_episodes[None] % lanes)
    return bits.substreams(stream, lanes).flat(), quota.astype(jnp.int32).ravel()


def fold(
    table: Tables,
    streams: Word,
    quota: Int[Array, " L"],
    max_turns: int,
    visit: Callable[[T, Int[Array, "turns L"]], T],
    start: T,
) -> tuple[T, Bool[Array, " L"]]:
    """Walk each lane's quota of episodes, showing `visit` the arcs a block of turns at a time.

    The same streams give the same walk. The flags tell which lanes finished in time.
    """
    table, rest = jax.lax.optimization_barrier(table), table.rest

    # Random bits and visits stay out of the inner loop, which XLA can then compile as a whole.
    def block(carry: tuple[Array, Word, _Lanes, T]) -> tuple[Array, Word, _Lanes, T]:
        count, state, lanes, result = carry
        random = bits.packed(bits.substreams(state, _TURNS))
        move = functools.partial(_move, table)
        lanes, arcs = jax.lax.scan(move, lanes, random, unroll=tuning().unroll)
        return count + 1, bits.advance(state, _TURNS), lanes, visit(result, arcs)

    def busy(lanes: _Lanes) -> Array:
        return (lanes.arc < rest) | (lanes.remaining > 0)

    def going(carry: tuple[Array, Word, _Lanes, T]) -> Array:
        return anywhere(busy(carry[2])) & (carry[0] < max_turns // _TURNS)

    age = None if table.step_limit is None else 0 * quota
    lanes = _Lanes(jnp.full_like(quota, rest), age, quota)
    _, _, lanes, result = jax.lax.while_loop(going, block, (0, streams, lanes, start))
    return result, ~busy(lanes)


def _move(table: Tables, lanes: _Lanes, random: bits.Packed) -> tuple[_Lanes, Int[Array, " L"]]:
    rest, arc, age = table.rest, lanes.arc, lanes.age
    if age is not None:
        arc = jnp.where(age >= table.step_limit, rest, arc)
    first, size = bits.halves(jax.tree.map(lambda x: lookup(x, arc), table.follow))
    offset, fraction = bits.scaled(random, size)
    choice = jax.tree.map(lambda x: lookup(x, jnp.int32(first + offset)), table.choice)
    keep = bits.below(fraction, choice, table.alias_bits)
    alias = bits.halves(choice)[1] & table.alias_bits.astype(first.dtype)
    arc = jnp.int32(first + jnp.where(keep, offset, alias))
    arc = jnp.where(table.is_step(arc) | (lanes.remaining > 0), arc, rest)
    if age is not None:
        age = jnp.where(table.is_step(arc), age + 1, 0)
    return _Lanes(arc, age, lanes.remaining - table.is_start(arc)), arc


@batch_last
def _draw(table: Tables, items: tuple[Word, Int[Array, " D"]]) -> tuple[Array, Array]:
    size, batch, lanes = table.rest + 1, len(items[1]), table.lanes
    if size * batch >= 2**31:
        raise ValueError(f"{batch:,} datasets of {size:,} counts are too many for one batch")
    first = jnp.repeat(jnp.arange(batch, dtype=jnp.int32) * size, lanes)

    def visit(counts: Array, arcs: Array) -> Array:
        # Resting lanes write nowhere: on a GPU, the writes are most of a walk's cost.
        place = jnp.where(arcs < table.rest, arcs + first[None], len(counts))
        return counts.at[place.ravel()].add(1, mode="drop", wrap_negative_indices=False)

    # A dataset's lanes are put side by side, so that neighbours write to nearby counts.
    shares = lanes_of(items[0], jnp.minimum(items[1], MAX_STEPS), lanes)
    streams, quota = jax.tree.map(lambda x: x.reshape(lanes, batch).T.ravel(), shares)
    empty = jnp.zeros(batch * size, jnp.int32)
    counts, finished = fold(table, streams, quota, MAX_STEPS // lanes, visit, empty)
    fits = finished.reshape(batch, lanes).all(axis=1) & (items[1] < MAX_STEPS)
    return counts.reshape(batch, size)[:, :-1].astype(whole_dtype()).T, fits
