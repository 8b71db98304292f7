"""`Episodes`, for the methods that need whole trajectories and not only counts."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.runtime import Array, lookup, namespace, promoting, pytree, run_starts, scatter

_PER_STEP = (
    "state", "action", "reward", "next_state", "terminated", "stopped", "behavior_probability"
)  # fmt: skip


@pytree
class Episodes:
    """The steps of N episodes, end to end, in arrays of capacity T.

    Episode i is the steps from `boundaries[i]` up to `boundaries[i + 1]`. What lies beyond the
    last boundary is padding, with reward 0. An episode ends by termination, by a discount stop,
    or by being cut off.

    Attributes:
        state: Where each step was taken.
        action: What was done there.
        reward: What it paid.
        next_state: The state that it led to, or -1 if that was not observed.
        terminated: Whether its transition ended the episode.
        stopped: Whether the discount stopped the episode there, which hides the outcome.
        boundaries: Where each episode starts, and where the last one ends.
        initial_state: Each episode's first state, or -1 if the log begins partway through it.
        available: The actions of each state.
        overflow: Whether the capacity was too small, so that steps are missing.
        valid: False after an overflow, or if traced inputs were invalid.
        behavior_probability: The logging policy's probability of each action taken, if known.
        cluster: An index shared by episodes that may depend on each other, if any do.
        exact_probabilities: Whether `behavior_probability` is known not to have been rounded.
    """

    state: Int[Array, " T"]
    action: Int[Array, " T"]
    reward: Float[Array, " T"]
    next_state: Int[Array, " T"]
    terminated: Bool[Array, " T"]
    stopped: Bool[Array, " T"]
    boundaries: Int[Array, " N+1"]
    initial_state: Int[Array, " N"]
    available: Bool[Array, "S A"]
    overflow: Bool[Array, ""]
    valid: Bool[Array, ""]
    behavior_probability: Float[Array, " T"] | None = None
    cluster: Int[Array, " N"] | None = None
    exact_probabilities: bool = jax.tree.static(default=False)

    @property
    def num_states(self) -> int:
        return self.available.shape[-2]

    @property
    def num_actions(self) -> int:
        return self.available.shape[-1]

    @property
    def num_episodes(self) -> int:
        return self.initial_state.shape[-1]

    @property
    def capacity(self) -> int:
        return self.state.shape[-1]

    @property
    def lengths(self) -> Int[Array, "*batch N"]:
        """The number of steps in each episode. One that starts in a terminal state has none."""
        return self.boundaries[..., 1:] - self.boundaries[..., :-1]

    @property
    def mask(self) -> Bool[Array, " T"]:
        """Which entries are steps, and not padding."""
        return (
            namespace(self).arange(self.capacity, dtype=self.boundaries.dtype) < self.boundaries[-1]
        )

    @property
    def episode(self) -> Int[Array, " T"]:
        """The episode of each step. Padding gets N."""
        ends = scatter(namespace(self).zeros(self.capacity + 1, np.int32), self.boundaries[1:], 1)
        return ends[:-1].cumsum(dtype=np.int32)

    @property
    @promoting
    def step(self) -> Int[Array, " T"]:
        """Each step's place in its episode, from 0."""
        position = namespace(self).arange(self.capacity, dtype=np.int32)
        return position - lookup(self.boundaries, self.episode)

    @property
    def censored(self) -> Bool[Array, " T"]:
        """The steps that did not end their episode, but whose next state is unknown."""
        return self.mask & (self.next_state < 0) & ~self.terminated & ~self.stopped

    @property
    def truncated(self) -> Bool[Array, " T"]:
        """The last steps of episodes that were cut off."""
        last = scatter(namespace(self).zeros(self.capacity + 1, bool), self.boundaries, True, "set")
        return last[1:] & ~self.terminated & ~self.stopped


def check_episodes(episodes: Episodes) -> Bool[Array, ""]:
    """Raise unless these are valid episodes. If they are traced, return their `valid` flag."""
    if not isinstance(episodes, Episodes):
        raise TypeError(f"expected Episodes, got {type(episodes).__name__}")
    message = "these episodes are incomplete: they overflowed, or had invalid inputs"
    return checks.require(episodes.valid, message)


def pairs(episodes: Episodes) -> Int[Array, " T"]:
    """Return each step's pair, as `s * A + a`, and 0 for padding."""
    return (episodes.state * episodes.num_actions + episodes.action) * episodes.mask


def cut_off(episodes: Episodes) -> Bool[Array, " N"]:
    """Mark the episodes whose last step neither terminated nor was stopped."""
    last = namespace(episodes).maximum(episodes.boundaries[1:] - 1, 0)
    return (episodes.lengths > 0) & ~episodes.terminated[last] & ~episodes.stopped[last]


def cluster_of(episodes: Episodes) -> Int[Array, " N"]:
    """Return each episode's cluster, numbered from 0. Without clusters, each is its own."""
    xp, size = namespace(episodes), episodes.num_episodes
    if episodes.cluster is None:
        return xp.arange(size)
    order = xp.argsort(episodes.cluster)
    rank = run_starts(lookup(episodes.cluster, order)).cumsum() - 1
    return scatter(xp.zeros(size, rank.dtype), order, rank, "set")


def map_steps(function: Callable[[Array], Array], episodes: Episodes) -> Episodes:
    """Apply a function to each array that has an entry for every step."""
    arrays = {name: x for name in _PER_STEP if (x := getattr(episodes, name)) is not None}
    return dataclasses.replace(episodes, **{name: function(x) for name, x in arrays.items()})
