"""The models whose transition probabilities lie between given bounds."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.layout import successor_values
from jaxoff.data.mdp import MDP, check_model
from jaxoff.robust.sets import Around, Memory, cheapest, nothing_filled, read_value_range
from jaxoff.runtime import Array, ArrayLike, cast, namespace, promoting, pytree


@pytree
class IntervalSet(Around):
    """The models whose transition probabilities lie in intervals. See `interval_set`.

    Attributes:
        lower: The least probability of each cell.
        slack: How much more it may have.
        free: The probability that each pair has left once every cell has its lower bound.
    """

    lower: Float[Array, "R K"]
    slack: Float[Array, "R K"]
    free: Float[Array, "S A"]

    def backup(
        self, values: Float[Array, " S"], memory: Memory, sign: int
    ) -> tuple[Float[Array, "S A"], Memory]:
        mdp = self.mdp
        cost = successor_values(mdp.layout, sign * self.discount * values)
        if mdp.cell_reward is not None:
            cost += sign * mdp.cell_reward
        placed, memory = cheapest(mdp.layout, cost, self.slack, self.free, memory)
        return mdp.pair_reward + sign * (mdp.layout.per_pair(self.lower * cost) + placed), memory

    def first_memory(self, sign: int) -> Memory:
        return nothing_filled(self.mdp.layout)

    def reward_range(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        mdp, reward = self.mdp, self.mdp.pair_reward * self.available
        if mdp.cell_reward is not None:
            reward = (mdp.layout.per_cell(reward) + mdp.cell_reward) * (mdp.probability > 0)
        return jnp.minimum(reward.min(), 0), jnp.maximum(reward.max(), 0)

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        # The slacks of a pair can sum to more than 1, and its rewards can cancel.
        extra = 0 if self.mdp.cell_reward is None else jnp.abs(self.mdp.cell_reward).max()
        return 2 * super().rounding(size + extra)

    def may_terminate(self) -> Bool[Array, ""]:
        return (self.mdp.layout.terminated & (self.mdp.probability > 0)).any()


@promoting
def interval_set(
    mdp: MDP, lower: ArrayLike, upper: ArrayLike, *, value_range: ArrayLike = None
) -> IntervalSet:
    """Return the models in which each of `mdp`'s transitions has a probability between bounds.

    A transition that is impossible in `mdp` stays so, and each keeps its own reward.

    Args:
        mdp: Gives the transitions, rewards, start and discount.
        lower: The least probabilities: one number, or an array like `mdp.probability`.
        upper: The greatest. Bounds beyond [0, 1] do not bind.
        value_range: A (low, high) known to hold every state's value. Discount 1 needs it.

    >>> mdp = jo.envs.figure_one(0.5)
    >>> p = mdp.probability
    >>> models = jo.robust.interval_set(mdp, p - 0.25, p + 0.25, value_range=(0, 100))
    >>> print(f"{jo.robust.evaluate(models, [0, 0], side='upper').value:.2f}")
    4.00
    """
    check_model(mdp)
    if mdp.pooled is not None or mdp.background is not None:
        raise ValueError("this estimate shares mass between pairs; give bounds for mdp.unshared()")
    value_range, valid = read_value_range(value_range)
    layout, dtype, xp = mdp.layout, mdp.probability.dtype, namespace(mdp, lower, upper, valid)
    lower, upper = (
        xp.where(mdp.probability > 0, checks.numeric(name, x, (), mdp.probability.shape), 0)
        for name, x in (("lower", lower), ("upper", upper))
    )
    lower, upper = cast(xp.maximum(lower, 0), dtype), cast(xp.minimum(upper, 1), dtype)
    valid &= checks.require(lower <= upper, "lower[{at}] and upper[{at}] leave no probability")
    least, most = layout.per_pair(lower), layout.per_pair(upper)
    room = 16 * np.finfo(least.dtype).eps
    message = " bounds of state {0}, action {1} sum to {value}, so no row fits them"
    valid &= checks.require(least <= 1 + room, "the lower" + message, least)
    valid &= checks.require((most >= 1 - room) | ~mdp.available, "the upper" + message, most)
    mdp = dataclasses.replace(mdp, discount=xp.where(valid, mdp.discount, np.nan))
    return IntervalSet(mdp, value_range, lower, upper - lower, xp.maximum(1 - least, 0))
