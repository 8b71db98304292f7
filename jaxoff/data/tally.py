"""Turns episodes into counts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxoff.data import checks
from jaxoff.data.counts import Counts, Tally
from jaxoff.data.episodes import Episodes, check_episodes
from jaxoff.data.layout import Layout, lay_out, lay_out_in_blocks, num_outcomes
from jaxoff.runtime import (
    Array,
    ArrayLike,
    cast,
    concrete,
    divide,
    lookup,
    namespace,
    promoting,
    scatter,
)
from jaxoff.runtime.distinct import blocks


@promoting
def count(episodes: Episodes, *, capacity: int | None = None) -> Counts:
    """Tally episodes by state, action, successor and termination.

    Args:
        episodes: The steps. A terminating one that shows no successor counts as staying put.
        capacity: Room for this many different outcomes, which fixes the shapes. By default,
            what concrete episodes need, and for traced ones the most that they could need.

    >>> mdp = jo.envs.figure_one(0.5)
    >>> episodes = jo.sample_episodes(jax.random.key(0), mdp, [0, 0], 10)
    >>> int(jo.count(episodes).to_dense()[0, 0, 1])
    10
    """
    return count_cells(episodes, capacity)[0]


def count_cells(episodes: Episodes, capacity: int | None = None) -> tuple[Counts, Int[Array, " T"]]:
    """Return the counts, and each step's flat cell, which is R * K if its outcome is unknown."""
    valid = check_episodes(episodes)
    if concrete(episodes):
        episodes = jax.tree.map(np.asarray, episodes)
    counts, cell = count_steps(episodes, _mask(episodes), capacity)
    return dataclasses.replace(counts, valid=valid & counts.valid), cell


def find_cells(episodes: Episodes) -> tuple[Layout, Int[Array, " T"]]:
    """Return a layout and each step's cell in it, so that compiled code can call `recount`."""
    # Where full width takes little more room than the steps, it saves a sort.
    full = num_outcomes(episodes.available)
    counts, cell = count_cells(episodes, full if full <= 4 * episodes.capacity else None)
    return counts.layout, cell


def _mask(episodes: Episodes) -> Bool[Array, " T"]:
    if not concrete(episodes):
        return episodes.mask
    mask = np.ones(episodes.capacity, bool)
    mask[episodes.boundaries[-1] :] = False
    return mask


def count_steps(
    steps: Episodes, used: Bool[Array, " T"], capacity: int | None
) -> tuple[Counts, Int[Array, " T"]]:
    """Tally the `used` steps, whatever the episodes' boundaries."""
    xp, available = namespace(steps, used), steps.available
    censored = used & (steps.next_state < 0) & ~steps.terminated & ~steps.stopped

    def outcomes(rows: slice) -> tuple[Array, Array, Array]:
        shown = used[rows] & ~steps.stopped[rows] & ~censored[rows]
        next_state = steps.next_state[rows]
        next_state = xp.where(next_state < 0, steps.state[rows], next_state)
        return (
            xp.where(shown, _pair(steps, rows), available.size),
            next_state,
            steps.terminated[rows],
        )

    if xp is np and capacity is None:
        layout, cell, fits = lay_out_in_blocks(outcomes, steps.capacity, available)
    else:
        layout, cell, fits = lay_out(*outcomes(slice(None)), available, capacity)

    def by_pair(kind: Bool[Array, " T"]) -> Tally:
        rows = np.flatnonzero(kind) if xp is np else slice(None)
        index = xp.where(kind[rows], _pair(steps, rows), available.size)
        return _tally(steps.reward[rows], index, available.shape)

    cells, first = _tally(steps.reward, cell, layout.next_state.shape), steps.initial_state
    starts = scatter(xp.zeros(len(available), cells.count.dtype), xp.maximum(first, 0), first >= 0)
    hidden = by_pair(steps.stopped & used), by_pair(censored)
    return Counts(layout, cells, *hidden, starts, fits), cell


def recount(
    episodes: Episodes,
    layout: Layout,
    cell: Int[Array, " T"],
    weight: Shaped[Array, " N"],
    step_weight: ArrayLike = 1,
) -> Counts:
    """Tally episodes again on a known layout, counting each one `weight` times.

    A boolean weight selects a subset of the episodes. `step_weight` also multiplies each step's
    count, but not the counts of start states.
    """
    xp = namespace(episodes, layout, cell, weight, step_weight)
    if xp is np:
        episodes, cell, weight = jax.device_get((episodes, cell, weight))
    weight = cast(weight, np.int64) if weight.dtype == bool else weight
    each = lookup(xp.pad(weight, (0, 1)), episodes.episode) * step_weight

    def tally(kind: Bool[Array, " T"], by_cell: bool) -> Tally:
        rows = np.flatnonzero(kind & (each != 0)) if xp is np else slice(None)
        steps = Tally.of(each[rows], episodes.reward[rows])
        if by_cell:
            return steps.gathered(cell[rows], layout.next_state.shape)
        index = xp.where(kind[rows], _pair(episodes, rows), layout.available.size)
        return steps.gathered(index, layout.available.shape)

    hidden, first = (cell >= layout.next_state.size) & _mask(episodes), episodes.initial_state
    stopped, censored = (tally(hidden & x, False) for x in (episodes.stopped, ~episodes.stopped))
    nothing = xp.zeros(layout.num_states, weight.dtype)
    starts = scatter(nothing, xp.maximum(first, 0), weight * (first >= 0))
    return Counts(layout, tally(~hidden, True), stopped, censored, starts, episodes.valid)


def _pair(steps: Episodes, rows: Any) -> Int[Array, " U"]:
    return cast(steps.state[rows], np.int32) * steps.num_actions + steps.action[rows]


def _tally(reward: Float[Array, " T"], index: Int[Array, " T"], shape: tuple[int, ...]) -> Tally:
    """Tally steps by flat `index`; one past the last bin is left out."""
    if concrete(reward, index):
        return _tally_in_blocks(np.asarray(reward), np.asarray(index), shape)
    tally = Tally.of(jnp.ones(len(index), int), jnp.asarray(reward)).gathered(index, shape)
    if tally.sum.dtype == np.float64:
        return tally
    number = jnp.pad(tally.count.ravel(), (0, 1)).astype(tally.sum.dtype)

    # Adding 0.1 a million times in float32 is 1% off. So a rough mean is found first, and then the
    # deviations from it are summed, which is accurate.
    def summed(terms: Array) -> Array:
        mean = jax.lax.stop_gradient(divide(scatter(jnp.zeros_like(number), index, terms), number))
        mean = jax.lax.reduce_precision(mean, 8, 7)  # Few bits keep sums of whole numbers exact.
        rest = scatter(jnp.zeros_like(mean), index, terms - lookup(mean, index))
        # XLA would otherwise add each deviation straight to the large total.
        return mean * number + jax.lax.optimization_barrier(rest)

    total = summed(reward)
    spread = summed((reward - lookup(divide(total, number), index)) ** 2)
    total, spread = (x[:-1].reshape(shape) for x in (total, spread))
    return dataclasses.replace(tally, sum=total, spread=spread)


def _tally_in_blocks(reward: np.ndarray, index: np.ndarray, shape: tuple[int, ...]) -> Tally:
    size = int(np.prod(shape)) + 1
    number, total, spread = np.zeros(size, np.int64), np.zeros(size), np.zeros(size)
    least, most = np.full(size, np.inf), np.full(size, -np.inf)
    for block in blocks(len(index)):
        at, paid = index[block].astype(np.intp), reward[block].astype(np.float64, copy=False)
        np.add.at(number, at, 1)
        np.add.at(total, at, paid)
        np.minimum.at(least, at, paid)
        np.maximum.at(most, at, paid)
    if (least < most).any():  # Most simulated rewards are the same throughout a bin.
        mean = divide(total, number)
        for block in blocks(len(index)):
            at = index[block].astype(np.intp)
            np.add.at(spread, at, (reward[block] - mean.take(at, mode="wrap")) ** 2)
    dtype = checks.float_dtype(reward)
    summary = (x.astype(dtype, copy=False) for x in (total, spread, least, most))
    return Tally(*(x[:-1].reshape(shape) for x in (number, *summary)))
