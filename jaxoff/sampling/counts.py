"""Samples a dataset's counts, by whichever exact method is expected to be quickest."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, concrete, kernel, promoting, run_starts
from jaxoff.runtime.memo import remembering
from jaxoff.runtime.tuning import tuning
from jaxoff.sampling import bits, draws
from jaxoff.sampling.crowd import move_crowd
from jaxoff.sampling.elimination import elimination_within
from jaxoff.sampling.episodes import ample_capacity, draw_paths
from jaxoff.sampling.graph import Draw, Graph, Legend, Request, read_request
from jaxoff.sampling.tallies import is_sparse, tally_arcs, tally_paths
from jaxoff.sampling.walking import MAX_STEPS, Tables, tables_for, walk

Sampler = Callable[[Graph], Draw]
_GUESSED_LENGTH = 100  # The episode length assumed for a traced model, only to estimate costs.


@promoting
def sample_counts(
    key: PRNGKeyArray,
    mdp: MDP,
    behavior: ArrayLike,
    num_episodes: ArrayLike,
    *,
    step_limit: int | None = None,
    discount_stops: bool = True,
    sampler: Sampler | None = None,
) -> Counts:
    """Draw the counts of `num_episodes` episodes, with exactly their joint law.

    By default each step stops its episode with probability 1 - discount; it then shows its action
    and reward, but no outcome. Few episodes are walked, and many cost no more than a fixed amount.
    A dataset holds up to about 2e9 steps, or 9e15 with x64; more is refused, or flagged in
    `Counts.valid` if only traced inputs show it.

    Args:
        key: A JAX random key.
        mdp: The model.
        behavior: The policy that acts: [S, A] probabilities or [S] actions.
        num_episodes: How many episodes. It may be traced.
        step_limit: Cut each episode off after this many steps.
        discount_stops: If False, episodes run until they terminate or meet the step limit, as
            in a real log, and the discount applies only afterwards.
        sampler: One of `jo.sampling`, instead of the automatic choice.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.figure_one(0.5), [0, 0], 1000)
    >>> int(counts.to_dense()[0, 0, 1])
    1000
    """
    request = read_request(mdp, behavior, step_limit, discount_stops=discount_stops)
    bits.check_key(key)
    if concrete(num_episodes):
        size = checks.whole_number("num_episodes", num_episodes, 0)
        refuse_if_too_long(request, size)
        num_episodes = np.asarray(size, draws.whole_dtype())
    else:
        size, num_episodes = draws.count_limit(), checks.numeric("num_episodes", num_episodes, ())
    capacity = sparse_capacity(request, size) if sampler is None else None
    if capacity is None:
        draw = _planned(request, size) if sampler is None else sampler(request.graph)
        counts = _sample(key, draw, request.legend, num_episodes, request.valid)
    else:
        counts = _sample_few(key, tables_for(request), request.legend, size, capacity)
    checks.require(counts.valid, "the dataset came out with more steps than its counts can hold")
    return counts


def refuse_if_too_long(request: Request, num_episodes: int) -> None:
    """Raise if the counts are expected to overflow."""
    limit = draws.count_limit()
    if num_episodes * (request.length_bound + 1) < limit:
        return
    length = request.lengths[0] if concrete(request.graph) else 0
    steps = num_episodes * (length + 1 if math.isfinite(length) else 1)
    if steps >= limit:
        advice = "; enable x64, or use jo.study" if limit < 2**31 else ""
        raise ValueError(
            f"{num_episodes:.3g} episodes make about {steps:.3g} steps and starts, and "
            f"{draws.whole_dtype()} counts are exact up to {limit:.3g}{advice}"
        )


def sparse_capacity(request: Request, num_episodes: int) -> int | None:
    """Return a capacity for the episodes' steps if they are far fewer than the cells, or None."""
    if (
        not concrete(request.graph)
        or not num_episodes
        or not is_sparse(request.legend, num_episodes)
    ):
        return None
    if not is_sparse(request.legend, num_episodes * request.lengths[0]):
        return None
    capacity = ample_capacity(request, num_episodes)
    return capacity if is_sparse(request.legend, capacity) else None


def choose(request: Request, sizes: Sequence[int]) -> list[Draw]:
    """For each number of episodes, plan the sampler with the least expected cost."""
    graph, costs = request.graph, [_costs(request, size) for size in sizes]
    budget = max(min(cost.values()) for cost in costs)
    found = elimination_within(graph, budget) if graph.step_limit is None and budget > 0 else None
    plan = functools.cache(lambda sampler: sampler(graph))
    return [
        found[0]
        if found and found[1] <= min(cost.values())
        else plan(min(cost, key=cost.__getitem__))
        for cost in costs
    ]


@remembering
def _planned(request: Request, num_episodes: int) -> Draw:
    return choose(request, [num_episodes])[0]


def _costs(request: Request, num_episodes: int) -> dict[Sampler, float]:
    """Estimate each sampler's cost, in binomial draws.

    The crowd and state elimination both end with one draw for each arc, which is subtracted from
    every cost.
    """
    graph, arcs = request.graph, len(request.graph.source)
    if num_episodes * (request.length_bound + 1) <= 2 * tuning().steps_per_split * arcs:
        return {walk: 0}
    mean, longest = (x if math.isfinite(x) else _GUESSED_LENGTH for x in request.lengths)
    steps = num_episodes * (mean + 1)
    edges = run_starts(graph.source, graph.target).sum() if concrete(graph) else arcs
    turns = min((longest + 1) * math.log(100 * num_episodes + 1), request.step_limit or math.inf)
    walking = steps / tuning().steps_per_split - arcs if steps < MAX_STEPS / 4 else math.inf
    return {walk: walking, move_crowd: edges * turns}


def working_bytes(draw: Draw) -> int:
    """Bound the memory needed to draw one dataset, from the size of the sampler's tables."""
    return sum(np.size(leaf) for leaf in jax.tree.leaves(draw)) * 4


def draw_arcs(
    key: PRNGKeyArray, draw: Draw, num_episodes: Array, valid: Array, stage: ArrayLike = 0
) -> tuple[Int[Array, " E"], Bool[Array, ""]]:
    """Run a planned sampler. Invalid inputs get no episodes, since theirs might never end."""
    valid &= (num_episodes >= 0) & (num_episodes < draws.count_limit()) & (num_episodes % 1 == 0)
    num_episodes = jnp.where(valid, num_episodes, 0).astype(draws.whole_dtype())
    arcs, fits = draw((bits.seed(key, stage), num_episodes))
    return arcs, valid & fits


@kernel()
def _sample(
    key: PRNGKeyArray, draw: Draw, legend: Legend, num_episodes: Array, valid: Array
) -> Counts:
    return tally_arcs(legend, *draw_arcs(key, draw, num_episodes, valid))


@kernel("num_episodes", "capacity")
def _sample_few(
    key: PRNGKeyArray, table: Tables, legend: Legend, num_episodes: int, capacity: int
) -> Counts:
    return tally_paths(legend, draw_paths(key, table, np.True_, num_episodes, capacity))
