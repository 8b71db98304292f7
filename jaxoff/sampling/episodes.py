"""Samples whole episodes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, concrete, kernel, lookup, promoting
from jaxoff.data.episodes import Episodes
from jaxoff.data.mdp import MDP
from jaxoff.sampling import bits, walking
from jaxoff.sampling.graph import Legend
from jaxoff.sampling.paths import Paths, checked_capacity, draw_paths
from jaxoff.sampling.request import read_request


@promoting
def sample_episodes(
    key: PRNGKeyArray,
    mdp: MDP,
    behavior: ArrayLike,
    num_episodes: int,
    capacity: int | None = None,
    *,
    step_limit: int | None = None,
) -> Episodes:
    """Draw whole episodes. Each step stops its episode with probability 1 - discount.

    Args:
        key: A JAX random key.
        mdp: The model.
        behavior: The policy that acts: [S, A] probabilities or [S] actions.
        num_episodes: How many episodes.
        capacity: The length of the step arrays; `overflow` is set if more steps came. By
            default the arrays fit exactly, or under `jit` have ample room, which for a traced
            model needs `step_limit` or a concrete discount below 1.
        step_limit: Cut each episode off after this many steps.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(0.5), [0, 0], 3)
    >>> int(episodes.terminated.sum()), episodes.num_episodes
    (3, 3)
    """
    request = read_request(mdp, behavior, step_limit)
    num_episodes = checks.whole_number("num_episodes", num_episodes, 1)
    bits.check_key(key)
    room = checked_capacity(request, num_episodes, capacity)
    tables = walking.tables(request.graph)
    episodes = _sample(key, tables, request.legend, request.valid, num_episodes, room)
    if capacity is None and concrete(episodes):
        if episodes.overflow:
            episodes = sample_episodes(
                key, mdp, behavior, num_episodes, 4 * room, step_limit=step_limit
            )
        return _trimmed(episodes)
    return episodes


def as_episodes(legend: Legend, paths: Paths) -> Episodes:
    """Read arcs as steps in the model."""
    legend = jax.lax.optimization_barrier(legend)
    layout, size = legend.layout, legend.reward.size
    stopped, cell = legend.event >= size, legend.event % size
    pair = lookup(layout.cell_pair.ravel(), cell)

    def steps(per_arc: Array, padding: float) -> Array:
        return lookup(jnp.append(per_arc, jnp.full(1, padding, per_arc.dtype)), paths.steps)

    return Episodes(
        state=steps(pair // layout.num_actions, 0),
        action=steps(pair % layout.num_actions, 0),
        reward=steps(lookup(legend.reward.ravel(), cell), 0),
        next_state=steps(jnp.where(stopped, -1, lookup(layout.next_state.ravel(), cell)), -1),
        terminated=steps(~stopped & lookup(_ends(legend).ravel(), cell), False),
        stopped=steps(stopped, False),
        boundaries=jnp.minimum(paths.boundaries, len(paths.steps)),
        initial_state=lookup(jnp.append(legend.event - 2 * size, -1), paths.starts),
        available=layout.available,
        overflow=paths.overflow,
        valid=paths.valid & ~paths.overflow,
        behavior_probability=steps(lookup(legend.behavior.ravel(), pair), 1),
        exact_probabilities=True,
    )


def _ends(legend: Legend) -> Bool[Array, "R K"]:
    layout = legend.layout
    return layout.terminated | ~lookup(layout.available.any(axis=1), layout.next_state)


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
