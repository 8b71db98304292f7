"""Estimators that weigh what each episode earned.

They see only the logged steps. If episodes were cut off after L steps, they estimate the value
within L steps; `Weights.cut_off` tells how much that leaves out.
"""

import jax.numpy as jnp

from jaxoff.data.arrays import kernel, promoting
from jaxoff.importance.estimate import OVERFLOW, Estimate, average, checked
from jaxoff.importance.weights import Weights, relative


@promoting
def vanilla(weights: Weights) -> Estimate:
    """Average each episode's return times its weight: Karabag and Topcu's estimator. Unbiased.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.vanilla(weights).value)
    1.0
    """
    return checked(_vanilla, OVERFLOW, weights)


@promoting
def per_decision(weights: Weights) -> Estimate:
    """Weigh each reward only by the ratios up to its own step. Unbiased.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.per_decision(weights).value)
    1.0
    """
    return checked(_per_decision, OVERFLOW, weights)


@promoting
def self_normalized(weights: Weights) -> Estimate:
    """Return sum w G / sum w over the episodes' returns G. Biased, but within their range.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.self_normalized(weights).value)
    1.0
    """
    return checked(_self_normalized, "every episode has an action the target never takes", weights)


@kernel()
def _vanilla(weights: Weights) -> Estimate:
    returns = weights.total(weights.episodes.reward)
    return average(weights, jnp.exp(weights.episode_log_weight) * returns)


@kernel()
def _per_decision(weights: Weights) -> Estimate:
    return average(weights, weights.total(jnp.exp(weights.log_weight) * weights.episodes.reward))


@kernel()
def _self_normalized(weights: Weights) -> Estimate:
    returns = weights.total(weights.episodes.reward)
    return average(weights, returns, relative(weights.episode_log_weight))
