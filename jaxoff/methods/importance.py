"""Importance sampling as a method of a study."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp

from jaxoff import importance
from jaxoff.data.arrays import lookup
from jaxoff.data.episodes import pairs
from jaxoff.methods.method import Dataset, Method, Outcome


@functools.lru_cache(maxsize=64)
def importance_sampling(
    estimator: Callable[[importance.Weights], importance.Estimate] = importance.vanilla,
) -> Method:
    """Run an estimator from `jo.importance`, or your own function of `Weights`.

    The start law and rewards that depend only on the pair are used if known. Under a step limit
    every estimator but `marginalized` estimates the value within the limit, and is compared with
    that. A dataset fails if it shows the target somewhere that the behavior does not cover.

    >>> jo.methods.importance_sampling(jo.importance.per_decision).name
    'per_decision'
    """
    if not callable(estimator):
        raise TypeError(f"expected a function such as jo.importance.vanilla, got {estimator!r}")
    plain = getattr(estimator, "func", estimator)

    def run(data: Dataset) -> Outcome:
        episodes, horizon, known = data.episodes, data.horizon, {}
        assert episodes is not None
        if data.reward is not None:
            paid = jnp.where(episodes.mask, lookup(data.reward.ravel(), pairs(episodes)), 0)
            episodes = dataclasses.replace(episodes, reward=paid)
        if plain is not importance.marginalized and data.step_limit is not None:
            horizon = min(data.step_limit, horizon or data.step_limit)
        if plain in (importance.marginalized, importance.doubly_robust):
            known["initial"] = data.initial
        if plain is importance.doubly_robust:
            known["reward"] = data.reward
        problem = episodes, data.target, data.discount
        weights = importance.weigh(
            *problem, discount_stops=True, behavior=data.behavior, horizon=horizon
        )
        return Outcome(estimator(weights, **known).value, horizon=horizon)

    return Method(getattr(plain, "__name__", "importance_sampling"), run, needs_episodes=True)
