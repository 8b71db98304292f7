"""Turns the arcs that a sampler took into `Counts`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxoff.data.counts import Counts, Tally
from jaxoff.data.layout import Layout
from jaxoff.runtime import Array, anywhere, lookup, scatter
from jaxoff.sampling.episodes import Paths, events
from jaxoff.sampling.graph import Legend

_SLOTS_PER_KEY = 4
_ODD = np.uint32(0x9E3779B1)  # Its powers are the factors of the hashes.


def tally_arcs(legend: Legend, arcs: Int[Array, " E"], valid: Bool[Array, ""]) -> Counts:
    """Convert the number of times that each arc was taken into counts on the model's cells."""
    legend = jax.lax.optimization_barrier(legend)
    layout, shape, size = legend.layout, legend.reward.shape, legend.reward.size
    padded = jnp.append(arcs, jnp.zeros(1, arcs.dtype))
    shown, hidden, starts = (lookup(padded, x) for x in jnp.split(legend.arc, [size, 2 * size]))
    cells = Tally.of(shown.reshape(shape), legend.reward)
    if legend.twin is not None:
        cells = cells.gathered(legend.twin, shape)
    stopped = Tally.of(hidden.reshape(shape), legend.reward).pooled(
        layout.per_pair, layout.per_cell
    )
    return Counts(layout, cells, stopped, _none_like(stopped), starts, valid)


def arc_counts(legend: Legend, paths: Paths) -> Int[Array, " E"]:
    """Count how often the paths take each arc."""
    arcs = jnp.concatenate([paths.steps, paths.starts])
    return scatter(jnp.zeros(len(legend.event) + 1, int), arcs, 1)[:-1]


def is_sparse(legend: Legend, capacity: float) -> bool:
    """Tell whether giving each step its own cell is much cheaper than using the model's cells."""
    return 2 * (legend.layout.available.size + 4 * capacity) < legend.reward.size


def tally_paths(legend: Legend, paths: Paths) -> Counts:
    """Count paths: on the model's cells or, if they are few, on one cell for each step."""
    valid = paths.valid & ~paths.overflow
    if not is_sparse(legend, len(paths.steps)):
        return tally_arcs(legend, arc_counts(legend, paths), valid)
    legend = jax.lax.optimization_barrier(legend)
    model, size, pairs = legend.layout, legend.reward.size, legend.layout.available.size
    event, position = events(legend, paths.steps), jnp.arange(len(paths.steps), dtype=jnp.int32)
    # Padding counts for nothing, and is spread over the states: sums into one place are slow.
    spread = position % model.num_states * (model.num_actions * legend.reward.shape[1])
    cell = jnp.where(event < 2 * size, event % size, spread)
    reward, layout = lookup(legend.reward.ravel(), cell), _own_layout(model, cell)
    shown, hidden = event < size, (event >= size) & (event < 2 * size)

    # Steps with equal outcomes are all counted in the cell of the first of them.
    outcome = cell if legend.twin is None else lookup(legend.twin.ravel(), cell)
    first = pairs + _first_equal(outcome, shown)
    cells = Tally.of(shown.astype(int), reward).gathered(first, layout.next_state.shape)
    stopped = Tally.of(hidden.astype(int), reward).gathered(layout.spill, model.available.shape)
    starts = scatter(jnp.zeros(model.num_states, int), events(legend, paths.starts) - 2 * size, 1)
    return Counts(layout, cells, stopped, _none_like(stopped), starts, valid)


def _first_equal(keys: Int[Array, " T"], wanted: Bool[Array, " T"]) -> Int[Array, " T"]:
    """Give each wanted key the position of the first wanted one that equals it; the rest, theirs.

    The keys are hashed, so the cost does not depend on their range. Of those that share a slot, the
    first and its equals are settled, and the others try again with another hash.
    """
    position = jnp.arange(len(keys), dtype=jnp.int32)
    bits = min((_SLOTS_PER_KEY * len(keys)).bit_length(), 30)

    def settle(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, waiting, factor = carry
        slot = (keys.astype(np.uint32) * factor >> 32 - bits).astype(np.int32)
        table = jnp.full(2**bits, len(keys) - 1, np.int32)
        table = table.at[jnp.where(waiting, slot, 2**bits)].min(position, mode="drop")
        winner = lookup(table, slot)
        settled = waiting & (lookup(keys, winner) == keys)
        return jnp.where(settled, winner, first), waiting & ~settled, factor * _ODD

    return jax.lax.while_loop(lambda carry: anywhere(carry[1]), settle, (position, wanted, _ODD))[0]


def _own_layout(model: Layout, cell: Int[Array, " T"]) -> Layout:
    """Return empty rows for the pairs, followed by a row for each of these cells."""
    state = jnp.arange(model.available.size, dtype=jnp.int32) // model.num_actions
    next_state = jnp.concatenate([state, lookup(model.next_state.ravel(), cell)])
    terminated = jnp.pad(lookup(model.terminated.ravel(), cell), (len(state), 0))
    pair = lookup(model.pair, cell // model.next_state.shape[1])
    return Layout(next_state[:, None], terminated[:, None], pair, model.available)


def _none_like(tally: Tally) -> Tally:
    return Tally.of(jnp.zeros_like(tally.count), jnp.zeros_like(tally.sum))
