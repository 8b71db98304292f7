"""The optimality backup, with what is needed to bound its error."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.data.arrays import Array, anywhere, lookup, pytree
from jaxoff.data.mdp import MDP
from jaxoff.solvers.backup import ending_probability, lookahead
from jaxoff.solvers.ending import best_action, ending_policy


@pytree
class Bellman:
    """A model prepared for many backups.

    Attributes:
        mdp: The model, with each pair's mean reward worked out.
        allowed: The available actions; at discount 1, only those that keep ending possible.
        barred: The q of the other actions: -inf, or 0 in a state where none is allowed.
        first: A policy to start from; at discount 1, one that ends wherever that is possible.
        leaks: Whether adding a constant to all values can fail to add it to every backup.
        reward_scale: The largest mean absolute reward.
        rounding: A backup's relative error: half an eps for each operation on its longest path.
    """

    mdp: MDP
    allowed: Bool[Array, "S A"]
    barred: Float[Array, " S"]
    first: Int[Array, " S"]
    leaks: Bool[Array, ""]
    reward_scale: Float[Array, ""]
    rounding: Float[Array, ""]

    def backup(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Return q."""
        return jnp.where(self.allowed, lookahead(self.mdp, values), self.barred[:, None])

    def centre(self, change: Float[Array, " S"]) -> tuple[Array, Array]:
        """Return the part of a change that every later step repeats, and the size of the rest."""
        low, high = change.min(), change.max()
        centre = jnp.where(self.leaks, 0, (low + high) / 2)
        return centre, jnp.maximum(high - centre, centre - low)

    def scale(self, values: Array) -> Float[Array, ""]:
        """Bound the size of a backup's terms."""
        return jnp.abs(values).max() + self.reward_scale


def prepared(mdp: MDP, *, ending: bool) -> Bellman:
    """Work out once what every backup would need. Only discount 1 needs a policy's `ending`."""
    layout, dtype = mdp.layout, mdp.probability.dtype
    sizes = jnp.abs(mdp.pair_reward)
    if mdp.cell_reward is not None:
        sizes += layout.per_pair(mdp.probability * jnp.abs(mdp.cell_reward))
    rows = layout.per_pair(jnp.ones((len(mdp.probability), 1), dtype))
    terms = mdp.probability.shape[1] + 6 + (rows if mdp.pooled is None else rows.sum(1)).max()
    terms += 0 if mdp.background is None else mdp.num_states
    ends = jax.lax.cond(
        anywhere(layout.terminated) | (mdp.background is not None),
        lambda: (ending_probability(mdp) > 0).any(),
        lambda: False,
    )
    leaks = mdp.terminal.any() | ends | (mdp.discount >= 1)
    first, allowed = best_action(mdp.available), mdp.available
    if ending:
        free = first, allowed
        first, allowed = jax.lax.cond(
            anywhere(mdp.discount >= 1), lambda: ending_policy(mdp), lambda: free
        )
    plain = dataclasses.replace(mdp, pair_reward=mdp.reward, cell_reward=None)
    barred = jnp.where(allowed.any(axis=1), -jnp.inf, 0).astype(dtype)
    return Bellman(
        plain, allowed, barred, first, leaks, sizes.max(), terms * jnp.finfo(dtype).eps / 2
    )


def chosen(q: Float[Array, "S A"], policy: Int[Array, " S"]) -> Float[Array, " S"]:
    """Return each state's entry for the policy's action."""
    return lookup(q.ravel(), jnp.arange(len(q), dtype=jnp.int32) * q.shape[1] + policy)
