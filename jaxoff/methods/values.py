"""Methods that estimate the target's value otherwise than by a plain model."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp

from jaxoff import importance
from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import pairs
from jaxoff.estimators.thinning import first_sample_counts, fixed_sample_counts
from jaxoff.methods.method import Dataset, Method, Outcome, model_based
from jaxoff.runtime import lookup

_WITH_MODEL = importance.doubly_robust, importance.weighted_doubly_robust, importance.magic


@functools.lru_cache(maxsize=64)
def importance_sampling(
    estimator: Callable[..., importance.Estimate] = importance.vanilla,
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
        if plain in (importance.marginalized, *_WITH_MODEL):
            known["initial"] = data.initial
        if plain in _WITH_MODEL:
            known["reward"] = data.reward
        problem = episodes, data.target, data.discount
        weights = importance.weigh(
            *problem, discount_stops=data.discount_stops, behavior=data.behavior, horizon=horizon
        )
        key = [data.key] if plain is importance.magic else []
        return Outcome(estimator(*key, weights, **known).value, horizon=horizon)

    return Method(getattr(plain, "__name__", "importance_sampling"), run, needs_episodes=True)


@functools.lru_cache(maxsize=1)
def first_sample() -> Method:
    """Evaluate the target from each episode's first sample of each pair.

    >>> jo.methods.first_sample().name
    'first_sample'
    """
    return _thinned("first_sample", first_sample_counts)


@functools.lru_cache(maxsize=64)
def fixed_samples(num_samples: int) -> Method:
    """Evaluate the target from each pair's first `num_samples`; a pair with fewer is unseen.

    >>> jo.methods.fixed_samples(10).name
    'fixed_samples_10'
    """
    size = checks.whole_number("num_samples", num_samples, 1)
    return _thinned(
        f"fixed_samples_{size}", functools.partial(fixed_sample_counts, num_samples=size)
    )


def _thinned(name: str, thin: Callable[..., Counts]) -> Method:
    def run(data: Dataset) -> Outcome:
        counts = thin(data.episodes, capacity=data.counts.cells.count.size)
        return model_based().run(dataclasses.replace(data, counts=counts))

    return Method(name, run, needs_episodes=True)
