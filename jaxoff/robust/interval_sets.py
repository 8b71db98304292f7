"""The models whose transition probabilities lie between given bounds."""

import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_model
from jaxoff.robust.sets import Memory, cheapest, flagged, nothing_filled, read_value_range
from jaxoff.robust.support import OnSupport
from jaxoff.runtime import Array, ArrayLike, cast, namespace, promoting, pytree


@pytree
class IntervalSet(OnSupport):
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
        mdp, cost = self.mdp, self.cost(values, sign)
        placed, memory = cheapest(mdp.layout, cost, self.slack, self.free, memory)
        return mdp.pair_reward + sign * (mdp.layout.per_pair(self.lower * cost) + placed), memory

    def first_memory(self, sign: int) -> Memory:
        return nothing_filled(self.mdp.layout)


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
    return IntervalSet(
        flagged(mdp, valid), value_range, lower, upper - lower, xp.maximum(1 - least, 0)
    )
