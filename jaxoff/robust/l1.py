"""The models whose rows lie within an L1 distance of a given model's."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.layout import successor_values
from jaxoff.data.mdp import MDP, check_model
from jaxoff.robust.sets import (
    Around,
    Memory,
    cheapest,
    flagged,
    nothing_filled,
    read_radius,
    read_value_range,
    written_out,
)
from jaxoff.runtime import Array, ArrayLike, promoting, pytree


@pytree
class L1Ball(Around):
    """The models within an L1 distance of a given one. Build it with `l1_ball`.

    Attributes:
        radius: How far each row may move.
        may_end: Whether mass may move to termination.
        rewards: The least and the greatest mean reward of each pair.
        start_radius: How far the start distribution may move.
    """

    radius: Float[Array, "S A"]
    may_end: Bool[Array, ""]
    rewards: tuple[Float[Array, "S A"], Float[Array, "S A"]]
    start_radius: Float[Array, ""]

    def backup(
        self, values: Float[Array, " S"], memory: Memory, sign: int
    ) -> tuple[Float[Array, "S A"], Memory]:
        values, moved = sign * values, jnp.minimum(self.radius / 2, 1)
        worst = jnp.minimum(values.min(), jnp.where(self.may_end, 0, jnp.inf))
        cost = successor_values(self.mdp.layout, values)
        kept, memory = cheapest(self.mdp.layout, cost, self.mdp.probability, 1 - moved, memory)
        return self.rewards[sign < 0] + sign * self.discount * (kept + moved * worst), memory

    def from_start(self, values: Float[Array, " S"], sign: int) -> Float[Array, ""]:
        # Valid for any start radius, and exact unless it exceeds the best state's share.
        mean = super().from_start(values, sign)
        low, high = values.min(), values.max()
        moved = jnp.clip(mean - sign * self.start_radius / 2 * (high - low), low, high)
        return jnp.where(self.start_radius > 0, moved, mean)

    def first_memory(self, sign: int) -> Memory:
        return nothing_filled(self.mdp.layout)

    def reward_range(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        low, high = (x * self.available for x in self.rewards)
        return jnp.minimum(low.min(), 0), jnp.maximum(high.max(), 0)

    def may_terminate(self) -> Bool[Array, ""]:
        return self.may_end


@promoting
def l1_ball(
    mdp: MDP, radius: ArrayLike, *, may_end: ArrayLike = False, value_range: ArrayLike = None
) -> L1Ball:
    """Return the models whose row for each pair is within `radius` of this model's, in L1.

    Mass may move to any state, whether or not the row reaches it now. Each pair's mean reward
    stays as it is. All terminating transitions count as one outcome.

    Args:
        mdp: The centre. Pooled and background mass is written out, up to 2^25 cells.
        radius: One number, or [S, A]. From 2 on, a row may be anything.
        may_end: Let mass move to termination even if nothing in `mdp` terminates.
        value_range: A (low, high) known to hold every state's value. Discount 1 needs it.

    >>> ball = jo.robust.l1_ball(jo.envs.figure_one(0.5, discount=0.5), 1.0)
    >>> print(f"{jo.robust.evaluate(ball, [0, 0], side='upper').value:.3f}")
    2.000
    """
    check_model(mdp)
    radius, radius_valid = read_radius(radius, mdp, 2)
    value_range, valid = read_value_range(value_range)
    mdp = flagged(written_out(mdp), valid & radius_valid)
    ends = (mdp.layout.terminated & (mdp.probability > 0)).any()
    may_end = ends | checks.mask("may_end", may_end, ())
    return L1Ball(mdp, value_range, radius, may_end, (mdp.reward, mdp.reward), np.zeros(()))
