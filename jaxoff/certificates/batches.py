"""Deals the data into batches, so that the bets on each can be chosen from those before it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from jaxoff.certificates.question import Question
from jaxoff.data.counts import Counts, Tally, merge, merge_cells
from jaxoff.data.digests import fingerprint
from jaxoff.data.episodes import Episodes, pairs
from jaxoff.runtime import Array, cast, concrete, fetched, lookup, namespace, scatter

# The share of the data before each batch but the first. Batches start small, since early bets know
# little, and end very small, since no later bet can make up for the last one's luck.
CUTS = 1 / (1 + np.exp(-np.linspace(-4.5, 7, 31)))
SHARES = np.diff(CUTS, prepend=0, append=1)
# A log in time order is bet on as if it had the largest of these numbers of steps that it reaches.
LENGTHS = np.ceil(2 ** (np.arange(62) / 2)).astype(np.int32)
_MOST_UNROLLED = 2**22  # The most that the pairs times the squared horizon may be, to bound time.


class Schedule(NamedTuple):
    """The batch of each step and of each start. Those in batch `len(SHARES)` are left out."""

    steps: Int[Array, " T"]
    starts: Int[Array, " N"]


class Batches(NamedTuple):
    """The data as N groups of like steps, each in one of B batches.

    Attributes:
        bin: An index into the counts' cells, then each pair's censored steps, then each state's
            starts. One past the last leaves the group out.
        batch: The group's batch.
        tally: Its number of steps, and their rewards.
        shares: The share of the data that was planned for each batch.
    """

    bin: Int[Array, " N"]
    batch: Int[Array, " N"]
    tally: Tally
    shares: Float[Array, " B"]


def at_random(key: PRNGKeyArray, episodes: Episodes) -> Schedule:
    """Deal each episode at random, by the key and the log's content but not its order."""
    order, digest = fingerprint(episodes)
    key = jax.random.fold_in(jax.random.fold_in(key, digest[0]), digest[1])
    tosses = fetched(jax.random.bits(key, order.shape, np.uint32))
    xp = namespace(tosses, episodes)
    drawn = xp.searchsorted((CUTS * 2**32).astype(np.uint32), tosses)
    batch = scatter(np.zeros(order.shape, np.int32), order, drawn, "set")
    return Schedule(lookup(xp.append(batch, 0), episodes.episode), batch)


def in_time(episodes: Episodes) -> Schedule:
    """Deal the steps in the order that the log lists them, and each start with its first step."""
    xp, boundaries = namespace(episodes), fetched(episodes.boundaries)
    plan = xp.searchsorted(LENGTHS, boundaries[-1], "right").clip(min=1) - 1
    cuts = lookup(np.ceil(np.outer(LENGTHS, np.append(CUTS, 1))).astype(np.int32), plan)
    positions = np.arange(episodes.capacity, dtype=np.int32), boundaries[:-1]
    return Schedule(*(xp.searchsorted(cuts, x, "right") for x in positions))


def of_episodes(
    episodes: Episodes, counts: Counts, cell: Int[Array, " T"], schedule: Schedule
) -> Batches:
    """Make a group of each step and each start, given what `count_cells` returns."""
    episodes, schedule = fetched((episodes, schedule))
    xp, first = namespace(episodes, counts, cell, schedule), episodes.initial_state
    cells, hidden = counts.layout.next_state.size, episodes.available.size
    none = cells + hidden + episodes.num_states
    steps = xp.where(cell < cells, cell, xp.where(episodes.censored, cells + pairs(episodes), none))
    bins = xp.append(steps, xp.where(first < 0, none, cells + hidden + first))
    batch, reward = xp.append(*schedule), xp.pad(episodes.reward, (0, len(first)))
    tally = Tally.of(xp.ones(len(bins), np.int32), reward)
    return Batches(xp.where(batch < len(SHARES), bins, none), batch, tally, SHARES)


def of_counts(
    parts: Sequence[Counts], shares: Float[Array, " B"], capacity: int | None
) -> tuple[Counts, Batches]:
    """Merge the batches' counts, and make a group of each of their bins."""
    if concrete(parts):  # A simulator's counts have a cell for all that could happen.
        parts = [merge(x) for x in parts]
    whole, cell = merge_cells(tuple(parts), capacity)
    xp, layout = namespace(whole), whole.layout

    def joined(*arrays: Array) -> Array:
        return xp.concatenate([x.ravel() for x in arrays])

    others = layout.next_state.size + np.arange(layout.available.size + whole.num_states)
    bins = joined(xp.where(cell < others[0], cell, others[-1] + 1), *[others] * len(parts))
    sizes = [x.cells.count.size for x in parts] + [len(others)] * len(parts)
    batch = np.repeat(np.tile(np.arange(len(parts)), 2), sizes)
    later = [y for x in parts for y in (x.censored, starts_of(x))]
    tally = jax.tree.map(joined, *(x.cells for x in parts), *later)
    return whole, Batches(bins, batch, tally, shares)


def starts_of(counts: Counts) -> Tally:
    """Tally the starts as steps that pay nothing."""
    return Tally.of(counts.starts, np.zeros(counts.num_states, counts.cells.sum.dtype))


def unrolled(
    episodes: Episodes, questions: Sequence[Question]
) -> tuple[Episodes, tuple[Question, ...]] | None:
    """Remove a horizon by putting the step into the state, unless that takes too much work.

    A longer episode starts again at step 0 whenever it reaches the horizon.
    """
    episodes, horizon = fetched(episodes), questions[0].horizon
    assert horizon is not None
    xp, states = namespace(episodes, questions), episodes.num_states
    longest = int(episodes.lengths.max(initial=0)) if concrete(episodes) else episodes.capacity
    layers = min(horizon, longest + 1)
    if layers**2 * episodes.available.size > _MOST_UNROLLED:
        return None
    step = xp.where(episodes.mask, episodes.step, 0) % layers
    last = episodes.mask & (step == layers - 1)
    following = xp.where(
        last | (episodes.next_state < 0), -1, episodes.next_state + (step + 1) * states
    )
    episodes = dataclasses.replace(
        episodes,
        state=cast(episodes.state + step * states, np.int32),
        next_state=cast(following, np.int32),
        terminated=episodes.terminated | (last & ~episodes.stopped),
        available=xp.tile(episodes.available, (layers, 1)),
    )

    def repeated(x: Question) -> Question:
        initial = None if x.initial is None else xp.pad(x.initial, (0, (layers - 1) * states))
        policy, num_pairs = xp.tile(x.policy, (layers, 1)), x.num_pairs * horizon
        return dataclasses.replace(
            x, policy=policy, initial=initial, num_pairs=num_pairs, horizon=None
        )

    return episodes, tuple(map(repeated, questions))
