"""A model's error at each logged step. Weighted sums of these correct the model's estimate."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.episodes import Episodes, pairs
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, divide, lookup, namespace
from jaxoff.solvers.backup import ending_probability, next_values
from jaxoff.solvers.chain import induce, pull
from jaxoff.solvers.horizon import recur


class Residuals(NamedTuple):
    """The errors of a policy's values v and q, which under a horizon are those of each step.

    Attributes:
        start: v at an episode's first step.
        error: r + discount * v(s') - q(s, a).
        advantage: q(s, a) - v(s).
    """

    start: Float[Array, " S"]
    error: Float[Array, " T"]
    advantage: Float[Array, " T"]


class Backup(NamedTuple):
    """One step of a policy's Bellman equation.

    Attributes:
        values: v before the step.
        later: v after it.
        reward: Each pair's mean reward.
        mean: Its mean of `later`, where a termination counts as 0.
        ending: Its chance of terminating.
        discount: The discount.
    """

    values: Float[Array, " S"]
    later: Float[Array, " S"]
    reward: Float[Array, "S A"]
    mean: Float[Array, "S A"]
    ending: Float[Array, "S A"]
    discount: Float[Array, ""]

    @classmethod
    def of(cls, model: MDP, values: Float[Array, " S"], later: Float[Array, " S"]) -> "Backup":
        """Take the means from a model."""
        means = model.reward, next_values(model, later), ending_probability(model)
        return cls(values, later, *means, model.discount)

    def residuals(
        self, episodes: Episodes, onward: ArrayLike, at: Array | slice = slice(None)
    ) -> Residuals:
        """Return the residuals at these steps, using as much of each outcome as was observed.

        `onward` discounts an observed next state. A step that the discount stopped has only its
        reward's error, which removes the noise of stopping.
        """
        xp, pair, next_state = (
            namespace(self, episodes, at),
            pairs(episodes)[at],
            episodes.next_state[at],
        )
        reward, mean, ending = (lookup(x.ravel(), pair) for x in self[2:5])
        arrived = lookup(self.later, xp.maximum(next_state, 0))
        seen = xp.where(next_state >= 0, arrived, divide(mean, 1 - ending))
        surprise = xp.where(episodes.terminated[at], 0, seen) - mean
        error = episodes.reward[at] - reward + onward * xp.where(episodes.stopped[at], 0, surprise)
        here = lookup(self.values, pair // episodes.num_actions)
        return Residuals(self.values, error, reward + self.discount * mean - here)


def within_horizon(
    episodes: Episodes,
    model: MDP,
    policy: Float[Array, "S A"],
    onward: ArrayLike,
    horizon: int,
    steps: ArrayLike = None,
) -> Residuals:
    """Recur back from the horizon, so that each step uses the values for its remaining time."""
    chain, size = induce(model, policy), episodes.capacity

    def back(found: Residuals, done: Array) -> tuple[Residuals, None]:
        step, values = (
            (horizon if steps is None else steps) - 1 - done,
            chain.reward + chain.discount * pull(chain, found.start),
        )
        at = jnp.where(step < episodes.lengths, episodes.boundaries[:-1] + step, size)
        new = Backup.of(model, values, found.start).residuals(episodes, onward, at)
        stored = (x.at[at].set(y, mode="drop") for x, y in zip(found[1:], new[1:], strict=True))
        return Residuals(values, *stored), None

    nothing = jnp.zeros(size, chain.reward.dtype)
    return recur(back, Residuals(jnp.zeros_like(chain.reward), nothing, nothing), horizon, steps)[0]
