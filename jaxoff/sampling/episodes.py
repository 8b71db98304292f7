"""Samples whole episodes. The walk runs twice: to measure each episode, and then to record it."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.episodes import Episodes
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, concrete, kernel, lookup, promoting, pytree, scatter
from jaxoff.runtime.batching import batch_last
from jaxoff.runtime.tuning import rounded_up, tuning
from jaxoff.sampling import bits, walking
from jaxoff.sampling.graph import Legend, Request, read_request

MAX_CAPACITY = 2**29  # About 16 GB of steps in float64.
_EPISODES_PER_LANE = 64


@pytree
class Paths:
    """Episodes as sequences of a graph's arcs.

    The steps are padded with E, the number of arcs. `valid` does not take `overflow` into account.
    """

    steps: Int[Array, " T"]
    starts: Int[Array, " N"]
    boundaries: Int[Array, " N+1"]
    valid: Bool[Array, ""]

    def first(self, num_episodes: int, capacity: int, padding: int) -> "Paths":
        """Return the leading episodes, in a capacity no larger than the present one."""
        boundaries = self.boundaries[: num_episodes + 1]
        steps = jnp.where(jnp.arange(capacity) < boundaries[-1], self.steps[:capacity], padding)
        return Paths(steps, self.starts[:num_episodes], boundaries, self.valid)

    @property
    def overflow(self) -> Bool[Array, ""]:
        return self.boundaries[-1] > len(self.steps)


@promoting
def sample_episodes(
    key: PRNGKeyArray,
    mdp: MDP,
    behavior: ArrayLike,
    num_episodes: int,
    capacity: int | None = None,
    *,
    step_limit: int | None = None,
    discount_stops: bool = True,
) -> Episodes:
    """Draw whole episodes. By default each step stops its episode with probability 1 - discount.

    Args:
        key: A JAX random key.
        mdp: The model.
        behavior: The policy that acts: [S, A] probabilities or [S] actions.
        num_episodes: How many episodes.
        capacity: The length of the step arrays; `overflow` is set if more steps came. By
            default the arrays fit exactly, or under `jit` have ample room, which for a traced
            model needs `step_limit` or a concrete discount below 1.
        step_limit: Cut each episode off after this many steps.
        discount_stops: If False, episodes run until they terminate or meet the step limit, as
            in a real log, and the discount applies only afterwards.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(0.5), [0, 0], 3)
    >>> int(episodes.terminated.sum()), episodes.num_episodes
    (3, 3)
    """
    request = read_request(mdp, behavior, step_limit, discount_stops=discount_stops)
    num_episodes = checks.whole_number("num_episodes", num_episodes, 1)
    bits.check_key(key)
    room = checked_capacity(request, num_episodes, capacity)
    tables = walking.tables_for(request)
    episodes = _sample(key, tables, request.legend, request.valid, num_episodes, room)
    if capacity is None and concrete(episodes):
        if episodes.overflow:
            room = checked_capacity(request, num_episodes, 4 * room)
            episodes = _sample(key, tables, request.legend, request.valid, num_episodes, room)
        return _trimmed(episodes)
    return episodes


@kernel("num_episodes", "capacity")
def _sample(
    key: PRNGKeyArray,
    tables: walking.Tables,
    legend: Legend,
    valid: Array,
    num_episodes: int,
    capacity: int,
) -> Episodes:
    return as_episodes(legend, draw_paths(key, tables, valid, num_episodes, capacity))


def _trimmed(episodes: Episodes) -> Episodes:
    # Slicing in NumPy avoids compiling a slice for every new length.
    size = int(np.asarray(episodes.boundaries)[-1])
    names = ("state", "action", "reward", "next_state", "terminated", "stopped")
    steps = {name: getattr(episodes, name) for name in (*names, "behavior_probability")}
    cut = {name: jax.device_put(np.asarray(x)[:size]) for name, x in steps.items()}
    return dataclasses.replace(episodes, **cut)


def checked_capacity(request: Request, num_episodes: int, capacity: int | None) -> int:
    """Return the capacity to sample with, or refuse one beyond the limit."""
    if capacity is None:
        return within_limit(ample_capacity(request, num_episodes), num_episodes)
    return within_limit(checks.whole_number("capacity", capacity, 1), num_episodes)


def within_limit(room: int, num_episodes: int) -> int:
    """Return a capacity, unless it is beyond the limit."""
    if max(room, num_episodes) > MAX_CAPACITY:
        raise ValueError(
            f"{num_episodes:.3g} episodes need room for {max(room, num_episodes):.3g} steps, and "
            f"the limit is {MAX_CAPACITY:.3g}; sample_counts has no such limit"
        )
    return room


def ample_capacity(request: Request, num_episodes: int) -> int:
    """Return a number of steps that the episodes exceed with probability below 1e-12."""
    return ample_steps(*request.lengths, request.step_limit, num_episodes)


def ample_steps(mean: float, longest: float, step_limit: int | None, num_episodes: int) -> int:
    """Compute `ample_capacity` from `Request.lengths`.

    If no state's mean remaining length exceeds H, a length's j-th moment is at most
    j! x mean x H**(j - 1), so Bernstein's inequality applies. The result is rounded up to one of
    a few sizes, so that similar requests share their compiled code.
    """
    if not math.isfinite(longest):
        raise ValueError("the length of these episodes is not known in advance; pass capacity")
    level = math.log(1e12)
    steps = num_episodes * mean + 2 * math.sqrt(num_episodes * mean * longest * level)
    steps += longest * level + 1
    limit = math.inf if step_limit is None else step_limit * num_episodes
    return int(min(rounded_up(math.ceil(steps)), limit))


def draw_paths(
    key: PRNGKeyArray, tables: walking.Tables, valid: Array, num_episodes: int, capacity: int
) -> Paths:
    """Walk episodes, and lay their arcs end to end."""
    paths = _walk_twice(num_episodes, capacity)(tables, (bits.seed(key), valid))
    return Paths(paths[0][:capacity], paths[0][capacity:-1], *paths[1:])


def _walk_twice(num_episodes: int, capacity: int) -> Callable:
    @batch_last
    def walk(tables: walking.Tables, items: tuple[bits.Word, Bool[Array, " D"]]) -> tuple:
        stream, valid = items
        lanes = min(max(num_episodes // _EPISODES_PER_LANE, 1), tuning().lanes[1])
        streams, quota = walking.lanes_of(stream, valid * num_episodes, lanes)
        run = functools.partial(walking.fold, tables, streams, quota, walking.MAX_STEPS // lanes)
        lengths, finished = run(lambda n, arcs: n + tables.is_step(arcs).sum(0, n.dtype), 0 * quota)
        lengths, quota, finished = (x.reshape(lanes, -1) for x in (lengths, quota, finished))
        offsets = [(jnp.cumsum(x, axis=0, dtype=jnp.int32) - x).ravel() for x in (lengths, quota)]
        arcs, boundaries = _write(run, tables, offsets, len(valid), num_episodes, capacity)
        boundaries = boundaries.at[-1].set(lengths.sum(0, jnp.int32))
        return arcs, boundaries, valid & finished.all(axis=0)

    return walk


def _write(
    run: Callable,
    tables: walking.Tables,
    offsets: list[Array],
    batch: int,
    num_episodes: int,
    capacity: int,
) -> tuple[Int[Array, "T+N+1 D"], Int[Array, "N+1 D"]]:
    """Record the steps' arcs followed by the starts' arcs, and the episodes' boundaries.

    Both arrays end in a spare entry, which takes the writes that are not needed.
    """
    size, dataset = (
        capacity + num_episodes + 1,
        jnp.arange(len(offsets[0]), dtype=jnp.int32) % batch,
    )
    if size * batch >= 2**31:
        raise ValueError(f"{batch:,} datasets of {capacity:,} steps are too many for one batch")

    def locate(position: list[Array], arc: Array) -> tuple[list[Array], tuple]:
        (step, episode), is_start, is_step = position, tables.is_start(arc), tables.is_step(arc)
        slot = jnp.where(is_start, episode, num_episodes)
        place = jnp.where(is_step & (step < capacity), step, capacity + slot)
        where = place + dataset * size, slot + dataset * (num_episodes + 1)
        return [step + is_step, episode + is_start], (*where, step)

    def visit(carry: tuple, block: Array) -> tuple:
        position, (place, slot, step) = jax.lax.scan(
            locate, carry[2], block, unroll=tuning().unroll
        )
        return (
            scatter(carry[0], place, block, "set"),
            scatter(carry[1], slot, step, "set"),
            position,
        )

    arcs = jnp.full(batch * size, tables.rest, jnp.int32)
    (arcs, boundaries, _), _ = run(
        visit, (arcs, jnp.zeros(batch * (num_episodes + 1), jnp.int32), offsets)
    )
    return arcs.reshape(batch, -1).T, boundaries.reshape(batch, -1).T


def as_episodes(legend: Legend, paths: Paths) -> Episodes:
    """Convert paths of arcs into the model's states, actions and rewards."""
    legend = jax.lax.optimization_barrier(legend)
    layout, size = legend.layout, legend.reward.size
    rest = len(legend.event)
    # The fields are worked out for each step or for each arc, whichever are fewer.
    few = len(paths.steps) < rest
    event = events(legend, paths.steps) if few else legend.event
    stopped, cell = event >= size, event % size
    pair = lookup(layout.pair, cell // legend.reward.shape[1])
    next_state = lookup(layout.next_state.ravel(), cell)
    ends = lookup(layout.terminated.ravel(), cell) | ~lookup(layout.available.any(1), next_state)

    def steps(field: Array, padding: float) -> Array:
        filler = jnp.full(1, padding, field.dtype)
        if few:
            return jnp.where(paths.steps < rest, field, filler)
        return lookup(jnp.append(field, filler), paths.steps)

    return Episodes(
        state=steps(pair // layout.num_actions, 0),
        action=steps(pair % layout.num_actions, 0),
        reward=steps(lookup(legend.reward.ravel(), cell), 0),
        next_state=steps(jnp.where(stopped, -1, next_state), -1),
        terminated=steps(~stopped & ends, False),
        stopped=steps(stopped, False),
        boundaries=jnp.minimum(paths.boundaries, len(paths.steps)),
        initial_state=jnp.where(paths.starts < rest, events(legend, paths.starts) - 2 * size, -1),
        available=layout.available,
        overflow=paths.overflow,
        valid=paths.valid & ~paths.overflow,
        behavior_probability=steps(lookup(legend.behavior.ravel(), pair), 1),
        exact_probabilities=True,
    )


def events(legend: Legend, arcs: Int[Array, " T"]) -> Int[Array, " T"]:
    """Return the events of arcs. Padding gets 2 C, the first event that is no step."""
    rest = len(legend.event)
    found = lookup(legend.event, jnp.minimum(arcs, rest - 1))
    return jnp.where(arcs < rest, found, 2 * legend.reward.size)
