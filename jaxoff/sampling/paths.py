"""Episodes as sequences of arcs. The walk runs twice: to measure each lane, then to write it."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Int, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.arrays import Array, pytree, scatter
from jaxoff.data.batching import batch_last
from jaxoff.data.tuning import rounded_up, tuning
from jaxoff.sampling import bits, walking
from jaxoff.sampling.request import Request

MAX_CAPACITY = 2**29  # About 16 GB of steps in float64.
_EPISODES_PER_LANE = 64


@pytree
class Paths:
    """Episodes as arcs of a graph: E pads the steps, and `valid` ignores an overflow."""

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


def checked_capacity(request: Request, num_episodes: int, capacity: int | None) -> int:
    """Return the capacity to sample with, or refuse one beyond the limit."""
    if capacity is None:
        room = ample_capacity(request, num_episodes)
    else:
        room = checks.whole_number("capacity", capacity, 1)
    if max(room, num_episodes) > MAX_CAPACITY:
        raise ValueError(
            f"{num_episodes:.3g} episodes need room for {max(room, num_episodes):.3g} steps, and "
            f"the limit is {MAX_CAPACITY:.3g}; sample_counts has no such limit"
        )
    return room


def ample_capacity(request: Request, num_episodes: int) -> int:
    """Return a number of steps that the episodes exceed with probability below 1e-12.

    If no state's mean remaining length exceeds H, a length's j-th moment is at most
    j! x mean x H**(j - 1), so Bernstein's inequality applies. The result is rounded up to one of
    a few sizes, so that similar requests share their compiled code.
    """
    mean, longest = request.lengths
    if not math.isfinite(longest):
        raise ValueError("the length of these episodes is not known in advance; pass capacity")
    level = math.log(1e12)
    steps = num_episodes * mean + 2 * math.sqrt(num_episodes * mean * longest * level)
    steps += longest * level + 1
    limit = math.inf if request.step_limit is None else request.step_limit * num_episodes
    return int(min(rounded_up(math.ceil(steps)), limit))


def draw_paths(
    key: PRNGKeyArray, tables: walking.Tables, valid: Array, num_episodes: int, capacity: int
) -> Paths:
    """Walk episodes, and lay their arcs end to end."""
    paths = _walk_twice(num_episodes, capacity)(tables, (bits.seed(key), valid))
    return Paths(paths[0][:capacity], paths[0][capacity:-1], *paths[1:])


def _walk_twice(num_episodes: int, capacity: int) -> Callable:
    lanes = min(max(num_episodes // _EPISODES_PER_LANE, 1), tuning().lanes[1])

    @batch_last
    def walk(tables: walking.Tables, items: tuple[bits.Word, Bool[Array, " D"]]) -> tuple:
        stream, valid = items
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
    """Return the steps' arcs followed by the starts', and the boundaries. Both end in a spare."""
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
        position, (place, slot, step) = jax.lax.scan(locate, carry[2], block)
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
