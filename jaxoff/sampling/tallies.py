"""Reads what a sampler drew on a graph as counts in the model."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Int

from jaxoff.data.arrays import Array, lookup, scatter
from jaxoff.data.counts import Counts, Tally
from jaxoff.data.layout import Layout
from jaxoff.sampling.graph import Legend
from jaxoff.sampling.paths import Paths


def tally_arcs(legend: Legend, arcs: Int[Array, " E"], valid: Bool[Array, ""]) -> Counts:
    """Read the count of each arc as counts on the model's cells."""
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


def is_sparse(legend: Legend, capacity: float) -> bool:
    """Tell whether so few steps are much cheaper on cells of their own than on the model's."""
    return 2 * (legend.layout.available.size + 4 * capacity) < legend.reward.size


def tally_paths(legend: Legend, paths: Paths) -> Counts:
    """Count paths: on the model's cells or, if they are few, on one cell for each step."""
    valid, rest = paths.valid & ~paths.overflow, len(legend.event)
    if not is_sparse(legend, len(paths.steps)):
        arcs = scatter(jnp.zeros(rest + 1, int), jnp.concatenate([paths.steps, paths.starts]), 1)
        return tally_arcs(legend, arcs[:-1], valid)
    legend = jax.lax.optimization_barrier(legend)
    model, size, pairs = legend.layout, legend.reward.size, legend.layout.available.size

    def events(arcs: Array) -> Array:
        return jnp.where(arcs < rest, lookup(legend.event, jnp.minimum(arcs, rest - 1)), 2 * size)

    event, position = events(paths.steps), jnp.arange(len(paths.steps), dtype=jnp.int32)
    cell = event % size
    steps = Tally.of((event < 2 * size).astype(int), lookup(legend.reward.ravel(), cell))
    layout = _own_layout(model, cell)

    # The first step with an outcome collects the others.
    arc = paths.steps
    if legend.twin is not None:
        arc = jnp.where(event < size, lookup(legend.arc, lookup(legend.twin.ravel(), cell)), rest)
    first = lookup(scatter(jnp.full(rest + 1, len(cell), jnp.int32), arc, position, "min"), arc)
    cells = steps.gathered(
        pairs + jnp.where(event < size, first, len(cell)), layout.next_state.shape
    )
    stopped = steps.gathered(jnp.where(event < size, pairs, layout.spill), model.available.shape)
    starts = scatter(jnp.zeros(model.num_states, int), events(paths.starts) - 2 * size, 1)
    return Counts(layout, cells, stopped, _none_like(stopped), starts, valid)


def _own_layout(model: Layout, cell: Int[Array, " T"]) -> Layout:
    """Return empty rows for the pairs, followed by a row for each of these cells."""
    state = jnp.arange(model.available.size, dtype=jnp.int32) // model.num_actions
    next_state = jnp.concatenate([state, lookup(model.next_state.ravel(), cell)])
    terminated = jnp.pad(lookup(model.terminated.ravel(), cell), (len(state), 0))
    pair = lookup(model.pair, cell // model.next_state.shape[1])
    return Layout(next_state[:, None], terminated[:, None], pair, model.available)


def _none_like(tally: Tally) -> Tally:
    return Tally.of(jnp.zeros_like(tally.count), jnp.zeros_like(tally.sum))
