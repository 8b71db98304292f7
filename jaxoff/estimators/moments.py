"""How much the outcomes of one pair differ from each other."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.layout import successor_values
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike
from jaxoff.solvers.backup import ending_probability, next_values


def cell_returns(
    mdp: MDP, values: Float[Array, " S"], reward_share: ArrayLike = 1
) -> Float[Array, "R K"]:
    """Return what each cell pays beyond its pair's reward, plus its successor's value."""
    later = successor_values(mdp.layout, values)
    return later if mdp.cell_reward is None else later + reward_share * mdp.cell_reward


def outcome_variance(
    mdp: MDP, values: Float[Array, " S"], reward_share: ArrayLike = 1
) -> Float[Array, "S A"]:
    """Return the variance of reward_share x reward + values(s') over each pair's outcomes."""
    layout, returns = mdp.layout, cell_returns(mdp, values, reward_share)
    mean, rest = layout.per_pair(mdp.probability * returns), jnp.zeros_like(mdp.pair_reward)
    if mdp.pooled is not None or mdp.background is not None:
        shared = dataclasses.replace(mdp, probability=0 * mdp.probability)
        first, second = next_values(shared, values), next_values(shared, values**2)
        mass = next_values(shared, jnp.ones_like(values)) + ending_probability(shared)
        mean += first
        rest = jnp.maximum(second - 2 * mean * first + mass * mean**2, 0)
    return rest + layout.per_pair(mdp.probability * (returns - layout.per_cell(mean)) ** 2)
